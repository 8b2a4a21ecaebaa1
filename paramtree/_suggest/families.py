"""Groups layers into families whose names differ only in their numbers.

The layers `h.0.fc` to `h.11.fc` are a family, which one rule can cover. Sibling families can be
fused into one, if the other side keeps them in one array, such as `qkv`.
"""

import dataclasses
import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import NUMBER, natural_key, split_last, without_numbers
from paramtree._rules.writing.name_templates import grouped
from paramtree._suggest import vocabulary
from paramtree._suggest.layers import Layer, Quantity, find_layers, number_the_first

Granularity = Literal["repeats", "kinds", "unrolled", "layers"]
"""What makes a family: all repeats of a layer; those in blocks with the same contents; all but the
innermost repeat, so that `fc1` and `fc2` are two; or one layer."""

_LAST_WORDS = frozenset({"out", "final", "head"})
_MOST_SIBLINGS = 12
"""Among more, some sizes would add up by chance."""


class Part(NamedTuple):
    """One leaf of each layer in a family. Its name is `collection + layer + suffix`."""

    collection: str
    suffix: str
    shapes: tuple[Shape, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """Layers with the same leaves, whose names differ only in their numbers."""

    label: str
    """The layers' name, with `*` for each number that varies."""
    layers: Sequence[str]
    numbers: Sequence[tuple[str, ...]]
    """For each layer, the numbers that vary."""
    parts: Mapping[str, Part]
    """The leaves of a layer, by role."""
    ranks: frozenset[str]
    """The position of each fixed number among its siblings: `#0/2` for `ln_1` beside `ln_2`."""
    quantity: Quantity | None
    """What it holds, if it is optimizer state."""
    fused: tuple["Family", ...] = ()
    """The siblings that it stands for, such as query, key and value, if the other side has one."""
    by_sizes: bool = False
    """Whether only their sizes speak for those siblings."""
    implied: frozenset[str] = frozenset()
    """Words that it is supposed to deserve, though its name lacks them."""

    @property
    def members(self) -> tuple["Family", ...]:
        return self.fused or (self,)

    @functools.cached_property
    def pieces(self) -> list[str]:
        """The text around the numbers that vary."""
        return self.label.split("*")

    @functools.cached_property
    def path(self) -> tuple[tuple[str, ...], frozenset[str]]:
        """The name without punctuation, and the ranks, as `ln_1` may be the first or the second."""
        return tuple(re.findall(r"[^/._~]+", self.label.lower().replace("*", ".*."))), self.ranks

    @functools.cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """The shape of each layer's main leaf."""
        return (self.parts.get("main") or next(iter(self.parts.values()))).shapes

    @functools.cached_property
    def size(self) -> int:
        """The number of elements in all the main leaves."""
        return sum(math.prod(shape) for member in self.members for shape in member.shapes)

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """The meaningful words of the whole name, and the ranks."""
        said = vocabulary.words(self.main_key) & {"embed", "depthwise"}
        return vocabulary.words(self.label) | self.ranks | self.implied | said

    @functools.cached_property
    def own_words(self) -> frozenset[str]:
        """The meaningful words of the innermost module's name."""
        return vocabulary.words(re.split(r"[/.](?=[^\d*/.])", self.label)[-1])

    @functools.cached_property
    def order(self) -> tuple[object, ...]:
        """A key that sorts families in the order in which they usually run."""
        alone = len(self.numbers) == 1 and not self.ranks and "attn" not in self.words
        last = alone and self.own_words & _LAST_WORDS
        ranks = sorted(map(natural_key, self.ranks))
        return bool(last), ranks, vocabulary.running_order(self.words), natural_key(self.label)

    @property
    def sort(self) -> str:
        """The name without any number, which `Dense_0` and `Dense_1` share."""
        return without_numbers(self.label.replace("*", "0"))

    @property
    def title(self) -> str:
        """What a message calls it."""
        return next(iter(self.parts.values())).collection + self.label

    @property
    def own_key(self) -> str:
        return split_last(self.label)[1]

    @functools.cached_property
    def main_key(self) -> str:
        """What the main leaf is called, such as `weight` or `kernel`."""
        suffix = self.parts["main"].suffix if "main" in self.parts else ""
        return suffix.lstrip("/._").removesuffix("_orig")

    def names(self, role: str, at: int) -> list[str]:
        """The name of one layer's leaf, or several names if the family is `fused`."""
        before, after, _ = self.parts[role]
        return [before + member.layers[at] + after for member in self.members]


class Grouping:
    """Groups one side's leaves into families. All its names show which numbers count repeats."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes
        self.layers = find_layers(shapes)
        respelled = number_the_first(layer.name for layer in self.layers)
        self._alike: dict[tuple[str, ...], list[tuple[list[str], Layer]]] = defaultdict(list)
        """The layers with their numbers, by the text around those."""
        for layer in self.layers:
            parts = NUMBER.split(respelled.get(layer.name, layer.name))
            self._alike[tuple(parts[::2])].append((parts[1::2], layer))
        self._contents: dict[tuple[str, ...], dict[str, frozenset[str]]] = defaultdict(dict)
        """For the text before a number, what lies under each number that follows it."""
        for texts, members in self._alike.items():
            members.sort(key=lambda member: [number.zfill(20) for number in member[0]])
            for at in range(len(texts) - 1):
                found, below = self._contents[texts[: at + 1]], "#".join(texts[at + 1 :])
                for number in {numbers[at] for numbers, _ in members}:
                    found[number] = found.get(number, frozenset()) | {below}
        self._ranks = {
            key: {number: rank for rank, number in enumerate(sorted(found, key=natural_key))}
            for key, found in self._contents.items()
        }
        self._repeats = {
            key: _are_repeats([self._contents[key][number] for number in ranks])
            for key, ranks in self._ranks.items()
        }
        self._cache: dict[tuple[frozenset[str], Granularity], list[Family]] = {}

    def families(self, names: Collection[str], granularity: Granularity) -> list[Family]:
        """Groups these leaves."""
        key = frozenset(names), granularity if any(self._repeats.values()) else "repeats"
        if key not in self._cache:
            self._cache[key] = [family for x in self._alike for family in self._families(x, *key)]
        return self._cache[key]

    def _families(
        self, texts: tuple[str, ...], names: Collection[str], granularity: Granularity
    ) -> Iterable[Family]:
        varying = [at for at in range(len(texts) - 1) if self._repeats[texts[: at + 1]]]
        # The number of a layer within a block, as in `ln_2`, names it rather than repeats it.
        if len(varying) > 1 and not re.search(r"[/.].", "0".join(texts[varying[-1] + 1 :])):
            varying.pop()
        varying = {"unrolled": varying[:-1], "layers": []}.get(granularity, varying)
        fixed = [at for at in range(len(texts) - 1) if at not in varying]
        blocks = None
        if varying and granularity == "kinds":
            blocks = self._contents[texts[: varying[0] + 1]]
        groups = defaultdict(list)
        for numbers, (name, quantity, leaves) in self._alike[texts]:
            # In a `Sequential`, only the number of axes tells a norm from a linear layer.
            present = [
                (role, before, after, len(self._shapes[before + name + after]))
                for role, (before, after) in leaves.items()
                if before + name + after in names
            ]
            if present:
                kind = blocks and blocks[numbers[varying[0]]]
                key = tuple(sorted(present)), quantity, kind, tuple([numbers[at] for at in fixed])
                groups[key].append((name, numbers))
        for (roles, quantity, _, _), members in groups.items():
            layers, first = [name for name, _ in members], members[0][1]
            pieces, ranks = [texts[0]], set()
            for at, text in enumerate(texts[1:]):
                if at in varying:
                    pieces.append(text)
                    continue
                pieces[-1] += first[at] + text
                siblings = self._ranks[texts[: at + 1]]
                if len(siblings) > 1:
                    ranks.add(f"#{siblings[first[at]]}/{len(siblings)}")
            between = [tuple([numbers[at] for at in varying]) for _, numbers in members]
            parts = {
                role: Part(before, after, tuple([self._shapes[before + x + after] for x in layers]))
                for role, before, after, _ in roles
            }
            yield Family("*".join(pieces), layers, between, parts, frozenset(ranks), quantity)


def _are_repeats(contents: Sequence[frozenset[str]]) -> bool:
    """Whether numbered siblings are repeats: most neighbours share at least half their layers."""
    similar = [2 * len(a & b) >= len(a | b) for a, b in itertools.pairwise(contents)]
    return 2 * sum(similar) >= len(similar) > 0


def fuse(families: Sequence[Family], others: Sequence[Family], *, named: bool) -> list[Family]:
    """Joins siblings into one family, if the other side may have them as one.

    With `named`, a name there must say so. Otherwise an array of the right size will do.
    """
    result = dict.fromkeys(families)
    own_sizes = {family.size for family in families}
    for word, members in vocabulary.FUSIONS:
        sizes = {other.size for other in others if word in other.own_words or not named}
        if not sizes:
            continue
        for module in grouped(result, _module):
            siblings = _named_parts(module, members)
            by_sizes = named and not siblings
            if by_sizes:
                siblings = next(_unnamed_parts(module, len(members), sizes - own_sizes), ())
            if siblings and sum(family.size for family in siblings) in sizes:
                for sibling in siblings:
                    del result[sibling]
                first, second, *_ = siblings
                whole = dataclasses.replace(
                    first,
                    label=first.label.removesuffix(first.own_key) + word,
                    ranks=first.ranks & second.ranks,
                    fused=siblings,
                    by_sizes=by_sizes,
                )
                result[whole] = None
    return list(result)


def _module(family: Family) -> tuple[object, ...]:
    """What siblings share: their module, its repeats, and the kinds of their leaves."""
    leaves = [(role, *part[:2], len(part.shapes[0])) for role, part in family.parts.items()]
    place = family.label.removesuffix(family.own_key), tuple(family.numbers)
    return *place, bool(family.fused), *leaves


def _named_parts(module: Sequence[Family], members: Sequence[str]) -> tuple[Family, ...]:
    """Picks the layers whose names have the words `members`, in that order."""
    by_word = {word: x for x in module for word in vocabulary.words(x.own_key) | {x.own_key}}
    found = tuple(dict.fromkeys(by_word[word] for word in members if word in by_word))
    return found if len(found) == len(members) and not found[0].fused else ()


def _unnamed_parts(
    module: Sequence[Family], count: int, sizes: Collection[int]
) -> Iterator[tuple[Family, ...]]:
    """Yields layers whose names say nothing and whose sizes add up. Only a query may be larger."""
    plain = sorted((x for x in module if not x.own_words), key=lambda family: family.order)
    if len(plain) <= _MOST_SIBLINGS and not any(x.own_key.endswith("*") for x in plain):
        for parts in itertools.combinations(plain, count):
            if parts[-2].shapes == parts[-1].shapes and sum(x.size for x in parts) in sizes:
                yield parts
