"""Turns findings into faults: one for each mistake, however many layers and steps repeat it."""

import bisect
import collections
import dataclasses
import os
from collections.abc import Sequence

from paramtree._models.lines import Site
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node, Program
from paramtree._verify.findings import Finding
from paramtree._verify.lines import Lines
from paramtree._verify.report import Fault, Occurrence

_MOST_LINES = 8
_STEPS_AFTER = 8


@dataclasses.dataclass
class _Mistake:
    findings: list[Finding]
    lines: list[str]


def faults_of(findings: Sequence[Finding], lines: Lines, pairing: Pairing) -> list[Fault]:
    """Joins findings that repeat each other, or that the same lines can explain."""
    if any(it.node.phase == "forward" for it in findings):  # Wrong values make wrong statistics.
        findings = [it for it in findings if it.node.phase != "state"]
    mistakes: list[_Mistake] = []
    mistake_of: dict[Finding, _Mistake] = {}
    for finding in sorted(findings, key=lambda it: (it.first is not None, it.node.index)):
        mistake = mistake_of.get(finding.first or finding)
        if mistake is None:
            own = lines.of(finding)
            mistake = next((it for it in mistakes if _is_same(it, finding, own)), None)
            # If the two were lost for a while, nothing shows that it is more than a consequence.
            is_sure = finding.confirmed and all(it.findings[0].error for it in mistakes)
            if mistake is None and mistakes and not (is_sure or finding.cause.is_exact):
                continue
            if mistake is None:
                mistake = _Mistake([], own)
                mistakes.append(mistake)
        mistake.findings.append(finding)
        mistake_of[finding] = mistake
    return [_fault(mistake, pairing) for mistake in mistakes]


def _is_same(mistake: _Mistake, finding: Finding, lines: Sequence[str]) -> bool:
    first, cause = mistake.findings[0].cause, finding.cause
    if first.is_exact and cause.is_exact:
        return first.kind == cause.kind and mistake.lines == lines
    if first.is_exact or cause.is_exact:
        return mistake.lines[:1] == lines[:1] and not (first.is_of_weights or cause.is_of_weights)
    if first.operand and cause.operand:
        return first.operand is cause.operand or not set(mistake.lines).isdisjoint(lines)
    if not cause.text and first.node.site in _sites_after(finding.node):
        return True  # The right value for an earlier node can make up for a wrong line.
    if cause.kind == "axis order" and cause.node.site in _sites_after(mistake.findings[0].node):
        return True  # The right value for the first was put in place in a guessed layout.
    shared = set(mistake.findings[0].segment).intersection(finding.segment)
    likeliest = set(mistake.lines[:_MOST_LINES]).intersection(lines[:_MOST_LINES])
    return bool(likeliest) or any(it.computes for it in shared)


def _sites_after(node: Node) -> set[Site | None]:
    """The expressions that a node goes through before the next product."""
    found, level = set[Site | None](), [node]
    for _ in range(_STEPS_AFTER):
        level = list({user for it in level for user in it.users if not user.is_product})
        found.update(it.site for it in level)
    return found


def _fault(mistake: _Mistake, pairing: Pairing) -> Fault:
    first = mistake.findings[0]
    cause, steps = first.cause, _steps(pairing)
    calls = _calls(pairing.program) if pairing.program.fills_a_cache else []
    occurrences = []
    for it in sorted(mistake.findings, key=lambda it: it.node.index):
        # A repeat has the first one's cause, which may be on a node in another module.
        is_own = not it.first or it.cause is not it.first.cause
        node = it.cause.node if is_own else it.node
        module = it.cause.module if is_own and it.cause.module is not None else node.module
        step, theirs = node.step, it.theirs
        if step is None and theirs and theirs.window:
            step = steps.get(theirs.window.start)
        elif step is None and node.phase == "forward":
            passed = bisect.bisect(calls, it.node.index, key=lambda call: call[0])
            step = calls[passed - 1][1] if passed else None
        reference_module = theirs.module if theirs else None
        occurrences.append(Occurrence(module, step, reference_module, it.error, it.node.index))
    module, step, reference_module, error, _ = occurrences[0]
    return Fault(
        module=module,
        step=step,
        line=mistake.lines[0] if mistake.lines else None,
        reference_module=reference_module,
        error=error,
        cause=cause.text,
        rules=list(dict.fromkeys(rule for it in mistake.findings for rule in it.cause.rules)),
        facts=[*_dropped(first), *cause.facts],
        lines=mistake.lines[:_MOST_LINES],
        reference_line=first.reference_line,
        operations=list(first.operations),
        where=first.where,
        phase=cause.phase or first.node.phase,
        occurrences=list({it[:3]: it for it in reversed(occurrences)}.values())[::-1],
        _arrays=first.arrays,
    )


def _dropped(finding: Finding) -> list[str]:
    site = finding.dropped and finding.dropped.site
    if not site:
        return []
    made = f"{os.path.basename(site.file)}:{site.line}"
    return [f"The port makes a value at {made} that it never uses. The reference does use it."]


def _calls(program: Program) -> list[tuple[int, int | None]]:
    """The index of each layer's product, with which call it is if that layer has several."""
    products = [it for it in program.nodes if it.is_product and it.step is None]
    uses = [(it, s.origin) for it in products for s in it.inputs if s.origin.weight is not None]
    totals, seen = collections.Counter(weight for _, weight in uses), collections.Counter[Node]()
    calls = []
    for product, weight in uses:
        calls.append((product.index, seen[weight] if totals[weight] > 1 else None))
        seen[weight] += 1
    return calls


def _steps(pairing: Pairing) -> dict[int, int]:
    """The number of each step of a loop in Python, by the first position that it works on."""
    if any(node.op == "shard" for node in pairing.program.nodes):
        return {}
    values = [it.value for node, it in pairing.matches.items() if node.live and node.computes]
    starts = sorted({it.window.start for it in values if it.window})
    return {start: step for step, start in enumerate(starts)}
