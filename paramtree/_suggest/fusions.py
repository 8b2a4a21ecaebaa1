"""Finds the layers that one side keeps apart and the other in one array, such as `qkv`."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence

from paramtree._rules.writing.name_templates import grouped
from paramtree._suggest import vocabulary
from paramtree._suggest.families import Family

_MOST_SIBLINGS = 12
"""Among more, some sizes would add up by chance."""


def fuse(families: Sequence[Family], others: Sequence[Family], *, named: bool) -> list[Family]:
    """Joins siblings into one family, if the other side may have them as one.

    With `named`, a name there must say so. Otherwise an array of the right size will do.
    """
    result = dict.fromkeys(families)
    own_sizes = {family.size for family in families}
    for word, members in vocabulary.FUSIONS:
        sizes = {other.size for other in others if word in other.own_words or not named}
        for module in grouped(result, _module) if sizes else ():
            siblings = _named_parts(module, members)
            by_sizes = named and not siblings
            if by_sizes:
                siblings = next(_unnamed_parts(module, len(members), sizes - own_sizes), ())
            if siblings and sum(family.size for family in siblings) in sizes:
                for sibling in siblings:
                    del result[sibling]
                first = dataclasses.replace(siblings[0], fused=siblings, by_sizes=by_sizes)
                label = first.label.removesuffix(first.own_key) + word
                ranks = first.ranks & siblings[1].ranks
                result[dataclasses.replace(first, label=label, ranks=ranks)] = None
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
