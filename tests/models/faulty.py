"""Ports of ResNet, Llama and Whisper. Each is right, unless it is given the names of faults.

A line that a fault can change ends in a comment with the fault's name.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

import paramtree as pt
from tests.models.ports import Mlp, tower


class ConvNorm(nn.Module):
    width: int
    window: int
    stride: int
    faults: tuple

    @nn.compact
    def __call__(self, x):
        padding = "SAME" if "same" in self.faults else self.window // 2
        conv = functools.partial(nn.Conv, padding=padding, use_bias=False, name="conv")
        x = conv(self.width, (self.window,) * 2, self.stride, dtype=x.dtype)(x)  # same
        eps = 1e-3 if "epsilon" in self.faults else 1e-5
        return nn.BatchNorm(True, epsilon=eps, dtype=x.dtype, name="norm")(x)  # epsilon


class ResBlock(nn.Module):
    width: int
    stride: int
    faults: tuple

    @nn.compact
    def __call__(self, x):
        y = ConvNorm(self.width, 3, self.stride, self.faults, name="first")(x)
        y = y if "no relu" in self.faults else nn.relu(y)
        y = ConvNorm(self.width, 3, 1, self.faults, name="second")(y)
        if x.shape != y.shape:
            x = ConvNorm(self.width, 1, self.stride, self.faults, name="shortcut")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    config: Any
    faults: tuple = ()

    @nn.compact
    def __call__(self, x):
        x = nn.relu(ConvNorm(self.config.embedding_size, 7, 2, self.faults, name="stem")(x))
        padding = "SAME" if "pool" in self.faults else [(1, 1), (1, 1)]
        x = nn.max_pool(x, (3, 3), (2, 2), padding)  # pool
        for stage, width in enumerate(self.config.hidden_sizes):
            for i in range(self.config.depths[stage]):
                stride = 2 if stage and not i else 1
                x = ResBlock(width, stride, self.faults, name=f"block_{stage}_{i}")(x)
        return nn.Dense(self.config.num_labels, name="head")(x.mean((1, 2)))


class RmsNorm(nnx.Module):
    def __init__(self, config, faults):
        self.scale = nnx.Param(jnp.ones(config.hidden_size))
        self.eps, self.faults = config.rms_norm_eps, faults

    def __call__(self, x):
        wide = x.astype(jnp.float32)
        y = (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + self.eps)).astype(x.dtype)
        return y * (1 + self.scale[...] if "offset" in self.faults else self.scale[...])  # offset


def rotate(x, base, interleaved):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * base ** (-jnp.arange(half) / half)  # base
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    turned = [a * cos - b * sin, b * cos + a * sin]  # interleaved
    return jnp.stack(turned, -1 if interleaved else -2).reshape(x.shape)


class Attention(nnx.Module):
    def __init__(self, config, faults, rngs):
        linear = functools.partial(nnx.Linear, config.hidden_size, use_bias=False, rngs=rngs)
        self.head, self.faults = config.head_dim, faults
        self.base = config.rope_parameters["rope_theta"] * (50 if "base" in faults else 1)
        self.q = linear(config.hidden_size)
        self.k = linear(config.num_key_value_heads * self.head)
        self.v = linear(config.num_key_value_heads * self.head)
        self.o = linear(config.hidden_size)

    def __call__(self, x):
        q, k, v = (f(x).reshape(*x.shape[:2], -1, self.head) for f in (self.q, self.k, self.v))
        q, k = (rotate(it, self.base, "interleaved" in self.faults) for it in (q, k))
        k, v = (jnp.repeat(it, q.shape[2] // k.shape[2], 2) for it in (k, v))
        width = x.shape[-1] if "scale" in self.faults else self.head
        logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) / width**0.5  # scale
        if "no mask" not in self.faults:
            logits = jnp.where(jnp.tri(x.shape[1], dtype=bool), logits, -1e30)
        weights = jax.nn.softmax(logits)  # no mask
        heads = jnp.einsum("bhqk,bkhd->bhqd", weights, v)
        heads = heads if "heads" in self.faults else heads.swapaxes(1, 2)
        return self.o(heads.reshape(x.shape))  # heads


class GatedMlp(nnx.Module):
    def __init__(self, config, rngs):
        sizes = config.hidden_size, config.intermediate_size
        self.gate = nnx.Linear(*sizes, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(*sizes, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(*sizes[::-1], use_bias=False, rngs=rngs)

    def __call__(self, x):
        return self.down(nnx.silu(self.gate(x)) * self.up(x))  # gate and up


class LlamaLayer(nnx.Module):
    def __init__(self, config, faults, rngs):
        self.norm1, self.norm2 = RmsNorm(config, faults), RmsNorm(config, faults)
        self.attn, self.mlp = Attention(config, faults, rngs), GatedMlp(config, rngs)

    def __call__(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Llama(nnx.Module):
    """Its layers are stacked, rematerialized and scanned."""

    def __init__(self, config, faults=(), dtype="float32"):
        rngs = nnx.Rngs(0)
        keys = jax.random.split(rngs(), config.num_hidden_layers)
        self.embed = nnx.Embed(config.vocab_size, config.hidden_size, dtype=dtype, rngs=rngs)
        self.layers = nnx.vmap(lambda key: LlamaLayer(config, faults, nnx.Rngs(key)))(keys)
        self.norm = RmsNorm(config, faults)
        self.head = nnx.Linear(config.hidden_size, config.vocab_size, use_bias=False, rngs=rngs)

    def __call__(self, ids):
        step = nnx.remat(lambda x, layer: layer(x))
        x = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(self.embed(ids), self.layers)
        return self.head(self.norm(x))


def llama_rules(faults=()):
    """The rules for the `state_dict` of transformers' Llama."""
    at, mlp = "model.layers.{i}", {"gate": "gate", "up": "up", "down": "down"}
    if "gate and up" in faults:
        mlp |= {"gate": "up", "up": "gate"}
    turn = "o n -> i n o"
    return [
        pt.Map("model.embed_tokens.weight", "embed/embedding"),
        pt.Map(f"{at}.input_layernorm.weight", "layers/norm1/scale"),
        pt.Map(f"{at}.post_attention_layernorm.weight", "layers/norm2/scale"),
        *(
            pt.Map(f"{at}.self_attn.{x}_proj.weight", f"layers/attn/{x}/kernel", turn)
            for x in "qkvo"
        ),
        *(
            pt.Map(f"{at}.mlp.{a}_proj.weight", f"layers/mlp/{b}/kernel", turn)
            for a, b in mlp.items()
        ),
        pt.Map("model.norm.weight", "norm/scale"),
        pt.Map("lm_head.weight", "head/kernel", "o n -> n o"),
    ]


class DecoderBlock(nn.Module):
    heads: int
    faults: tuple

    @nn.compact
    def __call__(self, x, audio):
        attention = functools.partial(nn.MultiHeadDotProductAttention, self.heads)
        mask = None if "no mask" in self.faults else nn.make_causal_mask(x[..., 0])
        x += attention(name="attn")(nn.LayerNorm(1e-5, name="ln1")(x), mask=mask)  # no mask
        x += attention(name="cross")(nn.LayerNorm(1e-5, name="ln_cross")(x), audio)
        return x + Mlp(4 * x.shape[-1], False, name="mlp")(nn.LayerNorm(1e-5, name="ln2")(x))


class Whisper(nn.Module):
    """Takes its spectrogram with the channels last."""

    config: Any
    faults: tuple = ()

    @nn.compact
    def __call__(self, mel, ids):
        config, gelu = self.config, functools.partial(nn.gelu, approximate=False)
        width, heads = config.d_model, config.encoder_attention_heads
        padding = "SAME" if "same" in self.faults else 1
        audio = gelu(nn.Conv(width, (3,), padding=1, name="conv1")(mel))
        audio = gelu(nn.Conv(width, (3,), 2, padding=padding, name="conv2")(audio))  # same
        audio += self.param("audio_pos", nn.initializers.zeros, audio.shape[1:])
        audio = tower(audio, config.encoder_layers, True, heads, 1e-5, False, False)
        audio = nn.LayerNorm(1e-5, name="ln_audio")(audio)
        tok = nn.Embed(config.vocab_size, width, name="tok")
        positions = jnp.arange(ids.shape[1]) + ("positions" in self.faults)
        table = nn.Embed(config.max_target_positions, width, name="pos")
        x = tok(ids) + table(positions)  # positions
        for i in range(config.decoder_layers):
            x = DecoderBlock(heads, self.faults, name=f"decoder_{i}")(x, audio)
        return tok.attend(nn.LayerNorm(1e-5, name="ln_f")(x))
