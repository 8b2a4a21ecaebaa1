"""One leaf's row in a diff, and the words and figures that describe it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._core.leaves.roles import optimizer_prefix
from paramtree._core.units import figure
from paramtree._rendering.blocks import Sign

Status = Literal["same", "changed", "reshaped", "removed", "added", "renamed"]
Cause = Literal[
    "cast",
    "rounded",
    "unrounded",
    "transposed",
    "regrouped",
    "reordered",
    "scaled",
    "shifted",
    "nan",
    "inf",
    "appended",
    "resized",
]

STATUSES: tuple[Status, ...] = ("changed", "reshaped", "renamed", "removed", "added", "same")
SIGNS: Mapping[str, Sign] = {"same": "", "removed": "-", "added": "+"}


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
    kind: Cause | None = None
    """What explains the change, if something simple does."""
    factor: float | None = None
    """For `scaled`, b over a."""
    norm: float | None = None
    """Of a's finite values."""
    distance: float | None = None
    """The norm of b - a."""
    offset: float | None = None
    """For `shifted`, b - a."""
    axis: int | None = None
    """For `reordered`, the axis along which b has a's slices in another order."""
    through: str | None = None
    """For `rounded`, the narrower dtype that a went through to make b. For `unrounded`, b did."""
    sharding: str | None = None
    new_sharding: str | None = None
    """How a and b are cut among devices, if that differs. It has no bearing on the status."""

    @property
    def was_zero(self) -> bool:
        """Whether a was all zeros and b is not, which makes `rel_l2` infinite."""
        return self.norm == 0 and (self.distance or 0) > 0

    @property
    def is_zero(self) -> bool:
        """Whether b is all zeros and a was not."""
        return self.cosine is None and bool(self.norm and self.distance)


def is_optimizers(leaf: LeafChange) -> bool:
    """Says whether a leaf belongs to an optimizer, which ranks it after the model's."""
    return bool(optimizer_prefix(leaf.name))


def remarks(leaf: LeafChange) -> str:
    """Describes what sets a change apart from ordinary training, such as a cast."""
    said, shape = [], leaf.shape or ()
    if leaf.status == "reshaped":
        said.append(f"{leaf.shape} -> {leaf.new_shape}")
    if leaf.dtype and leaf.new_dtype and leaf.dtype != leaf.new_dtype:
        if leaf.kind == "cast":
            said.append("only a cast")
        said.append(f"{leaf.dtype} -> {leaf.new_dtype}")
    if leaf.was_zero:
        said.append("was all zeros")
    elif leaf.is_zero:
        said.append("now all zeros")
    if cause := _cause(leaf):
        said.append(cause)
    if leaf.status == "reshaped" and leaf.rel_l2 is not None and math.isfinite(leaf.rel_l2):
        what = "the overlap" if leaf.kind in ("appended", "resized") else "the values"
        said.append(
            f"{what} moved by {figure(leaf.rel_l2)}" if leaf.changed_rows else f"{what} kept"
        )
    elif not leaf.kind and len(shape) > 1 and 0 < (leaf.changed_rows or 0) < shape[0]:
        said.append(_rows(leaf, shape[0]))
    return ", ".join(said)


def resharding(leaf: LeafChange) -> str:
    """Describes how a leaf's sharding changed."""
    return f"{leaf.sharding} -> {leaf.new_sharding}"


def _cause(leaf: LeafChange) -> str:
    match leaf.kind:
        case None:
            return "had NaN or Inf" if math.isnan(leaf.distance or 0) else ""
        case "rounded":
            return f"went through {leaf.through}"
        case "unrounded":
            return f"the first side went through {leaf.through}"
        case "scaled":
            return f"scaled by {leaf.factor:.6g}"
        case "shifted":
            return f"shifted by {leaf.offset:+.3g}"
        case "reordered":
            axes = {1: ["values"], 2: ["rows", "columns"]}.get(len(leaf.shape or ()))
            return f"{axes[leaf.axis or 0]} reordered" if axes else f"axis {leaf.axis} reordered"
    words = {"cast": "", "nan": "newly NaN", "inf": "newly Inf", "appended": "rows appended"}
    return words.get(leaf.kind, leaf.kind)


def _rows(leaf: LeafChange, total: int) -> str:
    text = f"{leaf.changed_rows:,} of {total:,} rows changed"
    if leaf.row_ranges is None:
        return f"{text}, {total - (leaf.changed_rows or 0):,} did not"
    spans = (
        f"{start}..{stop - 1}" if stop > start + 1 else str(start)
        for start, stop in leaf.row_ranges
    )
    return f"{text}: {', '.join(spans)}"


def figures(leaf: LeafChange) -> list[str]:
    """Writes a leaf's relative L2, largest difference and cosine."""
    cosine = "" if leaf.cosine is None else f"{leaf.cosine:.5f}"
    return ["" if leaf.was_zero else figure(leaf.rel_l2), figure(leaf.max_abs), cosine]


def edit(old: str, new: str) -> tuple[str, str]:
    """Shortens two names by writing `*` for what they share at each end.

    >>> edit("h.0.norm.gamma", "h.0.norm.weight")
    ('*.gamma', '*.weight')
    """
    a, b = (re.split(r"([/.])", name) for name in (old, new))
    shared = [x == y for x, y in zip(a, b, strict=False)]
    start = min([*shared, False].index(False), min(len(a), len(b)) - 1) // 2 * 2
    tail = [x == y for x, y in zip(a[:start:-1], b[:start:-1], strict=False)]
    end = [*tail, False].index(False) // 2 * 2
    head, foot = f"*{a[start - 1]}" if start else "", f"{a[-end]}*" if end else ""
    ours, theirs = (head + "".join(parts[start : len(parts) - end]) + foot for parts in (a, b))
    return ours, theirs


def pooled(leaves: Sequence[LeafChange]) -> float:
    """Computes the relative change of several leaves, taken as one vector."""
    distance = math.hypot(*(leaf.distance or 0 for leaf in leaves))
    norm = math.hypot(*(leaf.norm or 0 for leaf in leaves))
    if math.isinf(norm):  # It overflows float64, where each leaf's own ratio does not.
        return max(leaf.rel_l2 or 0 for leaf in leaves)
    if norm:
        return distance / norm
    return math.inf if distance else 0.0
