"""Judges the rounding of a narrow port whose widened arithmetic is right.

A cast is a fault if the port is otherwise wider and the reference does not round there, or if it
alone causes far more error than all other rounding, as rotary angles in bfloat16 do. Both are seen
by evaluating the port with only some of its nodes rounded.
"""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any

from paramtree._running.arrays import epsilon, is_narrow, narrowest, rounded
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node, ancestors
from paramtree._running.rounding import LARGEST, MARGIN
from paramtree._verify.causes.case import Cause
from paramtree._verify.findings import Finding
from paramtree._verify.output import Output, evaluated

_MOST_LINES = 3
"""More lines than this are no one cast, unless they make a table."""


def narrow_dtypes(pairing: Pairing) -> list[str]:
    """The dtypes narrower than float32 that the port uses."""
    dtypes = {it.dtype for it in pairing.program.nodes if it.needed and (it.live or it.size > 1)}
    return [dtype.name for dtype in dtypes if is_narrow(dtype)]


def is_rounding(pairing: Pairing, outputs: Sequence[Output], error: float) -> bool:
    """Whether a real call's error is about that of an evaluation which rounds as the port does."""
    if error <= MARGIN * epsilon(narrowest([*narrow_dtypes(pairing), pairing.run.precision])) / 2:
        return True
    expected = _error_with(outputs, filter(_is_rounded, pairing.program.nodes))
    return error <= min(MARGIN * expected, 2 * LARGEST)


def harmful_casts(pairing: Pairing, outputs: Sequence[Output], error: float) -> list[Finding]:
    """The casts to blame for a real call's `error`."""
    nodes = ancestors(it.node for it in outputs if it.node)
    narrow, working = [it for it in nodes if _is_rounded(it)], pairing.program.working_dtype()
    casts = [it for it in narrow if it.op == "convert_element_type"]
    stray = [it for it in casts if epsilon(it.dtype) > epsilon(working)]
    stray = [it for it in stray if not _reference_rounds(pairing, it)]
    floor, found = max(_error_with(outputs, ()) if stray else 0, pairing.tolerance), []
    for line in _by_line(stray):
        alone = _error_with(outputs, line)
        if alone > MARGIN * floor:
            text = (
                f"The port rounds to {line[0].dtype.name} here, and the reference does not. "
                f"Most of the port is in {working}."
            )
            found.append(_finding(line, text, alone))
    floor = max(epsilon(working) / 2, pairing.run.rounding)
    if found or error <= MARGIN * floor:
        return found
    return _dominant(outputs, narrow, _tables(nodes), floor)


def _dominant(
    outputs: Sequence[Output], narrow: Sequence[Node], tables: set[Node], floor: float
) -> list[Finding]:
    """Halves the lines that round, for as long as one half makes nearly all of the error."""
    error, without = _error_with(outputs, narrow), None
    # A table takes several lines to make, and each of them rounds it.
    lines = sorted(_by_line(narrow), key=lambda it: it[0] not in tables)
    middle = sum(it[0] in tables for it in lines)
    if middle in (0, len(lines)):
        middle = len(lines) // 2
    while error > MARGIN * floor and middle:
        for half in (lines[:middle], lines[middle:]):
            left = _error_with(outputs, set(narrow).difference(*half))
            if MARGIN * left < error:
                lines, without, middle = half, left, len(half) // 2
                break
        else:
            break
    if without is None or (len(lines) > _MOST_LINES and lines[-1][0] not in tables):
        return []
    nodes = sorted((node for line in lines for node in line), key=lambda it: it.index)
    how = f"makes the error {error:.1e}" if math.isfinite(error) else "overflows"
    text = f"Rounding to {nodes[0].dtype.name} here {how}. All other rounding makes {without:.1e}."
    return [_finding(nodes, text, error)]


def _error_with(outputs: Sequence[Output], narrow: Iterable[Node]) -> float:
    """The largest error of the outputs, if only some nodes are rounded to their dtypes."""
    chosen = set(narrow)

    def alter(node: Node, array: Any) -> Any:
        return rounded(array, node.dtype) if node in chosen else array

    return max((output.error(array) for output, array in evaluated(outputs, alter)), default=0)


def _is_rounded(node: Node) -> bool:
    """Whether a node is narrow, and can have more digits when it is widened."""
    if not is_narrow(node.dtype):
        return False
    if node.op == "convert_element_type":
        source = node.inputs[0]
        return not (is_narrow(source.dtype) and epsilon(source.dtype) >= epsilon(node.dtype))
    return node.computes or node.op in ("iota", "constant")


def _reference_rounds(pairing: Pairing, cast: Node) -> bool:
    source, values = cast.inputs[0].origin, pairing.run.values
    if source in pairing.matches:
        counterparts = [pairing.matches[source].value]
    else:  # Any free value that follows the same ones in the reference may be its counterpart.
        starts = [pairing.matches[it].value.index for it in pairing.anchors(pairing.segment(cast))]
        later = [values[at] for start in starts for at in pairing.index.children[start]]
        counterparts = [it for it in later if not pairing.node_with(it)]
    dtypes = [pairing.run.working, *(it.cast_to for it in counterparts if it.cast_to)]
    return epsilon(narrowest(dtypes)) >= epsilon(cast.dtype)


def _tables(nodes: Iterable[Node]) -> set[Node]:
    """The nodes that follow from positions and constants alone."""
    found = set()
    for node in nodes:
        is_matrix = node.weight is not None and len(node.shape) > 1
        is_data = node.is_float and (node.op == "input" or is_matrix)
        if not is_data and all(source in found for source in node.inputs):
            found.add(node)
    return found


def _by_line(nodes: Iterable[Node]) -> list[list[Node]]:
    lines = collections.defaultdict(list)
    for node in nodes:
        lines[str(_with_line(node).site)].append(node)
    return list(lines.values())


def _with_line(node: Node) -> Node:
    """A node, or for a number, which has no line of its own, the node that uses it."""
    return node.users[0] if node.op == "constant" and node.users else node


def _finding(nodes: Sequence[Node], text: str, error: float) -> Finding:
    nodes = [_with_line(it) for it in nodes]
    first = next((it for it in nodes if it.op == "convert_element_type" and it.size > 1), nodes[0])
    others = [it for it in nodes if str(it.site) != str(first.site)]
    cause = Cause(text, first, kind="cast", others=others, is_exact=not others)
    return Finding(first, cause, error=error)
