"""Prints a leaf's values: all of them into a pipe, and at most a screenful on a terminal."""

import math
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from paramtree._cli.output import terminal_width
from paramtree._core.errors import UsageError
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import natural_order, quoted
from paramtree._core.units import plural
from paramtree._sources import open_checkpoint

_PIECE, _SCREENFUL, _CORNER = 1 << 20, 1000, (2, 6, 5)

Picks = Sequence[range]
"""The indices to print, on each axis of a leaf."""


def cat(path: str, index: str | None) -> None:
    """Prints the leaf at `path`, or the part that `index` selects, and reads nothing else."""
    with open_checkpoint(path) as checkpoint:
        if len(checkpoint) != 1:
            names = f": {quoted(natural_order(checkpoint))}" if checkpoint else ""
            cause = f"{checkpoint.origin.path} has {plural(len(checkpoint), 'leaf')}{names}"
            raise UsageError(cause, "Give one, as CKPT:LEAF")
        (leaf,) = checkpoint.values()
        picks, kept = _parse_index(index or "...", leaf.shape)
        if sys.stdout.isatty():
            _show(leaf, picks, kept)
        else:
            sys.stdout.writelines(_lines(leaf, picks, kept))


def _parse_index(text: str, shape: Shape) -> tuple[Picks, list[int]]:
    """Reads an index as NumPy would. Returns its picks, and the axes that no integer drops."""
    parts = [part.strip() for part in text.strip("[] ").removesuffix(",").split(",")]
    gap = parts.index("...") if "..." in parts else len(parts)
    del parts[gap : gap + 1]
    parts[gap:gap] = [":"] * (len(shape) - len(parts))
    picks = []
    try:
        for part, length in zip(parts, shape, strict=True):
            if ":" in part:
                ends = [int(end) if end else None for end in part.split(":")]
                picks.append(range(length)[slice(*ends)])
            else:
                at = range(length)[int(part)]
                picks.append(range(at, at + 1))
    except (ValueError, IndexError, TypeError):
        fix = "Give an integer within the axis, or a slice, for each axis: 0,:8 or ...,-1"
        raise UsageError(f"{quoted([text])} is no index into the shape {shape}", fix) from None
    return picks, [axis for axis, part in enumerate(parts) if ":" in part]


def _read(leaf: Leaf, picks: Picks) -> Array:
    """Reads values, in a dtype that NumPy can print."""
    index = (
        slice(x.start, x.stop if x.stop >= 0 else None, x.step) if x else slice(0) for x in picks
    )
    values = leaf.read(tuple(index))
    if values.dtype.type.__module__ == "numpy":
        return values
    return values.astype(np.float32 if dtypes.kind(leaf.dtype_name) == "float" else np.int8)


def _lines(leaf: Leaf, picks: Picks, kept: Sequence[int]) -> Iterator[str]:
    """Yields text with a line for each row of the last axis, or for each value of a vector."""
    shape = tuple(map(len, picks))
    columns = shape[kept[-1]] if len(kept) > 1 else 1
    most, done = max(1, _PIECE // math.prod(abs(x.step) for x in picks)), 0
    for tile in regions.tiles(regions.whole(shape), most):
        values = _read(leaf, [x[part] for x, part in zip(picks, tile, strict=True)])
        words = values.ravel().astype(str).tolist()
        yield "".join(
            word + (" " if at % columns else "\n") for at, word in enumerate(words, done + 1)
        )
        done += len(words)


def _show(leaf: Leaf, picks: Picks, kept: Sequence[int]) -> None:
    """Prints values as NumPy does, or only the first corner if they are many."""
    shape, shown = tuple(len(picks[axis]) for axis in kept), list(picks)
    if math.prod(shape) > _SCREENFUL:
        corner = [math.prod(_CORNER)]
        if len(kept) > 1:
            corner = [*[1] * len(kept), *_CORNER][-len(kept) :]
        for axis, length in zip(kept, corner, strict=True):
            shown[axis] = picks[axis][:length]
    values = _read(leaf, shown).reshape([len(shown[axis]) for axis in kept])
    print(np.array2string(values, terminal_width(), threshold=_SCREENFUL) if kept else values)
    if values.shape != shape:
        note = f"The first {values.shape} of {shape}. An INDEX picks; a pipe gets all."
        print(note, file=sys.stderr)
