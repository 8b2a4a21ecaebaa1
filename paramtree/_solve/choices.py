"""The ways to make one of a model's weights from stored leaves, as data."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.regions import Shape, replaced
from paramtree._verify.layouts import Layout

Read = Callable[[str], Array]
"""Gives the values of a stored leaf."""


class Cut(NamedTuple):
    """A part of one axis. With `groups`, as in `Split`, each group holds its share of the part."""

    axis: int
    start: int
    stop: int
    groups: int = 1


@dataclasses.dataclass(frozen=True)
class Stored:
    """A stored leaf, or with `cut` a part of it."""

    name: str
    whole: Shape
    cut: Cut | None = None

    @property
    def shape(self) -> Shape:
        if self.cut is None:
            return self.whole
        return replaced(self.whole, self.cut.axis, self.cut.stop - self.cut.start)

    @property
    def leaves(self) -> tuple["Stored", ...]:
        return (self,)

    def part(self, cut: Cut) -> "Stored":
        """Returns a part of a whole leaf."""
        return Stored(self.name, self.whole, cut)

    def array(self, read: Read) -> Array:
        if self.cut is None:
            return read(self.name)
        axis, start, stop, groups = self.cut
        grouped = read(self.name).reshape(*self.whole[:axis], groups, -1, *self.whole[axis + 1 :])
        share = slice(start // groups, stop // groups)
        return grouped[(*[slice(None)] * (axis + 1), share)].reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class Combined:
    """Several arrays, concatenated along `axis`, or summed if that is None."""

    parts: tuple["Stored | Combined", ...]
    axis: int | None = None

    @property
    def shape(self) -> Shape:
        shape = list(self.parts[0].shape)
        if self.axis is not None:
            shape[self.axis] = sum(part.shape[self.axis] for part in self.parts)
        return tuple(shape)

    @property
    def leaves(self) -> tuple[Stored, ...]:
        return tuple(leaf for part in self.parts for leaf in part.leaves)

    def part(self, cut: Cut) -> "Combined":
        """Returns a part of a sum."""
        return Combined(tuple(part.part(cut) for part in self.parts))

    def array(self, read: Read) -> Array:
        arrays = [part.array(read) for part in self.parts]
        return np.asarray(sum(arrays)) if self.axis is None else np.concatenate(arrays, self.axis)


class Stack(Combined):
    """Matrices of one shape, such as experts, which are joined on their first axis."""

    @property
    def axes(self) -> Shape:
        """The shape with the matrices on an axis of their own."""
        return len(self.parts), *self.parts[0].shape


Material = Stored | Combined
"""What a weight is made from, before it is laid out."""


class Swap(NamedTuple):
    """Reorders one stored axis as `(g a b) -> (g b a)`.

    With `a` or `b` of 2, that is the change between the two orders of rotary positions. With one
    group, it is the change between flattening with the channels first and last.
    """

    axis: int
    a: int
    b: int

    def apply(self, array: Array) -> Array:
        before, after = array.shape[: self.axis], array.shape[self.axis + 1 :]
        split = array.reshape(*before, -1, self.a, self.b, *after)
        return split.swapaxes(self.axis + 1, self.axis + 2).reshape(array.shape)


@dataclasses.dataclass(frozen=True)
class Choice:
    """A weight as `scale * layout(swap(flip(material))) + offset`."""

    material: Material
    layout: Layout
    swap: Swap | None = None
    flip: tuple[int, ...] = ()
    """The material's axes to reverse."""
    scale: float = 1
    offset: float = 0

    def array(self, read: Read) -> Array:
        array = np.flip(self.material.array(read), self.flip)
        array = self.layout.apply(self.swap.apply(array) if self.swap else array)
        return array if (self.scale, self.offset) == (1, 0) else array * self.scale + self.offset

    def pattern(self) -> tuple[str, dict[str, int], list[str]] | None:
        """Writes the layout for a `Map`: its pattern, all its axes' lengths, and those to flip.

        Returns None if the swap cuts across the layout's own axes, which no pattern can do.
        """
        shape, layout = self.material.shape, self.layout
        groups = _grouped(layout.split, shape)
        if groups is None:
            return None
        left: list[list[str]] = []
        lengths: dict[str, int] = {}
        atoms: dict[int, list[str]] = {}
        for axis, (letter, group) in enumerate(zip(_LETTERS, groups, strict=False)):
            ends = np.cumprod([layout.split[at] for at in group], dtype=int).tolist()
            swap = self.swap if self.swap and self.swap.axis == axis else None
            # After the swap the axis is (g b a): b starts at `outer` and a at `middle`.
            middle = shape[axis] // swap.a if swap else 1
            outer = middle // swap.b if swap else 1
            cuts = sorted({1, outer, middle, *ends})
            pieces = list(itertools.pairwise(cuts))
            if any(high % low for low, high in pieces):
                return None
            names = [letter + (str(at + 1) if pieces[1:] else "") for at in range(len(pieces))]
            lengths |= {name: high // low for name, (low, high) in zip(names, pieces, strict=True)}
            for name, (_, high) in zip(names, pieces, strict=True):
                atoms.setdefault(group[int(np.searchsorted(ends, high))], []).append(name)
            places = [0 if high <= outer else 2 if high <= middle else 1 for _, high in pieces]
            left.append([name for _, name in sorted(zip(places, names, strict=True))])
        targets = _grouped(tuple(layout.split[at] for at in layout.order), layout.shape)
        if targets is None:
            return None
        right = [[name for at in group for name in atoms[layout.order[at]]] for group in targets]
        flipped = [name for axis in self.flip for name in left[axis]]
        return f"{_side(left)} -> {_side(right)}", lengths, flipped


_LETTERS = "onhwdefg"


def _grouped(atoms: Shape, shape: Shape) -> list[list[int]] | None:
    """Says which of some lengths, taken in order, multiply to each axis of a shape."""
    waiting, groups = [at for at, length in enumerate(atoms) if length > 1], []
    for length in shape:
        group: list[int] = []
        while waiting and length % atoms[waiting[0]] == 0:
            length //= atoms[waiting[0]]
            group.append(waiting.pop(0))
        if length != 1:
            return None
        groups.append(group)
    return groups


def _side(groups: list[list[str]]) -> str:
    return " ".join(g[0] if len(g) == 1 else f"({' '.join(g)})" if g else "1" for g in groups)
