"""Finds a cast to a narrow dtype that does harm, in a port whose widened arithmetic is right.

A cast is a fault if the port is otherwise wider and the reference does not round there, or if it
alone causes far more error than all other rounding, as rotary angles in bfloat16 do.
"""

import collections
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from paramtree._running.arrays import as_numbers, epsilon, is_narrow, narrowest, rounded
from paramtree._running.capture import working_dtype
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node, ancestors, stream
from paramtree._running.rounding import MARGIN
from paramtree._verify.causes.case import Cause
from paramtree._verify.findings import Finding
from paramtree._verify.output import Output

_MOST_LINES = 6


def harmful_cast(pairing: Pairing, outputs: Sequence[Output], error: float) -> Finding | None:
    """The cast to blame for a real call's `error`, if there is one."""
    nodes = ancestors(it.node for it in outputs if it.node)
    narrow = [it for it in nodes if is_rounded(it)]
    working, theirs = working_dtype(pairing.program), pairing.run.working
    own = [it for it in narrow if not _reference_rounds(pairing, it)]
    stray = [
        it for it in own if epsilon(it.dtype) > epsilon(working) and it.op == "convert_element_type"
    ]
    floor = max(error_with(pairing, outputs, ()) if stray else 0, pairing.tolerance)
    for casts in _by_line(stray).values():
        alone = error_with(pairing, outputs, casts)
        if alone > MARGIN * floor:
            text = (
                f"The port rounds to {casts[0].dtype.name} here, and is otherwise in {working}. "
                f"The reference does not round here."
            )
            return _finding(casts, text, alone)
    floor = max(
        epsilon(working) / 2, pairing.run.rounding if epsilon(theirs) >= epsilon(working) else 0
    )
    if error <= MARGIN * floor:
        return None
    error = error_with(pairing, outputs, narrow)
    lines, blamed = list(_by_line(narrow).values()), False
    # A table takes several lines to make, and each of them rounds it.
    tables = _tables(nodes)
    lines.sort(key=lambda it: it[0] not in tables)
    middle = sum(it[0] in tables for it in lines) or len(lines) // 2
    while error > MARGIN * floor and 0 < middle < len(lines):
        for half in (lines[:middle], lines[middle:]):
            exact = {node for line in half for node in line}
            rest = error_with(pairing, outputs, [it for it in narrow if it not in exact])
            if MARGIN * rest < error:
                lines, blamed, without = half, True, rest
                break
        else:
            break
        middle = len(lines) // 2
    if not blamed or (len(lines) > _MOST_LINES and lines[-1][0] not in tables):
        return None
    casts = sorted((node for line in lines for node in line), key=lambda it: it.index)
    how = f"makes the error {error:.1e}" if math.isfinite(error) else "overflows"
    text = f"Rounding to {casts[0].dtype.name} here {how}. All other rounding makes {without:.1e}."
    return _finding(casts, text, error)


def error_with(pairing: Pairing, outputs: Sequence[Output], narrow: Collection[Node]) -> float:
    """The largest error of the outputs, if only some nodes are rounded to their dtypes."""
    chosen = set(narrow)

    def alter(node: Node, array: Any) -> Any:
        return rounded(array, node.dtype) if node in chosen else array

    wanted = {it.node: it for it in outputs if it.node and not it.is_integer}
    arrays = stream(ancestors(wanted), alter=alter)
    return max(
        (wanted[node].error(as_numbers(x)) for node, x in arrays if node in wanted), default=0
    )


def narrow_dtypes(pairing: Pairing) -> list[str]:
    """The dtypes narrower than float32 that the port uses."""
    return list(
        {it.dtype.name for it in pairing.program.nodes if it.needed and is_narrow(it.dtype)}
    )


def usual_error(pairing: Pairing) -> float:
    """An error in the outputs that is too small to ask which rounding made it."""
    return MARGIN * epsilon(narrowest([*narrow_dtypes(pairing), pairing.run.precision])) / 2


def is_rounded(node: Node) -> bool:
    """Whether a node is narrow, and can have more digits when it is widened."""
    if not is_narrow(node.dtype):
        return False
    if node.op == "convert_element_type":
        source = node.inputs[0]
        return not (is_narrow(source.dtype) and epsilon(source.dtype) >= epsilon(node.dtype))
    return node.computes or node.op in ("iota", "constant")


def _reference_rounds(pairing: Pairing, node: Node) -> bool:
    dtypes = [pairing.run.working]
    source = node.inputs[0].origin if node.inputs else node
    if source in pairing.matches:
        dtypes.append(pairing.matches[source].value.cast_to or "float32")
    else:  # Any value that follows the same ones in the reference may be its counterpart.
        for anchor in pairing.anchors(pairing.segment(node)):
            index = pairing.matches[anchor].value.index
            later = [pairing.run.values[at] for at in pairing.index.children[index]]
            dtypes += [it.cast_to for it in later if it.cast_to and not pairing.node_with(it)]
    return max(map(epsilon, dtypes)) >= epsilon(node.dtype)


def _tables(nodes: Iterable[Node]) -> set[Node]:
    """The nodes that follow from positions and constants alone."""
    found = set()
    for node in nodes:
        is_data = node.is_float and (
            node.op == "input" or (node.weight is not None and len(node.shape) > 1)
        )
        if not is_data and all(source in found for source in node.inputs):
            found.add(node)
    return found


def _by_line(nodes: Iterable[Node]) -> Mapping[Any, list[Node]]:
    lines = collections.defaultdict(list)
    for node in nodes:
        lines[str(node.site)].append(node)
    return lines


def _finding(casts: Sequence[Node], text: str, error: float) -> Finding:
    first = next((it for it in casts if it.op == "convert_element_type" and it.size > 1), casts[0])
    cause = Cause(text, first, kind="cast", others=[it for it in casts if it.site != first.site])
    return Finding(first, cause._replace(is_exact=not cause.others), error=error)
