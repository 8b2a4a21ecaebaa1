"""Whatever is written opens in the format's own library, with the same bits."""

import json
import math
import tempfile
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors
import safetensors.numpy
import tensorstore
from flax import serialization
from flax.training.train_state import TrainState
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from paramtree._core.errors import UsageError
from paramtree._core.leaves import dtypes, leaf, regions
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import HeldLeaf, Leaf
from paramtree._core.runtime import logs
from paramtree._formats.files import msgpack
from paramtree._formats.orbax import writer as orbax
from paramtree._formats.write import write
from paramtree._formats.writing import streaming

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")

FORMATS = ["safetensors", "npz", "msgpack", "orbax"]
ONES = np.ones(2, np.float32)


def hold(end):
    if isinstance(end, Leaf | str):
        return end
    if isinstance(end, jax.Array) and jax.dtypes.issubdtype(end.dtype, jax.dtypes.prng_key):
        held = HeldLeaf(np.asarray(jax.random.key_data(end)))
        held.key_impl = str(jax.random.key_impl(end))
        return held
    return HeldLeaf(np.asarray(end))


def checkpoint(tree, origin=None):
    def convert(node):
        if isinstance(node, dict):
            return {key: convert(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(map(convert, node))
        return None if node is None else hold(node)

    return Checkpoint.from_tree(convert(tree), origin or Origin("memory", "tree"))


def restore(path, format):
    if format == "safetensors":
        return safetensors.numpy.load_file(path)
    if format == "npz":
        with np.load(path) as archive:
            return dict(archive)
    if format == "msgpack":
        return serialization.msgpack_restore(path.read_bytes())
    return ocp.PyTreeCheckpointer().restore(path)


def bits(tree):
    def describe(end):
        return end if isinstance(end, str) else (end.shape, end.dtype.name, end.tobytes())

    return jax.tree.map(describe, tree)


def noise(shape, dtype, seed=0):
    """Any bit pattern of the dtype, NaN payloads included."""
    dtype = dtypes.numpy_dtype(dtype)
    if dtype.itemsize > 1:
        width = 8
    elif dtype.name == "bool":
        width = 1
    else:
        width = (ml_dtypes.finfo if "float" in dtype.name else ml_dtypes.iinfo)(dtype).bits
    count = math.prod(shape) * dtype.itemsize
    raw = np.random.default_rng(seed).integers(0, 2**width, count).astype(np.uint8)
    return raw.view(dtype).reshape(shape)


def arrays(least=0):
    shapes = st.lists(st.integers(least, 4), max_size=3).map(tuple)
    names = st.sampled_from(["bool", "int8", "uint32", "int64", "float16", "float32", "float64"])
    return st.builds(noise, shapes, names, st.integers(0, 99))


KEYS = st.text("ab0./~ %\\'é\n", max_size=3) | st.sampled_from(["..", "d", ".zarray", "a.npy"])


def trees(least):
    nodes = st.recursive(
        arrays(least) | st.none() | st.text(max_size=3),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.lists(inner, max_size=2).map(tuple)
            | st.dictionaries(KEYS, inner, max_size=3)
        ),
        max_leaves=5,
    )
    return st.dictionaries(KEYS, nodes, max_size=4).map(lambda tree: {**tree, "w": ONES})


def written(tree, format, folder):
    """The path, or None if the tree was refused before anything was written."""
    path = Path(folder) / "out"
    try:
        write(path, checkpoint(tree), format=format)
    except UsageError:
        assert not list(Path(folder).iterdir())
        return None
    return path


@pytest.mark.parametrize("format", ["safetensors", "npz"])
@given(flat=st.dictionaries(KEYS | st.text(max_size=4), arrays(), max_size=5))
def test_flat_formats_keep_names_and_bits(format, flat):
    with tempfile.TemporaryDirectory() as folder:
        assume(path := written(flat, format, folder))
        assert bits(restore(path, format)) == bits(flat)


@given(trees(least=0))
def test_msgpack_holds_what_flax_would_write(tree):
    with tempfile.TemporaryDirectory() as folder:
        assume(path := written(tree, "msgpack", folder))
        expected = serialization.msgpack_restore(serialization.to_bytes(tree))
        assert bits(restore(path, "msgpack")) == bits(expected)


@settings(max_examples=40)
@given(trees(least=1))
def test_orbax_restores_any_tree_that_is_accepted(tree):
    with tempfile.TemporaryDirectory() as folder:
        assume(path := written(tree, "orbax", folder))
        assert bits(ocp.PyTreeCheckpointer().restore(path, item=tree)) == bits(tree)
        untargeted = jax.tree.leaves(restore(path, "orbax"))
        assert bits(untargeted) == bits(jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("format", "count"), [("npz", 15), ("msgpack", 32), ("orbax", 25), ("safetensors", 19)]
)
def test_every_dtype_is_kept_or_refused_by_name(format, count, tmp_path):
    kept = {}
    if format == "orbax":
        count -= sum(not hasattr(tensorstore, name) for name in ("float8_e8m0fnu", "float4_e2m1fn"))
    for name in dtypes.CARRIERS:
        if not hasattr(ml_dtypes, name) and name not in np.sctypeDict:
            count -= format == "msgpack"
            continue
        try:
            write(tmp_path / name, checkpoint({"w": noise((3, 5), name)}), format=format)
            kept[name] = noise((3, 5), name)
        except UsageError as error:
            assert f"'w': it has no {name}. Write .msgpack" in str(error)
    assert len(kept) == count
    write(tmp_path / "all", checkpoint(kept), format=format)
    if format == "safetensors":  # Its NumPy loader lacks most of these dtypes.
        stored = dict(safetensors.deserialize((tmp_path / "all").read_bytes()))
        assert {name: bytes(entry["data"]) for name, entry in stored.items()} == {
            name: values.tobytes() for name, values in kept.items()
        }
        return
    restored = restore(tmp_path / "all", format)
    if format == "npz":
        assert restored["bfloat16"].dtype == np.dtype("V2")
        restored["bfloat16"] = restored["bfloat16"].view(ml_dtypes.bfloat16)
    for name in {"int2", "int4"}.intersection(kept):  # Their unused bits are not specified.
        restored[name], kept[name] = restored[name].astype(np.int8), kept[name].astype(np.int8)
    assert bits(restored) == bits(kept)


def test_pytorch_sees_the_same_dtypes_in_safetensors(tmp_path):
    pytest.importorskip("torch")
    from safetensors.torch import load_file

    names = [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
    names += ["bfloat16", "complex64"]
    write(tmp_path / "w.safetensors", checkpoint({name: noise((2,), name) for name in names}))
    loaded = load_file(tmp_path / "w.safetensors")
    assert [str(loaded[name].dtype) for name in names] == [f"torch.{name}" for name in names]


@pytest.mark.parametrize("format", FORMATS)
def test_memory_layout_does_not_change_values(format, tmp_path):
    class View(HeldLeaf):
        def fetch(self, region, scratch=None):
            return self._bits[region]

    base = np.arange(12, dtype=np.float32).reshape(3, 4)
    views = {"t": base.T, "flip": base[::-1, ::2], "wide": np.broadcast_to(base[0], (2, 4))}
    write(tmp_path / "out", checkpoint({k: View(v) for k, v in views.items()}), format=format)
    assert bits(restore(tmp_path / "out", format)) == bits(views)


class Ramp(Leaf):
    """Counts up in C order without being held anywhere, and notes what is read."""

    def __init__(self, shape, grain=None):
        super().__init__(shape, "int32")
        self.grain, self.reads = grain, []

    def fetch(self, region, scratch=None):
        self.reads.append(region)
        values = np.zeros(regions.extent(region), np.int32)
        for axis, index in enumerate(np.ogrid[region]):
            values += (index * math.prod(self.shape[axis + 1 :])).astype(np.int32)
        return values


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(leaf, "SLAB_BYTES", 4000)
    monkeypatch.setattr(streaming, "SLAB_BYTES", 4000)
    monkeypatch.setattr(streaming, "_LARGEST_BAND_BYTES", 16_000)
    monkeypatch.setattr(msgpack, "_CHUNK_BYTES", 1 << 14)
    monkeypatch.setattr(orbax, "_CHUNK_BYTES", 4000)
    monkeypatch.setattr(orbax, "_COMMIT_BYTES", 16_000)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("grain", [None, (1, 7, 50), (7, 61, 7), (3, 20, 20), (7, 61, 50)])
def test_a_large_leaf_is_read_once_in_small_pieces_of_whole_grains(
    format, grain, small_pieces, tmp_path
):
    ramp = Ramp((7, 61, 50), grain)
    write(tmp_path / "out", checkpoint({"w": ramp}), format=format)
    expected = np.arange(ramp.size, dtype=np.int32).reshape(ramp.shape)
    np.testing.assert_array_equal(restore(tmp_path / "out", format)["w"], expected, strict=True)
    sizes = [math.prod(regions.extent(region)) for region in ramp.reads]
    assert sum(sizes) == ramp.size
    assert max(sizes) <= max(4000, math.prod(grain or ()))
    for region in ramp.reads:
        assert all(axis.start % n == 0 for axis, n in zip(region, grain or (1,) * 3, strict=True))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_msgpack_chunks_an_array_as_flax_does(small_pieces, monkeypatch, tmp_path):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 1 << 14)
    tree = {str(n): np.arange(n, dtype=np.int32) for n in (4096, 4097, 8192)}
    write(tmp_path / "w.msgpack", checkpoint(tree))
    expected = serialization.to_bytes(tree)
    monkeypatch.setattr(serialization, "_unchunk_array_leaves_in_place", lambda state: state)
    ours = restore(tmp_path / "w.msgpack", "msgpack")
    assert list(ours["4097"]["chunks"]) == ["0", "1"]
    np.testing.assert_equal(ours, serialization.msgpack_restore(expected))


def test_orbax_arrays_are_stored_in_bounded_chunks(small_pieces, tmp_path):
    write(tmp_path / "out", checkpoint({"w": Ramp((100, 64), grain=(100, 64))}))
    stored = ocp.StandardCheckpointer().metadata(tmp_path / "out").item_metadata["w"]
    assert stored.shape == (100, 64)
    assert 500 < math.prod(stored.storage.chunk_shape) <= 1000


def test_orbax_restores_what_took_hundreds_of_commits(small_pieces, monkeypatch, tmp_path):
    monkeypatch.setattr(orbax, "_COMMIT_BYTES", 1)
    write(tmp_path / "out", checkpoint({"a": ONES, "w": Ramp((300, 1000))}))
    np.testing.assert_array_equal(restore(tmp_path / "out", "orbax")["w"].ravel(), range(300_000))


@pytest.fixture(scope="module")
def state():
    params = {"dense": {"kernel": jax.numpy.arange(8.0).reshape(4, 2)}}
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))
    return state.apply_gradients(grads=params)


def as_saved(state):
    adam = state.opt_state[0]._asdict()
    return checkpoint({"step": state.step, "params": state.params, "opt_state": (adam, {})})


def assert_same_state(restored, state):
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    jax.tree.map(np.testing.assert_array_equal, restored, state)


def test_flax_restores_into_a_train_state(state, tmp_path):
    write(tmp_path / "w.msgpack", as_saved(state))
    blank = jax.tree.map(np.zeros_like, state)
    assert_same_state(serialization.from_bytes(blank, (tmp_path / "w.msgpack").read_bytes()), state)


def test_orbax_restores_into_a_train_state_concrete_or_abstract(state, tmp_path):
    path = tmp_path / "run 100%25" / "7" / "default"
    write(path, as_saved(state))
    blank = jax.tree.map(lambda x: x * 0, state)
    assert_same_state(ocp.PyTreeCheckpointer().restore(path, item=blank), state)
    for target in (blank, jax.eval_shape(lambda: state)):
        assert_same_state(ocp.StandardCheckpointer().restore(path, target), state)
    assert ocp.StandardCheckpointer().restore(path)["step"] == 1
    with ocp.CheckpointManager(path.parents[1]) as manager:
        assert_same_state(manager.restore(7, args=ocp.args.StandardRestore(blank)), state)


def test_orbax_restores_onto_a_sharding(tmp_path):
    values = np.arange(24, dtype=np.float32).reshape(12, 2)
    write(tmp_path / "out", checkpoint({"w": values}))
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    target = {"w": jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=sharding)}
    restored = ocp.StandardCheckpointer().restore(tmp_path / "out", target)["w"]
    assert restored.sharding == sharding
    np.testing.assert_array_equal(restored, values)


def test_orbax_restores_typed_keys(tmp_path):
    pytest.importorskip("orbax.checkpoint", "0.12")  # Older ones fail on their own saves too.
    tree = {"k": jax.random.key(1), "ks": jax.random.split(jax.random.key(2, impl="rbg"), 3)}
    tree["w"] = jax.numpy.ones(2)
    path = tmp_path / "out"
    write(path, checkpoint(tree))
    for restored in (
        ocp.PyTreeCheckpointer().restore(path),
        ocp.StandardCheckpointer().restore(path),
        ocp.StandardCheckpointer().restore(path, tree),
        ocp.StandardCheckpointer().restore(path, jax.eval_shape(lambda: tree)),
    ):
        for name in ("k", "ks"):
            assert restored[name].dtype == tree[name].dtype
            np.testing.assert_array_equal(*map(jax.random.key_data, (restored[name], tree[name])))


def test_integer_keys_restore_into_their_target(tmp_path):
    tree = {"layers": {0: ONES, 1: 2 * ONES}}
    write(tmp_path / "out", checkpoint(tree))
    write(tmp_path / "w.msgpack", checkpoint(tree))
    assert bits(ocp.StandardCheckpointer().restore(tmp_path / "out", tree)) == bits(tree)
    assert bits(serialization.from_bytes(tree, (tmp_path / "w.msgpack").read_bytes())) == bits(tree)


def test_strings_and_safetensors_metadata_are_kept(tmp_path):
    origin = Origin("in", "safetensors", metadata={"format": "pt", "epochs": 8, "total_size": 8})
    source = checkpoint({"w": ONES, "config": {"name": "vit-β"}}, origin)
    for name in ("w.safetensors", "w.npz", "out"):
        write(tmp_path / name, source)
    with safetensors.safe_open(tmp_path / "w.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt", "config/name": "vit-β"}
    assert restore(tmp_path / "w.npz", "npz")["config/name"] == "vit-β"
    metadata = ocp.StandardCheckpointer().metadata(tmp_path / "out").item_metadata
    assert metadata.custom_metadata == {"format": "pt", "epochs": 8}


def test_what_a_format_cannot_note_is_logged(monkeypatch, tmp_path):
    monkeypatch.setattr(logs, "log", (said := []).append)
    origin = Origin("in", "safetensors", metadata={"format": "pt", "licence": "MIT"})
    write(tmp_path / "w.npz", checkpoint({"rng": jax.random.key(5)}, origin))
    assert restore(tmp_path / "w.npz", "npz")["rng"].tolist() == [0, 5]
    assert "uint32 data of 'rng'" in said[0]
    assert said[1].endswith("metadata: 'licence'.")


def test_safetensors_arrays_are_aligned(tmp_path):
    tree = {name: noise((3,), name) for name in ("int8", "float64", "float16", "int32")}
    write(tmp_path / "w.safetensors", checkpoint(tree))
    data = (tmp_path / "w.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:start]).items():
        assert (start + entry["data_offsets"][0]) % tree[name].itemsize == 0


@pytest.mark.parametrize(
    ("format", "tree", "message"),
    [
        ("orbax", {"a.b": ONES, "a": {"b": ONES}}, "'a.b', 'a/b': it joins keys"),
        ("orbax", {"a": ONES, "a/": ONES}, "in one place"),
        ("orbax", {"": ONES}, "needs a name"),
        ("orbax", {"w": np.ones((0, 2))}, "'w': it has no arrays of size zero"),
        ("orbax", {"w": ONES, "a/b": "text"}, "keys of a string"),
        ("orbax", {}, "at least one array"),
        ("orbax", {0: {"a": ONES}, "0": {"b": ONES}}, r"tree\[0\] and tree\['0'\]"),
        ("msgpack", {0: {"a": ONES}, "0": {"b": ONES}}, r"tree\[0\] and tree\['0'\]"),
        ("msgpack", {"a": {"__msgpack_chunked_array__": ONES}}, "Flax reserves"),
        ("safetensors", {"__metadata__": ONES}, "reserves that name"),
        ("safetensors", {"\udc80": ONES}, "not valid Unicode"),
        ("npz", {"a": ONES, "a.npy": ONES}, "'a.npy': NumPy would give"),
        ("npz", {"a\0b": ONES}, "no NUL"),
        ("npz", {"a" * 70_000: ONES}, "65,535 bytes"),
        ("npz", {"a": "text\0"}, "end a string"),
    ],
)
def test_what_a_format_would_lose_is_refused_before_writing(format, tree, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        write(tmp_path / "new" / "out", checkpoint(tree), format=format)
    assert not list(tmp_path.iterdir())
