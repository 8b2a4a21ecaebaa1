"""One result of a port beside that of its reference, and how far apart they may be."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._running.arrays import as_numbers, epsilon, masked_entries, norm, relative_error
from paramtree._running.matching import Match
from paramtree._running.program import Node, ancestors, stream
from paramtree._running.run import Value
from paramtree._running.weights import read_weight

NEGLIGIBLE = 1e-6
"""A gradient of this share of the largest is what rounding leaves of zero, as for a key's bias."""
REAL_CHANGE = 1e-3
"""How far a real call's change of a weight may be off. Its exact change is judged more finely."""
_CHANGE = 1e-5
"""How far a weight's change may be off, once it is scaled to fit."""
_BIAS_CORRECTION = 1e-4
"""How far that scale may be from 1. Optax takes Adam's `1 - 0.999**t` in float32, PyTorch in 64."""


@dataclasses.dataclass(eq=False)
class Output:
    """A result of the port, and what the reference has for it."""

    name: str
    kind: str
    """`output`, `state`, `gradient` or a weight's `change`."""
    node: Node | None
    """None if the port could not be unrolled."""
    real: Any
    """What a real call gave: for a change, the new weight. None for a change before the last."""
    match: Match
    before: Node | None = None
    """The weight that a change is a change of."""
    exact: bool = True
    """Whether both sides have a change without the weight's own rounding."""
    reference_name: str | None = None
    """The output of the reference that it is paired with, if it is one."""
    zero: float = 0.0
    """If both sides are smaller than this, they are what rounding leaves of zero."""
    has_nan: bool = False
    """Whether both sides have been seen to have NaN at the same place."""

    def error(self, array: Any) -> float:
        """The relative error of an array at the positions that count. Shared NaN is left out.

        Masked entries would outweigh the others, so those are also judged by themselves.
        """
        own, expected = self.match.zeroed(as_numbers(array)), self.match.zeroed(self.match.array())
        if self.is_integer:
            if np.array_equal(own, expected):
                return 0.0
            return max(relative_error(own, expected), 1e-18)  # Large integers are equal as floats.
        if self.zero and all(norm(it) < self.zero * math.sqrt(it.size) for it in (expected, own)):
            return 0.0
        error = relative_error(own, expected)
        if error == np.inf:
            shared = np.isnan(own) & np.isnan(expected)
            self.has_nan |= bool(shared.any())
            error = relative_error(np.where(shared, 0, own), np.where(shared, 0, expected))
        masked = masked_entries(expected)
        if masked is not None:
            error = max(error, relative_error(own[~masked], expected[~masked]))
        return error

    def error_but_for_masks(self, array: Array) -> float:
        """The error, if the number that a mask adds may have been rounded to 16 bits."""
        expected = self.match.array()
        masked = masked_entries(expected)
        if masked is not None:
            with np.errstate(all="ignore"):
                is_rounded = masked & np.isclose(array, expected, epsilon("bfloat16"), 0)
            array = np.where(is_rounded, expected, array)
        return self.error(array)

    def real_error(self) -> float:
        """The error of the real call. For a change, that beyond the new weight's own rounding."""
        error = self.error(self.real_array())
        return error if self.before is None else max(error - self._lost(self.real.dtype), 0.0)

    def real_array(self) -> Array:
        """The result of the real call, or for a new weight its change."""
        array = as_numbers(self.real)
        return array if self.before is None else array - read_weight(self.before)

    def gap(self, array: Array, other: Array) -> float:
        """How far two versions of this result are apart, at the positions that count."""
        match = Match.of(self.match.value.with_array(other))._replace(counted=self.match.counted)
        return dataclasses.replace(self, match=match).error(array)

    @property
    def is_integer(self) -> bool:
        """Whether either side has integers, which must be exact."""
        arrays = [self.match.value.read(), *([] if self.real is None else [self.real])]
        return any(np.dtype(it.dtype).kind in "biu" for it in arrays)

    def is_same_change(self, change: Array) -> bool:
        """Whether a change is the reference's, but for how each optimizer rounds."""
        allowed = _CHANGE + (0 if self.exact else self._lost("float32"))
        if self.error(change) <= allowed:
            return True
        own = self.match.elements(change).astype(np.float64)
        expected = self.match.elements(self.match.array())
        with np.errstate(all="ignore"):
            scale = own @ expected / (own @ own)
        return bool(abs(scale - 1) <= _BIAS_CORRECTION and self.error(change * scale) <= allowed)

    def _lost(self, dtype: Any) -> float:
        """The error that a few roundings of the weight make in its change."""
        assert self.before is not None
        size = norm(self.match.array())
        return 2 * epsilon(dtype) * norm(read_weight(self.before)) / size if size else 0.0


def evaluated(
    outputs: Iterable[Output], alter: Callable[[Node, Any], Any] = lambda _, array: array
) -> Iterator[tuple[Output, Array]]:
    """Yields the array of each output, with nothing pinned. `alter` is as for `stream`."""
    wanted = {it.node: it for it in outputs if it.node}
    for node, array in stream(ancestors(wanted), alter=alter):
        if node in wanted:
            yield wanted[node], as_numbers(array)


class Unpaired(NamedTuple):
    """Why the port fails for a result that could not be compared."""

    text: str
    node: Node | None = None
    value: Value | None = None
    """What the reference has in its place, in another shape."""


@dataclasses.dataclass
class Paired:
    """All that the two sides give."""

    outputs: list[Output] = dataclasses.field(default_factory=list)
    unpaired: list[Unpaired] = dataclasses.field(default_factory=list)
    doubts: list[str] = dataclasses.field(default_factory=list)
    """What makes the comparison inconclusive."""
    notes: list[str] = dataclasses.field(default_factory=list)

    def fail_unless_ignored(self, text: str, names: Iterable[str]) -> None:
        """Fails the port for results that only one side has, and says how to leave them out."""
        self.unpaired.append(Unpaired(f"{text} If that is meant, pass {to_paste(names)}."))


def to_paste(names: Iterable[str]) -> str:
    """The argument that leaves out these outputs."""
    families = {re.sub(r"(?<=/)\d+\b", r"\\d+", _escaped(name)) for name in names}
    if len(families) > 3:
        families = {it.partition("/")[0] for it in families}
    written = ", ".join(f'r"{it}"' if "\\" in it else f'"{it}"' for it in sorted(families))
    return f"ignore={written}" if len(families) == 1 else f"ignore=[{written}]"


def _escaped(name: str) -> str:
    return re.escape(name).replace('"', '\\"')
