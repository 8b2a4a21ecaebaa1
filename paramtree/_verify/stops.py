"""Finds a gradient that only one side stops, which leaves no operation in the backward pass."""

from collections.abc import Collection

from paramtree._running.pairing import Pairing
from paramtree._running.program import Node, ancestors
from paramtree._verify.causes.case import Cause
from paramtree._verify.findings import Finding


def stopped_on_one_side(
    pairing: Pairing, wrong: Collection[Node], error: float | None
) -> list[Finding]:
    """Compares where the two stop gradients, in a forward pass whose gradients differ.

    `wrong` are the weights and inputs whose gradients differ, if that is known.
    """
    stops = [it for it in pairing.program.nodes if it.op == "stop_gradient" and _is_users(it)]
    matched = [it.origin for it in stops if it.origin in pairing.matches]
    stopped = {pairing.matches[it].value.index for it in matched}
    theirs = {it.index: it for it in pairing.run.values if it.stopped_at}
    if any(it.phase == "backward" for it in pairing.program.nodes):  # A step logs its loss so.
        theirs = {index: it for index, it in theirs.items() if it.size > 1}
    found = []
    for node in stops:
        match = pairing.matches.get(node.origin)
        is_stray = match.value.index not in theirs if match else not theirs.keys() - stopped
        if is_stray and _feeds(node, wrong):
            text = "The port stops the gradient here, and the reference does not."
            cause = Cause(text, node, kind="stop", is_exact=True, phase="backward")
            value = match.value if match else None
            line = value.line if value else None
            found.append(Finding(node, cause, (), value, error, reference_line=line))
    has_unmatched = any(it.origin not in pairing.matches and it.live for it in stops)
    for index, value in theirs.items():
        holder = pairing.node_with(value)
        if holder and index not in stopped and not has_unmatched and _feeds(holder, wrong):
            text = "The reference stops the gradient of this value, and the port does not."
            users = [it for it in holder.users if it.phase == "forward"]
            cause = Cause(text, holder, kind="no stop", others=users, phase="backward")
            found.append(Finding(holder, cause, (), value, error, reference_line=value.stopped_at))
    return found


def _is_users(stop: Node) -> bool:
    """Whether a stop may matter. That of the maximum which a softmax subtracts does not."""
    value = stop.origin  # A maximum with an initial value ends in a `max`, but so does a ReLU.
    parts = value.inputs if value.op == "max" else [value]
    is_maximum = any(it.origin.op == "reduce_max" for it in parts)
    return stop.needed and stop.is_float and not stop.place.function and not is_maximum


def _feeds(node: Node, wrong: Collection[Node]) -> bool:
    """Whether a wrong gradient passes through a node."""
    if not wrong:
        return node.live
    # The backward pass has nodes of its own for the weights.
    keys = {(it.op, it.weight, it.shape) for it in wrong}
    return any((it.op, it.weight, it.shape) in keys for it in ancestors([node]))
