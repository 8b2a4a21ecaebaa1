"""Presents a Keras 3 model as a tree, under the names that its files are read with."""

import dataclasses
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.runtime.imports import is_instance


def is_keras(model: Any) -> bool:
    return is_instance(model, "keras", "Layer")


def variables_of(model: Any) -> dict[str, Any]:
    """Names each weight by the layers around it, less the model's own. What is shared comes once.

    A variable's `path` would not do, since it depends on how the model was built.
    """
    found: dict[str, Any] = {}
    seen: set[int] = set()
    waiting = [("", model)]
    while waiting:
        prefix, layer = waiting.pop()
        if id(layer) in seen:
            continue
        for at, variable in enumerate(layer._trainable_variables + layer._non_trainable_variables):
            if id(variable) not in seen:
                name = prefix + variable.name
                found[f"{name}_{at}" if name in found else name] = variable
                seen.add(id(variable))
        seen.add(id(layer))
        waiting += [(f"{prefix}{inner.name}/", inner) for inner in reversed(layer._layers)]
    return found


def values_of(model: Any) -> dict[str, Any]:
    """Returns a model's arrays by name."""
    if not model.built:
        raise UsageError("This Keras model has no weights yet. Build it, or call it once.")
    return {name: variable.value for name, variable in variables_of(model).items()}


def with_values(model: Any, values: Mapping[str, Any]) -> Any:
    """Copies a model, and gives the copy these weights. It is not compiled."""
    keras = sys.modules["keras"]
    try:
        if isinstance(model, keras.Model):
            copy = keras.models.clone_model(model)
        else:
            copy = type(model).from_config(model.get_config())
        if not copy.built:
            copy.build_from_config(model.get_build_config())
        # By position, since layers that were given no name get new ones.
        pairs = zip(variables_of(model).items(), variables_of(copy).values(), strict=True)
        for (name, old), new in pairs:
            new.assign(values[name])
            new.trainable = old.trainable
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UsageError(
            f"Keras cannot copy this {type(model).__name__}: {str(error).strip().splitlines()[0]} "
            "Give it and its layers a get_config and a build, as saving it needs too."
        ) from error
    return copy


def for_model(source: Checkpoint, model: Any) -> Checkpoint:
    """Returns the weights in a Keras file, with the names that a model's variables have.

    The file has only positions for a layer of the user's own. Those pair up in order.
    """
    weights = [name for name in source if not name.startswith(("optimizer/", "metrics/"))]
    ours, names = _by_layer(variables_of(model)), {}
    for layer, stored in _by_layer(weights).items():
        wanted = ours.get(layer, [])
        is_numbered = all(name.rpartition("/")[2].isdecimal() for name in stored)
        in_order = is_numbered and len(stored) == len(wanted)
        names.update(zip(stored, wanted if in_order else stored, strict=True))
    leaves = {new: source[old] for old, new in names.items()}
    return dataclasses.replace(source, leaves=leaves, stored_tree=None)


def _by_layer(names: Iterable[str]) -> dict[str, list[str]]:
    layers = defaultdict(list)
    for name in names:
        layers[name.rpartition("/")[0]].append(name)
    return layers
