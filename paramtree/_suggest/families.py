"""Groups layers into families whose names differ only in their numbers.

The layers `h.0.fc` to `h.11.fc` are a family, which one rule can cover.
"""

import dataclasses
import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import NUMBER, natural_key
from paramtree._suggest import vocabulary
from paramtree._suggest.layers import Layer, find_layers, number_the_first
from paramtree._suggest.optimizers import Quantity

Granularity = Literal["repeats", "kinds", "unrolled", "layers"]
"""What makes a family: all repeats of a layer; those in blocks with the same contents; all but the
innermost repeat, so that `fc1` and `fc2` are two; or one layer."""

_LAST_WORDS = frozenset({"out", "final", "head"})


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
    """For each layer, what goes between the pieces: numbers, or keys if the first has no number."""
    parts: Mapping[str, Part]
    """The leaves of a layer, by role."""
    label: str
    """The layers' name, with `*` for each number that varies."""
    ranks: frozenset[str] = frozenset()
    """The position of each fixed number among its siblings: `#0/2` for `ln_1` beside `ln_2`."""
    fused: tuple[str, ...] = ()
    """The words that `{t}` in the last piece stands for, when the other side has them as one."""
    quantity: Quantity | None = None
    """What it holds, if it is optimizer state."""
    implied: frozenset[str] = frozenset()
    """Words that it is known or supposed to deserve, though its name lacks them."""

    @functools.cached_property
    def path(self) -> tuple[object, ...]:
        """The name without punctuation, and the ranks, as `ln_1` may be the first or the second."""
        return tuple(re.findall(r"[^/._~]+", self.label.lower().replace("*", ".*."))), self.ranks

    @functools.cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """The shape of each layer's main leaf."""
        return (self.parts.get("main") or next(iter(self.parts.values()))).shapes

    @functools.cached_property
    def size(self) -> int:
        """The number of elements in all the main leaves."""
        return (len(self.fused) or 1) * sum(map(math.prod, self.shapes))

    @functools.cached_property
    def layers(self) -> list[str]:
        form = "%s".join(piece.replace("%", "%%") for piece in self.pieces)
        return [form % numbers for numbers in self.numbers]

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
        return re.sub(r"[\d*]", "", self.label)

    @property
    def title(self) -> str:
        """What a message calls it."""
        return next(iter(self.parts.values())).collection + self.label

    @property
    def main_key(self) -> str:
        """What the main leaf is called, such as `weight` or `kernel`."""
        return self.parts["main"].key.removesuffix("_orig") if "main" in self.parts else ""

    def layer(self, fillers: Sequence[str]) -> str:
        """The name with these numbers or slots between its pieces."""
        return "".join(itertools.chain(*zip(self.pieces, [*fillers, ""], strict=True)))

    @functools.cached_property
    def names(self) -> dict[str, list[list[str]]]:
        """By role, the name of each layer's leaf, or several names if the family is `fused`."""
        return {
            role: [
                [name.replace("{t}", word) for word in self.fused] if self.fused else [name]
                for name in (before + layer + after for layer in self.layers)
            ]
            for role, (before, after, _) in self.parts.items()
        }

    def all_names(self, roles: Iterable[str], indices: Iterable[int]) -> list[str]:
        indices = list(dict.fromkeys(indices))
        return [name for role in roles for at in indices for name in self.names[role][at]]


class Grouping:
    """Groups one side's leaves into families. All its names show which numbers count repeats."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes
        self.layers = find_layers(shapes)
        self._respelled = number_the_first(layer.name for layer in self.layers)
        self._alike: dict[tuple[str, ...], list[tuple[list[str], Layer]]] = defaultdict(list)
        """The layers with their numbers, by the text around those."""
        for layer in self.layers:
            parts = NUMBER.split(self._respelled.get(layer.name, layer.name))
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
        self._cache: dict[tuple[int, Granularity], list[Family]] = {}

    def families(
        self, names: Collection[str], granularity: Granularity = "repeats"
    ) -> list[Family]:
        """Groups these leaves. Each call must pass a subset of the last one's, as it is cached."""
        key = len(names), granularity if any(self._repeats.values()) else "repeats"
        if key not in self._cache:
            self._cache[key] = [
                f for t in self._alike for f in self._families(t, names, granularity)
            ]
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
        blocks = (
            self._contents[texts[: varying[0] + 1]] if varying and granularity == "kinds" else None
        )
        groups = defaultdict(list)
        for numbers, (name, quantity, leaves) in self._alike[texts]:
            # In a `Sequential`, only the number of axes tells a norm from a linear layer.
            present = [
                (role, before, after, len(self._shapes[leaf]))
                for role, (before, after) in leaves.items()
                if (leaf := before + name + after) in names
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
                if len(siblings := self._ranks[texts[: at + 1]]) > 1:
                    ranks.add(f"#{siblings[first[at]]}/{len(siblings)}")
            label = "*".join(pieces)
            between = [tuple([numbers[at] for at in varying]) for _, numbers in members]
            if not self._respelled.keys().isdisjoint(layers):
                pieces, between = _varying_keys(layers)
            parts = {
                role: Part(before, after, tuple([self._shapes[before + x + after] for x in layers]))
                for role, before, after, _ in roles
            }
            yield Family(tuple(pieces), between, parts, label, frozenset(ranks), quantity=quantity)


def _varying_keys(layers: Sequence[str]) -> tuple[list[str], list[tuple[str, ...]]]:
    """Splits names into the text that they share, and the whole keys in which they differ."""
    rows = [layer.split("/") for layer in layers]
    varies = [len(set(column)) > 1 for column in zip(*rows, strict=True)]
    shared = "/".join("\n" if gap else key for key, gap in zip(rows[0], varies, strict=True))
    return shared.split("\n"), [tuple(itertools.compress(row, varies)) for row in rows]


def is_one_to_one(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    return len(set(zip(ours, theirs, strict=True))) == len(set(ours)) == len(set(theirs))


def _are_repeats(contents: Sequence[frozenset[str]]) -> bool:
    """Whether numbered siblings are repeats: most neighbours share at least half their layers."""
    similar = [2 * len(a & b) >= len(a | b) for a, b in itertools.pairwise(contents)]
    return 2 * sum(similar) >= len(similar) > 0
