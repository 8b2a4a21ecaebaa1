"""Lays out a merge plan: the cause first, then the leaves, then what to do."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from paramtree._core.folding import Fold, fold
from paramtree._core.units import plural
from paramtree._merge.report import MergePlan
from paramtree._rendering.blocks import Block, Cell, Line, Node, Outline, Row, Sign, Table
from paramtree._rendering.name_lists import count_cell, folded_rows, name_rows
from paramtree._rules.alignment import first_problems
from paramtree._rules.rules import python_string
from paramtree._suggest.report import Suggestion

_MOST_LINES = 28
_FEWEST_ROWS, _MOST_ROWS = 2, 8
_MOST_RULES, _MOST_PATTERNS, _MOST_CAUTIONS = 12, 6, 3


def failure(plan: MergePlan) -> list[Block]:
    model = _model_names(plan)
    if plan.missing or plan.unexpected or plan.mismatched:
        verdict = f"{len(plan.loaded):,} of {plural(len(model), 'leaf')} match"
    elif plan.problems:
        verdict = plural(len(plan.problems), "problem")
    else:
        verdict = "nothing would be loaded"
    top = [Line(f"{plan.checkpoint} does not fit the model: {verdict}.")]
    top += [Line(text, "error") for text in first_problems(plan.problems)]
    top += [Line(" ".join(s.causes)) for s in [plan.suggestion] if s and s.causes]
    top += [Line(text, "warning") for text in plan.warnings[:2]]
    end = [*(_fix(plan.suggestion) if plan.suggestion else ()), *map(Line, plan._advice)]
    kinds = sum(map(bool, (plan.missing, plan.unexpected, plan.mismatched))) or 1
    most = max(_FEWEST_ROWS, min(_MOST_ROWS, (_MOST_LINES - len(top) - len(end)) // kinds))
    lone = name_rows("-", plan.missing, model, most)
    lone += name_rows("+", plan.unexpected, plan.sources, most)
    return [*top, Table("<<", lone), _shape_table(plan, plan.mismatched, most), *end]


def _fix(suggestion: Suggestion) -> list[Line]:
    rules, patterns = suggestion.rules, suggestion.dont_load
    code = []
    if len(rules) > _MOST_RULES:
        code = [f"  rules=[{rules[0]},", *(f"         {rule}," for rule in rules[1:_MOST_RULES])]
        code.append(f"         ...],  # {len(rules)} in all: print(error.plan.suggestion)")
    elif rules:
        code = ("  rules=[" + ",\n         ".join(map(repr, rules)) + "],").split("\n")
    if len(patterns) > _MOST_PATTERNS:
        code.append("  dont_load=error.plan.suggestion.dont_load")
    elif patterns:
        code.append(f"  dont_load=[{', '.join(map(python_string, patterns))}]")
    return [
        Line("These would make it fit; check that they are what you mean:"),
        *(Line(text, "code") for text in code),
        *(Line(note) for note in suggestion._cautions(at_init=False)[-_MOST_CAUTIONS:]),
    ]


def success(plan: MergePlan) -> list[Block]:
    model = _model_names(plan)
    headline = f"{plan.checkpoint} fits: {len(plan.loaded):,} of {plural(len(model), 'leaf')} load."
    blocks: list[Block] = [Line(headline)]

    def section(title: str, rows: Sequence[Row]) -> None:
        blocks.extend([Line(f"{title}:"), Table("<<<<", rows)] if rows else [])

    for reason, names in _by(plan.kept, plan.reasons).items():
        section(f"Kept at init, as {reason}", name_rows("-", names, model, _MOST_ROWS))
    for reason, names in _by(plan.skipped, plan.reasons).items():
        section(f"Skipped, as {reason}", name_rows("+", names, plan.sources, _MOST_ROWS))
    stored = [name for names in plan.sources.values() for name in names] if plan.dropped else []
    section("Dropped by a rule", name_rows("+", plan.dropped, stored, _MOST_ROWS))
    for rule, names in _by(plan.shapes, plan.resized).items():
        title = f"Resized by {rule}" if rule else "Loaded in another shape, by any_shape"
        section(title, _shape_table(plan, names, _MOST_ROWS).rows)
    casts = {name: f"Cast from {a} to {b}" for name, (a, b) in plan.casts.items()}
    for name, (ours, theirs) in plan._other_dtypes.items():
        casts[name] = f"Left in {ours}, though the model has {theirs} (see match_dtype)"
    for title, names in _by(casts, casts).items():
        section(title, name_rows("~", names, model, _FEWEST_ROWS + 1))
    return [*blocks, *(Line(text, "warning") for text in plan.warnings)]


def outline(plan: MergePlan) -> Outline:
    fates: dict[str, tuple[Sign, Sequence[str]]] = {
        "loaded": ("", plan.loaded),
        "kept": ("", plan.kept),
        "missing": ("-", plan.missing),
        "mismatched": ("~", plan.mismatched),
        "unexpected": ("+", plan.unexpected),
        "skipped": ("", plan.skipped),
    }
    nodes = [
        Node(name, [Cell(fate), Cell(_stored_as(name, plan.sources.get(name, ())))], 1, sign)
        for fate, (sign, names) in fates.items()
        for name in names
    ]
    return Outline("Leaves", ["fate", "stored as"], nodes)


def _stored_as(name: str, stored: Sequence[str]) -> str:
    return "" if stored == (name,) else ", ".join(found.label for found in fold(stored))


def _model_names(plan: MergePlan) -> list[str]:
    return [*plan.loaded, *plan.kept, *plan.missing, *plan.mismatched]


def _by(names: Iterable[str], titles: Mapping[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[titles.get(name, "")].append(name)
    return groups


def _shape_table(plan: MergePlan, names: Sequence[str], most: int) -> Table:
    def cells(found: Fold) -> list[str]:
        model, stored = plan.shapes[found.names[0]]
        theirs = "the rule does not fit" if stored is None else f"checkpoint {stored}"
        return [f"model {model}", theirs, *count_cell(found)]

    return Table("<<<<", folded_rows("~", fold(names, plan.shapes.get), most, cells))
