"""Applies `Rename`, `Drop` and `Map` in order, and collects everything that goes wrong."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.folding import fold
from paramtree._core.leaf import Leaf
from paramtree._core.names import natural_order, nearest, quoted
from paramtree._core.patterns import compile_pattern, no_match
from paramtree._rules.layouts import MisfitError
from paramtree._rules.mapping import Recent, apply_map
from paramtree._rules.rules import Drop, Rename, Resize, Rule
from paramtree._rules.shorthands import maps_of


class Entry(NamedTuple):
    """A leaf, or why it could not be made, with the stored names and the rule behind it."""

    leaf: Leaf | MisfitError
    stored: tuple[str, ...]
    rule: Rule | None = None


@dataclasses.dataclass
class Rewriting:
    wanted: Mapping[str, Leaf]
    unread: dict[str, Entry]
    read: dict[str, Entry] = dataclasses.field(default_factory=dict)
    made: dict[str, Entry] = dataclasses.field(default_factory=dict)
    dropped: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    laid_out: set[str] = dataclasses.field(default_factory=set)
    """The names whose layout a rule has stated."""
    recent: Recent = dataclasses.field(default_factory=Recent)

    def run(self, rules: Sequence[Rule]) -> dict[str, Entry]:
        for rule in rules:
            if isinstance(rule, Rename | Drop):
                self._rename_or_drop(rule)
            elif not isinstance(rule, Resize):
                self._map(rule)
        result = self.unread
        for name, entry in self.made.items():
            self._put(result, name, entry)
        return result

    def _rename_or_drop(self, rule: Rename | Drop) -> None:
        pattern = compile_pattern(rule.pattern)
        matches = list(filter(None, map(pattern.fullmatch, self.unread)))
        if not matches and not rule.optional:
            self.problems.append(f"{rule}: {self._why_unused(pattern)}")
        taken = [(match, self.unread.pop(match.string)) for match in matches]
        for match, entry in taken:
            if isinstance(rule, Drop):
                self.dropped += entry.stored
            else:
                self._put(self.unread, match.expand(rule.replacement), entry._replace(rule=rule))

    def _why_unused(self, pattern: re.Pattern[str]) -> str:
        if any(map(pattern.fullmatch, [*self.read, *self.made])):
            return "it matches only what an earlier Map has read or made. Put it before that Map."
        return no_match(pattern, self.unread)

    def _map(self, rule: Rule) -> None:
        visible = self.read | self.unread
        leaves = {name: e.leaf for name, e in visible.items() if isinstance(e.leaf, Leaf)}
        used = rule.optional
        for single in maps_of(rule):
            for name, leaf, read in apply_map(single, leaves, self.wanted, self.recent):
                used = True
                stored = tuple(origin for part in read for origin in visible[part].stored)
                self._put(self.made, name, Entry(leaf, stored, rule))
                self.read.update(
                    {part: self.unread.pop(part) for part in read if part in self.unread}
                )
                if single.layout is not None:
                    self.laid_out.add(name)
        if not used:
            self.problems.append(f"{rule}: {_no_source(maps_of(rule)[0].source, leaves)}")

    def _put(self, entries: dict[str, Entry], name: str, entry: Entry) -> None:
        if (other := entries.setdefault(name, entry)) is not entry:
            self.dropped += [stored for stored in entry.stored if stored not in other.stored]
            self.problems.append(
                f"{entry.rule or other.rule}: {quoted(entry.stored[:1])} and "
                f"{quoted(other.stored[:1])} would both become {quoted([name])}. "
                "Drop one, or give it another name."
            )


def _no_source(template: str, names: Collection[str]) -> str:
    shapes = [re.sub(r"\{[^}]*\}", "{i}", found.label) for found in fold(names)]
    near = nearest(template, dict.fromkeys(shapes)) or natural_order(names)[:3]
    regex = "A Map takes templates, not regexes. " if re.search(r"\\|\.\*|\(", template) else ""
    return f"{quoted([template])} matches no name. {regex}The nearest are {quoted(near)}."
