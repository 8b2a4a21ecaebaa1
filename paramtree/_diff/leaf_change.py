"""One leaf's row in a diff, and the words and figures that describe it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from paramtree._core.regions import Shape
from paramtree._core.units import figure
from paramtree._rendering.blocks import Sign

Status = Literal["same", "changed", "reshaped", "removed", "added", "renamed"]
Cause = Literal["cast", "transposed", "regrouped", "scaled", "nan", "inf", "appended", "resized"]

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


def remarks(leaf: LeafChange) -> str:
    """Describes what sets a change apart from ordinary training, such as a cast."""
    said = []
    if leaf.status == "reshaped":
        said.append(f"{leaf.shape} -> {leaf.new_shape}")
    if leaf.dtype and leaf.new_dtype and leaf.dtype != leaf.new_dtype:
        said.append(f"{'only a cast, ' * (leaf.kind == 'cast')}{leaf.dtype} -> {leaf.new_dtype}")
    words = {"nan": "newly NaN", "inf": "newly Inf", "appended": "rows appended"}
    if leaf.kind == "scaled":
        said.append(f"scaled by {leaf.factor:.6g}")
    elif leaf.kind not in (None, "cast"):
        said.append(words.get(leaf.kind, leaf.kind))
    if leaf.status == "reshaped" and leaf.rel_l2 is not None:
        what = "the overlap" if leaf.kind in ("appended", "resized") else "the values"
        said.append(
            f"{what} moved by {figure(leaf.rel_l2)}" if leaf.changed_rows else f"{what} kept"
        )
    elif (
        not leaf.kind
        and leaf.shape
        and leaf.shape[1:]
        and 0 < (leaf.changed_rows or 0) < leaf.shape[0]
    ):
        said.append(_rows(leaf, leaf.shape[0]))
    return ", ".join(said)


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
    return [figure(leaf.rel_l2), figure(leaf.max_abs), cosine]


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
    return distance / norm if norm else math.inf if distance else 0.0
