"""Models that transformers saves, drafted into trees as JAX authors name and stack them.

The expected trees are built here with NumPy. Each draft must be right, and must invert.
"""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import paramtree as pt
from tests.support import assert_bits, flat

DEPTH, WIDTH, HEADS, EXPERTS = 3, 32, 4, 5


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The leaves of each model, from the file that `save_pretrained` writes."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"vocab_size": 100, "hidden_size": WIDTH, "intermediate_size": 48, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": DEPTH, "num_attention_heads": HEADS, "num_key_value_heads": 2}
    stages = {"hidden_sizes": [8, 16, 32, 64], "depths": [2] * 4, "layer_type": "basic"}
    configs = {
        "MixtralForCausalLM": sizes | {"num_local_experts": EXPERTS},
        "Phi3ForCausalLM": sizes | {"eos_token_id": 2},
        "Gemma2ForCausalLM": sizes | {"head_dim": 16},
        "ResNetForImageClassification": stages | {"embedding_size": 8, "num_labels": 10},
    }
    leaves = {}
    torch.manual_seed(0)
    for name, config in configs.items():
        kind, folder = getattr(transformers, name), tmp_path_factory.mktemp(name)
        model = kind(kind.config_class(**config))
        for value in filter(torch.is_floating_point, model.state_dict().values()):
            value.normal_()
        model.save_pretrained(folder)
        leaves[name.partition("For")[0]] = load_file(folder / "model.safetensors")
    return leaves


def drafted(stored, want):
    """The draft and its result, after checking that its rules invert."""
    model = {name: np.zeros_like(value) for name, value in want.items()}
    draft = pt.suggest_rules(stored, model)
    got = pt.merge_params(stored, model, draft.dont_load, rules=draft.rules)
    undoing = [*map(pt.Drop, draft.dont_load), *pt.invert_rules(draft.rules)]
    kept = {name: value for name, value in stored.items() if name not in draft.dropped}
    assert_bits(pt.merge_params(got, None, rules=undoing), kept)
    return draft, flat(got)


def decoder_block(stored, i):
    """One block's matrices as (inputs, outputs), and its norms in running order."""
    prefix = f"model.layers.{i}."
    w = {k[len(prefix) : -len(".weight")]: v.T for k, v in stored.items() if k.startswith(prefix)}
    parts = {name.split(".")[1][:-5]: value for name, value in w.items() if name.endswith("_proj")}
    if "qkv" in parts:
        parts |= zip("qkv", np.split(parts.pop("qkv"), [32, 48], 1), strict=True)
        parts |= zip(("gate", "up"), np.split(parts.pop("gate_up"), 2, 1), strict=True)
    if "block_sparse_moe.gate" in w:
        parts["router"] = w["block_sparse_moe.gate"]
        for name, key in {"gate": "w1", "up": "w3", "down": "w2"}.items():
            parts[name] = np.stack(
                [w[f"block_sparse_moe.experts.{e}.{key}"] for e in range(EXPERTS)]
            )
    order = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    return parts, [w[name] for key in order if (name := f"{key}_layernorm") in w]


def linen_block(parts, norms):
    size = parts["q"].shape[1] // HEADS
    heads = {"query": "q", "key": "k", "value": "v"}
    block = {f"attn/{n}/kernel": parts[k].reshape(WIDTH, -1, size) for n, k in heads.items()}
    block["attn/out/kernel"] = parts["o"].reshape(HEADS, size, WIDTH)
    block |= {f"mlp/{k}/kernel": parts[k] for k in ("router", "gate", "up", "down") if k in parts}
    names = ["attn", "mlp"] if len(norms) == 2 else ["attn", "post_attn", "mlp", "post_mlp"]
    return block | {f"{name}_norm/scale": x for name, x in zip(names, norms, strict=True)}


def fused_block(parts, norms):
    block = {k: x for k, x in linen_block(parts, norms).items() if re.search("norm|router|down", k)}
    block["attn/qkv/kernel"] = np.concatenate([parts[k] for k in "qkv"], 1)
    block["mlp/gate_up/kernel"] = np.concatenate([parts["gate"], parts["up"]], -1)
    return block | {"attn/out/kernel": parts["o"]}


def numbered(name, number):
    """As Haiku names modules."""
    return f"{name}_{number}" if number else name


def haiku_block(parts, norms):
    attention = {"query": "q", "key": "k", "value": "v", "linear": "o"}
    block = {f"attention/{name}/w": parts[key] for name, key in attention.items()}
    for at, key in enumerate(("gate", "up", "down")):
        block[f"mlp/{numbered('linear', at)}/w"] = parts[key]
    block |= {"router/w": parts["router"]} if "router" in parts else {}
    return block | {f"{numbered('rms_norm', at)}/scale": x for at, x in enumerate(norms)}


@pytest.mark.parametrize("scan_axis", [None, 0, 1])
@pytest.mark.parametrize("block", [linen_block, fused_block, haiku_block])
@pytest.mark.parametrize("name", ["Mixtral", "Phi3", "Gemma2"])
def test_a_decoder_loads_whole(saved, name, block, scan_axis):
    stored = saved[name]
    blocks = [block(*decoder_block(stored, i)) for i in range(DEPTH)]
    table = stored["model.embed_tokens.weight"]
    want = {"embed/embedding": table, "final_norm/scale": stored["model.norm.weight"]}
    want["head/kernel"] = stored.get("lm_head.weight", table).T
    if scan_axis is None:
        label = (lambda i: numbered("block", i)) if block is haiku_block else "layers/{}".format
        want |= {f"{label(i)}/{k}": x for i in range(DEPTH) for k, x in blocks[i].items()}
    else:
        want |= {f"layers/{k}": np.stack([b[k] for b in blocks], scan_axis) for k in blocks[0]}
    draft, got = drafted(stored, want)
    assert_bits(got, want)
    assert not (draft.dropped or draft.unmatched) and len(draft.rules) <= 12
    if block is linen_block:
        guesses = {"Mixtral": "mlp/(gate|up)", "Phi3": "^$", "Gemma2": "norm|head"}[name]
        assert set(draft.unsure) == {leaf for leaf in want if re.search(guesses, leaf)}


def resnet(stored, framework, shortcut_first=False):
    """A ResNet's leaves under the names that each framework makes up."""
    want = {}

    def put(source, module, at):
        kernel = stored[f"{source}.convolution.weight"].transpose(2, 3, 1, 0)
        keys = ("weight", "bias", "running_mean", "running_var")
        values = [stored[f"{source}.normalization.{key}"] for key in keys]
        if framework == "haiku":
            conv, norm = (module + numbered(kind, at) for kind in ("conv2_d", "batch_norm"))
            names = [f"0/{norm}/scale", f"0/{norm}/offset"]
            names += [f"1/{norm}/~/{statistic}_ema/average" for statistic in ("mean", "var")]
            want[f"0/{conv}/w"], values = kernel, [x.reshape(1, 1, 1, -1) for x in values]
        elif framework == "linen":
            names = [f"params/{module}BatchNorm_{at}/{key}" for key in ("scale", "bias")]
            names += [f"batch_stats/{module}BatchNorm_{at}/{key}" for key in ("mean", "var")]
            want[f"params/{module}Conv_{at}/kernel"] = kernel
        else:
            names = [f"{module}bn{at + 1}/{key}" for key in ("scale", "bias", "mean", "var")]
            want[f"{module}conv{at + 1}/kernel"] = kernel
        want.update(zip(names, values, strict=True))

    put("resnet.embedder.embedder", "", 0)
    for n in range(8):
        source = f"resnet.encoder.stages.{n // 2}.layers.{n % 2}"
        module = {"haiku": numbered("block", n), "linen": f"Block_{n}", "nnx": f"blocks/{n}"}
        layers = ["layer.0", "layer.1"]
        if f"{source}.shortcut.convolution.weight" in stored:
            layers.insert(0 if shortcut_first else 2, "shortcut")
        for at, layer in enumerate(layers):
            put(f"{source}.{layer}", module[framework] + "/", at)
    head = {"haiku": "0/linear/w 0/linear/b", "nnx": "fc/kernel fc/bias"}
    kernel, bias = head.get(framework, "params/Dense_0/kernel params/Dense_0/bias").split()
    return want | {kernel: stored["classifier.1.weight"].T, bias: stored["classifier.1.bias"]}


@pytest.mark.parametrize("framework", ["linen", "nnx", "haiku"])
def test_a_resnet_loads_with_its_statistics_and_no_doubt(saved, framework):
    want = resnet(saved["ResNet"], framework)
    draft, got = drafted(saved["ResNet"], want)
    assert_bits(got, want)
    assert len(want) == 102 and not draft.unsure


def test_a_resnet_without_statistics_keeps_its_scales_and_doubts_them(saved):
    want = {k: x for k, x in resnet(saved["ResNet"], "linen").items() if k.startswith("params")}
    draft, got = drafted(saved["ResNet"], want)
    assert_bits(got, want)
    assert set(draft.unsure) == {name for name in want if "BatchNorm" in name}


def test_no_wrong_guess_is_unmarked_when_the_shortcut_is_made_first(saved):
    want = resnet(saved["ResNet"], "linen", shortcut_first=True)
    draft, got = drafted(saved["ResNet"], want)
    assert {name for name in want if not np.array_equal(got[name], want[name])} <= set(draft.unsure)


@pytest.mark.parametrize("target", ["renamed", "unwrapped"])
def test_linens_two_collections_go_to_nnx_and_back(saved, target):
    stored = resnet(saved["ResNet"], "linen")
    unwrapped = {name.partition("/")[2]: value for name, value in stored.items()}
    want = resnet(saved["ResNet"], "nnx") if target == "renamed" else unwrapped
    draft, got = drafted(stored, want)
    assert_bits(got, want)
    assert not draft.unsure
