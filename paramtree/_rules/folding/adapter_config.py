"""Reads what folding needs from PEFT's `adapter_config.json`."""

import math
import re
from typing import Any

from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.preparation import Config, setting

_FILE = "adapter_config.json"
_HARMLESS = {
    *("use_dora", "use_rslora"),
    *("eva_config", "runtime_config", "megatron_config", "velora_config"),
}
_VARIANTS = {
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "Activated LoRA",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on bare parameters",
    "trainable_token_indices": "trainable tokens",
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def variant(config: Config) -> str | None:
    """Names what makes an adapter other than LoRA or DoRA on its own base, if anything does.

    An option that it does not know counts, if it is spelled as PEFT spells its variants.
    """
    kind = str(config.get("peft_type") or "LORA").upper()
    if kind != "LORA":
        return kind
    for key, value in config.items():
        if not value or key in _HARMLESS:
            continue
        if key in _VARIANTS:
            return f"{_VARIANTS[key]} (`{key}`)"
        if key.startswith("use_") or key.endswith("_config"):
            return f"`{key}`"
    init = config.get("init_lora_weights") or False
    if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
        return f"the initialisation '{init}', and so may need other base weights"
    return None


def flag(config: Config, key: str) -> bool | None:
    """Returns one of the settings that are true or false."""
    value: bool | None = setting(config, key, bool, _FILE)
    return value


def fold_alike(a: Config, b: Config) -> bool:
    """Says whether one adapter can be folded by the settings of another."""
    keys = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out")
    return variant(a) == variant(b) and all((a.get(x) or 0) == (b.get(x) or 0) for x in keys)


def base_kind(config: Config) -> str:
    """Returns the base model's task, or else its class, or else nothing."""
    mapping = setting(config, "auto_mapping", dict, _FILE) or {}
    return str(config.get("task_type") or mapping.get("base_model_class") or "")


def scale_of(config: Config, module: str, rank: int) -> float:
    """Returns the factor of one module's update, whose factors have this rank."""
    stated = _for_module(config, "r", "rank_pattern", module)
    alpha: float | None = _for_module(config, "lora_alpha", "alpha_pattern", module)
    if stated not in (None, rank):
        raise MisfitError(
            f"its factors have rank {rank}, but {_FILE} says {stated}. "
            "Use the file that was saved with them, or give FoldLora a scale"
        )
    if alpha is None:
        raise MisfitError(f"{_FILE} has no lora_alpha. Give FoldLora a scale")
    return alpha / (math.sqrt(rank) if flag(config, "use_rslora") else rank)


def _for_module(config: Config, key: str, patterns_key: str, module: str) -> Any:
    """Returns the number for the first regex that matches the end of a module's name, or `key`."""
    patterns = setting(config, patterns_key, dict, _FILE) or {}
    for pattern in patterns:
        try:
            if re.fullmatch(rf"(?:.*[./])?(?:{pattern})", module):
                return setting(patterns, pattern, float, f"{patterns_key} in {_FILE}")
        except (re.error, OverflowError, RecursionError):
            raise MisfitError(f"{_FILE} has {pattern!r}, which is no regex") from None
    return setting(config, key, float, _FILE)
