import shutil

import numpy as np
import pytest
import safetensors.numpy

import paramtree as pt
from tests.formats.support import case_path, copy_case
from tests.support import normal, watched


def found(source):
    return [(finding.name, finding.severity) for finding in pt.check(source).findings]


def test_every_kind_of_suspect_value_is_reported_in_one_read():
    tail = normal(100, 10)
    tail[60:] = 0
    source = watched(
        {
            "bias": np.zeros(100, "f4"),
            "big": np.float32([7e4]),
            "both": np.float32([np.nan, np.inf]),
            "fine": normal(9, 9),
            "head": np.zeros((9, 9), "f4"),
            "mask": np.zeros((9, 9), "int32"),
            "tail": tail,
        }
    )
    expected = [
        ("big", "warning"),
        ("both", "error"),
        ("both", "error"),
        ("head", "warning"),
        ("tail", "warning"),
    ]
    assert found(source) == expected
    assert all(leaf.elements_read == leaf.size for leaf in source.values())
    assert "The last 40.0% is zeros" in str(pt.check(source))
    assert pt.check({"tail": tail}).ok


def test_a_half_zeroed_file_warns_and_says_that_it_has_no_checksum(tmp_path):
    safetensors.numpy.save_file({name: normal(50, 50) for name in "abc"}, path := tmp_path / "w")
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert found(path) == [("b", "warning"), ("c", "warning")]
    assert "no checksum" in str(pt.check(path))
    path.write_bytes(data[: len(data) // 2])
    assert {("b", "error"), ("c", "error")} <= set(found(path))


def test_a_failed_checksum_is_an_error_for_that_leaf_only(tmp_path):
    np.savez(path := tmp_path / "w.npz", a=normal(900, 900), b=np.float32([np.nan]))
    data = bytearray(path.read_bytes())
    data[5000] ^= 1
    path.write_bytes(data)
    assert found(path) == [("a", "error"), ("b", "error")]
    assert "no checksum" not in str(pt.check(path))


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("orbax-zarr2-plain", "**/0.0"),
        ("orbax-standard", "d/*"),
        ("safetensors-hf-sharded", "*00002-of*"),
    ],
)
def test_a_lost_chunk_or_shard_is_an_error(case, pattern, tmp_path):
    path = case_path(copy_case(case, tmp_path))
    assert pt.check(path).ok
    max(path.glob(pattern), key=lambda file: file.stat().st_size).unlink()
    assert not pt.check(path).ok


def test_an_unfinished_step_is_a_warning_only_beside_a_finished_one(tmp_path):
    run = case_path(copy_case("orbax-manager-unfinished", tmp_path))
    assert found(run) == [("", "warning")]
    for step in run.iterdir():
        if step.name.isdecimal():
            shutil.rmtree(step)
    assert not pt.check(run).ok


def test_a_file_that_does_not_open_is_a_finding_but_a_missing_one_raises(tmp_path):
    (tmp_path / "w.npz").write_text("<html>Sign in</html>")
    assert found(tmp_path / "w.npz") == [("", "error")]
    with pytest.raises(FileNotFoundError):
        pt.check(tmp_path / "absent")


def test_many_like_findings_share_one_message_which_comes_before_the_names():
    tree = {f"{letter}_weight": np.full(n + 1, np.nan) for n, letter in enumerate("abcdefghij")}
    report = pt.check(tree | {"a_big": np.float32([7e4]), "opt_state/mu": np.float32([np.nan])})
    lines = str(report).splitlines()
    assert lines[1:3] == [
        "error: Values are NaN. Go back to an earlier step. In 11 leaves:",
        "   a_weight",
    ]
    assert lines[-2].startswith("warning: a_big") and max(map(len, lines)) <= 80
    assert len(lines) < 12 and "j_weight: 10 of 10 values are NaN" in report.to_html()
