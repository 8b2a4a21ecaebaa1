"""Recognises the arrays of any framework, and describes them by shape and dtype."""

import dataclasses
from collections.abc import Iterable
from typing import Any


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """The shape and the dtype of an array that a module takes or returns."""

    shape: tuple[int, ...]
    dtype: str


def is_array(value: Any) -> bool:
    """Whether `value` has a shape and a dtype, as tensors and abstract arrays also do."""
    return isinstance(getattr(value, "shape", None), tuple) and hasattr(value, "dtype")


def specs(values: Iterable[Any]) -> tuple[ArraySpec, ...]:
    """The shapes and dtypes of the arrays among `values`."""
    return tuple(
        ArraySpec(tuple(value.shape), str(value.dtype).removeprefix("torch."))
        for value in values
        if is_array(value)
    )
