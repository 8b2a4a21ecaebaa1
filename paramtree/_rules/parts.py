"""Pairs the names of several parts with the name of the whole that they make up."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.names import quoted
from paramtree._rules import templates
from paramtree._rules.layouts import MisfitError
from paramtree._rules.rules import expect
from paramtree._rules.templates import Binding, Template

Names = str | Sequence[str]


def checked_names(names: Any, argument: str) -> str | list[str]:
    """Returns one template as it is, and several as a list."""
    expect(names, str | list | tuple, argument, "a list of names")
    if isinstance(names, str):
        return names
    for name in names:
        expect(name, str, argument, "a list of names")
    if not names:
        raise UsageError(f"`{argument}` is empty", "List the names")
    return list(names)


@dataclasses.dataclass(frozen=True)
class Parts:
    """The templates of some parts and of their whole.

    A slot that the whole lacks lists parts, so `{t:q,k,v}.weight` stands for three.
    """

    pairs: Sequence[tuple[Template, Template]]
    """Each part's template, with the whole's."""

    @classmethod
    def parse(cls, parts: Names, whole: Any, argument: str) -> "Parts":
        """Parses the templates. `argument` is what the rule calls the whole."""
        expect(whole, str, argument, "a name")
        texts = [parts] if isinstance(parts, str) else parts
        pairs = [templates.parse_pair(text, whole) for text in texts]
        for text, (part, joined) in zip(texts, pairs, strict=True):
            for slot in joined.slots.keys() - part.slots.keys():
                raise UsageError(f"'{text}' lacks {{{slot}}}", "Put it in every name")
        return cls(pairs)

    def joins(self, names: Collection[str]) -> dict[str, list[str]]:
        """Gives each whole that has a part among `names` all its parts, present or not."""
        found: dict[str, dict[int, list[tuple[str, Binding]]]] = defaultdict(dict)
        for at, (part, whole) in enumerate(self.pairs):
            for name in filter(part.regex.fullmatch, names):
                binding = part.match(name) or {}
                found[whole.fill(binding)].setdefault(at, []).append((name, binding))
        return {whole: self._complete(whole, matches) for whole, matches in found.items()}

    def _complete(self, whole: str, matches: dict[int, list[tuple[str, Binding]]]) -> list[str]:
        listed = []
        for at, (part, joined) in enumerate(self.pairs):
            lone = [slot for slot in part.slots if slot not in joined.slots]
            present = sorted(
                (tuple(int(binding[slot]) for slot in lone), name)
                for name, binding in matches.get(at, ())
            )
            counts = [
                len(part.slots[slot] or ()) or max((x[k] + 1 for x, _ in present), default=1)
                for k, slot in enumerate(lone)
            ]
            places, shared = {place for place, _ in present}, joined.match(whole)
            gaps = (x for x in itertools.product(*map(range, counts)) if x not in places)
            for gap in itertools.islice(gaps, 1) if shared is not None else ():
                listed.append(part.fill({**(shared or {}), **dict(zip(lone, gap, strict=True))}))
            listed += [name for _, name in present]
        return listed

    def split(self, name: str, count: int) -> list[str]:
        """Lists the parts of a whole. A number slot makes them up to `count`."""
        listed: list[str] = []
        for part, whole in self.pairs:
            lone = [slot for slot in part.slots if slot not in whole.slots]
            lengths = [len(part.slots[slot] or ()) or count for slot in lone]
            for place in itertools.product(*map(range, lengths)):
                binding = {**(whole.match(name) or {}), **dict(zip(lone, place, strict=True))}
                listed.append(part.fill(binding))
        return listed


def require_all(parts: Sequence[str], names: Collection[str]) -> None:
    """Raises a `MisfitError` if some of the parts are not there."""
    if absent := [part for part in parts if part not in names]:
        raise MisfitError(f"there is no {quoted(absent)} to go with it")
