"""Causes that are another form of one operation: its activation, its padding or its mask."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._running.program import PRODUCTS, Node, ancestors
from paramtree._running.rounding import relative_error
from paramtree._running.run import as_numbers
from paramtree._running.unrolling import bind
from paramtree._verify.causes.case import Case, Cause

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "the exact GELU": functools.partial(jax.nn.gelu, approximate=False),
    "the tanh approximation of GELU": jax.nn.gelu,
    "quick GELU, x * sigmoid(1.702 * x)": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "ReLU": jax.nn.relu,
    "SiLU": jax.nn.silu,
    "ReLU6": jax.nn.relu6,
    "squared ReLU": lambda x: jax.nn.relu(x) ** 2,
    **{
        f"leaky ReLU with slope {slope}": functools.partial(jax.nn.leaky_relu, negative_slope=slope)
        for slope in (0.01, 0.1, 0.2)
    },
    "ELU": jax.nn.elu,
    "SELU": jax.nn.selu,
    "Mish": jax.nn.mish,
    "hard SiLU": jax.nn.hard_silu,
    "softplus": jax.nn.softplus,
    "tanh": jnp.tanh,
    "the sigmoid": jax.nn.sigmoid,
    "the hard sigmoid": jax.nn.hard_sigmoid,
}


@jax.jit
def _activations(x: Any) -> Any:
    return jnp.stack([function(x) for function in _ACTIVATIONS.values()])


def activation_between(x: Any, y: Any, tolerance: float) -> str | None:
    """The name of the activation that takes one array to another, judged on a part of them."""
    x, y = (np.resize(as_numbers(it).ravel()[:: it.size // 4096 | 1], 4096) for it in (x, y))
    errors = [relative_error(row, y) for row in as_numbers(_activations(x))]
    error, _, name = min(zip(errors, range(len(errors)), _ACTIVATIONS, strict=True))
    return name if error <= 4 * tolerance else None


def activation(case: Case) -> Cause | None:
    """An elementwise function of one array, where the reference has another."""
    pairing = case.pairing
    for node in (it for it in case.stretch if it.live and (it.landmark or it is case.node)):
        own = case.stretch if node is case.node else ancestors([node], lambda it: it.landmark)
        sources = {s for it in own for s in it.inputs if s.live}.difference(own)
        if len(sources) != 1 or any(it.op in PRODUCTS for it in own):
            continue
        if (source := sources.pop()).shape != node.shape or not source.is_float:
            continue
        x = pairing.array(source)
        ours = activation_between(x, pairing.array(node), pairing.tolerance)
        names = list(_ACTIVATIONS) if ours else []
        if node is case.node:
            names = list(filter(None, [activation_between(x, case.expected, pairing.tolerance)]))
        errors = {name: case.error_with({node: _ACTIVATIONS[name](x)}) for name in names}
        if errors and case.is_mended(errors[theirs := min(errors, key=errors.__getitem__)]):
            return Cause(
                f"The port has {ours or 'another activation'}, and the reference {theirs}.", node
            )
    return None


def padding(case: Case) -> Cause | None:
    """A convolution or a pooling whose window starts elsewhere, or that pads with other values."""
    for node in (it for it in case.stretch if it.eqn and "window_strides" in it.eqn.params):
        own = node.eqn.params["padding"]
        for new in _other_paddings(node):
            if case.mended_by({node: functools.partial(bind, node.eqn, 0, padding=new)}):
                ours, theirs = (_spatial(node, it) for it in (own, new))
                same = ' as padding="SAME" does,' * any(high == low + 1 for low, high in own)
                text = f"The port's padding is {ours},{same} and the reference's {theirs}."
                return Cause(text, node, kind="padding")
        plain = set(node.eqn.params.get("lhs_dilation", ())) == {1}
        for mode in ("reflect", "edge", "wrap") if plain else ():
            if min(map(min, own), default=-1) >= 0 and case.mended_by({node: _padded(node, mode)}):
                return Cause(f"The port's padding is zeros, and the reference's is {mode!r}.", node)
    return None


def _other_paddings(node: Node) -> Iterator[tuple[tuple[int, int], ...]]:
    """The paddings that shift each window by the same amount, and so keep the result's shape."""
    own, moving = node.eqn.params["padding"], _moving_axes(node)
    for shift in (1, -1, 2, -2, 3, -3, 4, -4):
        yield tuple(
            (low + shift * on, high - shift * on)
            for (low, high), on in zip(own, moving, strict=True)
        )
    # Causal on one side, and even on the other.
    yield tuple((low + high, 0) for low, high in own)
    yield tuple(((low + high) // 2, (low + high + 1) // 2) for low, high in own)


def _moving_axes(node: Node) -> list[bool]:
    """For each padded axis, whether the window is longer than 1."""
    if window := node.eqn.params.get("window_dimensions"):
        return [length > 1 for length in window]
    return [node.inputs[1].shape[i] > 1 for i in node.eqn.params["dimension_numbers"].rhs_spec[2:]]


def _spatial(node: Node, pads: Any) -> list[tuple[int, int]]:
    """A padding as a user writes it. A stride can leave its far end unused, and so even it out."""
    own, strides = node.eqn.params["padding"], node.eqn.params["window_strides"]
    return [
        (int(low), int(low if pads is not own and 0 < low - high < stride else high))
        for (low, high), stride, on in zip(pads, strides, _moving_axes(node), strict=True)
        if on
    ]


def _padded(node: Node, mode: str) -> Callable[..., Any]:
    params = node.eqn.params
    by_axis = dict(zip(params["dimension_numbers"].lhs_spec[2:], params["padding"], strict=True))
    widths = [by_axis.get(axis, (0, 0)) for axis in range(len(node.shape))]
    none = ((0, 0),) * len(by_axis)
    return lambda x, kernel: bind(node.eqn, 0, jnp.pad(x, widths, mode), kernel, padding=none)


def causal_mask(case: Case) -> Cause | None:
    """A softmax over all positions where the reference hides the later ones, or the reverse."""
    for node in case.stretch:
        if node.op == "select_n" and node.live and len(node.shape) > 1:
            kept = [it for it in node.inputs[1:] if it.live]
            if kept and case.mended_by({node: case.pairing.values[kept[0]]}):
                return Cause("The port applies a mask here, and the reference does not.", node)
        elif (
            node.op == "reduce_max"
            and len(shape := node.inputs[0].shape) > 1
            and shape[-1] == shape[-2]
        ):
            logits = case.pairing.values[node.inputs[0]]
            if case.mended_by({node.inputs[0]: jnp.where(jnp.tri(shape[-1]), logits, -jnp.inf)}):
                return Cause(
                    "The reference applies a causal mask here, and the port does not.", node
                )
    return None
