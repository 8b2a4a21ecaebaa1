"""What `resume` keeps, moves, starts anew and refuses."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import paramtree as pt
from tests.support import assert_bits, filled, flat, normal, watched

LAYERS = {f"block_{i}/{x}": shape for i in (0, 1) for x, shape in (("w", (4, 6)), ("b", (6,)))}
OLD = LAYERS | {"table": (5, 4)}
SCANNED = {"blocks/w": (2, 4, 6), "blocks/b": (2, 6), "table": (5, 4)}
SCAN = pt.Map("block_{i}/{*}", "blocks/{*}")
ADAM = optax.adam(1e-2)


def fresh(shapes, tx, seed=9):
    params = filled(shapes, seed)
    return {"params": params, "opt_state": tx.init(params), "step": 0}


def trained(shapes, tx, steps=3, change=lambda tree: tree):
    """Takes steps on random gradients. `change` is applied to them and to the first weights."""
    params = change(filled(shapes))
    state, update = tx.init(params), jax.jit(tx.update)
    for step in range(steps):
        updates, state = update(change(filled(shapes, step + 1)), state, params)
        params = jax.tree.map(lambda p, u: np.asarray(p) + np.asarray(u), params, updates)
    return {"params": params, "opt_state": state, "step": steps}


def scanned(tree):
    blocks = jax.tree.map(lambda *x: np.stack(x), tree["block_0"], tree["block_1"])
    return {"blocks": blocks, "table": tree["table"]}


def renamed(tree):
    return {name.replace("block", "layer"): x for name, x in tree.items()}


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for name, want in flat(expected).items():
        np.testing.assert_allclose(flat(actual)[name], want, rtol=1e-4, atol=1e-6, err_msg=name)


def refusal(*args, **options):
    with pytest.raises(pt.MismatchError) as error:
        pt.resume(*args, **options)
    return str(error.value)


def offered(message):
    return eval(re.search(r"dont_load=(\[.*\])", message)[1])


def by_key(choose):
    return lambda tree: pt.tree_map_with_names(lambda name, _: choose(name), tree)


MATRICES = by_key(lambda name: not name.endswith("b"))
ELEMENTWISE = {
    "chain": optax.chain(optax.clip(1), optax.adamw(optax.linear_schedule(0.1, 0, 9))),
    "two traces": optax.chain(optax.trace(0.9), optax.trace(0.5), optax.ema(0.9)),
    "accumulating": optax.MultiSteps(optax.apply_if_finite(optax.amsgrad(0.1), 2), 2),
    "masked": optax.masked(optax.lion(0.1), MATRICES),
    "partition": optax.multi_transform({True: ADAM, False: optax.rmsprop(0.1)}, MATRICES),
    "injected": optax.inject_hyperparams(optax.adagrad)(0.1),
    "schedule free": optax.contrib.schedule_free_adamw(0.1),
    "zero nans": optax.chain(optax.zero_nans(), optax.sgd(0.1)),
}


@pytest.mark.parametrize("kind", ELEMENTWISE)
def test_a_state_becomes_that_of_a_run_that_always_had_the_new_layout(kind, tmp_path):
    tx = ELEMENTWISE[kind]
    pt.save(tmp_path / "run.msgpack", trained(OLD, tx))
    result = pt.resume(tmp_path / "run.msgpack", fresh(SCANNED, tx), rules=SCAN)
    assert_close(result, trained(OLD, tx, change=scanned))


@pytest.mark.parametrize("tx", [optax.sm3(0.1), optax.novograd(0.1)])
def test_any_optimizer_follows_a_rename_and_odd_shapes_refuse_a_stack(tx):
    stored, expected = trained(OLD, tx), trained(OLD, tx, change=renamed)
    model = jax.tree.map(np.zeros_like, expected)
    assert_close(pt.resume(stored, model, rules=pt.Rename("block(.*)", r"layer\1")), expected)
    message = refusal(stored, fresh(SCANNED, tx), rules=SCAN)
    assert "cannot follow the rules" in message
    result = pt.resume(stored, fresh(SCANNED, tx), offered(message), rules=SCAN)
    assert_bits(result["params"], scanned(stored["params"]))


FACTORED = optax.scale_by_factored_rms(min_dim_size_to_factor=4)


@pytest.mark.parametrize(
    ("shapes", "change", "rule"),
    [
        (OLD, scanned, SCAN),
        ({"w": (4, 4)}, lambda t: {"k": t["w"].T}, pt.Map("w", "k", "a b -> b a")),
        ({"w": (4, 6)}, lambda t: {"k": t["w"].T}, pt.Map("w", "k", "a b -> b a")),
    ],
)
def test_adafactors_factors_follow_a_stack_and_a_transpose(shapes, change, rule):
    expected = trained(shapes, FACTORED, change=change)
    model = jax.tree.map(np.zeros_like, expected)
    assert_close(pt.resume(trained(shapes, FACTORED), model, rules=rule), expected)


def test_adafactors_factors_grow_with_a_table_and_refuse_a_regrouping():
    stored = trained({"w": (5, 8)}, FACTORED)
    result = pt.resume(stored, fresh({"w": (9, 8)}, FACTORED), rules=pt.Resize("w", "overlap"))
    old, new = stored["opt_state"], result["opt_state"]  # The longer axis is now the other.
    assert_bits(new.v_row, old.v_col)
    np.testing.assert_array_equal(new.v_col["w"][:5], old.v_row["w"])
    assert np.all(new.v_col["w"][5:] > old.v_row["w"].max())
    rule = pt.Map("w", "w", "a (b c) -> (a b) c", {"b": 2})
    assert "no stored factor" in refusal(stored, fresh({"w": (10, 4)}, FACTORED), rules=rule)


def with_ema(state, shift=0.0):
    return state | {"ema": jax.tree.map(lambda x: x + np.float32(shift), state["params"])}


@pytest.mark.parametrize(
    "rule",
    [
        pt.Map("w", "w", scale=2),
        pt.Map("w", "w", np.square),
        pt.Combine(["w"], "w", np.sort),
        pt.Resize("w", "grid", grid=(2, 2), new_grid=(1, 4)),
    ],
)
def test_a_rule_that_computes_is_refused_for_moments_and_followed_by_an_ema(rule):
    shapes = {"w": (1, 4, 2), "b": (2,)}
    stored, model = with_ema(trained(shapes, ADAM), 0.1), with_ema(fresh(shapes, ADAM))
    message = refusal(stored, model, rules=rule)
    assert "other gradients" in message
    result = pt.resume(stored, model, offered(message), rules=rule)
    assert_close(result["ema"], pt.merge_params(stored["ema"], model["ema"], rules=rule))
    assert not result["opt_state"][0].mu["w"].any() and result["opt_state"][0].mu["b"].all()


def test_a_function_that_only_moves_values_moves_the_moments_too():
    expected = trained({"w": (4, 6)}, ADAM, change=lambda tree: {"k": tree["w"].T[::-1]})
    rule = pt.Map("w", "k", lambda w: w.T[::-1])
    result = pt.resume(trained({"w": (4, 6)}, ADAM), fresh({"k": (6, 4)}, ADAM), rules=rule)
    assert_close(result, expected)


def test_an_offset_moves_an_ema_and_no_moment():
    stored = with_ema(trained(OLD, ADAM), 0.1)
    model = jax.eval_shape(lambda: with_ema(fresh(OLD, ADAM)))
    result = pt.resume(stored, model, rules=pt.Map("table", "table", offset=1))
    assert_bits(result["opt_state"], stored["opt_state"])
    np.testing.assert_allclose(result["ema"]["table"], stored["ema"]["table"] + 1)


def test_an_ema_gets_the_new_rows_and_layers_of_the_weights():
    stored, shapes = with_ema(trained(OLD, ADAM), 0.1), OLD | {"table": (7, 4), "head": (4, 2)}
    rule = pt.Resize("table", "overlap", fill="mean")
    result = pt.resume(stored, with_ema(fresh(shapes, ADAM)), "head", rules=rule)
    np.testing.assert_array_equal(result["ema"]["table"][:5], stored["ema"]["table"])
    np.testing.assert_array_equal(result["ema"]["table"][5:], result["params"]["table"][5:])
    np.testing.assert_array_equal(result["ema"]["head"], result["params"]["head"])
    assert not result["opt_state"][0].mu["table"][5:].any()


def test_a_new_ema_starts_from_the_resumed_weights_and_a_stored_one_is_not_lost():
    stored = trained(OLD, ADAM)
    assert_bits(pt.resume(stored, with_ema(fresh(OLD, ADAM)))["ema"], stored["params"])
    assert offered(refusal(with_ema(stored), fresh(OLD, ADAM))) == ["ema/.*"]
    assert_bits(pt.resume(with_ema(stored), fresh(OLD, ADAM), "ema/.*"), stored)


def test_each_counter_continues_into_its_own_kind_and_hyperparameters_are_the_codes():
    stored = trained(OLD, optax.MultiSteps(optax.inject_hyperparams(optax.adam)(1e-2), 2), 7)
    inner = optax.chain(
        optax.inject_hyperparams(optax.adam)(1e-5), optax.scale_by_schedule(lambda _: 1.0)
    )
    tx = optax.apply_if_finite(optax.MultiSteps(inner, 2), 5)
    result = pt.resume(stored | {"lr": 0.1}, fresh(OLD, tx) | {"lr": 0.5})
    steps = result["opt_state"].inner_state
    adam, schedule = steps.inner_opt_state
    assert (result["step"], steps.mini_step, steps.gradient_step) == (7, 1, 3)
    assert (adam.count, adam.inner_state[0].count, schedule.count) == (3, 3, 3)
    assert (result["opt_state"].notfinite_count, result["lr"]) == (0, 0.5)
    assert adam.hyperparams["learning_rate"] == np.float32(1e-5)
    assert_bits(steps.acc_grads, stored["opt_state"].acc_grads)


def test_another_optimizers_moments_are_not_taken_for_ones_own():
    stored, model = trained(OLD, ADAM), fresh(OLD, optax.lion(0.1))
    result = pt.resume(stored, model, offered(refusal(stored, model)))
    assert_bits(result, stored | {"opt_state": model["opt_state"]})
    weights = trained(OLD, optax.sgd(0.1))
    assert offered(refusal(weights, fresh(OLD, ADAM))) == ["opt_state/.*"]
    first = pt.resume(weights, fresh(OLD, ADAM), "opt_state/.*")
    assert (first["step"], first["opt_state"][0].count) == (3, 0)


def test_moments_move_between_partitions_and_a_thawed_layer_starts_warm():
    frozen = optax.masked(ADAM, by_key(lambda name: not name.startswith("block_0")))
    stored, tx = trained(OLD, frozen), optax.multi_transform({True: ADAM, False: ADAM}, MATRICES)
    groups = pt.resume(stored, fresh(SCANNED, tx), rules=SCAN)["opt_state"].inner_states
    old = stored["opt_state"].inner_state[0]
    for label, key in ((True, "w"), (False, "b")):
        adam = groups[label].inner_state[0]
        np.testing.assert_array_equal(adam.nu["blocks"][key][1], old.nu["block_1"][key])
        assert np.all(adam.nu["blocks"][key][0] > old.nu["block_1"][key].mean())
        assert adam.count == 3 and not adam.mu["blocks"][key][0].any()


def test_moments_with_different_counts_are_not_joined():
    stored = trained(OLD, optax.multi_transform({True: ADAM, False: ADAM}, MATRICES))
    late = pt.tree_map_with_regex(lambda x, _: x + 5, stored, [(".*True.*count", None)])
    assert pt.resume(stored, fresh(OLD, ADAM))["opt_state"][0].count == 3
    assert "cannot share one count" in refusal(late, fresh(OLD, ADAM))


def test_a_second_models_moments_go_by_name_and_are_never_borrowed():
    def both(make, critic):
        return {"actor": make(OLD, ADAM), "critic": make(dict.fromkeys(critic, (2, 2)), ADAM)}

    stored = both(trained, ["a/w"])
    assert_bits(pt.resume(stored, both(fresh, ["a/w"])), stored)
    assert "critic/opt_state/0/mu/b/w" in refusal(
        stored, both(fresh, ["a/w", "b/w"]), "critic/params/b/w"
    )


def test_a_second_model_keeps_its_own_weights_whatever_they_are_called():
    def both(make, actor, critic):
        return {"actor": make(actor, ADAM), "critic": make(critic, ADAM)}

    critic = {"b1": (3,), "decay": (3,)}
    stored = both(trained, OLD, critic)
    assert_bits(
        pt.resume(stored, both(fresh, SCANNED, critic), rules=SCAN)["critic"], stored["critic"]
    )
    shapes = OLD | {"table": (7, 4), "head": (4, 2)}
    twins = {"one": fresh(shapes, ADAM, seed=1), "two": fresh(shapes, ADAM, seed=2)}
    stored = {"one": trained(OLD, ADAM), "two": trained(OLD, ADAM, change=negated)}
    result = pt.resume(stored, twins, "head", rules=pt.Resize("table", "overlap"))
    for name, twin in twins.items():
        assert_bits(result[name]["params"]["head"], twin["params"]["head"])
        assert_bits(result[name]["params"]["table"][5:], twin["params"]["table"][5:])


def negated(tree):
    return jax.tree.map(np.negative, tree)


def test_an_optimizer_for_one_subtree_leaves_the_rest_in_the_model():
    def state(make, body, head):
        inner = make({head: (4, 2)}, ADAM)
        return inner | {"params": filled({f"{body}/w": (4, 4)}) | {"top": inner["params"]}}

    stored, rules = (
        state(trained, "old", "w"),
        [pt.Rename("old/w", "new/w"), pt.Rename("top/w", "top/k")],
    )
    result = pt.resume(stored, state(fresh, "new", "k"), rules=rules)
    assert_bits(jax.tree.leaves(result), jax.tree.leaves(stored))


def test_a_state_may_gain_an_outer_key_and_its_text_goes_on():
    stored = trained(OLD, ADAM) | {"rng": jax.random.key(3), "epoch": 2, "data": "shard 7"}
    model = {"state": fresh(OLD, ADAM) | {"rng": jax.random.key(0), "epoch": 0, "data": "shard 0"}}
    pt.assert_same(pt.resume(stored, model)["state"], stored)
    assert pt.resume(stored, model, "state/data")["state"]["data"] == "shard 0"


@pytest.mark.parametrize("decay", [0.9, 0.999])
def test_a_debiased_average_of_new_weights_gives_those_weights(decay):
    ema, stored = optax.ema(decay), trained(OLD, ADAM)
    _, average = ema.update(stored["params"], ema.init(stored["params"]))
    model = fresh(OLD | {"table": (7, 4), "head": (4, 2)}, ADAM)
    model["average"], rule = ema.init(model["params"]), pt.Resize("table", "overlap")
    result = pt.resume(stored | {"average": average}, model, "head", rules=rule)
    assert_close(ema.update(result["params"], result["average"])[0], result["params"])


def test_a_copy_is_known_though_lora_factors_start_at_zero_and_has_arrays_of_its_own():
    def state(layers):
        params = {
            f"l{i}": {"a": jnp.asarray(normal(8, 2, seed=i)), "b": jnp.zeros((2, 4))}
            for i in range(layers)
        }
        copy = jax.tree.map(jnp.copy, params)
        return {"params": params, "opt_state": optax.contrib.prodigy().init(copy)}

    result = pt.resume(state(3), state(4), "l3/.*")
    assert_bits(result["opt_state"].params0["l3"], result["params"]["l3"])
    assert result["opt_state"].params0["l3"]["a"] is not result["params"]["l3"]["a"]


class Halving(NamedTuple):
    size: Any
    lr: Any


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.MultiSteps(tx, 1)])
@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_a_hyperparameter_is_what_no_update_changes_whatever_its_name(wrap, framework):
    def make(size):
        def update(grads, state, params):
            return grads, state._replace(lr=state.lr / 2)

        tx = optax.GradientTransformation(lambda _: Halving(*jnp.float32([size, 1])), update)
        tx = optax.apply_if_finite(wrap(optax.chain(ADAM, tx)), 1)
        if framework == "linen":
            return TrainState.create(apply_fn=None, params=filled({"w": (2, 2)}), tx=tx)
        model = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
        return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}

    stored = pt.tree_map_with_regex(lambda x, _: x / 8, make(0.25), [(".*/lr", None)])
    result = {name.rpartition("/")[2]: x for name, x in flat(pt.resume(stored, make(2))).items()}
    assert (result["size"], result["lr"]) == (2, 1 / 8)


@pytest.mark.parametrize("streams", [(3,), ()], ids=["a stream each", "one stream"])
def test_the_draft_keeps_a_scanned_body_with_dropout_and_a_head_as_wide_as_a_layer(streams):
    def block(*layers, streams=()):
        rngs = {"key": np.ones((*streams, 2), "uint32"), "count": np.zeros(streams, "uint32")}
        return filled({"up/w": (*layers, 4, 6), "down/w": (*layers, 6, 4)}) | {
            "drop": {"rngs": rngs}
        }

    def ends(words):
        return filled({"embed/embedding": (words, 4), "head/kernel": (4, words)}, words)

    stored = {"model": ends(5) | {"layers": [block(), block()]}}
    model = {"model": ends(6) | {"blocks": block(3, streams=streams)}}
    with pytest.raises(pt.MismatchError) as error:
        pt.resume(stored, model)
    draft, old = error.value.plan.suggestion, stored["model"]
    new = pt.resume(stored, model, draft.dont_load, rules=draft.rules)["model"]
    assert_bits(new["blocks"]["up"]["w"][1], old["layers"][1]["up"]["w"])
    assert_bits(new["head"]["kernel"][:, :5], old["head"]["kernel"])


def test_a_copy_among_other_leaves_does_not_stay_behind_when_its_weight_moves():
    stored = with_ema(trained({"w": (4, 4)}, ADAM))
    stored["ema"]["updates"] = 3
    assert "'ema/w'" in refusal(stored, stored, rules=pt.Map("w", "w", "a b -> b a"))


def test_a_flat_optimizer_is_refused_once_there_are_rules():
    tx = optax.flatten(ADAM)
    stored = trained(OLD, tx)
    assert_bits(pt.resume(stored, fresh(OLD, tx)), stored)
    assert "does not mirror" in refusal(stored, fresh(SCANNED, tx), rules=SCAN)


def is_model(node):
    return isinstance(node, dict) and "table" in node


@pytest.mark.parametrize(
    "pack",
    [
        lambda s: (s["params"], s["opt_state"]),
        lambda s: {"net": s["params"], "adam": s["opt_state"]},
        lambda s: {"run": {"model": {"params": s["params"]}, "opt": s["opt_state"]}},
        lambda s: {"params": s["params"], "m": s["opt_state"][0].mu, "v": s["opt_state"][0].nu},
        lambda s: TrainState(s["step"], None, s["params"], None, s["opt_state"]),
        lambda s: jax.tree.map(lambda x: {"params": x} if is_model(x) else x, s, is_leaf=is_model),
    ],
)
def test_the_parameters_are_found_in_any_container(pack):
    expected = pack(trained(OLD, ADAM, change=scanned))
    assert_close(
        pt.resume(pack(trained(OLD, ADAM)), pack(fresh(SCANNED, ADAM)), rules=SCAN), expected
    )


def test_a_module_that_holds_its_model_and_optimizer_resumes():
    class Trainer(nnx.Module):
        def __init__(self, name, seed):
            self.model = nnx.Module()
            setattr(self.model, name, nnx.Linear(2, 3, rngs=nnx.Rngs(seed)))
            self.optimizer = nnx.Optimizer(self.model, ADAM, wrt=nnx.Param)

    old = Trainer("old", 0)
    old.optimizer.update(old.model, nnx.state(old.model))
    new = pt.resume(old, Trainer("new", 1), rules=pt.Rename("old(.*)", r"new\1"))
    assert_bits(jax.tree.leaves(nnx.state(new)), jax.tree.leaves(nnx.state(old)))


def test_an_equinox_file_resumes_into_the_state_that_saved_it(tmp_path):
    equinox = pytest.importorskip("equinox")
    stored = trained(OLD, ADAM)
    equinox.tree_serialise_leaves(tmp_path / "run.eqx", stored)
    assert_bits(pt.resume(tmp_path / "run.eqx", fresh(OLD, ADAM)), stored)
    assert "has no names" in refusal(tmp_path / "run.eqx", fresh(SCANNED, ADAM), rules=SCAN)


def test_a_best_loss_may_be_infinite_but_a_moment_may_not():
    stored = trained(OLD, ADAM) | {"best_loss": np.float32(np.inf)}
    model = jax.eval_shape(lambda: stored)
    assert pt.resume(stored, model)["best_loss"] == np.inf
    stored["opt_state"][0].nu["table"] *= np.inf
    assert "has Inf" in refusal(stored, model)


def test_a_layer_that_is_named_like_a_moment_is_no_moment():
    shapes = {"kernel": (2, 3), "mu/kernel": (2, 3), "nu/count": (2,)}
    stored = trained(shapes, ADAM)
    model = fresh({"kernel": (2, 3), "mean/kernel": (2, 3), "nu/count": (2,)}, ADAM)
    adam = pt.resume(stored, model, rules=pt.Rename("mu/(.*)", r"mean/\1"))["opt_state"][0]
    assert_bits(adam.mu["mean"], stored["opt_state"][0].mu["mu"])
    assert_bits(adam.mu["kernel"], stored["opt_state"][0].mu["kernel"])


def test_running_statistics_follow_their_layers():
    stats = filled({"block_0/mean": (6,), "block_1/mean": (6,)})
    model = fresh(SCANNED, ADAM) | {"batch_stats": filled({"blocks/mean": (2, 6)})}
    result = pt.resume(trained(OLD, ADAM) | {"batch_stats": stats}, model, rules=SCAN)
    assert_bits(result["batch_stats"]["blocks"]["mean"][1], stats["block_1"]["mean"])


def test_the_error_drafts_rules_for_the_parameters_alone():
    with pytest.raises(pt.MismatchError) as error:
        pt.resume(trained(OLD, ADAM), fresh(SCANNED, ADAM))
    assert "opt_state" not in str(error.value) and "params/" not in str(error.value)
    rules = error.value.plan.suggestion.rules
    result = pt.resume(trained(OLD, ADAM), fresh(SCANNED, ADAM), rules=rules)
    assert_close(result, trained(OLD, ADAM, change=scanned))


def test_slips_and_losses_are_errors():
    stored, model = trained(OLD, ADAM), fresh(OLD, ADAM)
    assert "did you mean 'table'" in refusal(stored, model, "params/table")
    assert offered(refusal(stored | {"epoch": 2}, model | {"epochs": 0})) == ["epoch", "epochs"]
    assert "has NaN" in refusal(stored | {"loss": np.nan}, model | {"loss": 0.0})
    with pytest.raises(pt.UsageError, match="together"):
        pt.resume({"opt_state": stored["opt_state"]}, {"opt_state": model["opt_state"]}, rules=SCAN)


def test_the_log_says_what_became_of_everything(caplog):
    stored = trained(OLD | {"head": (4, 2)}, optax.inject_hyperparams(optax.sgd)(0.1, 0.9))
    model = fresh(SCANNED | {"table": (6, 4)}, optax.inject_hyperparams(optax.sgd)(0.2, 0.9))
    pt.resume(stored, model, "head", rules=[SCAN, pt.Resize("table", "overlap")])
    assert caplog.records[-1].getMessage().strip().splitlines() == [
        "Resumed the checkpoint: 2 of 10 leaves are kept as they were.",
        "Moved:",
        " ~ opt_state/inner_state/0/trace/blocks/b",
        " ~ opt_state/inner_state/0/trace/blocks/w",
        " ~ params/blocks/b",
        " ~ params/blocks/w",
        "Resized, with what fits kept:",
        " ~ opt_state/inner_state/0/trace/table",
        " ~ params/table",
        "Kept as the code sets them:",
        " - opt_state/hyperparams/learning_rate",
        " - opt_state/hyperparams/momentum",
        "Left out:",
        " + opt_state/inner_state/0/trace/head",
        " + params/head",
    ]


def test_an_abstract_state_gets_its_shardings_and_dtypes_and_each_leaf_is_read_once():
    mesh = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Auto,))

    def init():
        params = {"table": jnp.asarray(normal(8, 4), "bfloat16"), "head": jnp.ones((4, 2))}
        return {"params": params, "opt_state": ADAM.init(params), "step": jnp.int32(0)}

    def sharded(x):
        spec = PartitionSpec("d") if x.ndim else PartitionSpec()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    model, rule = jax.tree.map(sharded, jax.eval_shape(init)), pt.Resize("table", "overlap")
    stored = trained({"table": (6, 4)}, ADAM)
    assert "Pass init_fn" in refusal(stored, model, "head", rules=rule)
    result = pt.resume(stored, model, "head", rules=rule, init_fn=init)
    for name, like in flat(model).items():
        assert (flat(result)[name].sharding, flat(result)[name].dtype) == (
            like.sharding,
            like.dtype,
        )
    assert_bits(result["params"]["table"][6:], init()["params"]["table"][6:])
    source = watched(result)
    assert_bits(pt.resume(source, model), result)
    assert all(leaf.elements_read == leaf.size for leaf in source.values())
