"""Goes through a port in the order of execution, pinning matches and noting where it goes wrong."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._running.arrays import Moments, as_numbers
from paramtree._running.matching import SIMILAR, Match, slices
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node, Program, ancestors, stream
from paramtree._running.rounding import few_roundings
from paramtree._running.run import Value, Window
from paramtree._verify import findings, recovery
from paramtree._verify.causes.case import Case
from paramtree._verify.causes.constants import stated_epsilon
from paramtree._verify.causes.explain import in_the_weights
from paramtree._verify.findings import Finding
from paramtree._verify.output import Output
from paramtree._verify.report import labels
from paramtree._verify.suspects import Suspect, is_reordered

_PRODUCT = 16
_LOST = 6 * _PRODUCT
"""A segment is lost at this length, in which a product counts `_PRODUCT`, and other values 1."""
_CURVED = ("rsqrt", "sqrt", "exp", "tanh", "erf", "erfc", "logistic")
_NO_MATCH = 0.05
"""A value that is further from a node is no match in any case."""
_PATIENCE = 4
_MOST_SEARCHES = 12
"""The walk stops searching after this many searches that have found no new mistake."""
_NEARLY_ZERO, _ROUNDED_ZERO = 1e-3, 1e-5
"""Adam divides by the gradient. So the change is not judged where that is below this share of its
own array's size, or of the largest gradient's."""
_NEXT_STAGE = {"forward": ("backward", "update"), "backward": ("update",), "update": ("forward",)}
"""After a fault in one phase, what these compute is only its consequence."""


class _Position(NamedTuple):
    """Where a node stands in its segment."""

    since: int = -1
    """The latest of the reference's values that the segment starts from."""
    length: int = 0
    near: frozenset[Node] = frozenset()
    """The nodes in it that came close to a value."""
    is_lost: bool = False
    """Whether a search for a fault before it has already failed."""


class Walk:
    """One pass over a port. After a fault it goes back to it, and on from the right value.

    Args:
        pairing: The port and the reference.
        outputs: The results that are compared.
        suspected: Those of them that may be wrong. Without any, only a fault that a match hides is
            looked for.
        shapeless: The results that have another shape than the reference's.
    """

    def __init__(
        self,
        pairing: Pairing,
        outputs: Sequence[Output],
        suspected: Collection[Output],
        shapeless: Sequence[Node],
    ) -> None:
        self.findings: list[Finding] = []
        self.errors: dict[Node, float] = {}
        """The error of each node that has a match."""
        self.output_errors: dict[Output, float] = {}
        self._silenced: list[Node] = []
        self._blurred: list[Node] = []
        self._forgiven: dict[Output, float] = {}
        self._pairing, self._suspected = pairing, set(suspected)
        self._outputs = collections.defaultdict(list)
        for output in outputs:
            self._outputs[output.node].append(output)
        self._needed = set(ancestors([*shapeless, *(it.node for it in outputs if it.node)]))
        self._searched = set(ancestors([*shapeless, *(it.node for it in suspected if it.node)]))
        self._untrained = _first_changes_of_untrained(pairing.program, outputs)
        self._positions: dict[Node, _Position] = {}
        self._near: dict[Node, Match] = {}
        self._known: dict[Hashable, Finding] = {}
        self._passed: dict[Hashable, list[Node]] = collections.defaultdict(list)
        self._ahead: dict[Hashable, tuple[int, Window]] = {}
        self._epsilons_seen: set[Hashable] = set()
        self._spared: collections.Counter[Hashable] = collections.Counter()
        self._largest_gradient = 0.0
        self._has_updated = False
        self._vain_searches = 0
        self.is_complete = False
        """Whether it came to the end, and knew at each point which values the port should have."""

    def run(self, advance: Callable[[int], None]) -> None:
        nodes, at, furthest = self._pairing.program.nodes, 0, 0
        while at < len(nodes) and not self._is_consequence(nodes[at]):
            wrong = self._visit(nodes[at])
            at = min((node.index for node in wrong), default=at + 1)
            if at > furthest:
                advance(nodes[furthest].nbytes)
                furthest = at
        is_sure = all(it.confirmed for it in self.findings)
        self.is_complete = at == len(nodes) and is_sure and not self._pairing.set_aside

    def doubts(self) -> list[str]:
        """Names the parts of the port in which a mistake would not have shown."""
        found = []
        if self._silenced:
            found.append(
                f"Nothing could show a mistake in {labels(it.module for it in self._silenced)}, "
                "whose result has no match and is multiplied by zeros. Give those weights random "
                "values."
            )
        if self._blurred:
            found.append(
                f"In {labels(it.module for it in self._blurred)}, the rounding of the weights "
                "could hide a mistake of about 1%. Verify it with weights in float32."
            )
        if self._forgiven:
            output, error = next(iter(self._forgiven.items()))
            found.append(
                f"Widened to float32, {output.name or 'the output'} is still off by {error:.1e}, "
                "at or beside what looks like a mask or padding. Verify it in float32."
            )
        return found

    def _note_forgiven(self, output: Output, array: Array) -> None:
        """Notes an error that a search would put down to masks or padding, as inside a port.

        In an output these count. Only a narrow port needs this, since its real call shows little.
        """
        pairing, error = self._pairing, output.error_but_for_masks(array)
        is_larger = error > 4 * max(pairing.tolerance, pairing.error(array, output.match))
        if is_larger and output.node and not pairing.agrees(output.node, error):
            self._forgiven[output] = error

    def _note_blur(self, node: Node, error: float) -> None:
        """Notes a function that is judged only together with weights that have lost digits."""
        pairing = self._pairing
        if pairing.inexact and error > 4 * pairing.tolerance and node in self._needed:
            segment = pairing.segment(node, whole=True)[:-1]
            forward = [it for it in segment if it.live and it.phase == "forward"]
            curved = [it for it in forward if it.op in _CURVED]
            self._blurred += [it for it in curved if not it.place.library.endswith("Norm")][:1]

    def _is_consequence(self, node: Node) -> bool:
        if not self.findings or not (node.is_product or node.op == "change"):
            return False
        first = self.findings[0]
        is_later = node.index > first.node.index
        return first.confirmed and is_later and node.phase in _NEXT_STAGE.get(first.node.phase, ())

    def _visit(self, node: Node) -> list[Node]:
        """Looks for a node's match. Returns the nodes that were found wrong, if any."""
        pairing = self._pairing
        if node in pairing.matches:
            index = pairing.matches[node].value.index
            self._positions[node] = _Position(index if node.live else -1)
            return []
        position = self._positions[node] = self._position(node)
        self._has_updated |= node.op == "change" and node.phase == "update"
        is_gradient = node.phase == "backward" and any(it.phase == "update" for it in node.users)
        if is_gradient and node.is_float:
            size = Moments.of(pairing.array(node)).rms
            self._largest_gradient = max(self._largest_gradient, size)
        wrong = [it for output in self._outputs.get(node, ()) for it in self._check(output)]
        if node in self._untrained and pairing.array(node).any():
            case = Case(pairing, node, self._untrained[node].match)
            self._note(self._finding(case, confirmed=True))
            wrong = self._pin([Suspect(node, case.match)])
        if not wrong and node.comparable and node not in pairing.values.pins:
            wrong = self._compare(node)
        if not wrong and node not in pairing.matches and node.live and node.has_numbers:
            is_lost = node.comparable and position.length >= _LOST
            is_due = is_gradient and node in self._searched and position.length >= _PRODUCT
            if (is_lost or is_due) and node.phase == "backward" and self._only_sums_agree:
                self._give_up(node)
            elif is_lost:
                wrong = self._search(node)
            elif is_due:
                # If its weight has its elements in another order, then so has it.
                wrong = [] if is_reordered(pairing, node) else self._recover(node, guess=False)
        pairing.values.release(node.index)
        return wrong

    @functools.cached_property
    def _only_sums_agree(self) -> bool:
        """Whether each weight's first gradient has no match, although a sum of its gradients has.

        So it is if one side divides each microbatch's loss by their number, and the other the sum.
        """
        pairing = self._pairing
        ways = [_update_of(it.node) for it in pairing.program.changes.values()]
        ways = [(gradients, updates) for gradients, updates in ways if gradients]
        if not ways or any(len(gradients) < 2 for gradients, _ in ways):
            return False
        wanted = {node for gradients, updates in ways for node in (gradients[0], *updates)}
        sizes, matched = {}, set()
        for node, array in stream(ancestors(wanted)):
            if node in wanted and node.is_float:
                sizes[node] = Moments.of(as_numbers(array)).rms
                found = pairing.closest(as_numbers(array), -1, hard=False)
                equal = [it for it in found if it.distance <= 4 * pairing.tolerance]
                if any(it.value.phase == "backward" for it in equal):
                    matched.add(node)
        rounded = _ROUNDED_ZERO * max(sizes[gradients[0]] for gradients, _ in ways)
        return all(
            gradients[0] not in matched and not matched.isdisjoint(updates)
            for gradients, updates in ways
            if not sizes[gradients[0]] < rounded
        )

    def _position(self, node: Node) -> _Position:
        sources = [
            self._positions[it]
            for it in node.inputs
            if it.phase != "update" or node.phase == "update"
        ] or [_Position()]
        step = _PRODUCT if node.is_product else node.comparable
        if len(sources) == 1 and not step:
            return sources[0]
        return _Position(
            max(it.since for it in sources),
            max(it.length for it in sources) + step if node.live and node.phase != "update" else 0,
            frozenset().union(*(it.near for it in sources)),
            any(it.is_lost for it in sources),
        )

    def _compare(self, node: Node) -> list[Node]:
        pairing, position = self._pairing, self._positions[node]
        array = pairing.array(node)
        # What has led to matches several times without having one, the reference does not compute.
        hard = self._spared[_signature(node)] < _PATIENCE
        since = position.since if node.live else None
        found = pairing.closest(array, since, self._slices_as_before(node), hard=hard)
        # An operation that changes nothing, as a weight of zeros does, stays in the segment.
        found = [it for it in found if not self._is_its_operand(node, it)]
        found = [it for it in found if not self._is_of_earlier_step(node, it)]
        if found and self._is_unfinished(node, found[0]):
            return []
        if found and node in self._needed and node.place.call not in self._epsilons_seen:
            self._epsilons_seen.add(node.place.call)
            cause = stated_epsilon(pairing, node, found[0])
            if cause:
                self._note(findings.explained(Case(pairing, node, found[0]), cause))
                return self._pin([Suspect(node, found[0])])
        known = self._known.get(_signature(node)) if node in self._needed else None
        # An error as large as a known fault's needs no test for noise.
        is_like_known = known and known.error and found and found[0].distance > known.error / 4
        if not is_like_known or pairing.padding.may_apply(node.shape):
            match = pairing.match(node, found)
            if match:
                return self._accept(node, match)
        wrong = self._repeats(node, known) if known else []
        for suspect in wrong:
            self._note(self._finding(Case(pairing, node, suspect.match), confirmed=True))
        if wrong:
            return self._pin(wrong)
        if not known and node in self._searched:
            self._passed[_signature(node)].append(node)
        if found and found[0].distance < SIMILAR and node.live and node in self._needed:
            self._near[node] = found[0]
            self._positions[node] = position._replace(near=position.near | {node})
        elif not found and node.op in ("mul", "dot_general", "conv_general_dilated"):
            self._note_zeros(node)
        return []

    def _slices_as_before(self, node: Node) -> Iterator[Value]:
        """Yields what a node is a slice of, if it lies as far ahead as for its line's last node."""
        pairing = self._pairing
        if _signature(node) in self._ahead:
            ahead, window = self._ahead[_signature(node)]
            at = self._positions[node].since + ahead
            if 0 <= at < len(pairing.run.values):
                parts = slices(pairing.run.values[at], node.size, window)
                yield from (it for it in parts if not pairing.node_with(it))

    def _repeats(self, node: Node, known: Finding) -> list[Suspect]:
        """The right value for a node, if it is wrong as another from the same line was."""
        pairing = self._pairing
        assert known.match is not None
        if not node.live and np.array_equal(pairing.array(node), known.arrays[0]):
            return [Suspect(node, known.match)]
        if _length(pairing.segment(node)) > _length(known.segment):
            return []
        wrong = recovery.repeated(pairing, node, known.match, known.ahead)
        return [it for it in wrong if pairing.error_at(node, it.match) > pairing.tolerance]

    def _is_its_operand(self, node: Node, match: Match) -> bool:
        holder = self._pairing.node_with(match.value)
        is_latest = match.value.index == self._positions[node].since
        return bool(is_latest and holder and holder.size == node.size and node.computes)

    def _is_of_earlier_step(self, node: Node, match: Match) -> bool:
        """Whether a node repeats an earlier position's result, as a wrong mask can make it."""
        pairing, window = self._pairing, match.value.window
        if not (window and node.live and node.computes):
            return False
        done = pairing.slices.get(match.value.index, ())
        if not any(it.start <= window.start and window.stop <= it.stop for it in done):
            return False
        own = pairing.window_of(pairing.anchors(pairing.segment(node)))
        return bool(own and own.length == window.length and own.start >= window.stop)

    def _note_zeros(self, node: Node) -> None:
        pairing = self._pairing
        has_weight = any(it.origin.weight is not None for it in node.inputs)
        is_used = node.live and node.phase == "forward" and node in self._needed
        if has_weight and is_used and not pairing.array(node).any():
            products = [it for it in pairing.segment(node)[:-1] if it.is_product]
            self._silenced += [it for it in products if pairing.array(it).any()][:1]

    def _is_unfinished(self, node: Node, match: Match) -> bool:
        """Whether the next operation, such as adding a bias, brings a node closer to a value."""
        pairing, users = self._pairing, node.users
        if len(users) != 1 or not pairing.tolerance < match.distance <= _NO_MATCH:
            return False
        (user,) = users
        if not (user.comparable and user.op in ("add", "mul") and user.shape == node.shape):
            return False
        if any(source.live and source.index > node.index for source in user.inputs):
            return False
        return pairing.error_at(user, match) <= pairing.error_at(node, match)

    def _accept(self, node: Node, match: Match) -> list[Node]:
        pairing = self._pairing
        near = sorted(self._positions[node].near, key=lambda it: it.index)
        suspects = [Suspect(it, self._near[it]) for it in near if it not in pairing.matches]
        # After an update, the weights differ wherever Adam has divided rounding by rounding.
        # And a derivative has many forms, whose parts may resemble each other by chance.
        suspects = [it for it in suspects if it.match.value.phase == node.phase == "forward"]
        if suspects and not self._has_updated and not pairing.program.owners:
            wrong = self._settle(recovery.hidden(pairing, node, match, suspects))
            if wrong:
                return wrong
        if self._positions[node].is_lost and not self.findings:
            self._vain_searches = 0  # The port only took another way to the same value.
        proved = ancestors([node], self._is_settled)
        pairing.proved.update(proved)
        self._spared.update(_signature(it) for it in proved[:-1] if it.comparable)
        self._spared[_signature(node)] = -len(pairing.program.nodes)
        if match.value.window and node.live:
            ahead = match.value.index - self._positions[node].since
            self._ahead[_signature(node)] = ahead, match.value.window
        self._note_blur(node, match.distance)
        pairing.pin(node, match)
        self.errors[node] = match.distance
        return self._visit(node)

    def _is_settled(self, node: Node) -> bool:
        return node in self._pairing.proved or node in self._pairing.matches

    def _search(self, lost: Node) -> list[Node]:
        pairing, wrong = self._pairing, []
        # The node may be in a branch that a mistake has left unused, and still follow from one.
        products = (it for it in pairing.segment(lost) if it.is_product)
        if lost in self._searched or not self._searched.isdisjoint(products):
            is_first = not self._positions[lost].is_lost
            wrong = self._recover(lost, guess=is_first)
            if is_first and not wrong and self._vain_searches < _MOST_SEARCHES:
                wrong = self._settle(recovery.evident(pairing, lost), confirmed=False)
        if not wrong:
            self._give_up(lost)
        return wrong

    def _recover(self, lost: Node, *, guess: bool = True, confirmed: bool = True) -> list[Node]:
        if self._vain_searches >= _MOST_SEARCHES:
            return []
        known = len(self._known)
        wrong = recovery.recover(self._pairing, lost, guess=guess)
        pinned = self._settle(wrong, confirmed=confirmed)
        if len(self._known) == known:
            self._vain_searches += 1
        return pinned

    def _give_up(self, lost: Node) -> None:
        """Goes on from the port's own values, so that no segment grows without bound."""
        pairing = self._pairing
        for node in pairing.segment(lost):
            is_used_later = node is lost or node.last_use > lost.index
            if is_used_later and node.live and node.inputs and node.has_numbers:
                pairing.put_aside(node)
                self._positions[node] = _Position(self._positions[node].since, is_lost=True)

    def _check(self, output: Output) -> list[Node]:
        """Finds a fault behind a result that still differs when the walk comes to it."""
        pairing, node = self._pairing, output.node
        assert node is not None
        if output.kind == "gradient" and output not in self._suspected:
            return []
        if output.kind == "change" and self._largest_gradient:
            output.match = output.match._replace(counted=self._certain(node))
        array = pairing.array(node)
        error = self.output_errors[output] = output.error(array)
        if output not in self._suspected:
            return []
        self._note_blur(node, error)
        if output.kind == "change":
            return self._check_change(output, array, error)
        self._forgiven.pop(output, None)
        if output.zero and Moments.of(array - output.match.array()).rms < output.zero:
            return []
        if pairing.agrees(node, error):
            return []
        if error < SIMILAR and pairing.fit_literals(node, output.match):
            return []
        if pairing.is_widened:
            self._note_forgiven(output, array)
        wrong = self._recover(node, confirmed=node.phase == "forward")
        if wrong:
            return wrong
        return self._settle(recovery.narrow(pairing, Suspect(node, output.match)), confirmed=False)

    def _check_change(self, output: Output, array: Array, error: float) -> list[Node]:
        pairing, node = self._pairing, output.node
        assert node is not None
        if output.is_same_change(array):
            return []
        wrong = [Suspect(node, output.match)]
        # The mistake may be before the update, if its gradient or its statistics have no match.
        if any(it.live and it.computes and it.phase != "update" for it in pairing.segment(node)):
            if pairing.agrees(node, error):
                return []
            wrong = recovery.narrow(pairing, wrong[0])
        if wrong[0].node.phase not in ("update", "state"):
            return self._settle(wrong)
        self._note(self._finding(Case(pairing, node, output.match), confirmed=True))
        return self._pin([Suspect(node, output.match)])

    def _certain(self, change: Node) -> Array | None:
        """Where none of the gradients behind a weight's change was nearly zero."""
        gradients, alike = _update_of(change)
        certain = np.ones(change.shape, bool)
        divides = any(it.op in ("sqrt", "rsqrt", "sign", "abs") for it in alike)
        for node in gradients:
            sizes = np.abs(self._pairing.array(node))
            own, rounded = Moments.of(sizes).rms, _ROUNDED_ZERO * self._largest_gradient
            if 0 < own < rounded:
                return np.zeros(change.shape, bool)
            if divides:
                certain &= ~((sizes > 0) & (sizes < max(_NEARLY_ZERO * own, rounded)))
        return None if certain.all() else certain

    def _settle(self, wrong: Sequence[Suspect], *, confirmed: bool = True) -> list[Node]:
        """Notes the faults, and pins their nodes to the reference's values."""
        pairing = self._pairing
        for node, match, _ in wrong:
            error = pairing.error_at(node, match)
            # Libraries' kernels differ by a few more roundings than the port's own code shows.
            slight = node.is_float and error < 4 * min(pairing.tolerance, few_roundings("float32"))
            if slight or pairing.agrees(node, error) or self._agrees_unpinned(node, match, error):
                self.errors[node] = 0.0
            elif node in self._needed:
                self._note(self._finding(Case(pairing, node, match), confirmed=confirmed))
        return self._pin(wrong)

    def _finding(self, case: Case, *, confirmed: bool) -> Finding:
        known = self._known.get(_signature(case.node))
        if known and known.error:
            value = case.match.value
            again = dataclasses.replace(
                known,
                node=case.node,
                segment=case.segment,
                theirs=value,
                error=case.error,
                match=case.match,
                arrays=(case.array if not case.node.live else None, None),
                ahead=value.index - self._pairing.since(case.segment),
                first=known.first or known,
            )
            if known.cause.is_of_weights or known.cause.rules:  # Each layer has its own weights.
                cause = in_the_weights(case)
                if cause and cause.kind == known.cause.kind:
                    return dataclasses.replace(again, cause=cause)
            elif case.error < 100 * known.error or case.node.op == "change":
                return again
        first = self.findings[0].theirs if self.findings else None
        if first and first.window and not case.match.value.window:
            confirmed = False  # No step makes a whole.
        if self._has_updated and case.node.phase != "update":
            confirmed = False  # The weights differ wherever Adam has divided rounding by rounding.
        finding = findings.explained(case, confirmed=confirmed)
        is_after_gap = any(s in self._pairing.set_aside for it in case.segment for s in it.inputs)
        if is_after_gap and not finding.cause.text:
            return findings.unmatched(self._pairing, case.node, case.match.value)
        return finding

    def _note(self, finding: Finding) -> None:
        self.findings.append(finding)
        if finding.match:
            self._known[_signature(finding.node)] = finding

    def _earlier(self, node: Node) -> list[Node]:
        """The nodes that a wrong node's line made before it, and that may be as wrong."""
        passed = self._passed.pop(_signature(node), [])
        return [it for it in passed if not self._is_settled(it)]

    def _pin(self, wrong: Sequence[Suspect]) -> list[Node]:
        for node, match, _ in wrong:
            self._pairing.pin(node, match)
        if wrong:
            self._pairing.forget()
        return [it for suspect in wrong for it in (suspect.node, *self._earlier(suspect.node))]

    def _agrees_unpinned(self, node: Node, match: Match, error: float) -> bool:
        """Whether the error came from a pin to a value that was close to a node by chance."""
        pairing = self._pairing
        if not error < 100 * pairing.tolerance:
            return False
        freed, last = set[Node](), [node]
        for _ in range(3):
            before = (anchor for it in last for anchor in pairing.anchors(pairing.segment(it)))
            last = [it for it in before if it in self.errors and it.inputs and it not in freed]
            freed.update(last)
            nodes = ancestors([node], lambda it: it in pairing.values.pins and it not in freed)
            array = pairing.values.trial(nodes, {anchor: anchor.compute for anchor in freed})
            after = pairing.error(array, match)
            if after < error / 2 and pairing.agrees(node, after):
                return True
        return False


def _first_changes_of_untrained(program: Program, outputs: Sequence[Output]) -> dict[Node, Output]:
    """The first of several changes of each weight that the reference leaves as it is.

    All later steps differ through it, so it must be seen before them.
    """
    firsts = {it.node: it.earlier[0] for it in program.changes.values() if it.earlier}
    return {
        firsts[it.node]: it for it in outputs if it.node in firsts and it.match.value.op == "zeros"
    }


def _update_of(change: Node) -> tuple[list[Node], list[Node]]:
    """The gradients behind a weight's change, and an optimizer's nodes of its shape, in order."""
    alike = ancestors([change], lambda it: it.phase != "update" or it.shape != change.shape)
    sources = {source for it in alike for source in it.inputs}
    gradients = [it for it in sources if it.phase == "backward" and it.shape == change.shape]
    return sorted(gradients, key=lambda it: it.index), alike


def _signature(node: Node) -> Hashable:
    """Equal for the nodes that one expression makes in each layer or step."""
    return node.place.call or node.index, node.op, node.phase


def _length(segment: Sequence[Node]) -> int:
    return sum(node.comparable and node.live for node in segment)
