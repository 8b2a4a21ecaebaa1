"""What only a verification's page has: a ranking of faults, the error as the port runs, a tree."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.names.names import prefixes
from paramtree._core.units import figure
from paramtree._rendering.blocks import (
    Block,
    Cell,
    Curves,
    Line,
    Outline,
    OutlineNode,
    Row,
    Sign,
    Table,
)


class Point(NamedTuple):
    """A value of the port. A fault has no `error` if no one array shows it."""

    order: int
    module: str
    error: float | None


class Mark(NamedTuple):
    """A fault, with each value in which it first shows."""

    place: str
    how: str
    """How far off it is, in words."""
    blocks: Sequence[Block]
    """Its diff, and what else is known of it."""
    points: Sequence[Point]


def ranked(marks: Sequence[Mark]) -> dict[str, Mark]:
    """Numbers the faults from the largest error down. One with no error to measure comes first."""
    worst_first = sorted(marks, key=lambda mark: -_worst(mark.points))
    return {f"#{rank}": mark for rank, mark in enumerate(worst_first, 1)}


def sections(marks: Mapping[str, Mark]) -> Iterator[Block]:
    """Lays out a table of the faults, then each in full. Both lead to its first module's row."""
    links = {rank: _row(mark.points[0].module) for rank, mark in marks.items()}
    rows = [
        Row([f"{rank} {x.place}", _error(x.points).text, f"{len(x.points):,}"], link=links[rank])
        for rank, x in marks.items()
    ]
    if len(rows) > 1:
        yield Table("<>>", rows, [f"{len(rows):,} faults, by size", "error", "times"])
    for rank, (place, how, blocks, _) in marks.items():
        title = f"{rank} {place}: {how}" if how else f"{rank} {place}"
        yield from (Line(), Line(title, "heading", link=links[rank]), *blocks)


def errors_in_order(marks: Mapping[str, Mark], agreeing: Sequence[Point]) -> Curves:
    """Charts the errors of what agrees, and of each fault. Each visit to a module is one point."""
    series = {"agrees": agreeing} | {f"{rank} {x.place}": x.points for rank, x in marks.items()}
    run = [(point, name) for name, points in series.items() for point in points]
    run.sort(key=lambda item: item[0].order)
    values: dict[str, list[float | None]] = {name: [] for name in series}
    modules = []
    for (module, name), visit in itertools.groupby(run, lambda item: (item[0].module, item[1])):
        modules.append(_row(module))
        error = _worst([point for point, _ in visit])
        for key, column in values.items():
            column.append(error if key == name else None)
    return Curves(
        "Relative error, in the order of execution",
        range(1, len(modules) + 1),
        values,
        axis="module",
        names=modules,
        crosses="a fault with no finite error",
    )


def tree(marks: Mapping[str, Mark], agreeing: Sequence[Point], unchecked: Sequence[str]) -> Outline:
    """Lists the modules as they run. Each has the faults and the values in it, at any depth."""
    faults: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    values: dict[str, list[Point]] = defaultdict(list)
    for rank, mark in marks.items():
        for point in mark.points:
            for name in _around(point.module):
                faults[name][rank].append(point)
    for point in agreeing:
        for name in _around(point.module):
            values[name].append(point)
    faulty = [point for mark in marks.values() for point in mark.points]
    run = sorted([*faulty, *agreeing], key=lambda point: point.order)
    modules = [*(point.module for point in run), *unchecked]
    statuses = dict.fromkeys(faults, "holds a fault") | {_row(x.module): "fault" for x in faulty}
    statuses = dict.fromkeys(map(_row, unchecked), "not compared") | statuses
    own, nodes = set(map(_row, modules)), []
    for name in dict.fromkeys(name for module in modules for name in _around(module)):
        found = faults.get(name, {})
        status = statuses.get(name, "agrees" if values[name] else "")
        cells = [
            Cell(" ".join(found)),
            _error([point for points in found.values() for point in points]),
            _error(values[name]),
            Cell(status if status == "not compared" else ""),
        ]
        sign: Sign = "~" if found else ""
        nodes.append(OutlineNode(name, cells, 0, sign, status=status, is_total=name not in own))
    header = ["faults", "off by", "the rest", ""]
    return Outline("Modules, with the largest error of their faults and of the rest", header, nodes)


def _row(module: str) -> str:
    return module or "(own code)"


def _around(module: str) -> Iterator[str]:
    yield from filter(None, prefixes(module))
    yield _row(module)


def _worst(points: Sequence[Point]) -> float:
    errors = [point.error for point in points]
    return max(math.inf if error is None or math.isnan(error) else error for error in errors)


def _error(points: Sequence[Point]) -> Cell:
    measured = [point for point in points if point.error is not None]
    return Cell(figure(_worst(measured)), _worst(measured)) if measured else Cell("")
