"""Computes the results of JAX's primitives on NumPy arrays, with narrow floats widened.

The common primitives are done in NumPy, which compiles nothing, copies no weights, and does not
care which devices they were on. JAX does the others.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from paramtree._running.arrays import as_numbers, is_float, is_narrow, widened

Params = Mapping[str, Any]

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda x, y: x / y if x.dtype.kind in "fc" else (x - np.fmod(x, y)) // y,
    "rem": np.fmod,
    "pow": np.power,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "floor": np.floor,
    "is_finite": np.isfinite,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
}


def _broadcast(params: Params, x: Any) -> Any:
    shape = [1] * len(params["shape"])
    for axis, length in zip(params["broadcast_dimensions"], x.shape, strict=True):
        shape[axis] = length
    return np.broadcast_to(x.reshape(shape), params["shape"])


def _reshape(params: Params, x: Any) -> Any:
    x = x.transpose(params["dimensions"]) if params.get("dimensions") else x
    return x.reshape(params["new_sizes"])


def _slice(params: Params, x: Any) -> Any:
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _window(starts: Sequence[Any], lengths: Sequence[int], x: Any) -> tuple[slice, ...]:
    """The slices of `dynamic_slice`, which moves a start that is out of bounds."""
    firsts = np.clip(np.array(starts, np.int64), 0, np.subtract(x.shape, lengths))
    return tuple(map(slice, firsts.astype(int), (firsts + lengths).astype(int)))


def _update(_: Params, x: Any, part: Any, *starts: Any) -> Any:
    result = x.copy()
    result[_window(starts, part.shape, x)] = part
    return result


def _select(_: Params, which: Any, *cases: Any) -> Any:
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which, cases)


def _iota(params: Params) -> Any:
    shape, axis = params["shape"], params["dimension"]
    return _broadcast({"shape": shape, "broadcast_dimensions": [axis]}, np.arange(shape[axis]))


def _integer_pow(params: Params, x: Any) -> Any:
    if params["y"] == 0:
        return np.ones_like(x)
    power = functools.reduce(np.multiply, [x] * abs(params["y"]))  # Far faster than `**`.
    return power if params["y"] > 0 else 1 / power


def _product(params: Params, x: Any, y: Any) -> Any:
    (x_summed, y_summed), (x_batch, y_batch) = params["dimension_numbers"]
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_summed, *x_batch)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_summed, *y_batch)]

    def matrices(array: Any, *groups: Sequence[int]) -> Any:
        lengths = [math.prod(array.shape[axis] for axis in group) for group in groups]
        return array.transpose([axis for group in groups for axis in group]).reshape(lengths)

    if x.dtype.kind in "biu" and params.get("preferred_element_type"):
        x = x.astype(widened(np.dtype(params["preferred_element_type"])))
    result = matrices(x, x_batch, x_free, x_summed) @ matrices(y, y_batch, y_summed, y_free)
    return result.reshape([x.shape[a] for a in (*x_batch, *x_free)] + [y.shape[a] for a in y_free])


def _sum(params: Params, x: Any) -> Any:
    # NumPy adds in pairs only along the axis that is contiguous, and elsewhere loses digits.
    return x.sum(tuple(params["axes"]), np.float64 if x.dtype.kind == "f" else None)


_VIEWS: dict[str, Callable[..., Any]] = {
    "reshape": _reshape,
    "transpose": lambda params, x: x.transpose(params["permutation"]),
    "squeeze": lambda params, x: x.squeeze(tuple(params["dimensions"])),
    "broadcast_in_dim": _broadcast,
    "stop_gradient": lambda _, x: x,
    "slice": _slice,
    "rev": lambda params, x: np.flip(x, params["dimensions"]),
    "dynamic_slice": lambda params, x, *starts: x[_window(starts, params["slice_sizes"], x)],
    "split": lambda params, x: np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"]),
}
"""These leave a narrow array as it is, so that a stack of weights is widened a layer at a time."""

_OTHERS: dict[str, Callable[..., Any]] = {
    "concatenate": lambda params, *parts: np.concatenate(parts, params["dimension"]),
    "dynamic_update_slice": _update,
    "select_n": _select,
    "iota": _iota,
    "integer_pow": _integer_pow,
    "dot_general": _product,
    "reduce_sum": _sum,
    "reduce_max": lambda params, x: x.max(tuple(params["axes"])),
    "reduce_min": lambda params, x: x.min(tuple(params["axes"])),
}
_SCATTERS = ("scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max")


def compute(eqn: Any, result: int, *arrays: Any, **other_params: Any) -> Any:
    """Computes one result of an equation, with other parameters if they are given."""
    op, dtype = eqn.primitive.name, eqn.outvars[result].aval.dtype
    params = eqn.params | other_params if other_params else eqn.params
    with np.errstate(all="ignore"):
        if not _suits_numpy(eqn):
            return _by_jax(eqn, result, params, arrays)
        if op in _VIEWS:
            made = _VIEWS[op](params, *arrays)
            return np.asarray(made[result] if eqn.primitive.multiple_results else made)
        if op == "convert_element_type" and is_narrow(arrays[0].dtype) and is_narrow(dtype):
            return arrays[0]
        if op == "convert_element_type" and arrays[0].dtype.kind != "c":
            if is_float(dtype) or not is_float(arrays[0].dtype):
                return arrays[0].astype(widened(dtype), copy=False)
        elif op == "gather" and _takes_rows(params, *arrays):
            return as_numbers(arrays[0][arrays[1][..., 0]])
        elif op in ELEMENTWISE:
            return np.asarray(ELEMENTWISE[op](*map(as_numbers, arrays)), widened(dtype))
        elif op in _OTHERS:
            return np.asarray(_OTHERS[op](params, *map(as_numbers, arrays)), widened(dtype))
        return _by_jax(eqn, result, params, arrays)


def _takes_rows(params: Params, table: Any, indices: Any) -> bool:
    """Whether a gather looks up whole rows that are there, as an embedding does."""
    first = indices.ndim - 1
    plain = tuple(range(first, first + table.ndim - 1)), (0,), (0,), (), ()
    is_plain = tuple(params["dimension_numbers"]) == plain
    is_whole = params["slice_sizes"] == (1, *table.shape[1:])
    return bool(is_plain and is_whole and ((indices >= 0) & (indices < len(table))).all())


def _suits_numpy(eqn: Any) -> bool:
    """Whether an equation has no random keys, which only JAX can hold."""
    return all(isinstance(var.aval.dtype, np.dtype) for var in (*eqn.invars, *eqn.outvars))


def keeps_its_dtypes(eqn: Any) -> bool:
    """Whether an equation cannot be widened, since it holds code or depends on the bits."""
    if eqn.primitive.name in _SCATTERS:
        return False
    holds_code = any("jaxpr" in key or "avals" in key or key == "callback" for key in eqn.params)
    return holds_code or eqn.primitive.name in ("bitcast_convert_type", "nextafter")


class CannotFollowError(Exception):
    """A model runs, but cannot be evaluated one operation at a time."""


def _by_jax(eqn: Any, result: int, params: Params, arrays: Sequence[Any]) -> Any:
    try:
        return _bound(eqn, result, params, arrays)
    except Exception as error:  # Any library may define a primitive.
        name = eqn.primitive.name
        raise CannotFollowError(f"{name} cannot run by itself: {summary(error)}") from error


def summary(error: Exception) -> str:
    """An exception's class and the start of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:120]}".rstrip(".: ")


def _bound(eqn: Any, result: int, params: Params, arrays: Sequence[Any]) -> Any:
    op = eqn.primitive.name
    params = {key: None if key.endswith("sharding") else value for key, value in params.items()}
    if keeps_its_dtypes(eqn):
        arrays = [jnp.asarray(x, var.aval.dtype) for x, var in zip(arrays, eqn.invars, strict=True)]
    elif op != "gather":  # Its rows are widened, and not the whole table.
        arrays = [as_numbers(x) if isinstance(x, np.ndarray) else x for x in arrays]
        params = {k: widened(v) if isinstance(v, np.dtype) else v for k, v in params.items()}
    if op in _SCATTERS:  # Its own parameters hold code for the narrow dtype.
        scatter = getattr(jax.lax, op.replace("-", "_"))
        made = scatter(*arrays, params["dimension_numbers"], mode=params["mode"])
    else:
        bound = eqn.primitive.get_bind_params(params)
        functions, bound = bound if isinstance(bound, tuple) else ((), bound)  # Before JAX 0.10.
        made = eqn.primitive.bind(*functions, *map(jnp.asarray, arrays), **bound)
    made = made[result] if eqn.primitive.multiple_results else made
    return as_numbers(made) if isinstance(made.dtype, np.dtype) else made
