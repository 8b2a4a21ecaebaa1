"""Hugging Face's sharded checkpoints: a JSON index that gives each leaf's file."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from paramtree._core.checkpoint import Checkpoint, Origin
from paramtree._core.errors import FormatError, MissingPathError
from paramtree._core.names import quoted
from paramtree._formats import damage, limits
from paramtree._formats.files import table
from paramtree._formats.reading import Reading, parse_json
from paramtree._formats.storage.base import Location, Source, checked_relative


def read(source: Source, location: Location, reading: Reading) -> Checkpoint:
    path = source.path
    limits.HEADER.check(source.size, path)
    index = parse_json(source.read(0, source.size), path)
    if not isinstance(files := index.get("weight_map"), dict) or not files:
        cause = "the file is JSON, but is neither a checkpoint nor an index of shards"
        raise FormatError(path, cause, "Give the file of weights, or its folder")
    limits.LEAVES.check(len(files), path)
    promised = defaultdict(list)
    for name, file in files.items():
        promised[checked_relative(file, path)].append(name)
    folder, shards = location.parent, []
    for file, names in sorted(promised.items()):
        with reading.salvaging():
            shards.append(read_shard(folder / file, names, reading))
    metadata = index.get("metadata")
    return join(shards, path, metadata if isinstance(metadata, dict) else {}, reading)


def read_shard(location: Location, names: Collection[str], reading: Reading) -> Checkpoint:
    try:
        shard = table.read_file(location, reading, shard=True)
    except MissingPathError:
        cause = f"this shard is missing, and with it {quoted(list(names))}"
        raise FormatError(location.path, cause, "Download or copy the whole folder") from None
    if lacking := [name for name in names if name not in shard and name not in shard.strings]:
        cause = f"this shard lacks {quoted(lacking)}, which the index puts in it"
        reading.report(FormatError(location.path, cause, damage.AGAIN))
    return shard


def join(
    shards: Collection[Checkpoint], path: str, metadata: dict[str, Any], reading: Reading
) -> Checkpoint:
    leaves, strings = {}, {}
    for shard in shards:
        if twice := [name for name in shard if name in leaves]:
            cause = f"another shard also holds {quoted(twice)}"
            reading.report(FormatError(shard.origin.path, cause, damage.AGAIN))
        leaves.update(shard.leaves)
        strings.update(shard.strings)
        metadata = {**shard.origin.metadata, **metadata}
    origin = next((shard.origin for shard in shards), Origin(path, "safetensors"))
    checksummed = bool(shards) and all(shard.origin.checksummed for shard in shards)
    origin = dataclasses.replace(origin, path=path, metadata=metadata, checksummed=checksummed)
    return Checkpoint(leaves, origin, strings)
