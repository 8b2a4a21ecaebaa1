"""Traces a JAX model's forward and backward passes, and collects the work of both."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import jax

from paramtree._models.arrays import specs
from paramtree._models.calls import Call
from paramtree._models.pure_model import PureModel, traced_leaves
from paramtree._models.tracing import Trace, trace_model
from paramtree._summary.jax.backward import differentiate, saved_bytes
from paramtree._summary.jax.equations import CallRuns, EquationCounter, Event
from paramtree._summary.jax.steps import is_training_step, takes_gradient
from paramtree._summary.pricing import Pricing
from paramtree._summary.work import ModelWork, ModuleCalls, OpWork, Work, first_sentence, owner

_STEP = (
    "This is a training step, which holds its own backward pass. That pass, its recomputation and "
    "the update after it are counted apart from the forward pass, and nothing is differentiated "
    "again. With backward=False, they are all counted as one pass."
)
_INNER_GRADIENT = (
    "The function takes a gradient itself, and that backward pass counts as forward work"
)
_KERNELS = (
    "Pallas kernels do {:,} MACs more in the backward pass than twice their forward pass, as flash "
    "attention does. Those count as recomputed."
)


def count_passes(
    model: PureModel, pricing: Pricing, trained: Collection[int], *, backward: bool, may_step: bool
) -> tuple[ModelWork, set[int]]:
    """Counts the forward pass, and the backward one if asked and possible.

    `trained` are the positions of the arrays that get a gradient, among those of `model.params`.
    If `may_step` and the model is a training step, also returns the positions of the arrays that
    it reads in neither pass.
    """
    notes = []
    trace = trace_model(model, pricing.of_module, must_follow=bool(pricing.module_rules))
    if trace.failure is not None:
        notes.append(
            "All work is charged to the top level, as following the modules failed: "
            + first_sentence(trace.failure)
        )
    params = len(traced_leaves(model.params))
    weights = params + len(traced_leaves(model.state))
    is_step = backward and may_step and is_training_step(trace.closed.jaxpr, trained, weights)
    counter = EquationCounter(trace, pricing, is_step=is_step)
    events = counter.count(trace.closed, backward=False)
    modules = _module_calls(model, trace, events)
    work = ModelWork(modules | {path: ModuleCalls("") for path in counter.scopes}, [], notes)
    work.closes_over_matrices = any(
        x.ndim > 1 and "float" in x.dtype.name for x in trace.closed.consts
    )
    if is_step:
        work.has_backward = work.is_step = True
        notes.append(_STEP)
    elif backward:
        try:
            pullback = differentiate(trace.closed, trained=trained, weights=weights)
        except Exception as error:  # JAX raises many kinds for what it cannot differentiate.
            notes.append(
                f"The backward pass is not counted, as JAX refused it: {first_sentence(error)}"
            )
        else:
            events += counter.count(pullback.closed, backward=True)
            work.has_backward = True
            work.saved = saved_bytes(pullback, counter.readers)
    if not is_step and takes_gradient(trace.closed):
        again = ", which is differentiated again" if work.has_backward else ""
        notes.append(f"{_INNER_GRADIENT}{again}.")
    ops = [op for op in events if isinstance(op, OpWork)]
    work.ops = [op for op in ops if work.has_backward or op.phase == "forward"]
    moved = list(_recomputed_in_kernels(work.ops))
    if moved:
        work.ops += moved
        notes.append(_KERNELS.format(sum(max(op.work.macs, 0) for op in moved if op.work)))
    work.notes, work.guessed_trips = [*counter.notes, *notes], counter.guessed_trips
    unread = set(range(params)) - counter.readers.keys()
    return work, unread if is_step and len(unread) < params else set()


def _recomputed_in_kernels(ops: Sequence[OpWork]) -> Iterator[OpWork]:
    """Yields corrections that move what Pallas kernels recompute out of the backward pass.

    Nothing marks that work. But the gradients of a matrix product are two products of its size, so
    it is what a module's backward kernels do beyond twice its forward kernels.
    """
    macs = {"forward": Counter[str](), "backward": Counter[str]()}
    for op in ops:
        if op.kernel is not None and op.work and op.phase in macs:
            macs[op.phase][op.kernel] += op.work.macs
    needed: Counter[str] = Counter()
    for path, count in macs["forward"].items():  # A forward kernel may have a scope of its own.
        needed[owner(path, {"", *macs["backward"]})] += 2 * count
    for path, count in macs["backward"].items():
        if 0 < needed[path] < count:
            again = Work.of_macs(count - needed[path])
            yield OpWork(path, "backward", "dot_general", 0, again.times(-1))
            yield OpWork(path, "recomputed", "dot_general", 0, again)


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
        if not call.path or not (call.markers or call in steps):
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
