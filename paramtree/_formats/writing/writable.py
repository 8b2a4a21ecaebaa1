"""Checks that writers share, to refuse what a format cannot hold before anything is written."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.nesting import Tree, children
from paramtree._core.names.names import name_clash, quoted
from paramtree._formats import limits

_DEEPEST = limits.DEPTH.most - 4  # In msgpack, an array in chunks takes some levels itself.


def refuse(format: str, names: Sequence[str], cause: str, fix: str) -> None:
    """Raises a UsageError that `format` cannot hold `names`, unless there are none."""
    if names:
        raise UsageError(f"{format} cannot hold {quoted(names)}: {cause}. {fix}.")


def require_dtypes(format: str, checkpoint: Checkpoint, held: Collection[str]) -> None:
    """Refuses the leaves whose dtypes are not among those `held` by the format."""
    lacking = {leaf.dtype_name for leaf in checkpoint.leaves.values()}.difference(held)
    floats = all(dtypes.kind(name) == "float" for name in lacking)
    refuse(
        format,
        [name for name, leaf in checkpoint.leaves.items() if leaf.dtype_name in lacking],
        f"it has no {' or '.join(sorted(lacking))}",
        "Write .msgpack, which holds every dtype" + (", or cast to float32" if floats else ""),
    )


def require_readable(checkpoint: Checkpoint) -> None:
    """Refuses what no format could give back: invalid text, deep nesting and too many axes."""
    names = [*checkpoint.leaves, *checkpoint.strings]
    for text in (*names, *checkpoint.strings.values()):
        require_unicode(text)
    level = [checkpoint.stored_tree]
    for _ in range(_DEEPEST + 1):
        nodes = [node for node in level if isinstance(node, dict | list | tuple)]
        level = [child for node in nodes for _, child in children(node)]
    if level or any(name.count("/") >= _DEEPEST for name in names):
        raise too_deep()
    wide = [name for name, leaf in checkpoint.items() if len(leaf.shape) > limits.AXES.most]
    refuse("A checkpoint", wide, f"it has over {limits.AXES.most} axes", "Reshape it")


def too_deep() -> UsageError:
    """Makes the error for nesting that a reader would refuse."""
    return UsageError(
        f"The tree is nested over {_DEEPEST} levels deep, so it could not be read back. Flatten it."
    )


def require_unicode(text: str) -> None:
    """Refuses text that cannot be encoded as UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(
            f"{quoted([text])} is not valid Unicode, so it cannot be written. Rename or replace it."
        ) from None


def walk(node: Tree, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields every node under `node` with its path of keys, parents first.

    Formats store keys as text, so two keys with the same text, such as 1 and "1", are refused.
    """
    keys_by_text: dict[str, Any] = {}
    for key, child in children(node):
        require_unicode(str(key))
        if keys_by_text.setdefault(str(key), key) != key:
            name = "/".join(map(str, (*path, key)))
            raise name_clash(name, (*path, keys_by_text[str(key)]), (*path, key))
        yield (*path, key), child
        if isinstance(child, dict | list | tuple):
            yield from walk(child, (*path, key))
