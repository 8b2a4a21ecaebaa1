"""Shortens long tables. The last row then holds the rest, for a page or `all_rows` to show."""

from collections.abc import Collection, Iterable, Sequence

from paramtree._core.leaves.roles import OPTIMIZER_STATE
from paramtree._core.units import plural
from paramtree._rendering.blocks import Block, Line, Row, Sign, Table
from paramtree._rendering.name_lists import name_rows


def first_rows(rows: Sequence[Row], most: int) -> list[Row]:
    """Keeps at most `most` rows. The last then stands for the rest."""
    if len(rows) <= most:
        return list(rows)
    rest = rows[most - 1 :]
    return [*rows[: most - 1], Row([f"... and {len(rest):,} more"], rest[0].sign, rest)]


def weights_first(sign: Sign, names: Collection[str], within: Collection[str], most: int) -> Table:
    """Lists leaves as `name_rows` does. Beside weights, an optimizer's state gets only one row."""
    optimizer = set(filter(OPTIMIZER_STATE.search, names))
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
