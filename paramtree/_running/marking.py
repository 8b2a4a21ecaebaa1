"""Works out what the nodes of a program are for: their phase, and which are worth comparing."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paramtree._models.lines import Place
from paramtree._running.arrays import LARGE, as_numbers
from paramtree._running.program import Change, Node, ancestors

_LARGEST_TABLE = 1 << 20
_KEEP_SHAPE = ("add", "sub", "mul", "convert_element_type", "select_n", "stop_gradient")


def mark_phases(nodes: Sequence[Node], results: Mapping[str, Node]) -> None:
    """Marks an optimizer's nodes as `update`, and those that only make a layer's state as `state`.

    An update follows from gradients, on a line that no forward pass has run.
    """
    forward_calls = set()
    for node in nodes:
        if node.phase == "backward":
            continue
        is_optimizer = node.place.library.startswith("optax.") and not _is_loss(node)
        after_gradients = any(source.phase != "forward" for source in node.inputs)
        if is_optimizer or (after_gradients and node.place.call not in forward_calls):
            node.phase = "update"
        elif node.inputs:
            forward_calls.add(node.place.call)
    state = [node for name, node in results.items() if name.startswith("state/") or _is_state(node)]
    others = ancestors(node for node in results.values() if node not in state)
    for node in set(ancestors(state)).difference(others):
        if node.phase == "forward" and node.inputs:
            node.phase = "state"


def _is_loss(node: Node) -> bool:
    frames = node.eqn.source_info.traceback.raw_frames()[0] if node.eqn else ()
    return any("losses" in code.co_filename for code in frames)


def _is_state(node: Node) -> bool:
    """Whether an output is a weight that a framework's layer has updated, as BatchNorm does."""
    chain = _chain(node)
    return bool(chain and node.place.library and chain[0].weight is not None and node.live)


def mark_tables(nodes: Sequence[Node]) -> None:
    """Marks the nodes that no float input and no layer goes into, such as positions and masks."""
    for node in nodes:
        node.is_table = _is_table(node)


def _is_table(node: Node) -> bool:
    if node.op == "input":
        return not node.is_float
    if not all(source.is_table for source in node.inputs):
        return False
    is_layer = node.live and (node.is_product or node.op == "gather")
    return not (is_layer and any(source.origin.weight for source in node.inputs))


def mark_comparable(nodes: Sequence[Node]) -> None:
    """Marks the products, and the result of each expression of the user's or of a framework's."""
    for node in nodes:
        node.comparable |= node.edge or node.is_product or not node.users
        for source in node.inputs:
            is_last = source.place.call != node.place.call or source.step != node.step
            # A framework's norm is one step: no mistake of the user's is between its parts.
            if node.place.library.endswith("Norm") and source.place[::2] == node.place[::2]:
                is_last = source.module != node.module
            if is_last or node.op == "return":
                source.origin.comparable = True
    for node in nodes:
        has_values = node.has_numbers and node.dtype.kind != "c"
        has_values &= is_worth_keeping(node.size, node.phase, live=node.live)
        is_given = node.weight is not None or node.op == "constant"
        node.comparable &= has_values and not (is_given or node.rearranges or node.op == "change")
        node.comparable |= node.op == "input" and has_values


def is_worth_keeping(size: int, phase: str, *, live: bool) -> bool:
    """Whether to compare an array. Large ones that are only made of weights are not."""
    if phase == "update":  # An optimizer treats all weights alike, so the small ones are enough.
        return size <= LARGE
    return live or size <= _LARGEST_TABLE


def find_changes(
    results: Mapping[str, Node], replaced: Mapping[str, Node]
) -> tuple[dict[str, Change], list[Node]]:
    """Finds the results that are new versions of a weight, and makes nodes for their changes.

    The change is the sum of the updates where it can be, so that the weight's own rounding does
    not hide a small one. Each new node has the index of the node that it should follow.
    `replaced` has the leaf that a result takes the place of, where that is known.
    """
    changes, added = {}, list[Node]()
    chains = _weight_chains(results)
    for name, result in results.items():
        chain, old = chains.get(name), replaced.get(name)
        start = chain[0] if chain else result.origin
        # A target network is made of other weights, and not of the ones that it replaces.
        is_copy = start.op in ("weight", "input") and start is not old
        if old and is_copy and old.is_float and old.shape == result.shape:
            added.append(
                _beside(result if chain else _copy(result, old), [result, old], np.subtract)
            )
            changes[name] = Change(old, added[-1], exact=False)
            continue
        if not chain:
            continue
        links = [it for it in chain[1:] if it.op not in ("convert_element_type", "stop_gradient")]
        exact = bool(links) and all(_term(it, chain) is not None for it in links)
        totals: list[Node] = []
        if exact:
            for link in links:
                add = functools.partial(_total, 1 if link.op == "add" else -1)
                totals.append(_beside(link, [_term(link, chain), *totals[-1:]], add))
        else:
            totals.append(_beside(result, [result, chain[0]], np.subtract))
        added += totals
        changes[name] = Change(chain[0], totals[-1], exact, totals[:-1])
    return changes, added


def _weight_chains(results: Mapping[str, Node]) -> dict[str, list[Node]]:
    """The chain of each result that is a version of a weight."""
    chains = {name: _chain(it) for name, it in results.items() if it.phase in ("update", "state")}
    chains = {name: chain for name, chain in chains.items() if chain and _is_weight(chain)}
    # Weight decay leads from a weight to its momentum too, which then goes into its update.
    in_updates = {(chain[0], it) for chain in chains.values() for it in _in_updates(chain)}
    return {
        name: chain
        for name, chain in chains.items()
        if all(it.op != "mul" for it in chain) or (chain[0], chain[-1].origin) not in in_updates
    }


def _in_updates(chain: Sequence[Node]) -> list[Node]:
    """An optimizer's nodes of a weight's shape that go into what a chain adds to the weight."""
    terms = filter(None, (_term(link, chain) for link in chain[1:]))
    return ancestors(terms, lambda it: it.phase != "update" or it.shape != chain[0].shape)


def _copy(source: Node, old: Node) -> Node:
    """Stands for putting a weight or an input in a leaf's place, which is no operation."""
    index, module = max(source.index, old.index), (old.weight or "").rpartition("/")[0]
    return dataclasses.replace(
        source, index=index, module=module, place=Place(call="copy"), phase="state", weight=None
    )


def _total(sign: int, term: Any, earlier: Any = 0) -> Any:
    return earlier + term if sign > 0 else earlier - term


def _beside(node: Node, inputs: Sequence[Any], function: Any) -> Node:
    def compute(*arrays: Any) -> Any:
        return np.broadcast_to(function(*map(as_numbers, arrays)), shape)

    shape = node.shape
    return dataclasses.replace(
        node, op="change", inputs=tuple(inputs), compute=compute, eqn=None, edge=False, _users=[]
    )


def _term(link: Node, chain: Sequence[Node]) -> Node | None:
    """What a node of a chain adds to the weight or takes from it. None if it does more."""
    if link.op in ("add", "sub") and link.inputs[0] in chain:
        return link.inputs[1]
    return link.inputs[0] if link.op == "add" else None


def _chain(result: Node) -> list[Node]:
    """The shortest way from a weight or an input to a result by sums and factors, or none."""
    later: dict[Node, Node] = {}
    pending = [result]
    for node in pending:
        if node.op in ("weight", "input") and node is not result:
            chain = [node]
            while chain[-1] is not result:
                chain.append(later[chain[-1]])
            return chain
        if node.op not in _KEEP_SHAPE or node.phase == "backward":
            continue
        sources = [it for it in node.inputs if it.shape == result.shape and it.is_float]
        if node.place.library == "optax.apply_updates":
            sources = sources[:1]  # The other operand, the update, holds the weight for its decay.
        for source in sources:
            if source not in later:
                later[source] = node
                pending.append(source)
    return []


def _is_weight(chain: Sequence[Node]) -> bool:
    """Whether a chain changes a weight of the model, and not one of an optimizer's moments."""
    if any(node.phase == "state" or node.place.library == "optax.apply_updates" for node in chain):
        return True
    return any(user.phase == "forward" for user in chain[0].users)
