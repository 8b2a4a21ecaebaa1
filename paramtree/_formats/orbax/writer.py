"""Writes one Orbax tree: zarr arrays in an OCDBT store, and JSON files for the nesting.

Orbax's own `save` needs every array in memory, starts JAX and waits for all of a job's processes.
So this writes the same layout through tensorstore, a chunk at a time.
"""

import base64
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from paramtree._core.errors import UsageError
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import SLAB_BYTES, Leaf
from paramtree._core.leaves.nesting import Tree
from paramtree._core.leaves.regions import Shape
from paramtree._formats.metadata import carried_metadata
from paramtree._formats.orbax import layout
from paramtree._formats.orbax.database import DatabaseWriter
from paramtree._formats.writing import writable
from paramtree._formats.writing.streaming import Background
from paramtree._storage.destination import Destination
from paramtree._storage.read_ahead import read_ahead

_NOT_IN_ZARR = {"float8_e4m3", "float6_e2m3fn", "float6_e3m2fn", "int1", "uint1", "uint2", "uint4"}
_EMPTY_TYPES: dict[type, str] = {dict: "Dict", list: "List", tuple: "Tuple", type(None): "None"}
_SEQUENCE_KEY, _DICT_KEY = 1, 2
_CHUNK_BYTES = SLAB_BYTES
_COMMIT_BYTES = 2 * _CHUNK_BYTES
_COMMIT_ARRAYS = 256


class _End(NamedTuple):
    """One entry of the tree's metadata: a leaf, a string or an empty node, with its keys."""

    keys: tuple[str, ...]
    key_types: tuple[int, ...]
    value: Any

    @property
    def name(self) -> str:
        return "/".join(self.keys)

    @property
    def stored_name(self) -> str:
        return ".".join(self.keys)


def check_writable(checkpoint: Checkpoint) -> None:
    """Refuses dtypes, empty arrays and keys that Orbax cannot store or restore."""
    import tensorstore as ts

    known = {name for name in dtypes.CARRIERS if hasattr(ts, name)}  # Older releases have fewer.
    writable.require_dtypes("Orbax", checkpoint, known - _NOT_IN_ZARR)
    writable.refuse(
        "Orbax",
        [name for name, leaf in checkpoint.leaves.items() if not leaf.size],
        "it has no arrays of size zero",
        "Leave them out, or write .msgpack or .safetensors",
    )
    entries = _entries(checkpoint.tree())
    if not checkpoint.leaves:
        raise UsageError("An Orbax checkpoint needs at least one array. Write .msgpack.")
    fix = "Rename the key, or write .msgpack"
    by_stored_name: dict[str, _End] = {}
    for entry in entries:
        if isinstance(entry.value, Leaf | str):
            first = by_stored_name.setdefault(entry.stored_name.removesuffix("/"), entry)
            if first is not entry:
                cause = "it joins keys with '.', and would store these two in one place"
                writable.refuse("Orbax", [first.name, entry.name], cause, fix)
    nameless = [entry.name for stored_name, entry in by_stored_name.items() if not stored_name]
    writable.refuse("Orbax", nameless, "it needs a name to store a value under", fix)
    strings = [entry for entry in entries if isinstance(entry.value, str)]
    pointers = [entry.name for entry in strings if re.search("[/~]", entry.stored_name)]
    writable.refuse("Orbax", pointers, "the keys of a string cannot have '/' or '~'", fix)


def write(destination: Destination, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
    """Writes the arrays, and then the JSON files."""
    entries = _entries(checkpoint.tree())
    leaves = {entry.stored_name: entry.value for entry in entries if isinstance(entry.value, Leaf)}
    with Background() as background:
        _write_arrays(DatabaseWriter(destination, background), leaves, advance)
    # Readers refuse a folder without _METADATA. It comes last, so that nothing partial opens
    # even on storage that cannot rename a folder.
    json_files = {
        "_strings.json": {
            entry.stored_name: entry.value for entry in entries if isinstance(entry.value, str)
        },
        **_key_files({name: leaf for name, leaf in leaves.items() if leaf.key_impl}),
        layout.TREE_METADATA: {
            "tree_metadata": {str(entry.keys): _describe(entry) for entry in entries},
            "use_ocdbt": True,
            "use_zarr3": False,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": carried_metadata("orbax", checkpoint) or None,
        },
    }
    for name, content in json_files.items():
        if content:
            (destination / name).write_bytes(json.dumps(content).encode())


def _entries(tree: Tree) -> list[_End]:
    """Lists the leaves, strings and empty nodes of a tree."""
    nodes: dict[tuple[Any, ...], Any] = {(): tree, **dict(writable.walk(tree))}
    return [
        _End(
            tuple(map(str, path)),
            tuple(
                _DICT_KEY if isinstance(nodes[path[:depth]], dict) else _SEQUENCE_KEY
                for depth in range(len(path))
            ),
            node,
        )
        for path, node in nodes.items()
        if isinstance(node, Leaf | str) or not node
    ]


def _describe(entry: _End) -> dict[str, Any]:
    """Returns an entry as `_METADATA` records it."""
    if isinstance(entry.value, Leaf):
        # Unlike a jax.Array, a NumPy array is saved without devices, so it restores on any.
        value_type = "jax.Array" if entry.value.key_impl else "np.ndarray"
    elif isinstance(entry.value, str):
        value_type = "string"
    else:
        value_type = next(
            name for cls, name in _EMPTY_TYPES.items() if isinstance(entry.value, cls)
        )
    return {
        "key_metadata": [
            {"key": key, "key_type": key_type}
            for key, key_type in zip(entry.keys, entry.key_types, strict=True)
        ],
        "value_metadata": {
            "value_type": value_type,
            "skip_deserialize": not isinstance(entry.value, Leaf | str),
        },
    }


def _key_files(keys: Mapping[str, Leaf]) -> dict[str, Any]:
    """Returns the JSON files that make Orbax restore these leaves as typed PRNG keys.

    Only a jax.Array restores as a typed key, and it needs a sharding to do so.
    """
    # Replicated over however many devices there are, so that no device is named.
    anywhere = {
        "sharding_type": "NamedSharding",
        "shape": [-1],
        "axis_names": ["devices"],
        "partition_spec": [],
    }
    records = [
        {
            "array_metadata": {
                "param_name": name,
                "write_shape": leaf.shape,
                "chunk_shape": _tile_and_chunk(leaf)[1],
                "ext_metadata": {"random_key_impl": leaf.key_impl},
            }
        }
        for name, leaf in keys.items()
    ]
    return {
        "array_metadatas/process_0": records and {"array_metadatas": records},
        "_sharding": {
            base64.urlsafe_b64encode(name.encode()).decode(): json.dumps(anywhere) for name in keys
        },
    }


def _tile_and_chunk(leaf: Leaf) -> tuple[Shape, Shape]:
    """Chooses the shape to read from a leaf at once, and the shape of the chunks to store."""
    most = _CHUNK_BYTES // leaf.itemsize
    tile = regions.tile_shape(leaf.shape, most, leaf.grain)
    chunk = _even_out(regions.tile_shape(tile, most), tile)
    if leaf.grain is None:
        tile = chunk = _even_out(chunk, leaf.shape)
    return tile, chunk


def _even_out(piece: Shape, shape: Shape) -> Shape:
    """Shrinks `piece` so that as many pieces cover `shape` evenly, since zarr pads the last one."""
    return tuple(-(-n // -(-n // step)) for step, n in zip(piece, shape, strict=True))


def _write_arrays(
    database: DatabaseWriter, leaves: Mapping[str, Leaf], advance: Callable[[int], None]
) -> None:
    """Writes each leaf as a zarr array, a chunk at a time."""
    held = 0  # Each commit makes files, so small arrays share one.
    for name, leaf in zip(leaves, read_ahead(list(leaves.values())), strict=True):
        tile, chunk = _tile_and_chunk(leaf)
        spec = {
            "driver": "zarr",
            "metadata": {"chunks": chunk, "compressor": {"id": "zstd", "level": 1}},
            "store_data_equal_to_fill_value": True,
        }
        array = database.create_array(name, spec, shape=leaf.shape, dtype=leaf.dtype)
        held += _COMMIT_BYTES // _COMMIT_ARRAYS
        for region in regions.tiles(regions.whole(leaf.shape), 0, tile):
            values = dtypes.from_carrier(leaf.fetch(region), leaf.dtype_name)
            for part in regions.tiles(region, 0, chunk):
                piece = values[regions.relative(part, region) or ...]
                array[part].write(piece).result()
                advance(piece.nbytes)
                held += piece.nbytes
                if held >= _COMMIT_BYTES:
                    database.commit()
                    array, held = array.with_transaction(None).with_transaction(database.batch), 0
            del values, piece  # Or two large grains would be held at once.
    database.finish()
