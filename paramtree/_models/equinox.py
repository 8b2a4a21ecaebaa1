"""Follows the calls of Equinox modules.

Equinox has no hook for calls. So the model runs as a copy, in which each module has a class from
`subclasses` that reports them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._models import subclasses
from paramtree._models.arguments import Inputs, Method, bound_method, fill_missing, new_key
from paramtree._models.calls import Recorder
from paramtree._models.pure_model import PureModel, is_traced


def pure_model(model: Any, inputs: Inputs, method: Method) -> PureModel:
    """Separates a module from its arrays. Floating-point ones outside `nn.State` are parameters."""
    import equinox as eqx

    def is_index(node: Any) -> bool:
        return isinstance(node, eqx.nn.StateIndex)

    def is_store(node: Any) -> bool:
        return isinstance(node, eqx.nn.State)

    def is_param(leaf: Any) -> bool:
        return is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)

    params, others = eqx.partition(model, jax.tree.map(is_param, model, is_leaf=is_index))

    def reporting_copy(path: str, module: Any) -> Any:
        cls: Any = type(module)
        copy: Any = object.__new__(subclasses.subclass_at(cls, path, eqx.Module))
        vars(copy).update(vars(module))
        return copy

    def apply(recorder: Recorder | None, params: Any, state: Any, inputs: Inputs) -> Any:
        whole = eqx.combine(params, *state)
        run = bound_method(_map_modules(reporting_copy, whole) if recorder else whole, method)
        if any(map(is_index, jax.tree.leaves(whole, is_leaf=is_index))):
            inputs = fill_missing(run, inputs, optional=False, state=lambda: eqx.nn.State(whole))
        args, kwargs = fill_missing(run, inputs, optional=True, key=new_key)
        with subclasses.following(recorder):
            result = run(*args, **kwargs)
        # The new state is left out of the result, so nothing is differentiated through it.
        stores = [x for x in jax.tree.leaves(result, is_leaf=is_store) if is_store(x)]
        result = jax.tree.map(lambda x: None if is_store(x) else x, result, is_leaf=is_store)
        return result, [{"state": jax.tree.leaves(stores)}]

    types: dict[str, str] = {}

    def add_type(path: str, module: Any) -> Any:
        types[path] = type(module).__name__
        return module

    _map_modules(add_type, model)
    return PureModel(type(model).__name__, params, [others], inputs, apply, types)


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
