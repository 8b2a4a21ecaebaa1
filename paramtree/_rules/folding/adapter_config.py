"""Reads what folding needs from PEFT's `adapter_config.json`."""

import math
import re
from collections.abc import Mapping
from typing import Any

from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.preparation import Config

_HARMLESS = {"use_rslora", "eva_config", "runtime_config", "megatron_config", "velora_config"}
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "Activated LoRA",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "trainable tokens",
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def variant(config: Config) -> str | None:
    """Names what makes an adapter more than `weight + scale * b @ a`, if anything does.

    An option that it does not know counts, if it is spelled as PEFT spells its variants.
    """
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        return str(kind)
    for key in (key for key, value in config.items() if value and key not in _HARMLESS):
        if key in _VARIANTS:
            return f"{_VARIANTS[key]} (`{key}`)"
        if key.startswith("use_") or key.endswith("_config"):
            return f"`{key}`"
    if (init := config.get("init_lora_weights", True)) not in _INITS_THAT_KEEP_THE_BASE:
        return f"the initialisation '{init}', and so may need other base weights"
    return None


def fold_alike(a: Config, b: Config) -> bool:
    """Says whether one adapter can be folded by the settings of another."""
    keys = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out")
    return variant(a) == variant(b) and all((a.get(x) or 0) == (b.get(x) or 0) for x in keys)


def may_have_tied_head(config: Config) -> bool:
    """Says whether the base is a language model with a head, by its task or else by its class."""
    kind = config.get("task_type") or (config.get("auto_mapping") or {}).get("base_model_class")
    return bool(re.search("LM|Generation", str(kind)))


def scale_of(config: Config, module: str, rank: int) -> float:
    """Returns the factor of one module's update, whose factors have this rank."""
    stated, alpha = (
        _for_module(config.get(patterns) or {}, module, config.get(key))
        for key, patterns in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
    )
    if stated not in (None, rank):
        raise MisfitError(
            f"its factors have rank {rank}, but adapter_config.json says {stated}. "
            "Use the file that was saved with them, or give FoldLora a scale"
        )
    if not isinstance(alpha, int | float):
        raise MisfitError("adapter_config.json has no number for lora_alpha. Give FoldLora a scale")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _for_module(patterns: Mapping[str, Any], module: str, default: Any) -> Any:
    """Returns the value of the first regex that matches the last keys of a module's name."""
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(?:.*[./])?(?:{pattern})", module):
                return value
        except re.error:
            raise MisfitError(f"adapter_config.json has {pattern!r}, which is no regex") from None
    return default
