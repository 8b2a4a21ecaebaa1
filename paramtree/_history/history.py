"""Follows the weights through the steps of a run."""

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from paramtree._core.boxes import BareNames
from paramtree._core.errors import FormatError
from paramtree._core.leaf import Leaf
from paramtree._core.names import at_depth, natural_order, split_at_layer
from paramtree._core.patterns import Patterns, check_and_compile_patterns, matching, select
from paramtree._core.roles import OPTIMIZER_STATE
from paramtree._formats.open_path import list_steps, open_path
from paramtree._history.report import History, ModuleHistory, Nonfinite
from paramtree._numerics.changes import Change, Tolerance
from paramtree._numerics.reductions import compare, measure
from paramtree._overview.overview import check_depth
from paramtree._sources import Path


class _State(NamedTuple):
    """One leaf at one step."""

    norm: float
    nan: int
    inf: int
    change: Change | None


def history(run_dir: Path, *, depth: int | None = None, only: Patterns | None = None) -> History:
    """Reports each module's norm and movement over a run, what never moved, and the first NaN.

    A module is a repeated block or a layer, or with `depth` that many keys of a name.

    >>> import numpy as np
    >>> import paramtree as pt
    >>> for step in (1, 2):
    ...     pt.save(f"run/step_{step}.npz", {"body": np.ones(4), "head": np.full(4, step)})
    >>> history("run").frozen
    ['body']
    """
    check_depth(depth)
    damaged: dict[int, str] = {}
    steps: list[int] = []
    modules: dict[str, ModuleHistory] = {}
    names: set[str] = set()
    frozen: set[str] = set()
    first_bad: dict[str, int] = {}
    masks: set[str] = set()
    for step, states, bare in _walk(list_steps(run_dir), only, damaged):
        still = {n for n, state in states.items() if state.change and not state.change.rows}
        frozen = still if len(steps) == 1 else frozen & still
        names.update(states)
        first_bad = {name: step for name, s in states.items() if s.nan or s.inf} | first_bad
        masks = {name for name in frozen if not states[name].nan}
        pooled = {
            m: _pooled([states[n] for n in ns]) for m, ns in _group(states, bare, depth).items()
        }
        for module in modules.keys() | pooled.keys():
            past = modules.setdefault(
                module, ModuleHistory([None] * len(steps), [None] * len(steps))
            )
            norm, movement = pooled.get(module, (None, None))
            past.norm.append(norm)
            past.movement.append(movement)
        steps.append(step)
    # An infinity in a leaf that never moves is a mask, and must not hide a later NaN.
    first = min((step for name, step in first_bad.items() if name not in masks), default=None)
    bad = natural_order(n for n, step in first_bad.items() if step == first and n not in masks)
    return History(
        os.fspath(run_dir),
        steps,
        {module: modules[module] for module in natural_order(modules)},
        natural_order(frozen),
        None if first is None else Nonfinite(first, bad),
        damaged,
        list(names),
    )


def _walk(
    steps: Iterable[tuple[int, str]], only: Patterns | None, damaged: dict[int, str]
) -> Iterator[tuple[int, dict[str, _State], BareNames]]:
    """Yields the state of every leaf at each readable step, with two steps open at a time."""
    patterns = check_and_compile_patterns("(?s).*" if only is None else only)
    old: Mapping[str, Leaf] = {}
    states: dict[str, _State] = {}
    seen: set[str] = set()
    errors = []
    with contextlib.ExitStack() as previous:
        for step, path in steps:
            with contextlib.ExitStack() as current:
                try:
                    checkpoint = current.enter_context(open_path(path))
                    chosen = matching(patterns, checkpoint)
                    new = {name: leaf for name, leaf in checkpoint.items() if name in chosen}
                    old, states = new, _states(old, states, new, f"Step {step}")
                except FormatError as error:
                    errors.append(error)
                    damaged[step] = str(error)
                    continue
                previous.close()
                previous.push(current.pop_all())
            seen.update(checkpoint)
            yield step, states, checkpoint.bare
    if errors and not seen:
        raise errors[0]
    select(seen, patterns)  # A pattern must match in some step.


def _states(
    old: Mapping[str, Leaf], known: Mapping[str, _State], new: Mapping[str, Leaf], label: str
) -> dict[str, _State]:
    """Measures a step's leaves, and compares them with those of the step before."""
    shared = [name for name, leaf in new.items() if name in known and old[name].shape == leaf.shape]
    found = compare([(old[name], new[name]) for name in shared], Tolerance(), label)
    changes = dict(zip(shared, found, strict=True))
    # A comparison gives the new norm too, unless either side had values that it left out.
    states = {
        name: _State(change.norm_b * change.unit, 0, 0, change)
        for name, change in changes.items()
        if not (known[name].nan or known[name].inf or change.nonfinite)
    }
    rest = [name for name in new if name not in states]
    for name, stats in zip(rest, measure([new[name] for name in rest], label), strict=True):
        states[name] = _State(stats.norm, stats.nan, stats.inf, changes.get(name))
    return states


def _group(names: Collection[str], bare: BareNames, depth: int | None) -> dict[str, list[str]]:
    """Groups leaves into the modules that the report has rows for."""
    modules = defaultdict(list)
    for stored in names:
        name = bare[stored]
        if depth:
            module = at_depth(name, depth)
        elif optimizer := OPTIMIZER_STATE.search(name):
            module = name[: optimizer.end() - 1]
        else:
            module = split_at_layer(name)[0] or name
        modules[module].append(stored)
    return modules


def _pooled(states: list[_State]) -> tuple[float, float | None]:
    """Returns the norm and the relative movement of several leaves, taken as one vector."""
    moves = Change()
    changes = [state.change for state in states if state.change]
    for change in changes:
        moves.include(change.norm_a, change.norm_b, change.distance, change.cosine, change.unit)
    norm = math.hypot(*(math.nan if state.nan else state.norm for state in states))
    if any(change.nonfinite for change in changes):
        return norm, math.nan
    return norm, moves.relative if changes else None
