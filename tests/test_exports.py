"""Round trips through Transformers and PEFT: what they load computes what was exported."""

import copy
import json
import random
import re

import numpy as np
import pytest
from flax import nnx

import paramtree as pt
from tests.formats.test_model_folder import loaded, logits, tiny

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

MLP = {"intermediate_size": 12}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "max_position_embeddings": 10}
FAMILIES = {
    "LlamaForCausalLM": MLP,
    "GPT2LMHeadModel": {"n_positions": 10},
    "GPTNeoXForCausalLM": MLP,
    "GPTJForCausalLM": {"rotary_dim": 2},
    "OPTForCausalLM": {"ffn_dim": 12},
    "BloomForCausalLM": {},
    "MixtralForCausalLM": MLP | {"num_local_experts": 2, "num_key_value_heads": 1},
    "BertForMaskedLM": MLP,
    "ElectraForMaskedLM": MLP | {"embedding_size": 6},
    "BartForConditionalGeneration": BART | {"encoder_ffn_dim": 12, "decoder_ffn_dim": 12},
}
UNTIE = {"tie_word_embeddings": False}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """PEFT asks the Hub about any file that a folder lacks."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def train(parameters):
    with torch.no_grad():
        for parameter in parameters:
            parameter += 0.2 * torch.randn_like(parameter)


def stored(model, path):
    """Returns a model's weights under the names that Transformers stores."""
    model.save_pretrained(path)
    return pt.load(path)


def assert_computes(kind, path, model):
    again = loaded(kind, path)
    again.tie_weights()  # Training and older versions do this, whatever the weights are.
    np.testing.assert_allclose(logits(again), logits(model), atol=1e-4)


@pytest.mark.parametrize("seed", range(2 * len(FAMILIES)))
def test_a_tuned_model_computes_the_same_once_config_says_what_changed(seed, tmp_path):
    rng, family = random.Random(seed), list(FAMILIES)[seed % len(FAMILIES)]
    tied = rng.random() < 0.7
    model = tiny(family, **FAMILIES[family], tie_word_embeddings=tied)
    model.save_pretrained(like := tmp_path / "like", max_shard_size=rng.choice(["3kB", "1GB"]))
    config = {}
    if tied and rng.random() < 0.5:
        weights, config = model.state_dict(), dict(UNTIE)
        model = tiny(family, **FAMILIES[family], **UNTIE)
        model.load_state_dict(weights)
    if rng.random() < 0.5:
        model.resize_token_embeddings(37, mean_resizing=False)
        config["vocab_size"] = 37
    train(model.parameters())
    tuned, options = stored(model, tmp_path / "tuned"), {"format": "huggingface", "like": like}
    for key in config:
        with pytest.raises(pt.MismatchError, match=key):
            others = {other: config[other] for other in config if other != key}
            pt.convert(tuned, tmp_path / "out", config=others, **options)
    pt.convert(tuned, tmp_path / "out", config=config, **options)
    assert_computes(type(model), tmp_path / "out", model)


@pytest.mark.parametrize("seed", range(14))
def test_a_folded_adapter_computes_what_peft_did(seed, tmp_path):
    rng, family = random.Random(seed), list(FAMILIES)[seed % 6]
    base = tiny(family, **FAMILIES[family], tie_word_embeddings=rng.random() < 0.6)
    base.save_pretrained(tmp_path / "base")
    names = {module: name for name, module in base.named_modules()}
    ends = [names[base.get_input_embeddings()], names[base.get_output_embeddings()]]
    layers = [x for m, x in names.items() if type(m).__name__ in ("Linear", "Conv1D")]
    rng.shuffle(ends)
    settings = peft.LoraConfig(
        r=2,
        lora_alpha=rng.choice([2, 5]),
        use_rslora=rng.random() < 0.3,
        target_modules=rng.sample([x for x in layers if x not in ends], 3) + ends[: seed % 3 // 2],
        modules_to_save=ends[1:] if rng.random() < 0.4 else None,
        task_type="CAUSAL_LM",
    )
    model = peft.get_peft_model(base, settings)
    train(x for x in model.parameters() if x.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    both = pt.overlay(tmp_path / "base", tmp_path / "adapter")
    options = {"format": "huggingface", "rules": [pt.FoldLora()]}
    try:
        pt.convert(both, tmp_path / "out", **options)
    except pt.MismatchError as error:
        assert "tie_word_embeddings" in str(error)
        pt.convert(both, tmp_path / "out", config=UNTIE, **options)
    assert_computes(type(base), tmp_path / "out", model)


def test_a_t5_that_is_untied_computes_the_same_with_the_advice_of_the_error(tmp_path):
    model = tiny("T5ForConditionalGeneration", d_ff=12)
    weights = stored(model, tmp_path / "like")
    model.lm_head.weight = torch.nn.Parameter(torch.randn(32, 8))
    head, options = model.lm_head.weight.detach().numpy(), {"like": tmp_path / "like"}
    with pytest.raises(pt.MismatchError, match=r"multiply the head by d_model \*\* -0\.5"):
        tuned = weights | {"lm_head.weight": head}
        pt.convert(tuned, tmp_path / "out", format="huggingface", **options)
    with pytest.raises(pt.MismatchError, match="scale_decoder_outputs"):
        pt.convert(tuned, tmp_path / "out", format="huggingface", config=UNTIE, **options)
    tuned = weights | {"lm_head.weight": head * np.float32(8**-0.5)}
    config = UNTIE | {"scale_decoder_outputs": False}
    pt.convert(tuned, tmp_path / "out", format="huggingface", config=config, **options)
    again = loaded(type(model), tmp_path / "out")
    np.testing.assert_allclose(logits(again), logits(model), atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("BertForMaskedLM", "BertForSequenceClassification"),
        ("BertModel", "BertForSequenceClassification"),
        ("BertForSequenceClassification", "BertForSequenceClassification"),
        ("GPTNeoXForCausalLM", "GPTNeoXForTokenClassification"),
    ],
)
def test_a_new_head_is_exported_like_the_base(old, new, tmp_path):
    tiny(old, **MLP).save_pretrained(like := tmp_path / "like")
    model = tiny(new, **MLP, num_labels=5)
    train(model.parameters())
    tuned = stored(model, tmp_path / "tuned")
    if old == "BertModel":
        tuned = {name.removeprefix("bert."): x for name, x in tuned.items()}
    misnamed = {name.replace("classifier", "head"): x for name, x in tuned.items()}
    config = {"architectures": [new], "id2label": dict(enumerate("abcde"))}
    for source, changes in [(tuned, None), (tuned, {"architectures": [new]}), (misnamed, config)]:
        with pytest.raises(pt.MismatchError, match="classifier"):
            pt.convert(source, tmp_path / "out", format="huggingface", like=like, config=changes)
    pt.convert(tuned, tmp_path / "out", format="huggingface", like=like, config=config)
    assert pt.diff(tmp_path / "out", tmp_path / "tuned").equal
    assert_computes(type(model), tmp_path / "out", model)


@pytest.mark.parametrize("family", ["GPTNeoXForCausalLM", "MixtralForCausalLM"])
def test_a_whole_config_is_held_against_its_class(family, tmp_path):
    model = tiny(family, **FAMILIES[family])
    weights = stored(model, tmp_path / "theirs")
    options = {"config": json.loads((tmp_path / "theirs/config.json").read_text())}
    for number, source in enumerate([weights, model]):
        pt.convert(source, tmp_path / f"{number}", format="huggingface", **options)
        assert_computes(type(model), tmp_path / f"{number}", model)
    for source in (weights | {"gate.weight": np.ones(2)}, dict(list(weights.items())[:-1])):
        with pytest.raises(pt.MismatchError, match=family):
            pt.convert(source, tmp_path / "out", format="huggingface", **options)


@pytest.mark.parametrize("family", ["GPTNeoXForCausalLM", "MixtralForCausalLM"])
def test_the_names_that_transformers_gives_on_loading_go_back_like_the_stored_ones(
    family, tmp_path
):
    model = tiny(family, **FAMILIES[family])
    model.save_pretrained(tmp_path / "like")
    train(model.parameters())
    pt.convert(model, tmp_path / "out", format="huggingface", like=tmp_path / "like")
    assert_computes(type(model), tmp_path / "out", model)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"head_dim": 2}, r"needs '.*q_proj\.weight' of shape \(4, 8\), not \(8, 8\)"),
        ({"attention_bias": True}, r"q_proj\.bias.*which the source lacks"),
        ({"tie_word_embeddings": True}, "ties the two"),
        ({"pad_token_id": 99}, "Transformers refuses"),
        ({"vocab_size": "32"}, "has text for 'vocab_size'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "no weight is quantized"),
    ],
)
def test_a_config_that_the_weights_contradict_is_refused(config, words, tmp_path):
    tiny("LlamaForCausalLM", **MLP).save_pretrained(tmp_path / "base")
    with pytest.raises(pt.ParamtreeError, match=words):
        pt.convert(tmp_path / "base", tmp_path / "out", format="huggingface", config=config)


def test_a_tie_that_only_the_class_knows_of_is_held_to(tmp_path):
    weights = stored(tiny("GPT2LMHeadModel", **UNTIE), tmp_path / "theirs")
    config = json.loads((tmp_path / "theirs/config.json").read_text())
    del config["tie_word_embeddings"]
    with pytest.raises(pt.MismatchError, match="tie_word_embeddings"):
        pt.convert(weights, tmp_path / "out", format="huggingface", config=config)


def test_a_body_that_was_saved_alone_gets_its_key_beside_a_head(tmp_path):
    weights = stored(tiny("GPT2LMHeadModel"), like := tmp_path / "like")
    bare = {name.removeprefix("transformer."): x for name, x in weights.items()}
    pt.save(like / "model.safetensors", bare, overwrite=True)
    options = {"format": "huggingface", "like": like}
    with pytest.raises(pt.MismatchError, match="transformer"):
        pt.convert(bare | weights, tmp_path / "out", **options)
    model = tiny("GPT2LMHeadModel", **UNTIE)
    tuned = {x.removeprefix("transformer."): y for x, y in stored(model, tmp_path / "t").items()}
    pt.convert(tuned, tmp_path / "out", config=UNTIE, **options)
    assert pt.diff(tmp_path / "out", tmp_path / "t").equal


def test_a_head_that_is_given_up_for_a_tie_need_not_be_there(tmp_path):
    tiny("LlamaForCausalLM", **MLP).save_pretrained(like := tmp_path / "like")
    model, options = tiny("LlamaForCausalLM", **MLP, tie_word_embeddings=True), {"like": like}
    tuned = stored(model, tmp_path / "tuned")
    with pytest.raises(pt.MismatchError, match="lm_head"):
        pt.convert(tuned, tmp_path / "out", format="huggingface", **options)
    config = {"tie_word_embeddings": True}
    pt.convert(tuned, tmp_path / "out", format="huggingface", config=config, **options)
    assert_computes(type(model), tmp_path / "out", model)


def test_a_port_that_has_grown_goes_back_through_its_rules(tmp_path):
    tiny("LlamaForCausalLM", **MLP).save_pretrained(like := tmp_path / "like")
    rules = [
        pt.Map("model.layers.{i}.{*}_proj.weight", "blocks/{*}/kernel", "o n -> i n o"),
        pt.Map("model.embed_tokens.weight", "embed/embedding"),
        pt.Map("lm_head.weight", "head/kernel", "v d -> d v"),
    ]
    config = {"vocab_size": np.int64(37), "num_hidden_layers": 3}
    model = tiny("LlamaForCausalLM", **MLP, vocab_size=37, num_hidden_layers=3)
    params = pt.merge_params(stored(model, tmp_path / "tuned"), None, rules=rules)
    params["rngs"] = nnx.state(nnx.Rngs(dropout=0))
    options = {"format": "huggingface", "like": like, "rules": pt.invert_rules(rules)}
    with pytest.raises(pt.MismatchError, match="pass config="):
        pt.convert(params, tmp_path / "out", **options)
    pt.convert(params, tmp_path / "out", config=config, **options)
    assert_computes(type(model), tmp_path / "out", model)


@pytest.mark.parametrize("seed", range(7))
def test_factors_trained_in_jax_compute_the_same_in_peft(seed, tmp_path):
    rng, family = random.Random(seed), list(FAMILIES)[seed]
    model = tiny(family, **FAMILIES[family])
    weights = stored(model, like := tmp_path / "like")
    layers = [x for x in weights if re.search(r"\.[01]\.", x) and "moe" not in x]
    layers = rng.sample([x for x in layers if weights[x].ndim == 2], 3)
    layers += [x for x in weights if x == "embed_out.weight"]  # Renamed as it is loaded.
    layout = "n o -> n o" if "GPT2" in family else "o n -> n o"
    rules = [pt.Map(name, f"{at}/kernel", layout) for at, name in enumerate(layers)]
    params = dict(pt.tree_flatten_with_names(pt.merge_params(like, None, rules=rules))[0])
    shapes = {str(at): params[f"{at}/kernel"].shape for at in range(len(layers))}
    factors, folded = lora_of(params, {x: ((n, 2), (2, o)) for x, (n, o) in shapes.items()})
    options = {"format": "huggingface", "like": like, "rules": pt.invert_rules(rules)}
    pt.convert(folded, tmp_path / "folded", **options)
    config = rng.choice([{"lora_alpha": 3}, {"lora_alpha": 1.5 * 2**0.5, "use_rslora": True}])
    pt.convert(params | factors, tmp_path / "adapter", config=config, **options)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_computes(type(model), tmp_path / "folded", adapted)


def lora_of(params, names):
    """Returns seeded factors for some kernels, and the parameters with their updates added."""
    rng, factors, folded = np.random.default_rng(0), {}, dict(params)
    for name, (rows, columns) in names.items():
        a, b = (rng.normal(size=shape).astype("f4") / 3 for shape in (rows, columns))
        factors |= {f"{name}/lora_a": a, f"{name}/lora_b": b}
        kernel = params[f"{name}/kernel"]
        folded[f"{name}/kernel"] = kernel + 1.5 * (a @ b).reshape(kernel.shape)
    return factors, folded


QKV = [f"{{i}}.{x}" for x in "qkv"]
LAYOUTS = {
    "stacked layers, interleaved heads and a scale": (
        "LlamaForCausalLM",
        [
            pt.Map(
                "model.layers.{i}.self_attn.q_proj.weight",
                "q/kernel",
                "(h two d) n -> i n h (d two)",
                {"h": 2, "two": 2},
                scale=0.5,
            ),
            pt.Map("model.layers.{i}.mlp.down_proj.weight", "{i}/down/kernel", "o n -> n o"),
        ],
        {"q": [(2, 8, 2), (2, 2, 8)], "1/down": [(12, 2), (2, 8)]},
    ),
    "a projection that the port fuses": (
        "LlamaForCausalLM",
        [
            pt.Concat(
                [f"model.layers.{{i}}.mlp.{x}_proj.weight" for x in ("gate", "up")],
                "{i}.fused",
                sizes=[12, 12],
            ),
            pt.Map("{i}.fused", "{i}/mlp/kernel", "o n -> n o"),
        ],
        {"0/mlp": [(8, 2), (2, 24)]},
    ),
    "a projection that the port splits, in a base without its prefix": (
        "GPT2LMHeadModel",
        [
            pt.Split("h.{i}.attn.c_attn.weight", QKV, [8, 8, 8], axis=1),
            *(pt.Map(x, x.replace(".", "/") + "/kernel", "n o -> n o") for x in QKV),
            pt.Map("h.{i}.attn.c_proj.weight", "{i}/out/kernel", "n o -> n o"),
        ],
        dict.fromkeys(["0/q", "0/v", "1/out"], ((8, 2), (2, 8))),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_factors_follow_their_kernels_into_a_peft_adapter(layout, tmp_path):
    family, rules, shapes = LAYOUTS[layout]
    model = tiny(family, **FAMILIES[family])
    weights = stored(model, like := tmp_path / "like")
    weights = {name.removeprefix("transformer."): x for name, x in weights.items()}
    pt.save(like / "model.safetensors", weights, overwrite=True)
    params = dict(pt.tree_flatten_with_names(pt.merge_params(like, None, rules=rules))[0])
    factors, folded = lora_of(params, shapes)
    options = {"format": "huggingface", "like": like, "rules": pt.invert_rules(rules)}
    pt.convert(folded, tmp_path / "folded", **options)
    expected = logits(loaded(type(model), tmp_path / "folded"))
    assert not np.allclose(logits(model), expected, atol=1e-3)
    for number, source in enumerate([factors, params | factors]):
        pt.convert(source, tmp_path / f"{number}", config={"lora_alpha": 3}, **options)
        adapted = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / f"{number}")
        np.testing.assert_allclose(logits(adapted), expected, atol=1e-5)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.LoRALinear(4, 6, lora_rank=2, rngs=rngs)
        self.down = nnx.LoRA(6, 3, 6, base_module=nnx.Linear(6, 6, rngs=rngs), rngs=rngs)
        self.drop, self.head = nnx.Dropout(0.0, rngs=rngs), nnx.Linear(6, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(self.down(nnx.relu(self.up(x)))))


def test_an_nnx_model_goes_to_peft_with_all_that_was_trained(tmp_path):
    layers = [torch.nn.Linear(4, 6), torch.nn.ReLU(), torch.nn.Linear(6, 6), torch.nn.Linear(6, 2)]
    pt.save(like := tmp_path / "base.safetensors", base := torch.nn.Sequential(*layers))
    rules = [pt.Linear("0", "up"), pt.Linear("2", "down/base_module"), pt.Linear("3", "head")]
    model = pt.merge_params(like, Net(nnx.Rngs(0)), [".*lora_."], rules=rules)
    for variable in (model.up.lora.lora_b, model.down.lora_b, model.head.kernel):
        variable[...] += np.random.default_rng(0).normal(size=variable.shape).astype("f4")
    options = {"format": "huggingface", "like": like, "rules": pt.invert_rules(rules)}
    config = {"lora_alpha": 2, "alpha_pattern": {"2": 3}}
    with pytest.raises(pt.MismatchError, match="'head/kernel' is not as in the base"):
        pt.convert(model, tmp_path / "out", config=config, **options)
    pt.convert(model, tmp_path / "out", config=config | {"modules_to_save": ["3"]}, **options)
    x = torch.randn(5, 4)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "out")
    np.testing.assert_allclose(adapted(x).detach(), model(x.numpy()), atol=1e-5)
    pt.convert(model, tmp_path / "lora", config=config, only=nnx.LoRAParam, **options)
    assert len(pt.load(tmp_path / "lora")) == 4


def test_factors_under_pefts_names_are_checked_and_need_no_base(tmp_path):
    a, b = (f"base_model.model.fc.lora_{x}.weight" for x in "AB")
    factors, options = {a: np.ones((2, 4)), b: np.ones((6, 2))}, {"format": "huggingface"}
    pt.convert(factors, like := tmp_path / "like", config={"lora_alpha": 4}, **options)
    assert peft.PeftConfig.from_pretrained(like).r == 2
    with pytest.raises(pt.MismatchError, match=r"PEFT needs \(rank, inputs\)"):
        pt.convert(factors | {a: factors[a].T}, tmp_path / "x", config={"lora_alpha": 4}, **options)
    named = {name.replace(".weight", ".default.weight"): x for name, x in factors.items()}
    with pytest.raises(pt.MismatchError, match="PEFT would ignore"):
        pt.convert(named, tmp_path / "x", config={"lora_alpha": 4}, **options)
    pt.convert(factors, tmp_path / "other", config={"lora_alpha": 8}, **options)
    with pytest.raises(pt.MismatchError, match="scales the factors otherwise"):
        pt.convert(tmp_path / "other", tmp_path / "x", like=like, **options)
    state = factors | {"fc.kernel": np.ones((4, 6))}
    pt.convert(state, tmp_path / "only", like=like, only=".*lora.*", **options)
    assert pt.diff(like, tmp_path / "only").equal
    with pytest.raises(pt.MismatchError, match="the adapter would lose it"):
        pt.convert(state, tmp_path / "x", config={"lora_alpha": 4}, **options)
    with pytest.raises(pt.MismatchError, match='"r": 3'):
        pt.convert({a: np.ones((3, 4)), b: np.ones((6, 3))}, tmp_path / "x", like=like, **options)


@pytest.mark.parametrize(
    ("family", "sizes", "layer"),
    [
        ("OpenAIGPTLMHeadModel", {}, "tokens_embed"),
        ("CTRLLMHeadModel", {"dff": 12}, "w"),
        ("BioGptForCausalLM", MLP, "output_projection"),
    ],
)
def test_an_adapter_on_one_end_of_a_tie_leaves_the_other_whatever_their_names(
    family, sizes, layer, tmp_path
):
    base = tiny(family, **sizes)
    base.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=[layer]))
    train(x for x in model.parameters() if x.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    both = pt.overlay(tmp_path / "base", tmp_path / "adapter")
    options = {"format": "huggingface", "rules": [pt.FoldLora()]}
    with pytest.raises(pt.MismatchError):
        pt.convert(both, tmp_path / "out", **options)
    pt.convert(both, tmp_path / "out", config=UNTIE, **options)
    assert_computes(type(base), tmp_path / "out", model)


def test_an_adapter_brings_the_layers_of_a_new_task(tmp_path):
    tiny("DistilBertForMaskedLM", hidden_dim=12).save_pretrained(tmp_path / "base")
    name = "DistilBertForSequenceClassification"
    base = getattr(pytest.importorskip("transformers"), name).from_pretrained(tmp_path / "base")
    settings = peft.LoraConfig(r=2, target_modules=["q_lin"], task_type="SEQ_CLS")
    model = peft.get_peft_model(base, settings)
    train(x for x in model.parameters() if x.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    both = pt.overlay(tmp_path / "base", tmp_path / "adapter")
    options = {"format": "huggingface", "config": {"architectures": [name]}}
    pt.convert(both, tmp_path / "out", rules=[pt.FoldLora()], **options)
    again = type(base).from_pretrained(tmp_path / "out")  # It ignores the old head.
    np.testing.assert_allclose(logits(again), logits(model), atol=1e-4)


def test_a_config_that_names_no_class_is_held_against_its_body(tmp_path):
    model = tiny("LlamaForCausalLM", **MLP)
    config = model.config.to_dict() | {"architectures": None}
    for change in ({"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"intermediate_size": 6}):
        with pytest.raises(pt.MismatchError, match="LlamaModel"):
            pt.convert(model, tmp_path / "out", format="huggingface", config=config | change)
    pt.convert(model, tmp_path / "out", format="huggingface", config=config)
    assert_computes(type(model), tmp_path / "out", model)
