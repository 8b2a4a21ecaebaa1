"""Lays checkpoints over each other, such as an adapter over its base model."""

import contextlib
from typing import Any

from paramtree._combining.parts import combined, open_parts
from paramtree._core import logs
from paramtree._core.checkpoint import Checkpoint
from paramtree._core.folding import fold
from paramtree._core.names import quoted
from paramtree._core.units import plural
from paramtree._rules.alignment import align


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
            leaves |= new
        return combined(parts, leaves, " + ".join(str(part.origin) for part in parts), stack)
