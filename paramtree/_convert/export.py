"""Fits leaves to a Hugging Face folder, so that what is loaded from it computes what they do.

Transformers gives random values to a weight that it misses, and ignores one that it does not know.
So the leaves are held against the original, whose weights its configuration was written for. If
they have other names or shapes, or `config` changes a key, Transformers is asked whether they fit.
Where it cannot be asked, only a tie or a changed size may account for the difference.
"""

import dataclasses
import json
import math
import operator
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from paramtree._convert import adapter, classes, results, sizes, ties
from paramtree._convert.original import Config, Leaves, Original, is_buffer, original_of
from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.names.names import quoted
from paramtree._formats.huggingface.configs import ADAPTER_CONFIG, CONFIG
from paramtree._formats.huggingface.writer import ModelFolder, as_json
from paramtree._merge.fixes import make_plan
from paramtree._merge.plan import Request
from paramtree._numerics.arithmetic import is_wide_float
from paramtree._rules.alignment import align
from paramtree._rules.folding.adapter_config import fold_alike
from paramtree._rules.folding.adapters import adapters, is_from_peft
from paramtree._rules.folding.dequantize import Dequantize
from paramtree._rules.folding.quantization import quantized_weights
from paramtree._sources import filtered
from paramtree._storage.location import Location

_QUANTIZED_AS_IT_RUNS = ("bitnet", "compressed-tensors")
"""The methods whose folders may hold only float weights, and still need their settings."""

_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")
_T5_SCALES = "scale_decoder_outputs"
_ADDS_WEIGHTS = re.compile(r"architectures|model_type|\w*bias\w*|\w+_(layer)?norm")
_EXAMPLES = {
    "architectures": ["LlamaForCausalLM"],
    "layer_types": ["full_attention"],
    "modules_to_save": ["lm_head"],
    "id2label": {0: "cat"},
    "alpha_pattern": {"q_proj": 8},
    "num_labels": 2,
    "use_rslora": True,
    ties.KEY: False,
}
"""A value of the right type for each key that an export goes by, and that the original may lack."""


class Export(NamedTuple):
    """What a folder gets."""

    leaves: Leaves
    """What the rules made."""
    stored: Leaves
    """The same in their new dtype, with each tie under one name."""
    folder: ModelFolder


def fit(request: Request, changes: Config | None, shard_bytes: float) -> Export:
    """Returns the folder for a conversion, or raises if it would not load as the leaves are."""
    original = original_of(request.model, request.source)
    has_like = request.model is not request.source
    if changes is None and not original.files:
        raise UsageError(
            "The folder would have no config.json, so nothing could load it. Give `convert` a "
            "model's folder as `like`, or the whole configuration as `config` (--like and --config "
            "on the command line). For the weights alone, pass config={}."
        )
    changes = _as_json_has_it({} if changes is None else changes)
    if "lora_alpha" in changes and not original.is_adapter:
        if has_like and not original.weights:  # PEFT adapts any PyTorch model.
            original = original._replace(weights=request.model)
        _require_types(changes, {})
        source = filtered(request.source, request.only)
        leaves, config = adapter.fit(source, original, request.rules, changes)
        return Export(leaves, results.cast(leaves, request.dtype), _adapter_folder(config, {}))
    if original.weights:
        request = dataclasses.replace(request, model=original.weights, tree=None)
        leaves = results.aimed(request)
    elif has_like and not original.files:
        leaves = results.fitted(request, keeps_config=True)
    else:
        leaves, _ = results.rewritten(request, keeps_config=True)
    stored: Leaves = results.cast(leaves, request.dtype)
    if original.is_adapter:
        return Export(leaves, stored, _like_adapter(request, stored, original, changes))
    stored, config = _like_model(request, stored, original, changes)
    files: dict[str, Location | bytes] = dict(original.files)
    if not _quantization(config):
        files = {name: file for name, file in files.items() if name not in _QUANTIZATION_FILES}
    if config != original.config:
        files[CONFIG] = as_json(config)
    stem = "diffusion_pytorch_model" if "_diffusers_version" in config else "model"
    return Export(leaves, stored, ModelFolder(shard_bytes, files, stem))


def _as_json_has_it(config: object) -> dict[str, Any]:
    try:
        if isinstance(config, Mapping):
            text = json.dumps(dict(config), allow_nan=False, default=operator.index)
            return dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise UsageError(f"`config` cannot be written as JSON: {error}.") from None
    raise UsageError('`config` is a dict of the keys to change, such as {"vocab_size": 50304}.')


def _require_types(changes: Config, config: Config) -> None:
    """Refuses a value that the checks would misread or pass over, as they would 40.0 for a size."""
    for key, value in changes.items():
        example = _EXAMPLES.get(key, config.get(key))
        if isinstance(example, int) and sizes.SIZE.fullmatch(key):
            fits = not isinstance(value, str | float)
        elif isinstance(example, int | float):
            fits = not isinstance(value, str)
        elif key not in _EXAMPLES:
            fits = True
        elif isinstance(example, list):
            fits = isinstance(value, list) and all(isinstance(item, str) for item in value)
        else:
            fits = isinstance(value, dict)
        if value is not None and not fits:
            found = "text" if isinstance(value, str) else value
            cause = f"`config` has {found} for {quoted([key])}"
            raise UsageError(cause, f"Give a value such as {example}")


def _changed(config: Config, changes: Config) -> dict[str, Any]:
    """Returns a configuration with some keys changed, and with them the keys that say the same."""
    _require_types(changes, config)
    new = dict(config)
    if "id2label" in changes or "num_labels" in changes:
        new = {x: new[x] for x in new if x not in ("id2label", "label2id", "num_labels")}
    if isinstance(changes.get("id2label"), dict):
        labels = changes["id2label"].items()
        new["label2id"] = {str(label): int(at) for at, label in labels if at.isdecimal()}
    if ties.KEY in changes and isinstance(new.get("text_config"), dict):
        new["text_config"] = new["text_config"] | {ties.KEY: changes[ties.KEY]}
    is_t5 = config.get("model_type") in ties.T5_FAMILY
    scales = is_t5 and config.get(_T5_SCALES, config.get(ties.KEY, True))
    if scales and changes.get(ties.KEY) is False and changes.get(_T5_SCALES) is not False:
        raise MismatchError(ties.UNTIE_T5)
    for key, value in changes.items():
        old = new.get(key)
        is_part = key.endswith("_config") or key in ("encoder", "decoder")
        if is_part and isinstance(value, dict) and isinstance(old, dict):
            value = _changed(old, value)
        new[key] = value
    return new


def _like_adapter(
    request: Request, leaves: Leaves, original: Original, changes: Config
) -> ModelFolder:
    """Returns the folder for the new factors of an adapter."""
    config = _changed(original.config, changes)
    own = request.source.origin.metadata.get("adapter_config")
    if own and not fold_alike(_changed(own, changes), config):
        raise MismatchError(
            "The source's adapter_config.json scales the factors otherwise than that of `like`. "
            "Leave `like` out, or say which settings hold in `config`."
        )
    excused = sizes.explained(leaves, config, original.weights, original.config)
    _require_same(request, original.weights, _differing(leaves, original.weights, ()) - excused)
    return _adapter_folder(config, original.files)


def _adapter_folder(config: Config, files: Mapping[str, Location]) -> ModelFolder:
    """Returns the folder of a PEFT adapter, which is never in shards."""
    return ModelFolder(math.inf, {**files, ADAPTER_CONFIG: as_json(config)}, "adapter_model")


def _like_model(
    request: Request, leaves: Leaves, original: Original, changes: Config
) -> tuple[Leaves, dict[str, Any]]:
    """Returns the leaves to store, and the configuration that describes them."""
    if changes or original.files:
        _refuse_factors(leaves, original.weights)
    expected, config = _in_the_same_form(original, leaves)
    config = _changed(config, changes)
    config.pop("transformers_weights", None)
    _require_quantization(request.source, leaves, config)
    if config and not expected and any("/" in name for name in leaves):
        raise MismatchError(
            "Transformers would ignore names with '/', such as "
            f"{quoted([x for x in leaves if '/' in x], 1)}. Pass rules that give its names, such "
            "as invert_rules(rules)."
        )
    leaves, tied = ties.stored_once(leaves, config, expected, original.config)
    differing = _differing(leaves, expected, tied)
    model = classes.class_of(config) if changes or differing else None
    if _quantization(config) and not expected:  # The class does not show the leaves of codes.
        model = None
    elif not (expected or config.get("architectures")):
        classes.require_body(leaves, config)
    faults = classes.misfits(model, leaves, config, expected, original.config) if model else []
    new_options = [x for x in changes if _ADDS_WEIGHTS.fullmatch(x) and expected]
    new_options = [x for x in new_options if config[x] != original.config.get(x)]
    if new_options and not model:
        raise UsageError(
            f"Only Transformers knows which weights come with another {quoted(new_options)}. "
            'Install it and torch, and give one of its classes in "architectures". Or pass the '
            "folder of such a model as `like`."
        )
    if not model or (faults and not new_options):  # These errors also give the key or the rules.
        excused = sizes.explained(leaves, config, expected, original.config)
        if expected:
            _require_same(request, expected, differing - excused)
    if faults:
        name = config["architectures"][0]
        raise MismatchError(f"{name} {faults[0].rstrip('.')}. Check the rules, and `config`.")
    return classes.with_prefix(model, leaves) if model else leaves, config


def _differing(leaves: Leaves, expected: Leaves, tied: Collection[str]) -> set[str]:
    """Lists the weights that have two shapes, or that one side lacks and no tie gives it."""
    ours, theirs = ({(x, leaf.shape) for x, leaf in side.items()} for side in (leaves, expected))
    names = {name for name, shape in ours ^ theirs if not is_buffer(name, shape)}
    return {x for x in names if x not in tied or (x in leaves and x in expected)}


def _require_same(request: Request, expected: Leaves, differing: set[str]) -> None:
    """Refuses the leaves that differ from the original's, with the error of `merge_params`."""
    if not differing:
        return
    made = align(request.source, request.model, request.rules).made
    model = {x: leaf for x, leaf in made.items() if x not in differing}
    model |= {name: leaf for name, leaf in expected.items() if name in differing}
    checkpoint = Checkpoint(model, request.model.origin)
    plan, _ = make_plan(dataclasses.replace(request, model=checkpoint, only=None))
    if plan.ok:
        raise MismatchError(
            f"`only` leaves out {quoted(sorted(differing))}, which would get random values when "
            "the folder is loaded. Write a part of a model as a .safetensors file."
        )
    raise MismatchError(
        f"{plan}\nThe model is the one that the configuration of {request.model.origin} "
        "describes. If yours is another, say how with config={...}.",
        plan,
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


def _quantization(config: Config) -> Any:
    """Returns the settings by which Transformers reads quantized weights, if there are any."""
    inner = config.get("text_config")
    return config.get("quantization_config") or (isinstance(inner, dict) and _quantization(inner))


def _not_floats(leaves: Leaves) -> list[str]:
    """Lists the leaves that may be the codes of some scheme."""
    odd = (x for x, leaf in leaves.items() if not (is_wide_float(leaf) or is_buffer(x, leaf.shape)))
    return [name for name in odd if leaves[name].dtype_name not in ("bool", "int64")]


def _codes(leaves: Leaves) -> list[str]:
    """Lists the leaves that surely are."""
    known = {group.codes for group in quantized_weights(leaves)}
    return [name for name in _not_floats(leaves) if name in known or "weight" in name]


def _needs_no_codes(settings: object) -> bool:
    return any(method in str(settings) for method in _QUANTIZED_AS_IT_RUNS)


def _in_the_same_form(original: Original, leaves: Leaves) -> tuple[Leaves, Config]:
    """Returns the original's weights and configuration, dequantized and cast as the leaves are."""
    weights, settings = original.weights, _quantization(original.config)
    codes, kept = _not_floats(weights or leaves), _same_dtype(leaves, weights or leaves)
    lost = [name for name in codes if settings and name not in kept]
    if lost and _codes(leaves):
        raise MismatchError(
            f"Some weights are still quantized, but not {quoted(lost, 1)}, and config.json can say "
            "only one or the other. Put Dequantize() first in the rules, for all of them."
        )
    if settings and not lost and (codes or _needs_no_codes(settings)):
        return weights, original.config
    floats = align(weights, None, [Dequantize()]).made if lost else weights
    dtype_name = _dtype(leaves, floats, original.config)
    config = _described(original.config, dtype_name)
    # Without the key, Transformers casts to the dtype of the first weight.
    is_mixed = any(is_wide_float(x) and x.dtype_name != dtype_name for x in leaves.values())
    if is_mixed and "model_type" in config and "torch_dtype" not in config:
        config["dtype"] = dtype_name
    return floats, config


def _same_dtype(leaves: Leaves, original: Leaves) -> set[str]:
    shared = leaves.keys() & original.keys()
    return {name for name in shared if leaves[name].dtype_name == original[name].dtype_name}


def _require_quantization(source: Checkpoint, leaves: Leaves, config: Config) -> None:
    """Refuses a `quantization_config` that is not the one by which the leaves must be read."""
    settings, own = _quantization(config), source.origin.metadata.get("quantization_config")
    codes = _codes(leaves)
    if settings and not (_not_floats(leaves) or _needs_no_codes(settings)):
        raise MismatchError(
            "`config` has a quantization_config, but no weight is quantized. Remove it."
        )
    if codes and own and config and settings != own:
        raise MismatchError(
            f"{quoted(codes, 1)} must be read by the source's quantization_config, and the folder "
            "would have another, or none. Keep it, or put Dequantize() first in the rules."
        )


def _dtype(leaves: Leaves, original: Leaves, config: Config) -> str | None:
    """Chooses the dtype that Transformers casts to, so that it rounds no more than it did."""
    weights = {x: y for x, y in leaves.items() if is_wide_float(y) and not is_buffer(x, y.shape)}
    counts = Counter[str]()
    for leaf in weights.values():
        counts[leaf.dtype_name] += leaf.size
    names = {weights[name].dtype_name for name in weights.keys() - _same_dtype(weights, original)}
    names |= {name for name, _ in counts.most_common(1)}
    stated = config.get("dtype") or config.get("torch_dtype")
    names |= {name for name in counts if stated in (None, name)}
    if len(names) > 1:
        return "float64" if "float64" in names else "float32"
    return min(names, default=None)


def _described(config: Config, dtype_name: str | None) -> dict[str, Any]:
    """Makes a configuration, and those within it, describe float weights of this dtype."""
    new = {key: x for key, x in config.items() if key != "quantization_config"}
    for key, value in new.items():
        if key in ("dtype", "torch_dtype") and dtype_name:
            new[key] = dtype_name
        elif key.endswith("_config") and isinstance(value, dict):
            new[key] = _described(value, dtype_name)
    return new
