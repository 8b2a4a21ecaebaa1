"""What to ask of a port and its reference. Each trial yields counts to add up."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

import paramtree as pt
from benchmarks.zoo import mutants
from benchmarks.zoo.pairs import Pair, Port

Counts = Mapping[str, float]

_ROUNDING = 2e-5
_MOST_LINES = 8


@dataclasses.dataclass(frozen=True)
class Settings:
    seed: int
    count: int
    """How many mistakes `planted` tries in each port. The slower trials try half as many."""
    show: Callable[[Any], None]
    """Is given each report."""


def verdict(pair: Pair, settings: Settings) -> Iterator[Counts]:
    """Does `verify` agree with a plain comparison of the outputs?"""
    report = pair.verify(pair.right)
    settings.show(report)
    yield {"of": 1, "right": report.ok == (pair.error() < _ROUNDING)}


def names(pair: Pair, settings: Settings) -> Iterator[Counts]:
    """Does a draft from names give the right weights, or else doubt them?"""
    draft = pt.suggest_rules(pair.stored, pair.port.tree)
    settings.show(draft)
    right = pair.are_right(pair.load(pair.port, draft))
    yield {"of": 1, "right": right, "right_or_doubted": right or bool(draft.unsure)}


def solve(pair: Pair, settings: Settings) -> Iterator[Counts]:
    """Does running both models give the right weights?"""
    draft = pair.solve(pair.port)
    settings.show(draft)
    yield {"of": 1, "right": pair.are_right(pair.load(pair.port, draft))}


def blind(pair: Pair, settings: Settings) -> Iterator[Counts]:
    """Does it if the port's names say nothing? Also times it, beside `verify` of the right port."""
    leaves, structure = jax.tree.flatten(pair.port.tree)
    keys = [f"p{at}" for at in np.random.default_rng(settings.seed).permutation(len(leaves))]

    def restored(flat: Mapping[str, Any]) -> Any:
        return jax.tree.unflatten(structure, [flat[key] for key in keys])

    def apply(flat: Mapping[str, Any], *inputs: Any) -> Any:
        return pair.port.apply(restored(flat), *inputs)

    port = Port(dict(zip(keys, leaves, strict=True)), apply)
    pair.verify(pair.right)  # Compiles what both will need.
    start = time.process_time()
    pair.verify(pair.right)
    middle = time.process_time()
    draft = pair.solve(port)
    times = {"verifying_s": middle - start, "solving_s": time.process_time() - middle}
    settings.show(draft)
    yield {"of": 1, "right": pair.are_right(restored(pair.load(port, draft))), **times}


def planted(pair: Pair, settings: Settings) -> Iterator[Counts]:
    """Does `verify` find the line of a mistake?"""
    for port, mutant in _wrong_ports(pair, settings, settings.count):
        report = pair.verify(port.holding(pair.right_weights))
        settings.show(report)
        settings.show(_score(report, mutant))
        yield _score(report, mutant)


def unfinished(pair: Pair, settings: Settings) -> Iterator[Counts]:
    """A port has a mistake and no rules yet. Does one call give the weights, and the line?"""
    for port, mutant in _wrong_ports(pair, settings, settings.count // 2):
        draft = pair.solve(port)
        settings.show(draft)
        found = _score(draft.verification, mutant)["found"]
        yield {"of": 1, "right": pair.are_right(pair.load(port, draft)), "found": found}


def backward(pair: Pair, settings: Settings) -> Iterator[Counts]:
    """Does the right port pass with gradients, and is a stray `stop_gradient` found?"""

    def gradients(port: Port) -> list[Any]:
        def loss(tree: Any) -> Any:
            output = pair.output(port._replace(tree=tree))
            return (output * np.random.default_rng(0).standard_normal(output.shape)).sum()

        every = jax.tree.leaves(jax.grad(loss, allow_int=True)(port.tree))
        return [gradient for gradient in every if gradient.dtype.kind == "f"]

    report = pair.verify(pair.right, grad=True)
    settings.show(report)
    yield {"right": report.ok}
    stopped = _wrong_ports(pair, settings, settings.count // 2, mutants.stopped_gradient, gradients)
    for port, mutant in stopped:
        report = pair.verify(port.holding(pair.right_weights), grad=True)
        settings.show(report)
        yield _score(report, mutant)


TRIALS = {
    trial.__name__: trial for trial in (verdict, names, solve, blind, planted, unfinished, backward)
}


def _wrong_ports(
    pair: Pair,
    settings: Settings,
    count: int,
    changes: mutants.Changes = mutants.slips,
    measure: Callable[[Port], Any] | None = None,
) -> Iterator[tuple[Port, mutants.Mutant]]:
    every = pair.wrong_ports(settings.seed, changes, measure or pair.output)
    for port, mutant in itertools.islice(every, count):
        settings.show(f"--- line {mutant.line}: {mutant.text}")
        yield port, mutant


def _score(report: Any, mutant: mutants.Mutant) -> Counts:
    """A mistake is `found` if the first fault has its line, as `line` or among a few `lines`.

    For a line that was left out, a cause or a line next to it will do.
    """
    faults = report.to_dict()["faults"]
    first = faults[0] if faults else {}
    around = first.get("lines", [])
    places = [first.get("line"), *(around if len(around) <= _MOST_LINES else [])]
    lines = [int(place.rsplit(":", 1)[1]) for place in places if place]
    found = mutant.line in lines
    if mutant.text == "pass":
        found = bool(first.get("cause")) or any(abs(at - mutant.line) <= 2 for at in lines)
    alone = len({fault["line"] for fault in faults}) == 1
    placed = {"found": found, "alone": alone, "exact": lines[:1] == [mutant.line]}
    return {"of": 1, "caught": not report.ok, **placed, "lines": len(around)}
