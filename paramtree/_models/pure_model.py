"""A model of any JAX framework as a pure function, and that function as a trace."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from paramtree._core import names
from paramtree._core.errors import UsageError
from paramtree._models.calls import Recorder
from paramtree._summary.work import is_array

Method = str | Callable[..., Any] | None


class Inputs(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    params: Any
    state: Sequence[Any]
    """Trees of the other arrays. In each, as in `params`, names start at the root module."""
    inputs: Inputs
    apply: Callable[[Recorder | None, Any, Any, Inputs], Any]
    """Runs the model on its params, state and inputs, telling the recorder of each module call."""
    types: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The modules that are known without running the model, by path."""
    notes: Sequence[str] = ()


def is_traced(leaf: Any) -> bool:
    """Arrays are traced. Flags, numbers and strings are static."""
    return is_array(leaf) and not isinstance(leaf, np.generic)


def trace(function: Callable[..., Any], *trees: Any) -> tuple[Any, Any]:
    """The jaxpr of `function` over the arrays in `trees`, and its result with abstract arrays."""
    leaves, structure = jax.tree.flatten(trees)
    results = []

    def flat(*arrays: Any) -> list[Any]:
        tracers = iter(arrays)
        filled = [next(tracers) if is_traced(leaf) else leaf for leaf in leaves]
        result = function(*jax.tree.unflatten(structure, filled))
        results.append(jax.tree.map(_abstract, result))
        return arrays_in(result)

    return jax.make_jaxpr(flat)(*filter(is_traced, leaves)), results[0]


def arrays_in(result: Any) -> list[jax.Array]:
    """The arrays of a pytree, and of plain objects in it, such as a dataclass of outputs."""
    found = []
    for leaf in jax.tree.leaves(result):
        plain = not (isinstance(leaf, jax.Array) or callable(leaf))
        found += jax.tree.leaves(getattr(leaf, "__dict__", None) if plain else leaf)
    return [leaf for leaf in found if isinstance(leaf, jax.Array)]


def _abstract(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    aval = jax.typeof(leaf)
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def bound_method(model: Any, method: Method) -> Callable[..., Any]:
    """The method of that name, or the given function with the model as its first argument."""
    if callable(method):
        function = getattr(method, "__func__", method)
        return lambda *args, **kwargs: function(model, *args, **kwargs)
    if not callable(found := getattr(model, method or "__call__", None)):
        raise unknown_method(model, method or "__call__")
    return found  # type: ignore[no-any-return]


def unknown_method(model: Any, method: str) -> UsageError:
    own = [name for name, value in vars(type(model)).items() if callable(value) and name[0] != "_"]
    hint = f", such as {names.quoted(names.nearest(method, own) or own)}" if own else ""
    return UsageError(
        f"{type(model).__name__} has no method {method!r}. Name one with method={hint or '...'}."
    )


def supply(
    function: Callable[..., Any], inputs: Inputs, *, optional: bool, **makers: Callable[[], Any]
) -> Inputs:
    """Adds the arguments in `makers` that were left out; with `optional`, in place of None too."""
    try:
        signature = inspect.signature(function)
        given = signature.bind_partial(*inputs.args, **inputs.kwargs).arguments
    except (TypeError, ValueError):  # The call itself will say what is wrong.
        return inputs
    wanted = [
        name
        for name, parameter in signature.parameters.items()
        if name in makers and name not in given
        if parameter.default is parameter.empty or (optional and parameter.default is None)
    ]
    return Inputs(inputs.args, {**inputs.kwargs, **{name: makers[name]() for name in wanted}})


def new_key() -> jax.Array:
    return jax.random.key(0)
