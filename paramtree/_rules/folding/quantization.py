"""Recognises quantized weights and their scales, from names, shapes and dtypes."""

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._core.errors import ParamtreeError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted, split_last

BITSANDBYTES, MXFP4 = "NF4 or FP4 from bitsandbytes", "MXFP4"
_ORT_INT4 = "int4 from ONNX Runtime"
MXFP4_BYTES = 16
"""The bytes that share a scale."""

# In these tables, `{}` is the last key of the weight's name.
_SCALES = ("{}_scale_inv", "{}_scale", "SCB", "scale_{}", "scale")
_SCHEMES = {
    "qzeros": "GPTQ or AWQ",
    "{}.absmax": BITSANDBYTES,
    "{}_global_scale": "NVFP4",
    "{}_scale_2": "NVFP4",
    "{}_g_idx": "groups in activation order",
    "{}_scales": "EETQ",
    "{}_offset": "an offset beside its scale",
    "pre_quant_scale": "smoothed inputs, as in SmoothQuant or AWQ",
    "_scale": "Quanto",
    "zero": "HQQ",
    "scales": "MLX, GPTQ or AWQ",
}
"""The leaves which show that a weight is more than its codes times a scale."""
_ORT = {
    "quantized": ("_scale", "_zero_point", "int8 from ONNX Runtime"),
    "Q4": ("_scales", "_zero_points", _ORT_INT4),
}
"""How ONNX Runtime ends the name of codes, and then those of their scale and zero point."""
_SHAPES = ("{}_shape", "{}.quant_state.bitsandbytes__nf4", "{}.quant_state.bitsandbytes__fp4")
_TABLES = (
    *("{}.quant_map", "{}.nested_absmax", "{}.nested_quant_map"),
    *("weight_format", "g_idx", "biases"),
)
_ACTIVATION_SCALES = (
    *("input_scale", "input_scale_ub", "input_zero_point", "output_scale", "output_zero_point"),
    *("activation_scale", "{}_activation_scale", "scale_input"),
)
_SCALE_LIKE = re.compile("scale|absmax|zero", re.IGNORECASE)
CODE_DTYPES = {x for x in dtypes.CARRIERS if dtypes.CARRIERS[x].itemsize == 1 and x != "bool"}


class Quantized(NamedTuple):
    """The leaves that together stand for one weight."""

    weight: str
    """The name that the weight has once it is a float."""
    codes: str
    scale: str
    scheme: str | None = None
    """What it is called, unless the weight is `(codes - zero_point) * scale`."""
    zero_point: str | None = None
    shape: str | None = None
    """The leaf that records the weight's shape, if the codes are packed."""
    tables: Sequence[str] = ()
    """What else is needed to read the codes."""
    activation_scales: Sequence[str] = ()
    """Scales for the layer's inputs and outputs, which a float layer does not need."""

    @property
    def needed(self) -> list[str]:
        """The leaves that the weight is computed from."""
        return [self.codes, self.scale, *filter(None, [self.zero_point, self.shape]), *self.tables]


def quantized_weights(leaves: Mapping[str, Leaf]) -> list[Quantized]:
    """Finds the leaves that hold codes and have scales beside them."""
    # These stand only beside codes, even if those were cast to a wider float or are kept in one.
    marks = [name for name in leaves if name.endswith(("_scale_inv", ".absmax"))]
    marked = {name.removesuffix("_scale_inv").removesuffix(".absmax") for name in marks}
    suspects = [
        name
        for name, leaf in leaves.items()
        if (leaf.dtype_name in CODE_DTYPES or name in marked or _is_packed(name, leaf))
        and len(leaf.shape) > 1
        and not _SCALE_LIKE.search(split_last(name)[1])
    ]
    if not suspects:
        return []
    modules = defaultdict(list)
    for name in leaves:
        modules[split_last(name)[0]].append(name)
    found = (_group(name, leaves, modules[split_last(name)[0]]) for name in suspects)
    return [group for group in found if group]


def _is_packed(name: str, leaf: Leaf) -> bool:
    return "int" in leaf.dtype_name and name.endswith(("weight", "_packed", "W_q"))


@functools.lru_cache(maxsize=256)  # A mixture of experts asks 50,000 times for the same few.
def _keys(forms: tuple[str, ...], key: str) -> list[str]:
    return [form.format(key) for form in forms]


def _group(codes: str, leaves: Mapping[str, Leaf], siblings: Sequence[str]) -> Quantized | None:
    stem = codes.removesuffix("blocks")
    if stem != codes and f"{stem}scales" in leaves:
        return Quantized(stem[:-1], codes, f"{stem}scales", MXFP4)
    stem, _, ending = codes.rpartition("_")
    if ending in _ORT and stem + _ORT[ending][0] in leaves:
        scale, zero_point, refused = _ORT[ending]
        zero = stem + zero_point if stem + zero_point in leaves else None
        return Quantized(stem, codes, stem + scale, refused, zero)
    module, key = split_last(codes.removesuffix("_packed"))

    def present(*forms: str) -> list[str]:
        return [module + last for last in _keys(forms, key) if module + last in leaves]

    activations, marks = present(*_ACTIVATION_SCALES), present(*_SCHEMES)
    scales = present(*_SCALES)[:1] + marks
    if scales:
        scheme = next((name for x, name in _SCHEMES.items() if marks and present(x)), None)
        types = {leaves[codes].dtype_name, leaves[scales[0]].dtype_name}
        if codes.endswith("_packed") and types == {"uint8"} and not marks:  # compressed-tensors.
            is_four_bits = leaves[codes].size == MXFP4_BYTES * leaves[scales[0]].size
            scheme = MXFP4 if is_four_bits else "a packing other than MXFP4"
        return Quantized(
            weight=module + key,
            codes=codes,
            scale=scales[0],
            scheme=scheme,
            zero_point=min(present("{}_zero_point", "zero_point"), default=None),
            shape=min(present(*_SHAPES), default=None),
            tables=scales[1:] + present(*_TABLES),
            activation_scales=activations,
        )
    # Another weight's scales, in the same module, start with that weight's name.
    others = tuple(x for x in siblings if x != codes and not _SCALE_LIKE.search(split_last(x)[1]))
    for name in siblings:
        if _SCALE_LIKE.search(split_last(name)[1]) and not name.startswith((*others, *activations)):
            return Quantized(module + key, codes, name, f"a scheme with {quoted([name])}")
    return None


def method_of(config: Mapping[str, Any]) -> str:
    """Returns the method that a `quantization_config` names, in lower case, if it names one."""
    return str(config.get("quant_method") or "").lower()


def recorded_state(group: Quantized, leaves: Mapping[str, Leaf]) -> dict[str, Any]:
    """Reads the leaf that describes packed codes. Returns {} if it gives no valid `shape`."""
    if group.shape is None:
        return {}
    leaves[group.shape].require_values(group.shape)
    values = leaves[group.shape].read()
    try:
        is_json = group.scheme == BITSANDBYTES
        state = dict(json.loads(values.tobytes())) if is_json else {"shape": values.tolist()}
        valid = state["shape"] and all(type(n) is int and n >= 0 for n in state["shape"])
    except (ValueError, TypeError, KeyError):
        return {}
    return state if valid else {}


def parameter_counts(
    leaves: Mapping[str, Leaf], metadata: Mapping[str, Any]
) -> dict[str, int | None]:
    """Says how many parameters each leaf of a quantized weight stands for.

    The codes stand for them all, or for None if their packing is unknown, and scales for 0.
    """
    config = metadata.get("quantization_config") or {}
    counts: dict[str, int | None] = {}
    by_form: dict[Any, int | None] = {}  # So that few shapes are read, of the many that are stored.
    for group in quantized_weights(leaves):
        form = (group.scheme, leaves[group.codes].form(), leaves[group.scale].shape)
        if form not in by_form:
            by_form[form] = _count(group, leaves, config)
        counts |= dict.fromkeys([*group.needed, *group.activation_scales], 0)
        counts[group.codes] = by_form[form]
    return counts


def _count(group: Quantized, leaves: Mapping[str, Leaf], config: Mapping[str, Any]) -> int | None:
    codes, method = leaves[group.codes], method_of(config)
    try:
        state = recorded_state(group, leaves)
    except ParamtreeError:  # The leaf is abstract or damaged.
        return None
    if state:
        return int(math.prod(state["shape"]))
    if holds_fp4(group, leaves, config) or group.scheme == _ORT_INT4:
        return 2 * codes.nbytes
    if method == "bitnet":
        return 4 * codes.nbytes
    groups = leaves.get(split_last(group.codes)[0] + "g_idx")
    if groups is not None and group.zero_point:  # Keras's int4, which lists each input's group.
        return groups.size * leaves[group.scale].shape[-1]
    if codes.itemsize == 1 and (codes.dtype_name != "uint8" or group.zero_point):
        return codes.size
    scales = leaves.get(split_last(group.codes)[0] + "scales")
    if scales is not None and group.scale.endswith("qzeros") and leaves[group.scale].size:
        # There is a zero point for each scale, and those are packed as the codes are.
        return codes.size * scales.size // leaves[group.scale].size
    if scales is not None and type(config.get("group_size")) is int and config["group_size"] > 0:
        return scales.size * int(config["group_size"])
    return None


def holds_fp4(group: Quantized, leaves: Mapping[str, Leaf], config: Mapping[str, Any]) -> bool:
    """Says whether each byte of the codes is two 4-bit floats."""
    codes, small_scales = leaves[group.codes], leaves[group.scale].itemsize == 1
    if group.scheme in (BITSANDBYTES, MXFP4, "NVFP4"):
        return True
    is_bytes = codes.dtype_name in ("int8", "uint8") and not group.scheme
    return is_bytes and (small_scales or method_of(config) == "fp8")
