"""`Concat`, `Split` and `Take`: rules that join or cut stored leaves along one axis."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.slicing import Concatenated, Taken
from paramtree._core.leaves.views import SplitAxes
from paramtree._core.names.names import quoted
from paramtree._core.names.patterns import AllBut, Filter, Pattern, no_match
from paramtree._numerics.arithmetic import cast, common_dtype, is_wide_float
from paramtree._rules.basic.arguments import check_pattern, integer, integers, name_list
from paramtree._rules.basic.combining import Joining, Names, Parts
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.preparation import Context, Preparation, Step
from paramtree._rules.basic.templates import MOST_NAMES, no_source

Sizes = int | Sequence[int]


@dataclasses.dataclass(frozen=True, repr=False)
class Slicing(Preparation):
    """A rule that moves elements along one axis, and so may be undone after the maps."""

    after_maps: bool = dataclasses.field(default=False, kw_only=True)
    """Whether it also reads what earlier maps have made, as the inverse of a port needs."""


@dataclasses.dataclass(frozen=True, repr=False)
class Fusing(Slicing):
    """A rule between a fused leaf and its parts."""

    groups: int = dataclasses.field(default=1, kw_only=True)
    """How many groups the fused axis has, each with its share of every part, such as heads."""

    def _check_groups(self) -> None:
        self._set(groups=integer(self.groups, "groups"))
        if self.groups < 1:
            raise UsageError(f"`groups` cannot be {self.groups}", "Give the number of heads, or 1")

    def _places(self, lengths: Sequence[int]) -> list[Sequence[int]]:
        """Lists the positions of each part on the fused axis."""
        if any(length % self.groups for length in lengths):
            raise MisfitError(f"the lengths {lengths} do not each make {self.groups} equal groups")
        ends = [0, *itertools.accumulate(length // self.groups for length in lengths)]
        shares = [range(*span) for span in itertools.pairwise(ends)]
        if self.groups == 1:
            return [*shares]
        return [[g * ends[-1] + at for g in range(self.groups) for at in share] for share in shares]


@dataclasses.dataclass(frozen=True, repr=False)
class Concat(Fusing, Joining):
    """Joins stored leaves end to end along an axis. It is the inverse of `Split`.

    Args:
        sources: The names of the parts, in order, as templates with the slots of a `Map`. A slot
            that `target` lacks lists parts too, as in `"{t:q,k,v}.weight"`.
        target: The name of the result.
        axis: The axis to join along. The parts may differ in their lengths on it.
        sizes: Those lengths, as `Split` takes them. They are checked. `invert_rules` needs them.
        groups: Interleaves the parts in this many groups, as `Split` takes them.

    >>> Concat(["h.{i}.gate.weight", "h.{i}.up.weight"], "h.{i}.gate_up.weight")
    Concat(["h.{i}.gate.weight", "h.{i}.up.weight"], "h.{i}.gate_up.weight")
    """

    axis: int = 0
    sizes: Sizes | None = dataclasses.field(default=None, hash=False)

    def _check(self) -> None:
        super()._check()
        sizes = None if self.sizes is None else _checked_sizes(self.sizes)
        self._set(axis=integer(self.axis, "axis"), sizes=sizes)
        self._check_groups()

    def _join(self, target: str, names: Sequence[str], context: Context) -> Leaf:
        leaves = [context.leaves[name] for name in names]
        first, axis = leaves[0], _axis(self.axis, leaves[0])

        def form(leaf: Leaf) -> tuple[Any, ...]:
            others = leaf.shape[:axis], leaf.shape[axis + 1 :], len(leaf.shape)
            return others, is_wide_float(leaf) or leaf.dtype_name, leaf.key_impl

        for name, leaf in zip(names, leaves, strict=True):
            if form(leaf) != form(first):
                raise MisfitError(
                    f"it is {first.dtype_name}{first.shape} and {quoted([name])} is "
                    f"{leaf.dtype_name}{leaf.shape}, so they do not join on axis {self.axis}"
                )
        lengths = [leaf.shape[axis] for leaf in leaves]
        if self.sizes is not None and _lengths(self.sizes, sum(lengths)) != lengths:
            raise MisfitError(
                f"the parts have the lengths {lengths}, which is not what `sizes` says"
            )
        dtype_name = common_dtype(leaves)
        joined = Concatenated([cast(leaf, dtype_name) for leaf in leaves], axis)
        if self.groups == 1:
            return joined
        return Taken(joined, np.argsort(np.concatenate(self._places(lengths))).tolist(), axis)


@dataclasses.dataclass(frozen=True, repr=False)
class Split(Fusing):
    """Cuts a stored leaf into parts along an axis. It is the inverse of `Concat`.

    Args:
        source: The leaf's name, as a template with the slots of a `Map`.
        targets: The names of the parts, in order. A slot that `source` lacks lists parts too.
        sizes: The length of each part, of which one may be -1 for the rest. Or the number of
            parts, if they are equal.
        axis: The axis to cut along.
        groups: How many groups the axis has, each with its share of every part. If query, key and
            value are interleaved by head, it is the number of key heads.

    >>> Split("h.{i}.qkv.weight", "h.{i}.{t:q,k,v}.weight", [64, 16, 16])
    Split("h.{i}.qkv.weight", "h.{i}.{t:q,k,v}.weight", sizes=[64, 16, 16])
    """

    source: str
    targets: Names = dataclasses.field(hash=False)
    sizes: Sizes = dataclasses.field(hash=False)
    axis: int = 0

    def _check(self) -> None:
        self._set(targets=name_list(self.targets, "targets"), sizes=_checked_sizes(self.sizes))
        self._set(axis=integer(self.axis, "axis"))
        self._check_groups()
        whole = self.parts.whole
        example = self.parts.split(whole.fill(dict.fromkeys(whole.slots, 0)), self._count)
        if len(example) != self._count:
            raise UsageError(
                f"there are {len(example)} targets, and `sizes` is for {self._count}",
                "Give one length for each target",
            )

    @functools.cached_property
    def parts(self) -> Parts:
        return Parts(self.targets, self.source, "source")

    @property
    def _count(self) -> int:
        return self.sizes if isinstance(self.sizes, int) else len(self.sizes)

    def steps(self, context: Context) -> Iterator[Step]:
        def make(name: str) -> dict[str, Leaf]:
            leaf = context.recent.shared(context.leaves[name])
            axis, targets = _axis(self.axis, leaf), self.parts.split(name, self._count)
            if len(set(targets)) < len(targets):
                raise MisfitError("two of the targets have one name")
            places = self._places(_lengths(self.sizes, leaf.shape[axis]))
            return {x: Taken(leaf, at, axis) for x, at in zip(targets, places, strict=True)}

        for name in filter(self.parts.whole.regex.fullmatch, context.leaves):
            yield Step([name], functools.partial(make, name))

    def why_unused(self, context: Context) -> str:
        return no_source(self.source, context.leaves)


@dataclasses.dataclass(frozen=True, repr=False)
class Take(Slicing):
    """Keeps some positions along an axis of each stored leaf whose whole name matches a regex.

    Args:
        pattern: The regex.
        indices: An integer, which drops the axis. Or a list, a range or a slice, which picks,
            reorders or repeats positions.
        axis: The axis to pick along.

    >>> Take("pos_embed", slice(1, None), axis=1)  # Without the class token.
    Take("pos_embed", slice(1, None, None), axis=1)
    """

    pattern: Pattern | Filter | AllBut
    indices: int | Sequence[int] | slice = dataclasses.field(hash=False)
    axis: int = 0

    def _check(self) -> None:
        check_pattern(self.pattern)
        indices = self.indices
        if isinstance(indices, slice):
            ends = (indices.start, indices.stop, indices.step)
            indices = slice(*(None if end is None else integer(end, "indices") for end in ends))
            if indices.step == 0:
                raise UsageError("the slice has a step of 0")
        elif not isinstance(indices, range):
            indices = integers(indices, "indices")
        self._set(indices=indices, axis=integer(self.axis, "axis"))

    def steps(self, context: Context) -> Iterator[Step]:
        for name in filter(context.selects, context.leaves):
            yield Step([name], functools.partial(self._make, name, context.leaves[name]))

    def _make(self, name: str, leaf: Leaf) -> dict[str, Leaf]:
        axis, indices = _axis(self.axis, leaf), self.indices
        length = leaf.shape[axis]
        picked = range(length)[indices] if isinstance(indices, slice) else indices
        picked = [picked] if isinstance(picked, int) else picked
        if not picked:
            raise MisfitError(
                f"the indices pick none of the {length} positions of axis {self.axis}"
            )
        ends = [picked[0], picked[-1]] if isinstance(picked, range) else picked
        for index in (min(ends), max(ends)):
            if not -length <= index < length:
                raise MisfitError(
                    f"axis {self.axis} of its shape {leaf.shape} has no index {index}"
                )
        leaf = Taken(leaf, picked if min(ends) >= 0 else [at % length for at in picked], axis)
        if isinstance(indices, int):
            leaf = SplitAxes(leaf, [() if at == axis else (n,) for at, n in enumerate(leaf.shape)])
        return {name: leaf}

    def why_unused(self, context: Context) -> str:
        return no_match(context.pattern, context.leaves)


def _axis(axis: int, leaf: Leaf) -> int:
    """Counts an axis from the front. The data of typed keys is no axis to a user."""
    shape = leaf.shape[:-1] if leaf.key_impl else leaf.shape
    if not -len(shape) <= axis < len(shape):
        raise MisfitError(f"its shape {shape} has no axis {axis}")
    return axis % len(shape)


def _checked_sizes(value: Any) -> int | list[int]:
    sizes = integers(value, "sizes")
    listed = [sizes] if isinstance(sizes, int) else sizes
    if sizes in (0, -1, []) or min(listed) < -1 or listed.count(-1) > 1:
        raise UsageError(f"`sizes` cannot be {sizes}", "List the lengths, with at most one -1")
    if isinstance(sizes, int) and sizes > MOST_NAMES:
        raise UsageError(f"`sizes` asks for over {MOST_NAMES:,} parts", "List their lengths")
    return sizes


def _lengths(sizes: Sizes, total: int) -> list[int]:
    """Works out the length of each part of an axis."""
    if isinstance(sizes, int):
        if total % sizes:
            raise MisfitError(f"the length {total} does not make {sizes} equal parts")
        return [total // sizes] * sizes
    rest = max(0, total - sum(size for size in sizes if size >= 0))
    lengths = [rest if size < 0 else size for size in sizes]
    if sum(lengths) != total:
        raise MisfitError(f"`sizes` adds up to {sum(lengths)}, but the axis has the length {total}")
    return lengths
