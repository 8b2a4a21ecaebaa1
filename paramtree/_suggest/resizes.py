"""Finds the embedding tables whose length has changed, and the `Resize` for each."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import natural_order
from paramtree._rules.basic.resizing import grid_prefixes
from paramtree._rules.basic.rules import Resize
from paramtree._suggest import vocabulary
from paramtree._suggest.exact_patterns import escape
from paramtree._suggest.optimizers import find_field

_TABLE = re.compile("pos(?!t)|emb|wte|wpe|shared.weight|tok")
_MOST_CLASS_TOKENS = 8


class Resizing(NamedTuple):
    """The shape that a stored leaf is matched by, and the rule that gives it that shape."""

    shape: Shape
    rule: Resize

    def rule_for(self, name: str) -> Resize:
        return dataclasses.replace(self.rule, pattern=escape(name))


def changed_tables(
    stored: Mapping[str, Shape], model: Mapping[str, Shape]
) -> Iterator[tuple[str, int, bool]]:
    """Yields each stored table that is longer or shorter in the model.

    With it come the new length, and whether it holds positions.
    """
    theirs = _tables(model)
    ours = _tables(stored) if theirs else {}
    ours, theirs = (
        {n: x for n, x in a.items() if (n in b and b[n] != x) or x not in b.values()}
        for a, b in ((ours, theirs), (theirs, ours))
    )
    for old, (_, width) in ours.items():
        words = vocabulary.words(old)
        found = [old] if old in theirs else list(theirs.keys() - stored.keys())
        found = [new for new in found if not vocabulary.contradict(words, vocabulary.words(new))]
        if len(found) > 1 or len(ours) > 1:
            found = [new for new in found if ("pos" in words) == ("pos" in vocabulary.words(new))]
        if len(found) == 1 and theirs[found[0]][1] == width:
            yield old, theirs[found[0]][0], "pos" in words | vocabulary.words(found[0])


def _tables(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """The length and the width of each embedding table."""
    found = {}
    for name in natural_order(name for name in shapes if _TABLE.search(name.lower())):
        shape, words = shapes[name], vocabulary.words(name)
        if len(shape) > 1 and math.prod(shape[:-2]) == 1 and not find_field(name):
            embeds = len(shape) == 2 and (
                words & {"embed", "token"} or words == {"shared", "weight"}
            )
            if "pos" in words or (embeds and words.isdisjoint({"kernel", "head"})):
                found[name] = shape[-2:]
    return found


def class_tokens(old: int, new: int) -> int:
    """How many more rows come before a square grid in `old` rows than in `new`, which has none.

    >>> class_tokens(197, 196), class_tokens(197, 576), class_tokens(197, 577)
    (1, 1, 0)
    """
    extra = old - math.isqrt(old) ** 2
    return extra if math.isqrt(new) ** 2 == new and extra <= _MOST_CLASS_TOKENS else 0


def is_grid(shape: Shape, new: int) -> bool:
    """Whether positions may be an image's. Those of a text have no batch axis or class token."""
    return len(shape) > 2 or any(n - math.isqrt(n) ** 2 == 1 for n in (shape[0], new))


def find_resizes(
    stored: Mapping[str, Shape], model: Mapping[str, Shape], *, done: Collection[str]
) -> dict[str, Resizing]:
    """Says how to resize each stored table that is not `done`, and the head of a vocabulary."""
    stored, model = ({n: s for n, s in side.items() if n not in done} for side in (stored, model))
    resizes, lengths = {}, {}
    for name, new, positions in changed_tables(stored, model):
        *batch, old, width = stored[name]
        rule = Resize("", "overlap")
        if not positions:
            lengths[old] = new
        elif is_grid(stored[name], new) and (prefixes := grid_prefixes(old, new)):
            rule = Resize("", "grid", prefixes[0])
        elif is_grid(stored[name], new) and class_tokens(new, old):
            continue  # An overlap would move every position by the new tokens.
        resizes[name] = Resizing((*batch, new, width), rule)
    wanted = {tuple(sorted(shape)) for shape in model.values()} if lengths else set()
    for name, shape in stored.items() if lengths else ():
        if name not in resizes and len(shape) <= 2 and tuple(sorted(shape)) not in wanted:
            grown = tuple(lengths.get(length, length) for length in shape)
            if tuple(sorted(grown)) in wanted and not find_field(name):
                resizes[name] = Resizing(grown, Resize("", "overlap"))
    return resizes
