"""Fetches the chunks of zarr arrays from a server, with the same client as any other file.

TensorStore has clients of its own. But they take a chunk over one connection however large it is,
and know nothing of fsspec's credentials, of redirects or of the Hugging Face cache.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

import tensorstore as ts

from paramtree._core.errors import MissingPathError
from paramtree._formats.context import beside_the_path
from paramtree._storage import damage
from paramtree._storage.blobs import Blob
from paramtree._storage.concurrency import concurrently
from paramtree._storage.downloads import PlannedFile, Range
from paramtree._storage.location import Location, checked_relative
from paramtree._storage.remote.client import changed

_RECORD = "_CHECKPOINT_METADATA"
_COMPARED_BYTES = 1 << 12


class _File:
    """A file whose reads can be planned before it is opened, and so before its size is known."""

    def __init__(self, opener: Callable[[], Blob]) -> None:
        self.source = PlannedFile(self._download)
        self._opener, self._lock = opener, threading.Lock()
        self._blob: Blob | None = None
        self.downloaded_at = math.inf

    def open(self) -> Blob:
        with self._lock:
            self._blob = self._blob or self._opener()
            return self._blob

    def read(self, offset: int, count: int) -> bytearray:
        self.open().require(offset + count)
        data = bytearray(count)
        self.source.fill(offset, memoryview(data))
        return data

    def _download(self, offset: int, buffer: memoryview) -> None:
        blob = self.open()
        if offset < blob.size:
            blob.read_into(offset, buffer[: blob.size - offset])
        self.downloaded_at = time.monotonic()


class Folder:
    """Values that each have a file, named by their key."""

    version: str | None = None
    """Text that differs whenever a value does. Only a request for each file could give it here."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._files: dict[str, _File] = {}

    def ranges(self, key: str, most: int) -> Iterable[Range]:
        """Lists what `read` will fetch, for a value that should be at most `most` bytes."""
        return [Range(self._file(key).source, 0, most)]

    def read(self, key: str) -> bytes | bytearray | None:
        """Returns a value, or None if there is none."""
        try:
            file = self._file(key)
            return file.read(0, file.open().size)
        except MissingPathError:
            return None
        finally:
            self._files.pop(key, None)  # An open file keeps its first bytes.

    def _file(self, name: str) -> _File:
        location = self._folder / checked_relative(name, self._folder.path)
        return self._files.setdefault(name, _File(location.open))


class _Witness(NamedTuple):
    """A file as it was when it was opened."""

    file: Location
    version: tuple[int, str | None]
    head: bytes
    """Its first bytes, since a server may give only a time in seconds as a version, or none."""

    def require_unchanged(self) -> None:
        with contextlib.suppress(MissingPathError):
            blob = self.file.open()
            is_same = (blob.size, blob.version) == self.version
            if is_same and blob.read(0, len(self.head)) == self.head:
                return
        raise changed(self.file.path)


class Rewritable(Folder):
    """Plain zarr, in which a later save gives other values to the same keys.

    Once open, a file is read in one version. To show that all are of one save, a value is returned
    only after a later look at some *witnesses*: Orbax's record of the save (or else an array's
    metadata), the first chunk that was read, and the latest. Downloads run ahead of reads, so one
    look serves many.
    """

    def __init__(self, folder: Location) -> None:
        super().__init__(folder)
        self._lock, self._looked_at = threading.Lock(), -math.inf
        self._witnesses: dict[str, _Witness] = {}
        with beside_the_path():
            record = (folder if _RECORD in folder.entries() else folder.parent) / _RECORD
            blob = record.open()
            self._witnesses["record"] = _Witness(record, (blob.size, blob.version), blob.head())

    def read(self, key: str) -> bytes | bytearray | None:
        chunk = self._file(key)
        value, file = super().read(key), self._folder / key
        with self._lock:
            # Also for a chunk that is gone, which must not pass for one of zeros.
            if self._looked_at <= chunk.downloaded_at:
                now, witnesses = time.monotonic(), set(self._witnesses.values())
                for _, outcome in concurrently(_Witness.require_unchanged, witnesses, remote=True):
                    outcome()
                self._looked_at = now
            if value is not None:
                blob = chunk.open()
                seen = _Witness(file, (blob.size, blob.version), bytes(value[:_COMPARED_BYTES]))
                if file.name in (".zarray", "zarr.json"):
                    self._witnesses.setdefault("record", seen)
                else:
                    self._witnesses.setdefault("first chunk", seen)
                    self._witnesses["latest chunk"] = seen
        return value


class _Reference(NamedTuple):
    """Where a value or a node is, from TensorStore's `kind:folder:file:offset:size`."""

    file: str
    offset: int
    size: int

    @classmethod
    def parse(cls, text: str) -> "_Reference":
        _, folder, file, offset, size = text.split(":")
        return cls(unquote(folder + file), int(offset), int(size))


class Database(Folder):
    """The values of an OCDBT database, which lie in its index or side by side in its data files."""

    def __init__(self, folder: Location, manifest: bytes) -> None:
        super().__init__(folder)
        self._index: dict[bytes, bytes | _Reference] = {}
        # Where a store cannot replace a file in one step, the latest manifest has a number.
        numbered = [name for name in folder.entries() if name.startswith("manifest.0")]
        files = {name: (folder / name).read_bytes() for name in numbered}
        described = _decode({"manifest.ocdbt": manifest, **files})
        self.version = repr((folder.path, described))
        for latest in described["versions"][-1:]:
            if "location" in latest["root"]:
                self._add_tree(latest["root"]["location"], latest["root_height"])

    def ranges(self, key: str, most: int) -> Iterable[Range]:
        at = self._index.get(key.encode())
        if isinstance(at, _Reference):
            yield Range(self._file(at.file).source, at.offset, at.offset + min(at.size, most))

    def read(self, key: str) -> bytes | bytearray | None:
        at = self._index.get(key.encode())
        return self._file(at.file).read(at.offset, at.size) if isinstance(at, _Reference) else at

    def _add_tree(self, root: str, height: int) -> None:
        """Adds the entries of a B-tree to the index, reading each level's nodes at once."""
        level = [(b"", root)]
        for _ in range(height + 1):
            nodes, level = concurrently(lambda x: self._node(x[1]), level, remote=True), []
            for (prefix, _), entries in nodes:
                for entry in entries():
                    if "location" in entry:
                        level.append((prefix + entry["subtree_common_prefix"], entry["location"]))
                    elif "inline_value" in entry:
                        self._index[prefix + entry["key"]] = entry["inline_value"]
                    else:
                        at = _Reference.parse(entry["indirect_value"])
                        self._index[prefix + entry["key"]] = at

    def _node(self, location: str) -> Any:
        at = _Reference.parse(location)
        damage.METADATA_LIMIT.check(at.size, self._folder.path)
        alone = f"{location.rsplit(':', 2)[0]}:0:{at.size}"
        return _decode({at.file: self._file(at.file).read(at.offset, at.size)}, alone)["entries"]


def in_memory(values: dict[str, Any]) -> Any:
    """Returns a TensorStore key-value store that holds copies of some values."""
    store = ts.KvStore.open("memory://").result()
    for key, value in values.items():
        if value is not None:
            store.write(key, value).result()
    return store


def _decode(files: dict[str, Any], node: str | None = None) -> Any:
    """Has TensorStore check and decode an OCDBT node, or else the manifest."""
    return ts.ocdbt.dump(in_memory(files), node).result()
