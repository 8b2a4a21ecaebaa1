"""Lays checkpoints over each other, such as an adapter over its base model."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from paramtree._combining.parts import combined, open_parts, require_one_scale
from paramtree._core.errors import UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.folding import fold
from paramtree._core.names.names import quoted
from paramtree._core.runtime import logs
from paramtree._core.units import plural
from paramtree._numerics.arithmetic import is_wide_float
from paramtree._rules.alignment import align
from paramtree._rules.folding.adapters import adapter_leaves, adapters, is_from_peft
from paramtree._rules.folding.quantization import quantized_weights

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
        parts = open_parts(stack, sources, "overlay")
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
        require_one_scale(in_use, _ONE_AT_A_TIME)
        result = combined(parts, leaves, " + ".join(str(part.origin) for part in parts), stack)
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
