"""`Summary`, the report that `summarize` returns."""

import dataclasses
from collections.abc import Sequence

from paramtree._core.names.names import unknown_name
from paramtree._rendering.blocks import Block, Figure, Line
from paramtree._rendering.report import Report
from paramtree._summary import view
from paramtree._summary.records import Counts, ModuleSummary, OperationSummary, Unsupported


@dataclasses.dataclass(frozen=True, repr=False)
class Summary(Report):
    """The size and the cost of a model and of each of its modules, as `summarize` returns them.

    It prints as a table, and `summary[path]` gives the figures of one module.

    Attributes:
        total: The figures of the whole model.
        modules: The figures of each module. The root is first, and parents precede their children.
        operations: The figures of each kind of operation, most forward FLOPs first.
        unsupported: The operations whose cost is unknown, which the figures leave out.
        complete: False if there is such an operation, or a while loop with no trip count.
        notes: What had to be assumed, such as which branch of a `cond` runs.

    Examples:
        >>> import numpy as np, paramtree as pt
        >>> summary = pt.summarize(lambda w, x: x @ w, np.ones((4, 2)), np.ones((3, 4)))
        >>> summary.total.macs, summary.operations[0].name, summary[""].outputs[0].shape
        (24, 'dot_general', (3, 2))
    """

    total: Counts
    modules: tuple[ModuleSummary, ...]
    operations: tuple[OperationSummary, ...]
    unsupported: tuple[Unsupported, ...]
    complete: bool
    notes: tuple[str, ...]
    _depth: int | None = None

    _WIDTH = 100
    __iter__ = None  # Python would otherwise iterate with __getitem__.

    def __getitem__(self, path: str) -> ModuleSummary:
        """The figures of the module at `path`. A `KeyError` names the nearest paths."""
        for module in self.modules:
            if module.path == path:
                return module
        raise unknown_name(str(path), [m.path for m in self.modules[1:]], "The summary")

    def _blocks(self) -> Sequence[Block]:
        return [
            *view.headline(self.modules[0], self.complete),
            Line(),
            view.module_table(self.modules, self._depth),
            Line(),
            *view.totals(self.total, self.operations),
            Line(),
            *view.footnotes(self.total, self.unsupported, self.notes),
        ]

    def _figures(self) -> Sequence[Figure]:
        return view.figures(self.modules, self.operations, self._depth)
