"""The pictures of a diff: a heat map by layer and kind of leaf, and the tree of all leaves."""

import math
from collections import defaultdict
from collections.abc import Sequence

from paramtree._core.boxes import BareNames
from paramtree._core.names import common_start, natural_order, prefixes, split_at_layer
from paramtree._core.units import figure
from paramtree._diff.leaf_change import SIGNS, LeafChange, edit, figures, pooled, remarks
from paramtree._rendering.blocks import Cell, Figure, HeatMap, Node, Outline

_MOST_CELLS = 20_000


def draw_figures(leaves: Sequence[LeafChange], bare: BareNames) -> list[Figure]:
    """Makes the figures of a diff's page."""
    return [*_heat_maps(leaves, bare), _outline(leaves)]


def _heat_maps(leaves: Sequence[LeafChange], bare: BareNames) -> list[HeatMap]:
    cells = {split_at_layer(bare[x.name]): x for x in leaves if x.rel_l2 is not None and x.shape}
    repeated = {key: leaf for key, leaf in cells.items() if key[0][-1:].isdigit()}
    cells = repeated if len({layer for layer, _ in repeated}) > 1 else cells
    layers, kinds = (natural_order({key[side] for key in cells}) for side in (0, 1))
    if all(x.status == "same" for x in leaves) or not 0 < len(layers) * len(kinds) <= _MOST_CELLS:
        return []
    values = [
        [x.rel_l2 if (x := cells.get((row, kind))) else None for row in layers] for kind in kinds
    ]
    stem = common_start(layers).rstrip("0123456789") if cells is repeated else ""
    title = "Relative change, by layer and kind of leaf" + (f", in {stem}*" if stem else "")
    return [HeatMap(title, kinds, [layer.removeprefix(stem) for layer in layers], values)]


def _outline(leaves: Sequence[LeafChange]) -> Outline:
    def size(leaf: LeafChange) -> int:
        return math.prod(leaf.shape or leaf.new_shape or ())

    nodes, inside = [], defaultdict[str, list[LeafChange]](list)
    for leaf in leaves:
        numbers = zip(figures(leaf), (leaf.rel_l2, leaf.max_abs, leaf.cosine), strict=True)
        status = (
            leaf.status if leaf.new_name is None else f"now {edit(leaf.name, leaf.new_name)[1]}"
        )
        said = remarks(leaf)
        said = f"{status}, {said}" if said and leaf.new_name else said or status
        cells = [*(Cell(*pair) for pair in numbers), Cell(said)]
        nodes.append(Node(leaf.name, cells, size(leaf), SIGNS.get(leaf.status, "~")))
        for prefix in prefixes(leaf.name):
            inside[prefix].append(leaf)
    for prefix in inside.keys() - {leaf.name for leaf in leaves}:
        compared = [leaf for leaf in inside[prefix] if leaf.distance is not None]
        relative = pooled(compared) if compared else None
        nodes.append(
            Node(
                prefix,
                [Cell(figure(relative), relative), *[Cell("")] * 3],
                sum(map(size, inside[prefix])),
            )
        )
    return Outline("Leaves", ["rel L2", "max abs", "cosine", "status"], nodes)
