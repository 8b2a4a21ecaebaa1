"""Writes the rule that makes a mended weight from one of the reference's parameters."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout, Shape, layouts_between
from paramtree._rules.basic.rules import Map
from paramtree._running import rounding
from paramtree._running.program import Node
from paramtree._running.run import Parameter, norm
from paramtree._verify.causes.case import fitted_line, roundings

_LETTERS = "abcdefghjklmnopq"  # `i` is the layer.


class Regrouping(NamedTuple):
    """Reads an axis as groups of `first` by `second` elements, and swaps those two."""

    axis: int
    first: int
    second: int

    def apply(self, array: Array) -> Array:
        swapped = self._replace(first=self.second, second=self.first)
        parts = array.reshape(swapped.split(array.shape))
        return parts.swapaxes(self.axis + 1, self.axis + 2).reshape(array.shape)

    def split(self, shape: Shape) -> Shape:
        """The shape of the result, with the axis in its three parts."""
        groups = shape[self.axis] // (self.first * self.second)
        return (*shape[: self.axis], groups, self.second, self.first, *shape[self.axis + 1 :])


def window_axes(weight: Node) -> tuple[int, ...]:
    """The axes of a convolution's kernel that lie along the window. Empty for other weights."""
    node = weight
    while node.users and node.op != "conv_general_dilated" and node.shape == weight.shape:
        node = node.users[0]
    if node.op == "conv_general_dilated" and node.inputs[1].shape == weight.shape:
        return tuple(node.eqn.params["dimension_numbers"].rhs_spec[2:])
    return ()


def rules_for(
    weights: Mapping[Node, Array],
    parameters: Sequence[Parameter],
    renamed: Mapping[str, str] | None = None,
    regrouping: Regrouping | None = None,
) -> list[str]:
    """A rule for each weight whose new array is one of `parameters` in some layout, as source code.

    `renamed` gives other parameters to take in their place.
    """
    rules: list[str] = []
    for weight, array in weights.items():
        found = (
            _rule(weight, (renamed or {}).get(it.name, it.name), it.shape, way)
            for it in parameters
            if weight.weight and math.prod(it.shape) == weight.size and not it.name.endswith("]")
            for way in _ways(it, weight, array, regrouping)
        )
        rules += itertools.islice(map(repr, filter(None, found)), 1)
    return rules


class _Way(NamedTuple):
    layout: Layout
    flipped: tuple[int, ...]
    scale: float
    offset: float


def _ways(
    parameter: Parameter, weight: Node, array: Array, regrouping: Regrouping | None
) -> Iterator[_Way]:
    """How the parameter becomes the array, judged on the parameter's sample."""
    shape = regrouping.split(array.shape) if regrouping else array.shape
    limit, sample = 2 * rounding.epsilon(weight.dtype) + 1e-6, parameter.sample
    for flipped in dict.fromkeys([(), window_axes(weight)]):
        flat = np.flip(array, flipped).ravel()
        for layout, positions in zip(*layouts_between(parameter.shape, shape), strict=True):
            scale, _ = fitted_line(sample, flat[positions])
            scales = roundings(scale) if math.isfinite(scale) else []
            for a, b in [(1, 0), (1, -1), (1, 1), *((a, 0) for a in scales)]:
                distance = norm(sample * a + b - flat[positions])
                if distance <= limit * norm(np.abs(sample * a) + abs(b)):
                    yield _Way(layout, flipped, a, b)


def _rule(weight: Node, source: str, shape: Shape, way: _Way) -> Map | None:
    lengths = dict(zip(_LETTERS, way.layout.split, strict=False))
    left = _grouped(lengths, lengths, shape)
    right = _grouped((_LETTERS[axis] for axis in way.layout.order), lengths, weight.shape)
    if left is None or right is None:
        return None
    flip = " ".join(name for axis in way.flipped for name in right[axis]) or None
    # The two shapes give the length of an axis that stands alone, and of the last in a group.
    alone = {group[0] for group in (*left, *right) if len(group) == 1}
    unknown = ([name for name in group if name not in alone] for group in left)
    sizes = {name: lengths[name] for group in unknown for name in group[1:]}
    unchanged = left == right and not flip
    if weight.layer is not None:
        source, count = re.subn(rf"(?<!\d){weight.layer}(?!\d)", "{i}", source, count=1)
        if not count:
            return None
        stack = weight.inputs[0]
        axis = stack.eqn.params["permutation"][0] if stack.op == "transpose" else 0
        right = right[weight.op != "step" :]
        right.insert(axis, ["i"])
        unchanged = unchanged and not axis
    layout = None if unchanged else f"{_written(left)} -> {_written(right)}"
    return Map(source, weight.weight or "", layout, sizes or None, way.scale, way.offset, flip=flip)


def _grouped(
    names: Iterable[str], lengths: Mapping[str, int], shape: Shape
) -> list[list[str]] | None:
    """The names that make up each axis of a shape. None if an axis ends inside one of them."""
    remaining, groups = iter(names), []
    for length in shape:
        group: list[str] = []
        while (size := math.prod(lengths[name] for name in group)) < length:
            group.append(next(remaining))
        if size != length:
            return None
        groups.append(group)
    return groups


def _written(groups: Sequence[Sequence[str]]) -> str:
    return " ".join(f"({' '.join(it)})" if len(it) > 1 else it[0] if it else "1" for it in groups)
