"""Traces a JAX program forward and backward, and writes its ledger."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from paramtree._core.errors import ParamtreeError
from paramtree._models.calls import Call, Recorder
from paramtree._models.pure_model import Program, is_traced, trace
from paramtree._summary.jax import backward as backward_pass
from paramtree._summary.jax.equations import Entry, Visit, Walker, receipts
from paramtree._summary.pricing import Pricing
from paramtree._summary.work import Charge, Ledger, Usage, first_line, specs


class _Forward(NamedTuple):
    closed: Any
    calls: Sequence[Call]
    receipts: Counter[int]
    notes: Sequence[str] = ()


def count(program: Program, pricing: Pricing, *, backward: bool) -> Ledger:
    forward = _forward(program, pricing)
    walker = Walker(forward.calls, forward.receipts, pricing)
    entries = walker.walk(forward.closed, backward=False)
    modules = _usage(program, forward, entries)
    modules |= {path: Usage("") for path in walker.scopes}
    saved, notes = None, [*program.notes, *forward.notes]
    if backward:
        params, state = (_count_arrays(tree) for tree in (program.params, program.state))
        try:
            pullback = backward_pass.differentiate(
                forward.closed, params=params, weights=params + state
            )
        except Exception as error:  # JAX raises many kinds for what it cannot differentiate.
            notes.append(
                f"The backward pass is not counted, as JAX refused it: {first_line(error)}"
            )
        else:
            entries += walker.walk(pullback.closed, backward=True)
            saved = backward_pass.saved_bytes(pullback, walker.readers)
    charges = [
        entry
        for entry in entries
        if isinstance(entry, Charge) and (saved is not None or entry.phase == "forward")
    ]
    return Ledger(modules, charges, [*walker.notes, *notes], walker.guessed, saved)


def _forward(program: Program, pricing: Pricing) -> _Forward:
    try:
        forward = _record(program, Recorder(pricing))
        if max(forward.receipts.values(), default=0) > 1:
            # Sibling modules shared a jitted trace, and its marks all name the first of them.
            forward = _record(program, Recorder(pricing, isolate=True))
    except ParamtreeError:
        raise
    except Exception as error:
        if not program.types or pricing.module_rules:
            raise
        # Marked modules have classes of their own, which code that compares modules can notice.
        failure = first_line(error)
    else:
        return forward
    note = f"All work is charged to the top level, as following the modules failed: {failure}"
    return _Forward(_trace(program, None), (), Counter(), [note])


def _record(program: Program, recorder: Recorder) -> _Forward:
    with recorder.recording():
        closed = _trace(program, recorder)
    return _Forward(closed, tuple(recorder.calls), receipts(closed.jaxpr))


def _trace(program: Program, recorder: Recorder | None) -> Any:
    apply = functools.partial(program.apply, recorder)
    return trace(apply, program.params, program.state, program.inputs)[0]


def _usage(program: Program, forward: _Forward, entries: Sequence[Entry]) -> dict[str, Usage]:
    steps: Counter[int] = Counter()
    for entry in entries:
        if isinstance(entry, Visit):
            steps[entry.call] += entry.steps
    inputs, outputs = specs(jax.tree.leaves(program.inputs)), specs(forward.closed.out_avals)
    modules = {"": Usage(program.name, 1, inputs, outputs)}
    for number, call in enumerate(forward.calls):
        if not call.path or number not in forward.receipts:
            continue
        usage = modules.setdefault(call.path, Usage(call.type))
        # Methods such as `setup` and `initialize_carry` take no data, and are not calls to a user.
        if call.method == "__call__" or any(array.shape for array in call.inputs):
            if not usage.calls:
                usage.inputs, usage.outputs = call.inputs, call.outputs
            usage.calls += steps[number]
    return modules | {
        path: Usage(name) for path, name in program.types.items() if path not in modules
    }


def _count_arrays(tree: Any) -> int:
    return sum(map(is_traced, jax.tree.leaves(tree)))
