"""Recognises a training step: a function that takes the gradient of its own parameters.

JAX records in each equation's name stack the transforms that made it, such as `transpose(jvp(f))`.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from jax.extend.core import Var

from paramtree._models.bodies import body_of, inner_jaxprs
from paramtree._models.calls import Call
from paramtree._models.tracing import Trace, name_stack


def derivatives(eqn: Any) -> tuple[str, ...]:
    """The `jvp` and `transpose` transforms that made an equation, outermost first."""
    # The stack's text will not do: JAX 0.6 prints a transform only around a scope.
    entries = eqn.source_info.name_stack.stack
    names = [entry.name for entry in entries if type(entry).__name__ == "Transform"]
    return tuple(name for name in names if name in ("jvp", "transpose"))


def takes_gradient(jaxpr: Any) -> bool:
    """Whether any part of a jaxpr, closed or not, is a backward pass."""
    return any(map(_is_backward, getattr(jaxpr, "jaxpr", jaxpr).eqns))


def is_training_step(jaxpr: Any, params: Collection[int], weights: int) -> bool:
    """Whether a gradient leads to a result with the shape of a parameter, given by its position.

    That result is a new weight or its gradient. It may be unused rather than returned, as when NNX
    updates a model in place. Where a gradient only goes on into a force or a loss, there is none.
    The inputs after the first `weights` are data, whose gradients may have such a shape by chance.
    """
    from_gradient: set[Var] = set()
    read: set[Var] = set()
    for eqn in jaxpr.eqns:
        inputs = {var for var in eqn.invars if isinstance(var, Var)}
        read |= inputs
        if inputs & from_gradient or _is_backward(eqn):
            from_gradient.update(eqn.outvars)
    read -= {var for var in jaxpr.outvars if isinstance(var, Var)}
    results, data = _shapes(from_gradient - read), _shapes(jaxpr.invars[weights:])
    wanted = _shapes(jaxpr.invars[at] for at in params)
    shapes = wanted.keys() - {()} or wanted.keys()
    return any(results[shape] >= min(wanted[shape], data[shape] + 1) for shape in shapes)


def _shapes(variables: Iterable[Var]) -> Counter[Any]:
    return Counter(getattr(var.aval, "shape", None) for var in variables)


def unmarked_calls(trace: Trace) -> dict[Call, int]:
    """The calls of a step that lost their markers to its gradient, with how often each runs.

    Unlike a dry run, which has no marker either, such a call has a part in the backward pass.
    """
    runs: dict[Call, int] = {}

    def visit(jaxpr: Any, outer: str, backward: bool, steps: int) -> None:
        for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
            stack, transposed = name_stack(eqn, outer), backward or "transpose" in derivatives(eqn)
            if transposed:
                for call in trace.calls_at(stack):
                    runs[call] = min(runs.get(call, steps), steps)
            body = body_of(eqn)
            for inner in inner_jaxprs(eqn):
                visit(inner, stack, transposed, steps * (body.steps if body else 1))

    visit(trace.closed, "", backward=False, steps=1)
    return {call: steps for call, steps in runs.items() if not call.markers}


def _is_backward(eqn: Any) -> bool:
    return "transpose" in derivatives(eqn) or any(map(takes_gradient, inner_jaxprs(eqn)))
