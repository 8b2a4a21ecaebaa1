"""A reference's run, with the stored leaves that it applied to each of its values."""

import collections
import functools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
from rapidfuzz import fuzz

from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import NUMBER, prefixes
from paramtree._rules.writing.recipes import Cut, Recipe, Source, Stored, sources_in, stored_in
from paramtree._running.arrays import Moments, as_numbers, epsilon
from paramtree._running.run import Parameter, Run, Value
from paramtree._solve.layers import as_rows, channel_axes, count_runs
from paramtree._suggest.layers import part_of, split_suffix

_EXACT = 1e-4
"""A relative error that float32 stays well below in a layer, and that wrong weights are above."""
_MOST_LAYERS = 256
_VALUES_AHEAD = 200
_MOST_INPUTS = 12
_LEAVES_HELD = 16
_USUAL_ORDER = ("mean", "var", "main", "bias")


class Reference:
    """Says what the reference did with the stored leaves.

    Attributes:
        weights: The stored leaves, or the layers of stacked ones, in the order of their first use.
        uses: For each of those, the values that came from applying it to the inputs.
        tolerance: The relative error up to which two arrays are equal.
    """

    def __init__(self, run: Run, leaves: Mapping[str, Leaf]) -> None:
        self.run = run
        self.read = functools.lru_cache(_LEAVES_HELD)(lambda name: _values(leaves[name]))
        self._channels = functools.cache(functools.partial(_channels_in, run))
        floats = {
            n: x for n, x in leaves.items() if dtypes.kind(x.dtype_name) == "float" and x.size
        }
        stored = {leaf.dtype_name for leaf in floats.values()}
        rounded = {parameter.dtype for parameter in run.parameters.values()} - stored
        if not run.widened:
            rounded.add(run.precision)
        self.tolerance = max([_EXACT, *(4 * epsilon(dtype) for dtype in rounded)])
        self._copies: dict[Source, list[Source]] = {}
        """For a weight, all that hold the same parameter, as a tied table is often stored twice."""
        held = self._by_parameter(floats)
        self.uses: dict[Source, list[Value]] = {x: [] for them in held.values() for x in them}
        self._applied: list[set[Source]] = []
        for value in run.values:
            applied = {weight for name in value.parameters for weight in held.get(name, ())}
            tables = (at for at in value.parents if not run.values[at].live)
            self._applied.append(applied.union(*(self._applied[at] for at in tables)))
            if value.live:
                for weight in self._applied[-1]:
                    self.uses[weight].append(value)
        firsts = {x: uses[0].index if uses else math.inf for x, uses in self.uses.items()}
        self.weights = sorted(firsts, key=lambda weight: (firsts[weight], _turn(weight)))

    def _by_parameter(self, leaves: Mapping[str, Leaf]) -> dict[str, list[Source]]:
        """Finds the stored leaves that each parameter was loaded from. The others are under ""."""
        parameters = self.run.parameters
        held: dict[str, list[Source]] = collections.defaultdict(list)
        by_name = {_words(name): parameter for name, parameter in parameters.items()}
        by_size = collections.defaultdict(list)
        for parameter in parameters.values():
            by_size[parameter.size].append(parameter)

        def parameter_of(source: Source, name: str) -> str | None:
            """Goes by the values, since a library may rename weights. Names break ties."""
            size = math.prod(source.shape)
            if not by_size[size]:
                return None
            moments = Moments.of(source.array(self.read))
            rounding = max(epsilon(self.run.precision), epsilon(leaves[name].dtype))
            alike = [it for it in by_size[size] if it.is_like(size, moments, rounding)]
            return max(alike, key=functools.partial(_likeness, name)).name if alike else None

        changed = []
        for name, leaf in leaves.items():
            whole, namesake = Stored(name, leaf.shape), by_name.get(_words(name))
            found = namesake.name if namesake and namesake.shape == leaf.shape else None
            ties: dict[Source, str | None] = {whole: found or parameter_of(whole, name)}
            for axis, length in enumerate(leaf.shape[:-1][:2]):
                if not all(ties.values()) and length <= _MOST_LAYERS:
                    layers = [Cut(whole, axis, at, at + 1) for at in range(length)]
                    ties = {layer: parameter_of(layer, name) for layer in layers}
            if all(ties.values()):
                for source, found in ties.items():
                    held[found or ""].append(source)
            else:
                changed.append(whole)
        self._copies = {source: list(copies) for copies in held.values() for source in copies}
        # A leaf that was changed on loading, as experts are joined, goes with the closest name.
        others = [name for name in parameters if name not in held]
        for whole in changed:
            shared = {name: len({*prefixes(name)} & {*prefixes(whole.name)}) for name in others}
            most = max(shared.values(), default=0)
            closest = [name for name in others if 0 < shared[name] == most]
            for name in closest or [""]:
                held[name].append(whole)
        return held

    def used_up(self, pieces: Iterable[Source]) -> set[Source]:
        """Finds the weights of which some leaves, or parts of leaves, leave nothing over."""
        taken = collections.Counter[Source]()
        for piece in pieces:
            taken.update(dict.fromkeys(self.weights_in([piece]), math.prod(piece.shape)))
        whole = [weight for weight in taken if taken[weight] >= math.prod(weight.shape)]
        return {copy for weight in whole for copy in self._copies.get(weight, [weight])}

    def distances(self, since: int, taken: Collection[Source]) -> dict[Source, int]:
        """Counts the layers between a value and each weight that the reference applies after it.

        A layer whose weights are `taken` does not count.
        """
        depths, found, last = {since: 0}, dict[Source, int](), since
        for value in self.run.values[since + 1 :]:
            if value.index > last + _VALUES_AHEAD:
                break
            reached = [depths[at] for at in value.parents if at in depths]
            if since < 0 and value.op == "input":
                depths[value.index] = 0
            elif reached:
                applied = self._applied[value.index]
                depths[value.index] = max(reached)
                if any(weight not in taken for weight in applied):
                    depths[value.index] += 1
                if depths[value.index] <= 1:
                    last = value.index
                for weight in applied:
                    found.setdefault(weight, max(reached))
        return found

    def slices(self, weight: Source) -> Iterator[Cut]:
        """Yields the parts of a fused weight whose results the reference takes apart."""
        if not self.uses[weight]:
            return
        values, use = self.run.values, self.uses[weight][0]
        for part in values[use.index + 1 : use.index + _VALUES_AHEAD]:
            if len(part.parents) == 1 and 0 < part.size < use.size == values[part.parents[0]].size:
                for axis, width in enumerate(weight.shape):
                    taken = self._channels(part.index, width)
                    groups = count_runs(taken)
                    if taken.size and taken.size % groups == width % groups == 0:
                        start = int(taken[0]) * groups
                        yield Cut(weight, axis, start, start + taken.size, groups)

    def weights_in(self, sources: Iterable[Source]) -> list[Source]:
        """Lists those of `weights` that some sources are made from."""
        return [part for source in sources for part in sources_in(source) if part in self.uses]

    def read_by(self, recipes: Iterable[Recipe | None]) -> list[Source]:
        """Lists those of `weights` that some recipes read."""
        return self.weights_in(part for recipe in recipes if recipe for part in recipe.parts)

    def made_with(self, weights: Iterable[Source], since: int) -> Value | None:
        """Returns the value by which the reference has applied some weights, after another."""
        firsts = [
            next((value for value in uses if value.index > since), uses[0])
            for uses in map(self.uses.__getitem__, weights)
            if uses
        ]
        return max(firsts, key=lambda value: value.index, default=None)

    def applied(self, value: Value) -> set[Source]:
        """Returns the weights that went into a value."""
        return self._applied[value.index]

    def inputs_of(self, recipes: Iterable[Recipe | None], since: int) -> list[Value]:
        """Lists the last few values before some recipes' weights are applied, the latest first."""
        weights = self.read_by(recipes)
        value = self.made_with(weights, since)
        found = [value] if value else []
        for later in found:
            is_another_layer = later is not value and not self.applied(later) <= set(weights)
            if len(found) < _MOST_INPUTS and not is_another_layer:
                parents = [self.run.values[at] for at in reversed(later.parents)]
                if self.applied(later) and self.run.values[later.index - 1].op == "operand":
                    parents.insert(0, self.run.values[later.index - 1])
                found += [parent for parent in parents if parent.live and parent not in found]
        return [value for value in found if self.applied(value).isdisjoint(weights)]


def _values(leaf: Leaf) -> Array:
    """Reads a leaf, or views it if it is a tensor. No tensor changes while the solver runs."""
    stored = leaf.fetch(regions.whole(leaf.shape), np.empty(leaf.nbytes, np.uint8))
    return as_numbers(dtypes.from_carrier(stored, leaf.dtype_name))


def _channels_in(run: Run, index: int, width: int) -> Array:
    """Finds the channels of its parent that a value has. There are none if it is no slice."""
    part = run.values[index]
    whole = run.values[part.parents[0]]
    axes = channel_axes(whole.shape, width)
    if not axes:
        return np.arange(0)
    rows = as_rows(whole.array, axes)
    sample, known = rows[[0, len(rows) // 2, -1]], np.sort(part.array, None)
    nearest = known.take(np.searchsorted(known, sample), mode="clip")  # np.isin is far slower.
    taken = np.flatnonzero((nearest == sample).all(0))
    return taken if taken.size * len(rows) == part.size else taken[:0]


def _turn(weight: Source) -> int:
    """When a layer usually applies a weight, among its others."""
    role = part_of(split_suffix(stored_in(weight)[0])[1])
    return _USUAL_ORDER.index(role) if role in _USUAL_ORDER else len(_USUAL_ORDER)


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.split(r"[/.]", name))


def _likeness(name: str, parameter: Parameter) -> tuple[bool, float]:
    return NUMBER.findall(name) == NUMBER.findall(parameter.name), fuzz.ratio(name, parameter.name)
