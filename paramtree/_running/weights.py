"""Recognises a port's weights among the parameters of its reference, by their values."""

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout, layouts_between
from paramtree._running.arrays import Moments, as_numbers, elements_at, epsilon, narrowest, rounded
from paramtree._running.program import Evaluation, Node
from paramtree._running.run import Parameter


def read_weight(node: Node) -> Array:
    """The port's own values of a weight."""
    return as_numbers(Evaluation()[node])


def weights_of(nodes: Iterable[Node]) -> list[Node]:
    """The floating-point weights that some nodes use, in the order of their use."""
    sources = (source for node in nodes for source in node.inputs)
    return list(dict.fromkeys(s for s in sources if s.weight is not None and s.is_float and s.size))


class Parameters:
    """The parameters of a reference, to be found by an array that has their values."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self._by_size: dict[int, list[Parameter]] = collections.defaultdict(list)
        for parameter in parameters:
            self._by_size[parameter.size].append(parameter)
        self._like: dict[Node, list[Parameter]] = {}

    def laid_out(self, array: Any) -> list[tuple[Parameter, Layout]]:
        """Each parameter and layout that give an array, if both have the narrower one's dtype.

        Only samples are compared.
        """
        found, rows = [], {}
        for parameter in self._by_size.get(array.size, ()):
            dtype = narrowest([array.dtype.name, parameter.dtype])
            layouts, positions = layouts_between(parameter.shape, array.shape)
            if (parameter.shape, dtype) not in rows:
                rows[parameter.shape, dtype] = rounded(elements_at(array, positions), dtype)
            equal = (rows[parameter.shape, dtype] == rounded(parameter.sample, dtype)).all(1)
            found += [(parameter, layouts[at]) for at in np.flatnonzero(equal).tolist()]
        return found

    def like(self, weight: Node) -> list[Parameter]:
        """The parameters that have the same elements as a weight, in any order."""
        if not (weight.is_float and weight.size in self._by_size):
            return []
        if weight not in self._like:
            moments = Moments.of(read_weight(weight))
            self._like[weight] = [
                it
                for it in self._by_size[weight.size]
                if it.is_like(weight.size, moments, max(epsilon(weight.dtype), epsilon(it.dtype)))
            ]
        return self._like[weight]
