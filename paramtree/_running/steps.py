"""Describes an operation of either framework in the same words, so that two can be compared."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._models.lines import Place, code_at
from paramtree._running.arrays import as_numbers
from paramtree._running.program import REARRANGING, Evaluation, Node

_SHOWN = {
    "axes": "axis",
    "axis": "axis",
    "dimension": "axis",
    "dim": "axis",
    "window_dimensions": "window",
    "kernel_size": "window",
    "window_strides": "stride",
    "rhs_dilation": "dilation",
    "lhs_dilation": "input_dilation",
    "feature_group_count": "groups",
    "padding_config": "padding",
    "start_indices": "start",
    "limit_indices": "end",
    "dims": "order",
    "permutation": "order",
    "y": "",
    "other": "",
    "exponent": "",
}
_AS_NAMED = ("padding", "strides", "reps", "k")
_UNSHOWN = ("size", "shape", "dtype", "layout", "device", "pin_memory", "memory_format", "keepdim")
_USUAL = {"stride": 1, "strides": 1, "dilation": 1, "input_dilation": 1, "groups": 1, "step": 1}
_USUAL |= {"padding": 0, "output_padding": 0, "alpha": 1, "beta": 1, "transposed": False}


class Step(NamedTuple):
    """One operation of a run."""

    order: int
    call: int
    """Equal for the operations that one expression makes in a row."""
    name: str
    function: str
    """The function that it is a part of, such as `softmax`, if it is only a part."""
    arguments: str
    source: Sequence[int]
    """The shape of its first operand."""
    shape: Sequence[int]
    moves: bool
    """Whether it only puts its operand in another layout."""
    line: str | None
    code: str
    library: str

    def numbered(self, order: int, call: int) -> "Step":
        return Step(order, call, *self[2:])


def make_step(
    name: str,
    arguments: Iterable[tuple[str, Any]],
    shapes: tuple[Sequence[int], Sequence[int]],
    place: Place,
    *,
    moves: bool,
) -> Step:
    """Makes a step that has no number yet, and spells its arguments as both frameworks would."""
    line = str(place.sites[0]) if place.sites else None
    words = (_argument(_SHOWN.get(key, key), value, len(shapes[0])) for key, value in arguments)
    text, code = ", ".join(filter(None, words)), code_at(line) if line else ""
    source, shape = map(tuple, shapes)
    return Step(0, 0, name, place.function, text, source, shape, moves, line, code, place.library)


def step_of(node: Node, values: Evaluation) -> Step:
    """Describes a node. Its arguments are its parameters, and the numbers among its operands."""
    params: Mapping[str, Any] = node.eqn.params if node.eqn else {}
    arguments = [(key, value) for key, value in params.items() if key in _SHOWN or key in _AS_NAMED]
    numbers = [it.origin for it in node.inputs if not it.live and it.has_numbers]
    arguments += [("", as_numbers(values[it]).item()) for it in numbers if it.size == 1]
    operand = max(node.inputs, key=lambda it: (it.live, it.size > 1), default=node)
    call = hash((node.place.call, node.module, node.step, node.phase))
    moves = node.op in REARRANGING and node.op != "stop_gradient" and node.size == operand.size
    step = make_step(node.op, arguments, (operand.shape, node.shape), node.place, moves=moves)
    return step.numbered(node.index, call)


def _argument(key: str, value: Any, rank: int) -> str:
    """Spells one argument, with axes counted from the end. One that says nothing is left out."""
    if key in _UNSHOWN or value is None:
        return ""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if key == "axis":
        items = [int(axis) - rank if axis >= 0 else int(axis) for axis in items]
    if key == "padding":
        items = [it[0] if isinstance(it, tuple) and it[0] == it[1] else it for it in items]
    if key in _USUAL and all(item == _USUAL[key] for item in items):
        return ""
    words = [_spelled(item) for item in items]
    text = words[0] if len(words) == 1 else f"[{','.join(words)}]"
    return f"{key}={text}" if key else text


def _spelled(item: Any) -> str:
    if isinstance(item, tuple):
        return f"({','.join(map(_spelled, item))})"
    return f"{item:.6g}" if isinstance(item, float) else str(item)
