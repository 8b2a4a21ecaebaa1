"""Lists the arrays of an HDF5 file, through h5py.

h5py only says where a contiguous array lies, which is then read as that of any other format, from
many threads. It reads a chunked or compressed one by itself.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from paramtree._core.errors import FormatError, ParamtreeError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._core.names.names import quoted
from paramtree._formats import limits, numpy_types, unreadable
from paramtree._formats.context import ReadContext
from paramtree._formats.leaves import StoredLeaf
from paramtree._storage import damage
from paramtree._storage.blobs import Blob, BlobFile


class Contents(NamedTuple):
    """What one or several files hold, by path. The root group's path is empty."""

    values: dict[str, Leaf | str]
    groups: dict[str, dict[str, list[str]]]
    """Each group's attributes that are text, as lists."""


def add_contents(blob: Blob, contents: Contents, context: ReadContext) -> None:
    """Lists a file into `contents`. Nothing that it points to in another file is followed."""
    with _translating_errors(blob.path):
        file = h5py.File(BlobFile(blob), "r")
        links: list[tuple[str, Any]] = [("", h5py.HardLink())]
        file.visititems_links(lambda path, link: links.append((path, link)))
        limits.LEAVES.check(len(links), blob.path)
        for path, link in links:
            if isinstance(link, h5py.ExternalLink):
                raise _elsewhere(blob.path, path)
            if isinstance(link, h5py.SoftLink):  # Another name for something that is listed.
                continue
            node = file[path or "/"]
            if isinstance(node, h5py.Group):
                contents.groups.setdefault(path, {}).update(_texts(node))
            elif isinstance(node, h5py.Dataset) and node.shape is not None:
                with context.skipping_unsupported():
                    contents.values[path] = _value(node, blob, path)


def _texts(group: Any) -> Iterator[tuple[str, list[str]]]:
    for name in group.attrs:
        if h5py.check_string_dtype(group.attrs.get_id(name).dtype):
            yield name, [_text(item) for item in np.ravel(group.attrs[name]).tolist()]


def _text(item: object) -> str:
    return item.decode(errors="replace") if isinstance(item, bytes) else str(item)


def _value(dataset: Any, blob: Blob, path: str) -> Leaf | str:
    """Returns the leaf for a dataset, or its text."""
    if dataset.is_virtual or dataset.external:
        raise _elsewhere(blob.path, path)
    if h5py.check_string_dtype(dataset.dtype):
        damage.METADATA_LIMIT.check(dataset.nbytes, blob.path)
        return "\n".join(map(_text, np.ravel(dataset[()]).tolist()))
    descr = dataset.dtype.descr if dataset.dtype.names else dataset.dtype.str
    dtype = numpy_types.dtype_name(descr, blob.path, quoted([path]))
    shape = limits.checked_shape(dataset.shape, dtype, blob.path)
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
    if offset is None or dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True):
        _require_filters(dataset, blob.path, path)
        return _Decoded(dataset, dtype, blob.path)
    leaf = StoredLeaf(blob, offset, shape, dtype, big_endian=descr[0] == ">")
    if leaf.nbytes != dataset.id.get_storage_size():
        raise damage.corrupt(blob.path, f"the size of {quoted([path])} does not fit its shape")
    return leaf


def _require_filters(dataset: Any, file: str, path: str) -> None:
    """Raises if h5py lacks an array's compression, which would otherwise look like damage."""
    options = dataset.id.get_create_plist()
    for code, *_ in map(options.get_filter, range(options.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            cause = f"{quoted([path])} is compressed by HDF5's filter {code}, which h5py lacks"
            fix = "Run `pip install hdf5plugin`, and import it before you open the file"
            raise unreadable.UnsupportedError(file, cause, fix)


class _Decoded(Leaf):
    """An array that h5py reads, as its bytes in the file are not simply its values."""

    def __init__(self, dataset: Any, dtype_name: str, path: str) -> None:
        super().__init__(dataset.shape, dtype_name)
        self._dataset, self._path, self.grain = dataset, path, dataset.chunks

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        with _translating_errors(self._path):
            values = np.asarray(self._dataset[region])
        native = values.astype(values.dtype.newbyteorder("="), copy=False)
        return native.view(dtypes.CARRIERS[self.dtype_name])


def _elsewhere(file: str, path: str) -> FormatError:
    cause = f"{quoted([path])} points to another file, which paramtree does not follow"
    return FormatError(file, cause, "If you trust it, copy the arrays into one file with h5py")


@contextlib.contextmanager
def _translating_errors(path: str) -> Iterator[None]:
    try:
        yield
    except ParamtreeError:
        raise
    except Exception as error:  # h5py raises whatever the damage happens to cause.
        cause = f"the file is truncated or damaged: h5py says {str(error)[:200]!r}"
        raise FormatError(path, cause, damage.AGAIN) from None
