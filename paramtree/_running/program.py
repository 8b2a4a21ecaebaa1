"""A JAX model as a straight line of operations, and the evaluation of any part of it."""

import collections
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from paramtree._models.lines import Site

PRODUCTS = frozenset(["dot_general", "conv_general_dilated", "ragged_dot_general"])
REARRANGING = frozenset(
    ["reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type"]
)
"""Operations whose result has all the elements of their input, and no others."""
SELECTING = frozenset(["step", "stack", "slice", "dynamic_slice", "split", "concatenate"])
"""Operations that take arrays apart or join them. `step` and `stack` do so for a scan."""


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One array that a model computes or is given. Each step of a loop has its own nodes."""

    index: int
    op: str
    """A primitive's name, or `input`, `weight`, `constant`, `step` or `stack`."""
    inputs: tuple["Node", ...]
    compute: Callable[..., Any]
    """Makes the array from those of the inputs."""
    shape: tuple[int, ...]
    dtype: Any
    module: str = ""
    step: int | None = None
    """The step of the outermost loop that it is in."""
    site: Site | None = None
    eqn: Any = None
    live: bool = False
    """Whether it depends on the model's inputs."""
    weight: str | None = None
    """The leaf that it is, or that it is one layer of. Empty if the leaf has no name."""
    layer: int | None = None
    """Which layer of a stacked leaf it is."""
    edge: bool = False
    """Whether a module returns it."""
    landmark: bool = False
    """Whether another implementation is likely to compute it too. Only these are compared."""
    _users: list[Callable[[], Any]] = dataclasses.field(default_factory=list)

    @property
    def users(self) -> list["Node"]:
        """The nodes of its program that take it as an input, in order."""
        return [user() for user in self._users]

    def add_user(self, node: "Node") -> None:
        self._users.append(weakref.ref(node))  # A cycle would keep the weights after the call.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """How much computing it adds, as a measure of progress."""
        return self.size * self.dtype.itemsize if self.live else 0

    @property
    def has_numbers(self) -> bool:
        """Whether it can be compared: it is not empty, nor a random key."""
        return bool(self.size) and isinstance(self.dtype, np.dtype)

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    @property
    def computes(self) -> bool:
        """Whether it makes new numbers, and does not only move them."""
        return bool(self.inputs) and self.op not in REARRANGING and self.op not in SELECTING

    @property
    def origin(self) -> "Node":
        """The node that this one only rearranges, or itself."""
        node = self
        while node.op in REARRANGING and node.is_float == node.inputs[0].is_float:
            node = node.inputs[0]
        return node

    def __repr__(self) -> str:
        return f"<{self.index} {self.op}{list(self.shape)} in {self.module!r}, step {self.step}>"


@dataclasses.dataclass(frozen=True)
class Program:
    """The nodes that a model's outputs need, in the order of execution."""

    nodes: Sequence[Node]
    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]
    weights: Sequence[Node]
    """The leaves that it uses. A stacked leaf is here once for each layer, and not as a whole."""
    opaque: Sequence[str] = ()
    """Modules that run inside a primitive that is evaluated whole, such as `shard_map`."""
    followed: bool = True
    """Whether the calls of its modules could be followed."""


def ancestors(
    targets: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """The targets and the nodes that they need, in order, leaving out those at which to `stop`."""
    found = set(pending := list(targets))
    while pending:
        for node in pending.pop().inputs:
            if node not in found and not stop(node):
                found.add(node)
                pending.append(node)
    return sorted(found, key=lambda node: node.index)


def stream(
    nodes: Sequence[Node],
    given: Callable[[Node], Any] | None = None,
    alter: Callable[[Node, Any], Any] = lambda _, array: array,
) -> Iterator[tuple[Node, Any]]:
    """Evaluates nodes in order, and holds each array only until its last use.

    `given` supplies the inputs that are not among `nodes`, and `alter` may replace any array.
    """
    uses = collections.Counter(source for node in nodes for source in node.inputs)
    held: dict[Node, Any] = {}
    for node in nodes:
        for source in node.inputs:
            if given and source not in held:
                held[source] = alter(source, given(source))
        held[node] = alter(node, node.compute(*(held[source] for source in node.inputs)))
        yield node, held[node]
        uses.subtract(node.inputs)
        for done in {node, *node.inputs}:
            if not uses[done]:
                del held[done]


class Evaluation:
    """Computes the arrays of nodes on demand. A *pinned* node is given, and not computed."""

    def __init__(self) -> None:
        self.pins: dict[Node, Callable[[], Any]] = {}
        self._cache: dict[Node, Any] = {}

    def __getitem__(self, target: Node) -> Any:
        if target not in self._cache:
            if target in self.pins:
                self._cache[target] = jnp.asarray(self.pins[target](), target.dtype)
            else:
                for node in ancestors([target], lambda n: n in self._cache or n in self.pins):
                    self._cache[node] = node.compute(*(self[source] for source in node.inputs))
        return self._cache[target]

    def pin(self, node: Node, make: Callable[[], Any]) -> None:
        """Gives a node another array. Call `forget` if nodes that use it were already computed."""
        self.pins[node] = make
        self._cache.pop(node, None)

    def forget(self) -> None:
        """Drops every computed array."""
        self._cache.clear()

    def release(self, position: int) -> None:
        """Drops the arrays that no node after this index needs."""
        done = [n for n in self._cache if (n.users or [n])[-1].index < position]
        for node in done:
            del self._cache[node]

    def trial(self, nodes: Sequence[Node], changes: Mapping[Node, Any]) -> Any:
        """The array of the last of `nodes`, if some nodes had other arrays. Nothing is kept.

        A change is an array, or a function to use in place of the node's `compute`. Those of
        `nodes` that depend on a change are computed anew, even if they are pinned.
        """
        new = {n: jnp.asarray(c, n.dtype) for n, c in changes.items() if not callable(c)}
        for node in nodes:
            if node not in new and (node in changes or any(s in new for s in node.inputs)):
                arrays = (new[s] if s in new else self[s] for s in node.inputs)
                new[node] = changes.get(node, node.compute)(*arrays)
        return new[nodes[-1]] if nodes[-1] in new else self[nodes[-1]]
