"""A match says which stored layers fill which of the model's, and in which layout.

One side may keep its layers in stacks, on one or two axes, where the other has them apart.
"""

import dataclasses
import functools
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import quoted
from paramtree._rules.writing.recipes import Cut, Joined, Recipe, Source
from paramtree._suggest import vocabulary
from paramtree._suggest.arrangements import Arrangement, Way, crosses_frameworks, find_arrangements
from paramtree._suggest.doubts import Doubt
from paramtree._suggest.families import Family

Pairs = Sequence[tuple[int, int]]
"""The index of each stored layer, with that of the model's layer that it goes to."""
Stack = tuple[tuple[int, int], ...]
"""The position and length of the axis that holds layers, and of any that holds their experts."""


class Fit(NamedTuple):
    """One way to rearrange each stored layer so that it has the shapes of the model's."""

    ways: Mapping[str, Way]
    """By role, the main leaf's first."""
    stack: Stack

    @property
    def way(self) -> Way:
        return next(iter(self.ways.values()))

    @property
    def transposed(self) -> bool | None:
        return self.way.transposed


@dataclasses.dataclass(eq=False)
class Match:
    """Fills some or all layers of one of the model's families from a stored family."""

    stored: Family
    model: Family
    pairs: Pairs
    fits: list[Fit] = dataclasses.field(default_factory=list)
    """The layouts that are not yet ruled out. The first is the choice."""
    doubts: list[Doubt] = dataclasses.field(default_factory=list)
    by_shape: bool = False
    """Whether it was chosen only as nothing else fits."""
    by_order: bool = False
    """Whether it was chosen as both sides' names say which of two norms runs first."""
    has_lookalike: bool = False
    """Whether an unplaced layer of its shape lies beside it, which it could be mistaken for."""

    @property
    def fit(self) -> Fit:
        return self.fits[0]

    @property
    def same_name(self) -> bool:
        return self.stored.path == self.model.path

    @functools.cached_property
    def words(self) -> frozenset[str]:
        return self.stored.words | self.model.words

    @property
    def unstacks(self) -> bool:
        return len(self.stored.layers) < len(self.model.layers)

    @property
    def is_usually_transposed(self) -> bool:
        """Whether just one side calls a matrix `weight`, as PyTorch does, and it is no table."""
        one_side = (self.stored.main_key == "weight") != (self.model.main_key == "weight")
        crossing = crosses_frameworks(self.stored, self.model)
        return crossing or (one_side and "embed" not in self.words)

    @property
    def is_surely_transposed(self) -> bool:
        return all(fit.transposed for fit in self.fits)

    def doubt(self, doubt: Doubt, *families: Family) -> None:
        """Adds a doubt that speaks of these families, or else of the stored one."""
        titles = [family.title for family in families or [self.stored]]
        self.doubts.append(doubt.about(quoted(titles, 4)))

    def names(self) -> tuple[set[str], set[str]]:
        """The stored leaves that it reads, and the model's that it fills."""
        ours, theirs = set(), set()
        for role in self.fit.ways:
            for i in {i for i, _ in self.pairs}:
                ours.update(self.stored.names(role, i))
            for j in {j for _, j in self.pairs}:
                theirs.update(self.model.names(role, j))
        return ours, theirs

    def arrangements(self, role: str, stack: Stack) -> list[dict[Way, Arrangement]]:
        """Finds the ways for one leaf of each pair. Pairs of equal shapes share their result."""
        ours, theirs = (
            list(zip(*(member.parts[role].shapes for member in family.members), strict=True))
            for family in (self.stored, self.model)
        )
        keys = [(ours[i], theirs[j]) for i, j in self.pairs]
        found = {key: self._arrangements(*key, role, stack) for key in set(keys)}
        return [found[key] for key in keys]

    def _arrangements(
        self, ours: Sequence[Shape], theirs: Sequence[Shape], role: str, stack: Stack
    ) -> dict[Way, Arrangement]:
        """Finds the ways between one layer's leaves, if the stacked side has the stack's axes."""
        stacked = ours if self.unstacks else theirs
        if any(shape[axis : axis + 1] != (length,) for shape in stacked for axis, length in stack):
            return {}
        layer = [without_stack(shape, stack) for shape in stacked]
        ours, theirs = (layer, theirs) if self.unstacks else (ours, layer)
        return find_arrangements(ours, theirs, role, self.stored, self.model)

    def recipes(self, sources: Mapping[str, Source], role: str) -> dict[str, Recipe]:
        """Says how the chosen fit makes each of the model's leaves of one role."""
        way, stack = self.fit.ways[role], self.fit.stack
        stored_stack, model_stack = (stack, ()) if self.unstacks else ((), stack)
        if way.stacks and way.fused_axis is not None and self.stored.fused:
            model_stack += ((_in_stack(way.fused_axis, model_stack), len(self.stored.fused)),)
        parts: dict[str, list[Source]] = defaultdict(list)
        layouts, taken = {}, Counter[int]()
        for (i, j), options in zip(self.pairs, self.arrangements(role, stack), strict=True):
            arrangement = options[way]
            read = [sources[name] for name in self.stored.names(role, i)]
            made = _cut_or_joined(read, arrangement, stored_stack)
            for at, name in enumerate(self.model.names(role, j)):
                parts[name] += [_layer(source, stored_stack, taken[i]) for source in made[at]]
                layouts[name] = arrangement.layouts[at]
            taken[i] += 1
        recipes = {}
        for name, layout in layouts.items():
            flip: tuple[int, ...] = ()
            if way.kind == "deconvolution":
                axes = tuple(range(way.batched, len(layout.shape)))
                flip = axes[2:] if self.model.main_key == "weight" else axes[:-2]
            recipes[name] = Recipe(tuple(parts[name]), layout, flip, stack=model_stack)
        return recipes


def _cut_or_joined(read: list[Source], how: Arrangement, stack: Stack) -> list[list[Source]]:
    """Returns, for each leaf that an arrangement makes, what it is made from."""
    if how.axis is None:
        return [read]
    axis = _in_stack(how.axis, stack)
    if len(read) > 1:
        return [[Joined(tuple(read), axis, how.groups)]]
    spans = itertools.pairwise(itertools.accumulate(how.lengths, initial=0))
    return [[Cut(read[0], axis, start, stop, how.groups)] for start, stop in spans]


def without_stack(shape: Shape, stack: Stack) -> Shape:
    """The shape of one layer of a stack."""
    axes = dict(stack)
    return tuple(length for at, length in enumerate(shape) if at not in axes)


def _in_stack(axis: int, stack: Stack) -> int:
    """Where an axis of one layer lies in the stack."""
    for position, _ in sorted(stack):
        if position <= axis:
            axis += 1
    return axis


def _layer(source: Source, stack: Stack, number: int) -> Source:
    """Cuts one layer out of a stack."""
    for axis, length in reversed(stack):
        number, at = divmod(number, length)
        source = Cut(source, axis, at, at + 1)
    return source


def find_matches(stored: Family, model: Family, *, loose: bool) -> Iterator[Match]:
    """Yields each pairing of two families' layers under which they fit, with all its fits.

    With `loose`, one may have a bias that the other lacks.
    """
    roles = sorted(
        stored.parts.keys() & model.parts.keys(), key=lambda role: (role != "main", role)
    )
    others = stored.parts.keys() ^ model.parts.keys()
    if not roles or "main" in others or (others and not loose) or (stored.fused and model.fused):
        return
    for pairs in _pairings(stored, model):
        match = Match(stored, model, pairs)
        for stack in _stacks(match):
            common = {}
            for role in roles:
                each = list({id(x): x for x in match.arrangements(role, stack)}.values())
                common[role] = [way for way in each[0] if all(way in other for other in each)]
            if all(common.values()):
                first = {role: ways[0] for role, ways in common.items()}
                match.fits += [Fit(first | {roles[0]: way}, stack) for way in common[roles[0]]]
        if match.fits:
            yield match


def _pairings(stored: Family, model: Family) -> Iterator[Pairs]:
    """Pairs layers in order if there are as many, or else several with each stack."""
    ours, theirs = len(stored.numbers), len(model.numbers)
    if ours == theirs or 1 in (ours, theirs):
        yield [(at % ours, at % theirs) for at in range(max(ours, theirs))]
    else:
        # As with the experts of each block: one number picks the stack, and the other the place.
        many, stacks = (stored, model) if ours > theirs else (model, stored)
        for column, values in _stack_columns(many, stacks).items():
            stack = {value: at for at, value in enumerate(values)}
            pairs = [(at, stack[numbers[column]]) for at, numbers in enumerate(many.numbers)]
            yield pairs if many is stored else [(j, i) for i, j in pairs]


def _stack_columns(many: Family, stacks: Family) -> dict[int, list[str]]:
    """Finds which of two numbers picks the stack, with its values.

    If both have the right count, as with 8 blocks of 8 experts, the word before each decides, and
    then its values. Both are returned if neither does.
    """
    grid = _grid(many.numbers)
    theirs = [(_counted(stacks, at), values) for at, values in _grid(stacks.numbers).items()]
    scores = {
        at: max([(False, False), *((_counted(many, at) == w, values == v) for w, v in theirs)])
        for at, values in grid.items()
        if len(grid) == 2 and len(values) == len(stacks.numbers)
    }
    return {at: grid[at] for at, score in scores.items() if score == max(scores.values())}


def _counted(family: Family, at: int) -> frozenset[str]:
    """The meaningful words of the key that a number belongs to."""
    return vocabulary.words(re.split(r"[/.]", family.pieces[at].rstrip("/._"))[-1])


def _grid(numbers: Sequence[tuple[str, ...]]) -> dict[int, list[str]]:
    """The values of each number that varies, by its place, if all their combinations occur.

    >>> _grid([("0", "7", "0"), ("0", "7", "1"), ("1", "7", "0"), ("1", "7", "1")])
    {0: ['0', '1'], 2: ['0', '1']}
    """
    columns = (list(dict.fromkeys(column)) for column in zip(*numbers, strict=True))
    grid = {at: values for at, values in enumerate(columns) if len(values) > 1}
    return grid if math.prod(map(len, grid.values())) == len(numbers) else {}


def _stacks(match: Match) -> list[Stack]:
    """Lists the ways in which the side with fewer layers may stack the other's."""
    many, side = (match.model, 1) if match.unstacks else (match.stored, 0)
    first = match.pairs[0][1 - side]
    numbers = [many.numbers[pair[side]] for pair in match.pairs if pair[1 - side] == first]
    if len(numbers) == 1:
        return [()]
    stacks: list[Stack] = [((0, len(numbers)),), ((1, len(numbers)),)]
    lengths = list(map(len, _grid(numbers).values()))
    if len(lengths) == 2:
        stacks += [tuple(zip(axes, lengths, strict=True)) for axes in ((0, 1), (1, 0))]
    return stacks
