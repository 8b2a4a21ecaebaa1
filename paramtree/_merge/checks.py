"""Checks what a plan cannot show: the values that a merge loads, and that processes agree."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from paramtree._core.errors import MismatchError
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.roles import may_be_infinite
from paramtree._core.names.folding import fold
from paramtree._core.names.names import quoted
from paramtree._core.runtime.processes import require_agreement, require_same_values
from paramtree._core.units import plural
from paramtree._merge.plan import Request
from paramtree._merge.report import MergePlan
from paramtree._merge.transfer import Transferred
from paramtree._numerics.changes import Tolerance
from paramtree._numerics.reductions import compare
from paramtree._rules.alignment import Alignment
from paramtree._trees.model_tree import OpenTree


def check_ties(plan: MergePlan, alignment: Alignment, ties: Mapping[str, str]) -> None:
    """Raises if the checkpoint has two different values for an array that the model shares."""
    made = alignment.made
    for name, usual in ties.items():
        if name in made and usual in plan.loaded:
            a, b = made[usual], made[name]
            if a.shape != b.shape or compare([(a, b)], Tolerance())[0].rows:
                raise MismatchError(
                    f"The model shares {quoted([usual, name])}, but {plan.checkpoint} has two "
                    "values for them. Drop one with a rule.",
                    plan,
                )


def check_processes(
    plan: MergePlan, alignment: Alignment, request: Request, model: OpenTree
) -> None:
    """Raises on all processes unless each would put the same values into the shared arrays."""
    require_agreement("steps", request.source.origin.step)
    stored = [alignment.sources[name] for name in plan.loaded]
    require_agreement("leaves, rules or dtypes", (plan.loaded, stored, plan.casts, request.rules))
    shared = [n for n in plan.loaded if model.placement(n).with_devices(n).spans_processes]
    names = {stored for name in shared for stored in alignment.sources[name]}
    leaves = {name: request.source[name] for name in names}
    require_same_values({name: leaf for name, leaf in leaves.items() if not leaf.is_global()})


def check_values(
    plan: MergePlan, leaves: Mapping[str, Leaf], found: Transferred, request: Request
) -> None:
    """Raises for the leaves that hold NaN, or Inf that is not their own."""
    model = request.model if request.tree else {}
    inf = [x for x in found.inf if not _has_own_infinities(x, leaves[x], model.get(x))]
    ways = "Load an earlier step, keep them at init with dont_load, or pass check_nan=False."
    if request.resuming:
        ways = "Resume from an earlier step, or start them anew with dont_load."
    for what, names in (("NaN", found.nan), ("Inf", inf)):
        if names:
            raise MismatchError(f"{plan.checkpoint} has {what} in {_leaves(names)}. {ways}", plan)


def _has_own_infinities(name: str, leaf: Leaf, like: Leaf | None) -> bool:
    """Says whether a leaf's infinities are no sign of divergence.

    They are not in a number that is no parameter, such as the best loss so far, nor in an additive
    mask, which holds only 0 and -Inf, nor where the model's own leaf `like` has the same ones.
    """
    if may_be_infinite(name, leaf):
        return True
    if leaf.is_global():
        return False
    values = leaf.read()
    if np.all((values == 0) | (values == -np.inf)) and np.any(values == 0):
        return True
    if like is None or like.abstract or like.is_global() or like.shape != leaf.shape:
        return False
    infinite = np.isinf(values)
    return bool(np.all(values[infinite] == like.read()[infinite]))


def check_settings(plan: MergePlan, values: Mapping[str, Any], model: OpenTree) -> None:
    """Raises if the checkpoint would overwrite a model's settings, such as a dropout rate."""
    names = sorted(n for n in model.settings() & values.keys() if values[n] != model.values[n])
    if names:
        raise MismatchError(
            f"{plan.checkpoint} would change the model's settings in {_leaves(names)}, the first "
            f"from {model.values[names[0]]} to {values[names[0]]}. Keep your own by naming them "
            "in dont_load, or build the model with the stored ones.",
            plan,
        )


def _leaves(names: Collection[str]) -> str:
    return f"{plural(len(names), 'leaf')}: {quoted([found.label for found in fold(names)])}"
