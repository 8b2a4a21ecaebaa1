"""One rule for all the leaves of a PyTorch layer. Each expands to plain maps."""

import dataclasses
import functools
from collections.abc import Mapping

from paramtree._rules.basic import layouts
from paramtree._rules.basic.arguments import expect, number
from paramtree._rules.basic.rules import Map, Rule


@dataclasses.dataclass(frozen=True, repr=False)
class Shorthand(Rule):
    """A rule for a whole layer. `source` and `target` are templates for the layer's name."""

    source: str
    target: str

    def _check(self) -> None:
        expect(self.source, str, "source", "a name")
        expect(self.target, str, "target", "a name")
        _ = self.maps

    @functools.cached_property
    def maps(self) -> list[Map]:
        """The main map, then those for leaves that a layer may lack."""
        raise NotImplementedError

    def _names(self, stored: str, wanted: str) -> tuple[str, str]:
        return f"{self.source}.{stored}".removeprefix("."), f"{self.target}/{wanted}".lstrip("/")


@dataclasses.dataclass(frozen=True, repr=False)
class Linear(Shorthand):
    """Ports a linear layer: `weight` becomes `kernel`, transposed, and any `bias` follows.

    `layout` is the weight's. The bias's follows from it, since a kernel's last axis is an output.
    `scale` multiplies both. `flip` names the axes of the weight to reverse, as in a `Map`.

    >>> Linear("h.{i}.q", "block_{i}/query", "(h d) n -> n h d").maps[1].layout
    '(h d) -> h d'
    """

    layout: str | None = None
    sizes: Mapping[str, int] | None = dataclasses.field(default=None, hash=False)
    scale: float = 1
    flip: str | None = dataclasses.field(default=None, kw_only=True)

    _USUAL = ("out inp", "inp out")

    @functools.cached_property
    def maps(self) -> list[Map]:
        expect(self.layout, str | None, "layout", "an einops pattern")
        plain = Map(*self._names("weight", "kernel"))
        stacked, split = plain.lone_slots
        usual = f"{' '.join([*split, self._USUAL[0]])} -> {' '.join([*stacked, self._USUAL[1]])}"
        self._set(scale=number(self.scale, "scale"))
        weight = dataclasses.replace(
            plain, layout=self.layout or usual, sizes=self.sizes, scale=self.scale, flip=self.flip
        )
        layout = _bias_layout(weight)
        axes = {axis for group in layout.left for axis in group}
        sizes = {axis: n for axis, n in (self.sizes or {}).items() if axis in axes} or None
        flip = " ".join(axis for axis in (self.flip or "").split() if axis in axes) or None
        names = self._names("bias", "bias")
        return [weight, Map(*names, str(layout), sizes, self.scale, flip=flip, optional=True)]


@dataclasses.dataclass(frozen=True, repr=False)
class Conv(Linear):
    """Ports a convolution of any rank: (out, in, *window) becomes (*window, in, out).

    >>> Conv("stem.0", "stem").maps[0].layout
    'out inp ... -> ... inp out'
    """

    _USUAL = ("out inp ...", "... inp out")


@dataclasses.dataclass(frozen=True, repr=False)
class Norm(Shorthand):
    """Ports a norm: `weight` becomes `scale`, and any `bias` and running statistics follow.

    For a target under `params/`, the running statistics go to Linen's `batch_stats/`.
    `offset` is added to the scale alone: 1 for a norm that stores its scale less one, as in Gemma.

    >>> [rule.target for rule in Norm("bn1", "params/bn").maps]
    ['params/bn/scale', 'params/bn/bias', 'batch_stats/bn/mean', 'batch_stats/bn/var']
    """

    offset: float = 0

    @functools.cached_property
    def maps(self) -> list[Map]:
        self._set(offset=number(self.offset, "offset"))
        maps = [Map(*self._names("weight", "scale"), offset=self.offset)]
        maps.append(Map(*self._names("bias", "bias"), optional=True))
        for statistic in ("mean", "var"):
            source, target = self._names(f"running_{statistic}", statistic)
            if target.startswith("params/"):
                target = "batch_stats" + target.removeprefix("params")
            maps.append(Map(source, target, optional=True))
        return maps


def _bias_layout(weight: Map) -> layouts.Layout:
    """Derives the bias's layout from the weight's, by leaving out the input axes."""
    stacked, split = weight.lone_slots
    layout = layouts.parse(str(weight.layout))
    slots = {*stacked, *split}
    last = [axis for group in layout.right for axis in group if axis not in slots][-1:]
    kept = slots.union(*(group for group in layout.left if set(last) & set(group)))
    # Scan puts its axis at the same index in every leaf.
    scanned = {(s,) for s in slots if not any(names.slots.get(s) for names in weight.names)}

    def restrict(side: layouts.Side) -> layouts.Side:
        groups = [tuple(axis for axis in group if axis in kept) for group in side]
        others = [group for group in groups if group and group not in scanned]
        for at, group in enumerate(groups):
            if group in scanned:
                others.insert(at, group)
        return tuple(others)

    return layouts.Layout(restrict(layout.left), restrict(layout.right))


def maps_of(rule: Rule | None) -> list[Map]:
    """Returns the maps that a rule stands for, which may be none."""
    if isinstance(rule, Shorthand):
        return rule.maps
    return [rule] if isinstance(rule, Map) else []
