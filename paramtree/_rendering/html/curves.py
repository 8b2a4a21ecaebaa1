"""Curves over steps as SVG, beside tables of the series that serve as their legend.

The lines stretch to the width that there is. Labels are placed by percentage, and keep their size.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from paramtree._core.errors import printable
from paramtree._core.units import figure
from paramtree._rendering.blocks import Curves
from paramtree._rendering.html.markup import breakable, payload, text

_WIDTH, _HEIGHT = 600, 300
_TOP, _BOTTOM = 30, 264
_LOG_FROM_RATIO = 100
_MOST_STEPS_WITH_DOTS = 24
_KEYS_A_COLUMN = 14
_HUES = (255, 55, 150, 20, 305, 195, 95, 345)


class _Axis(NamedTuple):
    place: Callable[[float], float]
    ticks: Sequence[float]
    note: str = ""


def draw(curves: Curves) -> str:
    if not curves.steps or not curves.series:
        return ""
    steps = [int(step) for step in curves.steps]
    values = [value for series in curves.series.values() for value in series if value is not None]
    x, y = _step_axis(steps), _value_axis([_clamped(v) for v in values if math.isfinite(v)] or [0])
    xs = [round(x.place(step), 1) for step in steps]
    lines, legend, data = [], [], []
    parts = [name for name in curves.series if name != curves.total]
    colors = {name: _color(index, len(parts)) for index, name in enumerate(parts)}
    for name, series in curves.series.items():
        color = colors.get(name, "currentColor")
        ys = [_height(value, y) for value in series]
        lines.append(f'<g class="pt-series" stroke="{color}">{_marks(xs, ys, series)}</g>')
        last = next((value for value in reversed(series) if value is not None), None)
        legend.append(
            f'<tr class="pt-series"><td class="pt-first"><svg width="14" height="8">'
            f'<path stroke="{color}" d="M1 4h12"/></svg> <div>{breakable(name)}</div></td>'
            f'<td class="pt-number">{figure(last)}</td></tr>'
        )
        data.append([printable(name), ys, [figure(value) for value in series]])
    keys = "".join(
        '<table class="pt-key"><tr><th></th><th class="pt-number">last</th></tr>'
        f"{''.join(legend[at : at + _KEYS_A_COLUMN])}</table>"
        for at in range(0, len(legend), _KEYS_A_COLUMN)
    )
    rules = "".join(f"M0 {y.place(tick):.1f}H{_WIDTH}" for tick in y.ticks)
    names = [printable(name) for name in curves.names]
    axis = printable(curves.axis)
    given = {"steps": steps, "xs": xs, "series": data, "axis": axis, "names": names}
    key = ""
    if not all(map(math.isfinite, values)):
        key = f'<div class="pt-legend"><span>&times; {text(curves.crosses)}</span></div>'
    return (
        f'{key}<div class="pt-curves" {payload(given)}>'
        f'<div class="pt-plot" role="img" aria-label="{text(curves.title)}">'
        f'<svg width="100%" height="{_HEIGHT}">{_labels(x, y, curves.axis)}'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none">'
        f'<path class="pt-rule" d="{rules}"/>{"".join(lines)}<path class="pt-cursor"/></svg>'
        f"</svg></div>{keys}</div>"
    )


def _color(index: int, count: int) -> str:
    """Picks a series' colour: a distinct hue among a few, or a step of a gradient among many."""
    hue = _HUES[index] if count <= len(_HUES) else 300 - 275 * index / (count - 1)
    return f"oklch(0.66 0.15 {hue:.0f})"


def _clamped(value: float) -> float:
    """Clamps a value, so that the arithmetic of an axis cannot overflow or underflow."""
    return math.copysign(min(max(abs(float(value)), 1e-300), 1e300), value) if value else 0.0


def _height(value: float | None, y: _Axis) -> float | None:
    if value is None:
        return None
    return round(y.place(_clamped(value)), 1) if math.isfinite(value) else _TOP - 12


def _marks(xs: Sequence[float], ys: Sequence[float | None], series: Sequence[float | None]) -> str:
    """A line that breaks at each gap, dots where it would not show, and a cross for NaN or Inf."""
    line, dots, crosses = "", "", ""
    points = zip(xs, ys, (v is not None and math.isfinite(v) for v in series), strict=True)
    for finite, group in itertools.groupby(points, lambda point: point[2]):
        run = [f"{x:g} {y:g}" for x, y, _ in group if y is not None]
        if not finite:
            crosses += "".join(f"M{point}m-3-3l6 6m0-6l-6 6" for point in run)
            continue
        line += "M" + "L".join(run)
        if len(run) == 1 or len(xs) <= _MOST_STEPS_WITH_DOTS:
            dots += "".join(f"M{point}h0" for point in run)
    paths = {
        "pt-stroke": line,
        "pt-dots" if "L" in line else "pt-dots pt-points": dots,
        "pt-crosses": crosses,
    }
    return "".join(f'<path class="{kind}" d="{d}"/>' for kind, d in paths.items() if d)


def _labels(x: _Axis, y: _Axis, title: str) -> str:
    """The labels of both axes. A narrow screen leaves out every second step."""
    labels = [f'x="-8" y="{y.place(t) + 4:.1f}" text-anchor="end">{t:.6g}' for t in y.ticks]
    for at, tick in enumerate(x.ticks):
        place = f'x="{x.place(tick) / _WIDTH:.2%}" y="{_BOTTOM + 17}" text-anchor="middle"'
        minor = ' class="pt-minor"' if at % 2 and len(x.ticks) > 3 else ""
        labels.append(f"{place}{minor}>{tick:,.0f}")
    labels.append(f'x="100%" y="{_HEIGHT - 3}" text-anchor="end">{text(title)}')
    labels.append(f'x="-56" y="9">{y.note}')
    return "".join(f"<text {label}</text> " for label in labels)


def _step_axis(steps: Sequence[int]) -> _Axis:
    first, last = min(steps), max(steps)
    if first == last:
        return _Axis(lambda _: _WIDTH / 2, [first])
    gap = max(1, _round_gap(last - first))
    ticks = [n * gap for n in range(math.ceil(first / gap), math.floor(last / gap) + 1)]
    return _Axis(lambda step: _WIDTH * (step - first) / (last - first), ticks)


def _value_axis(values: Sequence[float]) -> _Axis:
    low, high = min(values), max(values)
    positive = [value for value in values if value > 0]
    if low >= 0 and positive and high > _LOG_FROM_RATIO * min(positive):
        return _log_axis(min(positive), high, with_zero=low == 0)
    if low == high == 0:
        high = 1
    elif high - low <= 1e-5 * abs(high):  # Flat, as far as the labels could tell.
        low, high = min(low, 0), max(high, 0)
    gap = _round_gap(high - low)
    first, last = math.floor(low / gap), math.ceil(high / gap)
    return _Axis(
        lambda value: _BOTTOM - (_BOTTOM - _TOP) * (value / gap - first) / (last - first),
        [n * gap for n in range(first, last + 1)],
    )


def _log_axis(low: float, high: float, with_zero: bool) -> _Axis:
    """Makes a logarithmic axis. `with_zero` adds a line for zero below the lowest power of ten."""
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    floor = _BOTTOM - 22 if with_zero else _BOTTOM

    def place(value: float) -> float:
        if not value:
            return _BOTTOM
        return floor - (floor - _TOP) * (math.log10(value) - first) / (last - first)

    powers = range(first, last + 1, math.ceil((last - first) / 7))
    ticks = [10.0**power for power in powers]
    return _Axis(place, [0.0, *ticks] if with_zero else ticks, "log scale")


def _round_gap(span: float) -> float:
    """Picks 1, 2 or 5 times a power of ten, such that about five of them cover `span`."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(n * power for n in (1, 2, 5, 10) if n * power >= span / 6 or n == 10)
