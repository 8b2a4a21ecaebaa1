"""Writes many names as one: templates for the rules that make leaves, and patterns for `Drop`."""

import bisect
import itertools
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from paramtree._core.names.folding import braces
from paramtree._core.names.names import NUMBER, last_key, modules_of, natural_order, prefixes
from paramtree._rules.basic.templates import parse

T = TypeVar("T")
Pair = tuple[str, str]
"""A rule's source and target."""

_TOKEN = re.compile(r"\{[^}]*\}|[0-9]+|[A-Za-z]+|.", re.DOTALL)
_NUMBER_OR_SLOT = re.compile(r"(\{[^}]*\}|[0-9]+)")
_SLOTS = "ijklm"
_LAST = chr(sys.maxunicode)
_MOST_ROOTS = 32
_MOST_SIBLINGS = 4


class NameIndex:
    """Sorted names, to see quickly what a template would catch."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = sorted(names)

    def catches_only(self, template: str, meant: Collection[str]) -> bool:
        """Whether a template matches no name but those that are meant."""
        parsed, names = parse(template), self._names
        start = parsed.pieces[0]
        near = names[bisect.bisect_left(names, start) : bisect.bisect_left(names, start + _LAST)]
        return all(name in meant for name in filter(parsed.regex.fullmatch, near))


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Gathers the items that have equal keys, in the order of their first."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def grid_template(
    names: Sequence[str], slots: Sequence[tuple[str, int]], bare: Collection[str] = ()
) -> str | None:
    """Writes a template whose slots, of these lengths, run through the names, the last fastest.

    A slot in `bare` lists no words if it counts from 0. Returns None if there is no such template.

    >>> grid_template(["h.0.q", "h.0.k", "h.1.q", "h.1.k"], [("i", 2), ("t", 2)], "i")
    'h.{i}.{t:q,k}'
    """
    if not slots:
        return names[0]
    spans, step = [], len(names)
    for slot, length in slots:
        step //= length
        start, words = _differing(names[: length * step : step])
        spans.append((start, slot, words))
    template, form, done = "", "", 0
    for start, slot, words in sorted(spans):
        listable = all(re.fullmatch(r"[^{},\s]+", word) and ".." not in word for word in words)
        if start < done or not listable or len(set(words)) < len(words):
            return None
        counts = slot in bare and words == [str(at) for at in range(len(words))]
        template += names[0][done:start] + (f"{{{slot}}}" if counts else _listing(slot, words))
        form += names[0][done:start].replace("%", "%%") + f"%({slot})s"
        done = start + len(words[0])
    form += names[0][done:].replace("%", "%%")
    choices = itertools.product(*([(slot, word) for word in words] for _, slot, words in spans))
    fits = all(form % dict(choice) == name for choice, name in zip(choices, names, strict=True))
    return template + names[0][done:] if fits else None


def _differing(names: Sequence[str]) -> tuple[int, list[str]]:
    """Finds where some names start to differ, and the whole words and numbers in which they do."""
    rows = [_TOKEN.findall(name) for name in names]
    if len(rows) == 1:
        number = NUMBER.search(names[0])
        return (number.start(), [number[0]]) if number else (0, [names[0]])
    most = min(map(len, rows))
    start = next((at for at in range(most) if len({row[at] for row in rows}) > 1), most)
    most -= start
    end = next((at for at in range(most) if len({row[-1 - at] for row in rows}) > 1), most)
    if end == most:  # No word may be empty, as it would be for `block` beside `block_1`.
        start, end = (start - 1, end) if start else (0, end - 1)
    return len("".join(rows[0][:start])), ["".join(row[start : len(row) - end]) for row in rows]


def _listing(slot: str, words: Sequence[str]) -> str:
    if len(words) > 1 and all(re.fullmatch("0|[1-9][0-9]{0,4}", word) for word in words):
        return f"{{{slot}:{braces(words)[1:]}"
    return f"{{{slot}:{','.join(words)}}}"


def template_family(template: str) -> tuple[str, ...]:
    """What the templates of repeated layers have in common."""
    return tuple("" if part.isdigit() else part for part in _NUMBER_OR_SLOT.split(template))


def generalize(
    pairs: Sequence[Pair], is_exact: Callable[[str, Sequence[Pair]], bool]
) -> Iterator[tuple[Pair, Sequence[Pair]]]:
    """Joins pairs whose sources differ only in numbers. Yields each result with its members.

    `is_exact` says whether a source template catches nothing but some of the pairs.

    >>> next(generalize([("h.0.w", "b0/w"), ("h.1.w", "b1/w")], lambda *_: True))[0]
    ('h.{i}.w', 'b{i}/w')
    >>> next(generalize([("h.0.w", "pear/w"), ("h.1.w", "fig/w")], lambda *_: True))[0]
    ('h.{i:0,1}.w', '{i:pear,fig}/w')
    """
    if len(pairs) == 1:
        yield pairs[0], pairs
        return
    free = [slot for slot in _SLOTS if "{" + slot not in "".join(pairs[0])]
    if len({template_family(target) for _, target in pairs}) == 1:
        for listed in (False, True):
            found = _slot_for_each_number(pairs, free, listed=listed)
            if found and is_exact(found[0], pairs):
                yield found, pairs
                return
    kinds = _kinds_of_layer(pairs)
    if not kinds:
        slots = [(free[0], len(pairs))]
        source, target = (grid_template(side, slots) for side in zip(*pairs, strict=True))
        if source and target:
            yield (source, target), pairs
            return
    for kind in kinds or [[pair] for pair in pairs]:
        yield from generalize(kind, is_exact)


def _kinds_of_layer(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Splits pairs into a few kinds that repeat, such as each block's `conv1` and its `conv2`."""
    for ignored in (r"_?[0-9]+", r".*[/.]", r".*[/.](?=.*[/.])"):
        kinds = grouped(pairs, lambda pair: re.sub(ignored, "", pair[1]))  # noqa: B023
        if 1 < len(kinds) <= min(len(pairs) // 2, _MOST_SIBLINGS):
            return kinds
    return []


def _slot_for_each_number(
    pairs: Sequence[Pair], free: Sequence[str], *, listed: bool
) -> Pair | None:
    """Gives numbers that vary together one slot, which lists them if they differ or if `listed`."""
    sides = [
        list(zip(*map(_NUMBER_OR_SLOT.split, side), strict=True))
        for side in zip(*pairs, strict=True)
    ]
    varying = [
        {column: _ranks(column) for column in side if len(set(column)) > 1} for side in sides
    ]
    slots = dict(zip(dict.fromkeys(varying[0].values()), free, strict=False))
    if any(sorted(side.values()) != sorted(slots) for side in varying):
        return None

    def written(column: tuple[str, ...], side: int) -> str:
        if column not in varying[side]:
            return column[0]
        slot = slots[varying[side][column]]
        if column in varying[1 - side] and not listed:
            return f"{{{slot}}}"
        return _listing(slot, list(dict.fromkeys(column)))

    source, target = ("".join(written(column, at) for column in sides[at]) for at in (0, 1))
    return source, target


def _ranks(column: Sequence[str]) -> tuple[int, ...]:
    """Numbers a column's values by their first appearance."""
    ranks = {value: rank for rank, value in enumerate(dict.fromkeys(column))}
    return tuple(map(ranks.__getitem__, column))


def widenings(source: str, target: str) -> Iterator[Pair]:
    """Yields a map's two templates, then wider ones with more of their common end as `{*}`.

    Each also comes with the last key kept, for when only that tells its leaves from others.
    """
    yield source, target
    tail = ""
    ours, theirs = _TOKEN.findall(source), _TOKEN.findall(target)
    while ours and theirs and ours[-1] == theirs[-1] and ":" not in ours[-1]:
        tail = ours.pop() + tail
        theirs.pop()
        ends = "".join(ours[-1:] + theirs[-1:])
        starts_key = not ends.strip("/.")
        starts_number = (tail[0].isdigit() or tail[0] == "{") and ends.replace("_", "a").isalpha()
        if starts_key or starts_number:
            wide = "".join(ours) + "{*}", "".join(theirs) + "{*}"
            yield wide
            key = last_key(tail)
            if key and "}" not in key:
                yield wide[0] + key, wide[1] + key


def escape(text: str) -> str:
    """Escapes text for a regex. Unlike `re.escape`, it touches only special characters."""
    return re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", text)


def exact_patterns(names: Collection[str], within: Iterable[str]) -> list[str]:
    r"""Patterns that match all of `names`, and nothing else in `within`.

    >>> names = ["b2/w", "b3/w", "head/b", "head/w"]
    >>> exact_patterns(names, [*names, "b1/w"])
    ['b(2|3)/.*', 'head/.*']
    """
    if not names:
        return []
    others = set(within).difference(names)
    spared = modules_of(others)
    scattered = _by_last_key(names, others, spared)
    roots = {}
    for name in natural_order(name for name in names if last_key(name) not in scattered):
        root = next((name[: len(p) + 1] for p in prefixes(name) if p not in spared), name)
        roots[root] = "" if root == name else ".*"
    if not others and len(roots) > _MOST_ROOTS:
        return [".*"]
    patterns = []
    families = defaultdict(list)
    for root, tail in roots.items():
        parts = NUMBER.split(root)
        families[tuple(parts[::2]), tail].append(parts)
    other_families = set()
    if len(families) < len(roots):
        near = (*others, *(module + separator for module in spared for separator in "/."))
        other_families = {tuple(NUMBER.split(name)[::2]) for name in near}
    for (texts, tail), members in families.items():
        if len(members) > 1 and texts not in other_families:
            patterns.append(r"\d+".join(map(escape, texts)) + tail)
        else:
            patterns += [text + tail for text in _listed(members)]
    # The other way round, a later `Drop` could find nothing left.
    return patterns + [f".*{escape(end)}" for end in scattered]


def _by_last_key(names: Collection[str], others: Collection[str], spared: set[str]) -> list[str]:
    """Finds the last keys, such as `/lora_a`, that only `names` have, in modules that stay."""
    ends = ((name, last_key(name)) for name in names)
    counts = Counter(end for name, end in ends if end and name.removesuffix(end) in spared)
    taken = set(map(last_key, others)) if counts else set()
    return sorted(end for end, count in counts.items() if count > 2 and end not in taken)


def _listed(members: list[list[str]]) -> list[str]:
    """Patterns for names that differ in numbers. The last that varies is a list, as in `(2|3)`."""
    slots = range(1, len(members[0]), 2)
    slot = max((at for at in slots if len({parts[at] for parts in members}) > 1), default=None)
    if slot is None:
        return [escape("".join(members[0]))]
    groups = defaultdict(list)
    for parts in members:
        groups["".join(parts[:slot]), "".join(parts[slot + 1 :])].append(parts[slot])
    return [
        escape(before) + (f"({'|'.join(numbers)})" if numbers[1:] else numbers[0]) + escape(after)
        for (before, after), numbers in groups.items()
    ]
