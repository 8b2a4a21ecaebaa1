"""Finds the method of a model to call, and the arguments to call it with."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from paramtree._core.errors import UsageError
from paramtree._core.names import names
from paramtree._trees.flatten import named_leaves

Method = str | Callable[..., Any] | None
"""A method's name, a function of the module and its inputs, or None for `__call__`."""


class Inputs(NamedTuple):
    """The arguments of a model, other than its weights."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def bound_method(model: Any, method: Method) -> Callable[..., Any]:
    """The method of that name, or the given function with the model as its first argument."""
    if callable(method):
        function = getattr(method, "__func__", method)
        return lambda *args, **kwargs: function(model, *args, **kwargs)
    method = method or "__call__"
    found = getattr(model, method, None)
    if callable(found):
        return found  # type: ignore[no-any-return]
    own = [name for name, value in vars(type(model)).items() if callable(value) and name[0] != "_"]
    hint = f", such as {names.quoted(names.nearest(method, own) or own)}" if own else ""
    raise UsageError(
        f"{type(model).__name__} has no method {method!r}. Name one with method={hint or '...'}."
    )


def fill_missing(
    function: Callable[..., Any], inputs: Inputs, *, optional: bool, **makers: Callable[[], Any]
) -> Inputs:
    """Adds to `inputs` the arguments that `function` takes and the user left out, such as a key.

    `makers` has a function to make each one, by name. Only required arguments are added, and with
    `optional` also those whose default is None.
    """
    try:
        signature = inspect.signature(function)
        given = signature.bind_partial(*inputs.args, **inputs.kwargs).arguments
    except (TypeError, ValueError):  # The call itself will say what is wrong.
        return inputs
    missing = {
        name: makers[name]()
        for name, parameter in signature.parameters.items()
        if name in makers and name not in given
        if parameter.default is parameter.empty or (optional and parameter.default is None)
    }
    return Inputs(inputs.args, {**inputs.kwargs, **missing})


def new_key() -> jax.Array:
    """A random key for a model that needs one. It is always the same."""
    return jax.random.key(0)


def taken_by(function: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `kwargs` that a function has parameters for."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return dict(kwargs)
    takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
    return {name: value for name, value in kwargs.items() if takes_any or name in parameters}


def named_arrays(
    inputs: Inputs, is_array: Callable[[Any], bool], function: Any = None
) -> dict[str, Any]:
    """The arrays among a function's inputs, named as its parameters are, or else by position."""
    keys = []
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        keys = [it.name for it in parameters if it.kind <= it.POSITIONAL_OR_KEYWORD]
    keys += map(str, range(len(keys), len(inputs.args)))
    tree = {**dict(zip(keys, inputs.args, strict=False)), **inputs.kwargs}
    return {name: leaf for name, leaf in named_leaves(tree).items() if is_array(leaf)}
