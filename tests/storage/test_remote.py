import asyncio
import email.utils
import json
import os
import signal
import socket
import subprocess
import sys
import time

import fsspec.config
import numpy as np
import pytest
from safetensors.numpy import load_file, save

from paramtree._core.errors import AccessError, FormatError, MissingPackageError, MissingPathError
from paramtree._formats.open_path import list_steps, open_path
from paramtree._storage.remote import client
from paramtree._storage.remote import http as http_module
from tests.formats.support import bits, problems, read_bits
from tests.storage import servers

FORBIDDEN = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0.001)


@pytest.mark.parametrize(
    "path",
    [
        "bigvision-tensorstore/checkpoint.bv",
        "flax-legacy-dir/run/",
        "gguf-f16-q8/model.gguf",
        "npz-bigvision/model.npz:params/img",
        "orbax-manager-unfinished/run",
        "orbax-zarr2-plain/ckpt",
        "pickle-haiku-jax-0.4/params.pkl",
        "safetensors-hf-sharded/model",
        "torch-views/views.pt",
        "big.safetensors",
        "a b+é.npy",
    ],
)
def test_a_server_gives_what_the_disk_does(remote, served, path):
    assert read_bits(f"{remote.url}/{path}") == read_bits(f"{served}/{path}")


def test_the_steps_of_a_remote_run_are_listed_and_audited(remote):
    run = f"{remote.url}/orbax-manager-unfinished/run"
    assert list_steps(run) == [(1, f"{run}/1"), (2, f"{run}/2")]
    assert [finding[:7] for finding in problems(run)[1]] == ["warning"]


def test_listing_and_reading_a_part_fetch_little_else(remote, served):
    before, big = remote.wire.received, load_file(served / "big.safetensors")["big"]
    leaf = open_path(f"{remote.url}/big.safetensors")["big"]
    assert bits(leaf.read(slice(700, 702))) == bits(big[700:702])
    assert remote.wire.received - before < big.nbytes / 100
    assert np.prod(leaf.grain) * leaf.itemsize > 1 << 21


@pytest.mark.parametrize("path", ["big.safetensors", "big-orbax"])
def test_a_connection_cut_in_mid_read_is_tried_again(remote, served, path):
    leaf = open_path(f"{remote.url}/{path}")["big"]
    remote.wire.cuts = 1
    assert bits(leaf.read()) == read_bits(served / path)["big"]
    assert remote.wire.cuts == 0


def test_not_found_is_told_apart_from_not_allowed_and_from_damage(remote):
    with pytest.raises(MissingPathError, match=r"Did you mean .*/big\.safetensors"):
        open_path(f"{remote.url}/bgi.safetensors")
    with pytest.raises(FormatError, match="the file is empty"):
        open_path(f"{remote.url}/empty.npz")
    arrays = open_path(f"{remote.url}/big-orbax")
    remote.wire.refusal = FORBIDDEN
    with pytest.raises(AccessError, match="not allowed"):
        open_path(f"{remote.url}/big.safetensors")
    with pytest.raises(AccessError, match="not allowed"):
        arrays["big"].read()


@pytest.mark.parametrize("remote", ["http", "s3", "gs"], indirect=True)
def test_a_file_replaced_during_a_reading_is_not_mixed_with_the_old_one(remote):
    remote.put("live.safetensors", save({"w": np.zeros(20_000)}))
    leaf = open_path(f"{remote.url}/live.safetensors")["w"]
    remote.put("live.safetensors", save({"w": np.ones(20_000)}))
    with pytest.raises(AccessError, match="changed while it was being read"):
        leaf.read()


@pytest.mark.parametrize("path", ["big.safetensors", "big-orbax"])
def test_a_connection_that_is_always_cut_is_given_up(http, path):
    leaf = open_path(f"{http.url}/{path}")["big"]
    http.wire.cuts = 100
    with pytest.raises(AccessError, match="failed"):
        leaf.read(slice(0, 99))
    cuts, http.wire.cuts = 100 - http.wire.cuts, 0
    assert 1 < cuts < 10


def test_a_listing_of_several_pages_is_read_to_its_end(s3, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "5")
    for step in range(12):
        s3.put(f"long/step_{step}.safetensors", save({"w": np.array(step)}))
    assert [step for step, _ in list_steps(f"{s3.url}/long")] == list(range(12))


def test_a_subtree_may_follow_a_repositorys_name(hf, served):
    (model := served / "model.safetensors").write_bytes(save({"p/w": np.ones(2)}))
    assert list(open_path(f"{hf.url}::part:p")) == ["w"]
    model.unlink()


def test_a_public_bucket_needs_no_credentials(s3, served, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert read_bits(f"{s3.url}/big-orbax") == read_bits(served / "big-orbax")


def test_an_unknown_bucket_or_repository_is_not_found(s3, hf):
    for url in ("s3://other/w.npz", "s3://other", "hf://owner/other", "hf://gpt2"):
        with pytest.raises(MissingPathError):
            open_path(url)


@pytest.mark.parametrize(
    "path", ["big.safetensors", "torch-views/views.pt", "orbax-zarr2-plain/ckpt", "big-orbax"]
)
def test_a_server_without_ranges_is_read(site, path):
    site.ranges = False
    assert read_bits(f"{site.url}/{path}") == read_bits(site.root / path)


def test_a_download_without_ranges_starts_again_after_a_cut(site):
    site.ranges, wire = False, servers.Wire(cuts=3)
    with servers.relay(wire, site.url) as url:
        assert read_bits(f"{url}/big.safetensors") == read_bits(site.root / "big.safetensors")
    assert wire.cuts == 0


@pytest.mark.parametrize(
    "path",
    ["safetensors-hf-sharded/model", "orbax-prng-keys/ckpt", "orbax-manager-unfinished/run/2"],
)
def test_a_folder_that_the_server_does_not_list_is_known_by_its_files(site, path):
    site.indexes = False
    assert read_bits(f"{site.url}/{path}") == read_bits(site.root / path)


def test_403_means_absent_only_from_a_server_that_says_it_of_everything(site):
    site.indexes, path = False, "safetensors-hf-sharded/model"
    site.denied = r".*/model\.safetensors"
    with pytest.raises(AccessError, match=r"model\.safetensors: reading it is not allowed"):
        open_path(f"{site.url}/{path}")
    site.denied = r"(?!.*(-of-|safetensors\.index|/config)).*"
    assert read_bits(f"{site.url}/{path}") == read_bits(site.root / path)


def test_a_silent_bucket_times_out(gs, site, monkeypatch):
    site.answers = 0
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", site.url)
    monkeypatch.setattr("paramtree._storage.remote.http._TIMEOUT_SECONDS", (15, 0.1))
    monkeypatch.setattr("gcsfs.retry.asyncio.sleep", lambda _, sleep=asyncio.sleep: sleep(0))
    with pytest.raises(AccessError, match="Timeout"):
        open_path(f"{gs.url}/big.safetensors")


def test_missing_credentials_do_not_pass_for_a_missing_checkpoint(gs, tmp_path, monkeypatch):
    # As older releases of gcsfs do with a token's file that is not there.
    monkeypatch.setattr("gcsfs.core.GoogleCredentials", lambda *_, **__: os.stat(tmp_path / "k"))
    with pytest.raises(AccessError, match="credentials"):
        open_path(f"{gs.url}/big.safetensors")


def test_a_query_may_come_before_a_subtree(site):
    assert list(open_path(f"{site.url}/big.safetensors?download=true:p")) == ["small"]
    assert len(open_path(f"{site.url}/big.safetensors?download=true")) == 2


def test_a_busy_server_is_tried_a_few_times(site):
    site.statuses = [503, 429]
    assert len(open_path(f"{site.url}/big.safetensors")) == 2
    site.statuses, site.log = [503] * 99, []
    with pytest.raises(AccessError, match="HTTP 503"):
        open_path(f"{site.url}/big.safetensors")
    assert site.requests == 4


@pytest.fixture
def pauses(monkeypatch):
    """The seconds of each pause between tries, none of which is really taken."""
    taken = []
    monkeypatch.setattr(client.Client, "_pause", lambda self, url, seconds: taken.append(seconds))
    return taken


def test_a_busy_server_is_left_alone_for_as_long_as_it_asks(site, pauses):
    for after in ("7", email.utils.formatdate(time.time() + 100, usegmt=True)):
        site.statuses, site.retry_after = [429], after
        assert len(open_path(f"{site.url}/big.safetensors")) == 2
    assert pauses[0] == 7 and 50 < pauses[1] <= 100
    site.statuses, site.retry_after = [429], "3600"
    with pytest.raises(AccessError, match="Try again in 3,600 s"):
        open_path(f"{site.url}/big.safetensors")


@pytest.mark.parametrize("remote", ["s3", "gs"], indirect=True)
def test_a_busy_bucket_is_left_alone_for_as_long_as_it_asks(remote, monkeypatch):
    leaf, waits = open_path(f"{remote.url}/big.safetensors")["big"], []

    async def sleep(seconds):
        waits.append(seconds)

    monkeypatch.setattr("asyncio.sleep", sleep)
    remote.wire.once = [FORBIDDEN.replace(b"403 Forbidden", b"503 Busy\r\nRetry-After: 77")]
    assert leaf.read(slice(700, 702)).shape == (2, 1000)
    assert 77 in waits


@pytest.mark.parametrize("path", ["big-orbax", "orbax-zarr2-plain/ckpt"])
def test_orbax_is_read_behind_a_redirect_and_a_failure_there_is_no_damage(site, path):
    site.redirects = True
    assert read_bits(f"{site.url}/{path}") == read_bits(site.root / path)
    checkpoint, site.statuses = open_path(f"{site.url}/{path}"), [500] * 999
    with pytest.raises(AccessError, match="HTTP 500"):
        [leaf.read() for leaf in checkpoint.values()]


def test_a_redirect_is_followed_once_and_again_when_its_link_expires(site):
    site.redirects = True
    leaf, expected = (
        open_path(f"{site.url}/big.safetensors")["big"],
        read_bits(site.root / "big.safetensors"),
    )
    for site.signature in (0, 1):
        assert bits(leaf.read()) == expected["big"]
        assert sum(request.path == "/big.safetensors" for request in site.log) == 1 + site.signature


def test_fsspecs_keys_and_requester_pays_reach_orbaxs_arrays_on_s3(s3, served, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    settings = {"key": "configured", "secret": "dummy", "requester_pays": True}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    leaf, s3.wire.heard = open_path(f"{s3.url}/big-orbax")["big"], bytearray()
    assert bits(leaf.read()) == read_bits(served / "big-orbax")["big"]
    heard = s3.wire.heard.lower()
    assert heard.count(b"credential=configured/") == heard.count(b" http/1.1") > 0
    assert heard.count(b"x-amz-request-payer: requester") >= heard.count(b"range: bytes") > 0


def test_gcs_is_reached_through_a_proxy_and_bills_the_requester(gs, served, monkeypatch):
    settings = {"token": "anon", "project": "dummy", "requester_pays": "payer"}
    monkeypatch.setitem(fsspec.config.conf, "gs", settings)
    monkeypatch.setenv("http_proxy", os.environ["STORAGE_EMULATOR_HOST"])
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{servers.free_port()}")
    monkeypatch.setenv("no_proxy", "")
    gs.wire.heard = bytearray()
    assert (
        bits(open_path(f"{gs.url}/big-orbax")["big"].read())
        == read_bits(served / "big-orbax")["big"]
    )
    assert gs.wire.heard.count(b"userProject=payer") == gs.wire.heard.count(b"/storage/v1/") > 0


def test_fsspecs_headers_are_sent(site, monkeypatch):
    pytest.importorskip("fsspec", "2025.10")  # Older ones have no settings for `http`.
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Authorization": "Bearer x"}})
    read_bits(f"{site.url}/big-orbax")
    assert {request.authorization for request in site.log} == {"Bearer x"}


def test_a_stamp_changes_with_the_file(remote):
    stamps = []
    for value in (0, 1):
        remote.put("stamped.safetensors", save({"w": np.full(4, value)}))
        stamps += [open_path(f"{remote.url}/stamped.safetensors")["w"].stamp for _ in range(2)]
    assert stamps[0] == stamps[1] != stamps[2] == stamps[3]


def test_ctrl_c_ends_the_program_while_a_server_stalls(site):
    site.stalls = True
    command = [sys.executable, "-m", "paramtree", "check", f"{site.url}/big.safetensors"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as program:
        try:
            while site.requests < 2 and program.poll() is None:
                time.sleep(0.01)
            program.send_signal(signal.SIGINT)
            assert program.wait(25) == 130  # The first of the read's four timeouts takes longer.
        finally:
            program.kill()


def test_a_server_that_never_answers_times_out(monkeypatch):
    monkeypatch.setattr(http_module, "_TIMEOUT_SECONDS", (15, 0.05))
    silent = socket.create_server(("127.0.0.1", 0))
    with silent, pytest.raises(AccessError, match="Timeout"):
        open_path(f"http://127.0.0.1:{silent.getsockname()[1]}/w.npz")


@pytest.mark.parametrize(
    ("url", "package"),
    [
        ("gs://bucket/w", "gcsfs"),
        ("s3://bucket/w", "s3fs"),
        ("hf://owner/repo", "huggingface_hub"),
        ("https://127.0.0.1/w", "aiohttp"),
    ],
)
def test_a_missing_client_gives_its_install_command(monkeypatch, url, package):
    for name in [package, f"{package}.core"]:
        monkeypatch.setitem(sys.modules, name, None)
    for module in ("web", "http", "hub"):
        monkeypatch.delitem(sys.modules, f"paramtree._storage.remote.{module}", raising=False)
    with pytest.raises(MissingPackageError, match=f"pip install {package}$"):
        open_path(url)


@pytest.mark.parametrize("store", ["s3", "gs"])
def test_chunks_that_are_replaced_in_a_bucket_are_not_mixed(request, store):
    remote = request.getfixturevalue(store)
    spec = {"zarr_format": 2, "shape": [2], "chunks": [1], "dtype": "|u1", "order": "C"}
    spec |= {"compressor": None, "filters": None, "fill_value": 0}
    remote.put("replaced/w/.zarray", json.dumps(spec).encode())

    def save(value):
        for chunk in "01":
            remote.put(f"replaced/w/{chunk}", value)

    save(b"\1")
    with open_path(f"{remote.url}/replaced") as checkpoint:
        assert checkpoint["w"].read(0) == 1
        save(b"\2")
        with pytest.raises(AccessError, match="changed while it was being read"):
            checkpoint["w"].read(1)
