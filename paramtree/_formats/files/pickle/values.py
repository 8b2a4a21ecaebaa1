"""Decodes strings, lists, dicts and bytes, which each pickle protocol writes in its own way."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from paramtree._formats.files.pickle.machine import LIST, Global, LongText, Record
from paramtree._storage import damage
from paramtree._storage.blobs import Blob, Memory, Span

if TYPE_CHECKING:
    from paramtree._storage.downloads import Range

_DECODED_AT_ONCE = 1 << 20


def text(value: Any) -> str | None:
    """Returns a string of Python 3 or Python 2 as text, or None for any other value."""
    if isinstance(value, LongText):
        value = value.span
    if isinstance(value, Span):
        damage.METADATA_LIMIT.check(value.size, value.blob.path)
        value = value.blob.read(value.offset, value.size)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str) else None


def sequence(value: Any) -> Any:
    """Returns the items of a list or a `torch.Size`, or any other value unchanged."""
    if isinstance(value, Record) and value.callee == Global("torch", "Size") and value.args:
        value = value.args[0]
    return value.items if isinstance(value, Record) and value.callee == LIST else value


def fields(value: Any) -> dict[str, Any]:
    """Returns the entries of a dict that have strings as keys."""
    entries = value.entries if isinstance(value, Record) else []
    pairs = zip(map(text, entries[::2]), entries[1::2], strict=False)
    return {key: field for key, field in pairs if key is not None}


def span(value: Any, size: int | None, path: str) -> Span:
    """Locates the bytes of an array, and checks that there are `size` of them, if given."""
    match value:
        case Record(callee=Global(name="bytearray"), args=[inner]):
            value = inner
    match value:
        case Record(callee=Global(name="bytes" | "bytearray"), args=[]):
            value = b""
        case Record(callee=Global(name="encode" | "bytearray"), args=[inner, _]):
            value = inner
    if isinstance(value, LongText) and size is None:
        value = text(value)
    if isinstance(value, LongText) and size and size <= value.span.size <= 2 * size:
        return Span(_Latin1(value.span, size), 0, size)
    if isinstance(value, str):
        value = _latin1(value.encode(errors="replace"), path)
    if isinstance(value, bytes):
        value = Span(Memory(path, value), 0, len(value))
    if not isinstance(value, Span) or size not in (None, value.size):
        raise damage.corrupt(path, "the size of an array does not fit its shape")
    return value


class _Latin1(Blob):
    """Decodes bytes that protocol 2 wrote as text: Latin-1 characters, encoded as UTF-8."""

    sequential = True

    def __init__(self, encoded: Span, size: int) -> None:
        super().__init__(encoded.blob.path, size)
        self._encoded, self.request_bytes = encoded, encoded.blob.request_bytes
        self._reached = (0, 0)  # An offset here, and the same place in the encoded bytes.

    def ranges(self, offset: int, count: int) -> Iterable["Range"]:
        return self._encoded.blob.ranges(self._encoded.offset, self._encoded.size)

    def fill(self, offset: int, buffer: memoryview) -> None:
        reached = self._reached
        position, consumed = reached if reached[0] <= offset else (0, 0)
        blob, start, size = self._encoded
        while position < offset + len(buffer):
            wanted = offset - position if position < offset else offset + len(buffer) - position
            count = min(wanted, self.request_bytes or _DECODED_AT_ONCE)
            data = blob.read(start + consumed, min(count + 1, size - consumed))
            if data[count - 1 : count] < b"\xc0":  # The spare byte is only to finish a character.
                data = data[:count]
            piece = _latin1(data, self.path)
            if not piece:
                break
            if position >= offset:
                buffer[position - offset : position - offset + len(piece)] = piece
            position, consumed = position + len(piece), consumed + len(data)
        if (position == self.size) != (consumed == size):
            raise damage.corrupt(self.path, "the size of an array does not fit its shape")
        self._reached = position, consumed


def _latin1(data: bytes, path: str) -> bytes:
    try:
        return data.decode().encode("latin-1")
    except UnicodeError:
        raise damage.corrupt(path, "the bytes of an array cannot be decoded") from None
