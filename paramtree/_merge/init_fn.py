"""Computes only some leaves of an init function, on the model's shardings."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from paramtree._core.errors import MismatchError
from paramtree._core.names.names import quoted
from paramtree._trees.model_tree import OpenTree, open_tree


def trace_init(
    init_fn: Callable[[], Any] | None, model: OpenTree, needed: Collection[str]
) -> list[Callable[[], dict[str, Any]]]:
    """Compiles programs that return the needed leaves by name, without the work for the rest.

    Tracing is each process's own, and may fail. Running is collective, so the order is fixed.
    """
    if init_fn is None:
        return []
    wanted = model.checkpoint

    def some(names: Sequence[str]) -> dict[str, Any]:
        tree = open_tree(init_fn(), "what init_fn returns")
        for name in names:
            if (shape := tree.checkpoint[name].shape) != wanted[name].shape:
                raise MismatchError(
                    f"init_fn gives {quoted([name])} the shape {shape}, but the model has "
                    f"{wanted[name].shape}. Make both from the same configuration."
                )
        return {name: tree.values[name] for name in names}

    groups: dict[Any, dict[str, Any]] = {}
    for name in sorted(needed):  # One program cannot fill two sets of devices.
        sharding = model.placement(name).with_devices(name).sharding
        groups.setdefault(sharding and frozenset(sharding.device_set), {})[name] = sharding
    return [
        jax.jit(functools.partial(some, list(group)), out_shardings=group).lower().compile()
        for group in groups.values()
    ]
