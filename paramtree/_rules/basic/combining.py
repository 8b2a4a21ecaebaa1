"""`Combine`, and what it shares with `Concat` and `Split`: the names of parts and their whole."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

from paramtree._core.errors import UsageError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted
from paramtree._numerics.arithmetic import Affine, cast, common_dtype, rounded, working_dtype
from paramtree._rules.basic import templates
from paramtree._rules.basic.arguments import choose, expect, name_list
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.preparation import Context, Preparation, Step
from paramtree._rules.basic.templates import Binding

Names = str | Sequence[str]


class Parts:
    """The templates of some parts and of their whole.

    A slot that the whole lacks lists parts, so `{t:q,k,v}.weight` stands for three.
    """

    def __init__(self, parts: Names, whole: Any, argument: str) -> None:
        """Parses the templates. `argument` is what the rule calls the whole."""
        expect(whole, str, argument, "a name")
        texts = [parts] if isinstance(parts, str) else parts
        pairs = [templates.parse_pair(text, whole) for text in texts]
        self.each, self.whole = [part for part, _ in pairs], pairs[0][1]
        for text, part in zip(texts, self.each, strict=True):
            lacking = self.whole.slots.keys() - part.slots.keys()
            if lacking:
                raise UsageError(f"'{text}' lacks {{{min(lacking)}}}", "Put it in every name")
        if any(joined != self.whole for _, joined in pairs):
            raise UsageError(
                "the names list different words for one slot", f"List them in `{argument}`"
            )

    def joins(self, names: Collection[str]) -> dict[str, list[str]]:
        """Gives each whole that has a part among `names` its parts, and the first absent one.

        A number slot runs from 0 to the highest number that any of the wholes has.
        """
        found: dict[str, dict[tuple[int, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
        whole, bindings, counts = self.whole, {}, defaultdict[str, int](lambda: 1)
        for at, part in enumerate(self.each):
            for name in filter(part.regex.fullmatch, names):
                binding = part.match(name) or {}
                place = {slot: int(binding[slot]) for slot in part.slots if slot not in whole.slots}
                counts |= {slot: max(counts[slot], n + 1) for slot, n in place.items()}
                found[whole.fill(binding)][at, *place.values()].append(name)
                bindings[whole.fill(binding)] = binding
        joins: dict[str, list[str]] = {}
        for target, present in found.items():
            joins[target] = [name for place in sorted(present) for name in present[place]]
            gaps = (x for place, x in self._parts(bindings[target], counts) if place not in present)
            joins[target] += itertools.islice(gaps, 1)
        return joins

    def split(self, name: str, count: int) -> list[str]:
        """Lists the parts of a whole. A number slot runs up to `count`."""
        parts = self._parts(self.whole.match(name) or {}, defaultdict(lambda: count))
        return [part for _, part in itertools.islice(parts, templates.MOST_NAMES + 1)]

    def _parts(
        self, binding: Binding, counts: Mapping[str, int]
    ) -> Iterator[tuple[tuple[int, ...], str]]:
        """Yields the place and the name of each part of one whole, in order."""
        for at, part in enumerate(self.each):
            lone = [slot for slot in part.slots if slot not in self.whole.slots]
            for place in templates.places([len(part.slots[x] or ()) or counts[x] for x in lone]):
                yield (at, *place), part.fill({**binding, **dict(zip(lone, place, strict=True))})


@dataclasses.dataclass(frozen=True, repr=False)
class Joining(Preparation):
    """A rule that makes one `target` from several `sources`."""

    sources: Names = dataclasses.field(hash=False)
    target: str

    def _check(self) -> None:
        self._set(sources=name_list(self.sources, "sources"))
        _ = self.parts

    @functools.cached_property
    def parts(self) -> Parts:
        return Parts(self.sources, self.target, "target")

    def steps(self, context: Context) -> Iterator[Step]:
        def make(target: str, names: Sequence[str]) -> dict[str, Leaf]:
            absent = [name for name in names if name not in context.leaves]
            if absent:
                raise MisfitError(f"there is no {quoted(absent)} to go with it")
            return {target: self._join(target, names, context)}

        for target, names in self.parts.joins(context.leaves).items():
            present = [name for name in names if name in context.leaves]
            yield Step(present, functools.partial(make, target, names))

    def _join(self, target: str, names: Sequence[str], context: Context) -> Leaf:
        raise NotImplementedError

    def why_unused(self, context: Context) -> str:
        first = self.sources if isinstance(self.sources, str) else self.sources[0]
        return templates.no_source(first, context.leaves)


@dataclasses.dataclass(frozen=True, repr=False)
class Combine(Joining):
    """Makes one stored leaf from several, as `function(*arrays)`.

    Args:
        sources: The names of the leaves, as templates with the slots of a `Map`.
        target: The name of the result.
        function: `"sum"`, which reads by region and can go into a rule file, or a function of
            NumPy arrays. A function gets whole leaves, with narrow floats as float32, and is first
            called on zeros to find the shape of its result.

    >>> Combine(["lstm.bias_ih_l{i}", "lstm.bias_hh_l{i}"], "lstm.bias_l{i}", "sum")
    Combine(["lstm.bias_ih_l{i}", "lstm.bias_hh_l{i}"], "lstm.bias_l{i}", "sum")
    """

    function: Literal["sum"] | Callable[..., Any]

    def _check(self) -> None:
        super()._check()
        if not callable(self.function):
            choose(self.function, ["sum"], "function")

    def _join(self, target: str, names: Sequence[str], context: Context) -> Leaf:
        leaves, precision = [context.leaves[name] for name in names], context.precision
        if callable(self.function):
            floats = [leaf for leaf in leaves if dtypes.kind(leaf.dtype_name) == "float"]
            wide = working_dtype(floats, precision)
            inputs = [cast(leaf, wide) if leaf in floats else leaf for leaf in leaves]
            result = context.recent.computed(inputs, self.function)
            if not floats or result.dtype_name != wide:
                return result
            return rounded(result, common_dtype(floats), precision, target)
        for name, leaf in zip(names, leaves, strict=True):
            if leaf.key_impl:
                raise MisfitError("PRNG keys cannot be summed")
            if leaf.shape != leaves[0].shape:
                raise MisfitError(
                    f"its shape {leaves[0].shape} is not that of {quoted([name])}, {leaf.shape}"
                )
        return rounded(Affine(leaves, precision), common_dtype(leaves), precision, target)
