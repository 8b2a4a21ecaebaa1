"""Applies one `Map` to named leaves, lazily."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paramtree._core import dtypes, regions, views
from paramtree._core.dtypes import Array
from paramtree._core.errors import UsageError
from paramtree._core.leaf import Leaf
from paramtree._core.names import quoted
from paramtree._core.regions import Region, Shape
from paramtree._numerics.casts import widened
from paramtree._rules.layouts import MisfitError
from paramtree._rules.rules import Map
from paramtree._rules.templates import Binding


class Made(NamedTuple):
    """One target of a map: its leaf or why it cannot be made, and the names that it reads."""

    name: str
    leaf: Leaf | MisfitError
    read: list[str]


_REMEMBERED_BYTES = 1 << 30


class Recent:
    """Keeps a leaf that must be read whole, until the targets cut from it have had it all."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[Leaf, tuple[Array, int]] = {}

    def fetch(self, leaf: Leaf, region: Region) -> Array:
        with self._lock:
            if leaf not in self._held:
                while len(self._held) > 1 and sum(x.nbytes for x in self._held) > _REMEMBERED_BYTES:
                    del self._held[next(iter(self._held))]
                self._held[leaf] = leaf.fetch(regions.whole(leaf.shape)), leaf.size
            values, unread = self._held.pop(leaf)
            part = np.array(regions.part(values, region))
            if unread > part.size:
                self._held[leaf] = values, unread - part.size
            return part


class _Remembered(views.View):
    """A leaf that is read whole once, however many parts of it are asked for."""

    def __init__(self, leaf: Leaf, recent: Recent) -> None:
        super().__init__([leaf], leaf.shape)
        self._recent, self.grain, self.sequential, self.borrowed = recent, leaf.shape, False, False

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        return self._recent.fetch(self.input, region)


class _Computed(views.View):
    """A function of a whole leaf. A trial on zeros finds its shape without reading any."""

    def __init__(self, source: Leaf, function: Callable[[Any], Any]) -> None:
        try:
            with np.errstate(all="ignore"):
                trial = np.asarray(function(np.zeros(source.shape, source.dtype)))
        except Exception as error:
            raise MisfitError(f"on zeros, the function raised {error!r}") from error
        if trial.dtype.name not in dtypes.CARRIERS:
            raise MisfitError("the function must return an array")
        super().__init__([source], trial.shape, trial.dtype.name)
        self._function = function

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        values = np.asarray(self._function(np.array(self.input.read())))
        if (values.shape, values.dtype.name) != (self.shape, self.dtype_name):
            raise UsageError(
                f"A Map's function gave {values.dtype}{values.shape} for the weights, but "
                f"{self.dtype_name}{self.shape} for zeros. Make its shape independent of values."
            )
        return regions.part(dtypes.to_carrier(values), region)


def apply_map(
    rule: Map,
    leaves: Mapping[str, Leaf],
    wanted: Mapping[str, Leaf],
    recent: Recent,
    precision: str | None,
) -> Iterator[Made]:
    """Yields what a map makes. `wanted` has the model's leaves, whose shapes settle sizes."""
    (source, target), (stacked, split) = rule.names, rule.lone_slots
    groups: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name in filter(source.regex.fullmatch, leaves):
        binding = source.match(name) or {}
        groups[tuple(item for item in binding.items() if item[0] not in stacked)].append(name)
    for key, names in groups.items():
        shared = dict(key)
        counts = [_count(rule, shared, slot, wanted) for slot in split]
        where = ""
        try:
            leaf = _stack(rule, shared, {name: leaves[name] for name in names})
            where = f"{quoted(names[:1])} has shape {leaves[names[0]].shape}: "
            like = wanted.get(target.fill({**shared, **dict.fromkeys(split, 0)}))
            leaf = widened(leaf, precision) if callable(rule.layout) else leaf
            leaf = _arrange(rule, leaf, counts, like, recent)
        except MisfitError as error:
            misfit = MisfitError(f"{where}{error}")
            for index in np.ndindex(*(count or 1 for count in counts)):
                yield Made(
                    target.fill(shared | dict(zip(split, index, strict=True))), misfit, names
                )
            continue
        for index in np.ndindex(leaf.shape[: len(split)]):
            name = target.fill(shared | dict(zip(split, index, strict=True)))
            yield Made(name, views.Picked(leaf, index) if split else leaf, names)


def _count(rule: Map, shared: Binding, slot: str, wanted: Mapping[str, Leaf]) -> int | None:
    """Counts the targets that a slot stands for, by its words or by the model's names."""
    target = rule.names[1]
    if words := target.slots[slot]:
        return len(words)
    zeros = {**shared, **dict.fromkeys(rule.lone_slots[1], 0)}
    count = next(n for n in itertools.count() if target.fill({**zeros, slot: n}) not in wanted)
    return count or None


def _stack(rule: Map, shared: Binding, leaves: Mapping[str, Leaf]) -> Leaf:
    """Stacks the leaves along the slots that only the source has."""
    source, stacked = rule.names[0], rule.lone_slots[0]
    (first, model), *_ = leaves.items()
    if not stacked:
        return model
    places: dict[Shape, str] = {}
    for name, leaf in leaves.items():
        place = tuple(int((source.match(name) or {})[slot]) for slot in stacked)
        if places.setdefault(place, name) != name:
            raise MisfitError(f"{quoted([name, places[place]])} have one place in the stack")
        if (leaf.shape, leaf.dtype_name) != (model.shape, model.dtype_name):
            raise MisfitError(
                f"{quoted([name])} is {leaf.dtype_name}{leaf.shape} and {quoted([first])} is "
                f"{model.dtype_name}{model.shape}, so they do not stack"
            )
    lead = tuple(
        len(source.slots[slot] or ()) or max(place[at] for place in places) + 1
        for at, slot in enumerate(stacked)
    )
    for place in np.ndindex(lead):
        if place not in places:
            absent = source.fill({**shared, **dict(zip(stacked, place, strict=True))})
            raise MisfitError(
                f"the stack has a gap at {quoted([absent])}. If that is meant, list only what "
                f"is there, as in {{{stacked[0]}:1..11}} or {{{stacked[0]}:a,b}}"
            )
    return views.Stacked([leaves[places[place]] for place in np.ndindex(lead)], lead)


def _arrange(
    rule: Map, leaf: Leaf, counts: Sequence[int | None], like: Leaf | None, recent: Recent
) -> Leaf:
    """Applies the layout, giving the targets stacked along the slots that only they have."""
    target, split = rule.names[1], rule.lone_slots[1]
    sizes = {slot: len(words) for slot in split if (words := target.slots[slot])}
    if callable(rule.layout):
        leaf = _Remembered(_Computed(leaf, rule.layout), recent)
        lead = dict(zip(split, leaf.shape, strict=False))
        if len(lead) < len(split) or any(lead[slot] != n for slot, n in sizes.items()):
            raise MisfitError(f"the function's result {leaf.shape} has no axis for {split}")
        return leaf
    if split and leaf.size and (leaf.sequential or leaf.grain == leaf.shape):
        leaf = _Remembered(leaf, recent)
    hint = None if like is None else [*counts, *like.shape]
    return rule.full_layout.apply(leaf, {**(rule.sizes or {}), **sizes}, hint)
