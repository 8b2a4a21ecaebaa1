"""Models whose MACs are worked out by formula, with no counter.

Biases are not MACs, taps on padding are, the zeros that a transposed convolution inserts are not,
and causal attention counts in full. Backward is for the parameters alone, without recomputation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def i32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


class MLP(nn.Module):
    features: tuple = (2048, 2048, 256)

    @nn.compact
    def __call__(self, x, train):
        for f in self.features[:-1]:
            x = nn.gelu(nn.BatchNorm(use_running_average=not train)(nn.Dense(f)(x)))
        return nn.Dense(self.features[-1])(x)


class DINOHead(nn.Module):
    returns: bool = True

    @nn.compact
    def __call__(self, x, train):
        x = MLP()(x, train)
        x = x / jnp.maximum(jnp.linalg.norm(x, 2, -1, keepdims=True), 1e-12)
        x = nn.WeightNorm(nn.Dense(4096, use_bias=False), use_scale=False)(x)
        return x if self.returns else None


class Block(nn.Module):
    heads: int
    causal: bool = False
    scanned: bool = False

    @nn.compact
    def __call__(self, x, _=None):
        d = x.shape[-1]
        mask = nn.make_causal_mask(x[..., 0]) if self.causal else None
        x = x + nn.MultiHeadDotProductAttention(self.heads, name="attn")(
            nn.LayerNorm()(x), mask=mask
        )
        x = x + nn.Dense(d, name="fc2")(nn.gelu(nn.Dense(4 * d, name="fc1")(nn.LayerNorm()(x))))
        return (x, None) if self.scanned else x


class ViT(nn.Module):
    patch: int = 16
    out: int = 1000
    scan: bool = False
    clip: bool = False

    @nn.compact
    def __call__(self, x):
        d, p, z = 768, self.patch, nn.initializers.normal(0.02)
        x = nn.Conv(d, (p, p), (p, p), padding="VALID", use_bias=not self.clip, name="embed")(x)
        x = x.reshape(x.shape[0], -1, d)
        x = jnp.concatenate([jnp.tile(self.param("cls", z, (1, 1, d)), (x.shape[0], 1, 1)), x], 1)
        x = x + self.param("pos", z, (1, x.shape[1], d))
        if self.clip:
            x = nn.LayerNorm(name="ln_pre")(x)
        if self.scan:
            x, _ = nn.scan(
                nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=12
            )(12, scanned=True, name="blocks")(x, None)
        else:
            for i in range(12):
                x = Block(12, name=f"block{i}")(x)
        return nn.Dense(self.out, use_bias=not self.clip, name="head")(
            nn.LayerNorm(name="ln")(x)[:, 0]
        )


class Text(nn.Module):
    @nn.compact
    def __call__(self, t):
        x = nn.Embed(49408, 512)(t) + self.param("pos", nn.initializers.normal(0.01), (77, 512))
        for i in range(12):
            x = Block(8, True, name=f"block{i}")(x)
        x = nn.LayerNorm()(x)[jnp.arange(t.shape[0]), t.argmax(-1)]
        return nn.Dense(512, use_bias=False, name="proj")(x)


class CLIP(nn.Module):
    patch: int

    @nn.compact
    def __call__(self, image, text):
        a, b = ViT(self.patch, 512, clip=True, name="visual")(image), Text(name="text")(text)
        a, b = (v / jnp.linalg.norm(v, axis=-1, keepdims=True) for v in (a, b))
        return jnp.exp(self.param("logit_scale", nn.initializers.ones, ())) * (a @ b.T)


class GPT2(nn.Module):
    @nn.compact
    def __call__(self, t):
        wte = nn.Embed(50257, 768, name="wte")
        x = wte(t) + nn.Embed(1024, 768, name="wpe")(jnp.arange(t.shape[1]))
        for i in range(12):
            x = Block(12, True, name=f"h{i}")(x)
        return wte.attend(nn.LayerNorm(name="ln_f")(x))


def conv_norm(x, c, k, s=1):
    x = nn.Conv(c, (k, k), (s, s), padding=k // 2, use_bias=False)(x)
    return nn.BatchNorm(use_running_average=True)(x)


class Bottleneck(nn.Module):
    c: int
    s: int

    @nn.compact
    def __call__(self, x):
        y = conv_norm(
            nn.relu(conv_norm(nn.relu(conv_norm(x, self.c, 1)), self.c, 3, self.s)), 4 * self.c, 1
        )
        return nn.relu(y + (x if x.shape == y.shape else conv_norm(x, 4 * self.c, 1, self.s)))


# The width and the stride of each block, and whether it projects its shortcut.
RESNET_BLOCKS = [
    (64 << stage, 2 if stage and not at else 1, not at)
    for stage, blocks in enumerate((3, 4, 6, 3))
    for at in range(blocks)
]


class ResNet50(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.max_pool(nn.relu(conv_norm(x, 64, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for c, s, _ in RESNET_BLOCKS:
            x = Bottleneck(c, s)(x)
        return nn.Dense(1000)(x.mean((1, 2)))


class LSTM(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.RNN(nn.LSTMCell(256))(x)


class Shared(nn.Module):
    @nn.compact
    def __call__(self, x):
        d = nn.Dense(256, name="shared")
        return d(nn.relu(d(x)))


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.fc1, self.fc2 = nnx.Linear(256, 1024, rngs=rngs), nnx.Linear(1024, 256, rngs=rngs)

    def __call__(self, x):
        return x + self.fc2(nnx.gelu(self.fc1(x)))


class NnxStack(nnx.Module):
    def __init__(self, scan, rngs):
        self.scan = scan
        self.inp = nnx.Linear(64, 256, rngs=rngs)
        if scan:
            self.blocks = nnx.vmap(lambda k: NnxBlock(nnx.Rngs(k)))(
                jax.random.split(rngs.params(), 6)
            )
        else:
            self.blocks = nnx.List([NnxBlock(rngs) for _ in range(6)])
        self.head = nnx.Linear(256, 10, rngs=rngs)

    def __call__(self, x):
        x = self.inp(x)
        if self.scan:
            x = nnx.scan(lambda x, b: b(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
                x, self.blocks
            )
        else:
            for b in self.blocks:
                x = b(x)
        return self.head(x)


class Decoder(nn.Module):
    """70 billion parameters."""

    @nn.compact
    def __call__(self, t):
        tokens = nn.Embed(32000, 8192, name="tokens")
        stack = nn.scan(
            nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=87
        )
        x, _ = stack(64, causal=True, scanned=True, name="blocks")(tokens(t), None)
        return tokens.attend(nn.LayerNorm(name="ln")(x))


def blocks_macs(tokens, width, depth):
    return depth * (12 * tokens * width**2 + 2 * tokens**2 * width)


def vit_macs(patch, classes):
    return PATCHES + blocks_macs((224 // patch) ** 2 + 1, 768, 12) + 768 * classes


def clip_macs(patch):
    return vit_macs(patch, 512) + blocks_macs(77, 512, 12) + 512 * 512 + 512


def resnet_macs():
    macs, side, channels = STEM + 2048 * 1000, 56, 64
    for width, stride, projects in RESNET_BLOCKS:
        macs += side**2 * channels * width
        side //= stride
        macs += side**2 * (9 * width**2 + 4 * width**2 + projects * channels * 4 * width)
        channels = 4 * width
    return macs


class Case(NamedTuple):
    make: Callable[[], Any]
    inputs: tuple
    macs: int
    backward_macs: int
    kwargs: dict | None = None


def case(make, inputs, macs, *, first, **kwargs):
    """Each product has two gradients, but for the `first` MACs, whose input needs none."""
    return Case(make, inputs, macs, 2 * macs - first, kwargs)


def single(layer, image, macs):
    return case(lambda: layer, (image,), macs, first=macs)


IMAGE, TEXT = f32(1, 224, 224, 3), i32(1, 77)
PATCHES = 224 * 224 * 3 * 768  # The same for every patch size.
STEM = 112 * 112 * 49 * 3 * 64
DINO = 4 * (1280 * 2048 + 2048 * 2048 + 2048 * 256 + 256 * 4096)
GATES = 8 * 100 * 4 * 256
STACK = 8 * (64 * 256 + 6 * 2 * 256 * 1024 + 256 * 10)

CASES = {
    "dino": case(DINOHead, (f32(4, 1280),), DINO, first=4 * 1280 * 2048, train=True),
    "dino_noreturn": Case(lambda: DINOHead(False), (f32(4, 1280),), DINO, 0, {"train": True}),
    "vit_b16": case(ViT, (IMAGE,), vit_macs(16, 1000), first=PATCHES),
    "vit_b16_scan_remat": case(lambda: ViT(scan=True), (IMAGE,), vit_macs(16, 1000), first=PATCHES),
    "clip_b16": case(lambda: CLIP(16), (IMAGE, TEXT), clip_macs(16), first=PATCHES),
    "clip_b32": case(lambda: CLIP(32), (IMAGE, TEXT), clip_macs(32), first=PATCHES),
    "gpt2": case(GPT2, (i32(1, 1024),), blocks_macs(1024, 768, 12) + 1024 * 768 * 50257, first=0),
    "resnet50": case(ResNet50, (IMAGE,), resnet_macs(), first=STEM),
    "depthwise": single(
        nn.Conv(64, (3, 3), feature_group_count=64), f32(1, 56, 56, 64), 56 * 56 * 9 * 64
    ),
    "transposed": single(
        nn.ConvTranspose(32, (4, 4), (2, 2)), f32(1, 32, 32, 64), 32 * 32 * 16 * 64 * 32
    ),
    "dilated": single(
        nn.Conv(64, (3, 3), kernel_dilation=4), f32(1, 32, 32, 64), 32 * 32 * 9 * 64 * 64
    ),
    # A scan takes the hidden state's gradient at all 100 steps, the first included.
    "lstm": case(LSTM, (f32(8, 100, 128),), GATES * (128 + 256), first=GATES * 128),
    "shared": case(Shared, (f32(8, 256),), 2 * 8 * 256 * 256, first=8 * 256 * 256),
    "nnx_mlp": case(lambda: NnxStack(False, nnx.Rngs(0)), (f32(8, 64),), STACK, first=8 * 64 * 256),
    "nnx_scan": case(lambda: NnxStack(True, nnx.Rngs(0)), (f32(8, 64),), STACK, first=8 * 64 * 256),
}
LARGE = case(Decoder, (i32(1, 4096),), blocks_macs(4096, 8192, 87) + 4096 * 8192 * 32000, first=0)
