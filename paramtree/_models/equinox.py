"""Equinox modules. Floating-point arrays are parameters, unless they belong to `nn.State`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._models import subclasses
from paramtree._models.calls import Recorder
from paramtree._models.pure_model import (
    Inputs,
    Method,
    Program,
    bound_method,
    is_traced,
    new_key,
    supply,
)


def program(model: Any, inputs: Inputs, method: Method) -> Program:
    import equinox as eqx

    def is_state(node: Any) -> bool:
        return isinstance(node, eqx.nn.StateIndex)

    def is_param(leaf: Any) -> bool:
        return is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)

    params, others = eqx.partition(model, jax.tree.map(is_param, model, is_leaf=is_state))

    def mark(path: str, module: Any) -> Any:
        cls: Any = type(module)
        copy: Any = object.__new__(subclasses.located(cls, path, eqx.Module))
        vars(copy).update(vars(module))
        return copy

    def apply(recorder: Recorder | None, params: Any, state: Any, inputs: Inputs) -> Any:
        whole = eqx.combine(params, *state)
        run = bound_method(_map_modules(mark, whole) if recorder else whole, method)
        if any(map(is_state, jax.tree.leaves(whole, is_leaf=is_state))):
            inputs = supply(run, inputs, optional=False, state=lambda: eqx.nn.State(whole))
        args, kwargs = supply(run, inputs, optional=True, key=new_key)
        with subclasses.following(recorder):
            result = run(*args, **kwargs)
        # The new state is no result: nothing is differentiated through it.
        return [x for x in jax.tree.leaves(result, is_leaf=_is_store) if not _is_store(x)]

    types: dict[str, str] = {}

    def note(path: str, module: Any) -> Any:
        types[path] = type(module).__name__
        return module

    _map_modules(note, model)
    return Program(type(model).__name__, params, [others], inputs, apply, types)


def _is_store(node: Any) -> bool:
    import equinox as eqx

    return isinstance(node, eqx.nn.State)


def _map_modules(function: Callable[[str, Any], Any], node: Any, path: str = "") -> Any:
    """Applies `function` to each module in a pytree, innermost first."""
    import equinox as eqx

    if isinstance(node, eqx.nn.StateIndex) or jax.tree_util.all_leaves([node]):
        return node

    def descend(keys: Any, child: Any) -> Any:
        name = jax.tree_util.keystr(keys, simple=True, separator="/")
        return _map_modules(function, child, f"{path}/{name}" if path else name)

    rebuilt = jax.tree.map_with_path(descend, node, is_leaf=lambda child: child is not node)
    return function(path, rebuilt) if isinstance(node, eqx.Module) else rebuilt
