"""Tells which framework a model belongs to, without importing any that the user has not."""

from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.runtime.imports import is_instance
from paramtree._models import equinox, haiku, keras, linen, nnx
from paramtree._models.arguments import Inputs, Method
from paramtree._models.pure_model import PureModel


def pure_module(model: Any, inputs: Inputs, method: Method) -> PureModel | None:
    """A Linen, NNX, Equinox, Keras or transformed Haiku model as a `PureModel`; else None."""
    if is_instance(model, "flax.linen", "Module"):
        return linen.pure_model(model, inputs, method)
    if is_instance(model, "haiku", *haiku.TRANSFORMED):
        return haiku.pure_model(model, inputs, method)
    if is_instance(model, "flax.nnx", "Module"):
        return nnx.pure_model(model, inputs, method)
    if is_instance(model, "equinox", "Module"):
        return equinox.pure_model(model, inputs, method)
    if is_instance(model, "keras", "Layer"):
        return keras.pure_model(model, inputs, method)
    if isinstance(model, type):
        raise UsageError(f"{model.__name__} is a class. Pass an instance: {model.__name__}(...).")
    return None


def is_pytorch(model: Any) -> bool:
    """Whether `model` is a `torch.nn.Module`."""
    return is_instance(model, "torch.nn", "Module")


def holds_weights(model: Any) -> bool:
    """Whether `model` is a module with its weights as attributes: NNX, Equinox, Keras, PyTorch."""
    if is_instance(model, "keras", "Layer"):
        return True
    return any(is_instance(model, name, "Module") for name in ("flax.nnx", "equinox", "torch.nn"))
