"""Draws lines, code and tables, each with what its text leaves out. They open without scripts."""

import itertools
from collections.abc import Iterator, Sequence

from paramtree._core.units import plural
from paramtree._rendering.blocks import Block, Line, Row, Table
from paramtree._rendering.html.markup import text

_ROWS_IN_SIGHT = 100
_SIGN_CLASSES = {"": "", "-": "pt-removed", "+": "pt-added", "~": "pt-changed"}


def draw(blocks: Sequence[Block]) -> Iterator[str]:
    """Yields the headline, then the other blocks, with each run of code as one piece."""
    shown = [block for block in blocks if isinstance(block, Line) or not block.text_only]
    if shown and isinstance(first := shown[0], Line):
        classes = f"pt-headline pt-{first.style or 'plain'}"
        headline = _opening(f"<b>{text(first.text)}</b>", first.full)
        yield f'<div class="{classes}" role="heading" aria-level="1">{headline}</div>'
        del shown[0]
    for is_code, run in itertools.groupby(shown, lambda b: getattr(b, "style", "") == "code"):
        if is_code:
            lines = [line for line in run if isinstance(line, Line)]
            code = "\n".join(_lines(line.full) or text(line.text) for line in lines)
            yield f'<div class="pt-snippet"><pre class="pt-code">{code}</pre></div>'
        else:
            yield from (_line(block) if isinstance(block, Line) else _table(block) for block in run)


def _lines(full: str) -> str:
    return "\n".join(map(text, full.split("\n")))


def _opening(summary: str, full: str) -> str:
    """Makes markup open to show `full`, if there is any."""
    inside = f'<div class="pt-full">{_lines(full)}</div>'
    return f"<details><summary>{summary}</summary>{inside}</details>" if full else summary


def _line(line: Line) -> str:
    style = (line.style or "plain") if line.text else "gap"
    full = "" if line.full == line.text else line.full
    return f'<div class="pt-line pt-{style}">{_opening(text(line.text), full)}</div>'


def _table(table: Table) -> str:
    if not table.rows:
        return ""
    signed = any(row.sign for row in table.rows)

    def draw_row(row: Row, tag: str, depth: int) -> str:
        name, *others = map(text, row.cells or [""])
        name = f"<details><summary>{name}</summary></details>" if row.full else name
        cells = [f'<{tag} class="pt-sign">{text(row.sign)}</{tag}>'] if signed else []
        cells.append(f'<{tag} class="pt-first pt-depth{depth}">{name}</{tag}>')
        for cell, side in itertools.zip_longest(others, table.align[1:], fillvalue=""):
            cells.append(f"<{tag}{' class=pt-number' * (side == '>')}>{cell}</{tag}>")
        return f'<tr class="{_SIGN_CLASSES[row.sign]}">{"".join(cells)}</tr>'

    def draw_rows(rows: Sequence[Row], depth: int) -> str:
        head = f"<thead>{draw_row(Row(table.header), 'th', 0)}</thead>" if table.header else ""
        body = ""
        for row in rows:
            body += draw_row(row, "td", depth)
            if row.full:
                inner, span = draw_rows(row.full, depth + 1), len(table.align) + signed
                body += f'<tr class="pt-rest"><td colspan="{span}">{inner}</td></tr>'
        return f'<table class="pt-table">{head}{body}</table>'

    # What is closed is not laid out, so thousands of rows cost little until they are asked for.
    rows = list(table.rows[:_ROWS_IN_SIGHT])
    if rest := table.rows[_ROWS_IN_SIGHT:]:
        rows.append(Row([plural(len(rest), "more row")], full=rest))
    return f'<div class="pt-wide">{draw_rows(rows, 0)}</div>'
