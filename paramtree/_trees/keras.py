"""Presents a Keras 3 model as a tree, under the names that its files are read with."""

import dataclasses
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.names.names import natural_order, nest
from paramtree._core.runtime.imports import is_instance


def is_keras(model: Any) -> bool:
    return is_instance(model, "keras", "Layer")


def variables_of(model: Any) -> dict[str, Any]:
    """Names each weight by the layers around it, less the model's own. What is shared comes once.

    A variable's `path` would not do, since it depends on how the model was built.
    """
    found: dict[str, Any] = {}
    seen: set[int] = set()
    for prefix, layer in _layers_of(model):
        for variable in layer._trainable_variables + layer._non_trainable_variables:
            if id(variable) not in seen:
                name = prefix + variable.name
                found[f"{name}_{len(found)}" if name in found else name] = variable
                seen.add(id(variable))
    return found


def _layers_of(model: Any) -> Iterator[tuple[str, Any]]:
    """Yields a model and each layer in it once, with the start of its weights' names."""
    waiting, seen = [("", model)], set()
    while waiting:
        prefix, layer = waiting.pop()
        if id(layer) not in seen:
            seen.add(id(layer))
            yield prefix, layer
            waiting += [(f"{prefix}{inner.name}/", inner) for inner in reversed(layer._layers)]


def values_of(model: Any) -> dict[str, Any]:
    """Returns a model's arrays by name."""
    if not model.built:
        raise UsageError("This Keras model has no weights yet. Build it, or call it once.")
    return {name: variable.value for name, variable in variables_of(model).items()}


def with_values(model: Any, values: Mapping[str, Any]) -> Any:
    """Copies a model, and gives the copy these weights. It is not compiled."""
    keras = sys.modules["keras"]
    parts = [x for _, layer in _layers_of(model) for x in (type(layer), *vars(layer).values())]
    named = {x.__name__: x for x in parts if inspect.isclass(x) or inspect.isfunction(x)}
    try:
        with keras.saving.custom_object_scope(named):  # The user need not have registered them.
            copy = _copied(model, {})
            if not copy.built:
                copy.build_from_config(model.get_build_config())
        # By position, since layers that were given no name get new ones.
        pairs = zip(variables_of(model).items(), variables_of(copy).values(), strict=True)
        for (name, old), new in pairs:
            new.assign(values[name])
            new.trainable = old.trainable
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UsageError(
            f"Keras cannot copy this {type(model).__name__} from its configuration. "
            "Give it and its layers a get_config and a build, as saving it needs too."
        ) from error
    for _, layer in _layers_of(copy):
        if hasattr(layer, "finalize_state"):  # Normalization computes with copies of its weights.
            layer.finalize_state()
    return copy


def _copied(layer: Any, copies: dict[int, Any]) -> Any:
    """Copies a layer's structure. `copies` keeps shared what several inner models share."""
    keras = sys.modules["keras"]
    if id(layer) in copies:
        return copies[id(layer)]
    if type(layer) is keras.layers.Lambda:  # Its configuration would hold only the bytecode.
        settings = layer.function, layer._output_shape, layer.mask, layer.arguments
        copy = keras.layers.Lambda(*settings, name=layer.name, dtype=layer.dtype_policy)
    elif isinstance(layer, keras.Sequential | keras.Function):
        copy = keras.models.clone_model(layer, clone_function=lambda x: _copied(x, copies))
    else:
        copy = type(layer).from_config(layer.get_config())
    return copies.setdefault(id(layer), copy)


def for_model(source: Checkpoint, model: Any) -> Checkpoint:
    """Gives stored weights the model's names, where the stored ones mean nothing.

    Keras numbers whatever was given no name by a counter for the whole process, and its
    files have only positions for the variables in a layer of the user's own. Both pair up in order.
    """
    layers = dict(_layers_of(model))
    automatic = {"variable", *(_kind(type(layer).__name__.lower()) for layer in layers.values())}
    names = {}

    def pair(stored: Mapping[str, Any], ours: Mapping[str, Any], old: str, new: str) -> None:
        keys = _renumbered(stored, ours, automatic)
        variables, own = ([k for k in x if not isinstance(x[k], dict)] for x in (stored, ours))
        if source.origin.format == "keras" and own and len(own) == len(variables):
            is_keras_own = type(layers[new]).__module__.startswith("keras.")
            if not is_keras_own or any(key.isdecimal() for key in variables):
                keys |= dict(zip(variables, own, strict=True))
        for key, child in stored.items():
            ours_key = keys.get(key, key)
            if not isinstance(child, dict):
                names[old + key] = new + ours_key
            elif isinstance(ours.get(ours_key), dict):
                pair(child, ours[ours_key], f"{old}{key}/", f"{new}{ours_key}/")

    pair(nest(source.items()), nest(variables_of(model).items()), "", "")
    leaves = {names.get(name, name): leaf for name, leaf in source.items()}
    return dataclasses.replace(source, leaves=leaves, stored_tree=None)


def _renumbered(stored: Iterable[str], ours: Iterable[str], automatic: set[str]) -> dict[str, str]:
    """Pairs the layers that are named for their class, where both sides have as many of it."""
    pairs: dict[str, str] = {}
    for kind in automatic:
        old, new = ([x for x in natural_order(keys) if _kind(x) == kind] for keys in (stored, ours))
        if len(old) == len(new):
            pairs.update(zip(old, new, strict=True))
    return pairs


def _kind(key: str) -> str:
    """Returns the class, in lower case, that a name such as `layer_normalization_3` is made of."""
    return re.sub(r"_\d+$|_", "", key)
