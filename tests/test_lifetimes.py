"""A call lets go of arrays when it returns, and does not wait for the garbage collector."""

import gc

import flax.linen as nn
import jax
import pytest

import paramtree as pt
from tests.support import normal

MODEL, X = nn.Sequential([nn.Dense(40), nn.relu, nn.Dense(30)]), normal(2, 50)


def fresh(seed=0):
    return MODEL.init(jax.random.key(seed), X)


def reloaded(path):
    pt.save(path, fresh(), overwrite=True)
    return pt.merge_params(path, fresh(1))


def settled():
    reference = MODEL.bind(fresh())
    return pt.suggest_rules(fresh(), fresh(1), reference=reference, inputs=(X,), apply=MODEL.apply)


CALLS = {
    "merge": lambda: pt.merge_params(fresh(), fresh(1)),
    "plan": lambda: pt.plan_merge(fresh(), fresh(1), rules=[pt.Rename("params/", "other/")]),
    "orbax": lambda: reloaded("saved"),
    "msgpack": lambda: reloaded("saved.msgpack"),
    "safetensors": lambda: reloaded("saved.safetensors"),
    "diff": lambda: pt.diff(fresh(), fresh(1)),
    "overview": lambda: pt.overview(fresh(), stats=True),
    "norms": lambda: pt.norms(fresh()),
    "average": lambda: pt.load(pt.average(fresh(), fresh(1))),
    "summarize": lambda: pt.summarize(MODEL.bind(fresh()), X),
    "verify": lambda: pt.verify(MODEL.bind(fresh()), MODEL.bind(fresh(1)), X),
    "settle": settled,
}


def kernels():
    jax.device_put(X)  # JAX lets go of the NumPy arrays that it borrowed at its next transfer.
    return sum(array.shape == (50, 40) for array in jax.live_arrays())


@pytest.mark.parametrize("name", CALLS)
def test_no_weights_outlive_a_call(name, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    CALLS[name]()  # The first call imports and compiles.
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    before = kernels()
    CALLS[name]()
    assert kernels() == before
