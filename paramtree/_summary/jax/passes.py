"""Traces a JAX model's forward and backward passes, and collects the work of both."""

from collections import Counter
from collections.abc import Sequence

import jax

from paramtree._models.arrays import specs
from paramtree._models.calls import Call
from paramtree._models.pure_model import PureModel, traced_leaves
from paramtree._models.tracing import Trace, trace_model
from paramtree._summary.jax.backward import differentiate, saved_bytes
from paramtree._summary.jax.equations import CallRuns, EquationCounter, Event
from paramtree._summary.notes import first_sentence
from paramtree._summary.pricing import Pricing
from paramtree._summary.work import ModelWork, ModuleCalls, OpWork


def count_passes(
    model: PureModel, pricing: Pricing, notes: list[str], *, backward: bool
) -> ModelWork:
    """Counts the forward pass, and the backward one if asked and possible. Adds to `notes`."""
    trace = trace_model(model, pricing.of_module, must_follow=bool(pricing.module_rules))
    if trace.failure is not None:
        notes.append(
            "All work is charged to the top level, as following the modules failed: "
            + first_sentence(trace.failure)
        )
    counter = EquationCounter(trace, pricing)
    events = counter.count(trace.closed, backward=False)
    modules = _module_calls(model, trace, events)
    modules |= {path: ModuleCalls("") for path in counter.scopes}
    saved = None
    if backward:
        params, state = len(traced_leaves(model.params)), len(traced_leaves(model.state))
        try:
            pullback = differentiate(trace.closed, params=params, weights=params + state)
        except Exception as error:  # JAX raises many kinds for what it cannot differentiate.
            notes.append(
                f"The backward pass is not counted, as JAX refused it: {first_sentence(error)}"
            )
        else:
            events += counter.count(pullback.closed, backward=True)
            saved = saved_bytes(pullback, counter.readers)
    ops = [
        op
        for op in events
        if isinstance(op, OpWork) and (saved is not None or op.phase == "forward")
    ]
    return ModelWork(modules, ops, [*counter.notes, *notes], counter.guessed_trips, saved)


def _module_calls(
    model: PureModel, trace: Trace, events: Sequence[Event]
) -> dict[str, ModuleCalls]:
    """How often each module runs: first those that are called, then those that never are."""
    steps: Counter[Call] = Counter()
    for event in events:
        if isinstance(event, CallRuns):
            steps[event.call] += event.steps
    inputs, outputs = specs(jax.tree.leaves(model.inputs)), specs(trace.closed.out_avals)
    modules = {"": ModuleCalls(model.name, 1, inputs, outputs)}
    for call in trace.calls:
        if not call.path or not call.markers:
            continue
        module = modules.setdefault(call.path, ModuleCalls(call.type))
        # Methods such as `setup` and `initialize_carry` take no data, and are not calls to a user.
        if call.method == "__call__" or any(array.shape for array in call.inputs):
            if not module.calls:
                module.inputs, module.outputs = call.inputs, call.outputs
            module.calls += steps[call]
    for path, name in model.types.items():
        modules.setdefault(path, ModuleCalls(name))
    return modules
