"""Name templates, such as `h.{i}.attn.{t:query,key,value}.weight`.

`{i}` is a number, `{t:a,b}` one of some words, `{i:1..12}` one of a range, and `{*}` any text.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from paramtree._core.errors import UsageError
from paramtree._core.names.folding import fold
from paramtree._core.names.names import natural_order, nearest, quoted

ANY = "*"

MOST_NAMES = 100_000
"""How many names a template may list, and how many parts a leaf may be cut into."""

Binding = Mapping[str, str | int]
"""For each slot, the text that it matched, or the position of its word."""

_SLOT = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"([0-9]{1,100})\.\.([0-9]{1,100})")


@dataclasses.dataclass(frozen=True)
class Template:
    """A parsed name template."""

    pieces: tuple[str, ...]
    """Literal text and slot names by turns."""
    slots: Mapping[str, tuple[str, ...] | None]
    """Each slot's words, if it has any."""

    @functools.cached_property
    def regex(self) -> re.Pattern[str]:
        groups, parts = list(self.slots), [re.escape(piece) for piece in self.pieces]
        for at in range(1, len(parts), 2):
            slot = self.pieces[at]
            words = "|".join(map(re.escape, self.slots[slot] or ()))
            if slot in self.pieces[1:at:2]:
                parts[at] = f"(?:\\{groups.index(slot) + 1})"
            else:
                parts[at] = f"({words or ('.+' if slot == ANY else '[0-9]+')})"
        return re.compile("".join(parts))

    def match(self, name: str) -> Binding | None:
        """Returns the value of each slot in a name, or None if it does not match.

        >>> parse("h.{i}.{t:q,k,v}").match("h.10.k")
        {'i': '10', 't': 1}
        """
        found = self.regex.fullmatch(name)
        if found is None:
            return None
        pairs = zip(self.slots.items(), found.groups(), strict=True)
        return {slot: words.index(text) if words else text for (slot, words), text in pairs}

    def fill(self, binding: Binding) -> str:
        """Writes the name that has these values in its slots."""
        parts = list(self.pieces)
        for at in range(1, len(parts), 2):
            words, value = self.slots[parts[at]], binding[parts[at]]
            parts[at] = words[int(value)] if words else str(value)
        return "".join(parts)


def parse(text: str) -> Template:
    pieces = _SLOT.split(text)
    if any(brace in literal for literal in pieces[::2] for brace in "{}"):
        raise UsageError(f"'{text}' has an unpaired brace", "Write a slot as {i} or {t:a,b}")
    slots: dict[str, tuple[str, ...] | None] = {}
    for at in range(1, len(pieces), 2):
        slot, colon, listed = (part.strip() for part in pieces[at].partition(":"))
        words = _words(listed) if colon else None
        if not (slot.isidentifier() or (slot == ANY and not colon)):
            raise UsageError(f"{{{pieces[at]}}} is no slot", "Write {i}, {t:a,b} or {*}")
        if words and ("" in words or len(set(words)) < len(words)):
            raise UsageError(f"{{{pieces[at]}}} has an empty or a repeated word", "List each once")
        if words and slots.get(slot) not in (None, words):
            raise UsageError(f"'{text}' gives {{{slot}}} two lists of words", "Use one")
        pieces[at], slots[slot] = slot, words or slots.get(slot)
    _require_few(math.prod(len(words) for words in slots.values() if words), text)
    return Template(tuple(pieces), slots)


def _require_few(count: int, text: str) -> None:
    if count > MOST_NAMES:
        raise UsageError(f"'{text}' lists over {MOST_NAMES:,} names", "Write {i} for any number")


def places(counts: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Yields the indices into an array of this shape, in order, without listing them first."""
    if not counts:
        return iter([()])
    return ((first, *rest) for first in range(counts[0]) for rest in places(counts[1:]))


def _words(listed: str) -> tuple[str, ...]:
    words: list[str] = []
    for word in map(str.strip, listed.split(",")):
        if span := _RANGE.fullmatch(word):
            first, last = int(span[1]), int(span[2])
            _require_few(len(words) + abs(last - first), listed)
            numbers = range(first, last + 1) if first <= last else range(first, last - 1, -1)
            width = len(span[1]) if span[1].startswith("0") else 0
            words += [str(number).zfill(width) for number in numbers]
        else:
            words.append(word)
    return tuple(words)


def parse_pair(source: str, target: str) -> tuple[Template, Template]:
    """Parses both sides of a map. Words that one side lists for a slot hold for both."""
    a, b = parse(source), parse(target)
    if (ANY in a.slots) != (ANY in b.slots):
        raise UsageError("{*} must be in both names")
    for slot in a.slots.keys() & b.slots.keys():
        ours, theirs = a.slots[slot], b.slots[slot]
        if ours and theirs and len(ours) != len(theirs):
            raise UsageError(
                f"{{{slot}}} has {len(ours)} words in the source and {len(theirs)} in the target",
                "They pair by position, so give as many",
            )
    a, b = (
        Template(one.pieces, {s: words or other.slots.get(s) for s, words in one.slots.items()})
        for one, other in ((a, b), (b, a))
    )
    return a, b


def no_source(template: str, names: Collection[str]) -> str:
    """Says that a template matches no name, and which names come nearest."""
    shapes = [re.sub(r"\{[^}]*\}", "{i}", found.label) for found in fold(names)]
    near = nearest(template, dict.fromkeys(shapes)) or natural_order(names)[:3]
    regex = "This rule takes templates, not regexes. " if re.search(r"\\|\.\*|\(", template) else ""
    return f"{quoted([template])} matches no name. {regex}The nearest are {quoted(near)}."
