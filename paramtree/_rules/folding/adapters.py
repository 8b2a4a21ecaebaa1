"""Recognises the leaves of LoRA adapters by their names."""

import re
from collections.abc import Collection
from typing import NamedTuple

PEFT_PREFIX = "base_model.model."

NNX_WRAPPER = "base_module"
"""The key under which `nnx.LoRA` keeps the layer that it wraps."""

_PAIRS = (("a", "b"), ("A", "B"), ("down", "up"))
_FACTOR = re.compile(
    r"(?P<stem>(?:.*[./_])?)lora(?P<joint>_embedding_|[._/])(?P<letter>[aAbB]|down|up)"
    r"(?P<adapter>[./](?!(?:weight|kernel|bias)\Z)[^./]+)?(?P<key>[./](?:weight|kernel))?"
)
_PEFT_ROOT = re.compile(rf"(?<![^/]){re.escape(PEFT_PREFIX)}")
_WRAPPER = re.compile(
    rf"(?<![^./])(?:(?:base_layer|{NNX_WRAPPER})[./](?=[^./]+\Z|out_proj\.)"
    r"|modules_to_save\.[^./]+\.|original_module\.)"
)
_KOHYA_MODELS = {
    "lora_unet_": "unet.",
    "lora_transformer_": "transformer.",
    "lora_te_": "text_encoder.",
    "lora_te1_": "text_encoder.",
    "lora_te2_": "text_encoder_2.",
    "lora_te3_": "text_encoder_3.",
}
"""How kohya's names start, and what Diffusers calls that model of a pipeline."""
_KOHYA_ROOT = re.compile(rf"(?<![^/])(?:{'|'.join(_KOHYA_MODELS)})")
_VARIANT_LEAVES = {
    "lora_m": "DoRA in a form of its own",
    "lora_E": "AdaLoRA",
    "trainable_tokens_delta": "trainable tokens",
    "lora_mid": "a Tucker decomposition",
    "hada_w1_a": "LoHa",
    "lokr_w1": "LoKr",
}
_VARIANT_LEAF = re.compile(rf"(?<![^./])({'|'.join(_VARIANT_LEAVES)})(?![^./])")


class Adapter(NamedTuple):
    """The leaves of one layer's update."""

    a: str
    b: str
    bias: str | None
    """The bias of the second factor."""
    alpha: str | None
    magnitude: str | None
    """DoRA's length for each output."""
    module: str
    """The start of the layer's names, without the wrappers' keys."""
    embedding: bool
    pytorch: bool
    """Whether `a` is (rank, inputs) and `b` is (outputs, rank), rather than their transposes."""

    @property
    def parts(self) -> list[str]:
        """The adapter's own leaves."""
        return [self.a, self.b, *filter(None, [self.bias, self.alpha, self.magnitude])]

    @property
    def scaled(self) -> bool:
        """Whether the leaves give the scale. kohya leaves out an alpha that equals the rank."""
        return bool(self.alpha or _KOHYA_ROOT.search(self.a))


def unwrapped(name: str) -> str:
    """Takes the keys that PEFT and `nnx.LoRA` add out of a name.

    >>> unwrapped("base_model.model.h.0.fc.base_layer.weight")
    'h.0.fc.weight'
    """
    return _WRAPPER.sub("", _PEFT_ROOT.sub("", name, 1))


def is_from_peft(name: str) -> bool:
    """Says whether a name is one of a PEFT model's, rather than of its base."""
    return bool(_PEFT_ROOT.search(name))


def adapters(names: Collection[str]) -> list[Adapter]:
    """Finds the LoRA factors among some names. One of a pair may be absent."""

    def first(*choices: str) -> str | None:
        return next((name for name in choices if name in names), None)

    found = {}
    for match in filter(None, (_FACTOR.fullmatch(name) for name in names if "lora" in name)):
        stem, letter = match["stem"], match["letter"]
        label, key = match["adapter"] or "", match["key"] or ""
        pair = next(pair for pair in _PAIRS if letter in pair)
        a, b = (f"{stem}lora{match['joint']}{x}{label}{key}" for x in pair)
        magnitude = f"{stem}lora_magnitude_vector{label}"
        found[a] = Adapter(
            a=a,
            b=b,
            bias=first(b.removesuffix(key[1:]) + "bias") if key else None,
            alpha=first(f"{stem}alpha") if letter.isupper() or pair[0] == "down" else None,
            magnitude=first(magnitude, f"{magnitude}.weight", f"{stem}dora_scale"),
            module=_KOHYA_ROOT.sub(lambda root: _KOHYA_MODELS[root[0]], unwrapped(stem)),
            embedding=match["joint"] == "_embedding_",
            pytorch=key[1:] == "weight" or (letter.isupper() and not key),
        )
    return list(found.values())


def unknown_leaves(names: Collection[str]) -> dict[str, str]:
    """Finds the leaves of an adapter that are no part of LoRA or DoRA, and says what they are.

    `names` must not have the parts of the known adapters.
    """
    found = {}
    for name in names:
        if match := _VARIANT_LEAF.search(name):
            found[name] = _VARIANT_LEAVES[match[1]]
        elif _KOHYA_ROOT.search(name) or (is_from_peft(name) and ".lora_" in name):
            found[name] = "such leaves"
    return found


def adapter_leaves(names: Collection[str]) -> list[str]:
    """Lists the leaves of all adapters, whether or not they can be folded."""
    return [
        *(name for adapter in adapters(names) for name in adapter.parts),
        *unknown_leaves(names),
    ]
