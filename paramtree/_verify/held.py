"""Pairs what belongs to weights: their gradients, their changes, and an optimizer's moments.

These have the layout of their weight, so the weights' own values say which goes with which. A leaf
is found whole or layer by layer. What is left, as when one side fuses or permutes what the other
does not, is paired element by element: each is looked up among the other side's by its weight.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout
from paramtree._core.leaves.regions import Shape
from paramtree._core.leaves.roles import Role, role_of
from paramtree._core.names.names import quoted
from paramtree._running.arrays import (
    as_numbers,
    moved_sample,
    narrowest,
    norm,
    relative_error,
    rounded,
)
from paramtree._running.matching import CLOSE, Match, matches
from paramtree._running.program import Evaluation, Node, Program
from paramtree._running.run import Held, Parameter, Read, Run, Value
from paramtree._running.weights import Parameters, read_weight
from paramtree._verify.output import NEGLIGIBLE, Output, Paired, to_paste

_MOST_LAYERS = 256


class _Part(NamedTuple):
    """A leaf of the port, or one layer of it."""

    name: str
    layer: int | None
    weight: Array
    own: Array
    """What belongs to the weight, as the port has it."""


class _Found(NamedTuple):
    """What the reference has for a part."""

    held: Sequence[Held]
    read: Read
    layout: Layout | None = None
    """The layout from `held` to the part, if that is one whole array."""


def pair(
    program: Program, ours: MutableMapping[str, Any], run: Run, left_out: Collection[str]
) -> tuple[Paired, list[Held]]:
    """Pairs the results that belong to weights, and takes them out of `ours`.

    Also returns what the reference holds that is still free. A pair is `left_out` by either name.
    """
    paired, used = Paired(), set[int]()
    kinds = collections.defaultdict(list)
    for held in run.held:
        if held.weight:
            kinds[held.kind].append(held)
    changes = {name: it.before for name, it in program.changes.items() if name in ours}
    groups = [("change", changes)]
    for kind, tree in list(_mirrors(program, ours, kinds)):
        if not _is_last_update(program, tree):
            groups.append((kind, tree))
            continue
        # A momentum with the learning rate in it is judged by the steps that follow from it.
        for name in tree:
            del ours[name]
        names = [it.partition("/")[2] for it in tree if it.partition("/")[2] not in left_out]
        if names and not any(it.earlier for it in program.changes.values()):
            paired.doubts.append(
                f"The port keeps the update itself in {quoted(names)}, and the reference has no "
                f"such state. Verify two steps, or pass {to_paste(names)}."
            )
    if program.owners:
        owners = {name: it for name, it in program.owners.items() if it.needed or it.op == "input"}
        groups.append(("gradient", owners))
    for kind, owners in groups:
        # What the reference has nothing for, it does not change or train.
        idle = _idle(run, kinds[kind], kind) if kind in ("change", "gradient") else []
        if kind == "change" and not kinds[kind]:  # It may return its new weights, as the port does.
            owners = {name: it for name, it in owners.items() if name.startswith("state/")}
        arrays = {name: _own(program, name, ours[name], kind) for name in owners}
        leaves = _find(owners, arrays, [*kinds[kind], *idle], kind)
        taken = {id(held) for found in leaves.values() for it in found for held in it.held}
        if kind == "change" and any(id(it) not in taken for it in kinds[kind]):
            # New weights that are returned twice may also be the reference's copy of them.
            firsts = {program.results[name].origin: name for name in reversed(leaves)}
            leaves = {name: it for name, it in leaves.items() if name in firsts.values()}
        for name, found in leaves.items():
            used.update(id(held) for it in found for held in it.held)
            real, theirs = ours.pop(name), [held.name for it in found for held in it.held]
            if not (name.partition("/")[2] in left_out or all(it in left_out for it in theirs)):
                paired.outputs += _outputs(program, name, real, kind, found)
    free = [it for it in run.held if id(it) not in used and it.name not in left_out]
    for name in [it for it in ours if it in program.owners and it.partition("/")[2] in left_out]:
        del ours[name]
    if program.owners:
        gradients = [it for it in free if it.kind == "gradient"]
        _unpaired_gradients(program, ours, gradients, run, paired)
    return paired, free


def new_value(held: Held) -> Value:
    """What the reference holds, with a change added to its weight."""
    weight, value = held.weight, held.value
    if held.kind != "change" or not (weight and weight.read):
        return value
    read = weight.read
    return dataclasses.replace(value, read=lambda: read().reshape(value.shape) + value.array)


def joined(values: Sequence[Value], read: Read, shape: Shape) -> Match:
    """A match for the array that `read` gives, which is made from all that some values are."""
    parents = sorted({at for value in values for at in value.parents})
    return Match.of(dataclasses.replace(values[-1], read=read, shape=shape, parents=parents))


def _stacked(readers: Sequence[Read]) -> Array:
    arrays = [read() for read in readers]
    return np.asarray(arrays[0] if len(arrays) == 1 else np.stack(arrays))


def _own(program: Program, name: str, real: Any, kind: str) -> Array:
    if kind == "change":
        return np.asarray(as_numbers(real) - read_weight(program.changes[name].before))
    return np.asarray(real)


def _idle(run: Run, held: Sequence[Held], kind: str) -> list[Held]:
    """Zeros for each parameter that has no such thing."""
    names = {it.weight.name for it in held if it.weight}
    zeros = []
    for weight in run.parameters.values():
        if weight.name not in names:
            read = functools.partial(np.broadcast_to, np.float32(0), weight.shape)
            value = Value(-1, read, weight.shape, weight.name.rpartition(".")[0], "zeros")
            value.sample = np.zeros_like(weight.sample)
            zeros.append(Held(weight.name, kind, value, weight))
    return zeros


def _mirrors(
    program: Program, ours: Mapping[str, Any], kinds: Mapping[str, Sequence[Held]]
) -> Iterator[tuple[str, dict[str, Node]]]:
    """Each tree among the results that mirrors the weights, with the kind that it is most like."""
    weights = {it.weight: it for it in program.nodes if it.op == "weight" and it.weight}
    weights = {name: it for name, it in {**weights, **program.inputs}.items() if it.is_float}
    if program.changes:  # The moments from before the step are among the arrays too.
        changed = {name: it.before for name, it in program.changes.items()}
        weights = {name: it for name, it in weights.items() if it in changed.values()} | changed
    by_ending = collections.defaultdict(set)
    for name, weight in weights.items():
        for end in _endings(name):
            by_ending[end, weight.shape].add(weight)
    trees: dict[str, dict[str, Node]] = collections.defaultdict(dict)
    for name in ours:
        node = program.results[name]
        is_paired = name in program.changes or name in program.owners
        if node.phase in ("backward", "update") and not is_paired:
            ending = next((it for it in _endings(name) if (it, node.shape) in by_ending), None)
            if ending and len(by_ending[ending, node.shape]) == 1:
                (trees[name.removesuffix(ending)][name],) = by_ending[ending, node.shape]
    sizes = {
        kind: math.hypot(*(it.value.moments.rms * math.sqrt(it.value.size) for it in held))
        for kind, held in kinds.items()
        if trees and held and kind != "change"
    }
    if not sizes:
        return
    for tree in trees.values():
        size = math.hypot(*(norm(as_numbers(ours[name])) for name in tree))
        if not size and "gradient" not in sizes and len(trees) > len(sizes):
            yield "gradient", tree  # Both sides have cleared the gradients that they add up.
            continue
        of_weights = math.hypot(*(norm(read_weight(it)) for it in tree.values()))
        options = {**sizes, "weights": of_weights}
        kind = min(options, key=lambda it: abs(options[it] - size) / (options[it] + size + 1e-30))
        if kind != "weights":  # Other weights, such as an average, are paired by their values.
            yield kind, tree


def _is_last_update(program: Program, names: Collection[str]) -> bool:
    """Whether some results are just what was last added to the weights."""
    terms = {it.node.inputs[0].origin for it in program.changes.values() if it.exact}
    return all(program.results[name].origin in terms for name in names)


def _endings(name: str) -> list[str]:
    keys = name.split("/")
    return ["/".join(keys[start:]) for start in range(len(keys))]


def _find(
    owners: Mapping[str, Node], arrays: Mapping[str, Array], held: Sequence[Held], kind: str
) -> dict[str, list[_Found]]:
    """What the reference has for each leaf, or for each of its layers. Some leaves have nothing."""
    of_weight = {it.weight: it for it in held if it.weight}
    parameters = Parameters(of_weight)
    parts, layouts = [], []
    for name, node in owners.items():
        weight = Evaluation()[node]
        whole = parameters.laid_out(weight)
        is_stack = weight.ndim > 1 and len(weight) <= _MOST_LAYERS
        layers = [parameters.laid_out(it) for it in weight] if is_stack else []
        # A stack of ones has the size of many a weight.
        if layers and all(layers) and not (whole and whole[0][0].moments.is_informative):
            parts += [_Part(name, at, it, arrays[name][at]) for at, it in enumerate(weight)]
            layouts += layers
        else:
            parts.append(_Part(name, None, weight, arrays[name]))
            layouts.append(whole)
    found = _whole(parts, layouts, of_weight, sums=kind == "gradient")
    used = {id(it) for entry in found.values() for it in entry.held}
    rest = [at for at in range(len(parts)) if at not in found]
    free = [it for it in held if id(it) not in used]
    found |= _by_element({at: parts[at] for at in rest}, free)
    for at in (it for it in rest if it not in found):  # Its weight is the reference's plus 1, say.
        own = as_numbers(parts[at].own)
        values = {it.value: it for it in free if it.value.op != "zeros"}
        for match in matches(own, [it for it in values if it.size == own.size])[:1]:
            if match.distance < CLOSE:
                found[at] = _Found([values[match.value]], match.array, match.layout)
    leaves = collections.defaultdict(list)
    for at, part in enumerate(parts):
        leaves[part.name].append(found.get(at))
    return {name: [it for it in each if it] for name, each in leaves.items() if all(each)}


def _whole(
    parts: Sequence[_Part],
    layouts: Sequence[Sequence[tuple[Parameter, Layout]]],
    of_weight: Mapping[Parameter, Held],
    *,
    sums: bool,
) -> dict[int, _Found]:
    """Pairs parts with the parameters that have their values, the closest of equals first."""
    options: list[tuple[float, int, int, Parameter, Layout]] = []
    for at, (part, ways) in enumerate(zip(parts, layouts, strict=True)):
        for parameter, layout in ways:
            own = moved_sample(part.own, parameter.shape, layout)
            distance = min(relative_error(own, of_weight[parameter].value.sample), 2.0)
            options.append((distance, len(options), at, parameter, layout))
    best: dict[int, dict[Parameter, Layout]] = collections.defaultdict(dict)
    found, taken = {}, set()
    for *_, at, parameter, layout in sorted(options):
        best[at].setdefault(parameter, layout)
        if at not in found and parameter not in taken:
            taken.add(parameter)
            found[at] = _laid_out(of_weight[parameter], layout)
    # One side ties what the other has twice. The gradient of a tie is the sum of the others.
    ties = collections.defaultdict(list)
    for at, equals in best.items():
        if all(it.sample.min() < it.sample.max() for it in equals):
            ties[frozenset(equals)].append(at)
    for shared, members in ties.items():
        if len(members) == len(shared):
            continue
        for at in members:
            first, held = next(iter(best[at])), [of_weight[it] for it in best[at]]
            if sums:
                others = [(parts[it].own, best[it][first]) for it in members if it != at]
                found[at] = _Found(held, functools.partial(_share, held, best[at], others))
            else:
                found.setdefault(at, _laid_out(held[0], best[at][first]))
    return found


def _laid_out(held: Held, layout: Layout) -> _Found:
    return _Found([held], Match(held.value, layout).array, layout)


def _share(
    held: Sequence[Held],
    layouts: Mapping[Parameter, Layout],
    others: Sequence[tuple[Array, Layout]],
) -> Array:
    """The sum of the reference's gradients, less those of the port's other copies of the weight."""
    ways = list(layouts.values())
    total = sum(way.apply(it.value.array) for it, way in zip(held, ways, strict=True))
    for array, way in others:
        total = total - ways[0].apply(way.inverse(way.split).apply(as_numbers(array)))
    return np.asarray(total)


def _by_element(parts: Mapping[int, _Part], free: Sequence[Held]) -> dict[int, _Found]:
    """Finds each element by its weight's value. Of equal weights, the closest counts."""
    free = [it for it in free if it.value.op != "zeros"]
    readable = [(it, it.weight) for it in free if it.weight and it.weight.read]
    if not (parts and readable):
        return {}
    dtypes = [it.weight.dtype.name for it in parts.values()] + [it.dtype for _, it in readable]
    dtype = narrowest(dtypes)

    def keys(weight: Array, array: Array) -> Array:
        """Complex numbers, since NumPy sorts those by their real and then their imaginary part."""
        made = np.empty(weight.size, np.complex64)
        made.real, made.imag = rounded(weight, dtype).ravel(), as_numbers(array).ravel()
        return made

    pool = np.concatenate([keys(weight.read(), it.value.array) for it, weight in readable])  # type: ignore[misc]
    owners = np.repeat(np.arange(len(readable), dtype=np.int32), [it.size for _, it in readable])
    order = np.argsort(pool)
    pool, owners, found = pool[order], owners[order], {}
    for at, part in parts.items():
        wanted = keys(part.weight, part.own)
        after = np.searchsorted(pool, wanted)
        sides = np.clip([after - 1, after], 0, pool.size - 1)
        gaps = np.nan_to_num(np.abs(pool.imag[sides] - wanted.imag), nan=1e30)
        gaps[pool.real[sides] != wanted.real] = np.inf
        places, is_found = np.choose(gaps.argmin(0), sides), np.isfinite(gaps.min(0))
        # A fused bias may have zeros for a layer that has no bias in the reference.
        if is_found.any() and (is_found | (wanted.real == 0)).all():
            expected = np.where(is_found, pool.imag[places], 0).reshape(part.weight.shape)
            counts = np.bincount(owners[places[is_found]], minlength=len(readable))
            held = [
                it
                for (it, weight), count in zip(readable, counts, strict=True)
                if count > min(weight.size, wanted.size) / 4
            ]
            if held:
                found[at] = _Found(held, functools.partial(np.asarray, expected))
    return found


def _outputs(
    program: Program, name: str, real: Any, kind: str, found: Sequence[_Found]
) -> list[Output]:
    """The output for a leaf, after those for a change's earlier steps."""
    result, short = program.results[name], name.partition("/")[2]
    every = [held for it in found for held in it.held]
    read = functools.partial(_stacked, [it.read for it in found])
    last = joined([it.value for it in every], read, result.shape)
    if kind != "change":
        return [Output(short, "gradient" if kind == "gradient" else "state", result, real, last)]
    change, outputs = program.changes[name], []
    exact = change.exact and all(it.exact for it in every)
    steps = {len(it.held[0].earlier) if it.layout else -1 for it in found}
    if steps == {len(change.earlier)}:
        for step, node in enumerate(change.earlier):
            ways = [Match(it.held[0].earlier[step], it.layout) for it in found if it.layout]
            read = functools.partial(_stacked, [it.array for it in ways])
            earlier = joined([it.value for it in ways], read, result.shape)
            outputs.append(Output(short, kind, node, None, earlier, change.before, exact))
    return [*outputs, Output(short, kind, change.node, real, last, change.before, exact)]


def _unpaired_gradients(
    program: Program, ours: MutableMapping[str, Any], free: Sequence[Held], run: Run, paired: Paired
) -> None:
    """Judges the gradients that only one side has."""
    buffers = Parameters(it for it in run.parameters.values() if it.role == "buffer")
    frozen = Parameters(it for it in run.parameters.values() if it.role == "frozen")
    has_modules = any(node.module for node in program.nodes)
    for output in [it for it in paired.outputs if it.match.value.op == "zeros"]:
        owner = program.owners.get(f"gradient/{output.name}")
        if owner is None:
            continue
        # In a plain tree nothing says which arrays are trained, and one with no name is in no tree.
        is_trained = owner.weight and has_modules and role_of(owner.weight) is Role.PARAMETER
        if (not is_trained and buffers.like(owner)) or (not owner.weight and frozen.like(owner)):
            paired.outputs.remove(output)
    largest = max((it.value.moments.rms for it in run.held if it.kind == "gradient"), default=0)
    unknown = []
    for name in [name for name in ours if name in program.owners]:
        array, owner = as_numbers(ours.pop(name)), program.owners[name]
        if owner.weight and not norm(array) <= NEGLIGIBLE * largest * math.sqrt(array.size):
            unknown.append(owner.weight)
    seen = [it.match.value for it in paired.outputs]
    kept = Parameters(it.weight for it in free if it.weight)
    for held in (it for it in free if it.value.moments.rms > NEGLIGIBLE * largest):
        # PyTorch's recurrent layers have two biases, with one gradient, where others have one.
        value = held.value
        if any(it.size == value.size and np.array_equal(it.sample, value.sample) for it in seen):
            continue
        holders = [it for it in program.weights if held.weight in kept.like(it)]
        if holders and held.weight and held.weight.moments.is_informative:
            text = f"The reference trains {quoted([held.name])}, and the port holds it as state."
            paired.fail_unless_ignored(text, [held.name])
        else:
            unknown.append(held.name)
    if unknown:
        paired.doubts.append(
            f"The gradients of {quoted(unknown)} could not be compared: the other side has no "
            f"weights with their values. To leave them out, pass {to_paste(unknown)}."
        )
