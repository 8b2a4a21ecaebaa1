"""Writes lists of names as templates, so that one rule covers repeated layers."""

import re
from collections.abc import Collection, Sequence

from paramtree._core.names.folding import braces
from paramtree._core.names.names import NUMBER, common_start
from paramtree._rules.basic.templates import parse

_SLOTS = "jklmpqr"


def templates(rows: Sequence[Sequence[str]], stored: Collection[str]) -> list[str]:
    """Writes a template for each column of names, such that together they stand for the rows.

    The first column holds stored names, and its template matches nothing else in `stored`.

    >>> templates([["h.0.w", "b0/w"], ["h.1.w", "b1/w"]], ["h.0.w", "h.1.w"])
    ['h.{i}.w', 'b{i}/w']
    >>> templates([["h.0.w", "pear/w"], ["h.1.w", "fig/w"]], ["h.0.w", "h.1.w"])
    ['h.{i:0,1}.w', '{i:pear,fig}/w']
    """
    columns = list(zip(*rows, strict=True))
    if len(rows) == 1:
        return list(rows[0])
    numbered = [_numbered(column) for column in columns]
    if all(numbered) and len({found[1] for found in numbered if found}) == 1:
        written = [found[0] for found in numbered if found]
        if matches_only(written[0], columns[0], stored):
            return written
    return [listed(column) for column in columns]


def stack_template(names: Sequence[str], stored: Collection[str]) -> str:
    """Writes a template whose slot `i` runs through the layers of a stack, in this order."""
    template, numbers = _numbered(names) or ("", ())
    counts = numbers == (tuple(map(str, range(len(names)))),)
    return template if counts and matches_only(template, names, stored) else listed(names)


def matches_only(template: str, names: Collection[str], stored: Collection[str]) -> bool:
    """Says whether a template matches nothing in `stored` but these names."""
    return set(filter(parse(template).regex.fullmatch, stored)) <= set(names)


def _numbered(names: Sequence[str]) -> tuple[str, tuple[tuple[str, ...], ...]] | None:
    """For names that differ only in numbers, gives the template and each slot's numbers."""
    parts = [NUMBER.split(name) for name in names]
    if len({tuple(each[::2]) for each in parts}) > 1:
        return None
    varying = [at for at in range(1, len(parts[0]), 2) if len({each[at] for each in parts}) > 1]
    if len(varying) > len(_SLOTS):
        return None
    slots = dict(zip(varying, ["i", *_SLOTS], strict=False))
    template = "".join(f"{{{slots[at]}}}" if at in slots else x for at, x in enumerate(parts[0]))
    return template, tuple(tuple(each[at] for each in parts) for at in varying)


def listed(names: Sequence[str]) -> str:
    """Writes one slot that lists the part in which some distinct names differ."""
    start = re.sub(r"[^/._]*\Z", "", common_start(names))
    end = re.sub(r"\A[^/.]*", "", common_start([name[len(start) :][::-1] for name in names])[::-1])
    if not all(words := [name[len(start) : len(name) - len(end)] for name in names]):
        start, words, end = "", list(names), ""
    plain = all(re.fullmatch("0|[1-9][0-9]{0,4}", word) for word in words)
    return f"{start}{{i:{braces(words)[1:-1] if plain else ','.join(words)}}}{end}"
