"""Writes an Orbax checkpoint: zarr arrays in an OCDBT store, and JSON files for the tree.

Orbax's own `save` needs every array in memory, starts JAX and waits for all of a job's processes.
So this writes the same layout through tensorstore, a chunk at a time.
"""

import base64
import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paramtree._core import dtypes, regions
from paramtree._core.checkpoint import Checkpoint
from paramtree._core.errors import ParamtreeError, UsageError
from paramtree._core.leaf import SLAB_BYTES, Leaf
from paramtree._core.nesting import Tree
from paramtree._core.regions import Shape
from paramtree._formats import writable as limits

_NOT_IN_ZARR = {"float8_e4m3", "float6_e2m3fn", "float6_e3m2fn", "int1", "uint1", "uint2", "uint4"}
_EMPTY_TYPES: dict[type, str] = {dict: "Dict", list: "List", tuple: "Tuple", type(None): "None"}
_SEQUENCE_KEY, _DICT_KEY = 1, 2
_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_CHUNK_BYTES = SLAB_BYTES
_COMMIT_BYTES = 2 * _CHUNK_BYTES
_COMMIT_ARRAYS = 256


class _End(NamedTuple):
    """A leaf, a string or an empty node."""

    keys: tuple[str, ...]
    key_types: tuple[int, ...]
    value: Any

    @property
    def name(self) -> str:
        return "/".join(self.keys)

    @property
    def stored_name(self) -> str:
        return ".".join(self.keys)


def check(checkpoint: Checkpoint) -> None:
    limits.require_dtypes("Orbax", checkpoint, dtypes.CARRIERS.keys() - _NOT_IN_ZARR)
    limits.refuse(
        "Orbax",
        [name for name, leaf in checkpoint.leaves.items() if not leaf.size],
        "it has no arrays of size zero",
        "Leave them out, or write .msgpack or .safetensors",
    )
    ends = _ends(checkpoint.tree())
    if not checkpoint.leaves:
        raise UsageError("An Orbax checkpoint needs at least one array. Write .msgpack.")
    fix = "Rename the key, or write .msgpack"
    places: dict[str, _End] = {}
    for end in ends:
        if isinstance(end.value, Leaf | str):
            first = places.setdefault(end.stored_name.removesuffix("/"), end)
            if first is not end:
                cause = "it joins keys with '.', and would store these two in one place"
                limits.refuse("Orbax", [first.name, end.name], cause, fix)
    nameless = [end.name for place, end in places.items() if not place]
    limits.refuse("Orbax", nameless, "it needs a name to store a value under", fix)
    strings = [end for end in ends if isinstance(end.value, str)]
    pointers = [end.name for end in strings if re.search("[/~]", end.stored_name)]
    limits.refuse("Orbax", pointers, "the keys of a string cannot have '/' or '~'", fix)


def write(path: Path, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
    started = time.time_ns()
    ends = _ends(checkpoint.tree())
    leaves = {end.stored_name: end.value for end in ends if isinstance(end.value, Leaf)}
    with _as_os_errors():
        _write_arrays(path, leaves, advance)
    files = {
        "_METADATA": {
            "tree_metadata": {str(end.keys): _describe(end) for end in ends},
            "use_ocdbt": True,
            "use_zarr3": False,
            "store_array_data_equal_to_fill_value": True,
            "custom_metadata": limits.carried_metadata("orbax", checkpoint) or None,
        },
        "_strings.json": {end.stored_name: end.value for end in ends if isinstance(end.value, str)},
        **_key_files({name: leaf for name, leaf in leaves.items() if leaf.key_impl}),
        "_CHECKPOINT_METADATA": {
            "item_handlers": _HANDLER,
            "init_timestamp_nsecs": started,
            "commit_timestamp_nsecs": time.time_ns(),
        },
    }
    for name, content in files.items():
        if content:
            (path / name).parent.mkdir(exist_ok=True)
            (path / name).write_text(json.dumps(content))
    (path / "commit_success.txt").write_text("Checkpoint commit was successful")


def _ends(tree: Tree) -> list[_End]:
    nodes: dict[tuple[Any, ...], Any] = {(): tree, **dict(limits.walk(tree))}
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


def _describe(end: _End) -> dict[str, Any]:
    if isinstance(end.value, Leaf):
        # Unlike a jax.Array, a NumPy array is saved without devices, so it restores on any.
        value_type = "jax.Array" if end.value.key_impl else "np.ndarray"
    elif isinstance(end.value, str):
        value_type = "string"
    else:
        value_type = next(name for cls, name in _EMPTY_TYPES.items() if isinstance(end.value, cls))
    return {
        "key_metadata": [
            {"key": key, "key_type": kind}
            for key, kind in zip(end.keys, end.key_types, strict=True)
        ],
        "value_metadata": {
            "value_type": value_type,
            "skip_deserialize": not isinstance(end.value, Leaf | str),
        },
    }


def _key_files(keys: Mapping[str, Leaf]) -> dict[str, Any]:
    """Only a jax.Array restores as a typed PRNG key, and it needs a sharding to do so."""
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
                "chunk_shape": _layout(leaf)[1],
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


def _layout(leaf: Leaf) -> tuple[Shape, Shape]:
    """The tile to read at once, which is whole grains, and the chunk to store it in."""
    most = _CHUNK_BYTES // leaf.itemsize
    tile = regions.tile_shape(leaf.shape, most, leaf.grain)
    chunk = _evened(regions.tile_shape(tile, most), tile)
    if leaf.grain is None:
        tile = chunk = _evened(chunk, leaf.shape)
    return tile, chunk


def _evened(piece: Shape, shape: Shape) -> Shape:
    """As many pieces but of like size, since zarr pads the last one."""
    return tuple(-(-n // -(-n // step)) for step, n in zip(piece, shape, strict=True))


def _write_arrays(path: Path, leaves: Mapping[str, Leaf], advance: Callable[[int], None]) -> None:
    import tensorstore as ts

    # Without a cache, opening each array would decode the whole index again.
    context = ts.Context({"cache_pool": {"total_bytes_limit": 2 * _CHUNK_BYTES}})
    store = {
        "driver": "ocdbt",
        "base": {"driver": "file", "path": f"{path.resolve()}/"},
        "config": {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 100_000_000},
    }
    # A commit costs several syncs, so small arrays share one. Until then it holds their bytes.
    batch, held = ts.Transaction(atomic=True), 0
    for name, leaf in leaves.items():
        tile, chunk = _layout(leaf)
        spec = {
            "driver": "zarr",
            "kvstore": {**store, "path": name},
            "metadata": {"chunks": chunk, "compressor": {"id": "zstd", "level": 1}},
            "store_data_equal_to_fill_value": True,
        }
        array = ts.open(
            spec,
            create=True,
            shape=leaf.shape,
            dtype=leaf.dtype,
            context=context,
            transaction=batch,
        ).result()
        held += _COMMIT_BYTES // _COMMIT_ARRAYS
        for region in regions.tiles(regions.whole(leaf.shape), 0, tile):
            values = dtypes.from_carrier(leaf.fetch(region), leaf.dtype_name)
            for part in regions.tiles(region, 0, chunk):
                piece = values[regions.relative(part, region) or ...]
                array[part].write(piece).result()
                advance(piece.nbytes)
                held += piece.nbytes
                if held >= _COMMIT_BYTES:
                    batch.commit_sync()
                    batch, held = ts.Transaction(atomic=True), 0
                    array = array.with_transaction(None).with_transaction(batch)
            del values, piece  # Or two large grains would be held at once.
    batch.commit_sync()


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """tensorstore reports a full disk as a ValueError, with the cause deep in its text."""
    try:
        yield
    except ValueError as error:
        cause = re.search(r"os_error_code='(\d+)'", str(error))
        if cause is None or isinstance(error, ParamtreeError):
            raise
        raise OSError(int(cause[1]), os.strerror(int(cause[1]))) from error
