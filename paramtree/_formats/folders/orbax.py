"""One tree as Orbax writes it, in any generation, read without importing Orbax or JAX.

The tree is in `_METADATA`, in a msgpack file named `checkpoint`, or split between the two. Its
arrays are in zarr, each under its keys joined by dots.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from paramtree._core.checkpoint import Checkpoint, Origin, children
from paramtree._core.errors import FormatError
from paramtree._core.leaf import Leaf
from paramtree._core.names import quoted
from paramtree._formats import damage, limits
from paramtree._formats.files import msgpack, table
from paramtree._formats.reading import Reading, from_tree, read_json
from paramtree._formats.storage.base import Location

_SEQUENCE_KEY = 1
_EMPTY_NODES = {
    "None": lambda: None,
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
    "NamedTuple": dict,
}


@dataclasses.dataclass(frozen=True)
class _Stored:
    """Stands in the tree for a value that is kept elsewhere under this name."""

    name: str


class _Sequence(dict[str, Any]):
    """A list whose items are still arriving."""


def read_item(folder: Location, reading: Reading) -> Checkpoint:
    entries = folder.entries()
    header = read_json(folder / "_METADATA") if "_METADATA" in entries else {}
    tree = None
    if entries.get("checkpoint") == "file":
        source = reading.open(folder / "checkpoint")
        if table.identify(source) != "msgpack":
            raise damage.corrupt(source.path, "it is not the msgpack file that Orbax writes")
        tree = _mark_placeholders(msgpack.read_tree(source, reading))
    if "_METADATA" in entries:
        tree = _described_tree(header, tree, (folder / "_METADATA").path)
    elif tree is None:
        cause = "this Orbax checkpoint lacks the _METADATA file that describes its tree"
        raise FormatError(folder.path, cause, "Copy the whole directory again")
    values = _stored_values(tree, folder, header, reading)
    custom = header.get("custom_metadata")
    origin = Origin(folder.path, "orbax", metadata=custom if isinstance(custom, dict) else {})
    return from_tree(_fill(tree, values), origin)


def _mark_placeholders(node: Any) -> Any:
    match node:
        case str() if node.startswith("PLACEHOLDER://"):
            return _Stored(node.removeprefix("PLACEHOLDER://"))
        # T5X, and Orbax's first releases, put TensorStore's spec in the tree.
        case {"driver": "zarr", "kvstore": {"path": str(name)}}:
            return _Stored(name.rstrip("/"))
        case dict():
            return {key: _mark_placeholders(child) for key, child in node.items()}
        case list() | tuple():
            return type(node)(map(_mark_placeholders, node))
    return node


def _described_tree(header: dict[str, Any], inline: Any, path: str) -> Any:
    if not isinstance(described := header.get("tree_metadata"), dict):
        raise damage.corrupt(path, "it does not describe a tree")
    limits.LEAVES.check(len(described), path)
    top: dict[str, Any] = {}
    for entry in described.values():
        keys, kinds, value_type, skipped = _parse_entry(entry, path)
        value: Any
        if value_type in _EMPTY_NODES:
            value = _EMPTY_NODES[value_type]()
        elif skipped:
            value = _inline_value(inline, keys, path)
        else:
            value = _Stored(".".join(keys))
        node, key = top, ""
        for next_key, kind in zip(keys, kinds, strict=True):
            node = node.setdefault(key, _Sequence() if kind == _SEQUENCE_KEY else {})
            key = next_key
            if not isinstance(node, dict):
                break
        if not isinstance(node, dict) or key in node:
            raise damage.corrupt(path, f"it describes {quoted(['/'.join(keys)])} twice")
        node[key] = value
    return top.get("", {})


def _parse_entry(entry: Any, path: str) -> tuple[list[str], list[int], str, bool]:
    try:
        steps, value = entry["key_metadata"], entry["value_metadata"]
        limits.DEPTH.check(len(steps), path)
        keys, kinds = [str(step["key"]) for step in steps], [step["key_type"] for step in steps]
        return keys, kinds, str(value["value_type"]), bool(value.get("skip_deserialize"))
    except (KeyError, TypeError):
        raise damage.corrupt(path, "a leaf lacks its keys or its type") from None


def _inline_value(node: Any, keys: list[str], path: str) -> Any:
    for key in keys:
        index = int(key) if key.isdecimal() and len(key) < 19 else None
        if isinstance(node, dict) and (key in node or index in node):
            node = node[key if key in node else index]
        elif isinstance(node, list | tuple) and index is not None and index < len(node):
            node = node[index]
        else:
            cause = f"{quoted(['/'.join(keys)])} belongs in a file `checkpoint`, and is not there"
            raise FormatError(path, cause, "Copy the whole directory again")
    return node


def _stored_values(
    tree: Any, folder: Location, header: dict[str, Any], reading: Reading
) -> dict[str, Leaf | str]:
    users = defaultdict(list)
    for name, stored in _placeholders(tree, ()):
        users[stored.name].append(name)
    for storage, names in users.items():
        if len(names) > 1:
            cause = f"{quoted(names)} share the storage {quoted([storage])}, so only one was kept"
            fix = "Rename the key that has a dot, and save again"
            reading.report(FormatError(folder.path, cause, fix), names[0])
    entries = folder.entries()
    strings = read_json(folder / "_strings.json") if "_strings.json" in entries else {}
    values: dict[str, Leaf | str] = {name: str(text) for name, text in strings.items()}
    if arrays := [name for name in users if name not in values]:
        from paramtree._formats.folders import zarr

        ocdbt = "manifest.ocdbt" in entries
        if not ocdbt and (header.get("use_ocdbt") or "ocdbt.process_0" in entries):
            cause = "its manifest.ocdbt is missing, so the save or the copy did not finish"
            raise FormatError(folder.path, cause, "Copy it again, or use another step")
        complete = bool(header.get("store_array_data_equal_to_fill_value"))
        store = zarr.Store(folder, ocdbt=ocdbt, complete=complete)
        leaves = store.leaves(arrays, reading, bool(header.get("use_zarr3")))
        for name, impl in _key_impls(folder, reading).items():
            if name in leaves:
                leaves[name].key_impl = impl
        values.update(leaves)
    return values


def _placeholders(node: Any, keys: tuple[Any, ...]) -> Iterator[tuple[str, _Stored]]:
    if isinstance(node, _Stored):
        yield "/".join(map(str, keys)), node
    elif isinstance(node, dict | list | tuple):
        for key, child in children(node):
            yield from _placeholders(child, (*keys, key))


def _key_impls(folder: Location, reading: Reading) -> dict[str, str]:
    impls = {}
    if "array_metadatas" in folder.entries():
        with reading.salvaging():
            # Every process lists every array.
            file = folder / "array_metadatas" / "process_0"
            listed = read_json(file).get("array_metadatas") if file.kind() else None
            for entry in listed if isinstance(listed, list) else ():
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
    if isinstance(node, _Stored):
        return values.get(node.name)
    if isinstance(node, _Sequence) and all(str(index) in node for index in range(len(node))):
        return [_fill(node[str(index)], values) for index in range(len(node))]
    if isinstance(node, dict):
        return {key: _fill(child, values) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(_fill(child, values) for child in node)
    return node
