"""Tries each kind of cause on a fault. If none mends it, says only what is known."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from paramtree._core.leaves.layouts import layouts_between
from paramtree._core.names.names import quoted
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node
from paramtree._running.run import Value
from paramtree._verify.causes import constants, operations, rotary, stepwise, weights, wiring
from paramtree._verify.causes.case import Case, Cause
from paramtree._verify.difference import Difference
from paramtree._verify.report import module_name


def explain(case: Case, difference: Difference) -> Cause:
    """The cause of a node's differing from the value that it should have."""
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
        stepwise.other_position,
        stepwise.old_cache,
        wiring.other_operand,
        operations.operator,
        constants.other_constant,
        wiring.extra_step,
        wiring.axis_order,
        wiring.repetition,
        weights.scaled_weight,
        constants.scale_or_shift,
    ]
    if case.node.phase in ("update", "state"):
        kinds = [_untrained, constants.epsilon, constants.other_constant, constants.other_change]
    elif case.node.phase == "backward" or case.array.dtype.kind == "c":
        kinds = [constants.scale_or_shift] if case.node.is_float else []
    for kind in kinds:
        cause = kind(case)
        if cause:
            return cause
    return _unexplained(case, difference)


def in_the_weights(case: Case) -> Cause | None:
    """A cause that loading the weights otherwise can mend."""
    return weights.wrong_weights(case) or rotary.rotary_order(case) or wiring.crossed(case)


def conventions(
    pairing: Pairing, segment: Sequence[Node], theirs: Sequence[Value]
) -> Iterator[str]:
    """What the libraries on the two sides are known to do differently, where both are in use."""
    names = {step.name for value in theirs for step in value.steps}
    if segment[-1].phase == "update":
        yield from (f"The reference has {settings}." for settings in pairing.run.settings[:2])
    if segment[-1].phase == "state" and "native_batch_norm" in names:
        yield (
            "PyTorch's momentum m is 1 - m in Flax. It also stores the unbiased variance, which is "
            "n / (n - 1) times the one that Flax stores."
        )
    resizes = [it for it in segment if it.place.function == "resize"]
    if resizes and "upsample_bicubic2d" in names:
        yield "PyTorch's cubic kernel has the coefficient -0.75, and jax.image.resize's -0.5."
    is_plain = any(name.startswith("upsample") and not name.endswith("aa") for name in names)
    shrinks = resizes and any(it.size > resizes[-1].size for it in (*resizes, *resizes[-1].inputs))
    if is_plain and shrinks:
        yield "jax.image.resize antialiases unless antialias=False. The reference does not."


def _untrained(case: Case) -> Cause | None:
    if case.match.value.op != "zeros" or case.node.op != "change":
        return None
    changes = case.pairing.program.changes.values()
    name = next(it.before.weight for it in changes if case.node in (it.node, *it.earlier))
    text = f"The port changes {quoted([name]) if name else 'a weight'}, and the reference does not."
    return Cause(text, case.last_computation, kind="untrained")


def _other_inputs(case: Case) -> Cause | None:
    if case.node.op != "input":
        return None
    name = next(name for name, node in case.pairing.program.inputs.items() if node is case.node)
    how = constants.affine_change(case.array, case.expected, case.pairing.tolerance)
    detail = f": the reference's is the port's {how}" if how else ""
    return Cause(f"The inputs differ, in {_input_name(name)}{detail}.", case.node, is_exact=True)


def _transposed_input(case: Case) -> Cause | None:
    """An input that has the reference's elements, but with axes of the same length swapped."""
    for name, node in case.pairing.program.inputs.items():
        if node not in case.anchors or not case.pairing.matches[node].layout.moves:
            continue
        value, own = case.pairing.matches[node][:2]
        for layout in layouts_between(value.shape, node.shape)[0][:2]:
            if layout != own and case.mended_by({node: layout.apply(value.array)}):
                text = f"The inputs differ, in {_input_name(name)}: axes are in another order."
                return Cause(text, case.first_user(node), is_exact=True)
    return None


def _input_name(name: str) -> str:
    return f"argument {name}" if name.isdigit() else quoted([name])


def _training(case: Case) -> Cause | None:
    drawn: set[Node] = set()
    for node in case.segment:
        if node.op == "random_bits" or not drawn.isdisjoint(node.inputs):
            drawn.add(node)
    met = [it for it in case.segment if it in drawn and it.is_float and it.live]
    if met:
        text = "The port draws random numbers here. If that is dropout, make it deterministic."
        return Cause(text, met[0], kind="random", is_exact=True)
    theirs = [value.module for value in case.theirs if value.random]
    if theirs:
        where = f" in {module_name(theirs[0])}" if theirs[0] else ""
        text = f"The reference draws random numbers{where}. If that is dropout, call its eval()."
        return Cause(text, case.last_computation, kind="random reference", is_exact=True)
    sums = [it for it in case.segment if it.live and it.op == "reduce_sum" and len(it.shape) == 1]
    over_batch = [it for it in sums if 0 in it.eqn.params["axes"]]
    has_norm = any("batch_norm" in value.op for value in case.theirs)
    if case.pairing.run.training and has_norm and not over_batch and _uses_stored(case):
        text = "The reference is in training mode, and uses the batch's statistics."
        text += " Call its eval()."
        return Cause(text, case.last_computation, kind="training", is_exact=True)
    # The reference has two weights more, its stored mean and variance.
    is_stored = not case.pairing.run.training and len(case.parameters) >= len(case.weights) + 2
    if len(over_batch) == 2 and is_stored:
        text = (
            "The port uses the batch's statistics, and the reference stored ones. If that is "
            "BatchNorm, set use_running_average=True."
        )
        return Cause(text, over_batch[0], kind="batch", is_exact=True)
    return None


def _uses_stored(case: Case) -> bool:
    """Whether no matched mean over the batch goes into the port's segment, either."""
    return not any(it.is_float and it.live and it.size < case.node.size for it in case.anchors)


def _unexplained(case: Case, difference: Difference) -> Cause:
    like = case.pairing.parameters.like
    unknown = [weight for weight in case.weights if weight.weight and not like(weight)]
    held = {it for weight in case.weights for it in like(weight)}
    # A table that the port computes, the reference may keep as a buffer.
    direct = {name for it in case.theirs if it.live == case.node.live for name in it.parameters}
    unused = [it.name for it in case.parameters if it not in held and it.name in direct]
    if case.node.phase != "forward" or (unknown and not case.parameters):
        unknown, unused = [], []
    node = difference.first_other_shape or case.last_computation
    if unknown and unused:
        node = case.first_user(unknown[0])
    return Cause(None, node, facts=[*_facts(case, unknown, unused), *difference.facts])


def _facts(case: Case, unknown: list[Node], unused: list[str]) -> Iterator[str]:
    if np.isnan(case.expected).any():
        yield "The reference has NaN here, which nothing agrees with."
    elif not np.isfinite(case.array).all() and np.isfinite(case.expected).all():
        yield "The port has NaN or infinity here, and the reference does not."
    if case.match.value.op == "zeros":
        yield "The reference does not train this weight."
    if unknown:
        names = quoted([weight.weight or "" for weight in unknown])
        yield f"No whole weight of the reference has the values of {names}."
    # A port that has fused or folded them would use them all the same.
    if unused and all(map(case.pairing.parameters.like, case.weights)):
        yield f"The reference uses {quoted(unused)} here, and the port does not."
    elif unused:
        yield f"The reference uses {quoted(unused)} here, which no whole weight of the port equals."
