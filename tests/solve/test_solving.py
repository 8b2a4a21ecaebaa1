"""What `suggest_rules` promises with a reference. Both sides are JAX functions here."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import paramtree as pt
from paramtree._core.leaves.layouts import Layout
from paramtree._rules.writing.recipes import Joined, Picked, Recipe, Stored
from paramtree._solve.orders import without_picks
from paramtree._solve.solver import Solver
from tests.support import normal

X = normal(3, 5, 8)
LAYERS = ("q", "k", "v", "o", "up", "down")
STORED = {f"{name}.weight": normal(8, 8, seed=at) / 3 for at, name in enumerate(LAYERS)}
STORED |= {f"{name}.bias": normal(8, seed=10 + at) / 3 for at, name in enumerate(LAYERS)}
STORED |= {"norm.weight": 1 + normal(8, seed=20) / 3}
RIGHT = {name.replace(".", "/"): array.T for name, array in STORED.items()}
RIGHT = {
    name.replace("weight", "scale" if "norm" in name else "kernel"): x for name, x in RIGHT.items()
}
NONSENSE = {name: f"p{at * 5 % 13}" for at, name in enumerate(RIGHT)}


def block(dense, scale, x, mistake=None):
    q, k, v = (dense(name, x) for name in "qkv")
    scores = q @ k.mT * (2 if mistake == "scores" else 1) + (x @ x.mT if mistake == "scores" else 0)
    attended = dense("o", jax.nn.softmax(scores) @ (k if mistake == "values" else v))
    x = x - attended if mistake == "residual" else x + attended
    h = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale
    activation = jnp.sin if mistake == "activation" else jax.nn.relu
    return x + dense("down", activation(dense("up", h)))


def reference(x):
    def dense(name, x):
        return x @ jnp.asarray(STORED[f"{name}.weight"]).T + STORED[f"{name}.bias"]

    return block(dense, STORED["norm.weight"], x)


def port(mistake=None, names=None):
    """Returns an abstract tree and the function that runs it. `names` renames its leaves."""
    names = names or {name: name for name in RIGHT}

    def apply(tree, x):
        def dense(name, x):
            return x @ tree[names[f"{name}/kernel"]] + tree[names[f"{name}/bias"]]

        return block(dense, tree[names["norm/scale"]], x, mistake)

    return {names[n]: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in RIGHT.items()}, apply


def solve(tree, apply, x=X, stored=STORED, reference=reference, **options):
    return pt.suggest_rules(stored, tree, reference=reference, inputs=(x,), apply=apply, **options)


def wrong_leaves(draft, names=None):
    tree = draft.load()
    return [n for n, x in RIGHT.items() if not np.array_equal(tree[names[n] if names else n], x)]


@pytest.mark.parametrize("names", [None, NONSENSE], ids=["named", "nonsense"])
@pytest.mark.parametrize("mistake", [None, "scores", "values", "residual", "activation"])
def test_the_weights_are_right_despite_a_mistake_which_is_then_the_only_fault(mistake, names):
    draft = solve(*port(mistake, names))
    assert wrong_leaves(draft, names) == [], draft
    assert len(draft.verification.faults) == bool(mistake), draft
    assert bool(draft.unsure) == bool(mistake), draft


def test_only_the_weights_next_to_a_mistake_are_unsure():
    assert solve(*port("residual")).unsure == ["norm/scale", "o/kernel"]


def test_names_that_mislead_yield_to_the_run():
    names = {name: name for name in RIGHT}
    for key in ("kernel", "bias"):
        names |= {f"q/{key}": f"up/{key}", f"up/{key}": f"q/{key}"}
    draft = solve(*port("activation", names))
    assert wrong_leaves(draft, names) == [], draft


def test_a_run_that_shows_nothing_clears_no_doubt():
    stored = {"a.weight": normal(8, 8), "b.weight": normal(8, 8, seed=1)}
    tree = {"kiwi": np.zeros((8, 8), "f4"), "date": np.zeros((8, 8), "f4")}

    def theirs(x):
        return jnp.tanh(x @ stored["a.weight"].T) @ stored["b.weight"].T

    def apply(tree, x):
        return jnp.tanh(x @ tree["kiwi"]) @ tree["date"]

    draft = solve(tree, apply, 0 * X, stored, theirs)
    assert (draft.verification.verdict, draft.unsure) == ("inconclusive", ["date", "kiwi"])
    assert solve(tree, apply, X, stored, theirs).unsure == []


def test_ctrl_c_gives_the_draft_so_far(monkeypatch):
    solve_layer = Solver._solve

    def interrupted(self, layer):
        if len(self.layers) == 5:
            raise KeyboardInterrupt
        solve_layer(self, layer)

    monkeypatch.setattr(Solver, "_solve", interrupted)
    draft = solve(*port(names=NONSENSE))
    assert draft.verification is None and "interrupted" in draft.causes[0]
    tree = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), port(names=NONSENSE)[0])
    tree = pt.merge_params(STORED, tree, draft.dont_load, rules=draft.rules)
    for name in ("q/kernel", "o/bias", "norm/scale"):
        np.testing.assert_array_equal(tree[NONSENSE[name]], RIGHT[name])
        assert NONSENSE[name] in draft.unsure


def test_load_gives_the_models_dtypes_and_an_unused_weight_is_not_vouched_for():
    tree, apply = port(names=NONSENSE)
    tree = {name: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16) for name, x in tree.items()}
    draft = solve(tree | {"spare": jax.ShapeDtypeStruct((8, 8), jnp.bfloat16)}, apply)
    loaded = draft.load()
    assert draft.verification.ok and (draft.unsure, draft.unmatched) == ([], ["spare"]), draft
    for name, array in RIGHT.items():
        np.testing.assert_array_equal(loaded[NONSENSE[name]], array.astype(jnp.bfloat16))


def test_copies_of_a_tied_table_do_not_hide_the_next_layer():
    table, ids = normal(48, 4), np.arange(12).reshape(3, 4)
    stored = {f"copy{at}": table for at in range(4)} | {
        "a": normal(4, 4),
        "b": normal(4, 4, seed=1),
    }

    def model(table, a, b, ids):
        return jnp.tanh(jnp.asarray(table)[ids] @ a) + jnp.tanh(jnp.asarray(table)[ids + 9] @ b)

    def apply(tree, ids):
        return model(tree["fig"], tree["yew"].T, tree["elm"].T, ids)

    def theirs(ids):
        return model(table, stored["a"], stored["b"], ids)

    tree = {"fig": 0 * table, "yew": np.zeros((4, 4), "f4"), "elm": np.zeros((4, 4), "f4")}
    np.testing.assert_array_equal(
        solve(tree, apply, ids, stored, theirs).load()["elm"], stored["b"].T
    )


def test_a_draft_from_names_loads_too():
    draft = pt.suggest_rules(STORED, port()[0])
    assert wrong_leaves(draft) == [] and draft.verification is None


def test_a_branch_that_only_the_right_weights_take():
    stored = {"a": np.abs(normal(8, 6)), "b": normal(6, 6), "c": normal(6, 6, seed=1)}

    def model(a, b, c, x):
        h = x @ a
        return jax.lax.cond(h.min() > 0, lambda: jnp.tanh(h / 9) @ b, lambda: h @ c)

    def apply(tree, x):
        return model(jnp.concatenate([tree["kiwi"], tree["fig"]]), tree["yew"], tree["elm"], x)

    tree = {"kiwi": (4, 6), "fig": (4, 6), "yew": (6, 6), "elm": (6, 6)}
    tree = {name: np.zeros(shape, "f4") for name, shape in tree.items()}
    draft = solve(tree, apply, np.abs(X), stored, lambda x: model(*stored.values(), x))
    assert draft.verification.ok, draft
    np.testing.assert_array_equal(draft.load()["yew"], stored["b"])
    assert "elm" in [*draft.unsure, *draft.unmatched]


@pytest.mark.parametrize("scale, offset", [(0.37, 0), (2, 0.5)])
def test_a_scale_and_an_offset_are_fitted(scale, offset):
    stored = {"w": normal(8)}
    draft = solve(
        {"kiwi": np.zeros(8, "f4")},
        lambda tree, x: x * tree["kiwi"],
        stored=stored,
        reference=lambda x: x * (jnp.asarray(stored["w"]) * scale + offset),
    )
    assert draft.rules == [pt.Map("w", "kiwi", scale=scale, offset=offset)]
    assert "scale weights" in str(draft)


@pytest.mark.parametrize("order", [np.arange(8).reshape(2, 4).T.ravel(), [3, 0, 7, 1, 6, 2, 5, 4]])
def test_the_order_of_the_inputs_is_read_from_the_data(order):
    stored = {"w": normal(8, 4)}
    draft = solve(
        {"kiwi": np.zeros((8, 4), "f4")},
        lambda tree, x: x[..., np.array(order)] @ tree["kiwi"],
        stored=stored,
        reference=lambda x: x @ stored["w"],
    )
    np.testing.assert_array_equal(draft.load()["kiwi"], stored["w"][order])


TWO = {"b.weight": normal(8, 8), "a.weight": normal(8, 8, seed=1)}


def two_layers(x, gain=1):
    return jnp.tanh(gain * x @ TWO["b.weight"].T) @ TWO["a.weight"].T


def test_a_method_and_keyword_arguments():
    class Port(nn.Module):
        @nn.compact
        def encode(self, x, *, factor):
            h = jnp.tanh(nn.Dense(8, False)(factor * x))
            return nn.Dense(8, False)(h)

    tree = jax.eval_shape(lambda: Port().init(jax.random.key(0), X, factor=2, method="encode"))
    options = {"method": "encode", "kwargs": {"factor": 2}, "reference_kwargs": {"gain": 2}}
    draft = solve(tree, Port().apply, X, TWO, two_layers, **options)
    assert draft.verification.ok and set(draft.rules) == {
        pt.Linear("b", "params/Dense_0"),
        pt.Linear("a", "params/Dense_1"),
    }


def test_ignore_and_padding_reach_the_verification():
    real = np.arange(5) < np.array([[5], [3], [4]])

    def apply(tree, x):
        y = jnp.tanh(x @ tree["kiwi"]) @ tree["date"]
        return {"y": y * real[..., None], "extra": x + 1}

    tree = {"kiwi": np.zeros((8, 8), "f4"), "date": np.zeros((8, 8), "f4")}
    draft = solve(tree, apply, X, TWO, lambda x: {"y": two_layers(x)}, ignore="extra", padding=real)
    assert draft.verification.ok and not draft.unsure, draft


def test_a_table_of_positions_that_loses_its_class_token():
    stored = TWO | {"pos_embed": normal(1, 5, 8, seed=3)}
    tree = {"pos_embed": np.zeros((1, 4, 8), "f4")}
    tree |= {"kiwi": np.zeros((8, 8), "f4"), "date": np.zeros((8, 8), "f4")}

    def theirs(x):
        return two_layers(x + jnp.asarray(stored["pos_embed"])[:, 1:])

    def apply(tree, x):
        return jnp.tanh((x + tree["pos_embed"]) @ tree["kiwi"]) @ tree["date"]

    draft = solve(tree, apply, X[:, :4], stored, theirs)
    assert draft.verification.ok and not draft.unsure, draft
    np.testing.assert_array_equal(draft.load()["pos_embed"], stored["pos_embed"][:, 1:])


@pytest.mark.parametrize(
    "positions, expected",
    [((4, 5, 0, 1, 2, 3), [3, 11, 0, 1, 10, 2]), (range(2), [0, 1]), (range(4, 6), [3, 11])],
)
def test_restating_a_pick_of_interleaved_parts_keeps_its_values(positions, expected):
    stored = {"a": np.arange(4), "b": np.array([10, 11])}
    source = Picked(Joined((Stored("a", (4,)), Stored("b", (2,))), 0, groups=2), 0, positions)
    recipe = without_picks(Recipe((source,), Layout.reshaping(source.shape)))
    assert recipe.array(stored.get).tolist() == expected


class Nnx(nnx.Module):
    def __init__(self):
        self.kiwi, self.date = (nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(0)) for _ in "ab")

    def __call__(self, x):
        return self.kiwi(jnp.tanh(self.date(x)))


def equinox_port():
    first, second = (eqx.nn.Linear(8, 8, False, key=jax.random.key(0)) for _ in "ab")
    model = eqx.nn.Sequential([first, eqx.nn.Lambda(jnp.tanh), second])
    return model, lambda model, x: jax.vmap(jax.vmap(model))(x)


def haiku_port():
    model = hk.transform(lambda x: hk.nets.MLP([8, 8], with_bias=False, activation=jnp.tanh)(x))
    return model.init(jax.random.key(0), X), lambda params, x: model.apply(params, None, x)


@pytest.mark.parametrize("make", [lambda: (nnx.eval_shape(Nnx), None), equinox_port, haiku_port])
def test_modules_of_each_library_and_a_recording(make, tmp_path):
    pt.save(tmp_path / "run.npz", pt.record(two_layers, X))
    tree, apply = make()
    draft = solve(tree, apply, X, TWO, tmp_path / "run.npz")
    assert draft.to_dict()["verification"]["ok"] and not draft.unsure
    output = apply(draft.load(), X) if apply else draft.load()(X)
    np.testing.assert_allclose(output, two_layers(X), atol=1e-5)


def test_a_tree_that_cannot_be_called_asks_for_apply():
    with pytest.raises(pt.UsageError, match=r"apply=model\.apply"):
        pt.suggest_rules({"w": normal(2)}, {"w": normal(2)}, reference=abs, inputs=(normal(2),))


@pytest.mark.parametrize(
    "option", [{"method": "encode"}, {"ignore": "cache"}, {"kwargs": {}}, {"inputs": normal(2)}]
)
def test_arguments_for_running_need_a_reference(option):
    with pytest.raises(pt.UsageError, match="Pass reference= too"):
        pt.suggest_rules(STORED, RIGHT, **option)
