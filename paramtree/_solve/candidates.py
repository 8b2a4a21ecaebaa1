"""Lists the recipes that could make a layer's weights, the likeliest first.

The likeliest are what the names suggest, and the leaves that the reference applies next. A weight
may be one such leaf, a part of one, or several that are joined, in any layout that fits.
"""

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.leaves.layouts import Layout, Shape, layouts_between
from paramtree._core.leaves.regions import replaced
from paramtree._core.names.names import NUMBER, split_last
from paramtree._rules.writing.layout_patterns import is_expressible
from paramtree._rules.writing.recipes import Cut, Joined, Picked, Recipe, Source, Stored, sources_in
from paramtree._solve.layers import MOST_PARTS, Assignment, Layer, Slot, count_runs
from paramtree._solve.reference import Reference

_MOST_WEIGHTS, _MOST_SOURCES, _MOST_NEIGHBOURS = 12, 24, 6
_SHIFTS = sorted(range(-_MOST_NEIGHBOURS, _MOST_NEIGHBOURS + 1), key=lambda n: (abs(n), -n))
"""How far from one weight to look for another: 0, 1, -1, 2, -2 and so on."""
_LAYOUTS_A_SOURCE = 4
"""So many more layouts of a likely source are tried, for each further source."""
_FAR = 2
"""Weights that the reference applies this many layers on are no likelier than any others."""
_MOST_COMBINATIONS = 5000


class Hints(NamedTuple):
    """What the draft from names says about the slots."""

    recipes: Mapping[Slot, Recipe]
    trusted: Collection[Slot]
    """Those about which it has no doubt. Only proof changes them."""
    arbitrary: Collection[Slot]
    """Those for which it chose a stored leaf by its shape alone."""

    def suggested(self, slot: Slot) -> Recipe | None:
        return None if slot in self.arbitrary else self.recipes.get(slot)


class _Taken:
    """Holds the sources that would read what a solved slot reads, or cut a leaf in another way."""

    def __init__(self, reference: Reference, solved: Assignment) -> None:
        self._reference, taken = reference, pieces(solved.values())
        self._cuts = [piece for piece in taken if isinstance(piece, Cut)]
        self.used_up = reference.used_up(taken)

    def __contains__(self, source: Source) -> bool:
        if not self.used_up.isdisjoint(self._reference.weights_in([source])):
            return True
        if not isinstance(source, Cut):
            return any(cut.whole == source for cut in self._cuts)
        return any(
            (cut.axis, cut.groups) != (source.axis, source.groups)
            or (cut.start < source.stop and source.start < cut.stop)
            for cut in self._cuts
            if cut.whole == source.whole
        )


class Candidates:
    """Proposes assignments for layers, and learns from those that prove right."""

    def __init__(self, reference: Reference, hints: Hints) -> None:
        self._reference, self._hints = reference, hints
        self._places = {weight: at for at, weight in enumerate(reference.weights)}
        self._proved: set[Hashable] = set()
        self._made: dict[tuple[Source, Shape], list[Source]] = {}

    def learn(self, layer: Layer, recipes: Assignment) -> None:
        """Puts first, from now on, what is made as these are."""
        for slot, recipe in recipes.items():
            if recipe:
                self._proved |= {_source_kind(layer, slot, recipe.parts[0]), _way(layer, recipe)}

    def assignments(self, layer: Layer, since: int, solved: Assignment) -> Iterator[Assignment]:
        """Yields recipes for a layer whose input follows from the reference's value at `since`."""
        drafted = {slot: self._hints.suggested(slot) for slot in layer.slots}
        if all(drafted.values()):
            yield drafted
        taken = _Taken(self._reference, solved)
        ranked = (
            self._around(layer, source, taken, rank)
            for rank, source in enumerate(self._sources(layer, since, taken))
        )
        for _, recipes in heapq.merge(*ranked, key=lambda item: item[0]):
            if recipes != drafted or None in drafted.values():
                yield recipes

    def others(self, layer: Layer, since: int, solved: Assignment) -> Iterator[Assignment]:
        """Yields what a solved layer might have instead: a sum of two biases, or other leaves.

        PyTorch's recurrent layers have two biases where one will do.
        """
        taken = pieces(solved.values())
        for slot in layer.slots[1:]:
            recipe = solved.get(slot)
            weights = self._reference.read_by([recipe])
            if recipe and [len(weight.shape) for weight in weights] == [1]:
                later = self._reference.weights[self._places[weights[0]] + 1 :][:_MOST_NEIGHBOURS]
                for other in later:
                    if other.shape == weights[0].shape and other not in taken:
                        for total in _sums(recipe.parts[0], other):
                            yield {slot: dataclasses.replace(recipe, parts=(total,))}
        yield from self.assignments(layer, since, solved)

    def _sources(self, layer: Layer, since: int, taken: _Taken) -> list[Source]:
        """Lists what a layer's first slot could be made from."""
        reference, slot = self._reference, layer.slots[0]
        used_up = taken.used_up
        distances = reference.distances(since, used_up)

        def rank(source: Source) -> tuple[int, bool, bool, bool]:
            weights = reference.weights_in([source])
            distance = min(_FAR, *(distances.get(weight, _FAR) for weight in weights))
            is_new = _source_kind(layer, slot, source) not in self._proved
            return distance, source in taken, source not in reference.uses, is_new

        nearest = sorted(
            reference.weights, key=lambda x: (distances.get(x, math.inf), x in used_up)
        )
        found = (self._made_from(weight, layer, slot) for weight in nearest)
        sources: list[Source] = []
        for more in itertools.islice(filter(None, found), _MOST_WEIGHTS):
            sources += more if len(sources) < _MOST_SOURCES else more[:1]
        drafted = self._hints.suggested(slot)
        first = drafted.parts if drafted and not drafted.stack else ()
        ranked = list(dict.fromkeys([*first, *sorted(sources, key=rank)]))
        return [x for at, x in enumerate(ranked) if at < _MOST_SOURCES or x in reference.uses]

    def _made_from(self, weight: Source, layer: Layer, slot: Slot) -> list[Source]:
        """Lists the sources of a slot's size that start with one of the reference's weights."""
        if (weight, slot.shape) not in self._made:
            self._made[weight, slot.shape] = list(dict.fromkeys(self._new_sources(weight, slot)))
        found = []
        for source in self._made[weight, slot.shape]:
            found += [*_interleaved(source, layer), source]
        return found

    def _new_sources(self, weight: Source, slot: Slot) -> Iterator[Source]:
        shape, size = weight.shape, math.prod(weight.shape)
        if size == slot.size:
            yield weight
        elif size < slot.size:
            yield from self._joins(weight, slot)
        elif size == slot.size * shape[0] and len(self._reference.uses[weight]) >= shape[0]:
            # The reference applies a stack a layer at a time.
            yield from (Cut(weight, 0, at, at + 1) for at in range(shape[0]))
        elif len(shape) <= len(slot.shape):
            sliced = self._reference.slices(weight)
            yield from (cut for cut in sliced if math.prod(cut.shape) == slot.size)
            yield from _cuts(weight, slot.size)

    def _joins(self, first: Source, slot: Slot) -> Iterator[Joined]:
        """Yields concatenations of a weight with the next ones, or with its numbered siblings."""
        if not first.shape:
            return
        count, odd = divmod(slot.size, math.prod(first.shape))
        is_stack = len(slot.shape) == len(first.shape) + 1 and count in slot.shape and not odd
        if is_stack and isinstance(first, Stored) and count <= len(self._places):
            yield from _numbered(first, self._places, count)
        later = self._reference.weights[self._places[first] :][1 : 2 * _MOST_NEIGHBOURS]
        row = [x for x in later if len(x.shape) == len(first.shape)]
        for count, axis in itertools.product((2, 3, 4), sorted({0, len(first.shape) - 1})):
            others = replaced(first.shape, axis, 0)
            alike = [x for x in row if replaced(x.shape, axis, 0) == others]
            for rest in itertools.combinations(alike[:4], count - 1):
                parts = (first, *rest)
                if sum(math.prod(x.shape) for x in parts) == slot.size:
                    is_even = len({x.shape for x in parts}) == 1
                    orders = [parts] if is_even else itertools.permutations(parts)
                    yield from (Joined(order, axis) for order in orders)
                    break

    def _around(
        self, layer: Layer, source: Source, taken: _Taken, rank: int
    ) -> Iterator[tuple[float, Assignment]]:
        """Yields the assignments whose first slot has this source, each with its rank."""
        lead, *others = layer.slots
        options: list[Sequence[Recipe | None]] = [self._recipes(layer, lead, source)]
        for slot in others:
            sources = self._companions(layer, slot, source, taken)
            recipes = (self._recipes(layer, slot, x)[:1] for x in sources)
            options.append([*itertools.chain(*recipes), None])
        steps = [1 / _LAYOUTS_A_SOURCE, *[1] * len(others)]
        for cost, picks in _by_total(list(map(len, options)), steps):
            chosen = [found[at] for found, at in zip(options, picks, strict=True)]
            used = pieces(chosen)
            if len(set(used)) == len(used):
                yield rank + cost, dict(zip(layer.slots, chosen, strict=True))

    def _companions(self, layer: Layer, slot: Slot, lead: Source, taken: _Taken) -> list[Source]:
        """Lists the sources for a slot that go with that of the first, as a bias with a kernel."""
        reference = self._reference
        weights = reference.weights_in([lead])
        place, value = self._places[weights[0]], reference.made_with(weights[:1], -1)
        together = reference.applied(value) if value else set()
        found: dict[Source, bool] = {}
        for shift in _SHIFTS:
            places = [self._places[weight] + shift for weight in weights]
            if min(places) >= 0 and max(places) < len(reference.weights):
                others = dict(zip(weights, map(reference.weights.__getitem__, places), strict=True))
                neighbour = reference.weights[place + shift]
                if neighbour not in together and self._is_bias(neighbour):
                    continue
                for source in [_like(lead, others), *self._made_from(neighbour, layer, slot)]:
                    if source and source != lead and math.prod(source.shape) == slot.size:
                        found.setdefault(source, neighbour in together)

        def rank(source: Source) -> tuple[bool, bool, bool]:
            is_new = _source_kind(layer, slot, source) not in self._proved
            return not found[source], source in taken, is_new

        return sorted(found, key=rank)[: len(layer.slots)]

    def _is_bias(self, weight: Source) -> bool:
        """Whether the reference applies a vector together with a matrix."""
        uses = self._reference.uses[weight][:1] if len(weight.shape) == 1 else []
        return any(len(x.shape) > 1 for use in uses for x in self._reference.applied(use))

    def _recipes(self, layer: Layer, slot: Slot, source: Source) -> list[Recipe]:
        """Lists the layouts of a source, and for a convolution those with a flipped window."""
        shape, flips = source.shape, list[Shape]([()])
        layouts = _layouts(shape, shape, slot.shape)
        is_stack = len({x.shape for x in source.inputs}) == 1 and len(slot.shape) > len(shape)
        if isinstance(source, Joined) and source.axis == 0 and is_stack:
            axes = len(source.inputs), *source.inputs[0].shape
            layouts = [*_layouts(shape, axes, slot.shape), *layouts]
        if layer.entry.op == "conv_general_dilated" and slot is layer.slots[0]:
            axes = tuple(range(len(slot.shape)))
            groups = layer.entry.eqn.params["feature_group_count"]
            flips += dict.fromkeys([axes[:-2], axes[2:]])
            if 1 < groups < shape[0] and shape[0] % groups == 0:  # Each group may be transposed.
                axes = groups, shape[0] // groups, *shape[1:]
                layouts = list(dict.fromkeys([*layouts, *_layouts(shape, axes, slot.shape)]))
        recipes = [Recipe((source,), layout, flip) for layout in layouts for flip in flips]
        hint = self._hints.recipes.get(slot)
        drafted = hint and _way(layer, hint)
        return sorted(
            recipes, key=lambda x: (_way(layer, x) not in self._proved, _way(layer, x) != drafted)
        )


def pieces(recipes: Iterable[Recipe | None]) -> list[Source]:
    """Lists the stored leaves, or the parts of them, that some recipes read."""
    found = [part for recipe in recipes if recipe for part in recipe.parts]
    for source in found:
        if not isinstance(source, Cut):
            found += source.inputs
    return [source for source in found if isinstance(source, Stored | Cut)]


def _like(source: Source, others: Mapping[Source, Source]) -> Source | None:
    """Cuts or joins other weights as a source does its own, along the axis of the same length."""
    if source in others:
        return others[source]
    parts = tuple(filter(None, (_like(part, others) for part in source.inputs)))
    if len(parts) < len(source.inputs) or not isinstance(source, Cut | Joined):
        return None
    if source.axis is None or len({len(part.shape) for part in parts}) > 1:
        return None
    length = source.inputs[0].shape[source.axis]
    if length not in parts[0].shape:
        return None
    axis = parts[0].shape.index(length)
    if isinstance(source, Joined):
        return source._replace(inputs=parts, axis=axis)
    return source._replace(whole=parts[0], axis=axis)


def _sums(source: Source, other: Source) -> Iterator[Source]:
    """Adds a bias to the one that a source reads, or the same part of it."""
    if isinstance(source, Picked):
        yield from (source._replace(whole=total) for total in _sums(source.whole, other))
    elif isinstance(source, Cut):
        yield Joined((source, source._replace(whole=other)), None)
    else:
        length = math.prod(source.shape)
        if length % 3 == 0:  # The last of a GRU's three gates keeps its biases apart.
            gates = tuple(Cut(bias, 0, 0, 2 * length // 3) for bias in (source, other))
            yield Joined((Joined(gates, None), Cut(source, 0, 2 * length // 3, length)), 0)
        yield Joined((source, other), None)


def _source_kind(layer: Layer, slot: Slot, source: Source) -> Hashable:
    """Describes a source as the same slot of a similar layer will probably have it."""
    parts = list(sources_in(source))
    key = next(split_last(part.name)[1] for part in parts if isinstance(part, Stored))
    groups = [part.groups for part in parts if isinstance(part, Cut | Joined)]
    kind = type(source).__name__
    return layer.entry.op, layer.slots.index(slot), kind, NUMBER.sub("", key), *groups


def _way(layer: Layer, recipe: Recipe) -> Hashable:
    return layer.entry.op, len(recipe.layout.shape), recipe.layout.order, recipe.flip


def _cuts(whole: Source, size: int) -> Iterator[Cut]:
    """Yields the parts of a fused leaf that have some size. Others may come first or last."""
    for axis, length in enumerate(whole.shape):
        step, odd = divmod(size * length, math.prod(whole.shape))
        if not odd and length <= MOST_PARTS * step:
            starts = [*range(0, length - step + 1, step), *range(length % step, length, step)]
            yield from (Cut(whole, axis, at, at + step) for at in starts)


def _interleaved(source: Source, layer: Layer) -> Iterator[Source]:
    """Yields a join in as many groups as the model's slices of the layer's outputs have."""
    if isinstance(source, Joined) and source.axis is not None:
        parts = list(layer.parts(source.shape[source.axis]).values())
        groups = count_runs(parts[0]) if parts else 1
        if groups > 1 and not any(x.shape[source.axis] % groups for x in source.inputs):
            yield source._replace(groups=groups)


def _numbered(first: Stored, weights: Container[Source], count: int) -> Iterator[Joined]:
    """Joins the leaves whose names differ from the first's in one number, as experts' do."""
    for number in NUMBER.finditer(first.name):
        before, after = first.name[: number.start()], first.name[number.end() :]
        parts = tuple(Stored(f"{before}{at}{after}", first.shape) for at in range(count))
        if parts[0] == first and all(part in weights for part in parts):
            yield Joined(parts, 0)


@functools.lru_cache(maxsize=1024)
def _layouts(shape: Shape, axes: Shape, wanted: Shape) -> list[Layout]:
    """Lists the layouts from `axes`, which is `shape` or finer, that a rule can express."""
    if math.prod(shape) == 1:
        return [Layout.reshaping(wanted)]
    return [x for x in layouts_between(axes, wanted)[0] if is_expressible(shape, x)]


def _by_total(counts: Sequence[int], steps: Sequence[float]) -> Iterator[tuple[float, Shape]]:
    """Yields a position in each of some lists, by the sum of the positions times their steps."""
    start = (0,) * len(counts)
    waiting, seen = [(0.0, start)] if all(counts) else [], {start}
    while waiting and len(seen) < _MOST_COMBINATIONS:
        total, picks = heapq.heappop(waiting)
        yield total, picks
        for at, count in enumerate(counts):
            later = replaced(picks, at, picks[at] + 1)
            if later[at] < count and later not in seen:
                seen.add(later)
                heapq.heappush(waiting, (total + steps[at], later))
