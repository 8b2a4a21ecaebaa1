"""Says where a leaf belongs: its collection, by its Flax box, and how it is cut among devices."""

import sys
from typing import Any

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.runtime.imports import is_instance
from paramtree._overview.rows import LeafRow
from paramtree._rendering.shardings import Partition, mesh_axes, split_of, split_on_mesh

_COLLECTIONS = {"Param": "params", "BatchStat": "batch_stats", "Cache": "cache"}
_SHARDING_KEYS = ("out_sharding", "sharding_names", "sharding")  # NNX has renamed it twice.


def placed(row: LeafRow, leaf: Leaf, box: Any) -> LeafRow:
    """Adds to a row what its box says, and its sharding, which overrules the box's."""
    spec = None if box is None else _spec_of(box)
    if box is not None:
        # An optimizer's moments and a moving average come in the boxes of what they mirror.
        is_mirror = row.collection == "opt_state" or "ema" in row.collection.split("_")
        collection = row.collection if is_mirror else _collection_of(box) or row.collection
        row = row._replace(collection=collection, sharding=f"P{spec}" if spec else None)
    split, sharding = None, leaf.sharding()
    if sharding is not None and sharding.num_devices > 1:
        split = split_of(sharding, row.shape)
    if spec and leaf.abstract and not (split and split.pieces):
        split = _on_current_mesh(spec) or split
    if split is None:
        return row
    held = leaf.nbytes * split.piece_size(row.shape) // max(1, row.size)
    misfit = split.misfit(row.shape) or None
    return row._replace(
        sharding=split.name, bytes_per_device=held, devices=split.devices, misfit=misfit
    )


def _on_current_mesh(spec: tuple[Any, ...]) -> Partition | None:
    """Finds how the mesh that is set would cut an array, if it has the axes that a box names.

    Logical axes become the mesh's by the rules that are set in Flax.
    """
    linen = sys.modules.get("flax.linen")
    logical = dict(linen.get_logical_axis_rules()) if linen else {}
    if linen and logical.keys() & mesh_axes(spec):
        spec = tuple(linen.logical_to_mesh_axes(spec))
    mesh = sys.modules["jax"].sharding.get_abstract_mesh()
    if not mesh or mesh.empty or not set(mesh_axes(spec)) <= set(mesh.shape):
        return None
    return split_on_mesh(spec, mesh.shape)


def _collection_of(box: Any) -> str | None:
    """Names an NNX variable's type as Linen would. A subclass, like LoRAParam, keeps its name."""
    if not is_instance(box, "flax.nnx", "Variable"):
        return None
    if is_instance(box, "flax.nnx", "RngState"):
        return "rngs"
    if is_instance(box, "flax.nnx", "OptState"):
        return "opt_state"
    name = type(box).__name__
    return _COLLECTIONS.get(name, name)


def _spec_of(box: Any) -> tuple[Any, ...] | None:
    """Returns the mesh or logical axes along which a box asks for its array to be split."""
    if is_instance(box, "flax.core.meta", "Partitioned"):
        return tuple(box.names)
    metadata = box.get_metadata()
    spec = next(filter(None, map(metadata.get, _SHARDING_KEYS)), None)
    spec = getattr(spec, "spec", spec)
    listed = isinstance(spec, tuple | list) or is_instance(spec, "jax.sharding", "PartitionSpec")
    return tuple(spec or ()) if listed else None
