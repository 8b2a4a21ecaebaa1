"""The report of a merge, `MergePlan`, and its layout."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.folding import Fold, fold
from paramtree._core.units import plural
from paramtree._rendering.blocks import (
    Block,
    Cell,
    Figure,
    Line,
    Outline,
    OutlineNode,
    Row,
    Sign,
    Table,
)
from paramtree._rendering.cuts import count_cell, folded_rows, name_rows
from paramtree._rendering.report import Report, plain
from paramtree._rules.alignment import first_problems

if TYPE_CHECKING:
    from paramtree._suggest.report import Suggestion


class Shapes(NamedTuple):
    """The shapes that a leaf has on each side."""

    model: Shape
    checkpoint: Shape | None
    """None where a rule could not make the leaf."""


class Dtypes(NamedTuple):
    """The dtype that a leaf is stored in, and the one that it gets."""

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
    suggestion: "Suggestion | None" = None
    """What to add to the rules and to `dont_load`, when names or shapes do not fit."""
    _notes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """What else there is to say of a leaf that loads."""
    _leaf_shapes: Mapping[str, Shape] = dataclasses.field(default_factory=dict)
    """The shape of each leaf: the model's, or else the checkpoint's."""
    _fix: Sequence[Line] = ()
    """What to do about a plan that does not fit."""

    @property
    def ok(self) -> bool:
        """Whether the merge would load something, and nothing is missing, left over or wrong."""
        return bool(self.loaded) and not (
            self.missing or self.unexpected or self.mismatched or self.problems
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            **plain(dataclasses.replace(self, suggestion=None)),
            "suggestion": self.suggestion and self.suggestion.to_dict(),
        }

    def _blocks(self) -> Sequence[Block]:
        return _success(self) if self.ok else _failure(self)

    def _figures(self) -> Sequence[Figure]:
        return [_outline(self)]


_MOST_LINES = 28
_FEWEST_ROWS, _MOST_ROWS = 2, 8
_MOST_WARNINGS = 2
_LEGEND: Mapping[Sign, str] = {
    "-": "in the model, and not loaded",
    "+": "in the checkpoint, and not loaded",
    "~": "differs between them",
}


def _failure(plan: MergePlan) -> list[Block]:
    """Lays out a plan that does not fit: the cause first, then the leaves, then what to do."""
    model = _model_names(plan)
    if plan.missing or plan.unexpected or plan.mismatched:
        verdict = f"{len(plan.loaded):,} of {plural(len(model), 'leaf')} match"
    elif plan.problems:
        verdict = plural(len(plan.problems), "problem")
    else:
        verdict = "nothing would be loaded"
    top = [Line(f"{plan.checkpoint} does not fit the model: {verdict}.")]
    for at, text in enumerate(first_problems(plan.problems)):
        rest = [] if text in plan.problems else plan.problems[at:]
        top.append(Line(text, "error", "\n".join(rest)))
    top += [Line(" ".join(s.causes)) for s in [plan.suggestion] if s and s.causes]
    top += [Line(text, "warning") for text in plan.warnings[:_MOST_WARNINGS]]
    if rest := plan.warnings[_MOST_WARNINGS:]:
        top.append(Line(f"And {plural(len(rest), 'more warning')}.", "warning", "\n".join(rest)))
    end = plan._fix
    kinds = sum(map(bool, (plan.missing, plan.unexpected, plan.mismatched))) or 1
    most = max(_FEWEST_ROWS, min(_MOST_ROWS, (_MOST_LINES - len(top) - len(end)) // kinds))
    lone = name_rows("-", plan.missing, model, most)
    lone += name_rows("+", plan.unexpected, plan.sources, most)
    return [*top, Table("<<", lone), _shape_table(plan, plan.mismatched, most), *end]


def _success(plan: MergePlan) -> list[Block]:
    """Lays out a plan that fits: everything other than a plain copy gets a section."""
    model = _model_names(plan)
    headline = f"{plan.checkpoint} fits: {len(plan.loaded):,} of {plural(len(model), 'leaf')} load."
    blocks: list[Block] = [Line(headline)]

    def section(title: str, rows: Sequence[Row]) -> None:
        blocks.extend([Line(f"{title}:"), Table("<<<<", rows)] if rows else [])

    for reason, names in _by(plan.kept, plan.reasons).items():
        section(f"Kept at init, as {reason}", name_rows("-", names, model, _MOST_ROWS))
    for reason, names in _by(plan.skipped, plan.reasons).items():
        section(f"Skipped, as {reason}", name_rows("+", names, plan.sources, _MOST_ROWS))
    stored = [name for names in plan.sources.values() for name in names] if plan.dropped else []
    section("Dropped by a rule", name_rows("+", plan.dropped, stored, _MOST_ROWS))
    for rule, names in _by(plan.shapes, plan.resized).items():
        title = f"Resized by {rule}" if rule else "Loaded in another shape, by any_shape"
        section(title, _shape_table(plan, names, _MOST_ROWS).rows)
    notes = {name: f"Cast from {a} to {b}" for name, (a, b) in plan.casts.items()} | {**plan._notes}
    for title, names in _by(notes, notes).items():
        section(title, name_rows("~", names, model, _FEWEST_ROWS + 1))
    return [*blocks, *(Line(text, "warning") for text in plan.warnings)]


def _outline(plan: MergePlan) -> Outline:
    """Makes the tree of both sides' leaves, each with its fate."""
    fates: dict[str, tuple[Sign, Sequence[str]]] = {
        "mismatched": ("~", plan.mismatched),
        "missing": ("-", plan.missing),
        "unexpected": ("+", plan.unexpected),
        "loaded": ("", plan.loaded),
        "kept": ("-", plan.kept),
        "skipped": ("+", plan.skipped),
        "dropped": ("+", plan.dropped),
    }

    def node(name: str, fate: str, sign: Sign) -> OutlineNode:
        shape = plan._leaf_shapes.get(name)
        stored = () if fate == "dropped" else plan.sources.get(name, ())
        cells = [fate, "" if shape is None else str(shape), _stored_as(name, stored)]
        cells.append("" if fate == "dropped" else _change(plan, name))
        size = 0 if shape is None else math.prod(shape)
        others = [other for other in stored if other != name]
        return OutlineNode(name, [*map(Cell, cells)], size, sign, status=fate, other_names=others)

    nodes = [node(name, fate, sign) for fate, (sign, names) in fates.items() for name in names]
    return Outline("Leaves", ["fate", "shape", "stored as", "from"], nodes, legend=_LEGEND)


def _change(plan: MergePlan, name: str) -> str:
    """The shape and the dtype that a leaf has in the checkpoint, where those differ."""
    shapes, dtypes = plan.shapes.get(name), plan.casts.get(name)
    return " ".join(
        str(both.checkpoint) for both in (shapes, dtypes) if both and both.checkpoint is not None
    )


def _stored_as(name: str, stored: Sequence[str]) -> str:
    return "" if stored == (name,) else ", ".join(found.label for found in fold(stored))


def _model_names(plan: MergePlan) -> list[str]:
    return [*plan.loaded, *plan.kept, *plan.missing, *plan.mismatched]


def _by(names: Iterable[str], titles: Mapping[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[titles.get(name, "")].append(name)
    return groups


def _shape_table(plan: MergePlan, names: Sequence[str], most: int) -> Table:
    def cells(found: Fold) -> list[str]:
        model, stored = plan.shapes[found.names[0]]
        theirs = "the rule does not fit" if stored is None else f"checkpoint {stored}"
        return [f"model {model}", theirs, *count_cell(found)]

    return Table("<<<<", folded_rows("~", fold(names, plan.shapes.get), most, cells))
