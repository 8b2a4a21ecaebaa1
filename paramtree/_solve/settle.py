"""Turns a draft from names into one that a run beside the reference has confirmed."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import natural_order
from paramtree._core.runtime.progress import progress
from paramtree._rules.alignment import align
from paramtree._rules.basic.rules import Drop
from paramtree._rules.folding.dequantize import Dequantize
from paramtree._rules.folding.lora import FoldLora
from paramtree._rules.folding.weight_norm import FoldWeightNorm
from paramtree._rules.writing.name_templates import exact_patterns
from paramtree._solve.candidates import DRAFTED
from paramtree._solve.choice_rules import Layers, write_choices
from paramtree._solve.choices import Choice
from paramtree._solve.pool import Pool
from paramtree._solve.runnable import RunnableModel
from paramtree._solve.search import Search
from paramtree._solve.slots import Slot, find_slots
from paramtree._sources import need_values
from paramtree._suggest.losses import find_loss
from paramtree._suggest.report import Suggestion
from paramtree._verify.run import as_numbers
from paramtree._verify.verify import compare, reference_run

Drafter = Callable[[Checkpoint, Checkpoint], Suggestion]
"""Drafts rules for a checkpoint and a model from their names and shapes."""

_NOT_CONFIRMED = (
    "no stored leaf makes the model agree with the reference here",
    "Mend what the verification shows, and draft again",
)


def settle(
    source: Checkpoint,
    model: RunnableModel,
    drafter: Drafter,
    reference: Any,
    reference_inputs: Any,
) -> Suggestion:
    """Drafts rules, and corrects them by running the model. See `suggest_rules`."""
    need_values(source.leaves)
    draft, program = drafter(source, model.leaves), model.abstract_program()
    run = reference_run(reference, model.inputs, reference_inputs)
    slots = find_slots(program, {name: leaf.shape for name, leaf in model.weights.items()})
    reached, drafted = {slot.name for slot in slots}, model.loaded(source, draft.rules)
    restoring = [x for x in draft.rules if isinstance(x, Dequantize | FoldLora | FoldWeightNorm)]
    stored = Checkpoint(align(source, None, restoring).made, source.origin)
    floats = {n: x for n, x in stored.items() if dtypes.kind(x.dtype_name) == "float" and x.size}
    readers = {name: functools.partial(_layer_of, leaf) for name, leaf in drafted.items()}
    search = Search(program, slots, run, Pool(floats, run), readers)

    def verified(suggestion: Suggestion, unsure: set[str]) -> Suggestion:
        report = compare(model.program(model.loaded(source, suggestion.rules)), run)
        unsure = set() if report.ok else unsure - set(suggestion.unmatched)
        return dataclasses.replace(_doubting(suggestion, reached, unsure), verification=report)

    if reached <= drafted.keys() and search.prober.gives_outputs(dict.fromkeys(slots, DRAFTED)):
        result = verified(draft, reached)
        if result.verification:
            return result
    with progress("Settling", sum(4 * slot.size for slot in slots)) as advance:
        choices = search.run(advance)
    chosen = _by_leaf(slots, choices)
    revised = _rewritten(chosen, stored, model.leaves, drafter)
    if revised is None:
        return verified(draft, reached)
    revised = dataclasses.replace(revised, rules=[*restoring, *revised.rules], _model=draft._model)
    # What the rules give is compared with what was confirmed, as some of it is drafted from names.
    loaded = model.loaded(source, revised.rules)
    unsure = {
        slot.name
        for slot in slots
        if slot in search.unsure
        or slot.name not in loaded
        or not search.is_choice(slot, _layer_of(loaded[slot.name], slot))
    }
    return verified(revised, unsure)


def _layer_of(leaf: Leaf, slot: Slot) -> Array:
    """Reads what a slot holds of a drafted leaf."""
    index = () if slot.layer is None else (*[slice(None)] * slot.axis, slot.layer)
    return np.asarray(as_numbers(leaf.read(index)))


def _by_leaf(slots: Sequence[Slot], choices: Mapping[Slot, Any]) -> dict[str, Layers]:
    """Gathers the choices by leaf, without the leaves that lack one or keep the draft's."""
    layers = defaultdict(list)
    for slot in sorted(slots, key=lambda slot: slot.layer or 0):
        layers[slot.name].append((slot, choices.get(slot, DRAFTED)))
    return {n: xs for n, xs in layers.items() if all(isinstance(x, Choice) for _, x in xs)}


def _rewritten(
    chosen: Mapping[str, Layers], stored: Checkpoint, model: Checkpoint, drafter: Drafter
) -> Suggestion | None:
    """Writes the choices as rules, and drafts the other leaves from names. None if that fails."""
    bare = align(stored, model, ()).bare
    written = write_choices({bare[name]: layers for name, layers in chosen.items()}, stored)
    others = {name: leaf for name, leaf in model.items() if bare[name] not in written.leaves}

    def draft_others(without: Collection[str]) -> Suggestion:
        left = {name: leaf for name, leaf in stored.items() if name not in without}
        return drafter(Checkpoint(left, stored.origin), Checkpoint(others, model.origin))

    # Drops go first, so their patterns must tell the leftovers from all other stored names.
    dropped = draft_others(written.used).dropped
    rest = draft_others({*written.used, *dropped})
    rules = [*map(Drop, exact_patterns(dropped, stored)), *written.rules, *rest.rules]
    if not written.leaves or align(stored, model, rules).problems:
        return None
    return dataclasses.replace(
        rest,
        rules=rules,
        dropped=[*dropped, *written.unused_parts],
        dont_load=exact_patterns([bare[n] for n in rest.unmatched], [bare[n] for n in model]),
        causes=[],
        _loss=find_loss(stored, model, dropped=dropped, unmatched=rest.unmatched),
        _stored=[*stored, *written.unused_parts],
    )


def _doubting(suggestion: Suggestion, reached: set[str], unsure: set[str]) -> Suggestion:
    """Replaces the doubts about the leaves that the run reached with those that it left."""
    guesses = {_NOT_CONFIRMED: natural_order(unsure)} | {
        why: [name for name in names if name not in reached]
        for why, names in suggestion._guesses.items()
    }
    return dataclasses.replace(
        suggestion,
        doubts={name: ". ".join(why) for why, names in guesses.items() for name in names},
        _guesses={why: names for why, names in guesses.items() if names},
    )
