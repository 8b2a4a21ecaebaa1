"""Where a port and its reference part."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from os.path import basename
from typing import Any, Literal, NamedTuple

from paramtree._core.names.folding import braces, fold
from paramtree._core.names.names import and_more
from paramtree._core.units import plural
from paramtree._models.lines import code_at
from paramtree._rendering.blocks import Block, Figure, Line, Row, Style, Table
from paramtree._rendering.report import Report, plain
from paramtree._verify import page

GOES_ON = "Since the last values that agree, "
"""Starts the fact that says in words what a fault's `operations` show."""
_MOST_LINES = 28
_MOST_LABELS = 3
_MOST_RULES = 4
_LONGEST_CODE = 100
_SIDES: Mapping[str, Style] = {"-": "-", "+": "+"}


class Occurrence(NamedTuple):
    """One layer or step in which a mistake shows."""

    module: str
    step: int | None
    reference_module: str | None
    error: float | None
    order: int
    """Its place in the order of execution."""


@dataclasses.dataclass(frozen=True)
class Fault:
    """A mistake, at the first place where the port differs although all before it agrees."""

    module: str
    """The port's module, as a path. The root's is empty."""
    step: int | None
    """The step of the outermost loop that it is in."""
    line: str | None
    """`file:line` in the user's code."""
    reference_module: str | None
    error: float | None
    """The relative L2 error that it makes in the first value to show it."""
    cause: str | None
    """A change that was made and seen to mend it, or what was seen directly, such as dropout."""
    rules: Sequence[str]
    """Rules that load the weights rightly from the reference's, if that mends it."""
    facts: Sequence[str]
    """What else is known of it."""
    lines: Sequence[str]
    """Up to 8 lines of the user's that can hold the mistake, starting with `line`."""
    reference_line: str | None
    operations: Sequence[str]
    """Where the two computations differ: `-` lines are the port's, and `+` the reference's."""
    where: str | None
    """Which heads, positions or channels differ, if not all."""
    phase: str
    """`forward`, `backward`, `state` or `update`."""
    occurrences: Sequence[Occurrence]
    """Each layer and step in which it shows, starting with this one."""
    _arrays: tuple[Any, Any] = dataclasses.field(repr=False, compare=False)

    @property
    def value(self) -> Any:
        """The port's array. None for a cast or a stopped gradient, which no one array shows."""
        return self._arrays[0]

    @property
    def expected(self) -> Any:
        """The reference's array, in the layout of the port's if they have the same size."""
        return self._arrays[1]


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How many of a module's values have a match, and the largest error among them."""

    values: int
    error: float


@dataclasses.dataclass(frozen=True)
class Rounding:
    """How far each side's outputs are, as it really runs, from those of the widened run."""

    port: float | None
    reference: float


@dataclasses.dataclass(frozen=True, repr=False)
class Verification(Report):
    """Whether a port computes what its reference does, and where it does not."""

    ok: bool
    """Whether the `verdict` is that they agree."""
    error: float | None
    """The relative L2 error of the worst output. None if no outputs could be compared."""
    faults: Sequence[Fault]
    """In the order of execution."""
    unchecked: Sequence[str]
    """The modules that compute something, of which no value could be compared."""
    modules: Mapping[str, Agreement]
    """How well each other module agrees."""
    precision: str
    """The narrowest dtype on either side."""
    notes: Sequence[str]
    """What was left out, and why a run is inconclusive."""
    _outputs_agree: bool
    rounding: Rounding | None = None
    """Given if either side has a dtype narrower than float32, and they do not differ."""
    gradient_error: float | None = None
    """The error of the worst gradient, with `grad=True`."""
    _is_inconclusive: bool = False
    _is_complete: bool = False
    """Whether all of the port but its faults was seen to agree."""
    _trail: Sequence[tuple[int, str, float]] = ()
    """For each value that agrees, its place in the order of execution, its module and its error."""

    @property
    def verdict(self) -> Literal["agrees", "differs", "inconclusive"]:
        """A run that could not have shown a mistake is inconclusive. `notes` then say why."""
        if self.ok:
            return "agrees"
        return "inconclusive" if self._is_inconclusive else "differs"

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, **plain(self)}

    def _blocks(self) -> Sequence[Block]:
        blocks: list[Block] = [Line(self._headline(), "" if self.ok else "error")]
        ending = self._ending()
        for at, fault in enumerate(self.faults):
            lines = fault_blocks(fault)
            if at and len(blocks) + len(lines) + len(ending) >= _MOST_LINES:
                count = plural(len(self.faults) - at, "more fault")
                places = labels(it.module for it in self.faults[at:])
                text = f"... and {count}, in {places}. The page and the JSON have all."
                blocks.append(Line(text))
                break
            blocks += lines
        return [*blocks, *ending]

    def _page_blocks(self) -> Sequence[Block]:
        sections = page.sections(page.ranked([_mark(fault) for fault in self.faults]))
        return [self._blocks()[0], *sections, Line(), *self._ending()]

    def _ending(self) -> list[Line]:
        ending = [Line(note, "warning") for note in self.notes]
        if self.unchecked:
            text = f"Could not be compared: {labels(self.unchecked)}."
            ending.append(Line(text, "warning", full="\n".join(self.unchecked)))
        if self.rounding:
            text = (
                f"Rounding to {self.precision} moves the port's outputs by "
                f"{self.rounding.port or 0:.1e}, and the reference's by "
                f"{self.rounding.reference:.1e}."
            )
            ending.append(Line(text))
        if self.modules:
            count = sum(it.values for it in self.modules.values())
            worst = max(it.error for it in self.modules.values())
            if self.verdict != "differs":
                start = "Inside, it agrees"
            elif self._is_complete:
                start = "Everything else agrees"
            else:
                start = "What was compared agrees"
            if self.precision not in ("float32", "float64"):
                start += ", widened to float32,"
            where = f"{plural(count, 'value')} in {plural(len(self.modules), 'module')}"
            how = f"to {worst:.0e}" if worst else "exactly"
            ending.append(Line(f"{start} {how}: {where}."))
        return ending

    def _headline(self) -> str:
        errors = {"outputs": self.error, "gradients": self.gradient_error}
        within = ", and its ".join(
            f"{k} are within {x:.1e}" for k, x in errors.items() if x is not None
        )
        if self.ok:
            return f"The port agrees with the reference: its {within}."
        if self.verdict == "inconclusive":
            return "The run is inconclusive: it shows no mistake, but could have hidden one."
        start = "The port differs from the reference"
        if self.faults:
            start += f" in {plural(len(self.faults), 'place')}"
        if self.error is None:
            return f"{start}: their outputs could not be paired."
        if self._outputs_agree:
            return f"{start}{', inside' if self.faults else ''}, although its {within}."
        if self.gradient_error is not None:
            return f"{start}: its gradients are {_off_by([self.gradient_error])}."
        return f"{start}: its outputs are {_off_by([self.error])}."

    def _figures(self) -> Sequence[Figure]:
        marks = page.ranked([_mark(fault) for fault in self.faults])
        agreeing = [page.Point(*value) for value in self._trail]
        return [page.errors_in_order(marks, agreeing), page.tree(marks, agreeing, self.unchecked)]


def module_name(label: str) -> str:
    """A module's name for a sentence, where that of a Sequential's child would read as a number."""
    return f"module {label}" if re.match(r"[\d{]", label) else label


def ranges(numbers: Iterable[int]) -> str:
    """Some numbers in order, as in `0..2,7`."""
    return braces([str(number) for number in numbers]).strip("{}")


def shortened(code: str, longest: int) -> str:
    return code if len(code) <= longest else f"{code[: longest - 3]}..."


def _place(fault: Fault) -> str:
    place = labels(it.module for it in fault.occurrences)
    steps = sorted({it.step for it in fault.occurrences if it.step is not None})
    if steps:
        place += f", {'steps' if steps[1:] else 'step'} {ranges(steps)}"
    return place if fault.phase == "forward" else f"{place} ({fault.phase})"


def _how(fault: Fault) -> str:
    errors = [it.error for it in fault.occurrences if it.error is not None]
    if not errors:
        return ""
    theirs = [it.reference_module for it in fault.occurrences if it.reference_module]
    return _off_by(errors) + (f" from {module_name(labels(theirs, 1))}" if theirs else "")


def _mark(fault: Fault) -> page.Mark:
    points = [page.Point(it.order, it.module, it.error) for it in fault.occurrences]
    blocks = fault_blocks(dataclasses.replace(fault, rules=()))[1:]
    if fault.rules:
        code = ["rules = [", *(f"    pt.{rule}," for rule in fault.rules), "]"]
        blocks += [Line(text, "code") for text in code]
    return page.Mark(_place(fault), _how(fault), blocks, points)


def fault_blocks(fault: Fault) -> list[Block]:
    """The lines that show one fault, starting with its place."""
    blocks: list[Block] = [Table("<<", [Row([_place(fault), _how(fault)], "~")])]
    is_shown = any(f" {basename(fault.line or '')} " in line for line in fault.operations)
    if fault.line and not (is_shown and not fault.rules):
        code = shortened(code_at(fault.line), _LONGEST_CODE)
        blocks.append(Line(f"   {basename(fault.line)}  {code}".rstrip(), "source"))
    if not fault.rules:
        blocks += [Line(f"   {x}", _SIDES.get(x[:1], "source")) for x in fault.operations]
    said = [fault.cause, *(it for it in fault.facts if not it.startswith(GOES_ON))]
    blocks += [Line(f"   {text}") for text in said if text]
    if fault.where:
        blocks.append(Line(f"   It differs at {fault.where}."))
    if fault.lines[1:]:
        blocks.append(Line(f"   The mistake may also be at {_places(fault.lines[1:])}."))
    blocks += [Line(f"   pt.{rule},", "code") for rule in fault.rules[:_MOST_RULES]]
    rest = [f"   pt.{rule}," for rule in fault.rules[_MOST_RULES:]]
    if rest:
        more = f"   # ... and {plural(len(rest), 'more rule')}, which the page and the JSON have."
        blocks.append(Line(more, "code", full="\n".join(rest)))
    return blocks


def labels(modules: Iterable[str], most: int = _MOST_LABELS) -> str:
    """Some modules in their order, with those of repeated layers folded."""
    order = {module: at for at, module in enumerate(dict.fromkeys(modules))}
    folds = sorted(fold(order), key=lambda found: order[found.names[0]])
    shown = [found.label or "the model's own code" for found in folds]
    return and_more(shown, most)


def _off_by(errors: Sequence[float]) -> str:
    low, high = f"{min(errors):.1e}", f"{max(errors):.1e}"
    if high == "inf":
        return "not finite"
    return f"off by {low}" if low == high else f"off by {low} to {high}"


def _places(lines: Sequence[str]) -> str:
    """Lines by file, as in `bert.py:12, 14`."""
    numbers: dict[str, list[int]] = {}
    for line in lines:
        file, _, number = basename(line).rpartition(":")
        numbers.setdefault(file, []).append(int(number))
    listed = (f"{file}:{', '.join(map(str, sorted(each)))}" for file, each in numbers.items())
    return "; ".join(listed)
