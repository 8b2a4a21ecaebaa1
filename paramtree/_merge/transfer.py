"""Moves the values of a merge: read, cast, checked for NaN and placed, a thread a core."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from paramtree._core.dtypes import Array
from paramtree._core.leaf import Leaf
from paramtree._core.names import natural_order
from paramtree._core.progress import progress
from paramtree._core.views import by_root
from paramtree._numerics import reductions
from paramtree._numerics.casts import Cast
from paramtree._numerics.decoding import count_nonfinite
from paramtree._numerics.engine import in_order
from paramtree._trees import placement
from paramtree._trees.arrays import HostLeaf, JaxLeaf, is_number
from paramtree._trees.processes import together


class Loaded(NamedTuple):
    values: dict[str, Any]
    nan: list[str]
    inf: list[str]


def load(
    leaves: Mapping[str, Leaf],
    wanted: Mapping[str, Leaf],
    casts: Mapping[str, str],
    check_nan: bool,
    shared: bool,
) -> Loaded:
    """`shared` says that other processes are doing the same, and must hear of an error."""
    values: dict[str, Any] = {}
    nan: set[str] = set()
    inf: set[str] = set()

    def note(name: str, nans: int, infinities: int) -> None:
        nan.update([name] if nans else ())
        inf.update([name] if infinities else ())

    def inspect(name: str, piece: Array) -> None:
        if check_nan and any(counts := count_nonfinite(piece)):
            note(name, *counts)

    def read(name: str, leaf: Leaf, like: Leaf) -> None:
        value = placement.place(leaf, like, shardings[name], functools.partial(inspect, name))
        values[name] = value.item() if is_number(like) and not leaf.shape else value
        advance(leaf.nbytes)

    # Work on devices comes first and in one order: in a job of several processes it is collective.
    unread: dict[str, Leaf] = {}
    on_devices, shardings = {}, {}
    first_use: dict[int, object] = {}
    for name, leaf in leaves.items():
        like = wanted[name]
        shardings[name] = sharding = placement.sharding_for(leaf, like)
        if name in casts and reductions.is_global(leaf):
            values[name] = placement.move(_cast_in_place(name, leaf, casts[name]), like, sharding)
            on_devices[name] = leaf
        elif name in casts:
            unread[name] = Cast(leaf, casts[name], name)
        elif type(leaf) is JaxLeaf and leaf.key_impl == like.key_impl:
            # One array under two names could not be donated, unless the model ties them too.
            user = like.identity or name
            first = first_use.setdefault(id(leaf.array), user) == user
            values[name] = placement.move(
                leaf.array if first else leaf.array.copy(), like, sharding
            )
            if reductions.on_devices(leaf):
                on_devices[name] = leaf
            elif check_nan and not leaf.key_impl:
                inspect(name, np.asarray(leaf.array))
        elif type(leaf) is HostLeaf and sharding is None and not like.key_impl:
            values[name] = leaf.array
            inspect(name, leaf.values)
        else:
            unread[name] = leaf
    if check_nan:
        for name, stats in zip(on_devices, reductions.measure([*on_devices.values()]), strict=True):
            note(name, stats.nan, stats.inf)
    names, x64 = list(unread), jax.enable_x64.value

    def task(name: str) -> None:
        with jax.enable_x64(x64):  # The setting is the calling thread's own.
            read(name, unread[name], wanted[name])

    tasks = (
        (functools.partial(task, name), unread[name].nbytes, _held(unread[name]))
        for name in (names[at] for at in by_root([*unread.values()]))
    )
    with together(shared), progress("Loading", sum(x.nbytes for x in unread.values())) as advance:
        list(in_order(tasks))
    return Loaded(values, natural_order(nan), natural_order(inf))


def _held(leaf: Leaf) -> int:
    """The memory that reading takes beyond the result."""
    return leaf.nbytes if leaf.grain is not None or isinstance(leaf, Cast) else 0


def _cast_in_place(name: str, leaf: Leaf, dtype_name: str) -> Any:
    """Casts an array that no process holds whole. Its extremes show whether it overflows."""
    (stats,) = reductions.measure([leaf])
    if stats.count:
        extremes = np.array([stats.min, stats.max]).astype(leaf.dtype)
        Cast(HostLeaf(extremes, name), dtype_name, name).read()
    return leaf.array.astype(dtype_name)
