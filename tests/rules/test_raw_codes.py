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


def test_codes_that_may_have_been_scaled_some_other_way_give_a_warning(tmp_path):
    with pytest.warns(pt.ParamtreeWarning, match="are not applied"):
        pt.convert(LAYER, tmp_path / "out.npz", dtype="float32")
    with pytest.warns(pt.ParamtreeWarning, match="are not applied"):
        rules = [Map("fc.weight", "fc/kernel", "o n -> n o", scale=0.1), Drop(".*")]
        pt.merge_params(LAYER, MODEL, match_dtype=True, rules=rules)
    with pytest.warns(pt.ParamtreeWarning, match="has no scales"):
        pt.merge_params({"fc/kernel": codes(4, 6, dtype="int8")}, MODEL, match_dtype=True)


def test_a_quantized_model_and_plain_fp8_load_without_a_word():
    assert_bits(pt.merge_params(checkpoint(LAYER), LAYER), LAYER)
    assert not pt.plan_merge(LAYER, LAYER).warnings
    assert not pt.plan_merge({"fc/kernel": codes(4, 6)}, MODEL, match_dtype=True).warnings
