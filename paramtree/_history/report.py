"""How a run's weights moved over its steps, with the worst news first."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from paramtree._core.leaves.roles import optimizer_prefix
from paramtree._core.names.folding import braces
from paramtree._core.units import figure, plural
from paramtree._diff.report import text_table
from paramtree._rendering.blocks import Block, Curves, Figure, Line, Row, Table
from paramtree._rendering.cuts import first_rows, in_full, weights_first, with_hint
from paramtree._rendering.report import Report

_MOST_COLUMNS, _MOST_ROWS, _MOST_STACKS, _MOST_MODULES = 4, 6, 3, 30
_ALL_WEIGHTS = "(all weights)"


@dataclasses.dataclass(frozen=True)
class ModuleHistory:
    """One module's figures at each step: None where it is absent, NaN where it has a NaN."""

    norm: list[float | None]
    movement: list[float | None]
    """The norm of the change since the step before, over the norm at that step. A module that
    stays NaN or infinite has None."""


@dataclasses.dataclass(frozen=True)
class Nonfinite:
    """The first step with a NaN or an infinity, and the leaves that have one there."""

    step: int
    names: list[str]


@dataclasses.dataclass(frozen=True)
class Spike:
    """A module's movement into a step, which was far more than into the steps around it."""

    step: int
    module: str
    movement: float


@dataclasses.dataclass(frozen=True)
class IdleLayers:
    """The indices of a stacked leaf's first axis that did not train, out of so many `layers`."""

    layers: int
    frozen: list[int]
    only_decayed: list[int]


@dataclasses.dataclass(frozen=True)
class FirstDifference:
    """The first step at which two runs' leaves differ, or if none ever do, their stored text."""

    step: int
    leaves: list[str]
    metadata: Mapping[str, tuple[Any, Any]]
    """The strings and the fields of JSON items that differ by then, with each run's value."""


@dataclasses.dataclass(frozen=True)
class TextDifference:
    """The first step at which a string or a field of a JSON item differs, and its values there."""

    step: int
    run: Any
    other: Any


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How far another run is. A gap is the norm of the difference, over the norm in this run."""

    path: str
    steps: list[int]
    """The steps that were compared."""
    gap: list[float | None]
    """Of all the weights, without the optimizer's state, at each of the history's steps."""
    modules: Mapping[str, list[float | None]]
    """The gap of each module, at each of the history's steps."""
    metadata: Mapping[str, TextDifference]
    unshared: list[int]
    """The steps that only one of the runs has, which were not read."""
    damaged: Mapping[int, str]
    """The other run's steps that could not be read, each with the cause."""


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
    spikes: Sequence[Spike] = ()
    """The largest movement first."""
    only_decayed: Sequence[str] = ()
    """The leaves that only shrank by a factor, as weight decay does when there is no gradient."""
    idle_layers: Mapping[str, IdleLayers] = dataclasses.field(default_factory=dict)
    """For each stacked leaf of which only some layers trained, those that did not."""
    deleted: Sequence[int] = ()
    """The steps that were deleted meanwhile. One that had been read by then is still in `steps`."""
    first_difference: FirstDifference | None = None
    against: Comparison | None = None
    """The comparison with another run, if one was asked for."""
    _frozen_until_broken: Sequence[str] = ()
    _uncounted: Collection[str] = ()
    _all_rows: bool = False

    @property
    def ok(self) -> bool:
        """Whether no step is damaged, has NaN or Inf, or differs from the other run's."""
        damaged = self.damaged or (self.against and self.against.damaged)
        return not (damaged or self.first_nonfinite or self.first_difference)

    def _blocks(self) -> Sequence[Block]:
        steps = self.steps
        span = f"from {steps[0]} to {steps[-1]}" if len(steps) > 1 else steps[0]
        blocks = list(_differences(self, self.against)) if self.against else []
        blocks.append(Line(f"{self.path}: {plural(len(steps), 'step')}, {span}."))
        blocks += [*_accidents(self), *_idle(self)]
        if self.deleted:
            blocks.append(Line(f"Deleted meanwhile: step {_numbers(self.deleted)}."))
        if self._all_rows:
            return in_full([*blocks, _every_step(self)])
        hint = "For every row: paramtree history --all, or pt.history(..., all_rows=True)."
        if not self.against:
            blocks += _some_steps(self)
        hides_steps = len(steps) > 1 + _MOST_COLUMNS
        return [*blocks, Line(hint)] if hides_steps else with_hint(blocks, hint)

    def _figures(self) -> Sequence[Figure]:
        movement = {name: module.movement for name, module in self.modules.items()}
        norm = {name: module.norm for name, module in self.modules.items()}
        crosses = "NaN or Inf, or a change from all zeros"
        figures = [
            Curves("Movement since the step before", self.steps, movement, crosses=crosses),
            Curves("Norm", self.steps, norm),
        ]
        if self.against:
            gaps = {**self.against.modules, _ALL_WEIGHTS: self.against.gap}
            title = f"Gap to {self.against.path}"
            figures.insert(0, Curves(title, self.steps, gaps, crosses=crosses, total=_ALL_WEIGHTS))
        return figures


def _differences(run: History, against: Comparison) -> Iterator[Block]:
    """Lays out where two runs part, in which leaves and text, and how the gap grows."""
    both, first = f"{run.path} and {against.path}", run.first_difference
    if first is None:
        yield Line(f"{both} are the same at the {plural(len(against.steps), 'step')} compared.")
    elif not first.leaves:
        yield Line(
            f"{both} have the same leaves, but their stored text differs from step {first.step}."
        )
    else:
        same = [step for step in against.steps if step < first.step]
        before = (
            f"their leaves are the same at step {same[-1]}" if same else "none before was compared"
        )
        yield Line(f"{both} first differ at step {first.step}; {before}.")
        # A key or a counter that differs is a cause, where the weights are only its effect.
        clues = [name for name in first.leaves if name in run._uncounted]
        rest = [name for name in first.leaves if name not in run._uncounted]
        for title, names in (("Keys, counters and settings", clues), ("Leaves", rest)):
            if names:
                yield Line(f"{title} that differ there:", "heading")
                yield weights_first("~", names, run._names, _MOST_ROWS)
    for step in sorted({text.step for text in against.metadata.values()}):
        texts = {name: (x.run, x.other) for name, x in against.metadata.items() if x.step == step}
        yield Line(f"Stored text that first differs at step {step}:", "heading")
        yield text_table(texts)
    if first and first.leaves and not run._all_rows:
        yield from _gaps(run, against, run.steps.index(first.step))
    if against.unshared:
        yield Line(f"Not read, as only one run has it: {_some_numbers(against.unshared)}.")
    for step, why in against.damaged.items():
        yield Line(f"Step {step} was not compared: {why}", "error")


def _gaps(run: History, against: Comparison, first: int) -> Iterator[Block]:
    """Tabulates the gaps from the first position on, with the modules that parted most on top."""
    last = len(run.steps) - 1
    shown = sorted({first, min(first + 1, last), (first + last + 1) // 2, last})

    def rank(module: str) -> tuple[bool, float]:
        gap = against.modules[module][first] or 0
        return bool(optimizer_prefix(f"{module}/")), -math.inf if math.isnan(gap) else -gap

    ranked = {module: against.modules[module] for module in sorted(against.modules, key=rank)}
    rows = [
        Row([name, *(figure(gaps[at]) for at in shown)])
        for name, gaps in {_ALL_WEIGHTS: against.gap, **ranked}.items()
    ]
    header = ["gap", *(f"@{run.steps[at]}" for at in shown)]
    yield Table("<" + ">" * len(shown), first_rows(rows, 2 * _MOST_ROWS), header)
    yield Line("A gap is the norm of the two runs' difference, over that of the first run.")


def _accidents(run: History) -> Iterator[Block]:
    """Lays out the first NaN, the spikes and the damaged steps."""
    if bad := run.first_nonfinite:
        sound = [step for step in run.steps if step < bad.step]
        last = f"; step {sound[-1]} is the last without" if sound else ""
        yield Line(f"NaN or Inf first at step {bad.step}{last}:", "error")
        yield weights_first("~", bad.names, run._names, _MOST_ROWS)
    if run.spikes:
        worst, first = run.spikes[0], min(spike.step for spike in run.spikes)
        text = f"Spike at step {worst.step}: {worst.module} moved by {figure(worst.movement)}."
        earlier = f" The first spike is at step {first}." if first < worst.step else ""
        yield Line(text + earlier, "warning")
    if others := [Row([x.module, str(x.step), figure(x.movement)], "~") for x in run.spikes[1:]]:
        yield Table("<>>", first_rows(others, _MOST_ROWS), ["Other spikes", "step", "movement"])
    damaged = [f"Step {step} is left out: {why}" for step, why in run.damaged.items()]
    shown = len(damaged) if run._all_rows else _MOST_ROWS
    yield from (Line(text, "error") for text in damaged[:shown])
    if rest := list(run.damaged)[shown:]:
        yield Line(f"Also damaged: step {_numbers(rest)}.", "error", "\n".join(damaged[shown:]))


def _idle(run: History) -> Iterator[Block]:
    """Lays out what did not train."""
    sections: dict[str, Sequence[str]] = {
        "Never moved": run.frozen,
        "Never moved, until it got NaN or Inf": run._frozen_until_broken,
        "Only decayed, as weights do that get no gradient": run.only_decayed,
    }
    stacks = defaultdict(list)
    for name, idle in run.idle_layers.items():
        stacks[idle.layers, *sorted(idle.frozen + idle.only_decayed)].append(name)
    largest_first = sorted(stacks.items(), key=lambda x: -len(x[1]))
    for at, ((count, *layers), names) in enumerate(largest_first):
        decayed = any(run.idle_layers[name].only_decayed for name in names)
        title = f"{'Layers' if layers[1:] else 'Layer'} {_numbers(layers)} of {count} "
        title += "only decayed or never moved, in" if decayed else "never moved, in"
        if at >= _MOST_STACKS and not run._all_rows:
            title = "Other stacks with idle layers"
        sections[title] = [*sections.get(title, ()), *names]
    for title, leaves in sections.items():
        if leaves:
            yield Line(f"{title}:", "heading")
            yield weights_first("", leaves, run._names, _MOST_ROWS)


def _numbers(numbers: Sequence[int]) -> str:
    return braces([*map(str, numbers)]).strip("{}").replace(",", ", ")


def _some_numbers(steps: Sequence[int]) -> str:
    if len(steps) <= _MOST_ROWS:
        return f"step {_numbers(steps)}"
    return f"{plural(len(steps), 'step')}, between {steps[0]} and {steps[-1]}"


def _shown_positions(run: History) -> list[int]:
    """Picks the steps to show: those of the first NaN and the main spikes, then even ones."""
    last = len(run.steps) - 1
    spikes = [spike.step for spike in run.spikes]
    news = [run.first_nonfinite.step] if run.first_nonfinite else []
    if spikes:
        news += [spikes[0], min(spikes)]
    even = [-(-last * part // _MOST_COLUMNS) for part in (4, 1, 2, 3)]
    wanted = dict.fromkeys(filter(None, [*map(run.steps.index, news), *even]))
    return sorted([*wanted][:_MOST_COLUMNS])


def _some_steps(run: History) -> Iterator[Block]:
    shown = _shown_positions(run)
    rows = {
        name: Row([name, *map(figure, [c.norm[0], c.norm[-1], *(c.movement[at] for at in shown)])])
        for name, c in run.modules.items()
    }
    order = list(rows)
    if len(rows) > _MOST_MODULES:
        order = list(dict.fromkeys([*(spike.module for spike in run.spikes), *rows]))
    header = ["module", "first norm", "last norm", *(f"@{run.steps[at]}" for at in shown)]
    kept = first_rows([rows[name] for name in order], _MOST_MODULES)
    yield Table("<>>" + ">" * len(shown), kept, header, spare=(1,))
    if shown:
        yield Line("@N is the relative movement into step N from the one before.")


def _every_step(run: History) -> Table:
    header, rows = ["module", "step", "norm", "movement"], []
    if run.against:
        header.append("gap")
    for name, module in run.modules.items():
        columns = [module.norm, module.movement]
        if run.against:
            columns.append(run.against.modules.get(name, [None] * len(run.steps)))
        for step, *values in zip(run.steps, *columns, strict=True):
            if values[0] is not None:
                rows.append(Row([name, str(step), *map(figure, values)]))
    return Table("<" + ">" * (len(header) - 1), rows, header)
