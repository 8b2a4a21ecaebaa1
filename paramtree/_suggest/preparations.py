"""Turns the stored leaves that the model keeps in another form into ones that can be matched."""

import dataclasses
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._rules.basic.rules import Rule
from paramtree._rules.basic.slices import Take
from paramtree._rules.folding.adapters import adapters
from paramtree._rules.folding.dequantize import Dequantize
from paramtree._rules.folding.lora import FoldLora
from paramtree._rules.folding.quantization import quantized_weights
from paramtree._rules.folding.weight_norm import FoldWeightNorm, normed_weights
from paramtree._rules.rewriting import Entry, Rewriting
from paramtree._rules.writing.name_templates import exact_patterns
from paramtree._rules.writing.recipes import Joined, Source
from paramtree._suggest import doubts
from paramtree._suggest.doubts import Doubt
from paramtree._suggest.layers import find_field, shapes_of, split_suffix

_RECURRENT = re.compile(r"(.*[/.]|)(weight|bias)_(ih|hh)((?:_l\d+)?(?:_reverse)?)")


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
    if quantized_weights(prepared.leaves) and not quantized_weights(model):
        prepared.apply(Dequantize(), "The checkpoint is quantized.")
    if not _has_room_for_gains(prepared.leaves, model):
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


def _has_room_for_gains(stored: Mapping[str, Leaf], model: Mapping[str, Leaf]) -> bool:
    """Whether a model keeps the gains of any weights under `weight_norm`, by its names or sizes."""
    gains = {stored[normed.gain].size for normed in normed_weights(stored)}
    if not gains or normed_weights(model):
        return True
    ours, theirs = (Counter(leaf.size for leaf in side.values()) for side in (stored, model))
    return all(ours[size] == theirs[size] for size in gains)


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


def join_recurrent_cells(stored: dict[str, Source], model: Mapping[str, Shape]) -> None:
    """Makes layers of PyTorch's `weight_ih` and `weight_hh`, with one bias if the model has one."""
    found = (_RECURRENT.fullmatch(name) for name in stored if "weight_hh" in name)
    cells = [cell for cell in found if cell and len(stored[cell[0]].shape) == 2]
    if not cells or any(map(_RECURRENT.fullmatch, model)):
        return
    biases = Counter(s for n, s in model.items() if split_suffix(n)[1].endswith(("b", "bias")))
    for cell in cells:
        (before, after), (gates, width) = cell.group(1, 4), stored[cell[0]].shape
        for key, kind in itertools.product(("weight", "bias"), ("ih", "hh")):
            old, new = f"{before}{key}_{kind}{after}", f"{before}{kind}{after}.{key}"
            if old in stored and new not in stored:
                stored[new] = stored.pop(old)
        first, second = f"{before}ih{after}.bias", f"{before}hh{after}.bias"
        room = biases[gates,] + (biases[width,] // 4 if gates > width else 0)
        # A GRU's reset gate multiplies one of its biases, so those two do not add up.
        adds_up = gates in (width, 4 * width) and first in stored and second in stored
        if adds_up and room < 2 * len(cells):
            stored[second] = Joined((stored.pop(first), stored[second]), None)
