"""A decoder whose positions come from its attention mask, against Transformers' Mistral."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from tests.verify.test_verdicts import code

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LENGTH, PREFILL, WINDOW = 7, 4, 3
IDS = np.random.default_rng(0).integers(0, 30, (2, LENGTH))
PADDED = np.int32([[0, 0, 1, 1, 1, 1, 1], [1] * LENGTH])


def tiny_mistral():
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.MistralConfig(**sizes, **heads, sliding_window=WINDOW)
    config.initializer_range = 0.3
    return transformers.MistralForCausalLM(config).eval()


MISTRAL = tiny_mistral()


def full_pass(ids, attention_mask):
    positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
    return MISTRAL(ids, attention_mask, positions).logits


def with_its_cache(ids, attention_mask):
    positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
    cache, logits = transformers.DynamicCache(), []
    for start, stop in [(0, PREFILL), *((at, at + 1) for at in range(PREFILL, LENGTH))]:
        given = ids[:, start:stop], attention_mask[:, :stop], positions[:, start:stop], cache
        logits.append(MISTRAL(*given).logits)
    return torch.cat(logits, 1)


def norm(x, scale):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale


def rotate(x, positions):
    angles = positions[..., None, None] * 1e4 ** (-jnp.arange(4) / 4)
    angles = jnp.concatenate([angles, angles], -1)
    turned = jnp.concatenate([-x[..., 4:], x[..., :4]], -1)
    return x * jnp.cos(angles) + turned * jnp.sin(angles)


def layer(w, x, positions, seen, slot, keys, values):
    h = norm(x, w["input_layernorm"])
    q, k, v = ((h @ w[f"{it}_proj"]).reshape(*x.shape[:2], -1, 8) for it in "qkv")
    keys = jax.lax.dynamic_update_slice_in_dim(keys, rotate(k, positions)[:, :, 0], slot, 1)
    values = jax.lax.dynamic_update_slice_in_dim(values, v[:, :, 0], slot, 1)
    scores = jnp.einsum("bqhd,bkd->bhqk", rotate(q, positions), keys) / 8**0.5
    weights = jax.nn.softmax(jnp.where(seen[:, None], scores, -1e30))
    x = x + jnp.einsum("bhqk,bkd->bqhd", weights, values).reshape(x.shape) @ w["o_proj"]
    h = norm(x, w["post_attention_layernorm"])
    x = x + (jax.nn.silu(h @ w["gate_proj"]) * (h @ w["up_proj"])) @ w["down_proj"]
    return x, (keys, values)


def forward(params, tokens, mask, start, cache, mistake):
    mistake = mistake if tokens.shape[1] == 1 else None  # The prefill is right.
    at, slots = start + jnp.arange(tokens.shape[1]), jnp.arange(LENGTH)
    positions = jnp.maximum(mask.cumsum(1) - 1, 0)[:, at]
    positions = positions + 1 if mistake == "position" else positions  # position
    width = WINDOW + 1 if mistake == "window" else WINDOW
    seen = (slots <= at[:, None]) & (slots > at[:, None] - width)  # window
    seen = seen & (mask[:, None] > 0)
    slot = start - 1 if mistake == "index" else start  # index
    x, new = params["embed_tokens"].T[tokens], []
    for w, kept in zip(params["layers"], cache, strict=True):
        x, kept = layer(w, x, positions, seen, slot, *kept)
        new.append(kept)
    return new, norm(x, params["norm"]) @ params["lm_head"]


def mistral_params():
    def weights(module):
        named = module.named_parameters()
        return {name.split(".")[-2]: jnp.array(it.detach().numpy().T) for name, it in named}

    params = {k: v for k, v in weights(MISTRAL).items() if "_proj" not in k and "layer" not in k}
    params["layers"] = [weights(it) for it in MISTRAL.model.layers]
    return params


def decoder(scan, mistake=None):
    params = mistral_params()

    def decode(ids, attention_mask):
        def step(cache, at):
            token = jax.lax.dynamic_slice_in_dim(ids, at, 1, 1)
            return forward(params, token, attention_mask, at, cache, mistake)

        empty = [(jnp.zeros((2, LENGTH, 8)),) * 2] * 2
        cache, first = forward(params, ids[:, :PREFILL], attention_mask, 0, empty, mistake)
        if scan:
            rest = list(jax.lax.scan(step, cache, jnp.arange(PREFILL, LENGTH))[1])
        else:
            rest = []
            for at in range(PREFILL, LENGTH):
                cache, logits = step(cache, at)
                rest.append(logits)
        return jnp.concatenate([first, *rest], 1)

    return decode


@pytest.mark.parametrize("mistake", [None, "position", "window", "index"])
@pytest.mark.parametrize("mask", [np.ones_like(PADDED), PADDED], ids=["whole", "padded"])
@pytest.mark.parametrize("scan, reference", [(True, full_pass), (False, with_its_cache)])
def test_a_mistake_after_the_prefill_is_the_only_fault(scan, reference, mask, mistake):
    report = pt.verify(decoder(scan, mistake), reference, IDS, kwargs={"attention_mask": mask})
    assert report.ok == (mistake is None), report
    if mistake:
        (fault,) = report.faults
        assert any(f"# {mistake}" in code(line) for line in fault.lines[:3]), report
        assert fault.step == (0 if scan else 1) and "agree" in fault.cause, report
