"""Lists of names as a few folded rows, the same in every report."""

from collections.abc import Callable, Collection, Iterable, Sequence

from paramtree._core.names.folding import Fold, fold_subtrees
from paramtree._core.units import plural
from paramtree._rendering.blocks import Row, Sign


def folded_rows(
    sign: Sign, folds: Sequence[Fold], most: int, cells: Callable[[Fold], Sequence[str]]
) -> list[Row]:
    """Makes a row for each fold, up to `most`. The last then stands for the rest."""

    def row(found: Fold) -> Row:
        names = [Row([name]) for name in found.names if name != found.label]
        return Row([found.label, *cells(found)], sign, names if len(found.names) > 1 else ())

    rows = [row(found) for found in folds]
    if len(rows) <= most:
        return rows
    rest = sum(len(found.names) for found in folds[most - 1 :])
    return [
        *rows[: most - 1],
        Row([f"... and {plural(rest, 'more leaf')}"], sign, rows[most - 1 :]),
    ]


def name_rows(sign: Sign, names: Collection[str], within: Iterable[str], most: int) -> list[Row]:
    """Makes rows that list names, with one row for each whole subtree of `within`."""
    return folded_rows(sign, fold_subtrees(names, within, most) if names else [], most, count_cell)


def count_cell(found: Fold) -> list[str]:
    """Makes the cell that says how many leaves a row stands for."""
    return [plural(len(found.names), "leaf") if len(found.names) > 1 else ""]
