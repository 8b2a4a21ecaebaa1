"""Takes a leaf's name apart: its collection, its layer, and its role in that layer.

`batch_stats/bn/mean` is the role "mean" of the layer `bn`, in the collection `batch_stats/`. What
an optimizer keeps for a layer is a layer too, in a collection such as `opt_state/0/mu/`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.leaves.roles import Role, optimizer_prefix, role_of
from paramtree._core.names.names import prefixes, split_last
from paramtree._suggest.vocabulary import ROLES

_HAIKU_STATE = "/~/"
_WRAPPERS = r"(?:(?:\d+|inner_states[/.][^/]+|\w*state)[/.])*"
_FIELD = re.compile(rf"{_WRAPPERS}([^/.]+)[/.]?")
_UNNAMED_FIELD = re.compile(
    rf"(?:\w+/)??(?=\d|inner_){_WRAPPERS}(mu|nu|trace|sum_of_squares|count)(?:/|$)"
)
"""Optax's state where no key says `opt_state`."""


class Quantity(NamedTuple):
    """A field of an optimizer's state. Adam's `mu` is not Lion's, which has no `nu` beside it."""

    field: str
    moments: frozenset[str]
    """The fields of the same state that hold arrays."""


class Layer(NamedTuple):
    """A layer's weights, or what one of an optimizer's states keeps for them."""

    name: str
    quantity: Quantity | None
    leaves: dict[str, tuple[str, str]]
    """By role, the text that a leaf's name has before and after the layer's."""


def shapes_of(named: Mapping[str, Any]) -> dict[str, Shape]:
    return {name: array.shape for name, array in named.items()}


def split_suffix(name: str) -> tuple[str, str]:
    """Splits off the end of a name that says its role, if it has one.

    >>> split_suffix("h.0.fc.bias"), split_suffix("bn/~/var_ema/average"), split_suffix("a/cls")
    (('h.0.fc', '.bias'), ('bn', '/~/var_ema/average'), ('a/cls', ''))
    """
    for cut in (name.rfind(_HAIKU_STATE), max(name.rfind("/"), name.rfind("."))):
        if name[cut + 1 :] in ROLES:
            return name[: max(cut, 0)], name[max(cut, 0) :]
    cut = name.rfind("_") if name.endswith(("_weight", "_bias")) else len(name)
    return name[:cut], name[cut:]


def part_of(suffix: str) -> str:
    return ROLES.get(suffix.lstrip("/._"), "main")


def find_field(name: str) -> re.Match[str] | None:
    """Finds the field that a name lies in, if it is optimizer state. The group is the field.

    >>> find_field("opt_state/inner_state/0/mu/fc/kernel")[1], find_field("optimizer/target/w")
    ('mu', None)
    """
    outer = optimizer_prefix(name)
    return _FIELD.match(name, len(outer) + 1) if outer else _UNNAMED_FIELD.match(name)


def field_of(name: str) -> str | None:
    found = find_field(name)
    return found[1] if found else None


def quantities(shapes: Mapping[str, Shape]) -> dict[str, Quantity]:
    """Says which quantity each leaf of optimizer state holds, whatever wraps the optimizer."""
    found, moments = {}, defaultdict(set)
    for name, shape in shapes.items():
        if field := find_field(name):
            state = name[: field.start(1)]
            found[name] = state, field[1]
            if shape:
                moments[state].add(field[1])
    return {n: Quantity(field, frozenset(moments[state])) for n, (state, field) in found.items()}


def is_trained(name: str, leaf: Leaf) -> bool:
    """Whether a leaf holds weights or statistics, which only training could give back."""
    return role_of(name, leaf) in (Role.PARAMETER, Role.STATE) and not find_field(name)


def is_in_block(name: str) -> bool:
    """Whether a leaf or a layer lies in one of the numbered blocks of a model's body."""
    return bool(re.search(r"[0-9][/.]", split_suffix(name)[0]))


def state_kind(name: str) -> str | None:
    """Says which statistic or counter a leaf is, if it is one. A layer may match without these."""
    if role_of(name) in (Role.CONSTANT, Role.COUNTER):
        return split_last(name)[1]
    layer, suffix = split_suffix(name)
    return "statistic" if layer and part_of(suffix) in ("mean", "var") else None


def find_layers(shapes: Mapping[str, Shape]) -> list[Layer]:
    """Groups one side's leaves by layer, across collections."""
    state = quantities(shapes)
    collections = find_collections([name for name in shapes if name not in state])
    layers: dict[tuple[str, str], Layer] = {}
    for name in sorted(shapes):
        field = find_field(name) if name in state else None
        scope = name[: field.end()] if field else ""
        collection = scope or next(filter(name.startswith, collections))
        layer, suffix = split_suffix(name[len(collection) :])
        role = part_of(suffix)
        if (scope, layer) in layers and role in layers[scope, layer].leaves:
            layer, suffix, role = layer + suffix, "", "main"
        found = layers.setdefault((scope, layer), Layer(layer, state.get(name), {}))
        found.leaves.setdefault(role, (collection, suffix))
    return list(layers.values())


def find_collections(names: Collection[str]) -> list[str]:
    """Lists the prefixes that keep a layer's parameters and statistics apart, longest first.

    They are Linen's, and whatever comes before one layer's name in its mean and in its scale.

    >>> find_collections(["0/bn/scale", "1/bn/~/mean_ema/average"])[2:]
    ['0/', '1/', '']
    """
    found = {"params/", "batch_stats/", ""}
    ends = tuple(key for key, role in ROLES.items() if role == "mean")
    means = (split_suffix(name) for name in names if name.endswith(ends))
    if layer := min((layer for layer, suffix in means if suffix), default=""):
        scales = [x for x, end in map(split_suffix, names) if end and part_of(end) == "main"]
        for outer in ["", *(f"{p}/" for p in prefixes(layer) if layer[len(p)] == "/")]:
            tail = layer[len(outer) :]
            if others := [x.removesuffix(tail) for x in scales if f"/{x}".endswith(f"/{tail}")]:
                found |= {outer, min(others, key=lambda x: (not x.endswith("params/"), len(x)))}
                break
    return sorted(found, key=lambda prefix: (-len(prefix), prefix))


def number_the_first(layers: Iterable[str]) -> dict[str, str]:
    """Respells the names in which a first sibling has no number, as Haiku writes them.

    >>> number_the_first(["net/linear", "net/linear_1"])
    {'net/linear': 'net/linear_0'}
    """
    layers = list(layers)
    seconds = (x for layer in layers if "_1" in layer for x in re.finditer(r"_1(?=/|$)", layer))
    firsts = {_without_counts(second.string[: second.start()]) for second in seconds}
    if not firsts:
        return {}
    respelled = {}
    for layer in layers:
        keys = layer.split("/")
        for at, key in enumerate(keys):
            is_bare = not re.search(r"_\d+$", key)
            if is_bare and _without_counts("/".join(keys[: at + 1])) in firsts:
                keys[at] += "_0"
                respelled[layer] = "/".join(keys)
    return respelled


def _without_counts(name: str) -> str:
    return re.sub(r"_\d+(?=/)", "", name)
