"""Lines up an adapter's two factors with the axes of their weight, and adds their product."""

import functools
import math
from collections.abc import Mapping, Sequence

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.leaves.views import MergedAxes, SplitAxes, Transposed
from paramtree._core.names.names import split_at_layer
from paramtree._numerics.arithmetic import LowRankSum
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.folding.adapters import Adapter


class Factors:
    """Orients the factors of a checkpoint's adapters. Square weights go by the others."""

    def __init__(
        self, leaves: Mapping[str, Leaf], adapters: Sequence[Adapter], fan_in_fan_out: bool | None
    ) -> None:
        self._leaves, self._adapters, self._flag = leaves, adapters, fan_in_fan_out

    def of(self, adapter: Adapter, shape: Shape) -> tuple[Leaf, Leaf]:
        """Returns the left and right factor of the update, in the weight's own layout."""
        a, b = self._leaves[adapter.a], self._leaves[adapter.b]
        if adapter.pytorch and len(b.shape) > 2 and set(b.shape[2:]) == {1}:  # A convolution's.
            return MergedAxes(b, [b.shape[:1], b.shape[1:]]), a
        if len(a.shape) == len(b.shape) == len(shape) == 2:
            if self._inputs_first(adapter) == adapter.pytorch:
                a, b = Transposed(a, (1, 0)), Transposed(b, (1, 0))
            return (a, b) if self._inputs_first(adapter) else (b, a)
        return (b, a) if adapter.pytorch else (a, b)

    def _inputs_first(self, adapter: Adapter) -> bool:
        """Says whether a matrix is stored as (inputs, outputs)."""
        weight = adapter.weight or ""
        if adapter.embedding or not weight.endswith("weight"):
            return True
        if (shown := self._shown.get(weight)) is not None:
            return shown
        # PEFT saves one flag, from the last layer that it adapted, so the neighbours come first.
        layer, flag = split_at_layer(weight)[0], self._flag
        near = {
            x for name, x in self._shown.items() if name.startswith(layer) and layer[-1:].isdigit()
        }
        evidence = near or {*self._shown.values(), *([] if flag is None else [bool(flag)])}
        if len(evidence) > 1:
            raise MisfitError(
                "it is square, and the adapter has layers both with and without fan_in_fan_out. "
                "Merge it with PEFT's merge_and_unload()"
            )
        return any(evidence)

    @functools.cached_property
    def _shown(self) -> dict[str, bool]:
        """For each adapted `weight` that is not square, whether its inputs come first."""
        shown = {}
        for x in self._adapters:
            if x.weight and x.weight.endswith("weight") and not x.embedding:
                shape, a = self._leaves[x.weight].shape, self._leaves[x.a].shape
                if len(shape) == len(a) == 2 and shape[0] != shape[1]:
                    shown[x.weight] = a[x.pytorch] == shape[0]
        return shown


def add_product(weight: Leaf, left: Leaf, right: Leaf, scale: float, precision: str | None) -> Leaf:
    """Adds `scale * left @ right` to a weight, which may have batch axes and split ones.

    The weight is (*batch, *rows, *columns), `left` is (*batch, *rows, rank), and `right` is
    (*batch, rank, *columns). A factor may have its rows or its columns as one axis.
    """
    shape, rank = weight.shape, left.shape[-1]
    fits = []
    for count in range(min(len(left.shape), len(right.shape)) - 1):
        batch = shape[:count]
        for cut in range(count + 1, len(shape)):
            rows, columns = shape[count:cut], shape[cut:]
            if left.shape in ((*batch, *rows, rank), (*batch, math.prod(rows), rank)) and (
                right.shape in ((*batch, rank, *columns), (*batch, rank, math.prod(columns)))
            ):
                fits.append((count, cut))
    if len({count for count, _ in fits}) != 1:
        raise MisfitError(
            f"factors of shapes {left.shape} and {right.shape} do not plainly make its shape, "
            f"{shape}. Check that the adapter is for this base model, or fold it with Combine"
        )
    count, cut = fits[0]
    lead = [(length,) for length in shape[:count]]
    groups = [*lead, shape[count:cut], shape[cut:]]
    left = MergedAxes(left, [*lead, left.shape[count:-1], (rank,)])
    right = MergedAxes(right, [*lead, (rank,), right.shape[count + 1 :]])
    return SplitAxes(LowRankSum(MergedAxes(weight, groups), left, right, scale, precision), groups)
