"""Follows the calls of Haiku modules, with `hk.intercept_methods`."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.names.names import prefixes
from paramtree._models.arguments import Inputs, Method, new_key
from paramtree._models.calls import Recorder
from paramtree._models.pure_model import PureModel, trace_function

TRANSFORMED = (
    "Transformed",
    "TransformedWithState",
    "MultiTransformed",
    "MultiTransformedWithState",
)


def pure_model(model: Any, inputs: Inputs, method: Method) -> PureModel:
    """A transformed function with abstract parameters and state, from its `init`."""
    stateful = type(model).__name__.endswith("WithState")
    run = _apply_function(model, method)
    takes_key = _takes_key(run, stateful)
    _, made, _ = trace_function(
        lambda inputs: model.init(new_key(), *inputs.args, **inputs.kwargs), inputs
    )
    params, *state = made if stateful else [made]

    def apply(recorder: Recorder | None, params: Any, state: Any, inputs: Inputs) -> Any:
        keys = [new_key()] if takes_key else []
        with following(recorder, params):
            result = run(params, *state, *keys, *inputs.args, **inputs.kwargs)
        return (result[0], [result[1]]) if stateful else (result, [])

    name = getattr(getattr(model.init, "_original_fn", None), "__name__", type(model).__name__)
    return PureModel(name, params, state, inputs, apply)


def _apply_function(model: Any, method: Method) -> Any:
    if callable(model.apply) and method is None:
        return model.apply
    if callable(model.apply):
        raise UsageError("A transformed function has no methods. Transform the one to count.")
    if callable(method):
        return method
    if isinstance(model.apply, Mapping) and method in model.apply:
        return model.apply[method]
    raise UsageError("Say which of the functions of multi_transform to run: method=model.apply[0].")


def _takes_key(run: Callable[..., Any], stateful: bool) -> bool:
    """Whether `apply` takes a key. Only its signature shows `hk.without_apply_rng`."""
    names = list(inspect.signature(run).parameters)
    at = 2 if stateful else 1
    return names[at : at + 1] == ["rng"]


def following(
    recorder: Recorder | None, owners: Collection[str] = ()
) -> contextlib.AbstractContextManager[Any]:
    """A context in which the calls of all Haiku modules go to the recorder.

    `owners` are the paths of the modules that have parameters, where those are known.
    """
    haiku = sys.modules.get("haiku")
    if haiku is None or recorder is None:
        return contextlib.nullcontext()
    known = {path for owner in owners for path in (*prefixes(owner), owner)}

    def intercept(run: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], at: Any) -> Any:
        if at.method_name == "__init__":
            return run(*args, **kwargs)
        # Under hk.lift and hk.layer_stack, a module's name lacks the start of its parameters' one.
        name = at.module.module_name
        lifted = [] if name in known else [path for path in known if path.endswith(f"/{name}")]
        path = lifted[0] if len(lifted) == 1 else name
        return recorder.call(path, at.module, at.method_name, run, args, kwargs)

    return haiku.intercept_methods(intercept)  # type: ignore[no-any-return]
