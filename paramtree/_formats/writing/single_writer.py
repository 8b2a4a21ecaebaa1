"""Lets one process of a JAX job write a tree that several of them are saving.

A process that holds a whole tree cannot know whether the others will also call `save`, so it never
waits for them to. The first to arrive writes, and any other with the same values waits for it.
"""

import collections
import hashlib
import sys
from collections.abc import Callable

from paramtree._core.leaves.checkpoint import IN_MEMORY, Checkpoint
from paramtree._core.runtime.processes import checksum
from paramtree._storage.destination import Destination

_PATIENCE_MILLISECONDS = 24 * 3600 * 1000  # JAX itself ends a job whose writer has died.
_FAILED = "failed"
_calls: collections.Counter[str] = collections.Counter()


def write_once(
    destination: Destination, checkpoint: Checkpoint, format: str, write: Callable[[], None]
) -> None:
    """Calls `write`, unless another process of the job writes the same values to this place."""
    jax = sys.modules.get("jax")
    if not (jax and jax.distributed.is_initialized() and checkpoint.origin.format == IN_MEMORY):
        return write()
    from jax._src.distributed import global_state  # JAX has no public name for its job's store.

    store = global_state.client
    assert store is not None
    sums = [(name, leaf.form(), checksum(leaf)) for name, leaf in checkpoint.items()]
    call = ascii((destination.address, format, sums, checkpoint.strings))
    digest = hashlib.sha256(call.encode()).hexdigest()
    _calls[digest] += 1
    key = f"paramtree/save/{digest}/{_calls[digest]}"
    try:
        store.key_value_set(f"{key}/writer", "taken")
    except jax.errors.JaxRuntimeError:  # The key exists.
        written = store.blocking_key_value_get(f"{key}/version", _PATIENCE_MILLISECONDS)
        # If the writer failed, or has a disk of its own, this process tries for itself.
        return None if written == destination.version() else write()
    version = None
    try:
        write()
        version = destination.version()
    finally:
        store.key_value_set(f"{key}/version", version or _FAILED)
    return None
