"""Lists of names as a few folded rows, the same in every report."""

from collections.abc import Callable, Collection, Iterable, Sequence

from paramtree._core.folding import Fold, fold_subtrees
from paramtree._core.units import plural
from paramtree._rendering.blocks import Row, Sign


def folded_rows(
    sign: Sign, folds: Sequence[Fold], most: int, cells: Callable[[Fold], Sequence[str]]
) -> list[Row]:
    """Makes a row for each fold, up to `most`. The last then counts what is left out."""
    shown = folds if len(folds) <= most else folds[: most - 1]
    rows = [Row([found.label, *cells(found)], sign) for found in shown]
    if rest := sum(len(found.names) for found in folds[len(shown) :]):
        rows.append(Row([f"... and {plural(rest, 'more leaf')}"], sign))
    return rows


def name_rows(sign: Sign, names: Collection[str], within: Iterable[str], most: int) -> list[Row]:
    """Makes rows that list names, with one row for each whole subtree of `within`."""
    return folded_rows(sign, fold_subtrees(names, within, most) if names else [], most, count_cell)


def count_cell(found: Fold) -> list[str]:
    """Makes the cell that says how many leaves a row stands for."""
    return [plural(len(found.names), "leaf") if len(found.names) > 1 else ""]
