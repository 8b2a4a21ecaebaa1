"""What is kept of a reference's run: its values, how they depend on each other, and its weights."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import sample_positions
from paramtree._models.arguments import Inputs
from paramtree._trees.flatten import named_leaves

MASKED = -9e3
"""Attention masks add numbers below this, which then outweigh everything else in the array."""


class Moments(NamedTuple):
    """Figures of an array that no layout changes."""

    mean: float
    rms: float
    low: float
    high: float

    @classmethod
    def of(cls, array: Array) -> "Moments":
        flat = array.ravel("K")
        with np.errstate(all="ignore"):
            mean = float(flat.mean(dtype=np.float64))
            return cls(
                mean, norm(flat) / math.sqrt(flat.size), float(flat.min()), float(flat.max())
            )

    @property
    def deviation(self) -> float:
        return math.sqrt(max(self.rms**2 - self.mean**2, 0))

    @property
    def telling(self) -> bool:
        """Whether an equal array would mean anything. Constant and masked ones match too much."""
        masked = self.low < MASKED and self.low < -100 * self.high
        return math.isfinite(self.rms) and self.low < self.high and not masked


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """One array that the reference was given, computed or returned."""

    index: int
    array: Array
    module: str
    op: str
    parents: Sequence[int] = ()
    """The kept values that it was made from."""
    parameters: Sequence[str] = ()
    """The parameters that met those values to make it."""
    live: bool = True
    """Whether it depends on the inputs."""
    random: bool = False
    """Whether random numbers went into it since its parents."""
    constants: Sequence[float] = ()
    """The numbers in the code that went into it, such as an epsilon."""
    edge: bool = False
    """Whether a module returned it."""

    @functools.cached_property
    def moments(self) -> Moments:
        return Moments.of(self.array)

    @functools.cached_property
    def sample(self) -> Array:
        return sample_of(self.array)

    def __repr__(self) -> str:
        return f"<{self.index} {self.op}{list(self.array.shape)} in {self.module!r}>"


@dataclasses.dataclass(frozen=True, eq=False)
class Parameter:
    """One of the reference's weights, with enough of it to recognise it in any layout."""

    name: str
    shape: tuple[int, ...]
    moments: Moments
    sample: Array
    read: Callable[[], Array] | None = None
    """Gives all its values. A recording does not have them."""

    @classmethod
    def of(cls, name: str, read: Callable[[], Array]) -> "Parameter":
        array = read()
        return cls(name, array.shape, Moments.of(array), sample_of(array), read)

    def is_like(self, size: int, moments: Moments, epsilon: float) -> bool:
        """Whether an array has the same elements, in any order, but for rounding by `epsilon`."""
        mine = self.moments
        # The roundings of many elements cancel, unless they are all alike, as in a norm's scale.
        averaged = 4 / math.sqrt(size) if mine.deviation > 4 * epsilon * mine.rms else 1
        close, extreme = mine.rms * (epsilon * averaged + 1e-6), max(-mine.low, mine.high) * epsilon
        limits = close, close, extreme, extreme
        return size == math.prod(self.shape) and all(
            abs(a - b) <= limit for a, b, limit in zip(mine, moments, limits, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class Run:
    """One run of a reference."""

    values: Sequence[Value]
    """In the order of execution. The inputs come first, and their `op` is `input`."""
    inputs: Mapping[str, int]
    outputs: Mapping[str, Value]
    """As they were returned. These are not among `values`, but their parents are."""
    parameters: Mapping[str, Parameter]
    precision: str
    """The narrowest floating-point dtype that it used."""
    training: bool = False
    """Whether it is a PyTorch module with layers that act differently until `eval` is called."""


class Source(NamedTuple):
    """What an array was made from, since the last values that were kept."""

    parents: frozenset[int] = frozenset()
    parameters: frozenset[str] = frozenset()
    live: bool = False
    random: bool = False
    constants: frozenset[float] = frozenset()

    @classmethod
    def joined(cls, sources: Iterable["Source"]) -> "Source":
        parents, parameters, live, random, constants = zip(cls(), *sources, strict=True)
        union = frozenset[Any]().union
        return cls(union(*parents), union(*parameters), any(live), any(random), union(*constants))

    def value(self, index: int, array: Array, module: str, op: str) -> Value:
        made_from = sorted(self.parents), sorted(self.parameters), self.live, self.random
        return Value(index, array, module, op, *made_from, sorted(self.constants))


def keep(values: list[Value], array: Array, module: str, op: str, source: Source) -> Source:
    """Adds an array to `values` if it is worth comparing. Returns the source of what uses it."""
    value = source.value(len(values), array, module, op)
    if not array.size or not (op == "input" or value.moments.telling):
        return source
    values.append(value)
    return Source(frozenset([value.index]), live=source.live)


def as_numbers(array: Any) -> Array:
    """An array as NumPy's, with floats narrower than float32 widened."""
    array = np.asarray(array)
    narrow = "float" in array.dtype.name and array.dtype.itemsize < 4
    return array.astype(np.float32) if narrow else array  # type: ignore[no-any-return]


def sample_of(array: Array) -> Array:
    at = np.unravel_index(sample_positions(array.size), array.shape or (1,))
    return np.atleast_1d(array)[at].astype(np.float64)


def norm(array: Array) -> float:
    """The L2 norm. Each row is summed in the array's dtype, and the rows in float64."""
    flat = array.ravel("K") if array.dtype.kind == "f" else np.abs(array.ravel() * 1.0)
    rows, rest = np.split(flat, [flat.size - flat.size % 512])
    rows, rest = rows.reshape(-1, 512), rest.astype(np.float64)
    with np.errstate(all="ignore"):
        return math.sqrt(np.einsum("ij,ij->i", rows, rows).sum(dtype=np.float64) + rest @ rest)


def named_arrays(
    inputs: Inputs, is_array: Callable[[Any], bool], function: Any = None
) -> dict[str, Any]:
    """The arrays among a function's inputs, named as its parameters are, or else by position."""
    names = []
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        names = [it.name for it in parameters if it.kind <= it.POSITIONAL_OR_KEYWORD]
    names += map(str, range(len(names), len(inputs.args)))
    tree = {**dict(zip(names, inputs.args, strict=False)), **inputs.kwargs}
    return {name: leaf for name, leaf in named_leaves(tree).items() if is_array(leaf)}
