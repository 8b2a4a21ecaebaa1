"""What the rules that prepare stored leaves have in common.

Like `Rename`, each uses up the leaves that it reads, and later rules see what it makes.
"""

import dataclasses
import re
import reprlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.slicing import Taken
from paramtree._core.names.names import quoted
from paramtree._core.names.patterns import AllBut, Filter, Pattern
from paramtree._rules.basic.arguments import check_pattern
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.rules import Rule
from paramtree._rules.basic.whole_leaves import Recent

Config = Mapping[str, Any]
"""A library's JSON configuration, from a checkpoint's metadata."""

_JSON_TYPES = {bool: "true or false", int: "an integer", float: "a number", dict: "an object"}


def setting(config: Config, key: str, kind: type, where: str) -> Any:
    """Returns a configuration's value, or None. Raises a `MisfitError` if it has another type."""
    value = config.get(key)
    if kind is float and type(value) in (int, float):
        valid = abs(value or 0) < sys.float_info.max
    else:
        valid = value is None or type(value) is kind or (kind is bool and value in (0, 1))
    if not valid:
        shown = reprlib.repr(value)
        raise MisfitError(f"{where} has {shown} for {key}, which must be {_JSON_TYPES[kind]}")
    return value


@dataclasses.dataclass(frozen=True)
class Context:
    """What a rule may need to know besides its leaves."""

    leaves: Mapping[str, Leaf]
    stored_name: Callable[[str], str]
    """Gives the name that a leaf had before any rule."""
    metadata: Mapping[str, Any]
    precision: str | None
    recent: Recent
    pattern: re.Pattern[str]
    """The rule's pattern as a regex, also if it was given as a filter."""

    def selects(self, *names: str) -> bool:
        """Says whether the pattern matches a weight's name, or that of one of its parts."""
        return any(map(self.pattern.fullmatch, names))

    def require_readable(self, config: str, argument: str) -> None:
        """Raises if a configuration could not be read. The rule's `argument` does without it."""
        if error := self.metadata.get(f"unread_{config}"):
            raise MisfitError(
                f"it needs {config}.json, which could not be read. {error} "
                f"To do without it, give {argument}"
            )


Make = Callable[[], Mapping[str, Leaf]]


class Step(NamedTuple):
    """One application of a rule, such as one layer's."""

    read: Sequence[str]
    make: Make
    """Returns the lazy results by name, or raises a `MisfitError`."""
    dropped: Sequence[str] = ()
    """The leaves that the results make needless."""


def refused(read: Sequence[str], reason: str) -> Step:
    """Returns a step that fails."""

    def make() -> NoReturn:
        raise MisfitError(reason)

    return Step(read, make)


@dataclasses.dataclass(frozen=True, repr=False)
class Preparation(Rule):
    """A rule that makes stored leaves from other stored leaves."""

    def steps(self, context: Context) -> Iterator[Step]:
        """Yields a step for each place where the rule applies, or raises a `MisfitError`."""
        raise NotImplementedError

    def why_unused(self, context: Context) -> str:
        """Says why the rule applies to none of the leaves."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, repr=False)
class Folding(Preparation):
    """A rule that finds weights which are stored in several leaves, and makes each a plain one."""

    pattern: Pattern | Filter | AllBut = ".*"

    _LOOKS_FOR: ClassVar[str]

    def _check(self) -> None:
        check_pattern(self.pattern)

    def _step(
        self, context: Context, parts: Sequence[str], make: Make, dropped: Sequence[str] = ()
    ) -> Step:
        """Returns the step that folds some parts, unless a `Take` has moved only one of them."""
        arrays = [name for name in parts if context.leaves[name].size > 1]
        moved = [name for name in arrays if isinstance(context.leaves[name], Taken)]
        if len(moved) == 1 < len(arrays):
            cause = f"an earlier rule has moved the values of {quoted(moved)} alone"
            return refused(parts, f"{cause}, so its parts may not line up. Put this rule first")
        return Step(parts, make, dropped)

    def why_unused(self, context: Context) -> str:
        under = "" if self.pattern == ".*" else " under such a name"
        return f"there is no {self._LOOKS_FOR}{under}. Check the checkpoint, or add optional=True."
