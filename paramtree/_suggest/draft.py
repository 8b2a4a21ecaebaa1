"""Decides which stored leaf fills each leaf of the model, and turns that into rules."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from paramtree._core.leaf import Leaf
from paramtree._core.names import NUMBER, natural_order, quoted
from paramtree._core.regions import Shape
from paramtree._core.roles import OPTIMIZER_STATE
from paramtree._rules.rewriting import Entry, Rewriting
from paramtree._rules.rules import Drop, Resize, Rule
from paramtree._suggest import vocabulary
from paramtree._suggest.candidate_layouts import crosses_frameworks
from paramtree._suggest.doubts import Doubt, Reason
from paramtree._suggest.exact_patterns import exact_patterns
from paramtree._suggest.layout_choice import choose_layouts
from paramtree._suggest.matcher import match_families
from paramtree._suggest.matches import Match, join
from paramtree._suggest.resizes import find_resizes
from paramtree._suggest.rule_writer import general_rules, literal_rules
from paramtree._suggest.wrappers import Wrapper, find_wrapper, unwrap

_TEMPLATE_SYNTAX = re.compile(r"[{},\n]")
_MOST_TRIALS = 5_000_000
"""Rules times leaves, beyond which trying out the general rules would take too long."""


@dataclasses.dataclass
class Draft:
    """The choices that fill a model's leaves, and the rules that follow from them.

    In `same` and `matches`, stored leaves have the names that the wrapper's rule gives them.
    """

    stored: Mapping[str, Leaf]
    model: Mapping[str, Leaf]
    spare: Collection[str]
    """Further stored names, which no rule may drop."""
    wrapper: Wrapper | None
    same: set[str]
    """The model's leaves that are stored under their own name."""
    matches: Sequence[Match]
    resizes: Mapping[str, Resize]
    doubts: dict[str, Doubt] = dataclasses.field(default_factory=dict)
    """For each of the model's leaves that is filled by a guess, why, and what else would fit."""

    def __post_init__(self) -> None:
        original = unwrap(self.stored, self.wrapper)
        used = self.same.union(*(match.stored_names() for match in self.matches))
        self._used = {name: self.stored[original[name]] for name in used}
        self.filled = self.same.union(*(match.model_names() for match in self.matches))
        self.unmatched = natural_order(self.model.keys() - self.filled)
        self.dropped = natural_order(self.stored.keys() - {original[name] for name in used})

    def choose(self, chosen: Sequence[Match]) -> "Draft":
        """Returns a draft with these matches, which are then no longer in doubt.

        They displace whatever filled the same leaves or read the same stored ones, layer by layer.
        """
        reads = {name for match in chosen for name in match.stored_names()}
        fills = {name for match in chosen for name in match.model_names()}
        kept = [
            layer
            for match in self.matches
            for layer in match.by_layer()
            if reads.isdisjoint(layer.stored_names()) and fills.isdisjoint(layer.model_names())
        ]
        same, matches = self.same - reads - fills, join([*kept, *chosen])
        new = dataclasses.replace(self, same=same, matches=matches)
        new.doubts = {n: d for n, d in self.doubts.items() if n in new.filled and n not in fills}
        return new

    def rules(self) -> list[Rule]:
        """Writes general rules if a trial shows that they work, and else literal ones."""
        general = general_rules(self.matches, self._used)
        works = len(general) * len(self._used) <= _MOST_TRIALS and self._work(general)
        return [
            *map(Drop, exact_patterns(self.dropped, [*self.stored, *self.spare])),
            *([self.wrapper.rule()] if self.wrapper else []),
            *(general if works else literal_rules(self.matches)),
            *(rule for name, rule in self.resizes.items() if name in self.filled),
        ]

    def _work(self, rules: Sequence[Rule]) -> bool:
        """Whether the rules fill each leaf from the chosen stored ones, in the right shape."""
        meant = defaultdict(set, {name: {name} for name in self.same})
        for match in self.matches:
            for role in match.fit.layouts:
                for old, new in match.links(role):
                    for name in new:
                        meant[name].update(old)
        rewriting = Rewriting(self.model, {n: Entry(leaf, (n,)) for n, leaf in self._used.items()})
        made = rewriting.run(rules)
        return (
            not (rewriting.problems or rewriting.failed)
            and {name: set(entry.stored) for name, entry in made.items()} == meant
            and all(
                name in self.resizes or entry.leaf.shape == self.model[name].shape
                for name, entry in made.items()
            )
        )

    def causes(self) -> list[str]:
        """Says in sentences how the checkpoint and the model differ."""
        causes = []
        if wrapper := self.wrapper:
            ours, theirs = quoted([wrapper.stored[:-1]]), quoted([wrapper.model[:-1]])
            if wrapper.stored and wrapper.model:
                causes.append(f"The checkpoint has {ours} where the model has {theirs}.")
            elif wrapper.stored:
                causes.append(f"The checkpoint has an extra outer {ours}.")
            else:
                causes.append(f"The model has an outer {theirs} that the checkpoint lacks.")
        for match in self.matches:
            stored, model = match.stored, match.model
            if match.fit.stack_axis is not None:
                sides = ("checkpoint", "model")[:: 1 if len(stored.numbers) == 1 else -1]
                causes.append(
                    f"The {sides[0]}'s layers are scanned (stacked on axis {match.fit.stack_axis}),"
                    f" and the {sides[1]}'s are separate."
                )
            if crosses_frameworks(stored, model):
                side = "checkpoint" if stored.main_key == "weight" else "model"
                causes.append(f"The {side} has PyTorch's names and layouts.")
            elif stored.pieces == model.pieces and stored.numbers != model.numbers:
                causes.append("The layers are numbered differently.")
        return list(dict.fromkeys(causes))


def make_draft(
    stored: Mapping[str, Leaf],
    model: Mapping[str, Leaf],
    *,
    spare: Collection[str] = (),
    wrapper: Wrapper | None = None,
) -> Draft:
    """Makes the likeliest choice for each leaf. The outer prefix is found unless it is given."""
    theirs = {name: leaf.shape for name, leaf in model.items()}
    wrapper = wrapper or find_wrapper({name: leaf.shape for name, leaf in stored.items()}, theirs)
    ours = {name: stored[old].shape for name, old in unwrap(stored, wrapper).items()}
    shifted, uneven = _renumbered(ours, theirs)
    same = {n for n in ours if ours[n] == theirs.get(n)} - shifted
    resizes = find_resizes(ours, theirs, done=same | shifted)
    ours |= {old: theirs[name] for name, (old, _) in resizes.items()}
    same.update(name for name, (old, _) in resizes.items() if name == old)
    matches = match_families(_matchable(ours, theirs), _matchable(theirs, theirs), done=same)
    choose_layouts(matches)
    rules = {name: rule for name, (_, rule) in resizes.items()}
    draft = Draft(stored, model, spare, wrapper, same, matches, rules)
    if wrapper and (reason := _wrapper_doubt(wrapper)):
        draft.doubts |= dict.fromkeys(draft.filled, Doubt(reason, wrapper=wrapper))
    draft.doubts |= dict.fromkeys(natural_order(same & uneven), Doubt(Reason.NUMBERS_DIFFER))
    if any(m.fit.transposed and m.stored.main_key == m.model.main_key for m in matches):
        draft.doubts |= _square_doubts({name: theirs[name] for name in same})
    sparse = Reason.MOSTLY_UNMATCHED if 2 * len(draft.filled) < len(model) else None
    for match in matches:
        if reason := match.doubt or (None if match.same_name else sparse):
            draft.doubts |= dict.fromkeys(match.model_names(), Doubt(reason, match.alternatives()))
    draft.doubts |= dict.fromkeys(resizes.keys() & draft.filled, Doubt(Reason.RESIZED))
    return draft


def _matchable(shapes: Mapping[str, Shape], model: Collection[str]) -> dict[str, Shape]:
    """Leaves out names that no template can hold, and optimizer state if the model has none."""
    trains = any(map(OPTIMIZER_STATE.search, model))
    return {
        name: shape
        for name, shape in shapes.items()
        if not _TEMPLATE_SYNTAX.search(name) and (trains or not OPTIMIZER_STATE.search(name))
    }


def _renumbered(
    ours: Mapping[str, Shape], theirs: Mapping[str, Shape]
) -> tuple[set[str], set[str]]:
    """Finds the stored names whose number may mean another layer in the model.

    Returns those with as many siblings on both sides, which pair in order, and then the rest.
    """

    def contexts(name: str) -> list[tuple[tuple[str, ...], str]]:
        """Each number in a name, with the text that comes before it."""
        parts = NUMBER.split(name)
        return [(tuple(parts[:at:2]), parts[at]) for at in range(1, len(parts), 2)]

    numbers: list[dict[tuple[str, ...], set[str]]] = [defaultdict(set), defaultdict(set)]
    for found, names in zip(numbers, (ours, theirs), strict=True):
        for name in names:
            for context, number in contexts(name):
                found[context].add(number)
    stored, model = numbers
    differ = {c for c, a in stored.items() if a - model[c] and model[c] - a}
    clashes = (name for name, shape in ours.items() if theirs.get(name, shape) != shape)
    differ |= {c for name in clashes for c, _ in contexts(name) if stored[c] != model[c]}
    even = {c for c in differ if len(stored[c]) == len(model[c])}
    under = {name: {c for c, _ in contexts(name)} & differ for name in ours if differ}
    return {n for n in under if under[n] & even}, {n for n in under if under[n] - even}


def _wrapper_doubt(wrapper: Wrapper) -> Reason | None:
    if wrapper.rival:
        return Reason.SECOND_COPY
    if OPTIMIZER_STATE.search(wrapper.stored) and not re.search("target|params", wrapper.stored):
        return Reason.OPTIMIZER_STATE
    if vocabulary.contradict(vocabulary.words(wrapper.stored), vocabulary.words(wrapper.model)):
        return Reason.OTHER_PART
    return None


def _square_doubts(same: Mapping[str, Shape]) -> dict[str, Doubt]:
    """Doubts the square matrices that load as they are. The alternative is their transpose."""
    squares = {name: shape for name, shape in same.items() if shape[:1] * 2 == shape != ()}
    doubts = dict.fromkeys(squares, Doubt(Reason.SQUARE_AMONG_TRANSPOSED))
    for match in match_families(*[_matchable(squares, same)] * 2):
        others = [other for other in match.options if other.fit.transposed]
        doubts |= dict.fromkeys(match.model_names(), Doubt(Reason.SQUARE_AMONG_TRANSPOSED, others))
    return doubts
