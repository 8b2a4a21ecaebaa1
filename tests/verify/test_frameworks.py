"""One stack of residual layers, written in each framework and under each transform."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import paramtree as pt

RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 8), np.float32)
UP, DOWN = (RNG.standard_normal((3, 8, 8), np.float32) / 3 for _ in range(2))
TRANSPOSED = np.stack([DOWN[0], DOWN[1].T, DOWN[2]])


class LinenLayer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(8, False, name="down")(jnp.tanh(nn.Dense(8, False, name="up")(x))), None


class LinenStack(nn.Module):
    @nn.compact
    def __call__(self, x):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
        return nn.scan(nn.remat(LinenLayer), **axes)(name="layers")(x, None)[0]


def variables(down):
    return {"params": {"layers": {"up": {"kernel": UP}, "down": {"kernel": down}}}}


def linen(down):
    return LinenStack().bind(variables(down))


def linen_jitted(down):
    given = variables(down)
    return jax.jit(lambda x: LinenStack().apply(given, x))


class NnxLinear(nnx.Module):
    def __init__(self, kernel):
        self.kernel = nnx.Param(jnp.asarray(kernel))

    def __call__(self, x):
        return x @ self.kernel[...]


class NnxStack(nnx.Module):
    def __init__(self, down):
        self.up, self.down = NnxLinear(UP), NnxLinear(down)

    def __call__(self, x):
        @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
        def layers(x, up, down):
            return x + down(jnp.tanh(up(x)))

        return layers(x, self.up, self.down)


def nnx_in_a_lambda(down):
    model = NnxStack(down)
    return lambda x: model(x)


class EqxLinear(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return self.weight @ x


class EqxStack(eqx.Module):
    ups: list
    downs: list

    def __call__(self, x):
        for up, down in zip(self.ups, self.downs, strict=True):
            x = x + down(jnp.tanh(up(x)))
        return x


def equinox(down):
    return jax.vmap(EqxStack(*([EqxLinear(jnp.asarray(w.T)) for w in ws] for ws in (UP, down))))


def haiku(down):
    @hk.transform
    def stack(x):
        for i in range(3):
            h = jnp.tanh(hk.Linear(8, False, name=f"up_{i}")(x))
            x = x + hk.Linear(8, False, name=f"down_{i}")(h)
        return x

    named = {"up": UP, "down": down}
    params = {f"{name}_{i}": {"w": w[i]} for name, w in named.items() for i in range(3)}
    return lambda x: stack.apply(params, None, x)


def plain_loop(down):
    def stack(x):
        def layer(state):
            i, x = state
            with jax.named_scope("layer"):
                h = jax.lax.cond(i < 9, jnp.tanh, jnp.sin, x @ jnp.asarray(UP)[i])
                return i + 1, x + h @ jnp.asarray(down)[i]

        return jax.lax.while_loop(lambda state: state[0] < 3, layer, (0, x))[1]

    return stack


WRITTEN = {
    linen: ("layers/down", 1),
    linen_jitted: ("layers/down", 1),
    NnxStack: ("down", 1),
    nnx_in_a_lambda: ("down", 1),
    equinox: ("downs/1", None),
    haiku: ("down_1", None),
    plain_loop: ("layer", 1),
}
each_way = pytest.mark.parametrize("make", WRITTEN, ids=lambda make: make.__name__)


def test_the_stack_computes_what_it_should():
    x = X
    for up, down in zip(UP, DOWN, strict=True):
        x = x + np.tanh(x @ up) @ down
    np.testing.assert_allclose(linen(DOWN)(X), x, atol=1e-5)


@each_way
def test_as_the_port(make):
    assert pt.verify(make(DOWN), linen(DOWN), X).ok
    report = pt.verify(make(TRANSPOSED), linen(DOWN), X)
    (fault,) = report.faults
    assert (fault.module, fault.step) == WRITTEN[make]
    assert fault.line.startswith(__file__)
    assert fault.reference_module == "layers/down"
    assert "transposed" in fault.cause, report


@each_way
def test_as_the_reference(make):
    (fault,) = pt.verify(linen(TRANSPOSED), make(DOWN), X).faults
    assert (fault.module, fault.step) == ("layers/down", 1)
    assert fault.reference_module == WRITTEN[make][0]


def test_a_port_without_the_batch_axis():
    model = equinox(DOWN).__wrapped__
    assert pt.verify(model, linen(DOWN), X[0], reference_inputs=X[:1]).ok


def test_a_method_and_keywords():
    def scaled(model, x, *, by):
        return by * model(x)

    options = {"method": scaled, "reference_kwargs": {}}
    assert pt.verify(NnxStack(DOWN), linen(DOWN), X, kwargs={"by": 1.0}, **options).ok
    (fault,) = pt.verify(NnxStack(DOWN), linen(DOWN), X, kwargs={"by": 2.0}, **options).faults
    assert "multiplies by 2" in fault.cause


def test_neither_model_is_changed():
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def state(model):
        return str(jax.tree.leaves(nnx.state(model))), [type(layer) for layer in model.layers]

    port, reference = make(), make()
    pt.verify(port, reference, X)
    pt.verify(lambda x: port(x), reference, X)
    assert state(port) == state(reference) == state(make())


def test_a_keras_model_is_a_port(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")

    def model(kernel):
        layers = (
            keras.layers.Dense(8, "tanh", False),
            keras.layers.Dense(8, None, False, name="down"),
        )
        made = keras.Sequential([keras.Input((8,)), *layers])
        made.set_weights([UP[0], kernel])
        return made

    def reference(x):
        return jnp.tanh(x @ UP[0]) @ DOWN[0]

    assert pt.verify(model(DOWN[0]), reference, X, grad=True)
    (fault,) = pt.verify(model(DOWN[0].T), reference, X).faults
    assert "down/kernel' is transposed" in fault.cause, fault
