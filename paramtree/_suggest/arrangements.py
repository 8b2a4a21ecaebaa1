"""Finds the ways to rearrange one stored layer's leaf so that it has the shape of the model's.

A `Way` names a kind of layout, whatever the lengths, so that all layers of a family can share one.
Only layouts that frameworks use are tried, since almost any two shapes of one size have some other.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from paramtree._core.leaves.layouts import Layout
from paramtree._core.leaves.regions import Shape, replaced
from paramtree._suggest.families import Family

_KERNELS = frozenset({"kernel", "w", "depthwise_kernel"})


class Way(NamedTuple):
    """A kind of layout."""

    kind: Literal["plain", "heads", "convolution", "deconvolution", "depthwise"]
    """With `heads`, an axis is split or merged. A `deconvolution` has its window flipped."""
    transposed: bool | None = None
    """None if the leaf is no matrix."""
    batched: bool = False
    """Whether it applies to each entry of a first axis that both sides have, as to each expert."""
    fused_axis: int | None = None
    """The axis of a fused leaf that holds its parts."""
    stacks: bool = False
    """Whether that axis holds nothing else."""


class Arrangement(NamedTuple):
    """A way, worked out for the lengths of one layer."""

    layouts: Sequence[Layout]
    """For each leaf that it makes. There are several if a fused one is cut."""
    axis: int | None = None
    """The stored axis to cut or to join along."""
    lengths: Sequence[int] = ()
    groups: int = 1


def crosses_frameworks(a: Family, b: Family) -> bool:
    """Whether one side has PyTorch's (out, in) `weight` and the other an (in, out) `kernel`."""
    keys = {a.main_key, b.main_key}
    return "weight" in keys and not keys.isdisjoint(_KERNELS)


def is_respelled(a: Family, b: Family) -> bool:
    """Whether one side has PyTorch's `.weight`, and the other Equinox's `/weight`."""
    suffixes = {side.parts["main"].suffix for side in (a, b) if "main" in side.parts}
    return suffixes == {".weight", "/weight"}


def shares_layout(a: Family, b: Family) -> bool:
    """Whether both sides call their matrices by names that stand for one layout."""
    keys = {a.main_key, b.main_key}
    return len(keys) == 1 or keys <= _KERNELS or "embed" in a.words & b.words


def upsamples(a: Family, b: Family) -> bool:
    """Whether a name says that a convolution may be a transposed one."""
    return not (a.words | b.words).isdisjoint({"transposed", "up", "upsample"})


def find_arrangements(
    ours: Sequence[Shape], theirs: Sequence[Shape], role: str, stored: Family, model: Family
) -> dict[Way, Arrangement]:
    """Finds the ways from a stored leaf to the model's. A fused side has a shape for each part."""
    if model.fused:
        return dict(_cuts(ours[0], theirs, role, stored, model))
    if not stored.fused:
        found = _layouts(ours[0], theirs[0], role, stored, model)
        return {way: Arrangement([layout]) for way, layout in found.items()}
    joins, whole = {}, theirs[0]
    for way, cut in _cuts(whole, ours, role, model, stored):
        assert cut.axis is not None
        if way.stacks:
            piece = whole[: cut.axis] + whole[cut.axis + 1 :]
            joins[way] = Arrangement([cut.layouts[0].inverse(piece)])
            continue
        # Heads on an axis of their own, before the parts, interleave those.
        by_head = way.kind == "heads" and len(whole) > len(ours[0]) and cut.axis == len(whole) - 1
        groups = whole[-2] if by_head else cut.groups
        join = _join(whole, ours, way, role, model, stored)
        if join:
            joins[way] = join._replace(groups=groups)
    return joins


def _cuts(
    whole: Shape, parts: Sequence[Shape], role: str, one: Family, many: Family
) -> list[tuple[Way, Arrangement]]:
    """Lists the ways to cut a fused leaf into parts of these shapes, the likeliest first."""
    sizes, found = [math.prod(part) for part in parts], []
    for axis in reversed(range(len(whole))):
        lengths = [whole[axis] * size // (sum(sizes) or 1) for size in sizes]
        stacks = whole[axis] == len(parts) and axis < len(whole) - 1
        pieces = [(*whole[:axis], *([] if stacks else [n]), *whole[axis + 1 :]) for n in lengths]
        each = [_layouts(*pair, role, one, many) for pair in zip(pieces, parts, strict=True)]
        for way in each[0]:
            if sum(lengths) == whole[axis] and all(way in options for options in each):
                splits_heads = way.kind == "heads" and len(whole) < len(parts[0])
                groups = 1
                if splits_heads and "interleaved" in one.words:
                    groups = math.gcd(*(part[-2] for part in parts))
                cut = Arrangement([options[way] for options in each], axis, lengths, groups)
                found.append((way._replace(fused_axis=axis, stacks=stacks), cut))

    def cuts_outputs(way: Way) -> bool:
        """Outputs come first in PyTorch's layout, and else after the inputs."""
        turned = bool(way.transposed) or way.kind == "convolution"
        return (way.fused_axis == int(way.batched)) == (turned != (many.main_key == "weight"))

    stacked = [(way, cut) for way, cut in reversed(found) if way.stacks]
    return stacked or [(way, cut) for way, cut in found if cuts_outputs(way)] or found


def _join(
    whole: Shape, parts: Sequence[Shape], way: Way, role: str, one: Family, many: Family
) -> Arrangement | None:
    """Finds the first axis along which the joined parts make the whole in this way."""
    way = way._replace(fused_axis=None)
    for axis in range(len(parts[0])):
        joined = replaced(parts[0], axis, sum(part[axis] for part in parts))
        agree = len({replaced(part, axis, 0) for part in parts}) == 1
        layout = _layouts(whole, joined, role, one, many).get(way)
        if agree and layout:
            return Arrangement([layout.inverse(whole)], axis)
    return None


def _layouts(ours: Shape, theirs: Shape, role: str, a: Family, b: Family) -> dict[Way, Layout]:
    """Finds the layouts between two leaves, or between the entries of their shared first axis."""
    if 0 in (*ours, *theirs) and ours != theirs:  # Every layout would seem to fit an empty leaf.
        return {}
    found = dict(_unbatched(ours, theirs, role, a, b))
    has_batch = min(len(ours), len(theirs)) > (2 if role == "main" else 1) and ours[0] == theirs[0]
    if not has_batch or (found and "expert" not in a.words | b.words):
        return found
    batched = {}
    for way, (split, order, _) in _unbatched(ours[1:], theirs[1:], role, a, b):
        order = (0, *(axis + 1 for axis in order))
        batched[way._replace(batched=True)] = Layout((ours[0], *split), order, theirs)
    return batched or found


def _unbatched(
    ours: Shape, theirs: Shape, role: str, a: Family, b: Family
) -> Iterator[tuple[Way, Layout]]:
    is_main, is_convolution = role == "main", len(ours) == len(theirs) > 2
    crossing = is_main and crosses_frameworks(a, b)
    backwards = crossing and b.main_key == "weight" if is_convolution else len(theirs) < len(ours)
    if backwards:
        for way, layout in _unbatched(theirs, ours, role, b, a):
            yield way, layout.inverse(theirs)
        return
    if is_main and is_convolution:
        yield from _convolutions(ours, theirs, a, b)
    # A norm's scale must not pass for a matrix with as many elements.
    is_alike = not is_main or _is_vector(ours) == _is_vector(theirs)
    if is_alike and not (crossing and is_convolution):
        yield from plain_layouts(ours, theirs, is_matrix=is_main and len(ours) == 2)


def _convolutions(ours: Shape, theirs: Shape, a: Family, b: Family) -> Iterator[tuple[Way, Layout]]:
    """Yields the layouts of kernels, from PyTorch's (out, in, *window) if one side has that.

    Rarer ones need a word that suggests them, or a decoder's kernel would fit its encoder's.
    """
    window, crossing = range(2, len(ours)), crosses_frameworks(a, b)
    found = [(Way("convolution"), Layout.of_axes(ours, (*window, 1, 0)))] if crossing else []
    if upsamples(a, b) and (crossing or is_respelled(a, b)):
        # PyTorch keeps a transposed kernel as (in, out, *window). Flax and Equinox do not.
        order = (*window, 0, 1) if crossing else (1, 0, *window)
        found.append((Way("deconvolution"), Layout.of_axes(ours, order)))
    yield from ((way, layout) for way, layout in found if layout.shape == theirs)
    if "depthwise" in a.words | b.words:
        # Keras keeps the outputs of each input on an axis of their own.
        inputs, outputs = theirs[-2:]
        if crossing and ours == (inputs * outputs, 1, *theirs[:-2]) and inputs > 1:
            yield Way("depthwise"), Layout(ours, (*window, 1, 0), theirs)
        if not crossing and theirs == (*ours[:-2], 1, ours[-2] * ours[-1]) and 1 not in ours[-2:]:
            yield Way("depthwise"), Layout.reshaping(theirs)


def plain_layouts(ours: Shape, theirs: Shape, *, is_matrix: bool) -> Iterator[tuple[Way, Layout]]:
    """Yields the layouts that change axes of length 1, split off heads, or transpose a matrix."""
    after = [length for length in theirs if length != 1]
    choices = (False, True) if is_matrix else (None,)
    for transposed in choices:
        order = (1, 0) if transposed else tuple(range(len(ours)))
        before = [ours[axis] for axis in order if ours[axis] != 1]
        if before == after:
            yield Way("plain", transposed), Layout(ours, order, theirs)
        elif _splits_one_axis(before, after):
            yield Way("heads", transposed), Layout(ours, order, theirs)
        elif len(after) == 3 and before == [after[1], after[0] * after[2]]:
            h, n, d = after  # A matrix for each head.
            split, order = ((h, d, n), (0, 2, 1)) if transposed else ((n, h, d), (1, 0, 2))
            yield Way("heads", transposed), Layout(split, order, theirs)


def _splits_one_axis(before: Sequence[int], after: Sequence[int]) -> bool:
    """Whether a vector or a matrix becomes the other shape by one axis becoming two."""
    if len(after) < len(before):
        before, after = after, before
    pairs = enumerate(itertools.pairwise(after))
    merged = [[*after[:at], x * y, *after[at + 2 :]] for at, (x, y) in pairs]
    return len(after) <= 3 and list(before) in merged


def _is_vector(shape: Shape) -> bool:
    return math.prod(shape) == max(shape, default=1)
