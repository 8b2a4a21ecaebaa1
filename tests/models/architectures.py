"""More Flax models to port weights into, named as different authors would name them."""

import dataclasses
import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from tests.models.faulty import rotate


class ResNetBlock(nn.Module):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x):
        conv = functools.partial(nn.Conv, use_bias=False)
        norm = functools.partial(nn.BatchNorm, use_running_average=True)
        if self.bottleneck:
            y = nn.relu(norm()(conv(self.width, (1, 1))(x)))
            y = nn.relu(norm()(conv(self.width, (3, 3), self.stride, padding=1)(y)))
            y = norm()(conv(4 * self.width, (1, 1))(y))
        else:
            y = nn.relu(norm()(conv(self.width, (3, 3), self.stride, padding=1)(x)))
            y = norm()(conv(self.width, (3, 3), padding=1)(y))
        if x.shape != y.shape:
            x = conv(y.shape[-1], (1, 1), self.stride, name="conv_proj")(x)
            x = norm(name="norm_proj")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    stages: tuple
    bottleneck: bool

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(64, (7, 7), 2, padding=3, use_bias=False, name="conv_init")(x)
        x = nn.relu(nn.BatchNorm(use_running_average=True, name="bn_init")(x))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for stage, depth in enumerate(self.stages):
            for i in range(depth):
                x = ResNetBlock(64 << stage, 2 if stage and not i else 1, self.bottleneck)(x)
        return nn.Dense(1000)(x.mean((1, 2)))


@dataclasses.dataclass(frozen=True)
class LlamaConfig:
    """By default SmolLM2-135M, scanned on axis 1 and with an axis for its heads."""

    vocabulary: int = 49152
    width: int = 576
    hidden: int = 1536
    depth: int = 30
    heads: tuple[int, int, int] = (9, 3, 3)
    base: float = 1e5
    eps: float = 1e-5
    scan_axis: int | None = 1
    activation: Any = nn.silu
    unusual: bool = False
    """Interleaved rotary rows, `1 + scale` norms, flat layers made in reverse, and no names."""


def _norm(module, x, name, nonsense):
    config = module.config
    if not config.unusual:
        return nn.RMSNorm(config.eps, name=name)(x)
    scale = module.param(nonsense, nn.initializers.zeros, (config.width,))
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.eps) * (1 + scale)


class LlamaLayer(nn.Module):
    config: LlamaConfig

    def project(self, x, **shapes):
        """Applies a layer of each name and shape to all of `x` but its batch and position."""
        if not self.config.unusual:
            dense = functools.partial(nn.DenseGeneral, axis=tuple(range(2, x.ndim)), use_bias=False)
            return [dense(shape, name=name)(x) for name, shape in shapes.items()]
        x, shapes = x.reshape(*x.shape[:2], -1), reversed(shapes.values())
        return [nn.Dense(math.prod(s), False)(x).reshape(*x.shape[:2], *s) for s in shapes][::-1]

    @nn.compact
    def __call__(self, x, _=None):
        config, width, hidden = self.config, (self.config.width,), (self.config.hidden,)
        q, k, v = ((count, config.width // config.heads[0]) for count in config.heads)
        q, k, v = self.project(_norm(self, x, "attention_norm", "plum"), wq=q, wk=k, wv=v)
        q, k = (rotate(it, config.base, config.unusual) for it in (q, k))
        x += self.project(jax.nn.dot_product_attention(q, k, v, is_causal=True), wo=width)[0]
        gate, up = self.project(_norm(self, x, "ffn_norm", "fig"), gate=hidden, up=hidden)
        return x + self.project(config.activation(gate) * up, down=width)[0], None


class Llama(nn.Module):
    """With grouped-query attention, a tied head and no biases."""

    config: LlamaConfig = LlamaConfig()

    @nn.compact
    def __call__(self, ids):
        config = self.config
        table, stack = (None, None) if config.unusual else ("token_embedder", "layers")
        embed = nn.Embed(config.vocabulary, config.width, name=table)
        x = embed(ids)
        if config.scan_axis is None:
            for _ in range(config.depth):
                x, _ = LlamaLayer(config)(x)
        else:
            axes, split = {"params": config.scan_axis}, {"params": True}
            layers = nn.scan(LlamaLayer, variable_axes=axes, split_rngs=split, length=config.depth)
            x, _ = layers(config, name=stack)(x, None)
        return embed.attend(_norm(self, x, "final_norm", "pear"))


class BertLayer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm(1e-12)(x + nn.MultiHeadDotProductAttention(12)(x))
        h = nn.gelu(nn.Dense(3072)(x), approximate=False)
        return nn.LayerNorm(1e-12)(x + nn.Dense(768)(h))


class DistilBert(nn.Module):
    """Every name is the one that Linen makes up."""

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(30522, 768)(ids) + nn.Embed(512, 768)(jnp.arange(ids.shape[1]))
        x = nn.LayerNorm(1e-12)(x)
        for _ in range(6):
            x = BertLayer()(x)
        h = nn.relu(nn.Dense(768)(x[:, 0]))
        return nn.Dense(2)(h)
