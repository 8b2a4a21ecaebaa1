"""The MACs and FLOPs of each ATen operator, by the same convention as `jax/primitives.py`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from paramtree._summary.work import Work

Formula = Callable[[Sequence[Any], Sequence[Any]], Work]
"""From an operator's positional arguments and its output tensors."""

_MOVES_DATA = """
    _assert_async _assert_scalar _assert_tensor_metadata _local_scalar_dense
    _pack_padded_sequence _to_copy _unsafe_index _unsafe_view arange cat clone col2im
    constant_pad_nd copy embedding empty empty_like empty_strided equal eye fill flip full full_like
    gather im2col index index_copy index_put index_select lift_fresh lift_fresh_copy linspace
    masked_select new_empty new_empty_strided new_full new_ones new_zeros nonzero ones ones_like
    pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d repeat
    repeat_interleave replication_pad1d replication_pad2d replication_pad3d resize roll
    scalar_tensor scatter select_scatter set slice_scatter stack tril triu unsafe_split
    unsafe_split_with_sizes upsample_nearest1d upsample_nearest2d upsample_nearest3d zero zeros
    zeros_like
"""
_ELEMENTWISE = """
    bernoulli cummax cummin cumprod cumsum exponential floor_divide gelu logcumsumexp masked_fill
    normal rand rand_like randint randn randn_like random uniform
"""
_REDUCTIONS = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d all amax amin
    any argmax argmin bincount histc linalg_vector_norm max mean min prod sum topk var var_mean
"""


def _product(args: Sequence[Any], outputs: Sequence[Any]) -> Work:
    return Work.of_macs(outputs[0].numel() * args[0].shape[-1])


def _biased_product(args: Sequence[Any], outputs: Sequence[Any]) -> Work:
    macs, flops = _product(args[1:], outputs)
    return Work(macs, flops + outputs[0].numel())


def _convolution(args: Sequence[Any], outputs: Sequence[Any]) -> Work:
    image, weight, bias, *_, transposed = args[:7]
    macs = (image if transposed else outputs[0]).numel() * math.prod(weight.shape[1:])
    return Work(macs, 2 * macs + (0 if bias is None else outputs[0].numel()))


def _grouped_product(args: Sequence[Any], outputs: Sequence[Any]) -> Work:
    left, right = args[:2]
    columns = right.shape[-1]
    return Work.of_macs((left[0] if left.ndim > right.ndim else left).numel() * columns)


def _pool(axes: int) -> Formula:
    def formula(args: Sequence[Any], outputs: Sequence[Any]) -> Work:
        window = args[1] if len(args[1]) == axes else args[1] * axes
        return Work(0, outputs[0].numel() * math.prod(window))

    return formula


def _sort(args: Sequence[Any], outputs: Sequence[Any]) -> Work:
    length = args[0].shape[args[1] if len(args) > 1 else -1] if args[0].ndim else 1
    return Work(0, args[0].numel() * math.ceil(math.log2(length or 1)))


def _fft(args: Sequence[Any], outputs: Sequence[Any]) -> Work:
    signal = max(args[0], outputs[0], key=torch.numel)
    length = math.prod(signal.shape[axis] for axis in args[1])
    factor = 5 if args[0].dtype == outputs[0].dtype else 2.5
    return Work(0, round(factor * signal.numel() * math.log2(length)))


def _each(names: str, formula: Formula) -> dict[str, Formula]:
    return dict.fromkeys(names.split(), formula)


def _elementwise(args: Sequence[Any], outputs: Sequence[Any]) -> Work:
    return Work(0, outputs[0].numel())


_FORMULAS: dict[str, Formula] = {
    **_each("_int_mm _scaled_mm bmm dot mm mv vdot", _product),
    **_each("addmm addmv baddbmm", _biased_product),
    **_each("_convolution convolution", _convolution),
    "_grouped_mm": _grouped_product,
    "_trilinear": lambda args, outputs: Work.of_macs(outputs[0].numel() * args[1][0].numel()),
    **_each(_MOVES_DATA, lambda args, outputs: Work()),
    **_each(_ELEMENTWISE, _elementwise),
    **_each(_REDUCTIONS, lambda args, outputs: Work(0, args[0].numel())),
    **_each("index_add scatter_add scatter_reduce", lambda args, _: Work(0, args[3].numel())),
    **_each("avg_pool2d max_pool2d_with_indices", _pool(2)),
    **_each("avg_pool3d max_pool3d_with_indices", _pool(3)),
    **_each("_fft_c2c _fft_c2r _fft_r2c", _fft),
    "sort": _sort,
}


def work_of(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Sequence[Any]
) -> Work | None:
    """The work of one call of an operator, or None if there is no formula for it."""
    name = op.overloadpacket.__name__.removesuffix("_")
    if "dim" in kwargs:  # As a stable sort takes it.
        args = [*args, kwargs["dim"]]
    if op.namespace == "aten" and name in _FORMULAS:
        return _FORMULAS[name](args, outputs)
    if op.is_view or torch.Tag.inplace_view in op.tags or op.namespace in ("prim", "profiler"):
        return Work()
    return _elementwise(args, outputs) if torch.Tag.pointwise in op.tags else None
