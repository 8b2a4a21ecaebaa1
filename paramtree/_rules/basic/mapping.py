"""Applies one `Map` to named leaves, lazily."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paramtree._core.leaves import dtypes, views
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import quoted
from paramtree._numerics.arithmetic import (
    Affine,
    cast,
    common_dtype,
    is_computed,
    is_wide_float,
    rounded,
)
from paramtree._numerics.casts import widened
from paramtree._rules.basic import templates
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.rules import Map
from paramtree._rules.basic.templates import Binding
from paramtree._rules.basic.whole_leaves import Recent


class Made(NamedTuple):
    """One target of a map: its leaf or why it cannot be made, and the names that it reads."""

    name: str
    leaf: Leaf | MisfitError
    read: list[str]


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
            leaf = _scale(rule, leaf, precision, names[0])
            if math.prod(leaf.shape[: len(split)]) > templates.MOST_NAMES:
                raise MisfitError(f"it would make over {templates.MOST_NAMES:,} leaves")
        except MisfitError as error:
            misfit = MisfitError(f"{where}{error}")
            for index in np.ndindex(*(count or 1 for count in counts)):
                name = target.fill(shared | dict(zip(split, index, strict=True)))
                yield Made(name, misfit, names)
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
    if not stacked:
        return next(iter(leaves.values()))
    if any(map(is_computed, leaves.values())):  # The layers that no rule touched may be narrower.
        wide = common_dtype(list(leaves.values()))
        leaves = {n: cast(x, wide) if is_wide_float(x) else x for n, x in leaves.items()}
    (first, model), *_ = leaves.items()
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
    for place in templates.places(lead):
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
    sizes = {slot: len(words) for slot, words in target.slots.items() if words and slot in split}
    if callable(rule.layout):
        leaf = recent.computed([leaf], rule.layout)
        lead = dict(zip(split, leaf.shape, strict=False))
        if len(lead) < len(split) or any(lead[slot] != n for slot, n in sizes.items()):
            raise MisfitError(f"the function's result {leaf.shape} has no axis for {split}")
        return leaf
    leaf = recent.shared(leaf) if split else leaf
    hint = None if like is None else [*counts, *like.shape]
    return rule.full_layout.apply(
        leaf, {**(rule.sizes or {}), **sizes}, hint, (rule.flip or "").split()
    )


def _scale(rule: Map, leaf: Leaf, precision: str | None, name: str) -> Leaf:
    """Applies a map's `scale` and `offset`. Integers stay integers only if both of these are."""
    if (rule.scale, rule.offset) == (1, 0):
        return leaf
    if leaf.key_impl or leaf.dtype_name == "bool":
        raise MisfitError(f"{'keys' if leaf.key_impl else 'booleans'} have no scale or offset")
    result = Affine([leaf], precision, rule.scale, rule.offset)
    if dtypes.kind(leaf.dtype_name) == "int" and (rule.scale % 1 or rule.offset % 1):
        return result
    return rounded(result, leaf.dtype_name, precision, name)
