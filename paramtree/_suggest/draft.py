"""From two sets of names and shapes to rules that are known to merge."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from paramtree._core.leaf import Leaf
from paramtree._core.names import NUMBER, natural_order, quoted
from paramtree._core.regions import Shape
from paramtree._core.roles import OPTIMIZER_STATE
from paramtree._rules.resizing import grid_prefixes
from paramtree._rules.rewriting import Entry, Rewriting
from paramtree._rules.rules import Drop, Rename, Resize, Rule
from paramtree._suggest import rule_writer as phrasing
from paramtree._suggest import vocabulary
from paramtree._suggest.candidate_layouts import crosses_frameworks
from paramtree._suggest.exact_patterns import escape, exact_patterns
from paramtree._suggest.layout_choice import orient
from paramtree._suggest.matcher import Match, match_families
from paramtree._suggest.wrappers import Wrapper, find_wrapper

_UNSPELLABLE = re.compile(r"[{},\n]")
_MOST_TRIALS = 5_000_000
"""Rules times leaves, beyond which trying out the general rules would take too long."""


@dataclasses.dataclass
class Draft:
    rules: list[Rule] = dataclasses.field(default_factory=list)
    doubts: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why the source of each unsure leaf of the model is a guess."""
    unmatched: list[str] = dataclasses.field(default_factory=list)
    dropped: list[str] = dataclasses.field(default_factory=list)
    causes: list[str] = dataclasses.field(default_factory=list)
    wrapper: Wrapper | None = None


def draft(
    stored: Mapping[str, Leaf], model: Mapping[str, Leaf], spare: Collection[str] = ()
) -> Draft:
    """`spare` has the stored names that need no rule, and must get none."""
    result, theirs = Draft(), {name: leaf.shape for name, leaf in model.items()}
    result.wrapper = wrapper = find_wrapper({n: leaf.shape for n, leaf in stored.items()}, theirs)
    original = _unwrapped(stored, wrapper)
    ours = {name: stored[old].shape for name, old in original.items()}
    shifted, uneven = _renumbered(ours, theirs)
    same = {n for n in ours if ours[n] == theirs.get(n)} - shifted
    resizes = _resizes(ours, theirs, same | shifted)
    ours |= {old: theirs[name] for name, (old, _) in resizes.items()}
    same.update(name for name, (old, _) in resizes.items() if name == old)
    matches = match_families(_usable(ours, theirs), _usable(theirs, theirs), same)
    orient(matches)
    filled = same.union(*(match.names(1) for match in matches))
    used = same.union(*(match.names(0) for match in matches))
    result.unmatched = natural_order(model.keys() - filled)
    result.dropped = natural_order(stored.keys() - {original[name] for name in used})
    result.rules += map(Drop, exact_patterns(result.dropped, [*stored, *spare]))
    if wrapper:
        result.rules.append(
            Rename(f"{escape(wrapper.stored)}(.*)", _literal(wrapper.model) + r"\1")
        )
    general = phrasing.phrase(matches, used)
    kept = {name: stored[original[name]] for name in used}
    quick = len(general) * len(kept) <= _MOST_TRIALS
    works = quick and _has_effect(general, kept, model, matches, same, resizes.keys())
    result.rules += general if works else phrasing.spell_out(matches)
    result.rules += [rule for name, (_, rule) in resizes.items() if name in filled]
    result.doubts = {
        **(dict.fromkeys(filled, wrapper.doubt) if wrapper and wrapper.doubt else {}),
        **dict.fromkeys(natural_order(same & uneven), "the layers are numbered differently"),
        **_doubts(matches, {name: theirs[name] for name in same}, 2 * len(filled) < len(model)),
        **dict.fromkeys(resizes.keys() & filled, "it is resized"),
    }
    result.causes = _causes(matches, wrapper)
    return result


def _literal(text: str) -> str:
    return text.replace("\\", r"\\")


def _unwrapped(stored: Collection[str], wrapper: Wrapper | None) -> dict[str, str]:
    """Each stored name, by what the wrapper's rule makes of it. What is outside gives way."""
    if wrapper is None:
        return {name: name for name in stored}
    old, new = wrapper.stored, wrapper.model
    outside = {name: name for name in stored if not name.startswith(old)}
    if wrapper.rival or len(outside) >= len(stored) / 2:  # The rest is another model, or its state.
        outside = {}
    return outside | {new + name[len(old) :]: name for name in stored if name.startswith(old)}


def _usable(shapes: Mapping[str, Shape], model: Collection[str]) -> dict[str, Shape]:
    trains = any(map(OPTIMIZER_STATE.search, model))
    return {
        name: shape
        for name, shape in shapes.items()
        if not _UNSPELLABLE.search(name) and (trains or not OPTIMIZER_STATE.search(name))
    }


def _renumbered(
    ours: Mapping[str, Shape], theirs: Mapping[str, Shape]
) -> tuple[set[str], set[str]]:
    """The stored names whose number may mean another layer in the model.

    First those with as many siblings on both sides, which pair in order; then the rest.
    """

    def contexts(name: str) -> list[tuple[tuple[str, ...], str]]:
        parts = NUMBER.split(name)
        return [(tuple(parts[:at:2]), parts[at]) for at in range(1, len(parts), 2)]

    numbers: list[dict[tuple[str, ...], set[str]]] = [defaultdict(set), defaultdict(set)]
    for found, names in zip(numbers, (ours, theirs), strict=True):
        for name in names:
            for context, number in contexts(name):
                found[context].add(number)
    stored, model = numbers
    apart = {c for c, a in stored.items() if a - model[c] and model[c] - a}
    clashes = (name for name, shape in ours.items() if theirs.get(name, shape) != shape)
    apart |= {c for name in clashes for c, _ in contexts(name) if stored[c] != model[c]}
    even = {c for c in apart if len(stored[c]) == len(model[c])}
    under = {name: {c for c, _ in contexts(name)} & apart for name in ours if apart}
    return {n for n in under if under[n] & even}, {n for n in under if under[n] - even}


def _resizes(
    ours: Mapping[str, Shape], theirs: Mapping[str, Shape], same: Collection[str]
) -> dict[str, tuple[str, Resize]]:
    """For the model's embeddings of another length, their stored name and the rule to fit them."""

    def tables(shapes: Mapping[str, Shape]) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in shapes.keys() - same:
            if re.search("pos|emb|wte|wpe", name, re.IGNORECASE) and len(shapes[name]) > 1:
                said = vocabulary.words(name)
                if "pos" in said or ("embed" in said and len(shapes[name]) == 2):
                    found["pos" if "pos" in said else "token" if "token" in said else ""].append(
                        name
                    )
        return found

    stored, resizes = tables(ours), {}
    for kind, names in tables(theirs).items():
        for name in names:
            old = name if name in ours else stored[kind][0] if stored[kind] else None
            if old is None or (old != name and (not kind or len(names) + len(stored[kind]) > 2)):
                continue
            a, b = ours[old], theirs[name]
            if a == b or len(a) != len(b) or (a[:-2], a[-1]) != (b[:-2], b[-1]):
                continue
            prefixes = grid_prefixes(a[-2], b[-2]) if kind == "pos" and len(a) > 2 else []
            rule = Resize(escape(name), "overlap")
            resizes[name] = old, Resize(escape(name), "grid", prefixes[0]) if prefixes else rule
    return resizes


def _has_effect(
    rules: Sequence[Rule],
    stored: Mapping[str, Leaf],
    model: Mapping[str, Leaf],
    matches: Sequence[Match],
    same: Collection[str],
    resized: Collection[str],
) -> bool:
    """Whether the rules bring about exactly these matches."""
    meant = defaultdict(set, {name: {name} for name in same})
    for match in matches:
        for role in match.fit.layouts:
            for old, new in match.links(role):
                for name in new:
                    meant[name].update(old)
    rewriting = Rewriting(model, {name: Entry(leaf, (name,)) for name, leaf in stored.items()})
    made = rewriting.run(rules)
    return (
        not rewriting.problems
        and {name: set(entry.stored) for name, entry in made.items()} == meant
        and all(
            name in resized or getattr(entry.leaf, "shape", None) == model[name].shape
            for name, entry in made.items()
        )
    )


def _doubts(matches: Sequence[Match], same: Mapping[str, Shape], sparse: bool) -> dict[str, str]:
    doubts = {}
    if any(m.fit.turned and m.stored.word == m.model.word for m in matches):
        squares = [name for name, shape in same.items() if shape[:1] * 2 == shape != ()]
        doubts = dict.fromkeys(squares, "it is square, and its relatives are transposed")
    for match in matches:
        alien = sparse and not match.namesakes
        if doubt := match.doubt or ("most of the model has no source" if alien else ""):
            doubts |= dict.fromkeys(match.names(1), doubt)
    return doubts


def _causes(matches: Sequence[Match], wrapper: Wrapper | None) -> list[str]:
    causes = []
    if wrapper:
        ours, theirs = (quoted([prefix[:-1]]) for prefix in wrapper[:2])
        if wrapper.stored and wrapper.model:
            causes.append(f"The checkpoint has {ours} where the model has {theirs}.")
        elif wrapper.stored:
            causes.append(f"The checkpoint has an extra outer {ours}.")
        else:
            causes.append(f"The model has an outer {theirs} that the checkpoint lacks.")
    for match in matches:
        stored, model = match.stored, match.model
        if match.fit.axis is not None:
            sides = ("checkpoint", "model")[:: 1 if len(stored.numbers) == 1 else -1]
            causes.append(
                f"The {sides[0]}'s layers are scanned (stacked on axis {match.fit.axis}), "
                f"and the {sides[1]}'s are separate."
            )
        if crosses_frameworks(stored, model):
            side = "checkpoint" if stored.word == "weight" else "model"
            causes.append(f"The {side} has PyTorch's names and layouts.")
        elif stored.pieces == model.pieces and stored.numbers != model.numbers:
            causes.append("The layers are numbered differently.")
    return list(dict.fromkeys(causes))
