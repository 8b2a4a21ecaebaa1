"""Fills in trees whose arrays are stored apart, in zarr, as by Orbax, T5X and Flax's own saver."""

import base64
import contextlib
import dataclasses
import functools
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from paramtree._core.errors import FormatError
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.nesting import ends
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import quoted
from paramtree._formats.context import ReadContext
from paramtree._formats.metadata import read_json
from paramtree._numerics.packing import Reinterpreted
from paramtree._storage.location import Location

_PREFIXES = ("PLACEHOLDER://", "//GDAPlaceholder:")


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Stands in a tree for the array or string that is stored under `name`."""

    name: str
    foreign_type: str | None = None
    """The value's type, if a handler other than Orbax's saved it, and so zarr may not have it."""
    bfloat16_as_bits: bool = False
    """Whether uint16 stands for bfloat16, as in T5X from before zarr had that dtype."""


class PartialList(dict[str, Any]):
    """A list that is being built, as a dict from each index's text to its item."""


def mark(node: Any) -> Any:
    """Replaces the references to stored arrays in a msgpack file's tree with placeholders."""
    match node:
        case str() if node.startswith(_PREFIXES):
            return Placeholder(node.partition(":")[2].removeprefix("//"))
        # T5X, and Orbax's first releases, put TensorStore's spec in the tree.
        case {"driver": "zarr", "kvstore": _, "path": str(name)} if name:  # The older form.
            return Placeholder(name.rstrip("/"), bfloat16_as_bits=True)
        case {"driver": "zarr", "kvstore": {"path": str(name)} | str(name)}:
            return Placeholder(name.rstrip("/"))
        case dict():
            return {key: mark(child) for key, child in node.items()}
        case list() | tuple():
            return type(node)(map(mark, node))
    return node


def find(tree: Any) -> Iterator[tuple[str, Placeholder]]:
    """Yields each placeholder in a tree, with the name of the leaf that it stands for."""
    for (_, *keys), end in ends([tree]):  # The root itself may be an end.
        if isinstance(end, Placeholder):
            yield "/".join(map(str, keys)), end


def resolve(tree: Any, folder: Location, options: Mapping[str, Any], context: ReadContext) -> Any:
    """Replaces a tree's placeholders with the leaves and strings that are stored in `folder`.

    `options` are the top-level fields of Orbax's `_METADATA`, which say how they are stored.
    """
    found = list(find(tree))
    _report_clashes(found, folder, context)
    entries = folder.entries()
    strings = read_json(folder / "_strings.json") if "_strings.json" in entries else {}
    values: dict[str, Leaf | str] = {name: str(text) for name, text in strings.items()}
    arrays = [(name, placeholder) for name, placeholder in found if placeholder.name not in values]
    if arrays:
        with context.tolerating_damage():
            values.update(_open_arrays(arrays, folder, options, context))
    return _fill(tree, values)


def _open_arrays(
    arrays: list[tuple[str, Placeholder]],
    folder: Location,
    options: Mapping[str, Any],
    context: ReadContext,
) -> dict[str, Leaf | str]:
    """Opens the zarr array of each placeholder, and returns them by their stored names."""
    from paramtree._formats.zarr.store import Store

    in_database = {"manifest.ocdbt", "ocdbt.process_0"} & folder.entries().keys()
    store = Store(
        folder,
        ocdbt=bool(in_database or options.get("use_ocdbt")),
        complete=bool(options.get("store_array_data_equal_to_fill_value")),
    )
    impls, shardings = _key_impls(folder, context), _Shardings(folder)
    results = dict(store.open({x.name for _, x in arrays}, bool(options.get("use_zarr3"))))
    values: dict[str, Leaf | str] = {}
    for name, placeholder in arrays:
        with context.tolerating_damage(name):
            leaf = results[placeholder.name]()
            if leaf is not None:
                leaf.key_impl, values[placeholder.name] = impls.get(placeholder.name), leaf
                leaf.find_sharding = functools.partial(shardings.of, placeholder.name)
                if placeholder.bfloat16_as_bits and leaf.dtype_name == "uint16":
                    values[placeholder.name] = Reinterpreted(leaf, "bfloat16")
            elif placeholder.foreign_type:
                what = f"{placeholder.foreign_type}, which only its own Orbax handler can read"
                cause = f"{quoted([name])} is {what}"
                context.report_part(folder.path, cause, "Restore it with Orbax")
                values[placeholder.name] = f"<{what}>"
            else:
                raise store.missing(placeholder.name)
    return values


def _report_clashes(
    found: list[tuple[str, Placeholder]], folder: Location, context: ReadContext
) -> None:
    """Reports leaves such as `a.b` and `a/b`, which were saved over each other under one name."""
    users = defaultdict(list)
    for name, placeholder in found:
        users[placeholder.name.removesuffix("/")].append(name)
    for storage, names in users.items():
        if len(names) > 1:
            cause = f"{quoted(names)} share the storage {quoted([storage])}, so only one was kept"
            fix = "Rename the key that has a dot, and save again"
            context.report(FormatError(folder.path, cause, fix), names[0])


def _key_impls(folder: Location, context: ReadContext) -> dict[str, str]:
    """Returns the name of the PRNG implementation for each array that holds typed keys."""
    impls = {}
    if "array_metadatas" in folder.entries():
        with context.tolerating_damage():
            file = folder / "array_metadatas" / "process_0"  # Each process lists every array.
            listed = read_json(file).get("array_metadatas") if file.entry_type() else None
            if not isinstance(listed, list):
                return {}
            for entry in listed:
                match entry:
                    case {
                        "array_metadata": {
                            "param_name": str(name),
                            "ext_metadata": {"random_key_impl": str(impl)},
                        }
                    }:
                        impls[name] = impl
    return impls


def _fill(node: Any, values: dict[str, Leaf | str]) -> Any:
    """Rebuilds a tree with `values` in place of its placeholders, and with real lists."""
    if isinstance(node, Placeholder):
        return values.get(node.name)
    if isinstance(node, PartialList) and all(str(index) in node for index in range(len(node))):
        return [_fill(node[str(index)], values) for index in range(len(node))]
    if isinstance(node, dict):
        return {key: _fill(child, values) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_fill(child, values) for child in node)
    return node


class RecordedSharding(NamedTuple):
    """How an array was split over a mesh when it was saved."""

    spec: tuple[str | tuple[str, ...] | None, ...]
    num_devices: int
    parts: Shape
    """Into how many pieces each axis of `spec` is cut."""


class _Shardings:
    """The file `_sharding` of a folder, which is read when a sharding is first asked for.

    No value depends on it, so if it is missing or damaged, there are just no shardings to show.
    """

    def __init__(self, folder: Location) -> None:
        self._file = folder / "_sharding" if "_sharding" in folder.entries() else None

    def of(self, name: str) -> RecordedSharding | None:
        """Returns the sharding of the array that is stored under `name`, if it had a mesh."""
        key = base64.urlsafe_b64encode(name.encode(errors="backslashreplace")).decode()
        text = self._texts.get(key, self._texts.get(name))  # Early versions did not encode it.
        return _parse_sharding(text) if isinstance(text, str) else None

    @functools.cached_property
    def _texts(self) -> dict[str, object]:
        with contextlib.suppress(FormatError):
            return read_json(self._file) if self._file else {}
        return {}


@functools.lru_cache(maxsize=64)  # Most arrays share a few, and each lists every device.
def _parse_sharding(text: str) -> RecordedSharding | None:
    try:
        fields = json.loads(text)
        mesh = dict(zip(fields["axis_names"], map(int, fields["shape"]), strict=True))
        spec = tuple(tuple(x) if isinstance(x, list) else x for x in fields["partition_spec"])
        groups = [(axes,) if isinstance(axes, str) else axes or () for axes in spec]
        parts = tuple(max(1, math.prod(mesh[axis] for axis in axes)) for axes in groups)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    return RecordedSharding(spec, math.prod(mesh.values()), parts)
