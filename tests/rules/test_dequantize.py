import contextlib
import itertools
import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paramtree as pt
from paramtree import Dequantize, Linear
from tests.rules.checks import FP8, applied, assert_reads, checkpoint, codes, made, scales
from tests.support import assert_bits, normal


def spread(values, block, shape):
    return np.kron(values, np.ones(block, "f4"))[tuple(map(slice, shape))]


@given(
    st.data(),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.sampled_from([FP8, ml_dtypes.float8_e5m2, "int8"]),
    st.sampled_from([(), (2,)]),
    st.booleans(),
)
def test_blocks_agree_with_numpy(data, shape, block, dtype, experts, asymmetric):
    grid = (*experts, *(-(-n // side) for n, side in zip(shape, block, strict=True)))
    stored = {"fc.weight": codes(*experts, *shape, dtype=dtype), "fc.weight_scale": scales(*grid)}
    want = stored["fc.weight"].astype("f4")
    if asymmetric:
        stored["fc.weight_zero_point"] = codes(*grid, dtype="int8")
        want -= spread(stored["fc.weight_zero_point"].astype("f4"), block, want.shape)
    want *= spread(stored["fc.weight_scale"], block, want.shape)
    assert_reads(data, stored, [Dequantize(block=block)], {"fc.weight": want})


@pytest.mark.parametrize(
    ("weight", "scale", "stored", "broadcast"),
    [
        ("fc.weight", "fc.weight_scale", (), ()),
        ("fc.weight", "fc.weight_scale_inv", (1,), ()),
        ("fc.weight", "fc.weight_scale", (4,), (4, 1)),
        ("fc.weight", "fc.scale", (4, 1), (4, 1)),
        ("fc/kernel", "fc/kernel_scale", (4,), (1, 4)),
    ],
)
def test_a_scale_belongs_to_the_tensor_or_to_an_output(weight, scale, stored, broadcast):
    tree = {weight: codes(4, 4), scale: scales(*stored)}
    want = tree[weight].astype("f4") * tree[scale].reshape(broadcast)
    assert_bits(applied(tree, Dequantize()), {weight: want})


@pytest.mark.parametrize(
    ("shape", "grid", "config", "block"),
    [
        ((576, 256), (5, 2), {}, (128, 128)),
        ((4, 192), (4, 2), {}, (1, 96)),
        ((192, 192), (2, 2), {"weight_block_size": [128, 128]}, (128, 128)),
        (
            (192, 192),
            (2, 2),
            {"config_groups": {"g": {"weights": {"block_structure": [96, 96]}}}},
            (96, 96),
        ),
    ],
)
def test_the_block_comes_from_the_config_or_from_the_shapes(shape, grid, config, block):
    stored = {"weight": codes(*shape), "weight_scale_inv": scales(*grid)}
    want = stored["weight"].astype("f4") * spread(stored["weight_scale_inv"], block, shape)
    assert_bits(applied(stored, Dequantize(), quantization_config=config), {"weight": want})


@pytest.mark.parametrize("shape", [(192, 192), (192, 256)])
def test_an_open_block_is_not_guessed(shape):
    with pytest.raises(pt.MismatchError, match=r"block=\(rows, columns\)"):
        applied({"weight": codes(*shape), "weight_scale_inv": scales(2, 2)}, Dequantize())


def test_the_axis_of_a_square_matrixs_scales_is_not_guessed():
    with pytest.raises(pt.MismatchError, match="does not show which axes"):
        applied({"mix": codes(4, 4), "mix_scale": scales(4)}, Dequantize())


def test_bitsandbytes_stores_each_rows_largest_magnitude():
    weight = normal(4, 4)
    top = abs(weight).max(1)
    stored = {"fc.weight": np.round(weight / top[:, None] * 127).astype("int8"), "fc.SCB": top}
    got = applied(stored | {"fc.weight_format": np.uint8(0)}, Dequantize())
    assert list(got) == ["fc.weight"]
    assert np.all(abs(got["fc.weight"] - weight) <= top[:, None] / 253)


def test_a_scale_of_one_byte_is_an_exponent():
    stored = {"weight": codes(2, 64), "weight_scale": np.uint8([[127, 128], [120, 130]])}
    want = stored["weight"].astype("f4") * np.float32([[1, 2], [2**-7, 8]]).repeat(32, 1)
    assert_bits(applied(stored, Dequantize()), {"weight": want})


def packed(values, bits):
    """Packs rows into int32, lowest bits first, with Python's integers."""
    words = -(-values.shape[1] * bits // 32)
    rows = [
        sum((int(x) + 2 ** (bits - 1)) << (bits * at) for at, x in enumerate(row)) for row in values
    ]
    return np.array([np.frombuffer(row.to_bytes(4 * words, "little"), "<i4") for row in rows])


@given(st.data(), st.sampled_from([4, 8]), st.integers(1, 11), st.integers(16, 21))
def test_integers_packed_by_compressed_tensors_unpack(data, bits, rows, group):
    values, zero = (codes(rows, n, dtype="int8") >> (8 - bits) for n in (2 * group, 2))
    stored = {
        "weight_packed": packed(values, bits),
        "weight_scale": scales(rows, 2),
        "weight_zero_point": packed(zero.T, bits).T,
        "weight_shape": np.array(values.shape),
    }
    want = (values.astype("f4") - zero.repeat(group, 1)) * stored["weight_scale"].repeat(group, 1)
    assert_reads(data, stored, [Dequantize()], {"weight": want}, reads=["weight_shape"])
    assert count(stored) == want.size


@pytest.mark.parametrize(
    ("extra", "config", "scheme"),
    [
        (
            {
                "qweight": np.ones((1, 8), "int32"),
                "qzeros": np.ones((1, 1), "int32"),
                "scales": scales(1, 8),
            },
            {},
            "GPTQ or AWQ",
        ),
        (
            {"qweight": np.ones((1, 8), "int32"), "scales": scales(1, 8)},
            {"quant_method": "awq"},
            "AWQ",
        ),
        (
            {
                "weight_packed": np.ones((2, 8), "uint8"),
                "weight_scale": codes(2, 1),
                "weight_global_scale": scales(),
            },
            {},
            "NVFP4",
        ),
        (
            {"weight": codes(2, 8, dtype="int8"), "weight_scale_inv": scales(2, 1)},
            {"quant_method": "fp8"},
            "FP4",
        ),
        (
            {"weight": codes(2, 8, dtype="int8"), "SCB": scales(2), "weight_format": np.uint8(2)},
            {},
            "weight_format",
        ),
        (
            {
                "weight": codes(2, 8),
                "weight_scale": scales(2, 2),
                "weight_g_idx": np.ones(8, "int32"),
            },
            {},
            "activation order",
        ),
        ({"weight": codes(2, 8), "my_scaler": scales(2)}, {}, "fc.my_scaler"),
    ],
)
def test_other_schemes_are_refused_by_name(extra, config, scheme):
    stored = {f"fc.{key}": value for key, value in extra.items()}
    with pytest.raises(pt.MismatchError, match=f"quantized with .*{scheme}"):
        applied(stored, Dequantize(), quantization_config=config)


LAYER = {"fc.weight": codes(6, 4), "fc.weight_scale": scales(6, 1)}


def test_quantized_and_plain_layers_stack_and_activation_scales_are_dropped():
    plain = normal(6, 4, dtype=ml_dtypes.bfloat16)
    stored = {f"h.1.{name}": x for name, x in LAYER.items()}
    stored |= {"h.0.fc.weight": plain, "h.1.fc.input_scale": scales()}
    rules, model = (
        [Dequantize(), Linear("h.{i}.fc", "fc")],
        {"fc/kernel": np.zeros((2, 4, 6), "f4")},
    )
    want = np.stack(
        [plain.astype("f4").T, (LAYER["fc.weight"].astype("f4") * LAYER["fc.weight_scale"]).T]
    )
    assert_bits(pt.merge_params(stored, model, rules=rules), {"fc/kernel": want})
    assert pt.plan_merge(stored, model, rules=rules).dropped == ["h.1.fc.input_scale"]


def test_the_pattern_and_the_dtype_are_followed():
    stored = LAYER | {name.replace("fc", "head"): x for name, x in LAYER.items()}
    got = applied(stored, Dequantize("fc.*", "bf16"))
    assert {name: x.dtype.name for name, x in got.items()} == {
        "fc.weight": "bfloat16",
        "head.weight": "float8_e4m3fn",
        "head.weight_scale": "float32",
    }


def test_blocks_quantized_by_transformers_match_its_own_dequantization(tmp_path):
    torch = pytest.importorskip("torch")
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    from safetensors.torch import save_file

    weight, scale = (
        torch.tensor(normal(192, 192) * 99).to(torch.float8_e4m3fn),
        torch.tensor(scales(2, 2)),
    )
    save_file({"fc.weight": weight, "fc.weight_scale_inv": scale}, tmp_path / "model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [96, 96]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    want = fp8.Fp8Dequantize(None).convert({"weight": weight, "weight_scale_inv": scale})["weight"]
    assert_bits(pt.merge_params(tmp_path, None, rules=[Dequantize()]), {"fc.weight": want.numpy()})


def count(stored, **config):
    overview = pt.overview(checkpoint(stored, quantization_config=config))
    size = overview.to_dict()["unpacked_size"]
    assert ("unknown way" if size is None else f"{size:,} ") in str(overview)
    with pytest.raises(pt.UsageError) if size is None else contextlib.nullcontext():
        assert pt.count_params(checkpoint(stored, quantization_config=config)) == size
    return size


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("kind", "twice"), list(itertools.product(["nf4", "fp4"], [False, True])))
@pytest.mark.parametrize(("shape", "storage"), [((130, 256), "bfloat16"), ((7, 13), "uint8")])
def test_four_bits_from_bitsandbytes_match_its_own_dequantization(
    tmp_path, kind, twice, shape, storage
):
    torch, bnb = pytest.importorskip("torch"), pytest.importorskip("bitsandbytes")
    options = {
        "quant_type": kind,
        "compress_statistics": twice,
        "quant_storage": getattr(torch, storage),
    }
    layer = bnb.nn.Linear4bit(*shape[::-1], bias=False, **options)
    layer.load_state_dict({"weight": torch.tensor(normal(*shape))})
    layer = layer.to("cpu")
    pytest.importorskip("safetensors.torch").save_file(
        layer.state_dict(), tmp_path / "w.safetensors"
    )
    with torch.compiler.set_stance("force_eager"):  # Compiling takes a minute.
        want = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state).numpy()
    stored = pt.load(tmp_path / "w.safetensors")
    weight = made(stored, Dequantize()).pop("weight")
    np.testing.assert_allclose(weight.read(), want, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(weight.read(np.s_[3:6, 5:11]), weight.read()[3:6, 5:11])
    assert applied(stored, Dequantize()).keys() == {"weight"} and count(stored) == want.size
    for name in stored.keys() - {"weight"}:
        with pytest.raises(pt.MismatchError, match=r"damaged|does not fit"):
            applied(stored | {name: np.concatenate([stored[name]] * 2)}, Dequantize())
    with pytest.raises(pt.MismatchError, match="a cast applies no scales"):
        pt.convert(stored, tmp_path / "cast.npz", dtype="float16")


@given(st.data())
def test_mxfp4_matches_transformers_own_dequantization(data):
    torch = pytest.importorskip("torch")
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks = (np.arange(2 * 64 * 2 * 16) * 7).astype("uint8").reshape(2, 64, 2, 16)
    powers = (120 + abs(codes(2, 64, 2, dtype="int8")) % 12).astype("uint8")
    tensors = map(torch.tensor, (blocks, powers))
    want = mxfp4.convert_moe_packed_tensors(*tensors, dtype=torch.float32).numpy()
    stored = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": powers}
    got = applied(stored, Dequantize(), quantization_config={"quant_method": "mxfp4"})
    assert_bits(got, {"experts.down_proj": want})
    assert_reads(data, stored, [Dequantize()], {"experts.down_proj.weight": want.swapaxes(1, 2)})
    original = {"mlp1_weight.blocks": blocks, "mlp1_weight.scales": powers}
    assert_bits(applied(original, Dequantize()), {"mlp1_weight": want.swapaxes(1, 2)})
    packed = {"weight_packed": blocks[0].reshape(64, 32), "weight_scale": powers[0]}
    assert_reads(data, packed, [Dequantize()], {"weight": want[0].T})
    assert count(stored) == want.size == 2 * count(packed)


@pytest.mark.parametrize(
    ("shapes", "config", "size"),
    [
        (
            {
                "qweight": "int32 16 64",
                "qzeros": "int32 2 8",
                "scales": "f2 2 64",
                "g_idx": "int32 128",
            },
            {},
            8192,
        ),
        ({"qweight": "int32 12 64", "qzeros": "int32 1 6", "scales": "f2 1 64"}, {}, 8192),
        (
            {"qweight": "int32 128 8", "qzeros": "int32 2 8", "scales": "f2 2 64", "bias": "f2 64"},
            {},
            8256,
        ),
        (
            {"weight": "uint32 64 16", "scales": "f2 64 2", "biases": "f2 64 2"},
            {"group_size": 64},
            8192,
        ),
        ({"weight": "uint32 64 16", "scales": "f2 64 2", "biases": "f2 64 2"}, {}, None),
        ({"weight": "uint8 64 64", "weight_scale": "f2 64 8", "weight_scale_2": "f4"}, {}, 8192),
        ({"weight": "uint8 16 128", "weight_scale": "f2 1"}, {"quant_method": "bitnet"}, 8192),
        ({"weight": "int8 64 128", "weight_scale": "f2 64 1", "input_scale": "f2"}, {}, 8192),
    ],
)
def test_a_packed_weight_of_64_by_128_is_counted_as_such(shapes, config, size):
    forms = {f"fc.{name}": form.split() for name, form in shapes.items()}
    stored = {name: np.ones([*map(int, shape)], dtype) for name, (dtype, *shape) in forms.items()}
    assert count(stored, **config) == size


@pytest.mark.parametrize("key", ["weight_offset", "pre_quant_scale"])
def test_a_scheme_that_needs_more_than_its_scale_is_refused(key):
    stored = {"fc.weight": codes(4, 4), "fc.weight_scale": scales(4), f"fc.{key}": scales(4)}
    with pytest.raises(pt.MismatchError, match="does not read"):
        pt.merge_params(stored, None, rules=[Dequantize()])


@pytest.mark.parametrize(
    ("rule", "stored"),
    [
        (Dequantize(), {"weight": codes(2, 4), "weight_scale": scales(2)}),
        (
            pt.FoldLora(scale=1),
            {"weight": normal(2, 4), "lora_A": normal(1, 4), "lora_B": normal(2, 1)},
        ),
    ],
)
def test_reordering_a_weight_before_it_is_folded_is_refused(rule, stored):
    with pytest.raises(pt.MismatchError, match="may not line up"):
        pt.merge_params(stored, None, rules=[pt.Take("weight", [1, 0]), rule])
    early = pt.merge_params(stored, None, rules=[pt.Take("weight.*|lora_B", [1, 0]), rule])
    assert_bits(early, pt.merge_params(stored, None, rules=[rule, pt.Take("weight", [1, 0])]))
