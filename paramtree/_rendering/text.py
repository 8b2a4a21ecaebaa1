"""Draws blocks as text, fitted to a width if there is one.

A table that is too wide gives way in this order: its spare columns go; names that start alike get
that start on a line above them; any other long name gets a line of its own. No name is shortened.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from paramtree._core.errors import printable
from paramtree._rendering.blocks import CODE_STYLES, Block, Line, Row, Table

_ANSI = {"-": 31, "+": 32, "~": 33, "error": 31, "warning": 33, "heading": 1}
_GAP = "  "
_INDENT = 4
_NAME_ROOM = 22
"""Spare columns are left out until names have this many characters."""

_NOTE_ROOM = 14
"""The most that is kept free for notes beside figures, if most rows have one."""

_SEPARATOR = r"/|(?<!\.)\.(?!\.)"
Styled = Iterator[tuple[str, str]]


def to_text(blocks: Iterable[Block], *, width: int | None = None, color: bool = False) -> str:
    """Draws blocks as lines of at most `width` characters, with ANSI colours if asked."""
    lines = []
    for block in blocks:
        drawn = _table(block, width) if isinstance(block, Table) else _line(block, width)
        for text, style in drawn:
            lines.append(f"\x1b[{_ANSI[style]}m{text}\x1b[0m" if color and style in _ANSI else text)
    return "\n".join(lines)


def _line(line: Line, width: int | None) -> Styled:
    text = printable(line.text)
    for part in _wrap(text, None if line.style in CODE_STYLES else width, 2):
        yield part, line.style


def _wrap(text: str, width: int | None, indent: int) -> list[str]:
    """Breaks text at spaces, and a word that is longer than a line after a `/`, `.` or `,`."""
    if width is None or len(text) <= width:
        return [text]
    margin, lines = " " * indent, []
    body = text.lstrip(" ~+-")  # A row's indent and sign stay with its first word.
    wrapper = textwrap.TextWrapper(
        width, text.removesuffix(body), margin, break_long_words=False, break_on_hyphens=False
    )
    for line in wrapper.wrap(body):
        while len(line) > width:
            cuts = [found.end() for found in re.finditer(f"{_SEPARATOR}|,", line[:width])]
            if not cuts or cuts[-1] <= indent:
                break
            lines.append(line[: cuts[-1]])
            line = margin + line[cuts[-1] :]
        lines.append(line)
    return lines


def _table(table: Table, width: int | None) -> Styled:
    rows = ([Row(table.header)] if table.header else []) + list(table.rows)
    count = len(table.align)
    grid = [[*map(printable, row.cells), *[""] * (count - len(row.cells))] for row in rows]
    widths = [max((len(cells[i]) for cells in grid), default=0) for i in range(count)]
    margin = 3 if table.indent or any(row.sign for row in rows) else 0
    names = [("", cells[0]) for cells in grid]
    if width is not None and rows:
        room, left_out = _make_room(table, grid, widths, width - margin)
        if left_out:
            yield from _line(Line(f"No room here for {', '.join(left_out)}."), width)
        if table.header:
            names = list(_split_names([cells[0] for cells in grid], room))
        widths[0] = max(len(name) if len(name) <= room else _INDENT for _, name in names)
    for at, (row, cells, (above, name)) in enumerate(zip(rows, grid, names, strict=True)):
        style = "heading" if table.header and not at else row.sign
        start = f" {row.sign:1} " if margin else ""
        lines = [" " * margin + above] if above else []
        if len(name) > widths[0]:
            lines.append(start + name)
            start, name = " " * margin, ""
        text = (start + _join([name, *cells[1:]], widths, table.align)).rstrip()
        if width is not None and len(text) > width and _has_notes(table) and cells[-1]:
            text = text.removesuffix(cells[-1].rstrip()).rstrip()
            if len(text + _GAP + cells[-1]) > width:
                lines.append(text)
                text = " " * (margin + _INDENT)
            text += _GAP + cells[-1]
        for line in filter(None, [*lines, text]):
            yield from ((part, style) for part in _wrap(line, width, margin + _INDENT))


def _has_notes(table: Table) -> bool:
    """Says whether the last column is text with no header, which may leave its place to fit."""
    return len(table.align) > max(1, len(table.header)) and table.align[-1] == "<"


def _make_room(
    table: Table, grid: Sequence[Sequence[str]], widths: list[int], width: int
) -> tuple[int, list[str]]:
    """Sets spare columns' widths to 0 as needed. Returns the room for names, and what is gone."""
    needs = widths[1:]
    if _has_notes(table):
        usual = sorted(len(cells[-1]) for cells in grid)[len(grid) // 2]
        needs[-1] = min(usual, _NOTE_ROOM) if table.header else min(needs[-1], width // 2)
    room, left_out = width - sum(n + len(_GAP) for n in needs if n), []
    for column in table.spare:
        if room < min(widths[0], _NAME_ROOM) and widths[column]:
            room, widths[column] = room + widths[column] + len(_GAP), 0
            left_out.append(_described([cells[column] for cells in grid]))
    return room, left_out


def _described(column: Sequence[str]) -> str:
    """Names a column that is left out, with its value if all rows have the same."""
    header, *cells = column
    return f"{header} (all {cells[0]})" if len(cells) > 1 and len(set(cells)) == 1 else header


def _split_names(names: Sequence[str], room: int) -> Iterator[tuple[str, str]]:
    """Yields for each name a line to print above it, if any, and what is left for its own row.

    >>> list(_split_names(["encoder/mlp/bias", "encoder/mlp/kernel", "head"], 10))
    [('encoder/mlp/', '  bias'), ('', '  kernel'), ('', 'head')]
    """

    def run(start: str) -> int:
        """Counts the names from here on that fit below `start`."""
        end = at
        while end < len(names) and names[end].startswith(start):
            if not 0 < len(names[end]) - len(start) <= room - len(_GAP):
                break
            end += 1
        return end - at

    at = 0
    while at < len(names):
        start = max(_starts(names[at]), key=run, default="") if len(names[at]) > room else ""
        count = run(start) if start else 0
        if count < 2:
            start, count = "", 1
        for offset, name in enumerate(names[at : at + count]):
            yield ("" if offset else start), (_GAP if start else "") + name[len(start) :]
        at += count


def _starts(name: str) -> list[str]:
    """Lists the starts of a name that end between two of its keys, the longest first."""
    word = name.partition(" ")[0]
    starts = [word[: found.end()] for found in re.finditer(_SEPARATOR, word)]
    return [start for start in reversed(starts) if start.count("{") == start.count("}")]


def _join(cells: Sequence[str], widths: Sequence[int], align: str) -> str:
    columns = zip(cells, align, widths, strict=True)
    return _GAP.join(f"{cell:{side}{width}}" for cell, side, width in columns if width)
