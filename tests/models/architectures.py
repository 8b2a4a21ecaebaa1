"""More Flax models to port weights into, named as different authors would name them."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp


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


def _rotate(x, theta):
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * theta ** (-jnp.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class LlamaLayer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        dense = functools.partial(nn.DenseGeneral, use_bias=False)
        h = nn.RMSNorm(1e-5, name="attention_norm")(x)
        q, k, v = (dense((n, 64), name=f"w{w}")(h) for w, n in zip("qkv", (9, 3, 3), strict=True))
        h = jax.nn.dot_product_attention(_rotate(q, 1e5), _rotate(k, 1e5), v, is_causal=True)
        x = x + dense(576, axis=(-2, -1), name="wo")(h)
        h = nn.RMSNorm(1e-5, name="ffn_norm")(x)
        h = nn.silu(dense(1536, name="gate")(h)) * dense(1536, name="up")(h)
        return x + dense(576, name="down")(h), None


class SmolLM(nn.Module):
    """Scanned on axis 1, with grouped-query attention and no biases."""

    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(49152, 576, name="token_embedder")
        layers = nn.scan(
            LlamaLayer, variable_axes={"params": 1}, split_rngs={"params": True}, length=30
        )
        x, _ = layers(name="layers")(embed(ids), None)
        return embed.attend(nn.RMSNorm(1e-5, name="final_norm")(x))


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
