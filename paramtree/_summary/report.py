"""`Summary`, the report that `summarize` returns, and its layout as text and as a page."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from paramtree._core.names.folding import fold
from paramtree._core.names.names import and_more, unknown_name
from paramtree._core.units import percent, scaled
from paramtree._models.arrays import ArraySpec
from paramtree._rendering.blocks import (
    Bars,
    Block,
    Cell,
    Figure,
    Line,
    Outline,
    OutlineNode,
    Row,
    Table,
)
from paramtree._rendering.report import Report
from paramtree._summary.records import Counts, ModuleSummary, OperationSummary, Unsupported
from paramtree._summary.work import module_label

Children = Mapping[str | None, Sequence[ModuleSummary]]

_OPERATIONS_SHOWN, _BARS_SHOWN, _PLACES_SHOWN = 5, 10, 3
_NAME_WIDTH, _SHORTEST_TYPE = 38, 9
"""A module's type is shortened to keep the table within the report's width, but only so far."""
_CONVENTION = (
    "MACs are the multiply-adds of matrix products and convolutions. FLOPs are 2 x MACs plus "
    "elementwise and reduction work."
)
_BACKWARD = " Backward is that pass alone, for the parameters' gradients, without recomputation."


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
            *_headline(self.modules[0], self.complete),
            Line(),
            _module_table(self.modules, self._depth),
            Line(),
            *_totals(self.total, self.operations),
            Line(),
            *_footnotes(self.total, self.unsupported, self.notes),
        ]

    def _figures(self) -> Sequence[Figure]:
        return _page_figures(self.modules, self.operations, self._depth)


def _headline(root: ModuleSummary, complete: bool) -> Iterator[Line]:
    """The first lines: the model's totals, and its inputs."""
    bound, warning = ("", "") if complete else ("at least ", " (incomplete)")
    scope = " in the forward pass" if root.update_flops else ""
    yield Line(
        f"{root.type}: {scaled(root.params)} parameters, {bound}{scaled(root.macs)} MACs, "
        f"{bound}{scaled(root.flops)} FLOPs{scope}{warning}",
        "heading",
    )
    if root.inputs:
        yield Line(f"Inputs: {_arrays(root.inputs, 6)}", full=f"Inputs: {_arrays(root.inputs)}")


def _page_figures(
    modules: Sequence[ModuleSummary], operations: Sequence[OperationSummary], depth: int | None
) -> list[Figure]:
    """What only the HTML page has: a tree of the modules, and bars of where the FLOPs go."""
    levels: dict[str | None, int] = {None: -1}
    nodes = []
    for m in modules:
        levels[m.path] = levels[m.parent] + 1
        if depth is None or levels[m.path] <= depth:
            cells = list(_page_cells(m).values())
            nodes.append(OutlineNode(m.path, cells, m.flops, other_names=[m.type]))
    header = list(_page_cells(modules[0]))
    by_type: dict[str, float] = defaultdict(int)
    for module in modules:
        by_type[module.type or module.path] += module.own.flops
    by_operation = {op.name: op.flops for op in operations}
    found: list[Figure] = [Outline("Modules by forward FLOPs", header, nodes, "FLOPs")]
    for title, flops in (("type of module", by_type), ("operation", by_operation)):
        largest = _largest(flops, _BARS_SHOWN)
        found.append(Bars(f"Where the forward FLOPs go, by {title}", largest, "FLOP"))
    return found


def _page_cells(module: ModuleSummary) -> dict[str, Cell]:
    """A module's cells by their titles. The figures come first, as a phone has room for few."""
    counts = {
        "params": module.params,
        "MACs": module.macs,
        "FLOPs": module.flops,
        "bwd FLOPs": module.backward_flops,
        "recomputed": module.recomputed_flops,
        "state": module.state,
        "calls": module.calls if module.calls > 1 else None,
    }
    return {title: Cell(_number(count), count) for title, count in counts.items()} | {
        "saved": Cell(_number(module.saved_bytes, "B"), module.saved_bytes),
        "type": Cell(module.type),
        "input": Cell(_arrays(module.inputs, 3)),
        "output": Cell(_arrays(module.outputs, 3)),
    }


def _module_table(modules: Sequence[ModuleSummary], depth: int | None) -> Table:
    """The table of modules, with repeated layers folded and empty columns left out."""
    children, root = defaultdict(list), modules[0]
    for module in modules:
        children[module.parent].append(module)
    shown = [(root.type, root), *_folded(children, "", depth, "  ")]
    columns = {
        "module": [name for name, _ in shown],
        "output": [_arrays(m.outputs, 1) for _, m in shown],
        "calls": [(f"{m.calls:,}" if m.calls > 1 else "") for _, m in shown],
        "params": [_number(m.params) for _, m in shown],
        "MACs": [_number(m.macs) for _, m in shown],
        "FLOPs": [_number(m.flops) for _, m in shown],
        "bwd FLOPs": [_number(m.backward_flops) for _, m in shown],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells) or title == "output"}
    rows = [Row(cells) for cells in zip(*columns.values(), strict=True)]
    return Table("<<" + ">" * (len(columns) - 2), rows, list(columns), text_only=True)


def _folded(
    children: Children, parent: str, depth: int | None, indent: str
) -> Iterator[tuple[str, ModuleSummary]]:
    """One labelled row for each set of equal siblings, such as `block{0..11}`."""
    if depth == 0:
        return
    below = None if depth is None else depth - 1
    named = {_name(m): m for m in children.get(parent, ()) if _has_figures(m)}
    order = {name: at for at, name in enumerate(named)}
    folds = fold(named, key=lambda name: _fold_key(named[name], children))
    for label, names in sorted(folds, key=lambda found: order[found.names[0]]):
        module = named[names[0]]
        each = f", each of {len(names)}" if len(names) > 1 else ""
        room = max(_NAME_WIDTH - len(f"{indent}{label} ({each})"), _SHORTEST_TYPE)
        type_name = module.type if len(module.type) <= room else f"{module.type[: room - 2]}.."
        detail = (type_name + each).removeprefix(", ")
        yield f"{indent}{label}" + (f" ({detail})" if detail else ""), module
        yield from _folded(children, module.path, below, indent + "  ")


def _name(module: ModuleSummary) -> str:
    return module.path.removeprefix(f"{module.parent}/") if module.parent else module.path


def _has_figures(module: ModuleSummary) -> bool:
    return any((module.params, module.pruned, module.state, module.flops, module.backward_flops))


def _fold_key(module: ModuleSummary, children: Children) -> Hashable:
    """What two siblings must have in common to share a row."""
    inner = tuple((_name(m), _fold_key(m, children)) for m in children.get(module.path, ()))
    shown = (module.calls, module.params, module.macs, module.flops, module.backward_flops)
    return module.type, module.outputs, shown, inner


def _totals(total: Counts, operations: Sequence[OperationSummary]) -> Iterator[Block]:
    """The exact figures of each pass, the sizes, and the operations that cost the most."""
    passes = [("forward", total.macs, total.flops)]
    if total.backward_macs is not None:
        passes.append(("backward", total.backward_macs, total.backward_flops or 0))
    if total.recomputed_flops:
        passes.append(("recomputed", total.recomputed_macs or 0, total.recomputed_flops))
    if total.update_flops:
        passes.append(("update", total.update_macs or 0, total.update_flops))
    rows = [Row([name, f"{macs:,}", f"{2 * macs:,}", f"{flops:,}"]) for name, macs, flops in passes]
    yield Table("<>>>", rows, ["pass", "MACs", "2 x MACs", "FLOPs"])
    yield Line()
    sizes = [f"Parameters: {total.params:,}"]
    if total.pruned:
        share = percent(total.pruned, total.params + total.pruned)
        sizes[0] += f" in use, {total.pruned:,} pruned ({share}); operations count as if dense"
    if total.state:
        sizes.append(f"Other state: {total.state:,}")
    if total.saved_bytes is not None:
        sizes.append(f"Saved for backward: {scaled(total.saved_bytes, 'B')}")
    yield Line(". ".join(sizes) + ".")
    if largest := _largest({op.name: op.flops for op in operations}, _OPERATIONS_SHOWN):
        shares = [f"{name} {percent(flops, total.flops)}" for name, flops in largest.items()]
        every = "\n".join(f"{op.name} {op.flops:,}" for op in operations if op.flops)
        full = every if "the rest" in largest else ""
        yield Line(f"Forward FLOPs: {', '.join(shares)}.", full=full)


def _footnotes(
    total: Counts, unsupported: Sequence[Unsupported], notes: Sequence[str]
) -> Iterator[Line]:
    """What was not counted, what was assumed, and how FLOPs are defined."""
    paths = defaultdict(set)
    for missing in unsupported:
        paths[missing.name].add(missing.path)
    for name, found in paths.items():
        labels = [module_label(label) for label, _ in fold(found)]
        places = and_more(labels, _PLACES_SHOWN)
        yield Line(
            f"Not counted: {name} in {places}. Give it a price with op_rules={{{name!r}: rule}}.",
            "error",
            "\n".join(labels) if len(labels) > _PLACES_SHOWN else "",
        )
    yield from (Line(note, "warning") for note in notes)
    yield Line(_CONVENTION if total.backward_macs is None else _CONVENTION + _BACKWARD)


def _largest(values: Mapping[str, float], limit: int) -> dict[str, float]:
    """The largest values, none under 0.1% of the sum, and the others added up as one."""
    ranked = sorted((item for item in values.items() if item[1]), key=lambda item: -item[1])
    least = sum(values.values()) / 1000
    limit = min(limit, sum(value >= least for _, value in ranked))
    rest = sum(value for _, value in ranked[limit:])
    return dict(ranked[:limit]) | ({"the rest": rest} if rest else {})


def _number(count: int | None, unit: str = "") -> str:
    return scaled(count, unit) if count else ""


def _arrays(arrays: Sequence[ArraySpec], limit: int | None = None) -> str:
    """The first `limit` arrays as JAX prints them: `f32[8,128]`."""
    shown = []
    for array in arrays[:limit]:
        dtype = array.dtype.replace("float", "f").replace("uint", "u").replace("int", "i")
        shown.append(f"{dtype}[{','.join(map(str, array.shape))}]")
    rest = len(arrays) - len(shown)
    if len(shown) > 1 and len(set(shown)) == 1:
        shown = [f"{len(shown)} x {shown[0]}"]
    return ", ".join(shown) + (f" +{rest}" if rest else "")
