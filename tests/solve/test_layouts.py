"""Ports whose names say nothing are solved by running them beside PyTorch."""

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.models.architectures import Llama, LlamaConfig
from tests.support import normal

torch = pytest.importorskip("torch")
pairs = pytest.importorskip("tests.verify.pairs")
F, Layer = torch.nn.functional, torch.nn


class Torch(torch.nn.Module):
    """A PyTorch model from a function and its layers."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)
        pairs.randomized(self)

    def forward(self, *inputs):
        return self.run(self, *inputs)


class Flax(nn.Module):
    """A Linen model from a function, whose layers get names such as `Dense_0`."""

    run: object

    @nn.compact
    def __call__(self, *inputs):
        return self.run(*inputs)


def solve(port, reference, *inputs, nchw=False):
    """Returns the suggestion, and the largest error of the outputs once its rules are loaded."""
    theirs = [np.moveaxis(x, -1, 1) for x in inputs] if nchw else inputs
    variables, stored = (
        jax.eval_shape(port.init, jax.random.key(0), *inputs),
        reference.state_dict(),
    )
    suggestion = pt.suggest_rules(
        stored,
        variables,
        reference=reference,
        inputs=inputs,
        reference_inputs=theirs,
        apply=port.apply,
    )
    rules = eval(repr(suggestion.rules), {name: getattr(pt, name) for name in pt.__all__})
    outputs = port.apply(pt.merge_params(stored, variables, rules=rules), *inputs)
    with torch.no_grad():
        expected = reference(*map(torch.asarray, theirs))
    expected = np.asarray(getattr(expected, "logits", expected))
    expected = np.moveaxis(expected, 1, -1) if expected.ndim == 4 else expected
    return suggestion, np.abs(outputs - expected).max()


def assert_solved(*args, most_rules, **options):
    suggestion, error = solve(*args, **options)
    assert (suggestion.unsure, suggestion.verification.ok) == ([], True), suggestion
    assert error < 1e-4 and len(suggestion.rules) <= most_rules, suggestion
    return suggestion


def test_square_layers_that_are_stored_in_another_order_than_they_run():
    layers = {name: Layer.Linear(8, 8) for name in "abc"}
    reference = Torch(lambda m, x: m.a(m.c(m.b(x).relu()).relu()), **layers)
    port = Flax(
        lambda x: nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(8), nn.relu, nn.Dense(8)])(x)
    )
    assert_solved(port, reference, normal(4, 8), most_rules=3)


def test_flatten_order_and_batch_statistics():
    def run(m, x):
        return m.fc(m.bn(m.conv(x)).relu().flatten(1))

    def port(x):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(4, (3, 3), padding="VALID")(x)))
        return nn.Dense(5)(x.reshape(len(x), -1))

    layers = {"conv": Layer.Conv2d(4, 4, 3), "bn": Layer.BatchNorm2d(4), "fc": Layer.Linear(48, 5)}
    assert_solved(Flax(port), Torch(run, **layers), normal(2, 5, 6, 4), nchw=True, most_rules=4)


def test_a_unet_with_a_projection_that_is_unflattened_and_default_transposed_convolutions():
    def run(m, x):
        low = m.down(x).relu()
        low = low + m.mix(low.mean((2, 3))).reshape(low.shape)
        return m.out(torch.cat([m.up(low), x], 1))

    def port(x):
        low = nn.relu(nn.Conv(4, (2, 2), 2)(x))
        low = low + nn.Dense(24)(low.mean((1, 2))).reshape(low.shape)
        return nn.Conv(2, (3, 3))(
            jnp.concatenate([nn.ConvTranspose(4, (2, 2), (2, 2))(low), x], -1)
        )

    layers = {"down": Layer.Conv2d(4, 4, 2, 2), "up": Layer.ConvTranspose2d(4, 4, 2, 2)}
    layers |= {"mix": Layer.Linear(4, 24), "out": Layer.Conv2d(8, 2, 3, padding=1)}
    assert_solved(Flax(port), Torch(run, **layers), normal(2, 4, 6, 4), nchw=True, most_rules=5)


def test_self_against_cross_attention():
    def port(x, memory):
        for _ in range(2):
            x = nn.LayerNorm(1e-5)(x + nn.MultiHeadAttention(2)(x))
            x = nn.LayerNorm(1e-5)(x + nn.MultiHeadAttention(2)(x, memory))
            hidden = nn.relu(nn.Dense(8)(x))
            x = nn.LayerNorm(1e-5)(x + nn.Dense(8)(hidden))
        return x

    layer = Layer.TransformerDecoderLayer(8, 2, 8, batch_first=True)
    reference = pairs.randomized(Layer.TransformerDecoder(layer, 2))
    assert_solved(Flax(port), reference, normal(2, 5, 8), normal(2, 3, 8, seed=1), most_rules=24)


def llama(scan, activation=nn.silu):
    sizes = {"vocabulary": 50, "width": 32, "hidden": 48, "depth": 2, "heads": (4, 2, 2)}
    options = {"scan_axis": 0 if scan else None, "activation": activation, "unusual": True}
    return Llama(LlamaConfig(**sizes, **options, base=1e4, eps=1e-6))


def tiny_llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 50, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = pairs.transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True)
    return pairs.randomized(pairs.transformers.LlamaForCausalLM(config))


TOKENS = np.arange(12).reshape(2, 6) * 7 % 50


@pytest.mark.parametrize("scan", [True, False])
def test_interleaved_rotary_rows_and_norms_that_add_one(scan):
    assert_solved(llama(scan), tiny_llama(), TOKENS, most_rules=12)


def test_a_fault_in_the_code_still_gets_the_right_rules_and_is_shown():
    suggestion, error = solve(llama(True, nn.gelu), tiny_llama(), TOKENS)
    assert error > 1e-3 and not suggestion.verification.ok
    assert "activation(gate)" in str(suggestion)
    assert suggestion.rules == solve(llama(True), tiny_llama(), TOKENS)[0].rules


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_layer(kind):
    cell = nn.OptimizedLSTMCell if kind == "LSTM" else nn.GRUCell
    layers = {"rnn": getattr(Layer, kind)(6, 6, batch_first=True), "fc": Layer.Linear(6, 3)}
    reference = Torch(lambda m, x: m.fc(m.rnn(x)[0]), **layers)
    port = Flax(lambda x: nn.Dense(3)(nn.RNN(cell(6))(x)))
    assert_solved(port, reference, normal(2, 4, 6), most_rules=21)


def test_an_lstm_with_another_order_of_gates():
    class Port(nn.Module):
        @nn.compact
        def __call__(self, xs):
            inputs, hidden = nn.Dense(20), nn.Dense(20, False)
            h = c = jnp.zeros((2, 5))
            for x in xs.swapaxes(0, 1):
                i, g, f, o = jnp.split(inputs(x) + hidden(h), 4, -1)
                c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
                h = nn.sigmoid(o) * jnp.tanh(c)
            return h

    reference = Torch(lambda m, x: m.rnn(x)[0][:, -1], rnn=Layer.LSTM(3, 5, batch_first=True))
    assert_solved(Port(), reference, normal(2, 4, 3), most_rules=16)


def test_a_fused_projection_with_a_scale_folded_into_its_neighbour():
    def run(m, x):
        return m.out(torch.softmax(m.q(x) * 0.5 @ m.k(x).mT, -1) @ m.v(x))

    def port(x):
        q, (k, v) = nn.Dense(4)(x), jnp.split(nn.Dense(8)(x), 2, -1)
        return nn.Dense(6)(nn.softmax(q @ k.mT) @ v)

    layers = {name: Layer.Linear(6, 4) for name in "qkv"} | {"out": Layer.Linear(4, 6)}
    assert_solved(Flax(port), Torch(run, **layers), normal(2, 5, 6), most_rules=5)


def test_a_bias_that_the_stored_layer_lacks_is_left_alone():
    layers = {"a": Layer.Linear(8, 8, bias=False), "b": Layer.Linear(8, 8), "c": Layer.Linear(8, 8)}
    reference = Torch(lambda m, x: m.c(m.a(x).tanh() * m.b(x)), **layers)

    def gated(x):
        x = jnp.tanh(nn.Dense(8)(x)) * nn.Dense(8)(x)
        return nn.Dense(8)(x)

    port, x = Flax(gated), normal(4, 8)
    variables, stored = port.init(jax.random.key(0), x), reference.state_dict()
    found = pt.suggest_rules(stored, variables, reference=reference, inputs=(x,), apply=port.apply)
    assert (found.unsure, found.unmatched) == ([], ["params/Dense_0/bias"])
    merged = pt.merge_params(stored, variables, found.dont_load, rules=found.rules)
    expected = reference(torch.asarray(x)).detach()
    np.testing.assert_allclose(port.apply(merged, x), expected, atol=1e-5)


@pytest.mark.parametrize("key_heads, fused", [(6, False), (6, True), (2, False)])
def test_query_key_and_value_that_are_interleaved_by_head(key_heads, fused):
    widths = [24, 4 * key_heads, 4 * key_heads]

    def run(m, x):
        groups = m.qkv(x).unflatten(-1, (key_heads, -1))
        parts = groups.split([width // key_heads for width in widths], -1)
        q, k, v = (part.reshape(2, 5, -1, 4).transpose(1, 2) for part in parts)
        heads = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return m.out(heads.transpose(1, 2).flatten(2))

    def port(x):
        parts = jnp.split(nn.Dense(72)(x), 3, -1) if fused else [nn.Dense(n)(x) for n in widths]
        heads = jax.nn.dot_product_attention(*(part.reshape(2, 5, -1, 4) for part in parts))
        return nn.Dense(24)(heads.reshape(x.shape))

    reference = Torch(run, qkv=Layer.Linear(24, sum(widths)), out=Layer.Linear(24, 24))
    assert_solved(Flax(port), reference, normal(2, 5, 24), most_rules=6)


@pytest.mark.parametrize("joined", [False, True])
def test_experts_that_only_the_reference_routes_tokens_to(joined):
    def run(m, x):
        weights, chosen = m.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for at in range(5):
            rows, rank = torch.where(chosen == at)
            if joined:
                y = F.linear(F.linear(x[rows], m.up[at]).relu(), m.down[at])
            else:
                y = m.experts[at](x[rows])
            out[rows] += y * weights[rows, rank, None]
        return out

    class Port(nn.Module):
        @nn.compact
        def __call__(self, x):
            weights, chosen = jax.lax.top_k(nn.softmax(nn.Dense(5)(x)), 2)
            gates = (nn.one_hot(chosen, 5) * weights[..., None]).sum(1)
            kiwi = self.param("kiwi", nn.initializers.zeros, (5, 8, 12))
            date = self.param("date", nn.initializers.zeros, (5, 12, 8))
            return jnp.einsum("te,tef,efd->td", gates, nn.relu(x @ kiwi).swapaxes(0, 1), date)

    def expert():
        return Layer.Sequential(
            Layer.Linear(8, 12, False), Layer.ReLU(), Layer.Linear(12, 8, False)
        )

    layers = {"experts": Layer.ModuleList(expert() for _ in range(5))}
    if joined:
        layers = {"up": Layer.Parameter(torch.empty(5, 12, 8))}
        layers["down"] = Layer.Parameter(torch.empty(5, 8, 12))
    reference = Torch(run, router=Layer.Linear(8, 5), **layers)
    assert_solved(Port(), reference, normal(14, 8), most_rules=5)


def test_patches_that_are_merged_in_another_order():
    def run(m, x):
        return m.fc(torch.cat([x[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], -1)).sum(1)

    def port(x):
        patches = einops.rearrange(x, "b (h p) (w q) c -> b h w (p q c)", p=2, q=2)
        return nn.Dense(10, False)(patches).sum(1)

    reference = Torch(run, fc=Layer.Linear(24, 10, False))
    assert_solved(Flax(port), reference, normal(2, 4, 4, 6), most_rules=1)


def test_channels_that_only_the_reference_shuffles_though_some_are_dead():
    def run(m, x):
        return m.b(m.a(x).relu().unflatten(1, (3, 8)).transpose(1, 2).flatten(1))

    def port(x):
        hidden = nn.relu(nn.Dense(24)(x))
        return nn.Dense(5)(hidden)

    reference = Torch(run, a=Layer.Linear(6, 24), b=Layer.Linear(24, 5))
    assert_solved(Flax(port), reference, normal(2, 6), most_rules=2)


def test_six_chunks_in_another_order():
    def model(x, a, b, c, d, e, f, tanh):
        h = x + c * tanh(x * (1 + b) + a)
        return h + f * tanh(h * (1 + e) + d)

    def port(x):
        b, a, c, e, d, f = jnp.split(nn.Dense(48)(x), 6, -1)
        return model(x, a, b, c, d, e, f, jnp.tanh)

    reference = Torch(
        lambda m, x: model(x, *m.fc(x).chunk(6, -1), torch.tanh), fc=Layer.Linear(8, 48)
    )
    assert_solved(Flax(port), reference, normal(4, 8), most_rules=4)


def test_patches_in_and_out_in_other_orders():
    def run(m, x):
        patches = m.out(m.embed(x).flatten(2).mT.tanh())
        return einops.rearrange(patches, "b (h w) (p q c) -> b c (h p) (w q)", h=2, p=2, q=2)

    def port(x):
        x = einops.rearrange(x, "b (h p) (w q) c -> b (h w) (p q c)", p=2, q=2)
        hidden = jnp.tanh(nn.Dense(7)(x))
        patches = nn.Dense(12)(hidden)
        return einops.rearrange(patches, "b (h w) (c p q) -> b (h p) (w q) c", h=2, p=2, q=2)

    reference = Torch(run, embed=Layer.Conv2d(3, 7, 2, 2), out=Layer.Linear(7, 12))
    assert_solved(Flax(port), reference, normal(2, 4, 6, 3), nchw=True, most_rules=2)


def test_a_flipped_window_is_not_judged_by_the_mean_that_a_norm_takes():
    def port(x):
        x = nn.ConvTranspose(4, (3, 3), padding="VALID")(x)
        return nn.GroupNorm(2, epsilon=1e-5)(x)

    layers = {"a": Layer.ConvTranspose2d(4, 4, 3), "b": Layer.GroupNorm(2, 4)}
    reference = Torch(lambda m, x: m.b(m.a(x)), **layers)
    assert_solved(Flax(port), reference, normal(2, 4, 5, 4), nchw=True, most_rules=2)
