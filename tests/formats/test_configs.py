import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import paramtree as pt

W = np.arange(6, dtype=np.float32).reshape(2, 3)
GPTQ = {"quant_method": "gptq", "bits": 4}


def test_an_adapter_opens_with_its_configuration(tmp_path):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["0"])
    peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(3, 3)), config).save_pretrained(
        tmp_path
    )
    for path in (tmp_path, tmp_path / "adapter_model.safetensors"):
        stored = pt.open_checkpoint(path).origin.metadata["adapter_config"]
        assert (stored["r"], stored["lora_alpha"]) == (2, 6)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("path", ["", "model.safetensors.index.json", "w.safetensors"])
def test_a_quantized_model_opens_with_its_configuration(tmp_path, path, nested):
    save_file({"w": W}, tmp_path / "w.safetensors")
    index = {"weight_map": {"w": "w.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {"quantization_config": GPTQ}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": config} if nested else config))
    assert pt.open_checkpoint(tmp_path / path).origin.metadata == {"quantization_config": GPTQ}


def test_a_damaged_configuration_is_a_warning_of_check(tmp_path):
    save_file({"w": W}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{")
    (finding,) = pt.check(tmp_path).findings
    assert finding.severity == "warning" and "config.json" in finding.message


def test_a_copy_keeps_the_authors_metadata_and_not_the_notes_on_its_source(tmp_path):
    (step := tmp_path / "run/checkpoint-1").mkdir(parents=True)
    (tmp_path / "run/tmp-checkpoint-2").mkdir()
    save_file({"w": W}, step / "model.safetensors", {"author": "me"})
    (step / "config.json").write_text(json.dumps({"quantization_config": GPTQ}))
    shown = pt.open_checkpoint(tmp_path / "run").origin.metadata
    assert set(shown) == {"author", "quantization_config", "unfinished"}
    pt.convert(tmp_path / "run", tmp_path / "orbax")
    assert pt.open_checkpoint(tmp_path / "orbax").origin.metadata == {"author": "me"}
    pt.convert(tmp_path / "run", tmp_path / "out.safetensors")
    assert safe_open(tmp_path / "out.safetensors", "np").metadata() == {"author": "me"}


def test_the_architecture_is_noted(tmp_path):
    save_file({"w": W}, tmp_path / "model.safetensors")
    for config, name in [
        ({"architectures": ["LlamaModel"], "model_type": "llama"}, "LlamaModel"),
        ({"architectures": 7, "_class_name": None, "model_type": "llama"}, "llama"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert pt.open_checkpoint(tmp_path).origin.metadata["architecture"] == name


def test_a_damaged_configuration_may_have_named_the_other_weights(tmp_path):
    for name in ("model", "tuned"):
        save_file({"w": W}, tmp_path / f"{name}.safetensors")
    (tmp_path / "config.json").write_text('{"transformers_weights": "tuned.safetensors",}')
    with pytest.raises(pt.FormatError, match=r"config\.json"):
        pt.load(tmp_path)


FP8 = {"fc.weight": np.ones((6, 6), "int8"), "fc.weight_scale": np.ones((2, 2), "f4")}
FACTORS = {"fc.weight": W, "fc.lora_A.weight": W[:1], "fc.lora_B.weight": W[:, :1].copy()}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"quantization_config": {', "could not be read.*not valid JSON"),
        ('{"quantization_config": "fp8"}', "could not be read.*is no object"),
        ('{"quantization_config": {"weight_block_size": [3.0, 3.0]}}', r"block size \[3.0, 3.0"),
        ('{"quantization_config": {"weight_block_size": 3}}', "block size 3"),
        ('{"quantization_config": {"config_groups": [1]}}', "config_groups, which must be an"),
        (
            '{"quantization_config": {"config_groups": {"g": {"weights": {"group_size": "3"}}}}}',
            "'3'",
        ),
    ],
)
def test_a_mistyped_quantization_config_is_named_and_a_block_does_without_it(tmp_path, text, words):
    save_file(FP8, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(pt.MismatchError, match=words):
        pt.merge_params(tmp_path, None, rules=[pt.Dequantize()])
    assert pt.merge_params(tmp_path, None, rules=[pt.Dequantize(block=(3, 3))])["fc.weight"].all()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"r": 1, "lora_alpha": 4,}', "could not be read.*not valid JSON"),
        ('{"r": "1", "lora_alpha": 4}', "'1' for r, which must be a number"),
        ('{"r": 1, "lora_alpha": NaN}', "nan for lora_alpha"),
        ('{"r": 1, "lora_alpha": true}', "True for lora_alpha"),
        ('{"r": 1, "lora_alpha": 4, "use_rslora": "false"}', "must be true or false"),
        ('{"r": 1, "lora_alpha": 4, "alpha_pattern": ["fc"]}', "must be an object"),
        ('{"r": 1, "lora_alpha": 4, "alpha_pattern": {"fc": "8"}}', "'8' for fc"),
    ],
)
def test_a_mistyped_adapter_config_is_named_and_a_scale_does_without_it(tmp_path, text, words):
    save_file(FACTORS, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(text)
    with pytest.raises(pt.MismatchError, match=words):
        pt.merge_params(tmp_path, None, rules=[pt.FoldLora()])
    got = pt.merge_params(tmp_path, None, rules=[pt.FoldLora(scale=2)])
    np.testing.assert_array_equal(got["fc.weight"], W + 2 * W[:, :1] @ W[:1])
