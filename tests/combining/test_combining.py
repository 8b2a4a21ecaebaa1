import json
import logging

import jax
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import paramtree as pt
from paramtree._cli.main import main
from tests.support import assert_bits, normal, watched


def test_the_last_source_with_a_name_wins_and_that_is_logged(tmp_path, caplog):
    base = {"body": {"w": {"value": normal(2)}}, "head": {"value": normal(9)}, "none": []}
    pt.save(tmp_path / "base", base)
    new = watched({"head": normal(3), "extra": normal(1)})
    with caplog.at_level(logging.INFO), pt.overlay(tmp_path / "base", new) as both:
        assert not new["head"].reads and "replaces 1 leaf: 'head/value'" in caplog.text
        pt.save(tmp_path / "both", both)
    restored = ocp.StandardCheckpointer().restore(tmp_path / "both")
    assert_bits(restored, {**base, "head": {"value": normal(3)}, "extra": normal(1)})
    assert restored["none"] == []


@given(
    st.lists(st.floats(-2, 2), min_size=1, max_size=4),
    st.sampled_from(["float32", "float64", "float16", ml_dtypes.bfloat16]),
    st.sampled_from([(), (slice(1, 3),), (2, slice(None, None, 2))]),
)
def test_a_weighted_sum_is_numpys_rounded_once(weights, dtype, index):
    arrays = [normal(4, 5, seed=seed, dtype=dtype) for seed in range(len(weights))]
    got = pt.average(*(watched({"w": x}) for x in arrays), weights=weights)["w"].read(index)
    exact = sum(weight * x.astype("f8") for weight, x in zip(weights, arrays, strict=True))[index]
    assert got.dtype == dtype
    eps = float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(got.astype("f8"), exact, rtol=0.51 * eps, atol=1e-6)


def test_leaves_larger_than_a_block_and_what_all_have_in_common_are_exact():
    frozen, moving = normal(700, 1000), [normal(700, 1000, seed=seed) for seed in range(3)]
    mean = pt.average(*({"frozen": frozen, "w": x} for x in moving))
    np.testing.assert_array_equal(mean["frozen"].read(), frozen)
    np.testing.assert_allclose(mean["w"].read(), np.mean(moving, 0, "f8"), atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_an_average_of_averages_is_that_of_their_values(dtype):
    a, b, c, d = ({"w": np.full(4, x, dtype)} for x in (1, 10, 100, 1000))
    assert pt.average(a, pt.average(b, c))["w"].read().tolist() == [28] * 4
    both = pt.average(pt.average(a, b), pt.overlay(a, pt.average(c, d)))
    assert both["w"].read().tolist() == [277.75] * 4


@pytest.mark.parametrize("weights", [{0: 0.3, 1: 0.7}, {0.3, 0.7}, "37"])
def test_weights_that_are_not_numbers_in_order_are_refused(weights):
    with pytest.raises(pt.UsageError, match="2 finite numbers"):
        pt.average({"w": normal(3)}, {"w": normal(3)}, weights=weights)


def test_counters_and_keys_are_the_last_checkpoints(tmp_path):
    def state(n):
        params = {"w": np.full(3, n, "f4"), "logit_scale": np.float32(n)}
        moments = jax.tree.map(lambda x: x + n, optax.adam(1).init(params))
        counters = {"step": n, "torch.step": np.float32(n), "key": jax.random.key(n)}
        return {"params": params, "opt": moments, "ids": np.arange(4), **counters}

    pt.save(tmp_path / "soup", pt.average(state(1), state(3)))
    soup = pt.merge_params(tmp_path / "soup", state(0))
    assert_bits(soup["params"], state(2)["params"])
    assert (soup["opt"][0].mu["w"][0], soup["opt"][0].count) == (2, 3)
    assert (soup["step"], soup["torch.step"], soup["key"]) == (3, 3, jax.random.key(3))
    assert isinstance(ocp.StandardCheckpointer().restore(tmp_path / "soup")["opt"], list)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"w": normal(3)}, "another shape for 'w'"),
        ({"v": normal(2)}, "lacks 'w' and also has 'v'"),
        ({"w": np.ones(2, "int8")}, "cannot be averaged"),
        ({"w": normal(2, dtype=ml_dtypes.float8_e4m3fn)}, "Dequantize"),
    ],
)
def test_trees_that_differ_are_refused(other, words):
    with pytest.raises(pt.MismatchError, match=words):
        pt.average({"w": normal(2)}, other)["w"].read()


@pytest.mark.parametrize("weights", [[1], [1, np.nan], "ab", 0.5])
def test_bad_weights_are_refused(weights):
    with pytest.raises(pt.UsageError, match="2 finite numbers"):
        pt.average({"w": normal(2)}, {"w": normal(2)}, weights=weights)


@pytest.mark.parametrize("function", [pt.average, pt.overlay])
def test_a_list_of_paths_is_told_to_unpack(function):
    with pytest.raises(pt.UsageError, match=r"\(\*paths\)"):
        function(["a.npz", "b.npz"])
    trees = [{"w": normal(2, seed=seed)} for seed in range(2)]
    with pytest.raises(pt.UsageError, match=r"\(\*paths\)"):
        function(trees)
    assert list(function(trees, trees)) == ["0/w", "1/w"]


def test_task_arithmetic_and_overlays_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, a, b = (normal(6, seed=seed) for seed in range(3))
    for name, values in {"base": base, "a": a, "b": b}.items():
        save_file({"w": values}, name)
    assert main(["average", "sum.safetensors", "a", "b", "base", "--weights", "1", "1", "-1"]) == 0
    np.testing.assert_allclose(load_file("sum.safetensors")["w"], a + b - base, atol=1e-6)
    save_file({"v": b}, "v")
    assert main(["convert", "base", "all.safetensors", "--overlay", "a", "--overlay", "v"]) == 0
    assert_bits(load_file("all.safetensors"), {"w": a, "v": b})


def hub_folder(path, weights, stem="model", **config):
    path.mkdir()
    save_file(weights, path / f"{stem}.safetensors")
    (path / f"{stem.removesuffix('model')}config.json").write_text(json.dumps(config))
    return path


def adapter(path, layer, alpha):
    factors = {f"base_model.model.{layer}.lora_{x}.weight": np.eye(2, dtype="f4") for x in "AB"}
    return hub_folder(path, factors, "adapter_model", r=2, lora_alpha=alpha)


def test_a_folder_gets_the_configuration_of_the_first_source(tmp_path):
    base = hub_folder(tmp_path / "base", {"q.weight": np.zeros((2, 2), "f4")}, model_type="made-up")
    with pt.overlay(base, adapter(tmp_path / "a", "q", 4)) as both:
        pt.convert(both, tmp_path / "tuned", rules=[pt.FoldLora()], format="huggingface")
    with pt.average(tmp_path / "tuned", base) as mean:
        pt.save(tmp_path / "soup", mean, format="huggingface")
        assert_bits(pt.load(mean), {"q.weight": np.eye(2, dtype="f4")})
    assert json.loads((tmp_path / "soup/config.json").read_text()) == {"model_type": "made-up"}
    assert not (tmp_path / "tuned/adapter_config.json").exists()


def test_several_adapters_are_never_combined_wrongly_in_silence(tmp_path):
    base = {f"{x}.weight": np.zeros((2, 2), "f4") for x in "qv"}
    q, v = adapter(tmp_path / "q", "q", 4), adapter(tmp_path / "v", "v", 4)
    with pt.overlay(base, q, v) as both:
        folded = pt.merge_params(both, None, rules=[pt.FoldLora()])
    assert_bits(folded, dict.fromkeys(base, 2 * np.eye(2, dtype="f4")))
    with pytest.raises(pt.UsageError, match="different settings"):
        pt.overlay(base, q, adapter(tmp_path / "stronger", "v", 8))
    with pytest.raises(pt.UsageError, match="different settings"):
        pt.overlay(base, q, {f"v.lora_{x}.weight": np.eye(2) for x in "AB"})
    with pytest.raises(pt.UsageError, match=r"rather than add.*factorwise=True"):
        pt.overlay(base, q, q)
    with pytest.raises(pt.UsageError, match=r"not the average of their updates.*factorwise=True"):
        pt.average(q, q)
    rotation = {"base_model.model.q.oft_R.weight": np.eye(2)}
    with pytest.raises(pt.UsageError, match="factorwise=True"):
        pt.average(rotation, rotation)
    stronger = adapter(tmp_path / "later", "q", 8)
    with pt.overlay(base, q, stronger, factorwise=True) as both:
        assert pt.merge_params(both, None, rules=[pt.FoldLora()])["q.weight"][0, 0] == 4
    with pt.average(q, q, weights=[1, 2], factorwise=True) as total:
        assert [leaf.read()[0, 0] for leaf in total.values()] == [3, 3]
    with pytest.raises(pt.UsageError, match="different settings"):
        pt.average(q, stronger, factorwise=True)
    command = ["average", str(tmp_path / "mean.npz"), str(q), str(q)]
    assert main(command) == 2 and main([*command, "--factorwise"]) == 0


@pytest.mark.parametrize("match_dtype", [False, True])
@pytest.mark.parametrize("rules", [[], [pt.Map("w", "w", "a b -> a b")]])
def test_an_average_reaches_a_wider_model_or_file_unrounded(tmp_path, match_dtype, rules):
    a, b = ({"w": np.full((2, 3), x, ml_dtypes.bfloat16)} for x in (1, 1 + 2**-7))
    want = {"w": np.full((2, 3), 1 + 2**-8, "f4")}
    assert_bits(pt.merge_params(pt.average(a, b), want, (), match_dtype, rules=rules), want)
    pt.convert(pt.average(a, b), tmp_path / "mean.npz", dtype="float32", rules=rules)
    assert_bits(pt.load(tmp_path / "mean.npz"), want)


def test_a_float_weight_does_not_get_the_scales_of_the_codes_that_it_replaces():
    layer = {"weight": np.ones((2, 2), ml_dtypes.float8_e4m3fn), "weight_scale_inv": np.float32(3)}
    both = pt.overlay({"q": layer, "v": layer}, {"q": {"weight": normal(2, 2)}})
    want = {"q": {"weight": normal(2, 2)}, "v": {"weight": np.full((2, 2), 3, "f4")}}
    assert_bits(pt.merge_params(both, None, rules=[pt.Dequantize()]), want)


def test_codes_that_are_kept_in_floats_are_not_averaged():
    a, b = ({"weight": normal(4, 1, seed=i), "weight.absmax": normal(1)} for i in range(2))
    with pytest.raises(pt.MismatchError, match="first convert each with Dequantize"):
        pt.average(a, b)["weight"].read()


@pytest.mark.parametrize("combine", [pt.average, pt.overlay])
def test_adapters_that_cannot_be_folded_are_not_mixed_either(combine):
    with pytest.raises(pt.UsageError, match="factorwise=True"):
        combine({"fc.hada_w1_a": normal(2, 2)}, {"fc.hada_w1_a": normal(2, 2, seed=1)})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("weights", [[-1, 2], [2, 2, -3]])
def test_a_term_may_overflow_where_the_sum_does_not(dtype, weights):
    mask = {"mask": np.array([0, ml_dtypes.finfo(dtype).min], dtype)}
    assert_bits(pt.load(pt.average(*[mask] * len(weights), weights=weights)), mask)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("count", [2, 3])
def test_a_sum_that_overflows_its_dtype_is_an_error(dtype, count):
    trees = [{"mask": np.array([0, np.finfo(dtype).min], dtype)}] * count
    with pytest.raises(pt.MismatchError, match="overflows"):
        pt.average(*trees, weights=[1] * count)["mask"].read()
