"""Writes recipes as rules that a person would be glad to paste: few, and general.

`recipe_steps` gives a rule for each leaf. Here the leaves of a layer become one `Linear`, `Conv` or
`Norm`, repeated layers share a slot, and leaves that only move share a `{*}` or a `Rename`. No rule
is widened to catch a name that it was not meant for, so the result needs no trial.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._core.names.names import split_last
from paramtree._rules.basic import templates
from paramtree._rules.basic.rules import Drop, Map, Rename, Rule
from paramtree._rules.basic.shorthands import Conv, Linear, Norm, Shorthand
from paramtree._rules.basic.slices import Take
from paramtree._rules.writing.name_templates import (
    NameIndex,
    Pair,
    escape,
    exact_patterns,
    generalize,
    grid_template,
    grouped,
    template_family,
    widenings,
)
from paramtree._rules.writing.recipe_steps import Options, Step, steps_for, usual_layout
from paramtree._rules.writing.recipes import Recipe, Stored

_MOST_SIBLINGS = 6
_SLOT = re.compile(r"\{[^}]*\}")
_STATISTICS = ("mean", "var")


class Written(NamedTuple):
    rules: list[Rule]
    left_out: set[str]
    """The leaves whose recipe no rule can express."""


def write_rules(recipes: Mapping[str, Recipe], stored: Collection[str]) -> list[Rule]:
    """Writes the rules that make each of a model's leaves by its recipe.

    `stored` has all the names that the rules will see. A recipe that no rule can express is left
    out, and one that changes nothing needs none.

    >>> from paramtree._core.leaves.layouts import Layout
    >>> turned = Layout.of_axes((8, 4), (1, 0))
    >>> recipes = {f"b{i}/kernel": Recipe((Stored(f"h.{i}.weight", (8, 4)),), turned) for i in "01"}
    >>> write_rules(recipes, ["h.0.weight", "h.1.weight"])
    [Linear("h.{i}", "b{i}")]
    """
    return write_under(("", ""), recipes, stored).rules


def write_under(prefixes: Pair, recipes: Mapping[str, Recipe], stored: Collection[str]) -> Written:
    """Writes rules as `write_rules` does, for a model whose outer prefix replaces the stored one.

    The last rule changes that prefix, for all the leaves that need nothing else.
    """
    old, new = prefixes

    def renamed(name: str) -> str:
        return new + name.removeprefix(old) if name.startswith(old) else name

    kept = {name: _kept_whole(recipe) for name, recipe in recipes.items()}
    idle = {name: source for name, source in kept.items() if source and renamed(source) == name}
    if idle:  # A map takes what it reads, so a leaf that it shares needs a map as well.
        taken = {x for name in recipes if name not in idle for x in recipes[name].stored}
        idle = {name: source for name, source in idle.items() if source not in taken}
    rounds, maps, names = steps_for({n: x for n, x in recipes.items() if n not in idle}, stored)
    left_out = recipes.keys() - idle.keys() - {name for step in maps for name in step.makes}
    index = NameIndex(names)
    rules = [rule for steps in rounds for rule in _preparing_rules(steps, names, index)]
    reads = Counter(name for step in maps for name in step.reads)
    prepared = (name for steps in rounds for step in steps for name in step.reads)
    rules += map(Drop, exact_patterns(names.difference(stored, reads, prepared), names))
    layers, moves = [], []
    for step in _with_shorthands(maps, names):
        if not _only_moves(step, reads):
            layers.append(step)
        elif renamed(step.source) == step.target and step.reads == [step.source]:
            idle[step.target] = step.source  # A `Take` has done all that it needs.
        else:
            moves.append(step)
    rules += map(Step.rule, _with_siblings(_repeated(layers, index)))
    if moves:
        moves = _with_siblings(_widest(_repeated(moves, index), index, NameIndex(recipes)))
    if all(name == source for name, source in idle.items()):
        return Written([*rules, *_with_renames(moves)], left_out)
    outer = Rename(f"{escape(old)}(.*)", new.replace("\\", r"\\") + r"\1")
    return Written([*rules, *map(Step.rule, moves), outer], left_out)


def _kept_whole(recipe: Recipe) -> str | None:
    """The name of the stored leaf that a recipe takes as it is, if it does."""
    source = recipe.parts[0]
    plain = (recipe.flip, recipe.scale, recipe.offset, recipe.stack) == ((), 1, 0, ())
    same = source.shape == recipe.layout.shape and not recipe.layout.moves
    return source.name if plain and same and isinstance(source, Stored) else None


def _only_moves(step: Step, reads: Mapping[str, int]) -> bool:
    """Whether a map keeps its leaves' values and last key, and is the only map to read them."""
    keeps = all(key == "layout" and re.search(r"\.\.\. -> .*\.\.\.$", x) for key, x in step.options)
    same_key = split_last(step.source)[1] == split_last(step.target)[1]
    return step.kind is Map and keeps and same_key and all(reads[x] == 1 for x in step.reads)


def _preparing_rules(steps: Sequence[Step], names: set[str], index: NameIndex) -> Iterator[Rule]:
    yield from map(Step.rule, _repeated([step for step in steps if step.kind is not Take], index))
    for group in grouped((step for step in steps if step.kind is Take), lambda x: x.options):
        for pattern in exact_patterns([step.source for step in group], names):
            yield Take(pattern, **dict(group[0].options))


def _with_shorthands(maps: Sequence[Step], names: Collection[str]) -> list[Step]:
    """Replaces the maps of a layer with the `Linear`, `Conv` or `Norm` that stands for them."""
    steps = {(step.source, step.target): step for step in maps}
    for main in maps:
        layer = _shorthand(main)
        if layer is None:
            continue
        followers = []
        for key, target in _followers(layer.kind, layer.target).items():
            source = f"{layer.source}.{key}"
            if (source, target) in steps:
                followers.append(steps[source, target])
            elif any(name.removesuffix("weight") + key in names for name in main.reads):
                break
        else:
            if all(_follows(layer, step) for step in followers):
                steps[main.source, main.target] = _covering(layer, [main, *followers])
                for step in followers:
                    del steps[step.source, step.target]
    return list(steps.values())


def _shorthand(main: Step) -> Step | None:
    """The shorthand whose main map this is, if there is one."""
    source, (target, _, key) = main.source.removesuffix(".weight"), main.target.rpartition("/")
    if source == main.source or not source or not target:
        return None
    if source.startswith(".") or target.startswith("/"):  # A shorthand would strip these.
        return None
    options = dict(main.options)
    kind: type[Shorthand]
    if key == "scale" and options.pop("scale", 1) == 1 and options.keys() <= {"offset"}:
        kind = Norm
    elif key == "kernel" and not options.pop("offset", 0) and "layout" in options:
        kind = Conv if " ... ->" in options["layout"] and "n o" in options["layout"] else Linear
        window = "... " if kind is Conv else ""
        usual = usual_layout(source, target, f"o n {window}".strip(), window + "n o")
        # `flip` can name axes only if the layout is there to give them those names.
        if options["layout"] == usual and options.get("flip", "...") == "...":
            del options["layout"]
    else:
        return None
    return Step(kind, source, target, tuple(options.items()), main.reads, main.makes)


def _followers(kind: type[Rule], target: str) -> dict[str, str]:
    """For each other stored key that a shorthand reads, the name that it makes of it."""
    followers = {"bias": f"{target}/bias"}
    if kind is Norm:
        module = re.sub(r"\Aparams(?=/|\Z)", "batch_stats", target)
        followers |= {f"running_{key}": f"{module}/{key}" for key in _STATISTICS}
    return followers


def _follows(layer: Step, step: Step) -> bool:
    """Whether a shorthand does to a bias or a statistic just what its own map does."""
    if layer.kind is Norm:
        return not step.options
    slots = ("x" + "".join(_SLOT.findall(name)) for name in (layer.source, layer.target))
    options = tuple(dict(step.options, layout=step.spelled).items())
    return _bias_meaning(layer.kind is Conv, *slots, layer.options) == _meaning(options)


@functools.lru_cache(maxsize=1024)
def _bias_meaning(convolves: bool, source: str, target: str, options: Options) -> object:
    bias = Step(Conv if convolves else Linear, source, target, options, (), ()).rule().maps[1]
    sizes = tuple((bias.sizes or {}).items())
    return _meaning(tuple((bias.arguments() | {"sizes": sizes}).items()))


@functools.lru_cache(maxsize=1024)
def _meaning(options: Options) -> object:
    """Describes a map's arguments, whatever the axes of its layout are called."""
    given = dict(options)
    text = f"{given['layout']}; {given.get('sizes', ())}; {given.get('flip', '')}"
    axes = list(dict.fromkeys(re.findall(r"[a-z]\w*", text)))
    text = re.sub(r"\b(?![ijkt]\b)[a-z]\w*", lambda axis: f"x{axes.index(axis[0])}", text)
    return text, given.get("scale", 1), given.get("offset", 0)


def _covering(step: Step, members: Sequence[Step], names: Pair | None = None) -> Step:
    """Returns a step that reads and makes all that its members do, perhaps under other names."""
    reads = [name for member in members for name in member.reads]
    makes = [name for member in members for name in member.makes]
    source, target = names or (step.source, step.target)
    return Step(step.kind, source, target, step.options, reads, makes)


def _repeated(steps: Sequence[Step], index: NameIndex) -> list[Step]:
    """Joins the steps of repeated layers."""
    seen: Counter[str] = Counter()

    def key(step: Step) -> Any:
        seen[step.source] += 1  # A tied leaf goes into two rules.
        return step.kind, step.options, template_family(step.source), seen[step.source]

    return [step for group in grouped(steps, key) for step in _generalized(group, index)]


def _generalized(group: Sequence[Step], index: NameIndex) -> Iterator[Step]:
    steps, kind = {(step.source, step.target): step for step in group}, group[0].kind
    ends = [""]
    if issubclass(kind, Shorthand):
        ends = [f".{key}" for key in ("weight", *_followers(kind, ""))]

    def is_exact(source: str, pairs: Sequence[Pair]) -> bool:
        meant = {name for pair in pairs for name in steps[pair].reads}
        return all(index.catches_only(source + end, meant) for end in ends)

    for names, pairs in generalize(list(steps), is_exact):
        yield _covering(group[0], [steps[pair] for pair in pairs], names)


def _with_siblings(steps: Sequence[Step]) -> list[Step]:
    """Joins the rules of repeated layers that are laid out alike, such as query, key and value."""

    def key(step: Step) -> Any:
        siblings = r"(.*[/.])\w+([/.](?:\w+|\{\*\}))" if step.kind is Map else r"(.*[/.])\w+()"
        source, target = (re.fullmatch(siblings, name) for name in (step.source, step.target))
        if source and target and re.search(r"\{\w", step.source):
            return step.kind, step.options, source.groups(), target.groups()
        return id(step)

    joined = []
    for group in grouped(steps, key):
        source = target = None
        if 1 < len(group) <= _MOST_SIBLINGS:
            source = grid_template([step.source for step in group], [("w", len(group))])
            target = grid_template([step.target for step in group], [("w", len(group))])
        joined += [_covering(group[0], group, (source, target))] if source and target else group
    return joined


def _widest(moves: Sequence[Step], stored: NameIndex, model: NameIndex) -> list[Step]:
    """For leaves that only move, picks the widest maps that catch no other leaf.

    That must hold on the model's side too, or the inverse would catch it.
    """
    forms = [[(x, step.options) for x in widenings(step.source, step.target)] for step in moves]
    members = defaultdict(list)
    for step, own in zip(moves, forms, strict=True):
        for form in own:
            members[form].append(step)

    chosen, covered = [], set[int]()
    for form in sorted(members, key=lambda form: (-len(members[form]), form[0][0].count("{"))):
        if not covered.isdisjoint(map(id, members[form])):
            continue
        wide = _covering(members[form][0], members[form], form[0])
        is_exact = stored.catches_only(wide.source, set(wide.reads))
        if is_exact and model.catches_only(wide.target, set(wide.makes)):
            chosen.append(wide)
            covered.update(map(id, members[form]))
    return chosen + [step for step in moves if id(step) not in covered]


def _with_renames(moves: Sequence[Step]) -> list[Rule]:
    """Writes maps as `Rename`s where no rename would catch what another makes. Those come last."""
    made = NameIndex(name for step in moves for name in step.makes)
    rules = []
    for step in moves:
        rule = step.rule()
        source = rule.names[0]
        plain = not (rule.layout or any(rule.lone_slots) or any(source.slots.values()))
        plain = plain and len(source.slots) == len(source.pieces) // 2  # No slot stands twice.
        safe = plain and made.catches_only(step.source, set(step.makes))
        rules.append(_rename(rule) if safe else rule)
    return sorted(rules, key=lambda rule: isinstance(rule, Rename))


def _rename(rule: Map) -> Rename:
    source, target = rule.names
    groups, pattern, replacement = list(source.slots), list(source.pieces), list(target.pieces)
    pattern[::2] = map(escape, pattern[::2])
    pattern[1::2] = ["(.*)" if slot == templates.ANY else r"(\d+)" for slot in pattern[1::2]]
    replacement[::2] = [text.replace("\\", r"\\") for text in replacement[::2]]
    replacement[1::2] = [f"\\{groups.index(slot) + 1}" for slot in replacement[1::2]]
    return Rename("".join(pattern), "".join(replacement))
