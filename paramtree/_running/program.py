"""A JAX model as a straight line of operations, and the evaluation of any part of it."""

import collections
import dataclasses
import functools
import heapq
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paramtree._models.lines import Place, Site
from paramtree._running.arrays import commonest, is_float

PRODUCTS = frozenset(["dot_general", "conv_general_dilated", "ragged_dot_general"])
REARRANGING = frozenset(
    "reshape transpose squeeze broadcast_in_dim convert_element_type stop_gradient return".split()  # noqa: SIM905
)
"""Operations whose result has all the elements of their input, and no others."""
SELECTING = frozenset(["step", "stack", "slice", "dynamic_slice", "split", "concatenate"])
"""Operations that take arrays apart or join them. `step` and `stack` do so for a scan."""
WRITING = frozenset(["dynamic_update_slice", "scatter", "scatter-add"])


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One array that a model computes or is given. Each step of a loop has its own nodes."""

    index: int
    op: str
    """A primitive's name, or `input`, `weight`, `constant`, `step`, `stack` or `return`."""
    inputs: tuple["Node", ...]
    compute: Callable[..., Any]
    """Makes the array from those of the inputs, widened unless it only moves a narrow one."""
    shape: tuple[int, ...]
    dtype: Any
    """The dtype that the model gives it."""
    module: str = ""
    step: int | None = None
    """The step of the outermost loop that it is in."""
    place: Place = dataclasses.field(default_factory=Place)
    eqn: Any = None
    phase: str = "forward"
    """`forward`, `backward`, `update` for an optimizer's work, or `state` for a layer's."""
    live: bool = False
    """Whether it depends on the model's inputs."""
    is_table: bool = True
    """Whether no float input and no layer goes into it. Positions and masks are such."""
    weight: str | None = None
    """The leaf that it is, or that it is one layer of. Empty if the leaf has no name."""
    layer: int | None = None
    """Which layer of a stacked leaf it is."""
    edge: bool = False
    """Whether a module returns it."""
    comparable: bool = False
    """Whether another implementation may compute it too, unlike the terms inside a softmax."""
    needed: bool = False
    """Whether a result depends on it."""
    last_use: int = 0
    _users: list[Callable[[], Any]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)
        self.is_float = is_float(self.dtype)

    @property
    def users(self) -> list["Node"]:
        """The nodes of its program that take it as an input, in order."""
        return [user() for user in self._users]

    def add_user(self, node: "Node") -> None:
        self._users.append(weakref.ref(node))  # A cycle would keep the weights after the call.
        self.last_use = node.index

    @property
    def site(self) -> Site | None:
        """The user's expression that made it."""
        return self.place.sites[0] if self.place.sites else None

    @property
    def nbytes(self) -> int:
        """How much computing it adds, as a measure of progress."""
        return 4 * self.size if self.live else 0

    @property
    def has_numbers(self) -> bool:
        """Whether it can be compared: it is not empty, nor a random key."""
        return bool(self.size) and isinstance(self.dtype, np.dtype)

    @property
    def is_product(self) -> bool:
        return self.op in PRODUCTS

    @property
    def computes(self) -> bool:
        """Whether it makes new numbers, and does not only move them."""
        return bool(self.inputs) and self.op not in REARRANGING and self.op not in SELECTING

    @property
    def rearranges(self) -> bool:
        """Whether it is its input in another layout. A weight or a mask may also be repeated."""
        if self.op not in REARRANGING or self.is_float != self.inputs[0].is_float:
            return False
        return self.size == self.inputs[0].size or not (self.live and self.is_float)

    @property
    def origin(self) -> "Node":
        """The node that this one only rearranges, or itself."""
        node = self
        while node.rearranges:
            node = node.inputs[0]
        return node

    def __repr__(self) -> str:
        return f"<{self.index} {self.op}{list(self.shape)} in {self.module!r}, step {self.step}>"


class Change(NamedTuple):
    """How a result differs from the weight or input that it is a new version of."""

    before: Node
    node: Node
    """The result minus `before`."""
    exact: bool
    """Whether it is the sum of the updates themselves, and so lacks the weight's rounding."""
    earlier: Sequence[Node] = ()
    """The sum after each update but the last."""


class Reading(NamedTuple):
    """A line of code that reads a variable."""

    node: int
    after: int
    """The last node that was made before it."""
    line: str


@dataclasses.dataclass(frozen=True)
class Program:
    """The nodes of a model in the order of execution, with those whose results go unused."""

    nodes: Sequence[Node]
    inputs: Mapping[str, Node]
    results: Mapping[str, Node]
    """What it gives, by kind and name: `output/logits`, `state/bn/mean`, `gradient/fc/kernel`."""
    weights: Sequence[Node]
    """The leaves that it uses. A stacked leaf is here once for each layer, and not as a whole."""
    owners: Mapping[str, Node]
    """For the name of each gradient, the weight or input that it belongs to."""
    changes: Mapping[str, Change]
    """For the name of each result that is a new version of a weight, how it changed."""
    replaced: Mapping[str, Node]
    """For each leaf that it can change in place, by the name of its result, what that was."""
    reads: Sequence[Reading]
    """Each time that a line of the user's read an array, in order, if that was followed."""
    opaque: Sequence[str] = ()
    """Modules that run inside a primitive that is evaluated whole, such as a Pallas kernel."""
    followed: bool = True
    """Whether the calls of its modules could be followed."""
    donates: bool = False
    """Whether a jitted function in it would delete the arrays that it is given."""

    @functools.cached_property
    def fills_a_cache(self) -> bool:
        """Whether its forward pass writes the results of layers into a larger array."""
        writes = (it for it in self.nodes if it.op in WRITING and it.phase == "forward")
        return not all(it.is_table for it in writes)

    @property
    def outputs(self) -> dict[str, Node]:
        """What it returns, by name."""
        return of_kind("output", self.results)

    def working_dtype(self) -> str:
        """The dtype of most of its products, or if it has none, of most of its operations."""
        nodes = [it for it in self.nodes if it.needed and it.live and it.is_float and it.computes]
        names = []
        for node in [it for it in nodes if it.is_product] or nodes:
            dtypes = [source.dtype for source in node.inputs if source.is_float]
            if dtypes:
                names.append(max(dtypes, key=lambda dtype: dtype.itemsize).name)
        return commonest(names)


def of_kind(kind: str, results: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the results of one kind, without that kind in their names."""
    split = ((*name.partition("/"), result) for name, result in results.items())
    return {name: result for its_kind, _, name, result in split if its_kind == kind}


def ancestors(
    targets: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """The targets and the nodes that they need, in order, leaving out those at which to `stop`."""
    pending = list(targets)
    found = set(pending)
    while pending:
        for node in pending.pop().inputs:
            if node not in found and not stop(node):
                found.add(node)
                pending.append(node)
    return sorted(found, key=lambda node: node.index)


def descendants(
    starts: Iterable[Node], follow: Callable[[Node], bool] = lambda _: True
) -> Iterator[Node]:
    """Yields some nodes and all that use them, in order, through those that are to be followed."""
    waiting = sorted((node.index, node) for node in starts)
    seen = {node for _, node in waiting}
    while waiting:
        _, node = heapq.heappop(waiting)
        yield node
        for user in node.users:
            if user not in seen and follow(user):
                heapq.heappush(waiting, (user.index, user))
            seen.add(user)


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
        for source in node.inputs:
            uses[source] -= 1
        for done in {node, *node.inputs}:
            if not uses[done]:
                del held[done]


class Evaluation:
    """Computes the arrays of nodes on demand. A *pinned* node is given, and not computed."""

    def __init__(self) -> None:
        self.pins: dict[Node, Callable[[], Any]] = {}
        self._cache: dict[Node, Any] = {}
        self._by_last_use: list[tuple[int, int, Node]] = []

    def __getitem__(self, target: Node) -> Any:
        if target in self._cache:
            return self._cache[target]
        if target in self.pins:
            self._keep(target, self.pins[target]())
            return self._cache[target]
        for node in ancestors([target], lambda n: n in self._cache or n in self.pins):
            self._keep(node, node.compute(*(self[source] for source in node.inputs)))
        return self._cache[target]

    def _keep(self, node: Node, array: Any) -> None:
        if node not in self._cache:
            heapq.heappush(self._by_last_use, (max(node.last_use, node.index), node.index, node))
        self._cache[node] = array

    def pin(self, node: Node, make: Callable[[], Any]) -> None:
        """Gives a node another array. Call `forget` if nodes that use it were already computed."""
        self.pins[node] = make
        if node in self._cache:
            self._keep(node, make())

    def forget(self) -> None:
        """Drops every computed array."""
        self._cache.clear()
        self._by_last_use.clear()

    def release(self, position: int) -> None:
        """Drops the arrays that no node from this index on needs."""
        while self._by_last_use and self._by_last_use[0][0] < position:
            del self._cache[heapq.heappop(self._by_last_use)[2]]

    def trial(self, nodes: Sequence[Node], changes: Mapping[Node, Any]) -> Any:
        """The array of the last of `nodes`, if some nodes had other arrays. Nothing is kept.

        A change is an array, or a function to use in place of the node's `compute`. Those of
        `nodes` that depend on a change are computed anew, even if they are pinned.
        """
        new = {node: change for node, change in changes.items() if not callable(change)}
        for node in nodes:
            if node not in new and (node in changes or any(s in new for s in node.inputs)):
                arrays = (new[s] if s in new else self[s] for s in node.inputs)
                new[node] = changes.get(node, node.compute)(*arrays)
        return new[nodes[-1]] if nodes[-1] in new else self[nodes[-1]]
