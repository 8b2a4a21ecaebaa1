"""Opens the zarr arrays under one directory."""

import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import tensorstore as ts

from paramtree._core.errors import FormatError, MissingPathError
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted
from paramtree._formats import unreadable
from paramtree._formats.zarr import served
from paramtree._formats.zarr.arrays import (
    WHOLE_FOLDER,
    LocalArray,
    ServedArray,
    StoredArray,
    translating_errors,
)
from paramtree._formats.zarr.spec import ArraySpec, parse_spec
from paramtree._storage import damage
from paramtree._storage.concurrency import concurrently
from paramtree._storage.local import Snapshot
from paramtree._storage.location import Location, checked_relative

_MANIFEST, _MANIFEST_MAGIC = "manifest.ocdbt", b"\x0c\xdb\x3a\x2a"


class Store:
    """The arrays under one directory: each in a folder of its own, or all in an OCDBT database.

    `complete` says that even chunks of zeros were written, so that a missing chunk is damage.
    """

    def __init__(self, folder: Location, *, ocdbt: bool = False, complete: bool = False) -> None:
        self._path, self._complete, self._ocdbt = folder.path, complete, ocdbt
        self._specs: dict[bytes, ArraySpec] = {}  # Repeated layers have the same metadata.
        manifest = _read_manifest(folder / _MANIFEST) if ocdbt else None
        self._backend: _Disk | _Server
        with translating_errors(self._path, "its arrays"):
            self._backend = _Server(folder, manifest) if folder.remote else _Disk(folder, ocdbt)

    def open(
        self, names: Iterable[str], zarr3: bool = False
    ) -> Iterator[tuple[str, Callable[[], Leaf | None]]]:
        """Starts reading the metadata of the named arrays, all at once.

        Yields each name with a function that returns its leaf, or None if there is no such array.
        """
        file = "zarr.json" if zarr3 else ".zarray"
        prefixes = {name: self._prefix(name) for name in names}

        def finish(name: str) -> Leaf | None:
            with translating_errors(self._path, quoted([name])):
                text = reads[prefixes[name]]()
                if text is None:
                    return None
            text = bytes(text)
            if text not in self._specs:
                self._specs[text] = parse_spec(text, zarr3, f"{self._path}/{name}/{file}")
            stored = StoredArray(
                self._path, name, prefixes[name], self._specs[text], self._complete
            )
            return self._backend.leaf(stored)

        with translating_errors(self._path, "its arrays"):
            reads = self._backend.start_reads(prefixes.values(), file)
        return ((name, functools.partial(finish, name)) for name in prefixes)

    def missing(self, name: str) -> FormatError:
        """Makes the error for an array that should be in the store and is not."""
        return FormatError(self._path, f"the array {quoted([name])} is missing", WHOLE_FOLDER)

    def _prefix(self, name: str) -> str:
        """Returns the prefix of an array's keys in the store."""
        key = name if self._ocdbt else checked_relative(name, self._path)
        return key and key.encode(errors="backslashreplace").decode().removesuffix("/") + "/"


_Reads = dict[str, Callable[[], bytes | bytearray | None]]
"""For each array's prefix, a function that returns its metadata, or None if it has none."""


class _Disk:
    """A store that TensorStore reads by itself, and snapshots that show if it is rewritten."""

    def __init__(self, folder: Location, ocdbt: bool) -> None:
        self._root = os.path.join(os.path.realpath(folder.path), "")
        self._snapshots: dict[str, Snapshot] = {}
        spec: dict[str, Any] = {"driver": "file", "path": self._root}
        self._manifest = Snapshot(os.path.join(self._root, _MANIFEST)) if ocdbt else None
        if ocdbt:  # Without a cache, each read would decode the database's index again.
            spec = {"driver": "ocdbt", "base": spec, "cache_pool": {"total_bytes_limit": 1 << 27}}
        self._kvstore = ts.KvStore.open(spec).result()

    def start_reads(self, prefixes: Collection[str], file: str) -> _Reads:
        def value(read: Any) -> bytes | None:
            found = read.result()
            return found.value if found.state == "value" else None

        self._snapshots |= {x: self._manifest or Snapshot(self._root + x) for x in prefixes}
        with ts.Batch() as batch:
            reads = {x: self._kvstore.read(x + file, batch=batch) for x in prefixes}
        return {prefix: functools.partial(value, read) for prefix, read in reads.items()}

    def leaf(self, stored: StoredArray) -> Leaf:
        snapshot = self._snapshots[stored.prefix]
        return LocalArray(stored, self._kvstore, snapshot, ocdbt=snapshot is self._manifest)


class _Server:
    """A store whose values we download. It is a database if it has a `manifest`."""

    def __init__(self, folder: Location, manifest: bytes | None) -> None:
        self._values = served.Database(folder, manifest) if manifest else served.Rewritable(folder)

    def start_reads(self, prefixes: Collection[str], file: str) -> _Reads:
        return dict(concurrently(lambda x: self._values.read(x + file), prefixes, remote=True))

    def leaf(self, stored: StoredArray) -> Leaf:
        return ServedArray(stored, self._values)


def _read_manifest(manifest: Location) -> bytes:
    """Reads and checks an OCDBT manifest. TensorStore would blame its damage on each array."""
    try:
        data = manifest.read_bytes()
    except MissingPathError:
        cause = "the file is missing, so the save or the copy did not finish"
        raise FormatError(manifest.path, cause, WHOLE_FOLDER) from None
    if not data.startswith(_MANIFEST_MAGIC):
        error = unreadable.wrong_content(manifest.path, data[:512])
        raise error or damage.corrupt(manifest.path, "it does not start as a manifest does")
    if len(data) < (size := max(12, int.from_bytes(data[4:12], "little"))):
        raise damage.truncated(manifest.path, len(data), size)
    return data
