"""Turns rules around, to map a model's weights back to the checkpoint's layout."""

import re
from collections.abc import Iterable, Iterator, Sequence

from paramtree._core.errors import UsageError
from paramtree._core.patterns import compile_pattern
from paramtree._rules.rules import Drop, Map, Rename, Resize, Rule, check_rules
from paramtree._rules.shorthands import maps_of
from paramtree._rules.templates import ANY, Binding, Template

_LITERAL = r"\\[^0-9A-Za-z]|[^\\()\[\]{}.*+?|^$]"
_INSIDE = r"\\.|\[(?:\\.|[^\]\\])+\]|[^\\()\[]"
_GROUP = rf"\((?:\?P<\w+>|(?!\?))((?:{_INSIDE}|\(\?:(?:{_INSIDE})*\))*)\)"
_REFERENCE = re.compile(r"\\([1-9][0-9]?)|\\g<(\w+)>")
_PROBED_NUMBERS = 200


def invert_rules(rules: Rule | Iterable[Rule]) -> list[Rule]:
    """Returns the rules that undo `rules`, to write a model's weights in the old layout.

    Drops are skipped. Where one stored leaf went to several of the model's, the first goes back.

    >>> invert_rules([Map("h.{i}.weight", "blocks/kernel", "o n -> i n o")])
    [Map("blocks/kernel", "h.{i}.weight", "i n o -> o n")]
    """
    maps: list[Rule] = []
    renames: list[Rename] = []
    sources = set()
    for rule in check_rules(rules):
        if isinstance(rule, Resize) or callable(getattr(rule, "layout", None)):
            what = "Resizing loses values" if isinstance(rule, Resize) else "It has a function"
            raise _refusal(rule, f"{what}. Leave it out, or write its inverse yourself")
        if isinstance(rule, Rename):
            renames.insert(0, _reverse(rule))
        for single in maps_of(rule):
            if single.source in sources:
                maps.append(Drop(single.names[1].regex.pattern, optional=True))
                continue
            sources.add(single.source)
            layout = single.layout and " -> ".join(
                side.strip() for side in reversed(str(single.layout).split("->"))
            )
            target = _stored_template(single, renames)
            optional = single.optional or rule.optional
            maps.append(Map(single.target, target, layout, single.sizes, optional=optional))
    # The maps may leave a rename nothing to do.
    return maps + [Rename(r.pattern, r.replacement, optional=bool(maps)) for r in renames]


def _refusal(rule: Rule, why: str) -> UsageError:
    return UsageError(f"{rule} cannot be inverted. {why}.")


def _reverse(rule: Rename) -> Rename:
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
    return Rename(back + literals[-1], re.sub(r"\\g<(\d)>(?!\d)", r"\\\1", replacement))


def _stored_template(rule: Map, renames: Sequence[Rename]) -> str:
    """Undoes earlier renames in a map's source, as none would apply to the inverse's result."""
    if not renames:
        return rule.source
    source = rule.names[0]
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
        or any(_undo(source.fill(b), renames)[0] != result.fill(b) for b in _probes(source))
    ):
        raise _refusal(rule, "An earlier Rename changes only some of its names. Use Maps alone")
    return text


def _undo(name: str, renames: Sequence[Rename]) -> tuple[str, int]:
    hits = 0
    for rename in renames:
        if match := compile_pattern(rename.pattern).fullmatch(name):
            name, hits = match.expand(rename.replacement), hits + 1
    return name, hits


def _probes(template: Template) -> Iterator[Binding]:
    """Yields sample values for a template's slots, to test a claim about all its names."""
    first = dict.fromkeys(template.slots, 0)
    for slot, words in template.slots.items():
        for value in range(len(words) if words else _PROBED_NUMBERS):
            yield {**first, slot: value}
