"""Finds the stored families that could fill each of the model's, in ever looser passes."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import last_key, natural_key, parent_of, without_numbers
from paramtree._suggest import doubts, vocabulary
from paramtree._suggest.assignment import Modules, assign
from paramtree._suggest.families import Family, Granularity, Grouping, fuse
from paramtree._suggest.layers import part_of, split_suffix
from paramtree._suggest.matches import Match, find_matches

_MOST_RIVALS = 64
"""Among more families of one size than this, only an equal name is evidence."""
_MOST_FAMILIES = 1000
"""More would take long, and give more rules than anyone would read."""
_MOST_PAIRS = 64
"""So many layers of a family show whether it is in order."""
_RARE = frozenset({"transposed", "depthwise"})


class _Pass(NamedTuple):
    """One attempt at the leaves that are left."""

    stored: Granularity = "repeats"
    model: Granularity = "repeats"
    named_fusions: bool = True
    """Whether an array holds several layers only if its name says so."""
    rare: bool = False
    """Whether a convolution may be a transposed or depthwise one though no name says so."""
    loose: bool = False
    """Whether families may match though one has a bias that the other lacks."""


_PASSES = (
    _Pass(),
    _Pass(stored="unrolled"),
    _Pass(model="unrolled"),
    _Pass("kinds", "kinds"),
    _Pass(named_fusions=False),
    _Pass(rare=True),
    _Pass(loose=True),
    _Pass("layers", "layers"),
    _Pass("layers", "layers", rare=True),
    _Pass("layers", "layers", loose=True),
)


def match_families(
    stored: Mapping[str, Shape], model: Mapping[str, Shape], *, done: Collection[str]
) -> list[Match]:
    """Matches the two sides' leaves, family by family, from the strictest pass to the loosest.

    The leaves in `done` need no match, but still show how the layers are numbered.
    """
    ours, theirs = set(stored).difference(done), set(model).difference(done)
    if not (ours and theirs):
        return []
    stored_grouping, model_grouping, matches = Grouping(stored), Grouping(model), []
    modules = Modules(
        name
        for name, _, leaves in model_grouping.layers
        if any(before + name + after in done for before, after in leaves.values())
    )
    for attempt in _PASSES:
        left = stored_grouping.families(ours, attempt.stored)
        right = model_grouping.families(theirs, attempt.model)
        if not 0 < min(len(left), len(right)) <= _MOST_FAMILIES:
            continue
        if attempt.rare:
            right = [dataclasses.replace(x, implied=_RARE) for x in right if len(x.shapes[0]) > 2]
        named = attempt.named_fusions
        left, right = fuse(left, right, named=named), fuse(right, left, named=named)
        found = list(_candidates(left, right, loose=attempt.loose))
        trust, alone = attempt == _Pass(), attempt.stored == attempt.model
        for match in assign(found, modules, left + right, trust_ranks=trust, guess_alone=alone):
            if attempt.loose:
                match.doubt(doubts.CONTENTS_DIFFER)
            elif attempt.rare and not match.same_name:
                match.doubt(doubts.RARE_CONVOLUTION)
            _doubt_names(match)
            read, filled = match.names()
            ours -= read
            theirs -= filled
            matches.append(match)
    for match in _namesakes(stored_grouping, ours, model_grouping, theirs):
        theirs -= match.names()[1]
        matches.append(match)
    _doubt_broken_orders(matches)
    _doubt_possible_parts(matches)
    # A layer that nothing else could fill is right, unless others of its sort have found nothing.
    is_nearly_full = 10 * len(theirs) <= len(model) + 20 and 2 * len(theirs) < len(model)
    empty = {family.sort for family in model_grouping.families(theirs, "repeats")}
    for match in matches:
        is_open = not is_nearly_full or match.has_lookalike or match.model.sort in empty
        if match.by_shape and is_open and not match.doubts:
            match.doubt(doubts.SHAPES_ONLY)
    return matches


def _candidates(left: Sequence[Family], right: Sequence[Family], *, loose: bool) -> Iterator[Match]:
    """Pairs each stored family with all of the model's that it fits and does not contradict.

    A name that both sides have pairs only with itself, and optimizer state only with its like.
    """

    def size(family: Family) -> object:
        return family.quantity, family.size

    def path(family: Family) -> object:
        return family.quantity, family.path

    by_size: dict[object, list[Family]] = defaultdict(list)
    by_path: dict[object, list[Family]] = defaultdict(list)
    taken, stored_sizes = set(map(path, left)), Counter(map(size, left))
    for family in right:
        if path(family) in taken:
            by_path[path(family)].append(family)
        else:
            by_size[size(family)].append(family)
    for stored in left:
        rivals = by_path[path(stored)] or by_size[size(stored)]
        crowd = 0 if by_path[path(stored)] else stored_sizes[size(stored)]
        if max(len(rivals), crowd) <= _MOST_RIVALS:
            for model in rivals:
                if not vocabulary.contradict(stored.words, model.words):
                    yield from find_matches(stored, model, loose=loose)


def _namesakes(stored: Grouping, ours: set[str], model: Grouping, theirs: set[str]) -> list[Match]:
    """Pairs the biases and statistics whose names are the same, but for punctuation and a prefix.

    Their layers did not match, as when the model has a head's bias and ties its weight.
    """
    left, right = (
        side.families([x for x in names if part_of(split_suffix(x)[1]) != "main"], "layers")
        for side, names in ((stored, ours), (model, theirs))
    )
    found = []
    for match in _candidates(left, right, loose=False):
        shorter, longer = sorted((match.stored.path[0], match.model.path[0]), key=len)
        if longer[-len(shorter) :] == shorter != ():
            found.append(match)
    counts = Counter(family for match in found for family in (match.stored, match.model))
    return [match for match in found if counts[match.stored] == counts[match.model] == 1]


def _doubt_names(match: Match) -> None:
    """Notes what the names say against a match, even if it has no rival."""
    stored, model = match.stored, match.model
    is_named = stored.own_words & model.own_words and not (stored.by_sizes or model.by_sizes)
    if (stored.fused or model.fused) and not is_named:
        match.doubt(doubts.FUSED_ORDER, model if stored.fused else stored)
    ours = vocabulary.unexplained(stored.own_words, model.words)
    theirs = vocabulary.unexplained(model.own_words, stored.words)
    if ours and theirs and not (match.by_order or match.doubts):
        match.doubt(doubts.NAMES_DIFFER)
    if not match.fit.stack and len(stored.pieces) == len(model.pieces) > 2:
        for at in range(len(stored.numbers[0])):
            links = {(stored.numbers[i][at], model.numbers[j][at]) for i, j in match.pairs}
            if any(len(set(side)) < len(links) for side in zip(*links, strict=True)):
                match.doubt(doubts.NESTING_DIFFERS)


def _doubt_possible_parts(matches: Sequence[Match]) -> None:
    """Doubts the unnamed layers that could be parts of a fused one, like those taken for it."""
    sides = [(match, side) for match in matches for side in (match.stored, match.model)]
    parts = {
        (parent_of(x.label), x.shapes) for _, side in sides if side.by_sizes for x in side.fused
    }
    for match, side in sides:
        if not side.own_words and (parent_of(side.label), side.shapes) in parts:
            match.doubt(doubts.SEVERAL_PLACES)


def _doubt_broken_orders(matches: Sequence[Match]) -> None:
    """Doubts the layers that were paired by their numbers, where shapes show that those mislead.

    Linen numbers layers as they are made. A shortcut that comes first makes `Conv_1` of `Conv_0` in
    some blocks. The shapes of the convolutions show that, but not those of the norms beside them.
    """
    layers = {
        match: [
            (match.stored.layers[i], match.model.layers[j])
            for i, j in match.pairs[: 1 if match.fit.stack else _MOST_PAIRS]
        ]
        for match in matches
        if (match.stored.ranks or match.model.ranks) and not match.same_name
    }
    pairs = [pair for found in layers.values() for pair in found]
    ours, theirs = set(_irregular(pairs)), set(_irregular([pair[::-1] for pair in pairs]))
    for match, found in layers.items():
        stored, model = (without_numbers(parent_of(layer)) for layer in found[0])
        if (stored in ours or model in theirs) and not match.doubts:
            match.doubt(doubts.ORDERS_DIFFER)


def _irregular(pairs: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Yields the sorts of module, on the first side, whose numbers follow no order of the other's.

    In one, `w1, w2, w3` go to `Dense_0, Dense_2, Dense_1`, or `Conv_0` is not always one layer.
    """
    siblings, partners = defaultdict(list), defaultdict(set)
    for ours, theirs in sorted(pairs, key=lambda pair: natural_key(pair[0])):
        module = parent_of(ours)
        siblings[module, without_numbers(ours), without_numbers(theirs)].append(natural_key(theirs))
        if last_key(ours)[-1:].isdigit() and module != without_numbers(module):
            partners[without_numbers(module), last_key(ours)].add(without_numbers(theirs))
    yield from (
        without_numbers(key[0]) for key, others in siblings.items() if others != sorted(others)
    )
    yield from (module for (module, _), others in partners.items() if len(others) > 1)
