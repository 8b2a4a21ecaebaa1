"""Reads what the configuration files of Transformers and PEFT say about the weights beside them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from paramtree._core.errors import FormatError
from paramtree._core.leaves.checkpoint import Finding
from paramtree._formats import file_names
from paramtree._formats.context import ReadContext
from paramtree._formats.metadata import parse_object, read_json
from paramtree._storage.location import DeniedError, Location, checked_relative

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"


def named_weights(folder: Location) -> str | None:
    """Returns the file of weights that a model's configuration names, if it names one."""
    file = folder / CONFIG
    if CONFIG not in folder.entries():
        return None
    try:
        name = read_json(file).get("transformers_weights")
    except FormatError:
        # It can name only safetensors. If there is no choice to make, `notes` records the damage.
        models = {file_names.unsharded(x) for x in folder.entries() if file_names.is_weights(x)}
        if len(models) > 1 and any(".safetensors" in x for x in models - {"model.safetensors"}):
            raise
        return None
    if name is None:
        return None
    if (folder / checked_relative(name, file.path)).entry_type() != "file":
        cause = f"its transformers_weights is {name!r}, which is missing"
        raise FormatError(file.path, cause, "Copy that file too, or give another file's own path")
    return str(name)


def notes(file: Location, context: ReadContext) -> dict[str, Any]:
    """Returns what is needed to interpret the checkpoint that was read from `file`.

    The stored values do not depend on it. So a configuration that is damaged or denied becomes
    the note `unread_config` or `unread_adapter_config`, and the rules that need it then refuse.
    """
    kind = "adapter_config" if file.name.startswith("adapter_model") else "config"
    location = file.parent / f"{kind}.json"
    try:
        config = read_json(location) if location.entry_type() == "file" else {}
        if kind == "config":
            return _of_model(config, location)
    except DeniedError:  # A signed URL gives access to one file only.
        return {f"unread_{kind}": f"The server denies access to {kind}.json."}
    except FormatError as error:
        context.findings.append(Finding("", "warning", str(error)))
        return {f"unread_{kind}": str(error)}
    return {kind: config} if config else {}


def inline_notes(metadata: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Returns the adapter's configuration that Diffusers keeps in a file's header.

    A pipeline's has each model's keys after its name. It is used only if they all agree.
    """
    text = metadata.get("lora_adapter_metadata")
    try:
        stored = parse_object(str(text).encode(), path, header=True) if text else {}
    except FormatError as error:
        return {"unread_adapter_config": str(error)}
    models: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in stored.items():
        model, _, key = name.rpartition(".")
        if key != "target_modules":
            models[model][key] = value
    first, *others = models.values() or [{}]
    return {"adapter_config": first} if first and all(x == first for x in others) else {}


def _of_model(config: dict[str, Any], location: Location) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for part in (config.get("text_config"), config):
        if isinstance(part, dict) and part.get("quantization_config") is not None:
            found["quantization_config"] = part["quantization_config"]
    if not isinstance(found.get("quantization_config", {}), dict):
        raise FormatError(location.path, "its quantization_config is no object", "Correct it")
    classes = config.get("architectures")
    names = classes[:1] if isinstance(classes, list) else []
    # Diffusers has the first of these, and timm the second.
    for name in [*names, *map(config.get, ("_class_name", "architecture", "model_type"))]:
        if name and isinstance(name, str):
            return found | {"architecture": name}
    return found
