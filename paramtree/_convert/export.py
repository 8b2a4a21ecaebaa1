"""Fits leaves to a Hugging Face folder, so that what is loaded from it computes what they do.

Transformers gives random values to a weight that it misses, and ignores one that it does not know.
So the leaves are held against an *original*: the weights that the configuration was written for.
They must have its names and shapes, except where a tie or a change of `config` accounts for it.
"""

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from paramtree._convert import architecture
from paramtree._convert.architecture import is_buffer
from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted
from paramtree._formats.huggingface import ties
from paramtree._formats.huggingface.configs import ADAPTER_CONFIG, CONFIG
from paramtree._formats.huggingface.ties import Config, Leaves
from paramtree._formats.huggingface.writer import ModelFolder, as_json, model_files
from paramtree._formats.metadata import read_json
from paramtree._numerics.arithmetic import is_wide_float
from paramtree._rules.alignment import align
from paramtree._rules.folding.adapters import adapters, is_from_peft
from paramtree._rules.folding.dequantize import Dequantize
from paramtree._storage.location import Location

_QUANTIZED_AS_IT_RUNS = ("bitnet", "compressed-tensors")
"""The methods whose folders may hold only float weights, and still need their settings."""

_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")


class Original(NamedTuple):
    """The folder that an export imitates. Without one, all its fields are empty."""

    weights: Checkpoint
    config: Config
    files: Mapping[str, Location]
    is_adapter: bool = False


class Export(NamedTuple):
    """What to write, and how it may differ from the original."""

    leaves: dict[str, Leaf]
    folder: ModelFolder
    expected: Leaves
    """The original's weights, as floats if the leaves are no longer quantized."""
    excused: set[str]
    prefix: str = ""
    """What goes before the original's names, if its model has become the body of another."""


def checked_config(config: object) -> dict[str, Any]:
    """Returns the argument `config` as it would be read back from JSON."""
    try:
        if isinstance(config, Mapping):
            return dict(json.loads(json.dumps(dict(config), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise UsageError(f"`config` cannot be written as JSON: {error}.") from None
    raise UsageError('`config` is a dict of the keys to change, such as {"vocab_size": 50304}.')


def original_of(model: Checkpoint, source: Checkpoint) -> Original:
    """Finds the folder that `model` was read from, or else the last one that it was laid over.

    The tokenizer of an adapter in `source` comes before the folder's, as it was trained with that.
    """
    layers = model.layers or (model,)
    bases = [x for x in layers if _settings_file(x) == CONFIG]
    tuned = [x for x in source.layers or (source,) if _settings_file(x) == ADAPTER_CONFIG]
    if not bases:
        adapter = [x for x in layers if _settings_file(x)][-1:]
        files = model_files([x.stored_in.folder for x in adapter if x.stored_in])
        files.pop(CONFIG, None)
        config = read_json(files[ADAPTER_CONFIG]) if adapter else {}
        weights = adapter[0] if adapter else Checkpoint({}, model.origin)
        return Original(weights, config, files, bool(adapter))
    files = model_files([x.stored_in.folder for x in bases + tuned if x.stored_in])
    files.pop(ADAPTER_CONFIG, None)  # Transformers would look for the adapter's weights.
    # A later checkpoint may hold only the weights that it changes.
    leaves = {x: leaf for base in bases for x, leaf in base.items() if not is_from_peft(x)}
    if any("/" in name for name in leaves):  # Flax's weights say nothing of PyTorch's names.
        leaves = {}
    return Original(Checkpoint(leaves, bases[-1].origin), read_json(files[CONFIG]), files)


def _settings_file(checkpoint: Checkpoint) -> str | None:
    """Returns the name of the configuration beside a checkpoint's weights, if there is one."""
    if not checkpoint.stored_in:
        return None
    folder, file = checkpoint.stored_in
    name = ADAPTER_CONFIG if file.startswith("adapter_model") else CONFIG
    return name if name in folder.entries() else None


def fit(leaves: Leaves, original: Original, changes: Config | None, shard_bytes: float) -> Export:
    """Returns the folder for these leaves, or raises if its configuration contradicts them."""
    if changes is None and not original.files:
        raise UsageError(
            "The folder would have no config.json, so nothing could load it. Give `convert` a "
            "model's folder as `like`, or the whole configuration as `config` (--like and --config "
            "on the command line). For the weights alone, pass config={}."
        )
    config = architecture.changed(original.config, changes or {})
    if original.is_adapter:
        excused = architecture.explained(leaves, config, original.weights, original.config)
        return Export(dict(leaves), adapter_folder(config, original), original.weights, excused)
    if config or original.files:
        _refuse_factors(leaves, original.weights)
    if config and not original.weights:
        require_torch_names(leaves)
    expected, quantized = _in_the_same_form(original, leaves)
    buffers = {x for side in (leaves, expected) for x in side if is_buffer(x, side[x])}
    leaves, tied = ties.stored_once(leaves, config, expected, original.config)
    excused = architecture.explained(leaves, config, expected, original.config)
    classed, prefix = architecture.reclassed(leaves, config, expected, original.config)
    if not quantized:
        config = _described(config, _dtype(leaves, expected))
    config = architecture.changed(config, changes or {})
    config.pop("transformers_weights", None)
    stale = () if quantized else _QUANTIZATION_FILES
    files: dict[str, Location | bytes] = {x: y for x, y in original.files.items() if x not in stale}
    if config != original.config:
        files[CONFIG] = as_json(config)
    stem = "diffusion_pytorch_model" if "_diffusers_version" in config else "model"
    folder = ModelFolder(shard_bytes, files, stem)
    return Export(leaves, folder, expected, excused | classed | tied | buffers, prefix)


def adapter_folder(config: Config, original: Original) -> ModelFolder:
    """Returns the folder of a PEFT adapter, which is never in shards."""
    files: dict[str, Location | bytes] = dict(original.files) if original.is_adapter else {}
    if config != original.config:
        files[ADAPTER_CONFIG] = as_json(config)
    return ModelFolder(math.inf, files, "adapter_model")


def require_torch_names(leaves: Leaves) -> None:
    """Refuses the names of a nested tree, which no PyTorch model has."""
    nested = [name for name in leaves if "/" in name]
    if nested:
        raise MismatchError(
            f"Transformers and PEFT would ignore names with '/', such as {quoted(nested, 1)}. "
            "Pass rules that give their names, such as invert_rules(rules)."
        )


def _refuse_factors(leaves: Leaves, original: Leaves) -> None:
    factors = [x.a for x in adapters(leaves) if x.a not in original]
    factors += filter(is_from_peft, leaves)
    if factors:
        raise MismatchError(
            f"Transformers would ignore the adapter's leaves, such as {quoted(factors, 1)}, and "
            "load the base model. Put FoldLora() first in the rules to add them to its weights. "
            'Or export the adapter alone, with config={"lora_alpha": scale * rank}.'
        )


def _in_the_same_form(original: Original, leaves: Leaves) -> tuple[Leaves, bool]:
    """Returns the original's weights in the form of the leaves, and whether that is quantized."""
    weights = original.weights
    parts = (original.config, original.config.get("text_config") or {})
    settings = [x["quantization_config"] for x in parts if x.get("quantization_config")]
    if not settings:
        return weights, False
    codes = [
        name
        for name, leaf in weights.items()
        if not (
            is_wide_float(leaf) or leaf.dtype_name in ("bool", "int64") or is_buffer(name, leaf)
        )
    ]
    if not codes:
        return weights, any(method in str(settings) for method in _QUANTIZED_AS_IT_RUNS)
    lost = [x for x in codes if x not in leaves or leaves[x].dtype_name != weights[x].dtype_name]
    if len(lost) == len(codes):
        return align(weights, None, [Dequantize()]).made, False
    if lost:
        raise MismatchError(
            f"Some weights are still quantized, but not {quoted(lost, 1)}, and config.json can say "
            "only one or the other. Put Dequantize() first in the rules, for all of them."
        )
    return weights, True


def _dtype(leaves: Leaves, original: Leaves) -> str | None:
    """Chooses the dtype that Transformers casts to, so that it rounds no weight that is new."""
    sizes = Counter[str]()
    new = set()
    for name, leaf in leaves.items():
        if is_wide_float(leaf) and not is_buffer(name, leaf):
            sizes[leaf.dtype_name] += leaf.size
            if name not in original or original[name].dtype_name != leaf.dtype_name:
                new.add(leaf.dtype_name)
    names = new | {name for name, _ in sizes.most_common(1)}
    if len(names) > 1:
        return "float64" if "float64" in names else "float32"
    return min(names, default=None)


def _described(config: Config, dtype_name: str | None) -> dict[str, Any]:
    """Makes a configuration, and those within it, describe float weights of this dtype."""
    new = {key: x for key, x in config.items() if key != "quantization_config"}
    for key, value in new.items():
        if key in ("dtype", "torch_dtype") and isinstance(value, str) and dtype_name:
            new[key] = dtype_name
        elif key.endswith("_config") and isinstance(value, dict):
            new[key] = _described(value, dtype_name)
    return new
