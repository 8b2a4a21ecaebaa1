"""Finds the names that both sides have, but whose number may mean another layer."""

from collections import defaultdict
from collections.abc import Mapping

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import NUMBER

_Context = tuple[str, ...]
"""The texts that come before a number in a name."""


def renumbered(ours: Mapping[str, Shape], theirs: Mapping[str, Shape]) -> tuple[set[str], set[str]]:
    """Finds the stored names whose number may mean another layer in the model.

    Returns those with as many siblings on both sides, which pair in order, and then the rest.
    """
    shared = ours.keys() & theirs.keys()
    if not shared or len(shared) == len(ours) == len(theirs):
        return set(), set()
    numbers: list[dict[_Context, set[str]]] = [defaultdict(set), defaultdict(set)]
    for found, names in zip(numbers, (ours, theirs), strict=True):
        for name in names:
            for context, number in _contexts(name):
                found[context].add(number)
    stored, model = numbers
    differ = {c for c, a in stored.items() if a - model[c] and model[c] - a}
    clashes = (name for name in shared if ours[name] != theirs[name])
    differ |= {c for name in clashes for c, _ in _contexts(name) if stored[c] != model[c]}
    even = {c for c in differ if len(stored[c]) == len(model[c])}
    under = {name: {c for c, _ in _contexts(name)} & differ for name in shared if differ}
    return {n for n in under if under[n] & even}, {n for n in under if under[n] - even}


def _contexts(name: str) -> list[tuple[_Context, str]]:
    parts = NUMBER.split(name)
    return [(tuple(parts[:at:2]), parts[at]) for at in range(1, len(parts), 2)]
