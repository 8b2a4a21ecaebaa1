"""Saves trees, and converts checkpoints between formats, names and dtypes."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from paramtree._core import dtypes, logs
from paramtree._core.boxes import in_a_box
from paramtree._core.checkpoint import Checkpoint
from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaf import Leaf
from paramtree._core.names import quoted
from paramtree._core.nesting import Tree, graft, only_leaves
from paramtree._core.patterns import Patterns, select
from paramtree._core.units import plural
from paramtree._core.views import Cropped
from paramtree._formats.write import write
from paramtree._merge.fixes import make_plan
from paramtree._merge.plan import Request
from paramtree._numerics.casts import Cast, float_name, warn_of_flushes
from paramtree._rules.alignment import align
from paramtree._rules.rules import Rule, check_rules
from paramtree._sources import Path, is_path, need_values, opened_with_tree


def save(path: Path, source: Any, *, format: str | None = None, overwrite: bool = False) -> None:
    """Writes a tree or a checkpoint, atomically, as the format's own library would.

    The suffix gives the format: `.safetensors`, `.npz`, `.msgpack`, or none for Orbax. In a job of
    several processes, call it from one.

    >>> import numpy as np
    >>> save("w.npz", {"head": {"bias": np.ones(2)}})
    >>> list(np.load("w.npz"))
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
    >>> convert({"w": np.ones(2), "step": 7}, "w.npz", dtype="float16")
    >>> np.load("w.npz")["w"].dtype, np.load("w.npz")["step"].dtype
    (dtype('float16'), dtype('int64'))
    """
    rules, narrow = check_rules(rules), None if dtype is None else float_name(dtype)
    with contextlib.ExitStack() as stack:
        source, tree = stack.enter_context(opened_with_tree(src))
        need_values(source.leaves)
        model, leaves = source, source.leaves
        origins = {name: name for name in leaves}
        if like is not None:
            model, tree = stack.enter_context(opened_with_tree(like, "`like`"))
            leaves = _fitted(
                Request(
                    source=source,
                    model=model,
                    tree=tree,
                    rules=rules,
                    only=only,
                    to_file=True,
                    dtype=narrow,
                )
            )
            origins = {name: name for name in leaves}
        elif rules:
            alignment = align(source, None, rules, precision=narrow)
            leaves, origins = (
                alignment.checked_leaves(),
                {n: e.stored[0] for n, e in alignment.given.items()},
            )
            if dropped := alignment.dropped:
                logs.log(f"Rules drop {plural(len(dropped), 'leaf')}: {quoted(dropped)}.")
        if only is not None:
            chosen = select(leaves, only)
            leaves = {name: leaf for name, leaf in leaves.items() if name in chosen}
        casts = {} if narrow is None else _casts(leaves, narrow)
        leaves = {**leaves, **casts}
        stored = tree.as_stored() if tree else model
        if not leaves:
            raise UsageError("There are no arrays to write. Check the tree, and the rules.")
        for name in (name for name, leaf in leaves.items() if leaf.abstract):
            raise UsageError(
                f"The source lacks {quoted([name])}, and `like` has no value for it. "
                "Pass a real model as `like`, or leave it out with `only`."
            )
        nested = _nested(leaves, origins, dict(zip(model, stored, strict=True)), stored)
        if only is not None:
            nested = nested and only_leaves(nested)
        result = Checkpoint(leaves, source.origin, model.strings if only is None else {}, nested)
        write(dst, result, format=format, overwrite=overwrite)
    warn_of_flushes(
        {name: cast.flushed for name, cast in casts.items()},
        {name: cast.dtype_name for name, cast in casts.items()},
    )


def _fitted(request: Request) -> dict[str, Leaf]:
    """Returns the leaves of `like` under its own names, with the source's values."""
    plan, alignment = make_plan(request)
    if not plan.ok:
        note = "\nIn convert, `only` takes the place of dont_load: name what to keep."
        lacks = plan.suggestion is not None and plan.suggestion.dont_load
        raise MismatchError(f"{plan}{note if lacks else ''}", plan)
    for warning in plan.warnings:
        logs.warn(warning)
    logs.log(str(plan))
    wanted, made = alignment.wanted, alignment.made
    leaves = dict(wanted) | {name: _keyed_like(made[name], wanted[name]) for name in plan.loaded}
    return dict(zip(request.model, leaves.values(), strict=True))


def _keyed_like(leaf: Leaf, like: Leaf) -> Leaf:
    """Marks the raw data of PRNG keys as keys, if the model's leaf is a typed key."""
    if like.key_impl and not leaf.key_impl:
        leaf = Cropped(leaf, leaf.shape)  # A view of it all, as the leaf may be the caller's.
        leaf.key_impl = like.key_impl
    return leaf


def _nested(
    leaves: Mapping[str, Leaf],
    origins: Mapping[str, str],
    spelling: Mapping[str, str],
    stored: Checkpoint,
) -> Tree | None:
    """Puts the leaves into the stored nesting, each in a box if it came from one.

    `origins` gives the name that each leaf came from, and `spelling` how that name is stored.
    """
    if stored.stored_tree is None:
        return None
    boxes, named = stored.bare, {}
    for name, leaf in leaves.items():
        old = spelling[origins[name]]
        if name in (origins[name], boxes.get(old)):
            named[old] = leaf
        else:
            named[in_a_box(name) if old in boxes else name] = leaf
    return graft(stored.stored_tree, named)


def _casts(leaves: Mapping[str, Leaf], dtype_name: str) -> dict[str, Cast]:
    """Casts the float leaves that have another dtype."""
    return {
        name: Cast(leaf, dtype_name, name)
        for name, leaf in leaves.items()
        if dtypes.kind(leaf.dtype_name) == "float" and leaf.dtype_name != dtype_name
    }
