"""Reads what the configuration files of Transformers and PEFT say about the weights beside them."""

import contextlib
from typing import Any

from paramtree._core.errors import AccessError, FormatError
from paramtree._core.leaves.checkpoint import Checkpoint, Finding
from paramtree._core.units import plural
from paramtree._formats.context import ReadContext
from paramtree._formats.metadata import read_json
from paramtree._storage.location import Location, checked_relative

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_PACKED = {
    "qweight": "qweight",  # GPTQ and AWQ.
    "weight_packed": "weight_packed",  # compressed-tensors.
    "_blocks": "_scales",  # MXFP4.
    "weight": "weight.absmax",  # bitsandbytes.
}
"""How the name of a packed weight ends, and how that of a leaf which must be beside it does."""


def named_weights(folder: Location) -> str | None:
    """Returns the file of weights that a model's configuration names, if it names one."""
    name, file = None, folder / CONFIG
    if CONFIG in folder.entries():
        with contextlib.suppress(AccessError, FormatError):  # `notes` records the damage.
            name = read_json(file).get("transformers_weights")
    if name is None:
        return None
    if (folder / checked_relative(name, file.path)).entry_type() != "file":
        cause = f"its transformers_weights is {name!r}, which is missing"
        raise FormatError(file.path, cause, "Copy that file too, or give another file's own path")
    return str(name)


def notes(checkpoint: Checkpoint, file: Location, context: ReadContext) -> dict[str, Any]:
    """Returns what is needed to interpret the checkpoint that was read from `file`."""
    if file.name.startswith("adapter_model"):
        config = _read(file.parent / ADAPTER_CONFIG, context)
        return {"adapter_config": config} if config else {}
    found: dict[str, Any] = {}
    if count := _count_packed(checkpoint):
        found["packed"] = f"sizes count integers, not the weights packed in {plural(count, 'leaf')}"
    match _read(file.parent / CONFIG, context):
        case {"quantization_config": dict(config)} | {
            "text_config": {"quantization_config": dict(config)}
        }:
            found["quantization_config"] = config
    return found


def _count_packed(checkpoint: Checkpoint) -> int:
    """Counts the leaves that hold several quantized weights in each integer."""
    return sum(
        name.endswith(end) and name.removesuffix(end) + beside in checkpoint
        for name, leaf in checkpoint.leaves.items()
        if leaf.dtype_name in ("int32", "uint32", "uint8")
        for end, beside in _PACKED.items()
    )


def _read(file: Location, context: ReadContext) -> dict[str, Any]:
    """Reads a configuration. The weights open without it, so one that cannot be read is empty."""
    try:
        return read_json(file) if file.entry_type() == "file" else {}
    except AccessError:  # A signed URL gives access to one file only.
        return {}
    except FormatError as error:
        context.findings.append(Finding("", "warning", str(error)))
        return {}
