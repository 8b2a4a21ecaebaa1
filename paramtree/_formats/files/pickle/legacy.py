"""Reads PyTorch's format from before 1.6, which plain `pickle` still uses for each storage.

It has five pickles (a magic number, a version, the sizes of C types, the object, and the keys of
its storages), and then each storage after its length.
"""

from typing import Any

from paramtree._core.leaves import dtypes
from paramtree._formats.files.pickle import tensors, values
from paramtree._formats.files.pickle.machine import PERSISTENT, Machine, Record
from paramtree._storage import damage
from paramtree._storage.blobs import Joined, Span
from paramtree._storage.cursor import Cursor


def load(machine: Machine) -> tuple[Any, dict[str, Span]]:
    """Returns the pickled object, and the span of each storage by key. The file may be short."""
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


def unpack_embedded(machine: Machine) -> dict[str, Span]:
    """Locates the storages inside a plain pickle, and returns the span of each by key.

    Their records are rewritten in the form that `torch.save` uses, so that one handler reads both.
    """
    path = machine.cursor.path
    spans: dict[str, Span] = {}
    unpacked: dict[int, Record] = {}
    for record in machine.embedded:
        serialized = record.args[0] if record.args else None
        if id(serialized) not in unpacked:
            inner = Machine(Cursor(Joined([values.span(serialized, None, path)])))
            unpacked[id(serialized)], found = load(inner)
            if inner.cursor.remaining or not tensors.storage(unpacked[id(serialized)], path):
                raise damage.corrupt(path, "a storage does not have the length that it should")
            # A key is an address, and a later storage may be given the same one.
            tag, storage_class, key, *rest = unpacked[id(serialized)].args[0]
            unique = str(len(spans))
            spans[unique] = found[values.text(key) or ""]
            unpacked[id(serialized)].args = ((tag, storage_class, unique, *rest),)
        record.callee, record.args, record.state = (
            PERSISTENT,
            unpacked[id(serialized)].args,
            serialized,
        )
    return spans
