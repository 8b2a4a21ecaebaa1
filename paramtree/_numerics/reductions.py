"""Measures and compares many leaves.

The block engine reads all that NumPy can reach, which includes the shards on CPU devices. Arrays on
accelerators, or in other processes, go through `devices`.
"""

import contextlib
from collections.abc import Generator, Sequence

from paramtree._core.errors import FormatError
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.views import by_root
from paramtree._core.runtime.processes import together
from paramtree._numerics.changes import Change, ChangeTally, Tolerance
from paramtree._numerics.engine import undamaged, walk, walk_or_damage
from paramtree._numerics.stats import Stats, StatsTally

HOST_PLATFORM = "cpu"


def measure_or_damage(
    leaves: Sequence[Leaf], label: str = "Reading"
) -> Generator[Stats | FormatError, None, None]:
    """Yields each leaf's statistics, or the error if it is damaged. `label` titles the progress."""
    # Devices come first: their work may be collective, and must not wait on a read that can fail.
    done: dict[int, Stats | FormatError] = {}
    if away := {at: [leaf] for at, leaf in enumerate(leaves) if _is_out_of_reach(leaf)}:
        from paramtree._numerics import devices

        large, batches = devices.divide(away)
        done = {at: devices.measure(leaves[at]) for at in large}
        for batch in batches:
            copies = devices.copied_to_host([leaves[at] for at in batch])
            done.update(zip(batch, measure_or_damage(copies, label), strict=True))
    on_host = [[leaf] for at, leaf in enumerate(leaves) if at not in done]
    tallies = walk_or_damage(on_host, lambda index, _: StatsTally(on_host[index][0]), label)
    with contextlib.closing(tallies):
        for at in range(len(leaves)):
            if at in done:
                yield done[at]
            else:
                tally = next(tallies)
                yield tally if isinstance(tally, FormatError) else tally.stats


def measure(leaves: Sequence[Leaf], label: str = "Reading") -> Generator[Stats, None, None]:
    """Yields each leaf's statistics, and raises at the first that is damaged."""
    with contextlib.closing(measure_or_damage(leaves, label)) as results:
        if not any(leaf.is_global() for leaf in leaves):
            yield from map(undamaged, results)
            return
        gathered = [next(results)]  # Which does all the collective work.
        with together(True):
            found = list(map(undamaged, [*gathered, *results]))
    yield from found


def compare(
    pairs: Sequence[tuple[Leaf, Leaf]],
    tolerances: Tolerance | Sequence[Tolerance],
    label: str = "Comparing",
) -> list[Change]:
    """Finds how the second leaf of each pair differs from the first, which has its shape."""
    each = [tolerances] * len(pairs) if isinstance(tolerances, Tolerance) else tolerances
    homes = {at: _home(*pair) for at, pair in enumerate(pairs)}
    away = {at: home for at, home in homes.items() if home is not None}
    on_host = [at for at in by_root([a for a, _ in pairs]) if at not in away]
    with together(any(home.is_global() for home in away.values())):
        found = walk(
            [pairs[at] for at in on_host],
            lambda index, span: ChangeTally(*pairs[on_host[index]], span, each[on_host[index]]),
            ChangeTally.finish,
            label,
        )
    changes = dict(zip(on_host, found, strict=True))
    if away:
        from paramtree._numerics import devices

        large, batches = devices.divide({at: pairs[at] for at in away})
        changes |= {at: devices.compare(*pairs[at], away[at], each[at]) for at in large}
        for batch in batches:
            copies = devices.copied_to_host([leaf for at in batch for leaf in pairs[at]])
            copied_pairs = list(zip(copies[::2], copies[1::2], strict=True))
            with together(away[batch[0]].is_global()):
                found = compare(copied_pairs, [each[at] for at in batch], label)
            changes.update(zip(batch, found, strict=True))
    return [changes[at] for at in range(len(pairs))]


def on_devices(leaf: Leaf) -> bool:
    """Says whether the values are on an accelerator or in shards, and so not one NumPy array."""
    return leaf.device_array() is not None


def _is_out_of_reach(leaf: Leaf) -> bool:
    """Says whether some of the values are on an accelerator or in another process."""
    array = leaf.device_array()
    if array is None:
        return False
    platform = next(iter(array.sharding.device_set)).platform
    return platform != HOST_PLATFORM or not array.is_fully_addressable


def _home(a: Leaf, b: Leaf) -> Leaf | None:
    """Picks the side on whose devices a pair could be compared, or None for the host."""
    if a.is_global() or b.is_global():
        return a if a.is_global() else b
    # Devices compute in 32 bits, which cannot hold an int32 beside a float exactly.
    exact = a.dtype_name == b.dtype_name or ("float" in a.dtype_name and "float" in b.dtype_name)
    return next((leaf for leaf in (a, b) if exact and _is_out_of_reach(leaf)), None)
