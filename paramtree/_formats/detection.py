"""Decides what a path is (a file, an Orbax save, a model's folder, a run, ...), and reads it.

`_TABLE`, at the end, has the tests in order, each with its reader. Files are then told apart by
their first bytes, in `table.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from paramtree._core.leaves.checkpoint import Checkpoint, StoredIn
from paramtree._formats import big_vision, file_names, parts, runs, unreadable
from paramtree._formats.context import ReadContext, beside_the_path
from paramtree._formats.huggingface import reader as huggingface
from paramtree._formats.metadata import with_origin, with_unread
from paramtree._formats.orbax import layout
from paramtree._storage.location import Location

KNOWN_FILES = (
    *layout.FILES,
    "default/_METADATA",
    "state/_METADATA",
    *huggingface.FILES,
    ".metadata",
)
"""The files to look for in a directory that a web server does not list."""


def read(location: Location, context: ReadContext) -> Checkpoint:
    """Reads what is at a path. If that is part of a run, the origin says which step and item."""
    if _is_file(location):
        return read_alone(location, context)
    from paramtree._formats.orbax import items

    step, others = runs.step_and_siblings(location)
    if step and step.in_progress and not step.is_orbax_save():
        context.report(unreadable.unfinished(location.path))
    checkpoint = read_alone(location, context)
    if checkpoint.origin.step is not None:
        return checkpoint
    may_be_item = not step and layout.is_tree(location)
    save = items.enclosing_save(location, context) if may_be_item else None
    if save:
        beside = tuple(name for name in save.subdirectories() if name != location.name)
        beside += checkpoint.origin.other_items
        checkpoint = with_origin(checkpoint, item=location.name, other_items=beside)
        step, others = runs.step_and_siblings(save)
    return with_origin(checkpoint, step=step.number if step else None, other_steps=others)


def read_alone(location: Location, context: ReadContext) -> Checkpoint:
    """Reads what is at a path, without listing the run that it may be a step of."""
    for matches, reader in _TABLE:
        if matches(location):
            checkpoint = reader(location, context)
            here = StoredIn(location)
            if _is_file(location):
                here = StoredIn(location.parent, location.name)
            else:
                parts.report_passed_over(checkpoint, location, context)
            return dataclasses.replace(checkpoint, stored_in=checkpoint.stored_in or here)
    raise parts.no_checkpoint(location)


def _is_file(location: Location) -> bool:
    return location.entry_type() != "directory"


def _is_pointer(location: Location) -> bool:
    return location.name.endswith(big_vision.POINTER) and _is_file(location)


def _is_distcp_file(location: Location) -> bool:
    return file_names.is_distcp_file(location.name) and _is_file(location)


def _has_one_pointer(folder: Location) -> bool:
    return len(big_vision.pointers(folder)) == 1


def _has_zarr_arrays(folder: Location) -> bool:
    return any(".zarray" in child.entries() for child in _first_subdirectories(folder, 3))


def _is_run(folder: Location) -> bool:
    steps = [] if _has_zarr_arrays(folder) else runs.find_steps(folder)
    if not steps:
        return False
    # big_vision keeps its latest npz under the name that the earlier ones add their steps to.
    latest = steps[-1].location.name.rpartition("-")[0]
    return latest not in folder.entries() or latest not in file_names.weight_files(folder)


def _has_orbax_items(folder: Location) -> bool:
    # Outside a step, trees that were each saved alone are not items of one checkpoint.
    return any(
        layout.is_tree(child) and (not layout.is_save(child) or runs.is_step(folder))
        for child in _first_subdirectories(folder, 16)
    )


def _first_subdirectories(folder: Location, count: int) -> Iterator[Location]:
    """Yields a few subdirectories to look into, skipping those that we may not list."""
    for name in folder.subdirectories()[:count]:
        with beside_the_path():
            child = folder / name
            child.entries()
            yield child


def _read_orbax(folder: Location, context: ReadContext) -> Checkpoint:
    from paramtree._formats.orbax import items

    return items.read_save(folder, context)


def _read_distcp(location: Location, context: ReadContext) -> Checkpoint:
    """Reads a distributed checkpoint whole, given its folder or any one of its files."""
    from paramtree._formats.torch import distcp

    return distcp.read(location.parent if _is_file(location) else location, context)


def _read_tensorflow(folder: Location, context: ReadContext) -> Checkpoint:
    """Raises the error that names the folder's last save, unless that only has such a name."""
    name = file_names.tensorflow_save(folder)
    return with_unread(huggingface.read_file(folder / name, context), folder, {name})


def _read_pointed(run: Location, context: ReadContext) -> Checkpoint:
    (pointer,) = big_vision.pointers(run)
    stem = pointer.name.removesuffix("LAST")
    saves = {name for name in run.entries() if name.startswith(stem)}
    return with_unread(big_vision.read_latest(pointer, context), run, saves)


_TABLE: list[tuple[Callable[[Location], object], Callable[[Location, ReadContext], Checkpoint]]] = [
    (_is_pointer, big_vision.read_latest),
    (_is_distcp_file, _read_distcp),
    (_is_file, huggingface.read_file),
    (layout.has_own_files, _read_orbax),
    (huggingface.is_model, huggingface.read_folder),
    (file_names.is_distcp, _read_distcp),
    (_has_one_pointer, _read_pointed),
    (_is_run, functools.partial(runs.read_latest, read_step=read_alone)),
    (huggingface.pipeline_models, huggingface.refuse_pipeline),
    (file_names.tensorflow_save, _read_tensorflow),
    (layout.is_tree, _read_orbax),
    (_has_zarr_arrays, big_vision.read_folder),
    (_has_orbax_items, _read_orbax),
    (file_names.weight_files, huggingface.read_folder),
]
"""What a path can be: a test, and the reader for paths that pass it. The first match wins."""
