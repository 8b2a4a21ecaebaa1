"""Hugging Face folders, judged by what Transformers makes of them."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import paramtree as pt
from paramtree._cli.main import main
from tests.storage import servers
from tests.support import assert_bits, normal

WEIGHTS = {f"layer.{i}.weight": normal(10, 25, seed=i) for i in range(5)}  # 1,000 bytes each.
TIED = {"model.embed_tokens.weight": (table := normal(6, 4)), "lm_head.weight": table}


def folder(path, weights=WEIGHTS, name="model.safetensors", **config):
    path.mkdir()
    save_file(weights, path / name)
    (path / "config.json").write_text(json.dumps({"model_type": "made-up", **config}))
    return path


def names(path):
    return sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())


def config_of(path):
    return json.loads((path / "config.json").read_text())


@pytest.mark.parametrize("size", [2000, 2.5e3, "2kB", "2 KiB", "2e3"])
def test_shards_are_bounded_and_indexed(size, tmp_path):
    weights = {**WEIGHTS, "large": normal(900)}
    pt.convert(weights, tmp_path / "out", format="huggingface", config={}, max_shard_size=size)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    files = [f"model-0000{n}-of-00004.safetensors" for n in (1, 2, 3, 4)]
    assert names(tmp_path / "out") == [*files, "model.safetensors.index.json"]
    shards = {file: load_file(tmp_path / "out" / file) for file in files}
    assert [len(shard) for shard in shards.values()] == [1, 2, 2, 1]
    assert_bits({name: shards[file][name] for name, file in index["weight_map"].items()}, weights)
    assert index["metadata"] == {"total_size": 8600}
    for file in files:
        with safetensors.safe_open(tmp_path / "out" / file, "numpy") as shard:
            assert shard.metadata() == {"format": "pt"}


@pytest.mark.parametrize("size", [0, -1, "big", "5 XB", float("nan"), True])
def test_a_size_that_is_none_is_refused(size, tmp_path):
    with pytest.raises(pt.UsageError, match="such as '5GB'"):
        pt.convert(WEIGHTS, tmp_path / "out", format="huggingface", max_shard_size=size)


@pytest.mark.parametrize(
    ("key", "value", "others"),
    [
        ("vocab_size", 40.0, {}),
        ("id2label", 3, {}),
        ("layer_types", 3, {}),
        ("architectures", "Llama", {}),
        ("tie_word_embeddings", "false", {}),
        ("modules_to_save", "lm_head", {"lora_alpha": 2}),
        ("modules_to_save", [3], {"lora_alpha": 2}),
        ("use_rslora", "false", {"lora_alpha": 2}),
    ],
)
def test_a_setting_of_the_wrong_type_is_refused(key, value, others, tmp_path):
    like, config = folder(tmp_path / "like", vocab_size=32), {key: value, **others}
    with pytest.raises(pt.UsageError, match=f"for '{key}'. Give a value such as"):
        pt.convert(WEIGHTS, tmp_path / "out", format="huggingface", like=like, config=config)


def test_other_formats_have_no_shards(tmp_path):
    with pytest.raises(pt.UsageError, match="Set format to 'huggingface'"):
        pt.convert(WEIGHTS, tmp_path / "w.safetensors", max_shard_size=2000)


@pytest.mark.parametrize("like", ["run/checkpoint-5", "run/checkpoint-5/model.safetensors", "run"])
def test_the_models_own_files_are_copied_and_no_others(like, tmp_path):
    (tmp_path / "run").mkdir()
    original = folder(tmp_path / "run/checkpoint-5", torch_dtype="float32")
    kept = ["1_Pooling/config.json", "LICENSE", "merges.txt", "spiece.model", "tokenizer.json"]
    kept += ["tokenizer.model.v3", "licence.md", "additional_chat_templates/tool.jinja"]
    others = ["pytorch_model.bin.index.json", "trainer_state.json", "optimizer.pt", "onnx/a.json"]
    others += ["hf_token.txt", "token.json", "train.py", "wandb_config.json", "1_Pooling/key.txt"]
    for name in [*kept, *others]:
        (original / name).parent.mkdir(exist_ok=True)
        (original / name).write_text(name)
    pt.convert(WEIGHTS, out := tmp_path / "out", format="huggingface", like=tmp_path / like)
    assert names(out) == sorted([*kept, "config.json", "model.safetensors"])
    for name in [*kept, "config.json"]:
        assert (out / name).read_bytes() == (original / name).read_bytes()


def test_a_folder_behind_a_login_gives_its_files(tmp_path):
    folder(tmp_path / "private")
    with servers.web_server(site := servers.Site(tmp_path)) as url:
        like = url.replace("://", "://ann:secret@") + "/private"
        pt.convert(WEIGHTS, tmp_path / "out", format="huggingface", like=like)
    assert names(tmp_path / "out") == ["config.json", "model.safetensors"]
    assert {request.authorization for request in site.log} == {"Basic YW5uOnNlY3JldA=="}


def test_the_config_follows_the_weights(tmp_path):
    stale = {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}
    stale |= {"quantization_config": {"quant_method": "fp8"}}
    original = folder(tmp_path / "original", **stale)
    pt.convert(WEIGHTS, tmp_path / "out", format="huggingface", like=original)
    expected = {"torch_dtype": "float32", "text_config": {"dtype": "float32"}}
    assert config_of(tmp_path / "out") == {"model_type": "made-up", **expected}
    quantized = folder(tmp_path / "int8", {"w": np.ones((8, 1), "u1"), "s": normal(4)}, **stale)
    pt.convert(quantized, tmp_path / "copy", format="huggingface")
    assert config_of(tmp_path / "copy") == config_of(quantized)


def test_diffusers_and_peft_get_their_own_file_names(tmp_path):
    name = "diffusion_pytorch_model.safetensors"
    unet = folder(tmp_path / "unet", name=name, _diffusers_version="0.30.0")
    pt.convert(unet, tmp_path / "a", format="huggingface")
    assert names(tmp_path / "a") == ["config.json", name]
    lora = folder(tmp_path / "lora", name="adapter_model.safetensors")
    (lora / "config.json").rename(lora / "adapter_config.json")
    pt.convert(lora, tmp_path / "b", format="huggingface")
    assert names(tmp_path / "b") == names(lora)


def test_a_folder_is_resharded_in_place_unless_a_file_would_be_lost(tmp_path):
    path = str(folder(tmp_path / "model"))
    command = ["convert", path, path, "--format", "huggingface", "--overwrite"]
    assert main([*command, "--max-shard-size", "3kB"]) == 0
    assert len(names(tmp_path / "model")) == 4
    assert main(command) == 0
    assert names(tmp_path / "model") == ["config.json", "model.safetensors"]
    assert_bits(load_file(f"{path}/model.safetensors"), WEIGHTS)
    with pytest.raises(pt.OverwriteError, match=r"'config\.json'"):
        pt.convert(WEIGHTS, path, format="huggingface", config={}, overwrite=True)


def export(source, out, **options):
    """Returns the names that the folder stores."""
    pt.convert(source, out, format="huggingface", overwrite=True, **options)
    return set(load_file(out / "model.safetensors"))


def test_a_folder_needs_a_config(tmp_path):
    with pytest.raises(pt.UsageError, match=r"pass config=\{\}"):
        pt.save(tmp_path / "out", WEIGHTS, format="huggingface")
    with pytest.raises(pt.MismatchError, match="names with '/'"):
        export({"fc": {"kernel": table}}, tmp_path / "out", config={"model_type": "made-up"})
    for config in ("vocab_size=3", {"size": np.ones(2)}, {"eps": float("nan")}):
        with pytest.raises(pt.UsageError, match="`config`"):
            export(WEIGHTS, tmp_path / "out", config=config)
    assert not names(tmp_path)


def test_code_is_copied_if_the_config_leads_to_it(tmp_path):
    original = folder(tmp_path / "original", auto_map={"AutoModel": "net.Net"})
    code = {"net.py": "from .blocks import A", "blocks.py": "from . import ops", "ops.py": ""}
    for name, text in {**code, "secrets.py": ""}.items():
        (original / name).write_text(text)
    export(original, tmp_path / "out")
    assert names(tmp_path / "out") == sorted([*code, "config.json", "model.safetensors"])


def test_the_weights_of_sentence_transformers_modules_are_copied(tmp_path):
    original = folder(tmp_path / "original")
    folder(original / "2_Dense", {"linear.weight": table})
    export(WEIGHTS, tmp_path / "out", like=original / "model.safetensors")
    assert names(tmp_path / "out") == names(original)
    tuned = folder(tmp_path / "tuned")
    folder(tuned / "2_Dense", dense := {"linear.weight": 2 * table})
    export(tuned / "model.safetensors", tmp_path / "out", like=original / "model.safetensors")
    assert_bits(load_file(tmp_path / "out/2_Dense/model.safetensors"), dense)


def test_an_adapters_tokenizer_replaces_the_bases_in_whatever_files(tmp_path):
    base = folder(tmp_path / "base")
    factors = {"lora_A": normal(2, 25), "lora_B": normal(10, 2)}
    factors = {f"base_model.model.layer.0.{x}.weight": factors[x] for x in factors}
    lora = folder(tmp_path / "lora", factors, "adapter_model.safetensors", r=2, lora_alpha=2)
    (lora / "config.json").rename(lora / "adapter_config.json")
    for file in (base / "chat_template.jinja", base / "tokenizer.json", lora / "vocab.txt"):
        file.write_text("text")
    (lora / "tokenizer_config.json").write_text(json.dumps({"chat_template": "new"}))
    with pytest.raises(pt.MismatchError, match=r"Put FoldLora\(\)"):
        export(pt.overlay(base, lora), tmp_path / "out")
    export(pt.overlay(base, lora), tmp_path / "out", rules=[pt.FoldLora()])
    assert names(tmp_path / "out")[2:] == ["tokenizer_config.json", "vocab.txt"]


def test_a_name_is_left_out_only_if_it_is_known_to_be_tied(tmp_path):
    out, embedding = tmp_path / "out", {"model.embed_tokens.weight": table}
    assert export(TIED, out, config={"tie_word_embeddings": True}, dtype="float16") == {*embedding}
    assert export(TIED, out, config={"model_type": "made-up"}) == {*TIED}
    assert export(TIED, out, like=folder(tmp_path / "one", embedding)) == {*embedding}
    assert export(embedding, out, like=folder(tmp_path / "two", TIED)) == {*TIED}
    head = folder(tmp_path / "head", {"lm_head.weight": table}, tie_word_embeddings=True)
    assert export(embedding, out, like=head) == export(TIED, out, like=head) == {*embedding}
    apart = folder(tmp_path / "apart", TIED, tie_word_embeddings=False)
    assert export(TIED, out, like=apart) == {*TIED}
    with pytest.raises(pt.MismatchError, match=r"lm_head\.weight"):
        export(embedding, out, like=apart)
    with pytest.raises(pt.MismatchError, match="have no head"):
        export(embedding, out, like=tmp_path / "one", config={"tie_word_embeddings": False})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rules": [pt.Rename(r"layer\.(.*)", r"block.\1")]}, "block"),
        ({"rules": [pt.Map("layer.1.weight", "layer.1.weight", "a b -> b a")]}, "order"),
        ({"rules": [pt.Drop(r"layer\.1\..*")]}, r"layer\.1"),
        ({"only": r"layer\.[04]\..*"}, "random values"),
        ({"rules": [pt.Drop(r"layer\.4\..*")]}, 'config={"num_layers": 4}'),
        ({"config": {"num_layers": 6}}, "num_layers"),
        ({"config": {"hidden_size": 30}}, "hidden_size"),
    ],
)
def test_weights_that_the_config_does_not_describe_are_refused(options, words, tmp_path):
    original = folder(tmp_path / "original", num_layers=5, hidden_size=25)
    with pytest.raises(pt.MismatchError, match=words):
        export(original, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_several_sizes_change_at_once_and_a_table_may_have_spare_rows(tmp_path):
    def weights(tokens, positions):
        return {"wte.weight": normal(tokens, 4), "embed_positions.weight": normal(positions + 2, 4)}

    like = folder(tmp_path / "like", weights(6, 11), vocab_size=6, max_position_embeddings=11)
    config = {"vocab_size": 9, "max_position_embeddings": 20}
    with pytest.raises(pt.MismatchError, match=r"embed_positions|max_position_embeddings"):
        export(weights(9, 21), tmp_path / "out", like=like, config=config)
    export(weights(9, 20), tmp_path / "out", like=like, config=config)
    assert config_of(tmp_path / "out") == {"model_type": "made-up", **config}


def test_a_key_is_changed_in_the_configuration_that_has_it(tmp_path):
    inner = {"vocab_size": 6, "hidden_size": 4}
    like = folder(tmp_path / "like", TIED, text_config=inner)
    grown = dict.fromkeys(TIED, normal(9, 4))
    with pytest.raises(pt.MismatchError, match=r'"text_config": \{"vocab_size": 9'):
        export(grown, tmp_path / "out", like=like, config={"vocab_size": 9})
    export(grown, tmp_path / "out", like=like, config={"text_config": {"vocab_size": 9}})
    assert config_of(tmp_path / "out")["text_config"] == inner | {"vocab_size": 9}


def test_a_weight_that_was_trained_in_a_wider_dtype_is_not_rounded_on_loading(tmp_path):
    halves = {name: x.astype("float16") for name, x in WEIGHTS.items()}
    like = folder(tmp_path / "like", halves, dtype="float16")
    export(halves | {"layer.0.weight": WEIGHTS["layer.0.weight"]}, tmp_path / "out", like=like)
    assert config_of(tmp_path / "out")["dtype"] == "float32"
    export(tmp_path / "out", tmp_path / "copy")
    assert config_of(tmp_path / "copy")["dtype"] == "float32"
    like = folder(tmp_path / "unsaid", halves)
    export(halves | {"layer.4.weight": WEIGHTS["layer.4.weight"]}, tmp_path / "out", like=like)
    assert config_of(tmp_path / "out")["dtype"] == "float32"


def test_floats_go_back_like_a_quantized_folder_without_its_settings(tmp_path):
    codes = {"fc.weight": np.int8([[1, 2], [3, 4]]), "fc.SCB": np.float32([127, 254])}
    codes["position_ids"] = np.arange(4, dtype="int32")[None]
    codes["routes"] = (routes := np.arange(4, dtype="int32"))
    like = folder(tmp_path / "like", codes, quantization_config={"quant_method": "bitsandbytes"})
    floats = {"fc.weight": normal(2, 2), "routes": routes}
    assert export(floats, tmp_path / "out", like=like) == {*floats}
    assert config_of(tmp_path / "out") == {"model_type": "made-up"}


def test_codes_are_not_put_under_another_folders_settings(tmp_path):
    codes = {"fc.qweight": np.int32([[1, 2]]), "fc.scales": np.float16([[1, 2]])}
    ours, theirs = (
        folder(tmp_path / f"{sym}", codes, quantization_config={"quant_method": "gptq", "sym": sym})
        for sym in (True, False)
    )
    for options in ({"like": theirs}, {"config": {"quantization_config": None}}):
        with pytest.raises(pt.MismatchError, match="source's quantization_config"):
            export(ours, tmp_path / "out", **options)


def test_a_tie_that_a_pytorch_file_shows_is_held_to_whatever_its_names(tmp_path):
    torch, like = pytest.importorskip("torch"), tmp_path / "like"
    (folder(like) / "model.safetensors").unlink()
    torch.save(dict.fromkeys(["a.w", "b.w"], torch.ones(2)), like / "pytorch_model.bin")
    with pytest.raises(pt.MismatchError, match="ties the two"):
        export({"a.w": np.ones(2, "f4"), "b.w": np.zeros(2, "f4")}, tmp_path / "out", like=like)


def logits(model):
    torch = pytest.importorskip("torch")
    tokens = torch.tensor([[3, 1, 4, 1, 5]])
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(tokens, **more).logits.numpy()


def loaded(kind, path):
    model, info = kind.from_pretrained(path, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return model


def tiny(family, **options):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    kind = getattr(transformers, family)
    torch.manual_seed(0)
    return kind(kind.config_class(**sizes | options))


LLAMA_RULES = [pt.Map("model.layers.{i}.{*}_proj.weight", "blocks/{*}/kernel", "o n -> i n o")]


@pytest.mark.parametrize("tied", [True, False])
def test_a_model_trained_in_jax_goes_back_with_the_same_logits(tied, tmp_path):
    model = tiny("LlamaForCausalLM", intermediate_size=12, tie_word_embeddings=tied).bfloat16()
    model.save_pretrained(tmp_path / "original")
    params = pt.merge_params(tmp_path / "original", None, rules=LLAMA_RULES)
    trained = pt.tree_map_with_names(lambda _, x: np.float32(x) * np.float32(1.001), params)
    for weight in model.float().parameters():
        weight.data *= 1.001
    options = {"rules": pt.invert_rules(LLAMA_RULES), "like": tmp_path / "original"}
    pt.convert(trained, tmp_path / "out", format="huggingface", max_shard_size="2kB", **options)
    assert ("lm_head.weight" in pt.open_checkpoint(tmp_path / "out")) != tied
    again = loaded(type(model), tmp_path / "out")
    np.testing.assert_allclose(logits(again), logits(model), atol=1e-6)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("GPT2LMHeadModel", {}),
        ("BertForMaskedLM", {"intermediate_size": 12}),
        ("RobertaForMaskedLM", {"intermediate_size": 12}),
        ("T5ForConditionalGeneration", {"d_ff": 12}),
    ],
)
def test_ties_are_stored_as_save_pretrained_stores_them(family, options, tmp_path):
    model = tiny(family, **options)
    model.save_pretrained(tmp_path / "theirs", save_original_format=False)
    theirs = load_file(tmp_path / "theirs/model.safetensors")
    model.config.save_pretrained(tmp_path / "bin")
    pytest.importorskip("torch").save(model.state_dict(), tmp_path / "bin/pytorch_model.bin")
    pairs = [(tmp_path / "bin", None), (model, tmp_path / "theirs"), (theirs, tmp_path / "bin")]
    for number, (source, like) in enumerate(pairs):
        pt.convert(source, out := tmp_path / f"out{number}", format="huggingface", like=like)
        assert_bits(load_file(out / "model.safetensors"), theirs)
    np.testing.assert_allclose(logits(loaded(type(model), out)), logits(model), atol=1e-6)


@pytest.mark.models
def test_a_real_model_goes_back_like_its_repository(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import cached_file

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    original = AutoModelForCausalLM.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    like = Path(cached_file(name, "config.json")).parent
    params = pt.merge_params(like, None, rules=LLAMA_RULES)
    options = {"rules": pt.invert_rules(LLAMA_RULES), "like": like, "max_shard_size": "100MB"}
    pt.convert(params, tmp_path / "out", format="huggingface", **options)
    again = loaded(AutoModelForCausalLM, tmp_path / "out")
    assert again.dtype == original.dtype
    np.testing.assert_array_equal(logits(again.float()), logits(original.float()))
    chat = [{"role": "user", "content": "Hello"}]
    copied = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert copied.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)
