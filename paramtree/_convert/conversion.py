"""Saves trees, and converts checkpoints between formats, names and dtypes."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from paramtree._convert import export, results
from paramtree._core.errors import FormatError, OverwriteError, UsageError, printable
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.views import View
from paramtree._core.names.patterns import Patterns
from paramtree._formats.context import PART
from paramtree._formats.file_names import parse_shard, unsharded
from paramtree._formats.huggingface.writer import shard_bytes
from paramtree._formats.open_path import open_path
from paramtree._formats.write import loses, write
from paramtree._merge.plan import Request
from paramtree._numerics.casts import float_name
from paramtree._rules.alignment import align
from paramtree._rules.basic.rules import Drop, Rename, Rule, check_rules
from paramtree._sources import Path, is_path, need_values, opened_with_tree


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
    if not is_path(dst):
        raise UsageError("convert takes the source first, and then the path: convert(src, path).")
    rules, dtype = check_rules(rules), None if dtype is None else float_name(dtype)
    if format != "huggingface" and not (max_shard_size is None and config is None):
        raise UsageError(
            "Only a Hugging Face folder has shards and a config. Set format to 'huggingface'."
        )
    with contextlib.ExitStack() as stack:
        whole = only is None and not any(isinstance(rule, Drop) for rule in rules)
        source, tree = stack.enter_context(opened_with_tree(src, whole=whole))
        need_values(source.leaves)
        model = source  # What gives the result its nesting.
        if like is not None:
            model, tree = stack.enter_context(opened_with_tree(like, "`like`"))
        request = Request(
            source=source, model=model, tree=tree, rules=rules, only=only, to_file=True, dtype=dtype
        )
        folder, old_names = None, dict[str, str]()
        if format == "huggingface":
            leaves, stored, folder = export.fit(request, config, shard_bytes(max_shard_size))
        else:
            if like is None:
                _refuse_unsure_prefix(rules)
                leaves, old_names = results.rewritten(request, keeps_config=False)
            else:
                leaves = results.fitted(request, keeps_config=False)
            stored = results.cast(leaves, dtype)
        result = results.assembled(request, stored, old_names)
        old = _source_at(dst, source) if overwrite else None
        if old is not None:
            _require_no_loss(old, request, leaves, result.strings)
        write(dst, result, format, overwrite, in_place=old is not None, model_folder=folder)


def _refuse_unsure_prefix(rules: Iterable[Rule]) -> None:
    """Refuses the inverse of a rule that stripped a prefix, which not every name may have had."""
    for rule in rules:
        if isinstance(rule, Rename) and rule.undoes and rule.pattern in ("(.*)", "(.+)"):
            raise UsageError(
                f"The inverse of {rule.undoes} cannot tell which names that rule matched",
                f"Pass the old checkpoint as `like`. If it matched them all, write {rule} yourself",
            )


def _source_at(dst: Path, source: Checkpoint) -> Checkpoint | None:
    """Lists the checkpoint at `dst`, if the source is read from it."""
    read, place, path = _stamps(source.values()), source.stored_in, os.fspath(dst)
    if not read:
        return None
    # If nothing there opens, it is not the source. `write` judges whether it may be replaced.
    with contextlib.suppress(FormatError), open_path(path + PART, tolerant=True) as old:
        folder, name = os.path.split(path)
        is_shard = place and parse_shard(name) and unsharded(place.file) == unsharded(name)
        lies_there = place and place.folder.lies_in(folder if is_shard else path)
        if not (lies_there or read & _stamps(old.values())):
            return None
        if "part" in old.origin.metadata:
            raise OverwriteError(
                f"{printable(old.origin.path)} is read, but not as a whole checkpoint, so it is "
                "never replaced. Choose a new path, and delete the old one afterwards."
            )
        return old
    return None


def _require_no_loss(
    old: Checkpoint, request: Request, leaves: Mapping[str, Leaf], strings: Mapping[str, str]
) -> None:
    """Refuses to replace the checkpoint that is being read by one that has only a part of it."""
    source = request.source
    read, kept = _stamps(source.values()), _stamps(leaves.values())
    lost = [name for name in old.strings if name not in strings]
    if request.only is not None and request.rules:  # It may leave out a piece of a leaf.
        lost += [name for name in align(source, None, request.rules).made if name not in leaves]
    for name, leaf in old.items():
        stamps = _stamps([leaf])
        is_laid_over = source.origin.combined and name in leaves and not stamps & read
        if not (stamps & kept or is_laid_over):
            lost.append(name)
    if lost:
        raise loses(old.origin.path, lost)


def _stamps(leaves: Iterable[Leaf]) -> set[str]:
    """Returns the stamps of the stored leaves that some leaves are made from."""
    found = set()
    for leaf in leaves:
        if leaf.stamp:
            found.update(leaf.stamp.split("\n"))
        if isinstance(leaf, View):
            found |= _stamps(leaf.inputs)
    return found
