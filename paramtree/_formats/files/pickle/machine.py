"""Runs a pickle's opcodes, recording each call instead of making it.

The standard unpickler would also copy each array into memory. This one only notes where it is.
"""

import dataclasses
import functools
import pickle as op
import re
from collections.abc import Callable
from typing import Any

from paramtree._core.errors import FormatError
from paramtree._formats import limits, unreadable
from paramtree._storage import damage
from paramtree._storage.blobs import Cursor, Span

_LONGEST_HELD = 256
_OPERATIONS = damage.Limit(30 * limits.LEAVES.most, "operations in a pickle")


@dataclasses.dataclass(frozen=True, slots=True)
class Global:
    """The name of a class or a function that a pickle refers to."""

    module: str
    name: str


@dataclasses.dataclass(frozen=True, slots=True)
class LongText:
    """A long UTF-8 string that has not been read. Protocol 2 writes an array's bytes as one."""

    span: Span


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Record:
    """An object as the pickle describes it: the call `callee(*args)`, and what was added to it."""

    callee: Global
    args: tuple[Any, ...] = ()
    state: Any = None
    entries: list[Any] = dataclasses.field(default_factory=list)
    """Keys and values, alternating. Not a dict, since a crafted key can take forever to hash."""
    items: list[Any] = dataclasses.field(default_factory=list)


DICT, LIST = Global("builtins", "dict"), Global("builtins", "list")
PERSISTENT = Global("", "persistent_id")
_UNNAMED = Global("", "")


class Machine:
    """Pickle's stack machine. Short byte strings become `bytes`, and long ones an unread `Span`.

    `persistent` collects the references to data outside the pickle, and `embedded` the PyTorch
    storages that are serialized inside it.
    """

    def __init__(self, cursor: Cursor) -> None:
        self.cursor, self.operations = cursor, 0
        self.persistent: list[Record] = []
        self.embedded: list[Record] = []
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def load(self) -> Any:
        """Runs the next pickle at the cursor, and returns its value."""
        self.stack, self.marked, self.memo = [], [], {}
        take = self.cursor.take
        try:
            while (code := take(1)) != op.STOP:
                self.operations += 1
                if code in _VALUES:
                    value = _VALUES[code](self)
                    self.stack.append(value)
                else:
                    _EFFECTS[code](self)
                if not self.operations & 0xFFFF:
                    _OPERATIONS.check(self.operations, self.cursor.path)
            return self.stack.pop()
        except (LookupError, ValueError):
            raise self.invalid() from None

    def invalid(self) -> FormatError:
        cause = f"it is not a valid pickle (at byte {self.cursor.position:,})"
        return damage.corrupt(self.cursor.path, cause)

    def pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def pop_to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.marked.pop()
        return items

    def line(self) -> bytes:
        found = bytearray()
        while (byte := self.cursor.take(1)) != b"\n":
            found += byte
        return bytes(found)

    def top(self) -> Record:
        """Returns the object on top of the stack, which the next opcode adds to."""
        record = self.stack[-1]
        if not isinstance(record, Record):
            raise self.invalid()
        return record


def _bytes(layout: str, machine: Machine) -> bytes | Span:
    cursor = machine.cursor
    size = cursor.unpack(layout)
    if size <= _LONGEST_HELD:
        return cursor.take(size)
    return Span(cursor.blob, cursor.skip(size), size)


def _text(layout: str, machine: Machine) -> str | LongText:
    data = _bytes(layout, machine)
    return LongText(data) if isinstance(data, Span) else data.decode(errors="backslashreplace")


def _long(layout: str, machine: Machine) -> int | str:
    data = machine.cursor.take(machine.cursor.unpack(layout))
    value = int.from_bytes(data, "little", signed=True)
    return value if len(data) <= 16 else hex(value)


def _decimal(machine: Machine) -> int:
    line = machine.line()
    return line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L"))


def _python2_string(machine: Machine) -> bytes:
    """Reads a string written as Python 2's `repr`. The `codecs` module would warn of damage."""

    def unescape(match: re.Match[bytes]) -> bytes:
        if len(match[1]) == 3:
            return bytes([int(match[1][1:], 16)])
        return {b"n": b"\n", b"r": b"\r", b"t": b"\t"}.get(match[1], match[1])

    return re.sub(rb"\\(x..|.)", unescape, machine.line()[1:-1])


def _global(machine: Machine, module: Any, name: Any) -> Global:
    if not isinstance(module, str) or not isinstance(name, str):
        raise machine.invalid()
    if name == "NumpyArrayWrapper":  # Raw bytes follow, outside pickle's grammar.
        raise unreadable.unsupported(machine.cursor.path, "arrays in joblib's format")
    return Global(module, name)


def _named(machine: Machine) -> Global:
    return _global(machine, machine.line().decode(), machine.line().decode())


def _call(machine: Machine, callee: Any, args: Any) -> Record:
    if not isinstance(args, tuple):
        raise machine.invalid()
    if isinstance(callee, Record) and callee.callee == PERSISTENT:
        match callee.args:  # Legacy PyTorch files give a module's class with its source.
            case [[_, Global() as named, *_]]:
                callee = named
    record = Record(callee if isinstance(callee, Global) else _UNNAMED, args)
    if record.callee.name == "_load_from_bytes":
        machine.embedded.append(record)
    return record


def _call_marked(machine: Machine) -> Record:
    callee, *args = machine.pop_to_mark()
    return _call(machine, callee, tuple(args))


def _call_with_keywords(machine: Machine) -> Record:
    callee, args, keywords = machine.pop(3)
    record = _call(machine, callee, args)
    if isinstance(keywords, Record) and keywords.entries:
        record.args += (keywords,)
    return record


def _persistent(machine: Machine, identifier: Any) -> Record:
    machine.persistent.append(Record(PERSISTENT, (identifier,)))
    return machine.persistent[-1]


def _mark(machine: Machine) -> None:
    machine.marked.append(machine.stack)
    machine.stack = []


def _set_items(machine: Machine, entries: list[Any]) -> None:
    if len(entries) % 2:
        raise machine.invalid()
    machine.top().entries += entries


def _append(machine: Machine, items: list[Any]) -> None:
    machine.top().items += items


def _build(machine: Machine) -> None:
    state = machine.stack.pop()
    machine.top().state = state


def _put(machine: Machine, index: int) -> None:
    machine.memo[index] = machine.stack[-1]


def _out_of_band(machine: Machine) -> None:
    raise unreadable.unsupported(machine.cursor.path, "a pickle whose arrays were kept outside it")


_VALUES: dict[bytes, Callable[[Machine], Any]] = {
    op.NONE: lambda m: None,
    op.NEWTRUE: lambda m: True,
    op.NEWFALSE: lambda m: False,
    op.INT: _decimal,
    op.LONG: _decimal,
    op.BININT: lambda m: m.cursor.unpack("<i"),
    op.BININT1: lambda m: m.cursor.take(1)[0],
    op.BININT2: lambda m: m.cursor.unpack("<H"),
    op.LONG1: functools.partial(_long, "B"),
    op.LONG4: functools.partial(_long, "<I"),
    op.FLOAT: lambda m: float(m.line()),
    op.BINFLOAT: lambda m: m.cursor.unpack(">d"),
    op.STRING: _python2_string,
    op.SHORT_BINSTRING: functools.partial(_bytes, "B"),
    op.BINSTRING: functools.partial(_bytes, "<I"),
    op.SHORT_BINBYTES: functools.partial(_bytes, "B"),
    op.BINBYTES: functools.partial(_bytes, "<I"),
    op.BINBYTES8: functools.partial(_bytes, "<Q"),
    op.BYTEARRAY8: functools.partial(_bytes, "<Q"),
    op.UNICODE: lambda m: m.line().decode("raw-unicode-escape"),
    op.SHORT_BINUNICODE: functools.partial(_text, "B"),
    op.BINUNICODE: functools.partial(_text, "<I"),
    op.BINUNICODE8: functools.partial(_text, "<Q"),
    op.EMPTY_TUPLE: lambda m: (),
    op.TUPLE: lambda m: tuple(m.pop_to_mark()),
    op.TUPLE1: lambda m: (m.stack.pop(),),
    op.TUPLE2: lambda m: tuple(m.pop(2)),
    op.TUPLE3: lambda m: tuple(m.pop(3)),
    op.EMPTY_LIST: lambda m: Record(LIST),
    op.EMPTY_SET: lambda m: Record(LIST),
    op.LIST: lambda m: Record(LIST, items=m.pop_to_mark()),
    op.FROZENSET: lambda m: Record(LIST, items=m.pop_to_mark()),
    op.EMPTY_DICT: lambda m: Record(DICT),
    op.DICT: lambda m: Record(DICT, entries=m.pop_to_mark()),
    op.GLOBAL: _named,
    op.STACK_GLOBAL: lambda m: _global(m, *m.pop(2)),
    op.EXT1: lambda m: Global("", str(m.cursor.unpack("B"))),
    op.EXT2: lambda m: Global("", str(m.cursor.unpack("<H"))),
    op.EXT4: lambda m: Global("", str(m.cursor.unpack("<i"))),
    op.REDUCE: lambda m: _call(m, *m.pop(2)),
    op.NEWOBJ: lambda m: _call(m, *m.pop(2)),
    op.NEWOBJ_EX: _call_with_keywords,
    op.INST: lambda m: _call(m, _named(m), tuple(m.pop_to_mark())),
    op.OBJ: _call_marked,
    op.PERSID: lambda m: _persistent(m, m.line()),
    op.BINPERSID: lambda m: _persistent(m, m.stack.pop()),
    op.DUP: lambda m: m.stack[-1],
    op.GET: lambda m: m.memo[int(m.line())],
    op.BINGET: lambda m: m.memo[m.cursor.take(1)[0]],
    op.LONG_BINGET: lambda m: m.memo[m.cursor.unpack("<I")],
}
"""The opcodes that push a value. `_EFFECTS` has the others."""

_EFFECTS: dict[bytes, Callable[[Machine], object]] = {
    op.PROTO: lambda m: m.cursor.take(1),
    op.FRAME: lambda m: m.cursor.take(8),
    op.MARK: _mark,
    op.POP: lambda m: m.stack.pop() if m.stack else m.pop_to_mark(),
    op.POP_MARK: Machine.pop_to_mark,
    op.PUT: lambda m: _put(m, int(m.line())),
    op.BINPUT: lambda m: _put(m, m.cursor.take(1)[0]),
    op.LONG_BINPUT: lambda m: _put(m, m.cursor.unpack("<I")),
    op.MEMOIZE: lambda m: _put(m, len(m.memo)),
    op.APPEND: lambda m: _append(m, m.pop(1)),
    op.APPENDS: lambda m: _append(m, m.pop_to_mark()),
    op.ADDITEMS: lambda m: _append(m, m.pop_to_mark()),
    op.SETITEM: lambda m: _set_items(m, m.pop(2)),
    op.SETITEMS: lambda m: _set_items(m, m.pop_to_mark()),
    op.BUILD: _build,
    op.NEXT_BUFFER: _out_of_band,
    op.READONLY_BUFFER: lambda m: None,
}
