"""`FoldWeightNorm`: a plain weight from PyTorch's gain and direction."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.views import reshaped
from paramtree._numerics.arithmetic import common_dtype, is_wide_float, normalized, rounded
from paramtree._rules.basic.preparation import Context, Folding, Step

_PARAMETRIZED = re.compile(r"(.*[./]|)parametrizations[./]([^./]+)[./]original0")


class Normed(NamedTuple):
    """The names of a weight, and of the two leaves that it is stored as."""

    weight: str
    gain: str
    direction: str


def normed_weights(leaves: Mapping[str, Leaf]) -> list[Normed]:
    """Finds the weights under `weight_norm`, in PyTorch's old spelling and its new one."""
    found = [Normed(name[:-2], name, name[:-1] + "v") for name in leaves if name.endswith("_g")]
    for match in filter(None, map(_PARAMETRIZED.fullmatch, leaves)):
        found.append(Normed(match[1] + match[2], match[0], match[0][:-1] + "1"))
    return [x for x in found if x.direction in leaves and _fits(x, leaves)]


def _fits(names: Normed, leaves: Mapping[str, Leaf]) -> bool:
    """Says whether the gain has one value for each position of one axis, or one in all."""
    gain, direction = leaves[names.gain], leaves[names.direction]
    if not (is_wide_float(gain) and is_wide_float(direction)):
        return False
    if len(direction.shape) < 2 and not re.search(r"(weight|bias)\w*\Z", names.weight):
        return False  # More likely a gate and a value, such as `b_g` and `b_v`.
    kept = [(n, length) for n, length in zip(gain.shape, direction.shape, strict=False) if n != 1]
    ranked = len(gain.shape) in (0, len(direction.shape))
    return ranked and len(kept) <= 1 and all(n == length for n, length in kept)


@dataclasses.dataclass(frozen=True, repr=False)
class FoldWeightNorm(Folding):
    """Makes each weight under PyTorch's `weight_norm` a plain one: `g * v / norm(v)`.

    It reads `weight_g` and `weight_v`, and `parametrizations.weight.original0` and `original1`.
    The shape of `g` shows which axes the norm is over.

    Args:
        pattern: A regex for the names of the resulting weights.

    >>> import numpy as np, paramtree as pt
    >>> stored = {"fc.weight_g": np.array([[10.0]]), "fc.weight_v": np.array([[3.0, 4.0]])}
    >>> pt.merge_params(stored, None, rules=[FoldWeightNorm()])
    {'fc.weight': array([[6., 8.]])}
    """

    _LOOKS_FOR = "`weight_g` and `weight_v`, or `original0` and `original1`, of fitting shapes"

    def steps(self, context: Context) -> Iterator[Step]:
        for names in normed_weights(context.leaves):
            if context.selects(*names):
                make = functools.partial(_fold, names, context)
                yield self._step(context, [names.direction, names.gain], make)


def _fold(names: Normed, context: Context) -> dict[str, Leaf]:
    gain, direction = context.leaves[names.gain], context.leaves[names.direction]
    gain = reshaped(gain, gain.shape or (1,) * len(direction.shape))
    weight = normalized(direction, gain, context.precision)
    dtype_name = common_dtype([gain, direction])
    return {names.weight: rounded(weight, dtype_name, context.precision, names.weight)}
