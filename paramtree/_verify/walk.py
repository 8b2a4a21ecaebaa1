"""Goes through a port in the order of execution, pinning twins and collecting where it diverges."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from paramtree._running.matching import Match
from paramtree._running.pairing import Pairing
from paramtree._running.program import PRODUCTS, Node, ancestors
from paramtree._running.rounding import few_roundings
from paramtree._running.run import Moments, Value, as_numbers
from paramtree._verify import recovery
from paramtree._verify.causes.case import Cause
from paramtree._verify.causes.constants import stated_epsilon
from paramtree._verify.causes.explain import explain
from paramtree._verify.outputs import Output
from paramtree._verify.suspects import Suspect

_PRODUCT = 16
_LOST = 6 * _PRODUCT
"""A stretch is lost at this length, in which a product counts `_PRODUCT` and other landmarks 1."""


class Divergence(NamedTuple):
    """A node that differs from the reference although all that it was made from agrees."""

    node: Node
    value: Value | None
    error: float | None
    cause: Cause
    confirmed: bool
    """Whether twins came back after it. If not, it may only be another way to the same result."""


class _Place(NamedTuple):
    """Where a node stands in its stretch."""

    since: int = -1
    """The latest of the reference's values that the stretch starts from."""
    length: int = 0
    near: frozenset[Node] = frozenset()
    """The nodes in it that came close to a value."""
    adrift: Node | None = None
    """If a search for a fault has already failed, the first node that it could not account for."""


class Walk:
    """One pass over a port. After a fault it goes back to it, and on from the right value."""

    def __init__(self, pairing: Pairing, outputs: Sequence[Output]) -> None:
        self.divergences: list[Divergence] = []
        self.errors: dict[Node, float] = {}
        """The error of each node that has a twin."""
        self._pairing, self._outputs = pairing, outputs
        self._places: dict[Node, _Place] = {}
        self._near: dict[Node, Match] = {}

    def run(self, advance: Callable[[int], None] = lambda _: None) -> None:
        nodes = self._pairing.program.nodes
        positions = {node: at for at, node in enumerate(nodes)}
        at = furthest = 0
        while True:
            wrong = self._visit(nodes[at]) if at < len(nodes) else self._wrong_output()
            if at == len(nodes) and not wrong:
                return
            at = min((positions[node] for node in wrong), default=at + 1)
            if at > furthest:
                advance(nodes[furthest].nbytes)
                furthest = at

    def _visit(self, node: Node) -> list[Node]:
        """Looks for a node's twin. Returns the nodes that were found wrong, if any."""
        pairing = self._pairing
        if node in pairing.twins:
            self._places[node] = _Place(pairing.twins[node].value.index if node.live else -1)
            return []
        place = self._places[node] = self._place(node)
        if not node.landmark or not node.has_numbers:
            return []
        array = pairing.array(node)
        telling = node.op == "input" or Moments.of(array).telling
        found = pairing.closest(array, place.since) if telling else []
        if found and not self._is_unfinished(node, found[0]):
            if cause := stated_epsilon(pairing, node, found[0]):
                error = pairing.error(array, found[0])
                self.divergences.append(Divergence(node, found[0].value, error, cause, True))
                pairing.pin(node, found[0])
                pairing.forget()
                return [node]
            if twin := pairing.twin(node, found):
                return self._accept(node, twin)
            if found[0].distance < 0.5:
                self._near[node] = found[0]
                self._places[node] = place._replace(near=place.near | {node})
        wrong = self._search(node) if place.length >= _LOST else []
        pairing.values.release(node.index)
        return wrong

    def _place(self, node: Node) -> _Place:
        places = [self._places[source] for source in node.inputs] or [_Place()]
        step = _PRODUCT if node.op in PRODUCTS else node.landmark
        return _Place(
            max(place.since for place in places),
            max(place.length for place in places) + step if node.live else 0,
            frozenset().union(*(place.near for place in places)),
            next((place.adrift for place in places if place.adrift), None),
        )

    def _is_unfinished(self, node: Node, match: Match) -> bool:
        """Whether the next operation, such as adding a bias, brings a node closer to a value."""
        user = node.users[0] if len(node.users) == 1 else None
        if not (user and user.landmark and user.op in ("add", "mul") and user.shape == node.shape):
            return False
        if match.distance > 0.5 or any(s.live and s.index > node.index for s in user.inputs):
            return False
        error = functools.partial(self._pairing.error, match=match)
        return error(self._pairing.values[user]) <= error(self._pairing.values[node])

    def _accept(self, node: Node, twin: Match) -> list[Node]:
        pairing = self._pairing
        near = sorted(self._places[node].near, key=lambda it: it.index)
        suspects = [Suspect(it, self._near[it]) for it in near if it not in pairing.twins]
        if suspects and (wrong := self._settle(recovery.hidden(pairing, node, twin, suspects))):
            return wrong
        pairing.pin(node, twin)
        self.errors[node] = twin.distance
        pairing.values.release(node.index)
        return self._visit(node)

    def _search(self, lost: Node) -> list[Node]:
        pairing = self._pairing
        wrong = self._settle(recovery.recover(pairing, lost))
        wrong = wrong or self._settle(recovery.evident(pairing, lost), confirmed=False)
        if not wrong:
            self._give_up(lost)
        return wrong

    def _give_up(self, lost: Node) -> None:
        """Goes on from the port's own values, so that no stretch grows without bound."""
        pairing = self._pairing
        stretch = [node for node in pairing.stretch(lost) if node.live and node.inputs]
        first = next((node for node in stretch if node.edge or node.op in PRODUCTS), lost)
        for node in stretch:
            if node is lost or node.users[-1].index > lost.index:
                pairing.values.pin(node, functools.partial(as_numbers, pairing.values[node]))
                place = self._places[node]
                self._places[node] = _Place(place.since, adrift=place.adrift or first)

    def _wrong_output(self) -> list[Node]:
        """Finds a fault behind an output that still differs at the end."""
        pairing = self._pairing
        for output in self._outputs:
            node, match = output.node, output.match
            error = pairing.error(pairing.values[node], match)
            if any(it.node is node for it in self.divergences) or pairing.agrees(node, error):
                continue
            if wrong := self._settle(recovery.recover(pairing, node)):
                return wrong
            if first := self._places[node].adrift:
                cause = Cause(
                    None, first, facts=["No value from here on agrees with the reference."]
                )
                self.divergences.append(Divergence(node, None, None, cause, confirmed=False))
                continue
            return self._settle(recovery.narrow(pairing, Suspect(node, match)), confirmed=False)
        return []

    def _settle(self, wrong: Sequence[Suspect], *, confirmed: bool = True) -> list[Node]:
        """Records the faults, and pins their nodes to the reference's values."""
        pairing = self._pairing
        for node, match, _ in wrong:
            error = pairing.error(pairing.array(node), match)
            # Libraries' kernels differ by a few more roundings than the port's own code shows.
            slight = error < 4 * min(pairing.tolerance, few_roundings("float32"))
            if slight or pairing.agrees(node, error) or self._agrees_unpinned(node, match, error):
                self.errors[node] = 0.0
            else:
                cause = explain(pairing, node, match)
                self.divergences.append(Divergence(node, match.value, error, cause, confirmed))
        for node, match, _ in wrong:
            pairing.pin(node, match)
        if wrong:
            pairing.forget()
        return [suspect.node for suspect in wrong]

    def _agrees_unpinned(self, node: Node, match: Match, error: float) -> bool:
        """Whether the error came from a pin to a value that was close to a node by chance."""
        pairing = self._pairing
        freed, last = set[Node](), [node]
        for _ in range(3 if error < 100 * pairing.tolerance else 0):
            before = (anchor for it in last for anchor in pairing.anchors(pairing.stretch(it)))
            freed.update(
                last := [it for it in before if it in self.errors and it.inputs and it not in freed]
            )
            nodes = ancestors([node], lambda it: it in pairing.values.pins and it not in freed)
            array = pairing.values.trial(nodes, {anchor: anchor.compute for anchor in freed})
            if (after := pairing.error(array, match)) < error / 2 and pairing.agrees(node, after):
                return True
        return False
