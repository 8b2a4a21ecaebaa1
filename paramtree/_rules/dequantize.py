"""`Dequantize`: float weights from FP8 or integer codes and their scales."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paramtree._core import dtypes
from paramtree._core.errors import UsageError
from paramtree._core.leaf import Leaf
from paramtree._core.names import quoted
from paramtree._core.regions import Shape
from paramtree._core.views import reshaped
from paramtree._numerics.arithmetic import Affine, BlockScaled, rounded
from paramtree._numerics.casts import float_name
from paramtree._numerics.packing import Reinterpreted, Unpacked
from paramtree._rules.layouts import MisfitError
from paramtree._rules.preparation import Context, Folding, Step
from paramtree._rules.quantization import Quantized, quantized_weights

_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "bitsandbytes", "modelopt")
_SMALLEST_USUAL_BLOCK = 32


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
        if (block := self.block) is not None:
            pair = isinstance(block, list | tuple) and len(block) == 2
            if not pair or not all(type(side) is int and side > 0 for side in block):
                raise UsageError(f"`block` must be (rows, columns), not {block!r}")
            self._set(block=tuple(block))

    def steps(self, context: Context) -> Iterator[Step]:
        for group in quantized_weights(context.leaves):
            if self._selects(group.weight, group.codes):
                make = functools.partial(self._make, group, context)
                yield Step(group.needed, make, group.activation_scales)

    def _make(self, group: Quantized, context: Context) -> dict[str, Leaf]:
        config = context.metadata.get("quantization_config") or {}
        if scheme := _unsupported(group, context.leaves, config):
            raise MisfitError(
                f"it is quantized with {scheme}, which paramtree does not read. Load the "
                "unquantized model, or have the library that quantized it save it as floats"
            )
        codes, scale, zero = _operands(group, context.leaves)
        grid = _grid(group, codes.shape, scale.shape)
        if zero is not None and zero.size != scale.size:
            raise MisfitError(f"it has {zero.size:,} zero points for {scale.size:,} scales")
        stated = [self.block] if self.block else _stated_blocks(config)
        precision = "float64" if self.dtype == "float64" else context.precision
        weight = BlockScaled(
            codes,
            _block(codes.shape, grid, stated),
            precision,
            reshaped(scale, grid),
            zero and reshaped(zero, grid),
        )
        return {group.weight: rounded(weight, self.dtype, context.precision, group.weight)}


def _unsupported(
    group: Quantized, leaves: Mapping[str, Leaf], config: Mapping[str, Any]
) -> str | None:
    """Names the scheme, if multiplying these codes by their scales would not give the weight."""
    codes, scale, method = leaves[group.codes], leaves[group.scale], config.get("quant_method")
    if method is not None and method not in _METHODS:
        return str(method).upper()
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


def _grid(group: Quantized, shape: Shape, scales: Shape) -> Shape:
    """Gives the scales as many axes as the weight."""
    if len(scales) == len(shape):
        return scales
    if set(scales) <= {1}:
        return (1,) * len(shape)
    # A scale belongs to an output, which comes last in JAX's kernels and first in PyTorch's.
    ones = (1,) * (len(shape) - len(scales))
    options = [(*scales, *ones), (*ones, *scales)]
    if group.weight.endswith(("kernel", "/w")):
        options = [(*scales[:-1], *ones, scales[-1]), *reversed(options)]
    for grid in options if ones else ():
        if all(count in (1, length) for count, length in zip(grid, shape, strict=True)):
            return grid
    raise MisfitError(f"its shape {shape} does not fit that of {quoted([group.scale])}, {scales}")


def _stated_blocks(config: Mapping[str, Any]) -> list[Sequence[int]]:
    """Lists the block shapes that a `quantization_config` mentions."""
    blocks = [config.get("weight_block_size")]
    for scheme in (config.get("config_groups") or {}).values():
        weights = (scheme.get("weights") or {}) if isinstance(scheme, Mapping) else {}
        group_size = weights.get("group_size") or 0
        blocks += [weights.get("block_structure"), group_size > 0 and (1, group_size)]
    return [block for block in blocks if isinstance(block, list | tuple) and len(block) == 2]


def _block(shape: Shape, grid: Shape, stated: Sequence[Sequence[int]]) -> Shape:
    """Works out how many elements share a scale on each axis. The last block may be cut short."""
    axes = list(zip(shape, grid, strict=True))
    if all(count in (1, length) for length, count in axes):
        return tuple(max(1, length) if count == 1 else 1 for length, count in axes)
    lead = [length if count == 1 else 1 for length, count in axes[:-2]]
    fitting = {
        (*lead, *block)
        for block in stated
        if all(
            -(-n // side) == count for (n, count), side in zip(axes, (*lead, *block), strict=True)
        )
    }
    if len(fitting) == 1:
        return fitting.pop()
    options = [_sides(length, count) for length, count in axes]
    known = {
        sides[0]
        for sides, count in zip(options, grid, strict=True)
        if len(sides) == 1 and count > 1
    }
    if grid[-2] == shape[-2]:  # Groups within a row always divide it.
        options[-1] = options[-1][:1]
    options = [x if len(x) == 1 else [side for side in x if side in known] for x in options]
    if stated or any(len(sides) != 1 for sides in options):
        raise MisfitError(
            f"its shape {shape} and scales of shape {grid} "
            + (f"do not make blocks of {tuple(stated[0])}" if stated else "leave the blocks open")
            + ". Give Dequantize block=(rows, columns)"
        )
    return tuple(sides[0] for sides in options)


def _sides(length: int, count: int) -> list[int]:
    """Lists the likely lengths of `count` blocks: an exact share, then a power of two."""
    if count in (0, 1):
        return [length] * count
    exact = [length // count] if length % count == 0 else []
    power = 1 << (-(-length // count) - 1).bit_length()
    likely = not exact or (power >= _SMALLEST_USUAL_BLOCK and power not in exact)
    return [*exact, power] if likely and -(-length // power) == count else exact
