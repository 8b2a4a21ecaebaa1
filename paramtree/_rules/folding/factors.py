"""Lines up an adapter's two factors with the axes of their weight, and adds their product."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.leaves.views import MergedAxes, SplitAxes, Transposed, reshaped
from paramtree._core.names.names import quoted
from paramtree._numerics.arithmetic import LowRankSum, normalized
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.folding.adapters import Adapter

_CONV1D_KEYS = ("c_attn", "q_attn", "c_proj", "c_fc")
"""The names of Transformers' `Conv1D` layers, which store (inputs, outputs). Some are `Linear`."""
_CONV1D = re.compile(rf"(.*\.|)(?:{'|'.join(_CONV1D_KEYS)})\.weight")
_GEMMA_ATTENTION = re.compile(r"(.*/)?(q|kv|qkv|attn_vec)_einsum/w")
"""The gemma library's weights whose inputs end at the last axis but one."""


class Factors:
    """Adds the products of a checkpoint's factors to its weights."""

    def __init__(
        self,
        leaves: Mapping[str, Leaf],
        weights: Mapping[str, Leaf],
        adapted: Mapping[str, Adapter],
        fan_in_fan_out: bool | None,
    ) -> None:
        """`weights` has the base's leaves and `adapted` their adapters, by the resulting names."""
        self._leaves, self._weights, self._adapted = leaves, weights, adapted
        self._flag = fan_in_fan_out

    def add(self, name: str, scale: float, precision: str | None) -> Leaf:
        """Returns a weight with its update."""
        weight, adapter = self._weights[name], self._adapted[name]
        left, right = self._leaves[adapter.a], self._leaves[adapter.b]
        inputs_first = self._inputs_first(name) if len(weight.shape) == 2 else not adapter.pytorch
        if adapter.pytorch:
            left, right = _without_window(left), _without_window(right)
        if inputs_first == adapter.pytorch and len(left.shape) == len(right.shape) == 2:
            left, right = Transposed(left, (1, 0)), Transposed(right, (1, 0))
        if not inputs_first:
            left, right = right, left
        is_dense = name.endswith("kernel") and weight.shape == (left.shape[0], right.shape[-1])
        is_einsum = adapter.a.endswith("lora/a") and not is_dense
        result = _add_product(name, weight, left, right, scale, precision, is_einsum)
        if adapter.magnitude is None:
            return result
        gain, axis = self._leaves[adapter.magnitude], -1 if inputs_first else 0
        shape = [1] * len(weight.shape)
        shape[axis] = weight.shape[axis]
        # LyCORIS can keep a length for each input instead, and its readers disagree on that.
        per_input = adapter.magnitude.endswith("dora_scale") and gain.shape[:1] != (gain.size,)
        if gain.size != shape[axis] or per_input:
            raise MisfitError(f"{quoted([adapter.magnitude])} has not one value for each output")
        return normalized(result, reshaped(gain, tuple(shape)), precision)

    def _inputs_first(self, name: str) -> bool:
        """Says whether a matrix is stored as (inputs, outputs). A square one goes by its like."""
        if self._adapted[name].embedding or not name.endswith("weight"):
            return True
        if shown := self._shown(name):
            return shown.pop()
        match = _CONV1D.fullmatch(name)
        siblings = [f"{match[1]}{key}.weight" for key in _CONV1D_KEYS] if match else []
        evidence = set().union(*map(self._shown, siblings)) or self._evidence[bool(match)]
        if len(evidence) > 1 or (match and not evidence):
            raise MisfitError(
                "it is square, and nothing shows whether its inputs or its outputs come first. "
                "Merge it with PEFT's merge_and_unload()"
            )
        return any(evidence)

    def _shown(self, name: str) -> set[bool]:
        """Holds whether a matrix has its inputs first, if its adapter or its bias shows that."""
        adapter, weight = self._adapted.get(name), self._weights.get(name)
        if weight is None or len(set(weight.shape)) != 2 or len(weight.shape) != 2:
            return set()
        if adapter:
            shape = self._leaves[adapter.a].shape
            return {weight.shape[:1] == (shape[1:2] if adapter.pytorch else shape[:1])}
        bias = self._weights.get(name.removesuffix("weight") + "bias")
        return {bias.size == weight.shape[1]} if bias is not None else set()

    @functools.cached_property
    def _evidence(self) -> dict[bool, set[bool]]:
        """What the adapted matrices show, for those that are named as a `Conv1D` and the rest."""
        found: dict[bool, set[bool]] = {}
        for name, adapter in self._adapted.items():
            is_matrix = name.endswith("weight") and len(self._weights[name].shape) == 2
            if is_matrix and not adapter.embedding:
                found.setdefault(bool(_CONV1D.fullmatch(name)), set()).update(self._shown(name))
        # PEFT saves the flag of the last layer that it adapted, whose kind must be known.
        if len(found) == 1 and self._flag is not None:
            next(iter(found.values())).add(bool(self._flag))
        return found


def _without_window(factor: Leaf) -> Leaf:
    """Makes a matrix of a factor that is a 1 x 1 convolution."""
    return reshaped(factor, factor.shape[:2]) if set(factor.shape[2:]) == {1} else factor


def _add_product(
    name: str,
    weight: Leaf,
    left: Leaf,
    right: Leaf,
    scale: float,
    precision: str | None,
    is_einsum: bool,
) -> Leaf:
    """Adds `scale * left @ right` to a weight, which may have batch axes and split ones.

    `left` is (*batch, *rows, rank) and `right` is (*batch, rank, *columns). The weight is
    (*batch, *rows, *columns), but an einsum's has its rows and columns in any mixture.
    """
    fits = list(_fits(weight.shape, left.shape, right.shape, is_einsum))
    if is_einsum and len(fits) > 1 and _GEMMA_ATTENTION.fullmatch(name):
        fits = [fit for fit in fits if fit[1][-1] == len(weight.shape) - 2]
    # Axes of length 1 may be anywhere.
    orders = {tuple(at for at in itertools.chain(*fit) if weight.shape[at] > 1) for fit in fits}
    if len(orders) != 1 or len({len(batch) for batch, _, _ in fits}) != 1:
        raise MisfitError(
            f"factors of shapes {left.shape} and {right.shape} do not plainly make its shape, "
            f"{weight.shape}. Check that the adapter is for this base model, or use Combine"
        )
    batch, rows, columns = (tuple(weight.shape[at] for at in axes) for axes in fits[0])
    lead, rank, order = [(n,) for n in batch], left.shape[-1:], list(itertools.chain(*fits[0]))
    if max(len(left.shape), len(right.shape)) > len(batch) + 2:
        left = MergedAxes(left, [*lead, left.shape[len(batch) : -1], rank])
        right = MergedAxes(right, [*lead, rank, right.shape[len(batch) + 1 :]])
    is_mixed, groups = order != sorted(order), [*lead, rows, columns]
    weight = Transposed(weight, order) if is_mixed else weight
    if len(rows) == len(columns) == 1:
        total: Leaf = LowRankSum(weight, left, right, scale, precision)
    else:
        total = LowRankSum(MergedAxes(weight, groups), left, right, scale, precision)
        total = SplitAxes(total, groups)
    return Transposed(total, np.argsort(order).tolist()) if is_mixed else total


def _fits(
    shape: Shape, left: Shape, right: Shape, is_einsum: bool
) -> Iterator[tuple[Shape, Shape, Shape]]:
    """Yields the weight's batch, row and column axes, for each way that two factors make it.

    Unless it is an einsum's, a factor may have its rows or its columns as one axis.
    """

    def forms(axes: Shape) -> list[Shape]:
        lengths = tuple(shape[at] for at in axes)
        return [lengths] if is_einsum else [lengths, (math.prod(lengths),)]

    for count in range(min(len(left), len(right)) - 1):
        batch, rest = shape[:count], tuple(range(count, len(shape)))
        if left[:count] != batch or right[: count + 1] != (*batch, left[-1]):
            continue
        if is_einsum:
            choices = list(itertools.combinations(rest, len(left) - count - 1))
        else:
            choices = [rest[:cut] for cut in range(1, len(rest))]
        for rows in choices:
            columns = tuple(at for at in rest if at not in rows)
            if left[count:-1] in forms(rows) and right[count + 1 :] in forms(columns):
                yield tuple(range(count)), rows, columns
