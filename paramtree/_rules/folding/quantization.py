"""Recognises quantized weights and their scales, from names, shapes and dtypes."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted, split_last

# In these tables, `{}` is the last key of the weight's name.
_SCALES = ("{}_scale_inv", "{}_scale", "SCB", "scale_{}", "scale")
_METADATA = ("{}_shape", "weight_format")
_ACTIVATION_SCALES = (
    *("input_scale", "input_scale_ub", "input_zero_point", "output_scale", "output_zero_point"),
    *("activation_scale", "{}_activation_scale", "scale_input"),
)
_UNSUPPORTED = {
    "qzeros": "GPTQ or AWQ",
    "{}.quant_state.bitsandbytes__nf4": "NF4 from bitsandbytes",
    "{}.quant_state.bitsandbytes__fp4": "FP4 from bitsandbytes",
    "{}.absmax": "NF4 or FP4 from bitsandbytes",
    "{}_global_scale": "NVFP4",
    "{}_scale_2": "NVFP4",
    "{}_g_idx": "groups in activation order",
    "{}_scales": "MXFP4 or EETQ",
    "{}_offset": "an offset beside its scale",
    "pre_quant_scale": "smoothed inputs, as in SmoothQuant or AWQ",
    "_scale": "Quanto",
    "zero": "HQQ",
    "scales": "MLX, GPTQ or AWQ",
}
_SCALE_LIKE = re.compile("scale|absmax|zero", re.IGNORECASE)


class Quantized(NamedTuple):
    """The leaves that together stand for one weight."""

    weight: str
    """The name that the weight has once it is a float."""
    codes: str
    scale: str
    zero_point: str | None = None
    metadata: Sequence[str] = ()
    activation_scales: Sequence[str] = ()
    """Scales for the layer's inputs and outputs, which a float layer does not need."""
    unsupported: str | None = None
    """The scheme's name, if `Dequantize` does not read it."""

    @property
    def needed(self) -> list[str]:
        """The leaves that the weight is computed from."""
        return [self.codes, self.scale, *filter(None, [self.zero_point]), *self.metadata]

    @property
    def parts(self) -> list[str]:
        """All the leaves that the weight replaces."""
        return [*self.needed, *self.activation_scales]


def quantized_weights(leaves: Mapping[str, Leaf]) -> list[Quantized]:
    """Finds the leaves that hold codes and have scales beside them."""
    suspects = [name for name, leaf in leaves.items() if _may_be_codes(name, leaf, leaves)]
    modules = defaultdict(list)
    for name in leaves if suspects else ():
        modules[split_last(name)[0]].append(name)
    found = (_group(name, leaves, modules[split_last(name)[0]]) for name in suspects)
    return [group for group in found if group]


def _may_be_codes(name: str, leaf: Leaf, leaves: Collection[str]) -> bool:
    if len(leaf.shape) < 2 or leaf.dtype_name == "bool":
        return False
    packed = dtypes.kind(leaf.dtype_name) == "int" and name.endswith(("weight", "_packed", "W_q"))
    # These stand only beside codes, even if those were cast to a wider float or are kept in one.
    marked = f"{name}_scale_inv" in leaves or f"{name}.absmax" in leaves
    if leaf.itemsize > 1 and not (packed or marked):
        return False
    return not _SCALE_LIKE.search(split_last(name)[1])


@functools.lru_cache(maxsize=256)  # A mixture of experts asks 50,000 times for the same few.
def _keys(forms: tuple[str, ...], key: str) -> list[str]:
    return [form.format(key) for form in forms]


def _group(codes: str, leaves: Mapping[str, Leaf], siblings: Sequence[str]) -> Quantized | None:
    module, key = split_last(codes)
    key = key.removesuffix("_packed").removesuffix("_blocks")

    def present(*forms: str) -> list[str]:
        return [name for last in _keys(forms, key) if (name := module + last) in leaves]

    weight, activations = module + key, present(*_ACTIVATION_SCALES)
    scales = present(*_SCALES)
    if marked := present(*_UNSUPPORTED):
        scheme = next(scheme for form, scheme in _UNSUPPORTED.items() if present(form))
        return Quantized(weight, codes, [*scales, *marked][0], unsupported=scheme)
    if scales:
        zero_point = next(iter(present("{}_zero_point", "zero_point")), None)
        return Quantized(weight, codes, scales[0], zero_point, present(*_METADATA), activations)
    # Another weight's scales, in the same module, start with that weight's name.
    others = tuple(x for x in siblings if x != codes and not _SCALE_LIKE.search(split_last(x)[1]))
    for name in siblings:
        if _SCALE_LIKE.search(split_last(name)[1]) and not name.startswith((*others, *activations)):
            return Quantized(weight, codes, name, unsupported=f"a scheme with {quoted([name])}")
    return None
