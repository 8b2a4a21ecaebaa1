"""Takes a train state apart, from its names and shapes alone, so that a file will do.

A state has one tree of parameters. A *mirror* is any other subtree that has only names of that
tree, though it may lack some, as under a mask:

    params/fc/kernel                 the parameter `fc/kernel`
    opt_state/1/0/mu/fc/kernel       in the mirror `opt_state/1/0/mu`
    opt_state/1/0/count              in the rest

The node that holds a mirror, here `opt_state/1/0`, is its *owner*. An owner's place changes with
the chain, so mirrors are told apart by their `Quantity`.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.roles import Role, optimizer_prefix, role_of
from paramtree._core.names.names import natural_order

_USUAL_KEYS = ("params", "model", "target", "weights")
"""What a state calls its parameters, for when no optimizer's moments show where they are."""
_WRAPPER = "params/"
"""What Linen's `init` puts around the parameters, and so around each of their mirrors too."""
_DEEPEST_ROOT = 3
_ROOTS_TRIED = 4
"""How many subtrees of each depth are tried as the parameters, largest first."""


class Quantity(NamedTuple):
    """What a mirror holds. Adam's `mu` is not Lion's, which has no `nu` beside it."""

    field: str
    fields: frozenset[str]
    """All the mirrors of its owner."""
    turn: tuple[int, int]
    """Its place among the like mirrors of a parameter, and their number, as for two traces."""


class Place(NamedTuple):
    """A leaf's name in three parts. Only an optimizer with several arrays a leaf has a `suffix`."""

    mirror: str
    parameter: str
    suffix: str


class Anatomy:
    """The parts of a train state.

    Attributes:
        leaves: Every leaf, by its whole name without a box.
        root: The start of the parameters' names, or None for an optimizer alone.
        home: The subtree that holds the parameters, and beside them the step and the like.
        model: The whole name for each name within the model. Collections such as `batch_stats`
            count as part of it, as they do in NNX.
        mirrors: For each quantity, the whole name that it has for each parameter.
        places: Where each leaf of a mirror lies.
        rest: The other names.
    """

    def __init__(self, checkpoint: Checkpoint, is_module: bool = False) -> None:
        self.leaves = {checkpoint.bare[name]: leaf for name, leaf in checkpoint.leaves.items()}
        trained = _find_root(self.leaves, is_module)
        self.root = _whole_model(trained, self.leaves) if trained else trained
        self.home = owner_of(self.root or "")
        if self.root and all(x.startswith(_WRAPPER) for x in _under(self.root, self.leaves)):
            self.root += _WRAPPER
        self.model = {} if self.root is None else _under(self.root, self.leaves)
        self._add_collections()
        self.places = _find_mirrors(self.model, self.leaves)
        free = self.leaves.keys() - {*self.model.values(), *self.places}
        if trained and self.root and not self.root.startswith(trained):
            part = trained.removeprefix(self.root)
            for name, place in _find_mirrors(_under(trained, self.leaves), free).items():
                self.places[name] = place._replace(parameter=part + place.parameter)
        self.rest = natural_order(free - self.places.keys())
        self._optimizers = {
            self._branch(mirror)
            for mirror in {place.mirror for place in self.places.values()}
            if self._branch(mirror) != mirror and key_of(mirror) not in _USUAL_KEYS
        }
        self.fields: dict[str, set[str]] = defaultdict(set)
        for name, place in self.places.items():
            if self.in_optimizer(name):
                self.fields[owner_of(place.mirror)].add(key_of(place.mirror))
        self.mirrors = self._by_quantity()

    def in_optimizer(self, name: str) -> bool:
        """Says whether a leaf belongs to the optimizer, which an EMA beside it does not."""
        in_chain = key_of(name) == "count" and key_of(owner_of(name)).isdecimal()
        return in_chain or bool(optimizer_prefix(name)) or self._branch(name) in self._optimizers

    def is_bulk(self, name: str) -> bool:
        """Says whether a leaf is an optimizer's array, rather than one of its numbers or keys."""
        leaf = self.leaves[name]
        return leaf.size > 1 and self.in_optimizer(name) and role_of(name, leaf) is not Role.RNG

    def name_in(self, other: "Anatomy", name: str) -> str:
        """Returns what another state would call a leaf, if it is wrapped in other keys."""
        return other.home + name.removeprefix(self.home) if name.startswith(self.home) else name

    def _branch(self, name: str) -> str:
        """Returns the largest subtree around a name that holds no parameter."""
        return next((x for x in _subtrees(name) if not (self.root or "").startswith(x)), name)

    def _add_collections(self) -> None:
        """Adds the subtrees that have further leaves for the model's own modules."""
        modules = set(map(owner_of, self.model)) - {""}
        taken = {*self.model.values(), *_find_mirrors(self.model, self.leaves)}
        free = [name for name in self.leaves if name not in taken and not optimizer_prefix(name)]
        starts = {start for name in free for start in _subtrees(name)[:_DEEPEST_ROOT]}
        for start in sorted(starts, key=lambda start: (start.count("/"), start)):
            inside = _under(start, self.leaves)
            is_new = taken.isdisjoint(inside.values()) and self.model.keys().isdisjoint(inside)
            if is_new and modules.intersection(map(owner_of, inside)):
                self.model |= inside
                taken.update(inside.values())

    def _by_quantity(self) -> dict[Quantity, dict[str, str]]:
        """Groups the mirrors' leaves. The parts of a partition join into one group."""
        alike = defaultdict(list)
        for name in natural_order(self.places):
            mirror, parameter, suffix = self.places[name]
            fields = frozenset(self.fields.get(owner_of(mirror), ()))
            alike[key_of(mirror) + suffix, fields, parameter].append(name)
        mirrors: dict[Quantity, dict[str, str]] = defaultdict(dict)
        for (field, fields, parameter), names in alike.items():
            for turn, name in enumerate(names):
                mirrors[Quantity(field, fields, (turn, len(names)))][parameter] = name
        return dict(mirrors)


def key_of(name: str) -> str:
    """Returns the last key of a leaf or a subtree."""
    return name.removesuffix("/").rpartition("/")[2]


def owner_of(name: str) -> str:
    """Returns the subtree that holds a leaf or a subtree, with its closing slash."""
    return name.removesuffix("/").removesuffix(key_of(name))


def ends_in(name: str, parameters: Collection[str]) -> bool:
    """Says whether a name is some subtree followed by the name of one of these parameters."""
    return any(_readings(name, parameters, with_suffix=False))


def _subtrees(name: str) -> list[str]:
    """Lists the subtrees around a name, outermost first, each with its closing slash."""
    return [name[: at + 1] for at, character in enumerate(name) if character == "/"]


def _under(start: str, names: Collection[str]) -> dict[str, str]:
    return {name.removeprefix(start): name for name in names if name.startswith(start)}


def _find_root(leaves: Mapping[str, Leaf], is_module: bool) -> str | None:
    """Finds the parameters: the outermost subtree that an optimizer mirrors, or else by its key."""
    outside = [name for name in leaves if not optimizer_prefix(name)]
    sizes = Counter(start for name in outside for start in _subtrees(name)[:_DEEPEST_ROOT])

    def unlikeliness(start: str) -> tuple[int, bool, int]:
        rank = [*_USUAL_KEYS, key_of(start)].index(key_of(start))
        return rank, role_of(f"{start}w") is not Role.PARAMETER, -sizes[start]

    starts = sorted(sorted(sizes), key=unlikeliness)
    for depth in range(1, _DEEPEST_ROOT + 1):
        tried = [start for start in starts if start.count("/") == depth][:_ROOTS_TRIED]
        scores = {start: _moments_of(start, leaves) for start in tried}
        if any(scores.values()):
            return max(scores, key=scores.__getitem__)
    usual = [start for start in starts if key_of(start) in _USUAL_KEYS]
    if usual and not is_module:
        return usual[0]
    if len(outside) == len(leaves):
        return ""
    if starts:
        return starts[0]
    return None


def _whole_model(trained: str, leaves: Mapping[str, Leaf]) -> str:
    """Finds the parameters around a subtree that has an optimizer to itself, as a head may."""
    around = [start for start in _subtrees(trained) if key_of(start) in _USUAL_KEYS]
    outer = around[-1] if around else trained
    model = _under(trained, leaves)
    others = {name for name in leaves if name.startswith(outer)}.difference(model.values())
    copies = {
        name
        for name, place in _find_mirrors(model, others).items()
        if leaves[name].shape == leaves[model[place.parameter]].shape
    }
    # Lookahead's slow weights lie beside the fast ones, and are no further part of the model.
    return trained if others == copies or any(map(optimizer_prefix, others)) else outer


def _moments_of(start: str, leaves: Mapping[str, Leaf]) -> int:
    """Scores how well an optimizer mirrors a subtree. One layer's likeness to another is none."""
    model = {key: name for key, name in _under(start, leaves).items() if not optimizer_prefix(name)}
    score = 0
    for name, (mirror, parameter, _) in _find_mirrors(model, leaves).items():
        has_count = any(owner_of(mirror) + key in leaves for key in ("count", "step", "t"))
        is_deeper = mirror.count("/") > start.count("/")
        if optimizer_prefix(name) or (is_deeper and (has_count or mirror[0].isdecimal())):
            score += 2 if leaves[name].shape == leaves[model[parameter]].shape else 1
    return score


def _find_mirrors(model: Mapping[str, str], names: Collection[str]) -> dict[str, Place]:
    """Finds the leaves of the outermost subtrees that hold nothing but the model's names."""
    sizes = Counter(start for name in names for start in _subtrees(name))
    found: dict[str, Place] = {}
    free = set(names).difference(model.values())
    for with_suffix in (False, True):
        readings = {name: list(_readings(name, model, with_suffix)) for name in free}
        read = Counter(x for places in readings.values() for x in {p.mirror for p in places})
        for name, places in readings.items():
            whole = [place for place in places if read[place.mirror] == sizes[place.mirror]]
            if whole:
                found[name] = whole[0]
        free -= found.keys()
    for name, place in found.items():
        owner = owner_of(place.mirror)
        if place.mirror == owner + _WRAPPER and sizes[owner] == sizes[place.mirror]:
            found[name] = place._replace(mirror=owner)
    return found


def _readings(name: str, model: Collection[str], with_suffix: bool) -> Iterator[Place]:
    """Yields each way to find a parameter's name within a name."""
    subtrees = _subtrees(name)
    ends = [len(start) - 1 for start in subtrees] if with_suffix else [len(name)]
    for start in subtrees:
        for end in ends:
            if name[len(start) : end] in model:
                yield Place(start, name[len(start) : end], name[end:])
