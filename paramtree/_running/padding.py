"""The positions that are padding. They may hold anything, so they are not compared."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.regions import Shape
from paramtree._running.arrays import as_numbers, relative_error
from paramtree._running.run import Run, Window


def _is_mask_name(name: str) -> bool:
    return name.rpartition("/")[2] == "attention_mask"


class Padding:
    """The mask that the user gave, or else an input that is named `attention_mask`.

    Args:
        run: The reference's run.
        given: The argument `padding`.
        inputs: The port's inputs by name, for a reference that has no such input.
    """

    def __init__(self, run: Run, given: Any = None, inputs: Mapping[str, Any] = {}) -> None:
        self.is_given = given is not None
        self._run = run
        self._other_sequences = {it.shape[:2] for n, it in run.given.items() if "decoder" in n}
        masks = [it.array for name, it in run.given.items() if _is_mask_name(name)]
        masks += [as_numbers(it) for name, it in inputs.items() if _is_mask_name(name)]
        masks = [it for it in masks if it.ndim == 2 and np.isin(it, (0, 1)).all()]
        if self.is_given:
            masks = [as_numbers(given)]
            if not masks[0].ndim or not np.isin(masks[0], (0, 1)).all():
                raise UsageError(
                    "padding is a mask over the outputs' leading axes, of true where they count "
                    "and false where they are padding, as in padding=ids != pad_id."
                )
        self.real: Array | None = masks[0] != 0 if masks else None
        """True where a position counts."""
        self.prefixes: set[int] = set()
        """The lengths of a prefill, to which the start of the mask applies."""

    def over_output(self, name: str, shape: Shape) -> Array | None:
        """The mask, shaped to broadcast over an output. None if it is not for this output."""
        real = self.real
        if real is None or shape[: real.ndim] != real.shape:
            return None
        if not self.is_given:
            # The length may be a decoder's, or a width, that is equal to the mask's by chance.
            widths = {length for it in self._run.parameters.values() for length in it.shape}
            if real.shape in self._other_sequences and not name.startswith("encoder"):
                return None
            if len(shape) == 2 and shape[1] in widths:
                return None
        return real.reshape(real.shape + (1,) * (len(shape) - real.ndim))

    def explaining(
        self, array: Array, expected: Array, error: float, *, has_mask: bool = False
    ) -> tuple[Array, float] | None:
        """The mask and the error without it, if most of an inner value's error is in padding.

        Where attention's mask has been added, the padded keys are what matters.
        """
        for real in (it for it in self._spread(array.shape) if not has_mask or it.shape[-1] == 1):
            left = relative_error(np.where(real, array, 0), np.where(real, expected, 0))
            if left < error / 3:
                return real, left
        return None

    def may_apply(self, shape: Shape) -> bool:
        return any(True for _ in self._spread(shape))

    def prefills(self, shape: Shape) -> list[Window]:
        """The windows of the padded prefills that an array of this shape may be for."""
        whole = 0 if self.real is None else self.real.shape[-1]
        lengths = {length for mask in self._spread(shape) for length in mask.shape}
        return [Window(0, it, whole) for it in sorted(lengths & self.prefixes) if it < whole]

    def _spread(self, shape: Shape) -> Iterator[Array]:
        """The mask, shaped to broadcast along each axis of `shape` that could be its positions."""
        if self.real is None:
            return
        leading, whole = self.real.shape[:-1], self.real.shape[-1]
        if shape[: len(leading)] != leading:
            return
        for axis in range(len(leading), len(shape)):
            length, real = shape[axis], self.real[..., : shape[axis]]
            is_sequence = length == whole or (length < whole and length in self.prefixes)
            if is_sequence and not real.all():
                spread = [*leading, *[1] * (len(shape) - len(leading))]
                spread[axis] = length
                yield real.reshape(spread)
