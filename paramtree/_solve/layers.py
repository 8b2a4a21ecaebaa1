"""Finds a model's weights in its program, and the layers in which it applies them."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout, Shape
from paramtree._rules.writing.recipes import Cut, Recipe
from paramtree._running.program import (
    PRODUCTS,
    REARRANGING,
    Evaluation,
    Node,
    Program,
    ancestors,
    descendants,
)

MOST_PARTS = 12
"""A fused layer is at most this many times as wide as one of its parts."""
SLICING = ("slice", "dynamic_slice", "split", "step", "gather")

_ARITHMETIC = frozenset(["add", "sub", "mul", "div"])
_LONGEST_CHAIN = 12
_MOST_PROBES, _MOST_NODES_AHEAD = 6, 60


@dataclasses.dataclass(eq=False)
class Slot:
    """A leaf of the model, or one layer of a stacked leaf."""

    name: str
    shape: Shape
    nodes: Sequence[Node]
    """The nodes that hold its values."""
    position: int | None = None
    """Which layer of the stack it is."""
    axis: int = 0
    """The axis of the leaf that holds the layers."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def share_of(self, recipe: Recipe) -> Recipe | None:
        """Returns the part of its leaf's recipe that makes it, if that can be told."""
        if self.position is None:
            return recipe
        if [axis for axis, _ in recipe.stack] != [self.axis]:
            return None
        return dataclasses.replace(recipe, parts=(recipe.parts[self.position],), stack=())


Assignment = Mapping[Slot, Recipe | None]
"""A recipe for each of some slots. With None, a slot keeps the value that it has at init."""


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """Weights that are applied together, such as a kernel and its bias."""

    slots: tuple[Slot, ...]
    """The largest comes first."""
    entry: Node
    """Where they first meet the model's inputs."""
    end: Node
    probes: tuple[Node, ...]
    """The end, and a few nodes that follow it, since the reference may not have that very value."""
    nodes: Sequence[Node]
    """All that lead from the slots to the probes."""
    _parts: dict[int, dict[Node, Array]] = dataclasses.field(default_factory=dict)

    @property
    def is_matrix(self) -> bool:
        """Whether it mixes channels or looks rows up, unlike a norm."""
        return self.entry.op in PRODUCTS or self.entry.op == "gather"

    @property
    def operand(self) -> Node:
        """What its entry takes from the inputs."""
        return next(source for source in self.entry.inputs if source.live)

    @property
    def input_axes(self) -> Sequence[int]:
        """The axes of a product's operand that hold its channels, or those of a norm's output."""
        entry = self.entry
        side = entry.inputs.index(self.operand)
        if entry.op == "dot_general":
            return tuple(entry.eqn.params["dimension_numbers"][0][side])
        if entry.op == "conv_general_dilated":
            return tuple(entry.eqn.params["dimension_numbers"][side][1:2])
        return () if self.is_matrix else channel_axes(self.end.shape, self.slots[0].size)

    def parts(self, width: int) -> dict[Node, Array]:
        """Finds the slices into which the model cuts its outputs, and the channels in each.

        It sends the channels' numbers through the model's own reshapes and slices.
        """
        if width not in self._parts:
            self._parts[width] = _parts(self.end, width)
        return self._parts[width]


def _parts(start: Node, width: int) -> dict[Node, Array]:
    axes = channel_axes(start.shape, width)
    if not axes:
        return {}
    lengths = [length if axis in axes else 1 for axis, length in enumerate(start.shape)]
    channels = {start: np.broadcast_to(np.arange(width).reshape(lengths), start.shape)}
    parts, is_free = {}, np.ones(width, bool)
    after = descendants([start], lambda x: any(source in channels for source in x.inputs))
    for node in itertools.islice(after, 1, _MOST_NODES_AHEAD):
        source = next(x for x in node.inputs if x in channels)
        if node.op in (*REARRANGING, *SLICING) and not any(x.live for x in node.inputs[1:]):
            positions = (Evaluation()[x] for x in node.inputs[1:])
            moved = node.compute(channels[source], *positions)
            taken, firsts = np.unique(moved.astype(int), return_index=True)
            if taken.size == width:
                channels[node] = moved
            elif taken.size and taken[0] >= 0 and is_free[taken].all():
                parts[node], is_free[taken] = taken[np.argsort(firsts)], False
        elif source.shape == node.shape and not node.is_product:
            channels[node] = channels[source]
    return {} if is_free.any() else dict(sorted(parts.items(), key=lambda item: item[1][0]))


def channel_axes(shape: Shape, width: int) -> range:
    """Finds the last run of axes that has `width` elements. It is empty if there is none."""
    spans = reversed(list(itertools.combinations(range(len(shape) + 1), 2)))
    return next((range(a, b) for a, b in spans if math.prod(shape[a:b]) == width), range(0))


def as_rows(array: Array, axes: Sequence[int]) -> Array:
    """Lays an array out as a matrix, with a column for each channel on these axes."""
    width = math.prod(array.shape[axis] for axis in axes)
    return np.moveaxis(array, axes, range(-len(axes), 0)).reshape(-1, width)


def count_runs(channels: Array) -> int:
    """Counts the runs of consecutive numbers, which are the groups of an interleaved part."""
    return 1 + int(np.count_nonzero(np.diff(channels) != 1))


def find_slots(program: Program, names: Sequence[str | None]) -> list[Slot]:
    """Lists the slots of the floating-point weights. `names` are for the program's first nodes."""
    parts: dict[Node, dict[int, list[Node]]] = collections.defaultdict(dict)
    for node in program.nodes:
        if node.layer is not None:
            parts[node.inputs[0].origin].setdefault(node.layer, []).append(node)
    slots = []
    for name, node in zip(names, program.nodes, strict=False):
        if name is not None and node.op == "weight" and node.is_float and node.size:
            slots += _by_layer(name, node, parts[node]) or [Slot(name, node.shape, [node])]
    return slots


def _by_layer(name: str, leaf: Node, parts: Mapping[int, list[Node]]) -> list[Slot]:
    """Makes a slot for each layer, if the model takes all of them from one axis of the leaf."""
    if not parts:
        return []
    order, stack = list(range(len(leaf.shape))), next(iter(parts.values()))[0].inputs[0]
    while stack is not leaf:
        if stack.op == "transpose":
            order = [stack.eqn.params["permutation"][axis] for axis in order]
        elif stack.shape != stack.inputs[0].shape:
            return []
        stack = stack.inputs[0]
    axis, *rest = order
    if rest != sorted(rest) or len(parts) != leaf.shape[axis]:
        return []
    shape = tuple(leaf.shape[at] for at in rest)
    return [Slot(name, shape, parts[position], position, axis) for position in sorted(parts)]


def stacked(recipes: Sequence[Recipe], axis: int) -> Recipe | None:
    """Joins the recipes of a stack's layers. None unless all are made in the same way."""
    ways = {(x.parts[0].shape, x.layout.simplified(), x.flip, x.scale, x.offset) for x in recipes}
    if len(ways) > 1 or any(recipe.stack for recipe in recipes):
        return None
    first, parts = recipes[0], tuple(recipe.parts[0] for recipe in recipes)
    whole = parts[0].whole if isinstance(parts[0], Cut) and axis == 0 else None
    if whole and parts == tuple(Cut(whole, 0, at, at + 1) for at in range(whole.shape[0])):
        split, order, shape = first.layout  # It is stored as a stack, too.
        layout = Layout((len(parts), *split), (0, *(at + 1 for at in order)), (len(parts), *shape))
        flip = tuple(at + 1 for at in first.flip)
        return dataclasses.replace(first, parts=(whole,), layout=layout, flip=flip)
    return dataclasses.replace(first, parts=parts, stack=((axis, len(parts)),))


def layer_at(
    entry: Node, unsolved: Callable[[Node], Iterator[Slot]], known: Container[Node]
) -> Layer:
    """Finds the layer that starts at a node.

    `unsolved` yields the open slots that a node needs, and `known` has nodes that need none.
    """
    slots = list(dict.fromkeys(unsolved(entry)))
    chain, last = [entry], 0
    while len(chain) < _LONGEST_CHAIN and len(chain[-1].users) == 1:
        (node,) = chain[-1].users
        others = [source for source in node.inputs if source is not chain[-1]]
        if any(source.live and any(unsolved(source)) for source in others):
            break
        new = [slot for source in others for slot in unsolved(source) if slot not in slots]
        is_second_bias = entry.is_product and last and new
        if is_second_bias or not _continues(entry, node, max(slot.size for slot in slots), new):
            break
        chain.append(node)
        if new:
            slots, last = [*slots, *dict.fromkeys(new)], len(chain) - 1
    end = next((node for node in chain[last:] if node.comparable), chain[last])

    def needs_no_others(node: Node) -> bool:
        return all(slot in slots for slot in unsolved(node))

    following = itertools.islice(descendants([end], needs_no_others), 1, _MOST_NODES_AHEAD)
    # A sum over many elements, such as a norm's mean, is the same under many a wrong weight.
    large = (node for node in following if node.size * MOST_PARTS >= end.size)
    probes = (end, *(node for node in large if node.comparable and node.is_float))[:_MOST_PROBES]
    slots.sort(key=lambda slot: -slot.size)
    return Layer(tuple(slots), entry, end, probes, ancestors(probes, known.__contains__))


def _continues(entry: Node, node: Node, size: int, new: Sequence[Slot]) -> bool:
    """Whether a node may go on a layer. A product can have a bias, and a norm several steps."""
    if node.op in REARRANGING:
        return True
    if entry.op in PRODUCTS:
        return node.op == "add" and all(size % x.size == 0 and x.size < size for x in new)
    return node.op in _ARITHMETIC and entry.op != "gather"
