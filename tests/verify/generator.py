"""Seeded pairs of small models, with or without one mistake, and the truth about each.

    python -m tests.verify.generator 1000

The truth is a plain comparison of the outputs in float32, which knows the layout and the padding.
"""

import collections
import dataclasses
import functools
import importlib.util
import random
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np

import paramtree as pt

BATCH, LENGTH, WIDTH = 2, 6, 8
HAS_TORCH = importlib.util.find_spec("torch") is not None
LAYER_MISTAKES = {
    "dense": ["transposed", "no bias"],
    "gelu": ["tanh gelu", "silu"],
    "norm": ["epsilon", "uncentred"],
    "attention": ["scale", "no mask", "softmax axis"],
    "convolution": ["flipped"],
    "residual": ["no residual"],
}
OUTPUT_MISTAKES = ["scrambled", "swapped", "no head", "one id", "conjugate", "one element", "cast"]


@dataclasses.dataclass(frozen=True)
class Spec:
    seed: int
    image: bool
    layers: tuple
    dtype: str
    stored: str
    """The dtype to which both sides' kernels are rounded."""
    structure: str
    transform: str
    masked: bool
    torch: bool
    recorded: bool
    reference_dtype: str
    mistake: str | None
    at: int


def spec_of(seed, with_torch=HAS_TORCH):
    choose = random.Random(seed).choice
    image = choose([False, False, True])
    kinds = [it for it in LAYER_MISTAKES if it != ("attention" if image else "convolution")]
    layers = ("dense", *(choose(kinds) for _ in range(choose([2, 3, 4]))))
    at = choose(range(len(layers)))
    mistake = choose([None, None, choose(LAYER_MISTAKES[layers[at]]), choose(OUTPUT_MISTAKES)])
    structure = choose(["array", "tuple", "dict", "ids", "complex"])
    structure = {"no head": "dict", "one id": "ids", "conjugate": "complex"}.get(mistake, structure)
    dtype = choose(["float32", "float32", "bfloat16", "float16"])
    reference_dtype = choose(["float32", "float32", "float32", "bfloat16"])
    if mistake == "cast" or structure == "ids":  # Rounding would change the ids.
        dtype = reference_dtype = "float32"
    return Spec(
        seed,
        image,
        layers,
        dtype,
        choose(["float32", "float32", "bfloat16", "float8_e4m3fn"]),
        structure,
        choose(["none", "jit", "vmap", "map", "remat", "while", "cond"]),
        not image and choose([False, True]),
        choose([False, True]) and with_torch,
        choose([False, False, True]),
        reference_dtype,
        mistake,
        at,
    )


def data(spec):
    """The weights, the input with its channels last, and the mask."""
    rng = np.random.default_rng(spec.seed)

    def kernel(*shape):
        array = rng.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[:-1]), dtype="f4")
        return array.astype(jnp.dtype(spec.stored)).astype(np.float32)

    weights = {"head": kernel(WIDTH, 5)}
    for at, kind in enumerate(spec.layers):
        weights[f"w{at}"] = kernel(*[3, 3] * (kind == "convolution"), WIDTH, WIDTH)
        weights[f"b{at}"] = rng.standard_normal(WIDTH, np.float32) / 4
    side = WIDTH if spec.seed % 2 else 4  # Half of the images have as many rows as channels.
    x = rng.standard_normal((BATCH, *([side, side] if spec.image else [LENGTH]), WIDTH), np.float32)
    lengths = [[LENGTH], [LENGTH - 2]] if spec.masked else [[LENGTH]] * BATCH
    return weights, x, (np.arange(LENGTH) < np.array(lengths)).astype(np.int32)


def _jax_operations():
    def convolve(x, w):
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)

    return types.SimpleNamespace(
        gelu=functools.partial(jax.nn.gelu, approximate=False),
        softmax=jax.nn.softmax,
        where=jnp.where,
        moveaxis=jnp.moveaxis,
        rsqrt=jax.lax.rsqrt,
        convolve=convolve,
        complex=lambda x: jnp.fft.rfft(x.astype("float32")),
    )


def _torch_operations():
    import torch

    def convolve(x, w):
        y = torch.nn.functional.conv2d(x.movedim(-1, 1), w.permute(3, 2, 0, 1), padding=1)
        return y.movedim(1, -1)

    return types.SimpleNamespace(
        gelu=torch.nn.functional.gelu,
        softmax=torch.softmax,
        where=torch.where,
        moveaxis=torch.moveaxis,
        rsqrt=torch.rsqrt,
        convolve=convolve,
        complex=lambda x: torch.fft.rfft(x.float()),
    )


def _layer(ops, kind, x, w, b, mask, mistake):
    if kind == "dense":
        y = x @ (w.T if mistake == "transposed" else w)
        return y if mistake == "no bias" else y + b
    if kind == "gelu":
        return {"tanh gelu": jax.nn.gelu, "silu": jax.nn.silu}.get(mistake, ops.gelu)(x)
    if kind == "norm":
        x = x if mistake == "uncentred" else x - x.mean(-1)[..., None]
        epsilon = 1e-3 if mistake == "epsilon" else 1e-5
        return x * ops.rsqrt((x * x).mean(-1)[..., None] + epsilon) * (1 + b)
    if kind == "convolution":
        return ops.convolve(x, w[::-1, ::-1] if mistake == "flipped" else w) + b
    if kind == "residual":
        y = ops.gelu(x @ w)
        return y if mistake == "no residual" else x + y
    scores = (x @ w) @ x.mT * (WIDTH**-1 if mistake == "scale" else WIDTH**-0.5)
    if mistake != "no mask":
        scores = ops.where(mask[:, None] > 0, scores, -1e4)
    return ops.softmax(scores, -2 if mistake == "softmax axis" else -1) @ x


def _features(ops, spec, weights, x, mask, mistake):
    for at, kind in enumerate(spec.layers):
        own = mistake if at == spec.at else None
        x = _layer(ops, kind, x, weights[f"w{at}"], weights[f"b{at}"], mask, own)
        if own == "cast":
            x = x.astype("bfloat16").astype("float32")
    return x


def _outputs(ops, spec, x, head, arrange=lambda x: x, mistake=None):
    features, logits = arrange(x), arrange(x @ head)
    if mistake == "scrambled":
        features = jnp.moveaxis(features, -1, 1).reshape(features.shape)
    elif mistake == "swapped":
        features = features.swapaxes(1, 2) if spec.image else features[:, ::-1]
    elif mistake == "one element":
        features = features.at[(0,) * features.ndim].add(0.05)
    if spec.structure == "tuple":
        return features, logits
    if spec.structure == "dict":
        return {"features": features} | ({} if mistake == "no head" else {"logits": logits})
    if spec.structure == "ids":
        ids = (x @ head).argmax(-1) + 50_000
        return features, ids.at[(0,) * ids.ndim].add(1) if mistake == "one id" else ids
    if spec.structure == "complex":
        spectrum = ops.complex(x)
        return features, spectrum.conj() if mistake == "conjugate" else spectrum
    return features


def _transformed(name, f):
    def one(x, mask):
        return f(x[None], mask[None])[0]

    def looped(x, mask):
        def body(state):
            return state[0] + 1, f(x, mask)

        return jax.lax.while_loop(lambda state: state[0] < 1, body, (0, x))[1]

    return {
        "none": f,
        "jit": jax.jit(f),
        "vmap": jax.vmap(one),
        "map": lambda x, mask: jax.lax.map(lambda both: one(*both), (x, mask)),
        "remat": jax.checkpoint(f),
        "while": looped,
        "cond": lambda x, mask: jax.lax.cond(mask.sum() > 0, f, lambda x, _: x, x, mask),
    }[name]


def port_of(spec, weights, dtype):
    ops, own = _jax_operations(), {name: jnp.asarray(it, dtype) for name, it in weights.items()}

    def port(x, attention_mask):
        def features(x, mask):
            return _features(ops, spec, own, x, mask, spec.mistake)

        y = _transformed(spec.transform, features)(x.astype(dtype), attention_mask)
        if spec.masked:  # Padding may hold anything.
            y = y * attention_mask[..., None].astype(dtype)
        return _outputs(ops, spec, y, own["head"], mistake=spec.mistake)

    return port


def reference_of(spec, weights, dtype):
    """The reference, whose images have their channels first."""
    ops = _torch_operations() if spec.torch else _jax_operations()

    def forward(own, x, mask):
        x = ops.moveaxis(x, 1, -1) if spec.image else x
        y = _features(ops, spec, own, x, mask, None)
        return _outputs(
            ops, spec, y, own["head"], lambda y: ops.moveaxis(y, -1, 1) if spec.image else y
        )

    if not spec.torch:
        own = {name: jnp.asarray(it, dtype) for name, it in weights.items()}
        return lambda x, attention_mask: forward(own, x.astype(dtype), attention_mask)
    import torch

    class Reference(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.own = torch.nn.ParameterDict({k: torch.tensor(it) for k, it in weights.items()})

        def forward(self, x, attention_mask):
            return forward(self.own, x, attention_mask)

    return Reference().to(getattr(torch, dtype))


def true_error(spec, weights, x, theirs, mask):
    """How far the port is from the reference, if both are run in float32."""
    got = port_of(spec, weights, "float32")(jnp.asarray(x), jnp.asarray(mask))
    reference = reference_of(spec, weights, "float32")
    if spec.torch:
        import torch

        with torch.no_grad():
            want = reference(torch.tensor(theirs), torch.tensor(mask))
    else:
        want = reference(jnp.asarray(theirs), jnp.asarray(mask))
    got, want = ([np.asarray(it) for it in jax.tree.leaves(side)] for side in (got, want))
    errors = [0.0 if len(got) == len(want) else 1.0]
    for a, b in zip(got, want, strict=False):
        # A cube that is reshaped with its channels first is the reference's output as it is.
        is_same = a.shape == b.shape and np.allclose(a, b, atol=1e-5)
        if spec.image and b.dtype.kind == "f" and not is_same:
            b = np.moveaxis(b, 1, -1)
        if spec.masked:
            a, b = a[mask > 0], b[mask > 0]
        is_exact = b.dtype.kind == "i"
        errors.append(
            float((a != b).any() if is_exact else np.linalg.norm(a - b) / np.linalg.norm(b))
        )
    return max(errors)


def outcome(seed, with_torch=HAS_TORCH):
    """Verifies a seed's pair. Returns what kind of outcome that was, and the report."""
    spec = spec_of(seed, with_torch)
    weights, x, mask = data(spec)
    theirs = np.moveaxis(x, -1, 1).copy() if spec.image else x
    error = true_error(spec, weights, x, theirs, mask)
    port, reference = (
        port_of(spec, weights, spec.dtype),
        reference_of(spec, weights, spec.reference_dtype),
    )
    if spec.recorded:
        report = pt.verify(port, pt.record(reference, theirs, mask), x, mask)
    else:
        report = pt.verify(port, reference, x, mask, reference_inputs=(theirs, mask))
    if error > 2e-5:
        return "false pass" if report.ok else "caught", report
    if spec.mistake:
        return "harmless mistake", report
    return "passed" if report.ok else "false alarm", report


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    counts = collections.Counter()
    for seed in range(first, first + count):
        kind, report = outcome(seed)
        counts[kind] += 1
        if kind.startswith("false"):
            print(kind, spec_of(seed), report, sep="\n", flush=True)
        if seed % 200 == 0:
            jax.clear_caches()
    print(dict(counts))
