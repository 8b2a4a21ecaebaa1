"""Reads the members of a zip archive as blobs, each verified once all its bytes have been read.

`zipfile` parses the archive's directory. Its own readers cannot read by range from many threads.
"""

import bisect
import operator
import struct
import threading
import zipfile
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from zlib_ng import zlib_ng

from paramtree._core.errors import FormatError, ParamtreeError
from paramtree._core.names.names import quoted
from paramtree._storage import damage
from paramtree._storage.blobs import Blob, BlobFile

if TYPE_CHECKING:
    from paramtree._storage.downloads import Range

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_USUAL_PADDING = 256
_BEST_DEFLATE_RATIO = 1032
_PIECE_BYTES = 1 << 20
_MEMBERS = damage.Limit(10_000_000, "members in a zip")


class Member(Blob):
    """An uncompressed member of a zip, whose reads add up to a check of its CRC-32."""

    def __init__(self, archive: Blob, info: zipfile.ZipInfo, checksummed: bool) -> None:
        super().__init__(archive.path, info.file_size)
        self.name, self.checksummed = info.filename, checksummed
        self.request_bytes = archive.request_bytes
        self._archive, self._info, self._crc = archive, info, RunningCrc(info.file_size)
        self._data_offset: int | None = None

    def ranges(self, offset: int, count: int) -> Iterable["Range"]:
        if self.sequential:
            offset, count = 0, self._info.compress_size
        if self._data_offset is not None:
            return self._archive.ranges(self._data_offset + offset, count)
        # Rather than wait for the header to say where the data starts, allow for its padding.
        at, header = self._info.header_offset, _LOCAL_HEADER.size + len(self.name.encode())
        data = self._archive.ranges(at + header + offset, count + _USUAL_PADDING)
        return [*self._archive.ranges(at, header), *data]

    def fill(self, offset: int, buffer: memoryview) -> None:
        self._archive.read_into(self._start + offset, buffer)
        self._verify(offset, buffer)

    def verify_rest(self, start: int = 0, stop: int | None = None) -> None:
        """Reads the bytes that nothing has read yet, all of them or those in a range."""
        stop = self.size if stop is None else stop
        while self.checksummed and (gap := self._crc.first_gap(start, stop)):
            self.read(gap[0], min(gap[1] - gap[0], self.request_bytes or _PIECE_BYTES))

    def _verify(self, offset: int, data: memoryview) -> None:
        if self.checksummed:
            self._crc.add(offset, data)
            if self._crc.value not in (None, self._info.CRC):
                raise self._damaged("fails its CRC-32 checksum")

    def _damaged(self, how: str) -> FormatError:
        return damage.corrupt(self.path, f"{quoted([self.name])} {how}")

    @property
    def _start(self) -> int:
        """The offset of the member's data, which only its local header gives, as padding varies."""
        if self._data_offset is None:  # Before Python 3.12, cached_property locks every member.
            self._data_offset = self._read_header()
        return self._data_offset

    def _read_header(self) -> int:
        at = self._info.header_offset
        name = self._info.orig_filename.encode("utf-8" if self._info.flag_bits & 0x800 else "cp437")
        header = self._archive.read(at, _LOCAL_HEADER.size + len(name))
        magic, name_size, padding = _LOCAL_HEADER.unpack_from(header)
        if magic != b"PK\3\4" or name_size != len(name) or not header.endswith(name):
            raise self._damaged("is not where the zip's directory says")
        return at + len(header) + int(padding)


class _Deflated(Member):
    """A compressed member. Reading an earlier offset decompresses again from the start."""

    sequential = True

    def __init__(self, archive: Blob, info: zipfile.ZipInfo, checksummed: bool) -> None:
        super().__init__(archive, info, checksummed)
        self._lock = threading.Lock()
        self.close()

    def close(self) -> None:
        self._stream: Any = None
        self._input, self._consumed, self._produced = b"", 0, 0

    def fill(self, offset: int, buffer: memoryview) -> None:
        with self._lock:
            if self._stream is None or offset < self._produced:
                self.close()
                self._stream = zlib_ng.decompressobj(-15)
            while self._produced < offset:
                self._inflate(offset - self._produced)
            while buffer:
                piece = self._inflate(len(buffer))
                buffer[: len(piece)] = piece
                buffer = buffer[len(piece) :]
            if self._produced == self.size:
                self.close()

    def _inflate(self, most: int) -> bytes:
        """Decompresses up to `most` more bytes, reading more of the archive if it needs to."""
        if not self._input:
            # Reads grow with the distance covered, so that a header costs little.
            count = min(max(self._consumed, 1 << 10), self.request_bytes or _PIECE_BYTES // 4)
            count = min(count, self._info.compress_size - self._consumed)
            self._input = self._archive.read(self._start + self._consumed, count)
            self._consumed += count
        exhausted = not self._input or self._stream.eof
        try:
            piece: bytes = self._stream.decompress(self._input, min(most, _PIECE_BYTES))
        except zlib_ng.error:  # type: ignore[misc]  # Its stub does not call it a class.
            piece, exhausted = b"", True
        if exhausted and not piece:
            self.close()
            raise self._damaged("cannot be decompressed")
        self._input = self._stream.unconsumed_tail
        self._produced += len(piece)
        self._verify(self._produced - len(piece), memoryview(piece))
        return piece


def members(archive: Blob) -> dict[str, Member]:
    """Returns the files in a zip by name, after checking that their sizes are possible."""
    infos = [info for info in _directory(archive) if not info.filename.endswith("/")]
    _MEMBERS.check(len(infos), archive.path)
    checksummed = any(info.CRC for info in infos)  # PyTorch can be told to write zeros instead.
    found = {info.filename: _member(archive, info, checksummed) for info in infos}
    if len(found) < len(infos):
        raise damage.corrupt(archive.path, "two members of the zip have one name")
    if sum(info.compress_size for info in infos) > archive.size:
        raise damage.corrupt(archive.path, "the zip's members are larger than the file")
    return found


def _member(archive: Blob, info: zipfile.ZipInfo, checksummed: bool) -> Member:
    if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        cause = f"{quoted([info.filename])} is encrypted, or compressed by a rare method"
        raise FormatError(archive.path, cause, "Unpack the zip, and pack it with the defaults")
    stored = info.compress_type == zipfile.ZIP_STORED
    most = info.compress_size * (1 if stored else _BEST_DEFLATE_RATIO)
    if info.header_offset < 0 or info.file_size > most:
        raise damage.corrupt(archive.path, f"{quoted([info.filename])} has an impossible extent")
    return (Member if stored else _Deflated)(archive, info, checksummed)


def _directory(archive: Blob) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(BlobFile(archive)) as opened:
            return opened.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        if isinstance(error.__context__, ParamtreeError):  # zipfile hides every OSError.
            raise error.__context__ from None
        cause = "the file is truncated or damaged: the directory that ends a zip cannot be read"
        raise FormatError(archive.path, cause, damage.AGAIN) from None


class _Piece(NamedTuple):
    """A range of bytes that has been seen, and its CRC."""

    start: int
    stop: int
    crc: int


class RunningCrc:
    """The CRC-32 of `size` bytes, from ranges in any order, so that no second pass is needed.

    The ranges may overlap, and come from several threads.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._pieces: list[_Piece] = []  # In order, and never touching.
        self._lock = threading.Lock()

    @property
    def value(self) -> int | None:
        """The CRC of all the bytes, or None while some have not been seen."""
        with self._lock:
            whole = self._pieces and self._pieces[0][:2] == (0, self._size)
            return self._pieces[0].crc if whole else None

    def first_gap(self, start: int, stop: int) -> tuple[int, int] | None:
        """Returns the first range of unseen bytes between two offsets, if there is one."""
        with self._lock:
            return self._first_gap(start, stop)

    def add(self, offset: int, data: memoryview) -> None:
        """Includes the bytes at `offset`, skipping those that were seen before."""
        while gap := self.first_gap(offset, offset + len(data)):
            crc = zlib_ng.crc32(data[gap[0] - offset : gap[1] - offset])
            with self._lock:
                if self._first_gap(*gap) == gap:  # Or another thread came first.
                    self._insert(_Piece(*gap, crc))

    def _after(self, offset: int) -> int:
        return bisect.bisect_right(self._pieces, offset, key=operator.itemgetter(0))

    def _first_gap(self, start: int, stop: int) -> tuple[int, int] | None:
        index = self._after(start)
        if index:
            start = max(start, self._pieces[index - 1].stop)
        if index < len(self._pieces):
            stop = min(stop, self._pieces[index].start)
        return (start, stop) if start < stop else None

    def _insert(self, piece: _Piece) -> None:
        """Adds a piece, and merges it with the pieces that it touches."""
        pieces, index = self._pieces, self._after(piece.start)
        pieces.insert(index, piece)
        for at in (index, index - 1):
            if 0 <= at < len(pieces) - 1 and pieces[at].stop == pieces[at + 1].start:
                a, b = pieces[at : at + 2]
                crc = zlib_ng.crc32_combine(a.crc, b.crc, b.stop - b.start)
                pieces[at : at + 2] = [_Piece(a.start, b.stop, crc)]
