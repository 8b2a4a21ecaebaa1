"""Says what would have kept a mistake from showing in a run, and what was left out of it."""

import math
from collections.abc import Iterator, Mapping

from paramtree._core.names.names import and_more
from paramtree._running.arrays import as_numbers, compact, is_narrow, relative_error
from paramtree._running.calling import JaxModel
from paramtree._running.padding import Padding
from paramtree._running.run import Run
from paramtree._verify.output import Output, Paired

_ROUNDING = 1e-5


def weaknesses(paired: Paired, run: Run) -> Iterator[str]:
    """Yields each reason why a run that shows no mistake is inconclusive."""
    given = [value for name, value in run.given.items() if "mask" not in name]
    given = [it for it in given if it.size > 1 and it.read().dtype.kind != "b"]
    outputs = [it for it in paired.outputs if it.kind == "output"]
    if not paired.outputs:
        yield "No output is left to compare. Pass fewer patterns in ignore=."
    elif given and not any(it.moments.low < it.moments.high for it in given):
        yield "The inputs are constant, which hides many faults. Use real or random ones."
    elif outputs and all(_shows_nothing(it, run) for it in outputs):
        yield (
            "The reference's outputs are constant, as after a weight of zeros or where all is "
            "padding. Give it random weights and real inputs."
        )
    undefined = [it.name or "the output" for it in paired.outputs if it.has_nan]
    if undefined:
        yield f"Both have NaN in {and_more(undefined)}. Use inputs for which they do not."
    if not run.widened and is_narrow(run.precision):
        yield (
            f"The reference's values are in {run.precision}, which hides faults below about 1%. "
            "Record it again, or run it in float32."
        )


def _shows_nothing(output: Output, run: Run) -> bool:
    """Whether an output of the reference is one number, or only a bias after a weight of zeros."""
    array = output.match.array()
    if output.match.counted is not None:
        array = output.match.elements(array)
    if array.size <= 1:
        return not array.any()
    if array.flat[0] == array.flat[-1] and (array == array.flat[0]).all():
        return True
    has_zeros = any(len(it.shape) > 1 and not it.sample.any() for it in run.parameters.values())
    return has_zeros and array.squeeze().ndim > 1 and compact(array).squeeze().ndim < 2


def padding_that_mattered(padding: Padding, errors: Mapping[Output, float]) -> list[str]:
    """Says so, if an output differs at the positions that were left out."""
    if padding.real is None or padding.real.all():
        return []
    for output in (it for it in errors if it.kind == "output" and it.match.counted is not None):
        whole = relative_error(as_numbers(output.real), output.match.array())
        if whole > 3 * errors[output] + _ROUNDING:
            source = "padding=" if padding.is_given else "attention_mask"
            return [f"They differ at positions that {source} marks as padding, which are left out."]
    return []


def inputs_of_other_sizes(model: JaxModel, run: Run) -> list[str]:
    """Says so, if the two were given inputs of other sizes."""
    ours = [it.array.shape for it in model.sources if it.kind == "input"]
    theirs = [it.shape for it in run.given.values()]
    if len(ours) != len(theirs) or sorted(map(math.prod, ours)) == sorted(map(math.prod, theirs)):
        return []
    shown = [", ".join(str(list(shape)) for shape in side) for side in (ours, theirs)]
    return [f"The inputs differ in size: the port got {shown[0]}, and the reference {shown[1]}."]
