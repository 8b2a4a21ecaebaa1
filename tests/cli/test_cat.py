import io

import ml_dtypes
import numpy as np
import pytest

import paramtree as pt
from paramtree._cli import cat
from paramtree._cli.main import main
from tests.support import normal, watched

W = normal(3, 4, 5)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        ([], W.reshape(12, 5)),
        (["1"], W[1]),
        (["[0, 1:3]"], W[0, 1:3]),
        (["-1,2"], W[-1, 2][:, None]),
        (["...,-1"], W[..., -1]),
        (["-2:,::-2,0"], W[-2:, ::-2, 0]),
        (["0,0,0"], W[:1, 0, :1]),
    ],
)
def test_a_pipe_gets_exact_values_with_a_line_for_each_row(
    index, expected, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(cat, "_PIECE", 3)
    pt.save(tmp_path / "c.safetensors", {"a": {"w": W, "b": W[0]}})
    assert main(["cat", f"{tmp_path}/c.safetensors:a/w", *index]) == 0
    printed = np.loadtxt(io.StringIO(capsys.readouterr().out), "float32", ndmin=2)
    np.testing.assert_array_equal(printed, expected, strict=True)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (123_456_789_012, "123456789012\n"),
        (np.float32(0.1), "0.1\n"),
        (np.array([1.5, -np.inf], ml_dtypes.bfloat16), "1.5\n-inf\n"),
        (np.array([[-8, 7]], ml_dtypes.int4), "-8 7\n"),
        (np.array([True]), "True\n"),
        (np.ones((2, 0)), ""),
    ],
)
def test_every_kind_of_value_prints_bare(value, text, monkeypatch, capsys):
    monkeypatch.setattr(cat, "open_checkpoint", lambda _: watched({"x": value}))
    assert (main(["cat", "c:x"]), capsys.readouterr().out) == (0, text)


def test_only_the_slice_is_read(monkeypatch):
    source = watched({"w": normal(100, 100)})
    monkeypatch.setattr(cat, "open_checkpoint", lambda _: source)
    main(["cat", "c:w", "7,:8"])
    assert source["w"].elements_read == 8


def test_stored_text_is_not_called_missing(tmp_path, capsys):
    pt.save(tmp_path / "w.msgpack", {"w": normal(2), "note": "warm start"})
    assert main(["cat", f"{tmp_path}/w.msgpack:note"]) == 2
    assert "'note' holds only text" in capsys.readouterr().err
