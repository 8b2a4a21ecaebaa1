"""Tries each kind of cause on a fault. If none mends it, says only what is known."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from paramtree._core.leaves.layouts import layouts_between
from paramtree._core.names.names import quoted
from paramtree._running.matching import Match
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node
from paramtree._verify.causes import constants, operations, rotary, weights, wiring
from paramtree._verify.causes.case import Case, Cause
from paramtree._verify.report import module_name


def explain(pairing: Pairing, node: Node, match: Match) -> Cause:
    """The cause of a node's differing from the value that it should have."""
    case = Case(pairing, node, match)
    # Where two changes would both do, the more particular comes first.
    kinds: list[Callable[[Case], Cause | None]] = [
        _other_inputs,
        _transposed_input,
        _training,
        operations.activation,
        constants.epsilon,
        operations.padding,
        weights.wrong_weights,
        operations.causal_mask,
        rotary.rotary_order,
        wiring.crossed,
        constants.other_constant,
        weights.scaled_weight,
        constants.scale_or_shift,
        wiring.missing_step,
        wiring.extra_step,
        wiring.axis_order,
    ]
    for kind in kinds:
        with contextlib.suppress(TypeError, ValueError):  # A change that does not fit the shapes.
            if cause := kind(case):
                return cause
    return _unexplained(case)


def _other_inputs(case: Case) -> Cause | None:
    if case.node.op != "input":
        return None
    name = next(name for name, node in case.pairing.program.inputs.items() if node is case.node)
    how = constants.affine_change(case.array, case.expected, case.pairing.tolerance)
    detail = f": the reference's is the port's {how}" if how else ""
    return Cause(f"The inputs differ, in {_input_name(name)}{detail}.", case.node)


def _transposed_input(case: Case) -> Cause | None:
    """An input that has the reference's elements, but with axes of the same length swapped."""
    for name, node in case.pairing.program.inputs.items():
        if node in case.anchors:
            value, own = case.pairing.twins[node][:2]
            for layout in layouts_between(value.array.shape, node.shape)[0][:2]:
                if layout != own and case.mended_by({node: layout.apply(value.array)}):
                    text = f"The inputs differ, in {_input_name(name)}: axes are in another order."
                    return Cause(text, case.first_user(node))
    return None


def _input_name(name: str) -> str:
    return f"argument {name}" if name.isdigit() else quoted([name])


def _training(case: Case) -> Cause | None:
    drawn: set[Node] = set()
    for node in case.stretch:
        if node.op == "random_bits" or not drawn.isdisjoint(node.inputs):
            drawn.add(node)
    met = [n for n in case.stretch if n in drawn and n.is_float and n.live]
    if met:
        text = "The port draws random numbers here. If that is dropout, make it deterministic."
        return Cause(text, met[0])
    if theirs := [value.module for value in case.theirs if value.random]:
        where = f" in {module_name(theirs[0])}" * bool(theirs[0])
        text = f"The reference draws random numbers{where}. If that is dropout, call its eval()."
        return Cause(text, case.last_computation, kind="random reference")
    if case.pairing.run.training and any("batch_norm" in value.op for value in case.theirs):
        text = (
            "The reference is in training mode, and uses the batch's statistics. Call its eval()."
        )
        return Cause(text, case.last_computation)
    sums = [it for it in case.stretch if it.live and it.op == "reduce_sum" and len(it.shape) == 1]
    over_batch = [it for it in sums if 0 in it.eqn.params["axes"]]
    # The reference has two weights more, its stored mean and variance.
    if len(over_batch) == 2 and len(case.parameters) >= len(case.weights) + 2:
        text = (
            "The port uses the batch's statistics, and the reference stored ones. If that is "
            "BatchNorm, set use_running_average=True."
        )
        return Cause(text, over_batch[0])
    return None


def _unexplained(case: Case) -> Cause:
    unknown = [
        weight
        for weight in case.weights
        if weight.weight and not case.pairing.parameters_in(weight)
    ]
    held = {it for weight in case.weights for it in case.pairing.parameters_in(weight)}
    # A table that the port computes, the reference may keep as a buffer.
    direct = {name for it in case.theirs if it.live == case.node.live for name in it.parameters}
    unused = [it.name for it in case.parameters if it not in held and it.name in direct]
    node = case.first_user(unknown[0]) if unknown and unused else case.last_computation
    return Cause(None, node, facts=list(_facts(case, unknown, unused)))


def _facts(case: Case, unknown: list[Node], unused: list[str]) -> Iterator[str]:
    if np.isnan(case.expected).any():
        yield "The reference has NaN here, which nothing agrees with."
    elif not np.isfinite(case.array).all() and np.isfinite(case.expected).all():
        yield "The port has NaN or infinity here, and the reference does not."
    inputs = case.pairing.run.inputs
    if ignored := [
        name for name, at in inputs.items() if case.pairing.run.values[at] in case.theirs
    ]:
        yield f"The reference uses its input {quoted(ignored)} here, and the port does not."
    if unknown:
        names = quoted([weight.weight or "" for weight in unknown])
        yield f"No whole weight of the reference has the values of {names}."
    if unused:
        yield f"The reference uses {quoted(unused)} here, and the port does not."
    if not (ignored or unknown or unused):
        ops = list(
            dict.fromkeys(
                value.op for value in case.theirs if value.op not in ("input", "output", "table")
            )
        )[-6:]
        same = "inputs and weights" if case.weights else "inputs"
        yield f"Its {same} agree." + f" The reference goes on with {', '.join(ops)}." * bool(ops)
