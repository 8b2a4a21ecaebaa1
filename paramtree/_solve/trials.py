"""Computes a model's values under trial weights, reusing all that the trial does not change."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._solve.slots import Slot
from paramtree._verify.program import Node, Program, ancestors
from paramtree._verify.run import as_numbers

_REMEMBERED_BYTES = 1 << 28

Weights = Mapping[Slot, Hashable]
"""For some slots, a key that stands for their values. An int stands for noise of that seed."""


class Trials:
    """The model's values under the weights that are fixed so far. The other slots hold noise."""

    def __init__(
        self, program: Program, slots: Sequence[Slot], make: Callable[[Slot, Any], Array]
    ) -> None:
        self.fixed: dict[Slot, Hashable] = {}
        self._make, self._slots = make, {node: slot for slot in slots for node in slot.nodes}
        self.needs: dict[Node, int] = {}
        """For each node, the bits of the slots that it depends on."""
        for node in program.nodes:
            self.needs[node] = self._slots[node].bit if node in self._slots else 0
            for source in node.inputs:
                self.needs[node] |= self.needs[source]
        self._pins: dict[Node, Callable[[], Array]] = {}
        self._values: dict[Node, Any] = {}
        self._tried: dict[Hashable, Any] = {}
        self._tried_bytes = 0

    def array(self, target: Node, weights: Weights) -> Array:
        """Computes a node's values, with these weights in place of the fixed ones."""
        if self._tried_bytes > _REMEMBERED_BYTES:
            self._tried, self._tried_bytes = {}, 0

        def place(node: Node) -> tuple[dict[Any, Any], Hashable]:
            changes = [item for item in weights.items() if self.needs[node] & item[0].bit]
            return (self._tried, (node, *changes)) if changes else (self._values, node)

        def is_known(node: Node) -> bool:
            store, key = place(node)
            if key not in store and (made := self._given(node, weights, store)) is not None:
                store[key] = jnp.asarray(made.reshape(node.shape), node.dtype)
                self._tried_bytes += made.nbytes
            return key in store

        for node in () if is_known(target) else ancestors([target], is_known):
            store, key = place(node)
            store[key] = node.compute(*(held[at] for held, at in map(place, node.inputs)))
            self._tried_bytes += 4 * node.size
        store, key = place(target)
        return as_numbers(store[key])

    def _given(self, node: Node, weights: Weights, store: object) -> Array | None:
        """Returns the values of a slot or of a pinned node, which are not computed."""
        if slot := self._slots.get(node):
            key = weights.get(slot, self.fixed.get(slot, 0))
            return _noise(slot, key) if isinstance(key, int) else self._make(slot, key)
        return self._pins[node]() if store is self._values and node in self._pins else None

    def fix(self, weights: Weights) -> None:
        """Makes these the model's weights, and forgets what was computed or pinned without them."""
        self.fixed |= weights
        bits = sum(slot.bit for slot in weights)
        self._values = {n: x for n, x in self._values.items() if not self.needs[n] & bits}
        self._pins = {n: x for n, x in self._pins.items() if not self.needs[n] & bits}
        self._tried, self._tried_bytes = {}, 0

    def pin(self, node: Node, make: Callable[[], Array]) -> None:
        """Goes on from the reference's values for a node, so that no error builds up."""
        self._pins[node] = make

    def release(self, position: int) -> None:
        """Frees the values that no node from this index on uses."""
        values = self._values.items()
        self._values = {n: x for n, x in values if n.users and n.users[-1].index >= position}


def _noise(slot: Slot, seed: int) -> Array:
    """Makes harmless values: a vector may be a variance, and a matrix must not saturate."""
    pool = np.random.default_rng([seed, slot.bit.bit_length()]).random(4099, np.float32)
    longest = max(slot.shape, default=1)
    return np.resize(
        pool + 0.5 if longest == slot.size else (pool - 0.5) / longest**0.5, slot.shape
    )
