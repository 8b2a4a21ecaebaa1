"""Proposes changes to layers that each give a value of the reference, and yet lead nowhere.

A layer's own output cannot show what the model takes it for. Query and key may be crossed, and the
model may expect the channels in another order, or with a scale folded in. The orders worth trying
are those that its own reshapes and splits suggest.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._rules.writing.recipes import Recipe
from paramtree._running.program import PRODUCTS, SELECTING, Node, ancestors
from paramtree._solve.layers import MOST_PARTS, Assignment, Layer, Slot, descendants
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
            for scale in scales if all(len(x.nodes[0].users) == 1 for x in own) else ():
                yield (at, scale), {slot: _scaled(own[slot], scale) for slot in own}

    def _crossings(self) -> Iterator[Revision]:
        """Yields the ways in which layers of one shape can change places."""
        kinds: dict[Hashable, list[Layer]] = {}
        for layer in (*self.matrices, *self.siblings):
            if all(slot in self.recipes for slot in layer.slots):
                kinds.setdefault(tuple(slot.shape for slot in layer.slots), []).append(layer)
        for kind, layers in enumerate(kinds.values()):
            for order in _shuffles(len(layers)):
                pairs = [(layer, layers[at]) for layer, at in zip(layers, order, strict=True)]
                moved = [zip(a.slots, b.slots, strict=True) for a, b in pairs if a is not b]
                yield (kind, order), {a: self.recipes[b] for a, b in itertools.chain(*moved)}

    def _orders(self, layer: Layer, axis: int) -> Iterator[tuple[Hashable, Array]]:
        """Yields other orders of a layer's outputs: of its blocks, its heads, or its grid."""
        length = self._width(layer, axis)
        following = self._following(layer)
        lengths = sorted({n for x in following for n in x.shape[1:] if 1 < n < length})
        counts = [n for n in self._block_counts(layer) if length % n == 0 and length]
        places = np.arange(length)
        for count in counts:
            for order in _shuffles(count):
                yield order, places.reshape(count, -1)[list(order)].ravel()
        grids = [(n, length // n) for n in lengths if length % n == 0]
        for grid in [*itertools.product(counts, lengths), *grids]:
            for a, b in (grid, grid[::-1]) if length % (grid[0] * grid[1]) == 0 else ():
                yield f"{a}x{b}", places.reshape(a, b, -1).swapaxes(0, 1).ravel()

    def _rotary_orders(self, label: Hashable, crossed: Assignment) -> Iterator[Revision]:
        """Yields both changes between rotary pairs and halves, for the query and the key."""
        entries = {layer.entry for layer in self.layers}
        after = descendants([x.end for x in self.matrices], self._inside.__contains__)
        scores = next((x for x in after if x.op in PRODUCTS and x not in entries), None)
        before = ancestors([scores], lambda x: x not in self._inside) if scores else []
        layers = [layer for layer in self.matrices if layer.end in before]
        following = self._following(layers[0]) if layers else []
        widths = sorted(
            {x.shape[-1] for x in following if x.shape[-1:] > (2,) and x.shape[-1] % 2 == 0}
        )
        if not any(node.op in (*SELECTING, "gather") for node in following):
            return
        for (turned, head), axis, to_pairs in itertools.product(
            itertools.combinations_with_replacement(widths, 2), (0, -1), (True, False)
        ):
            changed = dict(crossed)
            for layer in layers:
                length = self._width(layer, axis)
                if not length or length % head:
                    break
                order = np.arange(length).reshape(-1, head)
                values = length // max(self._block_counts(layer)) if len(layers) == 1 else 0
                rotated = order[: (length - values) // head, :turned]  # Fused values come last.
                shape = (2, turned // 2) if to_pairs else (turned // 2, 2)
                rotated[:] = rotated.reshape(-1, *shape).swapaxes(1, 2).reshape(rotated.shape)
                changed |= self._reordered(layer, axis, order.ravel(), {**self.recipes, **changed})
            else:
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
        return length if length in (*shape, *np.cumprod(shape[::-1])) else 0

    def _following(self, layer: Layer) -> list[Node]:
        """The nodes from a layer's output up to the next product."""
        return list(descendants([layer.end], lambda x: x in self._inside and x.op not in PRODUCTS))

    def _block_counts(self, layer: Layer) -> list[int]:
        """Into how many equal parts the model may split a layer's output."""
        parts = (node for node in self._following(layer) if node.op in (*SELECTING, "gather"))
        counts = {1, *(layer.end.size // node.size for node in parts if node.size)}
        return sorted(count for count in counts if 1 <= count <= MOST_PARTS)

    @staticmethod
    def _recipes_of(layer: Layer, recipes: Assignment) -> dict[Slot, Recipe]:
        found = {slot: recipes.get(slot) for slot in layer.slots}
        return {slot: recipe for slot, recipe in found.items() if recipe}


def _shuffles(count: int) -> list[tuple[int, ...]]:
    """Lists other orders of some things, those that move the fewest first."""
    places = range(count)
    if count <= _MOST_SHUFFLED:
        orders = list(itertools.permutations(places))[1:]
        return sorted(orders, key=lambda order: np.count_nonzero(np.subtract(order, places)))
    swaps = ({a: b, b: a} for a, b in itertools.combinations(places, 2))
    return [tuple(swap.get(at, at) for at in places) for swap in swaps]


def _scaled(recipe: Recipe, scale: float) -> Recipe:
    return dataclasses.replace(recipe, scale=recipe.scale * scale, offset=recipe.offset * scale)
