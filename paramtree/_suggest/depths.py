"""Finds the blocks that one side repeats more often than the other, or numbers differently.

Blocks are numbered, as `h.0` to `h.11`, or scanned, so that their leaves share an axis. Two sets of
blocks are the same if one block of each holds as many elements, which no renaming, transposing or
fusing changes. The side with more is then cut down to the other's count, and matched as usual.
"""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.leaves.regions import Shape, replaced
from paramtree._core.names.names import NUMBER, parent_of, prefixes
from paramtree._rules.writing.recipes import Picked, Source
from paramtree._suggest import doubts, vocabulary
from paramtree._suggest.doubts import Doubt
from paramtree._suggest.layers import field_of, number_the_first
from paramtree._suggest.resizes import OVERLAP, Resizing

_BLOCK_NUMBER = re.compile(r"\d+(?=[/.])")
_SAYS_SCANNED = re.compile("layers|block|scan|stack", re.IGNORECASE)


@dataclasses.dataclass
class Depths:
    """How to give both sides' blocks the same count. The first blocks of each correspond."""

    surplus: set[str] = dataclasses.field(default_factory=set)
    """The leaves of the stored blocks that the model has no room for."""
    new: set[str] = dataclasses.field(default_factory=set)
    """The leaves of the model's blocks that have nothing stored."""
    cuts: dict[str, tuple[int, range]] = dataclasses.field(default_factory=dict)
    """For each leaf of a stored stack to shorten, its axis and the layers that stay."""
    resizes: dict[str, Resizing] = dataclasses.field(default_factory=dict)
    """For the model's stacks."""
    doubts: dict[str, Doubt] = dataclasses.field(default_factory=dict)

    def shortened(self, stored: Mapping[str, Source]) -> dict[str, Source]:
        """Returns the stored leaves without the blocks that the model has no room for."""
        return {
            name: Picked(source, *self.cuts[name]) if name in self.cuts else source
            for name, source in stored.items()
            if name not in self.surplus
        }


class _Blocks(NamedTuple):
    """The repeats of one block."""

    module: str
    names: Sequence[Sequence[str]]
    """The leaves of each repeat. In a stack, all repeats have the same."""
    axis: int | None
    """The axis of the repeats, if they are stacked."""
    sizes: Counter[int]
    """The sizes of the last repeat's leaves."""

    def is_like(self, other: "_Blocks") -> bool:
        """Whether a repeat of each has as many elements, or most leaves have the same sizes."""
        if vocabulary.contradict(vocabulary.words(self.module), vocabulary.words(other.module)):
            return False
        if field_of(self.names[0][0]) != field_of(other.names[0][0]):
            return False
        ours, theirs = self.sizes, other.sizes
        most = 2 * (ours & theirs).total() > max(ours.total(), theirs.total())
        return most or sum(ours.elements()) == sum(theirs.elements())


def find_depths(stored: Mapping[str, Shape], model: Mapping[str, Shape]) -> Depths:
    """Pairs the model's blocks with stored ones, and evens out those that differ in count."""
    depths, unpaired = Depths(), [*_stacks(stored), *_numbered(stored)]
    for theirs in (*_stacks(model), *_numbered(model)):
        alike = [ours for ours in unpaired if ours.is_like(theirs)]
        if not alike or theirs.names[0][0] in depths.doubts:
            continue
        words, new = vocabulary.words(theirs.module), len(theirs.names)
        ours = min(
            alike, key=lambda x: (len(vocabulary.words(x.module) ^ words), len(x.names) != new)
        )
        unpaired.remove(ours)
        old = len(ours.names)
        if old == new:
            continue
        doubt = doubts.DEPTH.about(old, new)
        depths.doubts |= dict.fromkeys(set().union(*theirs.names), doubt)
        if theirs.axis is not None:
            for name in theirs.names[0]:
                shape = replaced(model[name], theirs.axis, old)
                depths.resizes[name] = Resizing(shape, OVERLAP, doubt)
        elif old < new:
            depths.new.update(*theirs.names[old:])
        elif ours.axis is None:
            depths.surplus.update(*ours.names[new:])
        else:
            depths.cuts |= dict.fromkeys(ours.names[0], (ours.axis, range(new)))
    return depths


def _numbered(shapes: Mapping[str, Shape]) -> Iterator[_Blocks]:
    """Yields each run of modules whose names differ only in their last number."""
    respelled = number_the_first(shapes)
    runs: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in shapes:
        for number in _BLOCK_NUMBER.finditer(respelled.get(name, name)):
            runs[number.string[: number.start()]][int(number[0])].append(name)
    for module, run in runs.items():
        if len(run) > 1:
            names = [run[number] for number in sorted(run)]
            yield _Blocks(module, names, None, _sizes(names[-1], shapes))


def _stacks(shapes: Mapping[str, Shape]) -> Iterator[_Blocks]:
    """Yields the outermost modules whose leaves all have one length on axis 0, or on axis 1."""
    modules = defaultdict(list)
    for name in shapes:
        if shapes.get(f"{parent_of(name)}/count") == ():
            continue  # A dropout stream that all layers of a stack share.
        for module in ("", *prefixes(name)):
            modules[module].append(name)
    stacked: set[str] = set()
    for module, names in modules.items():
        ranks = {len(shapes[name]) for name in names}
        # One convolution is no stack, though its kernel has three axes or more.
        has_layers = len(set(map(parent_of, names))) > 1 or _SAYS_SCANNED.search(module)
        # A layer's lone number, such as a gate or a dropout stream's count, stacks into a vector.
        fewest_axes = 1 if _SAYS_SCANNED.search(module) or "/rngs/" in "".join(names) else 2
        if names[0] in stacked or min(ranks) < fewest_axes or max(ranks) < 3 or not has_layers:
            continue
        for axis in range(min(2, *ranks)):
            count = shapes[names[0]][axis]
            if count and all(shapes[name][axis] == count for name in names):
                stacked.update(names)
                yield _Blocks(module, [names] * count, axis, _sizes(names, shapes, count))


def _sizes(names: Iterable[str], shapes: Mapping[str, Shape], count: int = 1) -> Counter[int]:
    """The sizes of one repeat's leaves, but for dropout's streams, which a scan may share."""
    return Counter(math.prod(shapes[name]) // count for name in names if "/rngs/" not in name)


def renumbered(ours: Mapping[str, Shape], theirs: Mapping[str, Shape]) -> tuple[set[str], set[str]]:
    """Finds the names that both sides have, but whose number may mean another layer.

    Returns those with as many siblings on both sides, which pair in order, and then the rest.
    """
    shared = ours.keys() & theirs.keys()
    if not shared or len(shared) == len(ours) == len(theirs):
        return set(), set()
    stored, model = _numbers_after(ours), _numbers_after(theirs)
    clashes = _numbers_after(name for name in shared if ours[name] != theirs[name])
    differ = {text for text in stored if stored[text] - model[text] and model[text] - stored[text]}
    differ |= {text for text in clashes if stored[text] != model[text]}
    if not differ:
        return set(), set()
    even = {text for text in differ if len(stored[text]) == len(model[text])}
    under = {name: _numbers_after([name]).keys() & differ for name in shared}
    return {n for n in under if under[n] & even}, {n for n in under if under[n] - even}


def _numbers_after(names: Iterable[str]) -> dict[tuple[str, ...], set[str]]:
    """Gathers the numbers in some names, by the texts that come before them."""
    found = defaultdict(set)
    for parts in map(NUMBER.split, names):
        for at in range(1, len(parts), 2):
            found[tuple(parts[:at:2])].add(parts[at])
    return found
