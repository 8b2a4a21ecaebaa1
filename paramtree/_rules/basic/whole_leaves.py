"""Views of leaves that must be read whole: compressed ones, and the results of functions."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._core.leaves.views import Read, View
from paramtree._numerics.arithmetic import Computed
from paramtree._rules.basic.layouts import MisfitError

_REMEMBERED_BYTES = 1 << 30


class Recent:
    """Keeps a leaf that must be read whole, until the targets cut from it have had it all."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # One remembered leaf may be made from another.
        self._held: dict[Leaf, tuple[Array, int]] = {}

    def fetch(self, leaf: Leaf, region: Region) -> Array:
        with self._lock:
            if leaf not in self._held:
                while len(self._held) > 1 and sum(x.nbytes for x in self._held) > _REMEMBERED_BYTES:
                    del self._held[next(iter(self._held))]
                self._held[leaf] = leaf.fetch(regions.whole(leaf.shape)), leaf.size
            values, unread = self._held.pop(leaf)
            part = np.array(regions.part(values, region))
            if unread > part.size:
                self._held[leaf] = values, unread - part.size
            return part

    def shared(self, leaf: Leaf) -> Leaf:
        """Readies a leaf to be cut up: if it can only be read whole, that will happen once."""
        whole = leaf.size and (leaf.sequential or leaf.grain == leaf.shape)
        return _Remembered(leaf, self) if whole else leaf

    def computed(self, leaves: Sequence[Leaf], function: Callable[..., Any]) -> Leaf:
        """Returns `function(*leaves)`, which is computed once however it is read."""
        return _Remembered(_Computed(leaves, function), self)


class _Whole(View):
    def input_regions(self, region: Region) -> list[Read]:
        return [(leaf, regions.whole(leaf.shape)) for leaf in self.inputs if leaf.size]


class _Remembered(_Whole):
    """A leaf that is read whole once, however many parts of it are asked for."""

    def __init__(self, leaf: Leaf, recent: Recent) -> None:
        super().__init__([leaf], leaf.shape)
        self._recent, self.grain, self.sequential, self.borrowed = recent, leaf.shape, False, False

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        return self._recent.fetch(self.input, region)


class _Computed(_Whole, Computed):
    """A function of whole leaves. A trial on zeros finds its shape without reading any."""

    def __init__(self, leaves: Sequence[Leaf], function: Callable[..., Any]) -> None:
        try:
            with np.errstate(all="ignore"):
                trial = np.asarray(function(*(np.zeros(x.shape, x.dtype) for x in leaves)))
        except Exception as error:
            raise MisfitError(f"on zeros, the function raised {error!r}") from error
        if trial.dtype.name not in dtypes.CARRIERS:
            raise MisfitError("the function must return an array")
        super().__init__(leaves[:1], trial.shape, trial.dtype.name, leaves[1:])
        self._function = function

    def only_moves(self) -> bool:
        # Moving values commutes with any function of each value. Arithmetic and sorting do not.
        rng = np.random.default_rng(0)
        noise = [10 * rng.standard_normal(leaf.shape, np.float32) for leaf in self.inputs]
        with np.errstate(all="ignore"):
            moved = np.asarray(self._function(*map(np.cos, noise)))
            return np.allclose(moved, np.cos(np.asarray(self._function(*noise))), 0, 1e-6)

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        values = np.asarray(self._function(*(np.array(leaf.read()) for leaf in self.inputs)))
        if (values.shape, values.dtype.name) != (self.shape, self.dtype_name):
            raise UsageError(
                f"A rule's function gave {values.dtype}{values.shape} for the weights, but "
                f"{self.dtype_name}{self.shape} for zeros. Make its shape independent of values."
            )
        return regions.part(dtypes.to_carrier(values), region)
