"""Writes what the tests pin, with the release itself. What it has written is never changed.

`0.1.0/` comes from commit aff742e. With this folder copied into a checkout of it:

    python -m tests.release.write NEW_FOLDER
"""

import contextlib
import json
import re
import sys
import tempfile
from pathlib import Path

import jax

import paramtree as pt
from tests.release import interface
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
    """Writes the rules of `every_rule.toml` as the release spells a drafted file."""
    from paramtree._alignment.rule_files import to_toml

    text = to_toml(pt.read_rules(Path(__file__).with_name("every_rule.toml")))
    (folder / "rules.toml").write_text(text, encoding="utf-8")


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
    write_interface(folder)
