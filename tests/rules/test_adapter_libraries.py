"""Folds the adapters that real libraries write, and compares with what those compute."""

import copy
import random
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import paramtree as pt
from paramtree import FoldLora
from tests.support import normal

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:peft", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

SIZES = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = SIZES | {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
HEADS = {"num_key_value_heads": 1, "head_dim": 4}
PIXELS = SIZES | {"image_size": 4, "patch_size": 2}
DECODERS = {
    "llama": TEXT | HEADS | {"attention_bias": True},
    "gemma": TEXT | HEADS,
    "gpt2": TEXT,
    "gpt_bigcode": TEXT,
    "gpt_neox": TEXT,
    "opt": TEXT | {"ffn_dim": 12, "word_embed_proj_dim": 8},
    "bloom": TEXT,
}
TOKENS = {"input_ids": torch.arange(3, 15)[None]}


def tiny(kind, auto="AutoModelForCausalLM", **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **DECODERS.get(kind, {}) | config)
    return getattr(transformers, auto).from_config(config).eval()


def trained(base, folder, spread=0.2, **options):
    """Saves a PEFT adapter for `base` with random values, and returns the adapted model."""
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | options)
    tuned = peft.get_peft_model(copy.deepcopy(base), config)
    with torch.no_grad():
        for at, value in enumerate(x for x in tuned.parameters() if x.requires_grad):
            value += spread * torch.tensor(normal(*value.shape, seed=at))
    tuned.save_pretrained(folder)
    return tuned.eval()


def logits(model, inputs=TOKENS):
    with torch.no_grad():
        return model(**inputs).logits.numpy()


def assert_folds(tmp_path, base, inputs=TOKENS, tolerance=2e-5, **options):
    """Checks that Transformers computes PEFT's logits from the folded weights."""
    base.save_pretrained(tmp_path / "base")
    want = logits(trained(base, tmp_path / "adapter", **options), inputs)
    assert abs(logits(base, inputs) - want).max() > 1e-3
    with pt.overlay(tmp_path / "base", tmp_path / "adapter") as both:
        folded = pt.merge_params(both, None, rules=[FoldLora()])
    config = copy.deepcopy(base.config)
    if any(name.endswith(("lm_head.weight", "embed_out.weight")) for name in folded):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(tmp_path / "out")
    save_file(folded, tmp_path / "out/model.safetensors", {"format": "pt"})
    model, loading = type(base).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    np.testing.assert_allclose(logits(model, inputs), want, atol=tolerance)


@pytest.mark.parametrize("seed", range(28))
def test_a_random_adapter_folds_to_pefts_own_logits(tmp_path, seed):
    rng = random.Random(seed)
    base = tiny([*DECODERS][seed % len(DECODERS)], tie_word_embeddings=rng.random() < 0.6)
    names = {module: name for name, module in base.named_modules()}
    ends = [names[base.get_input_embeddings()], names[base.get_output_embeddings()]]
    matrices = [x for m, x in names.items() if type(m).__name__ in ("Linear", "Conv1D")]
    targets = rng.sample([name for name in matrices if name not in ends], rng.choice([1, 2, 5]))
    saved = rng.sample([x for m, x in names.items() if "Norm" in type(m).__name__], seed % 2)
    for end in ends:
        rng.choice([targets, saved, []]).append(end)
    options = {
        "target_modules": rng.choice([targets, "|".join(map(re.escape, targets))]),
        "modules_to_save": saved,
        "task_type": rng.choice(["CAUSAL_LM", None]),
        "use_rslora": rng.random() < 0.3,
        "use_dora": rng.random() < 0.3,
        "bias": rng.choice(["none", "none", "all", "lora_only"]),
        "ensure_weight_tying": rng.random() < 0.3,
        "rank_pattern": rng.choice([{}, {targets[0]: 3}]),
        "alpha_pattern": rng.choice([{}, {targets[0].rpartition(".")[2]: 1}]),
    }
    assert_folds(tmp_path, base, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"lora_bias": True, "bias": "lora_only", "target_modules": ["v_proj"]}),
        ("llama", {"init_lora_weights": "nora"}),
        ("llama", {"init_lora_weights": "mica"}),
        ("llama", {"init_lora_weights": "orthogonal"}),
        ("gpt2", {"target_modules": r".*attn\.c_proj"}),
        ("gpt2", {"target_modules": r".*attn\.c_proj|lm_head", "use_dora": True}),
        ("gpt2", {"modules_to_save": ["wte"], "ensure_weight_tying": True}),
        ("gemma", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gpt_bigcode", {"target_modules": r".*attn\.c_proj"}),
        ("gpt_neox", {"modules_to_save": ["lm_head", "embed_out"]}),
    ],
)
def test_particular_adapters_fold_to_pefts_own_logits(tmp_path, kind, options):
    assert_folds(tmp_path, tiny(kind), **options)


def test_a_peft_models_state_dict_folds_as_its_saved_adapter_does(tmp_path):
    base = tiny("llama")
    tuned = trained(base, tmp_path, use_dora=True, modules_to_save=["lm_head"])
    with pt.overlay(base.state_dict(), tmp_path) as both:
        folded = pt.merge_params(both, None, rules=[FoldLora()])
    pt.assert_same(tuned.state_dict(), folded, rules=[FoldLora(scale=3)])


def test_a_base_saved_without_its_outermost_key_is_found(tmp_path):
    base = tiny("gpt2")
    base.transformer.save_pretrained(tmp_path / "base")
    merged = trained(base, tmp_path / "adapter", modules_to_save=["ln_f"]).merge_and_unload()
    with pt.overlay(tmp_path / "base", tmp_path / "adapter") as both:
        pt.assert_same(both, merged.transformer.state_dict(), rules=[FoldLora()], atol=1e-6)


@pytest.mark.parametrize("kind", ["llava", "vit"])
def test_an_adapter_under_the_names_of_transformers_5_finds_its_base(tmp_path, kind):
    inputs = {"pixel_values": torch.tensor(normal(1, 3, 4, 4))}
    if kind == "vit":
        base, saved = tiny(kind, "AutoModelForImageClassification", **PIXELS), "classifier"
    else:
        parts = {"text_config": DECODERS["llama"], "vision_config": PIXELS, "image_token_id": 19}
        base, saved = tiny(kind, "AutoModelForImageTextToText", **parts), "lm_head"
        inputs["input_ids"] = torch.tensor([[3, 19, 19, 19, 19, 4]])
    assert_folds(tmp_path, base, inputs, target_modules="all-linear", modules_to_save=[saved])


def renames_for(both):
    with pytest.raises(pt.MismatchError, match="Transformers 5 renames") as error:
        pt.merge_params(both, None, rules=[FoldLora()])
    return eval(str(error.value).partition("first: ")[2].rstrip("."), {"Rename": pt.Rename})


def test_other_names_get_an_error_with_renames_that_work(tmp_path):
    base = tiny("llama")
    tuned = trained(base, tmp_path, target_modules=["q_proj", "v_proj", "up_proj"])

    def on_disk(model):
        items = model.state_dict().items()
        return {k.replace("self_attn.", "mixer.w").replace("layers", "h"): x for k, x in items}

    with pt.overlay(on_disk(base), tmp_path) as both:
        merged = on_disk(tuned.merge_and_unload())
        pt.assert_same(both, merged, rules=[*renames_for(both), FoldLora()], atol=1e-6)


def test_a_saved_module_that_the_base_may_have_by_another_name_is_refused(tmp_path):
    base = tiny("llama")
    tuned = trained(base, tmp_path, modules_to_save=["lm_head"])
    renamed = {key.replace("lm_head", "output"): x for key, x in base.state_dict().items()}
    with pt.overlay(renamed, tmp_path) as both:
        with pytest.raises(pt.MismatchError, match=r"no 'lm_head.weight'.*has 'output.weight'"):
            pt.merge_params(both, None, rules=[FoldLora()])
        rename = pt.Rename(r"(.*)lm_head(.*)", r"\1output\2")
        head = pt.merge_params(both, None, rules=[rename, FoldLora()])["output.weight"]
    np.testing.assert_array_equal(head, tuned.merge_and_unload().lm_head.weight.detach())


def test_the_renames_for_segformer_tell_its_two_dense_layers_apart(tmp_path):
    stages = {"depths": [1] * 4, "hidden_sizes": [4, 4, 8, 8], "num_attention_heads": [1] * 4}
    base = tiny("segformer", "AutoModel", **stages)
    base.save_pretrained(tmp_path / "base")
    tuned = trained(base, tmp_path / "adapter", target_modules="all-linear")
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    with pt.overlay(tmp_path / "base", tmp_path / "adapter") as both:
        pt.assert_same(both, tmp_path / "merged", rules=[*renames_for(both), FoldLora()], atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "auto", "target"),
    [
        ("bert", "AutoModelForMaskedLM", "word_embeddings"),
        ("bart", "AutoModelForSeq2SeqLM", "shared"),
    ],
)
def test_a_tie_whose_other_names_are_unknown_is_not_broken(tmp_path, kind, auto, target):
    widths = {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "decoder_attention_heads": 2}
    base = tiny(kind, auto, **TEXT, **widths, decoder_layers=1)
    base.save_pretrained(tmp_path / "base")
    trained(base, tmp_path / "adapter", target_modules=[target])
    with pytest.raises(pt.MismatchError, match="only one of the layers that share"):
        pt.merge_params(pt.overlay(tmp_path / "base", tmp_path / "adapter"), None, rules=FoldLora())


@pytest.mark.parametrize("use_dora", [False, True])
def test_other_kinds_of_layer_fold_as_peft_merges_them(tmp_path, use_dora):
    nn = torch.nn
    layers = {"a": nn.Conv2d(4, 4, 3), "b": nn.Conv1d(4, 6, 3), "c": nn.Embedding(8, 8)}
    base = nn.ModuleDict(layers if use_dora else layers | {"d": nn.MultiheadAttention(8, 2)})
    merged = trained(base, tmp_path, target_modules=[*base], use_dora=use_dora).merge_and_unload()
    with pt.overlay(base.state_dict(), tmp_path) as both:
        pt.assert_same(both, merged.state_dict(), rules=[FoldLora()], atol=1e-5)


SDXL_LAYERS = {
    "input_blocks_2_0_in_layers_2": (4, 4, 3, 3),
    "input_blocks_3_0_op": (4, 4, 3, 3),
    "input_blocks_4_0_emb_layers_1": (4, 16),
    "input_blocks_5_1_transformer_blocks_0_attn2_to_k": (4, 6),
    "middle_block_1_proj_in": (4, 4, 1, 1),
    "middle_block_2_out_layers_3": (4, 4, 3, 3),
    "output_blocks_1_1_transformer_blocks_0_attn1_to_q": (4, 4),
    "output_blocks_2_2_conv": (4, 4, 3, 3),
    "output_blocks_4_0_skip_connection": (4, 8, 1, 1),
}


@pytest.mark.parametrize("as_for_sdxl", [False, True])
def test_a_kohya_adapter_folds_as_diffusers_fuses_it(tmp_path, as_for_sdxl):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=[4, 4],
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        cross_attention_dim=6,
        attention_head_dim=2,
        norm_num_groups=2,
    )
    unet.save_pretrained(tmp_path / "unet")
    shapes = {
        name.replace(".", "_"): layer.weight.shape
        for name, layer in unet.named_modules()
        if re.search(r"to_[qkv]$|to_out\.0$|proj_in$|conv[12]$|ff\.net\.2$", name)
    }
    stored = {}
    for at, (name, shape) in enumerate((SDXL_LAYERS if as_for_sdxl else shapes).items()):
        stem, (outputs, inputs, *window) = f"lora_unet_{name}", shape
        stored[f"{stem}.lora_down.weight"] = normal(2, inputs, *window, seed=at)
        stored[f"{stem}.lora_up.weight"] = normal(outputs, 2, *[1] * len(window), seed=at + 1)
        stored[f"{stem}.alpha"] = np.array(3, "f4")  # Diffusers mislays alphas that differ.
    save_file(stored, tmp_path / "style.safetensors")
    factors, alphas = diffusers.StableDiffusionPipeline.lora_state_dict(
        {name: torch.tensor(x) for name, x in stored.items()}, unet_config=unet.config
    )[:2]
    unet.load_lora_adapter(factors, network_alphas=alphas, prefix="unet")
    unet.fuse_lora()
    unet.unload_lora()
    with pt.overlay(tmp_path / "unet", tmp_path / "style.safetensors") as both:
        pt.assert_same(both, unet.state_dict(), rules=[FoldLora()], atol=1e-5)


def test_an_adapter_from_diffusers_has_its_scales_in_its_header(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2)
    model.save_pretrained(tmp_path / "vae")
    options = {"alpha_pattern": {"to_q": 1}, "init_lora_weights": False}
    settings = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "conv1"], **options)
    model.add_adapter(settings)
    model.save_lora_adapter(tmp_path / "adapter")
    model.fuse_lora()
    model.unload_lora()
    with pt.overlay(tmp_path / "vae", tmp_path / "adapter") as both:
        pt.assert_same(both, model.state_dict(), rules=[FoldLora()], atol=1e-5)


@pytest.mark.models
def test_an_adapter_for_smollm2_folds_to_pefts_own_logits(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = transformers.AutoModelForCausalLM.from_pretrained(name).float().eval()
    # On tokens that are no text, rounding alone puts PEFT's own merge 1e-2 away from PEFT.
    text = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is Paris.")
    inputs = {"input_ids": torch.tensor([text.input_ids])}
    options = {"r": 8, "target_modules": "all-linear", "rank_pattern": {"v_proj": 4}}
    assert_folds(tmp_path, base, inputs, tolerance=1e-3, spread=0.02, lora_alpha=16, **options)
