"""What rules compute is rounded late, and casts do not lose a leaf."""

import ml_dtypes
import numpy as np
import pytest

import paramtree as pt
from paramtree._core.leaves.leaf import HeldLeaf
from paramtree._numerics.casts import Cast
from tests.support import assert_bits, normal

STORED = {"w": np.full((4, 2), 1 + 2**-7, ml_dtypes.bfloat16)}
W = STORED["w"].astype("f4")


@pytest.mark.parametrize(
    ("stored", "rule", "want"),
    [
        (STORED, pt.Map("w", "w", offset=1), W + 1),
        (STORED, pt.Map("w", "w", np.square), W * W),
        (STORED | {"v": STORED["w"] / 8}, pt.Combine(["w", "v"], "w", "sum"), W + W / 8),
        ({"w": np.int8([[127]]), "w_scale": W[0, 0]}, pt.Dequantize(dtype="bf16"), 127 * W[:1, :1]),
        (
            {"w": np.array([[1], [2**-8]], ml_dtypes.bfloat16)},
            pt.Resize("w", "overlap", fill="mean"),
            np.float32([[1], [2**-8], [0.5 + 2**-9]]),
        ),
    ],
)
def test_a_computed_leaf_has_the_digits_of_the_models_dtype(stored, rule, want):
    assert_bits(pt.merge_params(stored, {"w": 0 * want}, rules=[rule]), {"w": want})


def test_a_leaf_that_is_only_moved_keeps_its_dtype():
    got = pt.merge_params(STORED, {"w": W.T}, rules=[pt.Map("w", "w", "a b -> b a")])
    assert_bits(got, {"w": STORED["w"].T})


def test_arithmetic_that_overflows_is_an_error(tmp_path):
    with pytest.raises(pt.MismatchError, match="overflows float32"):
        pt.convert({"w": W}, tmp_path / "w.npz", rules=[pt.Map("w", "w", scale=1e300)])


def test_a_cast_that_wipes_out_a_leaf_writes_nothing_unless_it_is_meant(tmp_path):
    moments = {"nu": 1e-9 * normal(700, 1000) ** 2}
    with pytest.raises(pt.MismatchError, match=r"nonzero values of 'nu' into zeros.*astype"):
        pt.convert(moments, tmp_path / "nu.safetensors", dtype="float16")
    assert not list(tmp_path.iterdir())
    meant = pt.Map("nu", "nu", lambda x: x.astype("f2"))
    pt.convert(moments, tmp_path / "nu.safetensors", dtype="float16", rules=meant)
    assert_bits(pt.load(tmp_path / "nu.safetensors"), {"nu": moments["nu"].astype("f2")})


def test_a_cast_may_flush_dead_channels():
    weight = normal(8, 8) * np.float32([1, 1e-30] * 4)
    got = pt.merge_params({"w": weight}, {"w": np.zeros((8, 8), "f2")}, match_dtype=True)
    assert_bits(got, {"w": weight.astype("f2")})


def test_one_layer_that_is_wiped_out_shows_in_a_deep_stack():
    stored = {f"h.{i}": normal(4, seed=i) * (1e-9 if i == 7 else 1) for i in range(24)}
    model = {"h": np.zeros((24, 4), "f2")}
    with pytest.raises(pt.MismatchError, match="of 'h' into zeros"):
        pt.merge_params(stored, model, match_dtype=True, rules=pt.Map("h.{i}", "h"))


def test_rounding_to_bfloat16_is_that_of_ml_dtypes_for_every_high_half():
    low = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (np.arange(2**16, dtype="u4")[:, None] << 16 | low).view("f4")
    for part in (values[~np.isnan(values)], values):
        with np.errstate(all="ignore"):
            assert_bits(Cast(HeldLeaf(part), "bfloat16").read(), part.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_stack_larger_than_a_piece_is_folded_moved_and_cast_rightly(dtype):
    weight, a, b = normal(2, 3 * 301, 700), normal(2, 5, 700, seed=1), normal(2, 903, 5, seed=2)
    parts = {"weight": weight, "lora_A.weight": a, "lora_B.weight": b}
    stored = {f"h.{i}.{key}": x[i] for key, x in parts.items() for i in range(2)}
    want = (weight + b @ a).reshape(2, 3, 301, 700).transpose(3, 0, 1, 2).reshape(700, 6, 301)
    rules = [pt.FoldLora(scale=1), pt.Map("h.{i}.weight", "w", "(h d) n -> n (i h) d")]
    got = pt.merge_params(stored, {"w": want.astype(dtype)}, match_dtype=True, rules=rules)
    np.testing.assert_allclose(got["w"].astype("f4"), want, rtol=2**-8, atol=1e-5)


def test_an_integer_too_long_for_float64_is_not_rounded():
    with pytest.raises(pt.MismatchError, match="over 53 bits"):
        pt.merge_params({"seed": np.int64([2**60])}, None, rules=pt.Map("seed", "seed", offset=1))
