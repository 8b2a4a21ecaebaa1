import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paramtree as pt
from paramtree import Drop, Map, Rename
from tests.support import assert_bits, blocks, filled, flat, watched

MODEL = filled(blocks(3))


def applied(stored, model):
    """The suggestion, and the model's leaves after it."""
    source = watched(stored)
    suggestion = pt.suggest_rules(source, model)
    assert not any(leaf.reads for leaf in source.values())
    scope = {}
    exec(str(suggestion), scope)
    assert scope["rules"] == suggestion.rules
    result = pt.merge_params(stored, model, suggestion.unmatched, rules=suggestion.rules)
    return suggestion, flat(result)


def stacked(tree, axis):
    layers = [tree[f"block_{i}"] for i in range(3)]
    rest = {key: value for key, value in tree.items() if "block" not in key}
    return rest | {"blocks": jax.tree.map(lambda *xs: np.stack(xs, axis), *layers)}


def shifted(tree):
    return {f"block_{int(k[6:]) + 1}" if "block" in k else k: v for k, v in tree.items()}


@pytest.mark.parametrize(
    ("stored", "expected", "rules"),
    [
        (MODEL, MODEL, []),
        ({"params": MODEL}, MODEL, [Rename("params/(.*)", r"\1")]),
        (MODEL, {"img": {"net": MODEL}}, [Rename("(.*)", r"img/net/\1")]),
        ({"a": MODEL}, {"b": MODEL}, [Rename("a/(.*)", r"b/\1")]),
        (
            {"params": MODEL, "opt_state": {"mu": filled(blocks(3), 1)}},
            MODEL,
            [Drop("opt_state/.*"), Rename("params/(.*)", r"\1")],
        ),
        (shifted(MODEL), MODEL, [Map("block_{i:1..3}/{*}", "block_{i:0..2}/{*}")]),
        (MODEL, shifted(MODEL), [Map("block_{i:0..2}/{*}", "block_{i:1..3}/{*}")]),
        (MODEL, stacked(MODEL, 0), [Map("block_{i}/{*}", "blocks/{*}")]),
        (stacked(MODEL, 0), MODEL, [Map("blocks/{*}", "block_{i}/{*}")]),
        (MODEL, stacked(MODEL, 1), [Map("block_{i}/{*}", "blocks/{*}", "a ... -> a i ...")]),
        (stacked(MODEL, 1), MODEL, [Map("blocks/{*}", "block_{i}/{*}", "a i ... -> a ...")]),
    ],
)
def test_common_differences_get_the_exact_fix(stored, expected, rules):
    suggestion, result = applied(stored, jax.tree.map(np.zeros_like, expected))
    assert (suggestion.rules, suggestion.unsure, suggestion.unmatched) == (rules, [], [])
    assert_bits(result, expected)


def test_the_error_names_the_cause_and_carries_the_rule():
    with pytest.raises(pt.MismatchError, match=r"scanned \(stacked on axis 1\)(.|\n)*Map\("):
        pt.merge_params(MODEL, stacked(MODEL, 1))
    stored, model = (
        filled({f"LayerNorm_{i}/{x}": (4,) for i in (0, n) for x in ("scale", "bias")})
        for n in (2, 1)
    )
    with pytest.raises(pt.MismatchError) as error:
        pt.merge_params(stored, model)
    assert error.value.plan.suggestion.rules == [Rename("LayerNorm_2/(.*)", r"LayerNorm_1/\1")]


def test_leftovers_are_dropped_in_plain_sight():
    stored = filled(blocks(3) | {f"block_{i}/mlp/up/lora_a": (8, 2) for i in range(3)})
    suggestion, _ = applied(stored, MODEL)
    assert suggestion.rules == [Drop(".*/lora_a")] and len(suggestion.dropped) == 3
    assert "The rules drop 3 stored leaves: block_{0..2}/mlp/up/lora_a" in str(suggestion)


def test_the_error_adds_to_the_rules_that_were_given():
    with pytest.raises(pt.MismatchError) as error:
        pt.merge_params(
            filled(blocks(3, norm="norm", block="h{}")),
            MODEL,
            rules=[Rename(r"h(\d.*)", r"block_\1")],
        )
    assert error.value.plan.suggestion.rules == [Rename(r"block_(\d+)/norm(.*)", r"block_\1/ln\2")]


def linear(name, inputs, outputs, turned=True):
    if "." in name:
        return {
            f"{name}weight": (outputs, inputs) if turned else (inputs, outputs),
            f"{name}bias": (outputs,),
        }
    return {f"{name}kernel": (inputs, outputs), f"{name}bias": (outputs,)}


@pytest.mark.parametrize("turned", [True, False])
def test_a_square_matrix_takes_its_layout_from_its_relatives(turned):
    stored = flat(filled(linear("up.", 4, 8, turned) | linear("query.", 4, 4)))
    suggestion, result = applied(stored, filled(linear("up/", 4, 8) | linear("query/", 4, 4)))
    weight = stored["query.weight"]
    assert_bits(result["query/kernel"], weight.T if turned else weight)
    assert not suggestion.unsure


@pytest.mark.parametrize(
    ("stored", "model", "unsure"),
    [
        (linear("q.", 4, 4), linear("q/", 4, 4), "q/kernel"),
        (
            {"a/kernel": (2, 3), "b/kernel": (2, 3)},
            {"x/kernel": (2, 3), "y/kernel": (2, 3)},
            "x/kernel",
        ),
        ({"w": (1,), "pooler/kernel": (4, 4)}, {"w": (1,), "probe/kernel": (4, 4)}, "probe/kernel"),
        ({"student/l/w": (2,), "teacher/l/w": (2,)}, {"l/w": (2,)}, "l/w"),
        (
            {"conv.weight": (4, 1, 3, 3)} | linear("fc1.", 100, 7),
            {"conv/kernel": (3, 3, 1, 4)} | linear("fc1/", 100, 7),
            "fc1/kernel",
        ),
        ({"deconv.weight": (4, 4, 2, 2)}, {"deconv/kernel": (2, 2, 4, 4)}, "deconv/kernel"),
        (
            linear("attn.query_key_value.", 4, 12),
            {
                f"attn/{x}/{y}": s
                for x in "qkv"
                for y, s in (("kernel", (4, 2, 2)), ("bias", (2, 2)))
            },
            "attn/q/kernel",
        ),
        (
            {"w": (1,), "embed/embedding": (5, 4)},
            {"w": (1,), "embed/embedding": (7, 4)},
            "embed/embedding",
        ),
    ],
)
def test_a_guess_that_the_evidence_does_not_settle_is_marked(stored, model, unsure):
    assert unsure in applied(filled(stored), filled(model))[0].unsure


WORDS = [
    "block_0",
    "block_1",
    "block_2",
    "blocks",
    "q",
    "k",
    "v",
    "qkv",
    "ln1",
    "ln2",
    "params",
    "value",
    "pos",
    "a+b",
    "{x}",
]
LEAVES = ["weight", "kernel", "bias", "scale", "embedding", "lora"]
SHAPES = [
    (),
    (2,),
    (6,),
    (2, 2),
    (2, 6),
    (6, 2),
    (3, 2),
    (2, 3, 2),
    (1, 5, 2),
    (1, 10, 2),
    (2, 2, 1, 1),
]
names = st.builds(
    lambda joint, words, leaf: joint.join([*words, leaf]),
    st.sampled_from("/."),
    st.lists(st.sampled_from(WORDS), max_size=3),
    st.sampled_from(LEAVES),
)
sides = st.dictionaries(names, st.sampled_from(SHAPES), max_size=12)


@given(sides, sides)
def test_a_suggestion_always_merges(stored, model):
    stored, model = (
        {n: np.ones(s) for n, s in side.items()} | {"anchor": np.ones(7)}
        for side in (stored, model)
    )
    suggestion = pt.suggest_rules(stored, model)
    plan = pt.plan_merge(stored, model, suggestion.dont_load, rules=suggestion.rules)
    assert plan.ok, plan
    assert (plan.kept, plan.dropped) == (suggestion.unmatched, suggestion.dropped)
    first = pt.plan_merge(stored, model)
    assert first.ok or (first.suggestion is not None and len(str(first).splitlines()) < 30)
