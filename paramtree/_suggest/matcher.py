"""Finds the stored families that could fill each of the model's, in ever looser passes."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._suggest import vocabulary
from paramtree._suggest.assignment import assign
from paramtree._suggest.candidate_layouts import find_fits
from paramtree._suggest.candidates import Candidate
from paramtree._suggest.doubts import Reason
from paramtree._suggest.families import Family, Granularity, Grouping, is_one_to_one
from paramtree._suggest.fusions import fuse
from paramtree._suggest.modules import Modules
from paramtree._suggest.orders import doubt_broken_orders
from paramtree._suggest.stacks import pair_layers

_MOST_RIVALS = 64
"""Among more families of one size than this, only an equal name is evidence."""
_MOST_FAMILIES = 1000
"""More would take long, and give more rules than anyone would read."""
_RARE = frozenset({"transposed", "depthwise"})


class _Pass(NamedTuple):
    """One attempt at the leaves that are left."""

    stored: Granularity = "repeats"
    model: Granularity = "repeats"
    named_fusions: bool = True
    """Whether an array holds several layers only if its name says so."""
    implied: frozenset[str] = frozenset()
    """Words that the model's layers are supposed to deserve, which allow rarer layouts."""
    loose: bool = False
    """Whether families may match though one has more layers, or a bias that the other lacks."""


_PASSES = (
    _Pass(),
    _Pass(stored="unrolled"),
    _Pass(model="unrolled"),
    _Pass("kinds", "kinds"),
    _Pass(named_fusions=False),
    _Pass(implied=_RARE),
    _Pass(loose=True),
    _Pass("unrolled", "unrolled"),
    _Pass("layers", "layers"),
    _Pass("layers", "layers", implied=_RARE),
    _Pass("layers", "layers", loose=True),
)


def match_families(
    stored: Mapping[str, Shape],
    model: Mapping[str, Shape],
    *,
    done: Collection[str] = (),
    transposed: Collection[str] = (),
) -> list[Candidate]:
    """Matches the two sides' leaves, family by family, from the strictest pass to the loosest.

    The leaves in `done` need no match, but still show how the layers are numbered. The model's
    leaves in `transposed` are known to be those of transposed convolutions.
    """
    ours, theirs = set(stored).difference(done), set(model).difference(done)
    if not (ours and theirs):
        return []
    stored_grouping, model_grouping, matches = Grouping(stored), Grouping(model), []
    modules = Modules(
        name
        for name, _, leaves in (model_grouping.layers if done else ())
        if any(before + name + after in done for before, after in leaves.values())
    )
    for attempt in _PASSES:
        if not (ours and theirs):
            break
        left = stored_grouping.families(ours, attempt.stored)
        right = model_grouping.families(theirs, attempt.model)
        if min(len(left), len(right)) > _MOST_FAMILIES:
            continue
        right = [_with_words(family, attempt.implied, transposed) for family in right]
        named = attempt.named_fusions
        left, right = fuse(left, right, named=named), fuse(right, left, named=named)
        found = _candidates(left, right, loose=attempt.loose)
        trust, alone = attempt == _Pass(), attempt.stored == attempt.model
        for match in assign(found, modules, left + right, trust_ranks=trust, guess_alone=alone):
            if attempt.loose:
                match.doubt = Reason.CONTENTS_DIFFER
            elif attempt.implied and not match.same_name:
                match.doubt = match.doubt or Reason.RARE_CONVOLUTION
            elif match.doubt in (None, Reason.SHAPES_ONLY):
                match.doubt = _objection(match) or match.doubt
            ours.difference_update(match.stored_names())
            theirs.difference_update(match.model_names())
            matches.append(match)
    doubt_broken_orders(matches)
    # A layer that nothing else could fill is right, unless others of its sort have found nothing.
    if 10 * len(theirs) <= len(model) + 20 and 2 * len(theirs) < len(model):
        empty = {family.sort for family in model_grouping.families(theirs)}
        for match in matches:
            alone = not match.has_twin and match.model.sort not in empty
            if match.doubt == Reason.SHAPES_ONLY and alone:
                match.doubt = None
    return matches


def _with_words(family: Family, implied: frozenset[str], transposed: Collection[str]) -> Family:
    """Adds the words that a family of convolutions is supposed or known to deserve."""
    if transposed and any(name in transposed for name in family.all_names(family.parts, [-1])):
        implied |= {"transposed"}
    is_convolution = implied and len(family.shapes[0]) > 2
    return dataclasses.replace(family, implied=implied) if is_convolution else family


def _objection(match: Candidate) -> Reason | None:
    """What speaks against a match even if it has no rival."""
    stored, model = match.stored, match.model
    for parts, whole in ((stored, model), (model, stored)):
        if parts.fused and not parts.own_words & whole.own_words:
            match.rivals = [whole]
            return Reason.FUSED_ORDER
    unexplained = (
        vocabulary.unexplained(stored.own_words, model.words),
        vocabulary.unexplained(model.own_words, stored.words),
    )
    if all(unexplained) and not match.by_order:
        return Reason.NAMES_DIFFER
    if match.fit.stack_axis is None and len(stored.pieces) == len(model.pieces) > 2:
        ours = zip(*(stored.numbers[i] for i, _ in match.pairs), strict=True)
        theirs = zip(*(model.numbers[j] for _, j in match.pairs), strict=True)
        if not all(map(is_one_to_one, ours, theirs)):
            return Reason.NESTING_DIFFERS
    return None


def _candidates(left: Sequence[Family], right: Sequence[Family], *, loose: bool) -> list[Candidate]:
    """Pairs each stored family with all of the model's that it fits and does not contradict.

    A name that both sides have pairs only with itself, and optimizer state only with its like.
    """

    def size(family: Family) -> object:
        first = (len(family.fused) or 1) * math.prod(family.shapes[0])
        return family.quantity, first if loose else family.size

    def path(family: Family) -> object:
        return family.quantity, family.path

    by_size: dict[object, list[Family]] = defaultdict(list)
    by_path: dict[object, list[Family]] = defaultdict(list)
    taken, stored_sizes = set(map(path, left)), Counter(map(size, left))
    for family in right:
        (by_path[path(family)] if path(family) in taken else by_size[size(family)]).append(family)
    found = []
    for stored in left:
        rivals = by_path[path(stored)] or by_size[size(stored)]
        crowd = 0 if by_path[path(stored)] else stored_sizes[size(stored)]
        if max(len(rivals), crowd) > _MOST_RIVALS:
            continue
        for model in rivals:
            if vocabulary.contradict(stored.words, model.words):
                continue
            if loose or stored.parts.keys() == model.parts.keys():
                for pairs in pair_layers(stored, model, loose=loose):
                    if fits := list(find_fits(stored, model, pairs)):
                        found.append(Candidate(stored, model, pairs, fits[0], fits))
    return found
