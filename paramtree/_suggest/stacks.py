"""Pairs the layers of two families, one of which may stack them on one or two axes."""

import math
import re
from collections.abc import Iterator, Sequence

from paramtree._suggest import vocabulary
from paramtree._suggest.families import Family

Pairs = Sequence[tuple[int, int]]
"""The index of each stored layer, with that of the model's layer that it goes to."""


def pair_layers(stored: Family, model: Family, *, loose: bool) -> Iterator[Pairs]:
    """Pairs layers in order if there are as many; else by number, or several with each stack."""
    ours, theirs = len(stored.numbers), len(model.numbers)
    if ours == theirs:
        yield [(at, at) for at in range(ours)]
    elif loose:
        indices = {numbers: j for j, numbers in enumerate(model.numbers)}
        if pairs := [(i, indices[n]) for i, n in enumerate(stored.numbers) if n in indices]:
            yield pairs
    elif 1 in (ours, theirs):
        yield [(at % ours, at % theirs) for at in range(max(ours, theirs))]
    else:
        # As with the experts of each block: one number picks the stack, and the other the place.
        many, stacks = (stored, model) if ours > theirs else (model, stored)
        for column, words in _stack_columns(many, stacks).items():
            stack = {word: at for at, word in enumerate(words)}
            pairs = [(at, stack[numbers[column]]) for at, numbers in enumerate(many.numbers)]
            yield pairs if many is stored else [(j, i) for i, j in pairs]


def _stack_columns(many: Family, stacks: Family) -> dict[int, list[str]]:
    """Finds which of two numbers picks the stack, with its values.

    If both have the right count, as with 8 blocks of 8 experts, the word before each decides, and
    then its values. Both are returned if neither does.
    """
    grid = grid_of(many.numbers)
    if len(grid) != 2:
        return {}
    theirs = {(_counted(stacks, at), *x) for at, x in grid_of(stacks.numbers).items()}
    scores = {
        at: max(
            ((_counted(many, at) == word, words == values) for word, *values in theirs),
            default=(False, False),
        )
        for at, words in grid.items()
        if len(words) == len(stacks.numbers)
    }
    return {at: grid[at] for at, score in scores.items() if score == max(scores.values())}


def _counted(family: Family, at: int) -> frozenset[str]:
    """The meaningful words of the key that a number belongs to, or else the key itself."""
    key = re.split(r"[/.]", family.pieces[at].rstrip("/._"))[-1].lower()
    return vocabulary.words(key) or frozenset({re.sub(r"\A(h|blocks?|layers)\Z", "layer", key)})


def grid_of(numbers: Sequence[tuple[str, ...]]) -> dict[int, list[str]]:
    """The values of each number that varies, by its place, if all their combinations occur.

    >>> grid_of([("0", "7", "0"), ("0", "7", "1"), ("1", "7", "0"), ("1", "7", "1")])
    {0: ['0', '1'], 2: ['0', '1']}
    """
    columns = (list(dict.fromkeys(column)) for column in zip(*numbers, strict=True))
    grid = {at: words for at, words in enumerate(columns) if len(words) > 1}
    return grid if math.prod(map(len, grid.values())) == len(numbers) else {}


def stacked_numbers(stored: Family, model: Family, pairs: Pairs) -> list[tuple[str, ...]]:
    """The numbers of the layers that make up the first stack. There is one if nothing stacks."""
    many, side = (stored, 0) if len(stored.numbers) > len(model.numbers) else (model, 1)
    first = pairs[0][1 - side]
    return [many.numbers[pair[side]] for pair in pairs if pair[1 - side] == first]
