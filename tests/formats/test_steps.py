"""Steps that Orbax's managers restore, and what overwriting one keeps."""

import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.experimental import v1

import paramtree as pt
from tests.support import assert_bits, normal

PARAMS, OPT = {"w": normal(4, 4), "b": normal(4)}, {"mu": normal(4, seed=1)}
HALVES = {name: values.astype("float16") for name, values in PARAMS.items()}


@pytest.fixture
def run(tmp_path):
    """A run whose step 100 has two trees, a JSON item and metrics."""
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(tmp_path / "run", options=options) as manager:
        trees = {"params": ocp.args.StandardSave(PARAMS), "opt": ocp.args.StandardSave(OPT)}
        items = ocp.args.Composite(**trees, data=ocp.args.JsonSave({"offset": 7}))
        manager.save(100, args=items, metrics={"loss": 0.5})
    return tmp_path / "run"


def v0_restore(run, step, args=None):
    with ocp.CheckpointManager(run) as manager:
        assert manager.latest_step() == step
        return manager.restore(step, args=args)


def v1_restore(run, step, item):
    with v1.training.Checkpointer(run) as manager:
        return manager.load_checkpointables(step, {item: None})[item]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("item", ["default", "state"])
def test_both_managers_restore_a_step(item, tmp_path):
    pt.save(tmp_path / "5", {item: PARAMS}, format="orbax-step")
    target = ocp.args.StandardRestore(PARAMS)
    if item == "default":
        assert_bits(v0_restore(tmp_path, 5, target), PARAMS)
        assert_bits(v0_restore(tmp_path, 5), PARAMS)
    else:
        assert_bits(v0_restore(tmp_path, 5, ocp.args.Composite(state=target))["state"], PARAMS)
    if item != "default" or not ocp.__version__.startswith("0.11."):
        assert_bits(v1_restore(tmp_path, 5, item), PARAMS)
    assert_bits(pt.load(tmp_path), PARAMS)


def test_a_step_keeps_its_items_names_in_a_new_run(run, tmp_path):
    pt.convert(run / "100", tmp_path / "both/1", format="orbax-step")
    restored = dict(v0_restore(tmp_path / "both", 1))
    assert_bits([restored["params"], restored["opt"]], [PARAMS, OPT])
    assert restored["data"] == {"offset": 7}
    assert ocp.CheckpointManager(tmp_path / "both").metadata(1).metrics == {"loss": 0.5}
    pt.convert(run, tmp_path / "part/1", format="orbax-step", only="params/.*")
    assert set(v0_restore(tmp_path / "part", 1).keys()) - {"metrics"} == {"params", "data"}
    pt.convert(run / "100/params", tmp_path / "one/1", format="orbax-step")
    assert_bits(dict(v0_restore(tmp_path / "one", 1)), {"params": PARAMS})


def test_a_step_over_another_runs_step_brings_its_own_data_position(run, tmp_path):
    with ocp.CheckpointManager(tmp_path / "other") as manager:
        trees = dict.fromkeys(["params", "opt"], ocp.args.StandardSave(OPT))
        manager.save(5, args=ocp.args.Composite(**trees, data=ocp.args.JsonSave({"offset": 1})))
    with pytest.raises(pt.OverwriteError, match="also holds 'data'"):
        pt.save(tmp_path / "other/5", {"params": PARAMS, "opt": OPT}, overwrite=True)
    pt.convert(run, tmp_path / "other/5", overwrite=True)
    restored = v0_restore(tmp_path / "other", 5)
    assert_bits(restored["params"], PARAMS)
    assert restored["data"] == {"offset": 7}


def test_a_file_inside_a_step_is_not_taken_for_the_step(run, tmp_path):
    pt.save(run / "100/ema.msgpack", {"ema": PARAMS})
    pt.convert(run / "100/ema.msgpack", tmp_path / "new/1", format="orbax-step")
    assert [path.name for path in (tmp_path / "new/1").iterdir() if path.is_dir()] == ["ema"]


def test_the_item_that_managers_reserve_is_refused(tmp_path):
    with pytest.raises(pt.UsageError, match="'metrics'"):
        pt.save(tmp_path / "5", {"params": PARAMS, "metrics": OPT}, format="orbax-step")


def test_a_plain_save_under_a_number_stays_a_lone_tree(tmp_path):
    pt.save(tmp_path / "5", PARAMS)
    assert_bits(ocp.StandardCheckpointer().restore(tmp_path / "5"), PARAMS)
    assert_bits(pt.load(tmp_path), PARAMS)


@pytest.mark.parametrize("tree", [{"params": PARAMS, "step": 3}, {"../x": PARAMS}, [PARAMS]])
def test_what_cannot_be_an_item_is_refused(tree, tmp_path):
    with pytest.raises(pt.UsageError, match=r"Save \{'state': tree\}"):
        pt.save(tmp_path / "run/5", tree, format="orbax-step")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("part", ["100", "100/params"])
def test_converting_a_step_or_an_item_in_place_keeps_the_rest(run, part):
    (run / "100/notes.txt").write_text("mine")
    pt.convert(run / part, run / part, dtype="float16", overwrite=True)
    restored = v0_restore(run, 100)
    assert_bits(restored["params"], HALVES)
    assert_bits(v1_restore(run, 100, "params"), HALVES)
    np.testing.assert_allclose(restored["opt"]["mu"], OPT["mu"], rtol=1e-3)
    assert restored["data"] == {"offset": 7}
    assert ocp.CheckpointManager(run).metadata(100).metrics == {"loss": 0.5}
    assert (run / "100/notes.txt").read_text() == "mine"
    assert "offset" not in (run / "100/params/_METADATA").read_text()


def test_a_tree_replaces_the_only_item_of_either_managers_step(tmp_path):
    with ocp.CheckpointManager(tmp_path / "v0") as manager:
        manager.save(1, args=ocp.args.StandardSave(PARAMS))
    with v1.training.Checkpointer(tmp_path / "v1") as manager:
        manager.save_checkpointables(1, {"state": PARAMS})
    for run in ("v0", "v1"):
        pt.save(tmp_path / run / "1", HALVES, overwrite=True)
    assert_bits(v0_restore(tmp_path / "v0", 1), HALVES)
    assert_bits(v1_restore(tmp_path / "v1", 1, "state"), HALVES)


@pytest.mark.parametrize(
    ("source", "destination", "options"),
    [
        ("100:params", "100", {}),
        ("100/params", "100", {}),
        ("100/params", "100", {"format": "orbax-step"}),
        ("100", "100", {"only": "params/.*"}),
        ("100", "100", {"rules": [pt.Drop("opt/.*")]}),
        ("100", "100", {"format": "npz"}),
        ("100", "100", {"format": "huggingface", "config": {}}),
        ("100", "100/data", {}),
        ("100", "", {}),
    ],
)
def test_an_overwrite_that_would_lose_items_or_steps_is_refused(run, source, destination, options):
    before = contents(run)
    with pytest.raises(pt.OverwriteError, match="never replaced"):
        pt.convert(f"{run}/{source}", run / destination, overwrite=True, **options)
    assert contents(run) == before


def test_a_file_inside_an_item_is_not_lost_either(run):
    (run / "100/opt/notes.txt").write_text("mine")
    with pytest.raises(pt.OverwriteError, match=r"'opt/notes\.txt'"):
        pt.convert(run / "100", run / "100", overwrite=True)
