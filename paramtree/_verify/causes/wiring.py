"""Causes in how operations are connected: crossed, missing, extra or in the wrong order."""

import itertools

from paramtree._core.leaves.layouts import layouts_between
from paramtree._running.matching import matches
from paramtree._running.pairing import weights_of
from paramtree._running.program import REARRANGING, Node, ancestors
from paramtree._running.run import Value
from paramtree._verify.causes.case import Case, Cause
from paramtree._verify.causes.constants import affine_change
from paramtree._verify.causes.operations import activation_between
from paramtree._verify.causes.rules import rules_for
from paramtree._verify.report import module_name

_MOST_TRIED = 12


def crossed(case: Case) -> Cause | None:
    """Two layers on one input that hold each other's weights, so that each has the other's twin."""
    pairing, region = case.pairing, _recent_anchors(case)
    nodes = ancestors([case.node], lambda it: it in pairing.values.pins and it not in region)
    for anchor in region:
        twin = pairing.twins[anchor]
        for sibling in _siblings(case, anchor):
            changes = {anchor: twin.layout.apply(sibling.array)}
            if other := pairing.taken.get(sibling.index):
                changes[other] = pairing.twins[other].layout.apply(twin.value.array)
            if case.mended_by(changes, nodes):
                text = f"It has {_named(twin.value)}, and needs {_named(sibling)}"
                if _named(twin.value) == _named(sibling):
                    text = f"It has {_named(twin.value)}, and needs another"
                pairs = [(anchor, sibling), *([(other, twin.value)] if other else [])]
                rules = [rule for node, value in pairs for rule in _reloading(case, node, value)]
                return Cause(f"{text}: the two are swapped.", anchor, rules, kind="crossed")
    return None


def _recent_anchors(case: Case) -> list[Node]:
    """The twins that lead to the fault, back to the last layers with a matrix of weights."""
    found, pending = list[Node](), list(case.anchors)
    while pending and len(found) < _MOST_TRIED:
        found.append(anchor := pending.pop(0))
        own = case.pairing.stretch(anchor)
        if all(len(weight.shape) < 2 for weight in weights_of(own)):
            pending += [it for it in case.pairing.anchors(own) if it not in (*found, *pending)]
    return sorted(found, key=lambda node: node.index)


def _siblings(case: Case, anchor: Node) -> list[Value]:
    """The values that the reference makes as it does an anchor's twin, and from the same input."""
    pairing, twin = case.pairing, case.pairing.twins[anchor].value
    inputs = {at for value in pairing.leading_to(twin) for at in value.parents}
    after = dict.fromkeys(v for at in sorted(inputs) for v in pairing.index.nearby(at, anchor.size))
    alike = (v for v in after if (v.op, v.array.shape) == (twin.op, twin.array.shape))
    return [
        value
        for value in alike
        if value is not twin
        if any(inputs.intersection(it.parents) for it in pairing.leading_to(value))
    ][:3]


def _reloading(case: Case, node: Node, value: Value) -> list[str]:
    """The rules that give a node's weights the parameters that made `value`, not its twin."""
    pairing = case.pairing
    old, new = (
        [pairing.run.parameters[name] for it in pairing.leading_to(end) for name in it.parameters]
        for end in (pairing.twins[node].value, value)
    )
    if [it.shape for it in old] != [it.shape for it in new] or old == new:
        return []
    weights = {weight: pairing.array(weight) for weight in weights_of(pairing.stretch(node))}
    return rules_for(weights, old, {a.name: b.name for a, b in zip(old, new, strict=True)})


def _named(value: Value) -> str:
    what = "the output of" if value.edge else f"one {value.op} in"
    return f"{what} {module_name(value.module) or 'the reference'}"


def missing_step(case: Case) -> Cause | None:
    """The reference does something more to an array, or uses another, before it goes on."""
    pairing, values = case.pairing, case.pairing.run.values
    used = [values[at] for value in case.theirs for at in value.parents]
    for anchor in case.anchors:
        own, twin = pairing.array(anchor), pairing.twins[anchor].value
        options = [v for v in dict.fromkeys(used) if v.array.size == anchor.size and v is not twin]
        for match in matches(own, options)[:_MOST_TRIED]:
            value = match.value
            if value.array.shape == twin.array.shape:
                match = match._replace(layout=pairing.twins[anchor].layout)
            if not case.mended_by({anchor: match.array()}):
                continue
            where = f" in {module_name(value.module)}" * bool(value.module)
            if value.index in pairing.taken:
                text = f"The reference uses the result of {value.op}{where}, and the port another."
            elif how := affine_change(own, match.array(), pairing.tolerance):
                text = f"The reference first takes the value {how}, and the port does not."
            else:
                what = activation_between(own, match.array(), pairing.tolerance) or value.op
                text = f"The reference first applies {what}{where}, and the port does not."
            user = case.first_user(anchor)
            return Cause(text, user, module=_common_module(anchor, user), kind=f"no {value.op}")
    return None


def _common_module(first: Node, second: Node) -> str:
    """The module whose own code runs between two nodes."""
    pairs = zip(first.module.split("/"), second.module.split("/"), strict=False)
    return "/".join(name for name, _ in itertools.takewhile(lambda it: it[0] == it[1], pairs))


def extra_step(case: Case) -> Cause | None:
    """The port does something to an array that the reference does not."""
    for node in [it for it in case.stretch if it.landmark and it.live][:_MOST_TRIED]:
        own = ancestors([node], lambda it: it.landmark)
        for source in {s for it in own for s in it.inputs if s.live}.difference(own):
            if source.shape == node.shape and case.mended_by({node: case.pairing.values[source]}):
                return Cause("The reference has no such step: without it, the two agree.", node)
    return None


def axis_order(case: Case) -> Cause | None:
    """An array that is reshaped with its axes in the wrong order, as when heads are joined."""
    pairing = case.pairing
    for node in case.stretch:
        last = not node.users or any(user.op not in REARRANGING for user in node.users)
        if node.op in REARRANGING and last and node.origin in case.anchors:
            value = pairing.twins[node.origin].value.array
            if value.size != node.size:
                continue
            for layout in layouts_between(value.shape, node.shape)[0][: 2 * _MOST_TRIED]:
                if case.mended_by({node: layout.apply(value)}):
                    shapes = f"{list(node.origin.shape)} becomes {list(node.shape)}"
                    text = f"The axes are in the wrong order where {shapes}: a transpose mends it."
                    return Cause(text, node, kind="axis order")
    return None
