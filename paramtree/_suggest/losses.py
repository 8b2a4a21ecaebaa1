"""Measures the trained weights that a draft leaves over, and says what they seem to be."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.leaves.roles import Role, role_of
from paramtree._core.names.names import natural_order, prefixes, quoted
from paramtree._rules.folding.adapters import adapters
from paramtree._suggest import doubts, vocabulary
from paramtree._suggest.doubts import Doubt
from paramtree._suggest.layers import (
    find_collections,
    find_field,
    is_in_block,
    is_trained,
    part_of,
    split_suffix,
)
from paramtree._suggest.wrappers import second_sets

_HEAD = frozenset({"head", "heads", "cls", "pooler", "score", "predictions", "qa", "probe"})
_LAST_LAYER = re.compile(r"(params/)?(fc|out|output|linear|dense)", re.IGNORECASE)
_SMALLEST_SHARE = 0.001


class Loss(NamedTuple):
    """The trained weights that a draft discards, and the model's that it leaves at init."""

    discarded: Sequence[str]
    fresh: Sequence[str]
    summary: str
    """Sentences that say what is lost, and its share of each side's weights."""
    by_resizing: bool = False
    """Whether some of it is rows or layers that a rule cuts off or adds."""
    is_total: bool = False
    """Whether all the model's weights stay at init."""


def find_loss(
    stored: Mapping[str, Leaf],
    model: Mapping[str, Leaf],
    dropped: Collection[str],
    unmatched: Collection[str],
    growth: Collection[int],
) -> Loss | None:
    """Returns the loss of dropping some of all the `stored` leaves, if training would notice.

    `growth` has the number of elements that each resized leaf gains, or below 0, loses.
    """
    dropped = set(dropped)
    lost = _lost_weights(stored, dropped)
    fresh = [name for name in unmatched if is_trained(name, model[name])]
    if not (lost or fresh or growth):
        return _lost_state(model, dropped, unmatched)
    kept = {n: x.shape for n, x in stored.items() if n not in dropped and is_trained(n, x)}
    gone = {name: stored[name].shape for name in lost}
    is_second_set = not fresh and bool(second_sets(kept | gone, kept))
    copies = {} if is_second_set else _likely_copies(gone, {n: stored[n] for n in (*kept, *gone)})
    gone = {name: shape for name, shape in gone.items() if name not in copies}
    cut, added = -sum(n for n in growth if n < 0), sum(n for n in growth if n > 0)
    costs, sentences = [], []
    if gone or cut:
        costs.append(f"discards {_share(gone, cut, stored)} of the stored weights")
    if fresh or added:
        costs.append(f"leaves {_share(fresh, added, model)} of the model at init")
    if is_second_set:
        sentences.append("The checkpoint has a second set of weights.")
    elif costs:
        sentences += _diagnosis(gone, {name: model[name] for name in fresh})
    if costs:
        sentences.append(f"This {', and '.join(costs)}.")
    if copies:
        sentences.append(
            f"{quoted([*copies], 2)} may be tied to {quoted([*dict.fromkeys(copies.values())], 2)},"
            f" which is kept. If not, {_share(copies, 0, stored)} of the stored weights is lost."
        )
    is_total = 0 < len(fresh) == sum(is_trained(*item) for item in model.items())
    return Loss(lost, fresh, " ".join(sentences), bool(growth), is_total)


def lost_siblings(
    stored: Mapping[str, Leaf], unused: Collection[str]
) -> Iterator[tuple[str, Doubt]]:
    """Doubts each stored leaf that is used, while a trained one in or under its layer is not."""
    lost = _lost_weights(stored, unused)
    copies = _likely_copies(set(lost), stored)
    lost = [*(name for name in lost if name not in copies), *_weight_masks(stored, unused)]
    if not lost:
        return
    collections = find_collections(stored)

    def inner(name: str) -> str:
        return name.removeprefix(next(filter(name.startswith, collections)))

    layers = defaultdict(list)
    for name in stored.keys() - unused:
        layers[split_suffix(inner(name))[0]].append(name)
    for name in map(inner, lost):
        # A bare array, such as `w`, has its siblings beside it, such as `w_scale`.
        around = [*(prefixes(name) or [""]), name.rpartition("_")[0] or name]
        layer = next((layer for layer in reversed(around) if layer in layers), None)
        if layer is not None:
            doubt = doubts.LOST_SIBLING.about(quoted([name[len(layer) :].lstrip("/._")]))
            yield from ((used, doubt) for used in layers.pop(layer))


def _lost_weights(stored: Mapping[str, Leaf], unused: Collection[str]) -> list[str]:
    """The trained leaves among `unused`, without those that are one array with a used one."""
    kept = {leaf.identity for name, leaf in stored.items() if name not in unused} - {None}
    lost = (name for name in unused if stored[name].identity not in kept)
    return natural_order(name for name in lost if is_trained(name, stored[name]))


def _weight_masks(stored: Mapping[str, Leaf], unused: Collection[str]) -> list[str]:
    """The bool leaves among `unused` that have the shape of a weight beside them, as in pruning."""

    def place(name: str) -> tuple[object, ...]:
        return *prefixes(name)[-1:], stored[name].shape

    masks = [name for name in unused if stored[name].dtype_name == "bool" and stored[name].shape]
    if not masks:
        return []
    weights = {place(name) for name in stored.keys() - unused}
    return natural_order(name for name in masks if place(name) in weights)


def _lost_state(
    model: Mapping[str, Leaf], dropped: Collection[str], unmatched: Collection[str]
) -> Loss | None:
    """The loss if no weight is lost, but moments or counts of steps start again."""
    state = [
        name
        for name in unmatched
        if role_of(name) not in (Role.CONSTANT, Role.COUNTER)
        and (model[name].shape or name.endswith(("count", "step")))
    ]
    what = "the optimizer's state" if all(map(find_field, state)) else "the training state"
    summary = f"No weight is lost, but part of {what} starts afresh."
    return Loss([name for name in dropped if find_field(name)], state, summary) if state else None


def _likely_copies(lost: Collection[str], leaves: Mapping[str, Leaf]) -> dict[str, str]:
    """Pairs each lost leaf that is as long as a kept table with a kept one of its shape.

    Without reading values, that is all that shows a tied head or a shared embedding.
    """
    if not lost:
        return {}
    kept = {name: leaf.shape for name, leaf in leaves.items() if name not in lost}
    tables = {
        n: s for n, s in kept.items() if len(set(s)) == len(s) == 2 and vocabulary.is_table(n)
    }
    lengths = {shape[:1] for shape in tables.values()}
    biases = {name: shape for name, shape in kept.items() if shape in lengths}
    sources = {tuple(sorted(shape)): name for name, shape in (biases | tables).items()}
    copies = {
        name: sources[tuple(sorted(leaves[name].shape))]
        for name in natural_order(lost)
        if tuple(sorted(leaves[name].shape)) in sources and not is_in_block(name)
    }
    # A head with a bias of its own is more than a copy, and a bias alone is none.
    heads = {split_suffix(name)[0] for name, source in copies.items() if source in tables}
    heads -= {split_suffix(name)[0] for name in lost if name not in copies}
    return {name: source for name, source in copies.items() if split_suffix(name)[0] in heads}


def _diagnosis(lost: Mapping[str, Shape], fresh: Mapping[str, Leaf]) -> list[str]:
    """Says what the leaves that are lost and those that stay at init seem to be."""
    factors = {name for adapter in adapters(fresh) for name in adapter.parts}
    new = {name: leaf.shape for name, leaf in fresh.items() if name not in factors}
    sentences = []
    if factors:
        sentences.append("The model adds LoRA factors, which are meant to start at init.")
    if not (lost or new):
        return sentences or ["A table or a stack has another length in the model."]
    if _is_head(lost, new):
        kind = "That looks like a new head." if new else "The model seems to have no head."
    elif lost:
        kind = "Part of the trained body has no place in the model."
    else:
        kind = "The checkpoint lacks part of the model's body."
    return [*sentences, kind]


def _share(names: Collection[str], rows: int, leaves: Mapping[str, Leaf]) -> str:
    """The part of the weights that some leaves and rows hold, never rounded to all or none."""
    total = sum(leaf.size for name, leaf in leaves.items() if is_trained(name, leaf))
    share = (rows + sum(leaves[name].size for name in names)) / (total or 1)
    if 0 < share < _SMALLEST_SHARE:
        return f"under {_SMALLEST_SHARE:.1%}"
    return "all" if share == 1 else f"{min(share, 1 - _SMALLEST_SHARE):.1%}"


def _is_head(lost: Mapping[str, Shape], fresh: Mapping[str, Shape]) -> bool:
    """Whether only heads are lost: layers named so, or one that changes only its outputs.

    If a layer in the body changed its outputs, the next would have to change as well.
    """
    ours, theirs = ({split_suffix(name)[0] for name in side} for side in (lost, fresh))
    if all(map(_is_named_a_head, ours | theirs)):
        return True
    inputs = [
        [
            (len(shape), shape[1:] if name.endswith("weight") else shape[:-1], sorted(shape))
            for name, shape in side.items()
            if part_of(split_suffix(name)[1]) == "main" and "embed" not in vocabulary.words(name)
        ]
        for side in (lost, fresh)
    ]
    match inputs:
        case [[(rank, old, before)], [(_, new, after)]] if len(ours) == len(theirs) == 1:
            return rank > 1 and sorted(old) == sorted(new) and before != after
    return False


def _is_named_a_head(layer: str) -> bool:
    words = vocabulary.words(layer)
    in_block = is_in_block(layer) or "attn" in words
    is_token = bool(words & {"embed", "token"}) or layer.endswith(("cls", "cls_token"))
    return bool(_LAST_LAYER.fullmatch(layer) or (words & _HEAD and not in_block and not is_token))
