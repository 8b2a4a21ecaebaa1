"""Reads a pickle of NumPy, JAX or PyTorch arrays in any containers, such as Haiku's checkpoints."""

from paramtree._core.errors import FormatError
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._formats.context import ReadContext
from paramtree._formats.files.pickle import legacy, tensors
from paramtree._formats.files.pickle.builder import Builder
from paramtree._formats.files.pickle.machine import Machine
from paramtree._formats.trees import Node, from_tree
from paramtree._storage.blobs import Blob
from paramtree._storage.cursor import Cursor
from paramtree._storage.location import Location


def read(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads a file of one pickle, or of several in a row, which become a list."""
    cursor = Cursor(blob)
    trees = [read_tree(cursor)]
    with context.tolerating_damage():
        while cursor.remaining:  # A program may dump several objects into one file.
            trees.append(read_tree(cursor))
    return from_tree(trees if len(trees) > 1 else trees[0], Origin(blob.path, "pickle"))


def read_tree(cursor: Cursor) -> Node:
    """Reads the pickle at a cursor as a tree."""
    machine = Machine(cursor)
    loaded = machine.load()
    if machine.persistent:
        cause = "it is a pickle whose arrays are kept outside it, such as a PyTorch file's data.pkl"
        raise FormatError(cursor.path, cause, "Give the archive that it came from")
    spans = legacy.unpack_embedded(machine)
    return Builder(machine, tensors.handlers(lambda storage: spans[storage.key])).node(loaded)
