"""Traces a JAX model to a jaxpr, and says which module each equation belongs to."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from paramtree._core.errors import ParamtreeError
from paramtree._models.bodies import inner_jaxprs
from paramtree._models.calls import CALL_SCOPE, MARKER_SCOPE, Annotate, Call, Recorder
from paramtree._models.pure_model import PureModel, Traced, trace_function

_TRANSFORMS = re.compile(r"\w+\(|\)")
_SCOPE_NAME = re.compile(r"[\w.\-]+")  # Not the subscripts that einsum uses as a scope.


@dataclasses.dataclass(frozen=True)
class Trace:
    """A model's jaxpr, with the module calls that made it. Ask it about a `name_stack`."""

    closed: Any
    """The closed jaxpr. It takes `traced_leaves(model.params, model.state, model.inputs)`."""
    result: Any
    """What the model returned, with abstract arrays."""
    output_names: Sequence[str]
    """The name in `result` of each of the jaxpr's outputs."""
    calls: Sequence[Call] = ()
    failure: Exception | None = None
    """Why the modules could not be followed, if so. There are then no `calls`."""

    def calls_at(self, stack: str) -> list[Call]:
        """The calls that an equation was made in, outermost first."""
        return [self.calls[int(number)] for number in CALL_SCOPE.findall(stack)]

    def path(self, stack: str) -> str:
        """The path of an equation's module. In a model with no modules, named scopes give it."""
        if not self.calls:
            names = _TRANSFORMS.sub("", stack).split("/")
            return "/".join(filter(_SCOPE_NAME.fullmatch, names))
        calls = self.calls_at(stack)
        return calls[-1].path if calls else ""


def name_stack(eqn: Any, outer: str = "") -> str:
    """An equation's whole name stack. `outer` is that of the `jit` or `scan` whose body has it."""
    # JAX 0.6 prints a transform such as `transpose()` only if a scope follows it.
    return f"{outer}/{eqn.source_info.name_stack.extend('')}"


def is_marker(stack: str) -> bool:
    """Whether an equation is part of the marker that ends a call, and so not the model's own."""
    return MARKER_SCOPE in stack


def trace_model(
    model: PureModel, annotate: Annotate | None = None, *, must_follow: bool = False
) -> Trace:
    """Traces a model and follows its modules. Nothing is compiled or computed.

    NNX and Equinox modules are followed by changing their classes, which breaks a model that
    compares them, as when it stacks its own layers. Such a model is traced again without
    following, unless `must_follow` is set. `annotate` is passed to the `Recorder`.
    """
    try:
        trace = _record(model, Recorder(annotate))
        if any(call.markers > 1 for call in trace.calls):
            # Sibling modules shared a jitted trace, whose labels all name the first of them.
            trace = _record(model, Recorder(annotate, isolate=True))
        return trace
    except Exception as error:
        if must_follow or not model.types or isinstance(error, ParamtreeError):
            raise
        failure = error
    return Trace(*_trace(model, None), failure=failure)


def _record(model: PureModel, recorder: Recorder) -> Trace:
    with recorder.recording():
        trace = Trace(*_trace(model, recorder), calls=tuple(recorder.calls))
    _count_markers(trace, trace.closed.jaxpr)
    return trace


def _trace(model: PureModel, recorder: Recorder | None) -> Traced:
    trees = model.params, model.state, model.inputs
    return trace_function(lambda *trees: model.run(recorder, *trees)[0], *trees)


def _count_markers(trace: Trace, jaxpr: Any) -> None:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "eq":
            stack = name_stack(eqn)
            if is_marker(stack):
                trace.calls_at(stack)[-1].markers += 1
        for inner in inner_jaxprs(eqn):
            _count_markers(trace, inner)
