"""Chooses which stored family is which of the model's, and says when that is only a guess."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from paramtree._core.regions import Shape
from paramtree._suggest import vocabulary
from paramtree._suggest.candidate_layouts import Fit, crosses_frameworks, fits
from paramtree._suggest.families import Family, Grouping, fuse, is_one_to_one

_MOST_RIVALS = 64
"""Among more families of one size than this, only an equal name is evidence."""
_MOST_FAMILIES = 1000
"""More would take long, and give more rules than anyone would read."""

_PASSES = (  # Whether to explode the stored side, the model's, and whether to pair loosely.
    (False, False, False),
    (True, False, False),
    (False, True, False),
    (False, False, True),
    (True, True, False),
)


@dataclasses.dataclass(eq=False)
class Match:
    stored: Family
    model: Family
    pairs: Sequence[tuple[int, int]]
    options: list[Fit]
    """The first is the one chosen."""
    doubt: str = ""

    @property
    def fit(self) -> Fit:
        return self.options[0]

    @property
    def namesakes(self) -> bool:
        return self.stored.path == self.model.path

    def links(self, role: str) -> list[tuple[list[str], list[str]]]:
        """For each pair of layers, the stored names and the model's."""
        return [(self.stored.names(role, i), self.model.names(role, j)) for i, j in self.pairs]

    def names(self, side: int) -> list[str]:
        links = (link for role in self.fit.layouts for link in self.links(role))
        return list(dict.fromkeys(name for link in links for name in link[side]))


def match_families(
    stored: Mapping[str, Shape], model: Mapping[str, Shape], done: Collection[str]
) -> list[Match]:
    """Pairs the leaves that are not `done`, which still show how the layers are numbered."""
    ours, theirs = set(stored).difference(done), set(model).difference(done)
    if not (ours and theirs):
        return []
    groupings, matches = (Grouping(stored), Grouping(model)), []
    for at, (explode_ours, explode_theirs, loose) in enumerate(_PASSES):
        if not (ours and theirs):
            break
        left = groupings[0].families(ours, explode_ours)
        right = groupings[1].families(theirs, explode_theirs)
        if min(len(left), len(right)) > _MOST_FAMILIES:
            continue
        for match in _assign(_candidates(fuse(left, right), fuse(right, left), loose)):
            if loose:
                match.doubt = "the two sides differ in their layers or biases"
            elif at and len(match.pairs) == 1 and not match.namesakes:
                match.doubt = match.doubt or "the names differ"
            match.doubt = match.doubt or _objection(match)
            ours.difference_update(match.names(0))
            theirs.difference_update(match.names(1))
            matches.append(match)
    _doubt_broken_orders(matches)
    return matches


def _objection(match: Match) -> str:
    """What speaks against a match that has no rival left."""
    stored, model = match.stored, match.model
    if stored.follows != model.follows:
        return "one side's first layer has no number"
    if stored.own_words - model.words and model.own_words - stored.words:
        return "the names differ"
    ours = list(zip(*(stored.numbers[i] for i, _ in match.pairs), strict=True))
    theirs = list(zip(*(model.numbers[j] for _, j in match.pairs), strict=True))
    if len(ours) == len(theirs) > 1 and not all(map(is_one_to_one, ours, theirs)):
        return "the layers are nested differently"
    return ""


def _candidates(left: Sequence[Family], right: Sequence[Family], loose: bool) -> list[Match]:
    def size(family: Family) -> int:
        return family.sizes[not loose]

    by_size: dict[int, list[Family]] = defaultdict(list)
    by_path: dict[object, list[Family]] = defaultdict(list)
    taken, ours_by_size = {family.path for family in left}, Counter(map(size, left))
    for family in right:
        (by_path[family.path] if family.path in taken else by_size[size(family)]).append(family)
    found = []
    for stored in left:
        rivals = by_path[stored.path] or by_size[size(stored)]
        crowd = 0 if by_path[stored.path] else ours_by_size[size(stored)]
        if max(len(rivals), crowd) > _MOST_RIVALS:
            continue
        for model in rivals:
            if vocabulary.contradict(stored.words, model.words):
                continue
            if loose or stored.parts.keys() == model.parts.keys():
                pairs = _pairs(stored, model, loose)
                if pairs and (options := list(fits(stored, model, pairs))):
                    found.append(Match(stored, model, pairs, options))
    return found


def _pairs(stored: Family, model: Family, loose: bool) -> list[tuple[int, int]]:
    ours, theirs = len(stored.numbers), len(model.numbers)
    if ours == theirs:
        return [(at, at) for at in range(ours)]
    if loose:
        places = {numbers: j for j, numbers in enumerate(model.numbers)}
        return [(i, places[n]) for i, n in enumerate(stored.numbers) if n in places]
    if 1 in (ours, theirs):
        return [(at % ours, at % theirs) for at in range(max(ours, theirs))]
    return []


def _assign(candidates: list[Match]) -> list[Match]:
    """First all that the evidence settles, each ruling out its rivals; then the best guesses."""
    rivals: dict[Family, list[Match]] = defaultdict(list)
    for match in candidates:
        rivals[match.stored].append(match)
        rivals[match.model].append(match)
    chosen: list[Match] = []

    def take(match: Match) -> None:
        chosen.append(match)
        for lost in {*rivals[match.stored], *rivals[match.model]}:
            rivals[lost.stored].remove(lost)
            rivals[lost.model].remove(lost)

    count = -1
    while count < len(chosen):
        count = len(chosen)
        for match in candidates:
            if match in rivals[match.stored] and _is_settled(match, rivals):
                take(match)
    contested = {family for family, live in rivals.items() if len(live) > 1}
    for match in sorted(candidates, key=_plausibility):
        if match in rivals[match.stored]:
            alone = contested.isdisjoint([match.stored, match.model])
            match.doubt = "only the shapes agree" if alone else "several layers have this shape"
            take(match)
    return chosen


def _is_settled(match: Match, rivals: Mapping[Family, Sequence[Match]]) -> bool:
    stored, model = match.stored, match.model
    if match.namesakes:
        return len(rivals[stored]) == len(rivals[model]) == 1
    if stored.ranks and model.ranks and "bias" not in stored.parts and _is_unusual(match):
        return False  # An up-projection fits a down-projection if its transpose is left out.
    ours = [rival.stored.words for rival in rivals[model]]
    theirs = [rival.model.words for rival in rivals[stored]]
    spoken = frozenset.union(*ours) & frozenset.union(*theirs)
    key = stored.words & spoken
    if key != model.words & spoken:
        return False
    if any([words & spoken for words in side].count(key) > 1 for side in (ours, theirs)):
        return False
    named = bool(stored.own_words & model.words or model.own_words & stored.words)
    telling = len(ours) == len(theirs) == 1 or bool(key - frozenset.intersection(*ours, *theirs))
    # One layer of the right shape may be chance. A whole stack of them is not.
    return telling and (named or len(match.pairs) > 1)


def _is_unusual(match: Match) -> bool:
    """Whether it fits only against the frameworks' conventions."""
    usual = (None, crosses_frameworks(match.stored, match.model))
    return not any(fit.turned in usual for fit in match.options)


def _plausibility(match: Match) -> tuple[object, ...]:
    stored, model = match.stored, match.model
    return _is_unusual(match), -len(stored.words & model.words), stored.order, model.order


def _doubt_broken_orders(matches: Sequence[Match]) -> None:
    """Numbers such as `w1, w2, w3` and `Dense_0..2` pair in order only if all of them do."""
    groups = defaultdict(list)
    for match in matches:
        if match.stored.ranks and match.model.ranks:
            groups["".join(c for c in "".join(match.stored.pieces) if not c.isdigit())].append(
                match
            )
    for group in groups.values():
        if any(match.stored.ranks.isdisjoint(match.model.ranks) for match in group):
            for match in group:
                match.doubt = match.doubt or "the layers are numbered in different orders"
