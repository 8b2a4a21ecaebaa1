"""Follows the user's code line by line while it is traced.

A mistake need not be on a line that computes. It may pass the wrong variable, or work out a number
or a shape. So a port with a fault is traced once more, while each line of the user's code notes the
arrays that it reads or throws away, and the earlier lines whose plain numbers it uses.
"""

import ast
import collections
import dataclasses
import dis
import functools
import linecache
import sys
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.errors import UnexpectedTracerError

from paramtree._core.leaves.dtypes import Array
from paramtree._models.lines import is_users
from paramtree._running.calling import JaxModel
from paramtree._running.program import Reading
from paramtree._running.unrolling import READ_SCOPE, unroll

_MOST_ITEMS = 6
_LARGEST_TABLE = 1 << 20
_NUMBERS = (int, float, slice, np.ndarray, np.generic)
_IN_PLACE = "[]"
"""Stands among the variables that a line sets if it sets elements of one."""
_READS, _OVERWRITES, _ABANDONS = "reads", "overwrites", "abandons"


class Followed(NamedTuple):
    """What the user's lines were seen to do."""

    reads: Sequence[Reading] = ()
    overwritten: Sequence[Reading] = ()
    """Where a variable is set anew, although nothing has read the array that it holds."""
    abandoned: Sequence[Reading] = ()
    """Where a function returns, and leaves such a variable behind."""
    feeds: Mapping[str, Sequence[str]] = {}
    """For each statement, those whose numbers it uses."""
    tables: Mapping[tuple[int, str], Sequence[str]] = {}
    """For each NumPy table, the statements that made it, the latest first."""


def follow(model: JaxModel, nodes: int) -> Followed:
    """Traces a model again. The readings are kept only if it again has this many `nodes`."""
    follower, earlier = _Follower(), sys.gettrace()
    sys.settrace(follower.enter)
    try:
        trace = model.new_trace()
    except UnexpectedTracerError:  # A line names an array from a loop that has ended.
        return Followed()
    finally:
        sys.settrace(earlier)
    program = unroll(model, trace, list(follower.marks))
    marks = collections.defaultdict(list)
    if len(program.nodes) == nodes:
        for mark in program.reads:
            kind, line = mark.line.split(" ", 1)
            marks[kind].append(mark._replace(line=line))
    feeds = {line: list(found) for line, found in follower.feeds.items()}
    return Followed(marks[_READS], marks[_OVERWRITES], marks[_ABANDONS], feeds, follower.tables)


def fingerprint(table: Array) -> tuple[int, str]:
    """Equal for a table in any layout and dtype."""
    return table.size, f"{np.abs(table, dtype=np.float64).sum():.4g}"


def statement(line: str) -> str:
    """The first line of the statement that a line is part of."""
    file, _, number = line.rpartition(":")
    if not number.isdigit():
        return line
    starts = _statements_in("".join(linecache.getlines(file)))
    return f"{file}:{starts.get(int(number), number)}"


@functools.lru_cache(maxsize=16)
def _statements_in(source: str) -> Mapping[int, int]:
    try:
        every = ast.walk(ast.parse(source))
    except SyntaxError:  # It has been edited since it was imported.
        return {}
    kinds = ast.Assign, ast.Return, ast.Expr, ast.AugAssign
    simple = [it for it in every if isinstance(it, kinds)]
    return {line: it.lineno for it in simple for line in range(it.lineno, (it.end_lineno or 0) + 1)}


@dataclasses.dataclass
class _Call:
    """What is known of the variables of one call of a function."""

    made: dict[str, list[str]]
    """The lines that went into each."""
    unread: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The values of those that have been set, and not read since."""
    line: str = ""
    """The statement that is running."""
    stores: set[str] = dataclasses.field(default_factory=set)
    """Those that this statement sets."""


class _Follower:
    """A trace function, which adds a mark to the jaxpr for what a line does with an array."""

    def __init__(self) -> None:
        self.marks: dict[str, int] = {}
        self.tables: dict[tuple[int, str], list[str]] = {}
        self._statement = functools.cache(statement)
        self._lines: set[str] = set()
        self.feeds: dict[str, dict[str, None]] = collections.defaultdict(dict)

    def enter(self, frame: FrameType, *_: Any) -> Any:
        if not is_users(frame.f_code.co_filename):
            return None
        back = frame.f_back
        while back and not is_users(back.f_code.co_filename):
            back = back.f_back
        caller = self._statement(f"{back.f_code.co_filename}:{back.f_lineno}") if back else ""
        callers = [caller, *self.feeds.get(caller, ())] if caller in self._lines else []
        # An argument comes from the calling line.
        return functools.partial(self._step, _Call(collections.defaultdict(lambda: callers)))

    def _step(self, call: _Call, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            line = self._statement(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            if line != call.line:
                self._end_statement(call, frame)
                call.line = line
                self._lines.add(line)
            self._note_line(call, frame)
        elif event == "return":
            for value in call.unread.values():
                self._mark(_ABANDONS, call.line, _items(value))
        return functools.partial(self._step, call)

    def _end_statement(self, call: _Call, frame: FrameType) -> None:
        variables = frame.f_locals
        # An inner function may read a cell.
        for name in sorted(call.stores.difference(frame.f_code.co_cellvars, ["_", _IN_PLACE])):
            self._mark(_OVERWRITES, call.line, _items(call.unread.get(name)))
            call.unread[name] = variables.get(name)
        call.stores.clear()

    def _note_line(self, call: _Call, frame: FrameType) -> None:
        loads, stores = _names_by_line(frame.f_code)[frame.f_lineno]
        line, made, variables = call.line, call.made, frame.f_locals
        call.stores.update(stores)
        for name in loads:
            value = variables.get(name)
            items = _items(value)
            call.unread.pop(name, None)
            self._mark(_READS, line, items)
            if any(map(_is_number, items)):
                self.feeds[line].update(dict.fromkeys(made[name]))
            if _is_table(value):
                self.tables.setdefault(fingerprint(variables[name]), made[name])
                if _IN_PLACE in stores:
                    stores = [*stores, name]
        for name in stores:
            made[name] = [line, *self.feeds.get(line, ())]

    def _mark(self, kind: str, line: str, items: Sequence[Any]) -> None:
        for array in items:
            if isinstance(array, jax.core.Tracer) and isinstance(array.dtype, np.dtype):
                number = self.marks.setdefault(f"{kind} {line}", len(self.marks))
                with jax.named_scope(f"{READ_SCOPE}{number}"):
                    jax.lax.eq(array, array)


def _is_table(value: Any) -> bool:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "iuf"
    return is_numeric and 1 < value.size <= _LARGEST_TABLE


def _is_number(value: Any) -> bool:
    """Whether a value leaves no trace of its own in a jaxpr, as a number or a NumPy table does."""
    if isinstance(value, jax.Array):
        return value.size == 1
    return isinstance(value, _NUMBERS) and not isinstance(value, bool)


def _items(value: Any, depth: int = 2) -> list[Any]:
    """A value, or the first things in it if it is a container, as a cache of pairs is."""
    if isinstance(value, dict):
        value = list(value.values())
    if not depth or not isinstance(value, tuple | list):
        return [value]
    return [item for part in value[:_MOST_ITEMS] for item in _items(part, depth - 1)][:_MOST_ITEMS]


@functools.lru_cache(maxsize=1024)
def _names_by_line(code: CodeType) -> Mapping[int | None, tuple[list[str], list[str]]]:
    """The local variables that each line of a function reads, and those that it sets."""
    found: dict[int | None, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
    for it in dis.get_instructions(code):
        if it.positions and it.opname in ("STORE_SUBSCR", "STORE_SLICE"):
            found[it.positions.lineno][1].append(_IN_PLACE)
        if it.positions and ("_FAST" in it.opname or "_DEREF" in it.opname):
            # One instruction may stand for two, as in STORE_FAST_LOAD_FAST.
            kinds = [word for word in it.opname.split("_") if word in ("LOAD", "STORE")]
            names = it.argval if isinstance(it.argval, tuple) else [it.argval]
            for kind, name in zip(kinds, names, strict=False):
                loads, stores = found[it.positions.lineno]
                (stores if kind == "STORE" else loads).append(name)
    return found
