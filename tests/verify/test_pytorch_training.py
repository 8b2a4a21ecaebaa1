"""Gradients and training steps against PyTorch's autograd and optimizers."""

import copy
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state

import paramtree as pt
from tests.verify.test_training import X, Y
from tests.verify.test_verdicts import code

torch = pytest.importorskip("torch")


class Attention(torch.nn.Module):
    """Its key's bias has no gradient but rounding, which Adam divides by itself."""

    def __init__(self, detach=False):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (torch.nn.Linear(8, 8) for _ in range(3))
        self.detach = detach

    def forward(self, x):
        k = self.k(x).detach() if self.detach else self.k(x)  # detach
        return x + (self.q(x) @ k.T).softmax(-1) @ self.v(x)


def params_of(model):
    return {name: it.detach().float().numpy().T.copy() for name, it in model.named_parameters()}


def attention(p, x):
    q, k, v = (x @ p[f"{name}.weight"] + p[f"{name}.bias"] for name in "qkv")
    return x + jax.nn.softmax(q @ k.T) @ v


def verify_steps(make, tx, schedule=None, clip=None, with_state=False):
    model = Attention()
    start, optimizer = params_of(model), make(model.parameters())
    scheduler = schedule and torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    before = copy.deepcopy(optimizer.state_dict())

    def reference(xs, ys):
        for x, y in zip(xs, ys, strict=True):
            optimizer.zero_grad()
            loss = (model(x) - y).square().mean()
            loss.backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            if scheduler:
                scheduler.step()
        return loss

    def port(xs, ys):
        def step(carry, batch):
            (params, state), (x, y) = carry, batch
            loss, grads = jax.value_and_grad(lambda p: ((attention(p, x) - y) ** 2).mean())(params)
            updates, state = tx.update(grads, state, params)  # update
            return (optax.apply_updates(params, updates), state), loss

        (params, state), losses = jax.lax.scan(step, (start, tx.init(start)), (xs, ys))
        return losses[-1], params, state if with_state else None

    report = pt.verify(port, reference, X * np.float32([[[2]], [[0.5]]]), Y)
    assert optimizer.state_dict() == before and all(it.grad is None for it in model.parameters())
    jax.tree.map(np.testing.assert_array_equal, params_of(model), start)
    return report


def adamw(**options):
    return functools.partial(torch.optim.AdamW, lr=1e-3, **options)


def sgd(**options):
    return functools.partial(torch.optim.SGD, lr=0.1, **options)


def warm_up(step):
    return (step + 1) / 10


def kernels(params):
    return {name: it.ndim > 1 for name, it in params.items()}


def clipped(norm, tx):
    return optax.chain(optax.clip_by_global_norm(norm), tx)


SAME = {
    "adamw": (adamw(), optax.adamw(1e-3, weight_decay=0.01), {"with_state": True}),
    "fused": (adamw(fused=True), optax.adamw(1e-3, weight_decay=0.01), {"with_state": True}),
    "nesterov": (sgd(momentum=0.9, nesterov=True), optax.sgd(0.1, 0.9, True), {"with_state": True}),
    "schedule": (sgd(), optax.sgd(lambda step: 0.1 * warm_up(step)), {"schedule": warm_up}),
    "clipping": (sgd(), clipped(0.5, optax.sgd(0.1)), {"clip": 0.5}),
}
OTHER = {
    "decay": (adamw(), optax.adamw(1e-3), {}, "needs 0.01"),
    "mask": (adamw(), optax.adamw(1e-3, weight_decay=0.01, mask=kernels), {}, "more weight decay"),
    "epsilon": (adamw(weight_decay=0), optax.adam(1e-3, eps=0, eps_root=1e-8), {}, "eps=1e-08"),
    "betas": (adamw(weight_decay=0, betas=(0.8, 0.999)), optax.adam(1e-3), {}, "betas=(0.8"),
    "nesterov": (sgd(momentum=0.9, nesterov=True), optax.sgd(0.1, 0.9), {}, "nesterov=True"),
    "amsgrad": (adamw(weight_decay=0, amsgrad=True), optax.amsgrad(1e-3), {}, "amsgrad=True"),
    "clipping": (sgd(), clipped(1.0, optax.sgd(0.1)), {"clip": 0.5}, "0.5"),
    "schedule": (sgd(), optax.sgd(lambda t: 0.1 * warm_up(t + 1)), {"schedule": warm_up}, "[0.01,"),
}


@pytest.mark.parametrize("name", SAME)
def test_two_steps_of_the_same_optimizer_agree(name):
    make, tx, options = SAME[name]
    report = verify_steps(make, tx, **options)
    assert report.ok, report


@pytest.mark.parametrize("name", OTHER)
def test_what_differs_between_two_optimizers_is_shown(name):
    make, tx, options, words = OTHER[name]
    report = verify_steps(make, tx, **options)
    (fault,) = report.faults
    assert fault.phase == "update" and words in str(report), report
    assert any("# update" in code(line) for line in fault.lines), report


def test_an_epsilon_that_only_makes_up_for_another_mistake_is_not_called_the_references():
    report = verify_steps(torch.optim.RMSprop, optax.rmsprop(0.01, 0.99))
    assert report.verdict == "differs" and "the reference's 1e-1" not in str(report), report


@pytest.mark.parametrize("momentum", [0.9, 0.8])
def test_a_momentum_may_have_the_learning_rate_in_it(momentum):
    tx = optax.chain(optax.scale(-0.1), optax.trace(momentum))
    report = verify_steps(sgd(momentum=0.9), tx, with_state=True)
    assert report.ok == (momentum == 0.9), report


@pytest.mark.parametrize("rate", [2e-3, 3e-3])
def test_adamax_divides_by_gradients_that_are_nearly_zero(rate):
    weight = np.random.default_rng(0).standard_normal((8, 9), np.float32)
    theirs, tx = torch.nn.Parameter(torch.tensor(weight)), optax.adamax(rate)
    optimizer = torch.optim.Adamax([theirs])

    def loss(h, softmax):  # The last column shifts all logits alike.
        return (softmax(h[:, :8] + h[:, 8:], -1) ** 2).sum()

    def reference(x):
        loss(x @ theirs, torch.softmax).backward()
        optimizer.step()

    def port(x):
        grads = jax.grad(lambda it: loss(x @ it, jax.nn.softmax))(weight)
        return optax.apply_updates(weight, tx.update(grads, tx.init(weight))[0])

    report = pt.verify(port, reference, X[0])
    assert report.ok == (rate == 2e-3), report


def test_a_weight_that_only_the_port_updates_is_named_before_the_steps_that_it_spoils():
    report = verify_steps(lambda weights: torch.optim.SGD([*weights][1:], 0.1), optax.sgd(0.1))
    (fault,) = report.faults
    assert (fault.phase, fault.step) == ("update", 0), report
    assert fault.cause == "The port changes 'q.weight', and the reference does not.", report


def test_clipping_by_value_for_clipping_by_norm_is_a_fault_of_the_update():
    tx = optax.chain(optax.clip(0.1), optax.sgd(0.1))
    report = verify_steps(lambda weights: torch.optim.SGD(weights, 0.1), tx, clip=0.1)
    assert report.faults[0].phase == "update" and "# update" in code(report.faults[0].line), report


def test_gradients_of_a_module_and_of_its_recording():
    model = Attention()
    port = functools.partial(attention, params_of(model))
    for theirs in (
        model,
        pt.record(model, X[0], grad=True),
        copy.deepcopy(model).requires_grad_(False),
    ):
        report = pt.verify(port, theirs, X[0], grad=True)
        assert report.ok and report.gradient_error < 1e-5, report
    assert all(it.grad is None for it in model.parameters())
    (fault,) = pt.verify(port, Attention(detach=True), X[0], grad=True).faults
    assert fault.phase == "backward" and "# detach" in code(fault.reference_line)


def test_gradients_in_bfloat16():
    model = Attention().bfloat16()
    params = jax.tree.map(lambda it: jnp.asarray(it, "bfloat16"), params_of(model))
    assert pt.verify(lambda x: attention(params, x.astype("bfloat16")), model, X[0], grad=True)
    assert model.q.weight.dtype == torch.bfloat16


def test_a_weight_that_only_the_port_trains():
    model = Attention()
    port = functools.partial(attention, params_of(model))
    model.v.weight.requires_grad_(False)
    report = pt.verify(port, model, X[0], grad=True)
    assert "does not train" in str(report) and "v.weight" in str(report), report
    assert pt.verify(port, model, X[0], grad=True, ignore="v.weight")


def test_a_gradient_that_is_nan_at_zero():
    x = X[0] * np.float32([1, 1, 1, 1, 1, 0])[:, None]

    def port(x):
        length = jnp.linalg.norm(x, axis=-1, keepdims=True)  # norm
        return x / jnp.maximum(length, 1e-12)

    report = pt.verify(port, lambda x: torch.nn.functional.normalize(x), x, grad=True)
    (fault,) = report.faults
    assert fault.phase == "backward" and "NaN" in fault.facts[0] and "# norm" in code(fault.line)


@pytest.mark.parametrize("momentum, words", [(0.99, "1 - m"), (0.9, "unbiased")])
def test_batch_statistics_count(momentum, words):
    reference, model = torch.nn.BatchNorm1d(8), nn.BatchNorm(False, momentum=momentum)
    variables = model.init(jax.random.key(0), X[0])
    report = pt.verify(lambda x: model.apply(variables, x, mutable="batch_stats"), reference, X[0])
    assert report.faults[0].phase == "state" and words in str(report), report
    assert not reference.running_mean.any() and reference.num_batches_tracked == 0


def test_state_that_the_port_does_not_return_leaves_it_inconclusive():
    reference, model = torch.nn.BatchNorm1d(8), nn.BatchNorm(False)
    variables = model.init(jax.random.key(0), X[0])

    def port(x):
        return model.apply(variables, x, mutable="batch_stats")[0]

    report = pt.verify(port, reference, X[0])
    assert report.verdict == "inconclusive" and 'ignore=["running_mean", "running_var"]' in str(
        report
    )
    assert pt.verify(port, reference, X[0], ignore=["running_mean", "running_var"])


@pytest.mark.parametrize("decay", [0.01, 1e-4])
def test_a_jitted_step_of_a_train_state_that_it_donates(decay):
    model = Attention()
    optimizer, tx = (
        torch.optim.AdamW(model.parameters(), 1e-3),
        optax.adamw(1e-3, weight_decay=decay),
    )
    params = jax.tree.map(jnp.asarray, params_of(model))
    state = train_state.TrainState.create(apply_fn=attention, params=params, tx=tx)

    def reference(x, y):
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x, y):
        loss, grads = jax.value_and_grad(lambda p: ((attention(p, x) - y) ** 2).mean())(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    report = pt.verify(step, reference, state, X[0], Y[0], reference_inputs=(X[0], Y[0]))
    assert report.ok == (decay == 0.01), report
    assert pt.verify(lambda x, y: step(state, x, y), reference, X[0], Y[0]).ok == report.ok
    assert not state.params["q.weight"].is_deleted()


def test_a_step_agrees_although_a_weight_is_for_a_flatten_in_another_order():
    torch.manual_seed(0)
    conv, head = torch.nn.Conv2d(3, 8, 2, 2), torch.nn.Linear(128, 10)
    model = torch.nn.Sequential(conv, torch.nn.ReLU(), torch.nn.Flatten(), head)
    optimizer, tx = torch.optim.AdamW(model.parameters()), optax.adamw(1e-3, weight_decay=0.01)
    kernel, bias, matrix, offset = (it.detach().numpy().copy() for it in model.parameters())
    matrix = matrix.reshape(10, 8, 16).transpose(2, 1, 0).reshape(128, 10)
    params = {"kernel": kernel.transpose(2, 3, 1, 0), "bias": bias}, matrix, offset

    def reference(x):
        model(x.permute(0, 3, 1, 2)).square().mean().backward()
        optimizer.step()

    def loss(params, x):
        features = nn.relu(nn.Conv(8, (2, 2), 2).apply({"params": params[0]}, x))
        return jnp.square(features.reshape(len(x), -1) @ params[1] + params[2]).mean()

    def port(x):
        updates, _ = tx.update(jax.grad(loss)(params, x), tx.init(params), params)
        return optax.apply_updates(params, updates)

    report = pt.verify(
        port, reference, np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype("f4")
    )
    assert report.ok, report


@pytest.mark.parametrize(
    "mix", [lambda z, n, h: z * n + (1 - z) * h, lambda z, n, h: (1 - z) * z + z * h]
)
def test_a_mistake_in_a_cell_is_found_in_each_step_although_the_first_state_is_zeros(mix):
    torch.manual_seed(0)
    layer = torch.nn.GRU(16, 16)
    w_x, w_h, b_x, b_h = (it.detach().numpy().T for it in layer.parameters())

    def cell(h, x):
        (r, z, n), (r_h, z_h, n_h) = jnp.split(x @ w_x + b_x, 3, 1), jnp.split(h @ w_h + b_h, 3, 1)
        h = mix(jax.nn.sigmoid(z + z_h), jnp.tanh(n + jax.nn.sigmoid(r + r_h) * n_h), h)
        return h, h

    xs = np.random.default_rng(0).standard_normal((20, 4, 16), np.float32)
    report = pt.verify(lambda xs: jax.lax.scan(cell, jnp.zeros((4, 16)), xs)[1], layer, xs)
    (fault,) = report.faults
    assert [it.step for it in fault.occurrences] == list(range(20))
    assert "lambda z, n, h" in code(fault.line)
    assert "Everything else agrees" in str(report)


def test_a_table_that_the_port_computes_need_not_be_trained_where_the_reference_freezes_it():
    def table():
        return np.sin(np.arange(48, dtype=np.float32)).reshape(6, 8)

    class Positions(Attention):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.tensor(table()), requires_grad=False)

        def forward(self, x):
            return super().forward(x + self.table)

    model = Positions()
    params = params_of(Attention())
    report = pt.verify(lambda x: attention(params, x + table()), model, X[0], grad=True)
    assert report.ok, report


class Normed(nn.Module):
    stops: bool = False

    @nn.compact
    def __call__(self, x):
        h = nn.relu(nn.BatchNorm(True, name="norm")(x))
        h = jax.lax.stop_gradient(h) if self.stops else h  # stop
        return x + h


def test_running_statistics_in_a_closure_are_not_trained_and_a_stop_after_a_relu_is_placed():
    class Reference(torch.nn.BatchNorm1d):
        def forward(self, x):
            return x + super().forward(x).relu()

    reference = Reference(8).eval()
    tensors = reference.weight, reference.bias, reference.running_mean, reference.running_var
    scale, bias, mean, var = np.random.default_rng(0).uniform(0.5, 1, (4, 8)).astype("float32")
    for tensor, values in zip(tensors, (scale, bias, mean, var), strict=True):
        tensor.data = torch.tensor(values)
    variables = {
        "params": {"norm": {"scale": scale, "bias": bias}},
        "batch_stats": {"norm": {"mean": mean, "var": var}},
    }
    report = pt.verify(lambda x: Normed().apply(variables, x), reference, X[0], grad=True)
    assert report.ok, report
    report = pt.verify(lambda x: Normed(True).apply(variables, x), reference, X[0], grad=True)
    assert "# stop" in code(report.faults[0].line), report
