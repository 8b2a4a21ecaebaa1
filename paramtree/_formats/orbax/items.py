"""One Orbax save: a tree, or a directory of named items, some of them trees and some JSON."""

import dataclasses
from typing import Any

from paramtree._core.checkpoint import Checkpoint, Origin
from paramtree._core.errors import FormatError, ParamtreeError
from paramtree._core.names import natural_order, quoted
from paramtree._formats import runs as steps
from paramtree._formats import unreadable as damage
from paramtree._formats.context import Reading, from_tree, with_origin
from paramtree._formats.metadata import parse, read_bytes, read_json
from paramtree._formats.orbax import tree as orbax
from paramtree._storage.location import Location

_RECORD = "_CHECKPOINT_METADATA"


def is_save(folder: Location) -> bool:
    return _RECORD in folder.entries() or "orbax.checkpoint" in folder.entries()


def read_save(folder: Location, reading: Reading) -> Checkpoint:
    if not steps.is_finished(folder):
        reading.report(damage.unfinished(folder.path))
    recorded = _recorded(folder, reading)
    checkpoint = (orbax.read_item if orbax.is_item(folder) else _read_items)(folder, reading)
    return with_origin(checkpoint, metadata={**recorded, **checkpoint.origin.metadata})


def step_around(item: Location, reading: Reading) -> Location | None:
    """The save that a tree opened by its own path is an item of."""
    if is_save(item):
        return None
    step = item.parent
    try:
        if not is_save(step) and not (item.name == "default" or steps.is_temporary(step.name)):
            return None
    except ParamtreeError:  # The parent may be closed to us.
        return None
    if not steps.is_finished(step) and steps.is_finished(item):
        reading.report(damage.unfinished(step.path))
    return step


def names(step: Location) -> list[str]:
    return natural_order(name for name, kind in step.entries().items() if kind == "directory")


def _recorded(folder: Location, reading: Reading) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    if _RECORD in folder.entries():
        with reading.salvaging():
            record = read_json(folder / _RECORD)
            if isinstance(custom := record.get("custom_metadata"), dict):
                metadata.update(custom)
            if record.get("metrics"):
                metadata["metrics"] = record["metrics"]
            if isinstance(handlers := record.get("item_handlers"), dict):
                _require_trees(folder, handlers)
    return metadata


def _require_trees(folder: Location, handlers: dict[str, Any]) -> None:
    trees = {steps.final_name(name) for name in names(folder) if orbax.is_item(folder / name)}
    promised = [item for item, handler in handlers.items() if _writes_trees(str(handler))]
    lost = [item for item in promised if item not in trees]
    if lost and not orbax.is_item(folder):
        cause = f"the step was saved with {quoted(lost)}, which it now lacks"
        raise FormatError(folder.path, cause, "Copy it again, or open one of its other items")


def _writes_trees(handler: str) -> bool:
    return handler.endswith(
        ("PyTreeCheckpointHandler", "StandardCheckpointHandler", "PyTreeHandler")
    )


def _read_items(folder: Location, reading: Reading) -> Checkpoint:
    trees: dict[str, Checkpoint] = {}
    metadata: dict[str, Any] = {}
    for name in names(folder):
        child, item = folder / name, steps.final_name(name)
        with reading.salvaging():
            if orbax.is_item(child):
                trees[item] = orbax.read_item(child, reading)
                metadata.update(trees[item].origin.metadata)
            elif (value := _json_item(child)) is not None:
                metadata[item] = value
    if not trees and not reading.findings:
        raise damage.no_checkpoint(folder.path, folder.entries())
    others = tuple(item for item in map(steps.final_name, names(folder)) if item not in trees)
    origin = Origin(folder.path, "orbax", other_items=others, metadata=metadata)
    if len(trees) == 1:
        ((item, checkpoint),) = trees.items()
        return dataclasses.replace(checkpoint, origin=dataclasses.replace(origin, item=item))
    return from_tree({item: checkpoint.tree() for item, checkpoint in trees.items()}, origin)


def _json_item(folder: Location) -> Any:
    for name in ("metadata", "metrics", "data.json"):
        if folder.entries().get(name) == "file":
            return parse(read_bytes(folder / name), (folder / name).path)
    return None
