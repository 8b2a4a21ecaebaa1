"""Writes the name templates that stand for the layers of a match."""

from collections.abc import Sequence

from paramtree._core.names.folding import braces
from paramtree._suggest.families import Family, is_one_to_one
from paramtree._suggest.matches import Match
from paramtree._suggest.stacks import Pairs, grid_of, stacked_numbers

_SLOTS = "ijklmpqr"


def own_template(family: Family) -> str:
    """A template for a family's layers, with a slot for each number."""
    columns = zip(_SLOTS, zip(*family.numbers, strict=True), strict=False)
    return family.layer([_slot(name, list(dict.fromkeys(words)), True) for name, words in columns])


def match_templates(match: Match, pairs: Pairs, *, literal: bool) -> tuple[str, str]:
    """The source and target templates for these pairs. With `literal`, slots list their values."""
    stored, model = match.stored, match.model
    ours = list(dict.fromkeys(stored.numbers[i] for i, _ in pairs))
    theirs = list(dict.fromkeys(model.numbers[j] for _, j in pairs))
    literal = literal or len(ours) < len(stored.numbers)
    if len(ours) > len(theirs):
        source, target = _stacking(match, (stored, ours), (model, theirs), literal)
    elif len(ours) < len(theirs):
        target, source = _stacking(match, (model, theirs), (stored, ours), literal)
    else:
        source, target = _one_to_one(match, ours, theirs, literal)
    return _fused(stored, source), _fused(model, target)


def stack_slots(match: Match) -> str:
    """The slots that become the axes of a stack. If there are several stacks, `i` picks one."""
    several = min(len(match.stored.numbers), len(match.model.numbers)) > 1
    return "j" if several else "ij"[: len(match.fit.stack_axes)]


_Numbers = Sequence[tuple[str, ...]]


def _one_to_one(match: Match, ours: _Numbers, theirs: _Numbers, literal: bool) -> tuple[str, str]:
    columns = [list(zip(*numbers, strict=True)) for numbers in (ours, theirs)]
    if len(ours) > 1 and len(ours[0]) == len(theirs[0]) <= len(_SLOTS):
        slots = [dict(zip(a, b, strict=True)) for a, b in zip(*columns, strict=True)]
        whole = not literal or grid_of(ours) == grid_of(match.stored.numbers) != {}
        if len(slots) == 1 or (whole and all(map(is_one_to_one, *columns))):
            source, target = [], []
            for name, slot in zip(_SLOTS, slots, strict=False):
                kept = not literal and list(slot) == list(slot.values())
                source.append(_slot(name, list(slot), kept))
                target.append(_slot(name, list(slot.values()), kept))
            return match.stored.layer(source), match.model.layer(target)
    return _listing(match.stored, ours), _listing(match.model, theirs)


def _stacking(
    match: Match, many: tuple[Family, _Numbers], few: tuple[Family, _Numbers], literal: bool
) -> tuple[str, str]:
    """The templates of the separate layers and of their stacks."""
    (layers, numbers), (stacks, picks) = many, few
    if len(picks) == 1 and match.fit.inner_axis is None:
        return _listing(layers, numbers, counts=not literal), _listing(stacks, picks)
    stacked = grid_of(stacked_numbers(match.stored, match.model, match.pairs))
    fillers, slots, kept = list(numbers[0]), iter(stack_slots(match)), False
    for at, words in grid_of(numbers).items():
        if at in stacked:
            fillers[at] = _slot(next(slots), words, not literal and _counts(words))
        else:
            kept = not literal and [(word,) for word in words] == list(picks)
            fillers[at] = _slot("i", words, kept)
    picked = stacks.layer([_slot("i", [x for (x,) in picks], True)]) if kept else None
    return layers.layer(fillers), picked or _listing(stacks, picks)


def _listing(family: Family, numbers: _Numbers, *, counts: bool = False) -> str:
    """A template with one slot, which spans all the numbers in a name."""
    if len(numbers) == 1:
        return family.layer(numbers[0])
    first, last = family.pieces[0], family.pieces[-1]
    words = [family.layer(n).removeprefix(first).removesuffix(last) for n in numbers]
    return first + _slot("i", words, counts and _counts(words)) + last


def _counts(words: Sequence[str]) -> bool:
    return list(words) == [str(n) for n in range(len(words))]


def _slot(name: str, words: Sequence[str], any_number: bool = False) -> str:
    """A slot for these words. With `any_number`, numbers are not listed."""
    numbers = "".join(words).isdecimal()
    if numbers and any_number:
        return f"{{{name}}}"
    if len(words) == 1:
        return words[0]
    return f"{{{name}:{braces(words)[1:-1] if numbers else ','.join(words)}}}"


def _fused(family: Family, template: str) -> str:
    return template.replace("{t}", _slot("t", family.fused)) if family.fused else template
