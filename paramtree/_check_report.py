"""What is wrong with a checkpoint."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from paramtree._core.checkpoint import IN_MEMORY, Finding
from paramtree._core.folding import fold
from paramtree._core.units import plural, scaled
from paramtree._rendering.blocks import Block, Line
from paramtree._rendering.report import Report, plain


@dataclasses.dataclass(frozen=True, repr=False)
class CheckReport(Report):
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
