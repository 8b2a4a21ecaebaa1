"""One module for each JAX framework. A framework is never imported for a model of another."""

from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.imports import is_instance
from paramtree._models import equinox, function, haiku, linen, nnx
from paramtree._models.pure_model import Inputs, Method, Program


def to_program(model: Any, inputs: Inputs, method: Method) -> Program:
    if is_instance(model, "flax.linen", "Module"):
        return linen.program(model, inputs, method)
    if is_instance(model, "haiku", *haiku.TRANSFORMED):
        return haiku.program(model, inputs, method)
    if is_instance(model, "flax.nnx", "Module"):
        return nnx.program(model, inputs, method)
    if is_instance(model, "equinox", "Module"):
        return equinox.program(model, inputs, method)
    if isinstance(model, type):
        raise UsageError(f"{model.__name__} is a class. Pass an instance: {model.__name__}(...).")
    if not callable(model):
        raise UsageError(
            f"summarize cannot run a {type(model).__name__}. Pass a Linen, NNX, Equinox or PyTorch "
            "module, a transformed Haiku function, or a function of parameters and then inputs. "
            "For parameters alone, use overview."
        )
    if method is not None:
        raise UsageError("A function has no methods. Pass the function to run, without method=.")
    if not inputs.args:
        raise UsageError("A function takes its parameters first: summarize(f, params, *inputs).")
    first, *rest = inputs.args
    if is_instance(first, "flax.nnx", "Module") or is_instance(first, "equinox", "Module"):
        return to_program(first, Inputs(rest, inputs.kwargs), model)
    return function.program(model, first, Inputs(rest, inputs.kwargs))
