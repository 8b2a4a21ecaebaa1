"""Chooses among the layouts that fit a match, and notes when that is only a guess."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from paramtree._core.regions import Shape
from paramtree._suggest.candidate_layouts import Fit, crosses_frameworks, shares_layout
from paramtree._suggest.doubts import Reason
from paramtree._suggest.matcher import Candidate
from paramtree._suggest.matches import Match

_ATTENTION = frozenset({"attn", "query", "key", "value", "out"})


def choose_layouts(matches: Sequence[Candidate]) -> None:
    """Settles the stack axis and the transpose of each match, and marks what stays in doubt."""
    _vote(matches, lambda fit: fit.stack_axis, Reason.STACK_AXIS)
    crossing = [m for m in matches if crosses_frameworks(m.stored, m.model)]
    others = [m for m in matches if not crosses_frameworks(m.stored, m.model)]
    if not any(all(fit.transposed for fit in match.fits) for match in others):
        for match in others:
            if shares_layout(match.stored, match.model):
                match.narrow([fit for fit in match.fits if not fit.transposed])
    for group in (crossing, others):
        _vote(group, lambda fit: fit.transposed, Reason.SQUARE)
    for match in others:
        if match.fit.transposed:
            match.doubt = match.doubt or Reason.UNEXPECTED_TRANSPOSE
    for match in matches:
        match.doubt = _doubt_by_convention(match) or match.doubt
    _doubt_feature_maps(crossing)


def _vote(matches: Sequence[Candidate], choice: Callable[[Fit], object], doubt: Reason) -> None:
    """Where shapes leave a choice open, follows the nearest layers whose shapes decide it."""
    ballots: dict[object, Counter[object]] = defaultdict(Counter)
    undecided = []
    for match in matches:
        if len({choice(fit) for fit in match.fits}) > 1:
            undecided.append(match)
        elif choice(match.fit) is not None and not match.doubt and not _is_embedding(match):
            for scope in _scopes(match):
                ballots[scope][choice(match.fit)] += 1
    for match in undecided:
        votes = next(filter(None, (ballots[c] for c in _scopes(match))), Counter[object]())
        if len(votes) != 1:
            match.doubt = match.doubt or doubt
        usual = crosses_frameworks(match.stored, match.model)
        fits = sorted(
            match.fits, key=lambda f: (-votes[choice(f)], f.stack_axis or 0, f.transposed != usual)
        )
        match.narrow([fit for fit in fits if choice(fit) == choice(fits[0])])


def _is_embedding(match: Match) -> bool:
    """Whether it is an embedding, which is never transposed and so says nothing of other layers."""
    return match.fit.transposed is False and "embed" in match.stored.words | match.model.words


def _scopes(match: Match) -> list[tuple[str, ...]]:
    """Keys for what surrounds a layer, nearest first: its module, its blocks, the whole model."""
    *stack, last = match.stored.pieces
    module, *inside = re.split(r"[/.]", last.lstrip("/."))
    if not stack:
        return [()]
    return [(*stack, module)] * bool(inside) + [tuple(stack), ()]


def _doubt_by_convention(match: Match) -> Reason | None:
    """Why a layout that fits by shape may still be wrong, given what such layers usually do."""
    words = match.stored.words | match.model.words
    layouts = match.fit.layouts.values()
    splits = any(len(group) > 1 for layout in layouts for group in (*layout.left, *layout.right))
    if splits and "interleaved" in words:
        return Reason.INTERLEAVED
    fused = match.stored.fused or match.model.fused
    if splits and not fused and ("qkv" in words or words.isdisjoint(_ATTENTION)):
        return Reason.SPLIT_ORDER
    kernels = _kernel_shapes(match) if crosses_frameworks(match.stored, match.model) else []
    if kernels and len(kernels[0]) > 2:
        # A transposed kernel has its channels the other way round, and mostly an even window.
        ambiguous = any(s[-1] == s[-2] and s[0] % 2 == 0 for s in kernels)
        if ambiguous or words & {"transposed", "up", "upsample"}:
            return Reason.TRANSPOSED_CONVOLUTION
    return None


def _doubt_feature_maps(matches: Sequence[Candidate]) -> None:
    """Doubts the linear layers that may read or write a flattened feature map.

    PyTorch flattens one with its channels first, and Flax with its channels last.
    """
    kernels = {match: _kernel_shapes(match) for match in matches}
    shapes = {shape for found in kernels.values() for shape in found}
    channels = {n for shape in shapes if len(shape) > 2 for n in shape[-2:]}
    widths = {shape[-1] for shape in shapes if len(shape) > 2}
    inputs, outputs = ({shape[at] for shape in shapes if len(shape) == 2} for at in (0, 1))

    def areas(length: int) -> list[int]:
        return [] if length in channels else [length // c for c in widths if c and length % c == 0]

    for match, found in kernels.items():
        in_block = len(match.pairs) > 1 and re.search(r"[/.]\D", match.stored.pieces[-1])
        for n, o in {shape for shape in found if len(shape) == 2}:
            reads = areas(n) and not (in_block and n in outputs)
            writes = any(o in inputs or math.isqrt(area) ** 2 == area for area in areas(o))
            if reads or (writes and not in_block):
                match.doubt = Reason.FLATTEN_ORDER


def _kernel_shapes(match: Match) -> list[Shape]:
    """The layers' shapes as (..., in, out)."""
    torch = match.stored if match.stored.main_key == "weight" else match.model
    shapes = torch.parts["main"].shapes
    if (axis := match.fit.stack_axis) is not None and len(shapes) == 1:
        shapes = (shapes[0][:axis] + shapes[0][axis + 1 :],)
    return [shape if match.fit.transposed is False else shape[::-1] for shape in shapes]
