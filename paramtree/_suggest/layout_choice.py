"""Chooses among the layouts that fit a match, and notes when that is only a guess."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import quoted
from paramtree._suggest import doubts
from paramtree._suggest.arrangements import (
    crosses_frameworks,
    is_respelled,
    shares_layout,
    upsamples,
)
from paramtree._suggest.doubts import Doubt
from paramtree._suggest.matches import Fit, Match, without_stack

MAIN_LEAF_ONLY = (doubts.SQUARE, doubts.SQUARE_AMONG_TRANSPOSED, doubts.TRANSPOSED_CONVOLUTION)
"""The doubts that say nothing of a bias."""

_ATTENTION = frozenset({"attn", "query", "key", "value", "out"})
_ADDS_ONE = "pre_feedforward_layernorm"


def choose_layouts(matches: Sequence[Match]) -> None:
    """Settles the stack axis and the transpose of each match, and marks what stays in doubt."""
    _vote(matches, lambda fit: fit.stack[0][0] if fit.stack else None, doubts.STACK_AXIS)
    crossing = [m for m in matches if crosses_frameworks(m.stored, m.model)]
    others = [m for m in matches if not crosses_frameworks(m.stored, m.model)]
    turned = [match for match in others if match.is_surely_transposed]
    squares = {match for match in others if len({fit.transposed for fit in match.fits}) > 1}
    for match in squares:
        is_table = "embed" in match.stored.words & match.model.words
        if shares_layout(match.stored, match.model) and (is_table or not turned):
            match.fits = [fit for fit in match.fits if not fit.transposed]
    for group in (crossing, others):
        _vote(group, lambda fit: fit.transposed, doubts.SQUARE)
    for match in others:
        if not match.fit.transposed:
            continue
        if match in squares and doubts.SQUARE not in match.doubts:
            match.doubt(doubts.SQUARE_AMONG_TRANSPOSED)
        elif shares_layout(match.stored, match.model) and (len(turned) == 1 or not match.same_name):
            match.doubt(doubts.UNEXPECTED_TRANSPOSE)
    for match in matches:
        # Of two rare kinds, a depthwise kernel mostly has an odd window, and a transposed one not.
        is_depthwise = "depthwise" in match.words and all(n % 2 for n in match.stored.shapes[0][2:])
        match.fits.sort(key=_flips, reverse="transposed" in match.words and not is_depthwise)
        match.doubts += _doubts_by_convention(match)
    _doubt_feature_maps(crossing)
    _doubt_norm_offsets(matches)


def _flips(fit: Fit) -> bool:
    return fit.way.kind == "deconvolution"


def _vote(matches: Sequence[Match], choice: Callable[[Fit], int | None], doubt: Doubt) -> None:
    """Where shapes leave a choice open, follows the nearest layers whose shapes decide it."""
    ballots: dict[object, Counter[int | None]] = defaultdict(Counter)
    undecided = []
    for match in matches:
        # An embedding is never transposed, and so says nothing of other layers.
        is_table = match.fit.transposed is False and "embed" in match.words
        if len({choice(fit) for fit in match.fits}) > 1:
            undecided.append(match)
        elif choice(match.fit) is not None and not match.doubts and not is_table:
            for scope in _scopes(match):
                ballots[scope][choice(match.fit)] += 1
    for match in undecided:
        votes = next(filter(None, map(ballots.get, _scopes(match))), Counter())
        if len(votes) != 1:
            match.doubt(doubt)
        usual = match.is_usually_transposed
        fits = sorted(match.fits, key=lambda x: (-votes[choice(x)], x.stack, x.transposed != usual))
        match.fits = [fit for fit in fits if choice(fit) == choice(fits[0])]


def _scopes(match: Match) -> list[tuple[str, ...]]:
    """Keys for what surrounds a layer, nearest first: its module, its blocks, the whole model."""
    *blocks, last = match.stored.pieces
    module, *inside = re.split(r"[/.]", last.lstrip("/."))
    if blocks and inside:
        return [(*blocks, module), tuple(blocks), ()]
    return [tuple(blocks), ()] if blocks else [()]


def _doubts_by_convention(match: Match) -> Iterator[Doubt]:
    """Says why a layout that fits may still be wrong, given what such layers usually do."""
    stored, model, way = match.stored, match.model, match.fit.way
    whole = model if stored.fused else stored
    end_to_end = way.fused_axis is not None and not way.stacks
    regroups = any(each.kind == "heads" for each in match.fit.ways.values())
    has_usual_heads = "qkv" not in match.words and match.words & _ATTENTION
    crossing = crosses_frameworks(stored, model) or is_respelled(stored, model)
    kernels = _kernel_shapes(match) if crossing and way.transposed is None else []
    if (regroups or end_to_end) and ("interleaved" in match.words or whole.own_key == "wqkv"):
        yield doubts.INTERLEAVED
    elif end_to_end and "gateup" in match.words and not whole.main_key:
        yield doubts.FUSED_ORDER.about(quoted([whole.title]))
    elif kernels and len(kernels[0]) > 2:
        # A transposed kernel has its channels the other way round, and mostly an even window.
        ambiguous = any(s[-1] == s[-2] and s[0] % 2 == 0 for s in kernels)
        if (ambiguous or upsamples(stored, model)) and not all(map(_flips, match.fits)):
            yield doubts.TRANSPOSED_CONVOLUTION
    elif len(match.fits) > 1 or (regroups and way.fused_axis is None and not has_usual_heads):
        yield doubts.SPLIT_ORDER
    if _rotary_orders_may_differ(match):
        yield doubts.ROTARY.about(quoted([stored.title]), quoted([model.title]))


def _rotary_orders_may_differ(match: Match) -> bool:
    """Whether the names of a query or a key belong to conventions that order its rows differently.

    A `wq` rotates neighbouring rows, and a `q_proj` halves. GGUF's `attn_q` is reordered for some
    architectures and not for others, so it is sure only as itself.
    """
    keys = {member.own_key for side in (match.stored, match.model) for member in side.members}
    if len(keys) > 1 and keys & {"attn_q", "attn_k", "attn_qkv"}:
        return True
    return any(f"w{x}" in keys and any(key.startswith(f"{x}_") for key in keys) for x in "qk")


def _doubt_norm_offsets(matches: Sequence[Match]) -> None:
    """Doubts the norms of a port whose one side has the names that go with `1 + scale`."""
    for match in matches:
        marked = [side for side in (match.stored, match.model) if _ADDS_ONE in side.label]
        if len(marked) == 1 or (marked and match.stored.main_key != match.model.main_key):
            for norm in matches:
                if "norm" in norm.stored.words:
                    norm.doubt(doubts.NORM_OFFSET, marked[0])
            return


def _doubt_feature_maps(matches: Sequence[Match]) -> None:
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
                match.doubt(doubts.FLATTEN_ORDER)


def _kernel_shapes(match: Match) -> list[Shape]:
    """The layers' shapes as (..., in, out)."""
    torch = match.stored if match.stored.main_key == "weight" else match.model
    stack = match.fit.stack if len(torch.layers) < len(match.pairs) else ()
    shapes = (without_stack(shape, stack) for shape in set(torch.shapes))
    return [shape if match.fit.transposed is False else shape[::-1] for shape in shapes]
