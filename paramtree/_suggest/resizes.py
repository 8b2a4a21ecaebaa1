"""Finds the embedding tables whose length has changed, and the `Resize` for each.

A leaf of the model that is to be resized is matched by the shape that it would have had without
the change. So the matching needs to know nothing of it, whatever else has changed too.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import natural_order
from paramtree._rules.basic.resizing import MOST_PREFIX_TOKENS, grid_prefixes
from paramtree._rules.basic.rules import Resize
from paramtree._rules.writing.recipes import Picked, Source
from paramtree._suggest import doubts, vocabulary
from paramtree._suggest.doubts import Doubt
from paramtree._suggest.layers import find_field, shapes_of

OVERLAP = Resize("", "overlap")

_MAY_BE_A_TABLE = re.compile("pos(?!t)|emb|wte|wpe|shared.weight|tok|rel|rpe")


class Resizing(NamedTuple):
    """The shape that a leaf of the model is matched by, and the rule that then fits it."""

    shape: Shape
    rule: Resize
    """Its pattern is still empty."""
    doubt: Doubt


class _ChangedTable(NamedTuple):
    """A stored table, and one of the model's that has another length."""

    stored: str
    model: str
    old: int
    new: int
    has_positions: bool
    is_relative: bool
    """Whether its rows are distances, so that the middle row means the same in both."""
    is_grid: bool
    """Whether the positions seem to be an image's."""


def find_resizes(stored: Mapping[str, Shape], model: Mapping[str, Shape]) -> dict[str, Resizing]:
    """Says how to resize each of the model's tables, and the leaves as long as a vocabulary."""
    resizes, old_lengths = {}, {}

    def resize(name: str, shape: Shape, rule: Resize) -> None:
        resizes[name] = Resizing(shape, rule, doubts.RESIZED.about(shape))

    for table in _changed_tables(stored, model):
        if rule := _rule_for(table):
            *batch, _, width = model[table.model]
            resize(table.model, (*batch, table.old, width), rule)
        if not table.has_positions:
            old_lengths[table.new] = table.old
    if old_lengths:
        given = {tuple(sorted(shape)) for shape in stored.values()}
        layers = {tuple(sorted(shape[1:])) for shape in stored.values() if len(shape) > 1}
        for name, shape in model.items():
            before = tuple(old_lengths.get(length, length) for length in shape)
            if name in resizes or len(shape) > 2 or tuple(sorted(before)) not in given:
                continue
            # A hidden width may happen to equal the new vocabulary.
            is_new = tuple(sorted(shape)) not in given and tuple(sorted(shape)) not in layers
            if is_new or stored.get(name) == before != shape:
                resize(name, before, OVERLAP)
    return resizes


def remove_class_tokens(stored: dict[str, Source], model: Mapping[str, Shape]) -> list[str]:
    """Takes the rows of class tokens off each grid of positions, if the model's has none.

    Returns the names of those grids.
    """
    tables = _changed_tables(shapes_of(stored), model)
    grids = {x.stored: x for x in tables if x.is_grid and _class_tokens(x.old, x.new)}
    for name, table in grids.items():
        rows = range(_class_tokens(table.old, table.new), table.old)
        stored[name] = Picked(stored[name], len(stored[name].shape) - 2, rows)
    return list(grids)


def _rule_for(table: _ChangedTable) -> Resize | None:
    """The rule under which a table's rows keep their meaning, if there is one."""
    prefixes = grid_prefixes(table.old, table.new)
    # Bicubic resampling overshoots, which could make a second moment negative.
    method: Literal["bilinear", "bicubic"] = "bilinear" if find_field(table.model) else "bicubic"
    if table.is_relative:
        # A window of w by w has (2w - 1)^2 distances. An overlap would move the middle row.
        is_window = 0 in prefixes and table.old % 2 == table.new % 2 == 1
        return Resize("", "grid", 0, method) if is_window else None
    if table.is_grid and prefixes:
        return Resize("", "grid", prefixes[0], method)
    if table.is_grid and _class_tokens(table.new, table.old):
        return None  # An overlap would move every position by the new tokens.
    return OVERLAP


def _changed_tables(
    stored: Mapping[str, Shape], model: Mapping[str, Shape]
) -> Iterator[_ChangedTable]:
    """Yields each of the model's tables with the stored ones that it may be, if those agree."""
    theirs = _tables(model)
    ours = _tables(stored) if theirs else {}
    ours, theirs = _changed(ours, theirs), _changed(theirs, ours)
    has_patches = bool(theirs) and any("patch" in name.lower() for name in (*stored, *model))
    for name, (new, width) in theirs.items():
        words = vocabulary.words(name)
        found = [name] if name in ours else natural_order(ours.keys() - model.keys())
        found = [
            old
            for old in found
            if ours[old][1] == width and not vocabulary.contradict(words, vocabulary.words(old))
        ]
        if len(found) > 1 or len(theirs) > 1:
            found = [old for old in found if ("pos" in words) == ("pos" in vocabulary.words(old))]
        if len({ours[old] for old in found}) != 1:
            continue
        for old in found:
            said, length = words | vocabulary.words(old), ours[old][0]
            # The positions of a text have no batch axis or class token.
            has_token = any(n - math.isqrt(n) ** 2 == 1 for n in (length, new))
            is_image = len(stored[old]) > 2 or has_token or (has_patches and "text" not in said)
            positions, relative = bool(said & {"pos", "relative"}), "relative" in said
            is_grid = positions and is_image and not relative
            yield _ChangedTable(old, name, length, new, positions, relative, is_grid)


def _tables(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """The length and the width of each embedding table."""
    found = {}
    for name in natural_order(name for name in shapes if _MAY_BE_A_TABLE.search(name.lower())):
        shape, words = shapes[name], vocabulary.words(name)
        is_positions = "pos" in words and (math.prod(shape[:-2]) == 1 or "relative" in words)
        is_matrix = len(shape) == 2 and (vocabulary.is_table(name) or "relative" in words)
        if len(shape) > 1 and (is_positions or is_matrix):
            found[name] = shape[-2:]
    return found


def _changed(ours: Mapping[str, Shape], theirs: Mapping[str, Shape]) -> dict[str, Shape]:
    """Our tables whose namesake has another shape, or whose shape no table of theirs has."""
    shapes = set(theirs.values())
    return {n: s for n, s in ours.items() if theirs.get(n, s) != s or s not in shapes}


def _class_tokens(old: int, new: int) -> int:
    """How many more rows come before a square grid in `old` rows than in `new`, which has none.

    >>> _class_tokens(197, 196), _class_tokens(197, 576), _class_tokens(197, 577)
    (1, 1, 0)
    """
    extra = old - math.isqrt(old) ** 2
    return extra if math.isqrt(new) ** 2 == new and extra <= MOST_PREFIX_TOKENS else 0
