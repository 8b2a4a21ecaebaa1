"""Counts a model's parameters and state. Tied arrays count once, and pruned elements apart."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.masks import count_in_use
from paramtree._core.names.names import quoted, unknown_name
from paramtree._models.arrays import is_array

ByName = Mapping[str, Any]


class Size(NamedTuple):
    """The elements of one array: parameters in use, pruned parameters, or state."""

    name: str
    params: int = 0
    pruned: int = 0
    state: int = 0


def count_elements(params: ByName, state: Sequence[ByName], masks: Sequence[ByName]) -> list[Size]:
    """The size of each distinct array. A parameter is in use where all its masks are non-zero."""
    unknown = [name for mask in masks for name in mask if name not in params]
    if unknown:
        raise UsageError(f"The mask does not fit. {unknown_name(unknown[0], params, 'The model')}")
    sizes = []
    for names, leaf in _distinct(params):
        shape = tuple(leaf.shape)
        kept = [_kept(mask[n], n) for mask in masks for n in names if n in mask]
        count = count_in_use(names[0], shape, kept)
        sizes.append(Size(names[0], params=count, pruned=math.prod(shape) - count))
    for tree in state:
        sizes += [Size(names[0], state=math.prod(leaf.shape)) for names, leaf in _distinct(tree)]
    return sizes


def _distinct(named: ByName) -> Iterator[tuple[list[str], Any]]:
    """Each array with all its names, without random keys. Scalars and abstract arrays never tie."""
    groups: dict[int | str, list[str]] = {}
    for name, leaf in named.items():
        if is_array(leaf) and not str(leaf.dtype).startswith("key<"):
            can_tie = leaf.shape and not isinstance(leaf, jax.ShapeDtypeStruct)
            groups.setdefault(id(leaf) if can_tie else name, []).append(name)
    return ((names, named[names[0]]) for names in groups.values())


def _kept(mask: Any, name: str) -> Array:
    if isinstance(mask, jax.ShapeDtypeStruct | str) or getattr(mask, "is_meta", False):
        raise UsageError(f"The mask of {quoted([name])} has no values. Give an array or a bool.")
    kept = mask != 0
    return np.asarray(kept.cpu() if hasattr(kept, "cpu") else kept)
