"""Decides what a directory is: one tree, a step of items, a model's folder or a run."""

import dataclasses
from typing import Any

from paramtree._core.checkpoint import Checkpoint, Finding, Origin
from paramtree._core.errors import FormatError
from paramtree._core.names import natural_order, quoted
from paramtree._formats.files import shards, table
from paramtree._formats.folders import big_vision, models, orbax, steps
from paramtree._formats.reading import Reading, from_tree, read_json
from paramtree._formats.storage.base import Location

_STEP_MARKERS = ("_CHECKPOINT_METADATA", "orbax.checkpoint", "commit_success.txt")
_PROBED = 64  # Subdirectories looked into, when nothing says that there are items among them.


def read_folder(folder: Location, reading: Reading, *, in_run: bool = False) -> Checkpoint:
    entries = folder.entries()
    if _is_item(folder) or any(marker in entries for marker in _STEP_MARKERS):
        return _read_step(folder, reading)
    files = models.candidates(folder)
    if any(map(models.is_usual, files)):
        return _read_model(folder, files, reading)
    pointers = [name for name in entries if name.endswith(big_vision.POINTER)]
    if len(pointers) == 1:
        return big_vision.read_latest(folder / pointers[0], reading)
    inner = [folder / name for name in natural_order(entries) if entries[name] == "directory"]
    if any(".zarray" in child.entries() for child in inner[:3]):
        return big_vision.read_folder(folder, reading)
    if not in_run and (found := steps.find(folder)):
        return _read_run(folder, found, reading)
    if any(_is_item(child) and not _is_saved_alone(child) for child in inner[:_PROBED]):
        return _read_step(folder, reading)
    if files:
        return _read_model(folder, files, reading)
    if len(inner) == 1 and _is_item(inner[0]):
        return _read_step(folder, reading)
    raise _no_checkpoint(folder)


def _is_item(folder: Location) -> bool:
    entries = folder.entries()
    return any(
        entries.get(name) == "file" for name in ("_METADATA", "checkpoint", "manifest.ocdbt")
    )


def _is_saved_alone(folder: Location) -> bool:
    """Whether a tree is a checkpoint of its own, and not an item of the directory around it."""
    return "_CHECKPOINT_METADATA" in folder.entries()


def _no_checkpoint(folder: Location) -> FormatError:
    if names := natural_order(folder.entries()):
        cause = f"the directory holds no checkpoint, only {quoted(names, 5)}"
    else:
        cause = "the directory is empty, so it holds no checkpoint"
    return FormatError(folder.path, cause, "Give a file of weights, or a run, step or model folder")


def _with_origin(checkpoint: Checkpoint, **fields: Any) -> Checkpoint:
    return dataclasses.replace(checkpoint, origin=dataclasses.replace(checkpoint.origin, **fields))


def _read_model(folder: Location, files: list[str], reading: Reading) -> Checkpoint:
    name = models.choose(folder, files)
    if shard := models.SHARD.fullmatch(name):
        parts = []
        for number in range(1, int(shard[4]) + 1):
            with reading.salvaging():
                file = folder / f"{shard[1]}{number:05}{shard[3]}"
                parts.append(shards.read_shard(file, [], reading))
        checkpoint = shards.join(parts, folder.path, {}, reading)
    else:
        checkpoint = table.read_file(folder / name, reading)
    others = tuple(other for other in files if other != name)
    return _with_origin(checkpoint, path=folder.path, item=name, other_items=others)


def _read_run(run: Location, found: list[steps.Step], reading: Reading) -> Checkpoint:
    finished, unfinished = [], []
    for step in reversed(found):
        # Looking into each step of a long run on a server would cost a request apiece.
        assumed = finished and not reading.tolerant and not steps.is_temporary(step.location.name)
        done = assumed or steps.is_finished(step.location, step.kind)
        (finished if done else unfinished).append(step)
    for step in unfinished if finished else unfinished[1:]:
        message = str(steps.unfinished(step.location))
        reading.findings.append(Finding("", "warning" if finished else "error", message))
    latest = (finished or unfinished)[0]
    if latest.kind == "file":
        checkpoint = table.read_file(latest.location, reading)
    elif not finished and not latest.location.entries():
        raise steps.unfinished(latest.location)
    else:
        checkpoint = read_folder(latest.location, reading, in_run=True)
    metadata = dict(checkpoint.origin.metadata)
    if finished and unfinished:
        metadata["unfinished_steps"] = sorted(step.number for step in unfinished)
    others = tuple(sorted({step.number for step in finished} - {latest.number}))
    return _with_origin(
        checkpoint, path=run.path, step=latest.number, other_steps=others, metadata=metadata
    )


def _read_step(folder: Location, reading: Reading) -> Checkpoint:
    if not steps.is_finished(folder):
        reading.report(steps.unfinished(folder))
    metadata = _step_metadata(folder, reading)
    if _is_item(folder):
        checkpoint = orbax.read_item(folder, reading)
    else:
        checkpoint = _read_items(folder, reading)
    number = steps.parse(folder.name, "directory")
    metadata.update(checkpoint.origin.metadata)
    return _with_origin(checkpoint, step=number[1] if number else None, metadata=metadata)


def _step_metadata(folder: Location, reading: Reading) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    if "_CHECKPOINT_METADATA" in folder.entries():
        with reading.salvaging():
            stored = read_json(folder / "_CHECKPOINT_METADATA")
            if isinstance(custom := stored.get("custom_metadata"), dict):
                metadata.update(custom)
            if stored.get("metrics"):
                metadata["metrics"] = stored["metrics"]
            if isinstance(items := stored.get("item_handlers"), dict) and not _is_item(folder):
                present = {name.partition(".orbax-checkpoint-tmp")[0] for name in folder.entries()}
                if lost := [item for item in items if item not in present]:
                    cause = f"the step was saved with {quoted(lost)}, which it now lacks"
                    raise FormatError(folder.path, cause, "Copy it again, or open one of its items")
    return metadata


def _read_items(folder: Location, reading: Reading) -> Checkpoint:
    trees, metadata, others = {}, {}, []
    for name in natural_order(folder.entries()):
        child, item = folder / name, name.partition(".orbax-checkpoint-tmp")[0]
        if folder.entries()[name] == "file":
            continue
        with reading.salvaging():
            if _is_item(child):
                trees[item] = orbax.read_item(child, reading)
                metadata.update(trees[item].origin.metadata)
            else:
                others.append(item)
    origin = Origin(folder.path, "orbax", other_items=tuple(others), metadata=metadata)
    if not trees and not reading.findings:
        raise _no_checkpoint(folder)
    if len(trees) == 1:
        ((item, checkpoint),) = trees.items()
        return dataclasses.replace(checkpoint, origin=dataclasses.replace(origin, item=item))
    return from_tree({item: checkpoint.tree() for item, checkpoint in trees.items()}, origin)
