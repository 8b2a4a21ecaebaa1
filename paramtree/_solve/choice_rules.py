"""Writes the choices for a model's leaves as few rules."""

import dataclasses
import itertools
import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._core.names.names import NUMBER
from paramtree._rules.basic.combining import Combine
from paramtree._rules.basic.rules import Drop, Map, Rule
from paramtree._rules.basic.shorthands import Conv, Linear, Norm, Shorthand
from paramtree._rules.basic.slices import Concat, Split
from paramtree._rules.writing.name_templates import exact_patterns
from paramtree._solve.choices import Choice, Combined, Material, Stored
from paramtree._solve.name_templates import matches_only, stack_template, templates
from paramtree._solve.slots import Slot
from paramtree._suggest import vocabulary

Layers = Sequence[tuple[Slot, Choice]]
"""The choices for one leaf: one, or one for each layer of a stack, in order."""


class Written(NamedTuple):
    rules: list[Rule]
    leaves: set[str]
    """The model's leaves that the rules fill."""
    used: set[str]
    """The stored leaves that they read."""
    unused_parts: list[str]
    """The parts of those leaves that they cut off and drop."""


def write_choices(chosen: Mapping[str, Layers], stored: Collection[str]) -> Written:
    """Writes rules for each leaf whose choices rules can express. `stored` has all stored names."""
    names = _Names([choice.material for layers in chosen.values() for _, choice in layers], stored)
    chosen = {name: layers for name, layers in chosen.items() if _is_writable(name, layers, names)}
    materials = [choice.material for layers in chosen.values() for _, choice in layers]
    names = _Names(materials, stored)
    rows, maps = defaultdict(list), []
    repeats: Counter[str] = Counter()
    weights = {names.of(xs[0][1].material): str(_options(*xs[0])) for xs in chosen.values()}
    for name, layers in chosen.items():
        sources = [names.of(choice.material) for _, choice in layers]
        options = _options(*layers[0])
        if layers[0][0].layer is not None:
            maps.append(Map(stack_template(sources, names.all), name, **options))
        else:
            repeats[sources[0]] += 1  # A tied leaf goes into two rules.
            last = name.rpartition("/")[2]
            # The leaves of a layer are grouped alike, so that one shorthand can cover them.
            layer = weights.get(sources[0].rpartition(".")[0] + ".weight")
            key = str(options), layer, repeats[sources[0]], last in vocabulary.ROLES and last
            rows[key].append(([sources[0], name], options))
    for group in rows.values():
        found = _generalised(((row, "") for row, _ in group), names.all)
        maps += [Map(source, target, **group[0][1]) for (source, target), _ in found]
    drops = map(Drop, exact_patterns(names.unused, names.all))
    used = {leaf.name for material in materials for leaf in material.leaves}
    rules = [*names.rules(), *drops, *_with_shorthands(maps, names.all)]
    return Written(rules, set(chosen), used, names.unused)


def _is_writable(name: str, layers: Layers, names: "_Names") -> bool:
    """One rule fills a stack, so its layers must be alike, and each have a source of its own."""
    materials = [choice.material for _, choice in layers]
    texts = [name, *(leaf.name for material in materials for leaf in material.leaves)]
    return (
        not any(re.search(r"[{},\n]", text) for text in texts)
        and len({str(_options(*layer)) for layer in layers}) == 1
        and len(set(materials)) == len(materials)
        and all(map(names.can_make, materials))
    )


def _options(slot: Slot, choice: Choice) -> dict[str, Any]:
    """Returns the arguments of the `Map` for a choice, other than its names."""
    written = choice.pattern()
    assert written is not None
    pattern, lengths, flip = written
    left, right = (re.findall(r"\(.*?\)|\S+", side) for side in pattern.split(" -> "))
    # The two shapes give an axis that stands alone on either side, and then the last of a group.
    known = set(left + right)
    sizes: dict[str, int] = {}
    for group in (re.findall(r"\w+", group) for group in left + right):
        sizes |= {axis: lengths[axis] for axis in [x for x in group if x not in known][1:]}
        known.update(group)
    if slot.layer is not None:
        right.insert(slot.axis, "i")
    plain = left == [axis for axis in right if axis != "i"] and not (slot.axis or flip)
    return {
        "layout": None if plain and len(left) != 2 else f"{' '.join(left)} -> {' '.join(right)}",
        "sizes": sizes or None,
        "scale": choice.scale,
        "offset": choice.offset,
        "flip": " ".join(flip) or None,
    }


def _generalised(
    rows: Iterable[tuple[Sequence[str], Hashable]], stored: Collection[str]
) -> Iterator[tuple[list[str], Any]]:
    """Joins the rows of names that have one key, and whose first names differ only in numbers."""
    groups = defaultdict(list)
    for names, key in rows:
        groups[NUMBER.sub("0", names[0]), key].append(names)
    for (_, key), group in groups.items():
        yield templates(group, stored), key


class _Names:
    """Names the parts, sums and concatenations of stored leaves, and writes the rules for them."""

    def __init__(self, materials: Sequence[Material], stored: Collection[str]) -> None:
        cuts: dict[str, set[Stored]] = defaultdict(set)
        for leaf in (leaf for material in materials for leaf in material.leaves):
            cuts[leaf.name].add(leaf)
        self._names: dict[Material, str] = {}
        self._parts = {name: found for name in cuts if (found := _partition(cuts[name]))}
        for name, parts in self._parts.items():
            for at, part in enumerate(parts):
                self._names[part] = _derived(name, f"part_{_letters(at)}") if part.cut else name
        self._combined = list(dict.fromkeys(x for m in materials for x in _combinations(m)))
        # A preparing rule uses up what it reads, so nothing else can read that.
        direct = {material for material in materials if isinstance(material, Stored)}
        reads = Counter([*direct, *(part for each in self._combined for part in each.parts)])
        for each in self._combined:
            if all(part in self._names and reads[part] == 1 for part in each.parts):
                word = "sum" if each.axis is None else "joined"
                self._names[each] = _derived(self._names[each.parts[0]], word)
        self.all = {*stored, *self._names.values()}
        self.unused = [self._names[x] for xs in self._parts.values() for x in xs if x not in reads]

    def can_make(self, material: Material) -> bool:
        return material in self._names

    def of(self, material: Material) -> str:
        return self._names[material]

    def rules(self) -> list[Rule]:
        splits = (
            (
                [name, *map(self.of, parts)],
                (cut.axis, cut.groups, tuple(x.shape[cut.axis] for x in parts)),
            )
            for name, parts in self._parts.items()
            if (cut := parts[0].cut)
        )
        rules: list[Rule] = [
            Split(
                source, targets, len(sizes) if len(set(sizes)) == 1 else sizes, axis, groups=groups
            )
            for (source, *targets), (axis, groups, sizes) in _generalised(splits, self.all)
        ]
        joins = (
            ([*map(self.of, each.parts), self.of(each)], (each.axis, _lengths(each)))
            for each in sorted(self._combined, key=lambda each: each.axis is not None)
        )
        for (*sources, target), (axis, sizes) in _generalised(joins, self.all):
            summed = axis is None
            rules += [
                Combine(sources, target, "sum") if summed else Concat(sources, target, axis, sizes)
            ]
        return rules


def _lengths(joined: Combined) -> tuple[int, ...]:
    return tuple(part.shape[joined.axis or 0] for part in joined.parts)


def _combinations(material: Material) -> Iterator[Combined]:
    """Yields the sums and concatenations in a material, innermost first."""
    if isinstance(material, Combined):
        for part in material.parts:
            yield from _combinations(part)
        yield material


def _partition(uses: Collection[Stored]) -> list[Stored]:
    """Cuts a leaf into parts among which are all those in use. Empty if they overlap."""
    whole = Stored(*dataclasses.astuple(next(iter(uses)))[:2])
    cuts = [use.cut for use in uses if use.cut]
    if not cuts:
        return [whole]
    first = cuts[0]
    edges = sorted({0, whole.shape[first.axis], *(at for x in cuts for at in (x.start, x.stop))})
    parts = [whole.part(first._replace(start=a, stop=b)) for a, b in itertools.pairwise(edges)]
    return parts if set(uses) <= set(parts) else []


def _derived(name: str, word: str) -> str:
    """Puts a word before a name's last key, which the shorthand rules look for."""
    return re.sub(r"[^/.]*\Z", lambda key: f"{word}.{key[0]}", name, count=1)


def _letters(number: int) -> str:
    """Counts in letters, since the numbers in a name stand for its layer."""
    return (_letters(number // 26 - 1) if number >= 26 else "") + string.ascii_lowercase[
        number % 26
    ]


def _with_shorthands(maps: Sequence[Map], stored: Collection[str]) -> list[Rule]:
    """Replaces the maps of a layer with the `Linear`, `Conv` or `Norm` that stands for them."""
    rules: dict[Hashable, Rule] = {_meaning(single): single for single in maps}
    for main in maps:
        for rule in _shorthands(main):
            own = [_meaning(x) for x in rule.maps if not matches_only(x.source, (), stored)]
            if all(key in rules for key in own):
                rules = {
                    k: rule if k == own[0] else x for k, x in rules.items() if k not in own[1:]
                }
                break
    return list(rules.values())


def _shorthands(main: Map) -> Iterator[Shorthand]:
    source, (target, _, key) = main.source.removesuffix(".weight"), main.target.rpartition("/")
    if source == main.source or not target:
        return
    if key == "scale":
        yield Norm(source, target, offset=main.offset)
    elif key == "kernel" and isinstance(main.layout, str):
        yield Linear(source, target, scale=main.scale)
        kind: Callable[..., Shorthand] = Conv if len(main.full_layout.left) > 3 else Linear
        if re.fullmatch(r"o n ([hwd ]+) -> (i )?\1 n o", main.layout) and not main.flip:
            yield Conv(source, target, scale=main.scale)
        yield kind(source, target, main.layout, main.sizes, main.scale, flip=main.flip)


def _meaning(single: Map) -> Hashable:
    """Describes a map whatever its axes are called, and whether or not it spells out a window."""
    layout = re.sub(r"\b[hwd]( [hwd])*\b", "...", str(single.full_layout))
    layout = "same" if re.fullmatch(r"(.*) -> \1", layout) and " n" not in layout else layout
    axes = list(dict.fromkeys(re.findall(r"[a-z]\w*", layout)))
    layout = re.sub(r"[a-z]\w*", lambda axis: f"x{axes.index(axis[0])}", layout)
    sizes = tuple(sorted((axes.index(axis), n) for axis, n in (single.sizes or {}).items()))
    flip = bool(single.flip)
    return single.source, single.target, layout, sizes, single.scale, single.offset, flip
