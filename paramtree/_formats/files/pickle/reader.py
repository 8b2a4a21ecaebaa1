"""Reads a pickle of NumPy, JAX or PyTorch arrays in any containers, such as Haiku's checkpoints."""

from typing import Any

from paramtree._core.errors import FormatError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._formats.context import ReadContext
from paramtree._formats.files.pickle import tensors, values
from paramtree._formats.files.pickle.machine import PERSISTENT, Machine
from paramtree._formats.limits import Subtree, checked_tree
from paramtree._storage import damage
from paramtree._storage.blobs import Blob, Cursor, Joined, Span
from paramtree._storage.location import Location


def read(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads a file of one pickle, or of several in a row, which become a list."""
    cursor = Cursor(context.to_hop_through(blob))
    trees = [read_tree(cursor)]
    with context.tolerating_damage():
        while cursor.remaining:  # A program may dump several objects into one file.
            trees.append(read_tree(cursor))
    return checked_tree(trees if len(trees) > 1 else trees[0], Origin(blob.path, "pickle"))


def read_tree(cursor: Cursor) -> Subtree:
    """Reads the pickle at a cursor as a tree."""
    machine = Machine(cursor)
    loaded = machine.load()
    if machine.persistent:
        cause = "it is a pickle whose arrays are kept outside it, such as a PyTorch file's data.pkl"
        raise FormatError(cursor.path, cause, "Give the archive that it came from")
    spans = _unpack_embedded(machine)
    return tensors.build(machine, loaded, lambda storage: spans[storage.key])


def load_legacy(machine: Machine) -> tuple[Any, dict[str, Span]]:
    """Reads PyTorch's format from before 1.6, which plain `pickle` still uses for each storage.

    It has five pickles (a magic number, a version, the sizes of C types, the object, and the keys
    of its storages), and then each storage after its length. Returns the object, and the span of
    each storage by key. The file may be short.
    """
    cursor = machine.cursor
    *_, loaded, keys = (machine.load() for _ in range(5))
    found = (tensors.storage(record, cursor.path) for record in machine.persistent)
    storages = {storage.key: storage for storage in found if storage}
    keys = values.sequence(keys)
    keys = [values.text(key) or "" for key in keys] if isinstance(keys, list) else []
    if sorted(keys) != sorted(storages):
        raise damage.corrupt(cursor.path, "its list of storages does not fit its tensors")
    spans = {}
    for key in keys:
        storage = storages[key]
        count = storage.size // dtypes.CARRIERS[storage.dtype].itemsize
        if cursor.remaining < 8:
            cursor.position += 8
        elif cursor.unpack("<Q") != count:
            raise damage.corrupt(cursor.path, "a storage does not have the length that it should")
        spans[key] = Span(cursor.blob, cursor.position, storage.size)
        cursor.position += storage.size
    return loaded, spans


def _unpack_embedded(machine: Machine) -> dict[str, Span]:
    """Locates the storages inside a plain pickle, and returns the span of each by key.

    Their records are rewritten in the form that `torch.save` uses, so that one handler reads both.
    """
    path = machine.cursor.path
    spans: dict[str, Span] = {}
    references: dict[int, tuple[Any, ...]] = {}
    for record in machine.embedded:
        serialized = record.args[0] if record.args else None
        if id(serialized) not in references:
            inner = Machine(Cursor(Joined([values.span(serialized, None, path)])))
            loaded, found = load_legacy(inner)
            if inner.cursor.remaining or not tensors.storage(loaded, path):
                raise damage.corrupt(path, "a storage does not have the length that it should")
            # A key is an address, and a later storage may be given the same one.
            tag, storage_class, key, *rest = loaded.args[0]
            unique = str(len(spans))
            spans[unique] = found[values.text(key) or ""]
            references[id(serialized)] = (tag, storage_class, unique, *rest)
        record.callee, record.args = PERSISTENT, (references[id(serialized)],)
        record.state = serialized  # Kept, so its id is not reused.
    return spans
