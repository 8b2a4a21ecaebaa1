"""Says which heads, positions or channels of a wrong array differ."""

import numpy as np

from paramtree._running.arrays import unmasked_if_real
from paramtree._verify.causes.case import Case
from paramtree._verify.report import ranges

_MOST_RUNS = 4
_ROUNDING = 1e-5
"""An element is wrong if it is off by more than this share of the largest."""


def where(case: Case) -> str | None:
    """Says which indices of which axes hold all of a node's error. None if it is everywhere."""
    own, expected = unmasked_if_real(case.array), unmasked_if_real(case.expected)
    with np.errstate(all="ignore"):
        gaps = case.match.zeroed(np.nan_to_num(np.abs(own - expected), nan=np.inf))
    finite = np.abs(expected[np.isfinite(expected)])
    wrong = gaps > min(_ROUNDING * finite.max(initial=0), gaps.max() / 100)
    words, window = [], case.window
    for axis, length in enumerate(wrong.shape):
        hit = np.flatnonzero(wrong.any(tuple(it for it in range(wrong.ndim) if it != axis)))
        if not hit.size:
            break
        runs = 1 + np.count_nonzero(np.diff(hit) > 1)
        name = _axis_name(case, axis)
        if len(hit) < length and runs <= _MOST_RUNS:
            words.append(f"{name} {ranges(hit)} of {length} (axis {axis})")
        elif len(hit) <= length / 2:
            words.append(f"{len(hit)} of the {length} {name} (axis {axis})")
    if window:
        listed = ranges(range(window.start, window.stop))
        words.append(f"the reference's indices {listed} of {window.length}")
    return "; ".join(words) or None


def _axis_name(case: Case, axis: int) -> str:
    """What an axis counts, where the shapes leave no doubt of it."""
    shape, inputs = case.node.shape, case.pairing.program.inputs.values()
    lengths = {it.shape[1] for it in inputs if len(it.shape) in (2, 3) and not it.is_float}
    lengths = lengths or {it.shape[1] for it in inputs if len(it.shape) == 3}
    sequences = [at for at, length in enumerate(shape) if at and length in lengths]
    name = "indices"
    if case.node.phase == "forward" and sequences and len(shape) > 2:
        if axis in sequences:
            name = "positions"
        elif axis == len(shape) - 1:
            name = "channels"
        elif axis and len(shape) == 4:
            name = "heads"
    return name
