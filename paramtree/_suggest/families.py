"""Groups leaves into layers, and layers into families that differ only in their numbers."""

import dataclasses
import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.names import NUMBER, natural_key, natural_order
from paramtree._core.regions import Shape
from paramtree._suggest import vocabulary

_LEAF = re.compile(
    rf"(params/|batch_stats/|)(.*?)((?:^|[/.])(?:{'|'.join(vocabulary.ROLES)})|_weight|_bias|)\Z",
    re.DOTALL,
)
_QKV = ("query", "key", "value")


class Part(NamedTuple):
    """One leaf of each layer in a family. Its name is `collection + layer + suffix`."""

    collection: str
    suffix: str
    shapes: tuple[Shape, ...]

    @property
    def word(self) -> str:
        return self.suffix.lstrip("/._")


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    pieces: tuple[str, ...]
    """The text around the numbers that vary."""
    numbers: Sequence[tuple[str, ...]]
    parts: Mapping[str, Part]
    """By role."""
    ranks: frozenset[str] = frozenset()
    """For a number that does not vary, its place among its siblings, such as `#0/2`."""
    fused: tuple[str, ...] = ()
    """The words that `{t}` in the last piece stands for, when this is query, key and value."""
    follows: bool = False
    """Whether a sibling has no number, as Haiku's `linear` before `linear_1`."""

    @functools.cached_property
    def path(self) -> tuple[object, ...]:
        """The name, however it is punctuated. `ln_1` of `0, 1` is not `ln_1` of `1, 2`."""
        return *(re.sub(r"[/._]+", " ", piece.lower()).strip() for piece in self.pieces), self.ranks

    @functools.cached_property
    def sizes(self) -> tuple[int, int]:
        """How many numbers the first layer's main leaf holds, and all the layers' together."""
        shapes = (self.parts.get("main") or next(iter(self.parts.values()))).shapes
        copies = len(self.fused) or 1
        return copies * math.prod(shapes[0]), copies * sum(map(math.prod, shapes))

    @functools.cached_property
    def layers(self) -> list[str]:
        return [self.layer(numbers) for numbers in self.numbers]

    @functools.cached_property
    def words(self) -> frozenset[str]:
        said = vocabulary.words("/".join(self.pieces).replace("{t}", "/qkv/")) | self.ranks
        return said | {"embed"} if self.word.startswith("embedding") else said

    @functools.cached_property
    def own_words(self) -> frozenset[str]:
        last = re.split(r"[/.](?=[^\d/.])", "0".join(self.pieces))[-1]
        return vocabulary.words(last.replace("{t}", "/qkv/"))

    @functools.cached_property
    def order(self) -> tuple[object, ...]:
        """Sorts layers as they usually run."""
        name = natural_key("0".join(self.pieces))
        return sorted(map(natural_key, self.ranks)), vocabulary.running_order(self.words), name

    @property
    def word(self) -> str:
        return self.parts["main"].word if "main" in self.parts else ""

    def layer(self, fillers: Sequence[str]) -> str:
        return "".join(itertools.chain(*zip(self.pieces, [*fillers, ""], strict=True)))

    def names(self, role: str, index: int) -> list[str]:
        part = self.parts[role]
        name = part.collection + self.layers[index] + part.suffix
        return [name.replace("{t}", word) for word in self.fused] or [name]


class Grouping:
    """Knows, from all of one side's names, which of their numbers count repeats."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes
        self._layers: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
        for name in natural_order(shapes):
            collection, layer, suffix = _LEAF.findall(name)[0]
            role = vocabulary.ROLES.get(suffix.lstrip("/._"), "main")
            if role in self._layers[layer]:
                layer, suffix = layer + suffix, ""
                role = "main"
            self._layers[layer].setdefault(role, (collection, suffix))
        self._siblings: dict[tuple[str, ...], dict[str, set[str]]] = defaultdict(dict)
        for layer in self._layers:
            parts = NUMBER.split(layer)
            for at in range(1, len(parts), 2):
                below = "#".join(parts[at + 1 :: 2])
                self._siblings[tuple(parts[:at:2])].setdefault(parts[at], set()).add(below)
        self._alike = {key: _alike(list(found.values())) for key, found in self._siblings.items()}
        self._ranks = {
            key: {number: rank for rank, number in enumerate(sorted(found, key=int))}
            for key, found in self._siblings.items()
        }
        self._made: dict[tuple[int, bool], list[Family]] = {}

    def families(self, names: Collection[str], exploded: bool) -> list[Family]:
        """The families of these leaves, which only ever get fewer.

        With `exploded`, the innermost repeat is spelt out.
        """
        key = len(names), exploded and any(self._alike.values())
        if key not in self._made:
            self._made[key] = self._families(names, exploded)
        return self._made[key]

    def _families(self, names: Collection[str], exploded: bool) -> list[Family]:
        groups = defaultdict(list)
        for layer, roles in self._layers.items():
            leaves = tuple(
                (r, c, s) for r, (c, s) in sorted(roles.items()) if c + layer + s in names
            )
            if leaves:
                pieces, numbers, ranks = self._split(layer, exploded)
                # In a `Sequential`, only the number of axes tells a norm from a linear layer.
                axes = tuple(len(self._shapes[c + layer + s]) for _, c, s in leaves)
                groups[pieces, leaves, ranks, axes].append((layer, numbers))
        return [
            Family(
                pieces,
                [numbers for _, numbers in layers],
                {
                    role: Part(c, s, tuple(self._shapes[c + layer + s] for layer, _ in layers))
                    for role, c, s in leaves
                },
                ranks,
                follows=self._follows(layers[0][0]),
            )
            for (pieces, leaves, ranks, _), layers in groups.items()
        ]

    def _follows(self, layer: str) -> bool:
        bare = (layer[: n.start()] + layer[n.end() :] for n in re.finditer(r"_\d+", layer))
        return any(name in self._layers for name in bare)

    def _split(
        self, layer: str, exploded: bool
    ) -> tuple[tuple[str, ...], tuple[str, ...], frozenset[str]]:
        parts = NUMBER.split(layer)
        varying = [at for at in range(1, len(parts), 2) if self._alike[tuple(parts[:at:2])]]
        # The number of a layer within a block, as in `ln_2`, names it rather than repeats it.
        if len(varying) > 1 and not re.search(r"[/.].", "0".join(parts[varying[-1] + 1 :: 2])):
            varying.pop()
        varying = varying[:-1] if exploded else varying
        pieces, ranks = [parts[0]], set()
        for at in range(1, len(parts), 2):
            if at in varying:
                pieces.append(parts[at + 1])
                continue
            pieces[-1] += parts[at] + parts[at + 1]
            if len(siblings := self._ranks[tuple(parts[:at:2])]) > 1:
                ranks.add(f"#{siblings[parts[at]]}/{len(siblings)}")
        return tuple(pieces), tuple(parts[at] for at in varying), frozenset(ranks)


def is_one_to_one(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    return len(set(zip(ours, theirs, strict=True))) == len(set(ours)) == len(set(theirs))


def _alike(contents: Sequence[set[str]]) -> bool:
    """Whether most neighbours among numbered siblings hold much the same layers."""
    similar = [2 * len(a & b) >= len(a | b) for a, b in itertools.pairwise(contents)]
    return 2 * sum(similar) >= len(similar) > 0


def fuse(families: Sequence[Family], others: Sequence[Family]) -> list[Family]:
    """Joins query, key and value into one family, if the other side has them in one array."""
    if not any("qkv" in other.own_words for other in others):
        return list(families)
    trios: dict[object, dict[str, tuple[str, Family]]] = defaultdict(dict)
    for family in families:
        *_, own = re.split(r"[/.]", family.pieces[-1])
        for word in vocabulary.words(own).intersection(_QKV):
            pieces = (*family.pieces[:-1], family.pieces[-1].removesuffix(own) + "{t}")
            trios[pieces, tuple(family.numbers), tuple(family.parts.items())][word] = own, family
    result = dict.fromkeys(families)
    for trio in trios.values():
        if len(trio) == len(_QKV):
            owns, members = zip(*(trio[word] for word in _QKV), strict=True)
            first = members[0]
            pieces = (*first.pieces[:-1], first.pieces[-1].removesuffix(owns[0]) + "{t}")
            for member in members:
                del result[member]
            result[dataclasses.replace(first, pieces=pieces, fused=owns)] = None
    return list(result)
