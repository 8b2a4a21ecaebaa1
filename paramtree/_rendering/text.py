"""Draws blocks as text. To fit a width, lines wrap and rows take two lines; nothing is cut."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from paramtree._core.errors import printable
from paramtree._rendering.blocks import Block, Line, Row, Table

_ANSI = {"-": 31, "+": 32, "~": 33, "error": 31, "warning": 33, "heading": 1}
_GAP = "  "
_INDENT = 4


def to_text(blocks: Iterable[Block], *, width: int | None = None, color: bool = False) -> str:
    """Draws blocks as lines of at most `width` characters, with ANSI colours if asked."""
    lines = []
    for block in blocks:
        drawn = _table(block, width) if isinstance(block, Table) else _line(block, width)
        for text, style in drawn:
            lines.append(f"\x1b[{_ANSI[style]}m{text}\x1b[0m" if color and style in _ANSI else text)
    return "\n".join(lines)


def _line(line: Line, width: int | None) -> Iterator[tuple[str, str]]:
    text = printable(line.text)
    if width is None or len(text) <= width or line.style == "code":
        yield text, line.style
    else:
        yield from ((part, line.style) for part in _wrap(text, width, 2))


def _wrap(text: str, width: int, indent: int) -> list[str]:
    return textwrap.wrap(
        text, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )


def _table(table: Table, width: int | None) -> Iterator[tuple[str, str]]:
    rows = ([Row(table.header)] if table.header else []) + list(table.rows)
    count = len(table.align)
    grid = [[*map(printable, row.cells), *[""] * (count - len(row.cells))] for row in rows]
    widths = [max((len(cells[i]) for cells in grid), default=0) for i in range(count)]
    margin = 3 * (table.indent or any(row.sign for row in rows))
    if width is not None:
        for column in table.spare:
            if margin + _INDENT + sum(n + len(_GAP) for n in widths[1:] if n) > width:
                widths[column] = 0
        room = width - margin - sum(n + len(_GAP) for n in widths[1:] if n)
        # The names that would push the other columns out get a line of their own.
        fitting = [len(cells[0]) for cells in grid if len(cells[0]) <= room]
        widths[0] = max(fitting, default=0) if room >= widths[0] else max([_INDENT, *fitting])
    for at, (row, cells) in enumerate(zip(rows, grid, strict=True)):
        style = "heading" if table.header and not at else row.sign
        start = f" {row.sign:1} " if margin else ""
        if len(cells[0]) > widths[0]:
            yield start + cells[0], style
            start, cells[0] = " " * margin, ""
        text = (start + _join(cells, widths, table.align)).rstrip()
        if width is not None and len(text) > width:
            yield from ((part, style) for part in _wrap(text, width, margin + _INDENT + len(_GAP)))
        elif text:
            yield text, style


def _join(cells: Sequence[str], widths: Sequence[int], align: str) -> str:
    return _GAP.join(
        [
            cell.ljust(n) if side == "<" else cell.rjust(n)
            for cell, n, side in zip(cells, widths, align, strict=True)
            if n
        ]
    )
