"""Counts the MACs of convolutions.

A *tap* is one multiplication of an input by a kernel element. The gradient of a convolution is
another convolution with the same taps, but its own shapes do not show which of them only multiply
padding or inserted zeros. So each convolution's count is stored under the layouts, lengths and
strides that its two gradients will have, and looked up when they come.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._summary.work import Work


class _Operand(NamedTuple):
    layout: tuple[int, ...]
    lengths: tuple[int, ...]
    step: tuple[int, ...]
    """The dilation of an input or a kernel, and the stride of an output."""

    def swapped(self) -> "_Operand":
        first, second, *spatial = self.layout
        return self._replace(layout=(second, first, *spatial))


class Convolutions:
    """Counts the convolutions of one model, which must be given forward pass first."""

    def __init__(self) -> None:
        self._gradient_taps: dict[Hashable, int] = {}

    def work(
        self, inputs: Sequence[Any], output: Any, params: Mapping[str, Any], *, transposed: bool
    ) -> Work:
        """The work of one convolution. `transposed` says that differentiation made it."""
        layouts = params["dimension_numbers"]
        steps = params["lhs_dilation"], params["rhs_dilation"], params["window_strides"]
        lhs, rhs, out = (
            _Operand(tuple(layout), tuple(array.shape[axis] for axis in layout[2:]), tuple(step))
            for array, layout, step in zip((*inputs, output), layouts, steps, strict=True)
        )
        taps = self._gradient_taps.get((lhs, rhs, out)) if transposed else None
        if taps is None:
            taps = _taps(lhs, rhs, out, params["padding"])
        self._gradient_taps[out, rhs.swapped(), lhs] = taps
        self._gradient_taps[lhs.swapped(), out.swapped(), rhs.swapped()] = taps
        batch, features = (output.shape[axis] for axis in out.layout[:2])
        return Work.of_macs(batch * features * inputs[1].shape[rhs.layout[1]] * taps)


def _taps(lhs: _Operand, rhs: _Operand, out: _Operand, padding: Sequence[Sequence[int]]) -> int:
    """The multiplications for one example and one pair of channels."""
    if set(lhs.step) <= {1}:
        return math.prod(out.lengths) * math.prod(rhs.lengths)
    if set(out.step) == {1}:
        # A transposed convolution: each input meets each weight once.
        return math.prod(lhs.lengths) * math.prod(rhs.lengths)
    # Strided as well: count the taps that miss the inserted zeros.
    return math.prod(
        sum(
            (at * out.step[axis] + tap * rhs.step[axis] - before) % lhs.step[axis] == 0
            for at in range(out.lengths[axis])
            for tap in range(rhs.lengths[axis])
        )
        for axis, (before, _) in enumerate(padding)
    )
