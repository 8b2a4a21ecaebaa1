"""Tells rounding from a fault.

No fixed tolerance can: a softmax of large logits or a variance of values far from zero magnifies
rounding by any amount. So a difference beyond a few roundings is judged by an experiment. The
operations are run again with noise of one rounding's size added to each, and the difference counts
as rounding if the noise moves the result about as far.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._running.arrays import LARGE, as_numbers, epsilon
from paramtree._running.program import Node

_SINGLE = float(np.finfo(np.float32).eps)
MARGIN = 4
"""How many times the effect of the noise a difference may be."""
LARGEST = 0.25
"""No larger difference is put down to rounding."""
_WHOLE, _HUGE = 1e4, 1e30
"""Between these, a number that follows from the inputs may be whole by chance."""
_SATURATING = ("erf", "erfc", "tanh", "logistic")


def few_roundings(dtype: str) -> float:
    """A relative error that is rounding for certain. Narrow dtypes add up their sums in float32."""
    return max(epsilon(dtype), 8 * min(epsilon(dtype), _SINGLE))


def with_noise(precision: str, inexact: Mapping[Node, float], node: Node, array: Any) -> Any:
    """Returns a node's array as if it had been rounded differently, for `stream` to go on with.

    `inexact` has the nodes that lost more digits than `precision` does, with their noise.
    """
    if not (node.is_float and node.size):
        return array
    size = inexact.get(node, 0.0)
    if not size:
        # The noise on what a large weight meets has the same effect as noise on the weight.
        is_large_weight = node.size > LARGE and node.origin.weight is not None
        is_moved = node.live and not node.computes and not node.comparable
        if is_large_weight or is_moved or node.op == "constant":
            return array
        unit = epsilon(precision)
        size = max(unit / 2, min(unit, _SINGLE) * math.sqrt(_terms(node)) / 4)
    numbers = as_numbers(array)
    with np.errstate(all="ignore"):
        noisy = numbers + numbers * (size * noise(node.shape, node.index))
        if node.op in _SATURATING:
            # The other side may take these from a number near 1, as in GELU's `1 + erf`.
            noisy = noisy + min(epsilon(precision), _SINGLE) * noise(node.shape, -node.index)
        # Masks and positions are exact.
        exact = numbers == np.round(numbers)
        if node.live:
            exact = (exact & (np.abs(numbers) < _WHOLE)) | ~(np.abs(numbers) < _HUGE)
    return np.where(exact, numbers, noisy)


def noise(shape: tuple[int, ...], seed: int) -> Array:
    """Numbers of mean 0 and variance 1, always the same for a seed."""
    pool, size = _pool(), math.prod(shape)
    start = seed * 7919 % pool.size
    if start + size <= pool.size:
        return pool[start : start + size].reshape(shape)
    return np.resize(np.roll(pool, -start), shape)


@functools.cache
def _pool() -> Array:
    return np.random.default_rng(0).standard_normal(65521, np.float32)


def _terms(node: Node) -> int:
    """How many terms are added up for each element."""
    if node.op == "dot_general":
        summed = node.eqn.params["dimension_numbers"][0][0]
        return math.prod(node.inputs[0].shape[axis] for axis in summed)
    if node.op == "conv_general_dilated":
        kernel = node.inputs[1]
        return int(kernel.size // kernel.shape[node.eqn.params["dimension_numbers"].rhs_spec[0]])
    return node.inputs[0].size // node.size if node.op == "reduce_sum" else 1
