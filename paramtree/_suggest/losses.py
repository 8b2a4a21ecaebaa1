"""Measures what a draft loses, and tells a new head from a lost body."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import prefixes
from paramtree._suggest import vocabulary
from paramtree._suggest.layers import role_of, split_suffix
from paramtree._suggest.leftovers import is_bookkeeping, is_trained, lost_weights, second_copy
from paramtree._suggest.optimizers import find_field

_HEAD = frozenset({"head", "heads", "cls", "pooler", "score", "predictions", "qa", "probe"})
_LAST_LAYER = re.compile(r"(params/)?(fc|out|output|linear|dense)", re.IGNORECASE)


class Loss(NamedTuple):
    """The trained weights that a draft discards, and the model's that it leaves at init."""

    discarded: Sequence[str]
    fresh: Sequence[str]
    summary: str
    """Sentences that say what is lost, and its share of each side's weights."""
    by_resizing: bool = False
    """Whether some of it is rows that a `Resize` cuts off or adds."""


def find_loss(
    stored: Mapping[str, Leaf],
    model: Mapping[str, Leaf],
    *,
    dropped: Collection[str],
    unmatched: Collection[str],
    growth: Collection[int] = (),
) -> Loss | None:
    """Returns the loss of dropping some of all the `stored` leaves, if training would notice.

    `growth` has the number of elements that each resized table gains, or below 0, loses.
    """
    cut, added = -sum(n for n in growth if n < 0), sum(n for n in growth if n > 0)
    lost = lost_weights(stored, set(dropped))
    fresh = [name for name in unmatched if is_trained(name, model[name])]
    if not (lost or fresh or growth):
        state = [n for n in unmatched if not is_bookkeeping(n) and (model[n].shape or _counts(n))]
        old = [name for name in dropped if find_field(name)]
        what = "the optimizer's state" if all(map(find_field, state)) else "the training state"
        summary = f"No weight is lost, but part of {what} starts afresh."
        return Loss(old, state, summary) if state else None
    costs = [f"discards {_share(lost, cut, stored)} of the stored weights"] if lost or cut else []
    if fresh or added:
        costs.append(f"leaves {_share(fresh, added, model)} of the model at init")
    if not (lost or fresh):
        kind = "A table has another length in the model."
    elif not fresh and second_copy(stored, set(dropped)):
        kind = "The checkpoint has a second set of weights."
    elif _is_head({n: stored[n].shape for n in lost}, {n: model[n].shape for n in fresh}):
        kind = "That looks like a new head." if fresh else "The model seems to have no head."
    elif lost:
        kind = "Part of the trained body has no place in the model."
    else:
        kind = "The checkpoint lacks part of the model's body."
    return Loss(lost, fresh, f"{kind} This {', and '.join(costs)}.", bool(growth))


def _counts(name: str) -> bool:
    return name.endswith(("count", "step"))


def _share(names: Collection[str], rows: int, leaves: Mapping[str, Leaf]) -> str:
    """The part of the weights that some leaves and rows hold, never rounded to all or none."""
    total = sum(leaf.size for name, leaf in leaves.items() if is_trained(name, leaf))
    share = (rows + sum(leaves[name].size for name in names)) / (total or 1)
    if 0 < share < 0.001:
        return "under 0.1%"
    return "all" if share == 1 else f"{min(share, 0.999):.1%}"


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
            if role_of(split_suffix(name)[1]) == "main" and "embed" not in vocabulary.words(name)
        ]
        for side in (lost, fresh)
    ]
    match inputs:
        case [[(rank, old, before)], [(_, new, after)]] if len(ours) == len(theirs) == 1:
            return rank > 1 and sorted(old) == sorted(new) and before != after
    return False


def _is_named_a_head(layer: str) -> bool:
    words = vocabulary.words(layer)
    in_block = any(module[-1:].isdigit() for module in prefixes(layer)[1:]) or "attn" in words
    is_token = bool(words & {"embed", "token"}) or layer.endswith(("cls", "cls_token"))
    return bool(_LAST_LAYER.fullmatch(layer) or (words & _HEAD and not in_block and not is_token))
