"""NumPy's `.npz`: a zip of `.npy` records. big_vision joins keys with `/` in their names."""

from paramtree._core.checkpoint import Checkpoint, Origin
from paramtree._core.leaf import Leaf
from paramtree._core.names import quoted
from paramtree._formats import damage
from paramtree._formats.files import npy
from paramtree._formats.reading import Reading
from paramtree._formats.storage import zips
from paramtree._formats.storage.base import Location, Source
from paramtree._formats.storage.cursor import Cursor


def read(source: Source, location: Location, reading: Reading) -> Checkpoint:
    members = zips.members(source)
    if members and not any(name.endswith(".npy") for name in members):
        raise zips.not_a_checkpoint(source)
    leaves, strings = {}, {}
    for file, member in members.items():
        name = file.removesuffix(".npy")
        with reading.salvaging(name):
            record = _read_member(member, name)
            if isinstance(record, Leaf):
                leaves[name] = record
            else:
                strings[name] = record
    checksummed = all(member.checksummed for member in members.values())
    return Checkpoint(leaves, Origin(source.path, "npz", checksummed=checksummed), strings)


def _read_member(member: zips.Member, name: str) -> Leaf | str:
    cursor = Cursor(member)
    if name == member.name:
        return cursor.take(member.size).decode(errors="replace")
    record = npy.read_record(cursor, name)
    member.close()
    if cursor.remaining:
        raise damage.corrupt(member.path, f"the size of {quoted([name])} does not fit its shape")
    return record
