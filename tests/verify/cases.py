"""Each port with its reference, its inputs, and the faults that can be planted in it."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import paramtree as pt
from tests.models import faulty, ports
from tests.verify import pairs


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def tokens(config, *shape):
    return np.random.default_rng(0).integers(0, config.vocab_size, shape)


def cast(tree, dtype):
    return jax.tree.map(lambda x: jnp.asarray(x, dtype), tree)


def vit(model, faults=(), dtype="float32", rtol=None):
    config, params = model.config, pairs.vit_params(model, scan=True)
    attn = params["blocks"]["attn"]
    if "query and key" in faults:
        query, key = attn["query"]["kernel"], attn["key"]["kernel"]
        query[2], key[2] = key[2].copy(), query[2].copy()
    if "transposed" in faults:
        out = attn["out"]["kernel"]
        out[1] = out[1].reshape(config.hidden_size, -1).T.reshape(out[1].shape).copy()
    eps = 1e-5 if "1e-5" in faults else 1e-6 if "1e-6" in faults else 1e-12
    sizes = config.hidden_size, config.num_hidden_layers, config.num_attention_heads
    port = ports.ViT(config.num_labels, *sizes, True, eps, "tanh" in faults)
    x = normal(2, config.image_size, config.image_size, 3)
    bound = port.bind({"params": cast(params, dtype)})
    return pt.verify(
        bound, model, cast(x, dtype), reference_inputs=x.transpose(0, 3, 1, 2), rtol=rtol
    )


def gpt2(model, faults=(), dtype="float32"):
    config, params = model.config, pairs.gpt2_params(model, scan=False)
    if "whole query and key" in faults:
        attn = params["block_1"]["attn"]
        attn["query"], attn["key"] = attn["key"], attn["query"]
    if "layers" in faults:
        first, second = params["block_0"], params["block_2"]
        first["ln2"], second["ln2"] = second["ln2"], first["ln2"]
    if "not loaded" in faults:
        down = params["block_2"]["mlp"]["down"]
        down.update(kernel=normal(*down["kernel"].shape) / 10, bias=0 * down["bias"])
    port = ports.GPT2(config.vocab_size, config.n_embd, config.n_layer, config.n_head)
    return pt.verify(port.bind({"params": cast(params, dtype)}), model, tokens(config, 2, 10))


def resnet(model, faults=(), dtype="float32"):
    variables, x = pairs.resnet_variables(model), normal(2, 32, 32, 3)
    if "statistics" in faults:
        stats = variables["batch_stats"]["block_1_1"]["first"]["norm"]
        stats.update(mean=0 * stats["mean"], var=0 * stats["var"] + 1)
    port = faulty.ResNet(model.config, faults).bind(cast(variables, dtype))
    return pt.verify(port, model, cast(x, dtype), reference_inputs=x.transpose(0, 3, 1, 2))


def llama(model, faults=(), dtype="float32", rules=()):
    def layer(rule):
        return rule.target.removesuffix("/kernel").removesuffix("/scale")

    mended = set(map(layer, rules))
    rules = [*rules, *(it for it in faulty.llama_rules(faults) if layer(it) not in mended)]
    port = nnx.eval_shape(lambda: faulty.Llama(model.config, faults, dtype))
    port = pt.merge_params(pairs.arrays(model), port, rules=rules)
    nnx.update(port, cast(nnx.state(port), dtype))
    return pt.verify(port, model, tokens(model.config, 2, 10))


def whisper(model, faults=(), dtype="float32"):
    config = model.config
    mel, ids = normal(1, 2 * config.max_source_positions, config.num_mel_bins), tokens(config, 1, 6)
    port = faulty.Whisper(config, faults).bind({"params": cast(pairs.whisper_params(model), dtype)})
    theirs = {
        "reference_inputs": mel.swapaxes(1, 2),
        "reference_kwargs": {"decoder_input_ids": ids},
    }
    return pt.verify(port, model, cast(mel, dtype), ids, **theirs)


# The port, its faults, and of the first that is found: module, step, words of its line and cause.
PLANTED = [
    (
        vit,
        ["tanh"],
        "blocks/mlp",
        0,
        "nn.gelu",
        "tanh approximation of GELU, and the reference the exact",
    ),
    (vit, ["query and key"], "blocks/attn/query", 2, "MultiHead", "is swapped"),
    (vit, ["transposed"], "blocks/attn/out", 1, "MultiHead", "is transposed"),
    (vit, ["1e-5"], "blocks/ln1", 0, "ln1", "epsilon is 1e-05, and the reference's 1e-12"),
    (vit, ["1e-6"], "blocks/ln1", 0, "ln1", "epsilon is 1e-06, and the reference's 1e-12"),
    (gpt2, ["whole query and key"], "block_1/attn/query", None, "MultiHead", "swapped"),
    (gpt2, ["layers"], "block_0/ln2", None, "ln2", "has the reference's transformer.h.2.ln_2"),
    (gpt2, ["not loaded"], "block_2/mlp/down", None, "down", "does not have the values"),
    (resnet, ["same"], "stem/conv", None, "# same", "the reference's [(3, 3), (3, 3)]"),
    (resnet, ["pool"], "", None, "# pool", "the reference's [(1, 1), (1, 1)]"),
    (resnet, ["epsilon"], "stem/norm", None, "# epsilon", "0.001, and the reference's 1e-05"),
    (resnet, ["statistics"], "block_1_1/first/norm", None, "BatchNorm", "running_"),
    (resnet, ["no relu"], "block_0_0", None, "conv(", "first applies ReLU"),
    (llama, ["scale"], "layers/attn", 0, "# scale", "needs 2.8"),
    (llama, ["no mask"], "layers/attn", 0, "# no mask", "causal mask"),
    (llama, ["interleaved"], "layers/attn", 0, "# interleaved", "port pairs neighbouring"),
    (llama, ["base"], "layers/attn", 0, "# base", "base 500000, and needs 10000"),
    (llama, ["offset"], "layers/norm1", 0, "# offset", "1 + scale"),
    (llama, ["gate and up"], "layers/mlp/gate", 0, "# gate and up", "swapped"),
    (llama, ["heads"], "layers/attn", 0, "# heads", "another order"),
    (whisper, ["same"], "conv2", None, "# same", "the reference's [(1, 1)]"),
    (whisper, ["no mask"], "decoder_0/attn", None, "# no mask", "causal mask"),
    (whisper, ["positions"], "", None, "# positions", "uses the result of arange"),
]
