"""Lays out an Orbax save to write: a lone tree, or the named items of a manager's step."""

import dataclasses
import functools
import json
import os
import re
import time
from collections.abc import Callable, Collection

from paramtree._core.errors import OverwriteError, UsageError, printable
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.nesting import children
from paramtree._core.names.names import quoted
from paramtree._core.runtime import logs
from paramtree._formats.metadata import read_json, with_origin
from paramtree._formats.orbax import layout, writer
from paramtree._storage.destination import Destination, FolderFormat
from paramtree._storage.location import Location

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_ITEM_NAME = r"\w[\w.-]*"


@dataclasses.dataclass(frozen=True)
class Save:
    """What is written into one folder."""

    trees: dict[str, Checkpoint]
    """The trees by their items' names. A lone tree, which is in the folder itself, has ""."""

    old_step: Location | None = None
    """The step that the trees come from. All else that it holds is copied."""

    replaces: bool = False
    """Whether a step is at the destination, and has been found to lose nothing but its trees."""

    started: int = dataclasses.field(default_factory=time.time_ns)

    def write(self, destination: Destination, advance: Callable[[int], None]) -> None:
        """Writes the whole save from one process."""
        for item, tree in self.trees.items():
            writer.write(destination / item if item else destination, tree, advance)
        self.finish(destination)

    def finish(self, destination: Destination) -> None:
        """Writes what is not a tree, ending with the file that marks the save as finished."""
        record = {
            "item_handlers": _HANDLER if "" in self.trees else dict.fromkeys(self.trees, _HANDLER),
            "init_timestamp_nsecs": self.started,
            "commit_timestamp_nsecs": time.time_ns(),
        }
        old = self.old_step
        if old:
            for name in self._kept:
                (destination / name).copy(old / name)
            # Managers choose the steps to delete by their times and metrics, so those stay.
            before = read_json(old / layout.SAVE_METADATA)
            handlers = dict.fromkeys(self.trees, _HANDLER) | (before.get("item_handlers") or {})
            items = [name for name in handlers if name in (*self.trees, *self._kept)]
            record |= before | {"item_handlers": {name: handlers[name] for name in items}}
        (destination / layout.SAVE_METADATA).write_bytes(json.dumps(record).encode())
        (destination / layout.COMMITTED).write_bytes(b"Checkpoint commit was successful")

    @functools.cached_property
    def _kept(self) -> set[str]:
        """The entries of the old step that are copied as they are."""
        return set(_besides_trees(self.old_step) if self.old_step else ()) - self.trees.keys()

    @property
    def folder_format(self) -> FolderFormat:
        """What storage needs to know of the folder."""
        return FolderFormat(layout.DRAFT_SUFFIX, self._foreign_entries, self._writes)

    def _writes(self, name: str) -> bool:
        return name in self.trees or name in self._kept or layout.is_own_entry(name)

    def _foreign_entries(self, folder: Location) -> list[str]:
        """Lists what would be lost if this save replaced a folder."""
        if not self.replaces:
            return foreign_entries(folder)
        items = _tree_items(folder)
        return [f"{item}/{name}" for item in items for name in foreign_entries(folder / item)]


def plan(
    destination: Destination, checkpoint: Checkpoint, *, as_step: bool, overwrite: bool
) -> Save:
    """Divides a checkpoint into trees, or raises if Orbax or the replaced step cannot hold it.

    With `as_step`, its top-level keys are the items. What overwrites a step is a step in any case.
    """
    replaced = destination.existing_folder() if overwrite else None
    old_items = _tree_items(replaced) if replaced else []
    origin = checkpoint.origin
    if as_step and origin.format == "orbax" and origin.item:
        trees = {origin.item: checkpoint}  # A lone item is read without its name.
    elif as_step or len(old_items) > 1:
        if replaced:
            _require_items(
                replaced, old_items, [str(key) for key, _ in children(checkpoint.tree())]
            )
        trees = _split(checkpoint)
    else:
        trees = {old_items[0] if old_items else "": checkpoint}
    for tree in trees.values():
        writer.check_writable(tree)
    if "" in trees and os.path.basename(destination.address).isdecimal():
        _mention_steps()
    source = _step_of(checkpoint) if as_step or old_items else None
    if replaced and old_items:
        _require_items(replaced, old_items, trees)
        place = None if origin.combined else checkpoint.stored_in  # Another run may be in it.
        if place and place.folder.lies_in(replaced.path):
            source = replaced
        _require_one_run(replaced, source, old_items)
    if source is None:
        return Save(trees, replaces=bool(old_items))
    copied = _besides_trees(source)
    if copied:
        logs.log(f"The step's {quoted(copied)} are copied as they are, with no rule or cast.")
    # The step's JSON items were read as metadata. They stay items, and are not put in each tree.
    kept = {*source.subdirectories(), "metrics"} - trees.keys()
    metadata = {key: value for key, value in origin.metadata.items() if key not in kept}
    trees = {item: with_origin(tree, metadata=metadata) for item, tree in trees.items()}
    return Save(trees, source, replaces=bool(old_items))


def _step_of(checkpoint: Checkpoint) -> Location | None:
    """Returns the manager's step that a checkpoint is the whole of, if it is one."""
    place = checkpoint.stored_in
    whole = place and not place.file and not checkpoint.origin.combined
    return place.folder if place and whole and _tree_items(place.folder) else None


def _besides_trees(step: Location) -> list[str]:
    """Lists a step's JSON items, its metrics, and any files that were put in it."""
    own = {*_tree_items(step), layout.SAVE_METADATA, layout.COMMITTED}
    return sorted(step.entries().keys() - own)


def _require_one_run(step: Location, source: Location | None, items: list[str]) -> None:
    """Refuses to put new trees beside what describes the old ones, such as a data position."""
    renewed = _besides_trees(source) if source else []
    stale = [name for name in _besides_trees(step) if name not in renewed]
    if stale:
        raise OverwriteError(
            f"{printable(step.path)} also holds {quoted(stale)}, which the source does not, so it "
            f"is never replaced. Choose a new path. To keep those beside new values, replace one "
            f"item alone, such as {quoted([(step / items[0]).path])}."
        )


def foreign_entries(folder: Location) -> list[str]:
    """Lists what a folder holds besides one lone tree. For a step, that is its items."""
    return folder.subdirectories() if _tree_items(folder) else layout.foreign_entries(folder)


@functools.cache
def _mention_steps() -> None:
    """Logs once, since a training loop may save many lone trees on purpose."""
    logs.log("Orbax's managers restore a step only if it is saved with format='orbax-step'.")


def _tree_items(folder: Location) -> list[str]:
    """Lists the items that are trees, if the folder is a manager's finished step."""
    is_step = layout.SAVE_METADATA in folder.entries() and not layout.is_tree(folder)
    if not (is_step and layout.is_finished(folder)):
        return []
    return [name for name in folder.subdirectories() if layout.is_tree(folder / name)]


def _require_items(step: Location, old: list[str], new: Collection[str]) -> None:
    lost = [item for item in old if item not in new]
    if lost:
        raise OverwriteError(
            f"{printable(step.path)} is a manager's step with the items {quoted(old)}, and the new "
            f"checkpoint lacks {quoted(lost)}, so it is never replaced. Choose a new path, or "
            f"replace one item alone, such as {quoted([(step / old[0]).path])}."
        )


def _split(checkpoint: Checkpoint) -> dict[str, Checkpoint]:
    """Makes each top-level node of a checkpoint a tree of its own."""
    nodes = dict(children(checkpoint.tree()))
    odd = [
        str(key)
        for key, node in nodes.items()
        if not (isinstance(key, str) and re.fullmatch(_ITEM_NAME, key) and key not in layout.FILES)
        or not (node and isinstance(node, dict | list | tuple))
    ]
    if odd:
        raise UsageError(
            f"The top-level keys of a step are its items, which {quoted(odd)} cannot be: an item "
            "is a subtree of arrays, with a plain name. Save {'state': tree}, or {'default': tree}."
        )
    if "metrics" in nodes:
        raise UsageError(
            "Orbax's managers keep the item 'metrics' for themselves. Rename that key."
        )
    return {item: Checkpoint.from_tree(node, checkpoint.origin) for item, node in nodes.items()}
