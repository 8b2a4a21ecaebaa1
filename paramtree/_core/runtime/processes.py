"""Keeps the processes of a JAX job in step, so that none waits for ever or works on other data.

An operation is *collective* if it is given an array that lies on the devices of several processes.
All of them must then call it, with the same checkpoint.
"""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from paramtree._core import errors
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted

_MESSAGE_BYTES = 1 << 14


def is_collective(*trees: Any) -> bool:
    """Says whether any array in these trees, abstract or not, spans several processes."""
    jax = sys.modules.get("jax")
    if jax is None or not jax.distributed.is_initialized():
        return False
    from paramtree._core.runtime.jax_versions import current_mesh

    def spans(value: Any) -> bool:
        if isinstance(value, jax.core.Tracer):
            return False
        sharding = getattr(value, "sharding", None)
        if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            mesh = current_mesh()
            return mesh is not None and bool(mesh.is_multi_process)
        return isinstance(sharding, jax.sharding.Sharding) and not sharding.is_fully_addressable

    # The states of NNX modules are taken first, since a module may refer to its parent.
    nnx = sys.modules.get("flax.nnx")
    modules = (nnx.Module, nnx.Optimizer) if nnx else ()
    nodes = jax.tree.leaves(trees, lambda node: isinstance(node, modules))
    states = [nnx.state(node) if nnx and isinstance(node, modules) else node for node in nodes]
    return any(map(spans, jax.tree.leaves(states)))


@contextlib.contextmanager
def together(collective: bool) -> Iterator[None]:
    """Raises on every process if the block raises on any. The block must not be collective."""
    if not collective:
        yield
        return
    try:
        yield
    except Exception as error:
        _exchange([type(error).__name__, str(error)[: _MESSAGE_BYTES // 16]])
        raise
    for process, failure in enumerate(_exchange(None)):
        if failure:
            kind, message = failure
            same = errors.MismatchError if kind == "MismatchError" else errors.ParamtreeError
            raise same(f"Process {process} failed with {kind}: {message}")


def require_agreement(what: str, value: object) -> None:
    """Raises on every process unless `value` has the same repr on all. `what` names it."""
    sums = _exchange(zlib_ng.crc32(ascii(value).encode()))
    for process, found in enumerate(sums):
        if found != sums[0]:
            raise _disagreement(process, what)


def require_same_values(leaves: Mapping[str, Leaf]) -> None:
    """Raises on every process unless these leaves, which each reads alone, are equal on all.

    Leaves of one version of one file are equal by their stamps, at no cost. Any others, such as
    arrays in memory or each host's own copy of a file, are read whole for a checksum.
    """
    names = sorted(leaves)
    require_agreement("names, shapes or dtypes", [(name, leaves[name].form()) for name in names])
    stamps = [zlib_ng.crc32((leaves[name].stamp or "").encode()) for name in names]  # 0 for none.
    doubtful = [names[at] for at, row in enumerate(_gather(stamps).T) if set(row) != {row[0] or 1}]
    with together(bool(doubtful)):
        sums = [checksum(leaves[name]) for name in doubtful]
    gathered = _gather(sums)
    for process in np.flatnonzero((gathered != gathered[0]).any(axis=1)):
        differing = [doubtful[at] for at in np.flatnonzero(gathered[process] != gathered[0])]
        raise _disagreement(int(process), f"values in {quoted(differing)}")


def checksum(leaf: Leaf) -> int:
    """Computes the CRC-32 of a leaf's values."""
    total = 0
    for slab in leaf.slabs():
        total = zlib_ng.crc32(slab.reshape(-1).view(np.uint8).data, total)
    return total


def _disagreement(process: int, what: str) -> errors.MismatchError:
    return errors.MismatchError(
        f"Processes 0 and {process} see different checkpoints or models, with different {what}. "
        "Give every process the same step of the same checkpoint, and the same arguments."
    )


def _gather(numbers: list[int]) -> Any:
    """Returns a row for each process, of the 32-bit numbers that it gave."""
    from jax.experimental import multihost_utils

    padded = np.array([*numbers, 0], np.uint32)  # JAX cannot gather an empty array.
    return multihost_utils.process_allgather(padded).reshape(-1, len(padded))[:, :-1]


def _exchange(mine: Any) -> list[Any]:
    """Returns the short JSON value that each process gave."""
    words = np.frombuffer(json.dumps(mine).encode().ljust(_MESSAGE_BYTES), np.uint32)
    return [json.loads(row.tobytes()) for row in _gather(words.tolist())]
