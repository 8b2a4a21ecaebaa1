"""Recipes: how stored leaves make one leaf of a model, as data.

Drafts from names, the solver and `verify` all state what they find as recipes, and `rule_writer`
turns those into rules. This one is the key's kernel, from a fused PyTorch layer:

>>> key = Cut(Stored("qkv.weight", (12, 4)), axis=0, start=4, stop=8)
>>> recipe = Recipe((key,), Layout.of_axes(key.shape, (1, 0)))
>>> recipe.array(lambda name: np.arange(48).reshape(12, 4))[0]
array([16, 20, 24, 28])
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout
from paramtree._core.leaves.regions import Shape, replaced

Read = Callable[[str], Array]
"""Gives the values of a stored leaf."""


class Stored(NamedTuple):
    """A stored leaf."""

    name: str
    shape: Shape

    @property
    def inputs(self) -> tuple["Source", ...]:
        return ()

    def array(self, read: Read) -> Array:
        return read(self.name)


class Cut(NamedTuple):
    """A part of one axis, such as a fused layer's key, or with length 1 a layer of a stack.

    With `groups`, as in `Split`, each of that many groups along the axis has its share of the part.
    """

    whole: "Source"
    axis: int
    start: int
    stop: int
    groups: int = 1

    @property
    def shape(self) -> Shape:
        return replaced(self.whole.shape, self.axis, self.stop - self.start)

    @property
    def inputs(self) -> tuple["Source", ...]:
        return (self.whole,)

    def array(self, read: Read) -> Array:
        before, after = self.shape[: self.axis], self.shape[self.axis + 1 :]
        grouped = self.whole.array(read).reshape(*before, self.groups, -1, *after)
        share = slice(self.start // self.groups, self.stop // self.groups)
        return grouped[(*[slice(None)] * (self.axis + 1), share)].reshape(self.shape)


class Joined(NamedTuple):
    """Several arrays, concatenated along `axis` in `groups` as in `Cut`, or summed without one."""

    inputs: tuple["Source", ...]
    axis: int | None
    groups: int = 1

    @property
    def shape(self) -> Shape:
        shape = self.inputs[0].shape
        if self.axis is None:
            return shape
        return replaced(shape, self.axis, sum(part.shape[self.axis] for part in self.inputs))

    def array(self, read: Read) -> Array:
        arrays = [part.array(read) for part in self.inputs]
        if self.axis is None:
            return np.asarray(sum(arrays))
        before, after = self.shape[: self.axis], self.shape[self.axis + 1 :]
        grouped = [array.reshape(*before, self.groups, -1, *after) for array in arrays]
        return np.concatenate(grouped, self.axis + 1).reshape(self.shape)


class Picked(NamedTuple):
    """Some positions along one axis, such as the first few, or an order that no layout gives."""

    whole: "Source"
    axis: int
    positions: tuple[int, ...] | range

    @property
    def shape(self) -> Shape:
        return replaced(self.whole.shape, self.axis, len(self.positions))

    @property
    def inputs(self) -> tuple["Source", ...]:
        return (self.whole,)

    def array(self, read: Read) -> Array:
        return np.take(self.whole.array(read), self.positions, self.axis)


Source = Stored | Cut | Joined | Picked
"""What a weight is made from, before it is laid out."""


def sources_in(source: Source) -> Iterator[Source]:
    """Yields all that a source is made from, innermost first, and then the source itself."""
    for part in source.inputs:
        yield from sources_in(part)
    yield source


def stored_in(source: Source) -> list[str]:
    """Lists the names of the stored leaves that a source is made from."""
    if isinstance(source, Stored):
        return [source.name]
    return [name for part in source.inputs for name in stored_in(part)]


@dataclasses.dataclass(frozen=True, slots=True)
class Recipe:
    """A leaf as `scale * flip(layout(part)) + offset`, or a stack of layers that are made so."""

    parts: tuple[Source, ...]
    """One source, or for a stack that of each layer. The last axis of `stack` runs fastest."""
    layout: Layout
    """From the shape of a part to that of the leaf, or of one layer of a stack."""
    flip: tuple[int, ...] = ()
    """The axes of `layout.shape` to reverse."""
    scale: float = 1
    offset: float = 0
    stack: tuple[tuple[int, int], ...] = ()
    """For each axis of the leaf that holds layers, its position and its length."""

    @property
    def stored(self) -> list[str]:
        """The names of the stored leaves that it reads."""
        return list(dict.fromkeys(name for part in self.parts for name in stored_in(part)))

    def array(self, read: Read) -> Array:
        """Computes the leaf."""
        layers = [np.flip(self.layout.apply(part.array(read)), self.flip) for part in self.parts]
        array = layers[0]
        if self.stack:
            axes, lengths = zip(*self.stack, strict=True)
            array = np.stack(layers).reshape(*lengths, *array.shape)
            array = np.moveaxis(array, range(len(axes)), axes)
        if (self.scale, self.offset) == (1, 0):
            return array
        return array * self.scale + self.offset
