"""The fate of every leaf in a merge."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._core.regions import Shape
from paramtree._rendering.blocks import Block, Figure
from paramtree._rendering.report import Report, plain
from paramtree._suggest.report import Suggestion


class Shapes(NamedTuple):
    model: Shape
    checkpoint: Shape | None
    """None where a rule could not make the leaf."""


class Dtypes(NamedTuple):
    checkpoint: str
    result: str


@dataclasses.dataclass(frozen=True, repr=False)
class MergePlan(Report):
    """What a merge does, or why it cannot.

    Each leaf of the model is in one of `loaded`, `kept`, `missing` and `mismatched`. Each stored
    leaf is among the `sources`, or is `dropped` by a rule.
    """

    checkpoint: str
    loaded: list[str]
    kept: list[str]
    """What stays at init."""
    missing: list[str]
    mismatched: list[str]
    unexpected: list[str]
    skipped: list[str]
    """What only the checkpoint has, and is excused."""
    dropped: list[str]
    sources: Mapping[str, tuple[str, ...]]
    """For each name that the checkpoint gives after the rules, the stored names behind it."""
    reasons: Mapping[str, str]
    """Why each leaf is kept or skipped."""
    shapes: Mapping[str, Shapes]
    """For the leaves that are mismatched, resized or taken in any shape."""
    resized: Mapping[str, str]
    """The rule behind each resized leaf."""
    casts: Mapping[str, Dtypes]
    problems: list[str]
    """What is wrong beyond names and shapes."""
    warnings: list[str]
    suggestion: Suggestion | None = None
    """What to add to the rules and to `dont_load`, when names or shapes do not fit."""
    _other_dtypes: Mapping[str, Dtypes] = dataclasses.field(default_factory=dict)
    _advice: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        return bool(self.loaded) and not (
            self.missing or self.unexpected or self.mismatched or self.problems
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            **plain(dataclasses.replace(self, suggestion=None)),
            "shapes": {name: plain(both._asdict()) for name, both in self.shapes.items()},
            "casts": {name: both._asdict() for name, both in self.casts.items()},
            "suggestion": self.suggestion and self.suggestion.to_dict(),
        }

    def _blocks(self) -> Sequence[Block]:
        from paramtree._merge import plan_view

        return plan_view.success(self) if self.ok else plan_view.failure(self)

    def _figures(self) -> Sequence[Figure]:
        from paramtree._merge import plan_view

        return [plan_view.outline(self)]
