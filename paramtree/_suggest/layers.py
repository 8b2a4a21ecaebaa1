"""Takes a leaf's name apart: its collection, its layer, and its role in that layer.

`batch_stats/bn/mean` is the role "mean" of the layer `bn`, in the collection `batch_stats/`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.leaves.roles import Role, role_of
from paramtree._core.names.names import prefixes, split_last
from paramtree._suggest.optimizers import Quantity, find_field, quantities
from paramtree._suggest.vocabulary import ROLES

_HAIKU_STATE = "/~/"
_MOST_MODULES = 2000


class Layer(NamedTuple):
    """A layer's weights, or what one of an optimizer's states keeps for them."""

    name: str
    quantity: Quantity | None
    leaves: dict[str, tuple[str, str]]
    """By role, the text that a leaf's name has before and after the layer's."""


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


def is_trained(name: str, leaf: Leaf) -> bool:
    """Whether a leaf holds weights or statistics, which only training could give back."""
    return role_of(name, leaf) in (Role.PARAMETER, Role.STATE) and not find_field(name)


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
        scope, quantity = state.get(name, ("", None))
        collection = scope or next(filter(name.startswith, collections))
        layer, suffix = split_suffix(name[len(collection) :])
        role = part_of(suffix)
        if (scope, layer) in layers and role in layers[scope, layer].leaves:
            layer, suffix, role = layer + suffix, "", "main"
        found = layers.setdefault((scope, layer), Layer(layer, quantity, {}))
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


def sample_modules(leaves: Mapping[str, Leaf]) -> tuple[list[str], dict[str, list[str]]]:
    """Picks one of each kind of module, by its keys, shapes and dtypes, if there are very many.

    Returns the names in those, and for each of them all the modules of its kind.
    """
    contents = defaultdict(list)
    for name, leaf in leaves.items():
        module, key = split_last(name)
        contents[module].append((key, leaf.shape, leaf.dtype_name))
    kinds = defaultdict(list)
    for module, found in contents.items():
        kinds[tuple(found) if len(contents) > _MOST_MODULES else module].append(module)
    twins = {modules[0]: modules for modules in kinds.values()}
    return [module + key for module in twins for key, *_ in contents[module]], twins


def number_the_first(layers: Iterable[str]) -> dict[str, str]:
    """Respells the names in which a first sibling has no number, as Haiku writes them.

    >>> number_the_first(["net/linear", "net/linear_1"])
    {'net/linear': 'net/linear_0'}
    """
    layers = list(layers)
    firsts = defaultdict(set)
    for layer in (layer for layer in layers if "_1" in layer):
        for second in re.finditer(r"_1(?=/|$)", layer):
            firsts[layer.count("/", 0, second.start())].add(
                _without_counts(layer[: second.start()])
            )
    respelled = {}
    for layer in layers if firsts else ():
        keys = layer.split("/")
        bare = {
            at
            for at, found in firsts.items()
            if at < len(keys)
            and not re.search(r"_\d+$", keys[at])
            and _without_counts("/".join(keys[: at + 1])) in found
        }
        if bare:
            respelled[layer] = "/".join(key + "_0" * (at in bare) for at, key in enumerate(keys))
    return respelled


def _without_counts(name: str) -> str:
    return re.sub(r"_\d+(?=/)", "", name)
