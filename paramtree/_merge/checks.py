"""Checks what a plan cannot show: the values that a merge loads, and that processes agree."""

from collections.abc import Mapping, Sequence
from typing import Any

from paramtree._core.errors import MismatchError
from paramtree._core.names.folding import fold
from paramtree._core.names.names import quoted
from paramtree._core.runtime import logs
from paramtree._core.runtime.processes import (
    require_agreement,
    require_same_values,
)
from paramtree._core.units import plural
from paramtree._merge.plan import Request
from paramtree._merge.report import MergePlan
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


def check_values(plan: MergePlan, nan: Sequence[str], inf: Sequence[str]) -> None:
    """Raises for the leaves with NaN, and warns of those with Inf."""
    if nan:
        raise MismatchError(
            f"{plan.checkpoint} has NaN in {_leaves(nan)}. Load an earlier step, keep them "
            "at init with dont_load, or pass check_nan=False.",
            plan,
        )
    if inf:
        logs.warn(f"{plan.checkpoint} has Inf in {_leaves(inf)}, as only a mask should.")


def check_settings(plan: MergePlan, values: Mapping[str, Any], model: OpenTree) -> None:
    """Warns if the checkpoint overwrote a model's settings, such as a dropout rate."""
    if changed := [n for n in model.settings() & values.keys() if values[n] != model.values[n]]:
        logs.warn(
            f"{plan.checkpoint} changes the model's settings in {_leaves(changed)}. "
            "To keep your own, name them in dont_load."
        )


def _leaves(names: Sequence[str]) -> str:
    return f"{plural(len(names), 'leaf')}: {quoted([found.label for found in fold(names)])}"
