"""Saves trees, and converts checkpoints between formats, names and dtypes."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.nesting import Tree, children, graft
from paramtree._core.leaves.views import Cropped
from paramtree._core.names.boxes import in_a_box
from paramtree._core.names.names import quoted
from paramtree._core.names.patterns import Patterns, check_and_compile_patterns, select
from paramtree._core.runtime import logs
from paramtree._core.units import plural
from paramtree._formats.huggingface.ties import broken_ties, tied_names
from paramtree._formats.huggingface.writer import ModelFolder
from paramtree._formats.write import write
from paramtree._formats.writing.writable import too_deep
from paramtree._merge.fixes import make_plan
from paramtree._merge.plan import Request, plan_leaves
from paramtree._numerics.arithmetic import is_wide_float
from paramtree._numerics.casts import Cast, float_name, warn_of_flushes
from paramtree._rules.alignment import align
from paramtree._rules.basic.rules import Rule, check_rules
from paramtree._rules.raw_codes import refuse_cast_codes
from paramtree._sources import Path, is_path, need_values, opened_with_tree

if TYPE_CHECKING:
    from paramtree._trees.model_tree import OpenTree


def save(
    path: Path,
    source: Any,
    *,
    format: str | None = None,
    overwrite: bool = False,
    only: Patterns | None = None,
) -> None:
    """Writes a tree or a checkpoint, atomically, as the format's own library would.

    In a job of several processes, all may call it. All must if no process holds an array whole.

    Args:
        path: A local path, or a `gs://` or `s3://` URL. Its suffix gives the format:
            `.safetensors`, `.npz`, `.msgpack`, or none for Orbax.
        source: A tree, a module, an open checkpoint or a path.
        format: One of `orbax`, `safetensors`, `npz` and `msgpack`; `huggingface` for a model's
            folder; or `orbax-step` for a step of Orbax's managers, whose items are the tree's
            top-level keys.
        overwrite: Whether to replace a checkpoint that is at `path`.
        only: Patterns for the leaves to write.

    >>> import numpy as np
    >>> save("w.npz", {"head": {"bias": np.ones(2)}, "step": 7}, only="head/.*")
    >>> list(np.load("w.npz"))
    ['head/bias']
    """
    if not is_path(path):
        raise UsageError("save takes the path first, and then the tree: save(path, tree).")
    convert(source, path, format=format, overwrite=overwrite, only=only)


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
    max_shard_size: float | str | None = None,
) -> None:
    """Writes a checkpoint in another format, naming or dtype, a piece at a time.

    Args:
        src: A path, a URL, an open checkpoint or a tree.
        dst: Where to write, as for `save`.
        rules: Rules that rewrite the leaves.
        like: A model or a checkpoint whose names, shapes and nesting the result must have. A
            `huggingface` folder also gets its configuration and tokenizer.
        dtype: What to cast the float leaves to. An overflow is an error.
        only: Patterns for the leaves to write, matched against their names after the rules.
        overwrite: Whether to replace a checkpoint that is at `dst`.
        format: As for `save`.
        max_shard_size: The most bytes of weights in one file of a `huggingface` folder, as a
            number or as text. The default is `"5GB"`.

    >>> import numpy as np
    >>> convert({"w": np.ones(2), "step": 7}, "w.npz", dtype="float16")
    >>> np.load("w.npz")["w"].dtype, np.load("w.npz")["step"].dtype
    (dtype('float16'), dtype('int64'))
    """
    rules, dtype = check_rules(rules), None if dtype is None else float_name(dtype)
    if max_shard_size is not None and format != "huggingface":
        raise UsageError("Only a Hugging Face folder has shards. Set format to 'huggingface'.")
    with contextlib.ExitStack() as stack:
        source, tree = stack.enter_context(opened_with_tree(src))
        need_values(source.leaves)
        model = source  # What gives the result its nesting.
        if like is not None:
            model, tree = stack.enter_context(opened_with_tree(like, "`like`"))
        folder = ModelFolder.like(model, max_shard_size) if format == "huggingface" else None
        request = Request(
            source=source, model=model, tree=tree, rules=rules, only=only, to_file=True, dtype=dtype
        )
        if like is None:
            leaves, old_names = _rewritten(request, folder)
        else:
            leaves, old_names = _fitted(request, folder), {}
        casts = _casts(leaves, dtype)
        result = _assembled(request, leaves | casts, old_names)
        write(dst, result, format=format, overwrite=overwrite, model_folder=folder)
    warn_of_flushes(
        {name: cast.flushed for name, cast in casts.items()},
        {name: cast.dtype_name for name, cast in casts.items()},
    )


def _rewritten(
    request: Request, folder: ModelFolder | None
) -> tuple[dict[str, Leaf], dict[str, str]]:
    """Returns the leaves to write after the rules, and the name that each had before them."""
    leaves, given = request.source.leaves, None
    if request.rules:
        alignment = align(request.source, None, request.rules, precision=request.dtype)
        leaves, given = alignment.checked_leaves(), alignment.given
        if dropped := alignment.dropped:
            logs.log(f"Rules drop {plural(len(dropped), 'leaf')}: {quoted(dropped)}.")
    leaves = _chosen(leaves, request.only)
    if request.dtype:
        refuse_cast_codes(request.source, given, leaves, request.dtype)
    tied = tied_names(leaves, folder.config, read=True) if folder else []
    return _without(leaves, tied), {name: entry.stored[0] for name, entry in (given or {}).items()}


def _fitted(request: Request, folder: ModelFolder | None) -> dict[str, Leaf]:
    """Returns the leaves to write: those of `like`, with the source's values."""
    made = plan_leaves(request)[1].made if folder else {}
    tied = _ties_of_either_side(request, made, folder) if folder else []
    untied = _untied_heads(request, made, folder) if folder else []
    excused = [re.compile(re.escape(name)) for name in [*tied, *untied]]
    plan, alignment = make_plan(dataclasses.replace(request, dont_load=excused))
    reasons = dict.fromkeys(tied, "it is tied") | dict.fromkeys(untied, "it is no longer tied")
    plan = dataclasses.replace(plan, reasons={**plan.reasons, **reasons})
    if not plan.ok:
        raise MismatchError(str(plan), plan)
    for warning in plan.warnings:
        logs.warn(warning)
    logs.log(str(plan))
    wanted, made = alignment.wanted, alignment.made
    leaves = dict(wanted) | {name: _keyed_like(made[name], wanted[name]) for name in plan.loaded}
    leaves = dict(zip(request.model, leaves.values(), strict=True))
    leaves = _chosen(leaves | {name: made[name] for name in untied}, request.only)
    for name in (name for name, leaf in leaves.items() if leaf.abstract and name not in tied):
        raise UsageError(
            f"The source lacks {quoted([name])}, and `like` has no value for it. "
            "Pass a real model as `like`, or leave it out with `only`."
        )
    return _without(leaves, tied)


def _ties_of_either_side(
    request: Request, made: Mapping[str, Leaf], folder: ModelFolder
) -> list[str]:
    """Lists the extra names of ties in the source or `like`, unless the other has them untied."""
    model = request.model.leaves
    # A tie is left out only if its other name is written.
    kept = _chosen({**made, **model}, request.only)
    theirs = tied_names({x: model[x] for x in model if x in kept}, folder.config, read=False)
    ours = tied_names({x: made[x] for x in made if x in kept}, folder.config, read=True)
    return [
        *(name for name in ours if name in theirs or name not in model),
        *(name for name in theirs if name not in made),
    ]


def _untied_heads(request: Request, made: Mapping[str, Leaf], folder: ModelFolder) -> list[str]:
    """Lists the heads that `like` lacks as it ties them, but that have weights of their own."""
    heads = broken_ties(made, folder.config)
    return [name for name in heads if name not in request.model and is_wide_float(made[name])]


def _keyed_like(leaf: Leaf, like: Leaf) -> Leaf:
    """Marks the raw data of PRNG keys as keys, if the model's leaf is a typed key."""
    if like.key_impl and not leaf.key_impl:
        leaf = Cropped(leaf, leaf.shape)  # A view of it all, as the leaf may be the caller's.
        leaf.key_impl = like.key_impl
    return leaf


def _chosen(leaves: Mapping[str, Leaf], only: Patterns | None) -> dict[str, Leaf]:
    chosen = leaves if only is None else select(leaves, only)
    if not chosen:
        raise UsageError("There are no arrays to write. Check the tree, and the rules.")
    return {name: leaf for name, leaf in leaves.items() if name in chosen}


def _without(leaves: dict[str, Leaf], tied: Sequence[str]) -> dict[str, Leaf]:
    if tied:
        logs.log(f"Ties are stored once, so the folder has no {quoted(tied)}.")
    return {name: leaf for name, leaf in leaves.items() if name not in tied}


def _casts(leaves: Mapping[str, Leaf], dtype_name: str | None) -> dict[str, Cast]:
    """Casts the float leaves that have another dtype."""
    return {
        name: Cast(leaf, dtype_name, name)
        for name, leaf in leaves.items()
        if dtype_name and dtypes.kind(leaf.dtype_name) == "float" and leaf.dtype_name != dtype_name
    }


def _assembled(
    request: Request, leaves: Mapping[str, Leaf], old_names: Mapping[str, str]
) -> Checkpoint:
    """Makes the checkpoint to write. With `only`, it has no strings."""
    try:
        nested = _nested(leaves, old_names, request.model, request.tree)
    except RecursionError:
        raise too_deep() from None
    source, strings = request.source, request.model.strings
    if request.only is not None:
        strings, nested = {}, nested and _pruned(nested, check_and_compile_patterns(request.only))
    return Checkpoint(leaves, source.origin, strings, nested, stored_in=source.stored_in)


def _pruned(node: Tree, only: Sequence[re.Pattern[str]], prefix: str = "") -> Tree:
    """Keeps a tree's leaves, and the empty nodes that `only` matches, as restoring it needs them.

    A list that loses a child becomes a dict, so that the others keep their names.
    """
    kept: dict[Any, Any] = {}
    for key, child in children(node):
        name = f"{prefix}{key}"
        if isinstance(child, Leaf):
            kept[key] = child
        elif child and isinstance(child, dict | list | tuple):
            if inner := _pruned(child, only, f"{name}/"):
                kept[key] = inner
        elif not isinstance(child, str) and any(pattern.fullmatch(name) for pattern in only):
            kept[key] = child
    return kept if isinstance(node, dict) or len(kept) < len(node) else type(node)(kept.values())


def _nested(
    leaves: Mapping[str, Leaf],
    old_names: Mapping[str, str],
    model: Checkpoint,
    tree: "OpenTree | None",
) -> Tree | None:
    """Puts the leaves into the model's stored nesting, each in a box if it came from one."""
    stored = tree.as_stored() if tree else model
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
