"""Finds the signs that what was read is not the whole: one shard, or one of a folder's weights.

Each is an error, unless the path ends in `::part`. For a file, its name, its contents or the files
beside it can show that. For a folder, each entry that was not read must hold no weights, or be a
known copy of those that were.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from paramtree._core.errors import FormatError, MissingPackageError
from paramtree._core.leaves.checkpoint import Checkpoint, StoredIn
from paramtree._core.names.names import natural_order, quoted
from paramtree._formats import file_names, runs, shards, table, unreadable
from paramtree._formats.context import PART, ReadContext, beside_the_path
from paramtree._formats.orbax import layout
from paramtree._storage.concurrency import concurrently
from paramtree._storage.location import Location

_MERGE = "For the whole model, merge the parts with the library that wrote them"
_OPEN_ALL = "For the whole model, open the folder that holds all the shards"
_PICKLED = ("pytorch", "pickle")
_INDEXES = {
    "safetensors": "model.safetensors.index.json",
    "pytorch": "pytorch_model.bin.index.json",
    "msgpack": "flax_model.msgpack.index.json",
}
# How Llama, Megatron, DeepSpeed, FSDP, fairseq, vLLM and DeepSeek number each process's file.
_RANK = (
    r"(?<![a-z])(rank|consolidated|shard|part|layer(?=_[0-9]+-model_)|model(?=_?[0-9]+-m[op]))"
    r"([-_.]?)([0-9]{1,6})"
)
# How verl and DeepSeek put the number of processes in each one's file.
_WORLD = r"world_size_([0-9]+)_rank_[0-9]|model[0-9]+-mp([0-9]+)"
# How Megatron and DeepSpeed record it inside.
_PARALLEL = ("mp_world_size", *(f"args/{x}_model_parallel_size" for x in ("tensor", "pipeline")))
# As a shard is named, but with no total.
_NUMBERED_SHARD = r"([a-z_]+[-_.]0|(\w+_)?(model|params|weights|state)[-_.])[0-9]+\.[a-z]+"
# What remains of a DTensor or a ShardedTensor that a file does not hold whole.
_PIECE = r"(/1)?/(_local_tensor|shards_metadata/1/shard_offsets/0)$"

# What publishers put beside a model: the same weights for another library, or in another precision.
_VARIANT = r"[-_.](b?fp?(16|32)|non_ema|quantized|q?u?int8\w*|q4\w*|bnb4|O[1-4])(?=\.)"
_COPY = (
    r"(diffusion_)?(pytorch_|flax_|tf_)model(_fsdp)?\.\w+|(model|consolidated)\.safetensors"
    r"|consolidated\.[0-9]+\.pth|(optimizer|pytorch_model_fsdp)_0"
    r"|onnx|openvino|original|metal|coreml|gguf"
)
_EXPORT = rf"\.(gguf|onnx|tflite|ot)$|{unreadable.TENSORFLOW_DATA}"
_UNREADABLE = rf"\.(tflite|distcp)$|{unreadable.TENSORFLOW_DATA}"
_ARCHIVE = r"(\.(zip|tar|tgz|gz|bz2|xz|zst|lz4|7z))+$"
_LEVELS, _MOST_SUBFOLDERS = 2, 16  # How far to look for weights below a folder.
# In a subfolder, these are samples or logs, unless their names say otherwise.
_DATA = r"(?!.*(param|weight|model|state|ckpt|checkpoint)).*\.(npy|pkl|pickle)"
_COPY_OF_A_STEP = r"(?i)[^0-9]*(best|export|wandb)[^0-9]*|hf|huggingface"
_STEP_FILE = r"(?i)(?:checkpoint|ckpt|step|epoch|iter)[-_.=]?([0-9]{1,18})\.[a-z0-9]+"
_STEP_WORD = r"(?i)checkpoint|ckpt|step|epoch|iter|^[0-9]"


def report_if_part(checkpoint: Checkpoint, file: Location, context: ReadContext) -> None:
    """Reports it if the checkpoint in a file is part of a larger one."""
    sign = next(_signs(checkpoint, file), None)
    if sign:
        cause, fix = sign
        context.report_part(file.path, f"this is only part of a checkpoint: {cause}", fix)


def report_passed_over(checkpoint: Checkpoint, folder: Location, context: ReadContext) -> None:
    """Reports the weights in a folder that the checkpoint which was read from it does not have."""
    origin = checkpoint.origin
    unread = [name for name in origin.other_items if name.partition("/")[0] in folder.entries()]
    found = concurrently(lambda x: _is_passed_over(folder / x, checkpoint), unread, folder.remote)
    others = [name for name, is_passed_over in found if is_passed_over()]
    if not others:
        return
    read = quoted([origin.item]) if origin.item else "its own arrays"
    if origin.step is not None:
        read = f"step {origin.step}"
    fix = "Give the path of one, or join several with paramtree.overlay"
    if any(name.startswith("adapter_model") for name in others):
        fix = "To apply the adapter, join the two files with paramtree.overlay, and use FoldLora()"
    cause = f"besides {read}, the directory holds weights in {quoted(others, 10)}"
    context.report_part(folder.path, cause, fix)


def no_checkpoint(folder: Location) -> FormatError:
    """Makes the error for a folder that is no checkpoint itself, and says what it does hold."""
    names = folder.subdirectories()
    if names and other_ranks(names[0], names):
        return unmerged(folder.path, names)
    inner = [name for name in names[:_MOST_SUBFOLDERS] if _holds_weights(folder / name)]
    if inner:
        cause = f"the directory holds no checkpoint itself, but weights in {quoted(inner, 10)}"
        return FormatError(folder.path, cause, "Give the path of one")
    return unreadable.no_checkpoint(folder.path, folder.entries())


def unmerged(path: str, names: list[str]) -> FormatError:
    """Makes the error for a folder of parts, which do not say how they fit together."""
    cause = f"the directory holds a part from each process: {quoted(names, 5)}"
    return FormatError(path, cause, f"{_MERGE}. To open one of them, add {PART} to its path")


def other_ranks(name: str, beside: Iterable[str]) -> list[str]:
    """Lists the names that differ from `name` only in the number of the process that saved them."""
    template = re.sub(_RANK, r"\1\2#", name)
    alike = [other for other in beside if re.sub(_RANK, r"\1\2#", other) == template]
    # Ranks count from zero, which tells them from the rank of a LoRA.
    numbers = [found for other in alike for found in re.findall(_RANK, other)]
    if all(word == "rank" and int(number) for word, _, number in numbers):
        return []
    return natural_order(other for other in alike if other != name)


def _signs(checkpoint: Checkpoint, file: Location) -> Iterator[tuple[str, str]]:
    """Yields each sign that there is more than this file, with its fix. The cheapest come first."""
    origin = checkpoint.origin
    if origin.format in _PICKLED:
        pieces = [re.sub(_PIECE, "", name) for name in checkpoint if re.search(_PIECE, name)]
        if pieces:
            yield f"it holds one process's piece of {quoted(pieces)}", _MERGE
    shard = file_names.parse_shard(file.name)
    if shard and (shard.total > 1 or not int(shard.digits)):
        yield f"it is shard {int(shard.digits)} of {shard.total}", _OPEN_ALL
    count = origin.metadata.get("split.count", 1)
    if origin.format == "gguf" and count not in (0, 1):
        yield f"it is one of {count} files", f"{_OPEN_ALL}, under their original names"
    # Megatron gives each rank a directory.
    places = [file, file.parent] if "rank" in file.parent.name else [file]
    for place in places:
        if re.search(_RANK, place.name):
            with beside_the_path():
                others = other_ranks(place.name, place.parent.entries())
                if others:
                    yield f"other processes saved {quoted(others)}", _MERGE
        if re.search(r"(consolidated\.|mp_rank_)0[0-9]*[1-9]", place.name):
            yield "its name shows that it is not the first process's", _MERGE
        for name in _PARALLEL:
            size = checkpoint.get(name) if "mp_rank" in place.name else None
            if size is not None and not size.shape and size.read() > 1:
                yield f"its {name} is {size.read()}", _MERGE
    world = re.search(_WORLD, file.name)
    count = int(world[1] or world[2]) if world else 1
    if count > 1:
        yield f"its name shows that it is one of {count} processes' files", _MERGE
    with beside_the_path():
        if re.fullmatch(_NUMBERED_SHARD, file.name) and runs.are_shards(runs.series_of(file)):
            yield "the numbered files beside it hold other leaves", runs.JOIN_SHARDS
    index_name = _INDEXES.get(origin.format)
    if origin.format == "keras" and re.search(file_names.KERAS_SHARD, file.name):
        index_name = re.sub(file_names.KERAS_SHARD, file_names.KERAS_INDEX, file.name)
    with beside_the_path():
        if index_name and (file.parent / index_name).entry_type() == "file":
            with contextlib.closing((file.parent / index_name).open()) as blob:
                listing, _ = shards.parse_index(blob)
            if file.name in listing and len(listing) > 1:
                yield f"{index_name} lists it among {len(listing)} shards", "Open that index"


def _is_passed_over(entry: Location, checkpoint: Checkpoint) -> bool:
    """Whether an entry that was not read holds weights, other than a copy or an earlier step."""
    name, in_run = entry.name, checkpoint.origin.step is not None
    folder, file = checkpoint.stored_in or StoredIn(entry.parent)
    read = {os.path.realpath(place.path) for place in (folder, folder / file)}
    if not entry.remote and os.path.realpath(entry.path) in read:  # A link, such as `latest`.
        return False
    if in_run and re.fullmatch(_COPY_OF_A_STEP, name):
        return False
    if entry.entry_type() != "directory":
        packed = re.search(rf"([0-9]{{1,18}})(\.[a-z]+)?{_ARCHIVE}", name)
        if in_run and packed and re.search(_STEP_WORD, name):  # An old step may be packed away.
            return int(packed[1]) > (checkpoint.origin.step or 0)
        step = re.fullmatch(_STEP_FILE, name)
        if in_run and step and int(step[1]) > (checkpoint.origin.step or 0):
            return True
        is_beside = file and (folder / name).address == entry.address
        return not (is_beside and _is_copy(entry, file, checkpoint)) and _holds_arrays(entry)
    # Beside a final model, the steps that led to it are expected.
    return not re.fullmatch(_COPY, name) and _holds_weights(entry, steps_count=in_run)


def _is_copy(file: Location, read: str, checkpoint: Checkpoint) -> bool:
    """Whether a file is the one named `read` in another format, precision or step."""
    name, read = re.sub(_VARIANT, "", file_names.unsharded(file.name)), file_names.unsharded(read)
    if re.fullmatch(rf"{re.escape(read)}(-[0-9]+)?", name):  # big_vision adds an earlier step.
        return True
    is_export = bool(re.search(_EXPORT, file.name)) and not name.endswith(read.rpartition(".")[2])
    is_model = file_names.is_standard(read) and not read.startswith("adapter_")
    # Beside a file with a standard name, another is read only if the configuration names it.
    if (is_model or name == "model.safetensors") and (is_export or re.fullmatch(_COPY, name)):
        return True
    if name.rpartition(".")[0] == read.rpartition(".")[0]:
        with contextlib.suppress(FormatError):
            return is_export or table.shapes_in(file).keys() == checkpoint.keys()
    return False


def _holds_arrays(file: Location) -> bool:
    """Whether a file holds more than settings. If it cannot be read, its name decides."""
    if file_names.is_trainers_state(file.name):
        return False
    with contextlib.suppress(FormatError, MissingPackageError), beside_the_path():
        return any(table.shapes_in(file).values())
    names = file.name, re.sub(_ARCHIVE, "", file.name)
    return any(map(file_names.is_weights, names)) or bool(re.search(_UNREADABLE, file.name))


def _holds_weights(folder: Location, steps_count: bool = True, levels: int = _LEVELS) -> bool:
    """Whether a subfolder is a checkpoint, or has one in it or a few levels below it."""
    with beside_the_path():  # Such as lost+found.
        if not steps_count and runs.is_step(folder):
            return False
        if layout.has_own_files(folder) or file_names.is_distcp(folder):
            return True
        names = [name for name in file_names.weight_files(folder) if not re.fullmatch(_DATA, name)]
        if any(_holds_arrays(folder / name) for name in names):
            return True
        below = [folder / x for x in folder.subdirectories()[:_MOST_SUBFOLDERS] if x[0] != "."]
        return levels > 1 and any(_holds_weights(x, steps_count, levels - 1) for x in below)
    return False
