"""What release 0.1.0 wrote still opens, whole."""

from pathlib import Path

import jax
import numpy as np
import pytest

import paramtree as pt
from tests.release.values import ARRAYS, FILES, KEY_DATA, NOTE, SCALARS

HERE = Path(__file__).parent
STORED = HERE / "0.1.0"


@pytest.mark.parametrize("name", FILES)
def test_a_checkpoint_has_the_same_values(name):
    tree = pt.load(STORED / name)
    leaves = dict(pt.tree_flatten_with_names(tree)[0])
    for key, expected in ARRAYS.items():
        np.testing.assert_array_equal(leaves.pop(key), expected, strict=True)
    assert {key: leaves.pop(key) for key in SCALARS} == SCALARS
    np.testing.assert_array_equal(leaves.pop("rng"), KEY_DATA, strict=True)
    assert leaves.keys() <= {"note"}
    assert pt.check(STORED / name).ok


@pytest.mark.parametrize("name", FILES)
def test_a_checkpoint_keeps_its_string(name):
    listing = pt.overview(STORED / name).to_dict()
    assert (listing["strings"] | listing["metadata"])["note"] == NOTE


@pytest.mark.parametrize("name", FILES)
def test_a_checkpoint_loads_into_lists_and_typed_keys(name):
    model = {"rng": jax.random.key(0), "layers": [{"half": np.zeros((2, 1), np.float16)}]}
    merged = pt.merge_params(STORED / name, model, rules=pt.Drop("(?!rng|layers/0).*"))
    assert merged["rng"] == jax.random.key(42)
    np.testing.assert_array_equal(merged["layers"][0]["half"], ARRAYS["layers/0/half"])


@pytest.mark.parametrize(
    "path", [HERE / "every_rule.toml", STORED / "rules.toml"], ids=["typed", "drafted"]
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
