"""Gives a port back the digits that its weights, inputs and constants lost to a 16-bit dtype.

Computing in float32 is not enough to judge a bfloat16 port as one in float32. Its weights are
rounded, and so is the 0.044715 in its GELU, which has more effect than a wrong GELU does.
"""

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout
from paramtree._running.arrays import (
    as_numbers,
    epsilon,
    is_narrow,
    moved_sample,
    narrowest,
    relative_error,
    rounded,
    sample_of,
)
from paramtree._running.program import Evaluation, Node, Program
from paramtree._running.run import Parameter, Read, Run
from paramtree._running.weights import Parameters

_HALVES = ("bfloat16", "float16")
"""Rounding to these is a way to store a model. Rounding to fewer bits makes another model."""
_WELL_KNOWN = (math.sqrt(2 / math.pi), 0.044715, math.sqrt(0.5), math.sqrt(2), 1.702)
"""The constants of the GELUs."""
_FITTING_STEPS = 3


def restore(program: Program, run: Run, values: Evaluation) -> dict[Node, float]:
    """Pins the arrays that are the reference's but for rounding to the reference's.

    Returns those that may be rounded and could not be pinned, each with the size of its rounding.
    """
    inputs = [
        Parameter(name, it.shape, it.sample, it.cast_to or "float32", read=it.read)
        for name, it in run.given.items()
    ]
    theirs = list(run.parameters.values())
    inexact = _restored([it for it in program.inputs.values() if it.is_float], inputs, values)
    inexact |= _restored([it for it in program.weights if it.is_float], theirs, values)
    # The reference may keep as a rounded buffer what the port computes, such as rotary rates.
    buffers = [it for it in theirs if it.role == "buffer" and it.dtype in _HALVES]
    if buffers:
        tables = [it for it in program.nodes if it.comparable and it.is_float and not it.live]
        sizes = {it.size for it in buffers}
        _restored([it for it in tables if it.size in sizes], buffers, values)
        if any(len(it.shape) > 1 for it in buffers):
            inexact |= dict.fromkeys(tables, epsilon(buffers[0].dtype) / 4)
    return inexact


def _restored(
    nodes: Sequence[Node], theirs: Sequence[Parameter], values: Evaluation
) -> dict[Node, float]:
    stored = {it.dtype for it in theirs if it.dtype in _HALVES}
    finder, inexact = Parameters(theirs), {}

    @functools.cache
    def loses_digits(dtype: str) -> bool:
        return any((rounded(it.sample, dtype) != it.sample).any() for it in theirs)

    for node in nodes:
        if not node.size or not (stored or node.dtype.name in _HALVES):
            continue
        own, dtype = Evaluation()[node], narrowest([node.dtype.name, *stored])
        sample = sample_of(own)
        has_more = (rounded(sample, dtype) != sample).any()
        if dtype not in _HALVES or not (has_more or loses_digits(dtype)):
            continue
        found = finder.laid_out(own)
        if any(np.array_equal(moved_sample(own, it.shape, way), it.sample) for it, way in found):
            continue
        for parameter, layout in found:
            if parameter.read:
                make = functools.partial(_laid_out, parameter.read, layout)
                if np.array_equal(rounded(make(), dtype), rounded(own, dtype)):
                    values.pin(node, make)
                    break
        else:
            if node.dtype.name in _HALVES or found or (has_more and node.weight):
                inexact[node] = epsilon(dtype) / 4
    return inexact


def _laid_out(read: Read, layout: Layout) -> Array:
    return layout.apply(as_numbers(read()))


def round_like(program: Program, run: Run) -> bool:
    """Rounds the port's numbers as a narrow JAX reference has. Returns whether any changed."""
    if run.precision not in _HALVES:
        return False
    theirs, changed = run.constants, False
    for node in program.nodes:
        if node.op == "constant" and node.size == 1 and node.is_float:
            own = float(as_numbers(node.compute()).item())
            number = float(rounded(own, run.precision))
            if number not in theirs or not _may_be_rounded(number):
                continue
            if not any(math.isclose(own, it, rel_tol=1e-6) for it in theirs):
                _set_number(node, number)
                changed = True
    return changed


def _set_number(node: Node, number: float) -> None:
    node.compute = functools.partial(np.full, node.shape, number, np.float32)


def _may_be_rounded(number: float) -> bool:
    """A number that is exact in three digits, or a mask's, is as it was written."""
    return abs(number) < 1e4 and number != float(f"{number:.3g}")


class Literals:
    """The numbers in a model's code that were rounded to a narrow dtype when it was traced.

    Each starts as a well-known number, or one of `theirs`, that rounds to it.
    """

    def __init__(self, program: Program, theirs: Iterable[float] = ()) -> None:
        self._nodes: dict[tuple[float, Any], list[Node]] = collections.defaultdict(list)
        for node in program.nodes:
            if node.op == "constant" and node.size == 1 and is_narrow(node.dtype):
                number = float(rounded(node.compute(), node.dtype).item())
                if _may_be_rounded(number):
                    self._nodes[number, node.dtype].append(node)
        self._keys = {node: key for key, nodes in self._nodes.items() for node in nodes}
        known = np.array([*theirs, *_WELL_KNOWN, *(-it for it in _WELL_KNOWN)])
        for number, dtype in self._nodes:
            fitting = known[rounded(known, dtype) == number]
            if fitting.size:
                self._set({(number, dtype): fitting[-1]})

    def __bool__(self) -> bool:
        return bool(self._nodes)

    def fit(self, values: Evaluation, nodes: Sequence[Node], expected: Array, limit: float) -> bool:
        """Looks for numbers that round to those in `nodes`, and make the last equal `expected`.

        They are kept if the error is then within `limit`.
        """
        used = {node: self._keys[node] for node in nodes if node in self._keys}
        keys = list(dict.fromkeys(used.values()))
        if not keys:
            return False
        numbers = np.array([number for number, _ in keys])
        room = np.abs(numbers) * [epsilon(dtype) / 2 for _, dtype in keys]
        finite = np.abs(expected) < 1e4

        def result(moves: Array) -> Array:
            new = dict(zip(keys, numbers + moves * room, strict=True))
            changes = {node: np.full(node.shape, new[key], "f4") for node, key in used.items()}
            return as_numbers(values.trial(nodes, changes))[finite].astype(np.float64)

        moves, wanted = np.zeros(len(keys)), expected[finite]
        for _ in range(_FITTING_STEPS):
            array = result(moves)
            slopes = np.stack([result(moves + step) - array for step in np.eye(len(keys))], 1)
            if not np.isfinite(slopes).all():
                return False
            moves = np.clip(moves + np.linalg.lstsq(slopes, wanted - array, rcond=1e-3)[0], -1, 1)
            if relative_error(result(moves), wanted) <= limit:
                self._set(dict(zip(keys, numbers + moves * room, strict=True)))
                return True
        return False

    def _set(self, numbers: Mapping[tuple[float, Any], float]) -> None:
        for key, number in numbers.items():
            for node in self._nodes[key]:
                _set_number(node, number)
