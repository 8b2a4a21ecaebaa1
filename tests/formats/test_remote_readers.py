"""On a server, a failure is not an absence, and two saves are never mixed."""

import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import save_file

import paramtree as pt
from paramtree._storage.remote import client
from tests.storage import servers


@pytest.fixture
def served(tmp_path):
    with servers.web_server(servers.Site(tmp_path)) as url:
        yield url


@pytest.mark.parametrize(
    ("path", "failing"),
    [
        ("run/5/head.safetensors", "/run/5/model.safetensors.index.json"),
        ("run/5/consolidated.00.pth", "/run/5/"),
        ("run/7/", "/run/"),
        ("run/7/", "/run/7/ema.npz"),
    ],
)
@pytest.mark.parametrize("status", [403, 500])
def test_only_a_denial_beside_the_path_is_passed(
    tmp_path, served, monkeypatch, path, failing, status
):
    for name in ("5/head.safetensors", "5/consolidated.00.pth", "7/model.safetensors", "7/ema.npz"):
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        save_file({"w": np.ones(())}, tmp_path / "run" / name)
    get = servers._Files.do_GET

    def fail(handler):
        return handler.send_error(status) if handler.path == failing else get(handler)

    monkeypatch.setattr(servers._Files, "do_GET", fail)
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0)
    if status == 403 and not failing.endswith(".npz"):
        assert list(pt.load(f"{served}/{path}")) == ["w"]
    else:
        with pytest.raises(pt.AccessError if status == 500 else pt.FormatError, match=failing[-4:]):
            pt.load(f"{served}/{path}")


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("record", [True, False])
@pytest.mark.parametrize("second", [2.0, None])
def test_plain_zarr_that_is_saved_again_while_it_is_read_is_an_error(
    tmp_path, ranges, record, second
):
    def save(value):
        saver = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False))
        saver.save(tmp_path / "tree", {"a": np.full(4, value), "b": np.full(4, value)}, force=True)
        if not record:
            (tmp_path / "tree/_CHECKPOINT_METADATA").unlink()

    save(1.0)
    site = servers.Site(tmp_path, ranges=ranges)
    with servers.web_server(site) as url, pt.open_checkpoint(f"{url}/tree/") as tree:
        assert tree["a"].read().tolist() == [1] * 4
        if second:
            save(second)
        else:
            shutil.rmtree(tmp_path / "tree")
        with pytest.raises(pt.AccessError, match="changed while it was being read"):
            tree["b"].read()
