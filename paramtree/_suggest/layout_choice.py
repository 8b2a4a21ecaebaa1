"""Chooses among the layouts that fit a match, and says when that is only a guess."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from paramtree._core.regions import Shape
from paramtree._suggest.candidate_layouts import Fit, crosses_frameworks, shares_layout
from paramtree._suggest.matcher import Match

_ATTENTION = frozenset({"attn", "query", "key", "value", "out"})


def orient(matches: Sequence[Match]) -> None:
    _vote(matches, lambda fit: fit.axis, "nothing shows which axis holds the layers")
    crossing = [m for m in matches if crosses_frameworks(m.stored, m.model)]
    others = [m for m in matches if not crosses_frameworks(m.stored, m.model)]
    if not any(all(fit.turned for fit in match.options) for match in others):
        for match in others:
            if shares_layout(match.stored, match.model):
                match.options = [fit for fit in match.options if not fit.turned]
    for group in (crossing, others):
        _vote(group, lambda fit: fit.turned, "it is square, and no relative shows its layout")
    for match in others:
        if match.fit.turned:
            match.doubt = match.doubt or "it is transposed, though its name does not say so"
    for match in matches:
        match.doubt = _convention(match) or match.doubt
    _doubt_feature_maps(crossing)


def _vote(matches: Sequence[Match], choice: Callable[[Fit], object], doubt: str) -> None:
    """Where shapes allow two fits, takes that of the nearest relatives whose shapes allow one."""
    ballots: dict[object, Counter[object]] = defaultdict(Counter)
    undecided = []
    for match in matches:
        if len({choice(fit) for fit in match.options}) > 1:
            undecided.append(match)
        elif choice(match.fit) is not None and not match.doubt and not _is_table(match):
            for circle in _circles(match):
                ballots[circle][choice(match.fit)] += 1
    for match in undecided:
        votes = next(filter(None, (ballots[c] for c in _circles(match))), Counter[object]())
        if len(votes) != 1:
            match.doubt = match.doubt or doubt
        usual = crosses_frameworks(match.stored, match.model)
        match.options.sort(key=lambda f: (-votes[choice(f)], f.axis or 0, f.turned != usual))
        match.options = [fit for fit in match.options if choice(fit) == choice(match.fit)]


def _is_table(match: Match) -> bool:
    """An embedding keeps its layout everywhere, so it shows nothing about linear layers."""
    return match.fit.turned is False and "embed" in match.stored.words | match.model.words


def _circles(match: Match) -> list[tuple[str, ...]]:
    """Its module within a block, its stack of blocks, and the whole model."""
    *stack, last = match.stored.pieces
    module, *inside = re.split(r"[/.]", last.lstrip("/."))
    if not stack:
        return [()]
    return [(*stack, module)] * bool(inside) + [tuple(stack), ()]


def _convention(match: Match) -> str:
    """Why a layout that fits by shape may still be wrong."""
    said = match.stored.words | match.model.words
    layouts = match.fit.layouts.values()
    splits = any(len(group) > 1 for layout in layouts for group in (*layout.left, *layout.right))
    if splits and "interleaved" in said:
        return "such a layer usually interleaves query, key and value by head"
    fused = match.stored.fused or match.model.fused
    if splits and not fused and ("qkv" in said or said.isdisjoint(_ATTENTION)):
        return "an axis is split or merged, and nothing shows in which order"
    kernels = _kernel_shapes(match) if crosses_frameworks(match.stored, match.model) else []
    if kernels and len(kernels[0]) > 2:
        # A transposed kernel has its channels the other way round, and mostly an even window.
        ambiguous = any(s[-1] == s[-2] and s[0] % 2 == 0 for s in kernels)
        if ambiguous or said & {"transposed", "up", "upsample"}:
            return "a transposed convolution needs transpose_kernel=True, or a flip"
    return ""


def _doubt_feature_maps(matches: Sequence[Match]) -> None:
    """PyTorch flattens an image with its channels first, and Flax with its channels last."""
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
                match.doubt = "if it meets a flattened feature map, the channel order differs"


def _kernel_shapes(match: Match) -> list[Shape]:
    """The layers' shapes as (..., in, out)."""
    torch = match.stored if match.stored.word == "weight" else match.model
    shapes = torch.parts["main"].shapes
    if (axis := match.fit.axis) is not None and len(shapes) == 1:
        shapes = (shapes[0][:axis] + shapes[0][axis + 1 :],)
    return [shape if match.fit.turned is False else shape[::-1] for shape in shapes]
