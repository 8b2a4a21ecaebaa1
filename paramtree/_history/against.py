"""Follows the differences between two runs, one step after another."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import natural_order
from paramtree._diff.texts import TextChange
from paramtree._history.leaf_states import Step
from paramtree._history.report import Comparison, FirstDifference, TextDifference
from paramtree._history.timeline import Timeline, relative_change


class Divergence:
    """What the steps so far show of two runs: where they part, and how far apart they get."""

    def __init__(self) -> None:
        self._totals: dict[int, float | None] = {}
        self._gaps: dict[str, dict[int, float | None]] = defaultdict(dict)
        self._texts: dict[str, TextDifference] = {}
        self._of_leaves: FirstDifference | None = None
        self._of_texts: FirstDifference | None = None

    def add(
        self,
        step: Step,
        others: Mapping[str, Leaf],
        texts: Collection[TextChange],
        timeline: Timeline,
    ) -> None:
        """Takes in the next step, which `timeline` has already, with the other run's leaves."""
        for module, names in timeline.members.items():
            self._gaps[module][step.number] = relative_change(step.states[n].gap for n in names)
        weights = [n for module in timeline.weight_modules() for n in timeline.members[module]]
        self._totals[step.number] = relative_change(step.states[name].gap for name in weights)
        for text in texts:
            self._texts.setdefault(text.name, TextDifference(step.number, text.old, text.new))
        metadata: dict[str, tuple[Any, Any]] = {x.name: (x.old, x.new) for x in texts}
        leaves = [name for name in {*step.leaves, *others} if _differs(name, step, others)]
        if leaves and self._of_leaves is None:
            earlier = {name: (text.run, text.other) for name, text in self._texts.items()}
            self._of_leaves = FirstDifference(
                step.number, natural_order(leaves), earlier | metadata
            )
        if any(text.counts for text in texts) and self._of_texts is None:
            self._of_texts = FirstDifference(step.number, [], metadata)

    def first_difference(self) -> FirstDifference | None:
        """Returns the first difference of a leaf, or if there is none, of the stored text."""
        return self._of_leaves or self._of_texts

    def comparison(
        self, path: str, steps: list[int], unshared: list[int], damaged: Mapping[int, str]
    ) -> Comparison:
        """Returns the gaps at each of the run's `steps`."""
        return Comparison(
            path=path,
            steps=list(self._totals),
            gap=[self._totals.get(step) for step in steps],
            modules={
                module: [self._gaps[module].get(step) for step in steps]
                for module in natural_order(self._gaps)
            },
            metadata=self._texts,
            unshared=unshared,
            damaged=damaged,
        )


def _differs(name: str, step: Step, others: Mapping[str, Leaf]) -> bool:
    gap = step.states[name].gap if name in step.states else None
    return gap is None or gap.rows > 0 or step.leaves[name].dtype_name != others[name].dtype_name
