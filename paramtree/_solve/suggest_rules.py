"""Drafts the rules that would make a checkpoint fit a model."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.names.patterns import Patterns
from paramtree._sources import need_values, opened, opened_with_tree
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
    kwargs: Mapping[str, Any] | None = None,
    method: str | Callable[..., Any] | None = None,
    reference_kwargs: Mapping[str, Any] | None = None,
    ignore: Patterns = (),
    padding: Any = None,
) -> Suggestion:
    """Drafts the rules that make a checkpoint fit a model.

    Without a `reference` it goes by names and shapes, and reads no values. Those cannot settle
    everything, so check the leaves that the result lists as `unsure`.

    With one, it runs both models, and solves for the stored leaves and layouts that make them
    agree, whatever their names. It goes on past mistakes in the model's code, which the result's
    `verification` then shows. Ctrl-C returns the draft so far.

    Args:
        loaded: The checkpoint: a path, an open `Checkpoint` or a tree of arrays.
        inited: The model's parameters, in any of those forms. Abstract arrays will do.
        reference: A model with the checkpoint's weights, or its recording, as `verify` takes it.
        inputs: The model's positional arguments. One small batch is enough.
        reference_inputs: The reference's, if they differ, as with NCHW images for NHWC.
        apply: Runs the model as `apply(tree, *inputs, **kwargs)`. By default the tree is called.
        kwargs: The model's keyword arguments, such as `{"train": False}`.
        method: What to run instead of `__call__`, as in `verify`. `apply` gets it as `method=`.
        reference_kwargs: The reference's keyword arguments, as in `verify`.
        ignore: Patterns for outputs to leave out, as in `verify`.
        padding: A mask of the positions that count, as in `verify`.

    Returns:
        A `Suggestion`. Call its `load`, or pass its `rules` and `dont_load` to `merge_params`.

    Example:
        >>> import numpy as np
        >>> stored = {"head.weight": np.ones((10, 4)), "head.bias": np.ones(10)}
        >>> suggest_rules(stored, {"head": {"kernel": np.ones((4, 10)), "bias": np.ones(10)}}).rules
        [Linear("head", "head")]
    """
    if reference is None:
        given = {"apply": apply, "reference_inputs": reference_inputs, "kwargs": kwargs}
        given |= {"method": method, "reference_kwargs": reference_kwargs, "padding": padding}
        has_inputs = not isinstance(inputs, tuple | list) or len(inputs) > 0
        given |= {"ignore": ignore or None, "inputs": inputs if has_inputs else None}
        for name, value in given.items():
            if value is not None:
                raise UsageError(f"{name} serves to run a reference. Pass reference= too.")
    with opened(loaded) as checkpoint, opened_with_tree(inited, "the model") as (target, tree):
        draft = draft_whole(checkpoint, target, tree.settings() if tree else set())
        if reference is None:
            return _loading(summarize(draft), loaded, inited)
        # These import JAX.
        from paramtree._solve.runnable import Runnable
        from paramtree._solve.solving import solve
        from paramtree._verify.verify import as_inputs, reference_run

        need_values(checkpoint.leaves)
        arguments = as_inputs(inputs if isinstance(inputs, tuple | list) else [inputs], kwargs)
        port = Runnable(inited, checkpoint, draft.alignment.bare, apply, method, arguments)
        running = reference_run(reference, arguments, reference_inputs, reference_kwargs, method)
        suggestion = solve(draft, port, running, ignore, padding)
        if suggestion.verification:  # It has shown that zeros will do for what nothing fills.
            inited = port.completed(suggestion.unmatched)
        return _loading(suggestion, loaded, inited, match_dtype=True)


def _loading(suggestion: Suggestion, loaded: Any, inited: Any, **options: Any) -> Suggestion:
    def load() -> Any:
        from paramtree._merge.merge_params import merge_params  # This imports JAX.

        return merge_params(loaded, inited, suggestion.dont_load, rules=suggestion.rules, **options)

    return dataclasses.replace(suggestion, _load=load)
