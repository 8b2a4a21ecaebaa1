"""Decides what a directory is: an Orbax save, a model's folder, big_vision's arrays or a run."""

import contextlib
from collections.abc import Iterator

from paramtree._core.checkpoint import Checkpoint, Finding
from paramtree._core.errors import AccessError
from paramtree._formats import big_vision
from paramtree._formats import huggingface as shards
from paramtree._formats import runs as steps
from paramtree._formats import unreadable as damage
from paramtree._formats.context import Reading, with_origin
from paramtree._formats.files import table
from paramtree._formats.folders import models
from paramtree._formats.orbax import items
from paramtree._formats.orbax import tree as orbax
from paramtree._storage.location import Location


def read_folder(folder: Location, reading: Reading) -> Checkpoint:
    """Reads a directory, and notes the step and the item that it is, if it is one."""
    step, others = steps.place(folder)
    if step and step.under_way and not _reports_itself(step):
        reading.report(damage.unfinished(folder.path))
    checkpoint = _read(folder, reading, is_step=step is not None)
    if checkpoint.origin.step is not None:
        return checkpoint
    if not step and orbax.is_item(folder) and (around := items.step_around(folder, reading)):
        beside = tuple(name for name in items.names(around) if name != folder.name)
        checkpoint = with_origin(checkpoint, item=folder.name, other_items=beside)
        step, others = steps.place(around)
    return with_origin(checkpoint, step=step.number if step else None, other_steps=others)


def _read(folder: Location, reading: Reading, is_step: bool) -> Checkpoint:
    entries = folder.entries()
    if items.is_save(folder) or "_METADATA" in entries or "manifest.ocdbt" in entries:
        return items.read_save(folder, reading)
    files = models.candidates(folder)
    if any(map(models.is_usual, files)):
        return _read_model(folder, files, reading)
    pointers = [name for name in entries if name.endswith(big_vision.POINTER)]
    if len(pointers) == 1:
        return big_vision.read_latest(folder / pointers[0], reading)
    in_zarr = any(".zarray" in child.entries() for child in _first_children(folder, 3))
    found = [] if in_zarr else steps.find(folder)
    # big_vision keeps its latest npz under the name that the earlier ones add their steps to.
    if found and found[-1].location.name.rpartition("-")[0] not in files:
        return _read_run(folder, found, files, reading)
    if orbax.is_item(folder):
        return items.read_save(folder, reading)
    if in_zarr:
        return big_vision.read_folder(folder, reading)
    # Outside a step, trees that were each saved alone are not items of one checkpoint.
    children = _first_children(folder, 16)
    if any(orbax.is_item(child) and (is_step or not items.is_save(child)) for child in children):
        return items.read_save(folder, reading)
    if files:
        return _read_model(folder, files, reading)
    raise damage.no_checkpoint(folder.path, entries)


def _first_children(folder: Location, count: int) -> Iterator[Location]:
    """A few subdirectories to look into, without those that are closed to us."""
    for name in items.names(folder)[:count]:
        with contextlib.suppress(AccessError):
            (child := folder / name).entries()
            yield child


def _read_model(folder: Location, files: list[str], reading: Reading) -> Checkpoint:
    name = models.choose(folder, files)
    if shards.SHARD_NAME.match(name):
        checkpoint = shards.read_series(folder, name, reading)
    else:
        checkpoint = table.read_file(folder / name, reading)
    others = tuple(other for other in files if other != name)
    return with_origin(checkpoint, path=folder.path, item=name, other_items=others)


def _read_run(
    run: Location, found: list[steps.Step], files: list[str], reading: Reading
) -> Checkpoint:
    finished: list[steps.Step] = []
    unfinished: list[steps.Step] = []
    for step in reversed(found):
        # Looking into each step of a long run on a server would cost a request apiece.
        assumed = finished and not reading.tolerant and not step.under_way
        (finished if assumed or step.is_finished(found[0]) else unfinished).append(step)
    latest = (finished or unfinished)[0]
    if not finished and not (reading.tolerant and _reports_itself(latest)):
        raise damage.unfinished(latest.location.path)
    interrupted = [step.location for step in unfinished if step is not latest]
    if "checkpoint_tmp" in run.entries():  # Flax's own saver leaves this.
        interrupted.append(run / "checkpoint_tmp")
    for location in interrupted:
        message = str(damage.unfinished(location.path))
        reading.findings.append(Finding("", "warning" if finished else "error", message))
    if latest.kind == "file":
        checkpoint = table.read_file(latest.location, reading)
    else:
        checkpoint = _read(latest.location, reading, is_step=True)
    origin, numbered = checkpoint.origin, {step.location.name for step in found}
    noted = {"unfinished": sorted(location.name for location in interrupted)} if interrupted else {}
    return with_origin(
        checkpoint,
        path=run.path,
        step=latest.number,
        other_steps=tuple(sorted({step.number for step in finished} - {latest.number})),
        other_items=(*origin.other_items, *(name for name in files if name not in numbered)),
        metadata={**origin.metadata, **noted},
    )


def _reports_itself(step: steps.Step) -> bool:
    """Whether reading an unfinished step will itself report that."""
    return step.kind == "directory" and items.is_save(step.location)
