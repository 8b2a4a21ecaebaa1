"""What formats cannot hold. Every refusal is made before anything is written."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from paramtree._core import dtypes
from paramtree._core.checkpoint import Checkpoint
from paramtree._core.errors import UsageError
from paramtree._core.names import name_clash, quoted
from paramtree._core.nesting import Tree, children


def refuse(format: str, names: Sequence[str], cause: str, fix: str) -> None:
    """Raises if there are any `names`."""
    if names:
        raise UsageError(f"{format} cannot hold {quoted(names)}: {cause}. {fix}.")


def require_dtypes(format: str, checkpoint: Checkpoint, held: Collection[str]) -> None:
    lacking = {leaf.dtype_name for leaf in checkpoint.leaves.values()}.difference(held)
    floats = all(dtypes.kind(name) == "float" for name in lacking)
    refuse(
        format,
        [name for name, leaf in checkpoint.leaves.items() if leaf.dtype_name in lacking],
        f"it has no {' or '.join(sorted(lacking))}",
        "Write .msgpack, which holds every dtype" + (", or cast to float32" if floats else ""),
    )


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(
            f"{quoted([text])} is not valid Unicode, so it cannot be written. Rename or replace it."
        ) from None


def walk(node: Tree, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Every node under `node` with its keys, parents first. Tree formats store keys as text."""
    keys_by_text: dict[str, Any] = {}
    for key, child in children(node):
        require_unicode(str(key))
        if keys_by_text.setdefault(str(key), key) != key:
            name = "/".join(map(str, (*path, key)))
            raise name_clash(name, (*path, keys_by_text[str(key)]), (*path, key))
        yield (*path, key), child
        if isinstance(child, dict | list | tuple):
            yield from walk(child, (*path, key))
