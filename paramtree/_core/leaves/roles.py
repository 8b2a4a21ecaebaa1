"""Tells parameters from optimizer state, RNG state and the other collections, by name."""

import re
from collections.abc import Mapping

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.boxes import BareNames

OPTIMIZER_STATE = re.compile(
    r"(^|[/.])(opt|opt_state|optim|optimizer(_states?|_state_dict)?)[/.]", re.IGNORECASE
)

_COLLECTION = re.compile(r"(?:[^/]+/){0,2}?(params|batch_stats|cache|(?:\w+_)?ema(?:_\w+)?)/")
_INNER = re.compile(r"params/(batch_stats|cache)/")
_STATISTIC = re.compile(r"[/.](running_mean|running_var|num_batches_tracked|mean|var)$")
_STREAM = re.compile(r"(.*/)?rngs?/(.*/)?(key|count)")
_RAW_KEY = re.compile(r"(.*[/_.])?(p?rngs?(/[^/]+)?|p?rng_?key|key|seed)", re.IGNORECASE)


def rng_names(leaves: Mapping[str, Leaf], bare: BareNames) -> set[str]:
    """Finds RNG state: typed keys, raw keys by name and shape, and NNX's stream counters."""
    words = {name: leaf for name, leaf in leaves.items() if leaf.dtype_name == "uint32"}
    keys = {
        bare[name]
        for name, leaf in words.items()
        if leaf.key_impl or (leaf.shape[-1:] in ((2,), (4,)) and _RAW_KEY.fullmatch(bare[name]))
    }
    return {
        name
        for name in words
        if _STREAM.fullmatch(bare[name]) or {bare[name], re.sub("count$", "key", bare[name])} & keys
    }


def collections_of(leaves: Mapping[str, Leaf], bare: BareNames) -> dict[str, str]:
    """Names each leaf's collection. If no name says `params`, every array counts as a parameter."""
    rngs = rng_names(leaves, bare)
    named = {name: _INNER.match(name) or _COLLECTION.match(name) for name in leaves}
    has_params = any(match and match[1] == "params" for match in named.values())

    def collection(name: str) -> str:
        if OPTIMIZER_STATE.search(name):
            return "opt_state"
        if name in rngs:
            return "rngs"
        if match := named[name]:
            return match[1]
        if _STATISTIC.search(bare[name]):
            return "batch_stats"
        leaf = leaves[name]
        if not leaf.shape and ("float" not in leaf.dtype_name or has_params):
            return "other"
        return (name.split("/")[0] if "/" in name else "other") if has_params else "params"

    return {name: collection(name) for name in leaves}
