"""How a run's weights moved over its steps."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from paramtree._core.units import figure, plural
from paramtree._rendering.blocks import Block, Curves, Figure, Line, Row, Table
from paramtree._rendering.name_lists import name_rows
from paramtree._rendering.report import Report, plain

_MOST_COLUMNS, _MOST_ROWS = 4, 6


@dataclasses.dataclass(frozen=True)
class ModuleHistory:
    """One module's figures at each step: None where it is absent, NaN where it has a NaN."""

    norm: list[float | None]
    movement: list[float | None]
    """The norm of the change since the step before, over the norm at that step."""


@dataclasses.dataclass(frozen=True)
class Nonfinite:
    """The first step with a NaN or an infinity, and the leaves that have one there."""

    step: int
    names: list[str]


@dataclasses.dataclass(frozen=True, repr=False)
class History(Report):
    """How a run's weights moved. Each module has figures for each of the `steps`."""

    path: str
    steps: list[int]
    modules: Mapping[str, ModuleHistory]
    frozen: list[str]
    """The leaves that are the same in every step, if there are several."""
    first_nonfinite: Nonfinite | None
    damaged: Mapping[int, str]
    """The steps that could not be read, and so are not in `steps`, each with the cause."""
    _names: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        return dict(plain(self))

    def _blocks(self) -> Sequence[Block]:
        steps = self.steps
        span = f"from {steps[0]:,} to {steps[-1]:,}" if steps[1:] else f"{steps[0]:,}"
        blocks: list[Block] = [Line(f"{self.path}: {plural(len(steps), 'step')}, {span}.")]
        blocks += [
            Line(f"Step {n:,} is left out: {why}", "error") for n, why in self.damaged.items()
        ]
        if bad := self.first_nonfinite:
            sound = [f"; step {step:,} is the last without" for step in steps if step < bad.step]
            blocks.append(
                Line(f"NaN or Inf first at step {bad.step:,}{''.join(sound[-1:])}:", "error")
            )
            blocks.append(Table("<<", name_rows("~", bad.names, self._names, _MOST_ROWS)))
        count = min(len(steps) - 1, _MOST_COLUMNS)
        shown = [-(-(len(steps) - 1) * (at + 1) // count) for at in range(count)]
        rows = [
            Row([name, *map(figure, [c.norm[0], c.norm[-1], *(c.movement[at] for at in shown)])])
            for name, c in self.modules.items()
        ]
        header = ["module", "first norm", "last norm", *(f"@{steps[at]}" for at in shown)]
        blocks.append(Table("<>>" + ">" * len(shown), rows, header))
        if shown:
            some = " The JSON has every step." if len(shown) < len(steps) - 1 else ""
            blocks.append(
                Line(f"@N is the relative movement into step N from the one before.{some}")
            )
        if self.frozen:
            rows = name_rows("", self.frozen, self._names, _MOST_ROWS)
            blocks += [Line("Never moved:", "heading"), Table("<<", rows, indent=True)]
        return blocks

    def _figures(self) -> Sequence[Figure]:
        return [
            Curves(title, self.steps, {name: getattr(c, key) for name, c in self.modules.items()})
            for key, title in (("movement", "Movement since the step before"), ("norm", "Norm"))
        ]
