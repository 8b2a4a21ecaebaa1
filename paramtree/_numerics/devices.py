"""Reduces arrays that are on accelerators, or spread over processes.

JAX compiles a reduction for each distinct shape, dtype and sharding, which takes as long as copying
hundreds of megabytes. So only the shapes that hold that much are reduced on their devices, and send
back a few numbers for each leaf. All others are copied to the host in batches, for the block
engine. The number of compilations is thus bounded by the bytes, however many shapes there are.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.leaf import HeldLeaf, Leaf
from paramtree._core.runtime.jax_versions import auto_axes, enable_x64, set_mesh, x64_enabled
from paramtree._core.runtime.processes import together
from paramtree._numerics.changes import Change, Tolerance, unit_for
from paramtree._numerics.stats import Stats, lattice

WORTH_COMPILING = 1 << 28
"""The bytes, over all leaves of one shape, from which compiling is quicker than copying."""

_BATCH_BYTES = 1 << 28
_LARGEST_COUNT = 2**31 - 1


def divide(groups: Mapping[int, Sequence[Leaf]]) -> tuple[list[int], list[list[int]]]:
    """Divides groups of leaves into those to reduce on devices, and batches to copy to the host.

    Arrays that span processes have batches of their own, which are the same in every process.
    """
    by_form: dict[Hashable, list[int]] = defaultdict(list)
    for at, leaves in groups.items():
        by_form[tuple((x.form(), x.is_global(), _sharding(x)) for x in leaves)].append(at)
    large: list[int] = []
    batches: dict[tuple[bool, int], list[int]] = defaultdict(list)
    copied: dict[bool, int] = defaultdict(int)
    for members in by_form.values():
        leaves = groups[members[0]]
        size = len(members) * sum(leaf.nbytes for leaf in leaves)
        shared = [_sharding(leaf) for leaf in leaves if leaf.is_global()]
        if size >= WORTH_COMPILING or not all(hasattr(sharding, "mesh") for sharding in shared):
            large += members
        else:
            copied[bool(shared)] += size
            batches[bool(shared), copied[bool(shared)] // _BATCH_BYTES] += members
    return large, list(batches.values())


def copied_to_host(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Replaces the leaves that are on devices with copies. Only gathering takes a compilation."""
    arrays: dict[int, Any] = {}
    by_mesh: dict[Any, list[int]] = defaultdict(list)
    for at, leaf in enumerate(leaves):
        array = leaf.device_array()
        if leaf.is_global():
            by_mesh[array.sharding.mesh].append(at)
        elif array is not None:
            # JAX keeps an array's host copy for as long as the array, so ask through an alias.
            shards = [shard.data for shard in array.addressable_shards]
            arrays[at] = jax.make_array_from_single_device_arrays(
                array.shape, array.sharding, shards
            )
    values = jax.device_get(arrays)
    for members in by_mesh.values():
        shared = [leaves[at] for at in members]
        with _precision(*shared):
            gathered = _run(_gather, *(in_device_memory(leaf.device_array()) for leaf in shared))
        values.update(zip(members, gathered["arrays"], strict=True))
    return [HeldLeaf(values[at]) if at in values else leaf for at, leaf in enumerate(leaves)]


def measure(leaf: Leaf) -> Stats:
    """Computes the statistics of a leaf that is on devices."""
    with _precision(leaf):
        got = _run(_measure, in_device_memory(leaf.device_array()))
    count, scale = leaf.size - _total(got["nan"]) - _total(got["inf"]), float(got["scale"])
    stats = Stats(
        nan=_total(got["nan"]),
        inf=_total(got["inf"]),
        zeros=_total(got["zeros"]),
        used=int(got["used_rows"]) * math.prod(leaf.shape[1:]),
        sample=got["sample"].astype(np.float64),
    )
    mean = (float(got["mean"]) + float(got["residue"])) * scale + float(got["offset"])
    stats.include(count, mean, float(got["std"]) * scale, got["min"].item(), got["max"].item())
    return stats


def compare(a: Leaf, b: Leaf, like: Leaf, tolerance: Tolerance) -> Change:
    """Compares two leaves on the devices of `like`, which is one of them."""
    sharding = _for_computing(like.device_array().sharding)
    with _precision(a, b):
        got = _run(_compare, _onto(a, sharding), _onto(b, sharding), *tolerance)
    change = Change(
        max_abs=float(got["max_abs"]),
        low=float(got["low"]),
        high=float(got["high"]),
        nonfinite=_total(got["nonfinite"]),
        new_nan=_total(got["new_nan"]),
        new_inf=_total(got["new_inf"]),
        sample=tuple(side.reshape(-1) for side in got["sample"]),
    )
    unit = unit_for(max(float(scale) for scale, _ in got["norms"]))
    norm_a, norm_b, distance = (float(scale) / unit * float(norm) for scale, norm in got["norms"])
    change.include(norm_a, norm_b, distance, float(got["cosine"]), unit)
    change.include_rows(0, got["rows"])
    return change


def in_device_memory(array: Any) -> Any:
    """Copies an array that is offloaded to the host onto its devices, which can then compute."""
    sharding = _for_computing(array.sharding)
    return array if sharding is array.sharding else jax.device_put(array, sharding)


def _sharding(leaf: Leaf) -> Any:
    array = leaf.device_array()
    return None if array is None else array.sharding


def _for_computing(sharding: Any) -> Any:
    """Returns the same sharding in the devices' own memory."""
    usual = next(iter(sharding.addressable_devices)).default_memory().kind
    return sharding if sharding.memory_kind in (None, usual) else sharding.with_memory_kind(usual)


def _precision(*leaves: Leaf) -> Any:
    """Keeps JAX from narrowing a leaf of 64 bits."""
    wide = any(leaf.dtype_name.endswith(("t64", "128")) for leaf in leaves)
    return enable_x64(wide or x64_enabled())


def _onto(leaf: Leaf, sharding: Any) -> Any:
    """Returns a leaf's values with a sharding, going through the host only for other devices."""
    array = leaf.device_array()
    if array is not None and array.sharding.device_set == sharding.device_set:
        return jax.device_put(in_device_memory(array), sharding)
    with together(not sharding.is_fully_addressable):  # Each process reads other parts.
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.read)


def _total(counts: Any) -> int:
    return int(np.sum(counts, dtype=np.int64))


def _run(reduction: Any, x: Any, *rest: Any) -> dict[str, Any]:
    """Runs a reduction under its array's mesh, and brings the results to the host."""
    mesh = getattr(x.sharding, "mesh", None)
    if mesh is None:
        return dict(jax.device_get(_compiled(reduction, None)(x, *rest)))
    with set_mesh(mesh):
        return dict(jax.device_get(_compiled(reduction, mesh)(x, *rest)))


@functools.cache
def _compiled(reduction: Any, mesh: Any) -> Any:
    if mesh is None:
        return jax.jit(reduction)
    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    if mesh.explicit_axes:  # Leave the layout of intermediate values to the compiler.
        reduction = auto_axes(reduction, out_sharding=everywhere.spec)
    return jax.jit(reduction, out_shardings=everywhere)


def _count(mask: Any) -> Any:
    """Counts the true elements: by row, if a single int32 could overflow."""
    return mask.sum(tuple(range(mask.size > _LARGEST_COUNT, mask.ndim)), dtype=jnp.int32)


def _by_row(mask: Any) -> Any:
    return jnp.atleast_1d(mask.any(tuple(range(1, mask.ndim))))


def _widened(x: Any) -> Any:
    if jnp.iscomplexobj(x):
        return x
    return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


def _scale(sizes: Any) -> Any:
    """Picks a power of two near the largest size, to divide by so that no square overflows."""
    most = jnp.finfo(sizes.dtype).maxexp - 3
    exponent = jnp.clip(jnp.frexp(sizes.max())[1], -most, most)
    return jnp.ldexp(jnp.ones((), sizes.dtype), exponent)


def _gather(*arrays: Any) -> dict[str, Any]:
    return {"arrays": [jnp.copy(array) for array in arrays]}


def _measure(raw: Any) -> dict[str, Any]:
    x = abs(raw) if jnp.iscomplexobj(raw) else _widened(raw)
    exact = dtypes.kind(raw.dtype.name) == "int" and raw.dtype.itemsize >= 4
    # Large integers lose their spread as floats, unless what they share is taken off first.
    offset = jnp.clip(0, raw.min(), raw.max()) if exact else 0
    whole, x = x, _widened(raw - offset) if exact else x
    finite = jnp.isfinite(x)
    n = jnp.maximum(_count(finite).astype(x.dtype).sum(), 1)
    scale = _scale(jnp.where(finite, abs(x), 0))
    mean = jnp.where(finite, x / scale, 0).sum() / n
    deviation = jnp.where(finite, x / scale - mean, 0)
    residue = deviation.sum() / n
    used = _by_row(whole != 0)
    return {
        "offset": offset,
        "scale": scale,
        "mean": mean,
        "residue": residue,
        "std": jnp.sqrt(jnp.where(finite, (deviation - residue) ** 2, 0).sum() / n),
        "min": raw.min() if exact else jnp.where(finite, x, jnp.inf).min(),
        "max": raw.max() if exact else jnp.where(finite, x, -jnp.inf).max(),
        "nan": _count(jnp.isnan(x)),
        "inf": _count(jnp.isinf(x)),
        "zeros": _count(whole == 0),
        "used_rows": jnp.where(used, jnp.arange(1, len(used) + 1), 0).max(),
        "sample": whole[lattice(x.shape)],
    }


def _compare(a: Any, b: Any, atol: Any, rtol: Any) -> dict[str, Any]:
    x, y = _widened(a), _widened(b)
    odd = ~(jnp.isfinite(x) & jnp.isfinite(y))
    unmatched = odd & (x != y) & ~(jnp.isnan(x) & jnp.isnan(y))
    new_nan, new_inf = _count(unmatched & jnp.isnan(y)), _count(unmatched & jnp.isinf(y))
    x, y = jnp.where(odd, 0, x), jnp.where(odd, 0, y)
    gap = abs(y - x)
    if a.dtype == b.dtype and dtypes.kind(a.dtype.name) == "int" and a.dtype.itemsize >= 4:
        gap = _widened((jnp.maximum(a, b) - jnp.minimum(a, b)).view(f"u{a.dtype.itemsize}"))
    beyond = gap > atol + rtol * abs(x)
    if a.dtype == b.dtype and dtypes.kind(a.dtype.name) == "float" and a.dtype.itemsize > 1:
        # Devices flush tiny differences to zero, but the bits still tell.
        p, q = (side.view(f"u{a.dtype.itemsize}") for side in (a, b))
        beyond |= (p != q) & ((p | q) << 1 != 0) & ~odd & (atol == 0) & (rtol == 0)
    scales = [_scale(abs(side)) for side in (x, y, gap)]
    units = [side / scale for side, scale in zip((x, y, gap), scales, strict=True)]
    norms = [jnp.sqrt((abs(unit) ** 2).sum()) for unit in units]
    dot, both = (units[0].conj() * units[1]).real.sum(), norms[0] * norms[1]
    return {
        "norms": list(zip(scales, norms, strict=True)),
        "cosine": jnp.where(both > 0, dot / both, 0),
        "max_abs": gap.max(),
        "low": (y - x).real.min(),
        "high": (y - x).real.max(),
        "nonfinite": _count(unmatched),
        "new_nan": new_nan,
        "new_inf": new_inf,
        "rows": _by_row(beyond | unmatched),
        "sample": [side[lattice(x.shape)] for side in (x, y)],
    }
