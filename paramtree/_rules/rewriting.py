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
    """A leaf after the rules, with the stored names and the last rule behind it."""

    leaf: Leaf
    stored: tuple[str, ...]
    rule: Rule | None = None


class Failure(NamedTuple):
    """Why a rule could not make a leaf from some stored names."""

    reason: str
    stored: tuple[str, ...]
    rule: Rule


@dataclasses.dataclass
class Rewriting:
    """The state of a checkpoint's names as the rules are applied to them."""

    wanted: Mapping[str, Leaf]
    """The model's leaves, whose shapes settle the sizes that a layout leaves open."""
    unread: dict[str, Entry]
    read: dict[str, Entry] = dataclasses.field(default_factory=dict)
    """What a map has read. Later maps can read it too, but it is not in the result."""
    made: dict[str, Entry] = dataclasses.field(default_factory=dict)
    """What a map has made. No later rule sees it."""
    failed: dict[str, Failure] = dataclasses.field(default_factory=dict)
    dropped: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    laid_out: set[str] = dataclasses.field(default_factory=set)
    """The names whose layout a rule has stated."""
    precision: str | None = None
    """The float dtype that results will be cast to. Arithmetic must not round to a narrower one."""
    recent: Recent = dataclasses.field(default_factory=Recent)

    def run(self, rules: Sequence[Rule]) -> dict[str, Entry]:
        """Applies the rules, and returns the resulting leaves, without those in `failed`."""
        for rule in rules:
            if isinstance(rule, Rename | Drop):
                self._rename_or_drop(rule)
            elif not isinstance(rule, Resize):
                self._map(rule)
        result = self.unread
        for name, entry in self.made.items():
            self._put(result, name, entry)
        for name in self.failed.keys() & result.keys():
            self._clash(name, self.failed.pop(name), result[name])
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
        if any(map(pattern.fullmatch, [*self.read, *self.made, *self.failed])):
            return "it matches only what an earlier Map has read or made. Put it before that Map."
        return no_match(pattern, self.unread)

    def _map(self, rule: Rule) -> None:
        visible = self.read | self.unread
        leaves = {name: e.leaf for name, e in visible.items()}
        used = rule.optional
        for single in maps_of(rule):
            found = apply_map(single, leaves, self.wanted, self.recent, self.precision)
            for name, leaf, read in found:
                used = True
                stored = tuple(origin for part in read for origin in visible[part].stored)
                if not isinstance(leaf, MisfitError):
                    self._put(self.made, name, Entry(leaf, stored, rule))
                elif name in self.failed:
                    self._clash(name, Failure(str(leaf), stored, rule), self.failed[name])
                else:
                    self.failed[name] = Failure(str(leaf), stored, rule)
                self.read.update(
                    {part: self.unread.pop(part) for part in read if part in self.unread}
                )
                if single.layout is not None:
                    self.laid_out.add(name)
        if not used:
            self.problems.append(f"{rule}: {_no_source(maps_of(rule)[0].source, leaves)}")

    def _put(self, entries: dict[str, Entry], name: str, entry: Entry) -> None:
        if (other := entries.setdefault(name, entry)) is not entry:
            self._clash(name, entry, other)

    def _clash(self, name: str, loser: Entry | Failure, winner: Entry | Failure) -> None:
        self.dropped += [stored for stored in loser.stored if stored not in winner.stored]
        self.problems.append(
            f"{loser.rule or winner.rule}: {quoted(loser.stored[:1])} and "
            f"{quoted(winner.stored[:1])} would both become {quoted([name])}. "
            "Drop one, or give it another name."
        )


def _no_source(template: str, names: Collection[str]) -> str:
    """Says that a map's template matches no name, and which names come nearest."""
    shapes = [re.sub(r"\{[^}]*\}", "{i}", found.label) for found in fold(names)]
    near = nearest(template, dict.fromkeys(shapes)) or natural_order(names)[:3]
    regex = "A Map takes templates, not regexes. " if re.search(r"\\|\.\*|\(", template) else ""
    return f"{quoted([template])} matches no name. {regex}The nearest are {quoted(near)}."
