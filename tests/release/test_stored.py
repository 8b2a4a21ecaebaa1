"""What each release wrote still opens, whole."""

from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

import paramtree as pt
from tests.release import models
from tests.release.values import ARRAYS, FILES, KEY_DATA, NOTE, SCALARS

HERE = Path(__file__).parent
FIRST, SECOND = HERE / "0.1.0", HERE / "fe428bf"
CHECKPOINTS = [f"{release.name}/{name}" for release in (FIRST, SECOND) for name in FILES]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_has_the_same_values(name):
    tree = pt.load(HERE / name)
    leaves = dict(pt.tree_flatten_with_names(tree)[0])
    for key, expected in ARRAYS.items():
        np.testing.assert_array_equal(leaves.pop(key), expected, strict=True)
    assert {key: leaves.pop(key) for key in SCALARS} == SCALARS
    np.testing.assert_array_equal(leaves.pop("rng"), KEY_DATA, strict=True)
    assert leaves.keys() <= {"note"}
    assert pt.check(HERE / name).ok


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_keeps_its_string(name):
    listing = pt.overview(HERE / name).to_dict()
    assert (listing["strings"] | listing["metadata"])["note"] == NOTE


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_loads_into_lists_and_typed_keys(name):
    model = {"rng": jax.random.key(0), "layers": [{"half": np.zeros((2, 1), np.float16)}]}
    merged = pt.merge_params(HERE / name, model, rules=pt.Drop("(?!rng|layers/0).*"))
    assert merged["rng"] == jax.random.key(42)
    np.testing.assert_array_equal(merged["layers"][0]["half"], ARRAYS["layers/0/half"])


@pytest.mark.parametrize(
    "path", [HERE / "every_rule.toml", FIRST / "rules.toml"], ids=["typed", "drafted"]
)
def test_a_rule_file_has_the_same_effect(path):
    shapes = {"h.0.fc": (2, 3), "h.1.fc": (2, 3), "qk": (12,), "layer.1.w": (1,), "layer.2.w": (1,)}
    shapes |= {"proj.weight": (4, 3), "proj.bias": (4,), "stem.weight": (4, 3, 2, 1), "head": (1,)}
    shapes |= {f"bn.{name}": (2,) for name in ("weight", "bias", "running_mean", "running_var")}
    shapes |= {"vocab": (2, 3), "types": (1, 2), "pos": (3, 2)}
    rng = np.random.default_rng(0)
    old = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    expected = {
        "blocks/fc": np.stack([old["h.0.fc"].T, old["h.1.fc"].T]),
        "query": old["qk"][:6].reshape(2, 3),
        "key": old["qk"][6:].reshape(2, 3),
        "layer_0/w": old["layer.1.w"],
        "layer_1/w": old["layer.2.w"],
        "proj/kernel": old["proj.weight"].T.reshape(3, 2, 2),
        "proj/bias": old["proj.bias"].reshape(2, 2),
        "stem/kernel": old["stem.weight"].transpose(2, 3, 1, 0),
        "params/bn/scale": old["bn.weight"],
        "params/bn/bias": old["bn.bias"],
        "batch_stats/bn/mean": old["bn.running_mean"],
        "batch_stats/bn/var": old["bn.running_var"],
        "vocab": np.vstack([old["vocab"], old["vocab"].mean(0)]),
        "types": np.vstack([old["types"], np.zeros(2, np.float32)]),
        "pos": np.vstack([old["pos"][:2], old["pos"][1:].mean(0), old["pos"][2]]),
    }
    model = pt.tree_unflatten((name, np.zeros_like(x)) for name, x in expected.items())
    stored = {f"model.{name}": x for name, x in old.items()}
    rules = pt.read_rules(path)
    merged = pt.merge_params(stored, model, rules=rules)
    for name, values in expected.items():
        np.testing.assert_allclose(pt.tree_get(merged, name), values, rtol=1e-6, err_msg=name)
    assert rules[2] == pt.Drop("tête", optional=True)
    assert rules[4].sizes == rules[6].sizes == {"h": 2}
    assert rules[-1] == pt.Resize("pos_2d", "grid", method="bilinear", optional=True)


@pytest.mark.parametrize(
    "path", [HERE / "every_rule_2.toml", SECOND / "rules.toml"], ids=["typed", "written"]
)
def test_a_rule_file_of_version_2_has_the_same_effect(path):
    shapes = {"fc.weight": (4, 3), "fc.lora_A.weight": (2, 3), "fc.lora_B.weight": (4, 2)}
    shapes |= {"conv.weight_g": (2, 1), "conv.weight_v": (2, 3), "bias_ih": (3,), "bias_hh": (3,)}
    shapes |= {"q": (4,), "k": (2,), "gate_up": (4,), "pos": (3, 2), "window": (2, 3)}
    rng = np.random.default_rng(0)
    old = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    old["out.weight"] = np.array([[1, -2], [0.5, 4]], ml_dtypes.float8_e4m3fn)
    old["out.weight_scale"] = np.array(0.25, np.float32)
    direction = old["conv.weight_v"] / np.linalg.norm(old["conv.weight_v"], axis=1, keepdims=True)
    expected = {
        "out.weight": np.array([[0.25, -0.5], [0.125, 1]], np.float32),
        "fc.weight": old["fc.weight"] + 0.5 * old["fc.lora_B.weight"] @ old["fc.lora_A.weight"],
        "conv.weight": old["conv.weight_g"] * direction,
        "bias": old["bias_ih"] + old["bias_hh"],
        "qk": np.concatenate([old["q"][:2], old["k"][:1], old["q"][2:], old["k"][1:]]),
        "gate": old["gate_up"][:1],
        "up": old["gate_up"][1:],
        "pos": old["pos"][1:],
        "flipped": old["window"][::-1].T * 2 - 1,
    }
    model = {name: np.zeros_like(x) for name, x in expected.items()}
    merged = pt.merge_params(old, model, rules=pt.read_rules(path))
    for name, values in expected.items():
        np.testing.assert_allclose(merged[name], values, rtol=1e-5, err_msg=name)


def test_a_step_has_the_same_items():
    leaves = dict(pt.tree_flatten_with_names(pt.load(SECOND / "run"))[0])
    for key, expected in ARRAYS.items():
        np.testing.assert_array_equal(leaves.pop(f"params/{key}"), expected, strict=True)
    assert leaves == {f"progress/{key}": value for key, value in SCALARS.items()}


def test_a_copy_of_a_hugging_face_folder_computes_the_same(tmp_path):
    transformers = pytest.importorskip("transformers")
    pt.convert(SECOND / "llama", tmp_path / "copy", format="huggingface")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy")
    expected = np.load(SECOND / "llama_logits.npy")
    np.testing.assert_allclose(models.llama_logits(model), expected, atol=1e-5)


def test_a_hugging_face_folder_opens_whole():
    assert pt.count_params(SECOND / "llama") == 12 * 8 + 7 * 8 * 8 + 3 * 8
    assert pt.check(SECOND / "llama").ok


@pytest.mark.parametrize("name", ["torch_run.safetensors", "jax_run.npz"])
def test_a_recording_of_version_1_tells_a_right_port_from_a_wrong_one(name):
    assert pt.verify(models.mlp(), SECOND / name, models.X).ok
    assert not pt.verify(models.mlp(approximate=True), SECOND / name, models.X).ok
