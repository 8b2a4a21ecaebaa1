import gzip
import json
import os
import pickle
import struct
import zipfile

import msgpack
import numpy as np
import pytest
from flax.serialization import msgpack_serialize
from safetensors.numpy import save_file

from paramtree._core.errors import AccessError, FormatError
from paramtree._formats import limits
from paramtree._formats.open_path import open_path
from tests.formats.support import copy_case, problems, read_bits

FILES = [
    "safetensors-dtypes/model.safetensors",
    "safetensors-hf-sharded/model/model-00001-of-00003.safetensors",
    "safetensors-hf-sharded/model/model.safetensors.index.json",
    "npz-bigvision/model.npz",
    "flax-msgpack/state.msgpack",
    "torch-state-dict/pytorch_model.bin",
    "pickle-haiku-jax-0.4/params.pkl",
    "gguf-f16-q8/model.gguf",
    "equinox-leaves/model.eqx",
    "orbax-standard/ckpt/_METADATA",
    "orbax-0.1-pytree/ckpt/checkpoint",
    "orbax-0.1-pytree/ckpt/np/.zarray",
    "orbax-standard/ckpt/manifest.ocdbt",
]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
HARMS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) * 2 // 3],
    "zero bytes": lambda data: bytes(len(data)),
    "git-LFS pointer": lambda data: POINTER,
    "web page": lambda data: b"\n<!DOCTYPE html><html>Sign in</html>",
}


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("cause", HARMS)
def test_damage_names_the_file_the_cause_and_a_safe_fix(tmp_path, file, cause):
    case, opened = file.split("/")[:2]
    copy_case(case, tmp_path)
    (tmp_path / file).write_bytes(HARMS[cause]((tmp_path / file).read_bytes()))
    with pytest.raises(FormatError) as raised:
        open_path(tmp_path / case / opened)
    error = raised.value
    assert error.path == str(tmp_path / file) and cause in error.cause and error.fix
    assert "pickle" not in error.fix and "weights_only" not in error.fix


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b"weights", mtime=0), "compressed archive"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "truncated or damaged: h5py"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "not a checkpoint in a known format"),
        (b'{"hidden_size": 768}', "JSON, but"),
        (b"\x1b[2J and more text", r"\\x1b\[2J"),
        (pickle.dumps("text"), "no arrays"),
    ],
)
def test_other_kinds_of_file_are_told_what_they_are(tmp_path, content, cause):
    (tmp_path / "w").write_bytes(content)
    with pytest.raises(FormatError, match=cause):
        open_path(tmp_path / "w")


@pytest.mark.parametrize("member", ["notes.txt", "folder/notes.txt"])
def test_a_zip_of_something_else_is_told_so(tmp_path, member):
    with zipfile.ZipFile(tmp_path / "w.zip", "w") as archive:
        archive.writestr(member, "text")
    with pytest.raises(FormatError, match="not an npz, a PyTorch"):
        open_path(tmp_path / "w.zip")


def test_a_directory_with_no_checkpoint_says_what_it_has(tmp_path):
    with pytest.raises(FormatError, match="holds no checkpoint"):
        open_path(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FormatError, match=r"holds no checkpoint, only 'config\.json'"):
        open_path(tmp_path)


def test_a_pipe_is_refused_instead_of_waited_on(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    with pytest.raises(FormatError, match="a pipe"):
        open_path(tmp_path)


def test_a_failing_disk_is_not_blamed_on_the_checkpoint(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(5, "Input/output error")

    np.save(tmp_path / "w.npy", np.ones(3))
    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(AccessError, match=r"w\.npy: it cannot be read \(Input/output error\)"):
        open_path(tmp_path / "w.npy")


@pytest.mark.parametrize(
    "save", [save_file, lambda tree, path: path.write_bytes(msgpack_serialize(tree))]
)
def test_a_tolerant_reading_keeps_the_leaves_before_a_cut(tmp_path, save):
    save({"a": np.ones(100), "b": np.ones(100)}, path := tmp_path / "w")
    os.truncate(path, path.stat().st_size - 10)
    read, found = problems(path)
    assert read == ["a"] and found and all("truncated" in finding for finding in found)


def test_a_zeroed_tail_of_msgpack_is_not_read_as_keys(tmp_path):
    data = msgpack_serialize({"a": np.ones(100), "b": np.ones(100)})
    for keep in (len(data) // 3, len(data) // 2 + 1):
        (tmp_path / "w").write_bytes(data[:keep].ljust(len(data), b"\0"))
        with pytest.raises(FormatError, match="damaged"):
            read_bits(tmp_path / "w")


def safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, start, stop):
    return {"dtype": "U8", "shape": shape, "data_offsets": [start, stop]}


def nested(wrap, depth):
    tree = 1
    for _ in range(depth):
        tree = wrap(tree)
    return tree


REFUSED = {
    "overlap": safetensors({"a": entry([2], 0, 2), "b": entry([2], 1, 3)}, b"abc"),
    "does not fit its shape": safetensors({"a": entry([3], 0, 2)}, b"ab"),
    "follow its last array": safetensors({"a": entry([1], 0, 1)}, b"ab"),
    "one key twice": safetensors(b'{"a": {}, "a": {}}'),
    "not a list of lengths": safetensors({"a": entry([-1, -1], 0, 1)}, b"a"),
    "bytes of metadata": struct.pack("<Q", 1 << 31) + b"{}",
    "bytes in an array": safetensors({"a": entry([0, 1 << 62], 0, 0)}),
    "axes in an array": safetensors({"a": entry([1] * 33, 0, 1)}, b"a"),
    "levels of nesting": msgpack.packb(nested(lambda tree: {"a": tree}, 101)),
    "100 levels": pickle.dumps(nested(lambda tree: [tree], 101)),
    "10,000,000 leaves": b"\xdf\0\xff\xff\xff\xa1a\x01",
    "000 leaves": b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0),
    "for a pickle of its size": pickle.dumps(nested(lambda tree: [tree, tree], 60)),
    "is truncated": b"\x80\x04\x8e" + struct.pack("<Q", 1 << 60),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_impossible_header_is_refused(tmp_path, cause):
    (tmp_path / "w").write_bytes(REFUSED[cause])
    with pytest.raises(FormatError, match=cause):
        open_path(tmp_path / "w")


def test_nesting_up_to_the_limit_opens(tmp_path):
    tree = nested(lambda tree: {"a": tree}, limits.DEPTH.most)
    for dumps in (msgpack.packb, pickle.dumps):
        (tmp_path / "w").write_bytes(dumps(tree))
        assert list(open_path(tmp_path / "w")) == ["/".join("a" * limits.DEPTH.most)]
