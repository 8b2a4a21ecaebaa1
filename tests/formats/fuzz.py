"""Damages checkpoints at random and reads them, under a cap on memory and on time.

    python -m tests.formats.fuzz SEED ROUNDS [FOLDER OF MORE FILES]

A reading must give a result or a FormatError. Anything else is printed, and the status is 1.
"""

import collections
import faulthandler
import itertools
import json
import pickle
import random
import re
import resource
import shutil
import sys
import tempfile
import traceback
import warnings
import zipfile
from pathlib import Path

import h5py
import numpy as np
import onnx
from onnx.numpy_helper import from_array

from paramtree._core.errors import FormatError
from paramtree._core.leaves import regions
from paramtree._formats.open_path import open_path
from tests.formats.support import CORPUS

MEMORY_BYTES = 4 << 30
SECONDS_A_READING = 30
EXTREMES = [b"\0", b"\1", b"\x7f", b"\x80", b"\xff", b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f"]
JSON_VALUES = [*b'null true -1 0 1.5 1e999 "" "x" "../x" [] {} [[]] [1] 4294967296 999999'.split()]
JSON_VALUES += [b"9" * 30, b'"\\ud800"', b'"\\u0000"']


def subjects(folder):
    """Paths to open, each with the files under it that may be damaged."""
    for expected in sorted(CORPUS.glob("*/expected.json")):
        case = Path(shutil.copytree(expected.parent, folder / expected.parent.name))
        (case / "expected.json").unlink()
        files = sorted(file for file in case.rglob("*") if file.is_file())
        yield case / json.loads(expected.read_text())["path"], files
    w = np.arange(120, dtype=np.float32).reshape(2, 3, 20)
    tree = {"a": [w, w.T, w.transpose(1, 0, 2), np.float16(1)], "b": collections.OrderedDict(c=1j)}
    tree["text"] = np.array(["a", "bc"])
    for protocol in (0, 2, 5):
        (folder / f"{protocol}.pkl").write_bytes(pickle.dumps(tree, protocol))
    np.savez_compressed(folder / "deflated.npz", w=w, f=w.T, text="text", objects={"w": w})
    with h5py.File(folder / "m.weights.h5", "w") as file:
        file["layers/dense/vars/0"], file["text"] = w, "a"
        file["layers/dense/vars"].attrs["name"] = "fc"
        file.create_dataset("zipped", data=w, compression="gzip")
    large = onnx.helper.make_tensor("listed", onnx.TensorProto.INT64, [2100], range(2100))
    constant = onnx.helper.make_node("Constant", [], ["c"], value_ints=[1, 2])
    graph = onnx.helper.make_graph([constant], "net", [], [], [from_array(w, "w"), large])
    onnx.save(onnx.helper.make_model(graph), folder / "m.onnx")
    for file in sorted(folder.glob("*.*")):
        if file.is_file():
            yield file, [file]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, choice = rng.randrange(len(data) + 1), rng.randrange(8)
        values = list(re.finditer(rb'"[^"]*"|\d+|\[[\d, ]*\]|true|false|null', data))
        if choice == 0:
            del data[at:]
        elif choice == 1:
            data[at:] = bytes(len(data) - at)
        elif choice == 2:
            patch = rng.choice(EXTREMES)
            data[at : at + len(patch)] = patch
        elif choice == 3:
            other = rng.randrange(len(data) + 1)
            data[at : at + rng.randrange(8)] = data[other : other + rng.randrange(16)]
        elif choice in (4, 5) and values and b"{" in data[:99]:
            start, stop = rng.choice(values).span()
            patch = rng.choice(JSON_VALUES)
            data[start:stop] = patch if data[:1] == b"{" else patch.ljust(stop - start)
        elif at < len(data):
            data[at] = rng.choice([data[at] ^ 1 << rng.randrange(8), rng.randrange(256)])
    return bytes(data)


def harm(file, rng):
    if rng.random() < 0.03:
        file.unlink()
    elif zipfile.is_zipfile(file) and rng.random() < 0.6:  # Under a checksum that holds.
        with zipfile.ZipFile(file) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        name = rng.choice([name for name in members if name.endswith((".pkl", ".npy", ".h5"))])
        members[name] = mutate(members[name], rng)
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    else:
        file.write_bytes(mutate(file.read_bytes(), rng))


def read(path, tolerant):
    with open_path(path, tolerant=tolerant) as checkpoint:
        for leaf in checkpoint.values():
            for region in itertools.islice(regions.tiles(regions.whole(leaf.shape), 1 << 16), 4):
                try:
                    assert leaf.fetch(region).shape == regions.extent(region)
                except FormatError:
                    break
        list(checkpoint.audit())


def main(seed, rounds, extra=None):
    rng, outcomes = random.Random(seed), collections.Counter()
    warnings.simplefilter("error")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    with tempfile.TemporaryDirectory() as folder:
        if extra:
            shutil.copytree(extra, folder, dirs_exist_ok=True)
        for path, files in list(subjects(Path(folder))):
            for _ in range(rounds):
                file = rng.choice(files)
                original = file.read_bytes()
                harm(file, rng)
                faulthandler.dump_traceback_later(SECONDS_A_READING, exit=True)
                try:
                    read(path, tolerant=rng.random() < 0.5)
                    outcomes["result"] += 1
                except FormatError:
                    outcomes["FormatError"] += 1
                except Exception:
                    outcomes["other"] += 1
                    print(file, traceback.format_exc(-3), file=sys.stderr)
                file.write_bytes(original)
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps(outcomes))
    return bool(outcomes["other"])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]))
