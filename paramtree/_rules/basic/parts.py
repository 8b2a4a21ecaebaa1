"""Pairs the names of several parts with the name of the whole that they make up."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.names.names import quoted
from paramtree._rules.basic import templates
from paramtree._rules.basic.arguments import expect
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.templates import Binding, Template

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
            lacking = joined.slots.keys() - part.slots.keys()
            if lacking:
                raise UsageError(f"'{text}' lacks {{{min(lacking)}}}", "Put it in every name")
        if any(joined.slots != pairs[0][1].slots for _, joined in pairs):
            raise UsageError(
                "the names list different words for one slot", f"List them in `{argument}`"
            )
        return cls(pairs)

    def joins(self, names: Collection[str]) -> dict[str, list[str]]:
        """Gives each whole that has a part among `names` its parts, and the first absent one.

        A number slot runs from 0 to the highest number that any of the wholes has.
        """
        found: dict[str, dict[tuple[int, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
        bindings, counts = {}, defaultdict[str, int](lambda: 1)
        for at, (part, whole) in enumerate(self.pairs):
            for name in filter(part.regex.fullmatch, names):
                binding = part.match(name) or {}
                place = {slot: int(binding[slot]) for slot in part.slots if slot not in whole.slots}
                counts |= {slot: max(counts[slot], n + 1) for slot, n in place.items()}
                found[whole.fill(binding)][at, *place.values()].append(name)
                bindings[whole.fill(binding)] = binding
        joins: dict[str, list[str]] = {}
        for target, present in found.items():
            joins[target] = [name for place in sorted(present) for name in present[place]]
            gaps = (x for place, x in self._parts(bindings[target], counts) if place not in present)
            joins[target] += itertools.islice(gaps, 1)
        return joins

    def split(self, name: str, count: int) -> list[str]:
        """Lists the parts of a whole. A number slot runs up to `count`."""
        binding = self.pairs[0][1].match(name) or {}
        parts = self._parts(binding, defaultdict(lambda: count))
        return [part for _, part in itertools.islice(parts, templates.MOST_NAMES + 1)]

    def _parts(
        self, binding: Binding, counts: Mapping[str, int]
    ) -> Iterator[tuple[tuple[int, ...], str]]:
        """Yields the place and the name of each part of one whole, in order."""
        for at, (part, whole) in enumerate(self.pairs):
            lone = [slot for slot in part.slots if slot not in whole.slots]
            for place in templates.places([len(part.slots[x] or ()) or counts[x] for x in lone]):
                yield (at, *place), part.fill({**binding, **dict(zip(lone, place, strict=True))})


def require_all(parts: Sequence[str], names: Collection[str]) -> None:
    """Raises a `MisfitError` if some of the parts are not there."""
    if absent := [part for part in parts if part not in names]:
        raise MisfitError(f"there is no {quoted(absent)} to go with it")
