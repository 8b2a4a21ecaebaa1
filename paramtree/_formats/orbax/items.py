"""Reads one Orbax save: a tree, or a directory of named items, each of them a tree or JSON."""

import dataclasses
from typing import Any

from paramtree._core.errors import FormatError
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.names.names import quoted
from paramtree._formats import unreadable
from paramtree._formats.context import ReadContext, beside_the_path
from paramtree._formats.limits import checked_tree
from paramtree._formats.metadata import parse, read_json, with_origin, with_unread
from paramtree._formats.orbax import layout
from paramtree._formats.orbax.tree import read_tree
from paramtree._storage.location import Location


def read_save(folder: Location, context: ReadContext) -> Checkpoint:
    """Reads a save with its metadata, and reports it if it is unfinished."""
    folder.preload(layout.READ_WHOLE)
    if not layout.is_finished(folder):
        context.report(unreadable.unfinished(folder.path))
    recorded = _save_metadata(folder, context)
    checkpoint = (read_tree if layout.is_tree(folder) else _read_items)(folder, context)
    return with_origin(checkpoint, metadata={**recorded, **checkpoint.origin.metadata})


def enclosing_save(item: Location, context: ReadContext) -> Location | None:
    """Returns the save that a tree is an item of, if any, and reports it if it is unfinished."""
    if layout.is_save(item):
        return None
    step = item.parent
    with beside_the_path():
        is_item = layout.is_save(step) or item.name == "default" or layout.is_temporary(step.name)
        if is_item and not layout.is_finished(step) and layout.is_finished(item):
            context.report(unreadable.unfinished(step.path))
        return step if is_item else None
    return None


def _save_metadata(folder: Location, context: ReadContext) -> dict[str, Any]:
    """Reads a save's custom metadata and metrics, and checks that its items are all there."""
    metadata: dict[str, Any] = {}
    if layout.SAVE_METADATA in folder.entries():
        with context.tolerating_damage():
            record = read_json(folder / layout.SAVE_METADATA)
            custom = record.get("custom_metadata")
            if isinstance(custom, dict):
                metadata.update(custom)
            if record.get("metrics"):
                metadata["metrics"] = record["metrics"]
            handlers = record.get("item_handlers")
            if isinstance(handlers, dict):
                _require_trees(folder, handlers)
    return metadata


def _require_trees(folder: Location, handlers: dict[str, Any]) -> None:
    """Raises if an item that the save's record lists as a tree is missing."""
    trees = {
        layout.final_name(name) for name in folder.subdirectories() if layout.is_tree(folder / name)
    }
    promised = [item for item, handler in handlers.items() if _writes_trees(str(handler))]
    lost = [item for item in promised if item not in trees]
    if lost and not layout.is_tree(folder):
        cause = f"the step was saved with {quoted(lost)}, which it now lacks"
        raise FormatError(folder.path, cause, "Copy it again, or open one of its other items")


def _writes_trees(handler: str) -> bool:
    return handler.endswith(
        ("PyTreeCheckpointHandler", "StandardCheckpointHandler", "PyTreeHandler")
    )


def _read_items(folder: Location, context: ReadContext) -> Checkpoint:
    """Reads a save's trees, under their items' names if there are several. JSON is metadata."""
    trees: dict[str, Checkpoint] = {}
    metadata: dict[str, Any] = {}
    for name in folder.subdirectories():
        child, item = folder / name, layout.final_name(name)
        with context.tolerating_damage():
            if layout.is_tree(child):
                trees[item] = read_tree(child, context)
                metadata.update(trees[item].origin.metadata)
            elif (value := _json_item(child)) is not None:
                metadata[item] = value
    if not trees and not context.findings:
        raise unreadable.no_checkpoint(folder.path, folder.entries())
    others = tuple(
        item for item in map(layout.final_name, folder.subdirectories()) if item not in trees
    )
    inner = [f"{item}/{name}" for item, tree in trees.items() for name in tree.origin.other_items]
    origin = Origin(folder.path, "orbax", other_items=(*others, *inner), metadata=metadata)
    if len(trees) == 1:
        ((item, checkpoint),) = trees.items()
        checkpoint = dataclasses.replace(checkpoint, origin=dataclasses.replace(origin, item=item))
    else:
        checkpoint = checked_tree({item: tree.tree() for item, tree in trees.items()}, origin)
    read = {*folder.subdirectories(), *filter(layout.is_own_entry, folder.entries())}
    return with_unread(checkpoint, folder, read)


def _json_item(folder: Location) -> Any:
    """Returns the value of a JSON item, or None if the folder is not one."""
    for name in ("metadata", "metrics", "data.json"):
        if folder.entries().get(name) == "file":
            return parse((folder / name).read_bytes(), (folder / name).path)
    return None
