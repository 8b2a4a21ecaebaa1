"""Finds the part of a checkpoint that holds the model: its outer prefix, and which of two sets."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import family_of, natural_key, prefixes, without_numbers
from paramtree._suggest import vocabulary
from paramtree._suggest.layers import field_of, find_field, state_kind

_DEEPEST = 4
_SAMPLE = 256
_MOST_PREFIXES = 16
_FULL_SET = 0.6
"""The share of a model's elements that a module must hold, so that two of it have no room."""


class Wrapper(NamedTuple):
    """The checkpoint has the prefix `stored` where the model has `model`. One may be empty."""

    stored: str
    model: str


def unwrap(stored: Collection[str], wrapper: Wrapper | None) -> dict[str, str]:
    """Maps the names that the change of prefix gives to the stored ones.

    A name outside the prefix is left out if a renamed one takes its place, or if such names look
    like another model or its training state, rather than the statistics of this one.
    """
    if wrapper is None:
        return {name: name for name in stored}
    old, new = wrapper.stored, wrapper.model
    outside = {name: name for name in stored if not name.startswith(old)}
    if len(outside) >= len(stored) / 2:
        statistics = old.removesuffix("params/") + "batch_stats/"
        outside = {name: name for name in outside if name.startswith(statistics)}
    return outside | {new + name[len(old) :]: name for name in stored if name.startswith(old)}


def second_sets(stored: Mapping[str, Shape], model: Mapping[str, Shape]) -> list[str]:
    """Finds the prefixes under which the model's weights are stored again, as in a moving average.

    It goes by shapes, since some libraries respell or number the names of such a copy. The set that
    stays is no moving average, and has the fewest keys that the model lacks.
    """
    sizes = [math.prod(shape) for name, shape in model.items() if not find_field(name)]
    room = _FULL_SET * sum(sizes)
    if sum(map(math.prod, stored.values())) <= 2 * room:
        return []
    weights = {n: s for n, s in stored.items() if s and not (find_field(n) or state_kind(n))}
    modules = defaultdict(list)
    for name in weights:
        for prefix in _outer_prefixes(name)[1:]:
            modules[prefix].append(name)
    known = {key for name in model for key in re.split("[/.]", name)}
    wants_ema = any("ema" in vocabulary.words(key) for key in known)
    unwanted = {}
    for prefix, names in modules.items():
        held = [math.prod(weights[name]) for name in names]
        is_one_layer = len(names) <= 2 and not prefixes(names[0][len(prefix) :])
        if sum(held) > room and not is_one_layer and not set(held).isdisjoint(sizes):
            is_ema = "ema" in vocabulary.words(prefix) and not wants_ema
            foreign = {key for name in names for key in re.split("[/.]", name)} - known
            outermost = sum(held), -len(prefixes(prefix))
            unwanted[prefix] = is_ema, len(foreign), outermost, natural_key(prefix)
    found: list[str] = []
    left = Counter(weights.values())
    for prefix in sorted(unwanted, key=unwanted.__getitem__, reverse=True):
        shapes = Counter(weights[name] for name in modules[prefix])
        overlaps = any(prefix.startswith(other) or other.startswith(prefix) for other in found)
        if shapes + shapes <= left and not overlaps:
            found.append(prefix)
            left -= shapes
    return found


def find_wrapper(stored: Mapping[str, Shape], model: Mapping[str, Shape]) -> Wrapper | None:
    """Finds the change of prefix under which at least half of the model's names are stored.

    It first ignores the numbers in names, since the layers may be renumbered as well.
    """
    ours, theirs = ({family_of(n): s for n, s in side.items()} for side in (stored, model))
    found = _find(ours, theirs)
    numbered = found and "#" in found.stored + found.model
    return found if found and not numbered else _find(stored, model)


def _find(stored: Mapping[str, Shape], model: Mapping[str, Shape]) -> Wrapper | None:
    sample = list(model)[:: max(1, len(model) // _SAMPLE)]
    already = sum(name in stored for name in sample)
    if 2 * already > len(sample):
        return None
    tails = {name[len(new) :] for name in sample for new in _outer_prefixes(name)}
    stored_under = defaultdict(list)
    for name in stored:
        for old in _outer_prefixes(name):
            if name[len(old) :] in tails:
                stored_under[name[len(old) :]].append(old)
    votes = Counter(
        (old, new)
        for name in sample
        for new in _outer_prefixes(name)
        for old in sorted(stored_under[name[len(new) :]], key=len)[:_MOST_PREFIXES]
        # No prefix may turn a moment into another, or into a weight.
        if field_of(old + name[len(new) :]) == field_of(name)
    )
    fitting = [
        (old, new)
        for (old, new), count in votes.items()
        if count > already
        and 2 * count >= len(sample)
        and without_numbers(old) != without_numbers(new)
        and (not old or all(name.startswith(new) for name in sample))
        and _shapes_agree(stored, model, old, new)
    ]
    fitting.sort(key=lambda pair: (-votes[pair], len("".join(pair))))
    return Wrapper(*fitting[0]) if fitting else None


def _outer_prefixes(name: str) -> list[str]:
    return ["", *(name[: len(prefix) + 1] for prefix in prefixes(name)[:_DEEPEST])]


def _shapes_agree(
    stored: Mapping[str, Shape], model: Mapping[str, Shape], old: str, new: str
) -> bool:
    """Whether `old` for `new` pairs whole layers, and not just a stray `kernel` and `bias`."""
    met = [name for name in model if name.startswith(new) and old + name[len(new) :] in stored]
    same = sum(model[name] == stored[old + name[len(new) :]] for name in met)
    return same > 0 and (not (old and new) or any(prefixes(name[len(new) :]) for name in met))
