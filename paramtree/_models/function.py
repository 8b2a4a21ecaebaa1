"""Follows the Linen and Haiku modules that a plain function calls."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paramtree._models import haiku, linen
from paramtree._models.arguments import Inputs, fill_missing, new_key
from paramtree._models.calls import Recorder
from paramtree._models.pure_model import PureModel


def pure_model(function: Callable[..., Any], variables: Any, inputs: Inputs) -> PureModel:
    """The model that is run by `function(variables, *inputs.args, **inputs.kwargs)`."""
    (params, *state), join = _split(variables)

    def apply(recorder: Recorder | None, params: Any, state: Any, inputs: Inputs) -> Any:
        run = functools.partial(function, join(params, *state))
        args, kwargs = fill_missing(run, inputs, optional=False, key=new_key, rng=new_key)
        with linen.following(recorder), haiku.following(recorder):
            return run(*args, **kwargs), []

    name = getattr(function, "__name__", type(function).__name__)
    return PureModel(name, params, state, inputs, apply)


def _split(variables: Any) -> tuple[Sequence[Any], Callable[..., Any]]:
    """Separates the parameters from Flax's other state. Also gives a function to join them."""
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(variables, nnx.State):
        return nnx.split_state(variables, nnx.Param, ...), nnx.merge_state
    if isinstance(variables, Mapping) and isinstance(variables.get("params"), Mapping):
        names = ["params", *(name for name in variables if name != "params")]
        return [variables[n] for n in names], lambda *trees: dict(zip(names, trees, strict=True))
    return [variables], lambda params: params
