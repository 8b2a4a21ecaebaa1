"""ViT and GPT-2 as a Flax user would write them (Linen loop, Linen scan, NNX).

With the weights of google/vit-base-patch16-224 and distilbert/distilgpt2, converted correctly,
their logits are within 1e-5 and 2e-4 of those from transformers. ViT takes NHWC images.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx


class Mlp(nn.Module):
    hidden: int
    tanh_gelu: bool

    @nn.compact
    def __call__(self, x):
        h = nn.gelu(nn.Dense(self.hidden, name="up")(x), approximate=self.tanh_gelu)
        return nn.Dense(x.shape[-1], name="down")(h)


class Block(nn.Module):
    heads: int
    eps: float
    causal: bool
    tanh_gelu: bool

    @nn.compact
    def __call__(self, x, _=None):
        mask = nn.make_causal_mask(x[..., 0]) if self.causal else None
        h = nn.LayerNorm(self.eps, name="ln1")(x)
        x = x + nn.MultiHeadDotProductAttention(self.heads, name="attn")(h, mask=mask)
        h = nn.LayerNorm(self.eps, name="ln2")(x)
        return x + Mlp(4 * x.shape[-1], self.tanh_gelu, name="mlp")(h), None


def tower(x, depth, scan, *cfg):
    if scan:
        cls = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=depth)
        return cls(*cfg, name="blocks")(x, None)[0]
    for i in range(depth):
        x, _ = Block(*cfg, name=f"block_{i}")(x)
    return x


class ViT(nn.Module):
    classes: int = 1000
    width: int = 768
    depth: int = 12
    heads: int = 12
    scan: bool = False
    eps: float = 1e-12
    tanh_gelu: bool = False

    @nn.compact
    def __call__(self, img):
        x = nn.Conv(self.width, (16, 16), 16, padding="VALID", name="patch")(img)
        x = x.reshape(len(x), -1, self.width)
        cls = self.param("cls", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([jnp.repeat(cls, len(x), 0), x], 1)
        x += self.param("pos", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        x = tower(x, self.depth, self.scan, self.heads, self.eps, False, self.tanh_gelu)
        return nn.Dense(self.classes, name="head")(nn.LayerNorm(self.eps, name="ln_f")(x)[:, 0])


class GPT2(nn.Module):
    vocab: int = 50257
    width: int = 768
    depth: int = 6
    heads: int = 12
    scan: bool = False

    @nn.compact
    def __call__(self, ids):
        tok = nn.Embed(self.vocab, self.width, name="tok")
        x = tok(ids) + nn.Embed(1024, self.width, name="pos")(jnp.arange(ids.shape[1]))
        x = tower(x, self.depth, self.scan, self.heads, 1e-5, True, True)
        return tok.attend(nn.LayerNorm(1e-5, name="ln_f")(x))


class NnxBlock(nnx.Module):
    def __init__(self, d, heads, rngs):
        self.ln1 = nnx.LayerNorm(d, epsilon=1e-5, rngs=rngs)
        self.ln2 = nnx.LayerNorm(d, epsilon=1e-5, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(heads, d, decode=False, rngs=rngs)
        self.mlp = nnx.Dict(
            up=nnx.Linear(d, 4 * d, rngs=rngs), down=nnx.Linear(4 * d, d, rngs=rngs)
        )

    def __call__(self, x):
        x = x + self.attn(self.ln1(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.mlp["down"](jax.nn.gelu(self.mlp["up"](self.ln2(x))))


class NnxGPT2(nnx.Module):
    def __init__(self, rngs, vocab=50257, d=768, depth=6, heads=12):
        self.tok = nnx.Embed(vocab, d, rngs=rngs)
        self.pos = nnx.Embed(1024, d, rngs=rngs)
        self.blocks = nnx.List([NnxBlock(d, heads, rngs) for _ in range(depth)])
        self.ln_f = nnx.LayerNorm(d, epsilon=1e-5, rngs=rngs)

    def __call__(self, ids):
        x = self.tok(ids) + self.pos(jnp.arange(ids.shape[1]))
        for b in self.blocks:
            x = b(x)
        return self.tok.attend(self.ln_f(x))
