"""The work that a model does, in one form for JAX and PyTorch, before it is added up."""

import dataclasses
from collections import Counter
from collections.abc import Collection
from typing import Literal, NamedTuple

from paramtree._models.arrays import ArraySpec

Phase = Literal["forward", "backward", "recomputed", "update"]


class Work(NamedTuple):
    """An amount of arithmetic. `flops` includes two for each of the `macs`."""

    macs: int = 0
    flops: int = 0

    @classmethod
    def of_macs(cls, macs: int) -> "Work":
        return cls(macs, 2 * macs)

    def times(self, count: int) -> "Work":
        return Work(self.macs * count, self.flops * count)


class OpWork(NamedTuple):
    """`count` runs of one operation in a module. `work` is their sum, or None if it is unknown."""

    path: str
    phase: Phase
    op: str
    count: int  # type: ignore[assignment]
    work: Work | None
    kernel: str | None = None
    """If it is inside a Pallas kernel, the path at which that is called."""


@dataclasses.dataclass
class ModuleCalls:
    """How often a module ran, and the arrays that its first call took and returned."""

    type: str
    calls: int = 0
    inputs: tuple[ArraySpec, ...] = ()
    outputs: tuple[ArraySpec, ...] = ()


@dataclasses.dataclass
class ModelWork:
    """All the module calls and operations of one run of a model."""

    modules: dict[str, ModuleCalls]
    """By path, in the order of their first calls. The root's path is empty."""
    ops: list[OpWork]
    notes: list[str]
    guessed_trips: bool = False
    """Whether a while loop was counted for one trip because the user gave no number."""
    closes_over_matrices: bool = False
    has_backward: bool = False
    """Whether the phases other than the forward pass were counted."""
    is_step: bool = False
    """Whether the model is a training step, which holds those phases itself."""
    saved: Counter[str] | None = None
    """The bytes kept for each module's backward pass, if they were counted."""


def owner(name: str, paths: Collection[str]) -> str:
    """The innermost of `paths` at or around a name. The root's empty path is one of them."""
    while name not in paths:
        name = name.rpartition("/")[0]
    return name


def module_label(path: str) -> str:
    """A module's path in quotes, or "the top level" for the root."""
    return f"'{path}'" if path else "the top level"


def first_sentence(error: BaseException) -> str:
    """The start of an error's message, short enough for a note."""
    sentence = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".:")
    return f"{sentence[:200] or type(error).__name__}."
