"""Drafts the rules that would make a checkpoint fit a model."""

from collections.abc import Collection, Mapping
from typing import Any

from paramtree._core.leaf import Leaf
from paramtree._core.roles import rng_names
from paramtree._rules.alignment import Alignment, align
from paramtree._sources import opened, opened_with_tree
from paramtree._suggest.draft import Draft, make_draft
from paramtree._suggest.exact_patterns import exact_patterns
from paramtree._suggest.report import Suggestion


def suggest_rules(loaded: Any, inited: Any) -> Suggestion:
    """Drafts the rules that make a checkpoint fit a model, from their names and shapes.

    It reads no values and applies nothing. Names and shapes cannot settle everything, so check the
    leaves that the result lists as `unsure`.

    Args:
        loaded: The checkpoint: a path, an open `Checkpoint` or a tree of arrays.
        inited: The model's parameters, in any of those forms. Abstract arrays will do.

    Returns:
        A `Suggestion`. Pass its `rules` and `dont_load` to `merge_params`.

    Example:
        >>> import numpy as np
        >>> stored = {"head.weight": np.ones((10, 4)), "head.bias": np.ones(10)}
        >>> suggest_rules(stored, {"head": {"kernel": np.ones((4, 10)), "bias": np.ones(10)}}).rules
        [Linear("head", "head")]
    """
    with opened(loaded) as checkpoint, opened_with_tree(inited, "the model") as (target, tree):
        alignment = align(checkpoint, target, ())
        given = alignment.made
        excused = rng_names(alignment.wanted, alignment.bare)
        if tree:
            excused |= tree.settings() - given.keys()
        spare = rng_names(given, alignment.bare)
        stored = {name: leaf for name, leaf in given.items() if name not in spare}
        model = {name: leaf for name, leaf in alignment.wanted.items() if name not in excused}
        return suggest(alignment, stored=stored, model=model, spare=spare)[0]


def suggest(
    alignment: Alignment,
    *,
    stored: Mapping[str, Leaf],
    model: Mapping[str, Leaf],
    spare: Collection[str],
) -> tuple[Suggestion, Draft]:
    """Drafts rules for part of an alignment, to fill the leaves in `model` from those in `stored`.

    `spare` has other stored names, which no rule may drop.
    """
    bare, with_box = alignment.bare, alignment.bare.inverse()
    draft = make_draft(
        {bare[name]: leaf for name, leaf in stored.items()},
        {bare[name]: leaf for name, leaf in model.items()},
        spare=[bare[name] for name in spare],
    )
    suggestion = Suggestion(
        rules=draft.rules(),
        doubts={with_box[name]: str(doubt) for name, doubt in draft.doubts.items()},
        unmatched=[with_box[name] for name in draft.unmatched],
        dropped=draft.dropped,
        dont_load=exact_patterns(draft.unmatched, [bare[name] for name in alignment.wanted]),
        causes=draft.causes(),
        _model=list(model),
        _stored=list(stored),
    )
    return suggestion, draft
