"""Ranks the choices for a slot, by where the reference used each stored leaf.

Each choice has a cost, which only decides what is tried first.
"""

import dataclasses
import functools
import heapq
import itertools
import math
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import NUMBER
from paramtree._solve.choices import Choice, Combined, Cut, Material, Stack, Stored, Swap
from paramtree._solve.materials import is_vector, materials_for
from paramtree._solve.pool import Pool
from paramtree._solve.slots import Slot
from paramtree._suggest import vocabulary
from paramtree._verify.layouts import Layout, layouts_between

DRAFTED = "drafted"
"""Stands for the values that the draft from names gives a slot, however it makes them."""

ZEROS = "zeros"
"""Stands for a bias that the stored layer does not have."""

_MOST_MATERIALS, _MOST_LAYOUTS = 24, 12


class Ranking:
    """Lists choices for slots, and learns from those that prove right."""

    def __init__(self, pool: Pool, drafted: Collection[str]) -> None:
        self._pool, self._drafted = pool, drafted
        self._habits: set[Hashable] = set()
        self.block_orders: list[tuple[int, ...]] = []
        """Orders of gates that proved right, and that a layer's other weights will need too."""
        self._first_use = pool.first_uses()
        order = sorted(pool.leaves, key=self._first_use.__getitem__)
        self._leaves = [Stored(name, pool.leaves[name].shape) for name in order]
        stored = (leaf for leaf in self._leaves if "bias" in leaf.name)
        pairs = itertools.pairwise(leaf for leaf in stored if len(leaf.shape) == 1)
        self.sums = {a.name: Combined((a, b)) for a, b in pairs if a.shape == b.shape}
        """Each bias plus the next one. PyTorch's recurrent layers have two where one will do."""

    def learn(self, slot: Slot, choice: Any) -> None:
        self._habits.update(_habits(slot, choice))

    def assignments(
        self, slots: Sequence[Slot], taken: Collection[Stored], since: int
    ) -> Iterator[dict[Slot, Any]]:
        """Yields a choice for each slot, cheapest first, never with one leaf in two of them.

        `taken` has what other slots use, and `since` is how far the reference has been followed.
        """
        lists = [self.choices(slot, taken, since) for slot in slots]
        start = (0,) * len(slots)
        waiting, seen = [(0.0, start)] if all(lists) else [], {start}
        while waiting and len(seen) < 20_000:
            _, picks = heapq.heappop(waiting)
            chosen = [found[at][1] for found, at in zip(lists, picks, strict=True)]
            if not overlapping(chosen):
                yield dict(zip(slots, chosen, strict=True))
            for axis, found in enumerate(lists):
                later = (*picks[:axis], picks[axis] + 1, *picks[axis + 1 :])
                if later[axis] < len(found) and later not in seen:
                    seen.add(later)
                    cost = sum(each[at][0] for each, at in zip(lists, later, strict=True))
                    heapq.heappush(waiting, (cost, later))

    def choices(self, slot: Slot, taken: Collection[Stored], since: int) -> list[tuple[float, Any]]:
        """Lists the choices for one slot with their costs, cheapest first."""
        found: list[tuple[float, Any]] = [(2.0, DRAFTED)] if slot.name in self._drafted else []
        found += [(1.2, ZEROS)] if slot.role == "bias" else []
        used_up = {leaf.name for leaf in taken if leaf.cut is None}
        touched = {leaf.name for leaf in taken}
        ranks: dict[float, int] = {}
        materials = []
        for base, material in sorted(
            materials_for(slot, self._leaves, self.sums, used_up, self._pool),
            key=lambda item: self._urgency(item[1], taken, touched, since),
        ):
            leaves = material.leaves
            rank = ranks.setdefault(self._first_use[leaves[0].name], len(ranks))
            reused = any(
                x in taken or x.name in (touched if x.cut is None else used_up) for x in leaves
            )
            roles = {slot.role, vocabulary.ROLES.get(_key(leaves[0].name))}
            cost = base + 0.8 * math.log2(1 + rank) + 1.5 * reused + 0.4 * (len(roles - {None}) > 1)
            # Of two stacks of matrices, one that only needs its axes moved is far likelier.
            stacks = len(material.shape) == len(slot.shape) == 3
            materials.append(
                (cost + (stacks and sorted(material.shape) != sorted(slot.shape)), material)
            )
        for cost, material in heapq.nsmallest(_MOST_MATERIALS, materials, key=lambda x: x[0]):
            for extra, choice in self._arrangements(slot, material):
                habitual = sum(habit in self._habits for habit in _habits(slot, choice))
                found.append((cost + extra - 0.3 * habitual, choice))
        return sorted(found, key=lambda item: item[0])

    def _urgency(
        self, material: Material, taken: Collection[Stored], touched: set[str], since: int
    ) -> tuple[bool, bool, float]:
        """Sorts first what is free, and what the reference uses next."""
        first = material.leaves[0]
        use = self._first_use[first.name]
        return first in taken, use < since and first.name not in touched, abs(use - since)

    def _arrangements(self, slot: Slot, material: Material) -> Iterator[tuple[float, Choice]]:
        """Yields each layout of a material, and what else often differs between frameworks."""
        shape = material.shape
        from_torch = "weight" in _key(material.leaves[0].name)
        axes = material.axes if isinstance(material, Stack) else shape
        for cost, layout in _layouts(axes, slot.shape, from_torch):
            plain = Choice(material, layout)
            variants = [(0.0, plain)]
            if is_vector(shape):
                variants += [(1.1, Choice(material, layout, offset=n)) for n in (-1, 1)]
            elif len(shape) > 2:
                window = range(2, len(shape)) if from_torch else range(len(shape) - 2)
                if flip := tuple(axis for axis in window if shape[axis] > 1):
                    variants.append((0.3, Choice(material, layout, flip=flip)))
            for axis, length in enumerate(shape if len(shape) <= 2 else ()):
                swaps = (Swap(axis, c, length // c) for c in _flattened(slot, length))
                variants += [(0.9, Choice(material, layout, swap)) for swap in swaps]
                blocks = (reordered(plain, axis, order) for order in self.block_orders)
                variants += [(0.2, choice) for choice in blocks if choice]
            yield from ((cost + extra, x) for extra, x in variants if not x.swap or x.pattern())


def reordered(choice: Choice, axis: int, order: Sequence[int], groups: int = 1) -> Choice | None:
    """Puts the equal blocks of a stored axis, such as the gates of an LSTM, in another order.

    With `groups`, the stored blocks are interleaved, and those of the result are not.
    """
    material = choice.material
    step, odd = divmod(material.shape[axis], len(order))
    if isinstance(material, Combined) and material.axis is not None:
        fits = material.axis == axis and len(material.parts) == len(order) and groups == 1
        parts = tuple(material.parts[at] for at in order) if fits else ()
    elif odd or step % groups or any(leaf.cut for leaf in material.leaves):
        parts = ()
    else:
        parts = tuple(material.part(Cut(axis, at * step, (at + 1) * step, groups)) for at in order)
    return dataclasses.replace(choice, material=Combined(parts, axis)) if parts else None


def leaves_of(choices: Iterable[Any]) -> list[Stored]:
    """Lists the stored leaves, or parts of them, that some choices read."""
    return [leaf for x in choices if isinstance(x, Choice) for leaf in x.material.leaves]


def overlapping(choices: Iterable[Any]) -> bool:
    """Says whether choices read a part twice, or cut one leaf in two ways."""
    leaves = leaves_of(choices)
    ways = {(leaf.name, leaf.cut.axis, leaf.cut.groups) for leaf in leaves if leaf.cut}
    return len(set(leaves)) < len(leaves) or len({name for name, *_ in ways}) < len(ways)


def _key(name: str) -> str:
    return re.split(r"[/.]", name)[-1]


def _habits(slot: Slot, choice: Any) -> list[Hashable]:
    """Describes a choice in the ways in which a model's other layers will probably repeat it."""
    if not isinstance(choice, Choice):
        return [(slot.name, choice)] * 4
    stored, keys = choice.material.leaves[0].name, (slot.role, len(slot.shape))
    how = (
        isinstance(choice.material, Stored),
        choice.layout.order,
        choice.flip,
        choice.swap,
        choice.offset,
        (cut := choice.material.leaves[0].cut) and cut.groups,
    )
    return [(*keys, _key(stored)), (*keys, how), (slot.name, NUMBER.sub("", stored), how)]


def _squeezed(shape: Shape) -> list[int]:
    return [length for length in shape if length != 1]


@functools.cache
def _layouts(shape: Shape, wanted: Shape, from_torch: bool) -> list[tuple[float, Layout]]:
    """Lists the layouts between two shapes. One costs more the more it cuts and moves axes."""
    found = []
    for layout in (
        layouts_between(shape, wanted)[0] if _squeezed(shape) else [Layout((), (), wanted)]
    ):
        if Choice(Stored("", shape), layout).pattern():
            jumps = sum(b != a + 1 for a, b in itertools.pairwise(layout.order))
            moved = [layout.split[at] for at in layout.order]
            cut = len(layout.split) - len(_squeezed(shape)) + (moved != _squeezed(wanted))
            # PyTorch has the outputs first, and JAX last.
            last = layout.order[layout.order.index(0) :] if layout.moves else ()
            usual = from_torch and last == tuple(range(len(last))) != ()
            convolution = usual and not cut and layout.order == (*range(2, len(shape)), 1, 0)
            convolution &= len(shape) > 2
            found.append((0.4 * jumps + 0.7 * cut - 0.6 * usual - 0.5 * convolution, layout))
    least = min((cost for cost, _ in found), default=0)
    return sorted((cost - least, layout) for cost, layout in found)[:_MOST_LAYOUTS]


def _flattened(slot: Slot, length: int) -> list[int]:
    """Finds the channel counts of a feature map that was flattened to `length` just before."""
    found: list[int] = []
    nodes = [node for node in (slot.entry.inputs if slot.entry else ()) if node.live]
    for _ in range(24):
        for node in nodes:
            for at in range(len(node.shape) - 1):
                if math.prod(node.shape[at:]) == length:
                    ends = node.shape[-1], node.shape[at]
                    found += [c for n in ends if 1 < n < length for c in (n, length // n)]
        nodes = [] if found else [x for node in nodes for x in node.inputs if x.live][:2]
        nodes = [node for node in nodes if node.op != "dot_general"]
    return list(dict.fromkeys(found))
