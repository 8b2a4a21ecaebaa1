"""Hugging Face's sharded checkpoints: a JSON index that gives each leaf's file."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from paramtree._core.checkpoint import Checkpoint, Origin
from paramtree._core.errors import FormatError, MissingPathError
from paramtree._core.leaf import Leaf
from paramtree._core.names import quoted
from paramtree._formats import limits
from paramtree._formats import unreadable as damage
from paramtree._formats.context import Reading, concurrently
from paramtree._formats.files import table
from paramtree._formats.metadata import parse_object
from paramtree._storage.location import Location, Source, checked_relative

SHARD_NAME = re.compile(r"(?s)^(.*-)([0-9]{5})(-of-([0-9]{5})\.[a-z]+)\Z")


def read(source: Source, location: Location, reading: Reading) -> Checkpoint:
    path = source.path
    limits.HEADER.check(source.size, path)
    index = parse_object(source.read(0, source.size), path)
    if not isinstance(files := index.get("weight_map"), dict) or not files:
        cause = "the file is JSON, but is neither a checkpoint nor an index of shards"
        raise FormatError(path, cause, "Give the file of weights, or its folder")
    limits.LEAVES.check(len(files), path)
    promised = defaultdict(list)
    for name, file in files.items():
        promised[checked_relative(file, path)].append(name)
    metadata = index.get("metadata")
    shards = _read_shards(location.parent, promised, reading)
    return _join(shards, path, metadata if isinstance(metadata, dict) else {}, reading)


def read_series(folder: Location, first: str, reading: Reading) -> Checkpoint:
    """Shards that have no index, as GGUF's do not: their names say how many there are."""
    stem, number, tail, count = SHARD_NAME.findall(first)[0]
    numbers = range(min(int(number), 1), int(count) + 1)
    promised: dict[str, list[str]] = {f"{stem}{number:05}{tail}": [] for number in numbers}
    if int(number) == 0 and (last := f"{stem}{count}{tail}") not in folder.entries():
        del promised[last]  # Counting from zero, some end at the count and some before it.
    return _join(_read_shards(folder, promised, reading), folder.path, {}, reading)


def _read_shards(
    folder: Location, promised: Mapping[str, list[str]], reading: Reading
) -> list[Checkpoint]:
    def read_shard(file: str) -> Checkpoint:
        location, names = folder / file, promised[file]
        try:
            shard = table.read_file(location, reading, shard=True)
        except MissingPathError:
            cause = "this shard is missing" + (f", and with it {quoted(names)}" if names else "")
            raise FormatError(location.path, cause, "Download or copy the whole folder") from None
        if lacking := [name for name in names if name not in shard and name not in shard.strings]:
            cause = f"this shard lacks {quoted(lacking)}, which the index puts in it"
            reading.report(FormatError(location.path, cause, damage.AGAIN))
        return shard

    shards = []
    for _, outcome in concurrently(read_shard, sorted(promised), folder.remote):
        with reading.salvaging():
            shards.append(outcome())
    return shards


def _join(
    shards: list[Checkpoint], path: str, metadata: dict[str, Any], reading: Reading
) -> Checkpoint:
    leaves: dict[str, Leaf] = {}
    strings: dict[str, str] = {}
    stored: dict[str, Any] = {}
    for shard in shards:
        if twice := [name for name in shard if name in leaves]:
            cause = f"another shard also holds {quoted(twice)}"
            reading.report(FormatError(shard.origin.path, cause, damage.AGAIN))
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
