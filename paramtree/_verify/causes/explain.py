"""Tries each kind of cause on a fault. If none mends it, says only what is known."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from paramtree._core.names import quoted
from paramtree._verify.causes import constants, operations, rotary, weights, wiring
from paramtree._verify.causes.case import Case, Cause
from paramtree._verify.pairing import Pairing
from paramtree._verify.program import Node
from paramtree._verify.twins import Match


def explain(pairing: Pairing, node: Node, match: Match) -> Cause:
    """The cause of a node's differing from the value that it should have."""
    case = Case(pairing, node, match)
    # Where two changes would both do, the more particular comes first.
    kinds: list[Callable[[Case], Cause | None]] = [
        _other_inputs,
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
    return Cause(f"The inputs differ, in {quoted([name])}{detail}.", case.node)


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
        where = f" in {theirs[0]}" * bool(theirs[0])
        text = f"The reference draws random numbers{where}. If that is dropout, call its eval()."
        return Cause(text, case.last_computation)
    if case.pairing.run.training and any("batch_norm" in value.op for value in case.theirs):
        text = (
            "The reference is in training mode, and uses the batch's statistics. Call its eval()."
        )
        return Cause(text, case.last_computation)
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
    if not np.isfinite(case.array).all() and np.isfinite(case.expected).all():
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
