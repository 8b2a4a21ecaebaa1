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


def test_an_overview_says_that_packed_weights_are_counted_as_integers(tmp_path):
    ints = np.zeros((2, 8), np.int32)
    save_file({"q.qweight": ints, "q.g_idx": ints[0], "q.scales": W}, tmp_path / "w.safetensors")
    assert "weights packed in 1 leaf" in str(pt.overview(tmp_path))
