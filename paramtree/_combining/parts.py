"""Opens the checkpoints that are combined, and describes their combination."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.nesting import graft
from paramtree._rules.folding import adapter_config
from paramtree._sources import is_tree, opened_with_tree


def open_parts(
    stack: contextlib.ExitStack, sources: Sequence[Any], caller: str
) -> list[Checkpoint]:
    """Opens each source on the stack. A tree is called by its position."""
    first = sources[0] if sources else None
    if not sources or (isinstance(first, list | tuple) and not any(map(is_tree, first))):
        raise UsageError(f"{caller} takes each checkpoint as an argument: {caller}(*paths).")
    parts = []
    for number, source in enumerate(sources, 1):
        part, tree = stack.enter_context(opened_with_tree(source, f"tree {number}"))
        # The stored form keeps a tree's lists and empty nodes, which restoring it will need.
        stored = tree.as_stored() if tree and "" not in part else part
        parts.append(stored if stored.keys() == part.keys() else part)
    return parts


def require_one_scale(parts: Sequence[Checkpoint], fix: str) -> None:
    """Refuses adapters that fold differently, since the result keeps only the last's settings."""
    configs = [part.origin.metadata.get("adapter_config") or {} for part in parts]
    if not all(adapter_config.fold_alike(config, configs[0]) for config in configs[1:]):
        raise UsageError("The adapters have different settings in adapter_config.json", fix)


def combined(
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
