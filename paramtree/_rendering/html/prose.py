"""Draws lines, code and tables, each with what its text leaves out. They open without scripts."""

import itertools
import re
from collections.abc import Container, Iterator, Mapping, Sequence

from paramtree._core.units import plural
from paramtree._rendering.blocks import CODE_STYLES, Block, Line, Row, Sign, Table
from paramtree._rendering.html.markup import SIGN_CLASSES, breakable, text

_ROWS_IN_SIGHT = 100


def draw(
    blocks: Sequence[Block], legend: Mapping[Sign, str], nodes: Container[str]
) -> Iterator[str]:
    """Yields the headline, the legend of signs, then the rest. A run of code is one piece.

    `nodes` are the names in the outline, which rows and lines can lead to.
    """
    shown = [block for block in blocks if isinstance(block, Line) or not block.text_only]
    first = shown[0] if shown else None
    if isinstance(first, Line):
        classes = f"pt-headline pt-{first.style or 'plain'}"
        headline = _opening(f"<b>{text(title(first))}</b>", first.full)
        yield f'<div class="{classes}" role="heading" aria-level="1">{headline}</div>'
        del shown[0]
    used = {row.sign for block in shown if isinstance(block, Table) for row in block.rows}
    keys = [_key(sign, meaning) for sign, meaning in legend.items() if sign in used]
    if keys:
        yield f'<div class="pt-legend pt-quiet">{" ".join(keys)}</div>'
    for is_code, run in itertools.groupby(shown, lambda b: getattr(b, "style", "") == "code"):
        if is_code:
            lines = [line for line in run if isinstance(line, Line)]
            code = "\n".join(_lines(line.full) or text(line.text) for line in lines)
            yield f'<div class="pt-snippet"><pre class="pt-code">{code}</pre></div>'
        else:
            for block in run:
                yield _line(block) if isinstance(block, Line) else _table(block, nodes)


def title(headline: Line) -> str:
    """Returns a headline's words, without the `#` that it has in a report that prints as code."""
    return headline.text.removeprefix("# ")


def _key(sign: Sign, meaning: str) -> str:
    return f'<span class="{SIGN_CLASSES[sign]}">{_sign(sign)}{text(meaning)}</span>'


def _sign(sign: Sign) -> str:
    return f'<span class="pt-sign">{sign}</span>'


def _lines(full: str) -> str:
    return "\n".join(map(text, full.split("\n")))


def _opening(summary: str, full: str) -> str:
    """Makes markup open to show `full`, if there is any."""
    inside = f'<div class="pt-full">{_lines(full)}</div>'
    return f"<details><summary>{summary}</summary>{inside}</details>" if full else summary


def _line(line: Line) -> str:
    if line.style in CODE_STYLES:  # Each of its columns wraps as a whole, if the screen is narrow.
        columns = "".join(f"<span>{text(x)}</span> " for x in re.split("  +", line.text.strip()))
        return f'<div class="pt-source {SIGN_CLASSES.get(line.style, "")}">{columns}</div>'
    style = (line.style or "plain") if line.text else "gap"
    full = "" if line.full == line.text else line.full
    inside = _opening(text(line.text) + _link(line.link), full)
    return f'<div class="pt-line pt-{style}">{inside}</div>'


def _link(name: str) -> str:
    """Leaves a place for the script to put a button that leads to a row of the outline."""
    return f'<span class="pt-link" data-name="{text(name)}"></span>' if name else ""


def _table(table: Table, nodes: Container[str]) -> str:
    if not table.rows:
        return ""
    signed = any(row.sign for row in table.rows)

    def draw_row(row: Row, inside: str = "", tag: str = "td") -> str:
        first = row.cells[0] if row.cells else ""
        is_node = tag == "td" and first in nodes
        name = breakable(first) + _link(row.link or (first if is_node else ""))
        if row.full:
            name = f"<details><summary>{name}</summary>{inside}</details>"
        sign = _sign(row.sign) if signed else ""
        cells = [f'<{tag} class="pt-first">{sign}<div>{name}</div></{tag}>']
        for cell, side in itertools.zip_longest(row.cells[1:], table.align[1:], fillvalue=""):
            style = " class=pt-number" if side == ">" else ""
            cells.append(f"<{tag}{style}><div>{text(cell)}</div></{tag}>")
        return f'<tr class="{SIGN_CLASSES[row.sign]}">{"".join(cells)}</tr>'

    def with_list(row: Row) -> str:
        return draw_row(row, f'<div class="pt-full">{"<br>".join(_listed(row.full))}</div>')

    def with_rows(row: Row) -> str:
        """Draws a row that opens to show more rows, in the table's own columns."""
        if all(len(inner.cells) == 1 for inner in row.full):
            return with_list(row)
        rest = "".join(map(with_list, row.full))
        opener = f'<tbody class="pt-opener">{draw_row(row)}</tbody>'
        return f'</tbody>{opener}<tbody class="pt-rest">{rest}</tbody><tbody>'

    # What is closed is not laid out, so thousands of rows cost little until they are asked for.
    rows = list(table.rows[:_ROWS_IN_SIGHT])
    if rest := table.rows[_ROWS_IN_SIGHT:]:
        rows.append(Row([plural(len(rest), "more row")], full=rest))
    head = f"<thead>{draw_row(Row(table.header), tag='th')}</thead>" if table.header else ""
    body = f"<tbody>{''.join(map(with_rows, rows))}</tbody>"
    return f'<div class="pt-wide"><table class="pt-table">{head}{body}</table></div>'


def _listed(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        yield text("  ".join(row.cells).rstrip())
        yield from _listed(row.full)
