"""Sorts a model's arrays into parameters and state, and finds the parameters that are frozen."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.errors import UsageError
from paramtree._core.leaves.roles import optimizer_prefix
from paramtree._core.names import patterns
from paramtree._core.names.names import prefixes
from paramtree._summary.sizes import ByName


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
