import json
import os
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import paramtree as pt
from paramtree._cli.main import main
from paramtree._formats.open_path import open_path
from tests.support import filled, flat, normal, watched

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


def save_run(folder, trees):
    """Saves trees by step, and returns their paths."""
    for step, tree in trees.items():
        np.savez(folder / f"step_{step}.npz", **flat(tree))
    return [folder / f"step_{step}.npz" for step in trees]


def random_walk(lengths, steps=None):
    """A leaf at each step, which moves by these lengths in turn."""
    moves = [length * normal(4, 4, seed=at + 1) for at, length in enumerate(lengths)]
    values = np.cumsum([W, *moves], axis=0)
    return {step: {"w": w} for step, w in zip(steps or range(len(values)), values, strict=True)}


@pytest.mark.parametrize("weight_decay", [0, 1e-4, 0.1])
def test_an_adamw_run_tells_its_story(tmp_path, weight_decay):
    params = filled({"idle/w": (8, 8), "stack/w": (12, 8, 8), "stack/b": (12, 8), "in/w": (8, 8)})
    params["head"] = {"w": np.zeros((8, 8), "f4")}

    def loss(p, x):
        x = x @ p["in"]["w"] + x @ jax.lax.stop_gradient(p["idle"]["w"])
        x, _ = jax.lax.scan(lambda x, s: (x + jnp.tanh(x @ s["w"] + s["b"]) / 9, 0), x, p["stack"])
        return jnp.mean((x @ p["head"]["w"] - jnp.sin(x)) ** 2)

    @jax.jit
    def update(p, state, x, rate):
        grads = jax.grad(loss)(p, x)
        grads["stack"] = jax.tree.map(lambda g: g.at[:3].set(0), grads["stack"])
        updates, state = optax.adamw(rate, weight_decay=weight_decay).update(grads, state, p)
        return optax.apply_updates(p, updates), state

    state, trees = optax.adamw(1.0).init(params), {}
    for step in range(161):
        trees |= {} if step % 10 else {step: {"params": params, "opt_state": state}}
        rate = 0.2 if step == 63 else 1e-3 * min(1, step / 30)
        params, state = update(params, state, normal(16, 8, seed=step), rate)
    save_run(tmp_path, trees)
    report = pt.history(tmp_path)
    assert {spike.step for spike in report.spikes} == {70}
    assert "params/idle/w" in (report.only_decayed if weight_decay else report.frozen)
    assert len(report.only_decayed) == bool(weight_decay)
    idle = report.idle_layers["params/stack/w"]
    assert (idle.only_decayed if weight_decay else idle.frozen) == [0, 1, 2]
    text = str(report)
    assert text.splitlines()[1].startswith("Spike at step 70: params/head") and "@70" in text
    assert re.search(r"Layers 0..2 of 12 .*\n +params/stack/", text)


@pytest.mark.parametrize(
    ("lengths", "steps", "spikes"),
    [
        ([1e-3] * 6 + [1] + [1e-3] * 6, None, [7]),
        ([1, 1e-3, 1e-3], None, [1]),
        ([1e-3, 1e-3, 0.02], None, [3]),
        ([1e-3, 1e-3, 0.1, 1e-3, 1e-3, 1e-3, 9], None, [7, 3]),
        ([1e-8, 1e-3, 2e-3, 3e-3, 3e-3], None, []),
        ([0.1, 0.05, 0.01, 1e-3, 1e-5, 1e-6], None, []),
        ([1e-3, 1e-3, 0.1], [1, 2, 3, 103], []),
    ],
    ids=["middle", "first", "last", "worst first", "warm-up", "cool-down", "long gap"],
)
def test_a_spike_is_sudden(tmp_path, lengths, steps, spikes):
    save_run(tmp_path, random_walk(lengths, steps))
    assert [spike["step"] for spike in pt.history(tmp_path).to_dict()["spikes"]] == spikes


def test_the_steps_of_a_spike_and_of_the_first_nan_are_always_shown(tmp_path):
    save_run(tmp_path, random_walk([1e-3] * 6 + [1] + [1e-3] * 5 + [np.nan] * 28))
    assert re.search("@7 .*@13 ", str(pt.history(tmp_path)))
    assert "all_rows=True" in str(pt.history(tmp_path))
    assert len(re.findall("(?m)^w ", str(pt.history(tmp_path, all_rows=True)))) == 41


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_module_that_stays_broken_does_not_look_frozen(tmp_path, bad):
    save_run(tmp_path, {n: {"w": W * (bad if n > 2 else 1), "nan": W * np.nan} for n in range(5)})
    report = pt.history(tmp_path)
    assert report.modules["w"].movement[-1] is None and not np.isfinite(
        report.modules["w"].norm[-1]
    )
    assert report.frozen == [] and "until it got NaN or Inf:\n   w" in str(report)


def test_decay_is_told_from_training_that_also_shrinks(tmp_path):
    big, trees = normal(800, 800), {}
    for step in range(4):
        decayed = big * np.float32(0.999**step)
        trained = decayed.copy()
        trained[-1, -1] *= 1.001**step * 1.001**step
        scale = 1 - step * (1e-3 + 1e-4 * normal(64))
        trees[step] = {"idle": decayed, "one": trained, "scale": scale}
        pt.save(
            tmp_path / f"{step}.safetensors", trees[step] | {"half": decayed.astype("bfloat16")}
        )
    assert pt.history(tmp_path).only_decayed == ["half", "idle"]


def test_every_other_layer_may_be_frozen_but_unused_tokens_are_no_layers(tmp_path):
    odd = (np.arange(40) % 2)[:, None]
    moves = {
        n: {"s": normal(40, 2, 2) + n * odd[..., None], "embed": W + n * odd[:4]} for n in (0, 1)
    }
    save_run(tmp_path, moves)
    assert pt.history(tmp_path).to_dict()["idle_layers"] == {
        "s": {"layers": 40, "frozen": list(range(0, 40, 2)), "only_decayed": []}
    }


def test_a_row_holds_all_that_is_under_its_name(tmp_path):
    save_run(tmp_path, {1: {"params": {"pos": W, "head": {"w": W}}}})
    assert list(pt.history(tmp_path).modules) == ["params/head", "params/pos"]
    total = pt.history(tmp_path, depth=1).modules["params"].norm
    assert total == [pytest.approx(np.linalg.norm([W, W]))]


def test_steps_are_chosen_by_a_range_or_by_their_paths(tmp_path):
    paths = save_run(tmp_path, random_walk([0.1] * 3, [5, 20, 100, 200]))
    for steps in ("20..100", range(6, 101), [100, 20]):
        assert pt.history(tmp_path, steps=steps).steps == [20, 100]
    assert [pt.history(tmp_path, steps=x).steps for x in ("..5", "101..")] == [[5], [200]]
    assert pt.history(sorted(paths)).modules == pt.history(tmp_path).modules
    assert pt.history([paths[1], paths[0].rename(tmp_path / "final.npz")]).steps == [0, 1]
    with pytest.raises(FileNotFoundError, match="step_5"):
        pt.history(paths)
    wrong = (
        ("7..9", "from 20 to 200"),
        ([20, 30], "no step 30"),
        ("1-9", "100..500"),
        (5, "range"),
    )
    for steps, words in wrong:
        with pytest.raises(pt.UsageError, match=words):
            pt.history(tmp_path, steps=steps)
    with pytest.raises(pt.UsageError, match="list of"):
        pt.history([{"w": W}])


@pytest.mark.parametrize(("doomed", "steps"), [(1, [1, 2, 3, 4]), (2, [1, 3, 4]), (3, [1, 2, 4])])
def test_a_step_that_is_deleted_meanwhile_damages_no_other(tmp_path, monkeypatch, doomed, steps):
    for step in (1, 2, 3, 4):
        pt.save(tmp_path / str(step), {"w": normal(100, 100, seed=step), "frozen": W})

    def open_and_collect_garbage(path, **options):
        checkpoint = open_path(path, **options)
        if path.endswith("2"):
            shutil.rmtree(tmp_path / str(doomed))
        return checkpoint

    monkeypatch.setattr("paramtree._history.history.open_path", open_and_collect_garbage)
    monkeypatch.setattr("paramtree._history.leaf_states.HELD_BYTES", 0)
    report = pt.history(tmp_path)
    assert (report.steps, report.damaged, report.deleted) == (steps, {}, [doomed])
    assert report.frozen == ["frozen"] and f"Deleted meanwhile: step {doomed}." in str(report)


def test_a_run_is_listed_once_however_many_steps_it_has(tmp_path, monkeypatch):
    for step in range(5):
        pt.save(tmp_path / str(step), {"w": W})
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    pt.history(tmp_path)
    assert listed.count(str(tmp_path)) == 1


def test_weights_that_were_infinite_from_the_first_step_are_no_mask(tmp_path):
    for step in (1, 2):
        np.savez(tmp_path / f"step_{step}.npz", w=W * np.inf, best_loss=np.inf)
    report = pt.history(tmp_path)
    assert report.to_dict()["first_nonfinite"] == {"step": 1, "names": ["w"]}
    assert (report.frozen, report.modules["w"].norm) == (["best_loss"], [np.inf, np.inf])


def test_weights_with_an_inf_that_never_changes_are_no_mask(tmp_path):
    save_run(tmp_path, {step: {"w": np.float32([1, np.inf, 3]), "v": W * step} for step in (1, 2)})
    report = pt.history(tmp_path)
    assert report.first_nonfinite.names == ["w"] and not report.ok


def test_keys_counters_and_hyperparameters_are_in_no_norm(tmp_path):
    def state(step):
        block = {"w": W * step, "rngs": {"key": np.uint32([7, 2**31]), "count": np.uint32(step)}}
        block |= {"position_ids": np.arange(512), "dropout": np.uint32([3, 2**30])}
        moments = {"count": np.int32(10**5 + step), "b2": np.float32(0.999), "nu": W * 1e-6 * step}
        torch_style = {"state": {"0": {"step": np.float32(10**5 + step), "exp_avg": W * step}}}
        return {"block_0": block, "opt_state": moments, "optimizer": torch_style, "step": step}

    save_run(tmp_path, {step: state(step) for step in (1, 2)})
    report = pt.history(tmp_path)
    expected = {"block_0": 2, "opt_state": 2e-6, "optimizer": 2}
    expected = {module: scale * np.linalg.norm(W) for module, scale in expected.items()}
    assert {name: x.norm[-1] for name, x in report.modules.items()} == pytest.approx(expected)
    assert [x.movement[-1] for x in report.modules.values()] == pytest.approx([1] * 3)
    assert "block_0/rngs/key" in report.frozen
    norms = {name: float(x) for name, x in pt.norms(state(2)).items() if name != "total"}
    assert norms == pytest.approx(expected)
    assert pt.history(tmp_path, only="step").modules["step"].norm == [1, 2]


def two_runs(folder, steps=range(1, 7)):
    """Runs whose keys part at step 3, and whose heads then drift apart, twice as far each step."""
    for name, seed in (("a", 0), ("b", 1)):
        for step in steps:
            drift = 1e-3 * 2**step * seed * (step > 3)
            params = {"body": {"w": W * step}, "head": {"w": W * np.float32(1 + drift)}}
            tree = {"params": params, "rng": np.uint32([step, seed * (step > 2)])}
            pt.save(folder / name / f"{step}.safetensors", tree)
    return folder / "a", folder / "b"


def test_two_runs_part_at_a_step_and_the_gap_grows(tmp_path):
    a, b = two_runs(tmp_path)
    report = pt.history(a, against=b)
    result = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert result["first_difference"] == {"step": 3, "leaves": ["rng"], "metadata": {}}
    gaps = [0, 0, 0, 0.016, 0.032, 0.064]
    assert result["against"]["modules"] == {
        "params/body": [0] * 6,
        "params/head": pytest.approx(gaps, rel=1e-4),
    }
    assert result["against"]["gap"][-1] == pytest.approx(0.064 / 37**0.5, rel=1e-4)
    assert report.modules == pt.history(a).modules and not report.ok
    assert "first differ at step 3; their leaves are the same at step 2." in str(report)
    assert "Gap to" in report.to_html() and "gap" in str(pt.history(a, against=b, all_rows=True))
    weights = pt.history(a, against=b, only=pt.all_but("rng")).first_difference
    assert (weights.step, weights.leaves) == (4, ["params/head/w"])
    same = pt.history(a, against=b, steps="..2")
    assert same.ok and same.first_difference is None and "same at the 2 steps" in str(same)


@pytest.mark.parametrize(("held", "reads"), [(0, 2), (1000, 1)])
def test_a_comparison_reads_only_shared_steps_and_small_ones_once(
    tmp_path, monkeypatch, held, reads
):
    monkeypatch.setattr("paramtree._history.leaf_states.HELD_BYTES", held)
    a, b = two_runs(tmp_path)
    (a / "1.safetensors").unlink()
    (b / "6.safetensors").unlink()
    opened = {}

    def open_watched(path, **options):
        opened[os.path.relpath(path, tmp_path)[:3]] = checkpoint = watched(pt.load(path))
        return checkpoint

    monkeypatch.setattr("paramtree._history.history.open_path", open_watched)
    assert pt.history(a, against=b).against.unshared == [1, 6]
    found = {path: x["params/head/w"].elements_read // W.size for path, x in opened.items()}
    once = dict.fromkeys(["b/2", "b/3", "b/4", "b/5", "a/5"], 1)
    assert found == once | dict.fromkeys(["a/2", "a/3", "a/4"], reads)


def test_a_run_with_flaxs_boxes_is_the_same_as_one_without(tmp_path):
    pt.save(tmp_path / "a/1.npz", {"fc": {"w": W}})
    pt.save(tmp_path / "b/1.npz", {"fc": {"w": {"value": W}}})
    assert pt.history(tmp_path / "a", against=tmp_path / "b").ok
    assert pt.history(tmp_path / "b", against=tmp_path / "a").ok


def test_a_best_loss_may_start_infinite_but_a_loss_may_not_become_so(tmp_path):
    losses = {1: (np.inf, 1.0), 2: (1.0, 1.0), 3: (1.0, np.inf)}
    paths = save_run(tmp_path, {n: {"w": W, "best": a, "loss": b} for n, (a, b) in losses.items()})
    assert pt.history(tmp_path).to_dict()["first_nonfinite"] == {"step": 3, "names": ["loss"]}
    assert pt.check(paths[0]).ok and pt.check(paths[0]).findings


def test_json_items_that_differ_between_runs_are_given_with_their_step(tmp_path):
    for name, seed in (("a", 0), ("b", 1)):
        with ocp.CheckpointManager(tmp_path / name) as manager:
            for step in (1, 2, 3):
                state = ocp.args.StandardSave({"w": W + seed * (step > 2)})
                data = ocp.args.JsonSave({"epoch": 0, "position": 8 * step + seed * (step > 1)})
                manager.save(step, args=ocp.args.Composite(state=state, data=data))
    report = pt.history(tmp_path / "a", against=tmp_path / "b")
    first = {"step": 3, "leaves": ["w"], "metadata": {"data/position": [24, 25]}}
    assert report.to_dict()["first_difference"] == first
    assert "first differs at step 2:\n ~ data/position  16 -> 17" in str(report)
    early = pt.history(tmp_path / "a", against=tmp_path / "b", steps="..2").first_difference
    assert (early.step, early.leaves) == (2, [])


@pytest.mark.parametrize("change", [{"v": W}, {"w": W[:2]}, {"w": W.astype("f8")}])
def test_another_name_shape_or_dtype_is_a_difference_between_runs(tmp_path, change):
    pt.save(tmp_path / "a/1.npz", {"w": W})
    pt.save(tmp_path / "b/1.npz", {"w": W} | change)
    assert pt.history(tmp_path / "a", against=tmp_path / "b").first_difference.leaves == [*change]


def test_damage_in_the_other_run_is_put_down_to_it(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        paths = save_run(tmp_path / name, {step: {"w": W * step} for step in (1, 2, 3, 4)})
    paths[1].write_bytes(paths[1].read_bytes().replace((W * 2).tobytes(), W.tobytes()))
    paths[2].write_bytes(b"PK\x03\x04")
    report = pt.history(tmp_path / "a", against=tmp_path / "b")
    assert (report.against.steps, list(report.against.damaged)) == ([1, 4], [2, 3])
    assert report.modules == pt.history(tmp_path / "a").modules
    assert not report.ok and not report.damaged and "Step 2 was not compared" in str(report)
    with pytest.raises(pt.FormatError, match="step_2"):
        pt.history(tmp_path / "a", against=tmp_path / "b", steps="2..3")
    pt.save(tmp_path / "c/9.npz", {"w": W})
    with pytest.raises(pt.UsageError, match="none in common"):
        pt.history(tmp_path / "a", against=tmp_path / "c")


def test_a_table_that_grew_by_zeros_is_not_frozen(tmp_path):
    save_run(tmp_path, {1: {"w": W}, 2: {"w": W}, 3: {"w": np.concatenate([W, 0 * W])}})
    assert pt.history(tmp_path).frozen == []


def test_the_command_compares_runs_or_lists_of_steps_and_fails_if_they_part(tmp_path, capsys):
    a, b = map(str, two_runs(tmp_path))
    assert main(["history", a, "--against", b]) == 1
    assert "first differ at step 3" in capsys.readouterr().out
    assert main(["history", a, "--against", f"{b}/1.safetensors", f"{b}/2.safetensors"]) == 0


def test_all_but_may_name_what_only_some_steps_have(run):
    report = pt.history(run, only=pt.all_but("params/late/.*"))
    assert list(report.modules) == ["params/block_0", "params/embed"]
    with pytest.raises(pt.UsageError, match="did you mean 'params/late/"):
        pt.history(run, only=pt.all_but("params/lat/.*"))


@pytest.mark.parametrize("steps", [np.array([5, 7]), frozenset([5, 7]), {5: "a", 7: "b"}.keys()])
def test_a_step_that_is_asked_for_must_exist_in_any_collection(run, steps):
    with pytest.raises(pt.UsageError, match="no step 7"):
        pt.history(run, steps=steps)
