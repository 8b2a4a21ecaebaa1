import einops
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paramtree as pt
from paramtree import Conv, Drop, Linear, Map, Norm, Rename
from paramtree._rules.alignment import align
from tests.support import assert_bits, filled, flat, normal, watched


def ported(stored, rules, expected):
    """Checks the rules against a direct conversion, and their inverse against the original."""
    model = pt.tree_unflatten((name, np.zeros_like(x)) for name, x in expected.items())
    result = pt.merge_params(stored, model, rules=rules)
    assert_bits(result, expected)
    assert_bits(pt.merge_params(result, stored, rules=pt.invert_rules(rules)), stored)


LAYERS = {f"h.{i}.w": normal(3, 4, seed=i) for i in range(12)}
STACK = np.stack(list(LAYERS.values()))


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (None, STACK),
        ("o n -> i n o", STACK.transpose(0, 2, 1)),
        ("o n -> n i o", STACK.transpose(2, 0, 1)),
        ("... -> ... i", STACK.transpose(1, 2, 0)),
        ("o n -> (i o) n", STACK.reshape(36, 4)),
    ],
)
def test_layers_stack_in_numeric_order_on_any_axis(layout, expected):
    ported(LAYERS, [Map("h.{i}.w", "blocks/w", layout)], {"blocks/w": expected})


def test_fused_attention_splits_into_heads_with_its_bias():
    weight, bias = normal(8, 24), normal(24)
    expected = {}
    for t, name in enumerate(["query", "key", "value"]):
        expected[f"{name}/kernel"] = weight[:, 8 * t : 8 * t + 8].reshape(8, 2, 4)
        expected[f"{name}/bias"] = bias[8 * t : 8 * t + 8].reshape(2, 4)
    rule = Linear("qkv", "{t:query,key,value}", "c (t h d) -> c h d")
    ported({"qkv.weight": weight, "qkv.bias": bias}, [rule], expected)


def test_shorthands_cover_convolutions_and_batch_statistics():
    names = ["bn.weight", "bn.bias", "bn.running_mean", "bn.running_var"]
    stored = {name: normal(5, seed=at) for at, name in enumerate(names)} | {
        "c.weight": normal(5, 2, 3, 4)
    }
    wanted = ["params/bn/scale", "params/bn/bias", "batch_stats/bn/mean", "batch_stats/bn/var"]
    expected = dict(zip(wanted, stored.values(), strict=False))
    expected["params/c/kernel"] = stored["c.weight"].transpose(2, 3, 1, 0)
    ported(stored, [Conv("c", "params/c"), Norm("bn", "params/bn")], expected)


def test_a_bias_is_stacked_on_the_scan_axis_too():
    weights, biases = normal(3, 4, 5), normal(3, 4)
    stored = {f"{i}.weight": weights[i] for i in range(3)} | {
        f"{i}.bias": biases[i] for i in range(3)
    }
    expected = {"l/kernel": weights.transpose(2, 0, 1), "l/bias": biases.T}
    ported(stored, [Linear("{i}", "l", "o n -> n i o")], expected)


def test_a_wildcard_and_a_range_renumber_whole_blocks():
    stored = filled({f"l{i}/{leaf}": (2,) for i in (1, 2, 3) for leaf in ("a/w", "b")})
    expected = {f"b{int(name[1]) - 1:02}{name[2:]}": x for name, x in flat(stored).items()}
    ported(stored, [Map("l{i:1..3}/{*}", "b{i:00..02}/{*}")], expected)


def test_renames_come_before_maps_and_still_invert():
    stored = {"model.h.0.w": normal(2, 3), "model.pos": normal(4)}
    rules = [Rename(r"model\.(.*)", r"\1"), Map("h.{i}.w", "b{i}/k", "o n -> n o")]
    ported(stored, rules, {"b0/k": stored["model.h.0.w"].T, "pos": stored["model.pos"]})


def test_one_stored_array_feeds_two_tied_leaves():
    stored = {"wte": normal(5, 3)}
    rules = [Map("wte", "tok"), Map("wte", "head", "v c -> c v")]
    ported(stored, rules, {"tok": stored["wte"], "head": stored["wte"].T})


def test_a_function_is_a_layout_and_sizes_stand_in_for_a_model():
    rules = [Map("a", "a", lambda x: x[::-1, :2] + 1), Map("b", "b", "(h d) -> h d", {"h": 2})]
    stored = {"a": normal(3, 4), "b": normal(6)}
    expected = {"a": stored["a"][::-1, :2] + 1, "b": stored["b"].reshape(2, 3)}
    assert_bits(pt.merge_params(stored, None, rules=rules), expected)


@given(st.data())
def test_any_region_of_any_layout_matches_einops(data):
    sizes = dict(
        zip("abcd", data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)), strict=False)
    )

    def side():
        groups = [[]]
        for axis in data.draw(st.permutations(list(sizes))):
            groups[-1].append(axis)
            groups += [[]] * data.draw(st.booleans())
        return groups

    left, right = side(), side()
    pattern = " -> ".join(" ".join(f"({' '.join(g)})" for g in groups) for groups in (left, right))
    values = normal(*(int(np.prod([sizes[axis] for axis in group])) for group in left))
    expected = einops.rearrange(values, pattern, **sizes)
    source = watched({"x": values})
    source["x"].grain = data.draw(st.none() | st.tuples(*(st.integers(1, n) for n in values.shape)))
    leaf = align(source, None, [Map("x", "y", pattern, sizes)]).checked_leaves()["y"]
    assert not source["x"].reads
    index = tuple(data.draw(st.slices(n)) for n in expected.shape)
    np.testing.assert_array_equal(leaf.read(index), expected[index], strict=True)
    np.testing.assert_array_equal(
        np.concatenate([s.ravel() for s in leaf.slabs()]), expected.ravel()
    )


def test_layers_cut_from_one_compressed_chunk_decompress_it_once(tmp_path):
    source = watched({"a": normal(6, 4), "b": normal(6, 4), "c": normal(6, 4)})
    for leaf in source.values():
        leaf.grain = leaf.shape
    model = filled({f"{i}/{name}": (4,) for i in range(6) for name in "abc"})
    rules = [Map("{*}", "{i}/{*}")]
    pt.assert_same(source, pt.merge_params(source, model, rules=rules), rules=rules)
    pt.convert(source, tmp_path / "w.npz", rules=rules)
    assert [len(leaf.reads) for leaf in source.values()] == [3, 3, 3]


STORED = {"h.0.w": (3, 4), "h.1.w": (3, 4), "h.3.w": (3, 4), "x": (6,)}


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (Rename("g.0.w", "y"), ["matches no name", "h.0.w"]),
        (Drop("z"), ["matches no name"]),
        (Map("h.{i}.v", "y{i}"), ["matches no name", "h.{i}.w"]),
        (Map(r"h\.(\d)\.w", "y"), ["not regexes"]),
        (Rename(r"h\.\d\.w", "y"), ["'h.1.w' and 'h.0.w' would both become 'y'"]),
        (Map("h.0.w", "x"), ["'h.0.w' and 'x' would both become 'x'"]),
        (Map("h.{i}.w", "y"), ["gap at 'h.2.w'"]),
        (Map("x", "y", "o n -> n o"), ["'x' has shape (6,)", "number of axes"]),
        (Map("x", "y", "(h d) -> h d"), ["'x'", "6 is not (h d) with h=4"]),
        (Map("x", "y", lambda x: x.reshape(5)), ["'x'", "cannot reshape"]),
        (pt.Resize("nothing", "overlap"), ["matches no name"]),
    ],
)
def test_a_faulty_rule_is_named_with_its_leaf_before_any_read(rule, words):
    source = watched(filled(STORED))
    for call in (pt.merge_params, pt.diff):
        with pytest.raises(pt.MismatchError) as error:
            call(source, {"y": np.zeros((4, 4))}, rules=[rule])
        assert all(word in str(error.value) for word in [repr(rule), *words])
    assert not any(leaf.reads for leaf in source.values())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Rename("(a", "b"), "not a valid regex"),
        (lambda: Rename("(a)", r"\2"), "does not fit the pattern"),
        (lambda: Rename("(a)", "\1"), "control character"),
        (lambda: Map("a{i", "b"), "unpaired brace"),
        (lambda: Map("{t:a,b}", "{t:x,y,z}"), "pair by position"),
        (lambda: Map("a{i}", "b", "o n -> n o"), "Write 'i' in the layout, on the right"),
        (lambda: Map("a", "b", "o n -> n"), "'o' is on only one side"),
        (lambda: Map("a", "b", "n o"), "one '->'"),
        (lambda: Map("a", "b", "(h d) -> h d", {"heads": 2}), "no axis of the layout"),
        (lambda: pt.Resize("a", "gird"), "Did you mean 'grid'"),
        (lambda: pt.Resize("a", "overlap", prefix=1), "no meaning"),
        (lambda: pt.diff({}, {}, rules={"a": "b"}), "is no rule"),
    ],
)
def test_a_malformed_rule_is_refused_when_made(make, words):
    with pytest.raises(pt.ParamtreeError, match=words):
        make()


def test_dont_load_excuses_a_map_whose_sizes_do_not_fit():
    stored, model = {"a": normal(2), "h": normal(10)}, {"a": normal(2), "head": normal(3, 3)}
    plan = pt.plan_merge(stored, model, "head", rules=[Map("h", "head", "(a b) -> a b")])
    assert (plan.ok, plan.kept) == (True, ["head"])


@pytest.mark.parametrize("kind", [Rename, Map])
@pytest.mark.parametrize(
    "names", [("q.weight", "q/kernel"), ("q.weight", "q/w"), ("kernel", "weight")]
)
def test_a_square_weight_needs_a_stated_layout(kind, names):
    stored, model = ({name: normal(3, 3, seed=seed)} for seed, name in enumerate(names))
    for like in (model, None):
        with pytest.raises(pt.MismatchError, match=r"is square.*'n o -> n o'"):
            pt.merge_params(stored, like, rules=[kind(*names)])
    kept = pt.merge_params(stored, model, rules=[Map(*names, "n o -> n o")])
    assert_bits(kept, {names[1]: normal(3, 3)})
    stored["b"] = model["b"] = normal(3)
    assert_bits(pt.merge_params(stored, model, names[1], rules=[kind(*names)]), model)


@pytest.mark.parametrize(
    "rules",
    [
        [pt.Resize("a", "overlap")],
        [Map("a", "b", np.transpose)],
        [Rename(".*/(w)", r"\1")],
        [Rename("(a)/(b)", r"\1")],
        [Rename(r"l3/(.*)", r"l4/\1"), Map("l{i}/w", "b{i}")],
        [Rename("(.*)/gamma", r"\1/scale"), Map("l{i}/{*}", "l/{*}")],
    ],
)
def test_inversion_refuses_what_it_cannot_undo(rules):
    with pytest.raises(pt.ParamtreeError, match="cannot be inverted"):
        pt.invert_rules(rules)


def test_inversion_swaps_groups_and_skips_drops():
    rules = [Drop("junk"), Rename(r"(?P<n>[a-z]+)\.(\d+)", r"\2/x/\g<n>")]
    assert pt.merge_params({"12/x/ab": 1.0}, None, rules=pt.invert_rules(rules)) == {"ab.12": 1.0}


@pytest.mark.parametrize("scale", [1, 0.3])
def test_a_leaf_that_was_loaded_twice_goes_back_only_if_its_copies_are_equal(tmp_path, scale):
    stored = {"table": normal(5, 3)}
    rules = [Map("table", "embedding"), Map("table", "head", "v d -> d v", scale=scale)]
    params = pt.merge_params(stored, None, rules=rules)
    pt.write_rules(tmp_path / "back.toml", pt.invert_rules(rules))
    back = pt.read_rules(tmp_path / "back.toml")
    assert_bits(pt.merge_params(params, None, rules=back), stored)
    assert_bits(pt.merge_params({"embedding": params["embedding"]}, None, rules=back), stored)
    params["head"][1, 2] += 1e-4
    with pytest.raises(pt.MismatchError, match="'embedding', 'head' were both loaded from 'table'"):
        pt.merge_params(params, None, rules=back)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Map("h.{i}", "h"),
        lambda: pt.Concat("h.{i}", "h"),
        lambda: pt.Concat("w", "v", sizes=10**12),
        lambda: pt.Split("w", "w{i}", 10**9),
        lambda: pt.Split("w", "w{i}.{j}.{k}", 10**4),
        lambda: pt.Split("w", "w{i}", range(10**12)),
        lambda: pt.Split("w", "w{i}", 2, groups=10**12),
        lambda: pt.Take("w", range(10**30)),
        lambda: pt.Take("w", 10**30),
        lambda: pt.invert_rules(pt.Take("w", range(10**30))),
        lambda: Map("w", "w{i:0..9999999999}"),
        lambda: Map("w", "w{i:0..999}.{j:0..999}.{k:0..999}"),
        lambda: Map("none", "w{i}"),
        lambda: Map("w", "w", scale=10**400),
        lambda: Map("w", "w", "(a b) c -> a b c", sizes={"a": 10**30}),
    ],
)
def test_a_huge_number_is_refused_before_it_is_counted_up_to(make):
    stored = dict.fromkeys(["w", "h.0", "h.20240101000"], normal(4, 4))
    with pytest.raises(pt.ParamtreeError):
        pt.merge_params(stored | {"none": np.ones((10**10, 0))}, None, rules=[make()])
