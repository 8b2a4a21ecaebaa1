"""A small language model goes on training after its code has changed."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import paramtree as pt

WIDTH, STEPS = 16, 300
ADAM = optax.adam(3e-3)
CHAIN = optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.constant_schedule(3e-3)))
SCAN = pt.Map("block_{i}/{*}", "blocks/{*}")


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        hidden = nn.gelu(nn.Dense(2 * WIDTH, name="up")(x))
        return x + nn.Dense(WIDTH, name="down")(hidden), None


class Model(nn.Module):
    layers: int = 2
    vocabulary: int = 20
    block: str = "block"

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, WIDTH, name="embed")(tokens)
        if self.block == "blocks":
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Block, length=self.layers, **axes)(name="blocks")(x, None)
        else:
            for i in range(self.layers):
                x, _ = Block(name=f"{self.block}_{i}")(x)
        return nn.Dense(self.vocabulary, name="head")(x)


def batch(step, vocabulary=20):
    """Tokens, and a successor for each that is right but for some noise."""
    rng = np.random.default_rng(step)
    tokens = rng.integers(vocabulary, size=64)
    noise = rng.integers(vocabulary, size=64)
    return tokens, np.where(rng.random(64) < 0.03, noise, (3 * tokens + 1) % 20)


def create(model, tx, seed=1):
    params = jax.jit(model.init)(jax.random.key(seed), jnp.zeros(1, int))["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=tx).replace(step=jnp.int32(0))


@jax.jit
def train_step(state, tokens, labels):
    def loss(params):
        logits = state.apply_fn({"params": params}, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


def train(state, steps, vocabulary=20):
    losses = []
    for _ in range(steps):
        state, loss = train_step(state, *batch(int(state.step), vocabulary))
        losses.append(float(loss))
    return state, losses


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    state, _ = train(create(Model(), ADAM, seed=0), STEPS)
    path = tmp_path_factory.mktemp("run")
    with ocp.CheckpointManager(path) as manager:
        manager.save(STEPS, args=ocp.args.StandardSave(state))
    return path, state


@pytest.mark.parametrize(
    ("block", "rule"), [("layer", pt.Rename("block_(.*)", r"layer_\1")), ("blocks", SCAN)]
)
def test_the_next_losses_are_those_of_the_uninterrupted_run(run, block, rule):
    path, uninterrupted = run
    resumed = pt.resume(path, create(Model(block=block), ADAM), rules=rule)
    np.testing.assert_allclose(train(resumed, 20)[1], train(uninterrupted, 20)[1], rtol=1e-4)


@functools.cache
def changed_model():
    return create(Model(layers=3, vocabulary=24, block="blocks"), CHAIN)


BY_HAND = [SCAN, pt.Resize("(blocks|embed|head)/.*", "overlap")]


def largest_ratio(state):
    """The most that the updates of new rows and layers exceed their neighbours', in ten steps."""
    ratios = []
    for _ in range(10):
        after, _ = train(state, 1, vocabulary=24)
        update = jax.tree.map(np.subtract, after.params, state.params)
        parts = [np.split(x, [2]) for x in jax.tree.leaves(update["blocks"])]
        parts += [
            np.split(x, [20]) for x in (update["embed"]["embedding"], update["head"]["kernel"].T)
        ]
        ratios += [np.sqrt(np.mean(new**2) / np.mean(old**2)) for old, new in parts]
        state = after
    return max(ratios)


def with_cold_moments(state):
    """Zeroes the second moments of what is new, as a plain merge of the whole state would."""
    nu = jax.tree.map(np.array, optax.tree_utils.tree_get(state.opt_state, "nu"))
    for x in jax.tree.leaves(nu["blocks"]):
        x[2:] = 0
    nu["embed"]["embedding"][20:] = nu["head"]["kernel"][:, 20:] = nu["head"]["bias"][20:] = 0
    return state.replace(opt_state=optax.tree_utils.tree_set(state.opt_state, nu=nu))


def test_new_rows_and_layers_start_with_updates_like_their_neighbours(run):
    resumed = pt.resume(run[0], changed_model(), rules=BY_HAND)
    assert largest_ratio(resumed) < 2 < largest_ratio(with_cold_moments(resumed))


def test_the_drafted_rules_keep_the_loss_through_many_changes_at_once(run):
    with pytest.raises(pt.MismatchError) as error:
        pt.resume(run[0], changed_model())
    draft = error.value.plan.suggestion
    drafted = pt.resume(run[0], changed_model(), draft.dont_load, rules=draft.rules)
    by_hand = pt.resume(run[0], changed_model(), rules=BY_HAND)
    before, untrained = np.mean(train(run[1], 20)[1]), np.mean(train(changed_model(), 20)[1])
    after = np.mean(train(drafted, 20)[1])
    assert after == pytest.approx(np.mean(train(by_hand, 20)[1]), rel=0.05)
    assert after < 2 * before < untrained / 2


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.fc = nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.drop = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return x + self.drop(self.norm(self.fc(x)))


class Net(nnx.Module):
    def __init__(self, seed, scan=False):
        rngs, self.scan = nnx.Rngs(seed), scan
        if scan:
            self.stack = nnx.split_rngs(splits=2)(nnx.vmap(lambda rngs: Layer(rngs)))(rngs)
        else:
            self.layers = nnx.List([Layer(rngs) for _ in range(2)])

    def __call__(self, x):
        if self.scan:
            return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.stack)
        return self.layers[1](self.layers[0](x))


def nnx_state(seed, scan=False):
    model = Net(seed, scan)
    return {"model": model, "optimizer": nnx.Optimizer(model, ADAM, wrt=nnx.LoRAParam)}


@nnx.jit
def nnx_step(model, optimizer):
    x = jnp.sin(jnp.arange(32.0)).reshape(8, 4)
    loss, grads = nnx.value_and_grad(
        lambda model: jnp.mean(model(x) ** 2), argnums=nnx.DiffState(0, nnx.LoRAParam)
    )(model)
    optimizer.update(model, grads)
    return loss


def test_nnx_goes_on_with_its_dropout_statistics_and_lora_moments_after_a_move_to_scan(tmp_path):
    state = nnx_state(0)
    for _ in range(5):
        nnx_step(**state)
    with ocp.CheckpointManager(tmp_path) as manager:
        items = {name: ocp.args.StandardSave(nnx.state(x)) for name, x in state.items()}
        manager.save(5, args=ocp.args.Composite(**items))
    with pytest.raises(pt.MismatchError, match="rngs"):
        pt.resume(
            tmp_path,
            nnx_state(1, True),
            rules=[pt.Map("layers/{i}/{m:fc,norm}/{*}", "stack/{m}/{*}")],
        )
    resumed = pt.resume(tmp_path, nnx_state(1, True), rules=pt.Map("layers/{i}/{*}", "stack/{*}"))
    assert resumed["optimizer"].step[...] == 5
    losses = [[nnx_step(**x) for _ in range(5)] for x in (resumed, state)]
    np.testing.assert_allclose(*losses, rtol=1e-5)
    anew = pt.resume(tmp_path, nnx_state(1), nnx.LoRAParam)
    assert not anew["model"].layers[0].fc.lora.lora_b[...].any()
    assert anew["model"].layers[0].drop.rngs.count[...] == 5
