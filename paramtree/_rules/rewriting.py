"""Applies rules in order, and collects everything that goes wrong."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import natural_order, quoted
from paramtree._core.names.patterns import compile_pattern, no_match
from paramtree._core.units import plural
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.mapping import apply_map
from paramtree._rules.basic.preparation import Context, Preparation
from paramtree._rules.basic.rules import Drop, Rename, Resize, Rule
from paramtree._rules.basic.shorthands import maps_of
from paramtree._rules.basic.slices import Slicing
from paramtree._rules.basic.templates import no_source
from paramtree._rules.basic.whole_leaves import Recent

_TOO_LATE = "it matches only what an earlier Map has read or made. Put it before that Map."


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
    """What a map has made. Only a rule with `after_maps` sees it."""
    failed: dict[str, Failure] = dataclasses.field(default_factory=dict)
    dropped: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    laid_out: set[str] = dataclasses.field(default_factory=set)
    """The names whose layout a rule has stated."""
    precision: str | None = None
    """The float dtype that results will be cast to. Arithmetic must not round to a narrower one."""
    recent: Recent = dataclasses.field(default_factory=Recent)
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The checkpoint's, where rules find an adapter's or a quantizer's configuration."""
    warnings: list[str] = dataclasses.field(default_factory=list)

    def run(self, rules: Sequence[Rule]) -> dict[str, Entry]:
        """Applies the rules, and returns the resulting leaves, without those in `failed`."""
        for rule in rules:
            if isinstance(rule, Rename | Drop):
                self._rename_or_drop(rule)
            elif isinstance(rule, Preparation):
                self._prepare(rule)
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
            return _TOO_LATE
        return no_match(pattern, self.unread)

    def _prepare(self, rule: Preparation) -> None:
        late = isinstance(rule, Slicing) and rule.after_maps
        visible = self.unread | self.made if late else dict(self.unread)
        steps = list(rule.steps(self._context(visible)))
        if not steps and not rule.optional:
            too_late = any(rule.steps(self._context(self.read | self.made)))
            self.problems.append(f"{rule}: {_TOO_LATE if too_late else rule.why_unused(visible)}")
        results, misfits = [], {}
        for step in steps:
            try:
                made = step.make()
            except MisfitError as error:
                misfits[step.read[0]] = error
                continue
            stored = tuple(dict.fromkeys(x for name in step.read for x in visible[name].stored))
            results += [(name, Entry(leaf, stored, rule)) for name, leaf in made.items()]
            self.dropped += [x for name in step.dropped for x in visible[name].stored]
            for name in (*step.read, *step.dropped):
                (self.made if late and name in self.made else self.unread).pop(name, None)
        for name, entry in results:
            self._put(self.unread, name, entry)
        for name in natural_order(misfits)[:1]:
            more = f" (and {plural(len(misfits) - 1, 'other')})" if len(misfits) > 1 else ""
            self.problems.append(f"{rule} fails on {quoted([name])}{more}: {misfits[name]}.")

    def _context(self, entries: Mapping[str, Entry]) -> Context:
        return Context(
            leaves={name: entry.leaf for name, entry in entries.items()},
            stored_name=lambda name: entries[name].stored[0],
            metadata=self.metadata,
            precision=self.precision,
            recent=self.recent,
            warn=self.warnings.append,
        )

    def _map(self, rule: Rule) -> None:
        visible = self.read | self.unread
        leaves = {name: e.leaf for name, e in visible.items()}
        used = rule.optional
        for single in maps_of(rule):
            found = apply_map(single, leaves, self.wanted, self.recent, self.precision)
            for name, leaf, read in found:
                used = True
                stored = tuple(dict.fromkeys(x for part in read for x in visible[part].stored))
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
            self.problems.append(f"{rule}: {no_source(maps_of(rule)[0].source, leaves)}")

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
