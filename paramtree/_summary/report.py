"""What `summarize` finds: the size and the cost of a model and of each of its modules."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from paramtree._core.names import unknown_name
from paramtree._rendering.blocks import Block, Figure
from paramtree._rendering.report import Report, plain
from paramtree._summary.work import ArraySpec, Phase


@dataclasses.dataclass(frozen=True)
class Costs:
    """The figures other than `macs` and `flops` are None if the backward pass was not counted."""

    macs: int
    flops: int
    backward_macs: int | None
    backward_flops: int | None
    recomputed_macs: int | None
    recomputed_flops: int | None


@dataclasses.dataclass(frozen=True)
class Counts(Costs):
    saved_bytes: int | None
    params: int
    """The parameters in use. Those that a mask leaves out are `pruned`."""
    pruned: int
    state: int


@dataclasses.dataclass(frozen=True)
class ModuleSummary(Counts):
    """A module's figures over all its calls, children included; `own` leaves them out."""

    path: str
    parent: str | None
    type: str
    calls: int
    inputs: tuple[ArraySpec, ...]
    outputs: tuple[ArraySpec, ...]
    own: Counts


@dataclasses.dataclass(frozen=True)
class OperationSummary(Costs):
    name: str
    count: int
    """How many times it runs in the forward pass."""


@dataclasses.dataclass(frozen=True)
class Unsupported:
    """An operation that has no price, and so is missing from the figures."""

    name: str
    path: str
    phase: Phase
    count: int


@dataclasses.dataclass(frozen=True, repr=False)
class Summary(Report):
    """`modules` lists each parent before its children, and `summary[path]` finds one."""

    total: Counts
    modules: tuple[ModuleSummary, ...]
    operations: tuple[OperationSummary, ...]
    unsupported: tuple[Unsupported, ...]
    complete: bool
    """False if an operation has no price, or a loop has no trip count."""
    notes: tuple[str, ...]
    _depth: int | None = None

    _WIDTH = 100
    __iter__ = None  # Python would otherwise iterate with __getitem__.

    def __getitem__(self, path: str) -> ModuleSummary:
        for module in self.modules:
            if module.path == path:
                return module
        raise unknown_name(str(path), [m.path for m in self.modules[1:]], "The summary")

    def to_dict(self) -> dict[str, Any]:
        return dict(plain(self))

    def _blocks(self) -> Sequence[Block]:
        from paramtree._summary import view as summary_view

        return summary_view.blocks(self, self._depth)

    def _figures(self) -> Sequence[Figure]:
        from paramtree._summary import view as summary_view

        return summary_view.figures(self, self._depth)
