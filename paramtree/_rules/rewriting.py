"""Applies rules in order, and collects everything that goes wrong."""

import dataclasses
import re
import textwrap
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import natural_order, quoted
from paramtree._core.names.patterns import Filter, as_regexes, compile_pattern, no_match
from paramtree._core.units import plural
from paramtree._numerics.arithmetic import Common
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.mapping import apply_map
from paramtree._rules.basic.preparation import Context, Preparation
from paramtree._rules.basic.rules import Drop, Rename, Resize, Rule
from paramtree._rules.basic.shorthands import maps_of
from paramtree._rules.basic.slices import Slicing
from paramtree._rules.basic.templates import no_source
from paramtree._rules.basic.whole_leaves import Recent
from paramtree._rules.folding.adapters import NNX_WRAPPER
from paramtree._rules.folding.lora import FoldLora

_TOO_LATE = "it matches only what an earlier Map has read or made. Put it before that Map."
_LONGEST_RULE = 300  # A Take may list thousands of indices.

T = TypeVar("T")


def renamed(named: Mapping[str, T], new: Mapping[str, str]) -> Mapping[str, T]:
    """Gives some keys their `new` names."""
    return {new.get(name, name): value for name, value in named.items()} if new else named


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
    trees: Sequence[Checkpoint] = ()
    """The checkpoint and the model, which know what an NNX filter picks."""
    wrapped: dict[str, str] = dataclasses.field(default_factory=dict)
    """The old name of each leaf that `FoldLora` has taken out of an `nnx.LoRA`."""

    def run(self, rules: Sequence[Rule]) -> dict[str, Entry]:
        """Applies the rules, and returns the resulting leaves, without those in `failed`."""
        for rule in rules:
            if self.wrapped and NNX_WRAPPER in repr(rule):
                # A rule for the wrapped model, or the inverse of one, still applies.
                unwrapped = {old: new for new, old in self.wrapped.items()}
                self.unread = dict(renamed(self.unread, self.wrapped))
                self._apply(rule)
                self.unread = dict(renamed(self.unread, unwrapped))
            else:
                self._apply(rule)
        result = self.unread
        for name, entry in self.made.items():
            self._put(result, name, entry)
        for name in self.failed.keys() & result.keys():
            self._clash(name, self.failed.pop(name), result[name])
        return result

    def regex(self, rule: Rule, entries: Mapping[str, Entry | Failure]) -> re.Pattern[str]:
        """Returns a rule's pattern as a regex. A filter follows its leaves through renames."""
        pattern = getattr(rule, "pattern", ".*")
        if isinstance(pattern, str | re.Pattern):
            return compile_pattern(pattern)
        pickers = [tree.pick for tree in self.trees if tree.pick]

        def pick(nnx_filter: Filter) -> set[str]:
            picked = set().union(*(picker(nnx_filter) for picker in pickers))
            return {name for name, x in entries.items() if picked & {name, x.stored[0]}}

        regexes = as_regexes(pattern, entries, SimpleNamespace(pick=pick if pickers else None))
        return regexes[0] if regexes else re.compile("(?!)")

    def _apply(self, rule: Rule) -> None:
        if isinstance(rule, Rename | Drop):
            self._rename_or_drop(rule)
        elif isinstance(rule, Preparation):
            self._prepare(rule)
        elif not isinstance(rule, Resize):
            self._map(rule)

    def _rename_or_drop(self, rule: Rename | Drop) -> None:
        pattern = self.regex(rule, self.unread)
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
        context = self._context(visible, self.regex(rule, visible))
        try:
            steps = list(rule.steps(context))
            if not steps and not rule.optional:
                too_late = any(rule.steps(self._context(self.read | self.made, context.pattern)))
                why = _TOO_LATE if too_late else rule.why_unused(context)
                self.problems.append(f"{rule}: {why}")
        except MisfitError as error:
            self.problems.append(f"{rule}: {error}.")
            return
        results, misfits = [], {}
        for step in steps:
            try:
                made = step.make()
            except MisfitError as error:
                misfits[step.read[0]] = error
                continue
            stored = tuple(dict.fromkeys(x for name in step.read for x in visible[name].stored))
            results += [(name, Entry(leaf, stored, rule)) for name, leaf in made.items()]
            if isinstance(rule, FoldLora) and NNX_WRAPPER in step.read[0]:
                self.wrapped |= dict.fromkeys(made, step.read[0])
            if callable(getattr(rule, "function", None)) or step.read[0] in self.laid_out:
                self.laid_out.update(made)
            self.dropped += [x for name in step.dropped for x in visible[name].stored]
            for name in (*step.read, *step.dropped):
                (self.made if late and name in self.made else self.unread).pop(name, None)
        for name, entry in results:
            self._put(self.unread, name, entry)
        for name in natural_order(misfits)[:1]:
            more = f" (and {plural(len(misfits) - 1, 'other')})" if len(misfits) > 1 else ""
            shown = textwrap.shorten(repr(rule), _LONGEST_RULE, placeholder=" ...)")
            self.problems.append(f"{shown} fails on {quoted([name])}{more}: {misfits[name]}.")

    def _context(self, entries: Mapping[str, Entry], pattern: re.Pattern[str]) -> Context:
        return Context(
            leaves={name: entry.leaf for name, entry in entries.items()},
            stored_name=lambda name: entries[name].stored[0],
            metadata=self.metadata,
            precision=self.precision,
            recent=self.recent,
            pattern=pattern,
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
                if single.tied and name in self.made and not isinstance(leaf, MisfitError):
                    self._tie(name, Entry(leaf, stored, rule))
                elif not isinstance(leaf, MisfitError):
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

    def _tie(self, name: str, copy: Entry) -> None:
        """Makes reading a leaf an error, unless a later map's result for it has the same values."""
        first = self.made[name]
        cause = (
            f"{quoted([first.stored[0], copy.stored[0]])} were both loaded from {quoted([name])}, "
            f"but now differ. Give the second a name of its own, in place of {copy.rule}."
        )
        if first.leaf.shape != copy.leaf.shape:
            self.problems.append(cause)
        else:
            both = Common([first.leaf, copy.leaf], cause)
            self.made[name] = Entry(both, first.stored + copy.stored, first.rule)

    def _put(self, entries: dict[str, Entry], name: str, entry: Entry) -> None:
        other = entries.setdefault(name, entry)
        if other is not entry:
            self._clash(name, entry, other)

    def _clash(self, name: str, loser: Entry | Failure, winner: Entry | Failure) -> None:
        self.dropped += [stored for stored in loser.stored if stored not in winner.stored]
        self.problems.append(
            f"{loser.rule or winner.rule}: {quoted(loser.stored[:1])} and "
            f"{quoted(winner.stored[:1])} would both become {quoted([name])}. "
            "Drop one, or give it another name."
        )
