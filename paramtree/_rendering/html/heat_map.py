"""A heat map as a table of numbers, each shaded on a logarithmic scale."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paramtree._core.names.names import and_more
from paramtree._core.units import figure, plural
from paramtree._rendering.blocks import Heat, HeatMap
from paramtree._rendering.html.markup import breakable, text

_SHADES = 12
_MOST_DECADES = 6
_MOST_COLUMNS_WITH_NUMBERS = 20
_OTHERS_IN_SIGHT = 16
_MEANINGS = {"bad": "NaN or Inf", "zero": "unchanged", "none": "no such leaf"}


class _Scale(NamedTuple):
    low: float
    high: float


def draw(heat: HeatMap) -> str:
    """Draws the legend, the grid, and the leaves outside it."""
    grid = [
        list(itertools.zip_longest(values, leaves, fillvalue=""))
        for values, leaves in itertools.zip_longest(heat.values, heat.leaves, fillvalue=())
    ]
    cells = [*itertools.chain(*grid), *((value, name) for name, value in heat.others.items())]
    if all(value is None for value, _ in cells):
        return ""
    sizes = [_size(value) for value, _ in cells if _size(value)]
    high = max(sizes, default=1.0)
    scale = _Scale(max(min(sizes, default=1.0), high / 10**_MOST_DECADES), high)
    head = "".join(f"<th><span>{breakable(column)}</span></th>" for column in heat.columns)
    body = "".join(_row(name, row, scale) for name, row in zip(heat.rows, grid, strict=True))
    dense = len(heat.columns) > _MOST_COLUMNS_WITH_NUMBERS
    return (
        f'<div class="pt-legend">{" ".join(_legend(cells, sizes, scale))}</div>'
        + _table(f'<tr class="pt-top"><th class="pt-first"></th>{head}</tr>{body}', dense=dense)
        + _others(heat, scale)
    )


def _others(heat: HeatMap, scale: _Scale) -> str:
    rows = [_row(name, [(value, name)], scale) for name, value in heat.others.items()]
    first, rest = rows[:_OTHERS_IN_SIGHT], rows[_OTHERS_IN_SIGHT:]
    if not first:
        return ""
    markup = f'<div class="pt-quiet">Outside the layers</div>{_table("".join(first))}'
    if rest:
        more = plural(len(rest), "more leaf")
        markup += f"<details><summary>{more}</summary>{_table(''.join(rest))}</details>"
    return markup


def _table(rows: str, *, dense: bool = False) -> str:
    style = "pt-heat pt-dense" if dense else "pt-heat"
    return f'<div class="pt-wide"><table class="{style}">{rows}</table></div>'


def _row(name: str, cells: Sequence[tuple[Heat, str]], scale: _Scale) -> str:
    drawn = "".join(_cell(value, leaf, scale) for value, leaf in cells)
    return f'<tr><th class="pt-first"><div>{breakable(name)}</div></th>{drawn}</tr>'


def _legend(
    cells: Sequence[tuple[Heat, str]], sizes: Sequence[float], scale: _Scale
) -> Iterator[str]:
    """Yields a key for each look that a cell has, the worst first."""
    used = {_kind(value) for value, _ in cells}

    def key(kind: str, meaning: str) -> str:
        return f'<span><b><i class="pt-{kind}"></i></b> {meaning}</span>' if kind in used else ""

    yield key("bad", _MEANINGS["bad"])
    if sizes:
        least = ("&le; " if min(sizes) < scale.low else "") + figure(scale.low)
        ramp = "".join(f'<i class="pt-h{shade}"></i>' for shade in range(_SHADES))
        yield f"<span>{least} <b>{ramp}</b> {figure(scale.high)}, log scale</span>"
        largest = [leaf for value, leaf in cells if _size(value) == scale.high and leaf]
        where = f": {text(and_more(largest, 1))}" if largest else ""
        yield f'<span><b><i class="pt-max"></i></b> largest{where}</span>'
    words = sorted({value for value, _ in cells if isinstance(value, str)})
    yield key("words", f"not on the scale ({text(', '.join(words))})")
    yield from (key(kind, _MEANINGS[kind]) for kind in ("zero", "none"))


def _size(value: Heat) -> float:
    """The magnitude of a value that has a place on the scale, and otherwise 0."""
    if value is None or isinstance(value, str) or not math.isfinite(value):
        return 0.0
    return abs(float(value))


def _kind(value: Heat) -> str:
    """The class of a value that has no place on the scale."""
    if value is None or isinstance(value, str):
        return "none" if value is None else "words"
    if value == 0:
        return "zero"
    return "" if math.isfinite(value) else "bad"


def _cell(value: Heat, leaf: str, scale: _Scale) -> str:
    kind, (low, high) = _kind(value), scale
    if value is None or isinstance(value, str):
        short, said = text(value or ""), text(value or _MEANINGS[kind])
    else:
        short = re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.2g}")
        said = figure(value) if value else _MEANINGS[kind]
    if size := _size(value):
        place = math.log(max(size, low) / low) / math.log(high / low) if high > low else 1
        kind = f"h{min(int(place * _SHADES), _SHADES - 1)}"
        if size == high:
            kind += " pt-max"
    link = f' data-leaf="{text(leaf)}"' if leaf else ""
    return f'<td class="pt-{kind}" data-value="{said}"{link}><span>{short}</span></td>'
