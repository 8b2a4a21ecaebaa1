"""Makes one lazy checkpoint of several: `overlay` and `average`."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.nesting import graft
from paramtree._core.leaves.regions import Region
from paramtree._core.leaves.roles import Role, role_of
from paramtree._core.names.folding import fold
from paramtree._core.names.names import natural_order, quoted
from paramtree._core.runtime import logs
from paramtree._core.units import plural
from paramtree._numerics import decoding
from paramtree._numerics.arithmetic import (
    Common,
    Computed,
    common_dtype,
    is_computed,
    is_wide_float,
    working_dtype,
)
from paramtree._numerics.casts import Rounded, unrounded
from paramtree._numerics.engine import BLOCK, buffer
from paramtree._rules.alignment import align
from paramtree._rules.folding import adapter_config
from paramtree._rules.folding.adapters import adapter_leaves, adapters, is_from_peft
from paramtree._rules.folding.quantization import quantized_weights
from paramtree._sources import is_tree, need_values, opened_with_tree
from paramtree._trees.flatten import named_leaves

_FOLD_FIRST = "First convert each overlay(base, adapter) with FoldLora, and average those"
_ONE_AT_A_TIME = "To apply both, convert the base and one with FoldLora, and overlay the other"


def overlay(*sources: Any, factorwise: bool = False) -> Checkpoint:
    """Opens several checkpoints as one that has the leaves of them all. It reads no values.

    Where several have a name, the last one's leaf is taken, and that is logged.

    Args:
        *sources: Paths, URLs, open checkpoints or trees, starting with the base.
        factorwise: Whether an adapter's leaves may replace an earlier adapter's, whose update
            is then lost.

    >>> import numpy as np
    >>> both = overlay({"body": np.ones(2), "head": np.ones(9)}, {"head": np.zeros(3)})
    >>> {name: leaf.shape for name, leaf in both.items()}
    {'body': (2,), 'head': (3,)}
    """
    with contextlib.ExitStack() as stack:
        parts = _open_parts(stack, sources, "overlay")
        leaves = dict(parts[0].leaves)
        for part in parts[1:]:
            # The alignment knows a leaf under the name that it has with and without a box.
            so_far = Checkpoint(dict(leaves), part.origin)
            alignment = align(part, so_far, ())
            old_names = dict(zip(alignment.wanted, so_far, strict=True))
            new = {old_names.get(n, x.stored[0]): x.leaf for n, x in alignment.given.items()}
            replaced = [name for name in new if name in leaves]
            factors = set(adapter_leaves(leaves))
            lost = [name for name in replaced if name in factors or is_from_peft(name)]
            if lost and not factorwise:
                raise UsageError(
                    f"{part.origin} would replace {quoted(lost, 1)} of an earlier adapter, rather "
                    f"than add to it. {_ONE_AT_A_TIME}. To replace it, pass factorwise=True "
                    "(--factorwise)."
                )
            if replaced:
                labels = quoted([label for label, _ in fold(replaced)])
                logs.log(f"{part.origin} replaces {plural(len(replaced), 'leaf')}: {labels}.")
            for name in _stale_scales(leaves, new):
                del leaves[name]
            leaves |= new
        kept = set(leaves.values())
        in_use = [x for x in parts if any(x.get(found.a) in kept for found in adapters(x))]
        _require_one_scale(in_use, _ONE_AT_A_TIME)
        result = _combined(parts, leaves, " + ".join(str(part.origin) for part in parts), stack)
        layers = tuple(layer for part in parts for layer in part.layers or [part])
        return dataclasses.replace(result, layers=layers)


def _stale_scales(old: Mapping[str, Leaf], new: Mapping[str, Leaf]) -> list[str]:
    """Lists what describes the codes that float weights replace, and so must go with them."""
    return [
        name
        for group in quantized_weights(old)
        if group.weight in new and is_wide_float(new[group.weight]) and group.scale not in new
        for name in group.needed
        if name not in new
    ]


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
        parts = _open_parts(stack, sources, "average")
        factors, first = _checked(weights, len(parts)), parts[0]
        sides = [_lined_up(part, first) for part in parts]
        found = adapter_leaves(first.leaves) or list(filter(is_from_peft, first))
        if found and len(parts) > 1 and not factorwise:
            raise UsageError(
                f"The average of adapters' factors such as {quoted(found[:1])} is not the average "
                f"of their updates. {_FOLD_FIRST}. To average the factors, pass factorwise=True "
                "(--factorwise)."
            )
        if found:
            _require_one_scale(parts, _FOLD_FIRST)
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
        return _combined(parts, leaves, title, stack)


def _checked(weights: Iterable[float] | None, count: int) -> list[float]:
    try:
        factors = [1 / count] * count if weights is None else [float(x) for x in weights]
    except (TypeError, ValueError):
        factors = []
    is_listed = not isinstance(weights, str | Mapping | Set)  # They give digits, keys, any order.
    if not is_listed or len(factors) != count or not all(map(math.isfinite, factors)):
        fix = f"Give {count} finite numbers in order, one for each"
        raise UsageError(f"The weights are {weights!r}", fix)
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
    total = _WeightedSum([unrounded(leaf) for leaf in inputs], factors, wide, widest.name, name)
    return total if total.dtype_name == result else Rounded(total, result, name)


class _WeightedSum(Computed):
    """The sum of leaves times their factors, accumulated in `wide`."""

    def __init__(
        self,
        inputs: Sequence[Leaf],
        factors: Sequence[float],
        wide: np.dtype[Any],
        result: str,
        name: str,
    ) -> None:
        super().__init__(inputs, inputs[0].shape, result)
        self._factors, self._wide, self._name, self.borrowed = factors, wide, name, False
        self._nested = any(map(is_computed, inputs))

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        # A term may overflow where the sum does not, as twice a mask's lowest number does.
        for wide in (self._wide, np.result_type(self._wide, np.longdouble)):
            with contextlib.suppress(FloatingPointError):
                return self._sum(region, wide)
        raise MismatchError(
            f"The weighted sum of {quoted([self._name])} overflows {self.dtype_name}. Use smaller "
            "weights, or leave it out."
        )

    def _sum(self, region: Region, wide: np.dtype[Any]) -> Array:
        out = np.empty(regions.extent(region), self.dtype)
        # What is stored plainly is read a block at a time, and so stays in the processor's cache.
        held = [leaf.fetch(region) if leaf.grain else None for leaf in self.inputs]
        for block in regions.tiles(region, BLOCK):
            within = regions.relative(block, region)
            target = regions.part(out, within)
            total, term = (buffer(use, wide, target.size) for use in ("sum", "term"))
            if self._nested:  # An input that is a sum itself overwrites the thread's buffer.
                total = np.empty_like(total)
            for at, (leaf, values) in enumerate(zip(self.inputs, held, strict=True)):
                room = buffer("addend", np.uint8, target.size * leaf.itemsize)
                bits = leaf.fetch(block, room) if values is None else regions.part(values, within)
                numbers = decoding.numbers(np.asarray(bits), leaf.dtype_name, "addend as numbers")
                with np.errstate(all="ignore", over="raise"):
                    np.multiply(numbers, self._factors[at], term if at else total, dtype=wide)
                    if at:
                        total += term
            with np.errstate(all="ignore", over="raise"):
                target[...] = total.reshape(target.shape)
        return out


def _is_list_of_sources(sources: Sequence[Any]) -> bool:
    """Whether the first argument lists paths, or is the only one and lists trees that are alike."""
    first = sources[0]
    if not isinstance(first, list | tuple):
        return False
    if not any(map(is_tree, first)):
        return True
    if len(sources) > 1 or len(first) < 2:
        return False
    return len({tuple(named_leaves(item)) for item in first}) == 1


def _open_parts(
    stack: contextlib.ExitStack, sources: Sequence[Any], caller: str
) -> list[Checkpoint]:
    """Opens each source on the stack. A tree is called by its position."""
    if not sources or _is_list_of_sources(sources):
        raise UsageError(f"{caller} takes each checkpoint as an argument: {caller}(*paths).")
    parts = []
    for number, source in enumerate(sources, 1):
        part, tree = stack.enter_context(opened_with_tree(source, f"tree {number}"))
        # The stored form keeps a tree's lists and empty nodes, which restoring it will need.
        stored = tree.as_stored() if tree and "" not in part else part
        parts.append(stored if stored.keys() == part.keys() else part)
    return parts


def _require_one_scale(parts: Sequence[Checkpoint], fix: str) -> None:
    """Refuses adapters that fold differently, since the result keeps only the last's settings."""
    configs = [part.origin.metadata.get("adapter_config") or {} for part in parts]
    if not all(adapter_config.fold_alike(config, configs[0]) for config in configs[1:]):
        raise UsageError("The adapters have different settings in adapter_config.json", fix)


def _combined(
    parts: Sequence[Checkpoint], leaves: Mapping[str, Leaf], title: str, stack: contextlib.ExitStack
) -> Checkpoint:
    """Makes the checkpoint that has these leaves in the first part's nesting.

    It takes over the stack, and so closes what was opened for it.
    """
    formats, items = {part.origin.format for part in parts}, {part.origin.item for part in parts}
    nesting = parts[0].stored_tree
    origin = Origin(
        title,
        formats.pop() if len(formats) == 1 else "mixed",
        item=items.pop() if len(items) == 1 else None,
        metadata={key: value for part in parts for key, value in part.origin.metadata.items()},
        checksummed=all(part.origin.checksummed for part in parts),
        combined=True,
    )
    strings = {name: text for part in parts for name, text in part.strings.items()}
    nesting = graft(nesting, leaves) if nesting and strings == parts[0].strings else None
    return Checkpoint(
        leaves,
        origin,
        {name: text for name, text in strings.items() if name not in leaves},
        nesting,
        audit=lambda: [finding for part in parts for finding in part.audit()],
        close=stack.pop_all().close,
        stored_in=parts[0].stored_in,
    )
