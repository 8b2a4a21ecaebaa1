"""Decides which results of a real call are wrong, and which are only rounded."""

import collections
import math
from collections.abc import Sequence

from paramtree._core.runtime.progress import progress
from paramtree._running.arrays import Moments
from paramtree._running.pairing import Pairing
from paramtree._running.primitives import CannotFollowError
from paramtree._running.program import Node
from paramtree._running.rounding import LARGEST, MARGIN, few_roundings
from paramtree._verify import casts, findings
from paramtree._verify.findings import Finding
from paramtree._verify.output import NEGLIGIBLE, REAL_CHANGE, Output, Paired, evaluated
from paramtree._verify.walk import Walk

_SURELY_ROUNDING = 10
"""An error in the outputs of this many times a value's tolerance needs no test for noise."""
_BOTH_WAYS = 4
"""A gradient has the roundings of the way there and of the way back, which magnifies them."""
_TRUSTED = 1e-3
"""A model that magnifies float32's rounding beyond this shows little."""
_TINY = 100 * NEGLIGIBLE
"""Below this share of the largest gradient, rounding may make an error of any size."""


class Judgement:
    """The errors of a port's results, and what is found behind them.

    Args:
        paired: The results. Its doubts and notes are added to.
        pairing: The port and the reference, or None if the port could not be unrolled.
        rtol: The error that the user accepts.
    """

    def __init__(self, paired: Paired, pairing: Pairing | None, rtol: float | None) -> None:
        self._paired, self._rtol = paired, rtol
        self._precision = pairing.precision if pairing else "float32"
        self._tiny = _tiny_gradients(paired.outputs)
        self.errors = {it: it.real_error() for it in paired.outputs if it.kind != "change"}
        self.wrong = [it for it in self.errors if not self._is_surely_right(it)]
        self.findings: list[Finding] = []
        self.matched: dict[Node, float] = {}
        """The error of each node that has a match."""
        self.is_complete = False
        """Whether all of the port but its faults was seen to agree."""

    @property
    def error(self) -> float | None:
        """That of the worst result. A gradient that is nearly zero counts only if it is wrong."""
        counted = [it for it in self.errors if it not in self._tiny or it in self.wrong]
        return max((self.errors[it] for it in counted), default=None)

    def look_inside(self, pairing: Pairing) -> None:
        """Walks through the port. Raises CannotFollowError if a real call does otherwise."""
        outputs = self._paired.outputs
        changes = [it for it in outputs if it.kind == "change"]
        suspected = outputs if pairing.is_widened else [*self.wrong, *changes]
        shapeless = {it.node: it.value for it in self._paired.unpaired if it.node}
        if pairing.program.owners and not suspected:
            return  # The forward pass has been followed, and the gradients are right.
        walk = Walk(pairing, outputs, suspected, list(shapeless))
        with progress("Verifying", sum(node.nbytes for node in pairing.program.nodes)) as advance:
            walk.run(advance)
        self.findings, self.matched = list(walk.findings), walk.errors
        self.is_complete = walk.is_complete and bool(walk.findings)
        self._paired.doubts += walk.doubts()
        # Only the walk knows where a gradient is too near zero for its change to count.
        has_fault = any(it.confirmed for it in self.findings)
        for output in (it for it in changes if it in walk.output_errors):
            if output.real is not None and not has_fault:
                self.errors[output] = output.real_error()
                if not self._is_surely_right(output):
                    self.wrong.append(output)
            elif output.node in pairing.matches:
                self.errors[output] = walk.output_errors[output]
        if pairing.is_widened:
            self._judge_narrow(pairing)
        else:
            self._judge(pairing, walk)
            goals = {it.node: it.match.value for it in self.wrong if it.node}
            shapeless = goals | shapeless
        if shapeless and not self.findings:
            self.findings.append(findings.unmatched(pairing, *next(iter(shapeless.items()))))

    def look_from_outside(self) -> None:
        """Judges by the results alone. A small error may then be rounding or may be a mistake."""
        self.findings, self.matched = [], {}
        for output in (it for it in self._paired.outputs if it.real is not None):
            self.errors.setdefault(output, output.real_error())
        self.wrong = [it for it in self.errors if not self._is_surely_right(it)]
        if self._rtol is not None or not self.wrong or any(it.is_integer for it in self.wrong):
            return
        error = max(self.errors[it] for it in self.wrong)
        if error <= _SURELY_ROUNDING * max(few_roundings(it.real.dtype) for it in self.wrong):
            self.wrong = []
            self._paired.doubts.append(
                f"An error of {error:.1e} may be rounding or a mistake. Verify it in float32, or "
                f"accept it with rtol={2 * error:.0e}."
            )

    def _is_surely_right(self, output: Output) -> bool:
        error = self.errors[output]
        if output.is_integer:
            return error == 0
        if self._rtol is not None:
            return error <= self._rtol
        if output.kind == "change":
            return error <= REAL_CHANGE
        is_gradient = output.node is not None and output.node.phase in ("backward", "update")
        roundings = _SURELY_ROUNDING * (_BOTH_WAYS if is_gradient else 1)
        return error <= min(roundings * few_roundings(self._precision), 0.01)

    def _judge(self, pairing: Pairing, walk: Walk) -> None:
        """Checks the evaluation against the real call, and clears what rounding explains."""
        surely = _SURELY_ROUNDING * pairing.tolerance
        # Where both agree with the reference, they agree with each other.
        strayed = [it for it, error in walk.output_errors.items() if error > surely]
        strayed = [it for it in strayed if it.kind != "change" and it not in self._tiny]
        checked = list(dict.fromkeys([*self.wrong, *strayed]))
        if any(it.node.op == "change" for it in self.findings):
            checked = [it for it in checked if it.kind == "output"]
        plain = dict(evaluated(checked))
        gaps = {it: it.gap(plain[it], it.real_array()) for it in checked}
        unclear = [it for it in checked if gaps[it] > max(surely, self.errors[it] / 10)]
        has_fault = any(it.confirmed for it in self.findings)
        tested = unclear if has_fault else checked
        noisy = dict(evaluated(tested, pairing.with_noise))
        for output in tested:
            limit = MARGIN * output.gap(noisy[output], plain[output])
            if output not in self._tiny:
                # A fault, such as a division by nearly zero, may magnify rounding to any size.
                is_chaotic = has_fault and min(limit, self.errors[output]) > LARGEST
                limit = min(limit, LARGEST)
                if output in unclear and gaps[output] > limit and not is_chaotic:
                    raise CannotFollowError(f"it came out {gaps[output]:.0e} from a real call")
            is_excused = self._rtol is None and not output.is_integer
            if output in self.wrong and is_excused and self.errors[output] <= limit:
                self.wrong.remove(output)
                if self.errors[output] > _TRUSTED and output not in self._tiny:
                    self._paired.doubts.append(
                        f"Rounding can explain the error of {self.errors[output]:.1e} in "
                        f"{output.name or 'the output'}, and could hide a mistake as large. Use "
                        "other inputs, or accept it with rtol=."
                    )
        if not self.wrong:
            self.findings = [it for it in self.findings if it.confirmed]

    def _judge_narrow(self, pairing: Pairing) -> None:
        """Judges the rounding of a port whose widened arithmetic the walk has judged."""
        if self.findings or not self.wrong:
            return
        floats = [it for it in self.wrong if not it.is_integer and it.kind != "change"]
        floats = [it for it in floats if it not in self._tiny]
        error = max((self.errors[it] for it in floats), default=0.0)
        # The forward pass shows any cast, and gradients round far more than values do.
        if floats and not pairing.program.owners:
            self.findings = casts.harmful_casts(pairing, floats, error)
        if self.findings:
            return
        start = "Widened to float32, the two agree"
        if self._rtol is not None or not math.isfinite(error):
            self._paired.notes.append(f"{start}, so the error comes from the narrow dtype.")
            return
        if any(it.is_integer for it in self.wrong):
            self._paired.doubts.append(
                f"{start}, but as it really runs, the port has other integers. Verify it in "
                "float32, or leave them out with ignore=."
            )
        elif not casts.is_rounding(pairing, floats, error):
            self._paired.doubts.append(
                f"{start}, but a real call is off by {error:.1e}, which rounding was not seen to "
                "explain. Verify it in float32."
            )
        self.wrong = []


def _tiny_gradients(outputs: Sequence[Output]) -> set[Output]:
    """Tells each gradient and moment what counts as zero, and returns those not far above it."""
    sizes: dict[tuple[str, int], dict[Output, float]] = collections.defaultdict(dict)
    for output in (it for it in outputs if it.kind != "change"):
        node = output.node
        if node and node.is_float and node.phase in ("backward", "update"):
            moments = Moments.of(output.match.array())
            power = 2 if node.phase == "update" and moments.low >= 0 else 1  # A second moment.
            sizes[node.phase, power][output] = moments.rms
    tiny = set()
    for (_, power), each in sizes.items():
        largest = max((size for size in each.values() if math.isfinite(size)), default=0)
        for output, size in each.items():
            output.zero = largest * NEGLIGIBLE**power
            if size < largest * _TINY**power:
                tiny.add(output)
    return tiny
