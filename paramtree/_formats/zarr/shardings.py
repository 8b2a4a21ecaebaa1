"""Reads how Orbax says its arrays were sharded when they were saved, without importing JAX."""

import base64
import contextlib
import functools
import json
import math
from typing import NamedTuple

from paramtree._core.errors import FormatError
from paramtree._core.leaves.regions import Shape
from paramtree._formats.metadata import read_json
from paramtree._storage.location import Location


class RecordedSharding(NamedTuple):
    """How an array was split over a mesh when it was saved."""

    spec: tuple[str | tuple[str, ...] | None, ...]
    num_devices: int
    parts: Shape
    """Into how many pieces each axis of `spec` is cut."""


class Shardings:
    """The file `_sharding` of a folder, which is read when a sharding is first asked for.

    No value depends on it, so if it is missing or damaged, there are just no shardings to show.
    """

    def __init__(self, folder: Location) -> None:
        self._file = folder / "_sharding" if "_sharding" in folder.entries() else None

    def of(self, name: str) -> RecordedSharding | None:
        """Returns the sharding of the array that is stored under `name`, if it had a mesh."""
        key = base64.urlsafe_b64encode(name.encode(errors="backslashreplace")).decode()
        text = self._texts.get(key, self._texts.get(name))  # Early versions did not encode it.
        return _parse(text) if isinstance(text, str) else None

    @functools.cached_property
    def _texts(self) -> dict[str, object]:
        with contextlib.suppress(FormatError):
            return read_json(self._file) if self._file else {}
        return {}


@functools.lru_cache(maxsize=64)  # Most arrays share a few, and each lists every device.
def _parse(text: str) -> RecordedSharding | None:
    try:
        fields = json.loads(text)
        mesh = dict(zip(fields["axis_names"], map(int, fields["shape"]), strict=True))
        spec = tuple(tuple(x) if isinstance(x, list) else x for x in fields["partition_spec"])
        groups = [(axes,) if isinstance(axes, str) else axes or () for axes in spec]
        parts = tuple(max(1, math.prod(mesh[axis] for axis in axes)) for axes in groups)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    return RecordedSharding(spec, math.prod(mesh.values()), parts)
