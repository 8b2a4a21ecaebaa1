"""Chooses among the layouts that fit a match, and notes when that is only a guess."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from paramtree._core.leaves.regions import Shape
from paramtree._suggest.candidate_layouts import (
    DEPTHWISE,
    Fit,
    crosses_frameworks,
    flips,
    is_respelled,
    is_usually_transposed,
    shares_layout,
    upsamples,
)
from paramtree._suggest.candidates import Candidate
from paramtree._suggest.doubts import Reason
from paramtree._suggest.fusions import own_key
from paramtree._suggest.matches import Match

_ATTENTION = frozenset({"attn", "query", "key", "value", "out"})
_ADDS_ONE = re.compile("pre_feedforward_layernorm")


def choose_layouts(matches: Sequence[Candidate]) -> None:
    """Settles the stack axis and the transpose of each match, and marks what stays in doubt."""
    _vote(matches, lambda fit: fit.stack_axis, Reason.STACK_AXIS)
    crossing = [m for m in matches if crosses_frameworks(m.stored, m.model)]
    others = [m for m in matches if not crosses_frameworks(m.stored, m.model)]
    alike = [m for m in others if shares_layout(m.stored, m.model)]
    turned = [match for match in others if match.is_transposed()]
    squares = {match for match in others if len({fit.transposed for fit in match.fits}) > 1}
    for match in squares.intersection(alike):
        if not turned or "embed" in match.stored.words & match.model.words:
            match.narrow([fit for fit in match.fits if not fit.transposed])
    for group in (crossing, others):
        _vote(group, lambda fit: fit.transposed, Reason.SQUARE)
    for match in (match for match in others if match.fit.transposed):
        if match in squares:
            match.doubt = match.doubt or Reason.SQUARE_AMONG_TRANSPOSED
        elif match in alike and (len(turned) == 1 or not match.same_name):
            match.doubt = match.doubt or Reason.UNEXPECTED_TRANSPOSE
    for match in matches:
        says = "transposed" in match.stored.words | match.model.words
        match.narrow(sorted(match.fits, key=lambda fit: _flips(fit) != says))
        match.doubt = match.doubt or _doubt_by_convention(match)
    _doubt_feature_maps(crossing)
    _doubt_norm_offsets(matches)


def _flips(fit: Fit) -> bool:
    return any(map(flips, fit.layouts.values()))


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
        usual = is_usually_transposed(match.stored, match.model)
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


def _doubt_by_convention(match: Candidate) -> Reason | None:
    """Why a layout that fits by shape may still be wrong, given what such layers usually do."""
    stored, model = match.stored, match.model
    words = stored.words | model.words
    groups = [g for x in match.fit.layouts.values() for g in (*x.left, *x.right) if len(g) > 1]
    groups = [group for group in groups if group not in DEPTHWISE.left]
    if groups and "interleaved" in words:
        return Reason.INTERLEAVED
    fused = stored.fused or model.fused
    whole = model if stored.fused else stored
    if "gateup" in words and not whole.main_key and any("t" in group for group in groups):
        match.rivals = [whole]
        return Reason.FUSED_ORDER
    if groups and not fused and ("qkv" in words or words.isdisjoint(_ATTENTION)):
        return Reason.SPLIT_ORDER
    if _rotary_orders_may_differ(own_key(stored), own_key(model)):
        return Reason.ROTARY
    crossing = crosses_frameworks(stored, model) or is_respelled(stored, model)
    kernels = _kernel_shapes(match) if crossing and "main" in match.fit.layouts else []
    if kernels and len(kernels[0]) > 2 and match.fit.transposed is None:
        # A transposed kernel has its channels the other way round, and mostly an even window.
        ambiguous = any(s[-1] == s[-2] and s[0] % 2 == 0 for s in kernels)
        if (ambiguous or upsamples(stored, model)) and not all(map(_flips, match.fits)):
            return Reason.TRANSPOSED_CONVOLUTION
    elif len(match.fits) > 1:
        return Reason.SPLIT_ORDER
    return None


def _rotary_orders_may_differ(ours: str, theirs: str) -> bool:
    """Whether the names of a query or a key belong to conventions that order its rows differently.

    A `wq` rotates neighbouring rows, and a `q_proj` halves. GGUF's `attn_q` is reordered for some
    architectures and not for others, so it is sure only as itself.
    """
    keys = {ours, theirs}
    if len(keys) == 2 and keys & {"attn_q", "attn_k", "attn_qkv"}:
        return True
    return any(f"w{x}" in keys and any(key.startswith(f"{x}_") for key in keys) for x in "qk")


def _doubt_norm_offsets(matches: Sequence[Candidate]) -> None:
    """Doubts the norms of a port whose one side has the names that go with `1 + scale`."""
    for match in matches:
        marked = [x for x in (match.stored, match.model) if _ADDS_ONE.search(x.label)]
        if len(marked) == 1 or (marked and match.stored.main_key != match.model.main_key):
            for norm in matches:
                if "norm" in norm.stored.words and not norm.doubt:
                    norm.doubt, norm.rivals = Reason.NORM_OFFSET, marked[:1]


def _doubt_feature_maps(matches: Sequence[Candidate]) -> None:
    """Doubts the linear layers that may read or write a flattened feature map.

    PyTorch flattens one with its channels first, and Flax with its channels last.
    """
    kernels = {m: _kernel_shapes(m) for m in matches if "expert" not in m.stored.words}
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
    if len(shapes) < len(match.pairs):
        axes = match.fit.stack_axes
        shapes = tuple(tuple(n for at, n in enumerate(s) if at not in axes) for s in shapes)
    return [
        shape if match.fit.transposed is False else shape[::-1] for shape in dict.fromkeys(shapes)
    ]
