"""Tells rounding from a fault.

No fixed tolerance can: a softmax of large logits or a variance of values far from zero magnifies
rounding by any amount. So a difference beyond a few roundings is judged by an experiment. The
operations are run again with noise of one rounding's size added to each, and the difference counts
as rounding if the noise moves the result about as far.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._running.program import Node, stream
from paramtree._running.run import MASKED, as_numbers, norm

_SINGLE = float(np.finfo(np.float32).eps)
MARGIN = 4
"""How many times the effect of the noise a difference may be."""
LARGEST = 0.25
"""No larger difference is put down to rounding."""


def epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def narrowest(dtypes: Collection[str]) -> str:
    """The floating-point dtype that rounds most."""
    return max(dtypes, key=epsilon, default="float32")


def few_roundings(dtype: str) -> float:
    """A relative error that is rounding for certain. Narrow dtypes add up their sums in float32."""
    return max(epsilon(dtype), 8 * min(epsilon(dtype), _SINGLE))


def relative_error(array: Array, expected: Array) -> float:
    """The L2 norm of the difference, over that of `expected`. Masked entries do not count."""
    if array.dtype.kind in "biu" or expected.dtype.kind in "biu":
        array, expected = array * 1.0, expected * 1.0
    with np.errstate(all="ignore"):
        distance, scale = norm(array - expected), norm(expected)
        masked = scale > -MASKED and expected.min() < MASKED
        if masked or not math.isfinite(distance + scale) or scale > 1e18:
            aside = (array == expected) & ((expected < MASKED) | (expected > 1e18))
            array, expected = (np.where(aside, 0, x).astype(np.float64) for x in (array, expected))
            distance, scale = norm(array - expected), norm(expected)
    if not math.isfinite(distance):
        return math.inf
    return distance / scale if scale else float(distance > 0)


def with_noise(
    nodes: Sequence[Node], given: Callable[[Node], Any] | None, precision: str, of_tables: str
) -> Any:
    """The array of the last node, when each operation rounds differently.

    Arrays that depend on the inputs get the noise of `precision`. Those that do not, such as a
    table of positions, get that of their own dtype or `of_tables`, whichever is larger.
    """

    def alter(node: Node, array: Any) -> Any:
        exact = not node.computes and node.live and not node.landmark
        if not node.is_float or exact or node.op == "constant" or not node.size:
            return array
        if not node.live and node.size > 1 << 16 and node.origin.weight is not None:
            return array  # The noise on what a large weight meets has the same effect.
        size = epsilon(precision) if node.live else max(epsilon(node.dtype), epsilon(of_tables))
        size = max(size / 2, min(size, _SINGLE) * math.sqrt(_terms(node)) / 4)
        numbers = as_numbers(array)
        with np.errstate(all="ignore"):
            noisy = numbers + numbers * (size * noise(node.shape, node.index))
        if node.op in ("erf", "erfc", "tanh", "logistic"):
            # The other side may take these from a number near 1, as in GELU's `1 + erf`.
            noisy = noisy + min(epsilon(precision), _SINGLE) * noise(node.shape, -node.index)
        # Masks and positions are exact.
        kept = ~(np.abs(numbers) < 1e30) if node.live else numbers == np.round(numbers)
        return jnp.asarray(np.where(kept, numbers, noisy).astype(node.dtype))

    *_, (_, result) = ((n, a if n is nodes[-1] else None) for n, a in stream(nodes, given, alter))
    return result


def noise(shape: tuple[int, ...], seed: int) -> Array:
    """Numbers of mean 0 and variance 1, always the same for a seed."""
    return np.resize(np.roll(_pool(), seed * 7919), shape)


@functools.cache
def _pool() -> Array:
    return np.random.default_rng(0).standard_normal(65521, np.float32)


def _terms(node: Node) -> int:
    """How many terms are added up for each element."""
    if node.op == "dot_general":
        return math.prod(
            node.inputs[0].shape[i] for i in node.eqn.params["dimension_numbers"][0][0]
        )
    if node.op == "conv_general_dilated":
        kernel = node.inputs[1]
        return int(kernel.size // kernel.shape[node.eqn.params["dimension_numbers"].rhs_spec[0]])
    return node.inputs[0].size // node.size if node.op == "reduce_sum" else 1
