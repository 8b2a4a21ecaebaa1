"""Reads zarr arrays through TensorStore, which is how Orbax and big_vision store them."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorstore as ts

from paramtree._core import dtypes, regions
from paramtree._core.dtypes import Array
from paramtree._core.errors import (
    AccessError,
    FormatError,
    MissingPathError,
    ParamtreeError,
    printable,
)
from paramtree._core.leaf import Leaf
from paramtree._core.names import quoted
from paramtree._core.regions import Region, Shape
from paramtree._core.units import scaled
from paramtree._core.urls import without_secrets
from paramtree._formats import limits, numpy_types, unreadable
from paramtree._formats.context import digest
from paramtree._formats.leaves import allocate
from paramtree._formats.metadata import parse_object
from paramtree._storage import damage
from paramtree._storage.local import Snapshot
from paramtree._storage.location import Location, checked_relative

_MANIFEST_MAGIC = b"\x0c\xdb\x3a\x2a"
_WHOLE_FOLDER = "Copy the whole directory again, or use another step"
_DENIED = ("PERMISSION_DENIED", "UNAUTHENTICATED")
_FAILED = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "RESOURCE_EXHAUSTED")
_TIMEOUT_SECONDS, _SLOWEST_BYTES_A_SECOND = 300, 50_000
_RETRIES = {"max_retries": 4, "initial_delay": "0.2s", "max_delay": "4s"}


class Store:
    """The arrays under one directory: each in a folder of its own, or all in an OCDBT database.

    `complete` says that even chunks of zeros were written, so that a missing chunk is damage.
    """

    def __init__(self, folder: Location, *, ocdbt: bool = False, complete: bool = False) -> None:
        """`complete` promises that even chunks of zeros were written."""
        self.path, self.complete, self._ocdbt = folder.path, complete, ocdbt
        self._remote = folder.remote
        self.context = ts.Context(
            {f"{driver}_request_retries": _RETRIES for driver in ("gcs", "s3", "http")}
        )
        spec = {"driver": "ocdbt", "base": folder.kvstore()} if ocdbt else folder.kvstore()
        self._root = None if folder.remote else folder.kvstore()["path"]
        self._manifest = self._snapshot("manifest.ocdbt") if ocdbt else None
        if ocdbt:
            _require_manifest(folder / "manifest.ocdbt")
            # Without a cache, each read would decode the database's index again.
            spec["cache_pool"] = {"total_bytes_limit": 1 << 27}
        with self.translating_errors("its arrays"):
            self.kvstore = ts.KvStore.open(spec, context=self.context).result()

    def open(
        self, names: Iterable[str], zarr3: bool = False
    ) -> Iterator[tuple[str, Callable[[], Leaf | None]]]:
        """Starts reading the metadata of the named arrays, all in one batch.

        Yields each name with a function that returns its leaf, or None if there is no such array.
        """
        file = "zarr.json" if zarr3 else ".zarray"
        specs: dict[bytes, _ArraySpec] = {}  # Repeated layers have the same metadata.

        def finish(name: str, pending: Any) -> Leaf | None:
            with self.translating_errors(quoted([name])):
                found = pending.result(self.timeout(0))
            if found.state != "value":
                return None
            if (text := found.value) not in specs:
                specs[text] = _parse_spec(text, zarr3, f"{self.path}/{name}/{file}")
            return _ZarrLeaf(self, name, specs[text], snapshots[name])

        snapshots = {name: self._manifest or self._snapshot(self.prefix(name)) for name in names}

        with self.translating_errors("its arrays"), ts.Batch() as batch:
            reads = {
                name: self.kvstore.read(self.prefix(name) + file, batch=batch) for name in snapshots
            }
        return ((name, functools.partial(finish, name, read)) for name, read in reads.items())

    def _snapshot(self, key: str) -> Snapshot | None:
        return Snapshot(self._root + key) if self._root else None

    def require_unchanged(self, snapshot: Snapshot | None, keys: Iterable[str]) -> None:
        """Raises if the files that hold some keys are not as they were when they were opened."""
        if snapshot:
            # A database never rewrites its other files.
            for key in ["manifest.ocdbt"] if self._ocdbt else keys:
                snapshot.require_unchanged(f"{self._root}{key}")

    def prefix(self, name: str) -> str:
        """Returns the prefix of an array's keys in the store."""
        key = name if self._ocdbt else checked_relative(name, self.path)
        return key and key.encode(errors="backslashreplace").decode().removesuffix("/") + "/"

    def timeout(self, size: int) -> float | None:
        """Returns the seconds to wait for `size` bytes. TensorStore alone would wait forever."""
        return _TIMEOUT_SECONDS + size / _SLOWEST_BYTES_A_SECOND if self._remote else None

    def missing(self, name: str) -> FormatError:
        """Makes the error for an array that should be in the store and is not."""
        return FormatError(self.path, f"the array {quoted([name])} is missing", _WHOLE_FOLDER)

    @contextlib.contextmanager
    def translating_errors(self, what: str) -> Iterator[None]:
        """Turns TensorStore's errors in its block into ours. `what` names what is being read."""
        try:
            yield
        except (ValueError, IndexError, OverflowError, RuntimeError, TimeoutError) as error:
            raise self._failure(error, what) from None

    def _failure(self, error: Exception, what: str) -> ParamtreeError:
        """Tells damage from failed access by the status code in the text of TensorStore's error."""
        text = re.sub(r"(?s) \[(source locations|tensorstore_spec|\w+=).*", "", str(error))
        code, last = text.partition(":")[0], without_secrets(text.rpartition(": ")[2])[:200]
        if code in _DENIED:
            fix = "Check your permissions and credentials"
            return AccessError(printable(f"{self.path}: reading {what} is not allowed. {fix}."))
        if self._remote and re.search("ignored by server|Malformed StorageGeneration", last):
            fix = "The server cannot serve its parts, so download the directory first"
            return AccessError(printable(f"{self.path}: reading {what} failed ({last}). {fix}."))
        if code in _FAILED or isinstance(error, TimeoutError):
            message = f"{self.path}: reading {what} failed ({last}). Try again."
            return AccessError(printable(message))
        if code == "NOT_FOUND":
            cause = f"a chunk or a data file of {what} is missing"
        else:
            cause = f"the data of {what} is truncated, damaged or missing ({last})"
        return FormatError(self.path, cause, _WHOLE_FOLDER)


def _require_manifest(manifest: Location) -> None:
    """Checks an OCDBT manifest. TensorStore would blame its damage on each array in turn."""
    try:
        data = manifest.read_bytes()
    except MissingPathError:
        cause = "the file is missing, so the save or the copy did not finish"
        raise FormatError(manifest.path, cause, _WHOLE_FOLDER) from None
    if not data.startswith(_MANIFEST_MAGIC):
        error = unreadable.wrong_content(manifest.path, data[:512])
        raise error or damage.corrupt(manifest.path, "it does not start as a manifest does")
    if len(data) < (size := max(12, int.from_bytes(data[4:12], "little"))):
        raise damage.truncated(manifest.path, len(data), size)


class _ArraySpec(NamedTuple):
    """An array's zarr metadata, with the fields that we use taken out and checked."""

    metadata: dict[str, Any]
    driver: str
    dtype: str
    shape: Shape
    chunk: Shape
    """The smallest piece that can be decoded."""
    stored_chunk: Shape
    """The piece under one key, which in zarr 3 may be a shard of several chunks."""

    def chunks(self, region: Region) -> Iterator[tuple[str, Region]]:
        """Yields the key of each stored chunk that a region touches, with the part in it."""
        axes = [
            [
                (str(at), slice(max(axis.start, at * n), min(axis.stop, (at + 1) * n)))
                for at in range(axis.start // n, -(-axis.stop // n))
            ]
            for axis, n in zip(region, self.stored_chunk, strict=True)
        ]
        start, separator = self._key_format()
        for cell in itertools.product(*axes):
            key = separator.join([*start, *(index for index, _ in cell)]) or "0"
            yield key, tuple(part for _, part in cell)

    def _key_format(self) -> tuple[list[str], str]:
        """Returns what comes before the indices in a chunk's key, and what separates them."""
        given, encoding = self.metadata, self.metadata.get("chunk_key_encoding")
        start = ["c"] if self.driver == "zarr3" else []
        match encoding:
            case {"name": "v2"}:
                start = []
        match encoding:
            case {"configuration": {"separator": str(separator)}}:
                return start, separator
        return start, "/" if start or given.get("dimension_separator") == "/" else "."


def _parse_spec(text: bytes, zarr3: bool, path: str) -> _ArraySpec:
    metadata = parse_object(text, path)
    dtype = numpy_types.dtype_name(
        metadata.get("data_type" if zarr3 else "dtype"), path, "an array"
    )
    shape = limits.checked_shape(metadata.get("shape"), dtype, path)
    chunk, stored = (limits.checked_shape(x, dtype, path) for x in _chunk_shapes(metadata))
    if not len(chunk) == len(stored) == len(shape) or 0 in chunk + stored:
        raise damage.corrupt(path, "the array's chunks do not fit its shape")
    return _ArraySpec(metadata, "zarr3" if zarr3 else "zarr", dtype, shape, chunk, stored)


class _ZarrLeaf(Leaf):
    """A zarr array, which TensorStore opens when it is first read."""

    def __init__(
        self, store: Store, name: str, spec: _ArraySpec, snapshot: Snapshot | None
    ) -> None:
        super().__init__(spec.shape, spec.dtype)
        self._snapshot, self.stamp = snapshot, digest(snapshot.version, name) if snapshot else None
        self._store, self._name, self._spec, self.grain = store, name, spec, spec.chunk
        self._chunk_bytes = math.prod(spec.chunk) * self.itemsize

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        out = allocate(regions.extent(region), dtypes.CARRIERS[self.dtype_name], scratch)
        timeout = self._store.timeout(out.nbytes + self._chunk_bytes)
        try:
            with self._store.translating_errors(quoted([self._name])):
                target = ts.array(dtypes.from_carrier(out, self.dtype_name), copy=False, write=True)
                target.write(self._array[region].translate_to[0]).result(timeout)
        finally:
            keys = (self._store.prefix(self._name) + key for key, _ in self._spec.chunks(region))
            self._store.require_unchanged(self._snapshot, keys)
        if self.dtype_name in ("int2", "int4"):  # TensorStore extends the sign; ml_dtypes does not.
            out &= (1 << int(self.dtype_name[-1])) - 1
        return out

    @functools.cached_property
    def _array(self) -> Any:
        try:  # TensorStore would abort the process instead. Untouched memory costs nothing.
            np.empty(self._chunk_bytes, np.uint8)
        except MemoryError:
            size = scaled(self._chunk_bytes, "B")
            cause = f"a chunk of {quoted([self._name])} takes {size}, more than fits in memory"
            fix = "If it is not that large, its metadata is damaged; if it is, use a larger machine"
            raise FormatError(self._store.path, cause, fix) from None
        # With no fill value, TensorStore writes every chunk, so one that is absent was lost.
        complete = self._store.complete or self._spec.metadata.get("fill_value") is None
        spec = {
            "driver": self._spec.driver,
            "metadata": self._spec.metadata,
            "fill_missing_data_reads": not complete,
        }
        kvstore, context = self._store.kvstore + self._store.prefix(self._name), self._store.context
        return ts.open(
            spec, kvstore=kvstore, context=context, read=True, open=True, assume_metadata=True
        ).result()


def _chunk_shapes(metadata: dict[str, Any]) -> tuple[object, object]:
    """Returns the shapes of the piece that can be decoded, and of the piece that is stored."""
    stored = metadata.get("chunks")
    match metadata:
        case {"chunk_grid": {"configuration": {"chunk_shape": shape}}}:
            stored = shape
    match metadata:
        case {"codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": shape}}]}:
            return shape, stored
    return stored, stored
