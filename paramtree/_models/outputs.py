"""Names the arrays that a model returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax


def named_outputs(result: Any, is_array: Callable[[Any], bool]) -> dict[str, Any]:
    """The arrays in a pytree, and in plain objects in it, such as a dataclass of outputs."""
    return dict(_arrays("", result, is_array, frozenset()))


def is_number(leaf: Any) -> bool:
    """Whether an output is a Python number that an array could hold, such as a counter."""
    return type(leaf) is float or (type(leaf) is int and abs(leaf) < 2**31)


def _arrays(
    name: str, node: Any, is_array: Callable[[Any], bool], within: frozenset[int]
) -> Iterator[tuple[str, Any]]:
    if is_array(node):
        yield name, node
    elif id(node) not in within:
        for key, child in _children(node):
            inner = f"{name}/{key}" if name else str(key)
            yield from _arrays(inner, child, is_array, within | {id(node)})


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return node.items()
    if jax.tree_util.all_leaves([node]):
        return () if callable(node) else getattr(node, "__dict__", {}).items()
    keyed = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [(jax.tree_util.keystr(keys, simple=True), child) for keys, child in keyed]
