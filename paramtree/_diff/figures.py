"""The pictures of a diff: a heat map by layer and kind of leaf, and the tree of all leaves."""

import math
from collections import defaultdict

from paramtree._core.names import boxed, common_start, natural_order, prefixes, split_at_layer
from paramtree._core.units import figure
from paramtree._diff import diff_view
from paramtree._diff.report import Diff, LeafChange
from paramtree._rendering.blocks import Cell, Figure, HeatMap, Node, Outline

_MOST_CELLS = 20_000


def figures(diff: Diff) -> list[Figure]:
    return [*_heat_maps(diff), _outline(diff)]


def _heat_maps(diff: Diff) -> list[HeatMap]:
    compared = {leaf.name: leaf for leaf in diff.leaves if leaf.rel_l2 is not None and leaf.shape}
    bare = boxed(compared)
    cells = {split_at_layer(bare.get(name, name)): leaf for name, leaf in compared.items()}
    repeated = {key: leaf for key, leaf in cells.items() if key[0][-1:].isdigit()}
    cells = repeated if len({layer for layer, _ in repeated}) > 1 else cells
    layers, kinds = (natural_order({key[side] for key in cells}) for side in (0, 1))
    if diff.equal or not 0 < len(layers) * len(kinds) <= _MOST_CELLS:
        return []
    values = [
        [x.rel_l2 if (x := cells.get((row, kind))) else None for row in layers] for kind in kinds
    ]
    stem = common_start(layers).rstrip("0123456789") if cells is repeated else ""
    title = "Relative change, by layer and kind of leaf" + (f", in {stem}*" if stem else "")
    return [HeatMap(title, kinds, [layer.removeprefix(stem) for layer in layers], values)]


def _outline(diff: Diff) -> Outline:
    def size(leaf: LeafChange) -> int:
        return math.prod(leaf.shape or leaf.new_shape or ())

    nodes, inside = [], defaultdict[str, list[LeafChange]](list)
    for leaf in diff.leaves:
        numbers = zip(
            diff_view.figures(leaf), (leaf.rel_l2, leaf.max_abs, leaf.cosine), strict=True
        )
        status = (
            leaf.status
            if leaf.new_name is None
            else f"now {diff_view.edit(leaf.name, leaf.new_name)[1]}"
        )
        said = diff_view.remarks(leaf)
        said = f"{status}, {said}" if said and leaf.new_name else said or status
        cells = [*(Cell(*pair) for pair in numbers), Cell(said)]
        nodes.append(Node(leaf.name, cells, size(leaf), diff_view.SIGNS.get(leaf.status, "~")))
        for prefix in prefixes(leaf.name):
            inside[prefix].append(leaf)
    for prefix in inside.keys() - {leaf.name for leaf in diff.leaves}:
        compared = [leaf for leaf in inside[prefix] if leaf.distance is not None]
        relative = diff_view.pooled(compared) if compared else None
        nodes.append(
            Node(
                prefix,
                [Cell(figure(relative), relative), *[Cell("")] * 3],
                sum(map(size, inside[prefix])),
            )
        )
    return Outline("Leaves", ["rel L2", "max abs", "cosine", "status"], nodes)
