"""Finds the places in a model's program that a weight must be chosen for."""

import dataclasses
import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from paramtree._core.leaves.regions import Shape
from paramtree._verify.program import PRODUCTS, Node, Program


@dataclasses.dataclass(eq=False)
class Slot:
    """A leaf of the model, or one layer of a stacked leaf."""

    name: str
    shape: Shape
    nodes: list[Node]
    """The nodes that hold its values."""
    layer: int | None = None
    axis: int = 0
    """The axis of the leaf that holds the layers."""
    bit: int = 0
    """A power of two that no other slot has."""

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)
        self.entry = next((node for node in descendants(self.nodes) if node.live), None)
        """The first node in which it meets the model's inputs."""

    @functools.cached_property
    def _first_ops(self) -> set[str]:
        """The operations that it goes through until it has met the inputs."""
        steps = itertools.islice(descendants(self.nodes), 12)
        return {node.op for node in steps if self.entry and node.index <= self.entry.index}

    @functools.cached_property
    def heads(self) -> Shape:
        """The lengths that may count heads: those before the last in the arrays that follow it."""
        following = itertools.islice(descendants(self.nodes), 40)
        shapes = (node.shape for node in following if node.live and len(node.shape) > 3)
        return tuple(dict.fromkeys(n for shape in shapes for n in shape[-2:0:-1] if n > 1))[:3]

    @property
    def is_matrix(self) -> bool:
        """Whether it goes into a product, or is a table to look rows up in."""
        return not self._first_ops.isdisjoint([*PRODUCTS, "gather"])

    @property
    def role(self) -> str:
        """What the way in which it is first used shows it to be, as in `vocabulary.ROLES`."""
        if self.is_matrix or self.entry is None:
            return "main"
        if self._first_ops & {"rsqrt", "sqrt"}:
            return "var"
        return {"sub": "mean", "add": "bias"}.get(self.entry.op, "main")

    def __repr__(self) -> str:
        return self.name if self.layer is None else f"{self.name}[{self.layer}]"


def descendants(
    starts: Iterable[Node], follow: Callable[[Node, Node], bool] = lambda *_: True
) -> Iterator[Node]:
    """Yields the nodes and all that use them, in order. `follow(node, user)` may cut an edge."""
    waiting = sorted((node.index, node) for node in starts)
    seen = {node for _, node in waiting}
    while waiting:
        _, node = heapq.heappop(waiting)
        yield node
        for user in node.users:
            if user not in seen and follow(node, user):
                seen.add(user)
                heapq.heappush(waiting, (user.index, user))


def find_slots(program: Program, shapes: Mapping[str, Shape]) -> list[Slot]:
    """Lists the slots of these leaves in the order in which the model first uses them."""
    layers: dict[Node, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in program.nodes:
        if node.layer is not None:
            layers[node.inputs[0].origin][node.layer].append(node)
    slots = []
    for node in program.nodes:
        if node.op == "weight" and (name := node.weight or "") in shapes:
            slots += _by_layer(name, node, layers[node]) or [Slot(name, shapes[name], [node])]
    used = {slot: slot.entry.index for slot in slots if slot.entry}
    for at, slot in enumerate(used):
        slot.bit = 1 << at
    return sorted(used, key=used.__getitem__)


def _by_layer(name: str, leaf: Node, layers: Mapping[int, list[Node]]) -> list[Slot]:
    """Makes a slot for each layer, if the model takes all of them from one axis of the leaf."""
    if not layers:
        return []
    order, stack = list(range(len(leaf.shape))), next(iter(layers.values()))[0].inputs[0]
    while stack is not leaf:
        if stack.op == "transpose":
            order = [stack.eqn.params["permutation"][axis] for axis in order]
        elif stack.shape != stack.inputs[0].shape:
            return []
        stack = stack.inputs[0]
    axis, *rest = order
    if rest != sorted(rest) or len(layers) != leaf.shape[axis]:
        return []
    shape = tuple(leaf.shape[at] for at in rest)
    return [Slot(name, shape, nodes, layer, axis) for layer, nodes in layers.items()]
