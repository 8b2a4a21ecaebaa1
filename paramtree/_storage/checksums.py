"""Computes a CRC-32 from reads that come in any order, so that verifying needs no second pass."""

import bisect
import operator
import threading
from typing import NamedTuple

from zlib_ng import zlib_ng


class _Piece(NamedTuple):
    """A range of bytes that has been seen, and its CRC."""

    start: int
    stop: int
    crc: int


class RunningCrc:
    """The CRC-32 of `size` bytes, built up from ranges that may overlap. Safe for threads."""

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
