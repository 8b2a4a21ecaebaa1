"""The forms in which a value of the reference can take the place of an array of the port."""

from collections.abc import Iterator

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._running.arrays import LARGE, MASKED
from paramtree._running.matching import broadcasts, slices
from paramtree._running.run import Value, Window


def stand_ins(
    value: Value, array: Array, window: Window | None, *, is_table: bool
) -> Iterator[Value]:
    """Yields a value in the size of an array: whole, sliced, or for a table or a mask, repeated.

    A mask gets the array's own way to say yes and no, either way round.
    """
    sides = _mask_sides(array) if array.size <= LARGE else None
    forms = [value] if value.size == array.size else list(slices(value, array.size, window))
    if not forms and (is_table or sides):
        forms = list(broadcasts(value, array.shape))
    for form in forms:
        theirs = _mask_sides(form.array) if sides else None
        if sides and theirs:
            yes = form.array > (MASKED if theirs[0] else 0)
            yield form.with_array(np.where(yes, sides[1], sides[0]))
            yield form.with_array(np.where(yes, sides[0], sides[1]))
        elif array.dtype.kind == "f" or (array.dtype.kind != "b" and form.read().dtype.kind != "f"):
            yield form


def is_mask(array: Array) -> bool:
    return array.dtype.kind != "c" and array.size <= LARGE and _mask_sides(array) is not None


def _mask_sides(array: Array) -> tuple[Array, Array] | None:
    """The low and the high number of a mask of zeros and ones, or of one that is added."""
    low, high = array.min(), array.max()
    if low < MASKED and ((array < MASKED) | (array == 0)).all():
        return low, np.zeros_like(low)
    if low >= 0 and high <= 1 and ((array == 0) | (array == 1)).all():
        return np.zeros_like(low), np.ones_like(low)
    return None
