"""Writes what the tests pin, with the release itself. What it has written is never changed.

`0.1.0/` comes from commit aff742e, and `fe428bf/` from that commit. With this folder copied into a
checkout of a release:

    python -m tests.release.write NEW_FOLDER
"""

import contextlib
import json
import re
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import paramtree as pt
from tests.release import interface, models
from tests.release.values import ARRAYS, FILES, NOTE, SCALARS

# Reachable, but made and used only by the package itself, and not in its manual.
INTERNAL = re.compile(
    r"paramtree\.(Checkpoint|Leaf|MergePlan)$"
    r"|.*\.rules\[\]"
    r"|open_checkpoint\(\)\.(audit|stored_tree|from_tree)"
    r"|.*\.(of|histogram|filtered_from)\b"
    r"|open_checkpoint\(\)\.leaves\[\]"
)
LEAF = {"shape", "dtype", "dtype_name", "size", "nbytes", "read"}


def write_checkpoints(folder):
    tree = pt.tree_unflatten((ARRAYS | SCALARS).items())
    tree["layers"] = [tree["layers"]["0"], tree["layers"]["1"]]
    for name in FILES:
        pt.save(folder / name, tree | {"rng": jax.random.key(42), "note": NOTE})


def write_rules(folder):
    """Writes the typed rules as the release spells them."""
    typed = Path(__file__).with_name("every_rule_2.toml")
    pt.write_rules(folder / "rules.toml", pt.read_rules(typed))


def write_step(folder):
    items = {"params": pt.tree_unflatten(ARRAYS.items()), "progress": SCALARS}
    pt.save(folder / "run/7", items, format="orbax-step")


def write_model_folder(folder):
    with tempfile.TemporaryDirectory() as scratch:
        models.llama().save_pretrained(scratch)
        pt.convert(scratch, folder / "llama", format="huggingface", max_shard_size=1500)
    np.save(folder / "llama_logits.npy", models.llama_logits(models.llama()))


def write_recordings(folder):
    pt.save(folder / "torch_run.safetensors", pt.record(models.torch_mlp(), models.X))
    pt.save(folder / "jax_run.npz", pt.record(models.mlp(), models.X))


def is_promised(path):
    leaf_member = re.match(r"open_checkpoint\(\)\[\]\.(\w+)", path)
    return leaf_member[1] in LEAF if leaf_member else not INTERNAL.match(path)


def write_interface(folder):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        interface.write_inputs()
        found = interface.describe()
    for part in ("names", "signatures"):
        found[part] = {path: v for path, v in found[part].items() if is_promised(path)}
    for path, names in found["names"].items():
        if path != "paramtree":
            names[:] = [name for name in names if is_promised(f"{path}.{name}")]
    parts = [
        f'"{part}": {{\n'
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(entries.items()))
        + "\n}"
        for part, entries in found.items()
    ]
    (folder / "interface.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir()
    write_checkpoints(folder)
    write_rules(folder)
    write_step(folder)
    write_model_folder(folder)
    write_recordings(folder)
    write_interface(folder)
