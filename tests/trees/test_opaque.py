"""Whatever tree goes in, each of its arrays is in the result or is named in an error."""

import collections
import dataclasses
import functools
import logging
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paramtree as pt
from tests.support import assert_bits, normal, watched


@dataclasses.dataclass
class Plain:
    inside: object


@dataclasses.dataclass(slots=True)
class Slotted:
    inside: object


class Layer(Plain):
    def __call__(self, x):
        return x


Pair = collections.namedtuple("Pair", ["first", "second"])
UNDERSTOOD = [
    lambda x: {"k": x},
    lambda x: [x],
    lambda x: Pair(x, None),
    lambda x: collections.OrderedDict(k=x),
]
OPAQUE = [
    Plain,
    Slotted,
    Layer,
    lambda x: collections.deque([x]),
    lambda x: collections.UserDict(k=x),
    lambda x: types.MappingProxyType({"k": x}),
    lambda x: types.SimpleNamespace(k=x),
    lambda x: functools.partial(print, end=x),
    lambda x: {"k": x}.values(),
    lambda x: (item for item in [x]),
    lambda x: iter([x]),
    lambda x: filter(id, [x]),
    lambda x: zip("k", [x], strict=True),
]
ENDS = [np.ones(3), np.ones(()), watched({"w": np.ones(2)}), jax.ShapeDtypeStruct((2,), "f4")]


@given(st.lists(st.sampled_from(UNDERSTOOD + OPAQUE), max_size=3), st.sampled_from(ENDS))
def test_an_array_is_counted_or_named(wrappers, end):
    held = functools.reduce(lambda inner, wrap: wrap(inner), wrappers, end)
    tree = {"other": np.ones(1), "held": held}
    if set(wrappers) <= set(UNDERSTOOD):
        assert len(pt.overview(tree).leaves) == 2
    else:
        with pytest.raises(pt.UsageError, match=r"'held.* holds arrays"):
            pt.overview(tree)


def test_what_holds_no_weights_is_let_through():
    mesh = jax.make_mesh((4,), ("x",))
    others = [jax.nn.relu, jax.jit(abs), np.tanh, np, Plain, Plain(np.float32(1)), Path("a"), mesh]
    others += [np.random.default_rng(0), logging.getLogger("x"), functools.partial(max, 1)]
    others += [iter([1, 2]), sys.stderr]
    assert pt.count_params({"w": np.ones(3), "others": others}) == 3


def test_an_open_checkpoint_is_a_subtree(tmp_path):
    a, b = {"l": [normal(4), normal(2)]}, {"l": [normal(4, seed=1), normal(2)]}
    pt.save(tmp_path / "a", a), pt.save(tmp_path / "b.npz", b)
    with pt.open_checkpoint(tmp_path / "a") as x, pt.open_checkpoint(tmp_path / "b.npz") as y:
        assert pt.diff({"p": x, "step": 0}, {"p": y, "step": 0}).counts["changed"] == 1
        pt.save(tmp_path / "state", {"p": x, "step": 0})
        model = jax.tree.map(np.zeros_like, {"img": a, "txt": b})
        assert_bits(pt.merge_params({"img": x, "txt": y}, model), {"img": a, "txt": b})
        assert_bits(pt.merge_params({"img": x}, None), {"img": a})
        assert_bits(pt.merge_params({"txt": y}, {"img": x, "txt": y}, "img/.*")["img"], a)
        assert_bits(pt.tree_map_with_names(lambda _, leaf: leaf.read(), {"p": x}), {"p": a})
    assert_bits(pt.load(tmp_path / "state")["p"], a)


@pytest.mark.parametrize("paths", [["a.npz", "b.npz"], (Path("a"), Path("b")), {"x": "a.npz"}])
def test_paths_in_a_container_are_told_what_to_pass(paths):
    with pytest.raises(pt.UsageError, match=r"overlay\(a, b\)"):
        pt.merge_params(paths, {"w": np.ones(1)})


def test_a_tree_that_holds_itself_is_refused():
    tree = {"w": np.ones(1)}
    tree["again"] = tree
    with pytest.raises(pt.UsageError, match="holds itself"):
        pt.overview(tree)


def test_an_open_npz_inside_a_tree_is_named(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(2))
    with np.load(tmp_path / "a.npz") as file, pytest.raises(pt.UsageError, match="'a' is a Npz"):
        pt.overview({"a": file})


def test_a_typed_key_stays_one_through_rules_without_a_model():
    key = jax.random.key(1, impl="rbg")
    tree = pt.merge_params({"a": key, "w": np.ones(2)}, None, rules=[pt.Rename("a", "rng/b")])
    assert tree["rng"]["b"].dtype == key.dtype and tree["rng"]["b"] == key
