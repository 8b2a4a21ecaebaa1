"""Where a port and its reference part."""

import collections
import dataclasses
import linecache
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from paramtree._core.names.folding import braces, fold
from paramtree._core.units import plural
from paramtree._rendering.blocks import Block, Cell, Figure, Line, Node, Outline, Row, Table
from paramtree._rendering.report import Report, plain
from paramtree._rendering.text import to_text

_MOST_LINES = 28
_MOST_LABELS = 3
_MOST_RULES = 4
_LONGEST_CODE = 100


@dataclasses.dataclass(frozen=True)
class Fault:
    """A place where the port differs from the reference, although all before it agrees."""

    module: str
    """The port's module, as a path. The root's is empty."""
    step: int | None
    """The step of the outermost scan or loop that it is in."""
    line: str | None
    """`file:line` in the user's code."""
    reference_module: str | None
    error: float | None
    """The relative L2 error that it makes in the first value to show it."""
    cause: str | None
    """A change that was made and seen to mend it, or inputs or dropout that explain it."""
    rules: Sequence[str] = ()
    """Rules that load the weights rightly from the reference's, if that mends it."""
    facts: Sequence[str] = ()
    """What is known of it when there is no cause."""
    _kind: str | None = dataclasses.field(default=None, repr=False)
    """Equal for faults that one line makes for the same reason."""


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How many of a module's values have a twin, and the largest error among them."""

    values: int
    error: float


@dataclasses.dataclass(frozen=True, repr=False)
class Verification(Report):
    """Whether a port computes what its reference does, and where it does not."""

    ok: bool
    """Whether the outputs agree and there is no fault."""
    error: float | None
    """The relative L2 error of the worst output. None if no outputs could be compared."""
    faults: Sequence[Fault]
    """In the order of execution."""
    unchecked: Sequence[str]
    """The modules that compute something, of which no value could be compared."""
    modules: Mapping[str, Agreement]
    precision: str
    """The narrowest dtype on either side, whose rounding is allowed for."""
    notes: Sequence[str]
    _outputs_agree: bool

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return dict(plain(self))

    def _blocks(self) -> Sequence[Block]:
        ending = [Line(note, "warning") for note in self.notes]
        if self.unchecked:
            text = f"Could not be compared: {_labels(self.unchecked)}."
            ending.append(Line(text, "warning", full="\n".join(self.unchecked)))
        if self.modules:
            count = sum(it.values for it in self.modules.values())
            worst = max(it.error for it in self.modules.values())
            start = "Inside, it agrees" if self.ok else "Everything else agrees"
            where = f"{plural(count, 'value')} in {plural(len(self.modules), 'module')}"
            ending.append(Line(f"{start} to {worst:.0e} in {self.precision}: {where}."))
        blocks: list[Block] = [Line(self._headline(), "" if self.ok else "error")]
        groups = _alike(self.faults)
        for at, group in enumerate(groups):
            lines = _fault_blocks(group)
            if len(blocks) + len(lines) + len(ending) >= _MOST_LINES:
                rest = [fault.module for group in groups[at:] for fault in group]
                more = f"... and {plural(len(rest), 'more fault')}, in {_labels(rest)}."
                hidden = [block for group in groups[at:] for block in _fault_blocks(group)]
                blocks.append(Line(f"{more} The page and the JSON have all.", full=to_text(hidden)))
                break
            blocks += lines
        return [*blocks, *ending]

    def _headline(self) -> str:
        if self.error is None:
            return "The port differs from the reference: their outputs have different sizes."
        if self.ok:
            return f"The port agrees with the reference: its outputs are within {self.error:.1e}."
        if self._outputs_agree:
            return f"The port differs inside, although its outputs are within {self.error:.1e}."
        return f"The port differs from the reference: its outputs are {_off_by([self.error])}."

    def _figures(self) -> Sequence[Figure]:
        faults = collections.defaultdict(list)
        for fault in self.faults:
            faults[fault.module].append(fault.error or 0.0)
        nodes = []
        for name in dict.fromkeys([*self.modules, *faults, *self.unchecked]):
            found = self.modules.get(name, Agreement(0, 0.0))
            error = max([found.error, *faults.get(name, ())])
            cells = [
                Cell(f"{found.values}", found.values),
                Cell("not compared" if name in self.unchecked else f"{error:.1e}", error),
            ]
            sign: Any = "~" if name in faults else ""
            nodes.append(Node(name or "(model)", cells, min(error, 1.0), sign))
        return [Outline("Modules", ["values that agree", "largest error"], nodes)] if nodes else []


def module_name(label: str) -> str:
    """A module's name for a sentence, where that of a Sequential's child would read as a number."""
    return f"module {label}" if re.match(r"[\d{]", label) else label


def _alike(faults: Iterable[Fault]) -> list[list[Fault]]:
    """Groups the faults that repeat in the layers of a model."""
    groups = collections.defaultdict(list)
    for fault in faults:
        groups[fault.line, fault.step is None, fault._kind].append(fault)
    return list(groups.values())


def _fault_blocks(group: Sequence[Fault]) -> list[Block]:
    first, where = group[0], _labels(fault.module for fault in group)
    if steps := sorted({fault.step for fault in group if fault.step is not None}):
        where += f", step{'s' * (len(steps) > 1)} {braces([*map(str, steps)]).strip('{}')}"
    how = ""
    if first.error is not None:
        theirs = [fault.reference_module for fault in group if fault.reference_module]
        how = _off_by([fault.error or 0.0 for fault in group])
        how += f" from {module_name(_labels(theirs, 1))}" if theirs else ""
    blocks: list[Block] = [Table("<<", [Row([where, how], "~")])]
    if first.line:
        blocks.append(Line(f"   {_source(first.line)}", "code"))
    said = [first.cause] if first.cause else first.facts
    varies = any((it.cause, it.facts) != (first.cause, first.facts) for it in group)
    blocks += [Line(f"   {'In the first: ' * varies}{text}") for text in said]
    rules = list(dict.fromkeys(rule for fault in group for rule in fault.rules))
    blocks += [Line(f"   pt.{rule},", "code") for rule in rules[:_MOST_RULES]]
    if rest := [f"   pt.{rule}," for rule in rules[_MOST_RULES:]]:
        more = f"   # ... and {plural(len(rest), 'more rule')}, which the page and the JSON have."
        blocks.append(Line(more, "code", full="\n".join(rest)))
    return blocks


def _off_by(errors: Sequence[float]) -> str:
    low, high = f"{min(errors):.1e}", f"{max(errors):.1e}"
    return "not finite" if high == "inf" else f"off by {low}" + f" to {high}" * (low != high)


def _labels(modules: Iterable[str], most: int = _MOST_LABELS) -> str:
    order = {module: at for at, module in enumerate(dict.fromkeys(modules))}
    folds = sorted(fold(order), key=lambda found: order[found.names[0]])
    rest = sum(len(found.names) for found in folds[most:])
    shown = ", ".join(found.label or "the model's own code" for found in folds[:most])
    return shown + f" and {rest} more" * (rest > 0)


def _source(line: str) -> str:
    file, _, number = line.rpartition(":")
    code = linecache.getline(file, int(number)).strip()
    code = code if len(code) <= _LONGEST_CODE else code[: _LONGEST_CODE - 3] + "..."
    return f"{os.path.basename(file)}:{number}  {code}".rstrip()
