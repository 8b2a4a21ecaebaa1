import dataclasses
import functools
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import paramtree as pt
from tests.models.costs import NnxStack, f32

X, KEY = f32(8, 16), jax.random.key(0)
UP, DOWN = 8 * 16 * 32, 8 * 32 * 4


class Linen(nn.Module):
    def setup(self):
        self.up, self.down = nn.Dense(32), nn.Dense(4)
        self.norm, self.drop = nn.BatchNorm(), nn.Dropout(0.5)

    def encode(self, x):
        return self.up(x)

    def __call__(self, x, train=False):
        x = self.norm(self.encode(x), use_running_average=not train)
        return self.down(self.drop(x, deterministic=not train))


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.up, self.down = nnx.Linear(16, 32, rngs=rngs), nnx.Linear(32, 4, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def encode(self, x):
        return self.up(x)

    def __call__(self, x, train=False):
        x = self.norm(self.encode(x), use_running_average=not train)
        return self.down(self.drop(x, deterministic=not train))


class Equinox(eqx.Module):
    up: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout
    down: eqx.nn.Linear

    def __init__(self):
        self.up, self.down = eqx.nn.Linear(16, 32, key=KEY), eqx.nn.Linear(32, 4, key=KEY)
        self.norm, self.drop = eqx.nn.BatchNorm(32, "batch", mode="ema"), eqx.nn.Dropout(0.5)

    def encode(self, x):
        return jax.vmap(self.up)(x)

    def __call__(self, x, state, *, key, train=False):
        norm = jax.vmap(self.norm, (0, None), (0, None), axis_name="batch")
        x, state = norm(self.encode(x), state)
        return jax.vmap(self.down)(self.drop(x, key=key, inference=not train)), state


def haiku_model(x, train=False):
    x = hk.BatchNorm(True, True, 0.9, name="norm")(hk.Linear(32, name="up")(x), train)
    return hk.Linear(4, name="down")(hk.dropout(hk.next_rng_key(), 0.5, x))


MODELS = {
    "linen": Linen,
    "nnx": Nnx,
    "abstract nnx": lambda: nnx.eval_shape(Nnx),
    "equinox": Equinox,
    "abstract equinox": lambda: eqx.filter_eval_shape(Equinox),
    "haiku": lambda: hk.transform_with_state(haiku_model),
}


@pytest.mark.parametrize("framework", MODELS)
def test_each_framework_gives_the_same_rows_in_training(framework):
    summary = pt.summarize(MODELS[framework](), X, kwargs={"train": True})
    rows = [
        (m.params, m.macs, m.backward_macs, m.calls)
        for m in map(summary.__getitem__, ["up", "norm", "down"])
    ]
    assert rows == [(17 * 32, UP, UP, 1), (64, 0, 0, 1), (33 * 4, DOWN, 2 * DOWN, 1)]
    assert summary.total.params == 17 * 32 + 64 + 33 * 4
    assert summary.total.state == summary["norm"].state >= 64
    assert summary.to_dict()["modules"][0]["outputs"] == [{"shape": [8, 4], "dtype": "float32"}]
    assert (summary.complete, summary.notes) == (True, ())


@pytest.mark.parametrize("model", [Linen, Nnx, Equinox])
def test_another_method_can_be_run(model):
    for method in "encode", model.encode, model().encode, lambda module, x: module.encode(x):
        summary = pt.summarize(model(), X, method=method)
        assert (summary.total.macs, summary["up"].macs) == (UP, UP)


@pytest.mark.parametrize("model", [Nnx, Equinox])
def test_a_bound_method_stands_for_its_module(model):
    summary = pt.summarize(model().encode, X)
    assert (summary["up"].macs, summary["up"].params) == (UP, 17 * 32)


def test_an_nnx_model_is_left_as_it_was():
    model = Nnx()
    before = jax.tree.leaves(model)
    pt.summarize(model, X, True)
    assert all(a is b for a, b in zip(before, jax.tree.leaves(model), strict=True))
    assert (type(model), type(model.up)) == (Nnx, nnx.Linear)


def test_nothing_is_compiled_and_the_users_functions_stay_cached():
    traces, events = [], []
    step = jax.jit(lambda x: traces.append(x))
    step(1.0)

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        pt.summarize(Linen(), np.ones((3, 16), np.float32), True)
    finally:
        jax.monitoring.clear_event_listeners()
    step(1.0)
    assert len(traces) == 1
    assert events
    assert not [event for event in events if "backend_compile" in event]


def test_shared_nnx_modules_and_tied_parameters_count_once():
    class Tied(nnx.Module):
        def __init__(self):
            self.a = self.b = nnx.Linear(16, 16, use_bias=False, rngs=nnx.Rngs(0))
            self.c = nnx.Linear(16, 16, use_bias=False, rngs=nnx.Rngs(0))
            self.c.kernel = self.a.kernel

        def __call__(self, x):
            return self.c(self.b(self.a(x)))

    summary = pt.summarize(Tied(), X)
    assert (summary.total.params, summary.total.macs, summary["a"].calls) == (256, 3 * 2048, 2)


def test_nnx_transforms_keep_the_modules():
    class Model(nnx.Module):
        def __init__(self):
            self.a, self.b = (nnx.Linear(16, 16, rngs=nnx.Rngs(0)) for _ in "ab")

        @nnx.jit
        def __call__(self, x):
            run = nnx.jit(nnx.remat(lambda layer, x: jnp.sin(layer(x))))
            return run(self.b, run(self.a, run(self.a, x)))

    summary = pt.summarize(Model(), X)
    rows = [(m.calls, m.macs, m.recomputed_macs) for m in summary.modules[1:]]
    assert rows == [(2, 4096, 4096), (1, 2048, 2048)]


def test_a_model_that_stacks_its_own_layers_still_gets_totals():
    class Model(eqx.Module):
        layers: list

        def __call__(self, x):
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *self.layers)
            return jax.lax.scan(lambda x, layer: (layer(x), None), x, stacked)[0]

    summary = pt.summarize(Model([eqx.nn.Linear(4, 4, key=KEY) for _ in range(3)]), f32(4))
    assert (summary.total.macs, summary["layers/1"].params) == (3 * 16, 20)
    assert "charged to the top level" in summary.notes[0]


def test_a_function_of_a_module_keeps_its_rows():
    def loss(model, x):
        return (model(x) ** 2).mean()

    assert pt.summarize(loss, NnxStack(True, nnx.Rngs(0)), f32(8, 64))["blocks/fc1"].calls == 6


def test_linen_variables_can_be_given_by_binding_or_through_apply():
    variables = jax.eval_shape(Linen().init, KEY, X)
    expected = pt.summarize(Linen(), X)
    for summary in (
        pt.summarize(Linen().apply, variables, X),
        pt.summarize(Linen().bind(variables), X),
    ):
        assert (summary.total, summary.modules[1:]) == (expected.total, expected.modules[1:])


def test_a_linen_model_applied_inside_a_module_has_paths_of_its_own():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            inner = Linen(parent=None)
            return nn.Dense(4, name="up")(inner.apply(inner.init(KEY, x[:1]), x))

    summary = pt.summarize(Outer(), X)
    assert (summary["up"].macs, summary["Linen/up"].macs) == (8 * 16, UP + UP // 8)


def test_boxed_linen_parameters_are_counted():
    model = nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.ones, ("a", "b")))
    assert pt.summarize(model, X, mask={"kernel": np.eye(16, 4)}).total.params == 4 + 4


@pytest.mark.parametrize("wrap", [lambda model: model, hk.without_apply_rng])
def test_haiku_paths_are_its_module_names(wrap):
    summary = pt.summarize(wrap(hk.transform(lambda x: hk.nets.MLP([32, 4])(x))), X)
    assert [(m.path, m.parent, m.macs) for m in summary.modules[1:]] == [
        ("mlp", "", UP + DOWN),
        ("mlp/~/linear_0", "mlp", UP),
        ("mlp/~/linear_1", "mlp", DOWN),
    ]


@pytest.mark.parametrize("wrap", [lambda model: model, hk.without_apply_rng])
def test_one_function_of_a_haiku_multi_transform_can_be_chosen(wrap):
    def build():
        up, down = hk.Linear(32), hk.Linear(4)
        return (lambda x: down(up(x))), {"encode": up, "decode": down}

    assert pt.summarize(wrap(hk.multi_transform(build)), X, method="encode").total.macs == UP


def test_a_functions_named_scopes_are_its_modules():
    def model(params, x, key):
        for name in "up", "down":
            with jax.named_scope(name):
                x = jax.checkpoint(functools.partial(jnp.einsum, "bi,io->bo"))(x, params[name]["w"])
        return x + jax.random.normal(key, x.shape)

    summary = pt.summarize(model, {"up": {"w": f32(16, 32)}, "down": {"w": f32(32, 4)}}, X)
    rows = [(m.path, m.params, m.macs, m.backward_macs) for m in summary.modules[1:]]
    assert rows == [("up", 512, UP, UP), ("down", 128, DOWN, 2 * DOWN)]


def test_one_array_under_two_names_counts_once_but_one_abstract_leaf_is_no_tie():
    def model(params, x):
        return x @ params[0] @ params[1]

    assert pt.summarize(model, [np.ones((16, 16))] * 2, X).total.params == 256
    assert pt.summarize(model, [f32(16, 16)] * 2, X).total.params == 512


def test_integer_parameters_count_but_have_no_gradient():
    params = {"w": jax.ShapeDtypeStruct((16, 4), jnp.int8), "scale": f32(4)}
    total = pt.summarize(lambda p, x: (x @ p["w"]) * p["scale"], params, X).total
    assert (total.params, total.macs, total.backward_macs) == (68, 512, 0)


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (Linen, [X], "Pass an instance"),
        ({"w": X}, [], "use overview"),
        (abs, [], "parameters first"),
        (jax.vmap(Equinox()), [X], "hides a module"),
    ],
)
def test_what_is_no_model_is_refused_with_the_fix(model, inputs, message):
    with pytest.raises(pt.ParamtreeError, match=message):
        pt.summarize(model, *inputs)


def test_a_shape_in_place_of_an_array_gets_a_hint():
    with pytest.raises(Exception, match="ShapeDtypeStruct"):
        pt.summarize(nnx.Conv(3, 4, (3,), rngs=nnx.Rngs(0)), (1, 8, 3))


def test_no_framework_is_imported_for_a_plain_function():
    script = (
        "import sys, numpy, paramtree\n"
        "str(paramtree.summarize(lambda w, x: x @ w, numpy.eye(2), numpy.eye(2)))\n"
        "print({'flax', 'haiku', 'equinox', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_result_that_is_no_pytree_still_has_a_backward_pass():
    output = dataclasses.make_dataclass("Output", ["logits"])
    assert pt.summarize(lambda w, x: output(x @ w), f32(16, 32), X).total.backward_macs == UP


def test_an_nnx_state_given_to_a_function_keeps_its_statistics_apart():
    graph, state = nnx.split(nnx.BatchNorm(16, rngs=nnx.Rngs(0)))
    total = pt.summarize(lambda state, x: nnx.merge(graph, state)(x), state, X).total
    assert (total.params, total.state) == (32, 32)


def test_a_functions_optional_arguments_keep_their_defaults():
    def model(params, x, key="w", rng=None):
        return x @ params[key] if rng is None else x

    assert pt.summarize(model, {"w": f32(16, 32)}, X).total.macs == UP


def test_making_a_carry_is_not_a_call_of_the_cell():
    cell = pt.summarize(nnx.RNN(nnx.GRUCell(3, 4, rngs=nnx.Rngs(0))), f32(2, 5, 3))["cell"]
    assert (cell.calls, cell.inputs[-1].shape) == (5, (2, 3))


def test_a_haiku_layer_stack_has_its_work_beside_its_parameters():
    def model(x):
        return hk.layer_stack(3, name="stack")(lambda x: hk.Linear(16)(x))(x)

    linear = pt.summarize(hk.transform(model), X)["stack/linear"]
    assert (linear.calls, linear.params, linear.macs) == (3, 3 * 272, 3 * 2048)


def test_a_method_patched_after_one_summary_is_seen_by_the_next(monkeypatch):
    assert pt.summarize(Nnx(), X).total.macs == UP + DOWN
    monkeypatch.setattr(Nnx, "__call__", lambda self, x: self.up(x))
    assert pt.summarize(Nnx(), X).total.macs == UP


def test_an_input_is_not_counted_in_place_of_weights_that_are_closed_over():
    model, x = nn.Dense(3), jnp.ones((2, 5))
    variables = model.init(jax.random.key(0), x)
    with pytest.raises(pt.UsageError, match="closes over weights"):
        pt.summarize(lambda x: model.apply(variables, x), x)
    assert pt.summarize(model.apply, variables, x).total.params == 18
