"""Turns recipes into steps: rules for one layer each, which `rule_writer` then joins.

One `Map` can stack layers, join equal parts, and cut a leaf into all its equal parts. Whatever else
a recipe does takes a preparing rule, such as `Split`, which gives its results names of their own.
"""

import dataclasses
import itertools
import math
import re
import string
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._core.names.names import last_key, parent_of, split_last
from paramtree._rules.basic.combining import Combine
from paramtree._rules.basic.rules import Map
from paramtree._rules.basic.shorthands import Shorthand
from paramtree._rules.basic.slices import Concat, Split, Take
from paramtree._rules.writing.layout_patterns import (
    InexpressibleError,
    SlotAxis,
    Slots,
    pattern_for,
)
from paramtree._rules.writing.name_templates import NameIndex, grid_template, grouped
from paramtree._rules.writing.recipes import Cut, Joined, Picked, Recipe, Source, Stored, sources_in

Options = tuple[tuple[str, Any], ...]
"""A rule's arguments, other than its names."""

_TEMPLATE_SYNTAX = re.compile(r"[{}\n]")
_BARE_SLOTS = "ijk"
_SLOT = re.compile(r"\{(\w)")


@dataclasses.dataclass(slots=True)
class Step:
    """A rule, with the names that it reads and those that it makes."""

    kind: Any
    source: str
    target: str
    options: Options
    reads: Sequence[str]
    makes: Sequence[str]
    spelled: str = ""
    """A map's layout, with every axis named."""

    def rule(self) -> Any:
        """Makes the rule, which is of this `kind`."""
        arguments = dict(self.options)
        if "sizes" in arguments and issubclass(self.kind, Map | Shorthand):
            arguments["sizes"] = dict(arguments["sizes"])
        return self.kind(self.source, self.target, **arguments)


class Steps(NamedTuple):
    """All the steps for some recipes."""

    preparing: list[list[Step]]
    """In rounds, of which each may read what those before it made."""
    maps: list[Step]
    names: set[str]
    """The stored names, and those that the preparing steps make."""


class _Reading(NamedTuple):
    """What one map would read for a recipe, and where the leaf lies among that map's targets."""

    bases: tuple[Source, ...]
    slots: Slots
    place: tuple[int, ...] = ()


def steps_for(recipes: Mapping[str, Recipe], stored: Collection[str]) -> Steps:
    """Finds the steps that make each recipe that rules can express, with few preparing ones."""
    used_up: set[Source] = set()
    while True:
        readings = {name: _reading(recipe, used_up) for name, recipe in recipes.items()}
        needed = {x: name for name, reading in readings.items() for x in reading.bases if x.inputs}
        prepared = _Preparations(needed, stored)
        if not used_up >= prepared.users.keys():
            used_up |= prepared.users.keys()
            continue
        names = {*stored, *prepared.names.values()}
        index, maps, stuck = NameIndex(names), [], []
        for leaves in _sharing_a_map(recipes, readings):
            try:
                maps.append(_map(recipes[leaves[0]], readings, leaves, prepared, index))
            except InexpressibleError:
                stuck += leaves
        if not stuck:
            return Steps(prepared.rounds(), maps, names)
        # Preparing rules then do the innermost cut or join that was left to each such map.
        cut = (name for name in stuck if readings[name].bases != recipes[name].parts)
        inputs = {base for name in cut for base in readings[name].bases}
        if inputs <= used_up:
            recipes = {name: recipes[name] for name in recipes if name not in stuck}
            used_up = set()
        else:
            used_up |= inputs


def _reading(recipe: Recipe, used_up: Collection[Source]) -> _Reading:
    """Leaves to the map the recipe's last join or its last cuts, if their parts are equal."""
    parts, first = recipe.parts, recipe.parts[0]
    letters = iter(_BARE_SLOTS)
    slots = Slots(stacked=tuple(SlotAxis(next(letters), *axis) for axis in recipe.stack))
    if isinstance(first, Joined) and first.axis is not None:
        inputs = tuple(source for part in parts for source in part.inputs)
        alike = all(isinstance(part, Joined) and part[1:] == first[1:] for part in parts)
        if alike and all(x.shape == inputs[0].shape and x not in used_up for x in inputs):
            joined = SlotAxis("t", first.axis, len(first.inputs), first.groups)
            return _Reading(inputs, slots._replace(joined=(joined,)))
    place: tuple[int, ...] = ()
    while isinstance(first, Cut) and len(slots.cut) < len(_BARE_SLOTS) - len(recipe.stack):
        whole, axis, start, stop, groups = first
        step = stop - start
        even = start % step == 0 and whole.shape[axis] % step == 0
        fused = any(slot.name == "t" for slot in slots.cut)
        alike = all(isinstance(x, Cut) and x[1:] == first[1:] for x in parts)
        if not (even and alike) or (fused and step > 1) or axis in (x.axis for x in slots.cut):
            break
        if any(part.inputs[0] in used_up for part in parts):
            break
        slot = SlotAxis("t" if step > 1 else next(letters), axis, whole.shape[axis] // step, groups)
        slots, place = slots._replace(cut=(slot, *slots.cut)), (start // step, *place)
        parts, first = tuple(part.inputs[0] for part in parts), whole
    return _Reading(parts, slots, place)


def _sharing_a_map(
    recipes: Mapping[str, Recipe], readings: Mapping[str, _Reading]
) -> list[list[str]]:
    """Groups the leaves that are parts of the same stored ones, and are made alike."""
    seen: Counter[_Reading] = Counter()

    def key(name: str) -> Any:
        reading, recipe = readings[name], recipes[name]
        if not reading.place:
            return name
        seen[reading] += 1  # A part that is read twice takes two maps.
        way = recipe.layout.simplified(), recipe.flip, recipe.scale, recipe.offset
        return reading.bases, reading.slots, way, seen[reading]

    return [sorted(names, key=lambda name: readings[name].place) for names in grouped(recipes, key)]


def _map(
    recipe: Recipe,
    readings: Mapping[str, _Reading],
    targets: Sequence[str],
    prepared: "_Preparations",
    index: NameIndex,
) -> Step:
    """Writes the map that makes some leaves. Raises an `InexpressibleError` if none does."""
    bases, slots, _ = readings[targets[0]]
    sources = [prepared.name_of(base) for base in bases]
    complete = len(targets) == math.prod(slot.length for slot in slots.cut)
    if not complete or any(map(_TEMPLATE_SYNTAX.search, (*sources, *targets))):
        raise InexpressibleError
    gathered = [(slot.name, slot.length) for slot in (*slots.stacked, *slots.joined)]
    source = grid_template(sources, gathered, _BARE_SLOTS)
    if source and gathered and not index.catches_only(source, set(sources)):
        source = grid_template(sources, gathered)
    target = grid_template(targets, [(slot.name, slot.length) for slot in slots.cut], _BARE_SLOTS)
    if source is None or target is None:
        raise InexpressibleError
    pattern = pattern_for(recipe.parts[0].shape, recipe.layout, recipe.flip, slots)
    layout, usual = pattern.general, usual_layout(source, target, "...", "...")
    rank = len(recipe.layout.shape)
    is_unstated = rank == 2 or (layout == usual and rank + len(recipe.stack) > 1)
    if is_unstated and layout != pattern.layout and _crosses_frameworks([*sources, *targets]):
        layout = pattern.layout  # Says of matrices that stay as they are that this is meant.
    options = {"layout": layout, "sizes": pattern.sizes, "flip": pattern.flip}
    if layout == usual:
        del options["layout"]
    given: Options = tuple((key, value) for key, value in options.items() if value)
    if (recipe.scale, recipe.offset) != (1, 0):
        given += ("scale", recipe.scale), ("offset", recipe.offset)
    return Step(Map, source, target, given, sources, targets, pattern.layout)


def usual_layout(source: str, target: str, left: str, right: str) -> str:
    """Writes a layout in which the slots lead, as they do where a rule states none."""
    return " ".join([*_SLOT.findall(target), left, "->", *_SLOT.findall(source), right])


def _crosses_frameworks(names: Sequence[str]) -> bool:
    """Whether a map is between a weight and a kernel, which an alignment wants a layout for."""
    has_weight = any(name.endswith("weight") for name in names)
    return has_weight and any(x.endswith("kernel") or split_last(x)[1] == "w" for x in names)


class _Preparations:
    """Names the parts, sums and concatenations of stored leaves, and has the steps for them."""

    def __init__(self, needed: Mapping[Source, str], stored: Collection[str]) -> None:
        """`needed` has each source that a map will read, with a leaf that it goes to."""
        self._needed, self._taken = needed, set(stored) if needed else set()
        sources = dict.fromkeys(x for source in needed for x in sources_in(source))
        self.users: dict[Source, list[Source]] = defaultdict(list)
        for source in sources:
            for part in source.inputs:
                self.users[part].append(source)
        self.names: dict[Source, str] = {}
        self._steps: dict[int, list[Step]] = defaultdict(list)
        for source in sources:
            if isinstance(source, Stored):
                self.names[source] = source.name
            elif source not in self.names and all(part in self.names for part in source.inputs):
                self._steps[_depth(source)] += self._steps_for(source)

    def name_of(self, source: Source) -> str:
        """The name under which a map can read a source. A preparing rule uses up what it reads."""
        if source in self.users or (source.inputs and source not in self.names):
            raise InexpressibleError
        return source.name if isinstance(source, Stored) else self.names[source]

    def rounds(self) -> list[list[Step]]:
        return [self._steps[depth] for depth in sorted(self._steps)]

    def _steps_for(self, source: Cut | Joined | Picked) -> Iterator[Step]:
        """Yields the step that makes a source, if one can, and names what it makes."""
        reads = [self.names[part] for part in source.inputs]
        if isinstance(source, Cut):
            yield from self._split(source, reads[0])
        elif any(len(self.users[part]) > 1 for part in source.inputs):
            return
        elif isinstance(source, Picked):
            self.names[source] = reads[0]
            options: Options = ("indices", source.positions), ("axis", source.axis)
            yield Step(Take, reads[0], reads[0], options, reads, reads)
        elif listed := grid_template(reads, [("t", len(reads))]):
            name = self._new_name(source, reads[0], "sum" if source.axis is None else "joined")
            self.names[source] = name
            if source.axis is None:
                yield Step(Combine, listed, name, (("function", "sum"),), reads, [name])
            else:
                sizes = tuple(part.shape[source.axis] for part in source.inputs)
                options = ("axis", source.axis), ("sizes", sizes), ("groups", source.groups)
                yield Step(Concat, listed, name, options, reads, [name])

    def _new_name(self, source: Source, like: str, word: str) -> str:
        """Names a source after the layer that it goes to, or else by a word.

        The last key stays, since the shorthand rules look for it.
        """
        layer, key = parent_of(like), last_key(like)
        goal = split_last(parent_of(self._needed.get(source, "")))[1]
        name = split_last(layer)[0] + (goal if goal.isidentifier() else word) + key
        if not layer or name in self._taken:
            name = like
            while name in self._taken:
                name = f"{split_last(name)[0]}{word}.{split_last(name)[1]}"
        self._taken.add(name)
        return name

    def _split(self, cut: Cut, name: str) -> Iterator[Step]:
        """Cuts a leaf into parts among which are all those in use, unless these overlap."""
        users = self.users[cut.whole]
        edges = {0, cut.whole.shape[cut.axis]}.union(*(x[2:4] for x in users if isinstance(x, Cut)))
        parts = [cut._replace(start=a, stop=b) for a, b in itertools.pairwise(sorted(edges))]
        makes = [self._new_name(part, name, _letters(at)) for at, part in enumerate(parts)]
        listed = grid_template(makes, [("t", len(makes))])
        if listed and set(users) <= set(parts):
            self.names.update(zip(parts, makes, strict=True))
            sizes = tuple(part.stop - part.start for part in parts)
            options = (
                ("sizes", len(sizes) if len(set(sizes)) == 1 else sizes),
                ("axis", cut.axis),
                ("groups", cut.groups),
            )
            yield Step(Split, name, listed, options, [name], makes)


def _depth(source: Source) -> int:
    return 1 + max(map(_depth, source.inputs), default=0)


def _letters(number: int) -> str:
    """Counts in letters, since the numbers in a name stand for its layer."""
    rest, last = divmod(number, len(string.ascii_lowercase))
    return (_letters(rest - 1) if rest else "part_") + string.ascii_lowercase[last]
