"""Moves what mirrors the parameters by the parameters' rules, and fills in what is new.

A *copy* of the weights, such as an EMA, follows every rule, and its new parts are those of the
parameters. A *moment* holds gradients, so it follows only the rules that move elements about.

A moment's new parts are zero, unless it is never negative. Then it is a second moment, which
updates are divided by. Zero under the old count would make them about ten times too large, so it
starts well above the largest mean among its neighbours, and decays to its own level from there.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.leaf import HeldLeaf, Leaf
from paramtree._core.leaves.regions import Region, Shape
from paramtree._core.leaves.views import Cropped, Repeated, View, reshaped, slabs_of
from paramtree._core.names.names import family_of
from paramtree._merge.plan import Request
from paramtree._numerics.arithmetic import Affine, Computed
from paramtree._numerics.changes import Change, Tolerance
from paramtree._numerics.reductions import compare, measure
from paramtree._resume.anatomy import Anatomy, Quantity, key_of
from paramtree._rules.alignment import Alignment, align
from paramtree._rules.basic.resizing import Resized, resize
from paramtree._rules.basic.rules import Resize, Rule

_HEADROOM = 9
"""Allows for gradients three times the neighbours', as what is new has yet to learn anything."""
_FIRST_MOMENTS = ("mu", "m", "exp_avg", "trace", "momentum", "velocity", "acc_grads", "grad_acc")
_OTHER_HEADROOMS = {"step_sizes": 1, "ema": 0, **dict.fromkeys(_FIRST_MOMENTS, 0)}
"""For what is no second moment though it may never be negative, as Rprop's steps are not."""
_FACTORS = {"v_row": -1, "v_col": -2}
"""Adafactor's factors, each with the axis that it is a mean over, among the axes by length."""
_MOST_NEIGHBOURS = 16
_PROBES = 6
_ALIKE = 0.25
"""The least cosine, and ratio of norms, between weights and an average that lags behind them."""
_CLOSE = 0.9
"""The same for an average that has caught up."""
_BY_CHANCE = 4
"""Unrelated vectors of n elements have a cosine below this over the root of n."""
_ROUNDED = Tolerance(rtol=2**-7)
"""Allows for a copy in bfloat16."""


class Start(enum.Enum):
    """What the code starts a quantity with."""

    COPY = enum.auto()
    WEIGHTS = enum.auto()
    """Others than the parameters', as a second model with the same names has."""
    CONSTANT = enum.auto()


class NoMeaningError(Exception):
    """A rule has no right meaning for a moment. The message says why."""


@dataclasses.dataclass
class Mover:
    """Makes the leaves of one quantity in the new state."""

    old: Anatomy
    new: Anatomy
    quantity: Quantity
    request: Request
    """The merge of the parameters."""
    alignment: Alignment
    params: Mapping[str, Leaf]
    """The parameters as they are resumed, with their new parts."""
    loaded: Collection[str]
    stored: Mapping[str, Leaf]
    """The quantity's stored leaves, by their parameters' stored names."""
    start: Start
    _measured: dict[Leaf, Any] = dataclasses.field(default_factory=dict)

    def sources(self, name: str) -> list[str]:
        """Lists the stored parameters behind a new one that have this quantity."""
        behind = self.alignment.sources[name] if name in self.loaded else ()
        return [source for source in behind if source in self.stored]

    def moved(self, name: str, like: Leaf) -> Leaf:
        """Makes the leaf for a parameter that has `sources`, or raises a `NoMeaningError`."""
        sources, before = self.sources(name), self.request.source
        first = self.stored[sources[0]]
        if self.params[name] is before[sources[0]] and first.shape == like.shape:
            return first
        if like.shape == self.params[name].shape:
            if all(self.stored[source].shape == before[source].shape for source in sources):
                return self._filled(self._arranged(self._aligned, name), name, like)
        elif like.size == 1 and all(_is_placeholder(self.stored[source]) for source in sources):
            return _constant(like.shape, like.dtype_name)
        elif self.quantity.field in _FACTORS and like.size > 1:
            return self._filled(self._factor(name), name, like)
        raise NoMeaningError(
            f"it is stored as {first.shape} for a parameter of {before[sources[0]].shape}, and is "
            f"now {like.shape} for one of {self.params[name].shape}"
        )

    def started(self, name: str, like: Leaf, moved: Mapping[str, Leaf]) -> Leaf | None:
        """Makes the leaf for a parameter that is new to this quantity. None keeps it at init."""
        if self.is_copy and like.shape == self.params[name].shape:
            return self._weights(name)
        if not moved or dtypes.kind(like.dtype_name) != "float":
            return None
        family = [leaf for other, leaf in moved.items() if family_of(other) == family_of(name)]
        alike = [leaf for other, leaf in moved.items() if key_of(other) == key_of(name)]
        neighbours = _spread(family or alike or list(moved.values()), _MOST_NEIGHBOURS)
        if name in self.stored:  # Such as the old head.
            neighbours.append(self.stored[name])
        level = self._level(neighbours) or self._level(_spread([*moved.values()], _MOST_NEIGHBOURS))
        return _constant(like.shape, like.dtype_name, level)

    @property
    def is_copy(self) -> bool:
        """Whether it holds weights, to judge by its init values or else by its stored ones."""
        return self.start is not Start.CONSTANT or self._share > 0

    def _weights(self, name: str) -> Leaf | None:
        """Returns what the new parts of a copy are taken from. None stands for its own init."""
        if self._share == 1:
            return self.params[name]
        return Affine([self.params[name]], None, self._share) if self._share else None

    @functools.cached_property
    def _share(self) -> float:
        """How much of the parameters it holds: all, none, or a part if it is rising from zero."""
        before, field = self.request.source, key_of(self.quantity.field)
        if self.start is Start.COPY or (self.start is Start.WEIGHTS and "ema" in field.split("_")):
            return 1
        names = probes({n: x for n, x in self.stored.items() if x.shape == before[n].shape})
        if not names or len(self.quantity.fields) > 1 or field in _FIRST_MOMENTS:
            return 0
        stored = [self.stored[name] for name in names]
        if self.quantity.fields and all(stats.min >= 0 for stats in measure(stored)):
            return 0  # A second moment, though positive weights may resemble it.
        both = Change.pooled(compare([(before[x], self.stored[x]) for x in names], Tolerance()))
        ratio = both.norm_b / both.norm_a if both.norm_a else 0
        if self.start is Start.CONSTANT and ratio < _CLOSE < both.cosine:
            return ratio
        chance = min(_CLOSE, _BY_CHANCE / math.sqrt(sum(leaf.size for leaf in stored)))
        return 1 if both.cosine > max(_ALIKE, chance) and _ALIKE < ratio < 1 / _ALIKE else 0

    @functools.cached_property
    def _aligned(self) -> Alignment:
        return self._align(self.stored)

    def _align(self, stored: Mapping[str, Leaf]) -> Alignment:
        """Applies the rules to the quantity. What a mask left out is filled in first."""
        leaves = dict(self.request.source)
        held = {name: x for name, x in stored.items() if x.shape == leaves[name].shape}
        for name in self.loaded:
            behind = self.alignment.sources[name]
            neighbours = [held[source] for source in behind if source in held]
            if 0 < len(neighbours) < len(behind) and not self.is_copy:
                level, dtype_name = self._level(neighbours), neighbours[0].dtype_name
                leaves |= {x: _constant(leaves[x].shape, dtype_name, level) for x in behind}
        rules = [_for_mirror(rule, self.is_copy) for rule in self.request.rules]
        source = dataclasses.replace(self.request.source, leaves=leaves | held)
        return align(source, self.request.model, rules)

    def _arranged(self, aligned: Alignment, name: str) -> Leaf:
        """Returns what the rules make of a parameter's stored quantity, before it is resized."""
        if name in aligned.failed:
            raise NoMeaningError(aligned.failed[name].reason)
        leaf = aligned.made[name]
        if name in aligned.resized and aligned.resized[name][0].mode == "overlap":
            leaf = aligned.resized[name][1].input
        elif name in aligned.resized and not self.is_copy:
            raise NoMeaningError("a resampled grid has other gradients")
        if not (self.is_copy or _only_moves(leaf)):
            raise NoMeaningError("a rule computes new weights, which have other gradients")
        return leaf

    def _filled(self, leaf: Leaf, name: str, like: Leaf) -> Leaf:
        """Fits a leaf to a parameter that has grown or shrunk."""
        if leaf.shape == like.shape:
            return leaf
        grown = [axis for axis, length in enumerate(like.shape) if length > leaf.shape[axis]]
        if self.is_copy:
            filler = self._weights(name) or like
        elif grown and self._headroom:
            level = self._headroom * _largest_mean(leaf, grown[0])
            filler = _constant(like.shape, leaf.dtype_name, level)
        else:
            filler = _constant(like.shape, leaf.dtype_name)
        if grown and filler is like and like.abstract:
            raise NoMeaningError("it seems to be another model's, which must be resumed apart")
        return resize(name, Resize(".*", "overlap"), leaf, filler)

    @property
    def _headroom(self) -> float:
        return _OTHER_HEADROOMS.get(key_of(self.quantity.field), _HEADROOM)

    def _level(self, neighbours: Sequence[Leaf]) -> float:
        """Returns the value at which this moment starts, beside some of its leaves."""
        if not self._headroom:
            return 0
        neighbours = [x.input if isinstance(x, Resized) else x for x in neighbours]  # As stored.
        unread = [leaf for leaf in neighbours if leaf not in self._measured]
        self._measured.update(zip(unread, measure(unread), strict=True))
        found = [self._measured[leaf] for leaf in neighbours]
        if any(stats.min < 0 for stats in found):
            return 0
        return self._headroom * float(max(stats.mean for stats in found))

    def _factor(self, name: str) -> Leaf:
        """Moves one of Adafactor's factors, each a mean over one axis of the squared gradients.

        It has a meaning if that axis was a whole axis of the stored parameter, and a stored factor
        is the mean over it. That one is repeated along the axis, moved, and cut back.
        """
        axis = _mean_axis(self.quantity.field, self.params[name].shape)
        for field in _FACTORS:
            aligned = self._repeated[field]
            leaf = self._arranged(aligned, name)
            if _repeats_along(leaf, axis):
                cut = Cropped(leaf, regions.replaced(leaf.shape, axis, 1))
                return reshaped(cut, leaf.shape[:axis] + leaf.shape[axis + 1 :])
        raise NoMeaningError("it is a mean over an axis that no stored factor is the mean over")

    @functools.cached_property
    def _repeated(self) -> dict[str, Alignment]:
        """What the rules make of each stored factor, when it has the parameter's shape."""
        before, aligned = self.request.source, {}
        for field in _FACTORS:
            leaves = {}
            names = self.old.mirrors.get(self.quantity._replace(field=field), {})
            for name, whole_name in names.items():
                leaf, shape = self.old.leaves[whole_name], before[name].shape
                if len(shape) > 1 and leaf.size > 1:
                    axis = _mean_axis(field, shape)
                    if leaf.shape == shape[:axis] + shape[axis + 1 :]:
                        leaves[name] = Repeated(leaf, axis, shape[axis])
            aligned[field] = self._align(leaves)
        return aligned


def probes(leaves: Mapping[str, Leaf]) -> list[str]:
    """Picks a few small leaves that show what a quantity is.

    They are matrices, since biases start alike, and of different keys, since one LoRA factor is 0.
    """
    floats = [name for name, leaf in leaves.items() if dtypes.kind(leaf.dtype_name) == "float"]
    matrices = [name for name in floats if len(leaves[name].shape) > 1]
    by_key: dict[str, str] = {}
    for name in sorted(matrices or floats, key=lambda name: leaves[name].size):
        by_key.setdefault(family_of(key_of(name)), name)
    return list(by_key.values())[:_PROBES]


def start_of(pairs: Sequence[tuple[Leaf, Leaf]]) -> Start:
    """Classifies a quantity by the init values of some parameters, each with its own."""
    changes = compare([(a, b) for a, b in pairs if a.shape == b.shape], _ROUNDED)
    if any(x.norm_a for x in changes) and not any(x.rows for x in changes):
        return Start.COPY
    varies = any(stats.min < stats.max for stats in list(measure([b for _, b in pairs])))
    return Start.WEIGHTS if varies else Start.CONSTANT


def _constant(shape: Shape, dtype_name: str, value: float = 0) -> Leaf:
    return HeldLeaf(np.broadcast_to(np.array(value, dtypes.numpy_dtype(dtype_name)), shape))


def _spread(leaves: Sequence[Leaf], most: int) -> list[Leaf]:
    """Picks at most so many leaves, evenly, from the last one back."""
    return list(leaves[:: -len(leaves) // most])


def _for_mirror(rule: Rule, is_copy: bool) -> Rule:
    """Takes the offset out of a rule for a moment, since it does not change the gradients."""
    if is_copy or not getattr(rule, "offset", 0):
        return rule
    return dataclasses.replace(rule, offset=0)  # type: ignore[call-arg]


def _only_moves(leaf: Leaf) -> bool:
    """Says whether each of a leaf's values is a stored one."""
    if isinstance(leaf, Computed) and not leaf.only_moves():
        return False
    return not isinstance(leaf, View) or all(map(_only_moves, leaf.inputs))


def _is_placeholder(leaf: Leaf) -> bool:
    """Says whether a leaf is a lone zero, which an optimizer keeps where it needs no array."""
    return leaf.size == 1 and not leaf.read().any()


def _largest_mean(leaf: Leaf, axis: int) -> float:
    """Returns the largest mean of any row along an axis, or 0 if a value is negative."""
    sums = np.zeros(leaf.shape[axis])
    others = tuple(at for at in range(len(leaf.shape)) if at != axis)
    for slab in slabs_of(leaf, regions.whole(leaf.shape)):
        values = leaf.read(slab).real.astype(np.float64)
        if values.min() < 0:
            return 0
        sums[slab[axis]] += values.sum(others)
    return float(sums.max()) * leaf.shape[axis] / leaf.size if leaf.size else 0


def _mean_axis(field: str, shape: Shape) -> int:
    return int(np.argsort(shape)[_FACTORS[field]])


def _repeats_along(leaf: Leaf, axis: int) -> bool:
    """Says whether an axis of a view is the very one along which its stored leaves repeat.

    It follows the first and the last line along that axis down through the views.
    """

    def is_whole_repeat(view: Leaf, region: Region) -> bool:
        if isinstance(view, Repeated):
            line = regions.replaced((1,) * len(view.shape), view.axis, view.shape[view.axis])
            return regions.extent(region) == line and line[view.axis] == leaf.shape[axis]
        reads = list(view.input_regions(region)) if isinstance(view, View) else []
        return len(reads) == 1 and is_whole_repeat(*reads[0])

    corners = [tuple(slice(0, 1) for _ in leaf.shape), tuple(slice(n - 1, n) for n in leaf.shape)]
    lines = [regions.replaced(corner, axis, slice(0, leaf.shape[axis])) for corner in corners]
    return all(is_whole_repeat(leaf, line) for line in lines)
