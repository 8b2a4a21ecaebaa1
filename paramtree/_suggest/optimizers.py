"""Says which quantity a leaf of optimizer state holds, whatever wraps the optimizer."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._core.leaves.roles import optimizer_prefix

_WRAPPERS = r"(?:(?:\d+|inner_states[/.][^/]+|\w*state)[/.])*"
_FIELD = re.compile(rf"{_WRAPPERS}([^/.]+)[/.]?")
_UNNAMED = re.compile(
    rf"(?:\w+/)??(?=\d|inner_){_WRAPPERS}(mu|nu|trace|sum_of_squares|count)(?:/|$)"
)
"""Optax's state where no key says `opt_state`."""


class Quantity(NamedTuple):
    """A field of an optimizer's state. Adam's `mu` is not Lion's, which has no `nu` beside it."""

    field: str
    moments: frozenset[str]
    """The fields of the same state that hold arrays."""


def find_field(name: str) -> re.Match[str] | None:
    """Finds the field that a name lies in, if it is optimizer state. The group is the field.

    >>> find_field("opt_state/inner_state/0/mu/fc/kernel")[1], find_field("optimizer/target/w")
    ('mu', None)
    """
    outer = optimizer_prefix(name)
    return _FIELD.match(name, len(outer) + 1) if outer else _UNNAMED.match(name)


def quantities(shapes: Mapping[str, Shape]) -> dict[str, tuple[str, Quantity]]:
    """For each leaf of optimizer state, its name up to the end of its field, and its quantity."""
    fields = {name: found for name in shapes if (found := find_field(name))}
    moments = defaultdict(set)
    for name, found in fields.items():
        if shapes[name]:
            moments[name[: found.start(1)]].add(found[1])
    return {
        name: (name[: found.end()], Quantity(found[1], frozenset(moments[name[: found.start(1)]])))
        for name, found in fields.items()
    }
