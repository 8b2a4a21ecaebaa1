"""Finds the steps at which a module moved far more than it usually does."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_NEIGHBOURS = 5
_JUMP, _JUMP_AT_START = 5, 10
_LARGE = 0.1


class _Move(NamedTuple):
    at: int
    updates: int
    relative: float
    distance: float


def spike_positions(
    steps: Sequence[int], norm: Sequence[float | None], movement: Sequence[float | None]
) -> Iterator[int]:
    """Yields the positions in `steps` at which a module's movement is a spike.

    It goes mainly by distance, since the relative movement of what starts near zero is huge at
    first. A move must dwarf those before it. Unless it is large, it must also exceed those after
    it, or else the end of a warm-up would count. The first move has only later ones to go by.
    """
    moves = [
        _Move(at, steps[at] - steps[at - 1], relative, relative * size)
        for at, (size, relative) in enumerate(zip(norm, movement[1:], strict=False), 1)
        if size and relative and math.isfinite(relative * size)
    ]
    for index, move in enumerate(moves):
        before = moves[max(0, index - _NEIGHBOURS) : index]
        after = moves[index + 1 : index + 1 + _NEIGHBOURS]
        if before:
            sudden = (
                move.distance >= _JUMP * statistics.median(_distances(before, move))
                and move.relative >= 2 * statistics.median(other.relative for other in before)
                and (
                    move.relative >= _LARGE
                    or move.distance >= 2 * min(_distances(after, move), default=0)
                )
            )
        else:
            sudden = move.distance >= _JUMP_AT_START * max(
                _distances(after, move), default=math.inf
            )
        if sudden:
            yield move.at


def _distances(others: Sequence[_Move], move: _Move) -> list[float]:
    """Says how far other moves could have gone in as many updates as `move` took."""
    return [other.distance * max(1, move.updates / other.updates) for other in others]
