"""A destination holds the old checkpoint or the new one, whatever happens in between."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paramtree._core.errors import AccessError, FormatError, OverwriteError, UsageError
from paramtree._core.leaves.leaf import HeldLeaf
from paramtree._formats.write import write
from paramtree._storage import local_destination
from tests.formats.support import CORPUS
from tests.formats.test_writers import FORMATS, ONES, checkpoint, restore

OLD, NEW = checkpoint({"w": ONES}), checkpoint({"w": 2 * ONES})

CHILD = """
import resource, sys
import numpy as np
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.errors import AccessError
from paramtree._core.leaves.leaf import HeldLeaf
from paramtree._formats.write import write

path, format, fate = sys.argv[1:]

class Stall(HeldLeaf):
    def fetch(self, region, scratch=None):
        print("halfway", flush=True)
        sys.stdin.read()

noise = np.random.default_rng(0).random(1 << 17)
last = Stall(noise) if fate == "kill" else HeldLeaf(noise)
if fate == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    source = Checkpoint({"a": HeldLeaf(noise), "b": last}, Origin("memory", "tree"))
    write(path, source, format=format, overwrite=True)
except AccessError as error:
    print(error, "jax" in sys.modules)
"""


class During(HeldLeaf):
    """Runs a function in the middle of a write."""

    def __init__(self, action):
        super().__init__(ONES)
        self.action = action

    def fetch(self, region, scratch=None):
        self.action()
        return super().fetch(region)


def child(path, format, fate):
    command = [sys.executable, "-c", CHILD, path, format, fate]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def value(path, format):
    return restore(path, format)["w"][0]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("existing", [True, False])
def test_a_kill_leaves_the_destination_as_it_was(format, existing, tmp_path):
    path = tmp_path / "out"
    if existing:
        write(path, OLD, format=format)
    with child(path, format, "kill") as process:
        assert process.stdout.readline() == "halfway\n"
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert value(path, format) == 1 if existing else not path.exists()
    write(path, NEW, format=format, overwrite=existing)
    assert value(path, format) == 2


@pytest.mark.parametrize("format", FORMATS)
def test_a_failing_disk_leaves_the_old_checkpoint_and_no_draft(format, tmp_path):
    path = tmp_path / "out"
    write(path, OLD, format=format)
    with child(path, format, "full") as process:
        said = process.stdout.read()
    assert said.startswith(f"Could not write {path}: File too large. Check")
    assert said.endswith(" False\n"), "writing should not import JAX"
    assert value(path, format) == 1
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("error", [FormatError("in", "cut", "Copy it"), KeyboardInterrupt()])
def test_an_error_of_the_source_passes_through_and_leaves_nothing(format, error, tmp_path):
    def fail():
        raise error

    with pytest.raises(type(error)):
        write(tmp_path / "out", checkpoint({"a": ONES, "b": During(fail)}), format=format)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("old", ["npz", "orbax"])
@pytest.mark.parametrize("new", ["npz", "orbax"])
@pytest.mark.parametrize("can_swap", [True, False])
def test_only_overwrite_replaces(old, new, can_swap, monkeypatch, tmp_path):
    if not can_swap:
        monkeypatch.setattr(local_destination, "_rename", lambda *_: False)
    path = tmp_path / "out"
    write(path, OLD, format=old)
    with pytest.raises(OverwriteError, match="overwrite=True"):
        write(path, NEW, format=new)
    assert value(path, old) == 1
    write(path, NEW, format=new, overwrite=True)
    assert value(path, new) == 2
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("format", ["npz", "orbax"])
def test_what_appears_during_the_write_is_not_replaced(format, tmp_path):
    path = tmp_path / "out"
    rival = During(lambda: write(path, NEW, format=format))
    with pytest.raises(OverwriteError):
        write(path, checkpoint({"w": rival}), format=format)
    assert value(path, format) == 2


@pytest.mark.parametrize("format", FORMATS)
def test_the_destination_can_be_the_source(format, tmp_path):
    path = tmp_path / "out"
    write(path, OLD, format=format)

    class Tripled(HeldLeaf):
        def fetch(self, region, scratch=None):
            return 3 * restore(path, format)["w"][region]

    write(path, checkpoint({"w": Tripled(ONES)}), format=format, overwrite=True)
    assert value(path, format) == 3


@pytest.mark.parametrize(
    "stored",
    [
        "orbax-0.1-pytree/ckpt",
        "orbax-0.4-mixed-aggregate/ckpt",
        "orbax-zarr2-plain/ckpt",
        "orbax-standard/ckpt",
    ],
)
def test_overwrite_replaces_an_orbax_checkpoint_of_any_age(stored, tmp_path):
    path = shutil.copytree(CORPUS / stored, tmp_path / "out")
    write(path, NEW, overwrite=True)
    assert value(path, "orbax") == 2


@pytest.mark.parametrize("stored", [None, "orbax-standard/ckpt", "orbax-manager-default/run"])
@pytest.mark.parametrize("format", ["npz", "orbax"])
def test_overwrite_never_deletes_more_than_one_checkpoint(stored, format, tmp_path):
    path = tmp_path / "out"
    if stored:
        shutil.copytree(CORPUS / stored, path)
    if stored != "orbax-manager-default/run":
        path.mkdir(exist_ok=True)
        (path / "thesis.tex").write_text("years of work")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(OverwriteError, match="never replaced"):
        write(path, NEW, format=format, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_an_empty_directory_takes_an_orbax_checkpoint(tmp_path):
    (tmp_path / "out").mkdir()
    write(tmp_path / "out", NEW)
    assert value(tmp_path / "out", "orbax") == 2


def test_a_pipe_and_the_working_directory_are_never_replaced(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OverwriteError, match="working directory"):
        write(".", NEW, overwrite=True)
    os.mkfifo("w.npz")
    with pytest.raises(OverwriteError, match="not a regular file"):
        write("w.npz", NEW, overwrite=True)


@pytest.mark.parametrize("format", ["npz", "orbax"])
def test_a_link_is_replaced_and_what_it_pointed_to_is_kept(format, tmp_path):
    write(tmp_path / "blob", OLD, format=format)
    (tmp_path / "link").symlink_to("blob")
    write(tmp_path / "link", NEW, format=format, overwrite=True)
    assert (value(tmp_path / "blob", format), value(tmp_path / "link", format)) == (1, 2)
    assert sorted(os.listdir(tmp_path)) == ["blob", "link"]


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    write(path := tmp_path / "w.npz", OLD)
    path.chmod(0o600)
    write(path, NEW, overwrite=True)
    assert path.stat().st_mode & 0o777 == 0o600


def test_home_is_expanded_and_parents_are_created(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("~/a/b/W.NPZ", NEW)
    assert np.load(tmp_path / "a/b/W.NPZ")["w"][0] == 2


@pytest.mark.parametrize("name", ["llama-3.1/", "llama-3.1", "Qwen2.5-7B", "model.v2/"])
def test_a_dot_in_a_folders_name_is_no_suffix(name, tmp_path):
    write(f"{tmp_path}/{name}", NEW)
    assert value(tmp_path / name, "orbax") == 2


def test_a_file_in_place_of_a_folder_is_a_short_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(AccessError, match="Not a directory"):
        write(tmp_path / "file" / "w.npz", NEW)


@pytest.mark.parametrize(
    ("path", "format", "message"),
    [
        ("model.pt", None, "'model.pt' names no format .* set format to one of 'orbax'"),
        ("model", "gguf", "'gguf' cannot be written"),
        ("hf://owner/repo/w.npz", None, "is a URL.* then upload"),
        (Path("s3://bucket/w.npz"), None, "has lost a slash"),
        ("s3://bucket/", None, "a whole bucket"),
        ("hf/", "safetensors", "names a folder.*'hf/model.safetensors', or .*'huggingface'"),
        ("w.npz/", None, "names a folder"),
        ("", None, "not a path"),
    ],
)
def test_a_destination_that_cannot_be_used_gives_the_fix(
    path, format, message, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        write(path, NEW, format=format)
    assert not os.listdir(tmp_path)
