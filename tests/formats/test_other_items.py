"""Whatever a folder holds, each array is in the result or its file is named to the user."""

import json
import random
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax.serialization import msgpack_serialize
from safetensors.numpy import save_file

import paramtree as pt

FILES = """
    model.safetensors model.fp16.safetensors adapter_model.safetensors pytorch_model.bin
    flax_model.msgpack optimizer.pt ema.npz ema.pkl consolidated.00.pth consolidated.01.pth
    step_3.npz step_3.safetensors step_4.npz checkpoint_7 vae_1 vae_2 weights model.onnx
    head.params step_5.tar
"""
FOLDERS = ["", "", "", "", "unet", "checkpoint-1", "checkpoint-2", "5", "5/params", "a/b"]
SETS = [
    ("model-{:05}-of-{:05}.safetensors", "model.safetensors.index.json"),
    ("model-{}-of-{}.fp16.safetensors", "model.safetensors.index.fp16.json"),
    ("x_{:02}-of-{:02}.npz", "x.npz.index.json"),
]
ORBAX = -1
"""The value of the one Orbax tree that a folder may have."""


@pytest.fixture(scope="module")
def orbax_tree(tmp_path_factory):
    path = tmp_path_factory.mktemp("orbax") / "tree"
    ocp.PyTreeCheckpointer().save(path, {"w": np.array([ORBAX])})
    return path


def fill(root, rng, orbax_tree):
    """Fills a folder at random. Returns each array's value, with the paths that stand for it."""
    files = {}

    def write(path, *aliases):
        path.parent.mkdir(parents=True, exist_ok=True)
        tree = {f"w{(value := rng.getrandbits(30))}": np.array([value])}
        if path.suffix == ".npz":
            np.savez(path, **tree)
        elif path.suffix in ("", ".msgpack"):
            path.write_bytes(msgpack_serialize(tree))
        else:
            save_file(tree, path)
        files[path] = value, [path, *aliases]
        return f"w{value}"

    if rng.random() < 0.3:
        path = shutil.copytree(orbax_tree, root / rng.choice(FOLDERS), dirs_exist_ok=True)
        files[path] = ORBAX, [path]
    for _ in range(rng.randint(1, 4)):
        folder = root / rng.choice(FOLDERS)
        if rng.random() < 0.7:
            write(folder / rng.choice(FILES.split()))
            continue
        (shard, index), total = rng.choice(SETS), rng.randint(2, 3)
        paths = [folder / shard.format(number + 1, total) for number in range(total)]
        present = [path for path in paths if rng.random() < 0.9]
        owners = {write(path, *paths, folder / index): path.name for path in present}
        if owners and rng.random() < 0.5:
            (folder / index).write_text(json.dumps({"weight_map": owners}))
    return dict(files.values())


def is_named(path, root, origin):
    """Whether the origin names a path, or a directory that it is in."""
    steps = {*origin.other_steps}
    for part in path.relative_to(root).parts:
        digits = "".join(filter(str.isdigit, part))
        if any(part == item.rpartition("/")[2] for item in origin.other_items):
            return True
        if part in origin.metadata.get("unfinished", ()) or (digits and int(digits) in steps):
            return True
    return False


def test_every_array_in_a_folder_is_read_or_named(tmp_path, orbax_tree):
    opened = 0
    for seed in range(250):
        (root := tmp_path / f"case {seed}.d").mkdir()
        arrays = fill(root, random.Random(seed), orbax_tree)
        try:
            with pt.open_checkpoint(f"{root}::part") as checkpoint:
                read = {leaf.read().item() for leaf in checkpoint.values()}
        except pt.FormatError:
            continue
        opened += 1
        for value in arrays.keys() - read:
            named = any(is_named(path, root, checkpoint.origin) for path in arrays[value])
            assert named, (seed, arrays[value][0], checkpoint.origin)
    assert opened > 100
