"""Writes a layout as the einops pattern of a `Map`."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paramtree._core.leaves.layouts import Layout
from paramtree._core.leaves.regions import Shape


class InexpressibleError(Exception):
    """No rule does this, as no pattern reshapes (4, 6) to (6, 4)."""


class SlotAxis(NamedTuple):
    """A slot that only one of a map's names has, and where it lies in the other side's array."""

    name: str
    axis: int
    length: int
    groups: int = 1


class Slots(NamedTuple):
    """All the slots that only one of a map's names has."""

    cut: tuple[SlotAxis, ...] = ()
    """Those that cut the stored leaf into several of the model's."""
    joined: tuple[SlotAxis, ...] = ()
    """The one, if any, along which stored leaves are concatenated before they are laid out."""
    stacked: tuple[SlotAxis, ...] = ()
    """Those along which layers are stacked after they are laid out."""


class Pattern(NamedTuple):
    """A `Map`'s `layout`, `sizes` and `flip`."""

    layout: str
    sizes: tuple[tuple[str, int], ...]
    flip: str | None
    general: str
    """The layout with `...` for the axes that it leaves alone, or for a convolution's window."""


@dataclasses.dataclass(eq=False)
class _Axis:
    length: int
    name: str = ""


_Group = list[_Axis]


@functools.lru_cache(maxsize=4096)
def pattern_for(shape: Shape, layout: Layout, flip: tuple[int, ...], slots: Slots) -> Pattern:
    """Writes the layout of a part that has this shape. Raises an `InexpressibleError`.

    >>> heads = Layout((2, 3, 5), (2, 0, 1), (5, 2, 3))
    >>> pattern_for((6, 5), heads, (), Slots(cut=(SlotAxis("t", 0, 3),))).layout
    '(t h d) n -> n h d'
    """
    if 0 in shape:  # An empty array is laid out as one with two rows would be.
        shape, split, target = (tuple(n or 2 for n in x) for x in (shape, *layout[::2]))
        layout = Layout(split, layout.order, target)
    layers = [slot.axis for slot in slots.cut if shape[slot.axis] == 1]
    kept = [axis for axis in range(len(shape)) if axis not in layers]
    sides = _Sides(tuple(shape[axis] for axis in kept), layout)
    groups = dict(zip(kept, sides.left, strict=True))
    window = [] if slots.joined else sides.match_usual_order()
    unchanged = sides.left == sides.right and len(layers) == len(slots.cut) and not slots.joined
    for slot in slots.joined:
        place = sides.divide(groups[slot.axis], slot.groups)
        if sides.divide(groups[slot.axis][place:], slot.length) != 1:
            raise InexpressibleError
        groups[slot.axis].pop(place).name = slot.name
    fused = [slot for slot in slots.cut if slot.axis in groups]
    places = [sides.divide(groups[slot.axis], slot.groups) for slot in fused]
    sides.name_axes(window)
    flipped = [axis for at in flip for axis in sides.right[at]]
    sizes, plain = sides.open_lengths(), [axis for group in sides.left for axis in group]
    for slot, place in zip(fused, places, strict=True):
        groups[slot.axis].insert(place, _Axis(slot.length, slot.name))
    unstacked = [slot for slot in slots.cut if slot not in fused]
    for side, stack in ((sides.left, unstacked), (sides.right, slots.stacked)):
        for slot in sorted(stack, key=lambda slot: slot.axis):
            side.insert(slot.axis, [_Axis(slot.length, slot.name)])
    text = general = sides.written([])
    flip_text = " ".join(axis.name for axis in flipped) or None
    if unchanged and not flip:
        leading = max(_axes_before(unstacked), _axes_before(slots.stacked))
        general = sides.written(plain[leading:], at_end=True)
        general = general.replace(plain[0].name, "a") if leading == 1 else general
    elif window and flipped in ([], window) and sides.are_together(window):
        general, flip_text = sides.written(window), flip_text and "..."
    return Pattern(text, sizes, flip_text, general)


def is_expressible(shape: Shape, layout: Layout) -> bool:
    """Whether a pattern lays an array out so. None reshapes (4, 6) to (6, 4)."""
    try:
        pattern_for(shape, layout, (), Slots())
    except InexpressibleError:
        return False
    return True


def _axes_before(stack: Sequence[SlotAxis]) -> int:
    """Counts a layer's own axes that come before the last axis of a stack."""
    return max((slot.axis + 1 - len(stack) for slot in stack), default=0)


class _Sides:
    """The two sides of a pattern. Each axis of an array is a group of the pattern's axes."""

    def __init__(self, shape: Shape, layout: Layout) -> None:
        self._shapes = shape, layout.shape
        layout = layout.simplified()
        axes = [_Axis(length) for length in layout.split if length > 1]
        self.left, self.right = [axes], [[axes[at] for at in layout.order] if axes else []]
        for side, lengths in zip((self.left, self.right), self._shapes, strict=True):
            for length in lengths:
                end = self.divide(side[-1], length)
                side[-1:] = side[-1][:end], side[-1][end:]
            side.pop()

    def divide(self, group: _Group, length: int) -> int:
        """Counts the first axes of a group that make up a length. It may have to split one."""
        for at, axis in enumerate(group):
            if length == 1:
                return at
            if axis.length > length and axis.length % length == 0:
                inner, axis.length = _Axis(axis.length // length), length
                for holder in (*self.left, *self.right):
                    if axis in holder:
                        holder.insert(holder.index(axis) + 1, inner)
            if length % axis.length:
                raise InexpressibleError
            length //= axis.length
        return len(group)

    def match_usual_order(self) -> _Group:
        """Names the axes of length 1, if that makes the layout a usual one. Returns its window."""
        source, target = self._shapes
        for order, window in _usual_orders(len(source)):
            fits = tuple(source[at] for at in order) == target
            if fits and [self.left[at] for at in order] == self.right:
                for at, group in zip(order, self.right, strict=True):
                    if not group:
                        group.append(_Axis(1))
                        self.left[at] += group
                return [axis for at in window for axis in self.left[at]]
        return []

    def name_axes(self, window: _Group) -> None:
        """Calls a matrix's outputs `o` and its inputs `n`, and their two parts `h` and `d`."""
        side, other = sorted((self.left, self.right), key=len)
        groups = [[axis for axis in group if not axis.name] for group in side]
        groups = [group for group in groups if group and group[0] not in window]
        others = [axis for group in other for axis in group if not axis.name and axis not in window]
        letters = "o" if len(groups) == 1 else "abcefgpqrsuvxyz"
        if len(groups) == 2:
            letters = "on" if others[-1] in groups[0] else "no"
        for at, axis in enumerate(window):
            axis.name = f"w{at + 1}"
        pairs = [group for group in groups if group in map(list, itertools.pairwise(others))]
        for letter, group in zip(letters, groups, strict=False):
            names = [f"{letter}{at + 1}" for at in range(len(group))] if group[1:] else [letter]
            if group in pairs[:1]:
                names = ["h", "d"]
            for axis, name in zip(group, names, strict=True):
                axis.name = name

    def are_together(self, axes: _Group) -> bool:
        """Whether these are whole axes that follow each other on both sides, as `...` does."""
        run = [[axis] for axis in axes]
        sides = self.left, self.right
        return all(
            any(side[at : at + len(run)] == run for at in range(len(side))) for side in sides
        )

    def open_lengths(self) -> tuple[tuple[str, int], ...]:
        """The lengths that the shapes leave open. They give a lone axis, and one more a group."""
        unknown = ([axis for axis in group if [axis] not in self.right] for group in self.left)
        return tuple((axis.name, axis.length) for group in unknown for axis in group[1:])

    def written(self, rest: _Group, *, at_end: bool = False) -> str:
        """The pattern, with `...` for the axes in `rest`. With `at_end`, those may be none."""
        sides = []
        for side in (self.left, self.right):
            words = []
            for group in side:
                if not group or group[0] not in rest:
                    names = " ".join(axis.name for axis in group) or "1"
                    words.append(f"({names})" if len(group) > 1 else names)
                elif group[0] is rest[0] and not at_end:
                    words.append("...")
            sides.append(" ".join([*words, "..."] if at_end else words))
        return " -> ".join(sides)


def _usual_orders(rank: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the orders of axes between frameworks' kernels, each with the axes of its window."""
    axes = list(range(rank))
    yield axes, []
    if rank > 1:
        yield [*axes[2:], 1, 0], axes[2:]
        yield [rank - 1, rank - 2, *axes[:-2]], axes[:-2]
        yield [*axes[2:], 0, 1], axes[2:]
        yield [rank - 2, rank - 1, *axes[:-2]], axes[:-2]
