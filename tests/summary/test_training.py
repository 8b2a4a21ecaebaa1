"""The figures that an MFU needs: of a whole step, a frozen backbone, fused kernels and resizing."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import paramtree as pt
from tests.models.costs import f32

X, UNIT = f32(8, 16), 8 * 16 * 16
PARAMS = {"a": f32(16, 16), "b": f32(16, 16)}


def loss(params, x):
    return jnp.tanh(jnp.tanh(x @ params["a"]) @ params["b"]).sum()


def macs(summary):
    total = summary.total
    return total.macs, total.backward_macs, total.recomputed_macs


def descend(loss):
    return lambda params, x: jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, x))


def accumulate(params, x):
    def add(total, part):
        return jax.tree.map(jnp.add, total, jax.grad(loss)(params, part)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), x.reshape(4, 2, 16))[0]


@pytest.mark.parametrize(
    ("step", "recomputed"),
    [
        (descend(loss), 0),
        (jax.jit(descend(loss)), 0),
        (descend(jax.jit(loss)), 0),
        (jax.value_and_grad(loss), 0),
        (accumulate, 0),
        (descend(jax.checkpoint(loss)), 2),
    ],
)
def test_a_whole_training_step_is_said_to_hold_its_backward_pass(step, recomputed):
    summary = pt.summarize(step, PARAMS, X)
    assert macs(summary) == (2 * UNIT, 3 * UNIT, recomputed * UNIT)  # x needs no gradient.
    assert any("backward" in note for note in summary.notes)
    whole = pt.summarize(step, PARAMS, X, backward=False)
    assert macs(whole) == ((5 + recomputed) * UNIT, None, None)
    assert any("backward" in note for note in whole.notes)


def test_a_loss_has_no_note_and_no_update():
    summary = pt.summarize(loss, PARAMS, X)
    assert (summary.notes, summary.total.update_flops) == ((), 0)


def test_a_gradient_that_only_feeds_a_loss_is_said_to_be_differentiated_again():
    def adapted(params, x):
        return loss(descend(loss)(params, x), x)

    def forces(params, x):
        return jax.grad(loss, 1)(params, x)

    for function, forward in (adapted, 7), (forces, 4):
        summary = pt.summarize(function, PARAMS, X)
        assert summary.total.macs == forward * UNIT
        assert "differentiated again" in summary.notes[0]
    assert pt.summarize(forces, PARAMS, PARAMS["a"]).total.macs == 4 * 16**3  # A weight's shape.
    step = pt.summarize(descend(lambda params, x: (forces(params, x) ** 2).sum()), PARAMS, X)
    assert step.total.macs == 4 * UNIT


def test_an_optimizers_products_are_in_neither_pass():
    def step(params, x):
        return jax.tree.map(lambda w, g: w - g @ g.T @ g, params, jax.grad(loss)(params, x))

    summary = pt.summarize(step, PARAMS, X)
    assert (*macs(summary), summary.total.update_macs) == (2 * UNIT, 3 * UNIT, 0, 4 * 16**3)
    assert "update" in str(summary)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(16, use_bias=False)(x)), None


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(16, (3,), strides=2, use_bias=False, name="stem")(x)
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        x, _ = nn.scan(nn.remat(Block), length=3, **axes)(name="backbone")(x, None)
        return nn.Dense(4, use_bias=False, name="head")(x)


STEM, HEAD, SIZE = 3 * UNIT, 8 * 16 * 4, 3 * 256 + 3 * 256 + 64
SEQUENCE = f32(1, 16, 16)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_train_states_step_has_the_figures_of_its_model(wrapped):
    def create(x):
        variables = Net().init(jax.random.key(0), x)
        params = variables if wrapped else variables["params"]
        return TrainState.create(apply_fn=Net().apply, params=params, tx=optax.adamw(1e-3))

    def evaluate(state, x, params=None):
        params = state.params if params is None else params
        return (state.apply_fn(params if wrapped else {"params": params}, x) ** 2).sum()

    @jax.jit
    def step(state, x):
        return state.apply_gradients(grads=jax.grad(evaluate, 2)(state, x, state.params))

    state = jax.eval_shape(create, SEQUENCE)
    for function in step, evaluate:
        summary = pt.summarize(function, state, SEQUENCE)
        assert macs(summary) == (STEM + 3 * UNIT + HEAD, STEM + 6 * UNIT + 2 * HEAD, 3 * UNIT)
        assert (summary.total.params, summary.total.state) == (SIZE, 2 * SIZE + 2)
        block = summary["backbone"]
        assert (block.params, block.calls, block.backward_macs) == (3 * 256, 3, 6 * UNIT)


@pytest.mark.parametrize("keys", [(0, 1), ("model", "opt"), ("weights", "moments")])
def test_optimizer_state_under_any_name_is_not_parameters(keys):
    adam = optax.adam(1e-3)

    def step(state, x):
        params, moments = (state[key] for key in keys)
        updates, moments = adam.update(jax.grad(loss)(params, x), moments)
        return optax.apply_updates(params, updates), moments

    state = dict(zip(keys, (PARAMS, jax.eval_shape(adam.init, PARAMS)), strict=True))
    total = pt.summarize(step, tuple(state.values()) if 0 in state else state, X).total
    assert (total.params, total.state) == (512, 1025)


def test_a_layer_that_the_loss_does_not_use_is_still_parameters():
    assert pt.summarize(descend(loss), PARAMS | {"pooler": f32(16, 16)}, X).total.params == 768


@pytest.mark.parametrize("jit", [lambda f: f, nnx.jit])
def test_a_step_that_updates_an_nnx_model_in_place(jit):
    def step(model, optimizer, x):
        value, grads = nnx.value_and_grad(lambda model: model(x).sum())(model)
        optimizer.update(model, grads)
        return value

    model = nnx.Sequential(*(nnx.Linear(16, 16, rngs=nnx.Rngs(0)) for _ in range(2)))
    summary = pt.summarize(jit(step), model, nnx.Optimizer(model, optax.adam(1), wrt=nnx.Param), X)
    assert (*macs(summary), summary.total.params) == (2 * UNIT, 3 * UNIT, 0, 544)
    assert summary["layers/1"].backward_macs == 2 * UNIT


def test_an_equinox_step_under_filter_jit():
    adam = optax.adam(1e-3)

    @eqx.filter_jit
    def step(model, moments, x):
        grads = eqx.filter_grad(lambda model: jax.vmap(model)(x).sum())(model)
        updates, moments = adam.update(grads, moments)
        return eqx.apply_updates(model, updates), moments

    model = eqx.nn.MLP(16, 16, 16, 1, key=jax.random.key(0))
    summary = pt.summarize(step, model, adam.init(eqx.filter(model, eqx.is_array)), X)
    assert (*macs(summary), summary.total.params) == (2 * UNIT, 3 * UNIT, 0, 544)


@pytest.mark.parametrize(
    ("frozen", "backward"),
    [
        (["stem", "backbone"], HEAD),
        ("(?!head).*", HEAD),
        ("params/backbone/.*", STEM + 3 * UNIT + 2 * HEAD),  # The stem's gradient passes through.
        (".*", 0),
    ],
)
def test_frozen_parameters_need_no_gradient(frozen, backward):
    summary = pt.summarize(Net(), SEQUENCE, frozen=frozen)
    assert macs(summary)[:2] == (STEM + 3 * UNIT + HEAD, backward)
    assert summary.total.params == SIZE and "frozen" in summary.notes[0]


def test_frozen_refuses_an_unknown_name_and_a_step():
    with pytest.raises(ValueError, match="did you mean 'backbone"):
        pt.summarize(Net(), SEQUENCE, frozen="bakbone")
    with pytest.raises(ValueError, match="takes its own gradient"):
        pt.summarize(descend(loss), PARAMS, X, frozen="a")


def tpu_flash(q):
    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

    return flash_attention(q, q, q, causal=True)


def splash(q):
    from jax.experimental.pallas.ops.tpu import splash_attention as ops

    mask = ops.MultiHeadMask([ops.FullMask((256, 256))] * 2)
    return jax.vmap(ops.make_splash_mha_single_device(mask))(q, q, q)


def gpu_flash(q, causal=False):
    ops = pytest.importorskip("jax.experimental.pallas.ops.gpu.attention")  # Gone in JAX 0.12.
    return ops.mha(*[q.swapaxes(1, 2)] * 3, None, causal=causal)


@pytest.mark.parametrize("attend", [tpu_flash, splash, gpu_flash, lambda q: gpu_flash(q, True)])
def test_flash_attention_recomputes_what_its_backward_pass_has_beyond_twice_the_forward(attend):
    product = 2 * 256 * 256 * 128

    def model(q, scale):
        return attend(q * scale).sum()

    for function in model, jax.grad(model):
        summary = pt.summarize(function, f32(1, 2, 256, 128), f32())
        # Both backward kernels make the scores again, and each makes their gradient. Splash
        # attention also sums the softmax's gradient with a small product.
        assert macs(summary) == (2 * product, pytest.approx(4 * product, 1e-3), 3 * product)
        assert summary.complete and "recomputed" in summary.notes[-1]


@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_resizing_has_no_macs_in_either_pass(method):
    def model(w, x):
        return jax.image.resize(x @ w, (1, 32, 32, 16), method) @ w

    summary = pt.summarize(model, f32(16, 16), f32(1, 8, 8, 16))
    small, large = 8 * 8 * 256, 32 * 32 * 256
    assert macs(summary) == (small + large, small + 2 * large, 0)
    assert "resize" in [op.name for op in summary.operations]


def test_frozen_takes_nnx_filters_and_all_but():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(8, 8, rngs=rngs), nnx.LoRALinear(8, 4, lora_rank=2, rngs=rngs)
    )

    def backward_macs(frozen):
        return pt.summarize(model, jnp.ones((1, 8)), frozen=frozen).total.backward_macs

    factors = 8 * 2 + 2 * (2 * 4)
    assert backward_macs(pt.all_but(nnx.LoRAParam)) == factors
    assert backward_macs(nnx.Not(nnx.LoRAParam)) == factors
    assert backward_macs(pt.all_but("layers/1")) == factors + 8 * 4
