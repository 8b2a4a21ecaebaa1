"""Walks a jaxpr, into loops and branches, and finds the work and the module of each equation."""

import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from paramtree._core.units import plural
from paramtree._models.bodies import body_of
from paramtree._models.calls import Call
from paramtree._models.tracing import Trace, is_marker, name_stack
from paramtree._summary.jax.primitives import FORMULAS, Convolutions, is_resize
from paramtree._summary.jax.steps import derivatives, unmarked_calls
from paramtree._summary.pricing import Pricing
from paramtree._summary.work import OpWork, Phase, Work, module_label

_GPU_ATTENTION = os.path.join("pallas", "ops", "gpu", "attention.py")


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
    """The variables here that are inputs of the outermost jaxpr, with their positions."""
    stack: str = ""
    derivatives: tuple[str, ...] = ()
    kernel: str | None = None
    steps: int = 1
    copies: int = 1
    unused: bool = False


class EquationCounter:
    """Counts a trace's forward jaxpr, and then its backward one.

    The annotation of each call in the trace is the user's `Price` for it, or None. If `is_step`,
    the trace holds all the passes itself, and each equation goes to the one that made it.
    """

    def __init__(self, trace: Trace, pricing: Pricing, *, is_step: bool) -> None:
        self.notes: dict[str, None] = {}
        self.guessed_trips = False
        self.scopes: dict[str, None] = {}
        """The paths of named scopes, which take the role of modules where there are none."""
        self.readers: dict[int, set[str]] = defaultdict(set)
        """The modules that read each input of the backward jaxpr, or of a step until its update."""
        self._is_step, self._past_gradient = is_step, False
        self._trace, self._pricing = trace, pricing
        self._unmarked = unmarked_calls(trace) if is_step else {}
        self._dry_runs = {call for call in trace.calls if not call.markers} - self._unmarked.keys()
        self._convolutions = Convolutions()

    def count(self, closed: Any, *, backward: bool) -> list[Event]:
        """The operations and the module calls in a closed jaxpr, in order."""
        inputs = closed.jaxpr.invars if backward or self._is_step else ()
        arguments = {var: at for at, var in enumerate(inputs)}
        events = self._jaxpr(closed.jaxpr, _Context(backward, arguments))
        return [*events, *(CallRuns(*runs) for runs in self._unmarked.items())]

    def _jaxpr(self, jaxpr: Any, context: _Context) -> Iterator[Event]:
        unused = _unused(jaxpr) if self._dry_runs and not context.backward else set()
        for at, eqn in enumerate(jaxpr.eqns):
            yield from self._equation(eqn, context, context.unused or at in unused)

    def _equation(self, eqn: Any, context: _Context, unused: bool) -> Iterator[Event]:
        stack = name_stack(eqn, context.stack)
        calls = self._trace.calls_at(stack)
        made_by = context.derivatives + derivatives(eqn)
        phase = self._phase(context, made_by, stack, calls)
        if unused and phase == "forward" and self._dry_runs.intersection(calls):
            return  # The constant part of a dry run can leak into the jaxpr.
        if is_marker(stack):
            if phase == "forward" and eqn.primitive.name == "eq":
                yield from _marker_events(eqn, calls, context)
            return
        path, user_priced = self._module(calls, stack, phase)
        name, work = self._work(eqn, transposed="transpose" in made_by and phase != "recomputed")
        if work is None:
            kernel = path if name == "pallas_call" else context.kernel
            inner = dataclasses.replace(
                context, stack=stack, derivatives=made_by, kernel=kernel, unused=unused
            )
            events = self._inside(eqn, inner, path, user_priced)
            if events is not None:
                yield from events
                return
        for var in eqn.invars:
            if isinstance(var, Var) and var in context.arguments and phase != "update":
                self.readers[context.arguments[var]].add(path)
        if not user_priced:
            count = context.steps * context.copies
            total = work.times(count) if work else None
            yield OpWork(path, phase, name, count, total, context.kernel)

    def _phase(
        self, context: _Context, made_by: Sequence[str], stack: str, calls: Sequence[Call]
    ) -> Phase:
        """The pass of an equation. A step's update follows its gradient, outside any module."""
        if context.backward or (self._is_step and made_by and made_by[0] == "transpose"):
            self._past_gradient = self._is_step
            return "recomputed" if "rematted_computation" in stack else "backward"
        is_model = made_by or any(call.path for call in calls)
        return "update" if self._past_gradient and not is_model else "forward"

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

    def _work(self, eqn: Any, *, transposed: bool) -> tuple[str, Work | None]:
        """The name of an equation's operation, and its work if that is known."""
        name = "resize" if is_resize(eqn) else eqn.primitive.name
        inputs, outputs = [var.aval for var in eqn.invars], [var.aval for var in eqn.outvars]
        work = self._pricing.of_op(name, inputs, outputs, eqn.params)
        if work is None and name == "conv_general_dilated":
            work = self._convolutions.work(inputs, outputs[0], eqn.params, transposed=transposed)
        elif work is None and name in FORMULAS:
            work = FORMULAS[name](inputs, outputs, eqn.params)
        return name, work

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
        else:
            trips = _attention_trips(eqn)
        if trips is None and not user_priced:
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


def _attention_trips(loop: Any) -> int | None:
    """For a loop of JAX's causal attention on GPUs, its trips without the mask; otherwise None.

    Each trip reads one block of the sequence.
    """
    body = loop.params["body_jaxpr"].jaxpr
    if _GPU_ATTENTION not in (body.debug_info.func_src_info or ""):
        return None
    reads = [eqn for eqn in body.eqns if eqn.primitive.name in ("get", "masked_load")]
    blocks = [eqn.invars[0].aval.shape[0] // eqn.outvars[0].aval.shape[0] for eqn in reads]
    return max(blocks, default=None)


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
