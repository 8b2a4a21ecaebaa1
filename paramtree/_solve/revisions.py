"""Proposes changes to choices that each gave a value of the reference, yet lead nowhere.

A layer's output can be right alone and wrong in its place: query and key may be crossed, or the
model may expect the output in another order, or with a scale folded in.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._solve.candidates import reordered
from paramtree._solve.choices import Choice, Combined, Stored, Swap
from paramtree._solve.slots import Slot
from paramtree._verify.program import SELECTING, Node

Assignment = Mapping[Slot, Any]
Edit = Callable[[Choice, int], Choice | None]
"""Changes a choice along the stored axis of its outputs. None if it cannot."""


class Revision(NamedTuple):
    """One edit for all the weights of some layers."""

    key: Hashable
    """Equal for the same revision in another block of the model."""
    slots: Sequence[Slot]
    edit: Edit
    block_order: tuple[int, ...] = ()
    must_agree: bool = False
    """Whether coming closer is too little evidence for it."""

    def apply(self, weights: Assignment) -> dict[Slot, Any] | None:
        """Returns the weights after the edit, or None if it does not apply to them."""
        edited = dict(weights)
        for slot in self.slots:
            if not isinstance(choice := weights[slot], Choice) or not choice.material.shape:
                return None
            as_torch = choice.layout.moves or slot.name.endswith("weight")
            edited[slot] = self.edit(choice, 0 if as_torch else len(choice.material.shape) - 1)
            if edited[slot] is None or not edited[slot].pattern():
                return None
        return edited


def revisions(
    layers: Sequence[Sequence[Slot]],
    between: Sequence[Node],
    scales: Sequence[float],
    sums: Mapping[str, Combined],
) -> Iterator[Revision]:
    """Yields the edits that the nodes `between` these layers and a dead end make plausible.

    `scales` has the factors that either model applies there, and `sums` what a bias may be part of.
    """
    reshapes = [node for node in between if node.live and node.op == "reshape"]
    lengths = sorted({n for node in between if node.live for n in node.shape[-2:] if n > 1})
    for (i, a), (j, b) in itertools.combinations(enumerate(layers), 2):
        for head in (n for n in lengths if n % 2 == 0 and n > 2):
            for pair in ((2, head // 2), (head // 2, 2)):
                yield Revision((i, j, pair), [*a, *b], _swap(*pair))
    grids = {n.shape[at] for n in reshapes if len(n.shape) > 2 for at in (1, -3, -1)}
    cuts = {n.inputs[0].size / n.size for n in between if n.op in SELECTING and n.live and n.size}
    for i, slots in enumerate(layers):
        for channels, first in itertools.product(sorted(grids - {1}), (True, False)):
            yield Revision((i, channels, first), slots, _unflatten(channels, first))
        for scale in scales:
            yield Revision((i, "scale", scale), slots, _scaled(scale), must_agree=True)
        yield Revision((i, "sum"), slots, _summed(sums), must_agree=True)
        for count in sorted(cuts & {2, 3, 4}):
            for order in list(itertools.permutations(range(int(count))))[1:]:
                yield Revision((i, "blocks", order), slots, _blocks(order), order)
            for heads in lengths:
                edit = _blocks(tuple(range(int(count))), heads)
                yield Revision((i, "interleaved", count, heads), slots, edit)


def _swap(a: int, b: int) -> Edit:
    def edit(choice: Choice, axis: int) -> Choice | None:
        fits = not choice.swap and min(a, b) > 1 and choice.material.shape[axis] % (a * b) == 0
        return dataclasses.replace(choice, swap=Swap(axis, a, b)) if fits else None

    return edit


def _unflatten(channels: int, first: bool) -> Edit:
    def edit(choice: Choice, axis: int) -> Choice | None:
        area, odd = divmod(choice.material.shape[axis], channels)
        pair = (channels, area) if first else (area, channels)
        return None if odd else _swap(*pair)(choice, axis)

    return edit


def _scaled(scale: float) -> Edit:
    return lambda choice, _: dataclasses.replace(choice, scale=scale)


def _summed(sums: Mapping[str, Combined]) -> Edit:
    def edit(choice: Choice, _: int) -> Choice:
        leaf = choice.material
        if not (isinstance(leaf, Stored) and (both := sums.get(leaf.name))):
            return choice
        return dataclasses.replace(choice, material=both.part(leaf.cut) if leaf.cut else both)

    return edit


def _blocks(order: tuple[int, ...], groups: int = 1) -> Edit:
    return lambda choice, axis: reordered(choice, axis, order, groups)
