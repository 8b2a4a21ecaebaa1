"""Narrows a fault down to the lines of the user's that can hold the mistake.

A mistake need not be on a line that computes. It may pass the wrong variable, or work out a number
or a shape. So a port with a fault is traced once more, while each line of the user's code notes the
arrays that it reads, and the earlier lines whose plain numbers it uses.
"""

import ast
import collections
import dis
import functools
import itertools
import linecache
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import jax
import numpy as np

from paramtree._models.lines import is_users
from paramtree._running.calling import JaxModel
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node, Reading, ancestors
from paramtree._running.unrolling import READ_SCOPE, unroll
from paramtree._verify.findings import Finding
from paramtree._verify.stand_ins import is_mask

_MOST_FEEDS = 3
_MOST_ITEMS = 6
_MOST_PARTS = 12
_DEEPEST = 3
_MOST_READINGS = 24
_NUMBERS = (int, float, slice, np.ndarray, np.generic)


class Lines:
    """Chooses the lines for each finding of a port."""

    def __init__(self, model: JaxModel, pairing: Pairing) -> None:
        self._model, self._pairing = model, pairing

    def of(self, finding: Finding) -> list[str]:
        """The lines that can hold a finding's mistake, the likeliest first, one for a statement."""
        cause = finding.cause
        lines = _sites([cause.node])
        if not cause.is_exact:
            after = self._after(finding.dropped) if finding.dropped else []
            # A value is dropped by the first line that then reads the wrong one.
            wrong = {it.index for node in finding.segment for it in (node, *node.inputs)}
            culprit = [it.line for it in after if it.node in wrong][:1]
            following = list(dict.fromkeys(it.line for it in after))[:_MOST_FEEDS]
            lines = [*culprit, *lines, *following, *self._others(finding)]
        statements: dict[str, str] = {}
        for line in lines:
            if line.rpartition(":")[0] in self._files:
                statements.setdefault(_statement(line), line)
        return list(statements.values())

    @functools.cached_property
    def _files(self) -> set[str]:
        """The files that compute something, unlike that of a class which only holds outputs."""
        return {node.site.file for node in self._pairing.program.nodes if node.site}

    def _others(self, finding: Finding) -> Iterator[str]:
        cause, pairing, segment = finding.cause, self._pairing, finding.segment
        if cause.operand:
            is_earlier = cause.right and cause.right.index < finding.node.index
            since = cause.right.index if cause.right and is_earlier else -1
            yield from self._behind(cause.operand, finding.node, segment, since)
            yield from self._behind(cause.operand, finding.node, segment)
            return
        own = [it for it in segment[::-1] if it.inputs and it.origin.weight is None]
        doubtful = [it for it in own if it not in pairing.proved or it.live]
        for line in _sites([cause.node, *cause.others]) if cause.text else ():
            yield from (line, *self._feeds(line)[:_MOST_FEEDS])
        yield from _sites(doubtful)
        if cause.text and not cause.may_be_passed:
            return
        yield from self._feeds(str(cause.node.site))[:_MOST_FEEDS]
        passing = [self._behind(it, finding.node, segment) for it in pairing.anchors(segment)[::-1]]
        passing += [self._passing(source, finding.node, segment) for source in (*doubtful, *own)]
        yield from (line for rank in itertools.zip_longest(*passing) for line in rank if line)
        yield from (line for site in _sites(doubtful) for line in self._feeds(site))
        yield from _sites(own)

    def _behind(
        self,
        anchor: Node,
        user: Node,
        segment: Sequence[Node],
        since: int = -1,
        depth: int = _DEEPEST,
    ) -> list[str]:
        """The lines that lead to a value which has a match, but may not be the one that is needed.

        A table, a value that the port has twice, or a part of the same norm may have gone wrong
        further back.
        """
        pairing = self._pairing
        lines = [*self._passing(anchor, user, segment, since), *_sites([anchor])]
        if anchor not in pairing.matches or not anchor.inputs or not depth:
            return lines
        earlier = pairing.segment(anchor)
        before = pairing.anchors(earlier)[::-1]
        further = [
            it for node in before for it in self._behind(node, anchor, earlier, since, depth - 1)
        ]
        if anchor.module == user.module and not anchor.edge and _is_norm(anchor):
            return further + lines
        is_twice = pairing.node_with(pairing.matches[anchor].value) is not anchor
        if is_twice or not (anchor.live and anchor.is_float) or is_mask(pairing.array(anchor)):
            return [*lines, *_sites(earlier[::-1]), *further]
        return lines

    def _after(self, dropped: Node) -> Sequence[Reading]:
        """The readings that follow the last sight of a value that is never used."""
        forms = {dropped.index, *(it.index for it in dropped.users if it.rearranges)}
        reads = self._trace[0]
        seen = [at + 1 for at, it in enumerate(reads) if it.node in forms]
        made = next((at for at, it in enumerate(reads) if it.after >= dropped.index), len(reads))
        # What is computed from it, in vain, is no sight of it.
        last = max((at for at in seen if reads[at - 1].after <= max(forms)), default=made)
        return reads[last : last + _MOST_READINGS]

    def _feeds(self, line: str) -> Sequence[str]:
        """The lines whose numbers a line uses."""
        return self._trace[1].get(_statement(line), ())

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
        indices = {form.index for form in forms}
        reads = (it for it in self._trace[0] if it.node in indices and since <= it.after < last)
        lines = list(dict.fromkeys(it.line for it in reads))
        # What was read before another call, and not for this one, is not on the way.
        callers = [str(site) for site in user.place.sites]
        on_the_way = [it for it in lines if it in map(_statement, callers)]
        return list(
            dict.fromkeys([*lines[:1], *on_the_way[:1], *lines[1:3], *on_the_way, *lines[::-1]])
        )

    @functools.cached_property
    def _trace(self) -> tuple[Sequence[Reading], Mapping[str, Sequence[str]]]:
        """What each line reads, and the lines whose numbers each line uses."""
        if self._pairing.program.owners:
            return [], {}
        follower, earlier = _Follower(), sys.gettrace()
        sys.settrace(follower.enter)
        try:
            trace = self._model.new_trace()
        except Exception:  # A line has read an array that is no longer valid, as in dead code.
            return [], {}
        finally:
            sys.settrace(earlier)
        program = unroll(self._model, trace, list(follower.lines))
        feeds = {line: list(found) for line, found in follower.feeds.items()}
        return program.reads if len(program.nodes) == len(
            self._pairing.program.nodes
        ) else [], feeds


def _is_norm(node: Node) -> bool:
    """Whether a node is near a root, as the parts of a norm are, and no product is between."""
    near = ancestors([node], lambda it: it.is_product or it.module != node.module or not it.live)
    return not node.is_product and any(
        it.op in ("rsqrt", "sqrt", "reduce_sum") for it in near[-_MOST_PARTS:]
    )


def _sites(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(str(node.site) for node in nodes if node.site))


def _statement(line: str) -> str:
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
        self._statement = functools.cache(_statement)
        self.feeds: dict[str, dict[str, None]] = collections.defaultdict(dict)

    def enter(self, frame: FrameType, *_: Any) -> Any:
        if not is_users(frame.f_code.co_filename):
            return None
        # For each variable, the lines that went into it. An argument comes from the calling line.
        made: dict[str, list[str]] = collections.defaultdict(lambda: callers)
        back = frame.f_back
        while back and not is_users(back.f_code.co_filename):
            back = back.f_back
        caller = self._statement(f"{back.f_code.co_filename}:{back.f_lineno}") if back else None
        callers = [caller, *self.feeds.get(caller, ())] if caller in self.lines else []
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
