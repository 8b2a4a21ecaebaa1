"""Narrows a fault down to the lines of the user's that can hold the mistake."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from paramtree._running.calling import JaxModel
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node, Reading, ancestors, descendants
from paramtree._running.weights import read_weight
from paramtree._verify.findings import Finding
from paramtree._verify.following import Followed, fingerprint, follow, statement
from paramtree._verify.stand_ins import is_mask

_MOST_FEEDS = 3
_MOST_PARTS = 12
_DEEPEST = 4
_MOST_READINGS = 24


class Lines:
    """Chooses the lines for each finding of a port."""

    def __init__(self, model: JaxModel, pairing: Pairing) -> None:
        self._model, self._pairing = model, pairing

    def of(self, finding: Finding) -> list[str]:
        """The lines that can hold a finding's mistake, the likeliest first, one for a statement."""
        cause = finding.cause
        lines = _sites([cause.node])
        if not cause.is_exact:
            after = self._after(finding.dropped) if finding.dropped else []
            wrong = {it.index for node in finding.segment for it in (node, *node.inputs)}
            lost = {it.index for it in descendants([finding.dropped] if finding.dropped else [])}
            # A value is dropped where it is overwritten, or by the line that reads the wrong one.
            culprit = [it.line for it in self._trace.overwritten if it.node in lost][-1:]
            others = [] if culprit else self._others(finding)
            culprit += [it.line for it in after if it.node in wrong][:1]
            # A function that leaves a variable unread may have returned the wrong one.
            whole = ancestors(self._pairing.anchors(finding.segment), lambda it: it.computes)
            near = {*lost, *wrong, *(it.index for it in whole)}
            left = [it.line for it in self._trace.abandoned if it.node in near][-1:]
            following = list(dict.fromkeys(it.line for it in after))[:_MOST_FEEDS]
            lines = [*culprit, *lines, *left, *following, *others]
        statements: dict[str, str] = {}
        for line in lines:
            if line.rpartition(":")[0] in self._files:
                statements.setdefault(statement(line), line)
        return list(statements.values())

    @functools.cached_property
    def _files(self) -> set[str]:
        """The files that compute something, unlike that of a class which only holds outputs."""
        return {node.site.file for node in self._pairing.program.nodes if node.site}

    def _others(self, finding: Finding) -> Iterator[str]:
        cause, pairing, segment = finding.cause, self._pairing, finding.segment
        if cause.operand:
            is_earlier = cause.right and cause.right.index < finding.node.index
            since = cause.right.index if cause.right and is_earlier else -1
            users = descendants([cause.node], lambda it: it in segment)
            yield from _sites(it for it in users if it.computes)[:1]
            yield from self._behind(cause.operand, finding.node, segment, since)
            if cause.right and cause.right.site == cause.node.site:  # A caller may have dropped it.
                yield from map(str, cause.right.place.sites)
            yield from self._behind(cause.operand, finding.node, segment)
            return
        own = [it for it in segment[::-1] if it.inputs and it.origin.weight is None]
        doubtful = [it for it in own if it not in pairing.proved or it.live]
        callers = {statement(str(site)) for site in cause.node.place.sites}
        if cause.text:
            for line in _sites([cause.node, *cause.others]):
                # A function is fed by all its callers, but only one of them called it this time.
                yield line
                yield from sorted(self._feeds(line)[:_MOST_FEEDS], key=lambda it: it not in callers)
        tables = [s for it in segment for s in it.inputs if s.weight == "" and s.has_numbers]
        for table in dict.fromkeys(tables):
            yield from self._trace.tables.get(fingerprint(read_weight(table)), ())
        yield from _sites(doubtful)
        if cause.text and not cause.may_be_passed:
            return
        yield from self._feeds(str(cause.node.site))[:_MOST_FEEDS]
        passing = [self._behind(it, finding.node, segment) for it in pairing.anchors(segment)[::-1]]
        passing += [self._passing(source, finding.node, segment) for source in (*doubtful, *own)]
        yield from (line for rank in itertools.zip_longest(*passing) for line in rank if line)
        yield from (line for site in _sites(doubtful) for line in self._feeds(site))
        yield from _sites(own)

    def _behind(
        self,
        anchor: Node,
        user: Node,
        segment: Sequence[Node],
        since: int = -1,
        depth: int = _DEEPEST,
    ) -> list[str]:
        """The lines that lead to a value which has a match, but may not be the one that is needed.

        A table, a value that the port has twice, or a part of the same norm may have gone wrong
        further back.
        """
        pairing = self._pairing
        lines = [*self._passing(anchor, user, segment, since), *_sites([anchor])]
        if anchor not in pairing.matches or not anchor.inputs or not depth:
            return lines
        earlier = pairing.segment(anchor)
        before = pairing.anchors(earlier)[::-1]
        further = []
        for node in before:
            further += self._behind(node, anchor, earlier, since, depth - 1)
        # A slice may be the first sign of an array that was taken for a tuple.
        is_slice = pairing.matches[anchor].value.window is not None
        is_cut = is_slice and (anchor.size < user.size or depth < _DEEPEST)
        if is_cut or (anchor.module == user.module and not anchor.edge and _is_norm(anchor)):
            return further + lines
        is_twice = pairing.node_with(pairing.matches[anchor].value) is not anchor
        if is_twice or not (anchor.live and anchor.is_float) or is_mask(pairing.array(anchor)):
            return [*lines, *_sites(earlier[::-1]), *further]
        return [*lines, *_sites(earlier[::-1])]

    def _after(self, dropped: Node) -> Sequence[Reading]:
        """The readings that follow the last sight of a value that is never used."""
        forms = {dropped.index, *(it.index for it in dropped.users if it.rearranges)}
        reads = self._trace.reads
        seen = [at + 1 for at, it in enumerate(reads) if it.node in forms]
        made = next((at for at, it in enumerate(reads) if it.after >= dropped.index), len(reads))
        # What is computed from it, in vain, is no sight of it.
        last = max((at for at in seen if reads[at - 1].after <= max(forms)), default=made)
        return reads[last : last + _MOST_READINGS]

    def _feeds(self, line: str) -> Sequence[str]:
        """The lines whose numbers a line uses."""
        return self._trace.feeds.get(statement(line), ())

    def _passing(
        self, source: Node, user: Node, segment: Sequence[Node], since: int = -1
    ) -> list[str]:
        """The lines that read an array on its way to a node: the first ones, and the last."""
        forms = set(descendants([source], lambda it: it.rearranges and it in segment))
        users = {it for form in forms for it in form.users}.difference(forms)
        uses = [it.index for it in users if it in segment]
        last = min(max(uses, default=user.index), user.index)
        indices = {form.index for form in forms}
        reads = (it for it in self._trace.reads if it.node in indices and since <= it.after < last)
        lines = list(dict.fromkeys(it.line for it in reads))
        # What was read before another call, and not for this one, is not on the way.
        callers = [str(site) for site in user.place.sites]
        on_the_way = [it for it in lines if it in map(statement, callers)]
        ranked = [*lines[:1], *on_the_way[:1], *lines[1:3], *on_the_way, *lines[::-1]]
        return list(dict.fromkeys(ranked))

    @functools.cached_property
    def _trace(self) -> Followed:
        program = self._pairing.program
        return Followed() if program.owners else follow(self._model, len(program.nodes))


def _is_norm(node: Node) -> bool:
    """Whether a node is near a root, as the parts of a norm are, and no product is between."""
    near = ancestors([node], lambda it: it.is_product or it.module != node.module or not it.live)
    has_root = any(it.op in ("rsqrt", "sqrt", "reduce_sum") for it in near[-_MOST_PARTS:])
    return has_root and not node.is_product


def _sites(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(str(node.site) for node in nodes if node.site))
