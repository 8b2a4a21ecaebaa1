"""Nests an outline's names into rows: all as data for outline.js, and the top ones as a table."""

import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from paramtree._core.errors import printable
from paramtree._core.names.names import family_of, prefixes
from paramtree._core.units import figure, percent, plural, scaled
from paramtree._rendering.blocks import Cell, Histogram, Outline, OutlineNode
from paramtree._rendering.html.markup import bar, payload, text, weight

_ROWS_AT_FIRST = 60
_ROWS_WITHOUT_SCRIPTS = 200
_HEIGHTS = "0123456789abcdefghijklmnopqrstuvwxyz"


@dataclasses.dataclass(eq=False)
class _Row:
    name: str
    node: OutlineNode | None = None
    children: list["_Row"] = dataclasses.field(default_factory=list)
    label: str = ""
    depth: int = 0
    weight: float = 0
    leaves: int = 1
    sign: str = ""

    @property
    def is_total(self) -> bool:
        return self.node is None or self.node.is_total


def draw(outline: Outline) -> str:
    if not outline.nodes:
        return ""
    top = _nest(outline.nodes)
    rows = list(_walk(top))
    titles = list(outline.header)
    if outline.weight_column not in titles and any(row.weight for row in rows):
        titles.append(outline.weight_column)
    cells = {row: _cells(row, titles, outline) for row in rows}
    used = [at for at in range(len(titles)) if any(cells[row][at].text for row in rows)]
    cells = {row: [cells[row][at] for at in used] for row in rows}
    titles = ["name", *(titles[at] for at in used)]
    total = sum(row.weight for row in top)
    opened = _opened(top, _ROWS_AT_FIRST)
    data = {
        "header": [printable(title) for title in titles],
        "total": total,
        "legend": {sign: printable(meaning) for sign, meaning in outline.legend.items()},
        "rows": [_record(row, cells[row], row in opened) for row in rows],
    }
    table = _static_table(top, titles, cells, total)
    return f'<div class="pt-outline" {payload(data)}>{table}</div>{_caption(outline.nodes)}'


def _caption(nodes: Sequence[OutlineNode]) -> str:
    """Says what the histograms show, if there are any."""
    histograms = [node.histogram for node in nodes if node.histogram]
    if not histograms:
        return ""
    said = "A histogram runs from the least of its leaf's finite values to the greatest."
    if samples := [sum(h.counts) for h in histograms if sum(h.counts) < h.total]:
        said += (
            f" For {plural(len(samples), 'leaf')}, it is drawn from a sample of up to "
            f"{max(samples):,} values, which may miss outliers between those ends."
        )
    return f'<div class="pt-quiet">{said}</div>'


def _nest(nodes: Sequence[OutlineNode]) -> list[_Row]:
    root = _Row("")
    known = {"": root}
    for node in nodes:
        parent = root
        for name in filter(None, prefixes(node.name)):
            if name not in known:
                known[name] = _Row(name)
                parent.children.append(known[name])
            parent = known[name]
        if node.name in known and known[node.name].node is None:
            known[node.name].node = node
        else:
            row = _Row(node.name, node)
            parent.children.append(row)
            known.setdefault(node.name, row)
    # A node with no name stands for the whole, as a model does for its modules.
    holder = _Row("", children=[root]) if root.node else root
    holder.depth = -1
    rows = []
    for row in _walk([holder]):
        rows.append(row)
        for at, child in enumerate(row.children):
            while child.is_total and len(child.children) == 1:  # `a/b/c` takes one row.
                child = row.children[at] = child.children[0]
            child.depth = row.depth + 1
            inner = child.name[len(row.name) + 1 :] if row.name else ""
            child.label = inner or child.name or "(all)"
    for row in reversed(rows):
        below = sum(child.weight for child in row.children)
        row.weight = weight(row.node.weight) if row.node else below
        row.leaves = sum(child.leaves for child in row.children) or 1
        signs = {child.sign for child in row.children}
        if row.node and not row.is_total:
            row.sign = row.node.sign
        else:
            row.sign = signs.pop() if len(signs) == 1 else "~"
    return holder.children


def _walk(top: Sequence[_Row], opened: set[_Row] | None = None) -> Iterator[_Row]:
    stack = list(reversed(top))
    while stack:
        row = stack.pop()
        yield row
        if opened is None or row in opened:
            stack += reversed(row.children)


def _opened(top: Sequence[_Row], room: int) -> set[_Row]:
    """The subtrees to show open: all if they fit, or else one of each kind, outermost first."""
    everything = set(_walk(top))
    if len(everything) <= room:
        return everything
    opened, kinds, queue = set(), set(), list(top)
    room, leaves = room - len(top), sum(row.leaves for row in top)
    for row in queue:
        kind = family_of(row.name), len(row.children), row.sign
        # However long, a list that is most of the tree is what the reader came for.
        fits = len(row.children) <= room or 2 * row.leaves > leaves
        if row.children and kind not in kinds and fits:
            opened.add(row)
            kinds.add(kind)
            room -= len(row.children)
            queue += row.children
    return opened


def _cells(row: _Row, titles: Sequence[str], outline: Outline) -> list[Cell]:
    """Returns a cell for each title. A row that does not show its weight yet gets a cell for it."""
    cells = list(row.node.cells) if row.node else []
    cells += [Cell("")] * (len(titles) - len(cells))
    if outline.weight_column in titles:
        at = titles.index(outline.weight_column)
        if not cells[at].text:
            cells[at] = Cell(scaled(row.weight, outline.unit), row.weight)
    return cells


def _record(row: _Row, cells: Sequence[Cell], is_open: bool) -> list[Any]:
    """Encodes a row as the list that tree.js unpacks."""
    node = row.node or OutlineNode("", (), 0)
    record = [
        row.depth,
        printable(row.name),
        printable(row.label),
        row.sign,
        row.weight,
        int(is_open),
        row.leaves if row.is_total else 0,
        [printable(cell.text) for cell in cells],
        [_sortable(cell.value) for cell in cells],
        printable(node.status),
        [printable(name) for name in node.other_names],
    ]
    if node.histogram and any(node.histogram.counts):
        record.append(_encoded(node.histogram))
    return record


def _sortable(value: float | None) -> float | None:
    """Replaces NaN and Inf, which JSON lacks, with numbers that sort first or last."""
    if value is None:
        return None
    if math.isfinite(value):
        return float(value)
    return -sys.float_info.max if value < 0 else sys.float_info.max


def _encoded(histogram: Histogram) -> list[str]:
    """Encodes a histogram as its ends, a digit for each bin's height, and a note on its sample.

    Only an empty bin is 0, so outliers show.
    """
    counts, sample = [int(count) for count in histogram.counts], ""
    if sum(counts) < histogram.total:
        sample = f"a sample of {sum(counts):,} of {histogram.total:,} values"
        if histogram.low < histogram.high:  # The sample may have missed the extremes.
            counts[0], counts[-1] = counts[0] or 1, counts[-1] or 1
    most, top = max(counts), len(_HEIGHTS) - 1
    heights = "".join(_HEIGHTS[math.ceil(count * top / most)] for count in counts)
    return [figure(histogram.low), figure(histogram.high), heights, sample]


def _static_table(
    top: Sequence[_Row], titles: Sequence[str], cells: dict[_Row, list[Cell]], total: float
) -> str:
    """Draws the table that shows without scripts. Names are whole, as styles may be gone too."""
    shown = list(_walk(top, _opened(top, _ROWS_WITHOUT_SCRIPTS)))[:_ROWS_WITHOUT_SCRIPTS]
    head = "".join(f"<th>{text(title)}</th>" for title in (*titles, "share" if total else ""))
    body = ""
    for row in shown:
        name = f"{text(row.sign):1} {text(row.name or row.label)}"
        share = f"{percent(row.weight, total)} {bar(row.weight, total)}" if total else ""
        figures = "".join(f"<td>{text(cell.text)}</td>" for cell in cells[row])
        body += f"<tr><td class=pt-first><div>{name}</div></td>{figures}<td>{share}</td></tr>"
    markup = f'<div class="pt-wide"><table class="pt-still"><tr>{head}</tr>{body}</table></div>'
    if hidden := len(cells) - len(shown):
        more = plural(hidden, "more row")
        markup += f'<div class="pt-quiet">With scripts on (a trusted notebook): {more}.</div>'
    return markup
