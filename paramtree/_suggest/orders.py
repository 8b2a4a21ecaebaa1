"""Doubts the layers that were paired by their numbers, where shapes show that those mislead.

Linen numbers layers as they are made. A shortcut that comes first makes `Conv_1` of `Conv_0` in
some blocks. The shapes of the convolutions show that, but not those of the norms beside them.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from paramtree._core.names.names import last_key, natural_key, parent_of
from paramtree._suggest.candidates import Candidate
from paramtree._suggest.doubts import Reason

_MOST_PAIRS = 64


def doubt_broken_orders(matches: Sequence[Candidate]) -> None:
    """Doubts all the numbered layers in each sort of module where some are out of order."""
    numbered = [m for m in matches if (m.stored.ranks or m.model.ranks) and not m.same_name]
    layers = [
        (match.stored.layers[i], match.model.layers[j])
        for match in numbered
        for i, j in match.pairs[: 1 if match.fit.stack_axes else _MOST_PAIRS]
    ]
    ours, theirs = set(_irregular(layers)), set(_irregular([pair[::-1] for pair in layers]))
    for match in numbered:
        i, j = match.pairs[0]
        stored, model = (
            _sort(parent_of(match.stored.layers[i])),
            _sort(parent_of(match.model.layers[j])),
        )
        if (stored in ours or model in theirs) and match.doubt in (None, Reason.SHAPES_ONLY):
            match.doubt = Reason.ORDERS_DIFFER


def _irregular(pairs: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Yields the sorts of module, on the first side, whose numbers follow no order of the other's.

    In one, `w1, w2, w3` go to `Dense_0, Dense_2, Dense_1`, or `Conv_0` is not always one layer.
    """
    siblings, partners = defaultdict(list), defaultdict(set)
    for ours, theirs in sorted(pairs, key=lambda pair: natural_key(pair[0])):
        module = parent_of(ours)
        siblings[module, _sort(ours), _sort(theirs)].append(natural_key(theirs))
        if last_key(ours)[-1:].isdigit() and module != _sort(module):
            partners[_sort(module), last_key(ours)].add(_sort(theirs))
    yield from (_sort(key[0]) for key, others in siblings.items() if others != sorted(others))
    yield from (module for (module, _), others in partners.items() if len(others) > 1)


def _sort(name: str) -> str:
    """A name without its numbers, which is the same for all repeats."""
    return re.sub(r"_?\d+", "", name)
