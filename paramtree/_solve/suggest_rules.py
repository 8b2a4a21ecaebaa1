"""Drafts the rules that would make a checkpoint fit a model."""

import functools
from collections.abc import Callable
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._sources import opened, opened_with_tree
from paramtree._suggest.draft import draft_whole
from paramtree._suggest.report import Suggestion, summarize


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
    return summarize(draft_whole(checkpoint, target, settings))
