"""Reads a trace, and charges each of its equations to a module."""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from paramtree._core.units import plural
from paramtree._models.bodies import body_of
from paramtree._models.calls import MARK, RECEIPT, Call
from paramtree._summary.jax.convolutions import Convolutions
from paramtree._summary.jax.primitives import FORMULAS
from paramtree._summary.pricing import Pricing
from paramtree._summary.work import Charge, Phase, Work, place

_TRANSFORMS = re.compile(r"\w+\(|\)")
_SCOPE_NAME = re.compile(r"[\w.\-]+")  # Not the subscripts that einsum uses as a scope.


class Visit(NamedTuple):
    """A call's receipt, and how many times in turn it runs."""

    call: int
    steps: int


Entry = Charge | Visit


@dataclasses.dataclass(frozen=True)
class _Context:
    backward: bool
    arguments: Mapping[Var, int]
    """Which variables here are inputs of the whole trace."""
    stack: str = ""
    steps: int = 1
    copies: int = 1
    unused: bool = False


class Walker:
    """Walks the forward trace, and then the backward one."""

    def __init__(self, calls: Sequence[Call], receipts: Counter[int], pricing: Pricing) -> None:
        self.notes: dict[str, None] = {}
        self.guessed = False
        self.scopes: dict[str, None] = {}
        """The paths of named scopes, which stand in for modules where there are none."""
        self.readers: dict[int, set[str]] = defaultdict(set)
        """The modules that read each input of the backward trace."""
        self._calls, self._pricing = calls, pricing
        self._rehearsals = set(range(len(calls))) - set(receipts)
        self._convolutions = Convolutions()

    def walk(self, closed: Any, *, backward: bool) -> list[Entry]:
        arguments = {var: at for at, var in enumerate(closed.jaxpr.invars)} if backward else {}
        return list(self._jaxpr(closed.jaxpr, _Context(backward, arguments)))

    def _jaxpr(self, jaxpr: Any, context: _Context) -> Iterator[Entry]:
        unused = _unused(jaxpr) if self._rehearsals and not context.backward else set()
        for at, eqn in enumerate(jaxpr.eqns):
            stack = f"{context.stack}/{eqn.source_info.name_stack}"
            yield from self._equation(eqn, context, stack, context.unused or at in unused)

    def _equation(self, eqn: Any, context: _Context, stack: str, unused: bool) -> Iterator[Entry]:
        marks = [int(number) for number in MARK.findall(stack)]
        if unused and self._rehearsals.intersection(marks):
            return  # A call that was only tried out can leak its constant part into the trace.
        phase: Phase = "backward" if context.backward else "forward"
        if context.backward and "rematted_computation" in stack:
            phase = "recomputed"
        if RECEIPT in stack:
            if phase == "forward" and eqn.primitive.name == "eq":
                batch = math.prod(eqn.outvars[0].aval.shape) // self._calls[marks[-1]].receipt_size
                if not any(self._calls[mark].price for mark in marks[:-1]):
                    yield from self._ruled(marks[-1], context.steps * context.copies * batch)
                yield Visit(marks[-1], context.steps)
            return
        path, prepaid = self._owner(marks, stack, phase)
        name, count = eqn.primitive.name, context.steps * context.copies
        work = self._work(eqn, transposed="transpose(" in stack and phase != "recomputed")
        if work is None:
            inner = dataclasses.replace(context, stack=stack, unused=unused)
            if (entries := self._inside(eqn, inner, path, prepaid)) is not None:
                yield from entries
                return
        for var in eqn.invars:
            if isinstance(var, Var) and var in context.arguments:
                self.readers[context.arguments[var]].add(path)
        if not prepaid:
            yield Charge(path, phase, name, count, work and work.times(count))

    def _owner(self, marks: Sequence[int], stack: str, phase: Phase) -> tuple[str, bool]:
        """The module to charge, and whether a rule has already given its price for this pass."""
        for mark in marks:
            if price := self._calls[mark].price:
                given = {"forward": price.forward, "backward": price.backward}.get(phase)
                # A gradient that the model itself takes is not in the price, and can drop receipts.
                if mark in self._rehearsals or (phase == "forward" and "transpose(" in stack):
                    given = None
                return self._calls[mark].path, given is not None
        if self._calls:
            return self._calls[marks[-1]].path if marks else "", False
        path = ""
        for name in filter(_SCOPE_NAME.fullmatch, _TRANSFORMS.sub("", stack).split("/")):
            inner = f"{path}/{name}".lstrip("/")
            if phase == "forward":
                self.scopes[inner] = None
            if inner in self.scopes:  # Differentiation repeats some names and adds others.
                path = inner
        return path, False

    def _ruled(self, mark: int, count: int) -> Iterator[Charge]:
        call = self._calls[mark]
        if call.price and call.price.forward:
            yield Charge(call.path, "forward", "rule", count, call.price.forward.times(count))
        if call.price and call.price.backward:
            yield Charge(call.path, "backward", "rule", count, call.price.backward.times(count))

    def _work(self, eqn: Any, *, transposed: bool) -> Work | None:
        name = eqn.primitive.name
        inputs, outputs = [var.aval for var in eqn.invars], [var.aval for var in eqn.outvars]
        if (work := self._pricing.of_op(name, inputs, outputs, eqn.params)) is not None:
            return work
        if name == "conv_general_dilated":
            return self._convolutions.work(inputs, outputs[0], eqn.params, transposed=transposed)
        return FORMULAS[name](inputs, outputs, eqn.params) if name in FORMULAS else None

    def _inside(self, eqn: Any, context: _Context, path: str, prepaid: bool) -> list[Entry] | None:
        if eqn.primitive.name == "while":
            return self._while(eqn, context, path, prepaid)
        if eqn.primitive.name == "cond":
            return self._cond(eqn, context, path)
        body = body_of(eqn)
        return None if body is None else self._body(eqn, context, *body)

    def _body(
        self, eqn: Any, context: _Context, jaxpr: Any, steps: int = 1, copies: int = 1
    ) -> list[Entry]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        arguments = {
            inner: context.arguments[outer]
            for outer, inner in zip(reversed(eqn.invars), reversed(jaxpr.invars), strict=False)
            if isinstance(outer, Var) and outer in context.arguments
        }
        context = dataclasses.replace(
            context,
            arguments=arguments,
            steps=context.steps * steps,
            copies=context.copies * copies,
        )
        return list(self._jaxpr(jaxpr, context))

    def _while(self, eqn: Any, context: _Context, path: str, prepaid: bool) -> list[Entry]:
        trips = self._pricing.trips(path)
        if trips is not None:
            self.notes[
                f"The while loop in {place(path)} ran {plural(trips, 'trip')}, as given."
            ] = None
        elif not prepaid:
            self.guessed = True
            self.notes[
                f"The while loop in {place(path)} is counted for 1 trip. "
                f"Give the number with trip_counts={{{path!r}: n}}."
            ] = None
        trips = 1 if trips is None else trips
        return [
            *self._body(eqn, context, eqn.params["cond_jaxpr"], trips + 1),
            *self._body(eqn, context, eqn.params["body_jaxpr"], trips),
        ]

    def _cond(self, eqn: Any, context: _Context, path: str) -> list[Entry]:
        branches = [self._body(eqn, context, branch) for branch in eqn.params["branches"]]
        branches.sort(key=_flops, reverse=True)
        if _flops(branches[0]) != _flops(branches[-1]) and not eqn.params.get("branches_platforms"):
            self.notes[f"The cond in {place(path)} is counted by its costliest branch."] = None
        # A branch of unknown cost might be the costliest.
        unknown = [e for rest in branches[1:] for e in rest if isinstance(e, Charge) and not e.work]
        return [*branches[0], *unknown]


def receipts(jaxpr: Any) -> Counter[int]:
    """How many times each call is in a trace: never if only tried out, often if it was cached."""
    found: Counter[int] = Counter()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "eq":
            if RECEIPT in (stack := str(eqn.source_info.name_stack)):
                found[int(MARK.findall(stack)[-1])] += 1
            continue
        for inner in _all_bodies(eqn):
            found.update(receipts(inner))
    return found


def _all_bodies(eqn: Any) -> Sequence[Any]:
    if eqn.primitive.name == "while":
        return eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    body = body_of(eqn)
    return [body.jaxpr] if body else eqn.params.get("branches", ())


def _flops(entries: Sequence[Entry]) -> int:
    return sum(entry.work.flops for entry in entries if isinstance(entry, Charge) and entry.work)


def _unused(jaxpr: Any) -> set[int]:
    """The positions of the equations that no output needs."""
    needed = {var for var in jaxpr.outvars if isinstance(var, Var)}
    unused = set()
    for at, eqn in reversed(list(enumerate(jaxpr.eqns))):
        if eqn.effects or needed.intersection(eqn.outvars):
            needed.update(var for var in eqn.invars if isinstance(var, Var))
        else:
            unused.add(at)
    return unused
