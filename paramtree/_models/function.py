"""Plain functions of parameters, then inputs. Linen and Haiku modules inside are followed."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paramtree._models import haiku, linen
from paramtree._models.calls import Recorder
from paramtree._models.pure_model import Inputs, Program, new_key, supply

_ONE_ARGUMENT = (
    "The function's one argument is taken as its parameters. "
    "Weights that it closes over are not counted, and get no gradient."
)


def program(function: Callable[..., Any], first: Any, inputs: Inputs) -> Program:
    (params, *state), join = _split(first)

    def apply(recorder: Recorder | None, params: Any, state: Any, inputs: Inputs) -> Any:
        run = functools.partial(function, join(params, *state))
        args, kwargs = supply(run, inputs, optional=False, key=new_key, rng=new_key)
        with linen.following(recorder), haiku.following(recorder):
            return run(*args, **kwargs)

    name = getattr(function, "__name__", type(function).__name__)
    notes = [] if inputs.args or inputs.kwargs else [_ONE_ARGUMENT]
    return Program(name, params, state, inputs, apply, notes=notes)


def _split(variables: Any) -> tuple[Sequence[Any], Callable[..., Any]]:
    """The parameters, then any state that Flax keeps beside them; and the way to join them."""
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(variables, nnx.State):
        return nnx.split_state(variables, nnx.Param, ...), nnx.merge_state
    if isinstance(variables, Mapping) and isinstance(variables.get("params"), Mapping):
        names = ["params", *(name for name in variables if name != "params")]
        return [variables[n] for n in names], lambda *trees: dict(zip(names, trees, strict=True))
    return [variables], lambda params: params
