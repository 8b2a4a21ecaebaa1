"""Copies an array into another order of axes, in pieces that fit the processor's cache."""

import math

import numpy as np

from paramtree._core.leaves import regions
from paramtree._core.leaves.dtypes import CACHE_LINE, Array

_STAGED_BYTES = 1 << 19
_STAGED_ROWS = 256


def copy_across(source: Array, target: Array) -> None:
    """Copies an array in C order to one of the same shape, whose axes may be in any order.

    NumPy reads down the columns of the source. Rows of weights tend to be a power of two apart, so
    a column falls into one set of the cache, and evicts itself. Going through a small buffer with
    padded rows is several times quicker.
    """
    axes = [at for at, length in enumerate(target.shape) if length > 1]
    axis = min(axes, key=lambda at: target.strides[at], default=0)
    if source.size < _STAGED_ROWS**2 or axis == axes[-1]:
        target[...] = source
        return
    source, target = np.moveaxis(source, axis, 0), np.moveaxis(target, axis, 0)
    rows = min(len(source), _STAGED_ROWS)
    tile = regions.tile_shape(source.shape[1:], _STAGED_BYTES // source.itemsize // rows)
    size, line = math.prod(tile), CACHE_LINE // source.itemsize
    staging = np.empty((rows, (-(-size // line) | 1) * line), source.dtype)
    for block in regions.tiles(regions.whole(source.shape), 0, (rows, *tile)):
        shape = regions.extent(block)
        staged = staging[: shape[0], : math.prod(shape[1:])].reshape(shape)
        staged[...] = source[block]
        target[block] = staged
