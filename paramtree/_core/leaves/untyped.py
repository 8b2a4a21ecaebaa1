"""Leaves whose file has their bytes but not their dtype, as NumPy saves float8 and int4."""

import copy

from paramtree._core.errors import FormatError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region


class UntypedLeaf(Leaf):
    """A leaf of one byte an element. It is listed as uint8, and reading it raises `error`."""

    def __init__(self, stored: Leaf, error: FormatError) -> None:
        super().__init__(stored.shape, "uint8")
        self.stored, self._error = stored, error

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        raise copy.copy(self._error)


def typed_like(leaf: Leaf, like: Leaf) -> Leaf:
    """Gives an untyped leaf the dtype of `like`, if NumPy saves that dtype as one raw byte."""
    name = like.dtype_name
    if not isinstance(leaf, UntypedLeaf) or name in ("uint8", "float8_e5m2"):
        return leaf
    if dtypes.CARRIERS[name] != "uint8":
        return leaf
    typed = copy.copy(leaf.stored)
    typed.dtype_name = name
    return typed
