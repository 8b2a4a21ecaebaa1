"""The MACs and FLOPs of each JAX primitive. One that is not here makes a summary incomplete.

A formula is a function of the abstract inputs, the abstract outputs and the primitive's parameters,
like a user's `op_rules`. Primitives that hold code, such as loops, are in `equations`.
"""

import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._summary.work import Work

Arrays = Sequence[Any]
Params = Mapping[str, Any]
Formula = Callable[[Arrays, Arrays, Params], Work]

_JAX_IMAGE = os.path.join("jax", "_src", "image", "")
_MOVES_DATA = """
    after_all all_gather all_gather_invariant all_gather_reduced all_to_all axis_index
    bitcast_convert_type broadcast_in_dim broadcast_to check complex concatenate
    convert_element_type copy create_token dce_sink debug_callback debug_print device_put
    dynamic_slice dynamic_update_slice empty empty2 empty_ref free_ref freeze from_edtype gather get
    imag inspect_sharding iota iota_2x32_shape layout_constraint lu_pivots_to_permutation
    masked_load masked_swap multiple_of name new_ref num_programs optimization_barrier pad
    pbroadcast platform_index ppermute precv preduced program_id psend pvary ragged_all_to_all
    random_clone random_seed random_unwrap random_wrap real reduce_precision relayout repeat reshape
    reshard rev scatter sharding_constraint slice split squeeze stack stage stop_gradient swap tile
    to_edtype transpose unstack with_memory_space_constraint xla_metadata_value zeros_like
"""
_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz conj cos cosh cospi cumlogsumexp cummax cummin cumprod
    cumsum digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor ge gt igamma
    igamma_grad_a igammac integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt
    lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma population_count pow
    reciprocal regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan tanh tanpi
    xor zeta
"""
_RANDOM = """
    philox2x32 philox4x32 random_bits random_fold_in random_gamma random_gamma_grad random_poisson
    random_split rng_bit_generator rng_uniform threefry2x32 threefry4x32
"""
_REDUCTIONS = """
    approx_top_k argmax argmin pmax pmin psum psum_invariant reduce reduce_and reduce_max reduce_min
    reduce_or reduce_prod reduce_scatter reduce_sum reduce_xor top_k unreduced_psum
    unreduced_reduce_scatter
"""
_WINDOWS = """
    reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
"""
_SCATTERS = "scatter-add scatter-max scatter-min scatter-mul scatter-sub"
_ATTENTION = """
    dot_product_attention_{0} dot_product_attention_{0}_wrapper dot_product_attention_fp8_{0}
    dot_product_attention_fp8_{0}_wrapper
"""


def is_resize(eqn: Any) -> bool:
    """Whether an equation is a product by which `jax.image` interpolates, in any pass."""
    traceback = eqn.source_info.traceback
    if eqn.primitive.name != "dot_general" or traceback is None:
        return False
    return any(_JAX_IMAGE in code.co_filename for code in traceback.raw_frames()[0])


def _size(arrays: Arrays) -> int:
    return sum(math.prod(array.shape) for array in arrays)


def _along(array: Any, axes: Sequence[int]) -> int:
    return math.prod(array.shape[axis] for axis in axes)


def _flops(count: Callable[[Arrays, Arrays, Params], float]) -> Formula:
    return lambda inputs, outputs, params: Work(0, round(count(inputs, outputs, params)))


def _dot(inputs: Arrays, outputs: Arrays, params: Params) -> Work:
    (contracted, _), _ = params["dimension_numbers"]
    return Work.of_macs(_size(outputs) * _along(inputs[0], contracted))


def _ragged_dot(inputs: Arrays, outputs: Arrays, params: Params) -> Work:
    """A grouped product: each left element meets one group's columns, whatever the group sizes."""
    numbers = params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    columns = set(range(inputs[1].ndim)) - {*contracted, *batch, *numbers.rhs_group_dimensions}
    return Work.of_macs(_size(inputs[:1]) * _along(inputs[1], list(columns)))


def _attention(inputs: Arrays, outputs: Arrays, params: Params) -> Work:
    query, key, value = inputs[:3]
    keys = key.shape[-2 if params["layout"] else -3]  # 0 is BTNH, and 1 is BNTH.
    return Work.of_macs(math.prod(query.shape[:-1]) * keys * (query.shape[-1] + value.shape[-1]))


def _sort(inputs: Arrays, outputs: Arrays, params: Params) -> float:
    return _size(inputs[:1]) * math.ceil(math.log2(inputs[0].shape[params["dimension"]] or 1))


def _fft(inputs: Arrays, outputs: Arrays, params: Params) -> float:
    """The FLOPs of an FFT: 5 N log2 N, and half of that for real data."""
    points, lengths = max(_size(inputs), _size(outputs)), params["fft_lengths"]
    both_complex = inputs[0].dtype == outputs[0].dtype
    return (5 if both_complex else 2.5) * points * math.log2(math.prod(lengths) or 1)


def _lu(inputs: Arrays, outputs: Arrays, params: Params) -> float:
    short, long = sorted(inputs[0].shape[-2:])
    return float(math.prod(inputs[0].shape[:-2]) * short**2 * (long - short / 3))


def _each(names: str, formula: Formula) -> dict[str, Formula]:
    return dict.fromkeys(names.split(), formula)


FORMULAS: dict[str, Formula] = {
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    **_each(_ATTENTION.format("fwd"), _attention),
    **_each(_ATTENTION.format("bwd"), lambda *op: _attention(*op).times(2)),
    **_each(_MOVES_DATA, lambda *_: Work()),
    **_each(_ELEMENTWISE + _RANDOM, _flops(lambda i, o, p: _size(o))),
    "resize": _flops(lambda i, o, p: _size(o)),
    **_each("fma fmuladd", _flops(lambda i, o, p: 2 * _size(o))),
    **_each(_REDUCTIONS, _flops(lambda i, o, p: _size(i))),
    **_each(_WINDOWS, _flops(lambda i, o, p: _size(o) * math.prod(p["window_dimensions"]))),
    **_each(_SCATTERS, _flops(lambda i, o, p: _size(i[2:]))),
    "select_and_scatter_add": _flops(lambda i, o, p: i[0].size * math.prod(p["window_dimensions"])),
    "addupdate": _flops(lambda i, o, p: i[1].size),
    "polynomial": _flops(lambda i, o, p: 2 * (len(i) - 2) * _size(o)),
    "sort": _flops(_sort),
    "fft": _flops(_fft),
    "lu": _flops(_lu),
    "cholesky": _flops(lambda i, o, p: i[0].size * i[0].shape[-1] / 3),
    "triangular_solve": _flops(lambda i, o, p: i[1].size * i[0].shape[-1]),
}


class _Operand(NamedTuple):
    layout: tuple[int, ...]
    lengths: tuple[int, ...]
    step: tuple[int, ...]
    """The dilation of an input or a kernel, and the stride of an output."""

    def swapped(self) -> "_Operand":
        first, second, *spatial = self.layout
        return self._replace(layout=(second, first, *spatial))


class Convolutions:
    """Counts the convolutions of one model, which must be given forward pass first.

    A *tap* is one multiplication of an input by a kernel element. The gradient of a convolution is
    another convolution with the same taps, but its own shapes do not show which of them only
    multiply padding or inserted zeros. So each convolution's count is stored under the layouts,
    lengths and strides that its two gradients will have, and looked up when they come.
    """

    def __init__(self) -> None:
        self._gradient_taps: dict[Hashable, int] = {}

    def work(self, inputs: Arrays, output: Any, params: Params, *, transposed: bool) -> Work:
        """The work of one convolution. `transposed` says that differentiation made it."""
        layouts = params["dimension_numbers"]
        steps = params["lhs_dilation"], params["rhs_dilation"], params["window_strides"]
        lhs, rhs, out = (
            _Operand(tuple(layout), tuple(array.shape[axis] for axis in layout[2:]), tuple(step))
            for array, layout, step in zip((*inputs, output), layouts, steps, strict=True)
        )
        taps = self._gradient_taps.get((lhs, rhs, out)) if transposed else None
        if taps is None:
            taps = _taps(lhs, rhs, out, params["padding"])
        self._gradient_taps[out, rhs.swapped(), lhs] = taps
        self._gradient_taps[lhs.swapped(), out.swapped(), rhs.swapped()] = taps
        batch, features = (output.shape[axis] for axis in out.layout[:2])
        return Work.of_macs(batch * features * inputs[1].shape[rhs.layout[1]] * taps)


def _taps(lhs: _Operand, rhs: _Operand, out: _Operand, padding: Sequence[Sequence[int]]) -> int:
    """The multiplications for one example and one pair of channels."""
    if set(lhs.step) <= {1}:
        return math.prod(out.lengths) * math.prod(rhs.lengths)
    if set(out.step) == {1}:
        # A transposed convolution: each input meets each weight once.
        return math.prod(lhs.lengths) * math.prod(rhs.lengths)
    # Strided as well: count the taps that miss the inserted zeros.
    return math.prod(
        sum(
            (at * out.step[axis] + tap * rhs.step[axis] - before) % lhs.step[axis] == 0
            for at in range(out.lengths[axis])
            for tap in range(rhs.lengths[axis])
        )
        for axis, (before, _) in enumerate(padding)
    )
