"""Chooses the stored family for each of the model's, and notes when that is only a guess."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.regions import Shape
from paramtree._suggest import vocabulary
from paramtree._suggest.candidate_layouts import Fit, crosses_frameworks, find_fits
from paramtree._suggest.doubts import Reason
from paramtree._suggest.families import Family, Grouping, fuse_qkv, is_one_to_one
from paramtree._suggest.matches import Match

_MOST_RIVALS = 64
"""Among more families of one size than this, only an equal name is evidence."""
_MOST_FAMILIES = 1000
"""More would take long, and give more rules than anyone would read."""


class _Pass(NamedTuple):
    """One attempt at the leaves that are left. `Grouping.families` explains unrolling."""

    unroll_stored: bool = False
    unroll_model: bool = False
    loose: bool = False
    """Whether families may match though one has more layers, or a bias that the other lacks."""


_PASSES = (
    _Pass(),
    _Pass(unroll_stored=True),
    _Pass(unroll_model=True),
    _Pass(loose=True),
    _Pass(unroll_stored=True, unroll_model=True),
)


@dataclasses.dataclass(eq=False)
class Candidate(Match):
    """A match with what the search knows about it."""

    fits: list[Fit]
    """The layouts that are not yet ruled out."""
    options: Sequence[Match] = ()
    """Every stored family and layout that fits the model's family, this one among them."""
    doubt: Reason | None = None

    def narrow(self, fits: list[Fit]) -> None:
        """Rules out all layouts but these, and chooses the first."""
        self.fits, self.fit = fits, fits[0]

    def alternatives(self) -> list[Match]:
        return [m for m in self.options if (m.stored, m.fit) != (self.stored, self.fit)]


def match_families(
    stored: Mapping[str, Shape], model: Mapping[str, Shape], *, done: Collection[str] = ()
) -> list[Candidate]:
    """Matches the two sides' leaves, family by family, from the strictest pass to the loosest.

    The leaves in `done` need no match, but still show how the layers are numbered.
    """
    ours, theirs = set(stored).difference(done), set(model).difference(done)
    if not (ours and theirs):
        return []
    stored_grouping, model_grouping, matches = Grouping(stored), Grouping(model), []
    for attempt in _PASSES:
        if not (ours and theirs):
            break
        left = stored_grouping.families(ours, unroll=attempt.unroll_stored)
        right = model_grouping.families(theirs, unroll=attempt.unroll_model)
        if min(len(left), len(right)) > _MOST_FAMILIES:
            continue
        found = _candidates(fuse_qkv(left, right), fuse_qkv(right, left), loose=attempt.loose)
        for match in _assign(found):
            if attempt.loose:
                match.doubt = Reason.CONTENTS_DIFFER
            elif attempt != _Pass() and len(match.pairs) == 1 and not match.same_name:
                match.doubt = match.doubt or Reason.NAMES_DIFFER
            match.doubt = match.doubt or _objection(match)
            ours.difference_update(match.stored_names())
            theirs.difference_update(match.model_names())
            matches.append(match)
    _doubt_broken_orders(matches)
    return matches


def _objection(match: Match) -> Reason | None:
    """What speaks against a match even if it has no rival."""
    stored, model = match.stored, match.model
    if stored.first_unnumbered != model.first_unnumbered:
        return Reason.FIRST_UNNUMBERED
    if stored.own_words - model.words and model.own_words - stored.words:
        return Reason.NAMES_DIFFER
    ours = list(zip(*(stored.numbers[i] for i, _ in match.pairs), strict=True))
    theirs = list(zip(*(model.numbers[j] for _, j in match.pairs), strict=True))
    if len(ours) == len(theirs) > 1 and not all(map(is_one_to_one, ours, theirs)):
        return Reason.NESTING_DIFFERS
    return None


def _candidates(left: Sequence[Family], right: Sequence[Family], *, loose: bool) -> list[Candidate]:
    """Pairs each stored family with all of the model's that it fits and does not contradict.

    A name that both sides have pairs only with itself.
    """

    def size(family: Family) -> int:
        return family.sizes[0] if loose else sum(family.sizes)

    by_size: dict[int, list[Family]] = defaultdict(list)
    by_path: dict[object, list[Family]] = defaultdict(list)
    taken, stored_sizes = {family.path for family in left}, Counter(map(size, left))
    for family in right:
        (by_path[family.path] if family.path in taken else by_size[size(family)]).append(family)
    found = []
    for stored in left:
        rivals = by_path[stored.path] or by_size[size(stored)]
        crowd = 0 if by_path[stored.path] else stored_sizes[size(stored)]
        if max(len(rivals), crowd) > _MOST_RIVALS:
            continue
        for model in rivals:
            if vocabulary.contradict(stored.words, model.words):
                continue
            if loose or stored.parts.keys() == model.parts.keys():
                pairs = _pair_layers(stored, model, loose=loose)
                if pairs and (fits := list(find_fits(stored, model, pairs))):
                    found.append(Candidate(stored, model, pairs, fits[0], fits))
    return found


def _pair_layers(stored: Family, model: Family, *, loose: bool) -> list[tuple[int, int]]:
    """Pairs layers in order if there are as many; else by number, or each with a single stack."""
    ours, theirs = len(stored.numbers), len(model.numbers)
    if ours == theirs:
        return [(at, at) for at in range(ours)]
    if loose:
        indices = {numbers: j for j, numbers in enumerate(model.numbers)}
        return [(i, indices[n]) for i, n in enumerate(stored.numbers) if n in indices]
    if 1 in (ours, theirs):
        return [(at % ours, at % theirs) for at in range(max(ours, theirs))]
    return []


def _assign(candidates: list[Candidate]) -> list[Candidate]:
    """Chooses at most one candidate for each family: first the certain ones, then the likeliest.

    Each choice rules out its rivals, which may make another certain.
    """
    rivals: dict[Family, list[Candidate]] = defaultdict(list)
    options: dict[Family, list[Match]] = defaultdict(list)
    for match in candidates:
        rivals[match.stored].append(match)
        rivals[match.model].append(match)
        match.options = options[match.model]
        options[match.model] += (
            Match(match.stored, match.model, match.pairs, f) for f in match.fits
        )
    chosen: list[Candidate] = []

    def take(match: Candidate) -> None:
        chosen.append(match)
        for lost in {*rivals[match.stored], *rivals[match.model]}:
            rivals[lost.stored].remove(lost)
            rivals[lost.model].remove(lost)

    count = -1
    while count < len(chosen):
        count = len(chosen)
        for match in candidates:
            if match in rivals[match.stored] and _is_certain(match, rivals):
                take(match)
    contested = {family for family, live in rivals.items() if len(live) > 1}
    for match in sorted(candidates, key=_likeliest_first):
        if match in rivals[match.stored]:
            alone = contested.isdisjoint([match.stored, match.model])
            match.doubt = Reason.SHAPES_ONLY if alone else Reason.SEVERAL_LAYERS
            take(match)
    return chosen


def _is_certain(match: Candidate, rivals: Mapping[Family, Sequence[Match]]) -> bool:
    """Whether the words in the names single out this candidate among its rivals."""
    stored, model = match.stored, match.model
    if match.same_name:
        return len(rivals[stored]) == len(rivals[model]) == 1
    if stored.ranks and model.ranks and "bias" not in stored.parts and _is_unusual(match):
        return False  # An up-projection fits a down-projection if its transpose is left out.
    ours = [rival.stored.words for rival in rivals[model]]
    theirs = [rival.model.words for rival in rivals[stored]]
    shared = frozenset.union(*ours) & frozenset.union(*theirs)
    key = stored.words & shared
    if key != model.words & shared:
        return False
    if any([words & shared for words in side].count(key) > 1 for side in (ours, theirs)):
        return False
    named = bool(stored.own_words & model.words or model.own_words & stored.words)
    distinct = len(ours) == len(theirs) == 1 or bool(key - frozenset.intersection(*ours, *theirs))
    # One layer of the right shape may be chance. A whole stack of them is not.
    return distinct and (named or len(match.pairs) > 1)


def _is_unusual(match: Candidate) -> bool:
    """Whether it fits only with a transpose, or without one, against the frameworks' custom."""
    usual = (None, crosses_frameworks(match.stored, match.model))
    return not any(fit.transposed in usual for fit in match.fits)


def _likeliest_first(match: Candidate) -> tuple[object, ...]:
    stored, model = match.stored, match.model
    return _is_unusual(match), -len(stored.words & model.words), stored.order, model.order


def _doubt_broken_orders(matches: Sequence[Candidate]) -> None:
    """Doubts all of `w1, w2, w3` against `Dense_0..2` if any one of them pairs out of order."""
    groups = defaultdict(list)
    for match in matches:
        if match.stored.ranks and match.model.ranks:
            groups[re.sub(r"\d", "", "".join(match.stored.pieces))].append(match)
    for group in groups.values():
        if any(match.stored.ranks.isdisjoint(match.model.ranks) for match in group):
            for match in group:
                match.doubt = match.doubt or Reason.ORDERS_DIFFER
