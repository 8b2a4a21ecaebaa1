import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import jaxpr_as_fun

from paramtree._models import function
from paramtree._models.arguments import Inputs
from paramtree._models.bodies import inner_jaxprs
from paramtree._models.frameworks import pure_module
from paramtree._models.pure_model import traced_leaves
from paramtree._models.tracing import is_marker, name_stack, trace_model

X, KEY = np.arange(4, dtype=np.float32), jax.random.key(0)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return {"y": nn.remat(nn.Dense)(2, name="down")(nn.Dense(8, name="up")(x))}


class Nnx(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.up, self.down = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return {"y": nnx.jit(lambda layer, x: layer(x))(self.down, self.up(x))}


class Equinox(eqx.Module):
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __call__(self, x):
        return {"y": eqx.filter_jit(self.down)(self.up(x))}


def linen():
    return Linen().bind(Linen().init(KEY, X))


def equinox():
    return Equinox(eqx.nn.Linear(4, 8, key=KEY), eqx.nn.Linear(8, 2, key=KEY))


def linen_closure():
    model = linen()
    return lambda x: model(x)


def haiku_closure():
    f = hk.transform(lambda x: {"y": hk.Linear(2, name="down")(hk.Linear(8, name="up")(x))})
    params = f.init(KEY, X)
    return lambda x: f.apply(params, None, x)


def named_scopes(x):
    for name, width in ("up", 8), ("down", 2):
        with jax.named_scope(name):
            x = jax.numpy.einsum("i,io->o", x, np.ones((len(x), width), np.float32))
    return {"y": x}


def pure(model):
    inputs = Inputs([X], {})
    return pure_module(model, inputs, None) or function.pure_model(
        lambda _, x: model(x), {}, inputs
    )


def equations(jaxpr, outer=""):
    for eqn in jaxpr.eqns:
        stack = name_stack(eqn, outer)
        yield eqn.primitive.name, stack
        for inner in inner_jaxprs(eqn):
            yield from equations(inner, stack)


@pytest.mark.parametrize(
    "make", [linen, Nnx, equinox, linen_closure, haiku_closure, lambda: named_scopes]
)
def test_a_trace_names_each_products_module_and_computes_what_the_model_does(make):
    model = pure(make())
    trace = trace_model(model)
    stacks = [stack for name, stack in equations(trace.closed.jaxpr) if name == "dot_general"]
    assert [trace.path(stack) for stack in stacks] == ["up", "down"]
    (y,) = jaxpr_as_fun(trace.closed)(*traced_leaves(model.params, model.state, model.inputs))
    np.testing.assert_allclose(y, make()(X)["y"], rtol=1e-5)
    assert jax.tree.map(lambda leaf: leaf.shape, trace.result) == {"y": (2,)}


def test_each_call_ends_in_a_marker_and_keeps_its_annotation():
    trace = trace_model(pure(Nnx()), lambda path, module, args, kwargs: args[0].size)
    stacks = [stack for _, stack in equations(trace.closed.jaxpr) if is_marker(stack)]
    ended = [trace.calls_at(stack)[-1] for stack in stacks]
    assert [(call.path, call.annotation) for call in ended] == [("up", 4), ("down", 8), ("", 4)]
