"""Walks a jaxpr, into loops and branches, and finds the work and the module of each equation."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from paramtree._core.units import plural
from paramtree._models.bodies import body_of
from paramtree._models.calls import Call
from paramtree._models.tracing import Trace, is_marker, name_stack
from paramtree._summary.jax.convolutions import Convolutions
from paramtree._summary.jax.primitives import FORMULAS
from paramtree._summary.notes import module_label
from paramtree._summary.pricing import Pricing
from paramtree._summary.work import OpWork, Phase, Work


class CallRuns(NamedTuple):
    """A module's call, and how many times in turn the loops around it run it."""

    call: Call
    steps: int


Event = OpWork | CallRuns


@dataclasses.dataclass(frozen=True)
class _Context:
    """What the equations around a jaxpr say about it. `steps` and `copies` are as in `Body`."""

    backward: bool
    arguments: Mapping[Var, int]
    """The variables here that are inputs of the whole backward pass, with their positions."""
    stack: str = ""
    steps: int = 1
    copies: int = 1
    unused: bool = False


class EquationCounter:
    """Counts a trace's forward jaxpr, and then its backward one.

    The annotation of each call in the trace is the user's `Price` for it, or None.
    """

    def __init__(self, trace: Trace, pricing: Pricing) -> None:
        self.notes: dict[str, None] = {}
        self.guessed_trips = False
        self.scopes: dict[str, None] = {}
        """The paths of named scopes, which take the role of modules where there are none."""
        self.readers: dict[int, set[str]] = defaultdict(set)
        """The modules that read each input of the backward jaxpr."""
        self._trace, self._pricing = trace, pricing
        self._dry_runs = {call for call in trace.calls if not call.markers}
        self._convolutions = Convolutions()

    def count(self, closed: Any, *, backward: bool) -> list[Event]:
        """The operations and the module calls in a closed jaxpr, in order."""
        arguments = {var: at for at, var in enumerate(closed.jaxpr.invars)} if backward else {}
        return list(self._jaxpr(closed.jaxpr, _Context(backward, arguments)))

    def _jaxpr(self, jaxpr: Any, context: _Context) -> Iterator[Event]:
        unused = _unused(jaxpr) if self._dry_runs and not context.backward else set()
        for at, eqn in enumerate(jaxpr.eqns):
            yield from self._equation(eqn, context, context.unused or at in unused)

    def _equation(self, eqn: Any, context: _Context, unused: bool) -> Iterator[Event]:
        stack = name_stack(eqn, context.stack)
        calls = self._trace.calls_at(stack)
        if unused and self._dry_runs.intersection(calls):
            return  # The constant part of a dry run can leak into the jaxpr.
        phase: Phase = "backward" if context.backward else "forward"
        if context.backward and "rematted_computation" in stack:
            phase = "recomputed"
        if is_marker(stack):
            if phase == "forward" and eqn.primitive.name == "eq":
                yield from _marker_events(eqn, calls, context)
            return
        path, user_priced = self._module(calls, stack, phase)
        work = self._work(eqn, transposed="transpose(" in stack and phase != "recomputed")
        if work is None:
            inner = dataclasses.replace(context, stack=stack, unused=unused)
            if (events := self._inside(eqn, inner, path, user_priced)) is not None:
                yield from events
                return
        for var in eqn.invars:
            if isinstance(var, Var) and var in context.arguments:
                self.readers[context.arguments[var]].add(path)
        if not user_priced:
            count = context.steps * context.copies
            yield OpWork(path, phase, eqn.primitive.name, count, work and work.times(count))

    def _module(self, calls: Sequence[Call], stack: str, phase: Phase) -> tuple[str, bool]:
        """The path that an equation counts toward, and whether a user's price already covers it."""
        for call in calls:
            if price := call.annotation:
                given = {"forward": price.forward, "backward": price.backward}.get(phase)
                # A gradient that the model itself takes is not in the price, and can drop markers.
                if not call.markers or (phase == "forward" and "transpose(" in stack):
                    given = None
                return call.path, given is not None
        if self._trace.calls:
            return calls[-1].path if calls else "", False
        path = ""
        for name in filter(None, self._trace.path(stack).split("/")):
            inner = f"{path}/{name}".lstrip("/")
            if phase == "forward":
                self.scopes[inner] = None
            if inner in self.scopes:  # Differentiation repeats some names and adds others.
                path = inner
        return path, False

    def _work(self, eqn: Any, *, transposed: bool) -> Work | None:
        name = eqn.primitive.name
        inputs, outputs = [var.aval for var in eqn.invars], [var.aval for var in eqn.outvars]
        if (work := self._pricing.of_op(name, inputs, outputs, eqn.params)) is not None:
            return work
        if name == "conv_general_dilated":
            return self._convolutions.work(inputs, outputs[0], eqn.params, transposed=transposed)
        return FORMULAS[name](inputs, outputs, eqn.params) if name in FORMULAS else None

    def _inside(
        self, eqn: Any, context: _Context, path: str, user_priced: bool
    ) -> list[Event] | None:
        """Counts the code that an equation holds. None if it holds none that is known."""
        if eqn.primitive.name == "while":
            return self._while(eqn, context, path, user_priced)
        if eqn.primitive.name == "cond":
            return self._cond(eqn, context, path)
        body = body_of(eqn)
        return None if body is None else self._body(eqn, context, *body)

    def _body(
        self, eqn: Any, context: _Context, jaxpr: Any, steps: int = 1, copies: int = 1
    ) -> list[Event]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        arguments = {
            inner: context.arguments[outer]
            for outer, inner in zip(reversed(eqn.invars), reversed(jaxpr.invars), strict=False)
            if isinstance(outer, Var) and outer in context.arguments
        }
        steps, copies = context.steps * steps, context.copies * copies
        context = dataclasses.replace(context, arguments=arguments, steps=steps, copies=copies)
        return list(self._jaxpr(jaxpr, context))

    def _while(self, eqn: Any, context: _Context, path: str, user_priced: bool) -> list[Event]:
        trips, loop = self._pricing.trips(path), f"The while loop in {module_label(path)}"
        if trips is not None:
            self.notes[f"{loop} ran {plural(trips, 'trip')}, as given."] = None
        elif not user_priced:
            self.guessed_trips = True
            fix = f"Give the number with trip_counts={{{path!r}: n}}."
            self.notes[f"{loop} is counted for 1 trip. {fix}"] = None
        trips = 1 if trips is None else trips
        return [
            *self._body(eqn, context, eqn.params["cond_jaxpr"], trips + 1),
            *self._body(eqn, context, eqn.params["body_jaxpr"], trips),
        ]

    def _cond(self, eqn: Any, context: _Context, path: str) -> list[Event]:
        branches = [self._body(eqn, context, branch) for branch in eqn.params["branches"]]
        branches.sort(key=_flops, reverse=True)
        if _flops(branches[0]) != _flops(branches[-1]) and not eqn.params.get("branches_platforms"):
            note = f"The cond in {module_label(path)} is counted by its costliest branch."
            self.notes[note] = None
        # A branch of unknown cost might be the costliest.
        unknown = [e for rest in branches[1:] for e in rest if isinstance(e, OpWork) and not e.work]
        return [*branches[0], *unknown]


def _marker_events(marker: Any, calls: Sequence[Call], context: _Context) -> Iterator[Event]:
    """The runs of the call that a marker ends, and the user's price for them if there is one."""
    *outer, call = calls
    if call.annotation and not any(around.annotation for around in outer):
        batch = math.prod(marker.outvars[0].aval.shape) // call.marker_size
        count = context.steps * context.copies * batch
        for phase, work in call.annotation._asdict().items():
            if work:
                yield OpWork(call.path, phase, "rule", count, work.times(count))
    yield CallRuns(call, context.steps)


def _flops(events: Sequence[Event]) -> int:
    return sum(event.work.flops for event in events if isinstance(event, OpWork) and event.work)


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
