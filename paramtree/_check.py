"""Reads a checkpoint once, and reports all that is wrong with it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

from paramtree._core import dtypes
from paramtree._core.checkpoint import IN_MEMORY, Finding
from paramtree._core.errors import FormatError, MissingPathError
from paramtree._core.folding import fold
from paramtree._core.leaf import Leaf
from paramtree._core.names import natural_order
from paramtree._core.units import figure, percent, plural, scaled
from paramtree._numerics.reductions import measure_or_damage
from paramtree._numerics.stats import Stats
from paramtree._rendering.blocks import Block, Line
from paramtree._rendering.report import Report, plain
from paramtree._sources import need_values, opened_by_all

_FLOAT16_OVERFLOW = 65520
_SHORTEST_TAIL, _TAIL_SHARE, _LONG_TAIL = 64, 0.1, 1 << 20


@dataclasses.dataclass(frozen=True, repr=False)
class CheckReport(Report):
    """What `check` found. `leaves` and `bytes` say how much it read."""

    path: str
    step: int | None
    format: str | None
    """None if the file could not be opened."""
    leaves: int
    bytes: int
    checksummed: bool
    """Whether the values were verified against a stored checksum."""
    findings: Sequence[Finding]

    @property
    def ok(self) -> bool:
        """Whether there are no errors. Warnings are allowed."""
        return all(finding.severity != "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **plain(self)}

    def _blocks(self) -> Sequence[Block]:
        lines, counts = [], []
        for severity in ("error", "warning"):
            found = [finding for finding in self.findings if finding.severity == severity]
            counts += [plural(len(found), severity)] if found else []
            by_message: dict[str, list[str]] = {}
            for finding in found:
                by_message.setdefault(finding.message, []).append(finding.name)
            for message, names in by_message.items():
                labels = ", ".join(label for label, _ in fold(names))
                lines.append(Line(f"{severity}: {labels}{': ' * bool(labels)}{message}", severity))
        if self.format not in (None, IN_MEMORY) and not self.checksummed:
            lines.append(Line("It has no checksum to verify, so a flipped bit can go unseen."))
        read = (
            f" in {plural(self.leaves, 'leaf')} ({scaled(self.bytes, 'B')})" if self.format else ""
        )
        where = self.path if self.step is None else f"{self.path} (step {self.step})"
        return [Line(f"{where}: {' and '.join(counts) or 'nothing wrong'}{read}."), *lines]


def check(source: Any) -> CheckReport:
    """Looks for damage, NaN and Inf (errors), and for values that are suspect (warnings).

    Damage is a finding, not an exception. A path that does not exist still raises.

    >>> import numpy as np
    >>> check({"w": np.array([1.0, np.nan])})
    the tree: 1 error in 1 leaf (16 B).
    error: w: 1 of 2 values is NaN. Go back to an earlier step.
    """
    with contextlib.ExitStack() as stack:
        try:
            checkpoint, _ = stack.enter_context(opened_by_all(source, tolerant=True))
        except MissingPathError:
            raise
        except FormatError as error:
            return CheckReport(os.fspath(source), None, None, 0, 0, False, [_damage("", error)])
        leaves = {name: checkpoint[name] for name in natural_order(checkpoint)}
        need_values(leaves)
        findings = []
        for name, result in zip(
            leaves, measure_or_damage([*leaves.values()], "Checking"), strict=True
        ):
            if isinstance(result, FormatError):
                findings.append(_damage(name, result))
            else:
                findings += _suspect(name, leaves[name], result)
        seen = {finding.message for finding in findings}
        findings[:0] = [found for found in checkpoint.audit() if found.message not in seen]
    if not leaves and all(finding.severity != "error" for finding in findings):
        findings.append(Finding("", "error", "It holds no arrays. Check what was saved."))
    origin, size = checkpoint.origin, sum(leaf.nbytes for leaf in leaves.values())
    return CheckReport(
        origin.path, origin.step, origin.format, len(leaves), size, origin.checksummed, findings
    )


def _damage(name: str, error: FormatError) -> Finding:
    return Finding(name, "error", str(error))


def _suspect(name: str, leaf: Leaf, stats: Stats) -> Iterator[Finding]:
    """Yields the findings that one leaf's statistics give."""
    for count, what, fix in (
        (stats.nan, "NaN", "Go back to an earlier step"),
        (stats.inf, "Inf", "Unless it is a mask, go back to an earlier step"),
    ):
        if count:
            values = f"{count:,} of {leaf.size:,} values {'is' if count == 1 else 'are'}"
            yield Finding(name, "error", f"{values} {what}. {fix}.")
    if dtypes.kind(leaf.dtype_name) != "float":
        return
    tail = leaf.size - stats.used
    if not stats.used and leaf.size > max(leaf.shape, default=1):
        yield Finding(name, "warning", "The matrix is all zeros: never trained, or lost.")
    elif stats.used and tail >= min(_LONG_TAIL, max(_SHORTEST_TAIL, _TAIL_SHARE * leaf.size)):
        share = percent(tail, leaf.size)
        yield Finding(name, "warning", f"The last {share} is zeros: padding, or a cut download.")
    if stats.count and (top := max(-stats.min, stats.max)) >= _FLOAT16_OVERFLOW:
        yield Finding(name, "warning", f"It reaches {figure(top)}, which would overflow float16.")
