"""Reads a checkpoint once, and reports all that is wrong with it."""

import contextlib
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paramtree._core.errors import FormatError, MissingPathError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import IN_MEMORY, Finding
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.roles import may_be_infinite
from paramtree._core.names.names import natural_order
from paramtree._core.units import figure, percent, plural, scaled
from paramtree._numerics.reductions import measure_or_damage
from paramtree._numerics.stats import Stats
from paramtree._rendering.blocks import Block, Line
from paramtree._rendering.cuts import weights_first, with_hint
from paramtree._rendering.report import Report, plain
from paramtree._sources import need_values, opened_by_all
from paramtree._storage.urls import without_secrets

_FLOAT16_OVERFLOW = 65520
_SHORTEST_TAIL, _TAIL_SHARE, _LONG_TAIL = 64, 0.1, 1 << 20
_MOST_ROWS, _MOST_CAUSES = 6, 3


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
    _topics: Mapping[Finding, str] = dataclasses.field(default_factory=dict)
    """For each finding about values, a message that holds for all the findings like it."""
    _names: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        """Whether there are no errors. Warnings are allowed."""
        return all(finding.severity != "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **plain(self)}

    def _blocks(self) -> Sequence[Block]:
        severities = Counter(finding.severity for finding in self.findings)
        counts = " and ".join(plural(count, word) for word, count in sorted(severities.items()))
        read = ""
        if self.format:
            read = f" in {plural(self.leaves, 'leaf')} ({scaled(self.bytes, 'B')})"
        where = self.path if self.step is None else f"{self.path} (step {self.step})"
        blocks = [Line(f"{where}: {counts or 'nothing wrong'}{read}."), *self._listing()]
        if self.format not in (None, IN_MEMORY) and not self.checksummed:
            blocks.append(Line("It has no checksum to verify, so a flipped bit can go unseen."))
        return with_hint(blocks, "The JSON has every finding.")

    def _listing(self) -> Iterator[Block]:
        """Lays out damage, then other errors, then warnings. Like findings share one message."""
        groups = defaultdict(list)
        causes: set[str] = set()
        for found in sorted(self.findings, key=lambda x: (x.severity, x in self._topics)):
            topic = self._topics.get(found, found.message)
            if found.name and found not in self._topics and topic not in causes:
                if len(causes) >= _MOST_CAUSES:
                    topic = "There is more damage."
                causes.add(topic)
            groups[found.severity, topic].append(found)
        for (severity, topic), (first, *others) in groups.items():
            named = {found.name: found.message for found in (first, *others) if found.name}
            if not others or not named:
                name = f"{first.name}: " if first.name else ""
                yield Line(f"{severity}: {name}{first.message}", severity)
                continue
            full = "\n".join(f"{name}: {text}" for name, text in named.items() if text != topic)
            yield Line(f"{severity}: {topic} In {plural(len(named), 'leaf')}:", severity, full)
            yield weights_first("", named, self._names, _MOST_ROWS)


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
            damage = Finding("", "error", str(error))
            return CheckReport(without_secrets(source), None, None, 0, 0, False, [damage])
        leaves = {name: checkpoint[name] for name in natural_order(checkpoint)}
        need_values(leaves)
        findings, topics = [], dict[Finding, str]()
        results = measure_or_damage([*leaves.values()], "Checking")
        for name, result in zip(leaves, results, strict=True):
            if isinstance(result, FormatError):
                findings.append(Finding(name, "error", str(result)))
            else:
                suspect = dict(_suspect(name, leaves[name], result))
                findings += suspect
                topics |= suspect
        seen = {finding.message for finding in findings}
        findings[:0] = [found for found in checkpoint.audit() if found.message not in seen]
    if not leaves and all(finding.severity != "error" for finding in findings):
        findings.append(Finding("", "error", "It holds no arrays. Check what was saved."))
    return CheckReport(
        path=checkpoint.origin.path,
        step=checkpoint.origin.step,
        format=checkpoint.origin.format,
        leaves=len(leaves),
        bytes=sum(leaf.nbytes for leaf in leaves.values()),
        checksummed=checkpoint.origin.checksummed,
        findings=findings,
        _topics=topics,
        _names=list(leaves),
    )


def _suspect(name: str, leaf: Leaf, stats: Stats) -> Iterator[tuple[Finding, str]]:
    """Yields the findings that one leaf's statistics give, each with its message for several."""
    if stats.inf and may_be_infinite(name, leaf):
        message = "It is Inf, as a best loss is at first."
        yield Finding(name, "warning", message), message
        return
    for count, what, fix in (
        (stats.nan, "NaN", "Go back to an earlier step"),
        (stats.inf, "Inf", "Unless it is a mask, go back to an earlier step"),
    ):
        if count:
            values = f"{count:,} of {leaf.size:,} values {'is' if count == 1 else 'are'}"
            yield Finding(name, "error", f"{values} {what}. {fix}."), f"Values are {what}. {fix}."
    if dtypes.kind(leaf.dtype_name) != "float":
        return
    tail = leaf.size - stats.used
    if not stats.used and leaf.size > max(leaf.shape, default=1):
        message = "The matrix is all zeros: never trained, or lost."
        yield Finding(name, "warning", message), message
    elif stats.used and tail >= min(_LONG_TAIL, max(_SHORTEST_TAIL, _TAIL_SHARE * leaf.size)):
        zeros = "is zeros: padding, or a cut download."
        message = f"The last {percent(tail, leaf.size)} {zeros}"
        yield Finding(name, "warning", message), f"The end {zeros}"
    top = max(-stats.min, stats.max)
    if top >= _FLOAT16_OVERFLOW:
        message = f"It reaches {figure(top)}, which would overflow float16."
        yield Finding(name, "warning", message), "Values would overflow float16."
