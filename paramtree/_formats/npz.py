"""NumPy's `.npz`: a zip of `.npy` records. big_vision joins keys with `/` in their names."""

import dataclasses

from paramtree._core.checkpoint import Checkpoint, Origin
from paramtree._core.names import quoted
from paramtree._formats import npy
from paramtree._formats import unreadable as damage
from paramtree._formats.context import Node, Reading, concurrently, from_tree
from paramtree._storage import zips
from paramtree._storage.cursor import Cursor
from paramtree._storage.location import Location, Source


def read(source: Source, location: Location, reading: Reading) -> Checkpoint:
    members = zips.members(source)
    if members and not any(name.endswith(".npy") for name in members):
        raise zips.not_a_checkpoint(source)
    records = {}
    for member, outcome in concurrently(_read_member, members.values(), location.remote):
        name = member.name.removesuffix(".npy")
        with reading.salvaging(name):
            if name in records:
                raise damage.corrupt(source.path, f"two members are named {quoted([name])}")
            records[name] = outcome()
    reading.verifications += [member.verify_rest for member in members.values()]
    checksummed = all(member.checksummed for member in members.values())
    checkpoint = from_tree(records, Origin(source.path, "npz", checksummed=checksummed))
    return dataclasses.replace(checkpoint, stored_tree=None)


def _read_member(member: zips.Member) -> Node:
    cursor, name = Cursor(member), member.name.removesuffix(".npy")
    if name == member.name:
        return cursor.take(member.size).decode(errors="replace")
    record = npy.read_record(cursor, name)
    member.close()
    if cursor.remaining:
        raise damage.corrupt(member.path, f"the size of {quoted([name])} does not fit its shape")
    return record
