"""Lays out a reference's cache as a port has it, and finds a port that mixes its own up."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout
from paramtree._core.names.names import quoted
from paramtree._running.arrays import relative_error, unmasked
from paramtree._running.matching import Match, matches
from paramtree._running.program import REARRANGING, WRITING, Node, Program
from paramtree._running.run import Run, Value
from paramtree._verify.output import Output, to_paste

CACHE = re.compile(r"past_key_values|cache|layers/\d+/(keys|values|_sliding_window_tensor)$")
"""No convention fixes the layout of a cache, or how much room it has left."""
_ROLE = re.compile(
    r"\b(?:cached?_|past_)?(?:(k|keys?)|v|values?)(?:_cache|_states)?(?:/\d+)*(?:/value)?$"
)
_JOINS = ("cat", "concatenate")


def are_opposites(name: str, other: str) -> bool:
    """Whether one name says that it is for attention's keys, and the other for its values."""
    roles = [_ROLE.search(it) for it in (name, other)]
    return len({bool(it[1]) for it in roles if it}) == 2


def with_room(array: Array, value: Value, run: Run) -> Match | None:
    """A cache of the reference, with the zeros that the port's has after its last position.

    The port's may also have the positions that the reference has dropped from its sliding window.
    Each axis is tried as that of the positions. So for a window of 3 after 5 tokens, a cache with
    room for 8 must have tokens 0 to 4, which the pieces from `_before_sliding` cover, and 3 zeros.
    """
    for pieces in ([(0, value)], _before_sliding(value, run)):
        for axis, length in enumerate(array.shape):
            size = array.size // length
            ends = [at for start, it in pieces for at in (start, start + it.size)]
            are_whole_positions = not any(at % size for at in ends)
            if not (are_whole_positions and max(ends) == ends[-1] <= array.size):
                continue
            own = np.moveaxis(array, axis, 0)
            if own[ends[-1] // size :].any():
                continue
            expected = np.zeros_like(array)
            for start, piece in pieces:
                at = (*[slice(None)] * axis, slice(start // size, (start + piece.size) // size))
                (found,) = matches(unmasked(array[at]), [piece])
                expected[at] = found.array()
            whole, layout = value.with_array(expected), Layout.reshaping(array.shape)
            distance = relative_error(unmasked(array), unmasked(expected))
            return found._replace(value=whole, layout=layout, distance=distance)
    return None


def _before_sliding(value: Value, run: Run) -> list[tuple[int, Value]]:
    """The values that a window was cut from, and then itself.

    Each comes with the number of elements that had been dropped before it.
    """
    cuts, last = [], value
    while last.parents and (last is value or last.op in ("slice", *_JOINS)):
        earlier = run.values[min(last.parents)]
        if last.op == "slice" and earlier.size > last.size:
            cuts.append((earlier, earlier.size - last.size))
        last = earlier
    pieces, start = [], 0
    for whole, dropped in reversed(cuts):
        pieces.append((start, whole))
        start += dropped
    return [*pieces, (start, value)]


def misplaced(program: Program, outputs: Iterable[Output]) -> Iterator[str]:
    """Says so, if the port returns the parts of a cache in another order than it takes them."""
    inputs = {node: name for name, node in program.inputs.items()}
    sources = {}
    for output in outputs:
        found = [inputs[it] for it in _written_into(output.node) if it in inputs]
        if len(found) == 1:
            sources[output.name] = found[0]
    new, old = _within(list(sources)), _within(list(sources.values()))
    moved = [name for name, a, b in zip(sources, new, old, strict=True) if a != b]
    if moved and sorted(new) == sorted(old):
        yield (
            f"The port returns the new version of its input {quoted([sources[moved[0]]])} as "
            f"{quoted(moved[:1])}, in the place of another. Return the cache in the order in "
            f"which it is taken, or pass {to_paste(moved)}."
        )


def _written_into(node: Node | None) -> set[Node]:
    """The arrays that a node may be a new version of, by a write, a join or a masked choice."""
    found, seen, pending = set(), set(), [node] if node else []
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.op == "select_n":
            pending += node.inputs[1:]
        elif node.op in (*REARRANGING, *WRITING, *_JOINS):
            pending.append(node.inputs[0])
        else:
            found.add(node)
    return found


def _within(names: Sequence[str]) -> list[str]:
    """Names without the keys that they all start with."""
    paths = [name.split("/") for name in names]
    shared = len(os.path.commonprefix(paths))  # noqa: RUF071 (of lists of keys)
    return ["/".join(keys[shared:]) for keys in paths]
