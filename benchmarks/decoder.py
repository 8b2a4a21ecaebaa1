"""A Llama in plain JAX with stacked layers and a cache, to verify against Transformers' own."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Tree = Mapping[str, Any]


def params_of(model: Any) -> dict[str, Any]:
    """A Transformers Llama's weights, with the layers stacked and each matrix transposed."""

    def array(tensor: Any) -> Any:
        dtype = str(tensor.dtype).removeprefix("torch.")
        return tensor.detach().float().numpy().astype(jnp.dtype(dtype))

    layers = [dict(layer.named_parameters()) for layer in model.model.layers]
    return {
        "embedding": jnp.asarray(array(model.model.embed_tokens.weight)),
        "norm": jnp.asarray(array(model.model.norm.weight)),
        "layers": {
            name.split(".")[-2]: jnp.asarray(np.stack([array(it[name]).T for it in layers]))
            for name in layers[0]
        },
    }


def empty_cache(config: Any, ids: Any, dtype: Any) -> Any:
    shape = config.num_hidden_layers, *ids.shape, config.num_key_value_heads, config.head_dim
    return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)


def forward(config: Any, params: Tree, ids: Any, cache: Any = None, start: Any = 0) -> Any:
    """Returns the logits of some tokens that start at a position, and the new cache."""
    dtype, half = params["norm"].dtype, config.head_dim // 2
    positions = start + jnp.arange(ids.shape[1])
    rates = 1 / config.rope_parameters["rope_theta"] ** (jnp.arange(half) / half)
    cos, sin = (f(positions[:, None, None] * rates).astype(dtype) for f in (jnp.cos, jnp.sin))

    def norm(x: Any, scale: Any) -> Any:
        wide = x.astype("float32")
        mean = jnp.mean(wide * wide, -1, keepdims=True)
        return (wide * jax.lax.rsqrt(mean + config.rms_norm_eps)).astype(dtype) * scale

    def rotate(x: Any) -> Any:
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def layer(x: Any, given: tuple[Tree, Any]) -> tuple[Any, Any]:
        w, kept = given
        h = norm(x, w["input_layernorm"])
        q, k, v = ((h @ w[f"{n}_proj"]).reshape(*ids.shape, -1, 2 * half) for n in "qkv")
        q, k = rotate(q), rotate(k)
        if kept is not None:
            k, v = kept = tuple(
                jax.lax.dynamic_update_slice_in_dim(old, new, start, 1)
                for old, new in zip(kept, (k, v), strict=True)
            )
        k, v = (jnp.repeat(it, q.shape[2] // it.shape[2], 2) for it in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype("float32") * config.head_dim**-0.5
        scores = jnp.where(jnp.arange(k.shape[1]) <= positions[:, None], scores, -1e30)
        h = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(dtype), v)
        x = x + h.reshape(*ids.shape, -1) @ w["o_proj"]
        h = norm(x, w["post_attention_layernorm"])
        return x + (jax.nn.silu(h @ w["gate_proj"]) * (h @ w["up_proj"])) @ w["down_proj"], kept

    x, cache = jax.lax.scan(layer, params["embedding"][ids], (params["layers"], cache))
    return norm(x, params["norm"]) @ params["embedding"].T, cache


def decode(config: Any, params: Tree, ids: Any, prefill: int) -> Any:
    """Returns the logits of all tokens, of which those after the prefill come one at a time."""

    def step(cache: Any, at: Any) -> tuple[Any, Any]:
        token = jax.lax.dynamic_slice_in_dim(ids, at, 1, 1)
        logits, cache = forward(config, params, token, cache, at)
        return cache, logits[:, 0]

    cache = empty_cache(config, ids, params["norm"].dtype)
    first, cache = forward(config, params, ids[:, :prefill], cache)
    _, rest = jax.lax.scan(step, cache, jnp.arange(prefill, ids.shape[1]))
    return jnp.concatenate([first, rest.swapaxes(0, 1)], 1)
