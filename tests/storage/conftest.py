"""One folder of checkpoints, on each kind of server. No client is left to look for credentials."""

import base64
import contextlib
import dataclasses
import json
import logging
import re
import shutil
from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import unquote
from urllib.request import Request, urlopen

import fsspec.config

# pytest rewrites this module as it is imported. Python 3.11 can fail at that while servers run.
import huggingface_hub.hf_file_system  # noqa: F401
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.formats.support import CORPUS
from tests.storage import servers

SERVED_CASES = """
    bigvision-tensorstore flax-legacy-dir gguf-f16-q8 npz-bigvision orbax-manager-unfinished
    orbax-prng-keys orbax-zarr2-plain pickle-haiku-jax-0.4 safetensors-hf-sharded torch-views
"""


@dataclasses.dataclass
class Remote:
    url: str
    wire: servers.Wire
    put: Callable[[str, bytes], object]


@pytest.fixture
def site(served):
    with servers.web_server(site := servers.Site(served)) as site.url:
        yield site


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    import orbax.checkpoint as ocp

    root = tmp_path_factory.mktemp("served")
    for case in SERVED_CASES.split():
        shutil.copytree(CORPUS / case, root / case)
    big = np.random.default_rng(0).normal(size=(1500, 1000))
    save_file({"big": big, "p/small": np.arange(5)}, root / "big.safetensors")
    ocp.PyTreeCheckpointer().save(
        root / "big-orbax", {"big": big[:100], "more": big[100:200], "rest": big[200:210]}
    )
    np.save(root / "a b+é.npy", np.arange(5))
    (root / "empty.npz").touch()
    return root


@contextlib.contextmanager
def _relayed(target):
    wire = servers.Wire()
    with servers.relay(wire, target) as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv("https_proxy", address)  # A client that missed its endpoint still stays here.
        yield wire, address, patch


def _upload(root, put):
    for file in sorted(root.rglob("*")):
        if file.is_file():
            put(file.relative_to(root).as_posix(), file.read_bytes())


def _put_file(root):
    return lambda name, data: (root / name).write_bytes(data)


@pytest.fixture(scope="module")
def http(served):
    with servers.web_server(servers.Site(served)) as target, _relayed(target) as (wire, url, _):
        yield Remote(url, wire, _put_file(served))


@pytest.fixture(scope="module")
def hf(served):
    site = servers.Site(served, redirects=True)
    with servers.web_server(site) as target, _relayed(target) as (wire, url, patch):
        patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        patch.setitem(fsspec.config.conf, "hf", {"endpoint": url, "token": "dummy"})
        yield Remote("hf://owner/repo", wire, _put_file(served))


@pytest.fixture(scope="module")
def s3(served):
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with _relayed(target := f"http://127.0.0.1:{server.get_host_and_port()[1]}") as relayed:
        wire, url, patch = relayed
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, str(served / "none"))
        patch.setenv("AWS_ENDPOINT_URL", url)
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        client = boto3.Session().client("s3", endpoint_url=target)
        client.create_bucket(Bucket="bucket")

        def put(name, data):
            client.put_object(Bucket="bucket", Key=name, Body=data, ACL="public-read")

        _upload(served, put)
        yield Remote("s3://bucket", wire, put)
    server.stop()


@pytest.fixture(scope="module")
def gs(served):
    from gcp_storage_emulator.server import Response, create_server

    target = f"http://127.0.0.1:{(port := servers.free_port())}"
    write_file = Response.write_file

    def with_generation(response, *args, **options):
        response["x-goog-generation"] = "1"  # GCS sends this, and TensorStore needs it.
        write_file(response, *args, **options)
        if asked := re.search(r"/o/(.*)\?.*\bgeneration=(\d+)", response._handler.path):
            live = server._storage.get_file_obj("bucket", unquote(asked[1]))["generation"]
            if asked[2] != str(live):  # GCS no longer has that one; the emulator does not look.
                response.status = HTTPStatus.NOT_FOUND

    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    with server, _relayed(target) as (wire, url, patch):
        patch.setattr(Response, "write_file", with_generation)
        patch.setenv("STORAGE_EMULATOR_HOST", url)
        patch.setenv("TENSORSTORE_GCS_HTTP_URL", url)
        patch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "dummy")
        patch.setenv("GCE_METADATA_ROOT", url.removeprefix("http://"))
        patch.setitem(fsspec.config.conf, "gs", {"token": "anon", "project": "dummy"})

        def put(name, data):
            parts = [json.dumps({"name": name}).encode(), base64.b64encode(data)]
            heads = [b"Content-Type: application/json", b"Content-Transfer-Encoding: base64"]
            body = b"".join(b"--=\r\n%s\r\n\r\n%s\r\n" % x for x in zip(heads, parts, strict=True))
            address = f"{target}/upload/storage/v1/b/bucket/o?uploadType=multipart"
            headers = {"Content-Type": 'multipart/related; boundary="="'}
            urlopen(Request(address, body + b"--=--", headers)).close()

        _upload(served, put)
        yield Remote("gs://bucket", wire, put)


@pytest.fixture(params=["http", "s3", "gs", "hf"])
def remote(request):
    remote = request.getfixturevalue(request.param)
    yield remote
    remote.wire.cuts, remote.wire.refusal = 0, b""
