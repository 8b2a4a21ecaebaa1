"""Compares a port with a reference's run, forward and then backward, and makes the report."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.names.names import prefixes, quoted
from paramtree._core.names.patterns import Patterns
from paramtree._running.arrays import narrowest
from paramtree._running.calling import JaxModel
from paramtree._running.capture import program_and_results
from paramtree._running.padding import Padding
from paramtree._running.pairing import Pairing
from paramtree._running.primitives import CannotFollowError
from paramtree._running.program import Node, Program
from paramtree._running.run import Run
from paramtree._verify import casts, doubts
from paramtree._verify.faults import faults_of
from paramtree._verify.judging import Judgement
from paramtree._verify.lines import Lines
from paramtree._verify.output import Paired
from paramtree._verify.outputs import pair_results
from paramtree._verify.report import Agreement, Fault, Rounding, Verification, labels
from paramtree._verify.stops import stopped_on_one_side


class Port:
    """A JAX model that has been unrolled and called."""

    def __init__(self, model: JaxModel) -> None:
        self.model = model
        self.program, self.results, self.failure = program_and_results(model)
        if all(name.startswith("number/") for name in self.results):
            raise UsageError("The port returns no arrays, so there is nothing to compare.")

    def paired(self, run: Run, ignore: Patterns, padding: Any) -> tuple[Paired, Padding]:
        """Pairs its results with a reference's. Also returns the positions that count."""
        inputs = {it.name: it.array for it in self.model.sources if it.kind == "input"}
        mask = Padding(run, padding, inputs)
        if run.cotangents and not (self.program and self.program.owners):
            run = dataclasses.replace(run, held=[it for it in run.held if it.kind != "gradient"])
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
    """Compares a port with a reference's run. With `grad`, their gradients come last."""
    forward = _Pass(port, run, *port.paired(run, ignore, padding), rtol)
    report = forward.report()
    if not grad:
        return report
    outputs = {it.reference_name: it for it in forward.paired.outputs if it.kind == "output"}
    missing = [name for name in run.cotangents if name not in outputs]
    if report.verdict == "differs":
        return _noted(report, "The gradients are compared once the forward pass agrees.")
    if missing:
        note = f"The recorded gradients are those of {quoted(missing)}, which is not compared."
        return _noted(report, note, ok=False, _is_inconclusive=True)
    if not (run.cotangents and port.program):
        return _noted(report, "No gradients could be taken.", ok=False, _is_inconclusive=True)
    sources = [*port.program.weights, *port.program.inputs.values()]
    ends = [*sources, *(it.node for it in outputs.values() if it.node)]
    if any(it.has_numbers and it.dtype.kind == "c" for it in ends):
        note = "Gradients of complex outputs, weights or inputs cannot be compared."
        return _noted(report, note, ok=False, _is_inconclusive=True)
    pulled = {
        f"output/{outputs[name].name}": outputs[name].match.layout.apply(value.array)
        for name, value in run.cotangents.items()
    }
    port.results = {}
    differentiated = Port(port.model.backward(pulled))
    paired, mask = differentiated.paired(run, ignore, padding)
    paired.outputs = [it for it in paired.outputs if it.kind == "gradient"]
    backward = _Pass(differentiated, run, paired, mask, rtol).report(forward)
    return dataclasses.replace(
        backward,
        ok=report.ok and backward.ok,
        _is_inconclusive=backward.verdict != "differs",
        error=report.error,
        gradient_error=backward.error,
        unchecked=report.unchecked,
        modules=backward.modules or report.modules,
        _trail=backward._trail or report._trail,
        notes=list(dict.fromkeys([*report.notes, *backward.notes])),
        rounding=report.rounding,
    )


def _noted(report: Verification, note: str, **fields: Any) -> Verification:
    return dataclasses.replace(report, notes=[*report.notes, note], **fields)


class _Pass:
    """The forward or the backward pass of a port, judged."""

    def __init__(
        self, port: Port, run: Run, paired: Paired, padding: Padding, rtol: float | None
    ) -> None:
        self.port, self.paired, self._run, self._padding = port, paired, run, padding
        self.pairing = Pairing(port.program, run, rtol, padding) if port.program else None
        self._judged = Judgement(paired, self.pairing, rtol)
        why = port.failure
        if self.pairing:
            try:
                self._judged.look_inside(self.pairing)
            except CannotFollowError as error:
                why, self.pairing = str(error), None
        if why:
            paired.notes.append(f"The port could not be followed inside ({why}).")
            self._judged.look_from_outside()
        elif port.program and not port.program.followed:
            paired.notes.append("The calls of the port's modules could not be followed.")

    def report(self, forward: "_Pass | None" = None) -> Verification:
        """`forward` is the pass before, if this is the backward one."""
        judged, paired, run, pairing = self._judged, self.paired, self._run, self.pairing
        faults = self._faults(pairing, forward or self) if pairing else []
        modules = _agreements(judged.matched)
        faulty = [it.module for fault in faults for it in fault.occurrences]
        padded = doubts.padding_that_mattered(self._padding, judged.errors)
        notes = [*run.gaps, *paired.notes, *padded]
        differs, reasons = bool(faults or judged.wrong or paired.unpaired), []
        dtypes, rounding = casts.narrow_dtypes(pairing) if pairing else [], None
        if differs:
            sizes = doubts.inputs_of_other_sizes(self.port.model, run)
            notes = [*(it.text for it in paired.unpaired), *sizes, *notes]
        else:
            reasons = [*paired.doubts, *doubts.weaknesses(paired, run)]
            notes = [*reasons, *notes]
            if dtypes or run.rounding:
                rounding = Rounding(judged.error if dtypes else 0.0, run.rounding)
        is_inner = all(it.phase in ("forward", "backward") for it in faults)
        return Verification(
            ok=not (differs or reasons),
            error=None if any(it.value for it in paired.unpaired) else judged.error,
            faults=faults,
            unchecked=_unchecked(pairing.program, [*modules, *faulty]) if pairing else [],
            modules=modules,
            precision=narrowest([*dtypes, run.precision]),
            notes=notes,
            rounding=rounding,
            _is_inconclusive=bool(reasons),
            _is_complete=judged.is_complete,
            _outputs_agree=is_inner and not judged.wrong,
            _trail=sorted((it.index, it.module, x) for it, x in judged.matched.items() if it.live),
        )

    def _faults(self, pairing: Pairing, forward: "_Pass") -> list[Fault]:
        """A gradient that only one side stops takes the place of its consequences."""
        judged, found = self._judged, self._judged.findings
        wrong = [it for it in judged.wrong if it.node and it.node.phase in ("backward", "update")]
        is_backward = found[0].node.phase == "backward" if found else bool(wrong)
        if wrong and (is_backward or forward is not self):
            self.paired.notes.append(f"It differs in {labels(it.name for it in wrong)}.")
        if forward.pairing and (is_backward or (found and forward is not self)):
            names = {f"gradient/{it.name}" for it in wrong}
            owners = [node for name, node in pairing.program.owners.items() if name in names]
            owners = owners or [it.before for it in pairing.program.changes.values()]
            error = max((judged.errors[it] for it in wrong), default=None)
            stops = stopped_on_one_side(forward.pairing, owners, error)
            if stops:
                return faults_of(stops, Lines(forward.port.model, forward.pairing), forward.pairing)
        return faults_of(found, Lines(self.port.model, pairing), pairing)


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
