"""Decides which stored leaf fills each leaf of the model, and turns that into rules."""

import dataclasses
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import natural_order, quoted
from paramtree._rules.basic.rules import Drop, Resize, Rule
from paramtree._rules.rewriting import Entry, Rewriting
from paramtree._suggest import vocabulary
from paramtree._suggest.candidates import Candidate
from paramtree._suggest.copies import find_copies, link
from paramtree._suggest.depths import Depths, find_depths
from paramtree._suggest.doubts import Doubt, Reason
from paramtree._suggest.exact_patterns import exact_patterns
from paramtree._suggest.layers import is_trained, state_kind
from paramtree._suggest.layout_choice import choose_layouts
from paramtree._suggest.losses import lost_siblings
from paramtree._suggest.matcher import match_families
from paramtree._suggest.matches import Match
from paramtree._suggest.numbering import renumbered
from paramtree._suggest.optimizers import find_field, quantities
from paramtree._suggest.preparations import Prepared, prepare
from paramtree._suggest.resizes import Resizing, find_resizes
from paramtree._suggest.rule_writer import general_rules, literal_rules
from paramtree._suggest.wrappers import Wrapper, find_wrapper, second_sets, unwrap

_TEMPLATE_SYNTAX = re.compile(r"[{},\n]")
_MOST_LAYERS_TRIED = 256
"""Of a family with more layers, only the first and the last take part in a trial."""
_MOST_TRIALS = 5_000_000
"""Rules times leaves, beyond which trying out the general rules would take too long."""


@dataclasses.dataclass
class Draft:
    """The choices that fill a model's leaves, and the rules that follow from them.

    `stored` has the checkpoint's leaves once they are `prepared`. In `same` and `matches`, these
    have the names that the wrapper's rule gives them.
    """

    prepared: Prepared
    model: Mapping[str, Leaf]
    spare: Collection[str]
    """Further stored names, which no rule may drop."""
    aside: Mapping[str, Leaf]
    """The stored leaves that took no part: second sets, and blocks beyond the model's last."""
    wrapper: Wrapper | None
    same: set[str]
    """The model's leaves that are stored under their own name."""
    matches: Sequence[Match]
    resizes: Mapping[str, Resizing]
    doubts: dict[str, Doubt] = dataclasses.field(default_factory=dict)
    """For each of the model's leaves that is filled by a guess, why."""

    def __post_init__(self) -> None:
        self.stored, entries = self.prepared.leaves, self.prepared.entries
        self.original = unwrap(self.stored, self.wrapper)
        used = self.same.union(*(match.stored_names() for match in self.matches))
        self._used = {name: self.stored[self.original[name]] for name in used}
        self.filled = self.same.union(*(match.model_names() for match in self.matches))
        self.unmatched = natural_order(self.model.keys() - self.filled)
        self.unused = self.stored.keys() - {self.original[name] for name in used}
        behind = {name for unused in self.unused for name in entries[unused].stored}
        self.lost = behind.union(self.aside)
        self.dropped = natural_order(self.lost.union(self.prepared.dropped))
        self.resized = {name: x for name, x in self.resizes.items() if name in self.filled}
        self.size = sum(leaf.size for leaf in self._used.values())

    @functools.cached_property
    def sources(self) -> dict[str, set[str]]:
        """For each leaf that is filled, the stored ones that it is made of."""
        sources = defaultdict(set, {name: {name} for name in self.same})
        for match in self.matches:
            for role in match.fit.layouts:
                for old, new in match.links(role):
                    for name in new:
                        sources[name].update(old)
        return dict(sources)

    def growth(self) -> list[int]:
        """How many elements each weight gains that is padded or cut, rather than resampled."""
        gains = [
            self.model[name].size - math.prod(resizing.shape)
            for name, resizing in self.resized.items()
            if resizing.rule.mode == "overlap" and is_trained(name, self.model[name])
        ]
        return gains + [-size for size in self.prepared.cut_off]

    def rules(self) -> list[Rule]:
        """Writes general rules if a trial shows that they work, and else literal ones."""
        reads = Counter(name for match in self.matches for name in match.stored_names())
        shared = {name for name, count in reads.items() if count > 1}
        outer = [self.wrapper.rule()] if self.wrapper else []
        # If maps take only what lies outside the prefix, they go first, so that the rules invert.
        last = bool(outer and reads) and all(self.original[name] == name for name in reads)
        tried = general_rules(self.matches, self._used, self.filled, shared, renames=not last)
        general = next(filter(self._work, tried), None) if self.matches else []
        maps = literal_rules(self.matches, shared) if general is None else general
        stored = [*self.aside, *self.prepared.given, *self.spare]
        early = exact_patterns(self.aside, stored)
        return [
            *map(Drop, early),
            *self.prepared.rules,
            *map(Drop, exact_patterns(self.unused, [*self.stored, *self.spare])),
            *([*maps, *outer] if last else [*outer, *maps]),
            *self._resize_rules(),
        ]

    def _resize_rules(self) -> list[Resize]:
        names = defaultdict(list)
        for name, resizing in self.resized.items():
            names[resizing.rule].append(name)
        return [
            dataclasses.replace(rule, pattern=pattern)
            for rule in names
            for pattern in exact_patterns(names[rule], self.model)
        ]

    def _work(self, rules: Sequence[Rule]) -> bool:
        """Whether the rules fill each leaf from the chosen stored ones, in the right shape."""
        skipped = {
            name
            for match in self.matches
            if len(match.stored.numbers) > _MOST_LAYERS_TRIED
            for name in match.stored.all_names(match.fit.layouts, (i for i, _ in match.pairs[1:-1]))
        }
        entries = {n: Entry(leaf, (n,)) for n, leaf in self._used.items() if n not in skipped}
        if len(rules) * len(entries) > _MOST_TRIALS:
            return False
        rewriting = Rewriting(self.model, entries)
        made = rewriting.run(rules)
        meant = {name: rest for name, old in self.sources.items() if (rest := old - skipped)}
        return (
            not rewriting.problems
            and {n: set(x.stored) for side in (made, rewriting.failed) for n, x in side.items()}
            == meant
            and all(
                name in made
                and (name in self.resized or made[name].leaf.shape == self.model[name].shape)
                for name, old in meant.items()
                if old == self.sources[name]
            )
        )


def make_draft(
    stored: Mapping[str, Leaf],
    model: Mapping[str, Leaf],
    *,
    spare: Collection[str] = (),
    metadata: Mapping[str, Any],
    transposed: Collection[str] = (),
) -> Draft:
    """Makes the likeliest choice for each leaf.

    `transposed` has the model's layers that are known to be transposed convolutions.
    """
    ours, theirs = _shapes(stored), _shapes(model)
    seconds = tuple(second_sets(ours, theirs))
    ours = {name: shape for name, shape in ours.items() if not name.startswith(seconds)}

    def attempt(depths: Depths) -> Draft:
        kept = {name: stored[name] for name in ours if name not in depths.surplus}
        wanted = {name: shape for name, shape in theirs.items() if name not in depths.new}
        wanted |= {name: resizing.shape for name, resizing in depths.resizes.items()}
        prepared = prepare(kept, model, wanted, cuts=depths.cuts, spare=spare, metadata=metadata)
        aside = {name: leaf for name, leaf in stored.items() if name not in kept}
        return _choose(prepared, model, wanted, depths, spare, aside, transposed)

    draft = attempt(Depths())
    if draft.unused and (depths := find_depths(ours, theirs)).doubts:
        draft = max(draft, attempt(depths), key=lambda option: option.size)
    if doubt := _whole_doubt(seconds, draft.wrapper):
        draft.doubts = dict.fromkeys(natural_order(draft.filled), doubt) | draft.doubts
    return draft


def _shapes(leaves: Mapping[str, Leaf]) -> dict[str, Shape]:
    return {name: leaf.shape for name, leaf in leaves.items()}


def _whole_doubt(seconds: Sequence[str], wrapper: Wrapper | None) -> Doubt | None:
    """Doubts the part of a checkpoint that was chosen, if another would do or it sounds wrong."""
    if seconds:
        return Doubt(Reason.SECOND_COPY, (quoted(natural_order(seconds), 1),))
    if wrapper and vocabulary.contradict(*map(vocabulary.words, wrapper)):
        return Doubt(Reason.OTHER_PART, (quoted([wrapper.stored]), quoted([wrapper.model])))
    return None


def _choose(
    prepared: Prepared,
    model: Mapping[str, Leaf],
    theirs: dict[str, Shape],
    depths: Depths,
    spare: Collection[str],
    aside: Mapping[str, Leaf],
    transposed: Collection[str],
) -> Draft:
    shapes = prepared.shapes
    wrapper = find_wrapper(shapes, theirs)
    ours = {name: shapes[old] for name, old in unwrap(shapes, wrapper).items()}
    shifted, uneven = renumbered(ours, theirs)
    our_state, their_state = quantities(ours), quantities(theirs)
    namesakes = {n for n in ours.keys() & theirs.keys() if our_state.get(n) == their_state.get(n)}
    namesakes -= shifted
    done = {name for name in namesakes if ours[name] == theirs[name]}
    resizes = depths.resizes | find_resizes(_without(ours, done), _without(theirs, done))
    theirs |= {name: resizing.shape for name, resizing in resizes.items()}
    same = {name for name in namesakes if ours[name] == theirs[name]}
    same, candidates = _match(ours, theirs, same, transposed)
    draft = Draft(prepared, model, spare, aside, wrapper, same, candidates, resizes)
    draft = _with_copies(draft, ours, theirs)
    doubts = {name: doubt for name, doubt in depths.doubts.items() if name in draft.filled}
    for name, resizing in draft.resized.items():
        grows = resizing.rule.mode == "overlap" and model[name].size > math.prod(resizing.shape)
        doubts[name] = Doubt(Reason.NEW_MOMENTS) if grows and find_field(name) else resizing.doubt
    doubts |= dict.fromkeys(
        natural_order(same & uneven - our_state.keys()), Doubt(Reason.NUMBERS_DIFFER)
    )
    sparse = 2 * len(draft.filled) < len(theirs)
    for match in candidates:
        if doubt := match.as_doubt(
            Reason.MOSTLY_UNMATCHED if sparse and not match.same_name else None
        ):
            doubts |= dict.fromkeys(match.doubted_names(), doubt)
    draft.doubts = doubts | _stored_doubts(draft) | draft.doubts
    return draft


def _without(shapes: Mapping[str, Shape], names: Collection[str]) -> dict[str, Shape]:
    return {name: shape for name, shape in shapes.items() if name not in names}


def _match(
    ours: Mapping[str, Shape],
    theirs: Mapping[str, Shape],
    same: set[str],
    transposed: Collection[str],
) -> tuple[set[str], list[Candidate]]:
    """Matches the leaves that are not the `same`. Returns those that still are, and the matches."""
    stored, model = _matchable(ours, theirs), _matchable(theirs, ours)
    matches = match_families(stored, model, done=same, transposed=transposed)
    if any(m.stored.main_key == m.model.main_key and m.is_transposed() for m in matches):
        # Then an equal name and shape no longer show that a square matrix is right as it is.
        same = same - {name for name in same & stored.keys() if len(ours[name]) == 2}
        matches = match_families(stored, model, done=same, transposed=transposed)
    choose_layouts(matches)
    return same, matches


def _matchable(shapes: Mapping[str, Shape], others: Collection[str]) -> dict[str, Shape]:
    """Leaves out names that no template can hold, and state of a kind that the others lack."""
    shared = set(map(state_kind, others)) | {None}
    return {
        name: shape
        for name, shape in shapes.items()
        if state_kind(name) in shared and not _TEMPLATE_SYNTAX.search(name)
    }


def _with_copies(draft: Draft, ours: Mapping[str, Shape], theirs: Mapping[str, Shape]) -> Draft:
    """Fills what it can of the rest with stored leaves that are read a second time."""
    if not draft.unmatched:
        return draft
    stored, empty = _matchable(ours, ()), _matchable(_without(theirs, draft.filled), ())
    renamed = {old: name for name, old in draft.original.items() if name in stored}
    aliases = {
        alias: renamed[name]
        for alias, name in draft.prepared.metadata.items()
        if isinstance(name, str) and name in renamed and alias not in renamed
    }
    unused = {renamed[name] for name in draft.unused & renamed.keys()}
    copies = list(find_copies(stored, empty, unused=unused, aliases=aliases))
    # A map takes what it reads, so a leaf that kept its name now needs a map as well.
    taken = natural_order(draft.same.intersection(m.stored_names()[0] for m, _ in copies))
    matches = [*draft.matches, *(m for name in taken for m in link(name, ours, name, theirs))]
    return dataclasses.replace(
        draft,
        same=draft.same.difference(taken),
        matches=[*matches, *(match for match, _ in copies)],
        doubts={match.model_names()[0]: doubt for match, doubt in copies if doubt},
    )


def _stored_doubts(draft: Draft) -> dict[str, Doubt]:
    """Doubts the leaves whose stored ones are prepared on a guess, or lose a sibling."""
    entries, guessed = draft.prepared.entries, draft.prepared.doubts
    doubts = lost_siblings(draft.stored, draft.unused)
    for name, entry in entries.items() if guessed else ():
        if found := [guessed[old] for old in entry.stored if old in guessed]:
            doubts[name] = found[0]
    return {
        name: doubts[old]
        for name, sources in (draft.sources.items() if doubts else ())
        for old in sorted(map(draft.original.__getitem__, sources))
        if old in doubts
    }
