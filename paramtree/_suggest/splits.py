"""Drafts `Split` and `Concat` where no layout will do: for parts that are unequal or unnamed."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from paramtree._core.leaves.regions import Shape
from paramtree._rules.basic.rules import Rule
from paramtree._rules.basic.slices import Concat, Split
from paramtree._suggest import vocabulary
from paramtree._suggest.candidate_layouts import find_fits
from paramtree._suggest.doubts import Doubt, Reason
from paramtree._suggest.families import Family, Grouping
from paramtree._suggest.fusions import find_siblings, own_key
from paramtree._suggest.stacks import pair_layers
from paramtree._suggest.templates import own_template

_MEMBERS = dict(reversed(vocabulary.FUSIONS))
_FUSED = re.compile("qkv|query_?key_?value|c_attn|in_proj|gate_?up")


def find_splits(
    stored: Mapping[str, Shape], model: Mapping[str, Shape]
) -> Iterator[tuple[list[Rule], Doubt | None]]:
    """Yields the rules that cut or join each such stored family as the model has it."""
    if _fused_words(stored) == _fused_words(model):
        return
    grouping = Grouping(model)
    ours, theirs = Grouping(stored).families(stored), grouping.families(model)
    # In a scanned block, `Dense_0` and `Dense_1` are the parts rather than repeats.
    places = [family for family in theirs if not family.label.endswith("*")]
    numbered = {
        n for x in theirs if x not in places for n in x.all_names(x.parts, range(len(x.numbers)))
    }
    places += grouping.families(numbered, "unrolled")
    for whole in (family for family in ours if "main" in family.parts):
        if parts := _parts_of(whole, places):
            # Under these names, the heads that share a key often lie together.
            mixed = "interleaved" in whole.words or own_key(whole) == "wqkv"
            if rules := _split(whole, *parts):
                yield rules, Doubt(Reason.INTERLEAVED) if mixed else None
    for whole in (family for family in theirs if "qkv" in family.own_words):
        for trio in find_siblings(ours, _MEMBERS["qkv"]):
            fits = trio[0].size != trio[1].size and sum(x.size for x in trio) == whole.size
            if fits and (rules := _concat(trio, whole)):
                yield rules, Doubt(Reason.INTERLEAVED) if "interleaved" in whole.words else None
                break


def _fused_words(names: Iterable[str]) -> set[str]:
    return set(_FUSED.findall("\n".join(names).lower()))


def _parts_of(whole: Family, model: Sequence[Family]) -> tuple[Family, Sequence[str]] | None:
    """If a stored family must be cut, the model's that fits its first part, and the parts' keys."""
    word = next((word for word in ("qkv", "gateup") if word in whole.own_words), None)
    if word is None or any(family.size == whole.size for family in model):
        return None
    members = _MEMBERS[word]
    for siblings in find_siblings(model, members):
        if sum(family.size for family in siblings) == whole.size:
            even = siblings[0].size == siblings[1].size  # Then a layout cuts it.
            return None if even else (siblings[0], list(map(own_key, siblings)))
    # Sizes alone must tell: the first part is a multiple of each of the others, which are alike.
    rest = len(members) - 1
    sizes = Counter(family.size for family in model)
    sizes.update(2 * [family.size // 2 for family in model if "kv" in family.own_words])
    example = {family.size: family for family in model}
    for size in sorted(sizes, reverse=True):
        first = whole.size - rest * size
        alike = first == size or (word == "qkv" and 0 < size < first and first % size == 0)
        if alike and first in example and not Counter([first, *[size] * rest]) - sizes:
            return example[first], members
    return None


def _split(whole: Family, first: Family, keys: Sequence[str]) -> list[Rule]:
    """Cuts each leaf of a stored layer along its outputs, into a first part and equal others."""
    others = len(keys) - 1
    layer, rules = own_template(whole), []
    cut = f"{layer.removesuffix(own_key(whole))}{{t:{','.join(keys)}}}"
    for role, leaf in whole.parts.items():
        shape = leaf.shapes[0]
        for axis in sorted(range(len(shape)), reverse=whole.main_key != "weight"):
            length = shape[axis] * first.size // whole.size
            sizes = [length, *[(shape[axis] - length) // others] * others]
            piece = (*shape[:axis], length, *shape[axis + 1 :])
            if sum(sizes) == shape[axis] and _fits(whole, role, piece, first):
                names = (leaf.collection + name + leaf.suffix for name in (layer, cut))
                rules.append(Split(next(names), next(names), sizes, axis))
                break
    return list(rules)


def _fits(whole: Family, role: str, piece: Shape, part: Family) -> bool:
    """Whether one leaf of a stored layer, in the shape of a piece, fits a layer of the model's."""
    if role not in part.parts:
        return False
    leaf = whole.parts[role]._replace(shapes=(piece,) * len(whole.numbers))
    ours = dataclasses.replace(whole, parts={role: leaf})
    theirs = dataclasses.replace(part, parts={role: part.parts[role]})
    return any(any(find_fits(ours, theirs, x)) for x in pair_layers(ours, theirs, loose=False))


def _concat(parts: Sequence[Family], whole: Family) -> list[Rule]:
    """Joins each leaf of three stored layers, on the one axis in which they differ."""
    around = own_template(parts[0]).removesuffix(own_key(parts[0]))
    listed, rules = f"{around}{{t:{','.join(map(own_key, parts))}}}", []
    for role, leaf in parts[0].parts.items():
        lengths = list(zip(*(part.parts[role].shapes[0] for part in parts), strict=True))
        axes = [axis for axis, sizes in enumerate(lengths) if len(set(sizes)) > 1]
        if len(axes) != 1:
            return []
        names = (leaf.collection + x + leaf.suffix for x in (listed, around + own_key(whole)))
        rules.append(Concat(next(names), next(names), axes[0], list(lengths[axes[0]])))
    return list(rules)
