"""Files that change while they are open, and the stamps that tell their versions apart."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import paramtree as pt

KINDS = ["safetensors", "npz", "msgpack", "pkl", "ocdbt", "zarr2", "zarr3"]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(stem, kind, value):
    tree, path = {name: np.full((50, 100), value, "f4") for name in "ab"}, Path(f"{stem}.{kind}")
    if kind == "pkl":
        path.write_bytes(pickle.dumps(tree))
    elif kind in ("ocdbt", "zarr2", "zarr3"):
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=kind == "ocdbt", use_zarr3=kind == "zarr3")
        ocp.Checkpointer(handler).save(path.absolute(), tree)
    else:
        pt.save(path, tree)
    return path


def copy_over(new, old):
    if new.is_dir():
        shutil.copytree(new, old, dirs_exist_ok=True, copy_function=shutil.copyfile)
    else:
        shutil.copyfile(new, old)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_rewritten_in_place_is_an_error_and_has_new_stamps(kind):
    latest, new = write("latest", kind, 1), write("new", kind, 2)
    with pt.open_checkpoint(latest) as checkpoint:
        stamps = {leaf.stamp for leaf in checkpoint.values()}
        assert len(stamps) == 2 and None not in stamps
        assert {leaf.stamp for leaf in pt.open_checkpoint(latest.absolute()).values()} == stamps
        assert checkpoint["a"].read()[0, 0] == 1
        copy_over(new, latest)
        with pytest.raises(pt.FormatError, match="changed after it was opened"):
            checkpoint["b"].read()
    assert stamps.isdisjoint(leaf.stamp for leaf in pt.open_checkpoint(latest).values())


@pytest.mark.parametrize("kind", ["ocdbt", "zarr2"])
def test_a_folder_swapped_for_an_older_one_is_an_error(kind):
    older, latest = write("older", kind, 2), write("latest", kind, 1)
    leaf = pt.open_checkpoint(latest)["a"]
    latest.rename("aside")
    older.rename(latest)
    with pytest.raises(pt.FormatError, match="changed after it was opened"):
        leaf.read()


def test_a_rewrite_that_puts_the_time_back_is_noticed():
    latest, new = write("latest", "safetensors", 1), write("new", "safetensors", 2)
    leaf, before = pt.open_checkpoint(latest)["a"], latest.stat()
    while latest.stat().st_ctime_ns == before.st_ctime_ns:  # The clock may be coarse.
        copy_over(new, latest)
        os.utime(latest, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(pt.FormatError, match="changed after it was opened"):
        leaf.read()


@pytest.mark.parametrize("change", ["replace", "move", "delete", "link", "chmod"])
def test_a_file_whose_bytes_are_untouched_gives_its_old_values(change):
    latest, new = write("latest", "safetensors", 1), write("new", "safetensors", 2)
    leaf = pt.open_checkpoint(latest)["a"]
    {
        "replace": lambda: new.replace(latest),
        "move": lambda: latest.rename("old"),
        "delete": latest.unlink,
        "link": lambda: os.link(latest, "backup"),
        "chmod": lambda: latest.chmod(0o400),
    }[change]()
    assert leaf.read()[0, 0] == 1


@pytest.mark.parametrize(
    ("typed", "blamed"),
    [
        (r"C:\models\typo.npz", r"C:\models\typo.npz"),
        (r"C:\models\typo.npz:params", r"C:\models\typo.npz"),
        ("runs/10:30:00/typo.npz", "runs/10:30:00/typo.npz"),
        ("runs/10:30:00/typo.npz:params/img", "runs/10:30:00/typo.npz"),
        ("runs/11:30:00/w.npz", "runs/11:30:00/w.npz"),
        ("rnus:params/img", "rnus"),
    ],
)
def test_a_missing_path_with_colons_is_named_whole(typed, blamed):
    os.makedirs("runs/10:30:00")
    with pytest.raises(pt.MissingPathError) as raised:
        pt.open_checkpoint(typed)
    assert raised.value.path == blamed
