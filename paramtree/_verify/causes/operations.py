"""Causes that are another form of one operation: its operator, activation, padding or mask."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.special

from paramtree._running.arrays import as_numbers, relative_error, widened
from paramtree._running.primitives import ELEMENTWISE, compute
from paramtree._running.program import Node, ancestors
from paramtree._verify.causes.case import Case, Cause


def _sigmoid(x: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(x / 2)


def _leaky(slope: float, x: Any) -> Any:
    return np.where(x > 0, x, slope * x)


_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "the exact GELU": lambda x: x * scipy.special.ndtr(x),
    "the tanh approximation of GELU": lambda x: (
        x * _sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    ),
    "quick GELU, x * sigmoid(1.702 * x)": lambda x: x * _sigmoid(1.702 * x),
    "ReLU": lambda x: np.maximum(x, 0),
    "SiLU": lambda x: x * _sigmoid(x),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "squared ReLU": lambda x: np.maximum(x, 0) ** 2,
    **{f"leaky ReLU with slope {it}": functools.partial(_leaky, it) for it in (0.01, 0.1, 0.2)},
    "ELU": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "SELU": lambda x: 1.05070099 * (np.maximum(x, 0) + 1.67326324 * np.expm1(np.minimum(x, 0))),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "hard SiLU": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "softplus": lambda x: np.logaddexp(x, 0),
    "tanh": np.tanh,
    "the sigmoid": _sigmoid,
    "the hard sigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
}
_SIGNS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}
_ALIKE = [["add", "sub"], ["mul", "div"], ["lt", "le", "gt", "ge"], ["max", "min"], ["sin", "cos"]]
_ALIKE += [["and", "or"], ["eq", "ne"], ["sqrt", "rsqrt"]]
_ORDERED = ("sub", "div", "concatenate", "select_n")
_MOST_OPERATORS = 24


def activation_between(x: Any, y: Any, tolerance: float) -> str | None:
    """The name of the activation that takes one array to another, judged on a part of them."""
    x, y = (as_numbers(it).ravel()[:: it.size // 4096 | 1].astype(np.float64) for it in (x, y))
    with np.errstate(all="ignore"):
        errors = {name: relative_error(function(x), y) for name, function in _ACTIVATIONS.items()}
    name = min(errors, key=errors.__getitem__)
    # On positive numbers, many of them do nothing.
    return name if errors[name] <= 4 * tolerance < relative_error(x, y) else None


def activation(case: Case) -> Cause | None:
    """An elementwise function of one array, where the reference has another."""
    pairing = case.pairing
    for node in (it for it in case.segment if it.live and (it.comparable or it is case.node)):
        own = case.segment if node is case.node else ancestors([node], lambda it: it.comparable)
        sources = {s for it in own for s in it.inputs if s.live}.difference(own)
        if len(sources) != 1 or any(it.is_product for it in own) or not node.is_float:
            continue
        source = sources.pop()
        if source.shape != node.shape or not source.is_float:
            continue
        x = pairing.array(source)
        ours = activation_between(x, pairing.array(node), pairing.tolerance)
        if ours is None:
            continue
        names = list(_ACTIVATIONS)
        if node is case.node:
            seen = activation_between(x, case.expected, pairing.tolerance)
            names = [seen] if seen else []
        with np.errstate(all="ignore"):
            errors = {name: case.error_with({node: _ACTIVATIONS[name](x)}) for name in names}
        theirs = min(errors, key=errors.__getitem__, default=None)
        if theirs and case.is_mended(errors[theirs]):
            text = f"The port has {ours}, and the reference {theirs}."
            return Cause(text, node, kind=text, is_exact=True)
    return None


def operator(case: Case) -> Cause | None:
    """An operator of the user's for which another one mends it, or whose operands are swapped."""
    by_expression = collections.defaultdict(list)
    for node in case.segment:
        if node.eqn and not node.place.library and node.has_numbers:
            by_expression[node.site or node.index, node.op].append(node)
    found = []
    for nodes in reversed(by_expression.values()):
        op = nodes[0].op
        for other in (it for alike in _ALIKE if op in alike for it in alike if it != op):
            ours, needed = _SIGNS.get(op, op), _SIGNS.get(other, other)
            text = f"The port has `{ours}`, and needs `{needed}` there to agree."
            found.append((text, {it: functools.partial(_computed, other, it) for it in nodes}))
        if op in _ORDERED:
            text = f"With the operands of its {op} the other way round, the port agrees."
            found.append((text, {it: functools.partial(_swapped, it) for it in nodes}))
    mending = [it for it in found[:_MOST_OPERATORS] if case.mended_by(it[1])]
    if not mending:
        return None
    places = [next(iter(changes)) for _, changes in mending]
    return Cause(mending[0][0], places[0], kind="operator", others=places)


def _computed(op: str, node: Node, *arrays: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(ELEMENTWISE[op](*map(as_numbers, arrays))).astype(widened(node.dtype))


def _swapped(node: Node, *arrays: Any) -> Any:
    if node.op == "concatenate":
        return node.compute(*reversed(arrays))
    return node.compute(*arrays[:-2], arrays[-1], arrays[-2])


def padding(case: Case) -> Cause | None:
    """A convolution or a pooling whose window starts elsewhere, or that pads with other values."""
    for node in (it for it in case.segment if it.eqn and "window_strides" in it.eqn.params):
        own = node.eqn.params["padding"]
        for new in (it for it in _other_paddings(node) if _is_possible(node, it)):
            if case.mended_by({node: functools.partial(compute, node.eqn, 0, padding=new)}):
                ours, theirs = (_spatial(node, it) for it in (own, new))
                is_uneven = any(high == low + 1 for low, high in own)
                same = ' as padding="SAME" gives,' if is_uneven else ""
                text = f"The port's padding is {ours},{same} and the reference's {theirs}."
                return Cause(text, node, kind="padding", is_exact=True)
        is_plain_convolution = set(node.eqn.params.get("lhs_dilation", ())) == {1}
        if is_plain_convolution and min(map(min, own), default=-1) >= 0:
            for mode in ("reflect", "edge", "wrap"):
                if case.mended_by({node: _padded(node, mode)}):
                    text = f"The port's padding is zeros, and the reference's is {mode!r}."
                    return Cause(text, node, kind=mode, is_exact=True)
    return None


def _other_paddings(node: Node) -> Iterator[tuple[tuple[int, int], ...]]:
    """The paddings that shift each window by the same amount, and so keep the result's shape."""
    own, moving = node.eqn.params["padding"], _moving_axes(node)
    for shift in (1, -1, 2, -2, 3, -3, 4, -4):
        yield tuple(
            (low + shift, high - shift) if on else (low, high)
            for (low, high), on in zip(own, moving, strict=True)
        )
    # Causal on one side, and even on the other.
    yield tuple((low + high, 0) for low, high in own)
    yield tuple(((low + high) // 2, (low + high + 1) // 2) for low, high in own)


def _is_possible(node: Node, pads: Any) -> bool:
    """Whether an operation takes a padding. Only a convolution's may be negative."""
    return min(map(min, pads), default=0) >= 0 or node.op == "conv_general_dilated"


def _moving_axes(node: Node) -> list[bool]:
    """For each padded axis, whether the window is longer than 1."""
    if "window_dimensions" in node.eqn.params:
        return [length > 1 for length in node.eqn.params["window_dimensions"]]
    return [node.inputs[1].shape[i] > 1 for i in node.eqn.params["dimension_numbers"].rhs_spec[2:]]


def _spatial(node: Node, pads: Any) -> list[tuple[int, int]]:
    """A padding as a user writes it. A stride can leave its far end unused, and so even it out."""
    own, strides = node.eqn.params["padding"], node.eqn.params["window_strides"]
    return [
        (int(low), int(low if pads is not own and 0 < low - high < stride else high))
        for (low, high), stride, on in zip(pads, strides, _moving_axes(node), strict=True)
        if on
    ]


def _padded(node: Node, mode: Any) -> Callable[..., Any]:
    params = node.eqn.params
    by_axis = dict(zip(params["dimension_numbers"].lhs_spec[2:], params["padding"], strict=True))
    widths = [by_axis.get(axis, (0, 0)) for axis in range(len(node.shape))]
    none = ((0, 0),) * len(by_axis)
    return lambda x, kernel: compute(node.eqn, 0, np.pad(x, widths, mode), kernel, padding=none)


def causal_mask(case: Case) -> Cause | None:
    """A softmax over all positions where the reference hides the later ones."""
    for node in (it for it in case.segment if it.op == "reduce_max" and it.live):
        scores = node.inputs[0]
        if len(scores.shape) > 1 and scores.shape[-1] == scores.shape[-2]:
            array = case.pairing.array(scores)
            if case.mended_by({scores: np.where(np.tri(scores.shape[-1]), array, -np.inf)}):
                text = "With a causal mask here, the port agrees."
                return Cause(text, node, kind="causal", may_be_passed=True)
    return None
