"""Rules that are written from recipes must make what NumPy makes of the recipes' definitions."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paramtree as pt
from paramtree._core.leaves.layouts import Layout, layouts_between
from paramtree._rules.writing.recipes import Cut, Joined, Picked, Recipe, Stored, sources_in
from paramtree._rules.writing.rule_writer import write_rules
from tests.support import flat, normal


def written(recipes):
    """Returns the rules as text, once they have been seen to make each recipe."""
    sources = (x for recipe in recipes.values() for p in recipe.parts for x in sources_in(p))
    shapes = dict(x for x in sources if isinstance(x, Stored))
    stored = {name: normal(*shape, seed=at) for at, (name, shape) in enumerate(shapes.items())}
    expected = {name: recipe.array(stored.get) for name, recipe in recipes.items()}
    text = list(map(repr, write_rules(recipes, stored)))
    rules = [eval(rule, {name: getattr(pt, name) for name in pt.__all__}) for rule in text]
    merged = flat(pt.merge_params(stored, {n: 0 * x for n, x in expected.items()}, rules=rules))
    for name, array in expected.items():
        np.testing.assert_allclose(merged[name], array, atol=1e-6, err_msg=str(text))
    return text


def kept(*parts, **options):
    return Recipe(parts, Layout.reshaping(parts[0].shape), **options)


def turned(*parts, order=(1, 0), **options):
    return Recipe(parts, Layout.of_axes(parts[0].shape, order), **options)


def linear(target, make):
    """The recipes of a layer. `make` gives the source from a last key and the shape of a row."""
    return {
        f"{target}/kernel": turned(make("weight", (5,))),
        f"{target}/bias": kept(make("bias", ())),
    }


def test_a_fused_layer_is_cut_into_heads_and_stacked():
    recipes = {}
    for t, word in enumerate(["query", "key", "value"]):
        for key, role, rest in (("weight", "kernel", (5,)), ("bias", "bias", ())):
            wholes = [Stored(f"h.{i}.qkv.{key}", (24, *rest)) for i in range(2)]
            layout = Layout.of_axes((2, 4, *rest), (2, 0, 1) if rest else (0, 1))
            parts = tuple(Cut(whole, 0, 8 * t, 8 * t + 8, 2) for whole in wholes)
            recipes[f"blocks/{word}/{role}"] = Recipe(parts, layout, stack=((0, 2),))
    assert written(recipes) == [
        'Linear("h.{i}.qkv", "blocks/{t:query,key,value}", "(h t d) n -> i n h d")'
    ]


def test_unequal_parts_are_split_and_an_unused_one_is_dropped():
    recipes = {}
    for i in range(2):
        for word, span in (("q", (0, 8)), ("k", (8, 10))):
            recipes |= linear(
                f"b{i}/{word}",
                lambda key, rest: Cut(Stored(f"h.{i}.qkv.{key}", (12, *rest)), 0, *span),  # noqa: B023
            )
    rules = written(recipes)
    assert rules[0] == ('Split("h.{i}.qkv.weight", "h.{i}.{t:q,k,part_c}.weight", sizes=[8, 2, 2])')
    assert rules[-1] == 'Linear("h.{i}.{w:q,k}", "b{i}/{w:q,k}")'


@pytest.mark.parametrize("lengths, count", [((4, 4), 1), ((4, 2), 3)])
def test_parts_are_joined_by_a_slot_if_they_are_equal(lengths, count):
    def joined(key, rest):
        parts = zip(["gate", "up"], lengths, strict=True)
        return Joined(tuple(Stored(f"{word}.{key}", (n, *rest)) for word, n in parts), 0)

    assert len(written(linear("both", joined))) == count


def test_sums_of_parts_in_another_order():
    def gate(t):
        return Joined(tuple(Cut(Stored(x, (6,)), 0, t, t + 2) for x in ("b_ih", "b_hh")), None)

    written({"bias": kept(Joined((gate(0), gate(4), gate(2)), 0))})
    written({"w": turned(Picked(Stored("w", (3, 4)), 1, (2, 0, 3, 1)), scale=0.5, offset=1)})


def test_convolutions_share_a_rule_whatever_their_windows():
    shapes = [(4, 3, 3, 3), (4, 4, 1, 1), (4, 1, 3, 3)]
    recipes = {
        f"Conv_{i}/kernel": Recipe(
            (Stored(f"c.{i}.weight", shape),),
            Layout.of_axes(shape, (2, 3, 1, 0)).simplified(),
        )
        for i, shape in enumerate(shapes)
    }
    recipes["up/kernel"] = turned(
        Stored("up.weight", (4, 3, 2, 2)), order=(2, 3, 0, 1), flip=(0, 1)
    )
    assert written(recipes) == [
        'Conv("c.{i}", "Conv_{i}")',
        'Conv("up", "up", "n o ... -> ... n o", flip="...")',
    ]


def test_leaves_that_only_move():
    names = [f"block_{i}/{key}" for i in range(3) for key in ("ln1/scale", "ln2/scale", "w")]
    names.append("head")
    assert written({name: kept(Stored(name, (2,))) for name in names}) == []
    assert written({name: kept(Stored(f"params/{name}", (2,))) for name in names}) == [
        r'Rename("params/(.*)", r"\1")'
    ]
    swapped = {"a/w": kept(Stored("b/w", (2,))), "b/w": kept(Stored("a/w", (2,)))}
    assert (
        len(written(swapped | {"tied": kept(Stored("c", (2,))), "c": kept(Stored("c", (2,)))})) == 4
    )
    stack = {
        key: Stored(f"blocks/{key}", shape) for key, shape in (("b", (4, 3)), ("w", (4, 3, 2)))
    }
    unstacked = {
        f"block_{i}/{key}": Recipe((Cut(x, 1, i, i + 1),), Layout.reshaping((4, *x.shape[2:])))
        for key, x in stack.items()
        for i in range(3)
    }
    assert written(unstacked) == ['Map("blocks/{*}", "block_{i}/{*}", "a i ... -> a ...")']


def test_a_recipe_that_no_rule_expresses_is_left_out():
    odd = Recipe((Stored("a", (4, 6)),), Layout.reshaping((6, 4)))
    recipes = {"x": odd, "y": kept(Stored("b", (2,))), "z": kept(Stored("{c}", (2,)))}
    assert write_rules(recipes, ["a", "b", "{c}"]) == [pt.Map("b", "y")]


@pytest.mark.parametrize(
    "source, target, shape",
    [
        ("mix_weight", "mix/kernel", (4, 4)),
        ("experts.weight", "experts/kernel", (2, 4, 4)),
        ("rnn/recurrent_kernel", "rnn/weight", (4, 4)),
    ],
)
def test_square_weights_that_stay_as_they_are_get_a_layout(source, target, shape):
    assert "->" in written({target: kept(Stored(source, shape))})[0]


def test_a_leaf_that_only_loses_rows_needs_no_map():
    recipes = {"pos": kept(Picked(Stored("pos", (5, 2)), 0, range(1, 5)))}
    assert written(recipes) == ['Take("pos", range(1, 5))']


def test_a_linear_layer_with_a_flipped_axis():
    assert written({"b/kernel": turned(Stored("a.weight", (4, 3)), flip=(0,))}) == [
        'Linear("a", "b", "o n -> n o", flip="n")'
    ]


def test_a_layer_whose_name_starts_with_a_dot():
    written(linear("fc", lambda key, rest: Stored(f".fc.{key}", (3, *rest))))


def test_the_parts_of_two_leaves_get_different_names():
    wholes = {"x": Stored("b.bias", (3,)), "y": Stored("bias", (3,))}
    written({name: kept(Cut(whole, 0, 0, 2)) for name, whole in wholes.items()})


def names(joint, keys):
    words = st.lists(st.sampled_from(["h", "0", "1", "2", "fc1", "fc2", "a_1"]), max_size=3)
    return st.builds(lambda path, key: joint.join([*path, key]), words, st.sampled_from(keys))


@given(st.data())
def test_any_recipes_are_written_rightly(data):
    draw, recipes = data.draw, {}
    sources = draw(st.lists(names(".", ["weight", "bias"]), min_size=1, max_size=12, unique=True))
    targets = names("/", ["kernel", "bias", "scale"])
    targets = draw(st.lists(targets, min_size=12, max_size=12, unique=True))
    while sources and targets:
        shape = draw(st.sampled_from([(4,), (4, 4), (4, 4), (2, 1, 4)]))
        layers = min(draw(st.sampled_from([1, 1, 1, 2])), len(sources))
        wholes = [Stored(sources.pop(), shape) for _ in range(layers)]
        step = shape[0] // draw(st.sampled_from([1, 1, 1, 2]))
        size = math.prod(shape) * step // shape[0]
        goal = draw(st.sampled_from([(size,), (2, size // 2), (size // 2, 1, 2)]))
        layout = draw(st.sampled_from(layouts_between((step, *shape[1:]), goal)[0]))
        stack = ((draw(st.integers(0, 1)), layers),) if layers > 1 else ()
        for start in range(0, shape[0], step)[: len(targets)]:
            parts = [x if step == shape[0] else Cut(x, 0, start, start + step) for x in wholes]
            recipes[targets.pop()] = Recipe(tuple(parts), layout, stack=stack)
    written(recipes)
