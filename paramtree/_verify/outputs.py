"""Pairs the outputs of a port with those of its reference, and judges them by a plain run."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import layouts_between
from paramtree._core.names.folding import fold
from paramtree._core.names.names import quoted
from paramtree._running import rounding
from paramtree._running.matching import Match, matches
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node, ancestors, stream
from paramtree._running.run import Moments, Value, as_numbers

_SURELY_ROUNDING = 10
"""An error in the outputs of this many times a value's tolerance needs no test for noise."""


class Output(NamedTuple):
    """An output of the port, and the one of the reference that it is compared with."""

    name: str
    node: Node
    array: Array
    reference_name: str
    match: Match


def plain_run(pairing: Pairing, advance: Callable[[int], None]) -> dict[str, Array]:
    """The port's outputs, with nothing pinned."""
    outputs, arrays = pairing.program.outputs, {}
    wanted = {node for node in outputs.values() if node.has_numbers}
    for node, array in stream(pairing.program.nodes):
        if node in wanted:
            arrays[node] = as_numbers(array)
        advance(node.nbytes)
    return {name: arrays[node] for name, node in outputs.items() if node in arrays}


def pair_outputs(pairing: Pairing, arrays: dict[str, Array]) -> list[Output]:
    """Pairs outputs of the same size: those of the same name, and then the closest."""
    run, program = pairing.run, pairing.program
    options: list[tuple[tuple[bool, float, int], Output]] = []
    for name, array in arrays.items():
        for other, value in run.outputs.items():
            if value.array.size != array.size:
                continue
            (match,) = matches(array, [value])
            if match.correlation < 0.4 or not _is_convention(pairing, match):
                match = match._replace(layout=layouts_between(value.array.shape, array.shape)[0][0])
            output = Output(name, program.outputs[name], array, other, match)
            distance = match.distance if match.distance < 0.5 else math.inf
            options.append(((name != other, distance, len(options)), output))
    paired: dict[str, Output] = {}
    for (renamed, distance, _), output in sorted(options, key=lambda option: option[0]):
        unrelated = renamed and math.isinf(distance) and len(arrays) != len(run.outputs)
        taken = any(output.reference_name == it.reference_name for it in paired.values())
        if not (taken or (unrelated and paired and _may_be_extra(pairing, output))):
            paired.setdefault(output.name, output)
    return [paired[name] for name in arrays if name in paired]


def _is_convention(pairing: Pairing, match: Match) -> bool:
    """Whether the shapes call for an output's order of axes. If not, it is wrongly transposed."""
    shape, layout = match.value.array.shape, match.layout
    if shape != layout.shape:
        first = layouts_between(shape, layout.shape)[0][0]
        regrouped = sorted(shape) != sorted(layout.shape)
        return regrouped or layout.moves_one_axis or not first.moves_one_axis
    # Equal shapes can hide a convention, but only one that the inputs may have too.
    theirs = [pairing.run.values[at].array.shape for at in pairing.run.inputs.values()]
    return layout.moves_one_axis and any(
        1 < len(ours) <= len(shape)
        and (ours not in theirs or (len(ours) > 3 and len(set(ours[1:])) == 1))
        for ours in (node.shape for node in pairing.program.inputs.values())
    )


def _may_be_extra(pairing: Pairing, output: Output) -> bool:
    """Whether an output, such as a cache, may have only its size in common with the reference's.

    It must otherwise be compared, or right features would let wrong logits pass.
    """
    array = output.array
    if array.shape != output.match.value.array.shape or array.size == 1 or not output.node.live:
        return True
    ours = Moments.of(array)
    values = (value for value in pairing.run.values if value.array.size == array.size)
    close = max(1e-4, 4 * pairing.tolerance)
    return any(np.allclose(ours, it.moments, close, close * ours.rms) for it in values)


def is_rounding(pairing: Pairing, output: Output, error: float) -> bool:
    """Whether rounding in the whole model explains the error of an output."""
    if output.array.dtype.kind in "biu":  # One wrong id among large ones is a tiny error.
        return error == 0
    if error <= min(_SURELY_ROUNDING * rounding.few_roundings(pairing.precision), 0.01):
        return True
    nodes = ancestors([output.node], lambda node: node.weight is not None)
    return error <= rounding.LARGEST and error <= pairing.noise_limit(nodes, output.array)


def notes(pairing: Pairing, arrays: dict[str, Array], paired: list[Output]) -> list[str]:
    """Says what was not compared, and what makes the comparison weak."""
    theirs = {name: value.array for name, value in pairing.run.outputs.items()}
    sides = {
        "port": _listed(arrays, {it.name for it in paired}),
        "reference": _listed(theirs, {it.reference_name for it in paired}),
    }
    lines = [f"Only the {side} returns {listed}." for side, listed in sides.items() if listed]
    if pairing.padding.mattered:
        masks = quoted(list(pairing.padding.masks))
        lines.append(f"They differ at positions that {masks} marks as padding, which are left out.")
    given = [pairing.run.values[at] for at in pairing.run.inputs.values()]
    if _are_constant(given):
        lines.append("The inputs are constant, which hides many faults. Use real or random ones.")
    elif _are_constant([it.match.value for it in paired]):
        lines.append("The reference's outputs are constant, as after a weight of zeros.")
    return lines


def _are_constant(values: list[Value]) -> bool:
    arrays = [value.moments for value in values if value.array.size > 1]
    return bool(arrays) and all(moments.low == moments.high for moments in arrays)


def _listed(arrays: dict[str, Array], paired: set[str]) -> str:
    folds = fold(name for name in arrays if name not in paired)
    shapes = [f"{it.label or 'an array'} {list(arrays[it.names[0]].shape)}" for it in folds]
    return ", ".join(shapes[:3]) + f" and {len(shapes) - 3} more" * (len(shapes) > 3)
