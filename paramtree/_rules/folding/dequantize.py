"""`Dequantize`: float weights from FP8, integer or 4-bit codes and their scales."""

import dataclasses
import functools
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.leaf import HeldLeaf, Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.leaves.views import MergedAxes, Transposed, reshaped
from paramtree._core.names.names import quoted
from paramtree._numerics.arithmetic import Affine, BlockScaled, is_wide_float, rounded
from paramtree._numerics.casts import float_name
from paramtree._numerics.packing import Reinterpreted, Unpacked
from paramtree._rules.basic.arguments import is_pair, pair
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.preparation import Config, Context, Folding, Step, refused, setting
from paramtree._rules.folding import quantization
from paramtree._rules.folding.quantization import Quantized, recorded_state

_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "bitsandbytes", "modelopt", "mxfp4")
_SMALLEST_USUAL_BLOCK = 32
_LARGEST_MULTIPLIER = 16
"""A larger scale would make weights in the thousands. Keras's is 127 over the largest weight."""


@dataclasses.dataclass(frozen=True, repr=False)
class Dequantize(Folding):
    """Turns FP8, integer or 4-bit codes into float weights, and uses up their scales.

    It reads scales per tensor, channel, group or block, as transformers, compressed-tensors and
    bitsandbytes store them, and MXFP4. Other schemes, such as GPTQ and AWQ, are refused by name.

    Args:
        pattern: A regex for the names of the weights.
        dtype: The float dtype of the results, unless the model's is wider.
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
        self._set(block=pair(self.block, "block", "(rows, columns)"))

    def steps(self, context: Context) -> Iterator[Step]:
        config = context.metadata.get("quantization_config") or {}
        if method := _other_method(config):
            for name, leaf in context.leaves.items():
                if not is_wide_float(leaf) and context.selects(name):
                    yield refused([name], _unread(method))
            return
        for group in quantization.quantized_weights(context.leaves):
            if context.selects(group.weight, group.codes):
                make = functools.partial(self._make, group, context, config)
                yield self._step(context, group.needed, make, group.activation_scales)

    def _make(self, group: Quantized, context: Context, config: Config) -> dict[str, Leaf]:
        if self.block is None:
            context.require_readable("config", "block=(rows, columns)")
        name, leaves = group.weight, context.leaves
        scheme = unsupported(group, leaves, config)
        if scheme:
            raise MisfitError(_unread(scheme))
        precision = "float64" if self.dtype == "float64" else context.precision
        if group.scheme == quantization.BITSANDBYTES:
            weight = _bitsandbytes(group, leaves, precision)
        elif group.scheme == quantization.MXFP4:
            name, weight = _mxfp4(group, leaves, config, precision)
        else:
            weight = scaled(group, leaves, config, self.block, precision)
        return {name: rounded(weight, self.dtype, context.precision, name)}


def _unread(scheme: str) -> str:
    return (
        f"it is quantized with {scheme}, which paramtree does not read. Load the unquantized "
        "model, or have the library that quantized it save it as floats"
    )


def _other_method(config: Config) -> str | None:
    method = quantization.method_of(config)
    return method.upper() if method and method not in _METHODS else None


def unsupported(group: Quantized, leaves: Mapping[str, Leaf], config: Config) -> str | None:
    """Names the scheme, if `Dequantize` does not read these codes."""
    codes = leaves[group.codes]
    if config.get("transform_config"):
        return "rotations (`transform_config`)"
    if group.scheme in (quantization.BITSANDBYTES, quantization.MXFP4):
        return None
    if group.scheme or _other_method(config):
        return group.scheme or _other_method(config)
    if quantization.method_of(config) == "fbgemm_fp8" and len(codes.shape) > 2:
        return "FBGEMM's layout for experts"
    if quantization.holds_fp4(group, leaves, config):
        return "FP4, two values to a byte"
    if codes.dtype_name == "uint8" and not group.zero_point:
        return "several values to a byte, as in BitNet"
    if dtypes.kind(codes.dtype_name) == "int" and codes.itemsize > 1:
        readable = codes.dtype_name == "int32" and group.shape
        return None if readable else f"values packed into {codes.dtype_name}"
    scale = leaves[group.scale]
    as_in_keras = group.scale.endswith(("kernel_scale", "embeddings_scale")) and not scale.abstract
    if as_in_keras and (scale.read() > _LARGEST_MULTIPLIER).any():
        return "scales that divide, as Keras's do"
    for name in group.tables:
        leaves[name].require_values(name)
        if not name.endswith("weight_format") or leaves[name].read().any():
            return f"a layout that {quoted([name])} describes"
    return None


def _mxfp4(
    group: Quantized, leaves: Mapping[str, Leaf], config: Config, precision: str | None
) -> tuple[str, Leaf]:
    """Reads blocks of FP4 values, each with a power of two. Returns the weight's name too.

    The blocks make (experts, outputs, inputs). Transformers' float model has the transpose under
    the blocks' name, and the two can be square. So only that transpose gets that name.
    """
    codes, scale = leaves[group.codes], leaves[group.scale]
    if group.codes.endswith("_packed"):
        codes = reshaped(codes, (*scale.shape, quantization.MXFP4_BYTES))
    if {codes.dtype_name, scale.dtype_name} != {"uint8"} or codes.shape[:-1] != scale.shape:
        raise MisfitError(f"it and {quoted([group.scale])} are not uint8 with one scale a block")
    *lead, count, width = codes.shape
    table = np.arange(16, dtype=np.uint8).view(dtypes.numpy_dtype("float4_e2m1fn"))
    rows = MergedAxes(codes, [*((length,) for length in lead), (count, width)])
    values = Unpacked(rows, HeldLeaf(table.astype(np.float32)), len(lead), count * width * 2)
    powers = Reinterpreted(scale, "float8_e8m0fnu")
    weight = BlockScaled(values, (*[1] * len(lead), width * 2), precision, powers)
    if not group.codes.endswith("_blocks"):
        return group.weight, weight
    if quantization.method_of(config) == "mxfp4" and len(lead) == 2:
        return group.weight, Transposed(weight, (0, 2, 1))
    return f"{group.weight}.weight", weight


def _bitsandbytes(group: Quantized, leaves: Mapping[str, Leaf], precision: str | None) -> Leaf:
    """Reads NF4 or FP4: a flat run of indices into a table, in blocks that each have a scale.

    With double quantization, those scales are stored in the same way, in 8 bits.
    """
    state = recorded_state(group, leaves)
    if not state:
        raise MisfitError("its quant_state is missing or damaged. Save the model again")

    def decoded(codes: Leaf, scale: Leaf, length: int, bits: int, prefix: str) -> Leaf:
        table = leaves.get(f"{group.weight}.{prefix}quant_map")
        block = setting(state, f"{prefix}blocksize", int, "its quant_state") or 0
        fits = block > 0 and scale.shape == (-(-length // block),) and is_wide_float(scale)
        if not fits or table is None or table.shape != (2**bits,):
            raise MisfitError(f"its {prefix}absmax or {prefix}quant_map is missing or does not fit")
        if codes.nbytes != -(-length * bits // 8):
            raise MisfitError(f"{codes.nbytes:,} bytes are not {length:,} values of {bits} bits")
        values = Unpacked(reshaped(codes, (codes.size,)), table, 0, length, high_first=True)
        return BlockScaled(values, (block,), precision, scale)

    scale, shape = leaves[group.scale], tuple(state["shape"])
    if f"{group.weight}.nested_absmax" in leaves:
        scale = decoded(scale, leaves[f"{group.weight}.nested_absmax"], scale.size, 8, "nested_")
        offset = setting(state, "nested_offset", float, "its quant_state")
        scale = Affine([scale], precision, offset=offset)
    return reshaped(decoded(leaves[group.codes], scale, math.prod(shape), 4, ""), shape)


def scaled(
    group: Quantized,
    leaves: Mapping[str, Leaf],
    config: Config,
    block: Sequence[int] | None = None,
    precision: str | None = None,
) -> BlockScaled:
    """Reads a weight that is `(codes - zero_point) * scale`."""
    codes, scale = leaves[group.codes], leaves[group.scale]
    zero = leaves[group.zero_point] if group.zero_point else None
    if group.scale.endswith("SCB"):  # Each row's largest magnitude, whose code is 127.
        scale = Affine([scale], None, 1 / 127)
    if scale.dtype_name == "uint8":  # The exponent of a power of two.
        scale = Reinterpreted(scale, "float8_e8m0fnu")
    if codes.dtype_name == "int32":  # From compressed-tensors, with half their range added.
        length = recorded_state(group, leaves).get("shape", [0])[-1]
        widths = [bits for bits in range(1, 9) if -(-length * bits // 32) == codes.shape[-1]]
        if widths not in ([4], [8]):
            raise MisfitError("its values are not plainly packed into 4 or 8 bits each")
        half = 2 ** (widths[0] - 1)
        table = HeldLeaf(np.arange(-half, half).astype(np.int8))
        codes = Unpacked(codes, table, len(codes.shape) - 1, length)
        if zero is not None and zero.dtype_name == "int32" and len(scale.shape) > 1:
            zero = Unpacked(zero, table, len(zero.shape) - 2, scale.shape[-2])
    grid = _scale_grid(group, codes.shape, scale.shape)
    if zero is not None and zero.size != scale.size:
        raise MisfitError(f"it has {zero.size:,} zero points for {scale.size:,} scales")
    shared = _block_shape(codes.shape, grid, [block] if block else _stated_blocks(config))
    zero = zero and reshaped(zero, grid)
    return BlockScaled(codes, shared, precision, reshaped(scale, grid), zero)


def _scale_grid(group: Quantized, shape: Shape, scales: Shape) -> Shape:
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
    fits = [x for x in options if ones and all(n in (1, m) for n, m in zip(x, shape, strict=True))]
    if not fits or (len(set(fits)) > 1 and not group.weight.endswith(("weight", "kernel", "/w"))):
        raise MisfitError(
            f"its shape {shape} does not show which axes {quoted([group.scale])}, of shape "
            f"{scales}, is for. Apply it with Combine"
        )
    return fits[0]


def _stated_blocks(config: Config) -> list[Sequence[int]]:
    """Lists the block shapes that a `quantization_config` mentions."""
    blocks = [config.get("weight_block_size")]
    for scheme in (setting(config, "config_groups", dict, "config.json") or {}).values():
        if isinstance(scheme, dict):
            weights = setting(scheme, "weights", dict, "config.json") or {}
            blocks.append(weights.get("block_structure"))
            if weights.get("group_size") not in (None, 0, -1):
                blocks.append([1, weights["group_size"]])
    for block in blocks:
        if block is not None and not is_pair(block):
            raise MisfitError(
                f"config.json has the block size {reprlib.repr(block)}, which is not two positive "
                "integers. Correct it, or give Dequantize block=(rows, columns)"
            )
    return [block for block in blocks if block is not None]


def _block_shape(shape: Shape, grid: Shape, stated: Sequence[Sequence[int]]) -> Shape:
    """Works out how many elements share a scale on each axis. The last block may be cut short."""
    axes = list(zip(shape, grid, strict=True))
    if all(count in (1, length) for length, count in axes):
        return tuple(max(1, length) if count == 1 else 1 for length, count in axes)
    if 0 in grid or len(grid) < 2:
        raise MisfitError(f"scales of shape {grid} do not fit its shape, {shape}")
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
    if grid[-2] == shape[-2]:  # Groups within a row always divide it.
        options[-1] = options[-1][:1]
    if stated or any(len(sides) != 1 for sides in options):
        raise MisfitError(
            f"its shape {shape} and scales of shape {grid} "
            + (f"do not make blocks of {tuple(stated[0])}" if stated else "leave the blocks open")
            + ". Give Dequantize block=(rows, columns)"
        )
    return tuple(sides[0] for sides in options)


def _sides(length: int, count: int) -> list[int]:
    """Lists the likely lengths of `count` blocks: an exact share, then a power of two."""
    if count == 1:
        return [length]
    exact = [length // count] if length % count == 0 else []
    power = 1 << (-(-length // count) - 1).bit_length()
    likely = not exact or (power >= _SMALLEST_USUAL_BLOCK and power not in exact)
    return [*exact, power] if likely and -(-length // power) == count else exact
