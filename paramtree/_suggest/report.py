"""The report of `suggest_rules`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from paramtree._core.errors import printable
from paramtree._core.names.folding import fold_subtrees
from paramtree._core.names.names import natural_order
from paramtree._core.units import plural
from paramtree._rendering.blocks import Block, Line
from paramtree._rendering.report import Report, plain
from paramtree._rules.basic.rules import Rule, python_string
from paramtree._rules.writing.rule_files import to_toml
from paramtree._suggest.doubts import RUN_BOTH
from paramtree._suggest.losses import Loss

if TYPE_CHECKING:
    from paramtree._verify.report import Verification

_MOST_LABELS = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Suggestion(Report):
    """The rules that `suggest_rules` drafts, with what they guess and what they leave out.

    It prints as Python to paste. Pass its `rules` and `dont_load` to `merge_params`.

    Attributes:
        rules: The drafted rules, in the order in which they apply.
        doubts: For each leaf of the model in `unsure`, the alternative and what would settle it.
        unmatched: The model's leaves that nothing in the checkpoint fills.
        dropped: The stored leaves that the rules discard.
        dont_load: Short patterns that match exactly the unmatched leaves.
        causes: Sentences that say how the checkpoint and the model differ.
        verification: The report of `verify` for these rules, or None without a reference.
    """

    rules: list[Rule]
    doubts: Mapping[str, str]
    unmatched: list[str]
    dropped: list[str]
    dont_load: list[str]
    causes: Sequence[str]
    _guesses: Mapping[tuple[str, str], Sequence[str]]
    """The unsure leaves, by the reason and by what would settle it."""
    _loss: Loss | None
    _model: Sequence[str]
    _stored: Sequence[str]
    verification: "Verification | None" = None

    @property
    def unsure(self) -> list[str]:
        """The model's leaves for which the stored leaf or the layout is a guess. Check these."""
        return natural_order(self.doubts)

    def to_dict(self) -> dict[str, Any]:
        rules = [{"kind": type(r).__name__.lower(), **plain(r.arguments())} for r in self.rules]
        return {
            **plain(dataclasses.replace(self, rules=[], verification=None)),
            "rules": rules,
            "unsure": self.unsure,
            "verification": None if self.verification is None else self.verification.to_dict(),
        }

    def to_toml(self) -> str:
        """Returns the text of a rule file, with the causes, doubts and leftovers as comments."""
        return "".join(f"# {printable(note.text)}\n" for note in self._notes()) + to_toml(
            self.rules
        )

    def _notes(self) -> list[Line]:
        loss = [Line(self._loss.summary)] if self._loss else []
        count = plural(len(self.unmatched), "leaf")
        at_init = _listing(f"Nothing fills {count}", self.unmatched, self._model)
        notes = [
            *map(Line, self.causes),
            *self._doubt_notes(),
            *loss,
            *self._drop_notes(),
            *at_init,
        ]
        verified = "" if self.verification is None else str(self.verification)
        return notes + [Line(text) for text in verified.splitlines()]

    def _doubt_notes(self) -> list[Line]:
        """A line for each doubt, and one for all those that running the models would settle."""
        notes = []
        for (reason, remedy), names in self._guesses.items():
            end = "" if remedy == RUN_BOTH else f". {remedy}"
            notes += _listing(f"Unsure, as {reason}", names, self._model, end)
        open_to_a_run = any(remedy == RUN_BOTH for _, remedy in self._guesses)
        return notes + [Line(RUN_BOTH)] * (open_to_a_run and self.verification is None)

    def _drop_notes(self) -> list[Line]:
        count = plural(len(self.dropped), "stored leaf")
        return _listing(f"The rules drop {count}", self.dropped, self._stored)

    def _blocks(self) -> Sequence[Block]:
        filled = len(self._model) - len(self.unmatched)
        headline = (
            f"# With {plural(len(self.rules), 'rule')}, {filled:,} of "
            f"{plural(len(self._model), 'leaf')} load; {len(self.doubts):,} unsure."
        )
        code = ["rules = [", *(f"    {rule}," for rule in self.rules), "]"]
        code = code if self.rules else ["rules = []"]
        if self.dont_load:
            code.append(f"dont_load = [{', '.join(map(python_string, self.dont_load))}]")
        notes = [
            Line(f"# {note.text}", "code", note.full and f"# {printable(note.full)}")
            for note in self._notes()
        ]
        # A page shows `full`, and what is copied from it must run with only `pt` imported.
        pasted = [Line(text, "code", text.replace("    ", "    pt.", 1)) for text in code]
        return [Line(headline), *notes, *pasted]


def _listing(start: str, names: Sequence[str], within: Sequence[str], end: str = "") -> list[Line]:
    """A line that lists names briefly, with whole subtrees of `within` folded, if there are any."""
    if not names:
        return []
    folds = fold_subtrees(names, within, _MOST_LABELS)
    labels = [found.label for found in folds]
    whole = f"{start}: {', '.join(labels)}{end}"
    if rest := sum(len(found.names) for found in folds[_MOST_LABELS:]):
        return [
            Line(f"{start}: {', '.join(labels[:_MOST_LABELS])} and {rest:,} more{end}", "", whole)
        ]
    return [Line(whole)]
