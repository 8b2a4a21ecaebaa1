"""Shows where the operations of two computations differ, as lines of a diff."""

import difflib
import itertools
import math
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from paramtree._core.names.names import and_more
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node
from paramtree._running.run import Value
from paramtree._running.steps import Step, step_of
from paramtree._verify.report import GOES_ON, shortened

_SAME_THING = {
    "matmul": "mm addmm bmm baddbmm mv dot dot_general einsum matmul tensordot",
    "convolution": "convolution conv_general_dilated",
    "softmax": "softmax safe_softmax",
    "lookup": "embedding gather index index_select take take_along_axis",
    "concatenate": "cat concatenate stack",
    "select": "select_n where masked_fill",
    "slice": "slice dynamic_slice select split step unbind split_with_sizes",
    "sigmoid": "logistic sigmoid",
    "add": "add add_any",
    "mul": "mul multiply",
    "div": "div true_divide divide",
    "sub": "sub subtract",
    "pow": "pow integer_pow power square",
    "sum": "sum reduce_sum",
}
_COMMON_NAME = {name: common for common, names in _SAME_THING.items() for name in names.split()}
_SILENT = ("convert_element_type", "return", "change", "to_copy", "clone", "detach", "alias")
_MOST_LINES, _MOST_STEPS = 3, 4
_LONGEST_CODE = 64


class Difference(NamedTuple):
    """Where the operations of two segments differ."""

    lines: Sequence[str]
    facts: Sequence[str]
    reference_line: str | None
    first_other_shape: Node | None
    """The port's first reshape to a shape that the reference never has, if sizes then differ."""


def between(
    pairing: Pairing, segment: Sequence[Node], values: Sequence[Value], *, is_sliced: bool = False
) -> Difference:
    """Aligns the operations of the port and of the reference, and keeps those that differ."""
    nodes = {it.index: it for it in segment if it.inputs and it.has_numbers and _is_shown(it)}
    if is_sliced:  # What earlier steps have put in a cache has been seen to be right.
        nodes = {at: it for at, it in nodes.items() if it not in pairing.proved}
    ours = _collapsed(step_of(node, pairing.values) for node in nodes.values())
    theirs = _collapsed(sorted({step for value in values for step in value.steps}))
    removed, added = _differing(ours, theirs, by_size=not is_sliced)
    if not removed and not added:  # The operations are alike, so their operands must differ.
        removed, added = ([it for it in side if not it.moves][-1:] for side in (ours, theirs))
    lines = [*_lines("- port     ", removed), *_lines("+ reference", added)]
    said = [
        f"the {side} runs {and_more([_operation(it) for it in steps], _MOST_STEPS)}"
        for side, steps in {"port": removed, "reference": added}.items()
        if steps
    ]
    sizes = {math.prod(it.shape) for it in theirs}
    regrouped = [it for it in removed if it.moves and _axes(it.shape) != _axes(it.source)]
    products = [it for it in removed if _common(it) == "matmul"]
    has_other_size = any(math.prod(it.shape) not in sizes for it in products)
    reference_lines = [it.line for it in added or theirs[::-1] if it.line]
    return Difference(
        lines,
        [f"{GOES_ON}{', and '.join(said)}."] if said else [],
        reference_lines[0] if reference_lines else None,
        nodes[regrouped[0].order] if regrouped and has_other_size and not is_sliced else None,
    )


def _is_shown(node: Node) -> bool:
    """Leaves out what only prepares a weight or a number."""
    is_prepared = node.origin.weight is not None or node.origin.op == "constant"
    return not is_prepared and (node.live or node.size > 1)


def _collapsed(steps: Iterable[Step]) -> list[Step]:
    """Joins the parts of a function such as `softmax`, or of a layer such as `LayerNorm`."""

    def whole(step: Step) -> tuple[object, str]:
        if step.library and not step.library.startswith("torch."):
            return step.line, step.library
        return (step.call, step.function) if step.function else (step.order, step.name)

    found, shown = [], (it for it in steps if it.name not in _SILENT)
    for (_, name), group in itertools.groupby(shown, whole):
        parts = list(group)
        products = [it for it in parts if _common(it) in ("matmul", "convolution")]
        if len(products) > 1 and name == parts[0].library:
            found += _collapsed(it._replace(library="") for it in parts)
        elif products or len(parts) == 1:
            found.append((products or parts)[-1]._replace(shape=parts[-1].shape))
        else:
            words = [word for it in parts for word in it.arguments.split(", ") if word]
            if name != parts[0].library:  # The numbers inside a function are not the user's.
                named = [it for it in words if "=" in it]
                words = named if named or len(parts) > _MOST_STEPS else words[:1]
            step = parts[0]._replace(
                name=name,
                arguments=", ".join(dict.fromkeys(words)),
                shape=parts[-1].shape,
                moves=all(it.moves for it in parts),
            )
            found.append(step)
    return found


def _differing(
    ours: Sequence[Step], theirs: Sequence[Step], *, by_size: bool
) -> tuple[list[Step], list[Step]]:
    """The steps of each side that the other has nothing like."""
    sides = [[it for it in side if not it.moves] for side in (ours, theirs)]
    keys = [[(_common(it), by_size and math.prod(it.shape)) for it in side] for side in sides]
    alike: set[Step] = set()
    matcher = difflib.SequenceMatcher(a=keys[0], b=keys[1], autojunk=False)
    for first, second, count in matcher.get_matching_blocks():
        for pair in zip(sides[0][first:][:count], sides[1][second:][:count], strict=True):
            if _numbers(pair[0]) == _numbers(pair[1]):
                alike.update(pair)
    # Each framework moves axes in its own way, so a move counts only if it groups them otherwise.
    shapes = [{_axes(x) for it in side for x in (it.source, it.shape)} for side in (ours, theirs)]
    return (
        [it for it in ours if it not in alike and not (it.moves and _is_among(it, shapes[1]))],
        [it for it in theirs if it not in alike and not (it.moves and _is_among(it, shapes[0]))],
    )


def _is_among(move: Step, shapes: set[tuple[int, ...]]) -> bool:
    """Whether a move makes one of these shapes, in any order, or only joins axes."""
    return _axes(move.shape) in shapes or len(_axes(move.shape)) <= len(_axes(move.source))


def _axes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(length for length in shape if length != 1))


def _common(step: Step) -> str:
    return _COMMON_NAME.get(step.name, step.name)


def _numbers(step: Step) -> set[str]:
    """What two frameworks spell alike of a step's arguments."""
    if _common(step) == "lookup":
        return set()
    return set(re.findall(r"-?[\d.]+(?:e-?\d+)?|True", step.arguments))


def _operation(step: Step) -> str:
    return f"{step.name}({step.arguments})" if step.arguments else step.name


def _lines(side: str, steps: Sequence[Step]) -> list[str]:
    """A line for each line of code, the first ones and the last."""
    groups = [list(group) for _, group in itertools.groupby(steps, lambda it: it.line)]
    lines = []
    for group in [*groups[:-1][: _MOST_LINES - 1], *groups[-1:]]:
        first, last = group[0], group[-1]
        ends = [str(list(it)).replace(" ", "") for it in (first.source, last.shape)]
        shapes = " -> ".join(dict.fromkeys(ends))
        operations = and_more([_operation(it) for it in group], _MOST_STEPS)
        place = [os.path.basename(first.line or ""), shortened(first.code, _LONGEST_CODE)]
        lines.append("  ".join(filter(None, [side, *place, f"{operations} {shapes}"])))
    return lines
