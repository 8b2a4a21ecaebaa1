"""Averages checkpoints, or takes any weighted sum of them."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from paramtree._combining.parts import combined, open_parts, require_one_scale
from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._core.leaves.roles import Role, role_of
from paramtree._core.names.folding import fold
from paramtree._core.names.names import natural_order, quoted
from paramtree._core.runtime import logs
from paramtree._numerics import decoding
from paramtree._numerics.arithmetic import Common, Computed, common_dtype, working_dtype
from paramtree._numerics.casts import Rounded, unrounded
from paramtree._numerics.engine import BLOCK, buffer
from paramtree._rules.alignment import align
from paramtree._rules.folding.adapters import adapter_leaves
from paramtree._rules.folding.quantization import quantized_weights
from paramtree._sources import need_values

_FOLD_FIRST = "First convert each overlay(base, adapter) with FoldLora, and average those"


def average(
    *sources: Any, weights: Iterable[float] | None = None, factorwise: bool = False
) -> Checkpoint:
    """Opens the average of checkpoints that have the same leaves. Values are read when asked for.

    The sum is taken in float32 or wider, and rounded once to the stored dtype. Step counts, other
    integer scalars and PRNG keys are not averaged: they are the last checkpoint's. Any other
    integer, bool or 8-bit leaf must be equal in all, as quantized codes have no average.

    Args:
        *sources: Paths, URLs, open checkpoints or trees.
        weights: A factor for each source, used as given: they need not add up to 1, and may be
            negative. By default each is 1 over their number.
        factorwise: Whether to average LoRA's factors one by one, which does not average the
            updates that they make.

    >>> import numpy as np
    >>> base, tuned = {"w": np.array([1.0, 1.0])}, {"w": np.array([1.0, 3.0])}
    >>> average(base, tuned)["w"].read(), average(base, tuned, weights=[-1, 2])["w"].read()
    (array([1., 2.]), array([1., 5.]))
    """
    with contextlib.ExitStack() as stack:
        parts = open_parts(stack, sources, "average")
        factors, first = _checked(weights, len(parts)), parts[0]
        sides = [_lined_up(part, first) for part in parts]
        found = adapter_leaves(first.leaves) if len(parts) > 1 else []
        if found and not factorwise:
            raise UsageError(
                f"The average of LoRA factors such as {quoted(found[:1])} is not the average of "
                f"their updates. {_FOLD_FIRST}. To average the factors, pass factorwise=True "
                "(--factorwise)."
            )
        if found:
            require_one_scale(parts, _FOLD_FIRST)
        counters = {name for name, leaf in first.items() if _is_counter(name, leaf)}
        if counters:
            labels = quoted([label for label, _ in fold(counters)])
            logs.log(f"Counters and keys are not averaged, but are {parts[-1].origin}'s: {labels}.")
        codes = {group.codes for group in quantized_weights(first.leaves)}
        leaves: dict[str, Leaf] = {}
        for name in first:
            inputs = [side[name] for side in sides]
            if name in counters:
                leaves[name] = inputs[-1]
            elif name in codes or not all(map(_has_average, inputs)):
                leaves[name] = _common(name, inputs)
            else:
                leaves[name] = _averaged(name, inputs, factors)
        title = f"the average of {', '.join(str(part.origin) for part in parts)}"
        return combined(parts, leaves, title, stack)


def _checked(weights: Iterable[float] | None, count: int) -> list[float]:
    try:
        factors = [1 / count] * count if weights is None else [float(x) for x in weights]
    except (TypeError, ValueError):
        factors = []
    if len(factors) != count or not all(map(math.isfinite, factors)):
        raise UsageError(f"The weights are {weights!r}. Give {count} finite numbers, one for each.")
    return factors


def _lined_up(part: Checkpoint, first: Checkpoint) -> Mapping[str, Leaf]:
    """Returns a checkpoint's leaves under the first one's names, or raises if the two differ."""
    need_values(part.leaves)
    alignment = align(part, first, ())
    ours, theirs = alignment.checked_leaves(), alignment.wanted
    reshaped = [n for n in ours.keys() & theirs.keys() if ours[n].shape != theirs[n].shape]
    differences = [
        f"{what} {quoted(natural_order(names))}"
        for what, names in (
            ("lacks", theirs.keys() - ours.keys()),
            ("also has", ours.keys() - theirs.keys()),
            ("has another shape for", reshaped),
        )
        if names
    ]
    if differences:
        raise MismatchError(
            f"{part.origin} cannot be averaged with {first.origin}: it {' and '.join(differences)}."
            " Open the subtree that they share, as 'path:params', or convert one to the other's."
        )
    return {stored: ours[name] for stored, name in zip(first, theirs, strict=True)}


def _is_counter(name: str, leaf: Leaf) -> bool:
    is_flag = leaf.dtype_name == "bool" and not leaf.shape
    return is_flag or role_of(name, leaf) in (Role.COUNTER, Role.RNG)


def _has_average(leaf: Leaf) -> bool:
    return dtypes.kind(leaf.dtype_name) not in ("bool", "int") and leaf.itemsize > 1


def _common(name: str, inputs: Sequence[Leaf]) -> Leaf:
    return Common(
        inputs,
        f"{quoted([name])} differs between the checkpoints, and holds integers or codes, which "
        "cannot be averaged. If it is quantized, first convert each with Dequantize. Otherwise "
        "leave it out.",
    )


def _averaged(name: str, inputs: Sequence[Leaf], factors: Sequence[float]) -> Leaf:
    widest, result = np.dtype(working_dtype(inputs, None)), common_dtype(inputs)
    # Past two terms, float32 would show its rounding, and move the leaves that all have in common.
    wide = np.result_type(widest, np.float64) if len(inputs) > 2 and widest == result else widest
    total = _WeightedSum([unrounded(leaf) for leaf in inputs], factors, wide, widest.name)
    return total if total.dtype_name == result else Rounded(total, result, name)


class _WeightedSum(Computed):
    """The sum of leaves times their factors, accumulated in `wide`."""

    def __init__(
        self, inputs: Sequence[Leaf], factors: Sequence[float], wide: np.dtype[Any], result: str
    ) -> None:
        super().__init__(inputs, inputs[0].shape, result)
        self._factors, self._wide, self.borrowed = factors, wide, False

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        out = np.empty(regions.extent(region), self.dtype)
        # What is stored plainly is read a block at a time, and so stays in the processor's cache.
        held = [leaf.fetch(region) if leaf.grain else None for leaf in self.inputs]
        for block in regions.tiles(region, BLOCK):
            within = regions.relative(block, region)
            target = regions.part(out, within)
            total, term = (buffer(use, self._wide, target.size) for use in ("sum", "term"))
            for at, (leaf, values) in enumerate(zip(self.inputs, held, strict=True)):
                room = buffer("addend", np.uint8, target.size * leaf.itemsize)
                bits = leaf.fetch(block, room) if values is None else regions.part(values, within)
                numbers = decoding.numbers(np.asarray(bits), leaf.dtype_name, "addend as numbers")
                with np.errstate(all="ignore"):
                    np.multiply(numbers, self._factors[at], term if at else total, dtype=self._wide)
                    if at:
                        total += term
            target[...] = total.reshape(target.shape)
        return out
