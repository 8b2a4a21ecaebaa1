"""Gradients, state and training steps, with JAX on both sides."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import paramtree as pt
from tests.verify.test_verdicts import code

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 2, 6, 8), np.float32)
W = RNG.standard_normal((3, 8, 8), np.float32) / 3
PARAMS = {f"layer_{i}": {"w": W[i]} for i in range(3)}


@jax.custom_vjp
def badly_derived_tanh(x):
    return jnp.tanh(x)


badly_derived_tanh.defvjp(lambda x: (jnp.tanh(x),) * 2, lambda y, g: (g * (1 - y),))  # derivative


def layer(x, w, mistake=None):
    h = x @ w
    h = jax.lax.stop_gradient(h) if mistake == "stop" else h  # stop
    return x + (badly_derived_tanh(h) if mistake == "derivative" else jnp.tanh(h))  # derivative


def looped(params, x, mistake=None):
    for i in range(3):
        x = layer(x, params[f"layer_{i}"]["w"], mistake)
    return x


def reference(x):
    return looped(PARAMS, x)


def scanned(mistake=None):
    params = {"layers": W.swapaxes(1, 2).copy()}
    body = jax.checkpoint(lambda x, w: (layer(x, w.T, mistake), None))
    return lambda x: jax.lax.scan(body, x, params["layers"])[0]


def test_gradients_agree_through_a_stack_a_transpose_and_remat(tmp_path):
    pt.save(tmp_path / "run.npz", pt.record(reference, X[0], grad=True))
    for theirs in (reference, tmp_path / "run.npz"):
        report = pt.verify(scanned(), theirs, X[0], grad=True)
        assert report.ok and report.gradient_error < 1e-5, report


@pytest.mark.parametrize("mistake", ["stop", "derivative"])
def test_a_wrong_derivative_is_placed_on_its_forward_line(mistake):
    assert pt.verify(scanned(mistake), reference, X[0])
    (fault,) = pt.verify(scanned(mistake), reference, X[0], grad=True).faults
    assert fault.phase == "backward" and f"# {mistake}" in code(fault.line), fault


def test_a_stop_that_only_the_reference_has():
    (fault,) = pt.verify(reference, lambda x: looped(PARAMS, x, "stop"), X[0], grad=True).faults
    assert "reference stops" in fault.cause and "# stop" in code(fault.reference_line)


def test_gradients_agree_through_fusing_and_ties():
    apart, fused = (
        {"a": W[0], "b": W[1]},
        {"ab": np.concatenate([W[0], W[1]], 1), "unused": W[0].T + 0},
    )

    def theirs(x):
        return (jnp.tanh(x @ apart["a"]) * (x @ apart["b"])) @ W[2]

    def ours(x, stop=lambda x: x):
        a, b = jnp.split(x @ fused["ab"], 2, -1)
        return (jnp.tanh(a) * stop(b)) @ W[2]

    assert pt.verify(ours, theirs, X[0], grad=True)
    assert not pt.verify(lambda x: ours(x, jax.lax.stop_gradient), theirs, X[0], grad=True)
    tied, twice = {"w": W[0]}, {"in": W[0] + 0, "out": W[0].T + 0}
    one = lambda x: jnp.tanh(x @ tied["w"]) @ tied["w"].T  # noqa: E731
    two = lambda x: jnp.tanh(x @ twice["in"]) @ twice["out"]  # noqa: E731
    assert pt.verify(one, two, X[0], grad=True) and pt.verify(two, one, X[0], grad=True)


def test_a_recording_without_gradients_is_refused():
    with pytest.raises(pt.UsageError, match="grad=True"):
        pt.verify(reference, pt.record(reference, X[0]), X[0], grad=True)


def steps(tx):
    def train(xs, ys):
        params, state = PARAMS, tx.init(PARAMS)
        for x, y in zip(xs, ys, strict=True):
            loss, grads = jax.value_and_grad(lambda p: ((looped(p, x) - y) ** 2).mean())(params)  # noqa: B023
            updates, state = tx.update(grads, state, params)  # update
            params = optax.apply_updates(params, updates)
        return loss, params

    return train


def test_an_update_does_not_hide_behind_a_tiny_learning_rate():
    theirs = steps(optax.adamw(1e-7, weight_decay=0.1))
    assert pt.verify(steps(optax.adamw(1e-7, weight_decay=0.1)), theirs, X, Y)
    (fault,) = pt.verify(steps(optax.adamw(1e-7)), theirs, X, Y).faults
    assert fault.phase == "update" and "# update" in code(fault.line)
    assert "0.0001 in optax.add_decayed_weights, and needs 0.1" in fault.cause


def only_weights(tx, mistake=None, *, logs=False):
    """Two steps that return no loss. The mistake is in the second."""

    def loss_of(params, x, y, mistake):
        return ((looped(params, x, mistake) - y) ** 2).mean()

    def train(xs, ys):
        params, state = PARAMS, tx.init(PARAMS)
        for at, slip in enumerate([None, mistake]):
            y = ys[0 if slip == "label" else at]
            loss, grads = jax.value_and_grad(loss_of)(params, xs[at], y, slip)
            if logs:
                float(loss)  # JAX cannot trace this.
            updates, state = tx.update(grads, state, params)
            params = optax.apply_updates(params, updates)
        return params

    return train


@pytest.mark.parametrize("mistake", [None, "label", "derivative"])
def test_a_mistake_in_a_later_step_shows_in_the_weights(mistake):
    tx = optax.sgd(0.1)
    report = pt.verify(only_weights(tx, mistake), only_weights(tx), X, Y)
    assert report.verdict == ("differs" if mistake else "agrees"), report
    assert bool(report.faults) == bool(mistake)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (optax.sgd(2e-6), optax.sgd(1e-6)),
        (optax.adamw(1e-3), optax.adamw(1e-3, weight_decay=4e-3)),
    ],
    ids=["rate", "decay"],
)
def test_an_update_does_not_hide_in_a_step_that_cannot_be_traced(ours, theirs):
    report = pt.verify(only_weights(ours, logs=True), only_weights(theirs), X, Y)
    assert report.verdict == "inconclusive" and "their updates" in report.notes[0], report


def test_a_right_step_that_cannot_be_traced_passes():
    tx = optax.adamw(1e-3)
    assert pt.verify(only_weights(tx, logs=True), only_weights(tx), X, Y)


def test_an_nnx_step_is_compared_by_what_it_changes_and_then_put_back():
    def make(rate):
        model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(rate, 0.9), wrt=nnx.Param)

        def step(x, y):
            loss, grads = nnx.value_and_grad(lambda m: ((m(x) - y) ** 2).mean())(model)
            optimizer.update(model, grads)
            return loss

        return step, model

    (port, model), (theirs, _) = make(0.1), make(0.1)
    before = np.array(model.kernel[...])
    assert pt.verify(port, theirs, X[0], Y[0])
    assert pt.verify(make(0.2)[0], theirs, X[0], Y[0]).faults[0].phase == "update"
    np.testing.assert_array_equal(model.kernel[...], before)


def test_running_statistics_count():
    def norm(momentum):
        model = nn.BatchNorm(use_running_average=False, momentum=momentum)
        return model.bind(model.init(jax.random.key(0), X[0]), mutable="batch_stats")

    assert pt.verify(norm(0.9), norm(0.9), X[0])
    report = pt.verify(norm(0.99), norm(0.9), X[0])
    assert report.verdict == "differs" and report.faults[0].phase == "state", report
