"""The state that readers share while they open one checkpoint."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np

from paramtree._core.errors import FormatError, MissingPathError
from paramtree._core.leaves.checkpoint import Finding
from paramtree._core.names.names import quoted
from paramtree._formats import unreadable
from paramtree._storage.blobs import Blob, Memory
from paramtree._storage.location import DeniedError, Location

PART = "::part"
"""Ends a path to say that a part of a checkpoint is what is wanted."""

_SMALL_BYTES = 1 << 29  # Past this, the round trips cost less than writing nothing meanwhile.


def digest(*versions: str) -> str:
    """Turns the versions of some files into a short text for a leaf's `stamp`."""
    return hashlib.blake2b(ascii(versions).encode(), digest_size=16).hexdigest()


@dataclasses.dataclass
class ReadContext:
    """The files that one checkpoint has open, and the damage found in it so far.

    Damage is normally an error. If `tolerant` is set, as `check` does, it is added to `findings`
    and the readers go on with what is left.
    """

    tolerant: bool = False
    allow_part: bool = False
    """Whether the user knows, or will be shown, that what is read is not the whole."""
    whole: bool = False
    """Whether every value is going to be read."""
    parts: list[str] = dataclasses.field(default_factory=list)
    """The signs of that."""
    findings: list[Finding] = dataclasses.field(default_factory=list)
    verifications: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    """Checks that are too slow for opening, left to `audit`. One that fails raises FormatError."""
    opened: set[str] = dataclasses.field(default_factory=set)
    """The addresses of the files that were opened."""
    _blobs: list[Blob] = dataclasses.field(default_factory=list)
    _downloaded: int = 0

    def open(self, location: Location) -> Blob:
        """Opens a file, which stays open until the checkpoint is closed."""
        self.opened.add(location.address)
        blob = location.open()
        self._blobs.append(blob)
        return blob

    def open_shard(self, location: Location, names: list[str], what: str = "shard") -> Blob:
        """Opens a shard's file. If it is missing, the error says that `names` are lost with it."""
        try:
            return self.open(location)
        except MissingPathError:
            cause = f"this {what} is missing" + (f", and with it {quoted(names)}" if names else "")
            raise FormatError(location.path, cause, "Download or copy the whole folder") from None

    def to_hop_through(self, blob: Blob) -> Blob:
        """Readies a file in which each header is found only by reading the one before it.

        On a server that takes a dozen round trips. If all of a small file is needed anyway, it is
        quicker to download it first.
        """
        if not (self.whole and blob.request_bytes and self._downloaded + blob.size <= _SMALL_BYTES):
            return blob
        self._downloaded += blob.size
        data = np.empty(blob.size, np.uint8).data
        blob.read_into(0, data)
        return Memory(blob.path, data)

    def stamp(self) -> str | None:
        """Returns a digest of the open files' versions, or None if any has none."""
        versions = [blob.version for blob in self._blobs]
        return digest(*sorted(map(str, versions))) if versions and all(versions) else None

    def report(self, error: FormatError, name: str = "") -> None:
        """Raises the error, or records it if tolerant. `name` is the leaf that it concerns."""
        if not self.tolerant:
            raise error
        self.findings.append(Finding(name, "error", str(error)))

    def report_part(self, path: str, cause: str, fix: str) -> None:
        """Reports that what is being read is not the whole, unless that is allowed."""
        if self.allow_part:
            self.parts.append(cause)
        else:
            fix = f"{fix}. To open just the part, add {PART} to the path"
            self.report(FormatError(path, cause, fix))

    @contextlib.contextmanager
    def tolerating_damage(self, name: str = "") -> Iterator[None]:
        """Passes a FormatError from its block to `report`, so that a tolerant reader goes on."""
        try:
            yield
        except FormatError as error:
            self.report(error, name)

    @contextlib.contextmanager
    def skipping_unsupported(self) -> Iterator[None]:
        """Reports a value of a type that we do not read, without which the rest is only a part."""
        try:
            yield
        except unreadable.UnsupportedError as error:
            self.report_part(error.path, error.cause, error.fix)

    def note_unfinished(self, path: str, severity: Literal["error", "warning"]) -> None:
        """Records for the audit that a run has a save that was not finished."""
        self.findings.append(Finding("", severity, str(unreadable.unfinished(path))))

    def audit(self) -> Iterator[Finding]:
        """Yields the recorded findings, and then runs the slow checks and yields their failures."""
        yield from self.findings
        for verify in self.verifications:
            try:
                verify()
            except FormatError as error:
                yield Finding("", "error", str(error))

    def close(self) -> None:
        for blob in self._blobs:
            blob.close()


def beside_the_path() -> contextlib.AbstractContextManager[None]:
    """Leaves a block that looks around the user's path, if nothing is there or we may not look.

    A signed URL gives access to one file only. Any other failure is raised, as it proves nothing.
    """
    return contextlib.suppress(MissingPathError, DeniedError)
