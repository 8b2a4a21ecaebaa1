"""Follows the weights through the steps of a run."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from paramtree._alignment.roles import OPTIMIZER_STATE
from paramtree._core.leaf import Leaf
from paramtree._core.names import boxed, natural_order, prefixes, split_at_layer
from paramtree._core.patterns import Patterns
from paramtree._formats.opening import list_steps, open_path
from paramtree._numerics.changes import Change, Tolerance
from paramtree._numerics.reducing import compare, measure
from paramtree._operations.overview import check_depth
from paramtree._operations.sources import Path, filtered
from paramtree._reports.history import Course, History, Nonfinite


class _State(NamedTuple):
    """One leaf at one step."""

    norm: float
    nan: int
    inf: int
    change: Change | None


def history(run_dir: Path, *, depth: int | None = None, only: Patterns | None = None) -> History:
    """Each module's norm and movement at each step, what never moved, and the first NaN or Inf.

    A module is a repeated block or a layer, or with `depth` that many keys of a name.

    >>> import numpy as np
    >>> run = getfixture("tmp_path")
    >>> for step in (1, 2):
    ...     np.savez(run / f"step_{step}.npz", body=np.ones(4), head=np.full(4, step))
    >>> history(run).frozen
    ['body']
    """
    check_depth(depth)
    steps = list_steps(run_dir)
    courses: dict[str, Course] = {}
    names: set[str] = set()
    frozen: set[str] = set()
    first_bad: dict[str, int] = {}
    masks: set[str] = set()
    for at, states in enumerate(_walk(steps, only)):
        still = {n for n, state in states.items() if state.change and not state.change.rows}
        frozen = still if at == 1 else frozen & still
        names.update(states)
        first_bad = {n: steps[at][0] for n, s in states.items() if s.nan or s.inf} | first_bad
        masks = {name for name in frozen if not states[name].nan}
        for module, members in _modules(states, depth).items():
            course = courses.setdefault(module, Course([None] * len(steps), [None] * len(steps)))
            course.norm[at], course.movement[at] = _pooled([states[name] for name in members])
    # An infinity in a leaf that never moves is a mask, and must not hide a later NaN.
    first = min((step for name, step in first_bad.items() if name not in masks), default=None)
    bad = natural_order(n for n, step in first_bad.items() if step == first and n not in masks)
    return History(
        os.fspath(run_dir),
        [step for step, _ in steps],
        {module: courses[module] for module in natural_order(courses)},
        natural_order(frozen),
        None if first is None else Nonfinite(first, bad),
        list(names),
    )


def _walk(steps: Iterable[tuple[int, str]], only: Patterns | None) -> Iterator[dict[str, _State]]:
    """The state of every leaf at each step, with only two steps open at a time."""
    previous = None
    states: dict[str, _State] = {}
    try:
        for step, path in steps:
            older, previous = previous, open_path(path)
            try:
                leaves = filtered(previous, only).leaves
                states = _states(older.leaves if older else {}, states, leaves, f"Step {step}")
            finally:
                if older is not None:
                    older.close()
            yield states
    finally:
        if previous is not None:
            previous.close()


def _states(
    old: Mapping[str, Leaf], known: Mapping[str, _State], new: Mapping[str, Leaf], label: str
) -> dict[str, _State]:
    shared = [name for name, leaf in new.items() if name in known and old[name].shape == leaf.shape]
    found = compare([(old[name], new[name]) for name in shared], Tolerance(), label)
    changes = dict(zip(shared, found, strict=True))
    # A comparison gives the new norm too, unless either side had values that it left out.
    states = {
        name: _State(change.norm_b, 0, 0, change)
        for name, change in changes.items()
        if not (known[name].nan or known[name].inf or change.nonfinite)
    }
    rest = [name for name in new if name not in states]
    for name, stats in zip(rest, measure([new[name] for name in rest], label), strict=True):
        states[name] = _State(stats.norm, stats.nan, stats.inf, changes.get(name))
    return states


def _modules(names: Collection[str], depth: int | None) -> dict[str, list[str]]:
    bare, modules = boxed(names), defaultdict(list)
    for stored in names:
        name = bare.get(stored, stored)
        if depth:
            module = [*prefixes(name), name][:depth][-1]
        elif optimizer := OPTIMIZER_STATE.search(name):
            module = name[: optimizer.end() - 1]
        else:
            module = split_at_layer(name)[0] or name
        modules[module].append(stored)
    return modules


def _pooled(states: list[_State]) -> tuple[float, float | None]:
    moves = Change()
    changes = [state.change for state in states if state.change]
    for change in changes:
        moves.include(change.norm_a, change.norm_b, change.distance, change.cosine)
    norm = math.hypot(*(math.nan if state.nan else state.norm for state in states))
    if any(change.nonfinite for change in changes):
        return norm, math.nan
    return norm, moves.relative if changes else None
