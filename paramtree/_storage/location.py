"""A source is a run of bytes that can be read anywhere. A location is a path that may hold one."""

import abc
from typing import Any, Literal, Self

from paramtree._core.errors import AccessError
from paramtree._formats import unreadable as damage

Kind = Literal["file", "directory"]


class DeniedError(AccessError):
    """A server's "not allowed", which some also say of what does not exist."""


class Source(abc.ABC):
    """Bytes that any thread can read by range. `path` is what errors call them."""

    request_bytes = 0
    """How much to ask for at once, where each read has a high fixed cost."""

    sequential = False
    """Whether reading backwards means starting again."""

    def __init__(self, path: str, size: int) -> None:
        self.path, self.size = path, size

    @abc.abstractmethod
    def fill(self, offset: int, buffer: memoryview) -> None:
        """Fills all of a non-empty buffer from a range that is within bounds."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset + len(buffer))
        if buffer:
            self.fill(offset, buffer)

    def read(self, offset: int, count: int) -> bytes:
        self.require(offset + count)
        buffer = bytearray(count)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def require(self, size: int) -> None:
        if size > self.size:
            raise damage.truncated(self.path, self.size, size)

    def close(self) -> None:  # noqa: B027
        """Gives back what the source holds. It can still be read, at some cost."""


class Location(abc.ABC):
    """A path on a disk or a server. `path` is as the user would write it."""

    remote = False
    if_missing = "Check the path"

    def __init__(self, path: str) -> None:
        self.path = path

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def parent(self) -> Self: ...

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @abc.abstractmethod
    def kind(self) -> Kind | None:
        """None if nothing is there."""

    @abc.abstractmethod
    def entries(self) -> dict[str, Kind]:
        """What a directory holds, by name."""

    @abc.abstractmethod
    def open(self) -> Source: ...

    @abc.abstractmethod
    def kvstore(self) -> dict[str, Any]:
        """TensorStore's spec for this directory."""


def checked_relative(name: object, named_by: str) -> str:
    if isinstance(name, str) and name.isprintable() and name[1:3] not in (":/", ":\\"):
        parts = name.replace("\\", "/").split("/")
        if parts[0] and ".." not in parts and "://" not in name:
            return name
    raise damage.corrupt(named_by, f"it points to {name!r:.80}, outside the checkpoint's folder")
