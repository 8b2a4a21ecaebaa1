import json
import pickle
import subprocess
import sys

import equinox as eqx
import gguf
import ml_dtypes
import numpy as np
import pytest
from flax.serialization import msgpack_serialize

import paramtree as pt
from paramtree._core.errors import FormatError, MissingPackageError
from paramtree._formats.open_path import open_path
from tests.formats.support import CORPUS, bits, read_bits

W = np.random.default_rng(0).normal(size=(4, 256)).astype(np.float32)


def write_gguf(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("tokenizer.ggml.tokens", [str(token) for token in range(100)])
    writer.add_array("ranks", [1, 2])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q8_0", "Q4_K", "Q6_K", "IQ4_NL", "MXFP4"])
def test_gguf_blocks_read_as_the_package_dequantizes_them(tmp_path, kind):
    kind = gguf.GGMLQuantizationType[kind]
    shape = gguf.quant_shape_to_byte_shape((3, 512), kind)
    blocks = np.random.default_rng(0).integers(0, 120, shape, np.uint8)
    write_gguf(tmp_path / "w.gguf", {"w": (blocks, kind), "after": (W, None)})
    checkpoint, expected = open_path(tmp_path / "w.gguf"), gguf.dequantize(blocks, kind)
    assert bits(checkpoint["w"].read()) == bits(expected)
    assert bits(checkpoint["w"].read((slice(1, 3), slice(5, 300)))) == bits(expected[1:3, 5:300])
    assert bits(checkpoint["after"].read()) == bits(W)


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_gguf_gives_its_metadata_in_either_byte_order(tmp_path, order):
    write_gguf(tmp_path / "w.gguf", {"w": (W.copy(), None)}, endianess=order)
    assert read_bits(tmp_path / "w.gguf") == {"w": bits(W)}
    assert open_path(tmp_path / "w.gguf").origin.metadata == {
        "general.architecture": "llama",
        "tokenizer.ggml.tokens": "100 values",
        "ranks": [1, 2],
    }


def test_a_split_gguf_opens_by_its_folder(tmp_path):
    write_gguf(tmp_path / "w.gguf", {"a": (W, None), "b": (W + 1, None)}, split_max_tensors=1)
    assert read_bits(tmp_path) == {"a": bits(W), "b": bits(W + 1)}
    (tmp_path / "w-00002-of-00002.gguf").unlink()
    with pytest.raises(FormatError, match=r"00002-of-00002\.gguf: this shard is missing"):
        open_path(tmp_path)


def test_quantized_gguf_without_the_package_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(MissingPackageError, match="pip install gguf"):
        open_path(CORPUS / "gguf-f16-q8/model.gguf")


def test_safetensors_unpacks_four_bit_floats_low_half_first(tmp_path):
    header = json.dumps({"w": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]}}).encode()
    path = tmp_path / "w.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes([0x21, 0x43, 0xF7]))
    leaf = open_path(path)["w"]
    assert leaf.read().astype(float).tolist() == [[0.5, 1, 1.5], [2, 6, -6]]
    assert leaf.read(1).astype(float).tolist() == [2, 6, -6]


def test_safetensors_gives_its_metadata():
    origin = open_path(CORPUS / "safetensors-tied/model.safetensors").origin
    assert origin.metadata["head.weight"] == "embed.weight" and not origin.checksummed


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_npz_does_not_guess_what_one_raw_byte_is(tmp_path, dtype):
    np.savez(tmp_path / "w.npz", w=np.ones(3, dtype))
    with pytest.raises(FormatError, match=r"'w' is stored as raw bytes \(V1\)"):
        read_bits(tmp_path / "w.npz")
    assert "1 leaf" in open_path(tmp_path / "w.npz").origin.metadata["untyped"]


@pytest.mark.parametrize("save", [np.savez, lambda path, **x: path.write_bytes(pickle.dumps(x))])
def test_times_are_read_as_text(tmp_path, save):
    times = {"at": np.array(["2024-05-06T07:08", "NaT"], "M8[m]"), "took": np.timedelta64(3, "s")}
    save(tmp_path / "w.npz", w=W, **times)
    assert read_bits(tmp_path / "w.npz") == {"w": bits(W)}
    strings = open_path(tmp_path / "w.npz").strings
    assert strings == {"at": "2024-05-06T07:08\nNaT", "took": "3 seconds"}


def test_a_record_array_in_an_npz_is_left_out_only_on_request(tmp_path):
    log = np.zeros(2, [("step", "i4"), ("loss", "f4")])
    np.savez(tmp_path / "w.npz", w=W, log=log)
    with pytest.raises(FormatError, match=r"'log' of dtype 'a record'.*::part"):
        open_path(tmp_path / "w.npz")
    assert read_bits(tmp_path / "w.npz::part") == {"w": bits(W)}


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz])
def test_a_model_says_what_one_raw_byte_is(tmp_path, dtype):
    np.savez(path := tmp_path / "w.npz", old=W.astype(dtype))
    rules = [pt.Rename("old", "w")]
    merged = pt.merge_params(path, {"w": np.zeros(W.shape, dtype)}, rules=rules)
    assert bits(merged["w"]) == bits(W.astype(dtype))
    for other in (np.uint8, np.float32):
        with pytest.raises(pt.ParamtreeError):
            pt.merge_params(path, {"w": np.zeros(W.shape, other)}, match_dtype=True, rules=rules)


@pytest.mark.parametrize("length", [*range(4076, 4086), 100_000])
def test_equinoxs_line_of_hyperparameters_may_be_long(tmp_path, length):
    with open(tmp_path / "w.eqx", "wb") as file:
        file.write(json.dumps({"note": "x" * length}).encode() + b"\n")
        np.save(file, W)
    assert read_bits(tmp_path / "w.eqx") == {"0": bits(W)}
    assert open_path(tmp_path / "w.eqx").origin.metadata == {"note": "x" * length}


def test_one_npy_record_is_named_array_whatever_its_file_is_called(tmp_path):
    np.save(tmp_path / "a.npy", W)
    assert read_bits(tmp_path / "a.npy") == {"array": bits(W)}
    assert open_path(tmp_path / "a.npy").origin.format == "npy"


def test_equinoxs_line_of_hyperparameters_is_metadata(tmp_path):
    with open(tmp_path / "model", "wb") as file:
        file.write(b'{"depth": 3}\n')
        eqx.tree_serialise_leaves(file, [W])
    assert read_bits(tmp_path / "model") == {"0": bits(W)}
    assert open_path(tmp_path / "model").origin.metadata == {"depth": 3}


def test_an_npz_is_not_taken_for_pytorch_however_long_its_first_name(tmp_path):
    np.savez(tmp_path / "w.npz", **{"long/" * 1000 + "w": W})
    assert list(read_bits(tmp_path / "w.npz").values()) == [bits(W)]


def test_msgpack_keeps_its_keys_strings_and_empty_nodes(tmp_path):
    tree = {"mlp/~/linear": {"w": W}, "name": "vit", "none": None, "empty": {}, "n": -3}
    (tmp_path / "w").write_bytes(msgpack_serialize(tree))
    checkpoint = open_path(tmp_path / "w")
    w, n = checkpoint["mlp/~/linear/w"], checkpoint["n"]
    assert checkpoint.tree() == {**tree, "mlp/~/linear": {"w": w}, "n": n} and n.read() == -3


def test_two_keys_that_join_to_one_name_are_an_error(tmp_path):
    (tmp_path / "w").write_bytes(msgpack_serialize({"a/b": W, "a": {"b": W}}))
    with pytest.raises(
        FormatError, match=r"w: two leaves are named 'a/b': tree\['a'\]\['b'\]"
    ) as e:
        open_path(tmp_path / "w")
    assert e.value.fix == "Rename one of these keys in the program that saves it"


def test_listing_safetensors_imports_little_more_than_numpy():
    script = f"""
import sys
from paramtree._formats.open_path import open_path
open_path({str(CORPUS / "safetensors-dtypes/model.safetensors")!r})
print({{"ml_dtypes", "tensorstore", "fsspec", "zlib_ng", "concurrent"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
