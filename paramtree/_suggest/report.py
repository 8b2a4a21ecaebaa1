"""The report of `suggest_rules`."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from paramtree._core.errors import printable
from paramtree._core.folding import fold_subtrees
from paramtree._core.names import natural_order
from paramtree._core.units import plural
from paramtree._rendering.blocks import Block, Line
from paramtree._rendering.report import Report, plain
from paramtree._rules.rule_files import to_toml
from paramtree._rules.rules import Rule, python_string

_MOST_LABELS = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Suggestion(Report):
    """The rules that `suggest_rules` drafts, with what they guess and what they leave out.

    It prints as Python to paste. Pass its `rules` and `dont_load` to `merge_params`.

    Attributes:
        rules: The drafted rules, in the order in which they apply.
        doubts: For each leaf of the model in `unsure`, the reason.
        unmatched: The model's leaves that nothing in the checkpoint fills.
        dropped: The stored leaves that the rules discard.
        dont_load: Short patterns that match exactly the unmatched leaves.
        causes: Sentences that say how the checkpoint and the model differ.
    """

    rules: list[Rule]
    doubts: Mapping[str, str]
    unmatched: list[str]
    dropped: list[str]
    dont_load: list[str]
    causes: Sequence[str]
    _model: Sequence[str]
    _stored: Sequence[str]

    @property
    def unsure(self) -> list[str]:
        """The model's leaves for which the stored leaf or the layout is a guess. Check these."""
        return natural_order(self.doubts)

    def to_dict(self) -> dict[str, Any]:
        rules = [{"kind": type(r).__name__.lower(), **plain(r.arguments())} for r in self.rules]
        return {**plain(dataclasses.replace(self, rules=[])), "rules": rules, "unsure": self.unsure}

    def to_toml(self) -> str:
        """Returns the text of a rule file, with the causes, doubts and leftovers as comments."""
        comments = "".join(f"# {printable(note)}\n" for note in [*self.causes, *self._cautions()])
        return comments + to_toml(self.rules)

    def _cautions(self, *, at_init: bool = True) -> list[str]:
        """Lines on what is unsure, what is discarded and, if asked, what stays at init."""
        by_reason = defaultdict(list)
        for name, reason in self.doubts.items():
            by_reason[reason].append(name)
        notes = [
            f"Unsure, as {reason}: {_labels(names, self._model)}"
            for reason, names in by_reason.items()
        ]
        if self.dropped:
            count = plural(len(self.dropped), "stored leaf")
            notes.append(f"This discards {count}: {_labels(self.dropped, self._stored)}")
        if self.unmatched and at_init:
            count = plural(len(self.unmatched), "leaf")
            notes.append(f"This leaves {count} at init: {_labels(self.unmatched, self._model)}")
        return notes

    def _blocks(self) -> Sequence[Block]:
        filled = len(self._model) - len(self.unmatched)
        headline = (
            f"With {plural(len(self.rules), 'rule')}, {filled:,} of "
            f"{plural(len(self._model), 'leaf')} load; {len(self.doubts):,} unsure."
        )
        code = ["rules = [", *(f"    {rule}," for rule in self.rules), "]"]
        code = code if self.rules else ["rules = []"]
        if self.dont_load:
            code.append(f"dont_load = [{', '.join(map(python_string, self.dont_load))}]")
        notes = [f"# {note}" for note in [headline, *self.causes, *self._cautions()]]
        return [Line(notes[0]), *(Line(text, "code") for text in [*notes[1:], *code])]


def _labels(names: Sequence[str], within: Sequence[str]) -> str:
    """Lists names briefly, with repeated layers and whole subtrees of `within` folded."""
    folds = fold_subtrees(names, within, 2)
    rest = sum(len(found.names) for found in folds[_MOST_LABELS:])
    shown = ", ".join(found.label for found in folds[:_MOST_LABELS])
    return shown + (f" and {rest:,} more" if rest else "")
