"""The pictures of a diff: a heat map by layer and kind of leaf, and the tree of all leaves."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from paramtree._core.names.boxes import BareNames
from paramtree._core.names.names import common_start, natural_order, prefixes, split_at_layer
from paramtree._core.units import figure
from paramtree._diff.leaf_change import (
    SIGNS,
    LeafChange,
    edit,
    figures,
    is_optimizers,
    pooled,
    remarks,
    resharding,
)
from paramtree._rendering.blocks import Cell, Figure, Heat, HeatMap, Outline, OutlineNode, Sign

_MOST_CELLS = 20_000
_LEGEND: Mapping[Sign, str] = {"-": "only in the first", "+": "only in the second", "~": "differs"}


def draw_figures(leaves: Sequence[LeafChange], bare: BareNames) -> list[Figure]:
    """Makes the figures of a diff's page."""
    return [*_heat_maps(leaves, bare), _outline(sorted(leaves, key=is_optimizers))]


def _heat_maps(leaves: Sequence[LeafChange], bare: BareNames) -> list[HeatMap]:
    """Lays the compared leaves out by layer and kind. The others follow, worst first."""
    cells = {split_at_layer(bare[leaf.name]): leaf for leaf in leaves}
    compared = [key for key, leaf in cells.items() if leaf.rel_l2 is not None and leaf.shape]
    compared = [key for key in compared if not is_optimizers(cells[key])] or compared
    repeated = [key for key in compared if key[0][-1:].isdigit()]
    placed = repeated if len({layer for layer, _ in repeated}) > 1 else compared
    layers, kinds = (natural_order({key[side] for key in placed}) for side in (0, 1))
    if all(x.status == "same" for x in leaves) or not 0 < len(layers) * len(kinds) <= _MOST_CELLS:
        return []
    grid = [[cells.get((layer, kind)) for layer in layers] for kind in kinds]
    names = [[leaf.name if leaf else "" for leaf in row] for row in grid]
    inside = {name for row in names for name in row}
    others = [x for x in leaves if x.name not in inside and x.status not in ("added", "removed")]
    if not all(is_optimizers(cells[key]) for key in placed):  # Moments would take up the scale.
        others = [x for x in others if not is_optimizers(x) or x.kind in ("nan", "inf")]
    others.sort(key=_badness, reverse=True)
    stem = common_start(layers).rstrip("0123456789") if placed is repeated else ""
    heat = HeatMap(
        "Relative change, by layer and kind of leaf" + (f", in {stem}*" if stem else ""),
        kinds,
        [layer.removeprefix(stem) for layer in layers],
        [[_heat(leaf) if leaf else None for leaf in row] for row in grid],
        names,
        {leaf.name: _heat(leaf) for leaf in others},
    )
    return [heat]


def _heat(leaf: LeafChange) -> Heat:
    """A leaf's relative change, or the reason why it has none to compare with the others'."""
    is_counter = not leaf.shape and "int" in (leaf.dtype or "")
    if leaf.rel_l2 is None or is_counter:
        return 0 if leaf.status == "same" else leaf.status
    return "was zero" if leaf.was_zero else leaf.rel_l2


def _badness(leaf: LeafChange) -> tuple[bool, bool, float]:
    heat = _heat(leaf)
    size = heat if isinstance(heat, float) else 0.0
    return math.isnan(size), heat != 0, size


def _outline(leaves: Sequence[LeafChange]) -> Outline:
    def size(leaf: LeafChange) -> int:
        return math.prod(leaf.shape or leaf.new_shape or ())

    nodes, inside = [], defaultdict[str, list[LeafChange]](list)
    for leaf in leaves:
        relative = None if leaf.was_zero else leaf.rel_l2
        numbers = zip(figures(leaf), (relative, leaf.max_abs, leaf.cosine), strict=True)
        said, new_names = [remarks(leaf)], []
        if leaf.new_name is not None:
            said.insert(0, f"now {edit(leaf.name, leaf.new_name)[1]}")
            new_names.append(leaf.new_name)
        if leaf.sharding:
            said.append(resharding(leaf))
        cells = [Cell(*pair) for pair in numbers]
        cells.append(Cell(", ".join(filter(None, said)) or leaf.status))
        status = "NaN or Inf" if leaf.kind in ("nan", "inf") else leaf.status
        sign = SIGNS.get(leaf.status, "~")
        nodes.append(
            OutlineNode(leaf.name, cells, size(leaf), sign, status=status, other_names=new_names)
        )
        for prefix in prefixes(leaf.name):
            inside[prefix].append(leaf)
    for prefix in inside.keys() - {leaf.name for leaf in leaves}:
        compared = [leaf for leaf in inside[prefix] if leaf.distance is not None]
        relative = pooled(compared) if compared else None
        was_zero = relative == math.inf and all(leaf.norm == 0 for leaf in compared)
        cells = [Cell("") if was_zero else Cell(figure(relative), relative), Cell(""), Cell("")]
        cells.append(Cell("was all zeros" if was_zero else ""))
        nodes.append(OutlineNode(prefix, cells, sum(map(size, inside[prefix])), is_total=True))
    return Outline("Leaves", ["rel L2", "max abs", "cosine", "status"], nodes, legend=_LEGEND)
