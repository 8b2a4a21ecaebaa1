"""Reads a file of weights, or the model in a folder as the Hugging Face libraries write it.

A folder may hold the same weights in several formats, whole or in shards, beside other files.
"""

import dataclasses
from typing import NoReturn

from paramtree._core.errors import FormatError
from paramtree._core.leaves.checkpoint import Checkpoint, StoredIn
from paramtree._core.names.names import quoted
from paramtree._formats import file_names, parts, shards, table
from paramtree._formats.context import ReadContext, beside_the_path
from paramtree._formats.file_names import preference, unsharded, weight_files
from paramtree._formats.huggingface import configs
from paramtree._formats.metadata import with_notes, with_origin, with_unread
from paramtree._storage.location import Location

_USUAL = ("model.safetensors", "flax_model.msgpack", "pytorch_model.bin")
FILES = (
    *_USUAL,
    *(f"{name}.index.json" for name in _USUAL),
    "adapter_model.safetensors",
    configs.CONFIG,
)
"""The most common names of a model's weights, and of the files that change which are read."""


def is_model(folder: Location) -> bool:
    """Whether a folder has weights under a standard name, or one that its configuration gives."""
    standard = any(map(file_names.is_standard, weight_files(folder)))
    return standard or configs.named_weights(folder) is not None


def pipeline_models(folder: Location) -> list[str]:
    """Lists the subfolders that hold the models of a Diffusers pipeline, if the folder is one."""
    names = folder.subdirectories() if "model_index.json" in folder.entries() else []
    return [f"{name}/" for name in names if weight_files(folder / name)]


def refuse_pipeline(folder: Location, context: ReadContext) -> NoReturn:
    """Raises the error that lists a pipeline's models, and any loose weights beside them."""
    choices = quoted([*pipeline_models(folder), *weight_files(folder)], 10)
    cause = f"the directory is a Diffusers pipeline, with weights in {choices}"
    raise FormatError(folder.path, cause, "Give the path of one")


def read_folder(folder: Location, context: ReadContext) -> Checkpoint:
    """Reads the model in a folder, and records what else may hold arrays in the origin."""
    name = configs.named_weights(folder) or _choose_model(folder)
    shard = file_names.parse_shard(name)
    listing = shards.numbered(shard, folder) if shard else {}
    checkpoint = _read(folder / name, listing, context)
    rivals = [x for x in folder.entries() if file_names.parse_shard(x) and unsharded(x) == name]
    if rivals:
        cause = f"the directory holds both {name} and shards such as {quoted([min(rivals)])}"
        fix = "One may be from an earlier save: give the path of the file, or of the index"
        context.report_part(folder.path, cause, fix)
    checkpoint = with_origin(checkpoint, path=folder.path, item=name)
    checkpoint = dataclasses.replace(checkpoint, stored_in=StoredIn(folder, name))
    read = {x for x in folder.entries() if (folder / x).address in context.opened}
    return with_unread(checkpoint, folder, {name, *read})


def read_file(location: Location, context: ReadContext) -> Checkpoint:
    """Reads a file of weights in any format. An index, or a split GGUF's first file, opens all."""
    return _read(location, _gguf_parts(location), context)


def _read(file: Location, listing: shards.Listing, context: ReadContext) -> Checkpoint:
    """Reads a file, or the shards of `listing` if there are several."""
    if len(listing) > 1:
        checkpoint = shards.read(file, listing, {}, context)
    else:
        blob = context.open(file)
        if table.identify(blob) == "json":
            checkpoint = shards.read_indexed(blob, file, context)
        else:
            checkpoint = table.read_weights(blob, file, context)
            parts.report_if_part(checkpoint, file, context)
    if checkpoint.origin.format in ("safetensors", "pytorch") and file_names.is_weights(file.name):
        inline = configs.inline_notes(checkpoint.origin.metadata, file.path)
        checkpoint = with_notes(checkpoint, inline | configs.notes(file, context))
    return checkpoint


def _gguf_parts(file: Location) -> shards.Listing:
    """Lists the parts of a split GGUF, if this is its first and the others are all there."""
    shard = file_names.parse_shard(file.name)
    if not shard or int(shard.digits) != 1 or not shard.after.endswith(".gguf"):
        return {}
    listing = shards.numbered(shard, file.parent)
    with beside_the_path():
        if all((file.parent / name).entry_type() for name in listing):
            return listing
    return {}


def _choose_model(folder: Location) -> str:
    """Picks the model's file in a folder, in the preferred format. Two models are an error."""
    names = weight_files(folder)
    standard = [name for name in names if file_names.is_standard(name)]
    whole = [name for name in standard if not name.startswith("adapter_")]
    choices = whole or standard or names
    rank = min(map(preference, choices))
    best = [name for name in choices if preference(name) == rank]
    stems = {unsharded(name).rpartition(".")[0] for name in choices}
    if len(best) == 1 and (standard or len(stems) == 1):
        return best[0]
    if parts.other_ranks(best[0], choices):
        raise parts.unmerged(folder.path, choices)
    cause = f"the directory holds several checkpoints: {quoted(choices, 5)}"
    raise FormatError(folder.path, cause, "Give the path of one")
