"""Writes matches as rules that a person would be glad to paste: few, and general."""

import bisect
import dataclasses
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from paramtree._core.names.names import common_start, last_key
from paramtree._rules.basic import templates
from paramtree._rules.basic.layouts import REST, Layout, Side
from paramtree._rules.basic.rules import Map, Rename, Rule
from paramtree._rules.basic.shorthands import Conv, Linear, Norm, Shorthand
from paramtree._suggest.candidate_layouts import (
    CONVOLUTION,
    DECONVOLUTION,
    SAME,
    TRANSPOSE,
    crosses_frameworks,
    flips,
)
from paramtree._suggest.exact_patterns import escape
from paramtree._suggest.matches import Match
from paramtree._suggest.templates import match_templates, stack_slots

_LEADING = ((), (0,), (0, 1))
"""The stack axes that a rule assumes."""
_MOST_WORDS = 6
_SIBLING = re.compile(r"(.*[/.])\w+()")
_SIBLING_LEAF = re.compile(r"(.*[/.])\w+([/.](?:\w+|\{\*\}))")


class _Link(NamedTuple):
    """The map for one role of a match, with the names that it reads and those that it makes."""

    rule: Map
    stored: Sequence[str]
    model: Sequence[str]
    moves_only: bool
    """Whether the leaf keeps its layout and its last key."""


def general_rules(
    matches: Sequence[Match],
    stored: Collection[str],
    model: Collection[str],
    shared: Collection[str],
    *,
    renames: bool,
) -> Iterator[list[Rule]]:
    """Yields ways to write the matches as few rules, the neatest first.

    A general rule may catch more than was meant, so the caller tries them out. `stored` has all
    the names that the rules will see, `model` all that they leave, and `shared` those that several
    matches read. Without `renames`, all the rules are maps.
    """
    layers: list[Shorthand | Map] = []
    moves: list[_Link] = []
    sharing = Counter(family.pieces for family in {m.stored for m in matches})
    reads_shared = [m for m in matches if shared and any(n in shared for n in m.stored_names())]
    others = sorted((m for m in matches if m not in reads_shared), key=lambda m: m.model.order)
    for match in [*reads_shared, *others]:
        # Where several kinds of layer share a name, as in a `Sequential`, `{i}` would match all.
        literal = sharing[match.stored.pieces] > 1 and not match.stored.quantity
        links = list(_links(match, shared, literal=literal))
        if all(link.moves_only for link in links):
            moves += links
        elif shorthand := _shorthand(match, links):
            layers.append(shorthand)
        else:
            layers += [link.rule for link in links]
    maps = _merged(_generalised(moves, sorted(stored), sorted(model)) if moves else [])
    general = [_as_rename(rule) or rule for rule in maps] if renames else maps
    yield [*_merged(layers), *sorted(general, key=lambda rule: isinstance(rule, Rename))]
    if general != maps:  # One rename may catch what another has made.
        yield [*_merged(layers), *maps]


def literal_rules(matches: Sequence[Match], shared: Collection[str]) -> list[Rule]:
    """Writes a map for each role that lists its layers, so that none can catch other leaves."""
    return [link.rule for match in matches for link in _links(match, shared, literal=True)]


def _links(match: Match, shared: Collection[str], *, literal: bool) -> Iterator[_Link]:
    """Yields a map for each role that must change. With `literal`, it lists its layers."""
    crossing = crosses_frameworks(match.stored, match.model)
    for role, layout in match.fit.layouts.items():
        links = zip(match.pairs, match.links(role), strict=True)
        moved = [
            (x, old, new)
            for x, (old, new) in links
            if old != new or layout != SAME or old[0] in shared
        ]
        if not moved:
            continue
        source, target = match_templates(match, [pair for pair, *_ in moved], literal=literal)
        ours, theirs = match.stored.parts[role], match.model.parts[role]
        moves_only = layout == SAME and ours.key == theirs.key and moved[0][1][0] not in shared
        rank = min(len(ours.shapes[0]), len(theirs.shapes[0]))
        if layout == SAME and role == "main" and crossing and rank == 2:
            layout = Layout(TRANSPOSE.right, TRANSPOSE.right)  # Says that no transpose is meant.
        rule = Map(
            ours.collection + source + ours.suffix,
            theirs.collection + target + theirs.suffix,
            _layout(match, layout),
            flip="..." if flips(layout) else None,
        )
        stored = {name for _, old, _ in moved for name in old}
        model = {name for _, _, new in moved for name in new}
        yield _Link(rule, list(stored), list(model), moves_only)


def _layout(match: Match, layout: Layout) -> str | None:
    """A map's einops pattern: one layer's layout and the stack axis. None if it is the default."""
    axes = match.fit.stack_axes
    if layout == SAME and axes in _LEADING:
        return None
    if layout == SAME and axes == (1,):
        layout = Layout(*[(("a",), (REST,))] * 2)

    def stacked(side: Side) -> Side:
        for axis, slot in sorted(zip(axes, stack_slots(match), strict=False)):
            side = (*side[:axis], (slot,), *side[axis:])
        return side

    if len(match.stored.numbers) < len(match.model.numbers):
        return str(Layout(stacked(layout.left), layout.right))
    return str(Layout(layout.left, stacked(layout.right)))


def _shorthand(match: Match, links: Sequence[_Link]) -> Shorthand | None:
    """The `Linear`, `Conv` or `Norm` that stands for these maps, if there is one."""
    main = next((link.rule for link in links if link.rule.source.endswith(".weight")), None)
    if main is None or "/" not in main.target:
        return None
    source, (target, _, word) = main.source.removesuffix(".weight"), main.target.rpartition("/")
    layout = match.fit.layouts.get("main")
    usual = layout in (TRANSPOSE, CONVOLUTION) and match.fit.stack_axes in _LEADING
    rule: Shorthand
    if word == "kernel" and main.layout is not None:
        shorthand = Conv if layout in (CONVOLUTION, DECONVOLUTION) else Linear
        rule = shorthand(source, target, None if usual else str(main.layout), flip=main.flip)
    elif word == "scale" and all(link.rule.layout is None for link in links):
        rule = Norm(source, target)
    else:
        return None
    made = {(single.source, single.target) for single in rule.maps}
    return rule if made >= {(link.rule.source, link.rule.target) for link in links} else None


def _merged(rules: Sequence[Shorthand | Map]) -> list[Shorthand | Map]:
    """Joins the rules of sibling layers that have the same layout, such as query, key and value."""
    groups = defaultdict(list)
    for rule in rules:
        siblings = _SIBLING_LEAF if isinstance(rule, Map) else _SIBLING
        found = [siblings.fullmatch(name) for name in (rule.source, rule.target)]
        around = [each.groups() for each in found if each]
        alone = len(around) < 2 or not re.search(r"\{\w", rule.source)
        key = (type(rule), *map(rule.arguments().get, ("layout", "flip")), *around)
        groups[id(rule) if alone else key].append((rule, around))
    merged: list[Shorthand | Map] = []
    for group in groups.values():
        (first, around), members = group[0], [rule for rule, _ in group]
        if 1 < len(group) <= _MOST_WORDS:
            source = _either([rule.source for rule in members], around[0][1])
            target = _either([rule.target for rule in members], around[1][1])
            if source and target:
                members = [dataclasses.replace(first, source=source, target=target)]
        merged += members
    return merged


def _either(names: Sequence[str], end: str) -> str:
    """One template for names that differ in a word before `end`, or an empty string."""
    names = [name.removesuffix(end) for name in names]
    start = re.sub(r"[^/._]*$", "", common_start(names))
    words = [name[len(start) :] for name in names]
    distinct = all(words) and len(set(words)) == len(words)
    return f"{start}{{w:{','.join(words)}}}{end}" if distinct else ""


def _generalised(links: Sequence[_Link], stored: Sequence[str], model: Sequence[str]) -> list[Map]:
    """For leaves that are only renamed, picks the widest maps that catch no other leaf.

    That must hold on the model's side too, or the inverse would catch it.
    """
    targets: dict[tuple[str, str, Any], set[str]] = defaultdict(set)
    members: dict[tuple[str, str, Any], set[str]] = defaultdict(set)
    options = [[(*form, link.rule.layout) for form in _widenings(link.rule)] for link in links]
    for link, forms in zip(links, options, strict=True):
        for form in forms:
            members[form].update(link.stored)
            targets[form].update(link.model)
    safe = {form for form, names in members.items() if _count(form[0], stored) == len(names)}
    safe = {form for form in safe if _count(form[1], model) == len(targets[form])}
    chosen = dict.fromkeys(
        max([f for f in forms if f in safe] or forms[:1], key=lambda form: len(members[form]))
        for forms in options
    )
    return [Map(*form) for form in chosen]


def _widenings(rule: Map) -> Iterator[tuple[str, str]]:
    """Yields a map's two templates, then wider ones with more of their common end as `{*}`.

    Each also comes with the last key kept, for when only that tells its leaves from others.
    """
    yield rule.source, rule.target
    for length in range(1, min(len(rule.source), len(rule.target)) + 1):
        source, target, tail = rule.source[:-length], rule.target[:-length], rule.source[-length:]
        if not rule.target.endswith(tail) or re.search(r"\{\w+:", tail):
            return
        starts_key = all(form[-1:] in "/." for form in (source, target))
        starts_number = (
            tail[0].isdigit() and (source[-1:] + target[-1:]).replace("_", "a").isalpha()
        )
        if (starts_key or starts_number) and tail.count("{") == tail.count("}"):
            yield source + "{*}", target + "{*}"
            if (key := last_key(tail)) and "}" not in key:
                yield source + "{*}" + key, target + "{*}" + key


def _count(template: str, ordered: Sequence[str]) -> int:
    """Counts the names in a sorted list that a template matches."""
    parsed = templates.parse(template)
    start = parsed.pieces[0]
    after = (ordered[at] for at in range(bisect.bisect_left(ordered, start), len(ordered)))
    near = itertools.takewhile(lambda name: name.startswith(start), after)
    return sum(1 for name in near if parsed.regex.fullmatch(name))


def _as_rename(rule: Shorthand | Map) -> Rename | None:
    """The `Rename` that does the same as a rule, if there is one."""
    if not isinstance(rule, Map):
        return None
    source, target = rule.names
    if rule.layout or any(rule.lone_slots) or any(source.slots.values()):
        return None
    groups, pattern, replacement = list(source.slots), list(source.pieces), list(target.pieces)
    pattern[::2] = map(escape, pattern[::2])
    pattern[1::2] = ["(.*)" if slot == templates.ANY else r"(\d+)" for slot in pattern[1::2]]
    replacement[::2] = [text.replace("\\", r"\\") for text in replacement[::2]]
    replacement[1::2] = [f"\\{groups.index(slot) + 1}" for slot in replacement[1::2]]
    return Rename("".join(pattern), "".join(replacement))
