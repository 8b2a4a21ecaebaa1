"""Saves trees, and converts checkpoints between formats, names and dtypes."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from paramtree._convert import adapter, export
from paramtree._core.errors import FormatError, MismatchError, OverwriteError, UsageError, printable
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.nesting import Tree, children, graft
from paramtree._core.leaves.views import Cropped, View
from paramtree._core.names.boxes import in_a_box
from paramtree._core.names.names import quoted
from paramtree._core.names.patterns import Patterns, as_regexes, select
from paramtree._core.runtime import logs
from paramtree._core.units import plural
from paramtree._formats.huggingface.writer import ModelFolder, shard_bytes
from paramtree._formats.write import write
from paramtree._formats.writing.writable import too_deep
from paramtree._merge.fixes import make_plan
from paramtree._merge.plan import Request, plan_leaves
from paramtree._numerics.arithmetic import cast
from paramtree._numerics.casts import float_name
from paramtree._rules.alignment import align
from paramtree._rules.basic.rules import Rule, check_rules
from paramtree._rules.raw_codes import refuse_cast_codes
from paramtree._rules.rewriting import Entry
from paramtree._sources import Path, filtered, is_path, need_values, opened, opened_with_tree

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
    config: Mapping[str, Any] | None = None,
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
        config: The keys to change in the `config.json` of a `huggingface` folder, such as
            `{"vocab_size": 50304}`. With `lora_alpha`, the folder is a PEFT adapter for `like`.

    >>> import numpy as np
    >>> convert({"w": np.ones(2), "step": 7}, "w.npz", dtype="float16")
    >>> np.load("w.npz")["w"].dtype, np.load("w.npz")["step"].dtype
    (dtype('float16'), dtype('int64'))
    """
    rules, dtype = check_rules(rules), None if dtype is None else float_name(dtype)
    if max_shard_size is not None and format != "huggingface":
        raise UsageError("Only a Hugging Face folder has shards. Set format to 'huggingface'.")
    if config is not None and format != "huggingface":
        raise UsageError("Only a Hugging Face folder has a config. Set format to 'huggingface'.")
    changes = None if config is None else export.checked_config(config)
    with contextlib.ExitStack() as stack:
        source, tree = stack.enter_context(opened_with_tree(src))
        need_values(source.leaves)
        model = source  # What gives the result its nesting.
        if like is not None:
            model, tree = stack.enter_context(opened_with_tree(like, "`like`"))
        request = Request(
            source=source, model=model, tree=tree, rules=rules, only=only, to_file=True, dtype=dtype
        )
        folder = None
        if format == "huggingface":
            chosen, leaves, folder = _exported(request, like, changes, shard_bytes(max_shard_size))
            result = _assembled(request, leaves, {})
        else:
            chosen, old_names = _rewritten(request) if like is None else (_fitted(request), {})
            result = _assembled(request, _cast(chosen, dtype), old_names)
        if overwrite:
            _require_no_loss(dst, source, dataclasses.replace(result, leaves=chosen))
        write(dst, result, format=format, overwrite=overwrite, model_folder=folder)


def _rewritten(request: Request) -> tuple[dict[str, Leaf], dict[str, str]]:
    """Returns the leaves to write after the rules, and the name that each had before them."""
    leaves, given = request.source.leaves, None
    if request.rules:
        alignment = align(request.source, None, request.rules, precision=request.dtype)
        leaves, given = alignment.checked_leaves(), alignment.given
        if alignment.dropped:
            dropped = alignment.dropped
            logs.log(f"Rules drop {plural(len(dropped), 'leaf')}: {quoted(dropped)}.")
    leaves = _chosen(leaves, request, given)
    if request.dtype:
        refuse_cast_codes(request.source, given, leaves, request.dtype)
    return leaves, {name: entry.stored[0] for name, entry in (given or {}).items()}


def _fitted(request: Request) -> dict[str, Leaf]:
    """Returns the leaves to write: those of `like`, with the source's values."""
    plan, alignment = make_plan(request)
    if not plan.ok:
        raise MismatchError(str(plan), plan)
    for warning in plan.warnings:
        logs.warn(warning)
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


def _exported(
    request: Request, like: object, changes: Mapping[str, Any] | None, most_bytes: float
) -> tuple[dict[str, Leaf], dict[str, Leaf], ModelFolder]:
    """Returns the leaves for a Hugging Face folder, those of them to store, and its other files."""
    original = export.original_of(request.model, request.source)
    if changes and "lora_alpha" in changes and not original.is_adapter:
        source = filtered(request.source, request.only)
        if like is not None and not original.weights:  # PEFT adapts any PyTorch model.
            original = original._replace(weights=request.model)
        leaves, config = adapter.fit(source, original, request.rules, changes)
        return leaves, _cast(leaves, request.dtype), export.adapter_folder(config, original)
    if original.weights:
        request = dataclasses.replace(request, model=original.weights, tree=None)
        alignment = plan_leaves(dataclasses.replace(request, only=None))[1]
        chosen = _chosen(alignment.made, request, alignment.given)
    else:
        chosen = _rewritten(request)[0] if like is None else _fitted(request)
    result = export.fit(_cast(chosen, request.dtype), original, changes, most_bytes)
    leaves = result.leaves
    if original.weights:
        _require_names(request, alignment.made, result)
        leaves = {result.prefix + x if x in result.expected else x: leaves[x] for x in leaves}
    return chosen, leaves, result.folder


def _require_names(request: Request, made: Mapping[str, Leaf], result: export.Export) -> None:
    """Refuses leaves that differ from the original's in a way that nothing accounts for."""
    expected = {name: x for name, x in result.expected.items() if name not in result.excused}
    expected |= {name: made[name] for name in result.excused if name in made}
    model = Checkpoint(expected, request.model.origin)
    plan, _ = make_plan(dataclasses.replace(request, model=model, only=None))
    if plan.missing or plan.unexpected or plan.mismatched or plan.problems:
        raise MismatchError(
            f"{plan}\nThe model is the one that the config.json of {request.model.origin} "
            "describes. If yours is another, say how with config={...}.",
            plan,
        )
    lacking = [x for x in result.expected if x not in result.leaves and x not in result.excused]
    if lacking:
        raise MismatchError(
            f"`only` leaves out {quoted(lacking)}, which would get random values when the folder "
            "is loaded. Write a part of a model as a .safetensors file."
        )


def _require_no_loss(dst: Path, source: Checkpoint, result: Checkpoint) -> None:
    """Refuses to replace the checkpoint that is being read by one that has only a part of it."""
    stamps = {stamp for leaf in source.values() for stamp in _stamps(leaf)}
    if not stamps:
        return
    # If nothing there opens, it is not the source. `write` judges whether it may be replaced.
    lost = []
    with contextlib.suppress(FormatError), opened(dst, tolerant=True) as old:
        is_read = any(stamps & _stamps(leaf) for leaf in old.values())
        if is_read or (source.stored_in and source.stored_in.folder.lies_in(os.fspath(dst))):
            kept = {stamp for leaf in result.values() for stamp in _stamps(leaf)}
            lost += [x for x, leaf in old.items() if x not in result and not _stamps(leaf) & kept]
            lost += [x for x in old.strings if x not in result.strings]
    if lost:
        raise OverwriteError(
            f"{printable(old.origin.path)} is the source, and the result lacks its {quoted(lost)}, "
            "so it is never replaced. Choose a new path, and delete the old one afterwards."
        )


def _stamps(leaf: Leaf) -> set[str]:
    """Returns the stamps of the stored leaves that a leaf is made from."""
    found = set(leaf.stamp.split("\n")) if leaf.stamp else set()
    return found.union(*map(_stamps, leaf.inputs)) if isinstance(leaf, View) else found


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


def _cast(leaves: Mapping[str, Leaf], dtype_name: str | None) -> dict[str, Leaf]:
    """Casts the float leaves that have another dtype."""
    return {
        name: cast(leaf, dtype_name, name)
        if dtype_name and dtypes.kind(leaf.dtype_name) == "float"
        else leaf
        for name, leaf in leaves.items()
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
        only = as_regexes(request.only, [*source, *leaves], source, request.model)
        strings, nested = {}, nested and _pruned(nested, only)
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
