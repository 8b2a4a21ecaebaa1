"""Finds an outer prefix, such as `params/`, in which a checkpoint and a model differ."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import NUMBER, prefixes
from paramtree._rules.basic.rules import Rename
from paramtree._suggest import vocabulary
from paramtree._suggest.exact_patterns import escape
from paramtree._suggest.optimizers import find_field

_DEEPEST = 4
_SAMPLE = 256
_MOST_PREFIXES = 16


class Wrapper(NamedTuple):
    """The checkpoint has the prefix `stored` where the model has `model`. One may be empty."""

    stored: str
    model: str
    rival: "Wrapper | None" = None
    """Another stored prefix that holds the same leaves."""

    def rule(self) -> Rename:
        return Rename(f"{escape(self.stored)}(.*)", self.model.replace("\\", r"\\") + r"\1")


def unwrap(stored: Collection[str], wrapper: Wrapper | None) -> dict[str, str]:
    """Maps the names that the wrapper's rule gives to the stored ones.

    A name outside the prefix is left out if a renamed one takes its place, or if such names look
    like another model or its training state, rather than the statistics of this one.
    """
    if wrapper is None:
        return {name: name for name in stored}
    old, new = wrapper.stored, wrapper.model
    outside = {name: name for name in stored if not name.startswith(old)}
    if wrapper.rival or len(outside) >= len(stored) / 2:
        statistics = old.removesuffix("params/") + "batch_stats/"
        outside = {name: name for name in outside if name.startswith(statistics)}
    return outside | {new + name[len(old) :]: name for name in stored if name.startswith(old)}


def find_wrapper(
    stored: Mapping[str, Shape], model: Mapping[str, Shape], *, partial: bool = False
) -> Wrapper | None:
    """Finds the change of prefix under which at least half of the model's names are stored.

    It first ignores the numbers in names, since the layers may be renumbered as well. With
    `partial`, the model may have names outside its prefix.
    """
    if partial:
        return _find(stored, model, partial=True)
    ours, theirs = ({NUMBER.sub("0", n): s for n, s in side.items()} for side in (stored, model))
    found = _find(ours, theirs)
    numbered = found and NUMBER.search(found.stored + found.model + (found.rival or found).stored)
    return found if found and not numbered else _find(stored, model)


def _find(
    stored: Mapping[str, Shape], model: Mapping[str, Shape], partial: bool = False
) -> Wrapper | None:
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
        if _field(old + name[len(new) :]) == _field(name)
    )
    fitting = [
        (old, new)
        for (old, new), count in votes.items()
        if count > already
        and 2 * count >= len(sample)
        and NUMBER.sub("", old) != NUMBER.sub("", new)
        and (partial or not old or all(name.startswith(new) for name in sample))
        and _shapes_agree(stored, model, old, new)
    ]
    if not fitting:
        return None
    fitting.sort(key=lambda p: (-votes[p], "ema" in vocabulary.words(p[0]), len("".join(p))))
    best = fitting[0]
    rivals = [
        Wrapper(old, new)
        for old, new in fitting[1:]
        if old
        and votes[old, new] == votes[best]
        and not (old.startswith(best[0]) and new.endswith(old[len(best[0]) :]))
    ]
    return Wrapper(*best, rivals[0] if rivals else None)


def _field(name: str) -> str | None:
    """What a leaf is to its optimizer. No prefix may turn a moment into another, or a weight."""
    found = find_field(name)
    return found[1] if found else None


def _outer_prefixes(name: str) -> list[str]:
    return ["", *(name[: len(prefix) + 1] for prefix in prefixes(name)[:_DEEPEST])]


def _shapes_agree(
    stored: Mapping[str, Shape], model: Mapping[str, Shape], old: str, new: str
) -> bool:
    """Whether `old` for `new` pairs whole layers, and not just a stray `kernel` and `bias`."""
    met = [name for name in model if name.startswith(new) and old + name[len(new) :] in stored]
    same = sum(model[name] == stored[old + name[len(new) :]] for name in met)
    return same > 0 and (not (old and new) or any(prefixes(name[len(new) :]) for name in met))
