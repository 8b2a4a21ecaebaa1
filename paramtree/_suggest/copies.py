"""Fills single leaves that no family has placed: namesakes, tied tables, and step counts."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import last_key, natural_order, quoted
from paramtree._suggest import vocabulary
from paramtree._suggest.candidate_layouts import find_fits
from paramtree._suggest.doubts import Doubt, Reason
from paramtree._suggest.families import Grouping
from paramtree._suggest.layers import part_of, split_suffix
from paramtree._suggest.matcher import match_families
from paramtree._suggest.matches import Match
from paramtree._suggest.optimizers import find_field, quantities

_TABLE = frozenset({"embed", "token", "shared"})
_TIEABLE = _TABLE | {"head", "out"}


def find_copies(
    stored: Mapping[str, Shape],
    empty: Mapping[str, Shape],
    *,
    unused: Collection[str],
    aliases: Mapping[str, str],
) -> Iterator[tuple[Match, Doubt | None]]:
    """Yields a match for each of the model's `empty` leaves that a stored one can fill again.

    `aliases` has the names that the checkpoint records for its leaves besides their own.
    """
    empty = dict(empty)
    for alias, source in aliases.items():
        for found in match_families({alias: stored[source]}, empty)[:1]:
            if len(names := found.model_names()) == 1:
                yield from ((x, None) for x in link(source, stored, names[0], empty))
                del empty[names[0]]
    for source, name in _namesakes(unused, empty):
        if name in empty and (found := link(source, stored, name, empty)):
            yield found[0], None
            del empty[name]
    # A stored leaf of the same size that has found no place is more likely the leaf's own.
    spare = {math.prod(stored[name]) for name in unused}
    tables = [n for n in stored if empty and _meaning(n, stored[n]) & _TIEABLE]
    table = max(tables, key=lambda name: math.prod(stored[name]), default=None)
    for name in natural_order(empty) if table and math.prod(stored[table]) not in spare else ():
        if table and sorted(empty[name]) == sorted(stored[table]):
            words = _meaning(name, empty[name])
            if words & _TIEABLE and (words | _meaning(table, stored[table])) & _TABLE:
                doubt = Doubt(Reason.TIED, (quoted([table]),))
                yield from ((x, doubt) for x in link(table, stored, name, empty))
    # Beside moments that start at 0, a count must too, since it corrects their bias.
    wanted = [name for name, has_moments in _counts(empty).items() if not has_moments]
    if wanted and (counts := _counts(stored)):
        source = min(counts, key=counts.__getitem__)
        doubt = Doubt(Reason.COUNT, details=(quoted([source]),))
        for name in wanted:
            yield from ((x, doubt) for x in link(source, stored, name, empty))


def _namesakes(stored: Iterable[str], model: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Pairs the biases and statistics whose names are the same, but for punctuation and a prefix.

    Their layers did not match, as when the model has a head's bias and ties its weight.
    """
    ours, theirs = _spellings(stored), _spellings(model)
    our_ends, their_ends = _ends(ours), _ends(theirs)
    for keys in sorted(ours.keys() | theirs.keys()):
        if len(our_ends[keys]) == len(their_ends[keys]) == 1:
            yield our_ends[keys][0], their_ends[keys][0]


def _spellings(names: Iterable[str]) -> dict[tuple[str, ...], str]:
    """The names of biases and statistics, by their words and numbers."""
    found = {}
    for name in names:
        layer, suffix = split_suffix(name)
        if layer and part_of(suffix) != "main" and not find_field(name):
            found[*re.findall(r"[^/._]+", layer.lower()), part_of(suffix)] = name
    return found


def _ends(spellings: Mapping[tuple[str, ...], str]) -> dict[tuple[str, ...], list[str]]:
    ends = defaultdict(list)
    for keys, name in spellings.items():
        for start in range(len(keys) - 1):
            ends[keys[start:]].append(name)
    return ends


def _meaning(name: str, shape: Shape) -> frozenset[str]:
    """The words of a matrix outside the blocks. One that has no telling name may be a head."""
    layer = split_suffix(name)[0]
    if len(shape) != 2 or shape[0] == shape[1] or re.search(r"\d[/.]", layer) or find_field(name):
        return frozenset()
    words = vocabulary.words(name)
    if words & {"pos", "attn", "mlp"}:
        return frozenset()
    return words if vocabulary.words(last_key(layer) or layer) else words | {"head"}


def _counts(shapes: Mapping[str, Shape]) -> dict[str, bool]:
    """An optimizer's step counts, each with whether it lies beside moments."""
    state = quantities(shapes)
    counts = natural_order(name for name in state if name.endswith("count") and not shapes[name])
    return {name: bool(state[name][1].moments) for name in counts}


def link(
    source: str, stored: Mapping[str, Shape], target: str, model: Mapping[str, Shape]
) -> list[Match]:
    """The match of two single leaves, in a list that is empty if they do not fit."""
    (ours,), (theirs,) = (
        Grouping({name: shapes[name]}).families([name])
        for name, shapes in ((source, stored), (target, model))
    )
    fits = sorted(find_fits(ours, theirs, [(0, 0)]), key=lambda fit: bool(fit.transposed))
    return [Match(ours, theirs, [(0, 0)], fit) for fit in fits[:1]]
