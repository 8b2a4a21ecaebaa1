import gc
import json
import pickle
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st

import paramtree as pt
from tests.support import assert_bits, blocks, filled, flat, normal, trees, watched


def orbax(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "ckpt", tree)
    return path / "ckpt"


def refusal(*args, **options):
    with pytest.raises(pt.MismatchError) as error:
        pt.merge_params(*args, **options)
    assert len(str(error.value).splitlines()) < 30
    return str(error.value)


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.attn = nnx.MultiHeadAttention(2, 4, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(2)])
        self.shared = self.layers[0]
        self.drop = nnx.Dropout(0.5, rngs=rngs)


def train_state(seed):
    return TrainState.create(apply_fn=abs, params={"w": jnp.array(normal(2, seed=seed))}, tx=ADAM)


ADAM = optax.adam(1.0)
MODELS = {
    "frozen": lambda seed: FrozenDict(filled(blocks(1), seed)),
    "lists": lambda seed: {"l": [normal(2, seed=seed), (normal(3, seed=seed), None)]},
    "boxed": lambda seed: {"w": nn.Partitioned(jnp.array(normal(2, seed=seed)), ("x",))},
    "train state": train_state,
    "nnx state": lambda seed: nnx.state(Net(seed), nnx.Param),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_result_has_the_models_structure_and_the_checkpoints_values(kind, tmp_path):
    saved, model = MODELS[kind](0), MODELS[kind](1)
    result = pt.merge_params(orbax(tmp_path, saved), model)
    assert jax.tree.structure(result) == jax.tree.structure(model)
    assert list(map(type, jax.tree.leaves(result))) == list(map(type, jax.tree.leaves(model)))
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: np.all(a == b), result, saved)))
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: np.all(a == b), model, MODELS[kind](1))))


def test_an_nnx_module_keeps_its_sharing_and_is_left_untouched(tmp_path):
    saved, model = Net(0), Net(1)
    result = pt.merge_params(orbax(tmp_path, nnx.state(saved)), model)
    assert result.shared is result.layers[0]
    assert_bits(nnx.state(result, nnx.Param), nnx.state(saved, nnx.Param))
    result.drop(jnp.ones(2))
    assert_bits(
        nnx.state(model, nnx.Param, nnx.RngCount), nnx.state(Net(1), nnx.Param, nnx.RngCount)
    )


def test_linen_loads_into_nnx_and_back_with_a_layer_named_value(tmp_path, caplog):
    linen = nn.MultiHeadAttention(2).init(jax.random.key(0), jnp.ones((1, 4)))["params"]
    model = nnx.MultiHeadAttention(2, 4, dropout_rate=0.1, rngs=nnx.Rngs(1))
    result = pt.merge_params(linen, model)
    assert "Kept at init, as it is RNG state" in caplog.text
    back = pt.merge_params(orbax(tmp_path, nnx.state(result)), jax.tree.map(jnp.zeros_like, linen))
    assert "Skipped, as it is RNG state" in caplog.text
    assert_bits(back, linen)


def test_a_real_leaf_named_value_is_no_box():
    stored = {"head": {"value": normal(2)}}
    plan = pt.plan_merge(stored, {"head": {"value": normal(2), "policy": normal(2)}})
    assert (plan.loaded, plan.missing) == (["head/value"], ["head/policy"])
    assert pt.plan_merge({"head": normal(2)}, stored).loaded == ["head/value"]


def mlp(seed, width=3):
    return eqx.nn.Sequential(
        [eqx.nn.MLP(2, width, 3, 1, key=jax.random.key(seed)), eqx.nn.Dropout()]
    )


def test_equinox_keeps_its_functions_and_settings():
    result = pt.merge_params(eqx.filter(mlp(0), eqx.is_array), mlp(1))
    assert eqx.tree_equal(result, mlp(0))


def test_a_nameless_file_loads_only_if_every_shape_matches_in_order(tmp_path):
    eqx.tree_serialise_leaves(path := tmp_path / "m.eqx", mlp(0))
    assert eqx.tree_equal(pt.merge_params(path, mlp(1)), mlp(0))
    assert "every shape must match in order" in refusal(path, mlp(1, 4))
    new_head = pt.merge_params(path, mlp(1, 4), ".*/layers/1/.*").layers[0].layers
    assert eqx.tree_equal(new_head, (mlp(0).layers[0].layers[0], mlp(1, 4).layers[0].layers[1]))


def test_an_extra_outer_params_gets_a_few_lines_and_both_fixes(tmp_path):
    params = filled(blocks(12))
    path = orbax(tmp_path, {"params": params})
    message = refusal(path, params)
    assert "extra outer 'params'" in message and f"{path}:params" in message
    assert r'rules=[pt.Rename("params/(.*)", r"\1")]' in message
    assert len(message.splitlines()) < 14
    assert_bits(pt.merge_params(f"{path}:params", filled(blocks(12), 1)), params)


def test_the_report_gives_the_cause_folded_names_and_a_fix():
    stored = filled(blocks(12, norm="norm", classes=1000) | {"pos": (1, 197, 8)})
    assert refusal(stored, filled(blocks(12) | {"pos": (1, 577, 8)})).splitlines() == [
        "The checkpoint does not fit the model: 25 of 76 leaves match.",
        " - block_{0..11}/ln{1,2}/{bias,scale}    48 leaves",
        " + block_{0..11}/norm{1,2}/{bias,scale}  48 leaves",
        " ~ head/bias    model (10,)        checkpoint (1000,)",
        " ~ head/kernel  model (8, 10)      checkpoint (8, 1000)",
        " ~ pos          model (1, 577, 8)  checkpoint (1, 197, 8)",
        "These keep the weights that have a place; check that they are what you mean:",
        r'  rules=[pt.Rename(r"block_(\d+)/norm(.*)", r"block_\1/ln\2"),',
        '         pt.Resize("pos", "grid", prefix=1)],',
        "That looks like a new head. This discards 63.4% of the stored weights, and leaves 1.1% "
        "of the model at init. Only if you mean that, add:",
        '  dont_load=["head/.*"]',
        "Unsure, as it is resized from (1, 197, 8), and its rows may mean something else: pos. "
        "Compare the vocabularies or grids.",
    ]


def test_missing_blocks_are_one_line():
    message = refusal(filled(blocks(12)), filled(blocks(16)))
    assert [line for line in message.splitlines() if line[1] in "-+~"] == [
        " - block_{12..15}/*  24 leaves"
    ]


def test_single_names_have_big_visions_signs():
    lines = refusal(filled({"a": (1,), "lora": (2,)}), filled({"a": (1,), "b": (3,)})).splitlines()
    assert " - b" in lines and " + lora" in lines


def test_the_report_stays_short_for_thousands_of_unrelated_names():
    rng = np.random.default_rng(0)
    a, b, both = (["".join(rng.choice(list("abcdefgh"), 9)) for _ in range(1000)] for _ in "abc")
    stored = filled({"ok": (1,)} | dict.fromkeys(a + both, (2,)))
    with pytest.raises(pt.MismatchError) as error:
        pt.merge_params(stored, filled({"ok": (1,)} | dict.fromkeys(b + both, (3,))))
    assert len(str(error.value).splitlines()) < 30 and len(str(error.value)) < 2500
    plan = pickle.loads(pickle.dumps(error.value)).plan
    assert (plan.missing, plan.unexpected, plan.mismatched) == (sorted(b), sorted(a), sorted(both))
    assert json.loads(json.dumps(plan.to_dict(), allow_nan=False))["ok"] is False


def test_a_misspelt_dont_load_gets_the_nearest_pattern():
    stored, model = filled(blocks(1, classes=1000)), filled(blocks(1))
    assert "did you mean 'head/.*'" in refusal(stored, model, "haed/.*")


@pytest.mark.parametrize(
    "slip",
    ["haed/.*", "head", "head/*", "Head/.*", "params/head", r"head\.kernel", ".*/head/.*", "bias"],
)
def test_a_dont_load_that_nearly_matches_is_an_error(slip):
    model = filled(blocks(1))
    assert "did you mean" in refusal(model, model, slip)


def test_a_dont_load_for_a_stored_name_is_an_error():
    stored, model = filled({"w": (2,), "out": (2,)}), filled({"w": (2,), "cls": (2,)})
    assert "Name 'cls'" in refusal(stored, model, "out", rules=pt.Rename("out", "cls"))


def test_a_dont_load_for_a_layer_that_neither_side_has_only_warns():
    model = filled(blocks(1))
    with pytest.warns(pt.ParamtreeWarning, match="'cls' matches no name"):
        assert_bits(pt.merge_params(model, filled(blocks(1), 1), "cls"), model)


def test_what_stays_at_init_is_logged_and_not_read(caplog):
    stored, model = watched(filled(blocks(1) | {"extra": (2,)})), filled(blocks(1), 1)
    result = pt.merge_params(stored, model, ["head/.*", "extra"])
    assert result["head"]["bias"] is model["head"]["bias"]
    assert "though it would have fitted:\n - head/bias\n - head/kernel" in caplog.text
    assert {name for name, leaf in stored.items() if not leaf.reads} == {
        "head/bias",
        "head/kernel",
        "extra",
    }


@pytest.mark.parametrize(("stored", "model"), [({"a": 1.0}, {"a": 2.0}), ({}, {"a": 2.0})])
def test_loading_nothing_is_an_error(stored, model):
    assert "nothing would be loaded" in refusal(stored, model, ".*")


def test_a_missing_path_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        pt.merge_params(tmp_path / "absent", {"w": normal(2)})


def test_any_shape_takes_a_leaf_as_it_is_and_no_model_gives_the_checkpoint(tmp_path):
    stored = {"pos": normal(5)}
    assert_bits(pt.merge_params(stored, {"pos": jnp.ones(3)}, any_shape="pos"), stored)
    assert pt.merge_params(stored, None) is stored
    assert_bits(pt.merge_params(orbax(tmp_path, stored), None), stored)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e5m2", "complex64"])
@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize("source", [dict, watched, jax.device_put])
def test_nan_and_inf_are_errors(dtype, size, source):
    def tree(value):
        values = np.ones(size, jnp.dtype(dtype))
        values[-1] = value
        return {"w": values}

    assert "NaN in 1 leaf: 'w'" in refusal(source(tree(-np.nan)), tree(0))
    assert np.isnan(pt.merge_params(source(tree(np.nan)), tree(0), check_nan=False)["w"][-1])
    assert "Inf in 1 leaf: 'w'" in refusal(source(tree(-np.inf)), tree(0))
    assert "Inf in 1 leaf: 'w'" in refusal(source(tree(np.inf)), None)


def test_a_mask_and_the_models_own_infinities_load():
    stored = {"mask": np.triu(np.full((3, 3), -np.inf), 1), "best": np.array([np.inf, 2.0])}
    model = {"mask": np.zeros((3, 3)), "best": np.full(2, np.inf)}
    assert_bits(pt.merge_params(stored, model), stored)
    assert "Inf in 1 leaf: 'best'" in refusal(stored, model | {"best": np.zeros(2)})
    assert "Inf in 1 leaf: 'mask'" in refusal(stored | {"mask": np.full((3, 3), -np.inf)}, model)


def test_dtypes_are_the_checkpoints_unless_matched_and_casts_are_in_the_plan():
    stored, model = {"n": np.int32([16_777_217])}, {"n": jnp.zeros(1)}
    assert pt.merge_params(stored, model)["n"].dtype == np.int32
    assert pt.merge_params(stored, model, match_dtype=True)["n"].dtype == np.float32
    casts = pt.plan_merge(stored, model, match_dtype=True).to_dict()["casts"]
    assert casts == {"n": {"checkpoint": "int32", "result": "float32"}}
    assert pt.plan_merge({"n": np.ones(1)}, model).casts == {"n": ("float64", "float32")}


@pytest.mark.parametrize(
    ("value", "dtype", "match_dtype"),
    [
        (np.float32(1e5), "float16", True),
        (np.float32(500), "float8_e4m3fn", True),
        (np.float32(0.5), "int32", True),
        (np.int32(-1), "uint32", True),
        (np.complex64(1j), "float32", True),
        (np.float64(1e300), "float32", False),
        (np.int64(2**31), "int32", False),
    ],
)
def test_a_cast_that_overflows_is_an_error(value, dtype, match_dtype):
    cause = "loses values" if value in (0.5, 1j) else "overflows"
    assert f"'w' {cause}" in refusal({"w": value}, {"w": jnp.zeros((), dtype)}, (), match_dtype)


def test_arrays_in_memory_pass_through_and_stored_ones_are_numpy(tmp_path):
    stored, model = {"a": normal(2), "b": jnp.ones(2)}, {"a": normal(2), "b": normal(2)}
    result = pt.merge_params(stored, model)
    assert result["a"] is stored["a"] and result["b"] is stored["b"]
    (tmp_path / "m").write_bytes(flax.serialization.to_bytes(stored))
    assert {type(x) for x in pt.merge_params(tmp_path / "m", model).values()} == {np.ndarray}


def test_a_torch_state_dict_is_a_source():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Sequential(torch.nn.Linear(3, 2, dtype=torch.bfloat16))
    model = {"kernel": jnp.zeros((3, 2)), "bias": jnp.zeros(2)}
    result = pt.merge_params(layer.state_dict(), model, (), True, rules=[pt.Linear("0", "")])
    np.testing.assert_array_equal(result["kernel"], layer[0].weight.detach().float().numpy().T)


@given(trees, trees, st.sets(st.sampled_from(["a.*", ".*b", "_"])), st.booleans())
def test_a_plan_accounts_for_every_leaf_on_both_sides_once(stored, model, dont_load, overlap):
    stored = model | stored if overlap else stored
    source = watched(stored)
    plan = pt.plan_merge(source, model, dont_load, rules=[pt.Drop("c.*", optional=True)])
    assert sorted(plan.loaded + plan.kept + plan.missing + plan.mismatched) == sorted(flat(model))
    kept = [name for name in plan.kept if name in plan.sources]
    stored_side = (
        plan.loaded + kept + plan.mismatched + plan.unexpected + plan.skipped + plan.dropped
    )
    assert sorted(stored_side) == sorted(flat(stored))
    assert len(str(plan).splitlines()) < 30 or plan.ok
    assert not any(leaf.reads for leaf in source.values())


def test_what_a_module_shares_loads_under_either_name_or_both():
    both = flat(Net(0))
    second = {name: x for name, x in both.items() if not name.startswith("layers/0")}
    for stored in (both, second):
        assert_bits(pt.merge_params(stored, Net(1)).shared, Net(0).shared)
    assert "layers/0/bias" in pt.plan_merge(both, Net(1), "shared/bias").kept
    assert "two values" in refusal(both | {"shared/bias": jnp.ones(4)}, Net(1))
    assert "tied to layers/0/kernel" in str(pt.overview(Net(0)))


def test_equinox_settings_are_not_counted_nor_changed_unseen():
    assert pt.count_params(mlp(0)) == 2 * (3 * 3 + 3) - 3
    stored = eqx.nn.inference_mode(mlp(0))
    assert "settings in 1 leaf: 'layers/1/inference'" in refusal(stored, mlp(1))
    assert eqx.tree_equal(pt.merge_params(stored, mlp(1), ".*/inference"), mlp(0))


def test_weights_alone_leave_the_models_seed_and_a_whole_state_does_not(tmp_path):
    def key(model):
        return model.drop.rngs.key[...]

    path = orbax(tmp_path, nnx.state(Net(0)))
    assert key(Net(0)) != key(Net(1)) == key(pt.merge_params(path, Net(1)))
    abstract = nnx.eval_shape(lambda: Net(1))
    assert key(pt.merge_params(path, abstract, init_fn=lambda: Net(1))) == key(Net(1))
    assert key(pt.merge_params(path, abstract)) == key(Net(0))
    whole = pt.merge_params({"model": Net(0), "step": 5}, {"model": Net(1), "step": 0})
    assert key(whole["model"]) == key(Net(0))


def test_a_merge_leaves_the_cycle_collector_as_it_was_even_if_it_fails(request):
    before = gc.get_threshold()
    request.addfinalizer(lambda: gc.set_threshold(*before))
    gc.set_threshold(900)
    refusal(filled({"a": (2,)}), filled({"a": (3,)}))
    assert gc.get_threshold()[0] == 900


def test_a_merge_that_fits_imports_no_drafting_code():
    code = (
        "import sys, paramtree as pt; pt.merge_params({'w': 1.0}, {'w': 2.0});"
        "print([x for x in sys.modules if '._suggest' in x or '._solve' in x])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_packed_weights_in_a_layer_named_key_are_no_rng_state():
    model = {"w": normal(2), "key": {"qweight": np.zeros((100, 4), "uint32")}}
    assert " - key/qweight" in refusal({"w": normal(2)}, model)
    assert "must be uint32" in refusal({"k": np.array([0, 3])}, {"k": jax.random.key(0)})


def test_a_forgotten_transpose_is_not_answered_with_dont_load():
    stored, model = filled({"a": (2, 3), "c": (2,)}), filled({"b": (3, 2), "c": (2,)})
    message = refusal(stored, model, rules=[pt.Map("a", "b")])
    assert "'o n -> n o' transposes" in message and "dont_load" not in message
