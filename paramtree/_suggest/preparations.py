"""Drafts the rules that come before any matching, since they change which leaves are stored."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import quoted, split_last
from paramtree._rules.basic.combining import Combine
from paramtree._rules.basic.rules import Rename, Rule
from paramtree._rules.basic.slices import Take
from paramtree._rules.folding.adapters import adapters
from paramtree._rules.folding.dequantize import Dequantize
from paramtree._rules.folding.lora import FoldLora
from paramtree._rules.folding.quantization import quantized_weights
from paramtree._rules.folding.weight_norm import FoldWeightNorm, normed_weights
from paramtree._rules.rewriting import Entry, Rewriting
from paramtree._suggest.doubts import Doubt, Reason
from paramtree._suggest.exact_patterns import escape, exact_patterns
from paramtree._suggest.layers import is_trained, sample_modules, split_suffix
from paramtree._suggest.optimizers import find_field
from paramtree._suggest.resizes import changed_tables, class_tokens
from paramtree._suggest.splits import find_splits

_RECURRENT = re.compile(r"(.*[/.]|)(weight|bias)_(ih|hh)((?:_l\d+)?(?:_reverse)?)")


class _Proposal(NamedTuple):
    rules: Sequence[Rule]
    cause: str = ""
    doubt: Doubt | None = None
    """About the leaves that the rules make."""


@dataclasses.dataclass
class Prepared:
    """A checkpoint's leaves after some rules, with the stored names behind each."""

    entries: Mapping[str, Entry]
    metadata: Mapping[str, Any]
    rules: list[Rule] = dataclasses.field(default_factory=list)
    causes: list[str] = dataclasses.field(default_factory=list)
    refusals: list[str] = dataclasses.field(default_factory=list)
    """Why rules that the leaves call for do not work."""
    doubts: dict[str, Doubt] = dataclasses.field(default_factory=dict)
    """By stored name."""
    dropped: list[str] = dataclasses.field(default_factory=list)
    """What the rules make needless."""
    cut_off: list[int] = dataclasses.field(default_factory=list)
    """How many trained elements each shortened stack loses."""

    def __post_init__(self) -> None:
        self.given = list(self.entries)

    @property
    def leaves(self) -> dict[str, Leaf]:
        return {name: entry.leaf for name, entry in self.entries.items()}

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: entry.leaf.shape for name, entry in self.entries.items()}

    def apply(self, proposals: Iterable[_Proposal]) -> None:
        """Adopts each proposal whose rules work. It notes why one does not."""
        for rules, cause, doubt in proposals:
            rewriting = Rewriting({}, dict(self.entries), metadata=self.metadata)
            entries = rewriting.run(rules)
            if rewriting.problems:
                self.refusals += rewriting.problems[:1]
                continue
            self.entries = entries
            self.rules += rules
            self.causes += [cause] if cause else []
            self.dropped += rewriting.dropped
            for entry in entries.values() if doubt else ():
                # FoldLora also renames the leaves that it does not change.
                changed = len(entry.stored) > 1 or not isinstance(entry.rule, FoldLora)
                if doubt and entry.rule is rules[-1] and changed:
                    self.doubts |= dict.fromkeys(entry.stored, doubt)

    def dequantize(self) -> None:
        """Applies `Dequantize`, if any weight is quantized.

        Such checkpoints can be huge, so it runs on one of each kind of module. Its results then
        stand in for those of the others, since a draft needs only their shapes.
        """
        sample, twins = sample_modules(self.leaves)
        trial = Prepared({name: self.entries[name] for name in sample}, self.metadata)
        if quantized_weights(trial.leaves):
            trial.apply([_Proposal([Dequantize()], "The checkpoint is quantized.")])
        self.refusals += trial.refusals
        if not trial.rules:
            return

        def copies(name: str) -> list[tuple[str, int]]:
            module = split_last(name)[0]
            return [(twin, len(module)) for twin in twins[module]]

        self.entries = {
            twin + name[cut:]: Entry(leaf, tuple([twin + old[cut:] for old in stored]))
            for name, (leaf, stored, _) in trial.entries.items()
            for twin, cut in copies(name)
        }
        self.dropped += [twin + name[cut:] for name in trial.dropped for twin, cut in copies(name)]
        self.rules += trial.rules
        self.causes += trial.causes


def prepare(
    stored: Mapping[str, Leaf],
    model: Mapping[str, Leaf],
    wanted: Mapping[str, Shape],
    *,
    cuts: Iterable[tuple[Collection[str], int, int]],
    spare: Collection[str],
    metadata: Mapping[str, Any],
) -> Prepared:
    """Folds, joins and cuts the stored leaves that the model keeps in another form.

    `wanted` has the shapes that the model is matched by, and `cuts` the stacks to shorten.
    """
    prepared = Prepared({name: Entry(leaf, (name,)) for name, leaf in stored.items()}, metadata)
    for names, axis, length in cuts:
        pattern = "|".join(exact_patterns(names, [*stored, *spare]))
        prepared.apply([_Proposal([Take(pattern, range(length), axis)])])
        trained = (name for name in names if is_trained(name, stored[name]))
        prepared.cut_off += [stored[n].size - prepared.entries[n].leaf.size for n in trained]
    prepared.apply(_replicas(prepared.shapes, wanted, spare))
    if not quantized_weights({name: model[name] for name in sample_modules(model)[0]}):
        prepared.dequantize()
    prepared.apply(_foldings(prepared, model))
    prepared.apply(_recurrent_cells(prepared.shapes, wanted))
    prepared.apply(_class_tokens(prepared.shapes, wanted))
    splits = find_splits(prepared.shapes, wanted)
    prepared.apply(_Proposal(rules, doubt=doubt) for rules, doubt in splits)
    return prepared


def _foldings(prepared: Prepared, model: Mapping[str, Leaf]) -> Iterator[_Proposal]:
    """Makes plain weights of gains and adapters, unless the model has those too."""
    if normed_weights(prepared.leaves) and not normed_weights(model):
        yield _Proposal([FoldWeightNorm()], "The checkpoint keeps weights as gain and direction.")
    if adapters(prepared.leaves) and not any("lora" in name.lower() for name in model):
        cause = "The checkpoint has a LoRA adapter."
        if "adapter_config" in prepared.metadata:
            yield _Proposal([FoldLora()], cause)
        else:
            yield _Proposal([FoldLora(scale=1.0)], cause, Doubt(Reason.LORA_SCALE))


def _replicas(
    stored: Mapping[str, Shape], model: Mapping[str, Shape], spare: Collection[str]
) -> Iterator[_Proposal]:
    """Takes off a first axis that every stored leaf has, and that the model has no room for."""
    firsts = {shape[:1] for shape in stored.values()}
    if len(firsts) != 1 or firsts == {()} or len(stored) < 2:
        return
    ((count,),), wanted = firsts, {tuple(sorted(shape)) for shape in model.values()}
    whole, without = (
        sum(tuple(sorted(s[at:])) in wanted for s in stored.values()) for at in (0, 1)
    )
    ours, theirs = (
        sum(math.prod(shape) for name, shape in side.items() if not find_field(name))
        for side in (stored, model)
    )
    # Scanned layers also share a first axis, but the model has room for them all.
    if without > whole and 2 * without >= len(model) and (count == 1 or 4 * theirs <= 3 * ours):
        pattern = "|".join(exact_patterns(stored, spare)) if spare else ".*"
        yield _Proposal(
            [Take(pattern, 0)],
            f"Every stored leaf has an extra first axis of length {count}.",
            Doubt(Reason.REPLICAS, details=(str(count),)) if count > 1 else None,
        )


def _recurrent_cells(
    stored: Mapping[str, Shape], model: Mapping[str, Shape]
) -> Iterator[_Proposal]:
    """Makes layers of PyTorch's `weight_ih` and `weight_hh`, with one bias if the model has one."""
    found = [x for name in stored if "_hh" in name and (x := _RECURRENT.fullmatch(name))]
    if not found or any(map(_RECURRENT.fullmatch, model)):
        return
    rules: list[Rule] = []
    biases = Counter(shape for name, shape in model.items() if split_suffix(name)[1].endswith("b"))
    biases += Counter(shape for name, shape in model.items() if name.endswith("bias"))
    cells = [(x[1], x[4], stored[x[0]]) for x in found if x[2] == "weight"]
    for before, after, (gates, width) in (cell for cell in cells if len(cell[2]) == 2):
        both = [f"{before}bias_{kind}{after}" for kind in ("ih", "hh")]
        room = biases[gates,] + (biases[width,] // 4 if gates > width else 0)
        # A GRU's reset gate multiplies one of its biases, so those two do not add up.
        if gates in (width, 4 * width) and stored.keys() >= {*both} and room < 2 * len(cells):
            rules.append(Combine(both, both[1], "sum"))
    yield _Proposal([*rules, Rename(_RECURRENT.pattern, r"\1\3\4.\2")])


def _class_tokens(stored: Mapping[str, Shape], model: Mapping[str, Shape]) -> Iterator[_Proposal]:
    """Takes the rows of class tokens off a grid of positions, if the model's has none."""
    grids = {table.stored: table for table in changed_tables(stored, model) if table.is_grid}
    for name, table in grids.items():
        if count := class_tokens(table.old, table.new):
            rule = Take(escape(name), range(count, table.old), axis=len(stored[name]) - 2)
            yield _Proposal([rule], doubt=Doubt(Reason.CLASS_TOKEN, (quoted([name]),)))
