"""Takes a draft from names through the solver, and verifies the rules that result."""

import dataclasses
import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from paramtree._core.names.patterns import Patterns
from paramtree._core.runtime.collector import collecting_rarely
from paramtree._core.runtime.progress import progress
from paramtree._rules.writing.name_templates import grouped
from paramtree._rules.writing.recipes import Cut, Recipe
from paramtree._running.calling import JaxModel
from paramtree._running.padding import Padding
from paramtree._running.pairing import Pairing
from paramtree._running.program import Program, stream
from paramtree._running.run import Run
from paramtree._running.unrolling import unroll
from paramtree._solve.candidates import Hints, pieces
from paramtree._solve.layers import Assignment, Slot, find_slots, stacked
from paramtree._solve.orders import without_picks
from paramtree._solve.reference import Reference
from paramtree._solve.runnable import Runnable
from paramtree._solve.solver import Solver
from paramtree._solve.trials import Trials
from paramtree._suggest.doubts import Arbitrary, Doubt
from paramtree._suggest.draft import Draft
from paramtree._suggest.report import Suggestion, summarize
from paramtree._verify.comparing import Port, compare

_UNPROVED = Doubt(
    "the model and the reference differ around it, so the run could not prove it",
    "Mend what the verification shows, and draft again.",
)
_UNVERIFIED = Doubt(
    "it was chosen in a run that was interrupted, or that could show too little",
    "Draft again, on inputs such as the model is meant for.",
)
_INTERRUPTED = "Solving was interrupted. This is the draft so far, which has not been verified."
_SCALED = "Some rules scale weights. Check that your code is meant to lack those factors."
_MOST_ROUNDS = 4


def solve(
    named: Draft,
    port: Runnable,
    running: AbstractContextManager[Run],
    ignore: Patterns,
    padding: Any,
) -> Suggestion:
    """Corrects a draft from names by running the model. See `suggest_rules`."""
    work = _Work(named, port)
    try:
        with collecting_rarely(), running as run:
            model = work.solve(run, Padding(run, padding))
            verification = compare(Port(model), run, ignore=ignore, padding=padding)
    except KeyboardInterrupt:
        draft = _unverified(work.draft, named)
        return summarize(dataclasses.replace(draft, causes=[_INTERRUPTED, *draft.causes]))
    if verification.verdict == "inconclusive":
        draft = _unverified(work.draft, named)
    else:
        proved = work.proved | work.applied if verification.ok else work.proved
        doubts = {name: why for name, why in work.draft.doubts.items() if name not in proved}
        draft = dataclasses.replace(work.draft, doubts=doubts)
    return dataclasses.replace(summarize(draft), verification=verification)


class _Work:
    """The draft so far, with the leaves that are `proved`, and those that both models `applied`."""

    def __init__(self, draft: Draft, port: Runnable) -> None:
        self.draft, self._port = draft, port
        self.proved: set[str] = set()
        self.applied: set[str] = set()

    def solve(self, run: Run, padding: Padding) -> JaxModel:
        """Corrects the draft, and returns the model with its weights.

        Which branch a `cond` takes depends on the weights, so a model that then takes another is
        solved again.
        """
        port, reference = self._port, Reference(run, self.draft.prepared.leaves)
        model, names = port.model(port.loaded(summarize(self.draft)))
        paths: list[Any] = []
        has_branches = True
        while has_branches and len(paths) < _MOST_ROUNDS:
            program = unroll(model)
            if _path(program) in paths:
                break
            paths.append(_path(program))
            slots, pairing = find_slots(program, names), Pairing(program, run, padding=padding)
            has_run = self._correct(Trials(pairing, reference, port.at_init), slots)
            self.applied = _applied_by_both(slots, self.draft, reference)
            if not has_run:
                break
            # A condition is a node that nothing in the program uses.
            has_branches = any(x.live and not (x.users or x.is_float) for x in program.nodes)
            del model, program, slots, pairing  # Or the old weights would stay beside the new.
            gc.collect(1)  # Flax's scopes hold them in cycles, which are still young.
            model, names = port.model(port.loaded(summarize(self.draft)))
        return model

    def _correct(self, trials: Trials, slots: Sequence[Slot]) -> bool:
        """Runs the solver, unless the draft is right as it is. Returns whether it ran."""
        if _gives_outputs(trials, slots, self.draft):
            return False
        solver = Solver(trials, slots, _hints(slots, self.draft))
        try:
            with progress("Solving", sum(4 * slot.size for slot in slots)) as advance:
                solver.run(advance)
        finally:
            self.draft, self.proved = _revised(self.draft, solver, slots)
        return True


def _path(program: Program) -> list[tuple[str, Any]]:
    """Describes the branches that a program takes, and how often it goes round its loops."""
    return [(node.op, node.place) for node in program.nodes]


def _gives_outputs(trials: Trials, slots: Sequence[Slot], draft: Draft) -> bool:
    """Whether the draft is right as it is."""
    program, pins = trials.pairing.program, trials.pairing.values.pins
    if any(slot.nodes[0].needed and slot.name not in draft.recipes for slot in slots):
        return False
    outputs = {node: name for name, node in program.outputs.items() if node.is_float}
    needed = [node for node in program.nodes if node.needed and node not in pins]
    return bool(outputs) and all(
        trials.output_error(outputs[node], array) <= trials.reference.tolerance
        for node, array in stream(needed, lambda pinned: pins[pinned]())
        if node in outputs
    )


def _applied_by_both(slots: Sequence[Slot], draft: Draft, reference: Reference) -> set[str]:
    """Finds the leaves that equal outputs vouch for. An expert that got no token is not one."""
    needed = {slot.name for slot in slots if slot.nodes[0].needed} & draft.recipes.keys()
    return {
        name
        for name in needed
        if any(reference.uses[weight] for weight in reference.read_by([draft.recipes[name]]))
    }


def _hints(slots: Sequence[Slot], draft: Draft) -> Hints:
    doubts = {x: draft.doubts.get(x.name, ()) for x in slots if x.name in draft.recipes}
    shares = {x: x.share_of(draft.recipes[x.name]) for x in doubts if x.name not in draft.resizes}
    return Hints(
        recipes={slot: recipe for slot, recipe in shares.items() if recipe},
        trusted={slot for slot in doubts if not doubts[slot]},
        arbitrary={slot for slot in doubts if any(isinstance(x, Arbitrary) for x in doubts[slot])},
    )


def _revised(draft: Draft, solver: Solver, slots: Sequence[Slot]) -> tuple[Draft, set[str]]:
    """Puts what the solver found into a draft. Also returns the leaves that it proved."""
    recipes, resizes, doubts = dict(draft.recipes), dict(draft.resizes), dict(draft.doubts)
    found, proved = solver.trials.recipes, set[str]()
    reached = {slot for layer in solver.layers for slot in layer.slots}
    for layers in grouped(slots, lambda slot: slot.name):
        name = layers[0].name
        is_proved = all(slot in reached and slot not in solver.unsure for slot in layers)
        if all(found.get(slot, True) is None for slot in layers):
            recipes.pop(name, None)
        elif any(slot in found for slot in layers):
            recipe = _leaf_recipe(layers, found)
            if recipe:
                recipes[name] = recipe
                resizes.pop(name, None)
            else:
                is_proved = False
        if is_proved:
            proved.add(name)
        elif not reached.isdisjoint(layers):
            doubts[name] = [_UNPROVED] if layers[0] in found else [*doubts.get(name, ()), _UNPROVED]
    _drop_rivals(recipes, proved, doubts.keys() - proved, draft)
    revised = dataclasses.replace(draft, recipes=recipes, resizes=resizes, doubts=doubts)
    if any(x.scale != 1 and x != draft.recipes.get(name) for name, x in recipes.items()):
        revised = dataclasses.replace(revised, causes=[*draft.causes, _SCALED])
    return revised, proved


def _drop_rivals(
    recipes: dict[str, Recipe], proved: set[str], unsure: set[str], before: Draft
) -> None:
    """Removes the guesses that read a stored leaf which has proved to be another's.

    The solver's own may read all of it again, as a tied head does.
    """
    changed = {name for name in recipes if recipes[name] != before.recipes.get(name)}
    taken = set(pieces(map(recipes.get, proved)))
    moved = set(pieces(map(recipes.get, proved & changed)))
    for name in unsure & recipes.keys():
        own = pieces([recipes[name]])
        if name in changed:
            is_rival = any(isinstance(piece, Cut) and piece.whole in taken for piece in own)
        else:
            is_rival = not moved.isdisjoint(own)
        if is_rival:
            del recipes[name]


def _leaf_recipe(layers: Sequence[Slot], found: Assignment) -> Recipe | None:
    """Returns the recipe for a leaf, unless it is a stack whose layers have none in common."""
    recipes = [without_picks(recipe) for recipe in map(found.get, layers) if recipe]
    if len(recipes) < len(layers):
        return None
    return recipes[0] if layers[0].position is None else stacked(recipes, layers[0].axis)


def _unverified(draft: Draft, named: Draft) -> Draft:
    """Keeps every doubt that the names left, and adds one wherever the solver changed a recipe."""
    changed = (name for name, recipe in draft.recipes.items() if recipe != named.recipes.get(name))
    doubts = {**named.doubts, **{name: [_UNVERIFIED] for name in changed}}
    return dataclasses.replace(draft, doubts=doubts)
