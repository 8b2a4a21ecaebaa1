"""Reads what `torch.save` writes, without importing PyTorch.

That is a pickle of tensors, with their storages beside it in a zip or, before 1.6, after it.
"""

from paramtree._core.checkpoint import Checkpoint, Origin
from paramtree._core.errors import FormatError
from paramtree._core.names import quoted
from paramtree._formats import unreadable
from paramtree._formats.context import ReadContext
from paramtree._formats.pickle import legacy, tensors
from paramtree._formats.pickle.builder import Builder
from paramtree._formats.pickle.machine import Machine
from paramtree._formats.trees import from_tree
from paramtree._storage import damage, zips
from paramtree._storage.blobs import Blob, Span
from paramtree._storage.cursor import Cursor
from paramtree._storage.location import Location


def read(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads a PyTorch file in either the zip format or the older one."""
    return (_read_zip if blob.read(0, 2) == b"PK" else _read_legacy)(blob, context)


def _read_legacy(blob: Blob, context: ReadContext) -> Checkpoint:
    machine = Machine(Cursor(blob))
    loaded, spans = legacy.load(machine)
    with context.tolerating_damage():
        blob.require(machine.cursor.position)
    tree = Builder(machine, tensors.handlers(lambda storage: spans[storage.key])).node(loaded)
    return from_tree(tree, Origin(blob.path, "pytorch"))


def _read_zip(blob: Blob, context: ReadContext) -> Checkpoint:
    members = zips.members(blob)
    pickles = [name for name in members if name.partition("/")[2] == "data.pkl"]
    if len(pickles) != 1:
        raise unreadable.other_zip(blob.path)
    pickled, folder = members[pickles[0]], pickles[0].removesuffix("data.pkl")
    order = members.get(f"{folder}byteorder")
    big_endian = order is not None and order.read(0, min(order.size, 6)) == b"big"

    def locate(storage: tensors.Storage) -> Span | FormatError:
        member = members.get(name := f"{folder}data/{storage.key}")
        if member is not None and member.size >= storage.size:
            return Span(member, 0, member.size)
        error = damage.corrupt(blob.path, f"the storage {quoted([name])} is missing or short")
        if not context.tolerant:
            raise error
        return error

    machine = Machine(Cursor(pickled))
    loaded = machine.load()
    pickled.verify_rest()
    tree = Builder(machine, tensors.handlers(locate, big_endian)).node(loaded)
    # A storage that its tensors cover only in part is not verified by reading them.
    context.verifications += [member.verify_rest for member in members.values()]
    return from_tree(tree, Origin(blob.path, "pytorch", checksummed=pickled.checksummed))
