"""Collects the values of a reference while it runs, each with what it was made from."""

import functools
import os
import re
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from paramtree._core.errors import AccessError
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.regions import Shape
from paramtree._running.arrays import described, sample_of
from paramtree._running.run import Read, Value
from paramtree._running.steps import Step

_IN_MEMORY_BYTES = 1 << 26
_SMALL_BYTES = 1 << 12
_SHUFFLE = re.compile("(permute|transpose) .*(clone|reshape)")
_MOST_STEPS = 16


class Source(NamedTuple):
    """What an array was made from, since the last values that were kept."""

    parents: frozenset[int] = frozenset()
    parameters: frozenset[str] = frozenset()
    live: bool = False
    random: bool = False
    constants: frozenset[float] = frozenset()
    steps: tuple[Step, ...] = ()

    @classmethod
    def joined(cls, sources: Sequence["Source"]) -> "Source":
        if len(sources) == 1 and len(sources[0].steps) <= _MOST_STEPS:
            return sources[0]
        parents, parameters, live, random, constants, steps = zip(cls(), *sources, strict=True)
        union = frozenset[Any]().union
        latest = tuple(sorted(union(*steps))[-_MOST_STEPS:])
        made_from = union(*parents), union(*parameters)
        return cls(*made_from, any(live), any(random), union(*constants), latest)

    def after(self, step: Step) -> "Source":
        """Adds an operation, unless it only rearranges weights."""
        if step.moves and not (self.parents or self.steps):
            return self
        return Source(*self[:-1], (*self.steps, step))


class Shelf:
    """Collects the values of a run. Beyond the first 64 MiB, they go to a temporary file."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self._latest: dict[Any, Value] = {}
        self._bytes = 0

    def keep(self, array: Array, source: Source, module: str, op: str, phase: str) -> Source:
        """Adds an array if an equal one would mean anything. Returns the source of what uses it."""
        if not array.size or array.dtype.kind == "c":
            return source
        if array.size == 1 and not source.live:
            return source._replace(constants=source.constants | {float(array.item())})
        seen, moments = described(array)
        if op != "input" and array.size > 1 and not moments.is_informative:
            return source
        # A mask that each layer makes anew is kept once.
        value = self._latest.get((array.shape, moments, source.live, phase))
        if value and op == "slice" and value.op != "slice":
            value = None  # A sliding window must lead back to what it was cut from.
        if not value or source.parameters or op == "input" or (value.array != array).any():
            value = self.value(array, source, module, op, phase)
            value.index = len(self.values)
            value.moments, value.sample = moments, sample_of(seen)
            self.values.append(value)
            self._latest[array.shape, moments, source.live, phase] = value
        return Source(frozenset([value.index]), live=source.live)

    def keep_operand(self, read: Read, source: Source, module: str) -> None:
        """Adds what a weight is about to multiply, if its channels have been put in another order.

        Nothing follows from this value. It shows the order that the weight's input axis has.
        """
        if source.live and _SHUFFLE.search(" ".join(step.name for step in source.steps)):
            self.keep(read(), source, module, "operand", "forward")

    def keep_input(self, array: Array, phase: str = "forward") -> Source:
        """Adds an input or a cotangent. Unless it is empty, it is the source's only parent."""
        return self.keep(array, Source(live=True), "", "input", phase)

    def value_of(self, source: Source, size: int) -> Value | None:
        """The kept value that an array of this source and size only rearranges."""
        if len(source.parents) != 1 or source.parameters:
            return None
        value = self.values[min(source.parents)]
        return value if value.size == size and all(it.moves for it in source.steps) else None

    def value(self, array: Array, source: Source, module: str, op: str, phase: str) -> Value:
        """Makes a value of a copy of an array, without adding it."""
        made_from = sorted(source.parents), sorted(source.parameters), source.live, source.random
        rest = sorted(source.constants), source.steps, phase
        return Value(-1, self.store(array), array.shape, module, op, *made_from, *rest)

    def store(self, array: Array) -> Read:
        """Copies an array, and returns the function that reads the copy."""
        self._bytes += array.nbytes
        if self._bytes < _IN_MEMORY_BYTES or array.nbytes < _SMALL_BYTES:
            copy = array.copy()
            return lambda: copy
        file = self._spilled.file
        offset, dtype, shape = file.seek(0, os.SEEK_END), array.dtype, array.shape
        try:
            file.write(np.ascontiguousarray(array).data)
            file.flush()
        except OSError as error:
            raise AccessError(
                f"The reference's values could not be kept in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with more room, or use a smaller batch."
            ) from None
        return functools.partial(self._spilled.read, offset, dtype, shape)

    @functools.cached_property
    def _spilled(self) -> "_Spilled":
        return _Spilled()


class _Spilled:
    """A temporary file that lives as long as any value in it."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def read(self, offset: int, dtype: Any, shape: Shape) -> Array:
        return np.memmap(self.file, dtype, "r", offset, shape).view(np.ndarray)
