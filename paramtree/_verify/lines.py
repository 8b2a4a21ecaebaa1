"""Narrows a fault down to the lines of the user's that can hold the mistake.

A mistake need not be on a line that computes. It may pass the wrong variable, or work out a number
or a shape. So a port with a fault is traced once more, while each line of the user's code notes the
arrays that it reads, and the earlier lines whose plain numbers it uses.
"""

import collections
import dis
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import jax
import numpy as np

from paramtree._models.lines import is_users
from paramtree._running.calling import JaxModel
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node
from paramtree._running.unrolling import READ_SCOPE, unroll
from paramtree._verify.findings import Finding

MOST_LINES = 8
_MOST_ITEMS = 6
_NUMBERS = (int, float, slice, np.ndarray, np.generic)


class Lines:
    """Chooses the lines for each finding of a port."""

    def __init__(self, model: JaxModel, pairing: Pairing, proved: set[Node]) -> None:
        self._model, self._pairing, self._proved = model, pairing, proved

    def of(self, finding: Finding) -> list[str]:
        """The lines that can hold a finding's mistake, the likeliest first."""
        cause = finding.cause
        lines = [str(cause.node.site)] if cause.node.site else []
        if not cause.is_exact:
            lines += self._others(finding)
        return list(dict.fromkeys(lines))[:MOST_LINES]

    def _others(self, finding: Finding) -> Iterator[str]:
        cause, pairing = finding.cause, self._pairing
        if cause.operand:
            yield from self._passing(cause.operand, cause.node, finding.segment, cause.since)
            yield from _sites([cause.operand])
            # A value that the port has twice was made from the wrong variable further back.
            match = pairing.matches.get(cause.operand)
            is_table = not (cause.operand.live and cause.operand.is_float)
            if match and (is_table or pairing.node_with(match.value) is not cause.operand):
                earlier = pairing.segment(cause.operand)
                yield from _sites(earlier[::-1])
                for anchor in pairing.anchors(earlier):
                    yield from self._passing(anchor, cause.operand, earlier)
            return
        own = [it for it in finding.segment if it.inputs and it.origin.weight is None]
        doubtful = [it for it in reversed(own) if it not in self._proved or it.live]
        # A number may stand on another line that has the same effect, but in no other way.
        for line in _sites([cause.node, *cause.others]):
            yield from (line, *self._trace[1].get(line, ())[:3])
        yield from _sites(doubtful)
        if cause.text and not cause.may_be_passed:
            return
        for source in [*reversed(pairing.anchors(finding.segment)), *doubtful]:
            if source.live or source in pairing.matches:
                yield from self._passing(source, finding.node, finding.segment)
        for line in _sites(doubtful):
            yield from self._trace[1].get(line, ())
        for source in reversed(own):
            yield from (*_sites([source]), *self._passing(source, finding.node, finding.segment))

    def _passing(
        self, source: Node, user: Node, segment: Sequence[Node], since: int = -1
    ) -> list[str]:
        """The lines that read an array on its way to a node: the first ones, and the last."""
        forms, pending = {source}, [source]
        while pending:
            moved = [it for it in pending.pop().users if it.rearranges and it in segment]
            forms.update(moved)
            pending += moved
        uses = [
            it.index for form in forms for it in form.users if it in segment and it not in forms
        ]
        last = min(max(uses, default=user.index), user.index)
        every = sorted(
            (it for form in forms for it in self._trace[0].get(form.index, ())),
            key=lambda it: it[0],
        )
        lines = list(dict.fromkeys(line for at, line in every if since <= at < last))
        # What was read before another call, and not for this one, is not on the way.
        callers = [str(site) for site in user.place.sites]
        on_the_way = [it for it in lines if it in callers]
        return list(dict.fromkeys([*lines[:1], *on_the_way[::-1], *lines[:0:-1]]))

    @functools.cached_property
    def _trace(self) -> tuple[Mapping[int, Sequence[tuple[int, str]]], Mapping[str, Sequence[str]]]:
        """Who reads each node and when, and the lines whose numbers each line uses."""
        if self._pairing.program.owners:
            return {}, {}
        follower, earlier = _Follower(), sys.gettrace()
        sys.settrace(follower.enter)
        try:
            trace = self._model.new_trace()
        except Exception:  # A line has read an array that is no longer valid, as in dead code.
            return {}, {}
        finally:
            sys.settrace(earlier)
        program = unroll(self._model, trace, list(follower.lines))
        feeds = {line: list(found) for line, found in follower.feeds.items()}
        return program.reads if len(program.nodes) == len(
            self._pairing.program.nodes
        ) else {}, feeds


def _sites(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(str(node.site) for node in nodes if node.site))


class _Follower:
    """A trace function, which adds a mark to the jaxpr for each array that a line reads."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        self.feeds: dict[str, dict[str, None]] = collections.defaultdict(dict)

    def enter(self, frame: FrameType, *_: Any) -> Any:
        if not is_users(frame.f_code.co_filename):
            return None
        # For each variable, the lines that went into it. An argument comes from the calling line.
        made: dict[str, list[str]] = collections.defaultdict(lambda: callers)
        back = frame.f_back
        while back and not is_users(back.f_code.co_filename):
            back = back.f_back
        caller = f"{back.f_code.co_filename}:{back.f_lineno}" if back else None
        callers = [caller, *self.feeds.get(caller, ())] if caller in self.lines else []
        return functools.partial(self._step, made)

    def _step(self, made: dict[str, list[str]], frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            number = self.lines.setdefault(line, len(self.lines))
            loads, stores = _names_by_line(frame.f_code)[frame.f_lineno]
            variables = frame.f_locals
            for name in loads:
                items = _items(variables.get(name))
                if any(map(_is_number, items)):
                    self.feeds[line].update(dict.fromkeys(made[name]))
                for array in items:
                    if isinstance(array, jax.core.Tracer) and isinstance(array.dtype, np.dtype):
                        with jax.named_scope(f"{READ_SCOPE}{number}"):
                            jax.lax.eq(array, array)
            for name in stores:
                made[name] = [line, *self.feeds.get(line, ())]
        return None if event == "return" else functools.partial(self._step, made)


def _is_number(value: Any) -> bool:
    """Whether a value leaves no trace of its own in a jaxpr, as a number or a NumPy table does."""
    if isinstance(value, jax.Array):
        return value.size == 1
    return isinstance(value, _NUMBERS) and not isinstance(value, bool)


def _items(value: Any) -> list[Any]:
    """A value, or the first things in it if it is a small container."""
    if isinstance(value, dict):
        value = list(value.values())
    return list(value[:_MOST_ITEMS]) if isinstance(value, tuple | list) else [value]


@functools.lru_cache(maxsize=1024)
def _names_by_line(code: CodeType) -> Mapping[int | None, tuple[list[str], list[str]]]:
    """The local variables that each line of a function reads, and those that it sets."""
    found: dict[int | None, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
    for it in dis.get_instructions(code):
        if it.positions and ("_FAST" in it.opname or "_DEREF" in it.opname):
            # One instruction may stand for two, as in STORE_FAST_LOAD_FAST.
            kinds = [word for word in it.opname.split("_") if word in ("LOAD", "STORE")]
            names = it.argval if isinstance(it.argval, tuple) else [it.argval]
            for kind, name in zip(kinds, names, strict=False):
                found[it.positions.lineno][kind == "STORE"].append(name)
    return found
