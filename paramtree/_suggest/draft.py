"""Decides which stored leaf fills each leaf of the model, and turns that into rules."""

import dataclasses
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import natural_order
from paramtree._rules.basic.rules import Drop, Rule
from paramtree._rules.rewriting import Entry, Rewriting
from paramtree._suggest.candidates import Candidate
from paramtree._suggest.copies import find_copies, link
from paramtree._suggest.doubts import Doubt, Reason
from paramtree._suggest.exact_patterns import exact_patterns
from paramtree._suggest.layout_choice import choose_layouts
from paramtree._suggest.leftovers import lost_siblings, state_kind, wrapper_doubt
from paramtree._suggest.matcher import match_families
from paramtree._suggest.matches import Match
from paramtree._suggest.numbering import renumbered
from paramtree._suggest.optimizers import quantities
from paramtree._suggest.preparations import Prepared, prepare
from paramtree._suggest.resizes import Resizing, find_resizes
from paramtree._suggest.rule_writer import general_rules, literal_rules
from paramtree._suggest.wrappers import Wrapper, find_wrapper, unwrap

_TEMPLATE_SYNTAX = re.compile(r"[{},\n]")
_MOST_LAYERS_TRIED = 256
"""Of a family with more layers, only the first and the last take part in a trial."""
_MOST_TRIALS = 5_000_000
"""Rules times leaves, beyond which trying out the general rules would take too long."""


@dataclasses.dataclass
class Draft:
    """The choices that fill a model's leaves, and the rules that follow from them.

    `stored` has the checkpoint's leaves once they are `prepared`. In `same`, `matches` and
    `resizes`, these have the names that the wrapper's rule gives them.
    """

    prepared: Prepared
    model: Mapping[str, Leaf]
    spare: Collection[str]
    """Further stored names, which no rule may drop."""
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
        self.dropped = natural_order(behind.union(self.prepared.dropped))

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

    @functools.cached_property
    def resized(self) -> dict[str, str]:
        """For each leaf of the model that is resized, the stored one."""
        sources = self.sources if self.resizes else {}
        return {name: old for name in sources for old in sources[name] if old in self.resizes}

    def growth(self) -> list[int]:
        """How many elements each table gains that is cut or padded, rather than resampled."""
        return [
            self.model[name].size - self._used[old].size
            for name, old in self.resized.items()
            if self.resizes[old].rule.mode == "overlap"
        ]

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
        return [
            *self.prepared.rules,
            *map(Drop, exact_patterns(self.unused, [*self.stored, *self.spare])),
            *([*maps, *outer] if last else [*outer, *maps]),
            *(self.resizes[self.resized[n]].rule_for(n) for n in natural_order(self.resized)),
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
    metadata: Mapping[str, Any] | None = None,
) -> Draft:
    """Makes the likeliest choice for each leaf."""
    prepared = prepare(stored, model, spare=spare, metadata=metadata or {})
    shapes, theirs = prepared.shapes, {name: leaf.shape for name, leaf in model.items()}
    wrapper = find_wrapper(shapes, theirs)
    ours = {name: shapes[old] for name, old in unwrap(shapes, wrapper).items()}
    shifted, uneven = renumbered(ours, theirs)
    our_state, their_state = quantities(ours), quantities(theirs)
    namesakes = {n for n in ours.keys() & theirs.keys() if our_state.get(n) == their_state.get(n)}
    namesakes -= shifted
    resizes = find_resizes(ours, theirs, done={n for n in namesakes if ours[n] == theirs[n]})
    ours |= {name: resizing.shape for name, resizing in resizes.items()}
    same = {name for name in namesakes if ours[name] == theirs[name]}
    same, candidates = _match(ours, theirs, same)
    draft = Draft(prepared, model, spare, wrapper, same, candidates, resizes)
    draft = _with_copies(draft, ours, theirs)
    doubts = dict.fromkeys(
        natural_order(same & uneven - our_state.keys()), Doubt(Reason.NUMBERS_DIFFER)
    )
    sparse = 2 * len(draft.filled) < len(model)
    for match in candidates:
        if doubt := match.as_doubt(
            Reason.MOSTLY_UNMATCHED if sparse and not match.same_name else None
        ):
            doubts |= dict.fromkeys(match.doubted_names(), doubt)
    draft.doubts = doubts | _stored_doubts(draft) | draft.doubts
    if doubt := wrapper_doubt(wrapper, draft.stored, draft.unused):
        draft.doubts = dict.fromkeys(natural_order(draft.filled), doubt) | draft.doubts
    return draft


def _match(
    ours: Mapping[str, Shape], theirs: Mapping[str, Shape], same: set[str]
) -> tuple[set[str], list[Candidate]]:
    """Matches the leaves that are not the `same`. Returns those that still are, and the matches."""
    stored, model = _matchable(ours, theirs), _matchable(theirs, ours)
    matches = match_families(stored, model, done=same)
    if any(m.stored.main_key == m.model.main_key and m.is_transposed() for m in matches):
        # Then an equal name and shape no longer show that a square matrix is right as it is.
        same = same - {name for name in same & stored.keys() if len(ours[name]) == 2}
        matches = match_families(stored, model, done=same)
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
    stored, empty = _matchable(ours, ()), _matchable({n: theirs[n] for n in draft.unmatched}, ())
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
    """Doubts the leaves whose stored ones are resized, prepared on a guess, or lose a sibling."""
    entries, guessed = draft.prepared.entries, draft.prepared.doubts
    doubts = lost_siblings(draft.stored, draft.unused)
    for name, entry in entries.items() if guessed else ():
        if found := [guessed[old] for old in entry.stored if old in guessed]:
            doubts[name] = found[0]
    for name in draft.resizes:
        shape = draft.stored[draft.original[name]].shape
        doubts.setdefault(draft.original[name], Doubt(Reason.RESIZED, details=(str(shape),)))
    return {
        name: doubts[old]
        for name, sources in (draft.sources.items() if doubts else ())
        for old in sorted(map(draft.original.__getitem__, sources))
        if old in doubts
    }
