"""Finds every layout that turns the shapes of a stored family into those of the model's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._rules.basic.layouts import REST, Layout, Side
from paramtree._suggest.families import Family, Part
from paramtree._suggest.stacks import Pairs, grid_of, stacked_numbers

SAME = Layout(((REST,),), ((REST,),))
TRANSPOSE = Layout((("o",), ("n",)), (("n",), ("o",)))
CONVOLUTION = Layout((("o",), ("n",), (REST,)), ((REST,), ("n",), ("o",)))
DECONVOLUTION = Layout((("n",), ("o",), (REST,)), ((REST,), ("n",), ("o",)))
"""From PyTorch's transposed convolution to Flax's default one. It also flips the window."""
SWAPPED = Layout((("n",), ("o",), (REST,)), (("o",), ("n",), (REST,)))
"""Between PyTorch's transposed convolution and Equinox's. It also flips the window."""
DEPTHWISE = Layout((("n", "o"), (), (REST,)), ((REST,), ("n",), ("o",)))
"""From PyTorch's depthwise convolution to Keras's, which has `o` outputs for each input."""

_KERNELS = ("kernel", "w", "depthwise_kernel")

_Layouts = Iterator[tuple[Layout, bool | None]]
"""Layouts, each with whether it transposes a matrix."""


class Fit(NamedTuple):
    """One way to rearrange a stored layer so that it has the shapes of the model's."""

    layouts: Mapping[str, Layout]
    """The layout of each leaf of a single layer, by role."""
    transposed: bool | None
    """Whether the main leaf is transposed, or None if it is no matrix."""
    stack_axis: int | None
    """The axis that holds the layers, if one side stacks them and the other does not."""
    inner_axis: int | None = None
    """The axis that holds each layer's own repeats, such as its experts, if those stack too."""

    @property
    def stack_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in (self.stack_axis, self.inner_axis) if axis is not None)


def crosses_frameworks(stored: Family, model: Family) -> bool:
    """Whether one side has PyTorch's (out, in) `weight` and the other an (in, out) `kernel`."""
    words = {stored.main_key, model.main_key}
    return "weight" in words and not words.isdisjoint(_KERNELS)


def is_respelled(stored: Family, model: Family) -> bool:
    """Whether one side has PyTorch's `.weight`, and the other Equinox's `/weight`."""
    suffixes = {side.parts["main"].suffix for side in (stored, model) if "main" in side.parts}
    return suffixes == {".weight", "/weight"}


def is_usually_transposed(stored: Family, model: Family) -> bool:
    """Whether just one side calls a matrix `weight`, as PyTorch does, and it is no embedding."""
    torch = [family.main_key == "weight" for family in (stored, model)]
    embeds = "embed" in stored.words | model.words
    return crosses_frameworks(stored, model) or (torch[0] != torch[1] and not embeds)


def shares_layout(stored: Family, model: Family) -> bool:
    """Whether both sides call their matrices by names that stand for one layout."""
    words = {stored.main_key, model.main_key}
    return len(words) == 1 or words <= {*_KERNELS} or "embed" in stored.words & model.words


def upsamples(stored: Family, model: Family) -> bool:
    """Whether a name says that a convolution may be a transposed one."""
    return not (stored.words | model.words).isdisjoint({"transposed", "up", "upsample"})


def flips(layout: Layout) -> bool:
    return layout == SWAPPED or DECONVOLUTION in (layout, Layout(layout.right, layout.left))


def find_fits(stored: Family, model: Family, pairs: Pairs) -> Iterator[Fit]:
    """Yields each fit that suits all `pairs` of a stored layer and one of the model's."""
    roles = [role for role in stored.parts if role in model.parts]
    both = {role: _shape_pairs(stored.parts[role], model.parts[role], pairs) for role in roles}
    for axes in _stack_axes(stacked_numbers(stored, model, pairs)) if roles else ():
        options = {}
        for role, shapes in both.items():
            layers = _unstacked(shapes, axes, len(stored.numbers) < len(model.numbers))
            each = [set(_batched_layouts(*pair, role, stored, model)) for pair in layers]
            options[role] = sorted(set.intersection(*each), key=_usual_first) if each else []
        # Without their main leaves, two layers share too little, unless that is all they have.
        if all(options.values()) and (
            "main" in roles or "main" not in {*stored.parts, *model.parts}
        ):
            main = "main" if "main" in roles else roles[0]
            first = {role: found[0][0] for role, found in options.items()}
            for layout, transposed in options[main]:
                yield Fit({**first, main: layout}, transposed, *(axes or [None]))


def _shape_pairs(ours: Part, theirs: Part, pairs: Pairs) -> set[tuple[Shape, Shape]]:
    return {(ours.shapes[i], theirs.shapes[j]) for i, j in pairs}


def _usual_first(option: tuple[Layout, bool | None]) -> tuple[int, str]:
    """A sort key. The axis of fused parts usually comes before that of heads."""
    return str(option[0]).rfind("t"), str(option)


def _stack_axes(numbers: Sequence[tuple[str, ...]]) -> list[dict[int, int]]:
    """Lists the ways to stack some layers, each as the length of one or two axes."""
    if len(numbers) == 1:
        return [{}]
    ways = [{0: len(numbers)}, {1: len(numbers)}]
    if len(grid := grid_of(numbers)) == 2:
        outer, inner = map(len, grid.values())
        ways += [{0: outer, 1: inner}, {1: outer, 0: inner}]
    return ways


def _unstacked(
    shapes: set[tuple[Shape, Shape]], axes: Mapping[int, int], stored_is_stack: bool
) -> set[tuple[Shape, Shape]]:
    """Takes the stack's axes out of its shapes. Empty if it has no such axes."""
    layers = set()
    for ours, theirs in shapes:
        stack = ours if stored_is_stack else theirs
        if any(stack[axis : axis + 1] != (length,) for axis, length in axes.items()):
            return set()
        layer = tuple(length for axis, length in enumerate(stack) if axis not in axes)
        layers.add((layer, theirs) if stored_is_stack else (ours, layer))
    return layers


def _batched_layouts(
    ours: Shape, theirs: Shape, role: str, stored: Family, model: Family
) -> _Layouts:
    """Yields a leaf's layouts, which may be those of each matrix along a shared first axis."""
    found = list(_layouts(ours, theirs, role, stored, model))
    batched = min(len(ours), len(theirs)) > (2 if role == "main" else 1) and ours[0] == theirs[0]
    if batched and (not found or "expert" in stored.words | model.words):
        found = [
            (x if x == SAME else Layout((("x",), *x.left), (("x",), *x.right)), transposed)
            for x, transposed in _layouts(ours[1:], theirs[1:], role, stored, model)
        ] or found
    yield from found


def _layouts(ours: Shape, theirs: Shape, role: str, stored: Family, model: Family) -> _Layouts:
    """Yields the layouts from one leaf's shape to another's."""
    crossing = role == "main" and crosses_frameworks(stored, model)
    if stored.fused and model.fused:
        return
    if stored.fused or (crossing and model.main_key == "weight" and not model.fused):
        for layout, transposed in _layouts(theirs, ours, role, model, stored):
            yield Layout(layout.right, layout.left), transposed
    elif model.fused:
        yield from _fused_layouts(ours, theirs, role, stored, model)
    else:
        yield from _plain_layouts(ours, theirs, role, crossing=crossing, name_axes=False)
        if role == "main" and len(ours) == len(theirs) > 2:
            yield from ((x, None) for x in _rare_convolutions(ours, theirs, stored, model))


def _rare_convolutions(
    ours: Shape, theirs: Shape, stored: Family, model: Family
) -> Iterator[Layout]:
    """Yields the layouts of transposed and depthwise convolutions, if a word suggests them.

    Without such a word, a decoder's kernel would fit its mirror image in the encoder.
    """
    first, second, *window = ours
    crossing = crosses_frameworks(stored, model)
    if upsamples(stored, model):
        if crossing and (*window, first, second) == theirs:
            yield DECONVOLUTION
        if is_respelled(stored, model) and (second, first, *window) == theirs:
            yield SWAPPED
    if "depthwise" in stored.words | model.words:
        inputs, outputs = theirs[-2:]
        if crossing and ours == (inputs * outputs, 1, *theirs[:-2]) and inputs > 1:
            yield DEPTHWISE
        if not crossing and theirs == (*ours[:-2], 1, ours[-2] * ours[-1]) and 1 not in ours[-2:]:
            yield Layout(DEPTHWISE.right, ((REST,), (), ("n", "o")))


def _fused_layouts(ours: Shape, theirs: Shape, role: str, whole: Family, parts: Family) -> _Layouts:
    """Yields the layouts from an array to its equal parts, which lie along the axis `t`."""
    count, crossing = len(parts.fused), role == "main" and crosses_frameworks(whole, parts)
    own_axis = []
    for axis in (at for at, length in enumerate(ours[:-1]) if length == count):
        part = ours[:axis] + ours[axis + 1 :]
        for x, transposed in _plain_layouts(part, theirs, role, crossing=False, name_axes=True):
            own_axis.append((Layout((*x.left[:axis], ("t",), *x.left[axis:]), x.right), transposed))
    yield from own_axis
    for axis in {0, len(ours) - 1} if ours and not own_axis else ():
        if ours[axis] % count == 0:
            part = (*ours[:axis], ours[axis] // count, *ours[axis + 1 :])
            found = _plain_layouts(part, theirs, role, crossing=crossing, name_axes=True)
            for layout, transposed in found:
                # The fused axis is the output: first in PyTorch's layout, else last.
                if len(ours) == 1 or (axis == 0) == (
                    bool(transposed) != (parts.main_key == "weight")
                ):
                    yield _fuse(layout, axis, interleaved="interleaved" in whole.words), transposed


def _plain_layouts(
    ours: Shape, theirs: Shape, role: str, *, crossing: bool, name_axes: bool
) -> _Layouts:
    """Yields the layouts for an array that is not fused. `name_axes` gives `n o` for `...`."""
    if crossing and len(ours) == len(theirs) > 2:
        if (*ours[2:], ours[1], ours[0]) == theirs:
            yield CONVOLUTION, None
        return
    if role == "main" and len(theirs) == 2 < len(ours):
        for back, transposed in _plain_layouts(theirs, ours, role, crossing=False, name_axes=True):
            yield Layout(back.right, back.left), transposed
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
    if len(b) == 3 and a == [b[1], b[0] * b[2]]:  # A matrix for each head.
        left, right = [("n",), ("h", "d")], [("h",), ("n",), ("d",)]
        return Layout(_with_ones(ours, left), _with_ones(theirs, right))
    return None


def _with_ones(shape: Shape, groups: Sequence[tuple[str, ...]]) -> Side:
    """One side of a layout: `1` for each axis of length 1, and `groups` for the others."""
    rest = iter(groups)
    return tuple(() if length == 1 else next(rest) for length in shape)


def _fuse(layout: Layout, axis: int, *, interleaved: bool) -> Layout:
    """Adds `t`, for the parts, to a stored axis: first, or after the heads."""
    left = list(layout.left)
    at = int(interleaved and len(left[axis]) == 2)
    left[axis] = (*left[axis][:at], "t", *left[axis][at:])
    return Layout(tuple(left), layout.right)
