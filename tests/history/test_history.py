import json

import numpy as np
import orbax.checkpoint as ocp
import pytest

import paramtree as pt
from tests.support import normal

W = normal(4, 4)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with ocp.CheckpointManager(folder) as manager:
        for step, scale in ((0, 1), (5, 2), (20, 3), (100, np.nan), (200, np.nan)):
            params = {"embed": {"w": W}, "block_0": {"mlp": {"w": W * scale}, "b": W}}
            params |= {"late": {"w": W}} if step > 5 else {}
            manager.save(step, args=ocp.args.StandardSave({"params": params}))
    return folder


def test_a_run_has_norms_movement_frozen_leaves_and_its_first_nan(run):
    result = json.loads(json.dumps(pt.history(run).to_dict(), allow_nan=False))
    assert result["steps"] == [0, 5, 20, 100, 200]
    assert result["frozen"] == ["params/block_0/b", "params/embed/w"]
    assert result["first_nonfinite"] == {"step": 100, "names": ["params/block_0/mlp/w"]}
    block, norm = result["modules"]["params/block_0"], np.linalg.norm(W)
    assert block["norm"] == pytest.approx(
        [norm * 2**0.5, norm * 5**0.5, norm * 10**0.5, None, None]
    )
    assert block["movement"][:4] == pytest.approx([None, 2**-0.5, 5**-0.5, None])
    assert result["modules"]["params/late"]["movement"] == [None, None, None, 0, 0]
    assert "first at step 100; step 20 is the last without" in str(pt.history(run))


def test_a_subtree_a_filter_and_a_depth_narrow_it(run):
    report = pt.history(f"{run}:params", only="embed/.*", depth=2)
    assert (list(report.modules), report.first_nonfinite) == (["embed/w"], None)


def test_one_step_shows_nothing_to_be_frozen(tmp_path):
    np.savez(tmp_path / "step_7.npz", w=W)
    assert pt.history(tmp_path).frozen == []
    assert "1 step, 7." in str(pt.history(tmp_path))
    with pytest.raises(pt.FormatError, match="no numbered checkpoints"):
        pt.history(tmp_path / "step_7.npz")


def test_a_constant_mask_does_not_hide_a_later_nan(tmp_path):
    for step, scale in enumerate([1, 2, np.nan]):
        np.savez(tmp_path / f"step_{step}.npz", w=W * scale, mask=np.float32([0, -np.inf]))
    assert pt.history(tmp_path).to_dict()["first_nonfinite"] == {"step": 2, "names": ["w"]}


def test_a_damaged_step_is_named_and_the_rest_still_tell_their_story(tmp_path):
    for step in (1, 2, 3):
        np.savez(tmp_path / f"step_{step}.npz", w=W * step, **({"late": W} if step > 1 else {}))
    (tmp_path / "step_2.npz").write_bytes(b"PK\x03\x04")
    report = pt.history(tmp_path, only="w|late")
    assert (report.steps, list(report.damaged)) == ([1, 3], [2])
    assert report.modules["w"].movement == [None, pytest.approx(2)]
    assert list(pt.history(tmp_path, only="late").modules) == ["late"]
    with pytest.raises(ValueError, match="matches no name"):
        pt.history(tmp_path, only="never")
