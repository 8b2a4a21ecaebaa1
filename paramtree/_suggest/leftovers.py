"""Tells trained weights from the rest, and doubts the choices that leave some of them over."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import natural_order, prefixes, quoted, split_last
from paramtree._suggest import vocabulary
from paramtree._suggest.doubts import Doubt, Reason
from paramtree._suggest.layers import find_collections, role_of, split_suffix
from paramtree._suggest.optimizers import find_field
from paramtree._suggest.wrappers import Wrapper, find_wrapper

_BOOKKEEPING = (
    *("num_batches_tracked", "_ema/counter", "_ema/hidden", "_extra_state"),
    *("position_ids", "token_type_ids", "position_index", "inv_freq", "rope.freqs"),
    *("masked_bias", "attn_mask", "causal_mask", "cos_cached", "sin_cached"),
)
_LOGGED = re.compile(
    r"(?<![a-z])(loss|lr|learning_rate|epoch|step|acc(uracy)?|metrics?|best)(?![a-z])"
)
_STATE = (
    *_BOOKKEEPING,
    *(key for key, role in vocabulary.ROLES.items() if role in ("mean", "var")),
)


def is_bookkeeping(name: str) -> bool:
    """Whether a name is that of a counter, or of a table that a model computes for itself."""
    return name.endswith(_BOOKKEEPING)


def state_kind(name: str) -> str | None:
    """Says which statistic or counter a leaf is, if it is one. A layer may match without these."""
    if not name.endswith(_STATE):
        return None
    if is_bookkeeping(name):
        return split_last(name)[1]
    layer, suffix = split_suffix(name)
    return "statistic" if layer and role_of(suffix) != "main" else None


def is_trained(name: str, leaf: Leaf) -> bool:
    """Whether a leaf holds weights or statistics, which only training could give back."""
    shape, dtype = leaf.shape, leaf.dtype_name
    is_mask = dtype == "bool" or (name.endswith("bias") and len(shape) == 4 and shape[-2] > 1)
    is_number = not shape and (dtype == "float64" or "float" not in dtype or _LOGGED.search(name))
    return not (is_mask or is_number or is_bookkeeping(name) or find_field(name))


def lost_weights(stored: Mapping[str, Leaf], unused: Collection[str]) -> list[str]:
    """The trained leaves among `unused`, without those that are tied to one that is used."""
    lost = [name for name in unused if is_trained(name, stored[name])]
    kept = {leaf.identity for name, leaf in stored.items() if lost and name not in unused}
    return natural_order(
        n for n in lost if not stored[n].identity or stored[n].identity not in kept
    )


def lost_siblings(stored: Mapping[str, Leaf], unused: Collection[str]) -> dict[str, Doubt]:
    """Doubts each stored leaf that is used, while a trained one in or under its layer is not."""
    lost = [*lost_weights(stored, unused), *_weight_masks(stored, unused)]
    if not lost:
        return {}
    collections = find_collections(stored)

    def inner(name: str) -> str:
        return name.removeprefix(next(filter(name.startswith, collections)))

    layers = defaultdict(list)
    for name in stored.keys() - unused:
        layers[split_suffix(inner(name))[0]].append(name)
    doubts: dict[str, Doubt] = {}
    for name in map(inner, lost):
        # A bare array, such as `w`, has its siblings beside it, such as `w_scale`.
        around = [*(prefixes(name) or [""]), name.rpartition("_")[0] or name]
        for layer in [layer for layer in around if layer in layers][-1:]:
            doubt = Doubt(Reason.LOST_SIBLING, (quoted([name[len(layer) :].lstrip("/._")]),))
            doubts |= dict.fromkeys(layers.pop(layer), doubt)
    return doubts


def _weight_masks(stored: Mapping[str, Leaf], unused: Collection[str]) -> list[str]:
    """The bool leaves among `unused` that have the shape of a weight beside them, as in pruning."""

    def place(name: str) -> tuple[object, ...]:
        return *prefixes(name)[-1:], stored[name].shape

    masks = [name for name in unused if stored[name].dtype_name == "bool" and stored[name].shape]
    weights = {place(name) for name in stored.keys() - unused} if masks else ()
    return natural_order(name for name in masks if place(name) in weights)


def second_copy(stored: Mapping[str, Leaf], unused: Collection[str]) -> Wrapper | None:
    """Finds the prefix under which the leftovers repeat the weights that are used."""
    lost = {name: stored[name].shape for name in lost_weights(stored, unused)}
    used = {n: x.shape for n, x in stored.items() if lost and n not in unused and is_trained(n, x)}
    return find_wrapper(lost, used, partial=True) if lost and 2 * len(lost) >= len(used) else None


def wrapper_doubt(
    wrapper: Wrapper | None, stored: Mapping[str, Leaf], unused: Collection[str]
) -> Doubt | None:
    """Doubts the part of a checkpoint that was chosen, if another would do or it sounds wrong."""
    if not (wrapper and wrapper.rival) and (copy := second_copy(stored, unused)):
        wrapper = Wrapper(copy.model, copy.model, copy)
    if wrapper is None:
        return None
    ours = quoted([wrapper.stored]) if wrapper.stored else "the top level"
    if wrapper.rival:
        return Doubt(Reason.SECOND_COPY, (quoted([wrapper.rival.stored]), ours))
    if vocabulary.contradict(vocabulary.words(wrapper.stored), vocabulary.words(wrapper.model)):
        return Doubt(Reason.OTHER_PART, (ours, quoted([wrapper.model])))
    return None
