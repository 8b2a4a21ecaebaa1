"""How two checkpoints differ."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from paramtree._core.regions import Shape
from paramtree._rendering.blocks import Block, Figure
from paramtree._rendering.report import Report, plain

Status = Literal["same", "changed", "reshaped", "removed", "added", "renamed"]
Kind = Literal["cast", "transposed", "regrouped", "scaled", "nan", "inf", "appended", "resized"]

STATUSES: tuple[Status, ...] = ("changed", "reshaped", "renamed", "removed", "added", "same")


class LeafChange(NamedTuple):
    """One leaf's change. The figures are None where values were not compared.

    They are NaN where a NaN or an infinity is not matched by its like. For a `reshaped` leaf they
    compare the values as its `kind` lines them up.
    """

    name: str
    status: Status
    new_name: str | None = None
    shape: Shape | None = None
    new_shape: Shape | None = None
    dtype: str | None = None
    new_dtype: str | None = None
    max_abs: float | None = None
    rel_l2: float | None = None
    """The norm of b - a over the norm of a."""
    cosine: float | None = None
    changed_rows: int | None = None
    """How many indices of the first axis have a change."""
    row_ranges: Sequence[tuple[int, int]] | None = None
    """Those indices as (start, stop), when the ranges are few."""
    kind: Kind | None = None
    """What explains the change, if something simple does."""
    factor: float | None = None
    """For `scaled`, b over a."""
    norm: float | None = None
    """Of a's finite values."""
    distance: float | None = None
    """The norm of b - a."""


@dataclasses.dataclass(frozen=True, repr=False)
class Diff(Report):
    a: str
    b: str
    leaves: Sequence[LeafChange]
    values: bool
    """Whether values were compared, or only names, shapes and dtypes."""
    changed_strings: Sequence[str] = ()
    """Stored text that differs. It does not count against `equal`."""
    dropped: Sequence[str] = ()
    resized: Sequence[str] = ()
    """What rules dropped from a, and resized, before the comparison."""
    _all_rows: bool = False

    @property
    def equal(self) -> bool:
        return all(leaf.status == "same" for leaf in self.leaves)

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(leaf.status for leaf in self.leaves)
        return {status: counts[status] for status in STATUSES}

    def to_dict(self) -> dict[str, Any]:
        fields = plain(dataclasses.replace(self, leaves=()))
        leaves = [plain(leaf._asdict()) for leaf in self.leaves]
        return {"equal": self.equal, "counts": self.counts, **fields, "leaves": leaves}

    def _blocks(self) -> Sequence[Block]:
        from paramtree._diff import diff_view

        return diff_view.blocks(self)

    def _figures(self) -> Sequence[Figure]:
        from paramtree._diff import figures as diff_figures

        return diff_figures.figures(self)
