"""Pasting a draft keeps every trained weight, whatever form the checkpoint has it in."""

import flax.linen as nn
import jax
import ml_dtypes
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import save_file

import paramtree as pt
from tests.support import assert_bits


@pytest.fixture
def r():
    """Seeded float32 noise of a shape."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape).astype("float32")


def follow(stored, model, **options):
    """What a user gets by pasting the draft."""
    draft = pt.suggest_rules(stored, model)
    return pt.merge_params(stored, model, draft.dont_load, rules=draft.rules, **options)


def test_fp8_weights_are_multiplied_by_their_scales(r):
    weight = r(8, 4) * 0.02
    scale = np.abs(weight).max(1, keepdims=True) / 448
    stored = {
        "fc.weight": (weight / scale).astype(ml_dtypes.float8_e4m3fn),
        "fc.weight_scale": scale,
    }
    got = follow(stored, {"fc": {"kernel": r(4, 8)}}, match_dtype=True)
    assert np.allclose(got["fc"]["kernel"], weight.T, atol=5e-3)


def test_leftovers_are_named_by_what_they_share(r):
    layers = [f"attn.{n}" for n in "qkvo"] + [f"mlp.{n}" for n in ("gate", "up", "down")]
    stored = {
        f"model.{i}.{layer}.{k}": r(*shape)
        for i in range(3)
        for layer in layers
        for k, shape in [("weight", (6, 4)), ("side_gain", (6, 1))]
    }
    model = {layer: {"kernel": r(3, 4, 6)} for layer in layers}
    rules = [pt.Linear("model.{i}." + layer, layer) for layer in layers]
    plan = pt.plan_merge(stored, model, rules=rules)
    assert " + model.*.side_gain  21 leaves" in str(plan).splitlines()
    assert plan.suggestion.rules == [pt.Drop(r".*\.side_gain")]
    draft = pt.suggest_rules(stored, model)
    assert len(draft.doubts) == 7 and all("'side_gain'" in why for why in draft.doubts.values())


def test_an_adapter_is_not_dropped_and_its_unknown_scale_is_a_doubt(r):
    stored = {
        "q": {"kernel": r(6, 8), "lora_a": r(6, 2), "lora_b": r(2, 8)},
        "o": {"kernel": r(8, 6)},
    }
    draft = pt.suggest_rules(stored, {"q": {"kernel": r(6, 8)}, "o": {"kernel": r(8, 6)}})
    assert not draft.dropped and "q/kernel" in draft.unsure


def test_weight_norm_is_folded(r):
    g, v = r(6, 1, 1) ** 2, r(6, 4, 3)
    stored = {"conv.weight_g": g, "conv.weight_v": v, "conv.bias": r(6), "fc.weight": r(2, 6)}
    got = follow(stored, {"conv": {"kernel": r(3, 4, 6), "bias": r(6)}, "fc": {"kernel": r(6, 2)}})
    want = g * v / np.sqrt((v**2).sum((1, 2), keepdims=True))
    assert np.allclose(got["conv"]["kernel"], want.T, atol=1e-5)


def test_an_lstms_two_biases_are_summed(r):
    stored = {"weight_ih": r(20, 3), "weight_hh": r(20, 5), "bias_ih": r(20), "bias_hh": r(20)}
    got = follow(stored, nnx.OptimizedLSTMCell(3, 5, rngs=nnx.Rngs(0)))
    assert np.allclose(got.dense_h.bias[...], stored["bias_ih"] + stored["bias_hh"])


def test_linens_batch_statistics_reach_nnx(r):
    model = nnx.Dict(fc=nnx.Linear(4, 3, rngs=nnx.Rngs(0)), bn=nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    stored = {
        "params": {"fc": {"kernel": r(4, 3), "bias": r(3)}, "bn": {"scale": r(3), "bias": r(3)}},
        "batch_stats": {"bn": {"mean": r(3), "var": r(3) ** 2}},
    }
    assert np.array_equal(
        follow(stored, model)["bn"].mean[...], stored["batch_stats"]["bn"]["mean"]
    )


def test_a_tie_that_safetensors_records_in_its_metadata_is_followed(r, tmp_path):
    table = r(10, 4)
    ties = {"wte.weight": "lm_head.weight"}
    save_file({"lm_head.weight": table, "fc.weight": r(4, 4)}, tmp_path / "m.safetensors", ties)
    model = {"lm_head.weight": r(10, 4), "wte.weight": r(10, 4), "fc.weight": r(4, 4)}
    assert np.array_equal(follow(tmp_path / "m.safetensors", model)["wte.weight"], table)


def test_query_key_and_value_of_unequal_widths_split_and_join(r):
    parts = {f"attn.{t}_proj.weight": r(n, 8) for t, n in zip("qkv", (8, 4, 4), strict=True)}
    fused = {"attn.qkv_proj.weight": np.concatenate(list(parts.values()))}
    pt.assert_same(follow(fused, jax.tree.map(np.zeros_like, parts)), parts)
    pt.assert_same(follow(parts, jax.tree.map(np.zeros_like, fused)), fused)


def test_experts_are_stacked_within_scanned_layers(r):
    shapes = {"gate": (12, 8), "up": (12, 8), "down": (8, 12)}
    stored = {
        f"layers.{i}.mlp.experts.{e}.{k}_proj.weight": r(*shape)
        for i in range(3)
        for e in range(11)
        for k, shape in shapes.items()
    }
    stored |= {f"layers.{i}.mlp.gate.weight": r(11, 8) for i in range(3)}
    model = {f"layers/mlp/{k}": r(3, 11, *shape[::-1]) for k, shape in shapes.items()}
    got = follow(stored, model | {"layers/mlp/router/kernel": r(3, 8, 11)})
    assert np.array_equal(
        got["layers/mlp/up"][2, 10], stored["layers.2.mlp.experts.10.up_proj.weight"].T
    )


def test_a_square_weight_turns_with_its_relatives_under_equal_names(r):
    shapes = {
        "attn.c_attn": (8, 24),
        "attn.c_proj": (8, 8),
        "mlp.c_fc": (8, 32),
        "mlp.c_proj": (32, 8),
    }
    stored = {f"h.{i}.{k}.weight": r(*shape) for i in (0, 1) for k, shape in shapes.items()}
    want = {name: value.T for name, value in stored.items()}
    pt.assert_same(follow(stored, jax.tree.map(np.zeros_like, want)), want)


def test_metas_wq_is_not_surely_hugging_faces_q_proj(r):
    shapes = {"q": (16, 16), "k": (8, 16), "v": (8, 16), "o": (16, 16)}
    meta = {f"layers.{i}.attention.w{k}.weight": r(*s) for i in (0, 1) for k, s in shapes.items()}
    hub = {
        f"model.layers.{i}.self_attn.{k}_proj.weight": r(*s)
        for i in (0, 1)
        for k, s in shapes.items()
    }
    assert "model.layers.0.self_attn.q_proj.weight" in pt.suggest_rules(meta, hub).unsure


def test_a_grid_that_loses_its_class_token_is_not_shifted(r):
    stored = {"cls_token": r(1, 1, 8), "pos_embed": r(1, 197, 8)}
    got = follow(stored, {"cls": r(1, 1, 8), "pos_embedding": r(1, 196, 8)})
    assert np.allclose(got["pos_embedding"], stored["pos_embed"][:, 1:], atol=1e-6)


def test_a_grown_vocabulary_keeps_its_rows_under_other_names(r):
    stored = {"model.embed_tokens.weight": r(128, 32), "model.norm.weight": r(32)}
    got = follow(stored, {"embedder": {"embedding": r(136, 32)}, "norm": {"scale": r(32)}})
    assert np.array_equal(got["embedder"]["embedding"][:128], stored["model.embed_tokens.weight"])


def test_adams_count_follows_its_moments_into_a_wrapper(r):
    params, schedule = {"kernel": r(4, 2), "bias": r(2)}, optax.linear_schedule(1, 0, 9)
    old = optax.adamw(schedule)
    stored = {"params": params, "opt": old.update(params, old.init(params), params)[1]}
    model = {"params": params, "opt": optax.inject_hyperparams(optax.adamw)(schedule).init(params)}
    assert follow(stored, model)["opt"].inner_state[0].count == 1


def test_the_layers_of_one_module_stay_together(r):
    widths = {"enc1": (3, 8), "enc2": (8, 16), "mid": (16, 32), "dec2": (32, 16), "dec1": (16, 8)}
    stored, model = {}, {}
    for k, (name, (n, o)) in enumerate(widths.items()):
        stored |= {f"{name}.0.weight": r(o, n, 3, 3), f"{name}.2.weight": r(o, o, 3, 3)}
        model |= {
            f"Pair_{k}/Conv_0/kernel": r(3, 3, n, o),
            f"Pair_{k}/Conv_1/kernel": r(3, 3, o, o),
        }
    got = follow(stored, model)
    assert np.array_equal(
        got["Pair_0/Conv_1/kernel"], stored["enc1.2.weight"].transpose(2, 3, 1, 0)
    )


def test_a_state_saved_from_pmap_loses_its_device_axis(r):
    want = {"fc/kernel": r(3, 8), "fc/bias": r(8), "out/kernel": r(8, 2), "out/bias": r(2)}
    stored = {name: np.stack([value] * 4) for name, value in want.items()}
    pt.assert_same(follow(stored, jax.tree.map(np.zeros_like, want)), want)


def test_quantized_experts_are_stacked(r):
    stored = {}
    for e in range(12):
        stored[f"experts.{e}.weight"] = np.full((3, 2), e, "int8")
        stored[f"experts.{e}.weight_scale"] = np.full((3, 1), e, "float32")
        stored[f"experts.{e}.input_scale"] = np.float32(1)
    draft = pt.suggest_rules(stored, {"experts/kernel": r(12, 2, 3)})
    assert draft.rules == [pt.Dequantize(), pt.Linear("experts.{i}", "experts")]
    assert draft.dropped == [f"experts.{e}.input_scale" for e in range(12)]


def test_an_adapter_stays_apart_if_the_model_has_one_too(r):
    stored = {"q": {"kernel": r(6, 8), "lora_a": r(6, 2), "lora_b": r(2, 8)}}
    pt.assert_same(follow(stored, {"net": jax.tree.map(np.zeros_like, stored)}), {"net": stored})


def test_an_lstm_runs_in_linen_as_in_pytorch(r):
    torch = pytest.importorskip("torch")
    original, cell, x, h, c = torch.nn.LSTMCell(3, 5), nn.LSTMCell(5), r(3), r(5), r(5)
    variables = follow(
        original.state_dict(), jax.eval_shape(cell.init, jax.random.key(0), (c, h), x)
    )
    want = original(torch.tensor(x), (torch.tensor(h), torch.tensor(c)))[0].detach()
    np.testing.assert_allclose(cell.apply(variables, (c, h), x)[1], want, atol=1e-5)


def test_a_grus_biases_are_not_summed(r):
    stored = {"weight_ih": r(15, 3), "weight_hh": r(15, 5), "bias_ih": r(15), "bias_hh": r(15)}
    draft = pt.suggest_rules(stored, nnx.GRUCell(3, 5, rngs=nnx.Rngs(0)))
    assert draft.dropped == ["bias_hh"] and "dense_h/kernel" in draft.unsure


def test_a_transposed_convolution_is_flipped_for_flax(r):
    torch = pytest.importorskip("torch")
    original, port, x = (
        torch.nn.ConvTranspose2d(3, 5, 2, 2),
        nn.ConvTranspose(5, (2, 2), (2, 2)),
        r(1, 4, 4, 3),
    )
    shapes = jax.eval_shape(port.init, jax.random.key(0), x)["params"]
    params = follow(original.state_dict(prefix="up."), {"ConvTranspose_0": shapes})[
        "ConvTranspose_0"
    ]
    want = original(torch.tensor(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).detach()
    np.testing.assert_allclose(port.apply({"params": params}, x), want, atol=1e-5)


def test_haikus_batch_statistics_come_from_linen_and_go_to_nnx(r):
    hk = pytest.importorskip("haiku")
    x = r(2, 4, 4, 3)
    linen = nn.Sequential([nn.Conv(5, (3, 3)), nn.BatchNorm(use_running_average=True)])
    shapes = jax.eval_shape(linen.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: r(*leaf.shape) ** 2, shapes)
    want = linen.apply(variables, x)

    @hk.transform_with_state
    def net(x, training):
        return hk.BatchNorm(True, True, 0.9)(hk.Conv2D(5, 3)(x), training)

    params, state = follow(variables, net.init(jax.random.key(0), x, True))
    np.testing.assert_allclose(net.apply(params, state, None, x, False)[0], want, atol=1e-4)
    rngs = nnx.Rngs(0)
    model = nnx.Dict(conv=nnx.Conv(3, 5, (3, 3), rngs=rngs), bn=nnx.BatchNorm(5, rngs=rngs))
    model = follow((params, state), model)
    got = model["bn"](model["conv"](x), use_running_average=True)
    np.testing.assert_allclose(got, want, atol=1e-4)


def test_a_head_that_is_not_stored_is_tied_and_grows_with_the_vocabulary(r):
    stored = {"embed_tokens.weight": r(10, 4), "norm.weight": r(4)}
    model = {"embed/embedding": r(12, 4), "norm/scale": r(4), "lm_head/kernel": r(4, 12)}
    got = follow(stored, model)
    assert np.array_equal(got["lm_head/kernel"][:, :10], stored["embed_tokens.weight"].T)
    assert (
        "tied to 'embed_tokens.weight'" in pt.suggest_rules(stored, model).doubts["lm_head/kernel"]
    )


def test_a_grid_is_not_shifted_to_make_room_for_a_class_token(r):
    draft = pt.suggest_rules({"w": r(3), "pos": r(1, 196, 8)}, {"w": r(3), "pos": r(1, 197, 8)})
    assert draft.unmatched == ["pos"]


def test_blocks_of_two_kinds_go_to_two_stacks(r):
    stored = {f"layers.{i}.attn.q.weight": r(6, 4) for i in range(5)}
    stored |= {
        f"layers.{i}.{'mlp.up' if i < 2 else 'moe.router'}.weight": r(7, 4) for i in range(5)
    }
    stored |= {f"layers.{i}.{name}.weight": r(4) for i in range(5) for name in ("ln_a", "ln_b")}
    model = {}
    for stack, depth, own in (("first", 2, "mlp/up"), ("rest", 3, "moe/router")):
        model |= {f"{stack}/attn/q/kernel": r(depth, 4, 6), f"{stack}/{own}/kernel": r(depth, 4, 7)}
    got = follow(stored, model)
    assert np.array_equal(got["rest/attn/q/kernel"][0], stored["layers.2.attn.q.weight"].T)
    assert np.array_equal(got["first/attn/q/kernel"][1], stored["layers.1.attn.q.weight"].T)


SCHEDULE = optax.linear_schedule(1, 0, 9)


def trained(r, optimizer):
    params = {"fc": {"kernel": r(4, 2), "bias": r(2)}, "out": {"kernel": r(2, 3)}}
    state = optimizer.update(params, optimizer.init(params), params)[1]
    return {"params": params, "opt_state": state}


@pytest.mark.parametrize(
    "wrapped",
    [
        optax.chain(optax.clip(1), optax.adamw(SCHEDULE)),
        optax.chain(optax.clip(1), optax.scale_by_adam(), optax.scale_by_schedule(SCHEDULE)),
        optax.MultiSteps(optax.adamw(SCHEDULE), 2),
        optax.inject_hyperparams(optax.adamw)(SCHEDULE),
    ],
    ids=["nested", "shifted", "accumulating", "injected"],
)
def test_adams_state_follows_it_into_any_wrapper(r, wrapped):
    stored = trained(r, optax.adamw(SCHEDULE))
    got = follow(stored, {"params": stored["params"], "opt_state": wrapped.init(stored["params"])})
    for field in ("mu", "nu"):
        pt.assert_same(*(optax.tree_utils.tree_get(x["opt_state"], field) for x in (got, stored)))
    named = dict(pt.tree_flatten_with_names(got)[0])
    assert {int(value) for name, value in named.items() if name.endswith("count")} == {1}
    assert not any(value.any() for name, value in named.items() if "acc_grads" in name)


@pytest.mark.parametrize(
    "other", [optax.sgd(1, 0.9), optax.lion(1), optax.rmsprop(1), optax.adagrad(1)]
)
def test_no_moment_becomes_another_optimizers(r, other):
    stored = trained(r, optax.adam(1))
    model = {"params": stored["params"], "opt_state": other.init(stored["params"])}
    pt.assert_same(follow(stored, model), model)
    assert not pt.suggest_rules(stored["opt_state"], model["opt_state"]).rules[1:]


def test_no_moment_becomes_a_weight(r):
    draft = pt.suggest_rules({"opt_state/0/mu/fc/w": r(2)}, {"fc/w": r(2)})
    assert draft.unmatched == ["fc/w"]


def test_a_moving_average_beside_equal_names_is_a_doubt(r):
    params, ema = ({"fc": {"kernel": r(4, 2), "bias": r(2)}} for _ in range(2))
    draft = pt.suggest_rules({"params": params, "ema": ema}, {"params": params})
    assert draft.doubts["params/fc/kernel"].startswith("'ema/' is a second set of the weights")


def test_a_norm_that_loses_its_statistics_in_another_collection_is_a_doubt(r):
    params = {"fc": {"kernel": r(4, 2)}, "bn": {"scale": r(2)}}
    stored = {"params": params, "batch_stats": {"bn": {"mean": r(2), "var": r(2)}}}
    assert pt.suggest_rules(stored, params).unsure == ["bn/scale"]


def test_a_peft_adapter_is_folded_with_the_scale_in_its_folder(r, tmp_path):
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    base = torch.nn.ModuleDict({"up": torch.nn.Linear(4, 6), "out": torch.nn.Linear(6, 3)})
    pt.save(tmp_path / "base.safetensors", base.state_dict())
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["up"], init_lora_weights=False)
    tuned = peft.get_peft_model(base, config)
    tuned.save_pretrained(tmp_path / "adapter")
    model = {"up": {"kernel": r(4, 6), "bias": r(6)}, "out": {"kernel": r(6, 3), "bias": r(3)}}
    with pt.overlay(tmp_path / "base.safetensors", tmp_path / "adapter") as stored:
        assert not pt.suggest_rules(stored, model).unsure
        got = follow(stored, model)["up"]["kernel"]
    np.testing.assert_allclose(got, tuned.merge_and_unload()["up"].weight.detach().T, atol=1e-6)


@pytest.mark.parametrize("inner", ["block", "expert"])
def test_as_many_blocks_as_experts_are_told_apart_by_their_names(r, inner):
    weights = r(3, 3, 6, 4)
    stored = {f"layers.{i}.experts.{e}.up.weight": weights[i, e] for i, e in np.ndindex(3, 3)}
    stacks = weights.transpose(0, 1, 3, 2) if inner == "block" else weights.transpose(1, 0, 3, 2)
    want = {f"{inner}_{n}/up/kernel": stacks[n] for n in range(3)}
    assert_bits(follow(stored, jax.tree.map(np.zeros_like, want)), want)


def test_two_blocks_of_two_gains_are_told_apart_by_their_numbers(r):
    gains = r(2, 2, 8)
    stored = {f"h.{i}.layer_scale{j + 1}.gain": gains[i, j] for i, j in np.ndindex(2, 2)}
    want = {f"blocks/ls{j + 1}/gamma": gains[:, j] for j in range(2)}
    assert_bits(follow(stored, jax.tree.map(np.zeros_like, want)), want)


@pytest.mark.parametrize("kind", ["spectral", "pruned", "masked"])
@pytest.mark.parametrize("outputs", [6, 8])
def test_a_weight_that_loses_what_modifies_it_is_unsure(r, kind, outputs):
    weight, mask = r(outputs, 8), r(outputs, 8) > 0
    layer = {
        "spectral": {"weight_orig": weight, "weight_u": r(outputs), "weight_v": r(8)},
        "pruned": {"weight_orig": weight, "weight_mask": mask.astype("f4")},
        "masked": {"weight": weight, "mask": mask},
    }[kind]
    stored = {f"fc.{key}": x for key, x in layer.items()} | {"head.weight": r(2, outputs)}
    model = {"fc/kernel": r(8, outputs), "head/kernel": r(outputs, 2)}
    assert pt.suggest_rules(stored, model).unsure == ["fc/kernel"]
    assert_bits(follow(stored, model)["fc/kernel"], weight.T)


@pytest.mark.parametrize("prefix", ["", "cls/"])
def test_the_bias_of_a_tied_head_is_loaded_and_its_weight_is_no_lost_head(r, prefix):
    table = r(10, 4)
    stored = {"embed.weight": table, "projector.weight": table.copy(), "projector.bias": r(10)}
    model = {"embed/embedding": r(10, 4), f"{prefix}projector/bias": r(10)}
    assert_bits(follow(stored, model)[f"{prefix}projector/bias"], stored["projector.bias"])
    text = str(pt.suggest_rules(stored, model))
    assert "'projector.weight' may be tied to 'embed.weight'" in text
    assert "0 unsure" in text and "no head" not in text and "body" not in text


@pytest.mark.parametrize("key", ["q_proj.weight", "query/kernel", "wq.weight"])
def test_the_order_of_a_ggufs_rotary_rows_is_a_doubt(r, key):
    stored = {f"blk.{i}.attn_{x}.weight": r(6, 4) for i in (0, 1) for x in "qv"}
    keys = [key, key.replace("query", "value").replace("q", "v")]
    shape = (4, 6) if "kernel" in key else (6, 4)
    model = {f"layers.{i}.attention.{x}": r(*shape) for i in (0, 1) for x in keys}
    draft = pt.suggest_rules(stored, model)
    assert draft.unsure == [f"layers.{i}.attention.{key}" for i in (0, 1)]


@pytest.mark.parametrize(
    ("own", "second"),
    [("model.{}", "model_ema.{}"), ("{}", "ema.{}"), ("student.{}", "teacher.{}"), ("net.{}", "")],
)
def test_a_second_set_of_weights_is_never_chosen_without_a_doubt(r, own, second):
    shapes = {f"h.{i}.{k}.weight": s for i in (0, 1) for k, s in (("up", (8, 4)), ("down", (4, 8)))}
    stored = {own.format(name): r(*shape) for name, shape in shapes.items()}
    for at, (name, shape) in enumerate(shapes.items()):
        stored[second.format(name) or f"shadow_params.{at}"] = r(*shape)
    model = {
        f"b{i}/{k}/kernel": r(*s) for i in (0, 1) for k, s in (("up", (4, 8)), ("down", (8, 4)))
    }
    assert_bits(follow(stored, model)["b1/up/kernel"], stored[own.format("h.1.up.weight")].T)
    assert all("second set" in pt.suggest_rules(stored, model).doubts[name] for name in model)


@pytest.mark.parametrize(("name", "channels"), [("deconv", 3), ("deconv", 5), ("last", 5)])
def test_a_transposed_convolution_runs_in_equinox_as_in_pytorch(r, name, channels):
    torch, eqx = pytest.importorskip("torch"), pytest.importorskip("equinox")
    original, x = torch.nn.ConvTranspose2d(3, channels, 3, 2), r(3, 4, 4)
    port = {name: eqx.nn.ConvTranspose2d(3, channels, 3, 2, key=jax.random.key(0))}
    got = follow(original.state_dict(prefix=f"{name}."), port)[name](x)
    np.testing.assert_allclose(got, original(torch.tensor(x)).detach(), atol=1e-5)


def test_a_kernel_for_equinox_that_may_be_a_transposed_one_is_a_doubt(r):
    draft = pt.suggest_rules({"last.weight": r(3, 3, 4, 4)}, {"last/weight": r(3, 3, 4, 4)})
    assert draft.unsure == ["last/weight"]


@pytest.mark.parametrize("name", ["depthwise_conv2d", "block"])
@pytest.mark.parametrize("multiplier", [1, 2])
def test_a_depthwise_kernel_runs_in_keras_as_in_pytorch_and_in_flax(r, name, multiplier):
    torch, keras = pytest.importorskip("torch"), pytest.importorskip("keras")
    original, x = torch.nn.Conv2d(4, 4 * multiplier, 3, groups=4, bias=False), r(1, 5, 5, 4)
    want = original(torch.tensor(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).detach()
    leaf = f"{name}/kernel"
    ported = follow(original.state_dict(prefix=f"{name}."), {leaf: r(3, 3, 4, multiplier)})
    np.testing.assert_allclose(keras.ops.depthwise_conv(x, ported[leaf]), want, atol=1e-5)
    kernel = follow(ported, {leaf: r(3, 3, 1, 4 * multiplier)})[leaf]
    linen = nn.Conv(4 * multiplier, (3, 3), padding=0, feature_group_count=4, use_bias=False)
    np.testing.assert_allclose(linen.apply({"params": {"kernel": kernel}}, x), want, atol=1e-5)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_interleaved_heads_are_cut_and_joined(r, kv_heads):
    parts = {"query": r(8, 4, 3), "key": r(8, kv_heads, 3), "value": r(8, kv_heads, 3)}
    rows = np.concatenate([x.reshape(8, kv_heads, -1) for x in parts.values()], -1)
    fused = {"attn.query_key_value.weight": rows.reshape(8, -1).T}
    apart = {f"attn/{name}/kernel": x for name, x in parts.items()}
    for stored, want in ((fused, apart), (apart, fused)):
        assert_bits(follow(stored, jax.tree.map(np.zeros_like, want)), want)
        assert len(pt.suggest_rules(stored, want).unsure) == len(want)


@pytest.mark.parametrize("names", [("Dense_0", "Dense_1", "Dense_2"), ("q", "kv")])
def test_a_fused_layer_meets_parts_of_other_names(r, names):
    whole = r(8, 16)
    parts = np.split(whole, [8, 12][: len(names) - 1], 1)
    apart = {f"attn/{name}/kernel": x for name, x in zip(names, parts, strict=True)}
    fused = {"attn.qkv.weight": whole.T}
    for stored, want in ((fused, apart), (apart, fused)):
        assert_bits(follow(stored, jax.tree.map(np.zeros_like, want)), want)
        assert bool(pt.suggest_rules(stored, want).unsure) == ("q" not in names)


def test_a_layer_that_could_be_a_part_of_a_fused_one_is_a_doubt(r):
    stored = {"attn.qkv.weight": r(12, 4), "attn.out.weight": r(4, 4)}
    model = {f"attn/Dense_{i}/kernel": r(4, 4) for i in range(4)}
    assert pt.suggest_rules(stored, model).unsure == list(model)


def test_an_empty_leaf_is_renamed(r):
    stored, model = ({f"{x}/kernel": r(0, 4), f"{x}/bias": r(4)} for x in ("fc", "dense"))
    assert not pt.suggest_rules(stored, model).unmatched
