"""The leaves for zarr arrays, on a disk and on a server, and their errors."""

import abc
import contextlib
import functools
import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorstore as ts

from paramtree._core.errors import (
    AccessError,
    FormatError,
    MissingPathError,
    ParamtreeError,
    printable,
)
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._core.names.names import quoted
from paramtree._core.units import scaled
from paramtree._formats.context import digest
from paramtree._formats.leaves import allocate, fetching
from paramtree._formats.zarr import served
from paramtree._formats.zarr.spec import ArraySpec
from paramtree._storage.downloads import Range
from paramtree._storage.local import Snapshot

WHOLE_FOLDER = "Copy the whole directory again, or use another step"
_DENIED = ("PERMISSION_DENIED", "UNAUTHENTICATED")
_FAILED = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "RESOURCE_EXHAUSTED")
_LARGEST_PLANNED_CHUNK = 1 << 34


class StoredArray(NamedTuple):
    """One array of a store. Its keys start with `prefix`."""

    folder: str
    name: str
    prefix: str
    spec: ArraySpec
    complete: bool
    """Whether even chunks of zeros were written, so that a missing chunk is damage."""


class _ZarrLeaf(Leaf):
    """A zarr array. `version` is that of the files that hold it."""

    def __init__(self, stored: StoredArray, version: str | None) -> None:
        super().__init__(stored.spec.shape, stored.spec.dtype)
        self._stored, self.grain = stored, stored.spec.chunk
        self.stamp = version and digest(version, stored.name)

    @abc.abstractmethod
    def _decode(self, region: Region, out: Array) -> None:
        """Reads a region into `out`, which has the leaf's own dtype."""

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        out = allocate(regions.extent(region), dtypes.CARRIERS[self.dtype_name], scratch)
        with translating_errors(self._stored.folder, quoted([self._stored.name])):
            self._decode(region, dtypes.from_carrier(out, self.dtype_name))
        if self.dtype_name in ("int2", "int4"):  # TensorStore extends the sign; ml_dtypes does not.
            out &= (1 << int(self.dtype_name[-1])) - 1
        return out

    def _open(self, kvstore: Any) -> Any:
        """Opens the array in TensorStore, given the store that has its chunks."""
        folder, name, _, spec, complete = self._stored
        try:  # TensorStore would abort the process instead. Untouched memory costs nothing.
            size = math.prod(spec.chunk) * self.itemsize
            np.empty(size, np.uint8)
        except MemoryError:
            cause = (
                f"a chunk of {quoted([name])} takes {scaled(size, 'B')}, more than fits in memory"
            )
            fix = "If it is not that large, its metadata is damaged; if it is, use a larger machine"
            raise FormatError(folder, cause, fix) from None
        # With no fill value, TensorStore writes every chunk, so one that is absent was lost.
        may_lack = not complete and spec.metadata.get("fill_value") is not None
        options = {"metadata": spec.metadata, "fill_missing_data_reads": may_lack}
        return ts.open(
            {"driver": spec.driver, **options},
            kvstore=kvstore,
            read=True,
            open=True,
            assume_metadata=True,
        ).result()


def _copy(array: Any, region: Region, out: Array) -> None:
    ts.array(out, copy=False, write=True).write(array[region].translate_to[0]).result()


class LocalArray(_ZarrLeaf):
    """An array on a disk, whose files TensorStore reads by itself.

    `snapshot` is of the array's own folder, or else of its database's manifest. A database never
    rewrites its other files.
    """

    def __init__(self, stored: StoredArray, kvstore: Any, snapshot: Snapshot, ocdbt: bool) -> None:
        super().__init__(stored, snapshot.version)
        self._kvstore, self._snapshot, self._ocdbt = kvstore, snapshot, ocdbt

    def _decode(self, region: Region, out: Array) -> None:
        try:
            _copy(self._array, region, out)
        finally:
            keys = [""] if self._ocdbt else dict(self._stored.spec.chunks(region))
            for key in keys:
                self._snapshot.require_unchanged(os.path.join(self._snapshot.path, key))

    @functools.cached_property
    def _array(self) -> Any:
        return self._open(self._kvstore + self._stored.prefix)


class ServedArray(_ZarrLeaf):
    """An array on a server. Each chunk is downloaded, and then decoded in memory."""

    remote = True

    def __init__(self, stored: StoredArray, values: served.Folder) -> None:
        super().__init__(stored, values.version)
        self._values, self.grain = values, stored.spec.stored_chunk

    def ranges(self, region: Region) -> Iterable[Range]:
        size = math.prod(self._stored.spec.stored_chunk) * self.itemsize
        most = min(
            size + size // 64 + 1024, _LARGEST_PLANNED_CHUNK
        )  # Compression can add a little.
        for key, _ in self._stored.spec.chunks(region):
            yield from self._values.ranges(self._stored.prefix + key, most)

    def _decode(self, region: Region, out: Array) -> None:
        with fetching(self, region):
            for key, part in self._stored.spec.chunks(region):
                kvstore = served.in_memory({key: self._values.read(self._stored.prefix + key)})
                _copy(self._open(kvstore), part, regions.part(out, regions.relative(part, region)))


@contextlib.contextmanager
def translating_errors(folder: str, what: str) -> Iterator[None]:
    """Turns TensorStore's errors into ours. `what` names the part of `folder` that is read."""
    try:
        yield
    except MissingPathError:
        raise _lost_file(folder, what) from None
    except (ValueError, IndexError, OverflowError, RuntimeError) as error:
        raise _failure(error, folder, what) from None


def _failure(error: Exception, folder: str, what: str) -> ParamtreeError:
    """Tells damage from failed access by the status code in the text of TensorStore's error."""
    text = re.sub(r"(?s) \[(source locations|tensorstore_spec|\w+=).*", "", str(error))
    code, last = text.partition(":")[0], text.rpartition(": ")[2][:200]
    if code in _DENIED:
        fix = "Check your permissions and credentials"
        return AccessError(printable(f"{folder}: reading {what} is not allowed. {fix}."))
    if code in _FAILED:
        return AccessError(printable(f"{folder}: reading {what} failed ({last}). Try again."))
    if code == "NOT_FOUND":
        return _lost_file(folder, what)
    cause = f"the data of {what} is truncated, damaged or missing ({last})"
    return FormatError(folder, cause, WHOLE_FOLDER)


def _lost_file(folder: str, what: str) -> FormatError:
    return FormatError(folder, f"a chunk or a data file of {what} is missing", WHOLE_FOLDER)
