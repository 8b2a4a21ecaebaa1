"""Decides how the stored leaves fill each leaf of the model, as a recipe, and notes each guess."""

import dataclasses
import functools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.layouts import Layout
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.leaves.roles import rng_names
from paramtree._core.names.names import natural_order, quoted
from paramtree._rules.alignment import Alignment, align
from paramtree._rules.writing.recipes import Recipe, Source, Stored, stored_in
from paramtree._suggest import doubts, vocabulary
from paramtree._suggest.arrangements import crosses_frameworks, plain_layouts
from paramtree._suggest.copies import find_copies
from paramtree._suggest.depths import Depths, find_depths, renumbered
from paramtree._suggest.doubts import Doubt
from paramtree._suggest.layers import find_field, quantities, shapes_of, state_kind
from paramtree._suggest.layout_choice import MAIN_LEAF_ONLY, choose_layouts
from paramtree._suggest.losses import lost_siblings
from paramtree._suggest.matcher import match_families
from paramtree._suggest.matches import Match
from paramtree._suggest.preparations import Prepared, join_recurrent_cells, prepare
from paramtree._suggest.resizes import Resizing, find_resizes, remove_class_tokens
from paramtree._suggest.wrappers import Wrapper, find_wrapper, second_sets, unwrap

_TEMPLATE_SYNTAX = re.compile(r"[{},\n]")


@dataclasses.dataclass(frozen=True)
class Draft:
    """The choices that fill a model's leaves. Its names are without Flax's boxes."""

    alignment: Alignment
    prepared: Prepared
    model: Mapping[str, Leaf]
    spare: Collection[str]
    """Further stored names, which no rule may drop."""
    recipes: Mapping[str, Recipe] = dataclasses.field(default_factory=dict)
    """For each leaf that is filled, how it is made of the `prepared` ones."""
    resizes: Mapping[str, Resizing] = dataclasses.field(default_factory=dict)
    """For the leaves whose recipe gives another shape."""
    doubts: Mapping[str, Sequence[Doubt]] = dataclasses.field(default_factory=dict)
    causes: Sequence[str] = ()
    wrapper: Wrapper | None = None

    @functools.cached_property
    def unused(self) -> set[str]:
        """The prepared leaves that no recipe reads."""
        used = {name for recipe in self.recipes.values() for name in recipe.stored}
        return self.prepared.entries.keys() - used


def draft_whole(checkpoint: Checkpoint, target: Checkpoint, settings: set[str]) -> Draft:
    """Drafts all of a model but its RNG state, and those of its `settings` that are not stored."""
    alignment = align(checkpoint, target, ())
    given = alignment.made
    excused = rng_names(alignment.wanted, alignment.bare) | (settings - given.keys())
    spare = rng_names(given, alignment.bare)
    stored, model = _without(given, spare), _without(alignment.wanted, excused)
    return draft_part(alignment, stored, model, spare, checkpoint.origin.metadata)


def draft_part(
    alignment: Alignment,
    stored: Mapping[str, Leaf],
    model: Mapping[str, Leaf],
    spare: Collection[str],
    metadata: Mapping[str, Any],
) -> Draft:
    """Drafts part of an alignment, to fill the leaves in `model` from those in `stored`.

    `spare` has other stored names, which no rule may drop. `metadata` is the checkpoint's.
    """
    bare = alignment.bare
    stored, model = ({bare[name]: x for name, x in side.items()} for side in (stored, model))
    spare = [bare[name] for name in spare]
    empty = Draft(alignment, prepare(stored, model, spare, metadata), model, spare)
    ours, theirs = shapes_of(empty.prepared.leaves), shapes_of(model)
    seconds = tuple(natural_order(second_sets(ours, theirs)))
    ours = {name: shape for name, shape in ours.items() if not name.startswith(seconds)}
    draft = _Choices(empty, ours, Depths(), seconds).draft()
    if not draft.doubts and draft.unused.isdisjoint(ours):
        return draft

    def cost(option: Draft) -> tuple[int, int]:
        lost = sum(math.prod(ours[name]) for name in option.unused if name in ours)
        return lost, len(option.doubts)

    depths = find_depths(ours, theirs)
    if not depths.doubts:
        return draft
    return min(_Choices(empty, ours, depths, seconds).draft(), draft, key=cost)


class _Choices:
    """One attempt to fill the model's leaves."""

    def __init__(
        self, empty: Draft, stored: Mapping[str, Shape], depths: Depths, seconds: Sequence[str]
    ) -> None:
        self._empty, self._depths, self._seconds = empty, depths, seconds
        theirs = _without(shapes_of(empty.model), depths.new) | shapes_of(depths.resizes)
        sources = depths.shortened({name: Stored(name, shape) for name, shape in stored.items()})
        join_recurrent_cells(sources, theirs)
        self._grids = remove_class_tokens(sources, theirs)
        self._wrapper = find_wrapper(shapes_of(sources), theirs)
        self._sources = {new: sources[old] for new, old in unwrap(sources, self._wrapper).items()}
        """What is matched, under the names that it has once the outer prefix is the model's."""
        self._ours, self._theirs = shapes_of(self._sources), theirs
        self._recipes: dict[str, Recipe] = {}
        self._doubts: dict[str, list[Doubt]] = defaultdict(list)

    def draft(self) -> Draft:
        ours, theirs = self._ours, self._theirs
        shifted, uneven = renumbered(ours, theirs)
        our_state, their_state = quantities(ours), quantities(theirs)
        namesakes = ours.keys() & theirs.keys() - shifted
        namesakes = {name for name in namesakes if our_state.get(name) == their_state.get(name)}
        done = {name for name in namesakes if ours[name] == theirs[name]}
        resizes = self._depths.resizes | find_resizes(_without(ours, done), _without(theirs, done))
        theirs |= shapes_of(resizes)
        same, matches = _match(ours, theirs, {x for x in namesakes if ours[x] == theirs[x]})
        for name in theirs:
            if name in same:
                self._recipes[name] = Recipe((self._sources[name],), Layout.reshaping(ours[name]))
        self._doubt(same & uneven - our_state.keys(), doubts.NUMBERS_DIFFER)
        for match in sorted(matches, key=lambda match: match.model.order):
            self._take(match, self._sources)
        self._take_copies()
        if 2 * len(self._recipes) < len(theirs):
            for match in matches:
                if not (match.same_name or match.doubts):
                    self._doubt(match.names()[1], doubts.MOSTLY_UNMATCHED)
        draft = dataclasses.replace(
            self._empty,
            recipes=self._recipes,
            resizes=resizes,
            causes=list(dict.fromkeys(_causes(self._wrapper, matches))),
            wrapper=self._wrapper,
        )
        self._doubt_the_whole(draft)
        found = {name: self._doubts[name] for name in self._recipes if name in self._doubts}
        return dataclasses.replace(draft, doubts=found)

    def _doubt(self, names: Iterable[str], doubt: Doubt) -> None:
        for name in names:
            if doubt not in self._doubts[name]:
                self._doubts[name].append(doubt)

    def _take(self, match: Match, sources: Mapping[str, Source]) -> None:
        for role in match.fit.ways:
            recipes = match.recipes(sources, role)
            self._recipes |= recipes
            for doubt in match.doubts:
                if role == "main" or doubt not in MAIN_LEAF_ONLY:
                    self._doubt(recipes, doubt)

    def _take_copies(self) -> None:
        """Fills what it can of the rest, if need be with stored leaves that are read twice."""
        empty = _writable(_without(self._theirs, self._recipes))
        if not empty:
            return
        stored = _writable(self._ours)
        # A safetensors file may record, in its metadata, other names that a leaf had.
        entries = self._empty.prepared.entries
        aliases = {
            alias: Stored(name, entries[name].leaf.shape)
            for alias, name in self._empty.prepared.metadata.items()
            if isinstance(name, str) and name in entries and alias not in entries
        }
        for match in _match(shapes_of(aliases), empty, set())[1]:
            self._take(match, aliases)
        read = {name for recipe in self._recipes.values() for name in recipe.stored}
        unused = [name for name in stored if read.isdisjoint(stored_in(self._sources[name]))]
        for old, new, doubt in find_copies(stored, _without(empty, self._recipes), unused):
            layouts = list(plain_layouts(stored[old], empty[new], is_matrix=len(stored[old]) == 2))
            if layouts and new not in self._recipes:
                self._recipes[new] = Recipe((self._sources[old],), layouts[0][1])
                self._doubt([new], doubt)

    def _doubt_the_whole(self, draft: Draft) -> None:
        """Adds the doubts about the part of the checkpoint, its depth, and single stored leaves."""
        seconds, stored = self._seconds, shapes_of(draft.prepared.leaves)
        if draft.unused and not seconds:  # A model that has grown may seem to have room for both.
            seconds = second_sets(stored, _without(stored, draft.unused))
        if seconds:
            self._doubt(draft.recipes, doubts.SECOND_SET.about(quoted(seconds, 1)))
        if draft.wrapper and vocabulary.contradict(*map(vocabulary.words, draft.wrapper)):
            parts = (quoted([prefix]) for prefix in draft.wrapper)
            self._doubt(draft.recipes, doubts.OTHER_PART.about(*parts))
        for name, doubt in self._depths.doubts.items():
            self._doubt([name], doubt)
        for name, (shape, rule, doubt) in draft.resizes.items():
            grows = rule.mode == "overlap" and draft.model[name].size > math.prod(shape)
            self._doubt([name], doubts.NEW_MOMENTS if grows and find_field(name) else doubt)
        by_stored = [*draft.prepared.doubts, *lost_siblings(draft.prepared.leaves, draft.unused)]
        by_stored += [(name, doubts.CLASS_TOKEN.about(quoted([name]))) for name in self._grids]
        if by_stored:
            readers = defaultdict(list)
            for name, recipe in draft.recipes.items():
                for old in recipe.stored:
                    readers[old].append(name)
            for old, doubt in by_stored:
                self._doubt(readers[old], doubt)


def _without(named: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in named.items() if name not in names}


def _match(
    ours: Mapping[str, Shape], theirs: Mapping[str, Shape], same: set[str]
) -> tuple[set[str], list[Match]]:
    """Matches the leaves that are not the `same`. Returns those that still are, and the matches."""
    if len(same) in (len(ours), len(theirs)):
        return same, []
    our_kinds, their_kinds = ({name: state_kind(name) for name in side} for side in (ours, theirs))
    # State of a kind that the other side lacks must not keep its layer from matching.
    lacking = ({*our_kinds.values()} ^ {*their_kinds.values()}) - {None}
    stored, model = (
        {name: shape for name, shape in _writable(side).items() if kinds[name] not in lacking}
        for side, kinds in ((ours, our_kinds), (theirs, their_kinds))
    )
    matches = match_families(stored, model, done=same)
    if any(m.stored.main_key == m.model.main_key and m.is_surely_transposed for m in matches):
        # Then an equal name and shape no longer show that a square matrix is right as it is.
        same = same - {name for name in same & stored.keys() if len(ours[name]) == 2}
        matches = match_families(stored, model, done=same)
    choose_layouts(matches)
    return same, matches


def _writable(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Leaves out the names that no template can hold."""
    return {name: shape for name, shape in shapes.items() if not _TEMPLATE_SYNTAX.search(name)}


def _causes(wrapper: Wrapper | None, matches: Sequence[Match]) -> Iterator[str]:
    """Says in sentences how the checkpoint and the model differ."""
    if wrapper:
        ours, theirs = (quoted([prefix[:-1]]) for prefix in wrapper)
        if wrapper.stored and wrapper.model:
            yield f"The checkpoint has {ours} where the model has {theirs}."
        elif wrapper.stored:
            yield f"The checkpoint has an extra outer {ours}."
        else:
            yield f"The model has an outer {theirs} that the checkpoint lacks."
    for match in matches:
        stored, model, stack = match.stored, match.model, match.fit.stack
        one, other = ("checkpoint", "model") if match.unstacks else ("model", "checkpoint")
        if stack and 1 in (len(stored.layers), len(model.layers)):
            scanned = f"scanned (stacked on axis {stack[0][0]})"
            yield f"The {one}'s layers are {scanned}, and the {other}'s are separate."
        if stack and "expert" in match.words:
            yield f"The {one}'s experts are stacked."
        if crosses_frameworks(stored, model):
            side = "checkpoint" if stored.main_key == "weight" else "model"
            yield f"The {side} has PyTorch's names and layouts."
        elif stored.label == model.label and stored.numbers != model.numbers:
            yield "The layers are numbered differently."
        elif stored.quantity and match.same_name:
            yield "The optimizer's state is nested differently."
