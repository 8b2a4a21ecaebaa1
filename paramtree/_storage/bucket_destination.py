"""Writes to S3 and Google Cloud Storage, which rename nothing.

A file is one upload, which the store shows only once it is complete. A folder is written in place.
Until it is whole it holds a *claim*: an empty object whose name tells readers that the folder is
unfinished, and other writers that it is taken.
"""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any, Self, cast

from paramtree._core.errors import (
    AccessError,
    OverwriteError,
    ParamtreeError,
    UsageError,
    printable,
)
from paramtree._core.names.names import quoted
from paramtree._core.runtime import logs
from paramtree._core.units import scaled
from paramtree._storage.concurrency import concurrently
from paramtree._storage.destination import Destination, FolderFormat, exists, unwritable
from paramtree._storage.location import Location
from paramtree._storage.remote.buckets import Bucket
from paramtree._storage.remote.client import RemotePath, status_of

_PART_BYTES = 1 << 26
_HEADER_PARTS = 2  # Room for what a file holds besides its arrays.


class BucketDestination(Destination):
    """A file or a folder to write in a bucket."""

    def __init__(
        self,
        url: str,
        client: Bucket,
        exclusive: bool = False,
        before_publishing: Callable[[], None] = lambda: None,
    ) -> None:
        """If `exclusive`, the store is told to refuse a file here that would replace another.

        `before_publishing` is called just before a file here appears, and raises to stop it.
        """
        self.address, self._client = url.rstrip("/"), client
        self._exclusive, self._before_publishing = exclusive, before_publishing

    def require_room(self, size: int) -> None:
        parts = self._client.most_parts
        if parts and size > (parts - _HEADER_PARTS) * _PART_BYTES:
            raise UsageError(
                f"A file of {scaled(size, 'B')} is too large for S3, which takes {parts:,} parts "
                f"of {scaled(_PART_BYTES, 'B')}. Write Orbax, or a Hugging Face folder in shards."
            )

    def existing_folder(self) -> None:
        return None

    def version(self) -> str | None:
        return self._look().entry_type()

    @contextlib.contextmanager
    def staged(
        self, folder_format: FolderFormat, *, folder: bool, overwrite: bool
    ) -> Iterator[Destination]:
        found = self._look().entry_type()
        if found == "file" and not overwrite:
            raise exists(self.address)
        if found and (found == "directory") != folder:
            raise self._irreplaceable()
        if folder:
            with self._claimed(folder_format, overwrite) as require_claim:
                yield type(self)(self.address, self._client, not overwrite, require_claim)
        elif overwrite:
            yield self
        else:  # Another file may appear meanwhile, and not every server heeds the condition.
            yield type(self)(self.address, self._client, True, self._require_free)

    def __truediv__(self, name: str) -> Self:
        url = f"{self.address}/{name}"
        return type(self)(url, self._client, self._exclusive, self._before_publishing)

    @contextlib.contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        with self._as_our_error():
            upload = self._client.upload(self._client.fs, self.address, self._exclusive)

        def send(part: bytes, last: bool) -> None:
            if last:
                self._before_publishing()
            with self._as_our_error():
                upload.send(part, last)

        try:
            file = _Parts(send)
            yield cast(IO[bytes], file)
            send(bytes(file.rest), True)
        except BaseException:
            with contextlib.suppress(Exception):
                upload.abandon()
            raise

    def temporary_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    @contextlib.contextmanager
    def _claimed(self, format: FolderFormat, overwrite: bool) -> Iterator[Callable[[], None]]:
        """Claims this folder for the block, and deletes what was written if the block fails.

        Gives a function that raises if another writer has since taken the folder over.
        """
        prefix, names = f"unfinished{format.draft_suffix}-", self._names()
        claims = [name for name in names if name.startswith(prefix)]
        if claims:
            others = [name for name in names if not (name in claims or format.writes(name))]
            if others:
                raise OverwriteError(
                    f"{printable(self.address)} holds {quoted(others)} beside an unfinished "
                    "checkpoint, so it is never replaced. Choose a new path."
                )
            if not overwrite:
                raise OverwriteError(
                    f"{printable(self.address)} holds an unfinished checkpoint. If its writer has "
                    "ended, replace it with overwrite=True (--overwrite on the command line)."
                )
        elif names:
            raise self._irreplaceable()
        claim = prefix + os.urandom(4).hex()

        def require_claim() -> None:
            self._client.fs.invalidate_cache()
            with self._as_our_error():
                try:
                    self._client.fs.info(f"{self.address}/{claim}")
                except FileNotFoundError:
                    raise self._taken() from None

        has_files = False
        try:
            (self / claim).write_bytes(b"")
            if claims:  # An old writer that still runs must lose its claim before its files.
                has_files = True
                self._delete_all(claims)
                self._clear(format)
            # Listings are consistent, so of two writers that start together, one sees both.
            if [x for x in self._names() if not claims or x.startswith(prefix)] != [claim]:
                has_files = False
                raise self._taken()
            has_files = True
            yield require_claim
            require_claim()
            (self / claim)._delete()
        except BaseException:
            try:  # The claim stays for as long as there are files that it must mark as unfinished.
                if has_files and claim in self._names():
                    self._clear(format)
                (self / claim)._delete()
            except ParamtreeError:
                logs.log(f"{self.address} may be left unfinished. Delete or overwrite it.", None)
            raise

    def _require_free(self) -> None:
        if self._look().entry_type():
            raise exists(self.address)

    def _look(self) -> Location:
        """Returns this path to be read, with nothing remembered from an earlier look."""
        self._client.fs.invalidate_cache()
        return RemotePath(self.address, self._client)

    def _names(self) -> list[str]:
        here = self._look()
        return list(here.entries()) if here.entry_type() == "directory" else []

    def _clear(self, format: FolderFormat) -> None:
        """Deletes the files that a writer has left in this folder, but no claim."""

        def files(folder: Location, prefix: str) -> Iterator[str]:
            for name, entry_type in folder.entries().items():
                inner = prefix + name
                yield from [inner] if entry_type == "file" else files(folder / name, f"{inner}/")

        self._delete_all([x for x in files(self._look(), "") if format.writes(x.split("/")[0])])

    def _delete_all(self, names: list[str]) -> None:
        files = [self / name for name in names]
        for _, outcome in concurrently(BucketDestination._delete, files, remote=True):
            outcome()

    def _delete(self) -> None:
        with self._as_our_error(), contextlib.suppress(FileNotFoundError):
            self._client.fs.rm_file(self.address)

    @contextlib.contextmanager
    def _as_our_error(self) -> Iterator[None]:
        """Raises AccessError for a library's exceptions, which share no narrower base."""
        try:
            yield
        except ParamtreeError:
            raise
        except Exception as error:
            if self._exclusive and (status_of(error) == 412 or "condition" in str(error).lower()):
                raise exists(self.address) from None
            reason = str(error).partition("\n")[0][:300] or type(error).__name__
            reason = "it was not found" if isinstance(error, FileNotFoundError) else reason
            fix = f"Check the connection, and that the bucket exists. {self._client.login}"
            raise unwritable(self.address, reason.rstrip("."), fix) from error

    def _irreplaceable(self) -> OverwriteError:
        return OverwriteError(
            f"{printable(self.address)} exists, and a bucket can replace only a file with a file "
            "in one step. Choose a new path, and delete the old one afterwards."
        )

    def _taken(self) -> OverwriteError:
        return OverwriteError(
            f"Another program is writing {printable(self.address)} too. Give each its own path."
        )


class _Parts(io.RawIOBase):
    """Cuts what is written into parts of one size. Its owner sends the last, which is `rest`."""

    def __init__(self, send: Callable[[bytes, bool], None]) -> None:
        self._send, self.rest = send, bytearray()
        self._failure: AccessError | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self._failure:  # A zip goes on to write its directory, which would wait as long again.
            raise self._failure
        left = memoryview(data)
        while len(self.rest) + len(left) > _PART_BYTES:
            room = _PART_BYTES - len(self.rest)
            part, self.rest, left = b"".join([self.rest, left[:room]]), bytearray(), left[room:]
            try:
                self._send(part, False)
            except AccessError as error:
                self._failure = error
                raise
        self.rest += left
        return len(data)
