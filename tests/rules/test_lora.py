import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import paramtree as pt
from paramtree import Dequantize, FoldLora, Linear, Rename
from tests.rules.checks import applied, assert_reads
from tests.support import assert_bits, normal

lengths = st.lists(st.integers(2, 4), min_size=1, max_size=2)


@given(st.data(), st.sampled_from([[], [5]]), lengths, lengths, st.sampled_from([1, 6]))
def test_jax_factors_agree_with_numpy(data, batch, inputs, outputs, rank):
    weight = normal(*batch, *inputs, *outputs)
    a, b = normal(*batch, *inputs, rank, seed=1), normal(*batch, rank, *outputs, seed=2)
    stem = data.draw(st.sampled_from(["fc/", "fc/lora/", "fc/kernel_"]))
    stored = {"fc/kernel": weight, f"{stem}lora_a": a, f"{stem}lora_b": b}
    update = a.reshape(*batch, -1, rank) @ b.reshape(*batch, rank, -1)
    want = {"fc/kernel": weight + 0.5 * update.reshape(weight.shape)}
    assert_reads(data, stored, [FoldLora(scale=0.5)], want, 1e-5)


@given(st.data(), lengths, st.integers(2, 4), st.integers(1, 3))
def test_pytorch_factors_agree_with_numpy(data, inputs, outputs, rank):
    weight, a, b = (
        normal(outputs, *inputs),
        normal(rank, *inputs, seed=1),
        normal(outputs, rank, seed=2),
    )
    want = {"fc.weight": weight + 2 * np.tensordot(b, a, 1)}
    b = b.reshape(*b.shape, *[1] * (len(inputs) - 1))
    stored = {"fc.weight": weight, "fc.lora_A.weight": a, "fc.lora_B.weight": b}
    assert_reads(data, stored, [FoldLora(scale=2)], want, 1e-5)


@pytest.mark.parametrize("wrapped", [False, True])
def test_nnx_layers_fold_into_a_plain_linear(wrapped):
    rngs, x = nnx.Rngs(0), normal(2, 4)
    plain = nnx.Linear(4, 4, rngs=rngs)
    if wrapped:
        tuned = factors = nnx.LoRA(4, 2, 4, base_module=nnx.Linear(4, 4, rngs=rngs), rngs=rngs)
    else:
        tuned = nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)
        factors = tuned.lora
    factors.lora_b[...] += normal(2, 4)
    folded = pt.merge_params(tuned, plain, rules=[FoldLora(scale=1)])
    np.testing.assert_allclose(folded(x), tuned(x), atol=1e-5)


def layer(name="fc", shape=(6, 4)):
    return {
        f"{name}.weight": normal(*shape),
        f"base_model.model.{name}.lora_A.weight": normal(2, shape[1], seed=1),
        f"base_model.model.{name}.lora_B.weight": normal(shape[0], 2, seed=2),
    }


LAYER = layer()
WEIGHT, A, B = LAYER.values()
CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 6}


def test_an_update_below_bfloat16s_spacing_reaches_a_float32_model():
    base = WEIGHT.astype(ml_dtypes.bfloat16)
    stored = layer("h.1") | {"h.0.weight": base, "h.1.weight": base}
    rules, model = (
        [FoldLora(scale=1e-4), Linear("h.{i}", "h")],
        {"h/kernel": np.zeros((2, 4, 6), "f4")},
    )
    for match_dtype in (False, True):
        got = pt.merge_params(stored, model, match_dtype=match_dtype, rules=rules)["h/kernel"]
        np.testing.assert_allclose(got[1] - got[0], 1e-4 * (B @ A).T, atol=3e-7)
    assert pt.merge_params(stored, None, rules=rules)["h"]["kernel"].dtype == base.dtype


def test_a_quantized_base_is_dequantized_first():
    stored = LAYER | {"fc.weight": np.ones((6, 4), "int8"), "fc.weight_scale": np.float32(0.5)}
    got = applied(stored, Dequantize(), FoldLora(), adapter_config=CONFIG)
    pt.assert_same(got, {"fc.weight": 0.5 + 3 * B @ A}, atol=1e-5)
    with pytest.raises(pt.MismatchError, match=r"Put Dequantize\(\) first"):
        applied(stored, FoldLora(scale=1))


def test_alpha_patterns_go_by_the_stored_names():
    config = CONFIG | {"alpha_pattern": {"fc": 2}}
    got = applied(LAYER, Rename("(.*)fc(.*)", r"\1up\2"), FoldLora(), adapter_config=config)
    pt.assert_same(got, {"up.weight": WEIGHT + B @ A}, atol=1e-5)


def test_a_pattern_leaves_the_other_adapters_as_they_are():
    got = applied(LAYER | layer("head"), FoldLora("fc.weight", 0))
    assert_bits(got, layer("head") | {"fc.weight": WEIGHT})


def test_a_module_that_is_only_named_like_a_wrapper_keeps_its_name():
    got = applied(LAYER | {"base_layer.0.weight": WEIGHT}, FoldLora(scale=0))
    assert got.keys() == {"fc.weight", "base_layer.0.weight"}


def without(key):
    return {name: x for name, x in LAYER.items() if key not in name}


@pytest.mark.parametrize(
    ("stored", "config", "message"),
    [
        (LAYER, {}, r"scale=alpha / 2"),
        (LAYER, CONFIG | {"r": 4}, "rank 2, but adapter_config.json says 4"),
        (LAYER, CONFIG | {"use_dora": True}, "DoRA"),
        (LAYER, CONFIG | {"use_something_new": True}, "use_something_new"),
        (LAYER, CONFIG | {"init_lora_weights": "pissa"}, "pissa"),
        (LAYER, CONFIG | {"peft_type": "ADALORA"}, "ADALORA"),
        (LAYER | {"fc.lora_m": normal(6)}, CONFIG, "DoRA"),
        (LAYER | {"lora_unet_fc.hada_w1_a": A}, CONFIG, "LoHa"),
        (LAYER | {"lora_unet_norm.diff": normal(6)}, CONFIG, "lora_unet_norm.diff"),
        (LAYER | {"base_model.model.fc.lora_magnitude_vector": normal(4)}, CONFIG, "each output"),
        (LAYER | {"fc.lora_A.other.weight": A, "fc.lora_B.other.weight": B}, CONFIG, "several"),
        (LAYER | {"fc.weight": normal(6, 5)}, CONFIG, "for this base model"),
        (without("fc.weight"), CONFIG, r"overlay\(base, adapter\)"),
        (without("lora_B"), CONFIG, "no '.*lora_B.weight'"),
        (without("lora_A"), CONFIG, "no '.*lora_A.weight'"),
        (without("lora"), CONFIG, "no pair of LoRA factors"),
    ],
)
def test_what_it_would_get_wrong_is_refused(stored, config, message):
    with pytest.raises(pt.MismatchError, match=message):
        applied(stored, FoldLora(), adapter_config=config)


@pytest.mark.parametrize(
    ("module", "weight", "axes", "inputs"),
    [
        ("q_einsum/_LoRAEinsum_0", "q_einsum/w", "ndh", "d"),
        ("kv_einsum/_LoRAEinsum_0", "kv_einsum/w", "cndh", "d"),
        ("attn_vec_einsum", "attn_vec_einsum/w", "nhd", "nh"),
        ("mlp/_LoRAEinsum_gating_einsum", "mlp/gating_einsum", "cfd", "d"),
        ("mlp/_LoRAEinsum_linear", "mlp/linear", "fd", "f"),
    ],
)
@pytest.mark.parametrize("layers", ["", "l"])
@pytest.mark.parametrize("head", [3, 4])
def test_gemmas_factors_fold_as_their_einsum(module, weight, axes, inputs, layers, head):
    sizes = {"n": 2, "c": 2, "d": 4, "h": head, "f": 6, "r": 5, "l": 7}
    outputs = "".join(axis for axis in axes if axis not in inputs)
    forms = [f"{layers}{inputs}r", f"{layers}r{outputs}", layers + axes]
    a, b, w = (normal(*(sizes[x] for x in form), seed=at) for at, form in enumerate(forms))
    got = applied({weight: w, f"{module}/lora/a": a, f"{module}/lora/b": b}, FoldLora(scale=1))
    pt.assert_same(got, {weight: w + np.einsum("{},{}->{}".format(*forms), a, b)}, atol=1e-5)


def test_a_square_einsum_of_unknown_axes_is_refused():
    stored = {"mix/w": normal(4, 4), "mix/lora/a": normal(4, 2), "mix/lora/b": normal(2, 4)}
    with pytest.raises(pt.MismatchError, match="do not plainly make"):
        applied(stored, FoldLora(scale=1))


@pytest.mark.parametrize(("window", "of_factors"), [((), (1, 1)), ((1, 1), ())])
def test_a_linear_layer_and_a_1_by_1_convolution_take_each_others_factors(window, of_factors):
    stored = {"proj.weight": WEIGHT.reshape(6, 4, *window)}
    for key, factor in (("down", A), ("up", B)):
        stored[f"lora_unet_proj.lora_{key}.weight"] = factor.reshape(factor.shape + of_factors)
    want = (WEIGHT + B @ A).reshape(6, 4, *window)
    pt.assert_same(applied(stored, FoldLora()), {"proj.weight": want}, atol=1e-5)


def test_a_kohya_adapter_finds_each_model_of_a_pipeline():
    stored, want = {}, {}
    for root, model, alpha in [
        ("unet", "unet", 1),
        ("te1", "text_encoder", None),
        ("te2", "text_encoder_2", 4),
    ]:
        stem = f"lora_{root}_text_model_to_q"
        stored |= {f"{model}/text_model.to_q.weight": WEIGHT, f"{stem}.lora_down.weight": A}
        stored |= {f"{stem}.lora_up.weight": B} | (
            {f"{stem}.alpha": np.int64(alpha)} if alpha else {}
        )
        want[f"{model}/text_model.to_q.weight"] = WEIGHT + (alpha or 2) / 2 * B @ A
    pt.assert_same(applied(stored, FoldLora()), want, atol=1e-5)
    del stored["text_encoder/text_model.to_q.weight"]
    with pytest.raises(pt.MismatchError, match=r"lora_te1.*Drop those that are for another model"):
        applied(stored, FoldLora())


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_rules_that_loaded_a_base_export_it_after_folding(wrapped):
    rngs, x = nnx.Rngs(0), normal(2, 4)
    if wrapped:
        fc = factors = nnx.LoRA(4, 2, 4, base_module=nnx.Linear(4, 4, rngs=rngs), rngs=rngs)
    else:
        fc = nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)
        factors = fc.lora
    factors.lora_b[...] += normal(2, 4)
    base = {"h.fc.weight": normal(4, 4), "h.fc.bias": normal(4)}
    rules = [Rename(r"h\.(.*)", r"\1"), Linear("fc", "fc/base_module" if wrapped else "fc")]
    tuned = pt.merge_params(base, {"fc": fc}, ".*lora_.", rules=rules)
    back = [FoldLora(scale=1), *pt.invert_rules([FoldLora(optional=True), *rules])]
    got = pt.merge_params(tuned, base, rules=back)
    np.testing.assert_allclose(
        x @ got["h.fc.weight"].T + got["h.fc.bias"], tuned["fc"](x), atol=1e-5
    )


def test_an_nnx_filter_is_a_pattern_and_follows_renames():
    model = nnx.LoRALinear(4, 6, lora_rank=2, rngs=nnx.Rngs(0))

    def names(*rules):
        return set(pt.plan_merge(model, {"x": 0.0}, rules=rules).unexpected)

    moved = Rename("lora/(.*)", r"new_\1")
    assert names(moved, pt.Drop(nnx.LoRAParam)) == {"kernel", "bias"}
    assert names(moved, pt.Drop(pt.all_but(nnx.LoRAParam, "bias"))) == {
        "new_lora_a",
        "new_lora_b",
        "bias",
    }
    assert names(FoldLora(nnx.LoRAParam, scale=1)) == {"kernel", "bias"}
