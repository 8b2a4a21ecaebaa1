"""Pairs the leaves of two checkpoints from metadata alone. Merge, diff and convert share it."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Self, TypeVar

from paramtree._core import logs
from paramtree._core.checkpoint import IN_MEMORY, Checkpoint
from paramtree._core.errors import MismatchError, printable
from paramtree._core.leaf import Leaf
from paramtree._core.names import boxed, natural_order, quoted
from paramtree._core.patterns import compile_pattern, matching, no_match
from paramtree._core.units import plural
from paramtree._rules.layouts import MisfitError
from paramtree._rules.resizing import resize
from paramtree._rules.rewriting import Entry, Rewriting
from paramtree._rules.rules import Resize, Rule

_MOST_PROBLEMS = 3

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Alignment:
    """The source's leaves after the rules, and the target's, under the names that they share."""

    given: Mapping[str, Entry]
    wanted: Mapping[str, Leaf]
    dropped: Sequence[str]
    resized: Mapping[str, Resize]
    problems: Sequence[str]
    """What is wrong with the rules, whatever the caller would excuse."""
    warnings: Sequence[str]

    def leaves(self) -> dict[str, Leaf]:
        """The source's leaves, for a caller that excuses nothing. Raises, and warns."""
        problems = [*self.problems, *self.misfits(list(self.given))]
        if problems:
            raise MismatchError("\n".join(map(printable, first_problems(problems))))
        for warning in self.warnings:
            logs.warn(warning)
        return self.made

    @functools.cached_property
    def made(self) -> dict[str, Leaf]:
        """The source's leaves, without those that a rule could not make."""
        return {
            n: leaf for n, (leaf, _, _) in self.given.items() if not isinstance(leaf, MisfitError)
        }

    def with_ties(self, ties: Mapping[str, str]) -> Self:
        """Where the source has a shared leaf only under a further name, gives it the usual one."""
        moves = {
            usual: name
            for name, usual in ties.items()
            if name in self.given and usual not in self.given
        }
        given = _renamed(self.given, {name: usual for usual, name in moves.items()})
        return dataclasses.replace(self, given=given)

    def misfits(self, names: Sequence[str]) -> list[str]:
        """Why rules could not make these leaves: one sentence for each rule."""
        failed: dict[str, list[str]] = {}
        for name in natural_order(name for name in names if name not in self.made):
            failed.setdefault(repr(self.given[name].rule), []).append(name)
        return [
            f"{rule} cannot make {quoted(made, 1)}: {self.given[made[0]].leaf}."
            for rule, made in failed.items()
        ]


def first_problems(problems: Sequence[str]) -> list[str]:
    more = len(problems) - _MOST_PROBLEMS
    return [
        *problems[:_MOST_PROBLEMS],
        *([f"And {plural(more, 'more problem')}."] if more > 0 else []),
    ]


def align(source: Checkpoint, target: Checkpoint | None, rules: Sequence[Rule]) -> Alignment:
    theirs: Mapping[str, Leaf] = {} if target is None else target.leaves
    our_boxes, their_boxes = _boxes(source.leaves, theirs), _boxes(theirs, source.leaves)
    wanted = _renamed(theirs, their_boxes)
    if source.origin.format == "equinox" and wanted and not rules:
        given, problems = _in_order(source.leaves, wanted)
    else:
        items = source.leaves.items()
        given, problems = {our_boxes.get(n, n): Entry(leaf, (n,)) for n, leaf in items}, []
    rewriting = Rewriting(wanted, given, problems=problems)
    given = rewriting.run(rules)
    resized = _resize(given, wanted, [r for r in rules if isinstance(r, Resize)], problems)
    warnings = _square_weights(given, rewriting.laid_out) if rules else []
    # Rules never see a box, but reports spell it where both sides do, and in a model's own names.
    spelt = {}
    if their_boxes and target is not None and (our_boxes or target.origin.format == IN_MEMORY):
        spelt = {bare: name for name, bare in our_boxes.items() if bare not in wanted}
        spelt |= {bare: name for name, bare in their_boxes.items()}
    return Alignment(
        _renamed(given, spelt),
        _renamed(wanted, spelt),
        rewriting.dropped,
        _renamed(resized, spelt),
        problems,
        warnings,
    )


def _boxes(ours: Mapping[str, Leaf], theirs: Mapping[str, Leaf]) -> dict[str, str]:
    """Our stored boxes, but for a name that the other side shows to be a real leaf's."""
    found = boxed(ours)
    also = boxed(theirs) if found else {}
    return {name: bare for name, bare in found.items() if name not in theirs or name in also}


def _renamed(named: Mapping[str, T], new: Mapping[str, str]) -> Mapping[str, T]:
    return {new.get(name, name): value for name, value in named.items()} if new else named


def _in_order(
    stored: Mapping[str, Leaf], wanted: Mapping[str, Leaf]
) -> tuple[dict[str, Entry], list[str]]:
    """Names the leaves of a file that has no names, if that cannot go wrong by shape."""
    order = natural_order(stored)
    pairs = list(zip(order, wanted, strict=False))
    odd = [(a, b) for a, b in pairs if stored[a].shape != wanted[b].shape]
    if not odd and len(stored) == len(wanted):
        return {name: Entry(stored[at], (at,)) for at, name in pairs}, []
    given = {name: Entry(leaf, (name,)) for name, leaf in stored.items()}
    if all(name.isdecimal() for name in wanted):  # Another such file, so positions are names.
        return given, []
    cause = f"it has {plural(len(stored), 'leaf')} for {len(wanted):,}"
    for at, name in odd[:1]:
        cause = f"leaf {at} is {stored[at].shape} where {quoted([name])} is {wanted[name].shape}"
    return given, [
        f"An Equinox file has no names, so every shape must match in order, but {cause}. "
        "Load it into the model that saved it, then merge that into the new one."
    ]


def _resize(
    given: dict[str, Entry],
    wanted: Mapping[str, Leaf],
    rules: Sequence[Resize],
    problems: list[str],
) -> dict[str, Resize]:
    resized: dict[str, Resize] = {}
    for rule in rules:
        pattern, shared = compile_pattern(rule.pattern), given.keys() & wanted.keys()
        if not (names := matching([pattern], shared)) and not rule.optional:
            why = no_match(pattern, shared) if wanted else "it needs the model's shapes, as `like`."
            problems.append(f"{rule}: {why}")
        for name in natural_order(names - resized.keys()):
            leaf, like = given[name].leaf, wanted[name]
            if isinstance(leaf, Leaf) and (leaf.shape != like.shape or rule.grid != rule.new_grid):
                try:
                    leaf, resized[name] = resize(name, rule, leaf, like), rule
                except MisfitError as error:
                    leaf = MisfitError(f"from {leaf.shape} to {like.shape}, {error}")
                given[name] = Entry(leaf, given[name].stored, rule)
    return resized


def _square_weights(given: Mapping[str, Entry], laid_out: set[str]) -> list[str]:
    doubtful = [
        name
        for name, (leaf, stored, _) in given.items()
        if name.endswith("kernel")
        and name not in laid_out
        and re.search(r"weight(/value)?$", stored[0])
        and isinstance(leaf, Leaf)
        and _is_square(leaf.shape)
    ]
    message = (
        f"A square `weight` becomes {quoted(natural_order(doubtful), 1)} with no stated layout. "
        "PyTorch's Linear needs 'o n -> n o'; say 'n o -> n o' if it is right as it is."
    )
    return [message] if doubtful else []


def _is_square(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[-1] == shape[-2] > 1
