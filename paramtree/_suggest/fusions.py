"""Finds the layers that one side keeps apart and the other in one array, such as `qkv`."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

from paramtree._core.names.names import split_last
from paramtree._suggest import vocabulary
from paramtree._suggest.families import Family


def own_key(family: Family) -> str:
    """The last key of the layers' name."""
    return split_last(family.pieces[-1])[1]


def find_siblings(families: Sequence[Family], members: Sequence[str]) -> Iterator[list[Family]]:
    """Yields each set of families in one module whose names have the words `members`, in order."""
    modules: dict[object, dict[str, Family]] = defaultdict(dict)
    for family in families:
        own = own_key(family)
        for word in (vocabulary.words(own) | {own}).intersection(members):
            around = *family.pieces[:-1], family.pieces[-1].removesuffix(own)
            leaves = [(role, *part[:2], len(part.shapes[0])) for role, part in family.parts.items()]
            modules[around, tuple(family.numbers), *leaves][word] = family
    for found in modules.values():
        if len(set(found.values())) == len(members):
            yield [found[word] for word in members]


def fuse(families: Sequence[Family], others: Sequence[Family], *, named: bool) -> list[Family]:
    """Joins siblings of equal shapes into one family, if the other side may have them as one.

    With `named`, a name there must say so. Otherwise an array of the right size will do.
    """
    result = dict.fromkeys(families)
    said = frozenset[str]().union(*(other.own_words for other in others))
    sizes = {other.size for other in others}
    for word, members in vocabulary.FUSIONS:
        for siblings in find_siblings(list(result), members) if word in said or not named else ():
            first, own = siblings[0], own_key(siblings[0])
            if len(siblings) * first.size in sizes and all(
                s.parts == first.parts for s in siblings
            ):
                joined = dataclasses.replace(
                    first,
                    pieces=(*first.pieces[:-1], first.pieces[-1].removesuffix(own) + "{t}"),
                    label=first.label.removesuffix(own) + word,
                    ranks=first.ranks & siblings[1].ranks,
                    fused=tuple(map(own_key, siblings)),
                )
                for sibling in siblings:
                    del result[sibling]
                result[joined] = None
    return list(result)
