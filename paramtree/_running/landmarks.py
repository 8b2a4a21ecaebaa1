"""Chooses the nodes to compare: those that another implementation is likely to compute too.

The rest, such as the terms inside a norm, would cost time and memory, and could match by chance.
"""

from collections.abc import Sequence

from paramtree._running.program import PRODUCTS, REARRANGING, Node


def mark_landmarks(nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
    """Marks the results of the user's expressions, and what goes into and out of products."""
    for node in nodes:
        if node.op in REARRANGING:
            continue
        product = node.op in PRODUCTS and not _gets_bias(node)
        node.landmark = node.edge or (node.live and (product or _is_gate(node)))
        for source in (source.origin for source in node.inputs):
            apart = (source.module, source.site, source.step) != (node.module, node.site, node.step)
            source.landmark |= source.live and (apart or node.op in PRODUCTS)
    for node in outputs:
        node.origin.landmark = True
    for node in nodes:
        node.landmark = node.op == "input" or (
            node.landmark and node.is_float and bool(node.inputs) and node.weight is None
        )


def _gets_bias(node: Node) -> bool:
    """Whether a product is only the first half of a layer."""
    user = node.users[0] if len(node.users) == 1 else node
    biases = [source for source in user.inputs if source.origin.weight is not None]
    return user.op == "add" and user.site == node.site and bool(biases)


def _is_gate(node: Node) -> bool:
    """Whether a node is a whole activation in a recurrent cell, and not part of SiLU or GELU."""
    source = node.inputs[0] if node.op in ("logistic", "tanh") else None
    return source is not None and source.op != "mul" and len(source.users) == 1
