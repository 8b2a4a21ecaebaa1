"""The norm of each module of a tree, as JAX values, for logging from a training step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.leaves import dtypes
from paramtree._core.names.names import check_depth, quoted
from paramtree._core.names.patterns import Patterns, select
from paramtree._core.runtime.imports import is_instance
from paramtree._history.modules import counted_in_norms, group_by_module
from paramtree._sources import filtered, opened_with_tree

_TOTAL = "total"


def norms(
    tree: Any,
    depth: int | None = None,
    *,
    only: Patterns | None = None,
    stacked: Patterns | None = None,
) -> dict[str, jax.Array]:
    """Computes the L2 norm of each module of some parameters, gradients or updates.

    It works under `jit` and with any sharding. Squares are summed in float32, or in float64 for
    float64 leaves. Integers, PRNG keys, counters and an optimizer's scalars are left out.

    Args:
        tree: A tree or a module, or else a checkpoint.
        depth: How many keys of a name make a module. By default a leaf's module is the numbered
            block that it is in, or else its parent.
        only: Patterns for the leaves to count.
        stacked: Patterns for the leaves whose first axis counts the layers of a scan. Each of their
            modules also gets a norm for each layer, under `module/0`, `module/1` and so on.

    Returns:
        A flat dict of scalars by module, with the norm of them all under `"total"`.

    >>> grads = {"blocks": {"w": jnp.array([[3.0, 4.0], [0.0, 12.0]])}}
    >>> {name: float(x) for name, x in norms(grads, stacked="blocks/.*").items()}
    {'blocks': 13.0, 'blocks/0': 5.0, 'blocks/1': 12.0, 'total': 13.0}
    """
    check_depth(depth)
    with opened_with_tree(_without_float0(tree)) as (whole, opened):
        scanned = set() if stacked is None else select(whole, stacked, whole)
        values, settings = (opened.values, opened.settings()) if opened else ({}, set())
        squares = {}
        for name in counted_in_norms(filtered(whole, only)):
            leaf = whole[name]
            if dtypes.kind(leaf.dtype_name) != "int" and name not in settings:
                array = values[name] if isinstance(values.get(name), jax.Array) else leaf.read()
                squares[name] = _squares(array, by_layer=name in scanned)
    result, total = {}, jnp.zeros((), jnp.float32)
    for module, names in group_by_module(squares, whole.bare, depth).items():
        if module == _TOTAL:
            raise UsageError("A module is named 'total', as the sum is", "Pass {'params': tree}")
        first, *rest = (squares[name].sum() for name in names)
        own = sum(rest, first)
        result[module], total = jnp.sqrt(own), total + own
        if layers := {name: squares[name] for name in names if name in scanned}:
            result |= {f"{module}/{at}": norm for at, norm in enumerate(_layer_norms(layers))}
    return result | {_TOTAL: jnp.sqrt(total)}


def _without_float0(tree: Any) -> Any:
    """Drops the placeholders that `grad(allow_int=True)` gives as the gradients of integers."""
    return jax.tree.map(
        lambda x: None if isinstance(x, np.ndarray) and x.dtype == jax.dtypes.float0 else x,
        tree,
        is_leaf=lambda node: is_instance(node, "flax.nnx", "Module"),
    )


def _squares(array: Any, by_layer: bool) -> jax.Array:
    """Sums the squares of an array: of all of it, or of each index of its first axis."""
    sizes = jnp.abs(array) if jnp.iscomplexobj(array) else jnp.asarray(array)
    wide = sizes if sizes.dtype == jnp.float64 else sizes.astype(jnp.float32)
    return jnp.square(wide).sum(tuple(range(1, wide.ndim)) if by_layer else None)


def _layer_norms(squares: dict[str, jax.Array]) -> jax.Array:
    """Joins the squares of a module's stacked leaves into a vector that every device has whole."""
    by_shape = {layers.shape: name for name, layers in squares.items()}
    if len(by_shape) > 1 or () in by_shape:
        raise UsageError(
            f"`stacked` matches {quoted([*by_shape.values()])}, with no first axis in common",
            "Match only the leaves of one scan",
        )
    # An axis that is explicitly sharded cannot be indexed, but it can be summed over.
    diagonal = np.identity(next(iter(by_shape))[0], np.bool_)
    first, *rest = (jnp.where(diagonal, x[:, None], 0).sum(0) for x in squares.values())
    return jnp.sqrt(sum(rest, first))
