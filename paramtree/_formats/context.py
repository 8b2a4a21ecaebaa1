"""What the readers of one checkpoint share: its open files, and what to do about damage."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Literal

from paramtree._core.checkpoint import Finding
from paramtree._core.errors import FormatError
from paramtree._formats import unreadable
from paramtree._storage.blobs import Blob
from paramtree._storage.location import Location


@dataclasses.dataclass
class ReadContext:
    tolerant: bool
    findings: list[Finding] = dataclasses.field(default_factory=list)
    verifications: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    """Checks that are too slow for opening, left to `audit`. One that fails raises FormatError."""
    _blobs: list[Blob] = dataclasses.field(default_factory=list)

    def open(self, location: Location) -> Blob:
        self._blobs.append(location.open())
        return self._blobs[-1]

    def report(self, error: FormatError, name: str = "") -> None:
        """Raises the error, or under `tolerant` keeps it for the audit."""
        if not self.tolerant:
            raise error
        self.findings.append(Finding(name, "error", str(error)))

    @contextlib.contextmanager
    def tolerating_damage(self, name: str = "") -> Iterator[None]:
        """Reports a FormatError in its block, so that a tolerant reader goes on after it."""
        try:
            yield
        except FormatError as error:
            self.report(error, name)

    def note_unfinished(self, path: str, severity: Literal["error", "warning"]) -> None:
        """Records for the audit that a run has a save that was not finished."""
        self.findings.append(Finding("", severity, str(unreadable.unfinished(path))))

    def audit(self) -> Iterator[Finding]:
        yield from self.findings
        for verify in self.verifications:
            try:
                verify()
            except FormatError as error:
                yield Finding("", "error", str(error))

    def close(self) -> None:
        for blob in self._blobs:
            blob.close()
