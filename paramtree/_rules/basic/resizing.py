"""Leaves fitted to another shape: the overlap of the two, or a resampled grid."""

import functools
import math

import numpy as np

from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import SLAB_BYTES, Leaf
from paramtree._core.leaves.regions import Region, Shape
from paramtree._core.leaves.views import Read, View
from paramtree._numerics.arithmetic import Computed
from paramtree._numerics.casts import Cast
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.rules import Resize

MOST_PREFIX_TOKENS = 8


class Resized(View):
    """A leaf fitted to another shape. Its `input` is the stored leaf."""

    needs_init = False
    """Whether some of its values are the model's initial ones."""

    def __init__(self, leaf: Leaf, shape: Shape) -> None:
        super().__init__([leaf], shape)


def resize(name: str, rule: Resize, leaf: Leaf, like: Leaf) -> Resized:
    """Fits `leaf` to the shape of the model's leaf `like`, or raises a `MisfitError`."""
    if len(leaf.shape) != len(like.shape):
        raise MisfitError("the numbers of axes differ")
    if (rule.mode == "grid" or rule.fill == "mean") and dtypes.kind(leaf.dtype_name) != "float":
        raise MisfitError(f"it holds {leaf.dtype_name}, which cannot be averaged")
    if rule.mode == "grid":
        return _Grid(leaf, like.shape, rule)
    return (
        Overlap(leaf, Cast(like, leaf.dtype_name, name))
        if rule.fill == "init"
        else _MeanFilled(leaf, like.shape)
    )


class Overlap(Resized):
    """The stored values where the shapes overlap, and those of `init` elsewhere."""

    def __init__(self, source: Leaf, init: Leaf) -> None:
        super().__init__(source, init.shape)
        self._init = init
        self.needs_init = any(new > old for new, old in zip(init.shape, source.shape, strict=True))

    def input_regions(self, region: Region) -> list[Read]:
        both = regions.overlap(region, regions.whole(self.input.shape))
        return [] if both is None else [(self.input, both)]

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        both = regions.overlap(region, regions.whole(self.input.shape))
        if both == region:
            return self.input.fetch(region)
        values = dtypes.to_carrier(self._filler(region))
        if both is not None:
            values[regions.relative(both, region)] = self.input.fetch(both)
        return values

    def _filler(self, region: Region) -> Array:
        return self._init.read(region)


class _MeanFilled(Overlap, Computed):
    """The stored values where the shapes overlap, and the mean of the stored rows elsewhere."""

    def __init__(self, source: Leaf, shape: Shape) -> None:
        Resized.__init__(self, source, shape)
        self._grown = tuple(axis for axis, new in enumerate(shape) if new > source.shape[axis])
        if len(self._grown) > 1 or not source.size:
            raise MisfitError("fill='mean' needs stored rows, and only one axis that grows")

    @functools.cached_property
    def _mean(self) -> Array:
        source, (axis,) = self.input, self._grown
        total = np.zeros((*source.shape[:axis], 1, *source.shape[axis + 1 :]))
        for slab in regions.tiles(regions.whole(source.shape), SLAB_BYTES // 8, source.grain):
            values = source.read(slab).astype(np.float64)
            total[self._onto_mean(slab)] += values.sum(axis, keepdims=True)
        return (total / source.shape[axis]).astype(self.dtype)

    def _onto_mean(self, region: Region) -> Region:
        return tuple(slice(0, 1) if at in self._grown else axis for at, axis in enumerate(region))

    def _filler(self, region: Region) -> Array:
        return np.broadcast_to(self._mean[self._onto_mean(region)], regions.extent(region)).copy()


class _Grid(Resized, Computed):
    """Resampled position embeddings: (..., tokens, channels) or (..., height, width, channels)."""

    def __init__(self, source: Leaf, shape: Shape, rule: Resize) -> None:
        super().__init__(source, shape)
        self.grain, self.sequential, self._method = shape, False, rule.method
        old, new = source.shape, shape
        if len(old) < 2 or old[-1] != new[-1]:
            raise MisfitError("the last axis, taken for the channels, must stay as it is")
        plane = len(old) >= 3 and old[:-3] == new[:-3]
        if plane and (old[-3] != new[-3] or len(old) == 4 or rule.grid == old[-3:-1]):
            self.prefix, self.grids = 0, (old[-3:-1], new[-3:-1])
        elif math.prod(old[:-2]) > 1 and rule.prefix is None and rule.grid is None:
            raise MisfitError(
                f"it could be rows of tokens or one grid; give prefix, or grid={old[-3:-1]}"
            )
        elif old[:-2] == new[:-2]:
            self.prefix, self.grids = _find_grids(rule, old[-2], new[-2])
        else:
            raise MisfitError("only the positions may differ")

    @functools.cached_property
    def _values(self) -> Array:
        (old_h, old_w), (new_h, new_w) = self.grids
        channels = self.shape[-1]
        tokens = self.input.read().astype(np.float64)
        tokens = tokens.reshape(-1, self.prefix + old_h * old_w, channels)
        grid = tokens[:, self.prefix :].reshape(-1, old_h, old_w, channels)
        grid = np.einsum("yh,bhwc->bywc", _weights(old_h, new_h, self._method), grid)
        grid = np.einsum("xw,bywc->byxc", _weights(old_w, new_w, self._method), grid)
        parts = [tokens[:, : self.prefix], grid.reshape(len(grid), -1, channels)]
        return dtypes.to_carrier(np.concatenate(parts, 1).reshape(self.shape).astype(self.dtype))

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        return np.array(self._values[region])


def grid_prefixes(old: int, new: int) -> list[int]:
    """Lists the numbers of leading tokens that would leave both lengths square.

    >>> grid_prefixes(197, 577)
    [1]
    """
    tries = range(min(MOST_PREFIX_TOKENS, old - 2, new - 2) + 1)
    return [p for p in tries if all(math.isqrt(n - p) ** 2 == n - p for n in (old, new))]


def _find_grids(rule: Resize, old: int, new: int) -> tuple[int, tuple[Shape, Shape]]:
    """Works out the number of prefix tokens, and the old and the new (height, width)."""
    sides = ((old, rule.grid, "grid"), (new, rule.new_grid, "new_grid"))
    implied = [length - math.prod(grid) for length, grid, _ in sides if grid]
    choices = [rule.prefix] if rule.prefix is not None else implied[:1] or grid_prefixes(old, new)
    if len(choices) != 1 or choices[0] < 0:
        raise MisfitError(
            f"{old} and {new} positions are not plainly two square grids; "
            "give prefix, and grid=(h, w) and new_grid=(h, w) if they are not square"
        )
    prefix, grids = choices[0], []
    for length, grid, key in sides:
        grids.append(grid or (math.isqrt(max(0, length - prefix)),) * 2)
        if not 0 < math.prod(grids[-1]) == length - prefix:
            raise MisfitError(
                f"{length} positions are not {prefix} prefix tokens and "
                f"{f'a {grid} grid' if grid else 'a square grid'}; check prefix and {key}=(h, w)"
            )
    return prefix, (grids[0], grids[1])


def _weights(old: int, new: int, method: str) -> Array:
    """Builds the (new, old) matrix that resamples one axis."""
    if method == "zoom":  # Corners stay on corners.
        centres = np.arange(new) * ((old - 1) / max(1, new - 1))
    else:
        centres = (np.arange(new) + 0.5) * (old / new) - 0.5
    weights = np.zeros((new, old))
    for offset in (-1, 0, 1, 2):
        taps = np.floor(centres).astype(int) + offset
        x = np.abs(centres - taps)
        if method == "bicubic":  # Keys's kernel, with PyTorch's a = -0.75.
            near, far = (1.25 * x - 2.25) * x * x + 1, -0.75 * (((x - 5) * x + 8) * x - 4)
            share = np.where(x <= 1, near, far)
        else:
            share = np.maximum(0, 1 - x)
        np.add.at(weights, (np.arange(new), taps.clip(0, old - 1)), share)
    return weights
