"""Opens any *source* as a checkpoint: a path, a URL, an open checkpoint or a tree."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from paramtree._core.errors import UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.nesting import children, only_leaves
from paramtree._core.names.patterns import Patterns, select
from paramtree._core.runtime.processes import is_collective, require_agreement, together
from paramtree._formats.open_path import open_path

if TYPE_CHECKING:
    from paramtree._trees.model_tree import OpenTree

Path = str | os.PathLike[str]


def open_checkpoint(path: Path) -> Checkpoint:
    """Opens a checkpoint of any format as a mapping from names to leaves, reading no values.

    `path` is a file, a directory or a URL, and may end in `:sub/tree`.

    >>> import numpy as np
    >>> np.savez("w.npz", **{"head/kernel": np.eye(3)})
    >>> with open_checkpoint("w.npz") as checkpoint:
    ...     checkpoint["head/kernel"].read((slice(0, 1),))
    array([[1., 0., 0.]])
    """
    if not is_path(path):
        raise UsageError(f"Expected a checkpoint's path, not a {type(path).__name__}.")
    return open_path(path)


def load(path: Path | Checkpoint) -> dict[Any, Any]:
    """Reads a checkpoint's arrays into nested dicts of NumPy arrays.

    >>> import numpy as np
    >>> np.savez("w.npz", **{"head/bias": np.ones(2)})
    >>> load("w.npz")
    {'head': {'bias': array([1., 1.])}}
    """
    if isinstance(path, Checkpoint):
        return read_tree(path)
    with open_checkpoint(path) as checkpoint:
        return read_tree(checkpoint)


def read_tree(checkpoint: Checkpoint) -> dict[Any, Any]:
    """Reads all of an open checkpoint into nested dicts."""
    from paramtree._numerics.engine import read_all

    tree = only_leaves(dataclasses.replace(checkpoint, strings={}).tree())
    leaves = list(checkpoint.values())
    arrays = dict(zip(leaves, read_all(leaves), strict=True))
    return dict(_filled(tree, arrays))


def _filled(node: Any, arrays: Mapping[Leaf, Any]) -> Any:
    if isinstance(node, Leaf):
        return arrays[node]
    return {key: _filled(child, arrays) for key, child in children(node)}


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def is_tree(source: Any) -> bool:
    return not (is_path(source) or isinstance(source, Checkpoint))


@contextlib.contextmanager
def opened_with_tree(
    source: Any, label: str = "the tree", *, tolerant: bool = False, whole: bool = False
) -> Iterator[tuple[Checkpoint, "OpenTree | None"]]:
    """Opens a source for the block, and gives its tree too if it is in memory.

    `label` is what messages call a tree. A checkpoint that the caller opened stays open.
    `tolerant` and `whole` are as for `open_path`.
    """
    if is_path(source):
        with open_path(source, tolerant=tolerant, whole=whole) as checkpoint:
            yield checkpoint, None
    elif isinstance(source, Checkpoint):
        yield source, None
    else:
        from paramtree._trees.model_tree import open_tree

        tree = open_tree(source, label)
        yield tree.checkpoint, tree


@contextlib.contextmanager
def opened(source: Any, label: str = "the tree") -> Iterator[Checkpoint]:
    """Opens a source for the block."""
    with opened_with_tree(source, label) as (checkpoint, _):
        yield checkpoint


@contextlib.contextmanager
def opened_by_all(
    source: Any, *, tolerant: bool = False
) -> Iterator[tuple[Checkpoint, "OpenTree | None"]]:
    """Opens a source that is about to be measured, which is collective if its arrays are shared.

    It raises on every process if it does on one, or if they have different shared arrays.
    """
    collective = is_tree(source) and is_collective(source)
    with contextlib.ExitStack() as stack:
        with together(collective):
            checkpoint, tree = stack.enter_context(opened_with_tree(source, tolerant=tolerant))
            if collective:
                need_values({name: x for name, x in checkpoint.items() if not x.abstract})
        if collective:
            shared = sorted((name, x.form()) for name, x in checkpoint.items() if x.is_global())
            require_agreement("names, shapes or dtypes", shared)
        yield checkpoint, tree


def filtered(checkpoint: Checkpoint, only: Patterns | None) -> Checkpoint:
    """Keeps the leaves and strings that `only` matches."""
    if only is None:
        return checkpoint
    chosen = select(checkpoint.leaves.keys() | checkpoint.strings.keys(), only, checkpoint)
    strings = {name: text for name, text in checkpoint.strings.items() if name in chosen}
    leaves = {name: leaf for name, leaf in checkpoint.leaves.items() if name in chosen}
    return dataclasses.replace(checkpoint, leaves=leaves, strings=strings, stored_tree=None)


def need_values(leaves: Mapping[str, Leaf]) -> None:
    """Refuses abstract and deleted arrays before any work starts."""
    for name, leaf in leaves.items():
        leaf.require_values(name)
