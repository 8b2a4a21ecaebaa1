"""Tiny models saved by transformers load into one scanned JAX decoder, and go back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt
from paramtree import Linear, Map, Norm, Split
from tests.support import normal

LAYERS, WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN, EXPERTS, VOCABULARY = 3, 16, 4, 2, 4, 24, 3, 20
LAYER = "model.layers.{i}."


def decoder(params, tokens, kind):
    """A decoder whose norms are plain ones, and whose attention has no factor of its own."""

    def norm(x, weights):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights["scale"]

    def rotate(x):
        angles = np.arange(len(x))[:, None, None] / 1e4 ** (np.arange(0, HEAD, 2) / HEAD)
        a, b, cos, sin = *jnp.split(x, 2, -1), np.cos(angles), np.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def block(x, p):
        h = norm(x, p["before_attention"])
        q, k, v = (jnp.einsum("tn,nhd->thd", h, p[name]["kernel"]) for name in "qkv")
        h = jax.nn.dot_product_attention(rotate(q), rotate(k), v, scale=1.0, is_causal=True)
        h = jnp.einsum("thd,hdn->tn", h, p["out"]["kernel"])
        x += norm(h, p["after_attention"]) if kind == "gemma2" else h
        h, activation = norm(x, p["before_mlp"]), jax.nn.gelu if kind == "gemma2" else jax.nn.silu
        y = (activation(h @ p["gate"]["kernel"]) * (h @ p["up"]["kernel"])) @ p["down"]["kernel"]
        if kind == "mixtral":
            scores = h @ p["router"]["kernel"]
            chosen = jnp.where(scores >= jnp.sort(scores)[:, -2:-1], scores, -jnp.inf)
            y = jnp.einsum("te,etn->tn", jax.nn.softmax(chosen), y)
        return x + (norm(y, p["after_mlp"]) if kind == "gemma2" else y), None

    x, _ = jax.lax.scan(block, params["embedding"][tokens], params["blocks"])
    return norm(x, params["norm"]) @ params["head"]["kernel"]


def abstract_params(kind):
    experts = (EXPERTS,) if kind == "mixtral" else ()
    kernels = {"q": (WIDTH, HEADS, HEAD), "out": (HEADS, HEAD, WIDTH)}
    kernels |= dict.fromkeys("kv", (WIDTH, KV_HEADS, HEAD)) | {"down": (*experts, HIDDEN, WIDTH)}
    kernels |= dict.fromkeys(("gate", "up"), (*experts, WIDTH, HIDDEN))
    kernels |= {"router": (WIDTH, EXPERTS)} if experts else {}
    norms = [
        "before_attention",
        "before_mlp",
        *["after_attention", "after_mlp"] * (kind == "gemma2"),
    ]
    shapes = {f"blocks/{name}/kernel": (LAYERS, *shape) for name, shape in kernels.items()}
    shapes |= {f"blocks/{name}/scale": (LAYERS, WIDTH) for name in norms}
    shapes |= {
        "embedding": (VOCABULARY, WIDTH),
        "norm/scale": (WIDTH,),
        "head/kernel": (WIDTH, VOCABULARY),
    }
    return pt.tree_unflatten(
        (name, jax.ShapeDtypeStruct(x, "float32")) for name, x in shapes.items()
    )


ATTENTION = [
    Linear(LAYER + "self_attn.q_proj", "blocks/q", "(h d) n -> i n h d", scale=HEAD**-0.5),
    Linear(LAYER + "self_attn.{t:k,v}_proj", "blocks/{t}", "(h d) n -> i n h d"),
    Linear(LAYER + "self_attn.o_proj", "blocks/out", "o (h d) -> i h d o"),
]
MLP = Linear(LAYER + "mlp.{w:gate,up,down}_proj", "blocks/{w}")
OTHERS = [
    Norm(LAYER + "{n:input,post_attention}_layernorm", "blocks/before_{n:attention,mlp}"),
    Norm("model.norm", "norm"),
    Map("model.embed_tokens.weight", "embedding"),
    Linear("lm_head", "head"),
]
RULES = {
    "mixtral": [
        ATTENTION,
        Linear(LAYER + "block_sparse_moe.experts.{e}.{w:w1,w3,w2}", "blocks/{w:gate,up,down}"),
        Linear(LAYER + "block_sparse_moe.gate", "blocks/router"),
        OTHERS,
    ],
    "phi3": [
        Split(
            "{*}.qkv_proj.weight",
            "{*}.{t:q,k,v}_proj.weight",
            [HEADS * HEAD, *[KV_HEADS * HEAD] * 2],
        ),
        Split("{*}.gate_up_proj.weight", "{*}.{w:gate,up}_proj.weight", 2),
        *(ATTENTION, MLP, OTHERS),
    ],
    "gemma2": [
        *(ATTENTION, MLP),
        Norm(
            LAYER + "{n:input,pre_feedforward}_layernorm",
            "blocks/before_{n:attention,mlp}",
            offset=1,
        ),
        Norm(
            LAYER + "post_{n:attention,feedforward}_layernorm",
            "blocks/after_{n:attention,mlp}",
            offset=1,
        ),
        Norm("model.norm", "norm", offset=1),
        Map("model.embed_tokens.weight", "embedding", scale=WIDTH**0.5),
        Map("model.embed_tokens.weight", "head/kernel", "v n -> n v"),
    ],
}
OPTIONS = {
    "mixtral": {"num_local_experts": EXPERTS, "rope_theta": 1e4},
    "phi3": {},
    "gemma2": {
        "query_pre_attn_scalar": HEAD,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    },
}


@pytest.mark.parametrize("kind", RULES)
def test_a_port_gives_the_originals_logits_and_its_rules_invert(tmp_path, kind):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        head_dim=HEAD,
        **{"num_key_value_heads": KV_HEADS, "rms_norm_eps": 1e-6} | OPTIONS[kind],
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    )
    original, tokens = transformers.AutoModelForCausalLM.from_config(config).eval(), np.arange(1, 9)
    with torch.no_grad():
        for at, value in enumerate(original.parameters()):
            value.copy_(torch.tensor(normal(*value.shape, seed=at) / 2))
        want = original(torch.tensor(tokens)[None]).logits[0]
    original.save_pretrained(tmp_path / "original")
    pt.write_rules(tmp_path / "rules.toml", RULES[kind])
    rules = pt.read_rules(tmp_path / "rules.toml")

    params = pt.merge_params(tmp_path / "original", abstract_params(kind), rules=rules)
    np.testing.assert_allclose(
        jax.jit(decoder, static_argnums=2)(params, tokens, kind), want, atol=1e-4
    )

    pt.convert(params, tmp_path / "back.safetensors", rules=pt.invert_rules(rules))
    pt.assert_same(tmp_path / "back.safetensors", tmp_path / "original", atol=1e-6)
