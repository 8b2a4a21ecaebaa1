"""Einops patterns, solved from shapes alone and applied as lazy views."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from paramtree._core.errors import UsageError
from paramtree._core.leaves import views
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.slicing import Taken

REST = "\N{HORIZONTAL ELLIPSIS}"
"""How einops spells `...`."""

_KEY_DATA = ("key data",)

Side = tuple[tuple[str, ...], ...]
"""For each axis of an array, the named axes that it is made of."""


class MisfitError(Exception):
    """A rule cannot make a leaf from these shapes. The message says why."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """A parsed einops pattern, such as `(h d) n -> n h d`."""

    left: Side
    right: Side

    def __str__(self) -> str:
        """Writes the pattern in its usual spelling.

        >>> print(parse("o  (h d) ...->... h d o"))
        o (h d) ... -> ... h d o
        """
        return f"{_spell(self.left)} -> {_spell(self.right)}"

    def with_slots(self, stacked: Sequence[str], split: Sequence[str]) -> "Layout":
        """Adds the slots that only the source has, and those of the target, as leading axes."""
        for slots, has, lacks, side in (
            (stacked, self.right, self.left, "right"),
            (split, self.left, self.right, "left"),
        ):
            for slot in slots:
                if slot not in _axes(has) or slot in _axes(lacks):
                    raise UsageError(
                        f"{{{slot}}} is in only one name, so it is an axis of the other array",
                        f"Write '{slot}' in the layout, on the {side} side only",
                    )
        full = Layout(
            (*((slot,) for slot in stacked), *self.left),
            (*((slot,) for slot in split), *self.right),
        )
        if odd := sorted(set(_axes(full.left)) ^ set(_axes(full.right))):
            raise UsageError(
                f"the axis '{_spell(((odd[0],),))}' is on only one side of the layout",
                "A layout keeps every element, so name each axis on both",
            )
        return full

    def apply(
        self,
        leaf: Leaf,
        sizes: Mapping[str, int],
        hint: Sequence[int | None] | None,
        flip: Collection[str] = (),
    ) -> Leaf:
        """Rearranges a leaf, and reverses the axes in `flip`.

        `hint` is the shape wanted, which settles the lengths that the leaf's shape cannot.
        """
        # The last axis of typed keys is their data, which stays last unless the layout names it.
        hidden = bool(leaf.key_impl) and ((REST,) in self.left or len(self.left) < len(leaf.shape))
        if hidden:
            left, right = ((*side, _KEY_DATA) for side in self._expand(len(leaf.shape) - 1))
        else:
            left, right = self._expand(len(leaf.shape))
        known = dict(sizes)
        _solve(left, leaf.shape, known)
        if hint is not None and len(hint) == len(right):
            for group, length in zip(right, hint, strict=True):
                # One at a time, so that the stored shape has the last word.
                _solve([group], [length], known)
                _solve(left, leaf.shape, known)
        for group, length in zip(left, leaf.shape, strict=True):
            _check(group, length, known, hint is not None and len(hint) != len(right))
        if any(len(group) != 1 for group in left):
            leaf = views.SplitAxes(leaf, [tuple(known[axis] for axis in group) for group in left])
        for at, axis in enumerate(_axes(left)):
            if ("..." if axis.startswith(REST) else axis) in flip:
                leaf = Taken(leaf, range(known[axis])[::-1], at)
        order = [_axes(left).index(axis) for axis in _axes(right)]
        if order != sorted(order):
            leaf = views.Transposed(leaf, order)
        if any(len(group) != 1 for group in right):
            leaf = views.MergedAxes(leaf, [tuple(known[axis] for axis in group) for group in right])
        return leaf

    def _expand(self, rank: int) -> tuple[Side, Side]:
        """Returns both sides with `...` replaced by as many axes as it stands for."""
        named = sum(group != (REST,) for group in self.left)
        if rank < named or (rank > named and (REST,) not in self.left):
            raise MisfitError("the layout names another number of axes than it has")
        rest = tuple(f"{REST}{at}" for at in range(rank - named))

        def expand(side: Side) -> Side:
            groups: list[tuple[str, ...]] = []
            for group in side:
                if group == (REST,):
                    groups += [(axis,) for axis in rest]
                elif REST in group:
                    at = group.index(REST)
                    groups.append((*group[:at], *rest, *group[at + 1 :]))
                else:
                    groups.append(group)
            return tuple(groups)

        return expand(self.left), expand(self.right)


def parse(pattern: str) -> Layout:
    """Parses an einops pattern, and refuses what a lazy view cannot do."""
    from einops import EinopsError
    from einops.parsing import ParsedExpression

    if pattern.count("->") != 1:
        raise UsageError("a layout has one '->', as in 'o n -> n o'")
    sides = []
    for text in pattern.split("->"):
        try:
            parsed = ParsedExpression(text)
        except EinopsError as error:
            raise UsageError(f"the layout is no einops pattern: {str(error).rstrip('.')}") from None
        if parsed.has_non_unitary_anonymous_axes:
            raise UsageError(
                "the layout has a number as an axis", "Name it, and give it in `sizes`"
            )
        if [REST] in parsed.composition:
            raise UsageError("the layout has '(...)'", "Name the axes that it merges")
        sides.append(tuple(tuple(group) for group in parsed.composition))
    if any(REST in group and len(group) > 1 for group in sides[0]):
        raise UsageError("the layout splits an axis into '...'", "Name the parts")
    return Layout(*sides)


def _axes(side: Side) -> list[str]:
    return list(itertools.chain(*side))


def _spell(side: Side) -> str:
    words = (f"({' '.join(group)})" if len(group) > 1 else "".join(group) or "1" for group in side)
    return " ".join(words).replace(REST, "...")


def _solve(
    side: Sequence[Sequence[str]], shape: Sequence[int | None], known: dict[str, int]
) -> None:
    """Adds to `known` the length of each axis that is the only unknown of its group."""
    for group, length in zip(side, shape, strict=True):
        unknown = [axis for axis in group if axis not in known]
        rest = math.prod(known.get(axis, 1) for axis in group)
        if length is not None and len(unknown) == 1 and rest and length % rest == 0:
            known[unknown[0]] = length // rest


def _check(group: tuple[str, ...], length: int, known: Mapping[str, int], bad_rank: bool) -> None:
    """Raises a `MisfitError` unless the known lengths of a group make up `length`."""
    unknown = [axis for axis in group if axis not in known]
    given = ", ".join(f"{axis}={known[axis]}" for axis in group if axis in known)
    if len(unknown) > 1 and bad_rank:
        raise MisfitError("the layout gives another number of axes than the model has")
    if len(unknown) > 1:
        raise MisfitError(
            f"nothing says how {length} splits into {_spell((group,))}; "
            f"give sizes={{'{unknown[0]}': ...}}"
        )
    if unknown or math.prod(known[axis] for axis in group) != length:
        raise MisfitError(
            f"{length} is not {_spell((group,))}" + (f" with {given}" if given else "")
        )
