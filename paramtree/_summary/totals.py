"""Adds up the work and the sizes of a model for each module and for each kind of operation."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from paramtree._core.names.folding import fold
from paramtree._summary.records import Costs, Counts, ModuleSummary, OperationSummary, Unsupported
from paramtree._summary.report import Summary
from paramtree._summary.weights import Size
from paramtree._summary.work import ModelWork, OpWork, Phase, module_label, owner


def add_up(model: ModelWork, sizes: Iterable[Size], depth: int | None) -> Summary:
    """Makes the summary. Each figure goes to one module's `own`, and to all its ancestors."""
    own: dict[str, Counter[str]] = {path: Counter() for path in model.modules}
    by_operation: dict[str, Counter[str]] = defaultdict(Counter)
    missing: Counter[tuple[str, str, Phase]] = Counter()
    for path, phase, op, count, work, _ in model.ops:
        if work is None:
            missing[op, path, phase] += count
            continue
        if phase == "forward":
            by_operation[op]["count"] += count
        prefix = "" if phase == "forward" else f"{phase}_"
        for sums in own[owner(path, own)], by_operation[op]:
            sums[f"{prefix}macs"] += work.macs
            sums[f"{prefix}flops"] += work.flops
    for name, params, pruned, state in sizes:
        own[owner(name, own)].update(params=params, pruned=pruned, state=state)
    for path, size in (model.saved or {}).items():
        own[owner(path, own)]["saved_bytes"] += size

    modules = _modules(model, own)
    operations = [
        OperationSummary(**_fields(Costs, sums, model), name=name, count=sums["count"])
        for name, sums in by_operation.items()
        if sums.total() > sums["count"]
    ]
    operations.sort(key=lambda op: (-op.flops, -(op.backward_flops or 0), op.name))
    unsupported = tuple(Unsupported(*key, count) for key, count in missing.items() if count)
    return Summary(
        total=Counts(**{f.name: getattr(modules[0], f.name) for f in dataclasses.fields(Counts)}),
        modules=tuple(modules),
        operations=tuple(operations),
        unsupported=unsupported,
        complete=not unsupported and not model.guessed_trips,
        notes=(*model.notes, *_user_price_notes(model.ops)),
        _depth=depth,
    )


def _modules(model: ModelWork, own: dict[str, Counter[str]]) -> list[ModuleSummary]:
    """A row for each module, parents first, with the sums over its descendants."""
    children: dict[str, dict[str, None]] = defaultdict(dict)
    for path in model.modules:
        while path:  # A list of layers, which is never called, is listed where its first one is.
            parent = owner(path.rpartition("/")[0], own)
            children[parent][path] = None
            path = parent

    def visit(path: str, parent: str | None) -> tuple[Counter[str], list[ModuleSummary]]:
        sums, below = own[path].copy(), []
        for child in children[path]:
            child_sums, rows = visit(child, path)
            sums.update(child_sums)
            below += rows
        row = ModuleSummary(
            **_fields(Counts, sums, model),
            **vars(model.modules[path]),
            path=path,
            parent=parent,
            own=Counts(**_fields(Counts, own[path], model)),
        )
        return sums, [row, *below]

    return visit("", None)[1]


def _fields(record: type[Costs], sums: Counter[str], model: ModelWork) -> dict[str, Any]:
    """The sums as a record's fields, with None for what was not counted."""
    uncounted: tuple[str, ...] = () if model.has_backward else ("backward", "recomputed", "update")
    if model.saved is None:
        uncounted += ("saved",)
    names = [field.name for field in dataclasses.fields(record)]
    return {name: None if name.startswith(uncounted) else sums[name] for name in names}


def _user_price_notes(ops: Sequence[OpWork]) -> Iterator[str]:
    if paths := {op.path for op in ops if op.op == "rule"}:
        labels = ", ".join(module_label(label) for label, _ in fold(paths))
        yield f"Priced by a rule or a flops method, in place of the operations inside: {labels}."
