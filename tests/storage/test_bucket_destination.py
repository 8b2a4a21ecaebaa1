"""Writing to S3 and GCS: a reader finds the old checkpoint, the new one, or an error."""

import base64
import hashlib
import json
import re
import subprocess
import sys

import fsspec.config
import numpy as np
import pytest

import paramtree as pt
from paramtree._storage import bucket_destination
from paramtree._storage.bucket_destination import BucketDestination
from paramtree._storage.remote.buckets import CLIENTS
from tests.formats.test_writers import restore
from tests.storage import servers
from tests.storage.test_local_destination import During
from tests.support import assert_bits, normal

OLD, NEW = {"w": normal(3)}, {"w": normal(3, seed=1)}
LARGE = np.arange(3 << 19, dtype="float32")  # Over one part, so that its upload has begun.
DENIED = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"

CHILD = """
import json, sys
import fsspec.config, numpy as np
fsspec.config.conf.update(json.loads(sys.argv[1]))
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import HeldLeaf
from paramtree._formats.write import write

class Stall(HeldLeaf):
    def fetch(self, region, scratch=None):
        print("halfway", flush=True)
        sys.stdin.read()

leaves = {"a": HeldLeaf(np.zeros(5 << 20)), "b": Stall(np.ones(2))}
write(sys.argv[2], Checkpoint(leaves, Origin("memory", "tree")))
"""


@pytest.fixture(params=["s3", "gs"])
def bucket(request, monkeypatch):
    monkeypatch.setattr(bucket_destination, "_PART_BYTES", 5 << 20)
    remote = request.getfixturevalue(request.param)
    yield remote
    remote.wire.refusal = b""


@pytest.fixture
def url(bucket, tmp_path):
    return f"{bucket.url}/{tmp_path.name}"


def filesystem(url):
    return CLIENTS[url.partition(":")[0]]().fs


@pytest.mark.parametrize("format", ["safetensors", "npz", "msgpack", "orbax"])
def test_the_formats_own_library_reads_what_was_uploaded(url, format, tmp_path):
    tree = {"large": LARGE, **NEW}
    pt.save(f"{url}/out", tree, format=format)
    assert_bits(pt.load(f"{url}/out"), tree)
    files = filesystem(url)
    for key in files.find(url):
        copy = tmp_path / key.split("/", 2)[2]
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(files.cat_file(key))
    assert_bits(restore(tmp_path / "out", format), tree)


def test_steps_and_model_folders_go_from_bucket_to_bucket(url):
    pt.save(f"{url}/run/5", {"params": NEW, "opt": OLD}, format="orbax-step")
    like = f"{url.partition('://')[0]}://bucket/safetensors-hf-sharded/model"
    pt.convert(like, f"{url}/hf/", format="huggingface", max_shard_size="4kB")
    assert_bits(pt.load(f"{url}/run"), {"params": NEW, "opt": OLD})
    assert pt.diff(f"{url}/hf", like).equal
    assert filesystem(url).cat(f"{url}/hf/config.json") == filesystem(url).cat(
        f"{like}/config.json"
    )


def test_a_model_folder_takes_its_files_from_the_hub(hf, served, tmp_path):
    original = "safetensors-hf-sharded/model"
    like = f"{hf.url}/{original}"
    pt.convert(pt.load(served / original), tmp_path / "out", format="huggingface", like=like)
    for name in ("config.json", "generation_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (served / original / name).read_bytes()


def test_only_a_file_is_replaced_and_only_by_a_file(url):
    pt.save(f"{url}/file", OLD, format="npz")
    pt.save(f"{url}/folder", OLD)
    with pytest.raises(pt.OverwriteError, match="overwrite=True"):
        pt.save(f"{url}/file", NEW, format="npz")
    for name, format in [("file", "orbax"), ("folder", "orbax"), ("folder", "npz")]:
        with pytest.raises(pt.OverwriteError, match="Choose a new path, and delete"):
            pt.save(f"{url}/{name}", NEW, format=format, overwrite=True)
        assert_bits(pt.load(f"{url}/{name}"), OLD)
    pt.convert(f"{url}/file", f"{url}/file", format="npz", dtype="float64", overwrite=True)
    assert_bits(pt.load(f"{url}/file"), {"w": OLD["w"].astype("float64")})


@pytest.mark.parametrize("format", ["safetensors", "npz", "huggingface"])
def test_a_failure_publishes_nothing(url, format):
    def fail():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        options = {"max_shard_size": 1, "config": {}} if format == "huggingface" else {}
        pt.convert({"a": LARGE, "b": During(fail)}, f"{url}/out", format=format, **options)
    assert filesystem(url).find(url) == []


@pytest.mark.parametrize("name", ["w.safetensors", "run/2"])
def test_a_server_that_stops_halfway_leaves_the_old_checkpoint(bucket, url, name):
    def refuse():
        bucket.wire.refusal = DENIED

    old, source = ("run/1", "run") if name == "run/2" else (name, name)
    pt.save(f"{url}/{old}", OLD)
    with pytest.raises(pt.AccessError, match="Could not write"):
        pt.save(f"{url}/{name}", {"a": LARGE, "b": During(refuse)}, overwrite=True)
    bucket.wire.refusal = b""
    assert_bits(pt.load(f"{url}/{source}"), OLD)


def test_a_killed_step_is_passed_over_and_can_be_written_again(url):
    pt.save(f"{url}/run/1", OLD)
    command = [sys.executable, "-c", CHILD, json.dumps(fsspec.config.conf), f"{url}/run/2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"halfway\n"
        child.kill()
    assert_bits(pt.load(f"{url}/run"), OLD)
    with pytest.raises(pt.FormatError, match="finished"):
        pt.load(f"{url}/run/2")
    with pytest.raises(pt.OverwriteError, match="unfinished"):
        pt.save(f"{url}/run/2", NEW)
    pt.save(f"{url}/run/2", NEW, overwrite=True)
    assert_bits(pt.load(f"{url}/run"), NEW)


def test_what_appears_during_the_write_is_not_replaced(url):
    rival = During(lambda: pt.save(f"{url}/w.npz", NEW))
    with pytest.raises(pt.OverwriteError):
        pt.save(f"{url}/w.npz", {"w": rival})
    assert_bits(pt.load(f"{url}/w.npz"), NEW)

    def second_writer():
        with pytest.raises(pt.OverwriteError, match="unfinished"):
            pt.save(f"{url}/folder", NEW)

    pt.save(f"{url}/folder", {"w": During(second_writer)})
    assert_bits(pt.load(f"{url}/folder"), {"w": np.ones(2, "float32")})


@pytest.mark.parametrize("tree", [NEW, {"large": LARGE}])
def test_without_overwrite_the_store_itself_refuses_to_replace(bucket, url, tree, monkeypatch):
    pt.save(f"{url}/w.npz", OLD)
    # Stands for a rival that lands between the last look and the upload.
    monkeypatch.setattr(bucket_destination.RemotePath, "entry_type", lambda _: None)
    if url.startswith("gs"):  # The emulator ignores the condition, so only the request is seen.
        bucket.wire.once, bucket.wire.heard = [DENIED.replace(b"403", b"412")], bytearray()
    with pytest.raises(pt.OverwriteError, match="exists"):
        pt.save(f"{url}/w.npz", tree)
    monkeypatch.undo()
    assert url.startswith("s3") or b"ifGenerationMatch=0" in bucket.wire.heard
    assert_bits(pt.load(f"{url}/w.npz"), OLD)


@pytest.mark.parametrize("count", [100, 400_000])
def test_an_upload_that_is_damaged_on_its_way_is_not_published(gs, count, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket_destination, "_PART_BYTES", 5 << 20)
    url, gs.wire.flips = f"{gs.url}/{tmp_path.name}", 1
    with pytest.raises(pt.AccessError, match=r"MD5|checksum"):
        pt.save(f"{url}/w.safetensors", {"w": np.frombuffer(servers.MARK * count, "u1")})
    assert filesystem(url).find(url) == []


def test_parts_for_s3_are_of_one_size_and_have_their_checksums(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(bucket_destination, "_PART_BYTES", size := 5 << 20)
    url, s3.wire.heard = f"{s3.url}/{tmp_path.name}/w.safetensors", bytearray()
    pt.save(url, {"a": LARGE, "b": LARGE[1:]})
    data = filesystem(url).cat_file(url)
    digests = [hashlib.md5(data[at : at + size]).digest() for at in range(0, len(data), size)]
    sent = re.findall(rb"(?i)content-md5: (\S+)", s3.wire.heard)
    assert list(map(base64.b64decode, sent)) == digests and len(digests) == 3


def test_a_file_of_too_many_parts_is_refused_before_any_request(s3):
    s3.wire.heard = bytearray()
    with pytest.raises(pt.UsageError, match="10,000 parts"):
        pt.save(f"{s3.url}/huge.npz", {"w": np.broadcast_to(np.float32(0), (1 << 19, 1 << 19))})
    assert not s3.wire.heard


@pytest.mark.parametrize("moment", ["claimed", "written"])
def test_a_refused_request_leaves_no_claim_behind(bucket, url, moment, monkeypatch):
    write_bytes = BucketDestination.write_bytes
    last = "unfinished" if moment == "claimed" else "commit_success"

    def write_then_refuse(self, data):
        write_bytes(self, data)
        if last in self.address.rpartition("/")[2]:
            bucket.wire.once = [DENIED.replace(b"403 Forbidden", b"400 Bad Request")]

    monkeypatch.setattr(BucketDestination, "write_bytes", write_then_refuse)
    try:
        pt.save(url, NEW)
    except pt.AccessError:
        assert filesystem(url).find(url) == []
    else:  # The library has asked again in another way.
        assert_bits(pt.load(url), NEW)


def test_an_old_claim_does_not_let_other_checkpoints_be_deleted(bucket, url, tmp_path):
    pt.save(f"{url}/100", OLD)
    bucket.put(f"{tmp_path.name}/unfinished.orbax-checkpoint-tmp-00", b"")
    with pytest.raises(pt.OverwriteError, match="holds '100' beside"):
        pt.save(url, NEW, overwrite=True)
    assert_bits(pt.load(f"{url}/100"), OLD)


def test_a_failed_write_deletes_only_its_own_files(url):
    def save_inside_and_fail():
        pt.save(f"{url}/w.npz", OLD)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pt.save(url, {"a": LARGE, "b": During(save_inside_and_fail)})
    assert [key.rpartition("/")[2] for key in filesystem(url).find(url)] == ["w.npz"]


@pytest.mark.parametrize(
    "options", [{}, {"format": "huggingface", "max_shard_size": 1, "config": {}}]
)
def test_a_writer_that_was_replaced_leaves_the_new_checkpoint_alone(url, options):
    new = {name: normal(2, seed=at) for at, name in enumerate("abc")}
    successor = During(lambda: pt.convert(new, url, overwrite=True, **options))
    with pytest.raises(pt.OverwriteError, match="Another program"):
        pt.convert({"a": np.ones(2), "b": successor, "c": np.ones(2)}, url, **options)
    assert_bits(pt.load(url), new)


def test_a_login_in_a_destination_is_refused_and_not_shown(url):
    with pytest.raises(pt.UsageError, match="take no login") as raised:
        pt.save(url.replace("://", "://KEY:s3cr3t@") + "/w.npz", NEW)
    assert "s3cr3t" not in str(raised.value)


def test_a_file_opens_with_a_slash_after_its_name(url):
    pt.save(f"{url}/w.npz", NEW)
    assert_bits(pt.load(f"{url}/w.npz/"), NEW)


def test_a_missing_bucket_is_a_short_error(bucket):
    with pytest.raises(pt.AccessError, match="that the bucket exists"):
        pt.save(f"{bucket.url}-absent/folder", NEW)
