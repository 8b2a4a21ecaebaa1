"""Drafts `Split` and `Concat` for query, key and value of unequal widths, which no layout cuts."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence

from paramtree._core.regions import Shape
from paramtree._rules.rules import Rule
from paramtree._rules.slices import Concat, Split
from paramtree._suggest import vocabulary
from paramtree._suggest.candidate_layouts import find_fits
from paramtree._suggest.doubts import Doubt, Reason
from paramtree._suggest.families import Family, Grouping
from paramtree._suggest.fusions import find_siblings, own_key
from paramtree._suggest.stacks import pair_layers
from paramtree._suggest.templates import own_template

_MEMBERS = dict(vocabulary.FUSIONS)["qkv"]
_FUSED = re.compile("qkv|query_?key_?value|c_attn|in_proj", re.IGNORECASE)


def uneven_fusions(
    stored: Mapping[str, Shape], model: Mapping[str, Shape]
) -> Iterator[tuple[list[Rule], Doubt | None]]:
    """Yields the rules that cut or join each such stored family as the model has it."""
    if any(map(_FUSED.search, stored)) == any(map(_FUSED.search, model)):
        return
    ours, theirs = (Grouping(side).families(side) for side in (stored, model))
    for wholes, others in ((ours, theirs), (theirs, ours)):
        uneven = [s for s in find_siblings(others, _MEMBERS) if s[0].size != s[1].size]
        for whole in (family for family in wholes if "qkv" in family.own_words):
            for parts in uneven:
                if sum(part.size for part in parts) == whole.size and "main" in whole.parts:
                    rules = _split(whole, parts) if wholes is ours else _concat(parts, whole)
                    # Under these names, the heads that share a key often lie together.
                    mixed = "interleaved" in whole.words or own_key(whole) == "wqkv"
                    if rules:
                        yield rules, Doubt(Reason.INTERLEAVED) if mixed else None
                        break


def _split(whole: Family, parts: Sequence[Family]) -> list[Rule]:
    """Cuts each leaf of a stored layer, on the axis where the pieces then fit the model's."""
    layer, rules = own_template(whole), []
    words = ",".join(map(own_key, parts))
    for role, leaf in whole.parts.items():
        shape = leaf.shapes[0]
        for axis in sorted(range(len(shape)), reverse=whole.main_key != "weight"):
            sizes = [shape[axis] * part.size // whole.size for part in parts]
            pieces = [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]
            if sum(sizes) == shape[axis] and all(
                _fits(whole, role, piece, part) for piece, part in zip(pieces, parts, strict=True)
            ):
                cut = f"{layer.removesuffix(own_key(whole))}{{t:{words}}}"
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
