"""Lists and counts what a checkpoint or a tree holds."""

import contextlib
import dataclasses
import math
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from paramtree._core.errors import ParamtreeError, UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.masks import count_in_use
from paramtree._core.leaves.roles import collections_of
from paramtree._core.names.names import check_depth, natural_order, quoted, unknown_name
from paramtree._core.names.patterns import Patterns
from paramtree._core.runtime.imports import is_instance
from paramtree._core.runtime.processes import is_collective, require_agreement, together
from paramtree._overview.report import Overview
from paramtree._overview.rows import LeafRow, Statistics
from paramtree._rendering.blocks import Histogram
from paramtree._rendering.shardings import Partition, mesh_axes, split_of, split_on_mesh
from paramtree._rules.folding.quantization import parameter_counts
from paramtree._sources import filtered, need_values, opened, opened_by_all, opened_with_tree

if TYPE_CHECKING:
    from paramtree._numerics.stats import Stats
    from paramtree._trees.model_tree import OpenTree

_BINS = 24
_MOST_LOCAL_SCALARS, _MOST_REMOTE_SCALARS = 256, 4
_COUNTER = re.compile(r"step|epoch|iter|count", re.IGNORECASE)
_COLLECTIONS = {"Param": "params", "BatchStat": "batch_stats", "Cache": "cache"}
_SHARDING_KEYS = ("out_sharding", "sharding_names", "sharding")  # NNX has renamed it twice.


def overview(
    source: Any,
    *,
    stats: bool = False,
    depth: int | None = None,
    only: Patterns | None = None,
    fold: bool = False,
) -> Overview:
    """Lists each leaf's name, shape, dtype and size, with totals.

    Args:
        source: A checkpoint's path or URL, an open checkpoint, or a tree.
        stats: Whether to add the mean, std, min, max and norm. Without it, only scalars are read.
        depth: How many keys of a name to show. Deeper leaves are summed into one row.
        only: Patterns for the names to keep.
        fold: Whether to join repeated layers into one row.

    >>> overview({"w": np.ones((3, 4), "float32"), "b": np.ones(4, "float32")})
    Parameters: 2 leaves, 64 B
    name  shape   dtype    size  bytes  share
    b     (4,)    float32     4   16 B  25.0%
    w     (3, 4)  float32    12   48 B  75.0%
    Total: 16 elements in 64 B
    """
    check_depth(depth)
    opening = opened_by_all if stats else opened_with_tree
    with opening(source) as (whole, tree):
        whole = _weights(whole, tree)
        collections = collections_of(whole.leaves, whole.bare)
        checkpoint = _filtered_by_all(whole, only, bool(stats and tree and is_collective(source)))
        boxes = tree.boxes() if tree else {}
        leaves = checkpoint.leaves
        rows = [_placed(x, leaves[x.name], boxes.get(x.name)) for x in _rows(leaves, collections)]
        values, unreadable = _scalar_values(leaves, every=stats)
        rows = [x._replace(value=values[x.name]) if x.name in values else x for x in rows]
        if stats:
            rows = _with_stats(rows, leaves)
        packed = parameter_counts(whole.leaves, whole.origin.metadata)
    return Overview(
        origin=whole.origin,
        leaves=rows,
        strings=dict(checkpoint.strings),
        has_stats=stats,
        depth=depth,
        fold=fold,
        filtered_from=None if only is None else len(whole),
        _packed=packed,
        _unreadable=unreadable,
        _abstract=sum(leaf.abstract for leaf in leaves.values()) if stats else 0,
    )


def _filtered_by_all(whole: Checkpoint, only: Patterns | None, collective: bool) -> Checkpoint:
    """Applies `only`. Processes that chose other shared arrays would mix their statistics."""
    with together(collective):
        checkpoint = filtered(whole, only)
    if collective:
        require_agreement("filters", sorted(n for n, x in checkpoint.items() if x.is_global()))
    return checkpoint


def log_overview(
    source: Any,
    *,
    msg: str | None = None,
    stats: bool = False,
    depth: int | None = None,
    only: Patterns | None = None,
    fold: bool = False,
    process: int | None = 0,
) -> None:
    """Logs an `overview` under `msg`, from one process, or from all if `process` is None.

    In a job of several processes, call it on every one: statistics are computed together.

    >>> log_overview({"w": np.ones(3)}, msg="Initial parameters")
    """
    from paramtree._core.runtime import logs

    text = str(overview(source, stats=stats, depth=depth, only=only, fold=fold))
    logs.log(text if msg is None else f"{msg}\n{text}", process)


def count_params(source: Any, *, mask: Any = None) -> int:
    """Counts the elements in all arrays. One array under two names counts once.

    A quantized weight counts at its true size, and without its scales.
    `mask` has some or all of the same names, with zeros for the elements that are pruned.

    >>> params = {"w": np.ones((3, 4)), "b": np.ones(4)}
    >>> count_params(params), count_params(params, mask={"w": np.eye(3, 4)})
    (16, 7)
    """
    with (
        opened_with_tree(source) as both,
        opened({} if mask is None else mask, "the mask") as masks,
    ):
        weights = _weights(*both)
        rows = {row.name: row for row in _rows(weights.leaves, {})}
        need_values(masks)
        boxed, masked = weights.bare.inverse(), defaultdict(list)
        for key, leaf in masks.items():
            name = key if key in rows else boxed[masks.bare[key]]
            if name not in rows:
                raise unknown_name(name, rows, "The mask does not fit: the model")
            masked[rows[name].alias_of or name].append(leaf)
        packed = parameter_counts(weights.leaves, weights.origin.metadata)
        total = 0
        for name, row in rows.items():
            if row.alias_of is not None:
                continue
            count = packed.get(name, row.size)
            if count is None:
                cause = f"{quoted([name])} is packed in an unknown way"
                raise UsageError(cause, "overview(source).total.size counts the stored elements")
            if masked[name] and row.size:  # A packed element stands for several parameters.
                in_use = count_in_use(name, row.shape, (x.read() for x in masked[name]))
                count = count * in_use // row.size
            total += count
        return total


def _weights(checkpoint: Checkpoint, tree: "OpenTree | None") -> Checkpoint:
    """Leaves out a model's settings, such as a dropout rate, and adds its tied names."""
    if tree is None:
        return checkpoint
    settings = tree.settings()
    leaves = {name: leaf for name, leaf in checkpoint.leaves.items() if name not in settings}
    leaves |= {name: leaves[usual] for name, usual in tree.ties().items() if leaves[usual].identity}
    return dataclasses.replace(checkpoint, leaves=leaves)


def _rows(leaves: Mapping[str, Leaf], collections: Mapping[str, str]) -> Iterator[LeafRow]:
    first: dict[Hashable, str] = {}
    for name in natural_order(leaves):
        leaf = leaves[name]
        owner = name if leaf.identity is None else first.setdefault(leaf.identity, name)
        shape, dtype = leaf.form()
        row = LeafRow(name, shape, dtype, math.prod(shape), leaf.nbytes, collections.get(name, ""))
        yield row if owner == name else row._replace(alias_of=owner)


def _scalar_values(leaves: Mapping[str, Leaf], every: bool) -> tuple[dict[str, complex], list[str]]:
    """Reads the scalars, or if they are many and not `every` is wanted, only some counters.

    It also returns the names of those that fail, as a listing must work on a damaged checkpoint.
    """
    names = [name for name, leaf in leaves.items() if not leaf.shape and not leaf.abstract]
    is_remote = any(leaves[name].remote for name in names)
    if len(names) > (_MOST_REMOTE_SCALARS if is_remote else _MOST_LOCAL_SCALARS) and not every:
        names = sorted(filter(_COUNTER.search, names), key=len)[:_MOST_REMOTE_SCALARS]
    values = {}
    for name in names:
        with contextlib.suppress(ParamtreeError):
            values[name] = leaves[name].read().item()
    return values, [name for name in names if name not in values]


def _with_stats(rows: list[LeafRow], leaves: Mapping[str, Leaf]) -> list[LeafRow]:
    from paramtree._numerics.reductions import measure

    wanted = {row.name: leaves[row.name] for row in rows if row.alias_of is None}
    wanted = {name: leaf for name, leaf in wanted.items() if not (leaf.key_impl or leaf.abstract)}
    need_values(wanted)
    found: dict[str, dict[str, Any]] = {
        name: {"stats": Statistics.of(stats), "histogram": _histogram(stats)}
        for name, stats in zip(wanted, measure([*wanted.values()]), strict=True)
    }
    return [row._replace(**found.get(row.alias_of or row.name, {})) for row in rows]


def _histogram(stats: "Stats") -> Histogram | None:
    """Bins a leaf's sample between the leaf's own extremes, if it has two finite values."""
    finite = stats.sample[np.isfinite(stats.sample)]
    if finite.size < 2:
        return None
    low, high = float(stats.min), float(stats.max)
    places = (finite / 2 - low / 2) / ((high / 2 - low / 2) or 1)  # Halves cannot overflow.
    bins = np.clip((places * _BINS).astype(np.intp), 0, _BINS - 1)
    return Histogram(low, high, np.bincount(bins, minlength=_BINS).tolist(), stats.count)


def _placed(row: LeafRow, leaf: Leaf, box: Any) -> LeafRow:
    """Adds to a row what its box says, and its sharding, which overrules the box's."""
    spec = None
    if box is not None:
        spec = _spec_of(box)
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
