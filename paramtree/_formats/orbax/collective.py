"""Saves arrays that no process holds whole, from all processes of a job, with Orbax's writer."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from paramtree._core.errors import ParamtreeError, UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted
from paramtree._core.runtime import logs
from paramtree._core.runtime.processes import require_agreement, require_same_values, together
from paramtree._formats.metadata import carried_metadata
from paramtree._formats.orbax import saves
from paramtree._storage.destination import Destination, unwritable

_LONGEST_ADDRESS_BYTES = 4096


def spread_names(checkpoint: Checkpoint) -> list[str]:
    """Lists the leaves that no process holds whole. All processes get the same answer."""

    def is_spread(leaf: Leaf) -> bool:
        if not leaf.is_global():
            return False
        held = defaultdict(set)
        for device, index in leaf.sharding().devices_indices_map(leaf.form()[0]).items():
            held[device.process_index].add(repr(index))
        return set().union(*held.values()) not in held.values()

    return [name for name, leaf in checkpoint.items() if is_spread(leaf)]


def can_reach(destination: Destination) -> bool:
    """Says whether Orbax's own writer can write there."""
    return not destination.address.startswith("s3:")


def write(
    destination: Destination, checkpoint: Checkpoint, *, as_step: bool, overwrite: bool
) -> None:
    """Writes each process's shards into a draft, which process 0 makes and publishes.

    Whatever fails on one process raises on all.
    """
    import orbax.checkpoint as ocp
    from etils import epath  # type: ignore[import-untyped]

    with together(True):
        save = saves.plan(destination, checkpoint, as_step=as_step, overwrite=overwrite)
    forms = [(name, leaf.form(), leaf.is_global()) for name, leaf in checkpoint.items()]
    require_agreement("destinations", (destination.address, list(save.trees)))
    require_agreement("names, shapes, dtypes or strings", (forms, checkpoint.strings))
    # Only process 0 writes what each has a copy of, so a copy that differs would be lost.
    require_same_values({name: x for name, x in checkpoint.items() if not x.is_global()})
    handler = ocp.PyTreeCheckpointHandler()
    with contextlib.closing(handler), contextlib.ExitStack() as staging:
        with together(True):
            staged = destination.staged(save.folder_format, folder=True, overwrite=overwrite)
            draft = None if logs.process_index() else staging.enter_context(staged)
        folder = epath.Path(_from_first_process(draft.address if draft else ""))
        with together(True):
            if not folder.exists():
                raise UsageError(
                    f"The processes do not share the folder of {quoted([destination.address])}. "
                    "Save to a shared file system, or to gs://."
                )
        for item, tree in save.trees.items():
            metadata = carried_metadata("orbax", tree) or None
            args = ocp.args.PyTreeSave(_arrays(tree), custom_metadata=metadata)
            with together(True), _as_our_error(destination):
                (folder / item).mkdir(exist_ok=True)
                handler.save(folder / item, args=args)
        with together(True), staging.pop_all(), _as_our_error(destination):
            if draft:
                for item in save.trees:
                    handler.finalize(folder / item)
                save.finish(draft)


@contextlib.contextmanager
def _as_our_error(destination: Destination) -> Iterator[None]:
    """Raises AccessError when Orbax fails. TensorStore makes even a full disk a ValueError."""
    try:
        yield
    except ParamtreeError:
        raise
    except (OSError, ValueError) as error:
        reason = str(error).partition(" [")[0]  # What follows is TensorStore's spec and trace.
        raise unwritable(destination.address, reason) from error


def _arrays(checkpoint: Checkpoint) -> Any:
    """Returns a tree as Orbax takes it in a job: JAX arrays that span processes, or NumPy's."""
    jax = sys.modules["jax"]
    everywhere = jax.NamedSharding(
        jax.sharding.Mesh(jax.devices(), "devices"), jax.sharding.PartitionSpec()
    )

    def array(leaf: Leaf | str) -> Any:
        if isinstance(leaf, str):
            return leaf
        if leaf.is_global():
            data = leaf.device_array()
        elif leaf.key_impl:  # Only a jax.Array is restored as a typed key.
            data = jax.make_array_from_callback(leaf.shape, everywhere, leaf.read)
        else:
            data = leaf.read()
        return jax.random.wrap_key_data(data, impl=leaf.key_impl) if leaf.key_impl else data

    return jax.tree.map(array, checkpoint.tree())


def _from_first_process(text: str) -> str:
    from jax.experimental import multihost_utils

    padded = np.frombuffer(text.encode().ljust(_LONGEST_ADDRESS_BYTES, b"\0"), np.uint32)
    return bytes(multihost_utils.broadcast_one_to_all(padded).data).rstrip(b"\0").decode()
