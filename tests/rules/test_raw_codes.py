import numpy as np
import pytest

import paramtree as pt
from paramtree import Dequantize, Drop, Linear, Map, Rename
from tests.rules.checks import FP8, checkpoint, codes, scales
from tests.support import assert_bits

LAYER = {"fc.weight": codes(6, 4), "fc.weight_scale": scales(6, 1)}
MODEL = {"fc/kernel": np.zeros((4, 6), "f4")}


@pytest.mark.parametrize("match_dtype", [False, True])
@pytest.mark.parametrize(
    ("rules", "dont_load"),
    [
        ([Drop(".*_scale")], ()),
        ([], ".*_scale"),
        ([Rename("(.*)_scale", r"x\1"), Dequantize(optional=True)], "x.*"),
    ],
)
def test_codes_do_not_load_into_floats_without_their_scales(rules, dont_load, match_dtype):
    with pytest.raises(pt.MismatchError, match=r"quantized codes.*Dequantize\(\)"):
        pt.merge_params(LAYER, MODEL, dont_load, match_dtype, rules=[*rules, Linear("fc", "fc")])


@pytest.mark.parametrize("dtype", [FP8, "int8"])
@pytest.mark.parametrize(
    "options",
    [
        {"like": MODEL, "rules": [Drop(".*_scale"), Linear("fc", "fc")]},
        {"dtype": "bfloat16", "rules": [Drop(".*_scale")]},
        {"dtype": "bfloat16", "only": "fc.weight"},
    ],
)
def test_codes_do_not_convert_to_floats_without_their_scales(tmp_path, options, dtype):
    with pytest.raises(pt.MismatchError, match="quantized codes"):
        pt.convert(LAYER | {"fc.weight": codes(6, 4, dtype=dtype)}, tmp_path / "out.npz", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"only": "fc.weight"}])
def test_a_copy_keeps_fp8_codes_as_codes_with_their_scales(tmp_path, options):
    with pytest.raises(pt.MismatchError, match=r"quantized codes.*Dequantize\(\)"):
        pt.convert(LAYER, tmp_path / "out.safetensors", **options)


@pytest.mark.parametrize(
    "options", [{"layout": "o n -> n o", "scale": 0.1}, {"layout": np.transpose}]
)
def test_a_maps_own_arithmetic_does_not_stand_in_for_stored_scales(options):
    rules = [Map("fc.weight", "fc/kernel", **options), Drop(".*")]
    with pytest.raises(pt.MismatchError, match=r"without scales such as 'fc.weight_scale'"):
        pt.merge_params(LAYER, MODEL, match_dtype=True, rules=rules)


def test_scales_may_be_applied_by_a_function_or_by_the_model():
    weight, scale = LAYER["fc.weight"].astype("f4"), LAYER["fc.weight_scale"]
    rules = [pt.Combine(list(LAYER), "fc.weight", np.multiply), Linear("fc", "fc")]
    assert_bits(pt.merge_params(LAYER, MODEL, rules=rules), {"fc/kernel": (weight * scale).T})
    model = {"fc.weight": weight, "fc.weight_scale": scale}
    assert_bits(pt.merge_params(LAYER, model, match_dtype=True), model)


@pytest.mark.parametrize("match_dtype", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype", "metadata"),
    [
        ("gating_einsum", "int8", {}),
        ("fc/w", "uint8", {}),
        ("fc.weight", FP8, {"quantization_config": {"quant_method": "fp8"}}),
        ("fc.weight", FP8, {"unread_config": "It is damaged."}),
    ],
)
def test_codes_that_have_lost_their_scales_need_a_map_with_one(name, dtype, metadata, match_dtype):
    values = abs(codes(4, 6, dtype="int8")).astype(dtype)
    stored, model = checkpoint({name: values}, **metadata), {name: np.zeros((4, 6), "f4")}
    with pytest.raises(pt.MismatchError, match=r"has no scales.*`scale`"):
        pt.merge_params(stored, model, match_dtype=match_dtype)
    got = pt.merge_params(stored, model, match_dtype=match_dtype, rules=Map(name, name, scale=0.5))
    assert_bits(got, {name: values.astype("f4") / 2})


@pytest.mark.parametrize(
    ("stored", "metadata"),
    [
        (LAYER, {"quantization_config": {"transform_config": {"config_groups": {"v": 1}}}}),
        (LAYER, {"quantization_config": {"quant_method": "higgs"}}),
        (
            {"weight": codes(250, 256), "weight_scale_inv": scales(4, 2)},
            {"quantization_config": {"weight_block_size": [80, 128]}},
        ),
        ({"fc.lora_A.weight": scales(2, 2)}, {"adapter_config": {"init_lora_weights": "pissa"}}),
    ],
)
def test_a_copy_does_not_lose_a_configuration_that_it_cannot_be_read_without(
    tmp_path, stored, metadata
):
    source = checkpoint(stored, **metadata)
    with pytest.raises(pt.MismatchError, match=r"would lose \w*config.json"):
        pt.convert(source, tmp_path / "out.safetensors")
    plain = checkpoint(LAYER, quantization_config={"quant_method": "fp8"})
    pt.convert(plain, tmp_path / "out.safetensors")
    pt.assert_same(tmp_path / "out.safetensors", LAYER)


def test_a_quantized_model_and_plain_fp8_load_without_a_word():
    assert_bits(pt.merge_params(checkpoint(LAYER), LAYER), LAYER)
    assert not pt.plan_merge(LAYER, LAYER).warnings
    assert not pt.plan_merge({"fc/kernel": codes(4, 6)}, MODEL, match_dtype=True).warnings
