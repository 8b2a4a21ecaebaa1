"""`hf://` paths, on a mock of the Hub that redirects to another server, and on the real one."""

import os

import fsspec.config
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors import safe_open
from safetensors.numpy import save_file

import paramtree as pt
from paramtree._formats.open_path import open_path
from paramtree._storage.remote import client, http
from tests.formats.support import bits
from tests.storage import servers

MODEL, REPO = "openai-community/gpt2", "hf://owner/repo"
WEIGHTS = np.arange(50_000.0)
SHARDED = {"config": {}, "max_shard_size": 1}


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def hub(tmp_path, monkeypatch, empty_cache):
    (root := tmp_path / "repo").mkdir()
    save_file({"w": WEIGHTS}, root / "model.safetensors")
    site = servers.Site(root, redirects=True)
    with servers.web_server(site) as site.url, servers.web_server(site) as site.cdn:
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": site.url, "token": "dummy"})
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0.001)
        monkeypatch.setenv("https_proxy", site.url)  # A client that missed its endpoint stays here.
        yield site
    if hasattr(huggingface_hub, "close_session"):  # From 1.0, it keeps the proxy that it first saw.
        huggingface_hub.close_session()


def download(hub):
    return hf_hub_download("owner/repo", "model.safetensors", endpoint=hub.url, token="dummy")


def test_the_token_goes_to_the_hub_alone_whatever_netrc_says(hub, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login ann password dummy")
    checkpoint = open_path(REPO)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    hub.log, hub.signature = [], 1
    assert bits(checkpoint["w"].read()) == bits(WEIGHTS)
    sent = {("cdn" in request.path, request.authorization) for request in hub.log}
    assert sent == {(False, "Bearer dummy"), (True, None)}


def test_the_first_request_is_tried_again(hub):
    hub.statuses = [503, 429]
    assert list(open_path(REPO)) == ["w"]


def test_a_revision_is_resolved_once_and_every_file_comes_from_its_commit(hub):
    (hub.root / "model.safetensors").unlink()
    pt.convert({"a": WEIGHTS, "b": WEIGHTS}, hub.root / "m", format="huggingface", **SHARDED)
    assert len(pt.load(f"{REPO}/m")) == 2
    first, *others = (request.path for request in hub.log if "cdn" not in request.path)
    assert first.endswith("/revision/main") and all(hub.commit in path for path in others)


@pytest.mark.parametrize("answered", [0, 1])
def test_a_stalled_listing_times_out(hub, answered, monkeypatch):
    monkeypatch.setattr(http, "_TIMEOUT_SECONDS", (15, 0.3))
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0)
    hub.answers = answered
    with pytest.raises(pt.AccessError, match="Timeout"):
        open_path(REPO)


def test_a_pull_request_is_a_revision_and_no_step(hub):
    checkpoint = open_path(f"{REPO}@refs/pr/1")
    assert checkpoint.origin.step is None and bits(checkpoint["w"].read()) == bits(WEIGHTS)
    assert any("revision/refs%2Fpr%2F1" in request.path for request in hub.log)


@pytest.mark.parametrize(
    ("url", "fix"),
    [
        (f"{REPO}@mian", "Check the revision"),
        (f"{REPO}@mian/model.safetensors", "Check the revision"),
        (f"{REPO}/other.npz", "Check the file's name"),
        ("hf://owner/other", "hf auth login"),
    ],
)
def test_only_an_unknown_repository_is_a_reason_to_log_in(hub, url, fix):
    with pytest.raises(pt.MissingPathError, match=fix):
        open_path(url)


def test_a_file_replaced_during_a_reading_is_an_error(hub):
    leaf = open_path(REPO)["w"]
    save_file({"w": -WEIGHTS}, hub.root / "model.safetensors")
    with pytest.raises(pt.AccessError, match="changed while it was being read"):
        leaf.read()


def test_a_cached_file_is_used_for_as_long_as_it_is_current(hub):
    download(hub)
    hub.log = []
    assert bits(pt.load(REPO)["w"]) == bits(WEIGHTS)
    assert all(request.path.startswith("/api/") for request in hub.log)
    save_file({"w": -WEIGHTS}, hub.root / "model.safetensors")
    hub.commit = "d1" * 20
    assert bits(pt.load(REPO)["w"]) == bits(-WEIGHTS)


def test_a_cache_without_symbolic_links_is_used(hub):
    os.replace(os.path.realpath(link := download(hub)), link)
    hub.log = []
    assert bits(pt.load(REPO)["w"]) == bits(WEIGHTS)
    assert all(request.path.startswith("/api/") for request in hub.log)


def test_offline_only_the_cache_is_read(hub, monkeypatch):
    download(hub)
    hub.log = []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for url in (REPO, f"{REPO}@{hub.commit}/model.safetensors"):
        checkpoint = open_path(url)
        assert checkpoint.origin.path == url and bits(checkpoint["w"].read()) == bits(WEIGHTS)
    for url in ("hf://owner/other", f"{REPO}@v2"):
        with pytest.raises(pt.MissingPathError, match="HF_HUB_OFFLINE"):
            open_path(url)
    assert not hub.log


@pytest.mark.models
def test_listing_a_model_on_the_hub_fetches_under_one_percent_of_it(empty_cache, monkeypatch):
    counts, read_into = [], http.Response.read_into

    def counted(response, buffer):
        counts.append(read_into(response, buffer))
        return counts[-1]

    monkeypatch.setattr(http.Response, "read_into", counted)
    checkpoint = open_path(f"hf://{MODEL}")
    assert checkpoint["wte.weight"].shape == (50257, 768)
    assert 14_000 < sum(counts) < sum(leaf.nbytes for leaf in checkpoint.values()) / 100


@pytest.mark.models
@pytest.mark.parametrize(
    "url", [f"hf://{MODEL}@main", f"https://huggingface.co/{MODEL}/resolve/main/model.safetensors"]
)
def test_a_part_of_a_remote_leaf_is_what_a_download_has(pretrained, url):
    with safe_open(pretrained(MODEL), "numpy") as file:
        expected = file.get_slice("wte.weight")[40_000:40_100]
    assert bits(open_path(url)["wte.weight"].read(slice(40_000, 40_100))) == bits(expected)
