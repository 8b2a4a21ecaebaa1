"""Proposes changes to layers that each give a value of the reference, and yet lead nowhere.

A layer's own output cannot show what the model takes it for. Query and key may be crossed, and the
model may expect the channels in another order, or with a scale folded in. The orders worth trying
are those that its own reshapes and splits suggest.
"""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._rules.writing.recipes import Cut, Recipe, Stored
from paramtree._running.program import PRODUCTS, Node, ancestors, descendants
from paramtree._solve.layers import SLICING, Assignment, Layer, Slot, channel_axes
from paramtree._solve.orders import picked

Revision = tuple[Hashable, Assignment]
"""New recipes, after a label that is the same for this change in another block of the model."""

_MOST_SHUFFLED = 4
"""Of more things than this, only two at a time change places."""


@dataclasses.dataclass
class Segment:
    """The nodes that lead to one that has no match, and the layers among them."""

    nodes: Sequence[Node]
    layers: Sequence[Layer]
    siblings: Sequence[Layer]
    """Other layers that have the same input as one of those."""
    recipes: Assignment

    def __post_init__(self) -> None:
        self._inside = set(self.nodes)
        self.slots = [slot for layer in self.layers for slot in layer.slots]
        self.matrices = [x for x in self.layers if x.is_matrix and self.recipes.get(x.slots[0])]

    def revisions(self, scales: Sequence[float]) -> Iterator[Revision]:
        """Yields the changes to try."""
        crossings = list(self._crossings())
        yield from crossings
        for crossing in [((), {}), *crossings]:  # Neither shows while the other is wrong.
            yield from self._rotary_orders(*crossing)
        for (at, layer), axis in itertools.product(enumerate(self.matrices), (0, -1)):
            for label, order in self._orders(layer, axis):
                yield (at, axis, label), self._reordered(layer, axis, order, self.recipes)
        for at, layer in enumerate(self.layers):
            own = self._recipes_of(layer, self.recipes)
            if all(len(slot.nodes[0].users) == 1 for slot in own):
                for scale in scales:
                    yield (at, scale), {slot: _scaled(own[slot], scale) for slot in own}

    def _crossings(self) -> Iterator[Revision]:
        """Yields the ways in which layers of one shape can change places."""
        kinds: dict[Hashable, list[Layer]] = {}
        for layer in (*self.matrices, *self.siblings):
            if all(slot in self.recipes for slot in layer.slots):
                kinds.setdefault(tuple(slot.shape for slot in layer.slots), []).append(layer)
        for kind, layers in enumerate(kinds.values()):
            for order in _shuffles(len(layers))[1:]:
                pairs = [(layer, layers[at]) for layer, at in zip(layers, order, strict=True)]
                moved = [zip(a.slots, b.slots, strict=True) for a, b in pairs if a is not b]
                yield (kind, order), {a: self.recipes[b] for a, b in itertools.chain(*moved)}

    def _orders(self, layer: Layer, axis: int) -> Iterator[tuple[Hashable, Array]]:
        """Yields other orders of a layer's outputs: of its parts, its heads, or its grid."""
        width = self._width(layer, axis)
        if not width:
            return
        shapes = (node.shape[1:] for node in self._following(layer))
        lengths = sorted({n for shape in shapes for n in shape if 1 < n < width and not width % n})
        places = np.arange(width)
        parts = list(layer.parts(width).values()) or [places]
        common = math.gcd(*(part.size for part in parts))
        counts = dict.fromkeys(n for n in (1, *lengths, common) if common % n == 0)
        for groups, shuffle in itertools.product(counts, _shuffles(len(parts))):
            # The stored leaf has the parts in this order, and each group has its share of them.
            order, start = places.copy(), 0
            for part in map(parts.__getitem__, shuffle):
                cut = Cut(Stored("", (width,)), 0, start, start + part.size, groups)
                order[part], start = cut.array(lambda _: places), cut.stop
            if (order != places).any():
                yield (groups, shuffle), order
        for rows in dict.fromkeys([*lengths, *(width // n for n in lengths)]):
            yield rows, places.reshape(rows, -1).T.ravel()

    def _rotary_orders(self, label: Hashable, crossed: Assignment) -> Iterator[Revision]:
        """Yields both changes between rotary pairs and halves, for the query and the key."""
        entries = {layer.entry for layer in self.layers}
        after = descendants([x.end for x in self.matrices], self._inside.__contains__)
        scores = next((x for x in after if x.op in PRODUCTS and x not in entries), None)
        before = ancestors([scores], lambda x: x not in self._inside) if scores else []
        layers = [layer for layer in self.matrices if layer.end in before]
        following = self._following(layers[0]) if layers else []
        if not any(node.op in SLICING for node in following):
            return
        sizes = sorted({n for x in following for n in x.shape[-1:] if n > 2 and n % 2 == 0})
        for axis in (0, -1):
            widths = {layer: self._width(layer, axis) for layer in layers}
            if not all(widths.values()):
                continue
            # Of a fused layer, only the channels that go into the scores are turned.
            channels = {}
            for layer, width in widths.items():
                used = [part for node, part in layer.parts(width).items() if node in before]
                channels[layer] = np.sort(np.concatenate(used or [np.arange(width)]))
            for (turned, head), to_pairs in itertools.product(
                itertools.combinations_with_replacement(sizes, 2), (True, False)
            ):
                if any(x.size % head for x in channels.values()):
                    continue
                changed, rows = dict(crossed), 2 if to_pairs else turned // 2
                within = np.arange(turned).reshape(rows, -1).T.ravel()
                for layer, width in widths.items():
                    order, heads = np.arange(width), channels[layer].reshape(-1, head)
                    order[heads[:, :turned]] = heads[:, within]
                    changed |= self._reordered(layer, axis, order, {**self.recipes, **changed})
                yield (label, turned, head, axis, to_pairs), changed

    def _reordered(self, layer: Layer, axis: int, order: Array, recipes: Assignment) -> Assignment:
        """Puts a layer's outputs in another order, with its bias and the norms that follow it."""
        following = self._following(layer)
        norms = [other for other in self.layers if other.entry in following and not other.is_matrix]
        changed = {}
        for owner in (layer, *norms):
            for slot, recipe in self._recipes_of(owner, recipes).items():
                at, shape = axis if slot is layer.slots[0] else -1, recipe.parts[0].shape
                if shape and order.size % shape[at] == 0 and order[: shape[at]].max() < shape[at]:
                    changed[slot] = picked(recipe, at, order[: shape[at]])
        return changed

    def _width(self, layer: Layer, axis: int) -> int:
        """The length of a stored axis, if that can be the one with a layer's outputs, or 0."""
        recipe, shape = self.recipes[layer.slots[0]], layer.end.shape
        length = recipe.parts[0].shape[axis] if recipe and recipe.parts[0].shape else 0
        return length if channel_axes(shape, length) else 0

    def _following(self, layer: Layer) -> list[Node]:
        """The nodes from a layer's output up to the next product."""
        return list(descendants([layer.end], lambda x: x in self._inside and x.op not in PRODUCTS))

    @staticmethod
    def _recipes_of(layer: Layer, recipes: Assignment) -> dict[Slot, Recipe]:
        found = {slot: recipes.get(slot) for slot in layer.slots}
        return {slot: recipe for slot, recipe in found.items() if recipe}


def _shuffles(count: int) -> list[tuple[int, ...]]:
    """Lists the orders of some things, those that move the fewest first."""
    places = range(count)
    if count <= _MOST_SHUFFLED:
        orders = itertools.permutations(places)
        return sorted(orders, key=lambda order: np.count_nonzero(np.subtract(order, places)))
    swaps = [{}, *({a: b, b: a} for a, b in itertools.combinations(places, 2))]
    return [tuple(swap.get(at, at) for at in places) for swap in swaps]


def _scaled(recipe: Recipe, scale: float) -> Recipe:
    return dataclasses.replace(recipe, scale=recipe.scale * scale, offset=recipe.offset * scale)
