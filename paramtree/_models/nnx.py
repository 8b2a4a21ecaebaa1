"""Follows the calls of Flax NNX modules.

NNX has no hook for calls. So the model is split, and merged into a copy inside the trace, and each
module of the copy gets a class from `subclasses` that reports them.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._models import subclasses
from paramtree._models.arguments import Inputs, Method, bound_method, fill_missing, new_key
from paramtree._models.calls import Recorder
from paramtree._models.pure_model import PureModel


def pure_model(model: Any, inputs: Inputs, method: Method) -> PureModel:
    """Separates a module from its variables. Its random streams are replaced by fixed ones."""
    from flax import nnx

    graph, params, streams, others = _in_graph_mode(nnx.split, model, nnx.Param, nnx.RngState, ...)

    def apply(recorder: Recorder | None, params: Any, state: Any, inputs: Inputs) -> Any:
        fresh = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), streams)
        copy = nnx.merge(graph, params, fresh, *state)
        if recorder:
            _report_calls(copy)
        run = bound_method(copy, method)
        args, kwargs = fill_missing(run, inputs, optional=True, rngs=lambda: nnx.Rngs(new_key()))
        with subclasses.following(recorder):
            result = run(*args, **kwargs)
        return result, _in_graph_mode(nnx.split, copy, nnx.RngState, ...)[2:]

    types = {path: type(module).__name__ for path, module in _modules(model)}
    return PureModel(type(model).__name__, params, [others], inputs, apply, types)


def _report_calls(model: Any) -> None:
    """Gives each module of a model the class that reports its calls."""
    from flax import nnx

    for path, module in list(_modules(model)):
        cls: Any = type(module)
        pytree = getattr(cls, "_object__is_pytree", True)  # Its name in Flax 0.11.
        pytree = getattr(cls, "_pytree__is_pytree", pytree)
        subclass = subclasses.subclass_at(cls, path, nnx.Module, pytree=pytree)
        object.__setattr__(module, "__class__", subclass)


def _in_graph_mode(function: Callable[..., Any], *args: Any) -> Any:
    """Calls an NNX function so that shared modules stay shared. Older Flax has no other mode."""
    options = {"graph": True} if "graph" in inspect.signature(function).parameters else {}
    return function(*args, **options)


def _modules(model: Any) -> Iterator[tuple[str, Any]]:
    """Each module in the model with its path. A shared module comes once."""
    from flax import nnx

    for path, node in _in_graph_mode(nnx.iter_graph, model):
        if isinstance(node, nnx.Module):
            yield "/".join(map(str, path)), node
