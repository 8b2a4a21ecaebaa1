"""A fault under examination, and what can be said of it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._running.matching import Match
from paramtree._running.pairing import Pairing, weights_of
from paramtree._running.program import Node
from paramtree._running.run import Parameter


class Cause(NamedTuple):
    """What is wrong, and the node whose line and module to show."""

    text: str | None
    node: Node
    rules: Sequence[str] = ()
    facts: Sequence[str] = ()
    module: str | None = None
    """The module, if it is not the node's."""
    kind: str | None = None
    """What the same mistake in another layer would share, if `text` is about this layer alone."""


class Case:
    """A node that differs from the value that it should have, with the stretch that led to it."""

    def __init__(self, pairing: Pairing, node: Node, match: Match) -> None:
        self.pairing, self.node, self.match = pairing, node, match
        self.array, self.expected = pairing.array(node), match.array()
        self.error = pairing.error(self.array, match)
        self.stretch = pairing.stretch(node)
        self.anchors = [anchor for anchor in pairing.anchors(self.stretch) if anchor.live]
        self.weights = weights_of(self.stretch)
        self.theirs = pairing.leading_to(match.value)
        """The reference's side of the stretch."""

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        """The parameters that the reference uses in its side of the stretch."""
        names = dict.fromkeys(name for value in self.theirs for name in value.parameters)
        return [self.pairing.run.parameters[name] for name in names]

    @property
    def last_computation(self) -> Node:
        """The last operation of the stretch that does more than move numbers."""
        computing = [it for it in self.stretch if it.computes and it.live == self.node.live]
        return computing[-1] if computing else self.node

    def result_with(self, changes: Mapping[Node, Any], nodes: Sequence[Node] = ()) -> Any:
        """The node's array after some changes, as in `Evaluation.trial`."""
        return self.pairing.values.trial(nodes or self.stretch, changes)

    def error_with(self, changes: Mapping[Node, Any], nodes: Sequence[Node] = ()) -> float:
        return self.pairing.error(self.result_with(changes, nodes), self.match)

    def is_mended(self, error: float) -> bool:
        return error < self.error / 2 and self.pairing.agrees(self.node, error)

    def mended_by(self, changes: Mapping[Node, Any], nodes: Sequence[Node] = ()) -> bool:
        return self.is_mended(self.error_with(changes, nodes))

    def first_user(self, source: Node) -> Node:
        """The first operation of the stretch that computes with a node's elements."""
        users = (
            n
            for n in self.stretch
            if n.computes and any(s.origin is source.origin for s in n.inputs)
        )
        return next(users, self.node)


def fitted_line(array: Array, expected: Array) -> tuple[float, float]:
    """The scale and the offset that take an array closest to another. NaN if it is constant."""
    x, y = (np.ravel(it)[:: it.size // 65536 | 1].astype(np.float64) for it in (array, expected))
    with np.errstate(all="ignore"):
        scale = np.dot(x - x.mean(), y - y.mean()) / np.dot(x - x.mean(), x - x.mean())
        return float(scale), float(y.mean() - scale * x.mean())


def roundings(number: float) -> list[float]:
    """A number to 1, 2, ... 7 digits. The shortest that still fits is the one to report."""
    return list(dict.fromkeys(float(f"{number:.{digits}g}") for digits in range(1, 8)))
