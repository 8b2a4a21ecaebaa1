import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paramtree as pt
from paramtree import Combine, Concat, Conv, Drop, Linear, Map, Norm, Rename, Split, Take
from tests.rules.checks import applied, assert_reads, checkpoint, made, round_trip, shapes
from tests.support import assert_bits, normal

dtypes = st.sampled_from(["float32", "int8", ml_dtypes.bfloat16])


def axes(shape):
    return st.integers(-len(shape), len(shape) - 1)


@given(st.data(), shapes, st.lists(st.integers(1, 4), min_size=1, max_size=4), dtypes)
def test_concat_and_split_agree_with_numpy(data, shape, sizes, dtype):
    axis, parts = data.draw(axes(shape)), {}
    for at, size in enumerate(sizes):
        own = list(shape)
        own[axis] = size
        parts[f"p{at}"] = (normal(*own, seed=at) * 20).astype(dtype)
    whole = {"w": np.concatenate(list(parts.values()), axis)}
    assert_reads(data, parts, [Concat(list(parts), "w", axis)], whole)
    assert_reads(data, whole, [Split("w", "p{k}", sizes, axis)], parts)


@given(st.data(), st.integers(1, 3), st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_parts_may_be_interleaved_in_groups(data, groups, shares):
    by_group = [normal(5, groups, share, seed=at) for at, share in enumerate(shares)]
    parts = {f"p{at}": part.reshape(5, -1) for at, part in enumerate(by_group)}
    whole = {"w": np.concatenate(by_group, 2).reshape(5, -1)}
    split = Split("w", list(parts), [groups * share for share in shares], 1, groups=groups)
    assert_reads(data, whole, [split], parts)
    assert_reads(data, parts, pt.invert_rules([split]), whole)


@given(st.data(), shapes)
def test_take_agrees_with_numpy(data, shape):
    axis = data.draw(axes(shape))
    length, values = shape[axis], normal(*shape)
    index = st.integers(-length, length - 1)
    cuts = st.slices(length).filter(lambda cut: range(length)[cut])
    ranges = cuts.map(lambda cut: range(length)[cut])
    indices = data.draw(index | st.lists(index, min_size=1, max_size=7) | cuts | ranges)
    want = np.asarray(np.take(values, np.arange(length)[indices], axis))
    assert_reads(data, {"w": values}, [Take("w", indices, axis)], {"w": want})


@given(st.data(), shapes, st.integers(1, 3))
def test_combine_agrees_with_numpy(data, shape, count):
    stored = {f"b{at}": normal(*shape, seed=at) for at in range(count)}
    assert_reads(data, stored, [Combine("b{k}", "b", "sum")], {"b": sum(stored.values())})
    rule = Combine(list(stored), "b", lambda *arrays: np.stack(arrays, -1).cumsum(0))
    assert_reads(data, stored, [rule], {"b": np.stack(list(stored.values()), -1).cumsum(0)})


@given(st.data(), st.floats(0.1, 9), st.floats(-2, 2), st.sets(st.sampled_from("onhw")))
def test_scale_offset_and_flip_agree_with_numpy_and_invert(data, scale, offset, flip):
    values = normal(2, 3, 4, 5)
    rule = Map("w", "k", "o n h w -> (h w) n o", {"h": 4}, scale, offset, flip=" ".join(flip))
    flipped = np.flip(values, ["onhw".index(axis) for axis in flip])
    want = flipped.transpose(2, 3, 1, 0).reshape(20, 3, 2) * np.float32(scale) + np.float32(offset)
    assert_reads(data, {"w": values}, [rule], {"k": want}, 1e-6)
    assert_reads(data, {"k": want}, pt.invert_rules(rule), {"w": values}, 1e-5)


def test_parts_read_only_what_they_need():
    source = checkpoint(
        {"qkv": normal(12, 4), "a": normal(3, 4), "b": normal(5, 4), "t": normal(9, 2000)}
    )
    rules = Split("qkv", "{t:q,k,v}", [8, 2, 2]), Concat(["a", "b"], "ab"), Take("t", [8, 0, 8])
    leaves = made(source, *rules)
    leaves["k"].read(), leaves["ab"].read(slice(4, 6)), leaves["t"].read()
    assert [leaf.elements_read for leaf in source.values()] == [8, 0, 8, 4000]


def test_a_compressed_leaf_is_unpacked_once_for_all_its_parts():
    source = checkpoint({"qkv": normal(12, 4)})
    source["qkv"].grain = (12, 4)
    assert len(applied(source, Split("qkv", "{t:q,k,v}", 3))) == 3
    assert len(source["qkv"].reads) == 1


def test_a_fused_layer_of_unequal_widths_goes_to_scanned_kernels_and_back():
    stored = {f"model.h.{i}.qkv.weight": normal(16, 8, seed=i) for i in range(11)}
    stored |= {"model.norm.weight": normal(8), "model.step": np.int32(3)}
    rules = [
        Rename(r"model\.(.*)", r"\1"),
        Split("h.{i}.qkv.weight", "h.{i}.{t:q,k,v}.weight", [8, 4, -1]),
        Linear("h.{i}.{t:q,k,v}", "blocks/{t}", scale=0.5),
        Norm("norm", "norm", offset=1),
    ]
    ported = round_trip(stored, rules)
    assert np.array_equal(
        ported["blocks"]["v"]["kernel"][10], stored["model.h.10.qkv.weight"][12:].T / 2
    )
    assert np.array_equal(ported["norm"]["scale"], stored["model.norm.weight"] + 1)


def test_the_inverse_of_an_inverse_works_as_the_rules_did():
    stored = {"qk.weight": normal(6, 2)}
    rules = [Split("qk.weight", "{t:q,k}.weight", [4, 2]), Linear("{t:q,k}", "{t}")]
    twice = pt.invert_rules(pt.invert_rules(rules))
    assert_bits(applied(stored, *twice), applied(stored, *rules))


def test_tensor_parallel_files_join(tmp_path):
    whole = {"h.0.wq.weight": normal(8, 4), "h.0.wo.weight": normal(4, 8), "norm.weight": normal(4)}
    for rank in range(2):
        half = slice(4 * rank, 4 * rank + 4)
        shard = {"h.0.wq.weight": whole["h.0.wq.weight"][half]}
        pt.save(
            tmp_path / f"{rank}.npz",
            whole | shard | {"h.0.wo.weight": whole["h.0.wo.weight"][:, half]},
        )
    rules = [
        Concat("{rank}/{*}.wq.weight", "{*}.wq.weight"),
        Concat(["0/{*}.wo.weight", "1/{*}.wo.weight"], "{*}.wo.weight", axis=1),
        Rename("0/(.*)", r"\1"),
        Drop("1/.*"),
    ]
    with pt.open_checkpoint(tmp_path / "0.npz") as a, pt.open_checkpoint(tmp_path / "1.npz") as b:
        assert_bits(pt.merge_params({"0": a, "1": b}, None, rules=rules), whole)


def test_a_file_that_lacks_a_part_is_not_joined_without_it():
    stored = {f"{rank}/h.{i}.w": normal(2, 2) for rank in range(3) for i in range(2)}
    del stored["2/h.1.w"]
    with pytest.raises(pt.MismatchError, match=r"no '2/h\.1\.w'"):
        applied(stored, Concat("{rank}/h.{i}.w", "h.{i}.w"))


def test_joined_parts_load_into_shards():
    mesh = jax.make_mesh((4,), ("x",))
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    source = checkpoint({"a": normal(3, 4), "b": normal(6, 4, seed=1)})
    model = {"w": jax.ShapeDtypeStruct((8, 4), "float32", sharding=sharding)}
    got = pt.merge_params(source, model, rules=[Concat(["a", "b"], "w"), Take("w", range(1, 9))])
    assert source["a"].elements_read + source["b"].elements_read == 32
    assert np.array_equal(got["w"], np.concatenate([source["a"], source["b"]])[1:])


def test_gates_reorder_and_go_back():
    stored = {"lstm.weight": normal(8, 3)}
    order = np.arange(8).reshape(4, 2)[[1, 2, 0, 3]].ravel()
    ported = round_trip(stored, [Take(".*", order), Linear("lstm", "cell")])
    assert np.array_equal(ported["cell"]["kernel"], stored["lstm.weight"][order].T)


def test_a_transposed_convolutions_window_flips_but_not_its_bias():
    stored = {"up.weight": normal(3, 5, 2, 4), "up.bias": normal(5)}
    ported = round_trip(stored, [Conv("up", "up", "inp out ... -> ... inp out", flip="...")])
    want = stored["up.weight"][:, :, ::-1, ::-1].transpose(2, 3, 0, 1)
    assert_bits(ported, {"up/kernel": want, "up/bias": stored["up.bias"]})


def test_a_linears_scale_is_for_its_bias_too_and_a_norms_offset_is_not():
    stored = {
        f"{layer}.{leaf}": np.ones((2,) * rank, "f4")
        for layer, leaf, rank in [
            ("fc", "weight", 2),
            ("fc", "bias", 1),
            ("ln", "weight", 1),
            ("ln", "bias", 1),
        ]
    }
    got = applied(stored, Linear("fc", "fc", scale=3), Norm("ln", "ln", offset=1))
    assert {name: x.flat[0] for name, x in got.items()} == {
        "fc/kernel": 3,
        "fc/bias": 3,
        "ln/scale": 2,
        "ln/bias": 1,
    }


@pytest.mark.parametrize(
    "rule",
    [
        Combine(["a", "b", "c"], "w", "sum"),
        Combine(["a", "b", "c"], "w", lambda a, b, c: a + b + c),
        [Map("a", "w", offset=2**-7), Drop("[bc]")],
    ],
)
def test_arithmetic_rounds_once_and_only_to_the_final_dtype(rule):
    half = np.full(2, 2**-8, ml_dtypes.bfloat16)
    stored = {"a": np.array([1, 4], ml_dtypes.bfloat16), "b": half, "c": half}
    exact = np.float32([1, 4]) + np.float32(2**-7)
    assert_bits(pt.merge_params(stored, None, rules=rule), {"w": exact.astype(half.dtype)})
    model = {"w": np.zeros(2, "f4")}
    assert_bits(pt.merge_params(stored, model, match_dtype=True, rules=rule), {"w": exact})


def test_a_result_that_overflows_its_dtype_is_refused():
    with pytest.raises(pt.MismatchError, match="overflows"):
        applied({"w": np.float16([1000])}, Map("w", "w", scale=100))


def test_a_result_is_not_rounded_back_to_fp8():
    got = applied({"w": np.array([3], ml_dtypes.float8_e4m3fn)}, Map("w", "w", scale=2**-20))
    assert_bits(got, {"w": np.float32([3 * 2**-20])})


def test_integers_stay_exact():
    got = applied(
        {"a": np.int32([2**24 + 1]), "b": np.int32(3)},
        Map("a", "a", offset=2),
        Map("b", "b", scale=0.5),
    )
    assert_bits(got, {"a": np.int32([2**24 + 3]), "b": np.float64(1.5)})


KEYS = jax.random.split(jax.random.key(0), (2, 3))


@pytest.mark.parametrize(
    ("rules", "pick"),
    [
        ([Take("k", 1, -1)], lambda x: x[:, 1]),
        ([Take("k", [2, 0], 1)], lambda x: x[:, np.array([2, 0])]),
        (
            [Split("k", "p{i}", [1, 2], -1), Concat(["p1", "p0"], "k", -1)],
            lambda x: x[:, np.array([1, 2, 0])],
        ),
        ([Map("k", "k", "a b -> b a", flip="a")], lambda x: x[::-1].T),
        ([Map("k", "k", "a ... -> ... a")], lambda x: x.T),
        ([Combine(["k"], "k", lambda data: data[0])], lambda x: x[0]),
    ],
)
def test_typed_keys_stay_keys(tmp_path, rules, pick):
    pt.convert({"k": KEYS}, tmp_path / "out", rules=rules)
    with pt.open_checkpoint(tmp_path / "out") as written:
        assert written["k"].key_impl == "threefry2x32"
        assert np.array_equal(written["k"], jax.random.key_data(pick(KEYS)))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Concat(["a", "b"], "w", 1), "do not join on axis 1"),
        (Concat(["a", "codes"], "w"), "do not join"),
        (Concat(["a", "c"], "w"), "no 'c' to go with it"),
        (Concat(["a", "b"], "w", sizes=[3, 2]), r"lengths \[2, 3\]"),
        (Concat(["x", "y"], "w"), "'x' matches no name"),
        (Concat(["a", "b"], "codes"), "would both become"),
        (Split("b", ["x", "y"], [1, 1]), "adds up to 2"),
        (Split("b", ["x", "y"], 2), "2 equal parts"),
        (Split("b", ["x", "y"], 2, axis=2), "no axis 2"),
        (Split("b", ["x", "y"], [2, 1], groups=2), "2 equal groups"),
        (Take("a|b", 2), r"'a'.* no index 2"),
        (Take("a", slice(5, None)), "pick none"),
        (Combine(["a", "b"], "w", "sum"), "is not that of 'b'"),
        (Combine(["a", "b"], "w", np.add), "on zeros"),
        ([Map("a", "x"), Take("x", 0)], "Put it before that Map"),
    ],
)
def test_a_rule_that_does_not_fit_says_why(rule, message):
    stored = {"a": normal(2, 4), "b": normal(3, 4), "codes": np.ones((2, 4), "int8")}
    with pytest.raises(pt.MismatchError, match=message):
        pt.merge_params(stored, None, rules=rule)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Concat([], "w"), "is empty"),
        (lambda: Concat(["a", "b{i}"], "w{i}"), "'a' lacks {i}"),
        (lambda: Split("w", ["a", "b"], [1, 2, 3]), "2 targets"),
        (lambda: Split("w", ["a", "b"], [-1, -1]), "at most one -1"),
        (lambda: Take("w", [0.5]), "takes integers"),
        (lambda: Take("w", np.array([True, False])), "takes integers"),
        (lambda: Combine(["a"], "w", "summ"), "Did you mean 'sum'"),
        (lambda: Combine(["a"], "w", np.ones(2)), "is no function"),
        (lambda: Map("a", "b", scale="2"), "must be a number"),
        (lambda: Map("a", "b", scale=np.ones(3)), "must be a number"),
        (lambda: Map("a", "b", "h w -> w h", flip="x"), "no axis of the layout"),
    ],
)
def test_a_malformed_rule_is_refused_when_it_is_made(make, message):
    with pytest.raises(pt.UsageError, match=message):
        make()


@pytest.mark.parametrize(
    "rules",
    [
        Concat(["a", "b"], "w"),
        Take("w", 0),
        Take("w", range(5)),
        Take("w", [0, 0, 1]),
        Combine(["a", "b"], "w", "sum"),
        Map("a", "b", scale=0),
        pt.Dequantize(),
        [Map("a", "x"), Take(".*", [1, 0])],
    ],
)
def test_a_rule_that_loses_something_has_no_inverse(rules):
    with pytest.raises(pt.UsageError, match="cannot be inverted"):
        pt.invert_rules(rules)
