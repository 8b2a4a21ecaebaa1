"""Writes the rules that make a mended weight from one of the reference's parameters."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import layouts_between
from paramtree._core.leaves.regions import Shape
from paramtree._rules.writing.recipes import Recipe, Stored
from paramtree._rules.writing.rule_writer import write_rules
from paramtree._running.arrays import epsilon, fitted_line, norm, roundings
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node
from paramtree._running.run import Parameter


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
    pairing: Pairing,
    weight: Node,
    array: Array,
    parameters: Sequence[Parameter],
    regrouping: Regrouping | None = None,
    renamed: Mapping[str, str] = {},
) -> list[str]:
    """Rules, as source code, for a weight whose new array is among `parameters` in some layout.

    `renamed` gives other parameters to take in their place.
    """
    for parameter in parameters:
        if not weight.weight or parameter.size != weight.size or parameter.name.endswith("]"):
            continue
        for recipe in _recipes(parameter, weight, array, regrouping):
            whole = _for_leaf(pairing, weight, renamed.get(parameter.name, parameter.name), recipe)
            if whole:
                rules = write_rules({weight.weight: whole}, list(pairing.run.parameters))
                return [repr(rule) for rule in rules]
    return []


def _recipes(
    parameter: Parameter, weight: Node, array: Array, regrouping: Regrouping | None
) -> Iterator[Recipe]:
    """How the parameter becomes the array, judged on the parameter's sample."""
    shape = regrouping.split(array.shape) if regrouping else array.shape
    limit, sample = 2 * epsilon(weight.dtype) + 1e-6, parameter.sample
    stored = (Stored(parameter.name, parameter.shape),)
    for flipped in dict.fromkeys([(), window_axes(weight)]):
        flat = np.flip(array, flipped).ravel()
        for layout, positions in zip(*layouts_between(parameter.shape, shape), strict=True):
            scale, _ = fitted_line(sample, flat[positions])
            scales = roundings(scale) if math.isfinite(scale) else []
            for a, b in [(1, 0), (1, -1), (1, 1), *((a, 0) for a in scales)]:
                distance = norm(sample * a + b - flat[positions])
                if distance <= limit * norm(np.abs(sample * a) + abs(b)):
                    yield Recipe(stored, layout._replace(shape=array.shape), flipped, a, b)


def _for_leaf(pairing: Pairing, weight: Node, name: str, recipe: Recipe) -> Recipe | None:
    """The recipe of a weight's whole leaf, which for one layer of a stack is that of them all."""
    shape = recipe.parts[0].shape
    if weight.layer is None:
        return dataclasses.replace(recipe, parts=(Stored(name, shape),))
    stack = weight.inputs[0]
    number = rf"(?<!\d){weight.layer}(?!\d)"
    names = [re.sub(number, str(layer), name, count=1) for layer in range(stack.shape[0])]
    if len(set(names).intersection(pairing.run.parameters)) < len(names):
        return None
    axis = stack.eqn.params["permutation"][0] if stack.op == "transpose" else 0
    parts = tuple(Stored(it, shape) for it in names)
    layout = recipe.layout._replace(shape=stack.shape[1:])
    return dataclasses.replace(recipe, parts=parts, layout=layout, stack=((axis, len(names)),))
