"""How a run's weights moved over its steps, with the worst news first."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from paramtree._core.names.folding import braces
from paramtree._core.units import figure, plural
from paramtree._rendering.blocks import Block, Curves, Figure, Line, Row, Table
from paramtree._rendering.cuts import first_rows, in_full, weights_first, with_hint
from paramtree._rendering.report import Report

_MOST_COLUMNS, _MOST_ROWS, _MOST_STACKS, _MOST_MODULES = 4, 6, 3, 30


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
    _frozen_until_broken: Sequence[str] = ()
    _all_rows: bool = False

    def _blocks(self) -> Sequence[Block]:
        steps = self.steps
        span = f"from {steps[0]} to {steps[-1]}" if steps[1:] else steps[0]
        blocks: list[Block] = [Line(f"{self.path}: {plural(len(steps), 'step')}, {span}.")]
        blocks += [*_accidents(self), *_idle(self)]
        if self.deleted:
            blocks.append(Line(f"Deleted meanwhile: step {_numbers(self.deleted)}."))
        if self._all_rows:
            return in_full([*blocks, _every_step(self)])
        hint = "For every row: paramtree history --all, or pt.history(..., all_rows=True)."
        blocks += _some_steps(self)
        return [*blocks, Line(hint)] if steps[1 + _MOST_COLUMNS :] else with_hint(blocks, hint)

    def _figures(self) -> Sequence[Figure]:
        return [
            Curves(title, self.steps, {name: getattr(c, key) for name, c in self.modules.items()})
            for key, title in (("movement", "Movement since the step before"), ("norm", "Norm"))
        ]


def _accidents(run: History) -> Iterator[Block]:
    """Lays out the first NaN, the spikes and the damaged steps."""
    if bad := run.first_nonfinite:
        sound = [f"; step {step} is the last without" for step in run.steps if step < bad.step]
        yield Line(f"NaN or Inf first at step {bad.step}{''.join(sound[-1:])}:", "error")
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
        "Only decayed, so it got no gradient": run.only_decayed,
    }
    stacks = defaultdict(list)
    for name, idle in run.idle_layers.items():
        stacks[idle.layers, *sorted(idle.frozen + idle.only_decayed)].append(name)
    for at, ((count, *layers), names) in enumerate(
        sorted(stacks.items(), key=lambda x: -len(x[1]))
    ):
        decayed = any(run.idle_layers[name].only_decayed for name in names)
        title = f"Layer{'s' * (len(layers) > 1)} {_numbers(layers)} of {count} "
        title += "only decayed or never moved, in" if decayed else "never moved, in"
        title = title if run._all_rows or at < _MOST_STACKS else "Other stacks with idle layers"
        sections[title] = [*sections.get(title, ()), *names]
    for title, leaves in sections.items():
        if leaves:
            yield Line(f"{title}:", "heading")
            yield weights_first("", leaves, run._names, _MOST_ROWS)


def _numbers(numbers: Sequence[int]) -> str:
    return braces([*map(str, numbers)]).strip("{}").replace(",", ", ")


def _shown_positions(run: History) -> list[int]:
    """Picks the steps to show: those of the first NaN and the main spikes, then even ones."""
    last = len(run.steps) - 1
    spikes = [spike.step for spike in run.spikes]
    news = [run.first_nonfinite.step] if run.first_nonfinite else []
    news += [spikes[0], min(spikes)] if spikes else []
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
    rows = [
        Row([name, str(step), figure(norm), figure(movement)])
        for name, module in run.modules.items()
        for step, norm, movement in zip(run.steps, module.norm, module.movement, strict=True)
        if norm is not None
    ]
    return Table("<>>>", rows, ["module", "step", "norm", "movement"])
