"""State that does not follow from the inputs, copies of weights, and sums of gradients."""

import functools
import types
from copy import deepcopy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import paramtree as pt
from tests.verify.test_training import X, Y
from tests.verify.test_verdicts import code

torch = pytest.importorskip("torch")


def linear(seed):
    """The same layer in PyTorch and in NNX."""
    torch.manual_seed(seed)
    theirs, ours = torch.nn.Linear(8, 8), nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    ours.kernel[...], ours.bias[...] = (jnp.array(it.tolist()).T for it in theirs.parameters())
    return theirs, ours


def sgd_step(layer, rate):
    optimizer = nnx.Optimizer(layer, optax.sgd(rate), wrt=nnx.Param)

    def step(x, y):
        loss, grads = nnx.value_and_grad(lambda it: ((it(x) - y) ** 2).mean())(layer)
        optimizer.update(layer, grads)
        return loss

    return step


def params_of(layer):
    return {"kernel": layer.kernel[...], "bias": layer.bias[...]}


def loss_of(params, x, y):
    return ((x @ params["kernel"] + params["bias"] - y) ** 2).mean()


class Counted(nnx.Module):
    def __init__(self, start, step):
        self.count, self.step = nnx.Variable(jnp.array(start)), step

    def __call__(self, x):
        y = x * self.count[...]
        if self.step:
            self.count[...] += self.step
        return y


@pytest.mark.parametrize("start", [3, 3.0])
@pytest.mark.parametrize("step, verdict", [(1, "agrees"), (0, "inconclusive"), (2, "differs")])
def test_a_counter_counts(start, step, verdict):
    class Reference(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.tensor(start))
            self.register_buffer("table", torch.zeros(8), persistent=False)

        def forward(self, x):
            self.table = torch.ones(8)
            self.count = self.count + 1
            return x * (self.count - 1) * self.table

    for theirs in (Reference(), pt.record(Reference(), X[0]), Counted(start, 1)):
        assert pt.verify(Counted(start, step), theirs, X[0]).verdict == verdict


def test_a_power_iteration_that_the_port_does_not_keep():
    reference = torch.nn.utils.spectral_norm(linear(0)[0])
    weight, bias, start = (
        it.detach().numpy().copy()
        for it in (reference.weight_orig, reference.bias, reference.weight_u)
    )

    def port(x):
        v = weight.T @ start / jnp.linalg.norm(weight.T @ start)
        return x @ weight.T / jnp.linalg.norm(weight @ v) + bias

    report = pt.verify(port, reference, X[0])
    assert report.verdict == "inconclusive" and 'ignore=["weight_u", "weight_v"]' in str(report)
    assert pt.verify(port, reference, X[0], ignore=["weight_u", "weight_v"])


@pytest.mark.parametrize(
    "copy, verdict", [("right", "agrees"), ("none", "inconclusive"), ("backwards", "differs")]
)
def test_a_copy_into_a_target_network(copy, verdict):
    (model, _), (target, _) = linear(0), linear(1)

    def reference(x):
        y = model(x) - target(x)
        target.load_state_dict(model.state_dict())
        return y

    def port(copy):
        (_, online), (_, slow) = linear(0), linear(1)

        def step(x):
            y = online(x) - slow(x)
            if copy == "right":
                nnx.update(slow, nnx.state(online))
            if copy == "backwards":
                nnx.update(online, nnx.state(slow))
            return y

        return step

    for theirs in (reference, port("right")):
        report = pt.verify(port(copy), theirs, X[0])
        assert report.verdict == verdict and len(report.faults) <= 1, report


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_step_that_ends_with_a_copy_of_the_new_weights(is_stale):
    (model, online), (target, slow) = linear(0), linear(1)
    theirs, tx = torch.optim.SGD(model.parameters(), 0.1), optax.sgd(0.1)
    optimizer, start = nnx.Optimizer(online, tx, wrt=nnx.Param), params_of(online)

    def reference(x, y):
        (model(x) - y).square().mean().backward()
        theirs.step()
        target.load_state_dict(model.state_dict())

    def in_place(x, y):
        old = params_of(online)
        optimizer.update(online, nnx.grad(lambda it: ((it(x) - y) ** 2).mean())(online))
        nnx.update(slow, old if is_stale else params_of(online))

    def returned(x, y):
        updates, _ = tx.update(jax.grad(loss_of)(start, x, y), tx.init(start))
        new = optax.apply_updates(start, updates)
        return new, start if is_stale else new

    for port in (in_place, returned):
        report = pt.verify(port, reference, X[0], Y[0])
        assert report.verdict == ("differs" if is_stale else "agrees"), report


def test_an_average_that_starts_as_the_weights_is_not_taken_for_a_moment():
    model, layer = linear(0)
    average = torch.optim.swa_utils.AveragedModel(model)
    theirs, tx = torch.optim.Adam(model.parameters()), optax.adam(1e-3)
    start = params_of(layer)
    state = start, tx.init(start)

    def reference(x, y):
        (model(x) - y).square().mean().backward()
        theirs.step()
        average.update_parameters(model)

    def port(x, y):
        updates, moments = tx.update(jax.grad(loss_of)(state[0], x, y), state[1])
        new = optax.apply_updates(state[0], updates)
        return new, moments, optax.incremental_update(new, start, 1.0)

    report = pt.verify(port, reference, X[0], Y[0])
    assert report.ok, report


@pytest.mark.parametrize("rate", [0.1, 0.2])
def test_an_nnx_step_that_cannot_be_traced_is_compared_and_put_back(rate):
    def make(rate):
        layer = linear(0)[1]
        traceable = sgd_step(layer, rate)

        def step(x, y):
            return float(traceable(x, y))

        return step, layer

    port, layer = make(rate)
    report = pt.verify(port, make(0.1)[0], X[0], Y[0])
    assert report.verdict == ("agrees" if rate == 0.1 else "differs"), report
    np.testing.assert_array_equal(layer.kernel[...], linear(0)[1].kernel[...])


def verify_microbatches(tx, every, **options):
    model, layer = linear(0)
    optimizer, start = torch.optim.SGD(model.parameters(), 0.1, 0.9, **options), params_of(layer)

    def reference(xs, ys):
        losses = []
        for at, (x, y) in enumerate(zip(xs, ys, strict=True), 1):
            loss = (model(x) - y).square().mean()
            (loss / every).backward()
            losses.append(loss.detach())
            if at % every == 0:
                optimizer.step()
                optimizer.zero_grad()
        return torch.stack(losses)

    def step(carry, batch):
        loss, grads = jax.value_and_grad(loss_of)(carry[0], *batch)
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), loss

    return pt.verify(lambda *xs: jax.lax.scan(step, (start, tx.init(start)), xs), reference, X, Y)


@pytest.mark.parametrize("decay", [0.01, 0.02])
def test_a_momentum_with_weight_decay_in_it_is_no_new_weight(decay):
    tx = optax.chain(optax.add_decayed_weights(decay), optax.sgd(0.1, 0.9))
    report = verify_microbatches(tx, 1, weight_decay=0.01)
    assert report.ok == (decay == 0.01), report


@pytest.mark.parametrize("mean", [True, False])
def test_gradients_may_be_divided_before_or_after_they_are_added_up(mean):
    report = verify_microbatches(optax.MultiSteps(optax.sgd(0.1, 0.9), 2, use_grad_mean=mean), 2)
    assert report.ok == mean and "stops" not in str(report), report


def test_only_the_detached_value_of_a_line_counts_as_stopped():
    def reference(x):
        return torch.tanh(x) * x.sin().detach() * x.cos()

    def port(x):
        fixed = jax.lax.stop_gradient(jnp.sin(x))
        return jnp.tanh(x) * fixed * jax.lax.stop_gradient(jnp.cos(x))  # stray

    (fault,) = pt.verify(port, reference, X[0], grad=True).faults
    assert "# stray" in code(fault.line)


def test_a_copy_between_modules_that_are_arguments():
    def step(copies):
        def run(online, slow, x):
            y = online(x) - slow(x)
            if copies:
                nnx.update(slow, nnx.state(online))
            return y

        return run

    inputs = linear(0)[1], linear(1)[1], X[0]
    assert pt.verify(step(True), step(True), *inputs)
    assert not pt.verify(step(False), step(True), *inputs)
    assert pt.verify(step(True), step(False), *inputs).verdict == "differs"


@pytest.mark.parametrize("change", [jnp.zeros_like, lambda kernel: kernel.clip(-0.1, 0.1)])
def test_a_weight_that_only_the_port_overwrites(change):
    model, layer = linear(0)

    def port(layer, x):
        y = layer(x)
        layer.kernel[...] = change(layer.kernel[...])
        return y

    for report in (
        pt.verify(lambda x: port(layer, x), model, X[0]),
        pt.verify(port, lambda layer, x: layer(x), layer, X[0]),
    ):
        assert report.verdict == "differs" and "The port changes" in str(report), report


@pytest.mark.parametrize("step, verdict", [(1, "agrees"), (0, "inconclusive"), (2, "differs")])
def test_a_counter_that_is_a_python_int(step, verdict):
    class Reference(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.count = 3

        def forward(self, x):
            self.count += 1
            return x * (self.count - 1)

    assert pt.verify(Counted(3, step), Reference(), X[0]).verdict == verdict


@pytest.mark.parametrize("ours", [int, float, jnp.int32])
@pytest.mark.parametrize("step", [1, 2])
def test_python_numbers_that_are_returned(ours, step):
    def port(x, count):
        return jnp.sin(x), ours(count + step)

    for theirs in (
        lambda x, count: (torch.sin(x), count + 1),
        lambda x, count: (torch.sin(x), torch.tensor(count + 1)),
        lambda x, count: (jnp.sin(x), count + 1),
    ):
        for given in (theirs, pt.record(theirs, X[0], 3)):
            report = pt.verify(port, given, X[0], 3)
            assert report.verdict == ("agrees" if step == 1 else "differs"), report


def test_a_python_number_that_only_one_side_returns_does_no_harm():
    assert pt.verify(lambda x: (jnp.sin(x), 3), torch.sin, X[0])
    assert pt.verify(jnp.sin, lambda x: (torch.sin(x), 3), X[0])


class Trainer:
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), 0.1)

    def __call__(self, x, y):
        loss = (self.model(x) - y).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss


@pytest.mark.parametrize("way", ["object", "method", "attribute", "item", "getter"])
def test_a_pytorch_step_is_found_through_other_objects(way):
    trainer = Trainer(linear(0)[0])
    holder, table = types.SimpleNamespace(trainer=trainer), {"trainer": trainer}
    getter = functools.cache(lambda: Trainer(linear(0)[0]))
    getter()
    reference = {
        "object": trainer,
        "method": trainer.__call__,
        "attribute": lambda x, y: holder.trainer(x, y),
        "item": lambda x, y: table["trainer"](x, y),
        "getter": lambda x, y: getter()(x, y),
    }[way]
    assert pt.verify(sgd_step(linear(0)[1], 0.2), reference, X[0], Y[0]).verdict == "differs"
    assert pt.verify(sgd_step(linear(0)[1], 0.1), reference, X[0], Y[0])


def test_a_jax_reference_may_read_objects_that_hold_pytorch():
    config = types.SimpleNamespace(dtype=torch.float32, model=linear(0)[0])
    assert pt.verify(lambda x: x * 8, lambda x: jnp.multiply(x, config.model.in_features), X[0])
    assert pt.verify(lambda x: x * 8, lambda x: (x * 8).astype(x.dtype) if config else x, X[0])


def test_pytorch_that_is_not_found_is_named_as_the_cause():
    models = iter([linear(0)[0]] * 9)
    with pytest.raises(TypeError, match="It was run as JAX"):
        pt.verify(linear(0)[1], lambda x: next(models)(x), X[0])


def test_a_step_that_trains_its_own_copy_is_refused_unless_it_uses_the_result():
    model, layer = linear(0)

    def adapted(x, y):
        trainer = Trainer(deepcopy(model))
        trainer(x, y)
        return trainer.model(x)

    def port(x, y):
        start = params_of(layer)
        new = jax.tree.map(lambda it, g: it - 0.1 * g, start, jax.grad(loss_of)(start, x, y))
        return x @ new["kernel"] + new["bias"]

    assert pt.verify(port, adapted, X[0], Y[0])
    with pytest.raises(pt.UsageError, match="outside the function"):
        pt.verify(
            sgd_step(linear(0)[1], 0.1), lambda x, y: Trainer(deepcopy(model))(x, y), X[0], Y[0]
        )


def test_a_jax_reference_may_lie_beside_a_pytorch_one():
    theirs, ours = linear(0)
    models = theirs, jax.jit(lambda x: ours(x))
    assert pt.verify(ours, lambda x: models[1](x), X[0])


def test_a_python_counter_is_paired_with_no_state_of_another_name():
    theirs, layer = linear(0)
    theirs.calls = 0
    theirs.register_forward_pre_hook(lambda it, _: setattr(it, "calls", it.calls + 1))

    class Watching(nnx.Module):
        def __init__(self):
            self.layer, self.largest = layer, nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            self.largest[...] = jnp.abs(x).max()
            return self.layer(x)

    assert pt.verify(Watching(), theirs, X[0])


def test_python_numbers_pair_by_position_only_in_like_containers_and_counts_must_be_equal():
    theirs, ours = linear(0)
    assert pt.verify(lambda x: (ours(x), (0, 4)), lambda x: (theirs(x), (4,)), X[0])
    assert not pt.verify(lambda x: (ours(x), (0, 4)), lambda x: (theirs(x), (4, 4)), X[0])
    assert not pt.verify(lambda x: (ours(x), jnp.bfloat16(302)), lambda x: (theirs(x), 300), X[0])
