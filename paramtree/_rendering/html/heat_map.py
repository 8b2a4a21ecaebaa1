"""A heat map as a table of numbers, each shaded on a logarithmic scale."""

import math
import re

from paramtree._core.units import figure
from paramtree._rendering.blocks import HeatMap
from paramtree._rendering.html.markup import text

_SHADES = 12
_MOST_DECADES = 6
_MOST_COLUMNS_WITH_NUMBERS = 20


def draw(heat: HeatMap) -> str:
    values = [value for row in heat.values for value in row]
    if all(value is None for value in values):
        return ""
    sizes = [abs(float(value)) for value in values if value and math.isfinite(value)]
    high = max(sizes, default=1.0)
    low = max(min(sizes, default=1.0), high / 10**_MOST_DECADES)
    head = "".join(f"<th><span>{_breakable(column)}</span></th>" for column in heat.columns)
    body = "".join(
        f"<tr><th>{text(name)}</th>{''.join(_cell(value, low, high) for value in row)}</tr>"
        for name, row in zip(heat.rows, heat.values, strict=True)
    )
    legend = []
    if sizes:
        least = ("&le; " if min(sizes) < low else "") + figure(low)
        ramp = "".join(f'<i class="pt-h{shade}"></i>' for shade in range(_SHADES))
        legend.append(f"{least} <b>{ramp}</b> {figure(high)}, log scale")
    for kind, meaning in (("zero", "unchanged"), ("bad", "NaN or Inf"), ("none", "no such leaf")):
        if any(_kind(value) == kind for value in values):
            legend.append(f'<b><i class="pt-{kind}"></i></b> {meaning}')
    dense = " pt-dense" if len(heat.columns) > _MOST_COLUMNS_WITH_NUMBERS else ""
    return (
        f'<div class="pt-legend">{" ".join(f"<span>{entry}</span>" for entry in legend)}</div>'
        f'<div class="pt-wide"><table class="pt-heat{dense}">'
        f"<tr><th></th>{head}</tr>{body}</table></div>"
    )


def _breakable(name: str) -> str:
    return "<wbr>".join(map(text, re.split(r"(?<=[/._])", name)))


def _kind(value: float | None) -> str:
    """The class of a value that has no place on the scale."""
    if value is None:
        return "none"
    return "zero" if value == 0 else "" if math.isfinite(value) else "bad"


def _cell(value: float | None, low: float, high: float) -> str:
    kind = _kind(value)
    if value is not None and not kind:
        place = (
            math.log(max(abs(float(value)), low) / low) / math.log(high / low) if high > low else 1
        )
        kind = f"h{min(int(place * _SHADES), _SHADES - 1)}"
    short = "" if value is None else re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.2g}")
    return f'<td class="pt-{kind}" data-value="{figure(value)}"><span>{short}</span></td>'
