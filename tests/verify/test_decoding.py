"""Ports that work in steps, chunks or shards, against references that work on the whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import paramtree as pt
from tests.verify.test_verdicts import code

RNG = np.random.default_rng(0)
LAYERS = RNG.standard_normal((2, 4, 16, 16), np.float32) / 4
X, POSITIONS = RNG.standard_normal((2, 6, 16), np.float32), RNG.standard_normal((6, 16), np.float32)


def forward(x, start, cache, mistake=None):
    late = start > 3  # The mistakes begin in the second step after a prefill.
    new, t = [], start * (1 - late * (mistake == "start")) + jnp.arange(x.shape[1])  # start
    for (wq, wk, wv, up), (keys, values) in zip(LAYERS, cache, strict=True):
        at = t - late * (mistake == "position")  # position
        k = (x @ wk) * jnp.cos(jnp.asarray(POSITIONS)[at])  # position
        slot = start - late * (mistake == "index")  # index
        keys = jax.lax.dynamic_update_slice_in_dim(keys, k, slot, 1)  # index
        values = jax.lax.dynamic_update_slice_in_dim(values, x @ wv, start, 1)
        seen = jnp.arange(6) <= t[:, None] - late * (mistake == "mask")  # mask
        scores = jnp.where(seen, (x @ wq) @ keys.mT / 4, -1e30)
        x = x + jax.nn.softmax(scores) @ values
        x = x + jnp.tanh(x @ up)
        new.append((keys, values))
    return x, new


def step(x, start, length, cache, mistake):
    late = start > 3
    part = jax.lax.dynamic_slice_in_dim(x, start - late * (mistake == "token"), length, 1)  # token
    y, new = forward(part, start - late * (mistake == "passed"), cache, mistake)  # passed
    return y, cache if mistake == "kept" and length == 1 else new  # kept


def empty():
    return [(jnp.zeros(X.shape), jnp.zeros(X.shape))] * 2


def full(x):
    return forward(x, 0, empty())[0]


def by_loop(x, mistake=None):
    cache, results = empty(), []
    for start, length in [(0, 3), (3, 1), (4, 1), (5, 1)]:
        y, cache = step(x, start, length, cache, mistake)
        results.append(y)
    return jnp.concatenate(results, 1)


def by_scan(x, mistake=None):
    def body(cache, t):
        y, cache = step(x, t, 1, cache, mistake)
        return cache, y[:, 0]

    return jax.lax.scan(body, empty(), jnp.arange(6))[1].swapaxes(0, 1)


@pytest.mark.parametrize("decode", [by_loop, by_scan])
def test_decoding_agrees_with_the_full_pass_inside_too(decode):
    report = pt.verify(decode, full, X)
    assert report.ok and report.modules[""].values > 40, report


@pytest.mark.parametrize("mistake", ["position", "index", "mask", "start"])
@pytest.mark.parametrize("decode, step", [(by_loop, 2), (by_scan, 4)])
def test_a_mistake_in_decoding_has_its_line_and_its_step(decode, step, mistake):
    report = pt.verify(lambda x: decode(x, mistake), full, X)
    (fault,) = report.faults
    assert f"# {mistake}" in code(fault.line) and fault.step == step, report


@pytest.mark.parametrize(
    "mistake, cause",
    [("passed", "at position 4"), ("kept", "step before"), ("token", "at position 3")],
)
@pytest.mark.parametrize("decode", [by_loop, by_scan])
def test_a_mistake_of_the_loop_around_the_model_is_among_the_lines(decode, mistake, cause):
    (fault,) = pt.verify(lambda x: decode(x, mistake), full, X).faults
    assert cause in str(fault) and any(f"# {mistake}" in code(it) for it in fault.lines), fault


def test_microbatches():
    def port(x, activation=jnp.tanh):
        return jax.lax.map(lambda x: activation(x @ LAYERS[0, 0]) @ LAYERS[0, 1], x)

    def reference(x):
        return jnp.tanh(x @ LAYERS[0, 0]) @ LAYERS[0, 1]

    assert pt.verify(port, reference, X)
    (fault,) = pt.verify(lambda x: port(x, jax.nn.silu), reference, X).faults
    assert "SiLU" in fault.cause and [it.step for it in fault.occurrences] == [0, 1]


def test_the_lanes_of_a_batched_loop_stop_on_their_own():
    def grow(x, axis=None):
        return jax.lax.while_loop(lambda x: ((x * x).sum(axis) < 100).any(), lambda x: x * 2, x)

    x = X[0] * np.float32([0.1, 1, 3, 0.01, 1, 1])[:, None]
    assert pt.verify(jax.vmap(grow), lambda x: jnp.stack([grow(row) for row in x]), x)
    assert not pt.verify(jax.vmap(grow), lambda x: grow(x, 1), x)


@pytest.mark.parametrize("reduce", [jax.lax.psum, jax.lax.pmax])
def test_shard_map_is_followed_inside(reduce):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "model")

    def shard(x, up, down):
        return reduce(jax.nn.relu(x @ up) @ down, "model")  # reduce

    def port(x):
        specs = {"in_specs": (P(), P(None, "model"), P("model")), "out_specs": P()}
        return jnp.tanh(jax.shard_map(shard, mesh=mesh, **specs)(x, *LAYERS[0, :2]))

    report = pt.verify(port, lambda x: jnp.tanh(jax.nn.relu(x @ LAYERS[0, 0]) @ LAYERS[0, 1]), X)
    assert report.ok == (reduce is jax.lax.psum)
    assert report.ok or "# reduce" in code(report.faults[0].line)
