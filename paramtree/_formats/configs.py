"""Reads what the configuration files of Transformers and PEFT say about the weights beside them."""

from typing import Any

from paramtree._core.checkpoint import Finding
from paramtree._core.errors import AccessError, FormatError
from paramtree._formats.context import ReadContext
from paramtree._formats.metadata import read_json
from paramtree._storage.location import Location

MODEL = "config.json"
ADAPTER = "adapter_config.json"


def notes(folder: Location, weights: str, context: ReadContext) -> dict[str, Any]:
    """Returns the settings that are needed to interpret the file `weights` in a folder."""
    if weights.startswith("adapter_model"):
        config = read(folder / ADAPTER, context)
        return {"adapter_config": config} if config else {}
    match read(folder / MODEL, context):
        case {"quantization_config": dict(config)} | {
            "text_config": {"quantization_config": dict(config)}
        }:
            return {"quantization_config": config}
    return {}


def read(file: Location, context: ReadContext) -> dict[str, Any]:
    """Reads a configuration. The weights open without it, so one that cannot be read is empty."""
    try:
        return read_json(file) if file.entry_type() == "file" else {}
    except AccessError:  # A signed URL gives access to one file only.
        return {}
    except FormatError as error:
        if (finding := Finding("", "warning", str(error))) not in context.findings:
            context.findings.append(finding)
        return {}
