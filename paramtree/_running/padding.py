"""Leaves out the positions that an attention mask marks as padding, since they hold anything."""

from collections.abc import Iterator

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Shape
from paramtree._running.rounding import relative_error
from paramtree._running.run import Run


class Padding:
    """The padded positions of a run, from the inputs that its reference takes as masks."""

    def __init__(self, run: Run) -> None:
        self.masks = {
            name: real
            for name, at in run.inputs.items()
            if (real := _real_positions(name, run.values[at].array)) is not None
        }
        self.mattered = False
        """Whether two arrays have differed at padded positions alone."""

    def applies(self, shape: Shape) -> bool:
        return any(True for _ in self._spread(shape))

    def error(self, array: Array, expected: Array, tolerance: float) -> float:
        """The relative error, without the padding if most of the error is there."""
        whole = relative_error(array, expected)
        for real in self._spread(array.shape) if whole > tolerance else ():
            error = relative_error(np.where(real, array, 0), np.where(real, expected, 0))
            if error < whole / 3:
                self.mattered = True
                return error
        return whole

    def _spread(self, shape: Shape) -> Iterator[Array]:
        """Each mask, shaped to broadcast along each axis of `shape` that could be its positions."""
        for real in self.masks.values():
            batch, length = real.shape
            for axis in range(len(shape)):
                if shape[axis] == length and (batch == 1 or (axis and shape[0] == batch)):
                    spread = [batch, *[1] * (len(shape) - 1)]
                    spread[axis] = length
                    yield real.reshape(spread)


def _real_positions(name: str, mask: Array) -> Array | None:
    """Where a mask of shape (batch, length) has tokens. None if it is no such mask, or is full."""
    if "mask" not in name or mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
        return None
    real = (mask == 0) if "padding" in name else (mask == 1)  # As in `src_key_padding_mask`.
    steps = np.abs(np.diff(real.astype(int), axis=1)).sum(1)
    square_pattern = len(real) == real.shape[1] > 2 and len(np.unique(real.sum(1))) == len(real)
    padded = real.any(1).all() and (steps <= 1).all() and not real.all()
    return real if padded and not square_pattern else None
