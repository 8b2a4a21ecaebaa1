"""A fault under examination, and what can be said of it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._running.matching import Match
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node
from paramtree._running.run import Parameter, Window
from paramtree._running.weights import weights_of

_SAME_CHANGE = 3e-5
"""How far apart two optimizers' roundings leave the same change of a weight."""

Changes = Mapping[Node, Any]
"""For some nodes another array, or another function to compute it, as in `Evaluation.trial`."""


def with_operand(node: Node, at: int, array: Any, *arrays: Any) -> Any:
    """Computes a node with another array for one of its operands."""
    return node.compute(*arrays[:at], array, *arrays[at + 1 :])


class Cause(NamedTuple):
    """What is wrong, and the node whose line and module to show."""

    text: str | None
    node: Node
    rules: Sequence[str] = ()
    facts: Sequence[str] = ()
    module: str | None = None
    """The module, if it is not the node's."""
    phase: str | None = None
    """The phase, if it is not the node's."""
    kind: str | None = None
    """What the same mistake in another layer would share, whatever `text` says of this one."""
    is_exact: bool = False
    """Whether no line but the node's can hold the mistake."""
    is_of_weights: bool = False
    may_be_passed: bool = False
    """Whether a line that only passes an array on can have the same effect."""
    others: Sequence[Node] = ()
    """Nodes on other lines that can hold it too."""
    operand: Node | None = None
    """The node that is used where the reference uses another value."""
    right: Node | None = None
    """The node that has that other value, if there is one."""


class Case:
    """A node that differs from the value that it should have, with the segment that led to it."""

    def __init__(self, pairing: Pairing, node: Node, match: Match) -> None:
        self.pairing, self.node, self.match = pairing, node, match
        self.array, self.expected = pairing.array(node), match.array()
        self.error = pairing.error(self.array, match)
        self.segment = pairing.segment(node)
        self.anchors = pairing.anchors(self.segment)
        self.weights = weights_of(self.segment)
        self.theirs = pairing.leading_to(match.value)
        """The reference's side of the segment."""

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        """The parameters that the reference uses in its side of the segment."""
        return list(dict.fromkeys(self.pairing.run.parameters_of(self.theirs)))

    @property
    def constants(self) -> list[float]:
        """The numbers in the reference's side of the segment."""
        return [number for value in self.theirs for number in value.constants]

    @property
    def window(self) -> Window | None:
        """The positions that the segment works on, if the port works in steps."""
        return self.match.value.window or self.pairing.window_of(self.anchors)

    @property
    def last_computation(self) -> Node:
        """The last operation of the segment that does more than move numbers."""
        computing = [it for it in self.segment if it.computes and it.op != "change"]
        computing = [it for it in computing if it.live == self.node.live]
        return computing[-1] if computing else self.node

    def result_with(self, changes: Changes, nodes: Sequence[Node] = ()) -> Any:
        """The node's array after some changes to the segment, or to a longer run of `nodes`."""
        return self.pairing.values.trial(nodes or self.segment, changes)

    def error_with(self, changes: Changes, nodes: Sequence[Node] = ()) -> float:
        return self.pairing.error(self.result_with(changes, nodes), self.match)

    def is_mended(self, error: float) -> bool:
        if self.node.op == "change":
            return error < min(self.error / 4, _SAME_CHANGE)
        return error < self.error / 2 and self.pairing.agrees(self.node, error)

    def mended_by(self, changes: Changes, nodes: Sequence[Node] = ()) -> bool:
        return self.is_mended(self.error_with(changes, nodes))

    def first_user(self, source: Node) -> Node:
        """The first operation of the segment that computes with a node's elements."""
        computing = (it for it in self.segment if it.computes)
        users = (it for it in computing if any(s.origin is source.origin for s in it.inputs))
        return next(users, self.node)
