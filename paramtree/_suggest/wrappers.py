"""Finds an outer prefix, such as `params/`, that keeps two trees from meeting."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from paramtree._core.names import NUMBER, prefixes, quoted
from paramtree._core.regions import Shape
from paramtree._core.roles import OPTIMIZER_STATE
from paramtree._suggest import vocabulary

_DEEPEST = 4
_SAMPLE = 256
_MOST_HOMES = 16


class Wrapper(NamedTuple):
    stored: str
    model: str
    rival: str | None
    """Another stored prefix that holds the same leaves."""

    @property
    def doubt(self) -> str:
        if self.rival:
            return f"{quoted([self.rival])} holds the same leaves"
        if OPTIMIZER_STATE.search(self.stored) and not re.search("target|params", self.stored):
            return f"{quoted([self.stored])} looks like optimizer state"
        if vocabulary.contradict(vocabulary.words(self.stored), vocabulary.words(self.model)):
            return f"{quoted([self.stored])} sounds like another part than {quoted([self.model])}"
        return ""


def find_wrapper(stored: Mapping[str, Shape], model: Mapping[str, Shape]) -> Wrapper | None:
    """Looks past the numbers first, since the layers may be renumbered as well."""
    ours, theirs = ({NUMBER.sub("0", n): s for n, s in side.items()} for side in (stored, model))
    found = _find(ours, theirs)
    return found if found and not NUMBER.search("".join(map(str, found))) else _find(stored, model)


def _find(stored: Mapping[str, Shape], model: Mapping[str, Shape]) -> Wrapper | None:
    sample = list(model)[:: max(1, len(model) // _SAMPLE)]
    already = sum(name in stored for name in sample)
    if 2 * already > len(sample):
        return None
    tails = {name[len(cut) :] for name in sample for cut in _cuts(name)}
    homes = defaultdict(list)
    for name in stored:
        for cut in _cuts(name):
            if name[len(cut) :] in tails:
                homes[name[len(cut) :]].append(cut)
    votes = Counter(
        (home, cut)
        for name in sample
        for cut in _cuts(name)
        for home in sorted(homes[name[len(cut) :]], key=len)[:_MOST_HOMES]
    )
    fitting = [
        (home, cut)
        for (home, cut), count in votes.items()
        if count > already
        and 2 * count >= len(sample)
        and NUMBER.sub("", home) != NUMBER.sub("", cut)
        and (not home or all(name.startswith(cut) for name in sample))
        and _shapes_agree(stored, model, home, cut)
    ]
    if not fitting:
        return None
    fitting.sort(key=lambda p: (-votes[p], _is_copy(p[0]), len("".join(p))))
    best = fitting[0]
    rivals = [
        home
        for home, cut in fitting[1:]
        if votes[home, cut] == votes[best]
        and not OPTIMIZER_STATE.search(home)
        and not (home.startswith(best[0]) and cut.endswith(home[len(best[0]) :]))
    ]
    return Wrapper(*best, rivals[0] if rivals else None)


def _is_copy(prefix: str) -> tuple[bool, bool]:
    return bool(OPTIMIZER_STATE.search(prefix)), "ema" in vocabulary.words(prefix)


def _cuts(name: str) -> list[str]:
    return ["", *(name[: len(prefix) + 1] for prefix in prefixes(name)[:_DEEPEST])]


def _shapes_agree(
    stored: Mapping[str, Shape], model: Mapping[str, Shape], home: str, cut: str
) -> bool:
    """Whether a prefix brings whole layers together, and not just a stray `kernel` and `bias`."""
    met = [name for name in model if name.startswith(cut) and home + name[len(cut) :] in stored]
    same = sum(model[name] == stored[home + name[len(cut) :]] for name in met)
    return same > 0 and (not (home and cut) or any(prefixes(name[len(cut) :]) for name in met))
