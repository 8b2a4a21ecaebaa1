"""Chooses which stored family is which of the model's, and says when that is only a guess."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from paramtree._alignment.guessing import vocabulary
from paramtree._alignment.guessing.families import Family, Grouping, fuse
from paramtree._alignment.guessing.fits import CONVOLUTION, Fit, crosses_frameworks, fits
from paramtree._core.names import common_start
from paramtree._core.regions import Shape

_MOST_RIVALS = 64
"""Among more families of one size than this, only an equal name is evidence."""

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
        left = groupings[0].families(ours, explode_ours)
        right = groupings[1].families(theirs, explode_theirs)
        for match in _assign(_candidates(fuse(left, right), fuse(right, left), loose)):
            if loose:
                match.doubt = "the two sides differ in their layers or biases"
            elif at and len(match.pairs) == 1 and match.stored.pieces != match.model.pieces:
                match.doubt = match.doubt or "the names differ"
            ours.difference_update(match.names(0))
            theirs.difference_update(match.names(1))
            matches.append(match)
    _doubt_broken_orders(matches)
    _vote(matches, lambda fit: fit.axis, "nothing shows which axis holds the layers")
    _vote(matches, lambda fit: fit.turned, "it is square, and no relative shows its layout")
    _doubt_conventions(matches)
    return matches


def _candidates(left: Sequence[Family], right: Sequence[Family], loose: bool) -> list[Match]:
    def size(family: Family) -> int:
        shapes = family.parts.get("main", next(iter(family.parts.values()))).shapes
        return sum(map(math.prod, shapes[:1] if loose else shapes)) * (len(family.fused) or 1)

    by_size, ours_by_size = defaultdict(list), Counter(map(size, left))
    namesakes = {family.pieces: family for family in right}
    taken = {family.pieces for family in left}
    for family in right:
        if family.pieces not in taken:
            by_size[size(family)].append(family)
    found = []
    for stored in left:
        rivals = by_size[size(stored)]
        if stored.pieces in namesakes:
            rivals = [namesakes[stored.pieces]]
        elif max(len(rivals), ours_by_size[size(stored)]) > _MOST_RIVALS:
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
    if stored.pieces == model.pieces:
        return True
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


def _plausibility(match: Match) -> tuple[object, ...]:
    stored, model = match.stored, match.model
    usual = (None, crosses_frameworks(stored, model))
    unusual = not any(fit.turned in usual for fit in match.options)
    return unusual, -len(stored.words & model.words), stored.order, model.order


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


def _vote(matches: Sequence[Match], choice: Callable[[Fit], object], doubt: str) -> None:
    """Where shapes allow two fits, takes that of the nearest relatives whose shapes allow one."""
    choices = {match: {choice(fit) for fit in match.options} for match in matches}
    voters = [m for m in matches if len(choices[m]) == 1 and None not in choices[m] and not m.doubt]
    for match in matches:
        if len(choices[match]) == 1:
            continue
        repeated = [v for v in voters if len(v.pairs) > 1 and _kinship(v, match) >= 1]
        relatives = [v for v in voters if _kinship(v, match) >= 2] or repeated or voters
        votes = Counter(choice(voter.fit) for voter in relatives)
        if len(votes) != 1:
            match.doubt = match.doubt or doubt
        match.options.sort(key=lambda fit: (-votes[choice(fit)], fit.axis or 0, not fit.turned))
        match.options = [fit for fit in match.options if choice(fit) == choice(match.fit)]


def _kinship(a: Match, b: Match) -> int:
    """0 for strangers, 1 within one stack of blocks, 2 within one of a block's modules."""
    (*ours, our_last), (*theirs, their_last) = a.stored.pieces, b.stored.pieces
    if not ours or ours != theirs:
        return 0
    shared = common_start([our_last, their_last]).lstrip("/.")
    return 1 + ("/" in shared or "." in shared)


def _doubt_conventions(matches: Sequence[Match]) -> None:
    """Marks the layouts that fit by shape, but that a difference of frameworks can still upset."""
    kernels = {m: _kernel_shapes(m) for m in matches if crosses_frameworks(m.stored, m.model)}
    channels = {s[-1] for shapes in kernels.values() for s in shapes if len(s) > 3}
    outputs = {shape[-1] for shapes in kernels.values() for shape in shapes}
    for match in matches:
        said = match.stored.words | match.model.words
        main = match.fit.layouts.get("main")
        inputs = {shape[0] for shape in kernels.get(match, ()) if len(shape) == 2} - outputs
        if "interleaved" in said:
            match.doubt = "such a layer usually interleaves query, key and value by head"
        elif main == CONVOLUTION and said & {"transposed", "up", "upsample"}:
            match.doubt = "a transposed convolution needs transpose_kernel=True, or a flip"
        elif any(n > c and n % c == 0 for n in inputs for c in channels):
            match.doubt = "if its input is a flattened feature map, the channel order differs"
        elif match.fit.turned and match not in kernels:
            match.doubt = match.doubt or "it fits only when transposed"


def _kernel_shapes(match: Match) -> list[Shape]:
    """The layers' shapes as (..., in, out)."""
    torch = match.stored if match.stored.word == "weight" else match.model
    shapes = torch.parts["main"].shapes
    return [shape if match.fit.turned is False else shape[::-1] for shape in shapes]
