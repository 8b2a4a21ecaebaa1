"""Statistics and changes for many leaves, each reduced on its devices or by the block engine."""

import contextlib
from collections.abc import Generator, Sequence
from typing import TypeVar

from paramtree._core.errors import FormatError
from paramtree._core.leaf import Leaf
from paramtree._core.views import by_root
from paramtree._numerics.changes import Change, ChangeTally, Tolerance
from paramtree._numerics.engine import walk
from paramtree._numerics.stats import Stats, StatsTally

T = TypeVar("T")


def survey(
    leaves: Sequence[Leaf], label: str = "Reading"
) -> Generator[Stats | FormatError, None, None]:
    """For each leaf, its statistics or the damage that reading it met."""
    on_host = [[leaf] for leaf in leaves if not on_devices(leaf)]
    tallies = walk(on_host, lambda index, _: StatsTally(on_host[index][0]), label)
    try:
        for leaf in leaves:
            if on_devices(leaf):
                from paramtree._numerics import devices

                yield devices.measure(leaf)
            else:
                tally = next(tallies)
                yield tally if isinstance(tally, FormatError) else tally.stats
    finally:
        tallies.close()


def measure(leaves: Sequence[Leaf], label: str = "Reading") -> Generator[Stats, None, None]:
    with contextlib.closing(survey(leaves, label)) as results:
        yield from map(_sound, results)


def compare(
    pairs: Sequence[tuple[Leaf, Leaf]],
    tolerances: Tolerance | Sequence[Tolerance],
    label: str = "Comparing",
) -> list[Change]:
    """How the second leaf of each pair differs from the first. Their shapes are equal."""
    each = [tolerances] * len(pairs) if isinstance(tolerances, Tolerance) else tolerances
    homes = [_home(*pair) for pair in pairs]
    on_host = [at for at in by_root([a for a, _ in pairs]) if homes[at] is None]
    tallies = walk(
        [pairs[at] for at in on_host],
        lambda index, span: ChangeTally(*pairs[on_host[index]], span, each[on_host[index]]),
        label,
    )
    with contextlib.closing(tallies):
        changes = {on_host[index]: _sound(tally).finish() for index, tally in enumerate(tallies)}
    for at, home in enumerate(homes):
        if home is not None:
            from paramtree._numerics import devices

            changes[at] = devices.compare(*pairs[at], home, each[at])
    return [changes[at] for at in range(len(pairs))]


def on_devices(leaf: Leaf) -> bool:
    """Whether the values are out of NumPy's direct reach: on an accelerator, or in shards."""
    if not hasattr(type(leaf.array), "is_fully_addressable") or leaf.abstract:
        return False
    devices = leaf.array.sharding.device_set
    return (len(devices) > 1 or next(iter(devices)).platform != "cpu") and leaf.size > 0


def is_global(leaf: Leaf) -> bool:
    """Whether other processes hold some of the values."""
    return on_devices(leaf) and not leaf.array.is_fully_addressable


def _home(a: Leaf, b: Leaf) -> Leaf | None:
    """The side on whose devices to compare a pair, or None for the host."""
    if is_global(a) or is_global(b):
        return a if is_global(a) else b
    # Devices compute in 32 bits, which cannot hold an int32 beside a float exactly.
    exact = a.dtype_name == b.dtype_name or ("float" in a.dtype_name and "float" in b.dtype_name)
    return next((leaf for leaf in (a, b) if exact and on_devices(leaf)), None)


def _sound(result: T | FormatError) -> T:
    if isinstance(result, FormatError):
        raise result
    return result
