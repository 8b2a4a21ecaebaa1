"""`Dequantize`: float weights from FP8 or integer codes and their scales."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.views import reshaped
from paramtree._numerics.arithmetic import Affine, BlockScaled, is_wide_float, rounded
from paramtree._numerics.casts import float_name
from paramtree._numerics.packing import Reinterpreted, Unpacked
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.preparation import Config, Context, Folding, Step, refused
from paramtree._rules.folding.blocks import block_shape, scale_grid, stated_blocks
from paramtree._rules.folding.quantization import Quantized, quantized_weights

_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "bitsandbytes", "modelopt")


@dataclasses.dataclass(frozen=True, repr=False)
class Dequantize(Folding):
    """Turns FP8 or integer codes into float weights, and uses up their scales.

    It reads scales per tensor, channel, group or block, as transformers, compressed-tensors and
    bitsandbytes store them. Other schemes, such as GPTQ, AWQ and NF4, are refused by name.

    Args:
        pattern: A regex for the names of the weights.
        dtype: The float dtype of the results.
        block: The (rows, columns) that share a scale. It is needed only if neither the model's
            `config.json` nor the shapes settle it.

    >>> import numpy as np, paramtree as pt
    >>> stored = {"fc.weight": np.int8([[2, -4]]), "fc.weight_scale": np.float32(0.5)}
    >>> pt.merge_params(stored, None, rules=[Dequantize()])
    {'fc.weight': array([[ 1., -2.]], dtype=float32)}
    """

    dtype: Any = "float32"
    block: Sequence[int] | None = dataclasses.field(default=None, kw_only=True, hash=False)

    _LOOKS_FOR = "FP8 or integer weight with a scale beside it, such as `weight_scale`"

    def _check(self) -> None:
        super()._check()
        self._set(dtype=float_name(self.dtype))
        if dtypes.CARRIERS[self.dtype].itemsize == 1:
            raise UsageError("`dtype` is too narrow for weights without scales", "Try 'bfloat16'")
        if (block := self.block) is not None:
            pair = isinstance(block, list | tuple) and len(block) == 2
            if not pair or not all(type(side) is int and side > 0 for side in block):
                raise UsageError(f"`block` must be (rows, columns), not {block!r}")
            self._set(block=tuple(block))

    def steps(self, context: Context) -> Iterator[Step]:
        config = context.metadata.get("quantization_config") or {}
        if (method := config.get("quant_method")) and method not in _METHODS:
            codes = [name for name, leaf in context.leaves.items() if not is_wide_float(leaf)]
            yield from (
                refused([name], _unread(str(method).upper()))
                for name in codes
                if self._selects(name)
            )
            return
        for group in quantized_weights(context.leaves):
            if self._selects(group.weight, group.codes):
                make = functools.partial(self._make, group, context, config)
                self._warn_if_moved_apart(context, group.needed)
                yield Step(group.needed, make, group.activation_scales)

    def _make(self, group: Quantized, context: Context, config: Config) -> dict[str, Leaf]:
        if scheme := _unsupported(group, context.leaves, config):
            raise MisfitError(_unread(scheme))
        codes, scale, zero = _operands(group, context.leaves)
        grid = scale_grid(group, codes.shape, scale.shape)
        if zero is not None and zero.size != scale.size:
            raise MisfitError(f"it has {zero.size:,} zero points for {scale.size:,} scales")
        stated = [self.block] if self.block else stated_blocks(config)
        precision = "float64" if self.dtype == "float64" else context.precision
        weight = BlockScaled(
            codes,
            block_shape(codes.shape, grid, stated),
            precision,
            reshaped(scale, grid),
            zero and reshaped(zero, grid),
        )
        return {group.weight: rounded(weight, self.dtype, context.precision, group.weight)}


def _unread(scheme: str) -> str:
    return (
        f"it is quantized with {scheme}, which paramtree does not read. Load the unquantized "
        "model, or have the library that quantized it save it as floats"
    )


def _unsupported(group: Quantized, leaves: Mapping[str, Leaf], config: Config) -> str | None:
    """Names the scheme, if multiplying these codes by their scales would not give the weight."""
    codes, scale, method = leaves[group.codes], leaves[group.scale], config.get("quant_method")
    if group.unsupported:
        return group.unsupported
    if config.get("transform_config"):
        return "rotations (`transform_config`)"
    if method == "fbgemm_fp8" and len(codes.shape) > 2:
        return "FBGEMM's layout for experts"
    if codes.dtype_name == "uint8" and not group.zero_point:
        return "several values to a byte, as in MXFP4 or BitNet"
    if codes.dtype_name == "int8" and (method == "fp8" or scale.itemsize == 1):
        return "FP4, two values to a byte"
    if dtypes.kind(codes.dtype_name) == "int" and codes.itemsize > 1:
        readable = codes.dtype_name == "int32" and f"{group.weight}_shape" in leaves
        return None if readable else f"values packed into {codes.dtype_name}"
    for name in group.metadata:
        if name.endswith("weight_format") and any(_small_integers(name, leaves[name])):
            return "a tiled `weight_format` from bitsandbytes"
    return None


def _operands(group: Quantized, leaves: Mapping[str, Leaf]) -> tuple[Leaf, Leaf, Leaf | None]:
    """Returns the codes, scale and zero point, such that the weight is `(codes - zero) * scale`."""
    codes, scale = leaves[group.codes], leaves[group.scale]
    zero = leaves[group.zero_point] if group.zero_point else None
    if group.scale.endswith("SCB"):  # Each row's largest magnitude, whose code is 127.
        scale = Affine([scale], None, 1 / 127)
    if scale.dtype_name == "uint8":  # The exponent of a power of two.
        scale = Reinterpreted(scale, "float8_e8m0fnu")
    if codes.dtype_name == "int32":
        name = f"{group.weight}_shape"
        length = _small_integers(name, leaves[name])[-1]
        widths = [bits for bits in range(1, 9) if -(-length * bits // 32) == codes.shape[-1]]
        if widths not in ([4], [8]):
            raise MisfitError("its values are not plainly packed into 4 or 8 bits each")
        codes = Unpacked(codes, widths[0], len(codes.shape) - 1, length)
        if zero is not None and zero.dtype_name == "int32" and len(scale.shape) > 1:
            zero = Unpacked(zero, widths[0], len(zero.shape) - 2, scale.shape[-2])
    return codes, scale, zero


def _small_integers(name: str, leaf: Leaf) -> list[int]:
    """Reads a leaf that describes another, such as its shape."""
    leaf.require_values(name)
    return [int(value) for value in leaf.read().flat]
