"""Published PyTorch weights in Flax models, checked against the logits of transformers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx

import paramtree as pt
from paramtree import Conv, Drop, Linear, Map, Norm
from tests.models import architectures, ports
from tests.support import assert_bits, flat, normal

pytestmark = pytest.mark.models

VIT, GPT2 = "google/vit-base-patch16-224", "distilbert/distilgpt2"
IMAGE, IDS = normal(1, 224, 224, 3), np.array([[101, 2023, 3185, 2003, 2307, 102]])


def vit_rules(scan):
    layer, block, i = "vit.encoder.layer.{i}", "blocks" if scan else "block_{i}", "i " * scan
    qkv = "{t:query,key,value}"
    return [
        Map("vit.embeddings.{w:cls_token,position_embeddings}", "{w:cls,pos}"),
        Conv("vit.embeddings.patch_embeddings.projection", "patch"),
        Norm(layer + ".layernorm_{n:before,after}", block + "/ln{n:1,2}"),
        Linear(f"{layer}.attention.attention.{qkv}", f"{block}/attn/{qkv}", f"(h d) n -> {i}n h d"),
        Linear(f"{layer}.attention.output.dense", f"{block}/attn/out", f"o (h d) -> {i}h d o"),
        Linear(layer + ".{w:intermediate,output}.dense", block + "/mlp/{w:up,down}"),
        Norm("vit.layernorm", "ln_f"),
        Linear("classifier", "head"),
    ]


def gpt2_rules(block):
    layer, i = "transformer.h.{i}", "i " * ("{" not in block)
    return [
        Drop(r".*\.attn\.bias"),
        Map("transformer.{w:wte,wpe}.weight", "{w:tok,pos}/embedding"),
        Norm(layer + ".ln_{n}", block + "/ln{n}"),
        Linear(
            f"{layer}.attn.c_attn", block + "/attn/{t:query,key,value}", f"c (t h d) -> {i}c h d"
        ),
        Linear(f"{layer}.attn.c_proj", f"{block}/attn/out", f"(h d) o -> {i}h d o"),
        Linear(layer + ".mlp.c_{w:fc,proj}", block + "/mlp/{w:up,down}", f"n o -> {i}n o"),
        Norm("transformer.ln_f", "ln_f"),
    ]


@functools.cache
def reference(name, head):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        inputs = IMAGE.transpose(0, 3, 1, 2) if "Image" in head else IDS
        return model.eval()(torch.tensor(inputs)).logits.numpy()


def linen(model, inputs):
    """An abstract model, and the function from loaded parameters to logits."""
    shapes = jax.eval_shape(model.init, jax.random.key(0), inputs)
    if list(shapes) != ["params"]:
        return shapes, lambda variables: jax.jit(model.apply)(variables, inputs)
    return shapes["params"], lambda params: jax.jit(model.apply)({"params": params}, inputs)


PORTS = {
    "vit loop": (VIT, vit_rules(False), lambda: linen(ports.ViT(), IMAGE)),
    "vit scan": (VIT, vit_rules(True), lambda: linen(ports.ViT(scan=True), IMAGE)),
    "gpt2 loop": (GPT2, gpt2_rules("block_{i}"), lambda: linen(ports.GPT2(), IDS)),
    "gpt2 scan": (GPT2, gpt2_rules("blocks"), lambda: linen(ports.GPT2(scan=True), IDS)),
    "gpt2 nnx": (
        GPT2,
        gpt2_rules("blocks/{i}"),
        lambda: (
            nnx.eval_shape(lambda: ports.NnxGPT2(nnx.Rngs(0))),
            lambda model: nnx.jit(type(model).__call__)(model, IDS),
        ),
    ),
}


@pytest.mark.parametrize("port", PORTS)
def test_a_port_has_the_original_logits_inverts_and_could_have_been_drafted(port, pretrained):
    name, rules, make = PORTS[port]
    path, (model, run) = pretrained(name), make()
    loaded = pt.merge_params(path, model, rules=rules)
    expected = reference(name, "ImageClassification" if name == VIT else "CausalLM")
    np.testing.assert_allclose(run(loaded), expected, atol=1e-3, rtol=0)

    original = {
        k: v for k, v in safetensors.numpy.load_file(path).items() if not k.endswith(".attn.bias")
    }
    assert_bits(pt.merge_params(loaded, None, rules=pt.invert_rules(rules)), original)

    suggestion = pt.suggest_rules(path, model)
    assert max(len(rules), len(suggestion.rules)) <= 15
    assert not suggestion.unmatched and len(suggestion.unsure) <= len(flat(loaded)) / 3
    assert_bits(pt.merge_params(path, model, rules=suggestion.rules), loaded)


@pytest.mark.parametrize(
    ("name", "head", "model"),
    [
        ("microsoft/resnet-50", "ImageClassification", architectures.ResNet((3, 4, 6, 3), True)),
        ("HuggingFaceTB/SmolLM2-135M", "CausalLM", architectures.Llama()),
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "SequenceClassification",
            architectures.DistilBert(),
        ),
    ],
)
def test_drafted_rules_port_other_architectures(name, head, model, pretrained):
    shapes, run = linen(model, IMAGE if "Image" in head else IDS)
    suggestion = pt.suggest_rules(pretrained(name), shapes)
    loaded = pt.merge_params(pretrained(name), shapes, match_dtype=True, rules=suggestion.rules)
    np.testing.assert_allclose(run(loaded), reference(name, head), atol=1e-3, rtol=0)
    assert len(suggestion.unsure) <= len(flat(loaded)) / 3


def test_vit_loads_at_384_pixels_with_a_new_head_in_one_call(pretrained):
    model, image = ports.ViT(classes=10), jnp.zeros((1, 384, 384, 3))

    def init():
        return model.init(jax.random.key(0), image)["params"]

    rules = [*vit_rules(False), pt.Resize("pos", "grid", prefix=1)]
    params = pt.merge_params(
        pretrained(VIT), jax.eval_shape(init), "head/.*", rules=rules, init_fn=init
    )
    logits = jax.jit(model.apply)({"params": params}, image)
    assert params["pos"].shape == (1, 577, 768)
    assert logits.shape == (1, 10) and np.isfinite(logits).all()


def test_an_orbax_vit_is_refused_by_a_ten_class_model_and_then_loads(pretrained, tmp_path):
    params = pt.merge_params(pretrained(VIT), linen(ports.ViT(), IMAGE)[0], rules=vit_rules(False))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "vit", params)
    init = jax.jit(ports.ViT(classes=10).init)(jax.random.key(0), IMAGE)["params"]
    with pytest.raises(pt.MismatchError, match=r"model \(768, 10\) +checkpoint \(768, 1000\)"):
        pt.merge_params(tmp_path / "vit", init)
    loaded = pt.merge_params(tmp_path / "vit", init, dont_load="head/.*")
    assert_bits(loaded, params | {"head": init["head"]})
