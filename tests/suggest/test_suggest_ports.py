"""Trees as different authors name them. Expected sources and layouts are written by hand."""

import jax
import numpy as np
import pytest

import paramtree as pt
from paramtree import Drop, Linear, Map, Norm, Rename
from tests.suggest.test_suggest import applied
from tests.support import assert_bits, filled, flat


def layers(suffix, shapes):
    return {name + suffix: shape for name, shape in shapes.items()}


def weights(shapes):
    return layers(".weight", shapes)


def kernels(shapes):
    return layers("/kernel", shapes)


def repeated(shapes, numbers=range(3)):
    return {name.format(i): shape for i in numbers for name, shape in shapes.items()}


def abstract(shapes):
    return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}


def test_a_sequential_gets_one_rule_for_each_kind_of_layer():
    stored = weights(repeated({"{}": (4, 6)}, (0, 3, 6)) | repeated({"{}": (4,)}, (1, 4, 7)))
    model = repeated({"Dense_{}/kernel": (6, 4), "LayerNorm_{}/scale": (4,)})
    suggestion, _ = applied(filled(stored), filled(model))
    assert not suggestion.unsure
    assert suggestion.rules == [
        Linear("{i:0,3,6}", "Dense_{i:0..2}"),
        Norm("{i:1,4,7}", "LayerNorm_{i:0..2}"),
    ]


def test_names_that_differ_only_in_punctuation_are_sure():
    shapes = {"a.dense": (4, 6), "b.dense": (4, 6)}
    model = kernels({"a/dense": (6, 4), "b/dense": (6, 4)})
    suggestion, _ = applied(filled(weights(shapes)), filled(model))
    assert (suggestion.unsure, suggestion.unmatched) == ([], [])


def test_sibling_maps_share_a_rule():
    stored = repeated(weights({"h.{}.attn.q": (4, 6), "h.{}.attn.k": (4, 6)}))
    model = repeated({"h_{}/attn/query/w": (6, 4), "h_{}/attn/key/w": (6, 4)})
    assert applied(filled(stored), filled(model))[0].rules == [
        Map("h.{i}.attn.{w:q,k}.weight", "h_{i}/attn/{w:query,key}/w", "o n -> n o")
    ]


def test_a_wrapper_is_found_around_renumbered_layers_and_their_statistics():
    layer = {"params/bn_{}/scale": (4,), "params/c_{}/w": (4, 2), "batch_stats/bn_{}/mean": (4,)}
    stored = flat(filled({f"net/{n}": s for n, s in repeated(layer, (3, 5, 7)).items()}))
    suggestion, result = applied(stored, filled(repeated(layer), 1))
    assert (suggestion.unsure, suggestion.unmatched) == ([], [])
    assert_bits(result["batch_stats/bn_1/mean"], stored["net/batch_stats/bn_5/mean"])


def test_the_parameters_are_preferred_to_their_moving_average():
    suggestion, _ = applied(filled({"ema/l/w": (2,), "params/l/w": (2,)}), filled({"l/w": (2,)}))
    assert suggestion.rules == [Drop("ema/.*"), Rename("params/(.*)", r"\1")]


@pytest.mark.parametrize(("ours", "theirs"), [(".weight", "/weight"), (".weight", "")])
def test_a_square_matrix_follows_its_relatives_under_any_name(ours, theirs):
    stored = flat(filled(layers(ours, {"up": (8, 4), "query": (4, 4)})))
    suggestion, result = applied(stored, filled(layers(theirs, {"up": (4, 8), "query": (4, 4)})))
    assert_bits(result[f"query{theirs}"], stored["query.weight"].T)
    assert f"query{theirs}" in suggestion.unsure


def test_numbers_do_not_pair_an_up_projection_with_a_down_projection():
    stored = flat(filled(repeated(weights({"l.{}.fc1": (8, 4), "l.{}.fc2": (4, 8)}))))
    model = repeated(kernels({"l_{}/Dense_0": (8, 4), "l_{}/Dense_1": (4, 8)}))
    suggestion, result = applied(stored, filled(model))
    assert_bits(result["l_1/Dense_0/kernel"], stored["l.1.fc2.weight"].T)
    assert "l_1/Dense_0/kernel" in suggestion.unsure


SQUARE = (4, 4)


@pytest.mark.parametrize(
    ("stored", "model", "unsure"),
    [
        pytest.param(
            weights({"q": SQUARE, "up": (8, 4)}),
            weights({"q": SQUARE, "up": (4, 8)}),
            "q.weight",
            id="a square namesake among transposed layers",
        ),
        pytest.param(weights({"query": SQUARE}), {"wq": SQUARE}, "wq", id="a bare square array"),
        pytest.param(
            weights({"fc1": (4, 6), "fc2": (4, 6), "out": (4, 6)}),
            layers("/w", {"linear": (6, 4), "linear_1": (6, 4), "linear_2": (6, 4)}),
            "linear_1/w",
            id="a first layer without a number",
        ),
        pytest.param(
            repeated({"l_{}/w": SQUARE}, (0, 2, 4)),
            repeated({"l_{}/w": SQUARE}, range(4)),
            "l_2/w",
            id="gaps and another depth",
        ),
        pytest.param(
            kernels({"Dense_0": SQUARE, "Dense_1": SQUARE}),
            kernels({"Dense_0": (9, 4), "Dense_1": SQUARE, "Dense_2": SQUARE}),
            "Dense_1/kernel",
            id="a new first layer",
        ),
        pytest.param(
            repeated(kernels({"b_{}/adapter": SQUARE})),
            repeated(kernels({"b_{}/router": SQUARE})),
            "b_0/router/kernel",
            id="another layer of the same shape in each block",
        ),
        pytest.param(
            kernels({f"s_{i}/b_{j}/c": (6, 4) for i, j in ("00", "10", "11", "12")}),
            weights({f"s.{i}.b.{j}.c": (4, 6) for i, j in ("00", "01", "10", "11")}),
            "s.0.b.1.c.weight",
            id="stages of other depths",
        ),
        pytest.param(
            weights({"attn.qkv": (24, 8)}),
            kernels({"attn/qkv": (8, 2, 12)}),
            "attn/qkv/kernel",
            id="a fused layer split by head",
        ),
        pytest.param(
            weights({"mlp.gate_up": (12, 4)}),
            kernels({"mlp/gate_up": (4, 6, 2)}),
            "mlp/gate_up/kernel",
            id="a split that is not into heads",
        ),
        pytest.param(
            weights({"conv": (4, 1, 3, 3), "enc": (5, 36), "dec": (36, 5)}),
            kernels({"conv": (3, 3, 1, 4), "enc": (36, 5), "dec": (5, 36)}),
            "enc/kernel dec/kernel",
            id="an autoencoder's feature maps",
        ),
        pytest.param(
            kernels({"main": (4, 4, 8, 8)}),
            weights({"main": (8, 8, 4, 4)}),
            "main.weight",
            id="a convolution that may be transposed",
        ),
        pytest.param(
            {"encoder/l/w": (2,)}, {"decoder/l/w": (2,)}, "decoder/l/w", id="another part"
        ),
    ],
)
def test_a_fit_that_may_be_wrong_is_marked(stored, model, unsure):
    assert set(unsure.split()) <= set(applied(filled(stored), filled(model))[0].unsure)


def test_no_drop_leaves_another_with_nothing_to_match():
    model = repeated({"l_{}/w": (2,)})
    stored = model | repeated({"l_{}/mean": (2,), "l_{}/stats/mean": (2,)})
    assert len(applied(filled(stored), filled(model))[0].dropped) == 6


def test_wholly_different_trees_do_not_get_a_rule_for_each_leaf():
    names = [a + b for a in "abcdefgh" for b in "abcdefgh"]
    stored, model = ({x + name: (n,) for name in names} for x, n in (("x", 2), ("y", 3)))
    suggestion = pt.suggest_rules(abstract(stored), abstract(model))
    assert (suggestion.rules, suggestion.dont_load) == ([Drop(".*")], [".*"])
