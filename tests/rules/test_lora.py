import copy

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
    got = pt.merge_params(stored, model, match_dtype=True, rules=rules)["h/kernel"]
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
        (LAYER | {"fc.lora_magnitude_vector": normal(6)}, {}, "DoRA"),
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


def tiny(kind):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torch").manual_seed(0)
    if kind == "gpt2":
        sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(vocab_size=20, tie_word_embeddings=False, **sizes)
    else:
        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "attention_bias": True}
        config = transformers.LlamaConfig(
            vocab_size=20, tie_word_embeddings=kind == "tied", **sizes, **heads
        )
    return transformers.AutoModelForCausalLM.from_config(config)


def trained(base, folder, spread, **options):
    """Saves a PEFT adapter for `base` with random values, and returns the adapted model."""
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    tuned = peft.get_peft_model(
        copy.deepcopy(base), peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | options)
    )
    with torch.no_grad():
        for at, value in enumerate(x for x in tuned.parameters() if x.requires_grad):
            value += spread * torch.tensor(normal(*value.shape, seed=at))
    tuned.save_pretrained(folder)
    return tuned.eval()


def logits(model, weights=None, tokens=range(3, 15)):
    import torch

    if weights is not None:
        model = copy.deepcopy(model)
        model.load_state_dict({k: torch.tensor(x) for k, x in weights.items()}, strict=False)
    with torch.no_grad():
        return model.eval()(torch.tensor([list(tokens)])).logits.numpy()


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        (
            "llama",
            {
                "rank_pattern": {"1.self_attn.q_proj": 3},
                "alpha_pattern": {"v_proj": 1, "^model.layers.0.*q_proj": 9},
            },
        ),
        ("llama", {"modules_to_save": ["lm_head", "norm"], "bias": "all"}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "o_proj"], "lora_bias": False}),
        (
            "llama",
            {
                "lora_bias": True,
                "bias": "lora_only",
                "layers_to_transform": [1],
                "target_modules": ["v_proj"],
            },
        ),
        ("gpt2", {"target_modules": r".*attn\.c_proj"}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
    ],
)
def test_a_peft_adapter_folds_to_pefts_own_logits(tmp_path, kind, options):
    base = tiny(kind)
    base.save_pretrained(tmp_path / "base")
    tuned = trained(base, tmp_path / "adapter", 0.2, **options)
    with pt.overlay(tmp_path / "base", tmp_path / "adapter") as both:
        folded = pt.merge_params(both, None, rules=[FoldLora()])
    assert folded.keys() == base.state_dict().keys()
    np.testing.assert_allclose(logits(base, folded), logits(tuned), atol=1e-5)
    assert abs(logits(base) - logits(tuned)).max() > 1e-2
    live = applied(
        {k: x.numpy() for k, x in tuned.state_dict().items()},
        FoldLora(),
        adapter_config=both.origin.metadata["adapter_config"],
    )
    pt.assert_same(live, folded)


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::DeprecationWarning")
def test_a_base_saved_without_its_outermost_key_is_found(tmp_path):
    base = tiny("gpt2")
    base.transformer.save_pretrained(tmp_path / "base")
    merged = trained(base, tmp_path / "adapter", 0.2, modules_to_save=["ln_f"]).merge_and_unload()
    with pt.overlay(tmp_path / "base", tmp_path / "adapter") as both:
        pt.assert_same(both, merged.transformer.state_dict(), rules=[FoldLora()], atol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::DeprecationWarning")
@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
def test_changing_one_side_of_a_tie_gives_a_warning(tmp_path, option, task):
    base = tiny("tied")
    base.save_pretrained(tmp_path / "base")
    trained(base, tmp_path / "adapter", 0.2, task_type=task, **{option: ["embed_tokens"]})
    with (
        pt.overlay(tmp_path / "base", tmp_path / "adapter") as both,
        pytest.warns(pt.ParamtreeWarning, match="tied"),
    ):
        pt.merge_params(both, None, rules=[FoldLora()])


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::DeprecationWarning")
def test_other_kinds_of_layer_fold_as_peft_merges_them(tmp_path):
    nn = pytest.importorskip("torch").nn
    layers = {"a": nn.Conv2d(4, 4, 3), "b": nn.Conv1d(4, 6, 3), "c": nn.MultiheadAttention(8, 2)}
    base = nn.ModuleDict(layers | {"d": nn.Embedding(8, 8)})
    merged = trained(base, tmp_path, 0.2, target_modules=list("abcd")).merge_and_unload()
    with pt.overlay(base.state_dict(), tmp_path) as both:
        pt.assert_same(both, merged.state_dict(), rules=[FoldLora()], atol=1e-5)


@pytest.mark.models
@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::DeprecationWarning")
def test_an_adapter_for_smollm2_folds_to_pefts_own_logits(tmp_path, pretrained):
    transformers, name = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = transformers.AutoModelForCausalLM.from_pretrained(name).float()
    options = {
        "r": 8,
        "lora_alpha": 16,
        "target_modules": "all-linear",
        "rank_pattern": {"v_proj": 4},
    }
    # On tokens that are no text, rounding alone puts PEFT's own merge 1e-2 away from PEFT.
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(
        "The capital of France is Paris."
    )
    pytest.importorskip("torch").manual_seed(0)
    want = logits(trained(base, tmp_path, 0.02, **options), tokens=tokens)
    model = {key: x.numpy() for key, x in base.state_dict().items() if key != "lm_head.weight"}
    with pt.overlay(pretrained(name), tmp_path) as both:
        folded = pt.merge_params(both, model, match_dtype=True, rules=[FoldLora()])
    np.testing.assert_allclose(logits(base, folded, tokens), want, atol=1e-3)
    assert abs(logits(base, tokens=tokens) - want).max() > 0.1
