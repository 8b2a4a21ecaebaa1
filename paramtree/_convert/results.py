"""Works out what a conversion writes: its leaves after the rules, and their nesting."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.nesting import Tree, children, graft
from paramtree._core.leaves.views import Cropped
from paramtree._core.names.boxes import in_a_box
from paramtree._core.names.names import quoted
from paramtree._core.names.patterns import as_regexes, matching, select
from paramtree._core.runtime import logs
from paramtree._core.units import plural
from paramtree._formats.writing.writable import too_deep
from paramtree._merge.fixes import make_plan
from paramtree._merge.plan import Request, plan_leaves
from paramtree._numerics import arithmetic
from paramtree._rules.alignment import align
from paramtree._rules.raw_codes import check_copy
from paramtree._rules.rewriting import Entry


def rewritten(request: Request, keeps_config: bool) -> tuple[dict[str, Leaf], dict[str, str]]:
    """Returns the leaves to write after the rules, and the name that each had before them.

    `keeps_config` says whether the result gets a configuration, by which to read quantized codes.
    """
    leaves, given = request.source.leaves, None
    if request.rules:
        alignment = align(request.source, None, request.rules, precision=request.dtype)
        leaves, given = alignment.checked_leaves(), alignment.given
        _log_drops(alignment.dropped)
    leaves = _chosen(leaves, request, given)
    check_copy(request.source, given, leaves, request.dtype, keeps_config)
    return leaves, {name: entry.stored[0] for name, entry in (given or {}).items()}


def aimed(request: Request) -> dict[str, Leaf]:
    """Returns the leaves that the rules make for the model, for the caller to hold against it."""
    whole = dataclasses.replace(request, only=None)
    plan, alignment = plan_leaves(whole)
    if plan.problems:
        plan, _ = make_plan(whole)
        raise MismatchError(str(plan), plan)
    _log_drops(alignment.dropped)
    made = {name: leaf for name, leaf in alignment.made.items() if name not in plan.reasons}
    leaves = _chosen(made, request, alignment.given)
    check_copy(request.source, alignment.given, leaves, request.dtype, keeps_config=True)
    return leaves


def _log_drops(dropped: Sequence[str]) -> None:
    if dropped:
        logs.log(f"Rules drop {plural(len(dropped), 'leaf')}: {quoted(dropped)}.")


def fitted(request: Request, keeps_config: bool) -> dict[str, Leaf]:
    """Returns the leaves to write: those of `like`, with the source's values."""
    plan, alignment = make_plan(request)
    if not plan.ok:
        raise MismatchError(str(plan), plan)
    check_copy(request.source, alignment.given, plan.loaded, request.dtype, keeps_config)
    logs.log(str(plan))
    wanted, made = alignment.wanted, alignment.made
    leaves = dict(wanted) | {name: _keyed_like(made[name], wanted[name]) for name in plan.loaded}
    leaves = _chosen(dict(zip(request.model, leaves.values(), strict=True)), request)
    abstract = [name for name, leaf in leaves.items() if leaf.abstract]
    if abstract:
        raise UsageError(
            f"The source lacks {quoted(abstract)}, and `like` has no value for it. "
            "Pass a real model as `like`, or leave it out with `only`."
        )
    return leaves


def _keyed_like(leaf: Leaf, like: Leaf) -> Leaf:
    """Marks the raw data of PRNG keys as keys, if the model's leaf is a typed key."""
    if like.key_impl and not leaf.key_impl:
        leaf = Cropped(leaf, leaf.shape)  # A view of it all, as the leaf may be the caller's.
        leaf.key_impl = like.key_impl
    return leaf


def _chosen(
    leaves: Mapping[str, Leaf], request: Request, given: Mapping[str, Entry] | None = None
) -> dict[str, Leaf]:
    """Keeps what `only` matches. A filter goes by the variables that the rules made a leaf from."""
    source, chosen = request.source, set(leaves)
    if given and source.pick:
        pick = source.pick

        def pick_results(pattern: Any) -> set[str]:
            picked = pick(pattern)
            return {name for name, entry in given.items() if picked.intersection(entry.stored)}

        source = dataclasses.replace(source, pick=pick_results)
    if request.only is not None:
        chosen = select(leaves, request.only, source, request.model)
    if not chosen:
        raise UsageError("There are no arrays to write. Check the tree, and the rules.")
    return {name: leaf for name, leaf in leaves.items() if name in chosen}


def cast(leaves: Mapping[str, Leaf], dtype_name: str | None) -> dict[str, Leaf]:
    """Casts the float leaves that have another dtype."""
    return {
        name: arithmetic.cast(leaf, dtype_name, name)
        if dtype_name and dtypes.kind(leaf.dtype_name) == "float"
        else leaf
        for name, leaf in leaves.items()
    }


def assembled(
    request: Request, leaves: Mapping[str, Leaf], old_names: Mapping[str, str]
) -> Checkpoint:
    """Makes the checkpoint to write."""
    try:
        nested = _nested(leaves, old_names, request)
    except RecursionError:
        raise too_deep() from None
    source, strings = request.source, request.model.strings
    if request.only is not None:
        only = as_regexes(request.only, [*source, *leaves], source, request.model)
        strings = {name: strings[name] for name in strings if matching(only, [name])}
        nested = nested and _pruned(nested, only)
    return Checkpoint(leaves, source.origin, strings, nested, stored_in=source.stored_in)


def _pruned(node: Tree, only: Sequence[re.Pattern[str]], prefix: str = "") -> Tree:
    """Keeps a tree's leaves, and the strings and empty nodes that `only` matches.

    A list that loses a child becomes a dict, so that the others keep their names.
    """
    kept: dict[Any, Any] = {}
    for key, child in children(node):
        name = f"{prefix}{key}"
        if isinstance(child, Leaf):
            kept[key] = child
        elif child and isinstance(child, dict | list | tuple):
            inner = _pruned(child, only, f"{name}/")
            if inner:
                kept[key] = inner
        elif matching(only, [name]):
            kept[key] = child
    return kept if isinstance(node, dict) or len(kept) < len(node) else type(node)(kept.values())


def _nested(
    leaves: Mapping[str, Leaf], old_names: Mapping[str, str], request: Request
) -> Tree | None:
    """Puts the leaves into the model's stored nesting, each in a box if it came from one."""
    model = request.model
    stored = request.tree.as_stored() if request.tree else model
    if stored.stored_tree is None:
        return None
    spelling, boxes, named = dict(zip(model, stored, strict=True)), stored.bare, {}
    for name, leaf in leaves.items():
        old = old_names.get(name, name)
        spelled = spelling.get(old, old)
        if name in (old, boxes.get(spelled)):
            named[spelled] = leaf
        else:
            named[in_a_box(name) if spelled in boxes else name] = leaf
    return graft(stored.stored_tree, named)
