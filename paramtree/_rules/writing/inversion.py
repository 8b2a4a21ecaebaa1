"""Turns rules around, to map a model's weights back to the checkpoint's layout."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence

from paramtree._core.errors import UsageError
from paramtree._core.names.patterns import compile_pattern
from paramtree._rules.basic.rules import Drop, Map, Rename, Resize, Rule, check_rules
from paramtree._rules.basic.shorthands import maps_of
from paramtree._rules.basic.slices import Concat, Slicing, Split, Take
from paramtree._rules.basic.templates import ANY, Binding, Template
from paramtree._rules.folding.lora import FoldLora

_LITERAL = r"\\[^0-9A-Za-z]|[^\\()\[\]{}.*+?|^$]"
_INSIDE = r"\\.|\[(?:\\.|[^\]\\])+\]|[^\\()\[]"
_GROUP = rf"\((?:\?P<\w+>|(?!\?))((?:{_INSIDE}|\(\?:(?:{_INSIDE})*\))*)\)"
_REFERENCE = re.compile(r"\\([1-9][0-9]?)|\\g<(\w+)>")
_PROBED_NUMBERS = 200
_BY_HAND = "Leave it out, or write its inverse yourself"


def invert_rules(rules: Rule | Iterable[Rule]) -> list[Rule]:
    """Returns the rules that undo `rules`, to write a model's weights in the old layout.

    `Drop` and `FoldLora` are skipped, since they leave the other leaves' names and layouts alone.
    Where one stored leaf went to several of the model's, those must still be equal.

    A `Rename` may have left some names alone, as stripping `model.` leaves `lm_head.weight`. Only
    the old checkpoint shows which, so give it to `convert` as `like`.

    Args:
        rules: Rules that lose nothing. Any other, such as a `Resize`, raises a `UsageError`.

    >>> invert_rules([Map("h.{i}.weight", "blocks/kernel", "o n -> i n o")])
    [Map("blocks/kernel", "h.{i}.weight", "i n o -> o n")]
    """
    rules = check_rules(rules)
    for at, rule in enumerate(rules):
        if isinstance(rule, Slicing) and rule.after_maps:
            if any(map(maps_of, rules[at:])):
                raise _refusal(rule, "It has maps both before and after it")
            return _invert(rules[at:]) + _invert(rules[:at])
    return _invert(rules)


def _invert(rules: Sequence[Rule]) -> list[Rule]:
    """Undoes the maps, and then the rules that came before them, last first."""
    maps: list[Rule] = []
    undoing: list[Rename | Slicing] = []
    seen: dict[str, Map] = {}
    has_maps = any(map(maps_of, rules))
    for rule in rules:
        if isinstance(rule, Rename):
            undoing.insert(0, _reverse(rule, optional=has_maps))  # Maps may leave it nothing to do.
        elif isinstance(rule, Slicing):
            undoing.insert(0, _reverse_slicing(rule, after_maps=has_maps))
            for earlier in seen.values():
                names = earlier.names[0]
                if any(_reads(undoing[0], names.fill(b)) for b in _probes(names)):
                    raise _refusal(rule, "It matches what an earlier Map has read. Narrow it")
        elif not (isinstance(rule, Drop | FoldLora) or maps_of(rule)):
            what = "Resizing loses values" if isinstance(rule, Resize) else "It loses its inputs"
            raise _refusal(rule, f"{what}. {_BY_HAND}")
        for single in maps_of(rule):
            if callable(single.layout) or not single.scale:
                what = "It has a function" if single.scale else "Its scale is 0"
                raise _refusal(rule, f"{what}. {_BY_HAND}")
            tied = single.source in seen
            optional = single.optional or rule.optional or tied
            maps.append(_reverse_map(single, _stored_template(single, undoing), optional, tied))
            seen.setdefault(single.source, single)
    return [*maps, *undoing]


def _reverse_map(rule: Map, target: str, optional: bool, tied: bool) -> Map:
    sides = reversed(str(rule.layout).split("->"))
    layout = " -> ".join(side.strip() for side in sides) if rule.layout else None
    scale, offset = 1 / rule.scale, -rule.offset / rule.scale
    inverse = Map(rule.target, target, layout, rule.sizes, scale, offset, flip=rule.flip)
    return dataclasses.replace(inverse, optional=optional, tied=tied)


def _reverse_slicing(rule: Slicing, *, after_maps: bool) -> Slicing:
    flags = {"optional": rule.optional, "after_maps": after_maps}
    if isinstance(rule, Split):
        return Concat(rule.targets, rule.source, rule.axis, rule.sizes, groups=rule.groups, **flags)
    if isinstance(rule, Concat):
        if rule.sizes is None:
            raise _refusal(rule, "Give it `sizes`, the lengths of its parts")
        return Split(rule.target, rule.sources, rule.sizes, rule.axis, groups=rule.groups, **flags)
    assert isinstance(rule, Take)
    indices = rule.indices
    if isinstance(indices, list):
        # Indices from 0 up that change no order are only of use to cut an axis short.
        counting = list(range(len(indices)))
        reorders = sorted(indices) == counting and indices != counting
        indices = sorted(counting, key=indices.__getitem__)
    elif isinstance(indices, range):  # Of these, only a reversal does. It is its own inverse.
        reorders = indices.start > 0 and indices == range(indices.start, -1, -1)
    else:
        reorders = indices == slice(None, None, -1)
    if not reorders:
        raise _refusal(rule, f"It does more than reorder. {_BY_HAND}")
    return Take(rule.pattern, indices, rule.axis, **flags)


def _reads(rule: Rule, name: str) -> bool:
    """Says whether a rule that joins, cuts or reorders would read a leaf of this name."""
    if isinstance(rule, Concat):
        return any(part.regex.fullmatch(name) for part in rule.parts.each)
    if isinstance(rule, Split):
        return bool(rule.parts.whole.regex.fullmatch(name))
    if not isinstance(rule, Take):
        return False
    if not isinstance(rule.pattern, str | re.Pattern):
        as_written = dataclasses.replace(rule, after_maps=False)
        raise _refusal(as_written, "Its pattern is a filter. Give a regex")
    return bool(compile_pattern(rule.pattern).fullmatch(name))


def _refusal(rule: Rule, why: str) -> UsageError:
    return UsageError(f"{rule} cannot be inverted. {why}.")


def _reverse(rule: Rename, *, optional: bool) -> Rename:
    """Inverts a rename made of literal text and groups, each of which is used once."""
    pattern = compile_pattern(rule.pattern)
    text = re.sub(r"^\^|(?<!\\)\$$", "", pattern.pattern)
    tokens = list(re.finditer(f"{_LITERAL}|{_GROUP}", text))
    groups = [token[1] for token in tokens if token[1] is not None]
    pieces = _REFERENCE.split(rule.replacement)
    used = [
        pattern.groupindex.get(name) or int(number or name)
        for number, name in zip(pieces[1::3], pieces[2::3], strict=True)
    ]
    if "".join(token[0] for token in tokens) != text or pattern.flags != re.UNICODE:
        raise _refusal(rule, r"Put all that varies in groups, and write a plain dot as \.")
    if sorted(used) != list(range(1, len(groups) + 1)) or "\\" in "".join(pieces[::3]):
        raise _refusal(rule, "Its replacement must use each group exactly once")
    literals = [re.escape(literal) for literal in pieces[::3]]
    back = "".join(f"{lit}({groups[n - 1]})" for lit, n in zip(literals, used, strict=False))
    places = iter(used.index(n) + 1 for n in range(1, len(groups) + 1))
    replacement = "".join(
        token[0][-1].replace("\\", r"\\") if token[1] is None else rf"\g<{next(places)}>"
        for token in tokens
    )
    replacement = re.sub(r"\\g<(\d)>(?!\d)", r"\\\1", replacement)
    inverse = Rename(back + literals[-1], replacement, optional=optional)
    inverse._set(undoes=rule)
    return inverse


def _stored_template(rule: Map, undoing: Sequence[Rule]) -> str:
    """Undoes earlier renames in a map's source, as none would apply to the inverse's result."""
    source = rule.names[0]
    # The renames before a rule that made the source are undone after that rule is.
    example = source.fill(dict.fromkeys(source.slots, 0))
    renames: list[Rename] = []
    for step in undoing:
        if isinstance(step, Rename):
            renames.append(step)
        elif _reads(step, _undo(example, renames)[0]):
            break
    if not any(isinstance(step, Rename) for step in undoing):
        return rule.source
    marks = {slot: f"90817{at}26354" for at, slot in enumerate(source.slots)}
    marked, hits = _undo(Template(source.pieces, dict.fromkeys(marks)).fill(marks), renames)
    text = marked
    for slot, mark in marks.items():
        words = source.slots[slot]
        text = text.replace(mark, f"{{{slot}:{','.join(words)}}}" if words else f"{{{slot}}}")
    result = Map(text, rule.source).names[0] if all(m in marked for m in marks.values()) else None
    if (
        result is None
        or (ANY in marks and hits < len(renames))
        or any(_undo(source.fill(b), undoing)[0] != result.fill(b) for b in _probes(source))
    ):
        raise _refusal(rule, "An earlier Rename changes only some of its names. Use Maps alone")
    return text


def _undo(name: str, rules: Sequence[Rule]) -> tuple[str, int]:
    """Renames a name until some other rule reads it, and counts the renames that matched."""
    hits = 0
    for rule in rules:
        if _reads(rule, name):
            break
        if not isinstance(rule, Rename):
            continue
        match = compile_pattern(rule.pattern).fullmatch(name)
        if match:
            name, hits = match.expand(rule.replacement), hits + 1
    return name, hits


def _probes(template: Template) -> Iterator[Binding]:
    """Yields sample values for a template's slots, to test a claim about all its names."""
    first = dict.fromkeys(template.slots, 0)
    yield first
    for slot, words in template.slots.items():
        count = len(words) if words else _PROBED_NUMBERS
        for value in range(1, count):
            yield {**first, slot: value}
