"""Causes in how operations are connected: crossed, missing, extra or in the wrong order."""

import functools
import itertools
from collections.abc import Iterator
from os.path import basename

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import layouts_between
from paramtree._core.names.names import and_more
from paramtree._running.arrays import as_computed, unmasked
from paramtree._running.matching import Match, matches
from paramtree._running.program import REARRANGING, Node, ancestors
from paramtree._running.run import Value
from paramtree._running.weights import weights_of
from paramtree._verify.causes.case import Case, Cause, Changes, with_operand
from paramtree._verify.causes.constants import affine_change
from paramtree._verify.causes.operations import activation_between
from paramtree._verify.causes.rules import rules_for
from paramtree._verify.report import module_name
from paramtree._verify.stand_ins import is_mask, stand_ins

_MOST_TRIED = 12


def crossed(case: Case) -> Cause | None:
    """Two layers on one input, each of which has the value that the other should have."""
    pairing, region = case.pairing, _recent_anchors(case)
    nodes = ancestors([case.node], lambda it: it in pairing.values.pins and it not in region)
    for first, second in itertools.combinations(region, 2):
        one, other = (pairing.matches[it] for it in (first, second))
        if (one.value.shape, one.value.op) != (other.value.shape, other.value.op):
            continue
        changes = {
            first: one.layout.apply(other.value.array),
            second: other.layout.apply(one.value.array),
        }
        if one.value.index != other.value.index and case.mended_by(changes, nodes):
            has, needs = _told_apart(one.value, other.value)
            text = f"It has {has}, and needs {needs}: the two are swapped."
            rules = [*_reloading(case, first, other.value), *_reloading(case, second, one.value)]
            return Cause(text, first, rules, kind="crossed", others=[second], may_be_passed=True)
    return None


def _recent_anchors(case: Case) -> list[Node]:
    """The matches that lead to the fault, back to the last layers with a matrix of weights."""
    found, pending = list[Node](), [it for it in case.anchors if it.live]
    while pending and len(found) < _MOST_TRIED:
        found.append(pending.pop(0))
        own = case.pairing.segment(found[-1])
        if all(len(weight.shape) < 2 for weight in weights_of(own)):
            known = {*found, *pending}
            pending += [it for it in case.pairing.anchors(own) if it.live and it not in known]
    return sorted(found, key=lambda node: node.index)


def _reloading(case: Case, node: Node, value: Value) -> list[str]:
    """The rules that give a node's weights the parameters that made `value`, not its match."""
    pairing = case.pairing
    old = pairing.run.parameters_of(pairing.leading_to(pairing.matches[node].value))
    new = pairing.run.parameters_of(pairing.leading_to(value))
    if [it.shape for it in old] != [it.shape for it in new] or old == new:
        return []
    renamed = {a.name: b.name for a, b in zip(old, new, strict=True)}
    return [
        rule
        for weight in weights_of(pairing.segment(node))
        for rule in rules_for(pairing, weight, pairing.array(weight), old, renamed=renamed)
    ]


def _named(value: Value) -> str:
    if value.op == "input":
        return "an input"
    if value.edge and value.module:
        return f"the output of {module_name(value.module)}"
    where = f" in {module_name(value.module)}" if value.module else ""
    return f"the result of {value.op}{where}"


def _told_apart(one: Value, other: Value) -> tuple[str, str]:
    """Names two values. If the names are the same, adds their lines or else their order."""
    name = _named(one)
    if name != _named(other):
        return name, _named(other)
    if one.index == other.index:
        return name, "other positions of it"
    if one.line and other.line and one.line != other.line:
        return f"{name} at {basename(one.line)}", f"that at {basename(other.line)}"
    return name, "a later one" if other.index > one.index else "an earlier one"


def other_operand(case: Case, *, held_only: bool = False) -> Cause | None:
    """The reference does something more to an array before it goes on, or uses another.

    With `held_only`, that other must be one that the port has too.
    """
    pairing, values = case.pairing, case.pairing.run.values
    used = list(dict.fromkeys(values[at] for value in case.theirs for at in value.parents))
    if held_only:
        used = [it for it in used if pairing.node_with(it)]
    elif case.match.value.index >= 0 and is_mask(case.expected):
        used.append(values[case.match.value.index])
    window, most = case.window, 3 if held_only else _MOST_TRIED
    own_nodes = [it for it in case.segment[:-1] if it.comparable][-_MOST_TRIED:]
    for operand in [*case.anchors[::-1], *own_nodes[::-1]]:
        own, match = pairing.array(operand), pairing.matches.get(operand)
        # What has no match may be wrong in any way, unless the port also has the right one.
        others = used if match else [it for it in used if _is_left_unused(case, it)]
        is_table = not (operand.live and operand.is_float)
        forms = []
        if operand.is_float:
            forms = [it for it in others if it.size == own.size and pairing.node_with(it)]
        forms += [it for value in others for it in stand_ins(value, own, window, is_table=is_table)]
        if match:
            present = match.value.index, match.value.window
            forms = [it for it in forms if (it.index, it.window) != present]
        for other in matches(unmasked(own), dict.fromkeys(forms))[:most]:
            for array in _layouts(case, operand, other):
                for user, changes in _replacements(case, operand, array):
                    if case.mended_by(changes):
                        return _operand_cause(case, operand, user, other.value, array)
    return None


def _is_left_unused(case: Case, value: Value) -> bool:
    holder = case.pairing.node_with(value)
    return holder is not None and holder not in case.anchors and not holder.needed


def _layouts(case: Case, operand: Node, other: Match) -> list[Array]:
    """Another value in the layouts in which it might take an operand's place."""
    pairing = case.pairing
    known = [pairing.matches.get(it) for it in (operand, pairing.node_with(other.value)) if it]
    shapes = other.value.shape, operand.shape
    layouts = [it.layout for it in known if it and (it.value.shape, it.layout.shape) == shapes]
    layouts = layouts or [other.layout, pairing.likely_layouts(other.value, operand)[0]]
    arrays = [layout.apply(other.value.array) for layout in dict.fromkeys(layouts)]
    return [as_computed(array, operand.dtype) for array in arrays]


def _replacements(case: Case, anchor: Node, array: Array) -> Iterator[tuple[Node, Changes]]:
    """Changes that put an array in an anchor's place: everywhere, in one expression, or once."""
    yield case.first_user(anchor), {anchor: array}
    uses = [
        (it, at) for it in case.segment for at, source in enumerate(it.inputs) if source is anchor
    ]
    calls = itertools.groupby(uses, lambda use: use[0].site)
    groups = [list(group) for _, group in calls] + [[use] for use in uses]
    for group in (it for it in groups[:_MOST_TRIED] if len(it) < len(uses)):
        changes = {user: functools.partial(with_operand, user, at, array) for user, at in group}
        yield group[0][0], changes


def _operand_cause(case: Case, anchor: Node, user: Node, right: Value, array: Array) -> Cause:
    pairing = case.pairing
    holder = pairing.node_with(right)
    found = Cause(None, user, kind="operand", operand=anchor, right=holder)
    if anchor not in pairing.matches:
        text = f"The reference uses {_named(right)} here. The port has that too, but uses another."
        return found._replace(text=text)
    own = pairing.matches[anchor].value
    between = [] if holder else pairing.leading_to(right)
    is_derived = any(own.index in it.parents for it in between)
    word = "in" if len({it.module for it in between}) < 2 else "up to"
    where = f" {word} {module_name(right.module)}" if right.module else ""
    if right.index == own.index and right.window and own.window:
        taken, needed = own.window.start, right.window.start
        text = f"The port takes {_named(own)} at position {taken}, and needs position {needed}."
    elif is_derived:
        how = affine_change(pairing.array(anchor), array, pairing.tolerance)
        steps = sorted({step for it in between for step in it.steps if not step.moves})
        names = list(dict.fromkeys(step.function or step.name for step in steps)) or [right.op]
        activation = activation_between(pairing.array(anchor), array, pairing.tolerance)
        what = activation or and_more(names, 4)
        does = f"takes the value {how}" if how else f"applies {what}{where}"
        text = f"The reference first {does}. With that, the port agrees."
    else:
        ours, theirs = _told_apart(own, right)
        text = f"The port uses {ours} here, and the reference {theirs}."
    # A table that the port has only in its wrong form was made wrong.
    if not anchor.live and anchor.computes and not holder and not is_derived:
        return found._replace(text=text, node=anchor)
    return found._replace(text=text, module=_common_module(anchor, user))


def _common_module(first: Node, second: Node) -> str:
    """The module whose own code runs between two nodes."""
    pairs = zip(first.module.split("/"), second.module.split("/"), strict=False)
    return "/".join(name for name, _ in itertools.takewhile(lambda it: it[0] == it[1], pairs))


def extra_step(case: Case) -> Cause | None:
    """The port does something to an array that the reference does not."""
    for node in [it for it in case.segment if it.comparable][::-1][:_MOST_TRIED]:
        own = ancestors([node], lambda it: it.comparable or it.weight is not None)
        for source in dict.fromkeys(s for it in own for s in it.inputs if s not in own):
            if (source.shape, source.dtype, source.live) != (node.shape, node.dtype, node.live):
                continue
            if case.mended_by({node: case.pairing.values[source]}):
                text = "Without this step, the port agrees."
                return Cause(text, node, kind="extra", may_be_passed=True)
    return None


def axis_order(case: Case) -> Cause | None:
    """An array that is used with its axes in the wrong order, as when heads are joined."""
    pairing = case.pairing
    ends = [
        it
        for it in case.segment
        if it.rearranges
        and (it is case.node or any(user.op not in REARRANGING for user in it.users))
    ]
    for node in [*ends, *case.anchors]:
        origin = node.origin
        if origin.size != node.size or origin.weight is not None or not node.has_numbers:
            continue
        arrays = {origin.shape: pairing.array(origin)}
        if origin in pairing.matches:
            value = pairing.matches[origin].value
            arrays.setdefault(value.shape, value.array)
        for shape, array in arrays.items():
            for layout in layouts_between(shape, node.shape)[0][: 2 * _MOST_TRIED]:
                if case.mended_by({node: as_computed(layout.apply(array), node.dtype)}):
                    return _axis_cause(node, [*ends, *reversed(case.segment)])
    return None


def _axis_cause(node: Node, nodes: list[Node]) -> Cause:
    """Blames those of some nodes that rearrange the same array as a node does."""
    moves = [it for it in nodes if it.origin is node.origin and it.op != "return"]
    places = [*moves, node.origin]
    text = f"The port agrees if this {list(node.shape)} has its axes in another order."
    return Cause(text, places[0], kind="axis order", others=places, may_be_passed=True)


def repetition(case: Case) -> Cause | None:
    """An axis, as of key heads, that is tiled where it should be repeated, or the reverse."""
    groups: dict[str, dict[Node, Array]] = {}
    for node in (it for it in case.segment if it.op in ("reshape", "tile", "concatenate")):
        source = node.inputs[0]
        while source.op in ("reshape", "broadcast_in_dim") and len(source.shape) != len(node.shape):
            source = source.inputs[0]
        lengths = enumerate(zip(source.shape, node.shape, strict=False))
        longer = [axis for axis, (old, new) in lengths if old != new]
        is_longer = len(source.shape) == len(node.shape) and len(longer) == 1
        if not (is_longer and source.has_numbers) or node.size % source.size:
            continue
        array, count = case.pairing.array(source), node.size // source.size
        tiled = np.concatenate([array] * count, longer[0])
        ways = {
            "tiles the axis, and needs to repeat each entry": np.repeat(array, count, longer[0]),
            "repeats each entry, and needs to tile the axis": tiled,
        }
        if any(np.array_equal(it, case.pairing.array(node)) for it in ways.values()):
            for text, new in ways.items():
                groups.setdefault(text, {})[node] = new
    for text, changes in groups.items():
        for tried in [changes, *({node: new} for node, new in changes.items())]:
            if case.mended_by(tried):
                places = list(tried)
                return Cause(f"The port {text}.", places[0], kind="repetition", others=places)
    return None
