"""Warns when a file that was opened alone is only a part of a checkpoint.

Its name, its contents or the files beside it can show that. It still opens, since looking at one
part is often what the user wants.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator

from paramtree._core.errors import FormatError, ParamtreeError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.names.names import natural_order, quoted
from paramtree._formats import file_names, shards
from paramtree._formats.context import ReadContext
from paramtree._storage.location import Location

_MERGE = "For the whole model, merge the parts with the library that wrote them"
_OPEN_ALL = "For the whole model, open the folder that holds all the shards"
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
# What remains of a DTensor or a ShardedTensor that a file does not hold whole.
_PIECE = r"(/1)?/(_local_tensor|shards_metadata/1/shard_offsets/0)$"


def warn_if_partial(checkpoint: Checkpoint, file: Location, context: ReadContext) -> None:
    """Warns, and records for the audit, if the checkpoint in a file is part of a larger one."""
    for cause, fix in _signs(checkpoint, file):
        context.warn(FormatError(file.path, f"this is only part of a checkpoint: {cause}", fix))
        return


def unmerged(path: str, names: list[str]) -> FormatError:
    """Makes the error for a folder of parts, which do not say how they fit together."""
    cause = f"the directory holds a part from each process: {quoted(names, 5)}"
    return FormatError(path, cause, f"{_MERGE}. One of them opens only its own part")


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
    if origin.format in ("pytorch", "pickle"):
        found = filter(None, (re.search(_PIECE, name) for name in checkpoint))
        if pieces := [match.string[: match.start()] for match in found]:
            yield f"it holds one process's piece of {quoted(pieces)}", _MERGE
    if (shard := file_names.parse_shard(file.name)) and (shard.total > 1 or not int(shard.digits)):
        yield f"it is shard {int(shard.digits)} of {shard.total}", _OPEN_ALL
    if origin.format == "gguf" and (count := origin.metadata.get("split.count", 1)) not in (0, 1):
        yield f"it is one of {count} files", f"{_OPEN_ALL}, under their original names"
    # Megatron gives each rank a directory.
    for place in (file, file.parent) if "rank" in file.parent.name else (file,):
        if re.search(_RANK, place.name):
            with contextlib.suppress(ParamtreeError):  # The parent may not be ours to list.
                if others := other_ranks(place.name, place.parent.entries()):
                    yield f"other processes saved {quoted(others)}", _MERGE
        if re.search(r"(consolidated\.|mp_rank_)0[0-9]*[1-9]", place.name):
            yield "its name shows that it is not the first process's", _MERGE
    if (world := re.search(_WORLD, file.name)) and (count := int(world[1] or world[2])) > 1:
        yield f"its name shows that it is one of {count} processes' files", _MERGE
    if origin.format in _INDEXES and not file_names.is_standard(file.name):
        with contextlib.suppress(ParamtreeError):  # Most files have no index beside them.
            index = file.parent / _INDEXES[origin.format]
            with contextlib.closing(index.open()) as blob:
                listing, _ = shards.parse_index(blob)
            if file.name in listing and len(listing) > 1:
                yield f"{index.name} lists it among {len(listing)} shards", _OPEN_ALL
