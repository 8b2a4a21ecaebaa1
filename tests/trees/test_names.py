import collections

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from hypothesis import given

import paramtree as pt
from tests.support import flat, trees

Pair = collections.namedtuple("Pair", ["left", "right"])
W = np.ones(2)


def haiku_params():
    return hk.transform(lambda x: hk.nets.MLP([2])(x)).init(jax.random.key(0), W)


KINDS = {
    "dict": (lambda: {"b": {"w": W}, "a": W}, ["a", "b/w"]),
    "ordered": (lambda: collections.OrderedDict(b=W, a=W), ["b", "a"]),
    "frozen": (lambda: FrozenDict({"a": {"w": W}}), ["a/w"]),
    "sequences": (lambda: [W, (W, None, W)], ["0", "1/0", "1/2"]),
    "named tuple": (lambda: Pair(W, {3: W}), ["left", "right/3"]),
    "optax": (lambda: optax.adam(1.0).init({"w": W}), ["0/count", "0/mu/w", "0/nu/w"]),
    "train state": (
        lambda: TrainState.create(apply_fn=abs, params={"w": W}, tx=optax.sgd(1.0, 0.9)),
        ["step", "params/w", "opt_state/0/trace/w"],
    ),
    "partitioned": (lambda: {"w": nn.Partitioned(W, ("x",))}, ["w"]),
    "nnx module": (lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0)), ["bias", "kernel"]),
    "nnx state": (lambda: nnx.State({"l": {0: {"value": nnx.Param(W)}}}), ["l/0/value"]),
    "nnx flat state": (lambda: nnx.to_flat_state(nnx.State({"a": {"w": nnx.Param(W)}})), ["a/w"]),
    "equinox": (lambda: eqx.nn.Linear(2, 2, key=jax.random.key(0)), ["weight", "bias"]),
    "haiku": (haiku_params, ["mlp/~/linear_0/b", "mlp/~/linear_0/w"]),
    "abstract": (lambda: jax.eval_shape(lambda: {"w": jnp.ones(2)}), ["w"]),
    "empty": (lambda: {"a": {}, "b": None, "c": ()}, []),
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_pytree_has_names_and_a_treedef_that_rebuilds_it(kind):
    make, names = KINDS[kind]
    tree = make()
    named, treedef = pt.tree_flatten_with_names(tree)
    assert [name for name, _ in named] == names
    assert all(a is b for (_, a), b in zip(named, jax.tree.leaves(tree), strict=True))
    assert treedef == jax.tree.structure(tree)
    assert all(pt.tree_get(tree, name) is leaf for name, leaf in named)


@given(trees)
def test_flattening_agrees_with_jax_and_round_trips(tree):
    named, treedef = pt.tree_flatten_with_names(tree)
    paths = jax.tree.leaves_with_path(tree)
    assert [n for n, _ in named] == [
        jax.tree_util.keystr(p, simple=True, separator="/") for p, _ in paths
    ]
    assert list(flat(treedef.unflatten(leaf for _, leaf in named))) == [n for n, _ in named]
    assert flat(pt.tree_unflatten(named)).keys() == dict(named).keys()


@pytest.mark.parametrize(
    ("tree", "paths"),
    [({"a/b": 1, "a": {"b": 2}}, ["['a/b']", "['a']['b']"]), ({0: 1, "0": 2}, ["[0]", "['0']"])],
)
def test_two_leaves_with_one_name_are_an_error_with_both_paths(tree, paths):
    for call in (pt.tree_flatten_with_names, pt.overview):
        with pytest.raises(pt.ParamtreeError) as error:
            call(tree)
        assert all(path in str(error.value) for path in paths)


def test_maps_pass_names_and_keep_containers():
    tree = FrozenDict({"a": [1, 2]})
    mapped = pt.tree_map_with_names(lambda name, x, y: f"{name}:{x + y}", tree, {"a": [10, 20]})
    assert mapped == FrozenDict({"a": ["a/0:11", "a/1:22"]})
    with pytest.raises(ValueError, match="only one has 'a/1'"):
        pt.tree_map_with_names(lambda *_: 0, tree, {"a": [10]})


def test_the_first_whole_match_wins(caplog):
    tree = {"head": {"w": 1}, "header": 1, "w": 1}
    rules = [("head", 9), ("head/.*", 2), (".*w", 3)]
    mapped = pt.tree_map_with_regex(lambda x, k: x * k, tree, rules, not_f=str, name="lr")
    assert mapped == {"head": {"w": 2}, "header": "1", "w": 3}
    assert "lr: head/w matches head/.*" in caplog.text
    first, second = pt.make_mask_trees(tree, ["head/.*", ".*w"])
    assert (flat(first), flat(second)) == (
        {"head/w": True, "header": False, "w": False},
        {"head/w": False, "header": False, "w": True},
    )


def test_get_finds_subtrees_and_names_the_nearest():
    tree = haiku_params()
    assert pt.tree_get(tree, "") is tree
    assert pt.tree_get(tree, "mlp/~/linear_0") is tree["mlp/~/linear_0"]
    assert list(pt.tree_get(tree, "mlp")) == ["~/linear_0"]
    with pytest.raises(KeyError, match="nearest names are 'mlp/~/linear_0'"):
        pt.tree_get(tree, "mlp/~/linaer_0")


def test_replace_chains_renames_and_removes_by_the_original_name():
    tree = {"a": {"b": 2, "c": 3}, "c": 4}
    replacements = {"a/b": "a/b/x", ".*c": "C", "C": "D", ".*/c": None}
    assert pt.tree_replace(tree, replacements) == {"D": 4, "a": {"b": {"x": 2}}}
    with pytest.raises(ValueError, match="'c' would name two leaves"):
        pt.tree_replace(tree, {"a/c": "c"})


def test_filter_takes_masks_for_leaves_or_subtrees():
    tree = {"a": {"x": 1, "y": 2}, "b": {"z": 3}}
    assert pt.tree_filter(tree, {"a": {"x": np.False_, "y": True}, "b": False}) == {"a": {"y": 2}}
    with pytest.raises(ValueError, match="lacks 'b/z'"):
        pt.tree_filter(tree, {"a": True})


def test_compare_gives_lone_names_and_differing_forms():
    a, b = {"x": W, "y": W, "s": 1}, {"y": W.astype("f4"), "z": W, "s": 2}
    assert pt.tree_compare(a, b) == ({"x"}, {"z"}, {"y": [(W.dtype, (2,)), (np.float32, (2,))]})


@pytest.mark.parametrize(
    ("pattern", "fix"), [("*.bias", r"Write '\.\*'"), ("/head", "Write 'head'"), (3, "a regex")]
)
def test_a_bad_pattern_gives_its_fix(pattern, fix):
    with pytest.raises(pt.ParamtreeError, match=fix):
        pt.check_and_compile_patterns([pattern])


def test_arrays_that_jax_cannot_see_are_not_passed_over():
    holder = type("Holder", (), {})()
    holder.w = W
    with pytest.raises(ValueError, match="'inner' is a Holder that holds arrays"):
        pt.count_params({"inner": holder, "b": W})
    with pytest.raises(ValueError, match=r"Pass what its init\(\) returns"):
        pt.overview(nn.Dense(2))
