"""Says what a leaf is for, going by its name: a parameter, optimizer state, a counter and so on.

Every feature that treats such leaves differently asks here, so that they all agree.
"""

import enum
import re
from collections.abc import Mapping

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.boxes import BOX, BareNames


class Role(enum.Enum):
    """What a leaf is for."""

    PARAMETER = enum.auto()
    STATE = enum.auto()
    """Another collection that training fills: running statistics, a cache or a moving average."""
    CONSTANT = enum.auto()
    """What no training changes: a mask, a table that the model computes, or a logged number."""
    OPTIMIZER = enum.auto()
    """An optimizer's moments and hyperparameters. Its count of steps is a `COUNTER`."""
    COUNTER = enum.auto()
    RNG = enum.auto()


MEAN_KEYS = ("running_mean", "moving_mean", "mean", "~/mean_ema/average")
VARIANCE_KEYS = ("running_var", "moving_variance", "var", "~/var_ema/average")
"""What PyTorch, Keras, Flax and Haiku call a norm's running statistics."""

_HELD_WEIGHTS = r"[/.](?:target|params|model)(?:[/.]|$)"
"""Where an optimizer keeps the weights themselves, as those of T5X and older NNX do."""
OPTIMIZER_STATE = re.compile(
    r"(?:^|[/.])(?:(?:\w+_)?(?:opt|tx)_states?(?:_\w+)?|param_states|optimizer_(?:state\w*|weights|slot)"
    rf"|(?:opt|optim|optimizers?)(?:_[gd\d])?(?!{_HELD_WEIGHTS}))[/.]",
    re.IGNORECASE,
)
_OPTIMIZERS_WEIGHTS = re.compile(rf"(?:[^/]+/)?(?:opt|optimizer){_HELD_WEIGHTS}")
_COLLECTION = re.compile(r"(?:[^/]+/){0,2}?(params|batch_stats|cache|(?:\w+_)?ema(?:_\w+)?)/")
_INNER_COLLECTION = re.compile(r"params/(batch_stats|cache)/")
_STATISTIC = re.compile(rf"[/.]({'|'.join([*MEAN_KEYS, *VARIANCE_KEYS, 'num_batches_tracked'])})$")
_STREAM = re.compile(r"(.*/)?rngs?/(.*/)?(key|count)")
_RAW_KEY = re.compile(
    r"(.*[/_.])?(p?rngs?(/[^/]+)?|p?rng_?key|key|seed|seed_generator_state)", re.IGNORECASE
)
_RAW_KEY_LENGTHS = ((2,), (4,))
"""The last axis of the data of a threefry key, and of an rbg key."""
_COUNT = r"(count(er)?|steps?|epochs?|iter(ation)?s?)$"
_WHOLE_COUNTER = re.compile(rf"(^|[/._]){_COUNT}")
_FLOAT_COUNTER = re.compile(rf"(^|[/.])((global|train|num|current)_)?{_COUNT}")
"""PyTorch's optimizers count in floats, but a float such as `log_step` is trained."""
_NORM_COUNTERS = ("num_batches_tracked", "_ema/counter")
_KERAS_METRICS = "metrics/"
_COMPUTED = (
    *("position_ids", "token_type_ids", "position_index", "inv_freq", "rope.freqs", "_ema/hidden"),
    *("masked_bias", "attn_mask", "causal_mask", "cos_cached", "sin_cached", "_extra_state"),
)
_LOGGED = re.compile(r"(?<![a-z])(loss|lr|learning_rate|acc(uracy)?|metrics?|best)(?![a-z])")


def role_of(name: str, leaf: Leaf | None = None) -> Role:
    """Says what a leaf is for. Without the leaf, it misses PRNG keys and most counters.

    >>> [role_of(name).name for name in ("optimizer/target/w", "optimizer/vars/2", "bn/mean")]
    ['PARAMETER', 'OPTIMIZER', 'STATE']
    """
    name = name.removesuffix(f"/{BOX}")
    if leaf is not None and _is_rng(name, leaf):
        return Role.RNG
    if name.endswith(_NORM_COUNTERS) or (leaf is not None and _is_counter(name, leaf)):
        return Role.COUNTER
    if optimizer_prefix(name):
        return Role.OPTIMIZER
    if name.endswith(_COMPUTED) or name.startswith(_KERAS_METRICS):
        return Role.CONSTANT
    if leaf is not None and _is_constant(name, leaf):
        return Role.CONSTANT
    if _STATISTIC.search(name) or _named_collection(name) not in (None, "params"):
        return Role.STATE
    return Role.PARAMETER


def may_be_infinite(name: str, leaf: Leaf) -> bool:
    """Says whether a leaf is a number that is no parameter, such as the best loss so far."""
    return not leaf.shape and role_of(name, leaf) is not Role.PARAMETER


def optimizer_prefix(name: str) -> str:
    """Returns the module that holds an optimizer's state, or nothing if the leaf is in none.

    >>> optimizer_prefix("state/opt_state/0/mu/w"), optimizer_prefix("params/w")
    ('state/opt_state', '')
    """
    if "opt" not in name.lower() and "_state" not in name:
        return ""  # Much quicker than the search.
    found = OPTIMIZER_STATE.search(name)
    return name[: found.end() - 1] if found else ""


def rng_names(leaves: Mapping[str, Leaf], bare: BareNames) -> set[str]:
    """Finds RNG state: the keys, and the count that an NNX stream keeps beside its key."""
    words = {bare[name]: name for name, leaf in leaves.items() if leaf.dtype_name == "uint32"}
    keys = {short for short, name in words.items() if _is_rng(short, leaves[name])}
    return {
        name
        for short, name in words.items()
        if short in keys or re.sub("count$", "key", short) in keys
    }


def collections_of(leaves: Mapping[str, Leaf], bare: BareNames) -> dict[str, str]:
    """Names each leaf's collection. If no name says `params`, every array counts as a parameter."""
    rngs = rng_names(leaves, bare)
    named = {name: _named_collection(name) for name in leaves}
    has_params = "params" in named.values()

    def collection(name: str, leaf: Leaf) -> str:
        if optimizer_prefix(name):
            return "opt_state"
        if name in rngs:
            return "rngs"
        if said := named[name]:
            return said
        if _STATISTIC.search(bare[name]):
            return "batch_stats"
        is_number = not leaf.shape and ("float" not in leaf.dtype_name or has_params)
        if is_number or leaf.constant or name.startswith(_KERAS_METRICS):
            return "other"
        if not has_params or _OPTIMIZERS_WEIGHTS.match(name):
            return "params"
        return name.split("/")[0] if "/" in name else "other"

    return {name: collection(name, leaf) for name, leaf in leaves.items()}


def _named_collection(name: str) -> str | None:
    found = _INNER_COLLECTION.match(name) or _COLLECTION.match(name)
    return found[1] if found else None


def _is_rng(name: str, leaf: Leaf) -> bool:
    """Whether it is a typed key, part of an NNX stream, or a raw key by its name and shape."""
    if leaf.dtype_name != "uint32":
        return False
    if leaf.key_impl or _STREAM.fullmatch(name):
        return True
    return leaf.shape[-1:] in _RAW_KEY_LENGTHS and bool(_RAW_KEY.fullmatch(name))


def _is_counter(name: str, leaf: Leaf) -> bool:
    """Whether it is a whole number, or is named as a count."""
    if "int" in leaf.dtype_name:
        return not leaf.shape or bool(_WHOLE_COUNTER.search(name))
    is_named = not leaf.shape and bool(_FLOAT_COUNTER.search(name))
    return is_named and _named_collection(name) != "params"


def _is_constant(name: str, leaf: Leaf) -> bool:
    """Whether it is a mask, a causal one called `bias` included, or a number that a run logged."""
    if leaf.constant or leaf.dtype_name == "bool":
        return True
    if leaf.shape:
        return name.endswith("bias") and len(leaf.shape) == 4 and leaf.shape[-2] > 1
    is_noted = leaf.dtype_name == "float64" or bool(_LOGGED.search(name))
    return is_noted and _named_collection(name) != "params"
