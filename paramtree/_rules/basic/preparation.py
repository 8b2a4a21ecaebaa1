"""What the rules that prepare stored leaves have in common.

Like `Rename`, each uses up the leaves that it reads, and later rules see what it makes.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.slicing import Taken
from paramtree._core.names.patterns import Pattern, compile_pattern
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.rules import Rule
from paramtree._rules.basic.whole_leaves import Recent

Config = Mapping[str, Any]
"""A library's JSON configuration, from a checkpoint's metadata."""


@dataclasses.dataclass(frozen=True)
class Context:
    """What a rule may need to know besides its leaves."""

    leaves: Mapping[str, Leaf]
    stored_name: Callable[[str], str]
    """Gives the name that a leaf had before any rule."""
    metadata: Mapping[str, Any]
    precision: str | None
    recent: Recent
    warn: Callable[[str], None]


class Step(NamedTuple):
    """One application of a rule, such as one layer's."""

    read: Sequence[str]
    make: Callable[[], Mapping[str, Leaf]]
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
        """Yields a step for each place where the rule applies."""
        raise NotImplementedError

    def why_unused(self, names: Collection[str]) -> str:
        """Says why the rule applies to none of these names."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, repr=False)
class Folding(Preparation):
    """A rule that finds weights which are stored in several leaves, and makes each a plain one."""

    pattern: Pattern = ".*"

    _LOOKS_FOR: ClassVar[str]

    def _check(self) -> None:
        compile_pattern(self.pattern)

    def _selects(self, *names: str) -> bool:
        """Says whether the pattern matches a weight's name, or that of one of its parts."""
        return any(map(compile_pattern(self.pattern).fullmatch, names))

    def _warn_if_moved_apart(self, context: Context, parts: Sequence[str]) -> None:
        """Warns if an earlier rule picked or reordered positions in one part and in no other."""
        arrays = [name for name in parts if context.leaves[name].size > 1]
        moved = [name for name in arrays if isinstance(context.leaves[name], Taken)]
        if len(moved) == 1 < len(arrays):
            context.warn(
                "An earlier rule moves a weight's values, and not those of all the leaves that "
                f"it is folded with, so they may no longer line up. Put {self} first."
            )

    def why_unused(self, names: Collection[str]) -> str:
        under = "" if self.pattern == ".*" else " under such a name"
        return f"there is no {self._LOOKS_FOR}{under}. Check the checkpoint, or add optional=True."
