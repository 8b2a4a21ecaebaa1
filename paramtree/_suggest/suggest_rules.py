"""Drafts the rules that would make a checkpoint fit a model."""

from collections.abc import Collection, Mapping
from typing import Any

from paramtree._core.leaf import Leaf
from paramtree._core.names import boxed
from paramtree._core.roles import rng_names
from paramtree._rules.alignment import align
from paramtree._sources import opened, opened_with_tree
from paramtree._suggest.draft import Draft, draft
from paramtree._suggest.exact_patterns import exact_patterns
from paramtree._suggest.report import Suggestion


def suggest_rules(loaded: Any, inited: Any) -> Suggestion:
    """Drafts rules from names and shapes. It reads no values, and applies nothing.

    Check what is listed in `.unsure`: those are guesses that the evidence does not settle.

    >>> import numpy as np
    >>> stored = {"head.weight": np.ones((10, 4)), "head.bias": np.ones(10)}
    >>> suggest_rules(stored, {"head": {"kernel": np.ones((4, 10)), "bias": np.ones(10)}}).rules
    [Linear("head", "head")]
    """
    with opened(loaded) as source, opened_with_tree(inited, "the model") as (target, tree):
        alignment = align(source, target, ())
        given = alignment.made
        excused = rng_names(alignment.wanted)
        if tree:
            excused |= tree.settings() - given.keys()
        spare = rng_names(given)
        stored = {name: leaf for name, leaf in given.items() if name not in spare}
        model = {name: leaf for name, leaf in alignment.wanted.items() if name not in excused}
        return suggest(stored, model, spare, alignment.wanted)[0]


def suggest(
    stored: Mapping[str, Leaf],
    model: Mapping[str, Leaf],
    spare: Collection[str],
    whole: Collection[str],
) -> tuple[Suggestion, Draft]:
    """For the leaves in question. `spare` has the other stored names; `whole` is the model."""
    boxes = boxed([*whole])
    bare = boxed([*stored, *spare]) if boxes else {}
    spelt = {name: full for full, name in boxes.items()}
    found = draft(
        {bare.get(name, name): leaf for name, leaf in stored.items()},
        {boxes.get(name, name): leaf for name, leaf in model.items()},
        [bare.get(name, name) for name in spare],
    )
    suggestion = Suggestion(
        found.rules,
        {spelt.get(name, name): doubt for name, doubt in found.doubts.items()},
        [spelt.get(name, name) for name in found.unmatched],
        found.dropped,
        exact_patterns(found.unmatched, [boxes.get(name, name) for name in whole]),
        found.causes,
        list(model),
        list(stored),
    )
    return suggestion, found
