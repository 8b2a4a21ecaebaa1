"""Reads what Flax's boxes say about their arrays: the variable's type, and its sharding."""

from typing import Any

from paramtree._core.runtime.imports import is_instance

_COLLECTIONS = {"Param": "params", "BatchStat": "batch_stats", "Cache": "cache"}
_SHARDING_KEYS = ("out_sharding", "sharding_names", "sharding")  # NNX has renamed it twice.


def collection_of(box: Any) -> str | None:
    """Names an NNX variable's type as Linen would. A subclass, like LoRAParam, keeps its name."""
    if not is_instance(box, "flax.nnx", "Variable"):
        return None
    if is_instance(box, "flax.nnx", "RngState"):
        return "rngs"
    if is_instance(box, "flax.nnx", "OptState"):
        return "opt_state"
    return _COLLECTIONS.get(name := type(box).__name__, name)


def spec_of(box: Any) -> tuple[Any, ...] | None:
    """Returns the mesh or logical axes along which a box asks for its array to be split."""
    if is_instance(box, "flax.core.meta", "Partitioned"):
        return tuple(box.names)
    metadata = box.get_metadata()
    spec = next(filter(None, map(metadata.get, _SHARDING_KEYS)), None)
    spec = getattr(spec, "spec", spec)
    listed = isinstance(spec, tuple | list) or is_instance(spec, "jax.sharding", "PartitionSpec")
    return tuple(spec or ()) if listed else None
