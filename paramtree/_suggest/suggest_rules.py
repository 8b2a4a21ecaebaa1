"""Drafts the rules that would make a checkpoint fit a model."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.roles import rng_names
from paramtree._core.names.names import natural_order
from paramtree._rules.alignment import Alignment, align
from paramtree._sources import opened, opened_with_tree
from paramtree._suggest.causes import causes_of
from paramtree._suggest.draft import Draft, make_draft
from paramtree._suggest.exact_patterns import exact_patterns
from paramtree._suggest.losses import find_loss
from paramtree._suggest.report import Suggestion


def suggest_rules(
    loaded: Any,
    inited: Any,
    *,
    reference: Any = None,
    inputs: Any = (),
    reference_inputs: Any = None,
    apply: Callable[..., Any] | None = None,
) -> Suggestion:
    """Drafts the rules that make a checkpoint fit a model.

    Without a `reference` it goes by names and shapes, and reads no values. Those cannot settle
    everything, so check the leaves that the result lists as `unsure`. With one, it runs both
    models, and chooses the stored leaves and layouts that make them agree, whatever their names.

    Args:
        loaded: The checkpoint: a path, an open `Checkpoint` or a tree of arrays.
        inited: The model's parameters, in any of those forms. Abstract arrays will do.
        reference: A model with the checkpoint's weights, or its recording, as `verify` takes it.
        inputs: The model's positional arguments. One small batch is enough.
        reference_inputs: The reference's, if they differ, as with NCHW images for NHWC.
        apply: Runs the model as `apply(tree, *inputs)`. By default the tree is called.

    Returns:
        A `Suggestion`. Pass its `rules` and `dont_load` to `merge_params`.

    Example:
        >>> import numpy as np
        >>> stored = {"head.weight": np.ones((10, 4)), "head.bias": np.ones(10)}
        >>> suggest_rules(stored, {"head": {"kernel": np.ones((4, 10)), "bias": np.ones(10)}}).rules
        [Linear("head", "head")]
    """
    if reference is None and (apply is not None or reference_inputs is not None):
        raise UsageError(
            "apply and reference_inputs serve to run a reference. Pass reference= too."
        )
    with opened(loaded) as checkpoint, opened_with_tree(inited, "the model") as (target, tree):
        drafter = functools.partial(_from_names, settings=tree.settings() if tree else set())
        if reference is None:
            return drafter(checkpoint, target)
        from paramtree._solve.runnable import RunnableModel
        from paramtree._solve.settle import settle

        model = RunnableModel(tree, apply, inputs)
        return settle(checkpoint, model, drafter, reference, reference_inputs)


def _from_names(checkpoint: Checkpoint, target: Checkpoint, settings: set[str]) -> Suggestion:
    """Drafts rules from names and shapes. RNG state, and `settings` that are not stored, stay."""
    alignment = align(checkpoint, target, ())
    given = alignment.made
    excused = rng_names(alignment.wanted, alignment.bare) | (settings - given.keys())
    spare = rng_names(given, alignment.bare)
    stored = {name: leaf for name, leaf in given.items() if name not in spare}
    model = {name: leaf for name, leaf in alignment.wanted.items() if name not in excused}
    metadata = checkpoint.origin.metadata
    draft = draft_for(alignment, stored=stored, model=model, spare=spare, metadata=metadata)
    return summarise(draft, alignment)


def draft_for(
    alignment: Alignment,
    *,
    stored: Mapping[str, Leaf],
    model: Mapping[str, Leaf],
    spare: Collection[str],
    metadata: Mapping[str, Any],
) -> Draft:
    """Drafts part of an alignment, to fill the leaves in `model` from those in `stored`.

    `spare` has other stored names, which no rule may drop. `metadata` is the checkpoint's.
    """
    bare = alignment.bare
    return make_draft(
        {bare[name]: leaf for name, leaf in stored.items()},
        {bare[name]: leaf for name, leaf in model.items()},
        spare=[bare[name] for name in spare],
        metadata=metadata,
    )


def summarise(draft: Draft, alignment: Alignment, misfits: Collection[str] = ()) -> Suggestion:
    """Writes a draft's rules, and words its doubts and what it loses.

    `misfits` are leaves outside the draft that both sides have in other shapes. They stay at init.
    """
    bare, with_box = alignment.bare, alignment.bare.inverse()
    stored = {bare[name]: leaf for name, leaf in alignment.made.items()}
    model = {bare[name]: leaf for name, leaf in alignment.wanted.items()}
    others = [bare[name] for name in misfits]
    unmatched = natural_order([*draft.unmatched, *others])
    dropped = draft.lost.union(stored.keys() & others)
    guesses = defaultdict(list)
    for name, doubt in draft.doubts.items():
        guesses[str(doubt), doubt.remedy].append(with_box[name])
    return Suggestion(
        rules=draft.rules(),
        doubts={name: ". ".join(why) for why, names in guesses.items() for name in names},
        unmatched=[with_box[name] for name in unmatched],
        dropped=draft.dropped,
        dont_load=exact_patterns(unmatched, model),
        causes=causes_of(draft),
        _guesses=dict(guesses),
        _loss=find_loss(stored, model, dropped=dropped, unmatched=unmatched, growth=draft.growth()),
        _model=[with_box[name] for name in (*draft.model, *others)],
        _stored=[*stored, *draft.spare],
    )
