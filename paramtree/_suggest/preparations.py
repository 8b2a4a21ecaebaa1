"""Turns the stored leaves that the model keeps in another form into ones that can be matched."""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import quoted, split_last
from paramtree._rules.basic.rules import Rule
from paramtree._rules.basic.slices import Take
from paramtree._rules.folding.adapters import adapters
from paramtree._rules.folding.dequantize import Dequantize
from paramtree._rules.folding.lora import FoldLora
from paramtree._rules.folding.quantization import quantized_weights
from paramtree._rules.folding.weight_norm import FoldWeightNorm, normed_weights
from paramtree._rules.rewriting import Entry, Rewriting
from paramtree._rules.writing.name_templates import exact_patterns
from paramtree._rules.writing.recipes import Joined, Picked, Source
from paramtree._suggest import doubts
from paramtree._suggest.doubts import Doubt
from paramtree._suggest.fusions import unnamed_parts
from paramtree._suggest.layers import find_field, shapes_of, split_suffix
from paramtree._suggest.resizes import changed_tables, class_tokens

_RECURRENT = re.compile(r"(.*[/.]|)(weight|bias)_(ih|hh)((?:_l\d+)?(?:_reverse)?)")
_MOST_MODULES = 2000
"""With more, only one module of each kind is dequantized."""


@dataclasses.dataclass
class Prepared:
    """A checkpoint's leaves after the rules that come first, with the stored names behind each."""

    entries: Mapping[str, Entry]
    metadata: Mapping[str, Any]
    rules: list[Rule] = dataclasses.field(default_factory=list)
    causes: list[str] = dataclasses.field(default_factory=list)
    refusals: list[str] = dataclasses.field(default_factory=list)
    """Why rules that the leaves call for do not work."""
    doubts: list[tuple[str, Doubt]] = dataclasses.field(default_factory=list)
    """About some of its leaves."""
    dropped: list[str] = dataclasses.field(default_factory=list)
    """What the rules make needless."""

    @property
    def leaves(self) -> dict[str, Leaf]:
        return {name: entry.leaf for name, entry in self.entries.items()}

    def apply(self, rule: Rule, cause: str) -> None:
        """Adopts a rule if it works, and else notes why not."""
        rewriting = Rewriting({}, dict(self.entries), metadata=self.metadata)
        entries = rewriting.run([rule])
        self.refusals += rewriting.problems[:1]
        if not rewriting.problems:
            self.entries = entries
            self.rules.append(rule)
            self.causes.append(cause)
            self.dropped += rewriting.dropped

    def dequantize(self) -> None:
        """Applies `Dequantize`, if any weight is quantized.

        Such checkpoints can be huge, so it runs on one of each kind of module. Its results then
        stand in for those of the others, since a draft needs only their shapes.
        """
        sample, alike = _sample_modules(self.leaves)
        if not quantized_weights(sample):
            return
        whole, self.entries = self.entries, {name: self.entries[name] for name in sample}
        self.apply(Dequantize(), "The checkpoint is quantized.")

        def copies(name: str) -> list[tuple[str, int]]:
            module = split_last(name)[0]
            return [(other, len(module)) for other in alike[module]]

        self.dropped = [other + name[cut:] for name in self.dropped for other, cut in copies(name)]
        made = {
            other + name[cut:]: Entry(leaf, tuple([other + old[cut:] for old in stored]))
            for name, (leaf, stored, _) in self.entries.items()
            for other, cut in copies(name)
        }
        self.entries = whole if self.refusals else made


def _sample_modules(leaves: Mapping[str, Leaf]) -> tuple[dict[str, Leaf], dict[str, list[str]]]:
    """Picks one of each kind of module, by its keys, shapes and dtypes, if there are very many.

    Returns the leaves in those, and for each of them all the modules of its kind.
    """
    contents = defaultdict(list)
    for name, leaf in leaves.items():
        module, key = split_last(name)
        contents[module].append((key, leaf.shape, leaf.dtype_name))
    kinds = defaultdict(list)
    for module, found in contents.items():
        kinds[tuple(found) if len(contents) > _MOST_MODULES else module].append(module)
    alike = {modules[0]: modules for modules in kinds.values()}
    return {x + key: leaves[x + key] for x in alike for key, *_ in contents[x]}, alike


def prepare(
    stored: Mapping[str, Leaf],
    model: Mapping[str, Leaf],
    spare: Collection[str],
    metadata: Mapping[str, Any],
) -> Prepared:
    """Makes plain weights of replicas, codes, gains and adapters, unless the model has those."""
    prepared = Prepared({name: Entry(leaf, (name,)) for name, leaf in stored.items()}, metadata)
    if count := _replicas(shapes_of(stored), shapes_of(model)):
        rule = Take("|".join(exact_patterns(stored, spare)) if spare else ".*", 0)
        prepared.apply(rule, f"Every stored leaf has an extra first axis of length {count}.")
    if not quantized_weights(_sample_modules(model)[0]):
        prepared.dequantize()
    if normed_weights(prepared.leaves) and not normed_weights(model):
        prepared.apply(FoldWeightNorm(), "The checkpoint keeps weights as gain and direction.")
    found = adapters(prepared.leaves)
    if found and not any("lora" in name.lower() for name in model):
        guess = "adapter_config" not in metadata and not all(x.scaled for x in found)
        prepared.apply(FoldLora(scale=1.0 if guess else None), "The checkpoint has a LoRA adapter.")
        for name, entry in prepared.entries.items():
            if guess and isinstance(entry.rule, FoldLora) and len(entry.stored) > 1:
                prepared.doubts.append((name, doubts.LORA_SCALE))
    if count > 1:
        prepared.doubts += [(name, doubts.REPLICAS.about(count)) for name in prepared.entries]
    return prepared


def _replicas(stored: Mapping[str, Shape], model: Mapping[str, Shape]) -> int:
    """The length of a first axis that every stored leaf has and the model has no room for, or 0."""
    firsts = {shape[:1] for shape in stored.values()}
    if len(firsts) != 1 or firsts == {()} or len(stored) < 2:
        return 0
    ((count,),), wanted = firsts, {tuple(sorted(shape)) for shape in model.values()}
    whole, without = (
        sum(tuple(sorted(s[at:])) in wanted for s in stored.values()) for at in (0, 1)
    )
    ours, theirs = (
        sum(math.prod(shape) for name, shape in side.items() if not find_field(name))
        for side in (stored, model)
    )
    # Scanned layers also share a first axis, but the model has room for them all.
    lacks_room = count == 1 or 4 * theirs <= 3 * ours
    return count if without > whole and 2 * without >= len(model) and lacks_room else 0


class _Change(NamedTuple):
    """Some sources, and those that are matched in their place."""

    old: Collection[str]
    new: Mapping[str, Source]
    doubt: Doubt | None = None


def adapt(sources: dict[str, Source], model: Mapping[str, Shape]) -> list[tuple[str, Doubt]]:
    """Sums, cuts and renames some `sources` in place. Returns the doubts about the new ones."""
    found = []
    for find_changes in (_recurrent_cells, _class_tokens, _unnamed_parts):
        for old, new, doubt in list(find_changes(sources, model)):
            if all(name in old or name not in sources for name in new):
                for name in old:
                    del sources[name]
                sources.update(new)
                found += [(name, doubt) for name in new if doubt]
    return found


def _recurrent_cells(stored: Mapping[str, Source], model: Mapping[str, Shape]) -> Iterator[_Change]:
    """Makes layers of PyTorch's `weight_ih` and `weight_hh`, with one bias if the model has one."""
    cells = [
        x for x in map(_RECURRENT.fullmatch, stored) if x and x.group(2, 3) == ("weight", "hh")
    ]
    if not cells or any(map(_RECURRENT.fullmatch, model)):
        return
    biases = Counter(s for n, s in model.items() if split_suffix(n)[1].endswith(("b", "bias")))
    for cell in (cell for cell in cells if len(stored[cell[0]].shape) == 2):
        (before, after), (gates, width) = cell.group(1, 4), stored[cell[0]].shape
        keys = [(key, kind) for key in ("weight", "bias") for kind in ("ih", "hh")]
        names = {f"{before}{key}_{x}{after}": f"{before}{x}{after}.{key}" for key, x in keys}
        new = {names[old]: stored[old] for old in names if old in stored}
        room = biases[gates,] + (biases[width,] // 4 if gates > width else 0)
        # A GRU's reset gate multiplies one of its biases, so those two do not add up.
        if gates in (width, 4 * width) and len(new) == len(keys) and room < 2 * len(cells):
            *_, first, second = new
            new[second] = Joined((new.pop(first), new[second]), None)
        yield _Change(names.keys() & stored.keys(), new)


def _class_tokens(stored: Mapping[str, Source], model: Mapping[str, Shape]) -> Iterator[_Change]:
    """Takes the rows of class tokens off a grid of positions, if the model's has none."""
    grids = {x.stored: x for x in changed_tables(shapes_of(stored), model) if x.is_grid}
    for name, table in grids.items():
        if count := class_tokens(table.old, table.new):
            rows = Picked(stored[name], len(stored[name].shape) - 2, range(count, table.old))
            yield _Change([name], {name: rows}, doubts.CLASS_TOKEN.about(quoted([name])))


def _unnamed_parts(stored: Mapping[str, Source], model: Mapping[str, Shape]) -> Iterator[_Change]:
    for whole, name, parts in unnamed_parts(stored, model):
        yield _Change([name], parts, doubts.INTERLEAVED if whole.may_interleave else None)
