"""Shortens long tables and lists of names, the same in every report.

The last row then holds the rest, for a page or `all_rows` to show.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from paramtree._core.leaves.roles import optimizer_prefix
from paramtree._core.names.folding import Fold, fold_subtrees
from paramtree._core.units import plural
from paramtree._rendering.blocks import Block, Line, Row, Sign, Table


def first_rows(rows: Sequence[Row], most: int) -> list[Row]:
    """Keeps at most `most` rows. The last then stands for the rest."""
    if len(rows) <= most:
        return list(rows)
    rest = rows[most - 1 :]
    return [*rows[: most - 1], Row([f"... and {len(rest):,} more"], rest[0].sign, rest)]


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


def count_cell(found: Fold) -> list[str]:
    """Makes the cell that says how many leaves a row stands for."""
    return [plural(len(found.names), "leaf") if len(found.names) > 1 else ""]


def name_rows(sign: Sign, names: Collection[str], within: Iterable[str], most: int) -> list[Row]:
    """Makes rows that list names, with one row for each whole subtree of `within`."""
    return folded_rows(sign, fold_subtrees(names, within, most) if names else [], most, count_cell)


def weights_first(sign: Sign, names: Collection[str], within: Collection[str], most: int) -> Table:
    """Lists leaves as `name_rows` does. Beside weights, an optimizer's state gets only one row."""
    optimizer = set(filter(optimizer_prefix, names))
    rows, others = (name_rows(sign, x, within, most) for x in (set(names) - optimizer, optimizer))
    if rows and others:
        others = [Row([f"... and {plural(len(optimizer), 'leaf')} of the optimizer"], sign, others)]
    return Table("<<", rows + others, indent=True)


def in_full(blocks: Iterable[Block]) -> list[Block]:
    """Replaces each row that stands for several with those rows."""
    return [x._replace(rows=_opened(x.rows)) if isinstance(x, Table) else x for x in blocks]


def _opened(rows: Sequence[Row]) -> list[Row]:
    return [inner for row in rows for inner in (_opened(row.full) if row.full else [row])]


def with_hint(blocks: Sequence[Block], hint: str) -> list[Block]:
    """Adds a line that says where the rest is, if any table was cut."""
    cut = any(row.full for block in blocks if isinstance(block, Table) for row in block.rows)
    return [*blocks, Line(hint)] if cut else list(blocks)
