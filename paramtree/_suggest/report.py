"""The report of `suggest_rules`: a draft as rules, with its doubts and what it leaves over."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from paramtree._core.errors import UsageError, printable
from paramtree._core.names.folding import fold_subtrees
from paramtree._core.names.names import and_more, natural_order
from paramtree._core.units import plural
from paramtree._rendering.blocks import Block, Line
from paramtree._rendering.report import Report, plain
from paramtree._rules.basic.rules import Drop, Resize, Rule, python_string
from paramtree._rules.writing.name_templates import exact_patterns, grouped
from paramtree._rules.writing.recipes import Picked, sources_in
from paramtree._rules.writing.rule_files import to_toml
from paramtree._rules.writing.rule_writer import write_under
from paramtree._suggest.doubts import RUN_BOTH, Doubt
from paramtree._suggest.draft import Draft
from paramtree._suggest.layers import is_trained
from paramtree._suggest.losses import Loss, find_loss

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
    _guesses: Mapping[Doubt, Sequence[str]]
    """The unsure leaves, by each doubt about them."""
    _loss: Loss | None
    _model: Sequence[str]
    _stored: Sequence[str]
    verification: "Verification | None" = None
    _load: Callable[[], Any] | None = dataclasses.field(default=None, compare=False)

    def load(self) -> Any:
        """Loads the checkpoint by these rules, and returns the model's tree with its weights.

        After a run beside a reference, this is the tree that was verified, in the model's dtypes.
        """
        if self._load is None:
            raise UsageError("Only what suggest_rules returns can load. Use merge_params.")
        return self._load()

    @property
    def unsure(self) -> list[str]:
        """The model's leaves for which the stored leaf or the layout is a guess. Check these."""
        return natural_order(self.doubts)

    @property
    def _loads_nothing(self) -> bool:
        """Whether the rules fill no leaf, or none that holds weights."""
        return len(self.unmatched) == len(self._model) or bool(self._loss and self._loss.is_total)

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
        comments = "".join(f"# {printable(note.text)}\n" for note in self._notes())
        return comments + to_toml(self.rules)

    def _notes(self) -> list[Line]:
        notes = [*map(Line, self.causes), *self._doubt_notes()]
        if self._loss:
            notes.append(Line(self._loss.summary))
        notes += self._drop_notes()
        count = plural(len(self.unmatched), "leaf")
        notes += _listing(f"Nothing fills {count}", self.unmatched, self._model)
        if self.verification is not None:
            notes += map(Line, str(self.verification).splitlines())
        return notes

    def _doubt_notes(self) -> list[Line]:
        """A line for each doubt, and one for all those that running the models would settle."""
        notes = []
        for (reason, remedy), names in self._guesses.items():
            end = "" if remedy == RUN_BOTH else f". {remedy}"
            notes += _listing(f"Unsure, as {reason}", names, self._model, end)
        if self.verification is None and any(remedy == RUN_BOTH for _, remedy in self._guesses):
            notes.append(Line(RUN_BOTH))
        return notes

    def _drop_notes(self) -> list[Line]:
        count = plural(len(self.dropped), "stored leaf")
        return _listing(f"The rules drop {count}", self.dropped, self._stored)

    def _blocks(self) -> Sequence[Block]:
        filled = len(self._model) - len(self.unmatched)
        headline = (
            f"# With {plural(len(self.rules), 'rule')}, {filled:,} of "
            f"{plural(len(self._model), 'leaf')} load; {len(self.doubts):,} unsure."
        )
        rules = [f"    pt.{rule}," for rule in self.rules]
        code = ["import paramtree as pt", "rules = [", *rules, "]"] if rules else ["rules = []"]
        if self.dont_load:
            code.append(f"dont_load = [{', '.join(map(python_string, self.dont_load))}]")
        notes = [
            Line(f"# {note.text}", "code", note.full and f"# {printable(note.full)}")
            for note in self._notes()
        ]
        return [Line(headline), *notes, *(Line(text, "code") for text in code)]


def _listing(start: str, names: Sequence[str], within: Sequence[str], end: str = "") -> list[Line]:
    """A line that lists names briefly, with whole subtrees of `within` folded, if there are any."""
    if not names:
        return []
    folds = fold_subtrees(names, within, _MOST_LABELS)
    labels = [found.label for found in folds]
    total = _MOST_LABELS + sum(len(found.names) for found in folds[_MOST_LABELS:])
    short = f"{start}: {and_more(labels, _MOST_LABELS, total)}{end}"
    return [Line(short, "", f"{start}: {', '.join(labels)}{end}")]


def summarize(draft: Draft, misfits: Collection[str] = ()) -> Suggestion:
    """Writes a draft's rules, and words its doubts and what it loses.

    `misfits` are leaves outside the draft that both sides have in other shapes. They stay at init.
    """
    alignment, prepared, recipes = draft.alignment, draft.prepared, draft.recipes
    names = [*prepared.entries, *draft.spare]
    seen = [name for name in names if name not in draft.unused]
    maps, left_out = write_under(draft.wrapper or ("", ""), recipes, seen)
    if left_out:
        recipes = {name: recipe for name, recipe in recipes.items() if name not in left_out}
        return summarize(dataclasses.replace(draft, recipes=recipes), misfits)
    bare, with_box = alignment.bare, alignment.bare.inverse()
    stored = {bare[name]: leaf for name, leaf in alignment.made.items()}
    model = {bare[name]: leaf for name, leaf in alignment.wanted.items()}
    others = [bare[name] for name in misfits]
    unmatched = natural_order([*(draft.model.keys() - recipes.keys()), *others])
    lost = {name for unused in draft.unused for name in prepared.entries[unused].stored}
    guesses, doubts = defaultdict(list), {}
    for name in natural_order(draft.doubts.keys() & recipes.keys()):
        for doubt in draft.doubts[name]:
            guesses[doubt].append(with_box[name])
            doubts[with_box[name]] = " Also, ".join(map(". ".join, draft.doubts[name]))
    drops = map(Drop, exact_patterns(draft.unused, names))
    return Suggestion(
        rules=[*prepared.rules, *drops, *maps, *_resize_rules(draft)],
        doubts=doubts,
        unmatched=[with_box[name] for name in unmatched],
        dropped=natural_order(lost.union(prepared.dropped)),
        dont_load=exact_patterns(unmatched, model),
        causes=[*prepared.refusals, *prepared.causes, *draft.causes],
        _guesses=dict(guesses),
        _loss=find_loss(stored, model, lost | (stored.keys() & others), unmatched, _growth(draft)),
        _model=[with_box[name] for name in (*draft.model, *others)],
        _stored=[*stored, *draft.spare],
    )


def _resize_rules(draft: Draft) -> Iterator[Resize]:
    resized = (name for name in draft.resizes if name in draft.recipes)
    for names in grouped(resized, lambda name: draft.resizes[name].rule):
        for pattern in exact_patterns(names, draft.model):
            yield dataclasses.replace(draft.resizes[names[0]].rule, pattern=pattern)


def _growth(draft: Draft) -> list[int]:
    """How many elements each weight gains or loses that is padded or cut, rather than resampled."""
    changes = {}
    for name, recipe in draft.recipes.items():
        resizing = draft.resizes.get(name)
        if resizing and resizing.rule.mode == "overlap" and is_trained(name, draft.model[name]):
            changes[name] = draft.model[name].size - math.prod(resizing.shape)
        for source in sources_in(recipe.parts[0]):
            if isinstance(source, Picked) and is_trained(name, draft.model[name]):
                changes[repr(source)] = math.prod(source.shape) - math.prod(source.whole.shape)
    return [change for change in changes.values() if change]
