"""Reads model folders as the Hugging Face libraries write them, and sharded checkpoints.

A folder may hold the same weights in several formats, beside files that are not weights. Shards are
listed by a JSON index that gives each leaf's file, or are only numbered in their names.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from paramtree._core.checkpoint import Checkpoint, Origin
from paramtree._core.errors import FormatError, MissingPathError
from paramtree._core.leaf import Leaf
from paramtree._core.names import natural_order, quoted
from paramtree._formats import configs, files, limits
from paramtree._formats.context import ReadContext
from paramtree._formats.metadata import parse_object, with_notes
from paramtree._formats.trees import with_origin
from paramtree._storage import damage
from paramtree._storage.blobs import Blob
from paramtree._storage.concurrency import concurrently
from paramtree._storage.location import Location, checked_relative

_SUFFIXES = (
    *(".safetensors", ".msgpack", ".flax", ".npz", ".eqx", ".bin", ".pt", ".pth", ".ckpt"),
    *(".pth.tar", ".gguf", ".pkl", ".pickle", ".npy"),
)
"""The suffixes of files of weights, in order of preference."""

_STANDARD_NAME = r"((diffusion_)?(flax_|pytorch_)?|adapter_)model\.[a-z]+(\.index\.json)?"
_NOT_WEIGHTS = r"\.|(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\."
_SHARD_NAME = r"(?s)^(.*-)([0-9]{5})(-of-([0-9]{5})\.[a-z]+)\Z"
FILES = tuple(
    name + suffix
    for name in ("model.safetensors", "flax_model.msgpack", "pytorch_model.bin")
    for suffix in ("", ".index.json")
)
"""The most common names of a model's weights."""


def read_folder(folder: Location, context: ReadContext) -> Checkpoint:
    """Reads the model in a folder, and records its other files of weights in the origin."""
    names = weight_files(folder)
    name = _choose_model(folder, names)
    if re.match(_SHARD_NAME, name):
        checkpoint = _read_numbered(folder, name, context)
        checkpoint = with_notes(checkpoint, configs.notes(folder, name, context))
    else:
        checkpoint = read_file(folder / name, context)
    others = tuple(other for other in names if other != name)
    return with_origin(checkpoint, path=folder.path, item=name, other_items=others)


def read_file(location: Location, context: ReadContext) -> Checkpoint:
    """Reads a file of weights in any format, or, if it is an index, the shards that it lists."""
    blob = context.open(location)
    read = _read_index if files.identify(blob) == "json" else files.read_weights
    checkpoint = read(blob, location, context)
    if checkpoint.origin.format in ("safetensors", "pytorch") and is_weights(location.name):
        return with_notes(checkpoint, configs.notes(location.parent, location.name, context))
    return checkpoint


def preference(name: str) -> int:
    """Ranks a file by its suffix: the lowest is the preferred format."""
    plain = name.removesuffix(".index.json")
    return next((at for at, end in enumerate(_SUFFIXES) if plain.endswith(end)), len(_SUFFIXES))


def is_weights(name: str) -> bool:
    """Whether a file's name suggests weights, rather than a trainer's state or anything else."""
    return name.removesuffix(".index.json").endswith(_SUFFIXES) and not re.match(_NOT_WEIGHTS, name)


def weight_files(folder: Location) -> list[str]:
    """Lists a folder's files of weights. A set of shards counts once: its index or first shard."""
    all_files = [name for name, entry in folder.entries().items() if entry == "file"]
    names: dict[str, str] = {}
    for name in natural_order(filter(is_weights, all_files)):
        names.setdefault(_unsharded(name), name)
        if name.endswith(".index.json") and _unsharded(name) not in all_files:
            names[_unsharded(name)] = name
    names.update({name: name for name in all_files if name in names})
    return list(names.values())


def is_standard_name(name: str) -> bool:
    """Whether this is a name that Transformers, Diffusers or PEFT give a model's weights."""
    return bool(re.fullmatch(_STANDARD_NAME, _unsharded(name)))


def _choose_model(folder: Location, names: list[str]) -> str:
    """Picks the model's file among `names`, in the preferred format. Two models are an error."""
    standard = [name for name in names if is_standard_name(name)]
    whole = [name for name in standard if not name.startswith("adapter_")]
    choices = whole or standard or names
    best = [name for name in choices if preference(name) == min(map(preference, choices))]
    if len(best) > 1 or (not standard and len({name.rpartition(".")[0] for name in choices}) > 1):
        cause = f"the directory holds several checkpoints: {quoted(choices, 5)}"
        raise FormatError(folder.path, cause, "Give the path of one")
    return best[0]


def _unsharded(name: str) -> str:
    """Returns the name that a shard or an index would have if the model were one file."""
    return re.sub(r"-[0-9]{5}-of-[0-9]{5}|\.index\.json$", "", name)


def _read_index(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads the shards that a JSON index lists, as one checkpoint."""
    path = blob.path
    index = parse_object(blob.read_all(), path)
    if not isinstance(weight_map := index.get("weight_map"), dict) or not weight_map:
        cause = "the file is JSON, but is neither a checkpoint nor an index of shards"
        raise FormatError(path, cause, "Give the file of weights, or its folder")
    limits.LEAVES.check(len(weight_map), path)
    expected = defaultdict(list)
    for name, file in weight_map.items():
        expected[checked_relative(file, path)].append(name)
    metadata = index.get("metadata")
    shards = _read_shards(location.parent, expected, context)
    return _join(shards, path, metadata if isinstance(metadata, dict) else {}, context)


def _read_numbered(folder: Location, first: str, context: ReadContext) -> Checkpoint:
    """Reads shards that have no index, such as GGUF's. Their names say how many there are."""
    stem, number, tail, count = re.findall(_SHARD_NAME, first)[0]
    numbers = range(min(int(number), 1), int(count) + 1)
    expected: dict[str, list[str]] = {f"{stem}{number:05}{tail}": [] for number in numbers}
    if int(number) == 0 and (last := f"{stem}{count}{tail}") not in folder.entries():
        del expected[last]  # Counting from zero, some end at the count and some before it.
    return _join(_read_shards(folder, expected, context), folder.path, {}, context)


def _read_shards(
    folder: Location, expected: Mapping[str, list[str]], context: ReadContext
) -> list[Checkpoint]:
    """Opens each file of `expected`, and checks that it holds the leaves listed for it."""

    def read_shard(file: str) -> Checkpoint:
        location, names = folder / file, expected[file]
        try:
            shard = files.read_weights(context.open(location), location, context)
        except MissingPathError:
            cause = "this shard is missing" + (f", and with it {quoted(names)}" if names else "")
            raise FormatError(location.path, cause, "Download or copy the whole folder") from None
        if lacking := [name for name in names if name not in shard and name not in shard.strings]:
            cause = f"this shard lacks {quoted(lacking)}, which the index puts in it"
            context.report(FormatError(location.path, cause, damage.AGAIN))
        return shard

    shards = []
    for _, outcome in concurrently(read_shard, sorted(expected), folder.remote):
        with context.tolerating_damage():
            shards.append(outcome())
    return shards


def _join(
    shards: list[Checkpoint], path: str, metadata: dict[str, Any], context: ReadContext
) -> Checkpoint:
    """Merges shards into one checkpoint. A name that is in two of them is damage."""
    leaves: dict[str, Leaf] = {}
    strings: dict[str, str] = {}
    stored: dict[str, Any] = {}
    for shard in shards:
        if twice := [name for name in shard if name in leaves]:
            cause = f"another shard also holds {quoted(twice)}"
            context.report(FormatError(shard.origin.path, cause, damage.AGAIN))
        leaves.update(shard.leaves)
        strings.update(shard.strings)
        stored.update(shard.origin.metadata)
    limits.LEAVES.check(len(leaves), path)
    origin = Origin(
        path,
        shards[0].origin.format if shards else "unknown",
        metadata={**stored, **metadata},
        checksummed=bool(shards) and all(shard.origin.checksummed for shard in shards),
    )
    return Checkpoint(leaves, origin, strings)
