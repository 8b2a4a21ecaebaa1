"""A URL's signature and password go to the server, and nowhere else."""

import base64
import json
import logging
import os
import random
import traceback

import pytest

import paramtree as pt
from paramtree._storage.urls import without_secrets
from tests.storage import servers

SECRET = "s3cr3t"


def signed(url, path):
    return f"{url.replace('://', f'://ann:{SECRET}@')}/{path}?se=10:30:00&sig={SECRET}"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://TOKEN@host/w", "https://***@host/w"),
        ("https://ann:p@ss@host/w", "https://***@host/w"),
        ("https://host/@ann/w?c2VjcmV0==", "https://host/@ann/w?***"),
        ("https://host/w#access_token=a", "https://host/w#access_token=***"),
        ("https:/host/w?sig=a b", "https:/host/w?sig=***"),
        ("s3://KEY:se/cr+et@bucket/w", "s3://***@bucket/w"),
        ("https://host/s/k3Jx9QzT7mWv2LpR8sYd4HbN6cFa1UeG/w.npz", "https://host/s/***/w.npz"),
        ("https://host/f81d4fae-7dec-11d0-a765-00a0c91e6bf6.npz", "https://host/***.npz"),
        ("https://host/d/aB3-x_9QzT7m/w", "https://host/d/***/w"),
        (
            "https://host/Qwen2.5-VL-7B-Instruct/step_100000",
            "https://host/Qwen2.5-VL-7B-Instruct/step_100000",
        ),
        (
            "https://host/bert-base-uncased/model-00001-of-00002",
            "https://host/bert-base-uncased/model-00001-of-00002",
        ),
        ("https://host:80/a@b/w", "https://host:80/a@b/w"),
        ("hf://owner/name@main/w", "hf://owner/name@main/w"),
        ("gs://bucket/what?=x", "gs://bucket/what?=x"),
        ("run?lr=1/w.npz", "run?lr=1/w.npz"),
    ],
)
def test_only_what_may_be_secret_is_hidden(url, shown):
    assert without_secrets(url) == shown


@pytest.mark.parametrize("path", ["big.safetensors", "safetensors-hf-sharded/model"])
def test_reports_and_logs_have_no_secret(http, path, caplog):
    caplog.set_level(logging.DEBUG)
    url = signed(http.url, path)
    checkpoint, reports = pt.open_checkpoint(url), [pt.overview(url), pt.diff(url, url)]
    pt.merge_params(url, pt.load(url))
    shown = [repr(checkpoint), repr(checkpoint.origin), caplog.text]
    shown += [leaf.stamp for leaf in checkpoint.values()]
    for report in reports:
        shown += [str(report), report._repr_html_(), json.dumps(report.to_dict())]
    assert path in shown[0] and SECRET not in "".join(shown)


@pytest.mark.parametrize("path", ["empty.npz", "bgi.safetensors", "big.safetensors"])
@pytest.mark.parametrize("start", ["http://", "ftp://", "http:/", "closed"])
def test_errors_and_their_chains_have_no_secret(http, path, start, monkeypatch):
    monkeypatch.setattr("paramtree._storage.remote.client._FIRST_PAUSE_SECONDS", 0)
    url = f"http://127.0.0.1:{servers.free_port()}" if start == "closed" else http.url
    url = signed(url, path).replace("http://", start.replace("closed", "http://"))
    with pytest.raises(pt.ParamtreeError) as raised:
        pt.load(f"{url}:nothing")
    error = raised.value
    assert SECRET not in "".join(traceback.format_exception(error))
    while error:
        assert SECRET not in repr(error) + repr(vars(error))
        error = error.__cause__ or error.__context__


def test_tokens_as_services_make_them_are_hidden():
    rng = random.Random(0)
    for data in (rng.randbytes(size) for size in (24, 32) for _ in range(300)):
        for token in (data.hex(), base64.urlsafe_b64encode(data).decode().rstrip("=")):
            assert without_secrets(f"https://host/{token}/w.npz") == "https://host/***/w.npz"
            assert without_secrets(f"https://host/s/{token[:14]}") == "https://host/s/***"


@pytest.mark.parametrize("token", ["x7Kp2m", "a3f9c2e1", "qz8w41rt", "MZXW6YTB", "kqzvxwpjtr"])
def test_a_short_token_is_hidden_too(token):
    assert without_secrets(f"https://host/s/{token}/w.npz") == "https://host/s/***/w.npz"


@pytest.mark.parametrize("path", ["{}.npz", "{}/w.npz", "{}/tree/", "{}/", "{}/v.npz", "{}.bin"])
def test_a_token_in_a_path_is_in_no_report_and_no_error(path, tmp_path, caplog):
    token = "k3Jx9QzT7mWv2LpR8sYd4HbN6cFa1UeG"
    for name in (f"{token}.npz", f"{token}/w.npz", f"{token}/tree"):
        pt.save(tmp_path / name, {"w": 1.0})
    (tmp_path / f"{token}.bin").write_text("no weights")
    caplog.set_level(logging.INFO)
    calls = (pt.check, pt.overview, pt.history, lambda x: pt.diff(x, {"w": 2.0}))
    with servers.web_server(servers.Site(tmp_path)) as url:
        for call in (*calls, lambda x: pt.plan_merge(x, {"v": 1.0})):
            try:
                report = call(f"{url}/{path.format(token)}")
                shown = f"{report} {report.to_dict()}"
            except pt.ParamtreeError as error:
                shown = str(error)
            assert token not in shown + caplog.text


def test_files_that_differ_only_in_a_secret_are_not_taken_for_one(tmp_path):
    paths = [f"{token * 8}/w.npz" for token in ("a1B", "c2D")]
    for value, path in enumerate(paths):
        pt.save(tmp_path / path, {"w": value})
        os.utime(tmp_path / path, (0, 0))
    with servers.web_server(servers.Site(tmp_path)) as url:
        report = pt.diff(*(f"{url}/{path}" for path in paths))
    assert not report.equal and "a1B" not in str(report)


def test_keys_in_a_buckets_url_are_refused_without_showing_them(s3):
    with pytest.raises(pt.UsageError, match=r"^s3://\*\*\*@bucket/w: s3:// paths take no login"):
        pt.open_checkpoint(f"s3://KEY:{SECRET}/x@bucket/w")
