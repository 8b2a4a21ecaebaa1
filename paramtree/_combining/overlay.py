"""Lays checkpoints over each other, such as an adapter over its base model."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from paramtree._combining.parts import combined, open_parts
from paramtree._core.errors import UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.folding import fold
from paramtree._core.names.names import quoted
from paramtree._core.runtime import logs
from paramtree._core.units import plural
from paramtree._numerics.arithmetic import is_wide_float
from paramtree._rules.alignment import align
from paramtree._rules.folding import adapter_config
from paramtree._rules.folding.quantization import quantized_weights

_ONE_AT_A_TIME = (
    "To apply both, convert the base and one with FoldLora, and lay the other over that."
)


def overlay(*sources: Any) -> Checkpoint:
    """Opens several checkpoints as one that has the leaves of them all. It reads no values.

    Where several have a name, the last one's leaf is taken, and that is logged.

    Args:
        *sources: Paths, URLs, open checkpoints or trees, starting with the base.

    >>> import numpy as np
    >>> both = overlay({"body": np.ones(2), "head": np.ones(9)}, {"head": np.zeros(3)})
    >>> {name: leaf.shape for name, leaf in both.items()}
    {'body': (2,), 'head': (3,)}
    """
    with contextlib.ExitStack() as stack:
        parts = open_parts(stack, sources, "overlay")
        _require_one_scale(parts)
        leaves = dict(parts[0].leaves)
        for part in parts[1:]:
            # The alignment knows a leaf under the name that it has with and without a box.
            so_far = Checkpoint(dict(leaves), part.origin)
            alignment = align(part, so_far, ())
            old_names = dict(zip(alignment.wanted, so_far, strict=True))
            new = {old_names.get(n, x.stored[0]): x.leaf for n, x in alignment.given.items()}
            if replaced := [name for name in new if name in leaves]:
                labels = quoted([label for label, _ in fold(replaced)])
                logs.log(f"{part.origin} replaces {plural(len(replaced), 'leaf')}: {labels}.")
            if lost := [name for name in replaced if "lora_" in name]:
                logs.warn(
                    f"The adapter in {part.origin} replaces the earlier one in {quoted(lost, 1)}, "
                    f"rather than adding to it. {_ONE_AT_A_TIME}"
                )
            for name in _stale_scales(leaves, new):
                del leaves[name]
            leaves |= new
        return combined(parts, leaves, " + ".join(str(part.origin) for part in parts), stack)


def _require_one_scale(parts: Sequence[Checkpoint]) -> None:
    """Refuses adapters that fold differently, since the overlay keeps only the last's settings."""
    configs = [x for part in parts if (x := part.origin.metadata.get("adapter_config"))]
    if not all(adapter_config.fold_alike(config, configs[0]) for config in configs):
        raise UsageError(
            f"The adapters have different settings in adapter_config.json. {_ONE_AT_A_TIME}"
        )


def _stale_scales(old: Mapping[str, Leaf], new: Mapping[str, Leaf]) -> list[str]:
    """Lists what describes the codes that float weights replace, and so must go with them."""
    return [
        name
        for group in quantized_weights(old)
        if group.weight in new and is_wide_float(new[group.weight]) and group.scale not in new
        for name in group.needed
        if name not in new
    ]
