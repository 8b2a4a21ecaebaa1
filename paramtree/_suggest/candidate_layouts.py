"""Finds every layout that turns the shapes of a stored family into those of the model's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.regions import Shape
from paramtree._rules.layouts import REST, Layout, Side
from paramtree._suggest.families import Family

SAME = Layout(((REST,),), ((REST,),))
TRANSPOSE = Layout((("o",), ("n",)), (("n",), ("o",)))
CONVOLUTION = Layout((("o",), ("n",), (REST,)), ((REST,), ("n",), ("o",)))

_KERNELS = ("kernel", "w")


class Fit(NamedTuple):
    """One way to rearrange a stored layer so that it has the shapes of the model's."""

    layouts: Mapping[str, Layout]
    """The layout of each leaf of a single layer, by role."""
    transposed: bool | None
    """Whether the main leaf is transposed, or None if it is no matrix."""
    stack_axis: int | None
    """The axis that holds the layers, if one side stacks them and the other does not."""


def crosses_frameworks(stored: Family, model: Family) -> bool:
    """Whether one side has PyTorch's (out, in) `weight` and the other an (in, out) `kernel`."""
    words = {stored.main_key, model.main_key}
    return "weight" in words and not words.isdisjoint(_KERNELS)


def shares_layout(stored: Family, model: Family) -> bool:
    """Whether both sides call their matrices by names that stand for one layout."""
    words = {stored.main_key, model.main_key}
    return len(words) == 1 or words <= {*_KERNELS} or "embed" in stored.words & model.words


def find_fits(stored: Family, model: Family, pairs: Sequence[tuple[int, int]]) -> Iterator[Fit]:
    """Yields each fit that suits all `pairs` of a stored layer and one of the model's."""
    stacks = len(pairs) > min(len(stored.numbers), len(model.numbers))
    roles = [role for role in stored.parts if role in model.parts]
    for axis in (0, 1) if stacks else (None,):
        options = {}
        for role in roles:
            ours, theirs = stored.parts[role].shapes, model.parts[role].shapes
            shapes = {(ours[i], theirs[j]) for i, j in pairs}
            if axis is not None:
                shapes = _unstacked(shapes, axis, len(pairs), stored_is_stack=len(ours) == 1)
            each = [set(_layouts(*pair, role, stored, model)) for pair in shapes]
            options[role] = sorted(set.intersection(*each), key=str) if each else []
        main = roles[0] if len(roles) == 1 else "main"
        if main in options and all(options.values()):
            first = {role: found[0][0] for role, found in options.items()}
            for layout, transposed in options[main]:
                yield Fit({**first, main: layout}, transposed, axis)


def _unstacked(
    shapes: set[tuple[Shape, Shape]], axis: int, count: int, *, stored_is_stack: bool
) -> set[tuple[Shape, Shape]]:
    """Takes the axis of `count` layers out of the stack's shape. Empty if it has no such axis."""
    (ours, theirs), *others = shapes
    stack = ours if stored_is_stack else theirs
    if others or stack[axis : axis + 1] != (count,):
        return set()
    layer = stack[:axis] + stack[axis + 1 :]
    return {(layer, theirs) if stored_is_stack else (ours, layer)}


def _layouts(
    ours: Shape, theirs: Shape, role: str, stored: Family, model: Family
) -> Iterator[tuple[Layout, bool | None]]:
    """Yields the layouts from one leaf's shape to another's, each with whether it transposes."""
    crossing = role == "main" and crosses_frameworks(stored, model)
    if stored.fused or (crossing and model.main_key == "weight" and not model.fused):
        for layout, transposed in _layouts(theirs, ours, role, model, stored):
            yield Layout(layout.right, layout.left), transposed
    elif model.fused:
        interleaved, torch = "interleaved" in stored.words, model.main_key == "weight"
        for axis in {0, len(ours) - 1} if ours else ():
            if ours[axis] % len(model.fused) == 0:
                third = (*ours[:axis], ours[axis] // len(model.fused), *ours[axis + 1 :])
                found = _unfused_layouts(third, theirs, role, crossing=crossing, name_axes=True)
                for layout, transposed in found:
                    # The fused axis is the output: first in PyTorch's layout, else last.
                    if len(ours) == 1 or (axis == 0) == (bool(transposed) != torch):
                        yield _fuse(layout, axis, interleaved=interleaved), transposed
    else:
        yield from _unfused_layouts(ours, theirs, role, crossing=crossing, name_axes=False)


def _unfused_layouts(
    ours: Shape, theirs: Shape, role: str, *, crossing: bool, name_axes: bool
) -> Iterator[tuple[Layout, bool | None]]:
    """Yields the layouts for an array that is not fused. `name_axes` gives `n o` for `...`."""
    if crossing and len(ours) == len(theirs) > 2:
        if (*ours[2:], ours[1], ours[0]) == theirs:
            yield CONVOLUTION, None
        return
    is_matrix = role == "main" and len(ours) == 2
    if is_matrix and (layout := _regroup(ours[::-1], theirs)):
        yield Layout(layout.left[::-1], layout.right), True
    layout = SAME if ours == theirs and not name_axes else _regroup(ours, theirs)
    # A norm's scale must not pass for a matrix with as many elements.
    if layout and (role != "main" or _is_vector(ours) == _is_vector(theirs)):
        yield layout, False if is_matrix else None


def _is_vector(shape: Shape) -> bool:
    return math.prod(shape) == max(shape, default=1)


def _regroup(ours: Shape, theirs: Shape) -> Layout | None:
    """The layout that adds or drops axes of length 1, or splits or merges one axis of heads."""
    a, b = ([n for n in shape if n != 1] for shape in (ours, theirs))
    if len(a) > len(b):
        back = _regroup(theirs, ours)
        return back and Layout(back.right, back.left)
    letters = [(x,) for x in {1: "o", 2: "no"}.get(len(a), "abcefglm"[: len(a)])]
    if a == b and len(letters) == len(a):
        return Layout(_with_ones(ours, letters), _with_ones(theirs, letters))
    for at in range(len(a)) if len(b) == len(a) + 1 <= 3 else ():
        if [*b[:at], b[at] * b[at + 1], *b[at + 2 :]] == a:
            left = [*letters[:at], ("h", "d"), *letters[at + 1 :]]
            right = [*letters[:at], ("h",), ("d",), *letters[at + 1 :]]
            return Layout(_with_ones(ours, left), _with_ones(theirs, right))
    return None


def _with_ones(shape: Shape, groups: Sequence[tuple[str, ...]]) -> Side:
    """One side of a layout: `1` for each axis of length 1, and `groups` for the others."""
    rest = iter(groups)
    return tuple(() if length == 1 else next(rest) for length in shape)


def _fuse(layout: Layout, axis: int, *, interleaved: bool) -> Layout:
    """Adds `t`, for query, key and value, to a stored axis: first, or after the heads."""
    left = list(layout.left)
    at = int(interleaved and len(left[axis]) == 2)
    left[axis] = (*left[axis][:at], "t", *left[axis][at:])
    return Layout(tuple(left), layout.right)
