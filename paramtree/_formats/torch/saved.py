"""Reads what `torch.save` writes, without importing PyTorch.

That is a pickle of tensors, with their storages beside it in a zip or, before 1.6, after it.
"""

from typing import NamedTuple

from paramtree._core.errors import FormatError
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.nesting import children
from paramtree._core.names.names import quoted
from paramtree._formats import unreadable
from paramtree._formats.context import ReadContext
from paramtree._formats.files.pickle import reader, tensors
from paramtree._formats.files.pickle.machine import Machine
from paramtree._formats.limits import Subtree, checked_tree
from paramtree._storage import damage, zips
from paramtree._storage.blobs import Blob, Cursor, Span
from paramtree._storage.location import Location


class Unzipped(NamedTuple):
    """What one zip archive holds."""

    tree: Subtree
    checksummed: bool
    constants: Subtree
    """The tensors that are part of a TorchScript module's code, or None."""


def read(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads a PyTorch file in either the zip format or the older one."""
    if blob.read(0, 2) == b"PK":
        return _read_zip(blob, context)
    machine = Machine(Cursor(blob))
    loaded, spans = reader.load_legacy(machine)
    with context.tolerating_damage():
        blob.require(machine.cursor.position)
    tree = tensors.build(machine, loaded, lambda storage: spans[storage.key])
    return checked_tree(tree, Origin(blob.path, "pytorch"))


def _read_zip(blob: Blob, context: ReadContext) -> Checkpoint:
    tree, checksummed, constants = read_archive(blob, context)
    origin = Origin(blob.path, "pytorch", checksummed=checksummed)
    # Freezing a module turns its weights into constants, as tracing does any that it closes over.
    arrays = constants if isinstance(constants, tuple) else ()
    if isinstance(tree, dict | tuple) and any(isinstance(x, Leaf) and x.shape for x in arrays):
        tree = {**dict(children(tree)), "constants": constants}
    return checked_tree(tree, origin)


def read_archive(blob: Blob, context: ReadContext) -> Unzipped:
    """Reads the object in a zip that `torch.save` or `torch.jit.save` wrote."""
    members = zips.members(blob)
    pickles = [name for name in members if name.partition("/")[2] == "data.pkl"]
    if len(pickles) != 1:
        raise unreadable.other_zip(blob.path)
    folder = pickles[0].removesuffix("data.pkl")
    order = members.get(f"{folder}byteorder")
    big_endian = order is not None and order.read(0, min(order.size, 6)) == b"big"

    def load(part: str) -> Subtree:
        """Reads the pickle `part`, whose storages are in the folder of that name."""

        def locate(storage: tensors.Storage) -> Span | FormatError:
            name = f"{folder}{part}/{storage.key}"
            member = members.get(name)
            if member is not None and member.size >= storage.size:
                return Span(member, 0, member.size)
            error = damage.corrupt(blob.path, f"the storage {quoted([name])} is missing or short")
            if not context.tolerant:
                raise error
            return error

        pickled = members.get(f"{folder}{part}.pkl")
        if pickled is None:
            return None
        machine = Machine(Cursor(pickled))
        loaded = machine.load()
        pickled.verify_rest()
        return tensors.build(machine, loaded, locate, big_endian)

    contents = Unzipped(load("data"), members[pickles[0]].checksummed, load("constants"))
    # A storage that its tensors cover only in part is not verified by reading them.
    context.verifications += [member.verify_rest for member in members.values()]
    return contents
