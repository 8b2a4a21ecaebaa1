"""Finds the layers that one side keeps apart and the other in one array, such as `qkv`."""

import dataclasses
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from paramtree._core.leaves.regions import Shape, replaced
from paramtree._core.names.names import split_last
from paramtree._rules.writing.recipes import Cut, Source
from paramtree._suggest import vocabulary
from paramtree._suggest.families import Family, Grouping
from paramtree._suggest.matches import find_matches

_MEMBERS = dict(reversed(vocabulary.FUSIONS))
_FUSED = re.compile("qkv|query_?key_?value|c_attn|in_proj|gate_?up")


def fuse(families: Sequence[Family], others: Sequence[Family], *, named: bool) -> list[Family]:
    """Joins siblings into one family, if the other side may have them as one.

    With `named`, a name there must say so. Otherwise an array of the right size will do.
    """
    result = dict.fromkeys(families)
    said = frozenset[str]().union(*(other.own_words for other in others))
    sizes = {other.size for other in others}
    for word, members in vocabulary.FUSIONS:
        if named and word not in said:
            continue
        for siblings in _siblings(list(result), members):
            if sum(family.size for family in siblings) in sizes:
                for sibling in siblings:
                    del result[sibling]
                result[_fused(siblings, word)] = None
    return list(result)


def _fused(siblings: Sequence[Family], word: str) -> Family:
    first = siblings[0]
    label, ranks = first.label.removesuffix(first.own_key) + word, first.ranks & siblings[1].ranks
    return dataclasses.replace(first, label=label, ranks=ranks, fused=tuple(siblings))


def _siblings(families: Sequence[Family], members: Sequence[str]) -> Iterator[list[Family]]:
    """Yields each set of families in one module whose names have the words `members`, in order."""
    modules: dict[object, dict[str, Family]] = defaultdict(dict)
    for family in families:
        own = family.own_key
        for word in (vocabulary.words(own) | {own}).intersection(members):
            leaves = [(role, *part[:2], len(part.shapes[0])) for role, part in family.parts.items()]
            modules[family.label.removesuffix(own), tuple(family.numbers), *leaves][word] = family
    for found in modules.values():
        if len(set(found.values())) == len(members):
            yield [found[word] for word in members]


def unnamed_parts(
    stored: Mapping[str, Source], model: Mapping[str, Shape]
) -> Iterator[tuple[Family, str, dict[str, Source]]]:
    """Cuts up the fused layers whose parts the model has under names that do not say so.

    Yields each such layer and leaf, with parts named as `query` is, to be matched like any other.
    """
    if _fused_words(stored) == _fused_words(model):
        return
    grouping = Grouping(model)
    # In a scanned block, `Dense_0` and `Dense_1` are the parts rather than repeats.
    places = [family for family in grouping.families(model) if not family.label.endswith("*")]
    placed = {layer for family in places for layer in family.layers}
    places += [x for x in grouping.families(model, "unrolled") if x.layers[0] not in placed]
    for whole in Grouping({name: x.shape for name, x in stored.items()}).families(stored):
        members = next((_MEMBERS[x] for x in ("qkv", "gateup") if x in whole.own_words), None)
        first = _first_part(whole, members, places) if members else None
        if members and first:
            for name, parts in _cut_up(whole, first, members, stored):
                yield whole, name, parts


def _fused_words(names: Iterable[str]) -> set[str]:
    return set(_FUSED.findall("\n".join(names).lower()))


def _first_part(whole: Family, members: Sequence[str], places: Sequence[Family]) -> Family | None:
    """Finds by sizes alone the model's layer for a first part, unless names will place them all."""
    named = ([x.size for x in siblings] for siblings in _siblings(places, members))
    by_size = {family.size: family for family in places}
    if whole.size in by_size or whole.size in map(sum, named):
        return None
    sizes = Counter(family.size for family in places)
    sizes.update(2 * [family.size // 2 for family in places if "kv" in family.own_words])
    rest = len(members) - 1
    for size in sorted(sizes, reverse=True):
        first = whole.size - rest * size
        # A query may be a multiple of a key and of a value, which are alike.
        alike = first == size or (rest > 1 and 0 < size < first and first % size == 0)
        if alike and first in by_size and Counter([first, *[size] * rest]) <= sizes:
            return by_size[first]
    return None


def _cut_up(
    whole: Family, first: Family, members: Sequence[str], stored: Mapping[str, Source]
) -> Iterator[tuple[str, dict[str, Source]]]:
    """Cuts each leaf along its outputs, into a part that fits `first` and equal others."""
    others = len(members) - 1
    for role in whole.parts.keys() & first.parts.keys():
        part, theirs = (
            whole.parts[role],
            dataclasses.replace(first, parts={role: first.parts[role]}),
        )
        for axis in sorted(range(len(part.shapes[0])), reverse=whole.main_key != "weight"):
            shapes = tuple(
                replaced(x, axis, x[axis] * first.size // whole.size) for x in part.shapes
            )
            ours = dataclasses.replace(whole, parts={role: part._replace(shapes=shapes)})
            if not any(find_matches(ours, theirs)):
                continue
            for at, layer in enumerate(whole.layers):
                (name,), length = whole.names(role, at), shapes[at][axis]
                rest = (part.shapes[at][axis] - length) // others
                spans = itertools.pairwise([0, *range(length, length + rest * others + 1, rest)])
                start = part.collection + split_last(layer)[0]
                cuts = (Cut(stored[name], axis, *span) for span in spans)
                yield name, {start + x + part.suffix: next(cuts) for x in members}
            break
