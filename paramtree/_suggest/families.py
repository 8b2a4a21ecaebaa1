"""Groups leaves into layers, and layers into families whose names differ only in their numbers.

`h.0.fc.weight` and `h.0.fc.bias` are the layer `h.0.fc`, where they have the roles "main" and
"bias". The layers `h.0.fc` to `h.11.fc` are a family, which one rule can cover.
"""

import dataclasses
import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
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
    def key(self) -> str:
        return self.suffix.lstrip("/._")


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """Layers with the same leaves, whose names differ only in their numbers."""

    pieces: tuple[str, ...]
    """The text around the numbers that vary."""
    numbers: Sequence[tuple[str, ...]]
    """For each layer, the numbers that go between the pieces."""
    parts: Mapping[str, Part]
    """The leaves of a layer, by role."""
    ranks: frozenset[str] = frozenset()
    """The position of each fixed number among its siblings: `#0/2` for `ln_1` beside `ln_2`."""
    fused: tuple[str, ...] = ()
    """The words that `{t}` in the last piece stands for, when this is query, key and value."""
    first_unnumbered: bool = False
    """Whether the first sibling has no number, as Haiku's `linear` before `linear_1`."""

    @functools.cached_property
    def path(self) -> tuple[object, ...]:
        """The name without punctuation, and the ranks, as `ln_1` may be the first or the second."""
        return *(re.sub(r"[/._]+", " ", piece.lower()).strip() for piece in self.pieces), self.ranks

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The number of elements in each layer's main leaf."""
        shapes = (self.parts.get("main") or next(iter(self.parts.values()))).shapes
        return [(len(self.fused) or 1) * math.prod(shape) for shape in shapes]

    @functools.cached_property
    def layers(self) -> list[str]:
        return [self.layer(numbers) for numbers in self.numbers]

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """The meaningful words of the whole name, and the ranks."""
        words = vocabulary.words("/".join(self.pieces).replace("{t}", "/qkv/")) | self.ranks
        return words | {"embed"} if self.main_key.startswith("embedding") else words

    @functools.cached_property
    def own_words(self) -> frozenset[str]:
        """The meaningful words of the innermost module's name."""
        last = re.split(r"[/.](?=[^\d/.])", "0".join(self.pieces))[-1]
        return vocabulary.words(last.replace("{t}", "/qkv/"))

    @functools.cached_property
    def order(self) -> tuple[object, ...]:
        """A key that sorts families in the order in which they usually run."""
        name = natural_key("0".join(self.pieces))
        return sorted(map(natural_key, self.ranks)), vocabulary.running_order(self.words), name

    @property
    def main_key(self) -> str:
        """What the main leaf is called, such as `weight` or `kernel`."""
        return self.parts["main"].key if "main" in self.parts else ""

    def layer(self, fillers: Sequence[str]) -> str:
        """The name with these numbers or slots between its pieces."""
        return "".join(itertools.chain(*zip(self.pieces, [*fillers, ""], strict=True)))

    def names(self, role: str, index: int) -> list[str]:
        """The name of one leaf of a layer, or three names if it is query, key and value."""
        part = self.parts[role]
        name = part.collection + self.layers[index] + part.suffix
        return [name.replace("{t}", word) for word in self.fused] or [name]

    def all_names(self, roles: Iterable[str], indices: Sequence[int]) -> list[str]:
        return list(dict.fromkeys(n for r in roles for i in indices for n in self.names(r, i)))


class Grouping:
    """Groups one side's leaves into families. All its names show which numbers count repeats."""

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
        self._repeats = {
            key: _are_repeats(list(found.values())) for key, found in self._siblings.items()
        }
        self._ranks = {
            key: {number: rank for rank, number in enumerate(sorted(found, key=int))}
            for key, found in self._siblings.items()
        }
        self._cache: dict[tuple[int, bool], list[Family]] = {}

    def families(self, names: Collection[str], *, unroll: bool) -> list[Family]:
        """Groups these leaves. Each call must pass a subset of the last one's, as it is cached.

        With `unroll`, the innermost repeat is not grouped: `fc1` and `fc2` are two families.
        """
        key = len(names), unroll and any(self._repeats.values())
        if key not in self._cache:
            self._cache[key] = self._families(names, unroll)
        return self._cache[key]

    def _families(self, names: Collection[str], unroll: bool) -> list[Family]:
        groups = defaultdict(list)
        for layer, roles in self._layers.items():
            leaves = tuple(
                (r, c, s) for r, (c, s) in sorted(roles.items()) if c + layer + s in names
            )
            if leaves:
                pieces, numbers, ranks = self._split(layer, unroll)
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
                first_unnumbered=self._first_unnumbered(layers[0][0]),
            )
            for (pieces, leaves, ranks, _), layers in groups.items()
        ]

    def _first_unnumbered(self, layer: str) -> bool:
        bare = (layer[: n.start()] + layer[n.end() :] for n in re.finditer(r"_\d+", layer))
        return any(name in self._layers for name in bare)

    def _split(
        self, layer: str, unroll: bool
    ) -> tuple[tuple[str, ...], tuple[str, ...], frozenset[str]]:
        """Splits a layer's name into the pieces, numbers and ranks of a `Family`."""
        parts = NUMBER.split(layer)
        varying = [at for at in range(1, len(parts), 2) if self._repeats[tuple(parts[:at:2])]]
        # The number of a layer within a block, as in `ln_2`, names it rather than repeats it.
        if len(varying) > 1 and not re.search(r"[/.].", "0".join(parts[varying[-1] + 1 :: 2])):
            varying.pop()
        varying = varying[:-1] if unroll else varying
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


def _are_repeats(contents: Sequence[set[str]]) -> bool:
    """Whether numbered siblings are repeats: most neighbours share at least half their layers."""
    similar = [2 * len(a & b) >= len(a | b) for a, b in itertools.pairwise(contents)]
    return 2 * sum(similar) >= len(similar) > 0


def fuse_qkv(families: Sequence[Family], others: Sequence[Family]) -> list[Family]:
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
