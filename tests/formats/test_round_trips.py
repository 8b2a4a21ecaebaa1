"""The real libraries write random trees, and every bit must come back, whole and in part."""

import pickle
import tempfile
from pathlib import Path

import equinox as eqx
import flax.serialization
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from paramtree._core.leaves import dtypes
from paramtree._formats.open_path import open_path
from tests.formats.support import bits

INTEGERS = [f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)]
COMMON = [*INTEGERS, "bool", "float16", "float32", "float64", "complex64", "bfloat16"]
NARROW = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
EVERY = [name for name in dtypes.CARRIERS if hasattr(np, name) or hasattr(ml_dtypes, name)]
KEYS = st.text("abAB01_é %", min_size=1, max_size=4)


@st.composite
def arrays(draw, names, min_side=0):
    name = draw(st.sampled_from(names))
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=min_side, max_side=9))
    top = {"bool": 2, "int4": 16, "uint4": 16, "int2": 4, "float4_e2m1fn": 16}.get(name, 256)
    raw = np.random.default_rng(draw(st.integers(0, 99))).integers(0, top, (*shape, dtype.itemsize))
    array = raw.astype(np.uint8).view(dtype).reshape(shape)
    return array.transpose(draw(st.permutations(range(array.ndim))))


def trees(names, **options):
    def dicts(children):
        return st.dictionaries(KEYS, children, min_size=1, max_size=3)

    return dicts(st.recursive(arrays(names, **options), dicts, max_leaves=4))


def check(write, expected, data, format_name):
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder) / "weights")
        with open_path(path) as checkpoint:
            assert checkpoint.origin.format == format_name
            assert set(checkpoint) == set(expected)
            for name, array in expected.items():
                index = tuple(data.draw(st.slices(length)) for length in array.shape)
                assert bits(checkpoint[name].read(index)) == bits(array[(*index, ...)])
                assert bits(checkpoint[name].read()) == bits(array)
                assert b"".join(x.tobytes() for x in checkpoint[name].slabs()) == array.tobytes()


def into_file(write):
    def wrapped(path):
        with path.open("wb") as file:
            write(file)

    return wrapped


@given(trees(COMMON), st.data())
def test_safetensors(tree, data):
    flat = {name: x.copy() for name, x in flatten_dict(tree, sep="/").items()}
    check(lambda path: safetensors.numpy.save_file(flat, path), flat, data, "safetensors")


@given(trees([*COMMON, "complex128"]), st.sampled_from([np.savez, np.savez_compressed]), st.data())
def test_npz(tree, save, data):
    flat = flatten_dict(tree, sep="/")
    if data.draw(st.booleans()):
        swap = {
            k: x.astype(x.dtype.newbyteorder(">")) for k, x in flat.items() if x.dtype.kind != "V"
        }
        stored = {**flat, **swap}
    else:
        stored = flat
    check(into_file(lambda file: save(file, **stored)), flat, data, "npz")


@given(trees(EVERY), st.sampled_from([48, 1 << 30]), st.data())
def test_flax_msgpack(tree, chunk, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flax.serialization, "MAX_CHUNK_SIZE", chunk)
        packed = flax.serialization.to_bytes(tree)
    check(lambda path: path.write_bytes(packed), flatten_dict(tree, sep="/"), data, "msgpack")


@settings(max_examples=150)
@given(trees(EVERY), st.integers(0, 5), st.data())
def test_pickle(tree, protocol, data):
    write = into_file(lambda file: pickle.dump(tree, file, protocol))
    check(write, flatten_dict(tree, sep="/"), data, "pickle")


@given(st.lists(arrays(COMMON), min_size=2, max_size=5), st.data())
def test_equinox(leaves, data):
    expected = {str(position): leaf for position, leaf in enumerate(leaves)}
    check(
        into_file(lambda file: eqx.tree_serialise_leaves(file, leaves)), expected, data, "equinox"
    )


@settings(max_examples=20)
@given(
    trees([*COMMON, *NARROW, "int4", "complex128"], min_side=1),
    st.booleans(),
    st.booleans(),
    st.data(),
)
def test_orbax(tree, ocdbt, zarr3, data):
    def write(path):
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)
        ocp.Checkpointer(handler).save(path, tree)

    check(write, flatten_dict(tree, sep="/"), data, "orbax")


@given(trees([*COMMON, *NARROW]), st.booleans(), st.sampled_from([2, 4]), st.data())
def test_pytorch(tree, zipped, protocol, data):
    torch = pytest.importorskip("torch")
    flat = flatten_dict(tree, sep="/")

    def tensor(array):
        carrier = torch.from_numpy(dtypes.to_carrier(array))
        return carrier.view(getattr(torch, array.dtype.name))

    def write(path):
        tensors = {name: tensor(array) for name, array in flat.items()}
        torch.save(tensors, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)

    check(write, flat, data, "pytorch")
