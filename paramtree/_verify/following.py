"""Follows the user's code line by line while it is traced.

A mistake need not be on a line that computes. It may pass the wrong variable, or work out a number
or a shape. So a port with a fault is traced once more, while each line of the user's code notes the
arrays that it reads, and the earlier lines whose plain numbers it uses.
"""

import ast
import collections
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


class Followed(NamedTuple):
    """What the user's lines were seen to do."""

    reads: Sequence[Reading] = ()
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
    program = unroll(model, trace, list(follower.lines))
    feeds = {line: list(found) for line, found in follower.feeds.items()}
    return Followed(program.reads if len(program.nodes) == nodes else (), feeds, follower.tables)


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
    simple = [
        it for it in every if isinstance(it, ast.Assign | ast.Return | ast.Expr | ast.AugAssign)
    ]
    return {line: it.lineno for it in simple for line in range(it.lineno, (it.end_lineno or 0) + 1)}


class _Follower:
    """A trace function, which adds a mark to the jaxpr for each array that a line reads."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        self.tables: dict[tuple[int, str], list[str]] = {}
        self._statement = functools.cache(statement)
        self.feeds: dict[str, dict[str, None]] = collections.defaultdict(dict)

    def enter(self, frame: FrameType, *_: Any) -> Any:
        if not is_users(frame.f_code.co_filename):
            return None
        back = frame.f_back
        while back and not is_users(back.f_code.co_filename):
            back = back.f_back
        caller = self._statement(f"{back.f_code.co_filename}:{back.f_lineno}") if back else ""
        callers = [caller, *self.feeds.get(caller, ())] if caller in self.lines else []
        # For each variable, the lines that went into it. An argument comes from the calling line.
        made: dict[str, list[str]] = collections.defaultdict(lambda: callers)
        return functools.partial(self._step, made)

    def _step(self, made: dict[str, list[str]], frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            line = self._statement(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            number = self.lines.setdefault(line, len(self.lines))
            loads, stores = _names_by_line(frame.f_code)[frame.f_lineno]
            variables = frame.f_locals
            for name in loads:
                items = _items(variables.get(name))
                if any(map(_is_number, items)):
                    self.feeds[line].update(dict.fromkeys(made[name]))
                if _is_table(variables.get(name)):
                    self.tables.setdefault(fingerprint(variables[name]), made[name])
                    stores = [*stores, name] if _IN_PLACE in stores else stores
                for array in items:
                    if isinstance(array, jax.core.Tracer) and isinstance(array.dtype, np.dtype):
                        with jax.named_scope(f"{READ_SCOPE}{number}"):
                            jax.lax.eq(array, array)
            for name in stores:
                made[name] = [line, *self.feeds.get(line, ())]
        return functools.partial(self._step, made)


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
