"""Follows the calls of Flax Linen modules, with `nn.intercept_methods`."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from paramtree._models.arguments import Inputs, Method, bound_method, new_key
from paramtree._models.calls import Recorder
from paramtree._models.pure_model import PureModel, trace_function


def pure_model(model: Any, inputs: Inputs, method: Method) -> PureModel:
    """Separates a module from its variables, which are made abstractly unless it is bound."""
    from flax.core import DenyList

    def options(inputs: Inputs) -> dict[str, Any]:
        # Flax falls back on the params stream for any stream that is not given.
        rngs = {"params": new_key(), "dropout": new_key()}
        return {
            "rngs": rngs,
            "method": lambda m: bound_method(m, method)(*inputs.args, **inputs.kwargs),
        }

    if model.scope is None:
        variables = trace_function(lambda inputs: model.init(**options(inputs)), inputs).result
    else:
        model, variables = model.unbind()
    collections = [name for name in variables if name != "params"]

    def apply(recorder: Recorder | None, params: Any, state: Any, inputs: Inputs) -> Any:
        given = {"params": params, **dict(zip(collections, state, strict=True))}
        with following(recorder):
            result, changed = model.apply(given, mutable=DenyList("params"), **options(inputs))
        return result, [changed[name] for name in collections]

    state = [variables[name] for name in collections]
    return PureModel(type(model).__name__, variables.get("params", {}), state, inputs, apply)


def following(recorder: Recorder | None) -> contextlib.AbstractContextManager[Any]:
    """A context in which the calls of all Linen modules go to the recorder."""
    linen = sys.modules.get("flax.linen")
    if linen is None or recorder is None:
        return contextlib.nullcontext()
    roots: list[tuple[type, tuple[str, ...]]] = []

    def intercept(run: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], at: Any) -> Any:
        module = at.module
        if module.scope is None:
            return run(*args, **kwargs)
        root = roots[-1] if roots else (type(module), ())
        if not module.path and type(module) is not root[0]:
            # A model applied inside a module has paths that start again from nothing.
            root = type(module), (recorder.open_calls[-1].path, type(module).__name__)
        path = "/".join(filter(None, (*root[1], *module.path)))
        roots.append(root)
        try:
            return recorder.call(path, module, at.method_name, run, args, kwargs)
        finally:
            roots.pop()

    return linen.intercept_methods(intercept)  # type: ignore[no-any-return]
