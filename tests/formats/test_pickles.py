import argparse
import collections
import dataclasses
import enum
import os
import pickle
import pickletools

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from paramtree._core.errors import FormatError
from paramtree._formats.files.pickle import machine
from paramtree._formats.open_path import open_path
from tests.formats.support import bits, read_bits

W = np.arange(6, dtype=np.float32).reshape(2, 3)
protocols = pytest.mark.parametrize("protocol", range(6))


@dataclasses.dataclass
class Config:
    rate: float
    weights: np.ndarray


@dataclasses.dataclass(slots=True)
class Slotted:
    w: np.ndarray


class Mode(enum.Enum):
    TRAIN = "train"


@pytest.fixture
def dumped(tmp_path):
    def dump(tree, protocol=4):
        (path := tmp_path / "w.pkl").write_bytes(pickle.dumps(tree, protocol))
        return path

    return dump


def test_the_machine_knows_every_opcode_that_python_documents():
    known = {*machine._VALUES, *machine._EFFECTS, pickle.STOP}
    assert known == {opcode.code.encode("latin-1") for opcode in pickletools.opcodes}


@protocols
def test_nothing_that_a_pickle_names_is_called(dumped, tmp_path, protocol):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert read_bits(dumped({"w": W, "other": Maker()}, protocol)) == {"w": bits(W)}
    assert not (tmp_path / "made").exists()


@protocols
def test_unknown_objects_give_their_attributes(dumped, protocol):
    tree = {
        "config": Config(0.5, W),
        "args": argparse.Namespace(arch="vit", depth=3),
        "frozen": flax.core.freeze({"a": {"w": W}}),
        "ordered": collections.OrderedDict(w=W),
        "default": collections.defaultdict(list, w=W),
        "queue": collections.deque([W]),
        "adam": optax.ScaleByAdamState(np.int32(1), W, W),
        "flat": {("a", "b"): W, Mode.TRAIN: W, 3: 1j},
    }
    checkpoint = open_path(dumped(tree, protocol))
    assert sorted(checkpoint) == [
        *("adam/0", "adam/1", "adam/2", "args/depth", "config/rate", "config/weights"),
        *("default/w", "flat/3", "flat/a/b", "flat/train", "frozen/a/w", "ordered/w", "queue/0"),
    ]
    assert checkpoint.strings == {"args/arch": "vit"}
    assert checkpoint["config/rate"].read() == 0.5 and checkpoint["flat/3"].read() == 1j
    assert bits(checkpoint["frozen/a/w"].read()) == bits(W)


def test_slots_are_attributes_too(dumped):
    assert read_bits(dumped(Slotted(W))) == {"w": bits(W)}


def test_jax_arrays_keys_and_nnx_state_are_read(dumped):
    state = nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    key = jax.random.key(7, impl="rbg")
    checkpoint = open_path(dumped({"state": state, "key": key, "half": jnp.bfloat16(W)}))
    assert sorted(checkpoint) == ["half", "key", "state/bias/value", "state/kernel/value"]
    assert bits(checkpoint["state/kernel/value"].read()) == bits(state["kernel"][...])
    assert bits(checkpoint["half"].read()) == bits(jnp.bfloat16(W))
    assert bits(checkpoint["key"].read()) == bits(jax.random.key_data(key))
    assert checkpoint["key"].key_impl == "rbg"


def test_one_array_twice_is_a_tie_and_an_equal_array_or_a_scalar_is_not(dumped):
    scalar = np.float32(1)
    leaves = open_path(dumped({"a": W, "b": W, "c": W.copy(), "s": scalar, "t": scalar}))
    assert leaves["a"].identity == leaves["b"].identity != leaves["c"].identity
    assert leaves["s"].identity is None


def test_a_reference_back_to_a_parent_is_left_out(dumped):
    tree = {"w": W, "child": {}}
    tree["child"]["parent"] = tree
    assert read_bits(dumped(tree)) == {"w": bits(W)}


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_opening_does_not_read_the_arrays(dumped, protocol, monkeypatch):
    big = np.random.default_rng(0).normal(size=(600, 500))
    path, sizes, preadv = dumped({"w": big, "v": big + 1}, protocol), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: sizes.append(preadv(*args)) or sizes[-1])
    checkpoint = open_path(path)
    assert 0 < sum(sizes) < 10_000
    assert np.array_equal(checkpoint["v"].read(slice(400, 500)), big[400:500] + 1)
    assert np.array_equal(checkpoint["w"].read(), big)


def test_python_2s_strings_are_keys_and_array_bytes(tmp_path):
    class Python2(pickle._Pickler):
        def save_string(self, text):
            data = text if isinstance(text, bytes) else text.encode()
            self.write(pickle.BINSTRING + len(data).to_bytes(4, "little") + data)

        dispatch = pickle._Pickler.dispatch | {bytes: save_string, str: save_string}

    with open(path := tmp_path / "w.pkl", "wb") as file:
        Python2(file, 2).dump({"blobs": {"w": W}})
    assert bits(pickle.loads(path.read_bytes(), encoding="latin1")["blobs"]["w"]) == bits(W)
    assert read_bits(path) == {"blobs/w": bits(W)}


def test_several_dumps_in_one_file_are_numbered(tmp_path):
    (path := tmp_path / "w.pkl").write_bytes(pickle.dumps({"w": W}) + pickle.dumps(3))
    assert list(open_path(path)) == ["0/w", "1"]


def test_a_dict_saved_by_numpy_is_read_as_a_tree(tmp_path):
    np.save(tmp_path / "w.npy", {"layer": {"w": W}})
    np.savez(tmp_path / "w.npz", layer={"w": W}, note="hello", names=np.array(["a", "bc"]))
    assert read_bits(tmp_path / "w.npy") == read_bits(tmp_path / "w.npz") == {"layer/w": bits(W)}
    assert open_path(tmp_path / "w.npz").strings == {"note": "hello", "names": "a\nbc"}


def test_arrays_kept_out_of_band_are_refused(tmp_path):
    data = pickle.dumps({"w": W}, 5, buffer_callback=lambda _: False)
    (tmp_path / "w.pkl").write_bytes(data)
    with pytest.raises(FormatError, match="kept outside"):
        open_path(tmp_path / "w.pkl")


@protocols
def test_a_masked_array_gives_its_data_and_its_mask(tmp_path, protocol):
    tree = {"c": np.ma.array(W, mask=W > 3), "f": np.ma.array(W.T, mask=W.T == 1)}
    (tmp_path / "w.pkl").write_bytes(pickle.dumps(tree, protocol))
    expected = {f"{n}/{x}": bits(getattr(tree[n], x)) for n in tree for x in ("data", "mask")}
    assert read_bits(tmp_path / "w.pkl") == expected


def test_only_a_state_dict_loses_its_metadata_attribute(tmp_path):
    state = collections.OrderedDict(w=W)
    state._metadata = {"": {"version": 1}}
    tree = {"state": state, "other": argparse.Namespace(_metadata={"mean": W})}
    (tmp_path / "w.pkl").write_bytes(pickle.dumps(tree))
    assert read_bits(tmp_path / "w.pkl") == {"state/w": bits(W), "other/_metadata/mean": bits(W)}
