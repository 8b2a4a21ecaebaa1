"""Sorts a model's arrays into parameters and state, finds the frozen ones, and counts them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.masks import count_in_use
from paramtree._core.leaves.roles import optimizer_prefix
from paramtree._core.names import patterns
from paramtree._core.names.names import prefixes, quoted, unknown_name
from paramtree._models.arrays import is_array

ByName = Mapping[str, Any]


class Size(NamedTuple):
    """The elements of one array: parameters in use, pruned parameters, or state."""

    name: str
    params: int = 0
    pruned: int = 0
    state: int = 0


def count_elements(params: ByName, state: Sequence[ByName], masks: Sequence[ByName]) -> list[Size]:
    """Counts each array once, even if it is tied. A parameter is pruned where a mask is zero."""
    unknown = [name for mask in masks for name in mask if name not in params]
    if unknown:
        raise UsageError(f"The mask does not fit. {unknown_name(unknown[0], params, 'The model')}")
    sizes = []
    for names, leaf in _distinct(params):
        shape = tuple(leaf.shape)
        kept = [_kept(mask[n], n) for mask in masks for n in names if n in mask]
        count = count_in_use(names[0], shape, kept)
        sizes.append(Size(names[0], params=count, pruned=math.prod(shape) - count))
    for tree in state:
        sizes += [Size(names[0], state=math.prod(leaf.shape)) for names, leaf in _distinct(tree)]
    return sizes


def _distinct(named: ByName) -> Iterator[tuple[list[str], Any]]:
    """Each array with all its names, without random keys. Scalars and abstract arrays never tie."""
    groups: dict[int | str, list[str]] = {}
    for name, leaf in named.items():
        if is_array(leaf) and not str(leaf.dtype).startswith("key<"):
            can_tie = leaf.shape and not isinstance(leaf, jax.ShapeDtypeStruct)
            groups.setdefault(id(leaf) if can_tie else name, []).append(name)
    return ((names, named[names[0]]) for names in groups.values())


def _kept(mask: Any, name: str) -> Array:
    if isinstance(mask, jax.ShapeDtypeStruct | str) or getattr(mask, "is_meta", False):
        raise UsageError(f"The mask of {quoted([name])} has no values. Give an array or a bool.")
    kept = mask != 0
    return np.asarray(kept.cpu() if hasattr(kept, "cpu") else kept)


class Weights(NamedTuple):
    """The arrays that were given as a model's parameters, by what they turn out to be."""

    params: Mapping[str, str]
    """For each true parameter's name as given, its name from the root module."""
    state: list[ByName]


def sort_train_state(arrays: ByName, idle: Collection[str] = ()) -> Weights:
    """Takes the parameters out of a function's first argument, which may be a whole train state.

    `idle` are the arrays that a training step reads in neither its forward nor its backward pass.
    """
    params, state = {name: name for name in arrays}, []
    while True:
        parts: dict[str, dict[str, str]] = defaultdict(dict)
        for given, name in params.items():
            key, _, rest = name.partition("/")
            parts[key][given] = rest
        if any(parts.get("params", {}).values()):
            spare = parts.keys() - {"params"}
        else:
            spare = {key for key in parts if _is_optimizer(key, parts[key], arrays, idle)}
        for key in sorted(spare):
            state.append({rest or key: arrays[given] for given, rest in parts.pop(key).items()})
        params = {given: params[given] for part in parts.values() for given in part}
        only = next(iter(parts.values())) if len(parts) == 1 else {}
        if not (only and all(only.values()) and (spare or "params" in parts)):
            break
        params, idle = only, ()
    nested = {name: arrays[name] for name in params if "opt_state" in optimizer_prefix(name)}
    return Weights({k: v for k, v in params.items() if k not in nested}, [*state, nested])


def _is_optimizer(key: str, names: Collection[str], arrays: ByName, idle: Collection[str]) -> bool:
    """Whether one entry of a train state belongs to the optimizer, rather than to the model."""
    if key == "opt_state":
        return True

    def size(names: Collection[str]) -> int:
        return sum(math.prod(getattr(arrays[name], "shape", ())) for name in names)

    used = set(names).difference(idle)
    if len(used) == len(names) or any(getattr(arrays[name], "shape", ()) for name in used):
        return False  # A scalar, such as the count of steps, may be read for a random key.
    # A layer that the loss does not use is idle too, but it has a name and is a lesser part.
    is_large = size(names) >= size(arrays.keys() - set(idle) - set(names))
    return is_large or key.isdigit() or bool(optimizer_prefix(f"{key}/"))


def find_frozen(
    params: Mapping[str, str], frozen: patterns.Patterns, variables: patterns.Filterable
) -> set[str]:
    """The given names of the parameters that `frozen` matches, by their name or their module's."""
    # The first spelling that matches decides: "(?!head).*" would also match "params/head/bias".
    spellings: list[dict[str, Sequence[str]]] = [
        {given: [name] for given, name in params.items()},
        {given: [given, f"params/{name}"] for given, name in params.items()},
        {given: prefixes(name) for given, name in params.items()},
        {given: [*prefixes(given), *prefixes(f"params/{name}")] for given, name in params.items()},
    ]
    found: set[str] = set()
    for given in patterns.listed(frozen):
        if isinstance(given, patterns.AllBut):
            found |= params.keys() - find_frozen(params, given.patterns, variables)
        elif callable(given):
            found |= patterns.select(params, given, variables)
        else:
            (pattern,) = patterns.check_and_compile_patterns(given)
            matches = (
                {key for key, names in spelling.items() if any(map(pattern.fullmatch, names))}
                for spelling in spellings
            )
            matched = next(filter(None, matches), None)
            if matched is None:
                raise UsageError(f"In frozen, {patterns.no_match(pattern, [*params.values()])}")
            found |= matched
    return found
