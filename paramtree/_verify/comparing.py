"""Compares a port with a reference's run, and comes to the verdict."""

import collections
import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from paramtree._core.errors import ParamtreeError, UsageError
from paramtree._core.leaves.dtypes import Array
from paramtree._core.names.names import and_more, prefixes, quoted
from paramtree._core.names.patterns import Patterns
from paramtree._core.runtime.progress import progress
from paramtree._running.arrays import Moments, as_numbers, compact, narrowest, relative_error
from paramtree._running.calling import JaxModel
from paramtree._running.capture import program_and_results, summary
from paramtree._running.padding import Padding
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node, Program, ancestors, stream
from paramtree._running.rounding import LARGEST, MARGIN, few_roundings
from paramtree._running.run import Run
from paramtree._verify import casts, findings, stops
from paramtree._verify.faults import faults_of
from paramtree._verify.findings import Finding
from paramtree._verify.held import NEGLIGIBLE
from paramtree._verify.lines import Lines
from paramtree._verify.output import Output, Paired
from paramtree._verify.outputs import pair_results
from paramtree._verify.report import Agreement, Rounding, Verification, labels
from paramtree._verify.walk import Walk

_SURELY_ROUNDING = 10
"""An error in the outputs of this many times a value's tolerance needs no test for noise."""
_REAL_CHANGE = 1e-3
"""How far a real call's change of a weight may be off. Its exact change is judged more finely."""


class Port:
    """A JAX model that has been unrolled and called."""

    def __init__(self, model: JaxModel) -> None:
        self.model = model
        self.program, self.results, self.failure = program_and_results(model)
        if not self.results:
            raise UsageError("The port returns no arrays, so there is nothing to compare.")

    def paired(self, run: Run, ignore: Patterns, padding: Any) -> tuple[Paired, Padding]:
        inputs = {it.name: it.array for it in self.model.sources if it.kind == "input"}
        mask = Padding(run, padding, inputs)
        if not self.program or not self.program.owners:  # Gradients are paired when they are taken.
            run = dataclasses.replace(
                run, held=[it for it in run.held if it.kind != "gradient" or not run.cotangents]
            )
        return pair_results(self.results, self.program, run, ignore, mask), mask


def compare(
    port: Port,
    run: Run,
    *,
    rtol: float | None = None,
    ignore: Patterns = (),
    padding: Any = None,
    grad: bool = False,
) -> Verification:
    """Compares a port with a reference's run. With `grad`, the gradients too, if all else agrees."""
    forward = _Comparison(port, run, *port.paired(run, ignore, padding), rtol)
    report = forward.report()
    if not grad:
        return report
    if report.verdict == "differs":
        note = "The gradients are compared once the forward pass agrees."
        return dataclasses.replace(report, notes=[*report.notes, note])
    outputs = {it.reference_name: it for it in forward.paired.outputs if it.kind == "output"}
    missing = [name for name in run.cotangents if name not in outputs]
    if missing or not run.cotangents or not port.program:
        note = (
            f"The recorded gradients are of {quoted(missing)} too, which the port does not return."
        )
        note = note if missing else "The gradients could not be taken."
        return dataclasses.replace(report, verdict="inconclusive", notes=[*report.notes, note])
    pulled = {
        f"output/{outputs[name].name}": outputs[name].match.layout.apply(value.array)
        for name, value in run.cotangents.items()
    }
    differentiated = Port(port.model.backward(pulled))
    paired, mask = differentiated.paired(run, ignore, padding)
    paired.outputs = [it for it in paired.outputs if it.kind == "gradient"]
    backward = _Comparison(differentiated, run, paired, mask, rtol, forward).report()
    verdict = report.verdict if backward.ok else backward.verdict
    return dataclasses.replace(
        backward,
        verdict=verdict,
        error=report.error,
        gradient_error=backward.error,
        unchecked=report.unchecked,
        notes=list(dict.fromkeys([*report.notes, *backward.notes])),
        rounding=report.rounding,
    )


def cotangents(run: Run, counted: Mapping[str, Array | None]) -> dict[str, Array]:
    """Seeded noise for some outputs, with zeros where they do not count or are masked."""
    chosen = {}
    for name, mask in counted.items():
        array = run.outputs[name].array
        if array.dtype.kind == "f":
            noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(
                array.shape, "f4"
            )
            chosen[name] = np.where(np.isfinite(array) & (True if mask is None else mask), noise, 0)
    return chosen


class _Comparison:
    """One pass of a port against a run. `forward` is the pass before, if this is the backward one."""

    def __init__(
        self,
        port: Port,
        run: Run,
        paired: Paired,
        padding: Padding,
        rtol: float | None,
        forward: "_Comparison | None" = None,
    ) -> None:
        self.port, self.paired = port, paired
        self._run, self._rtol, self._forward = run, rtol, forward
        self._notes, self._doubts = [*run.gaps, *paired.notes], list(paired.doubts)
        self.pairing = Pairing(port.program, run, rtol, padding) if port.program else None
        self._walk: Walk | None = None
        self._found: list[Finding] = []
        self._tiny = _tiny_gradients(paired.outputs)
        self._errors = {it: it.real_error() for it in paired.outputs if it.kind != "change"}
        self._wrong = [it for it in self._errors if not self._is_surely_right(it)]
        if padding.real is not None and not padding.real.all():
            self._note_padding(padding)

    def report(self) -> Verification:
        """Judges the outputs, and looks inside for the faults."""
        why = self.port.failure
        try:
            if self.pairing:
                why = self._look_inside(self.pairing)
        except ParamtreeError:
            raise
        except Exception as error:
            if not _cannot_evaluate(error):
                raise
            why = summary(error)
        if why:
            self._walk, self._found = None, []
            self._notes.append(
                f"The port could not be followed inside ({why}), so no fault is placed."
            )
            self._judge_from_outside()
        self._note_weak_run()
        return self._verification()

    def _is_surely_right(self, output: Output) -> bool:
        error = self._errors[output]
        if output.is_integer:
            return error == 0
        if self._rtol is not None:
            return error <= self._rtol
        if output.kind == "change":
            return error <= _REAL_CHANGE
        precision = self.pairing.precision if self.pairing else "float32"
        return error <= min(_SURELY_ROUNDING * few_roundings(precision), 0.01)

    def _look_inside(self, pairing: Pairing) -> str:
        """Walks through the port. Returns why that says nothing of the real port, if it does not."""
        outputs = self.paired.outputs
        changes = [it for it in outputs if it.kind == "change"]
        suspected = outputs if pairing.is_widened else [*self._wrong, *changes]
        shapeless = [it for it in self.paired.unpaired if it.node]
        walk = self._walk = Walk(
            pairing, outputs, suspected, [it.node for it in shapeless if it.node]
        )
        with progress("Verifying", sum(node.nbytes for node in pairing.program.nodes)) as advance:
            walk.run(advance)
        for output in (it for it in changes if it in walk.output_errors):
            if output.node in pairing.matches:
                self._errors[output] = walk.output_errors[output]
            elif output.real is not None and not walk.findings:
                self._errors[output] = output.real_error()
                if not self._is_surely_right(output):
                    self._wrong.append(output)
        self._found = list(walk.findings)
        if pairing.is_widened:
            why = self._judge_narrow(pairing)
        else:
            why = self._judge(pairing, walk)
        for unpaired in shapeless[:1] if not self._found else ():
            assert unpaired.node is not None
            self._found.append(findings.unmatched(pairing, unpaired.node, unpaired.value))
        self._explain_gradients(pairing)
        if walk.silenced:
            self._doubts.append(
                f"Nothing could show a mistake in {labels(it.module for it in walk.silenced)}, whose "
                "result has no match and is multiplied by zeros. Give those weights random values."
            )
        return why

    def _judge(self, pairing: Pairing, walk: Walk) -> str:
        """Clears the outputs whose error rounding explains, and checks the evaluation on the rest."""
        surely = _SURELY_ROUNDING * pairing.tolerance
        strayed = [
            it
            for it, error in walk.output_errors.items()
            if error > surely and it not in self._tiny
        ]
        checked = [it for it in dict.fromkeys([*self._wrong, *strayed]) if it.real is not None]
        checked = [it for it in checked if it.kind != "change" or it in self._wrong]
        if any(it.node.op == "change" for it in self._found):
            checked = [it for it in checked if it.kind == "output"]
        if not checked:
            self._found = [it for it in self._found if it.confirmed]
            return ""
        plain = _evaluated(checked)
        gaps = {it: it.gap(plain[it], it.real_array()) for it in checked}
        is_proved = any(it.confirmed for it in self._found)
        unclear = [it for it in checked if gaps[it] > max(surely, self._errors[it] / 10)]
        tested = [it for it in checked if it in unclear or not is_proved]
        noisy = _evaluated(tested, pairing.with_noise)
        limits = {it: MARGIN * it.gap(noisy[it], plain[it]) for it in tested}
        for output in unclear:
            if gaps[output] > min(limits[output], LARGEST) and output not in self._tiny:
                return (
                    f"evaluated here, its outputs are {gaps[output]:.0e} from those of a real call"
                )
        for output, limit in limits.items() if self._rtol is None else ():
            most = math.inf if output in self._tiny else LARGEST
            if (
                output in self._wrong
                and not output.is_integer
                and self._errors[output] <= min(limit, most)
            ):
                self._wrong.remove(output)
        if not self._wrong:
            self._found = [it for it in self._found if it.confirmed]
        elif not self._found:
            first = self._wrong[0]
            assert first.node is not None
            self._found.append(findings.unmatched(pairing, first.node, first.match.value))
        return ""

    def _judge_narrow(self, pairing: Pairing) -> str:
        """Judges the rounding of a port whose widened arithmetic the walk has judged."""
        if self._found or not self._wrong:
            return ""
        floats = [it for it in self._wrong if not it.is_integer and it.kind != "change"]
        floats = [it for it in floats if it not in self._tiny]
        error = max((self._errors[it] for it in floats), default=0.0)
        has_integers = len([it for it in self._wrong if it.is_integer]) > 0
        # The forward pass has shown any cast, and gradients round far more than values do.
        cast = casts.harmful_cast(pairing, floats, error) if floats and not self._forward else None
        if cast:
            self._found.append(cast)
            return ""
        if self._rtol is not None or not math.isfinite(error):
            self._notes.append("Widened to float32, the two agree. The error comes from rounding.")
            return ""
        self._wrong = []
        if has_integers:
            self._doubts.append(
                "Widened to float32, the two agree, but rounding changes the port's integers. "
                "Verify it in float32, or leave them out with ignore=."
            )
        elif error > casts.usual_error(pairing):
            narrow = [it for it in pairing.program.nodes if casts.is_rounded(it)]
            if error > min(MARGIN * casts.error_with(pairing, floats, narrow), 2 * LARGEST):
                self._doubts.append(
                    f"Widened to float32, the two agree, but a real call is off by {error:.1e}, "
                    "which rounding was not seen to explain. Verify it in float32."
                )
        return ""

    def _judge_from_outside(self) -> None:
        """Without a look inside, a narrow port's error may be rounding or may hide a mistake."""
        for output in (it for it in self.paired.outputs if it.real is not None):
            self._errors.setdefault(output, output.real_error())
        self._wrong = [it for it in self._errors if not self._is_surely_right(it)]
        limits = [
            _SURELY_ROUNDING * few_roundings(it.real.dtype)
            for it in self._wrong
            if not it.is_integer
        ]
        errors = [self._errors[it] for it in self._wrong]
        is_small = len(limits) == len(errors) and all(
            a <= b for a, b in zip(errors, limits, strict=True)
        )
        if errors and is_small and self._rtol is None:
            self._wrong = []
            self._doubts.append(
                f"An error of {max(errors):.1e} may be rounding or a mistake. Verify it in float32, or "
                f"accept it with rtol={2 * max(errors):.0e}."
            )

    def _explain_gradients(self, pairing: Pairing) -> None:
        """Puts a gradient that only one side stops in the place of its consequences."""
        wrong = [it for it in self._wrong if it.node and it.node.phase in ("backward", "update")]
        phases = {"backward" if self._forward else it.node.phase for it in self._found[:1]}
        if phases - {"backward"} or not (wrong or phases):
            return
        names = {f"gradient/{it.name}" for it in wrong}
        owners = {node for name, node in pairing.program.owners.items() if name in names}
        if self._forward and self._forward.pairing:
            # The forward pass's own nodes have the lines and modules that the user wrote.
            weights = {it.weight for it in owners if it.weight}
            shapes = {(it.op, it.shape) for it in owners if not it.weight}
            pairing = self._forward.pairing
            owners = {
                it
                for it in pairing.program.nodes
                if it.weight in weights or (it.op, it.shape) in shapes
            }
        error = max((self._errors[it] for it in wrong), default=None)
        self._found = stops.stopped_on_one_side(pairing, owners, error) or self._found
        if wrong:
            self._notes.append(
                f"The gradients or moments that differ are those of {labels(it.name for it in wrong)}."
            )

    def _note_padding(self, padding: Padding) -> None:
        masked = [it for it in self._errors if it.match.counted is not None]
        if any(
            relative_error(as_numbers(it.real), it.match.array()) > 3 * self._errors[it] + 1e-5
            for it in masked
        ):
            source = "padding" if padding.is_given else "attention_mask"
            self._notes.append(
                f"They differ at positions that {source} marks as padding, which are left out."
            )

    def _note_weak_run(self) -> None:
        """Notes what would have kept a mistake from showing."""
        run, doubts = self._run, self._doubts
        given = [run.values[at] for name, at in run.inputs.items() if "mask" not in name]
        given = [it for it in given if it.size > 1 and it.read().dtype.kind != "b"]
        outputs = [it for it in self.paired.outputs if it.kind == "output"]
        if not self.paired.outputs and not self.paired.unpaired:
            doubts.append("No output is left to compare. Pass fewer patterns in ignore=.")
        elif given and not any(it.moments.low < it.moments.high for it in given):
            doubts.append(
                "The inputs are constant, which hides many faults. Use real or random ones."
            )
        elif outputs and all(_shows_nothing(it, run) for it in outputs):
            doubts.append(
                "The reference's outputs are constant, as after a weight of zeros or where all is "
                "padding. Give it random weights and real inputs."
            )
        undefined = [it.name for it in self._errors if it.has_nan]
        if undefined:
            doubts.append(
                f"Both have NaN in {and_more([it or 'the output' for it in undefined])}. Use inputs for which they do not."
            )
        if not run.widened and run.precision not in ("float32", "float64"):
            doubts.append(
                f"The reference's values are in {run.precision}, which hides faults below about 1%. "
                "Record it again, or run it in float32."
            )

    def _verification(self) -> Verification:
        pairing, walk, paired = self.pairing, self._walk, self.paired
        faults, modules, unchecked, trail = [], {}, [], []
        notes = [it.text for it in paired.unpaired] + self._notes
        if pairing and walk:
            forward = self._forward if self._forward and self._forward.pairing else self
            is_forward = any(it.cause.phase for it in self._found)
            source = forward if is_forward else self
            assert source.pairing is not None
            lines = Lines(source.port.model, source.pairing)
            faults = faults_of(self._found, lines, pairing)
            modules = _agreements(walk.errors)
            faulty = [it.module for fault in faults for it in fault.occurrences]
            unchecked = _unchecked(
                pairing.program, [*modules, *faulty, *(it.node.module for it in self._found)]
            )
            trail = [(it.index, it.module, error) for it, error in walk.errors.items() if it.live]
            if not pairing.program.followed:
                notes.append(
                    "The calls of the port's modules could not be followed, so none is named."
                )
        differs = bool(faults or self._wrong or paired.unpaired)
        if differs:
            notes += _inputs_of_other_sizes(self.port.model, self._run)
        counted = [
            error for it, error in self._errors.items() if it not in self._tiny or it in self._wrong
        ]
        error = max(counted, default=None)
        dtypes = casts.narrow_dtypes(pairing) if pairing else []
        is_narrow = bool(dtypes) or self._run.rounding > 0
        return Verification(
            verdict="differs" if differs else "inconclusive" if self._doubts else "agrees",
            error=None if any(it.value for it in paired.unpaired) else error,
            faults=faults,
            unchecked=unchecked,
            modules=modules,
            precision=narrowest([*dtypes, self._run.precision]),
            notes=[*([] if differs else self._doubts), *notes],
            rounding=Rounding(error if dtypes else 0.0, self._run.rounding)
            if is_narrow and not differs
            else None,
            _outputs_agree=not self._wrong
            and all(it.phase in ("forward", "backward") for it in faults),
            _trail=sorted(trail),
        )


def _tiny_gradients(outputs: Sequence[Output]) -> set[Output]:
    """Tells each gradient and moment what counts as zero. Returns those that are not far above it."""
    sizes: dict[tuple[str, int], dict[Output, float]] = collections.defaultdict(dict)
    for it in outputs:
        if (
            it.node
            and it.node.phase in ("backward", "update")
            and it.node.is_float
            and not it.before
        ):
            moments = Moments.of(it.match.array())
            power = 2 if it.node.phase == "update" and moments.low >= 0 else 1  # A second moment.
            sizes[it.node.phase, power][it] = moments.rms
    tiny = set()
    for (_, power), each in sizes.items():
        largest = max((size for size in each.values() if math.isfinite(size)), default=0)
        for output, size in each.items():
            output.zero = largest * NEGLIGIBLE**power
            if size < largest * (100 * NEGLIGIBLE) ** power:
                tiny.add(output)
    return tiny


def _evaluated(
    outputs: Sequence[Output], alter: Callable[[Node, Any], Any] = lambda _, array: array
) -> dict[Output, Array]:
    """The arrays of some outputs, with nothing pinned."""
    wanted = {it.node for it in outputs if it.node}
    arrays = {node: x for node, x in stream(ancestors(wanted), alter=alter) if node in wanted}
    return {it: as_numbers(arrays[it.node]) for it in outputs if it.node}


def _cannot_evaluate(error: Exception) -> bool:
    """Whether an error came from JAX's evaluation of a primitive, and not from the comparison."""
    trace, names = error.__traceback__, []
    while trace:
        names.append(trace.tb_frame.f_code.co_name)
        trace = trace.tb_next
    return "_by_jax" in names or isinstance(error, NotImplementedError)


def _shows_nothing(output: Output, run: Run) -> bool:
    """Whether an output of the reference is one number, or only a bias after a weight of zeros."""
    array = output.match.array()
    if output.match.counted is not None:
        array = array[np.broadcast_to(output.match.counted, array.shape)]
    if array.size <= 1:
        return not array.any()
    if (array == array.flat[0]).all():
        return True
    has_zeros = any(len(it.shape) > 1 and not it.sample.any() for it in run.parameters.values())
    return has_zeros and array.squeeze().ndim > 1 and compact(array).squeeze().ndim < 2


def _inputs_of_other_sizes(model: JaxModel, run: Run) -> list[str]:
    ours = [it.array.shape for it in model.sources if it.kind == "input"]
    theirs = [run.values[at].shape for at in run.inputs.values()]
    if len(ours) != len(theirs) or sorted(map(math.prod, ours)) == sorted(map(math.prod, theirs)):
        return []
    shown = [", ".join(str(list(shape)) for shape in side) for side in (ours, theirs)]
    return [f"The inputs differ in size: the port got {shown[0]}, and the reference {shown[1]}."]


def _agreements(errors: Mapping[Node, float]) -> dict[str, Agreement]:
    by_module = collections.defaultdict(list)
    for node, error in errors.items():
        if node.op != "input":
            by_module[node.module].append(error)
    return {module: Agreement(len(each), float(max(each))) for module, each in by_module.items()}


def _unchecked(program: Program, compared: Iterable[str]) -> list[str]:
    """The modules that compute from the inputs, with no compared module inside them."""
    covered = {"", *(path for module in compared for path in (module, *prefixes(module)))}
    nodes = (it for it in program.nodes if it.live and it.is_float and it.computes and it.needed)
    working = dict.fromkeys([*(node.module for node in nodes), *program.opaque])
    return [module for module in working if module not in covered]
