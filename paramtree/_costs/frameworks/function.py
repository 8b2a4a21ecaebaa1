"""Plain functions of parameters, then inputs. Linen and Haiku modules inside are followed."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from paramtree._costs.calls import Recorder
from paramtree._costs.frameworks import haiku, linen
from paramtree._costs.program import Inputs, Program, new_key, supply


def program(function: Callable[..., Any], first: Any, inputs: Inputs) -> Program:
    # Linen's variables hold the parameters beside other collections.
    has_collections = isinstance(first, Mapping) and isinstance(first.get("params"), Mapping)
    collections = [name for name in first if name != "params"] if has_collections else []

    def apply(recorder: Recorder | None, params: Any, state: Any, inputs: Inputs) -> Any:
        if has_collections:
            params = {"params": params, **dict(zip(collections, state, strict=True))}
        run = functools.partial(function, params)
        args, kwargs = supply(run, inputs, key=new_key, rng=new_key)
        with linen.following(recorder), haiku.following(recorder):
            return run(*args, **kwargs)

    params = first["params"] if has_collections else first
    name = getattr(function, "__name__", type(function).__name__)
    notes = [] if inputs.args or inputs.kwargs else [_ONE_ARGUMENT]
    return Program(name, params, [first[c] for c in collections], inputs, apply, notes=notes)


_ONE_ARGUMENT = (
    "The function's one argument is taken as its parameters. "
    "Weights that it closes over are not counted, and get no gradient."
)
