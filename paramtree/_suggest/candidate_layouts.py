"""The ways in which one family's shapes can become another's."""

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
    layouts: Mapping[str, Layout]
    """By role, for one layer."""
    turned: bool | None
    """Whether a matrix is transposed. None for any other array."""
    axis: int | None
    """Where one side stacks the layers that the other keeps apart."""


def crosses_frameworks(stored: Family, model: Family) -> bool:
    """Whether one side has PyTorch's (out, in) `weight` and the other an (in, out) `kernel`."""
    words = {stored.word, model.word}
    return "weight" in words and not words.isdisjoint(_KERNELS)


def shares_layout(stored: Family, model: Family) -> bool:
    """Whether both sides call their matrices by names that stand for one layout."""
    words = {stored.word, model.word}
    return len(words) == 1 or words <= {*_KERNELS} or "embed" in stored.words & model.words


def fits(stored: Family, model: Family, pairs: Sequence[tuple[int, int]]) -> Iterator[Fit]:
    """`pairs` says which stored layer goes to which of the model's."""
    stacks = len(pairs) > min(len(stored.numbers), len(model.numbers))
    roles = [role for role in stored.parts if role in model.parts]
    for axis in (0, 1) if stacks else (None,):
        options = []
        for role in roles:
            ours, theirs = stored.parts[role].shapes, model.parts[role].shapes
            shapes = {(ours[i], theirs[j]) for i, j in pairs}
            if axis is not None:
                shapes = _unstacked(shapes, axis, len(pairs), len(ours) == 1)
            each = [set(_layouts(*pair, role, stored, model)) for pair in shapes]
            options.append(sorted(set.intersection(*each), key=str) if each else [])
        if roles and all(options):
            for at, choices in enumerate(options):
                for layout, turned in choices if roles[at] == "main" or len(roles) == 1 else ():
                    layouts = {
                        role: found[0][0] for role, found in zip(roles, options, strict=True)
                    }
                    yield Fit({**layouts, roles[at]: layout}, turned, axis)


def _unstacked(
    shapes: set[tuple[Shape, Shape]], axis: int, count: int, stored_is_stack: bool
) -> set[tuple[Shape, Shape]]:
    (ours, theirs), *others = shapes
    stack = ours if stored_is_stack else theirs
    if others or stack[axis : axis + 1] != (count,):
        return set()
    layer = stack[:axis] + stack[axis + 1 :]
    return {(layer, theirs) if stored_is_stack else (ours, layer)}


def _layouts(
    ours: Shape, theirs: Shape, role: str, stored: Family, model: Family
) -> Iterator[tuple[Layout, bool | None]]:
    crossing = role == "main" and crosses_frameworks(stored, model)
    if stored.fused or (crossing and model.word == "weight" and not model.fused):
        for layout, turned in _layouts(theirs, ours, role, model, stored):
            yield Layout(layout.right, layout.left), turned
    elif model.fused:
        for axis in {0, len(ours) - 1} if ours else ():
            if ours[axis] % len(model.fused) == 0:
                third = (*ours[:axis], ours[axis] // len(model.fused), *ours[axis + 1 :])
                for layout, turned in _plain(third, theirs, role, crossing, spelt=True):
                    # The fused axis is the output: first if the matrix is turned, else last.
                    if len(ours) == 1 or (axis == 0) == (bool(turned) != (model.word == "weight")):
                        yield _fuse(layout, axis, "interleaved" in stored.words), turned
    else:
        yield from _plain(ours, theirs, role, crossing, spelt=False)


def _plain(
    ours: Shape, theirs: Shape, role: str, crossing: bool, spelt: bool
) -> Iterator[tuple[Layout, bool | None]]:
    if crossing and len(ours) == len(theirs) > 2:
        if (*ours[2:], ours[1], ours[0]) == theirs:
            yield CONVOLUTION, None
        return
    is_matrix = role == "main" and len(ours) == 2
    if is_matrix and (layout := _regroup(ours[::-1], theirs)):
        yield Layout(layout.left[::-1], layout.right), True
    if ours == theirs and not spelt:
        yield SAME, False if is_matrix else None
    elif (layout := _regroup(ours, theirs)) and (role != "main" or _is_vector(ours, theirs)):
        yield layout, False if is_matrix else None


def _is_vector(ours: Shape, theirs: Shape) -> bool:
    """Whether both are vectors or neither is: a norm's scale is no matrix."""
    return (math.prod(ours) == max(ours, default=1)) == (
        math.prod(theirs) == max(theirs, default=1)
    )


def _regroup(ours: Shape, theirs: Shape) -> Layout | None:
    """The layout that adds or drops axes of length 1, or splits or merges one axis of heads."""
    a, b = ([n for n in shape if n != 1] for shape in (ours, theirs))
    if len(a) > len(b):
        back = _regroup(theirs, ours)
        return back and Layout(back.right, back.left)
    letters = [
        (x,) for x in ("no" if len(a) == 2 else "o" if len(a) == 1 else "abcefglm"[: len(a)])
    ]
    if a == b and len(letters) == len(a):
        return Layout(_with_ones(ours, letters), _with_ones(theirs, letters))
    for at in range(len(a)) if len(b) == len(a) + 1 <= 3 else ():
        if [*b[:at], b[at] * b[at + 1], *b[at + 2 :]] == a:
            left = [*letters[:at], ("h", "d"), *letters[at + 1 :]]
            right = [*letters[:at], ("h",), ("d",), *letters[at + 1 :]]
            return Layout(_with_ones(ours, left), _with_ones(theirs, right))
    return None


def _with_ones(shape: Shape, groups: Sequence[tuple[str, ...]]) -> Side:
    rest = iter(groups)
    return tuple(() if length == 1 else next(rest) for length in shape)


def _fuse(layout: Layout, axis: int, interleaved: bool) -> Layout:
    left = list(layout.left)
    at = int(interleaved and len(left[axis]) == 2)
    left[axis] = (*left[axis][:at], "t", *left[axis][at:])
    return Layout(tuple(left), layout.right)
