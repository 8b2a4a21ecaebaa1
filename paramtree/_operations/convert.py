"""Saves trees, and converts checkpoints between formats, names and dtypes."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from paramtree._alignment.pairing import align
from paramtree._alignment.rules import Rule, check_rules
from paramtree._core import dtypes, logs
from paramtree._core.checkpoint import Checkpoint
from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaf import Leaf
from paramtree._core.names import quoted
from paramtree._core.patterns import Patterns, select
from paramtree._core.units import plural
from paramtree._formats.writers.writing import write
from paramtree._numerics.casts import Cast, float_name
from paramtree._operations.advising import make_plan
from paramtree._operations.planning import Request
from paramtree._operations.sources import Path, is_path, need_values, opened_with_tree
from paramtree._trees.opened import OpenTree


def save(path: Path, source: Any, *, format: str | None = None, overwrite: bool = False) -> None:
    """Writes a tree or a checkpoint, atomically, as the format's own library would.

    The suffix gives the format: `.safetensors`, `.npz`, `.msgpack`, or none for Orbax. In a job of
    several processes, call it from one.

    >>> import numpy as np
    >>> save(path := getfixture("tmp_path") / "w.npz", {"head": {"bias": np.ones(2)}})
    >>> list(np.load(path))
    ['head/bias']
    """
    if not is_path(path):
        raise UsageError("save takes the path first, and then the tree: save(path, tree).")
    convert(source, path, format=format, overwrite=overwrite)


def convert(
    src: Any,
    dst: Path,
    *,
    rules: Rule | Iterable[Rule] = (),
    like: Any = None,
    dtype: Any = None,
    only: Patterns | None = None,
    overwrite: bool = False,
    format: str | None = None,
) -> None:
    """Writes `src` to `dst` as `save` does, a piece at a time.

    `rules` rewrite the leaves. `like` is a model or a checkpoint whose names, shapes and nesting
    the result must have. `only` keeps the resulting names that match. `dtype` casts the float
    leaves, and an overflow is an error.

    >>> import numpy as np
    >>> path = getfixture("tmp_path") / "w.npz"
    >>> convert({"w": np.ones(2), "step": 7}, path, dtype="float16")
    >>> np.load(path)["w"].dtype, np.load(path)["step"].dtype
    (dtype('float16'), dtype('int64'))
    """
    rules, narrow = check_rules(rules), None if dtype is None else float_name(dtype)
    with contextlib.ExitStack() as stack:
        source, tree = stack.enter_context(opened_with_tree(src))
        nesting = tree or source
        need_values(source.leaves)
        leaves = source.leaves
        if like is not None:
            model, tree = stack.enter_context(opened_with_tree(like, "`like`"))
            nesting, leaves = tree or model, _fitted(source, model, tree, rules, only)
        elif rules:
            leaves = _rewritten(source, rules)
            nesting = Checkpoint(leaves, source.origin, source.strings)
        if only is not None:
            chosen = select(leaves, only)
            leaves = {name: leaf for name, leaf in leaves.items() if name in chosen}
        if not leaves:
            raise UsageError("There are no arrays to write. Check the tree, and the rules.")
        if narrow is not None:
            leaves = {name: _cast(name, leaf, narrow) for name, leaf in leaves.items()}
        result = nesting.with_leaves(leaves)
        if only is not None:
            result = result.without_the_rest()
        write(
            dst,
            dataclasses.replace(result, origin=source.origin),
            format=format,
            overwrite=overwrite,
        )


def _rewritten(source: Checkpoint, rules: Sequence[Rule]) -> dict[str, Leaf]:
    alignment = align(source, None, rules)
    leaves = alignment.leaves()
    for warning in alignment.warnings:
        logs.warn(warning)
    if alignment.dropped:
        logs.log(
            f"Rules drop {plural(len(alignment.dropped), 'leaf')}: {quoted(alignment.dropped)}."
        )
    return leaves


def _fitted(
    source: Checkpoint,
    model: Checkpoint,
    tree: OpenTree | None,
    rules: Sequence[Rule],
    only: Patterns | None,
) -> Mapping[str, Leaf]:
    settings = tree.settings() if tree else ()
    plan, alignment = make_plan(
        Request(source, model, rules, settings=settings, only=only, placed=False)
    )
    if not plan.ok:
        lacks = plan.suggestion is not None and plan.suggestion.dont_load
        note = "\nIn convert, `only` takes the place of dont_load: name what to keep."
        raise MismatchError(str(plan) + note * bool(lacks), plan)
    for warning in plan.warnings:
        logs.warn(warning)
    logs.log(str(plan))
    made = {name: alignment.made[name] for name in plan.loaded}
    leaves = {name: made.get(name, leaf) for name, leaf in alignment.wanted.items()}
    return dict(
        zip(model, (leaf for leaf in leaves.values() if isinstance(leaf, Leaf)), strict=True)
    )


def _cast(name: str, leaf: Leaf, dtype_name: str) -> Leaf:
    is_float = dtypes.kind(leaf.dtype_name) == "float"
    return Cast(leaf, dtype_name, name) if is_float and leaf.dtype_name != dtype_name else leaf
