"""What is kept of a reference's run: its values, how they depend on each other, and its weights."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.regions import Shape, replaced
from paramtree._running.arrays import Moments, as_numbers, sample_of, unmasked
from paramtree._running.steps import Step

Read = Callable[[], Array]


class Window(NamedTuple):
    """Some positions along an axis, such as one step of decoding or one microbatch."""

    start: int
    stop: int
    length: int


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """One array that the reference was given, computed or returned."""

    index: int
    read: Read
    """Gives its elements, perhaps as a map of a file and in another shape."""
    shape: Shape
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
    steps: Sequence[Step] = ()
    """The operations since its parents, ending with its own."""
    phase: str = "forward"
    edge: bool = False
    """Whether a module returned it."""
    cast_to: str | None = None
    """The narrow dtype that the reference casts it to when it is not widened."""
    stopped_at: str | None = None
    """The line on which the reference stops its gradient."""
    window: Window | None = None
    """The positions that it holds of the value at `index`, if it is only a slice of that."""

    @property
    def array(self) -> Array:
        """Its elements, which must not be written to. Most are read from disk each time."""
        return self.read().reshape(self.shape)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def line(self) -> str | None:
        return self.steps[-1].line if self.steps else None

    @functools.cached_property
    def moments(self) -> Moments:
        return Moments.of(unmasked(self.array.real))

    @functools.cached_property
    def sample(self) -> Array:
        return sample_of(unmasked(self.array.real))

    def with_array(self, array: Array, **fields: Any) -> "Value":
        """Returns a value that stands for this one with other elements."""
        return dataclasses.replace(self, read=lambda: array, shape=array.shape, **fields)

    def sliced(self, axis: int, window: Window) -> "Value":
        """Returns some positions along an axis."""
        index = (*[slice(None)] * axis, slice(window.start, window.stop))
        shape = replaced(self.shape, axis, window.stop - window.start)
        return dataclasses.replace(self, read=lambda: self.array[index], shape=shape, window=window)

    def __repr__(self) -> str:
        return f"<{self.index} {self.op}{list(self.shape)} in {self.module!r}>"


@dataclasses.dataclass(eq=False)
class Parameter:
    """One of the reference's weights, with enough of it to recognise it in any layout."""

    name: str
    shape: Shape
    sample: Array
    dtype: str = "float32"
    role: str = "trained"
    """`trained`, `frozen`, or `buffer` for what is no parameter, such as running statistics."""
    read: Read | None = None
    """Gives all its values. A recording has them only for weights with a gradient or a change."""

    @functools.cached_property
    def moments(self) -> Moments:
        assert self.read is not None, "a recording has the moments"
        return Moments.of(as_numbers(self.read()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_like(self, size: int, moments: Moments, epsilon: float) -> bool:
        """Whether an array has the same elements, in any order, but for rounding by `epsilon`."""
        if size != self.size:
            return False
        mine = self.moments
        # The roundings of many elements cancel, unless they are all alike, as in a norm's scale.
        averaged = 4 / math.sqrt(size) if mine.deviation > 4 * epsilon * mine.rms else 1
        close, extreme = mine.rms * (epsilon * averaged + 1e-6), max(-mine.low, mine.high) * epsilon
        limits = close, close, extreme, extreme
        return all(abs(a - b) <= limit for a, b, limit in zip(mine, moments, limits, strict=True))


class Held(NamedTuple):
    """A result that belongs to a weight, and so has that weight's layout."""

    name: str
    kind: str
    """`change` of a weight, its `gradient`, an optimizer's name for a moment, or `state`."""
    value: Value
    weight: Parameter | None = None
    """The weight as it was before the run."""
    exact: bool = True
    """Whether a change is free of the weight's own rounding."""
    earlier: Sequence[Value] = ()
    """A small weight's change so far, after each of an optimizer's steps but the last."""
    lasts: bool = False
    """Whether later calls depend on it, as on a counter, and unlike a table that is made anew."""


@dataclasses.dataclass(frozen=True)
class Run:
    """One run of a reference, widened to float32."""

    values: Sequence[Value]
    """In the order of execution. The inputs come first, and their `op` is `input`."""
    inputs: Mapping[str, int]
    outputs: Mapping[str, Value]
    """As they were returned. These are not among `values`, but their parents are."""
    parameters: Mapping[str, Parameter]
    precision: str
    """The narrowest floating-point dtype that it uses."""
    training: bool = False
    """Whether it is a PyTorch module with layers that act differently until `eval` is called."""
    held: Sequence[Held] = ()
    cotangents: Mapping[str, Value] = dataclasses.field(default_factory=dict)
    """For some outputs, what was pulled back to give the gradients."""
    working: str = "float32"
    """The dtype of most of its products, when it is not widened."""
    rounding: float = 0.0
    """How far the outputs are from these when it is not widened."""
    widened: bool = True
    numbers: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """The Python numbers that it returns, other than floats that may have come from an array."""
    settings: Sequence[str] = ()
    """The settings of its optimizers, as sentences."""
    gaps: Sequence[str] = ()
    """What this run cannot show, as sentences."""

    @property
    def given(self) -> dict[str, Value]:
        """The values of its inputs, by name."""
        return {name: self.values[at] for name, at in self.inputs.items()}

    def parameters_of(self, values: Iterable[Value]) -> list[Parameter]:
        """The parameters that went into some values, in order, and as often as they did."""
        return [self.parameters[name] for value in values for name in value.parameters]

    @property
    def constants(self) -> set[float]:
        """The numbers in its code."""
        return {number for value in self.values for number in value.constants}


Cotangents = Callable[[Run], Mapping[str, Array]]
"""Chooses, from a run that has come as far as its outputs, what to pull back from which of them."""
