"""Where a checkpoint is written. Writers use only this interface, so they work with any storage."""

import abc
import contextlib
from collections.abc import Callable
from typing import IO, Any, NamedTuple, Self

from paramtree._storage.location import Location


class FolderFormat(NamedTuple):
    """What storage must be told about checkpoints that are folders, since it knows no format."""

    draft_suffix: str
    """The suffix by which readers know that a folder is still being written."""

    foreign_entries: Callable[[Location], list[str]]
    """Lists what a folder holds besides one checkpoint. Such a folder is never overwritten."""


class Destination(abc.ABC):
    """A file or a folder to write."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The last part of the path."""

    @abc.abstractmethod
    def staged(
        self, folder_format: FolderFormat, *, folder: bool, overwrite: bool
    ) -> contextlib.AbstractContextManager["Destination"]:
        """Gives an empty draft to write, which becomes this destination if the block succeeds.

        If the block fails or the process is killed, what was here before stays whole.

        Args:
            folder_format: How to mark a draft folder, and which folders may be replaced.
            folder: Whether the draft is a folder, rather than a file.
            overwrite: Whether an existing file or checkpoint may be replaced.
        """

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Self:
        """Returns the destination of a file in this folder. `name` may contain slashes."""

    @abc.abstractmethod
    def create(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Opens this file, to be written from start to end. The stream need not support seeking."""

    @abc.abstractmethod
    def kvstore(self) -> dict[str, Any]:
        """Returns the spec with which TensorStore writes into this folder."""

    @abc.abstractmethod
    def temporary_file(self) -> IO[bytes]:
        """Opens a nameless local file, for data that a writer cannot hold in memory."""
