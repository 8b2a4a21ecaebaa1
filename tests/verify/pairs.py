"""Tiny transformers models with random weights, and their weights as the Flax ports hold them."""

import functools

import jax
import numpy as np
import pytest
from flax import traverse_util

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def randomized(model, seed=0):
    """Gives a model weights as varied as trained ones, so that no bias is 0 and no scale 1."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim > 1:
                tensor.copy_(noise / max(tensor[0].numel(), 16) ** 0.5)
            else:
                tensor.copy_(name.endswith(("weight", "running_var")) + 0.1 * noise)
    return model.eval()


def arrays(model):
    return {name: tensor.float().numpy() for name, tensor in model.state_dict().items()}


def stacked(layers, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *layers)


def tower(layers, scan):
    return {"blocks": stacked(layers)} if scan else {f"block_{i}": x for i, x in enumerate(layers)}


def dense(w, name):
    bias = {"bias": w[f"{name}.bias"]} if f"{name}.bias" in w else {}
    return {"kernel": w[f"{name}.weight"].T, **bias}


def conv(w, name):
    return dense(w, name) | {"kernel": np.moveaxis(w[f"{name}.weight"], (1, 0), (-2, -1))}


def norm(w, name):
    return {"scale": w[f"{name}.weight"], "bias": w[f"{name}.bias"]}


def attention(query, key, value, out, heads):
    def split(layer):
        return {name: x.reshape(*x.shape[:-1], heads, -1) for name, x in layer.items()}

    out = out | {"kernel": out["kernel"].reshape(heads, -1, out["kernel"].shape[-1])}
    return {"query": split(query), "key": split(key), "value": split(value), "out": out}


@functools.cache
def tiny_vit():
    config = transformers.ViTConfig(
        hidden_size=32,
        num_hidden_layers=3,
        num_attention_heads=4,
        intermediate_size=128,
        image_size=48,
        num_labels=10,
    )
    return randomized(transformers.ViTForImageClassification(config))


def vit_params(model, scan):
    w, heads = arrays(model), model.config.num_attention_heads
    layers = [
        {
            "ln1": norm(w, f"{at}.layernorm_before"),
            "ln2": norm(w, f"{at}.layernorm_after"),
            "attn": attention(*(dense(w, f"{at}.attention.{x}_proj") for x in "qkvo"), heads),
            "mlp": {"up": dense(w, f"{at}.mlp.fc1"), "down": dense(w, f"{at}.mlp.fc2")},
        }
        for at in (f"vit.layers.{i}" for i in range(model.config.num_hidden_layers))
    ]
    return tower(layers, scan) | {
        "patch": conv(w, "vit.embeddings.patch_embeddings.projection"),
        "cls": w["vit.embeddings.cls_token"],
        "pos": w["vit.embeddings.position_embeddings"],
        "ln_f": norm(w, "vit.layernorm"),
        "head": dense(w, "classifier"),
    }


@functools.cache
def tiny_gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=32, n_layer=3, n_head=4, bos_token_id=0, eos_token_id=0
    )
    return randomized(transformers.GPT2LMHeadModel(config))


def gpt2_params(model, scan):
    w = arrays(model)

    def linear(name):
        return {"kernel": w[f"{name}.weight"], "bias": w[f"{name}.bias"]}

    def layer(at):
        fused = linear(f"{at}.attn.c_attn")
        parts = [{name: np.split(x, 3, -1)[i] for name, x in fused.items()} for i in range(3)]
        return {
            "ln1": norm(w, f"{at}.ln_1"),
            "ln2": norm(w, f"{at}.ln_2"),
            "attn": attention(*parts, linear(f"{at}.attn.c_proj"), model.config.n_head),
            "mlp": {"up": linear(f"{at}.mlp.c_fc"), "down": linear(f"{at}.mlp.c_proj")},
        }

    return tower([layer(f"transformer.h.{i}") for i in range(model.config.n_layer)], scan) | {
        "tok": {"embedding": w["transformer.wte.weight"]},
        "pos": {"embedding": w["transformer.wpe.weight"]},
        "ln_f": norm(w, "transformer.ln_f"),
    }


@functools.cache
def tiny_llama():
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
    )
    return randomized(transformers.LlamaForCausalLM(config))


@functools.cache
def tiny_resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2], layer_type="basic", num_labels=10
    )
    return randomized(transformers.ResNetForImageClassification(config))


def resnet_variables(model):
    w, params, stats = arrays(model), {}, {}

    def add(ours, theirs):
        params[f"{ours}conv"] = conv(w, f"{theirs}.convolution")
        params[f"{ours}norm"] = norm(w, at := f"{theirs}.normalization")
        stats[f"{ours}norm"] = {"mean": w[f"{at}.running_mean"], "var": w[f"{at}.running_var"]}

    add("stem/", "resnet.embedder.embedder")
    for stage, depth in enumerate(model.config.depths):
        for i in range(depth):
            ours, theirs = f"block_{stage}_{i}", f"resnet.encoder.stages.{stage}.layers.{i}"
            add(f"{ours}/first/", f"{theirs}.layer.0")
            add(f"{ours}/second/", f"{theirs}.layer.1")
            if stage and not i:
                add(f"{ours}/shortcut/", f"{theirs}.shortcut")
    params["head"] = dense(w, "classifier.1")
    trees = {"params": params, "batch_stats": stats}
    return {name: traverse_util.unflatten_dict(tree, sep="/") for name, tree in trees.items()}


@functools.cache
def tiny_whisper():
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 128}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        **{f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=50,
        d_model=32,
        num_mel_bins=12,
        max_source_positions=10,
        max_target_positions=16,
    )
    return randomized(transformers.WhisperForConditionalGeneration(config))


def whisper_params(model):
    w, config = arrays(model), model.config

    def attend(at):
        parts = [dense(w, f"{at}.{x}_proj") for x in ("q", "k", "v", "out")]
        parts[1]["bias"] = np.zeros_like(parts[0]["bias"])  # Flax's keys have a bias.
        return attention(*parts, config.encoder_attention_heads)

    def layer(at):
        own = {
            "ln1": norm(w, f"{at}.self_attn_layer_norm"),
            "attn": attend(f"{at}.self_attn"),
            "ln2": norm(w, f"{at}.final_layer_norm"),
            "mlp": {"up": dense(w, f"{at}.fc1"), "down": dense(w, f"{at}.fc2")},
        }
        if "decoder" in at:
            own["ln_cross"] = norm(w, f"{at}.encoder_attn_layer_norm")
            own["cross"] = attend(f"{at}.encoder_attn")
        return own

    return {
        **{name: conv(w, f"model.encoder.{name}") for name in ("conv1", "conv2")},
        "audio_pos": w["model.encoder.embed_positions.weight"],
        "blocks": stacked(
            [layer(f"model.encoder.layers.{i}") for i in range(config.encoder_layers)]
        ),
        "ln_audio": norm(w, "model.encoder.layer_norm"),
        "tok": {"embedding": w["model.decoder.embed_tokens.weight"]},
        "pos": {"embedding": w["model.decoder.embed_positions.weight"]},
        **{
            f"decoder_{i}": layer(f"model.decoder.layers.{i}") for i in range(config.decoder_layers)
        },
        "ln_f": norm(w, "model.decoder.layer_norm"),
    }
