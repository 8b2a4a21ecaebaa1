"""What a trace finds, whatever the framework: calls of modules, and work charged to them."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

Phase = Literal["forward", "backward", "recomputed"]


class Work(NamedTuple):
    """`flops` includes two for each of the `macs`."""

    macs: int = 0
    flops: int = 0

    @classmethod
    def of_macs(cls, macs: int) -> "Work":
        return cls(macs, 2 * macs)

    def times(self, count: int) -> "Work":
        return Work(self.macs * count, self.flops * count)


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]
    dtype: str


class Charge(NamedTuple):
    """`count` runs of one operation. `work` is for all of them, and None if it is not known."""

    path: str
    phase: Phase
    op: str
    count: int  # type: ignore[assignment]
    work: Work | None


@dataclasses.dataclass
class Usage:
    """How often a module ran, and the arrays that its first call took and gave."""

    type: str
    calls: int = 0
    inputs: tuple[ArraySpec, ...] = ()
    outputs: tuple[ArraySpec, ...] = ()


@dataclasses.dataclass
class Ledger:
    modules: dict[str, Usage]
    """By path, in the order of their first calls. The root's path is empty."""
    charges: list[Charge]
    notes: list[str]
    guessed: bool = False
    """Whether a loop ran a number of times that nobody gave."""
    saved: Counter[str] | None = None
    """The bytes kept for each module's backward pass; None if that pass was not counted."""


def is_array(value: Any) -> bool:
    return isinstance(getattr(value, "shape", None), tuple) and hasattr(value, "dtype")


def specs(values: Iterable[Any]) -> tuple[ArraySpec, ...]:
    """The shapes and dtypes of the arrays among `values`."""
    return tuple(
        ArraySpec(tuple(value.shape), str(value.dtype).removeprefix("torch."))
        for value in values
        if is_array(value)
    )


def place(path: str) -> str:
    """A module's path as messages spell it."""
    return f"'{path}'" if path else "the top level"


def first_line(error: BaseException) -> str:
    """An error, short enough for a note."""
    sentence = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".:")
    return f"{sentence[:200] or type(error).__name__}."
