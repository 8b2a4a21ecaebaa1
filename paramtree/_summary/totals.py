"""Adds up a ledger into a summary. Modules nest by path, so every figure is counted once."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from paramtree._core.folding import fold
from paramtree._summary.report import (
    Costs,
    Counts,
    ModuleSummary,
    OperationSummary,
    Summary,
    Unsupported,
)
from paramtree._summary.sizes import Size
from paramtree._summary.work import Charge, Ledger, place

_PREFIXES = {"forward": "", "backward": "backward_", "recomputed": "recomputed_"}


def tally(ledger: Ledger, sizes: Iterable[Size], depth: int | None) -> Summary:
    own: dict[str, Counter[str]] = {path: Counter() for path in ledger.modules}
    by_operation: dict[str, Counter[str]] = defaultdict(Counter)
    missing: Counter[Any] = Counter()
    for path, phase, op, count, work in ledger.charges:
        if work is None:
            missing[op, path, phase] += count
            continue
        by_operation[op]["count"] += count * (phase == "forward")
        for sums in own[_owner(path, own)], by_operation[op]:
            sums[f"{_PREFIXES[phase]}macs"] += work.macs
            sums[f"{_PREFIXES[phase]}flops"] += work.flops
    for name, params, pruned, state in sizes:
        own[_owner(name, own)].update(params=params, pruned=pruned, state=state)
    for path, size in (ledger.saved or {}).items():
        own[_owner(path, own)]["saved_bytes"] += size

    modules = _modules(ledger, own)
    operations = [
        OperationSummary(**_fields(Costs, sums, ledger), name=name, count=sums["count"])
        for name, sums in by_operation.items()
        if sums.total() > sums["count"]
    ]
    operations.sort(key=lambda op: (-op.flops, -(op.backward_flops or 0), op.name))
    unsupported = tuple(Unsupported(*key, count) for key, count in missing.items() if count)  # type: ignore[call-arg]
    return Summary(
        total=Counts(**{f.name: getattr(modules[0], f.name) for f in dataclasses.fields(Counts)}),
        modules=tuple(modules),
        operations=tuple(operations),
        unsupported=unsupported,
        complete=not unsupported and not ledger.guessed,
        notes=(*ledger.notes, *_ruled(ledger.charges)),
        _depth=depth,
    )


def _owner(name: str, paths: Collection[str]) -> str:
    """The innermost module at or around a name."""
    while name not in paths:
        name = name.rpartition("/")[0]
    return name


def _modules(ledger: Ledger, own: dict[str, Counter[str]]) -> list[ModuleSummary]:
    children: dict[str, dict[str, None]] = defaultdict(dict)
    for path in ledger.modules:
        while path:  # A list of layers, which is never called, takes the place of its first one.
            parent = _owner(path.rpartition("/")[0], own)
            children[parent][path] = None
            path = parent

    def visit(path: str, parent: str | None) -> tuple[Counter[str], list[ModuleSummary]]:
        sums, below = own[path].copy(), []
        for child in children[path]:
            child_sums, rows = visit(child, path)
            sums.update(child_sums)
            below += rows
        row = ModuleSummary(
            **_fields(Counts, sums, ledger),
            **vars(ledger.modules[path]),
            path=path,
            parent=parent,
            own=Counts(**_fields(Counts, own[path], ledger)),
        )
        return sums, [row, *below]

    return visit("", None)[1]


def _fields(record: type[Costs], sums: Counter[str], ledger: Ledger) -> dict[str, Any]:
    uncounted = ("backward", "recomputed", "saved") if ledger.saved is None else ()
    names = [field.name for field in dataclasses.fields(record)]
    return {name: None if name.startswith(uncounted) else sums[name] for name in names}


def _ruled(charges: Sequence[Charge]) -> Iterator[str]:
    if paths := {charge.path for charge in charges if charge.op == "rule"}:
        places = ", ".join(place(label) for label, _ in fold(paths))
        yield f"Priced by a rule or a flops method, in place of the operations inside: {places}."
