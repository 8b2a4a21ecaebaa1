"""`Combine`: one leaf as a function of several."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted
from paramtree._numerics.arithmetic import Affine, cast, common_dtype, rounded, working_dtype
from paramtree._rules.basic.arguments import choose
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.parts import Names, Parts, checked_names, require_all
from paramtree._rules.basic.preparation import Context, Preparation, Step
from paramtree._rules.basic.templates import no_source


@dataclasses.dataclass(frozen=True, repr=False)
class Joining(Preparation):
    """A rule that makes one `target` from several `sources`."""

    sources: Names = dataclasses.field(hash=False)
    target: str

    def _check(self) -> None:
        self._set(sources=checked_names(self.sources, "sources"))
        _ = self.parts

    @functools.cached_property
    def parts(self) -> Parts:
        return Parts.parse(self.sources, self.target, "target")

    def steps(self, context: Context) -> Iterator[Step]:
        def make(target: str, names: Sequence[str]) -> dict[str, Leaf]:
            require_all(names, context.leaves)
            return {target: self._join(target, names, context)}

        for target, names in self.parts.joins(context.leaves).items():
            present = [name for name in names if name in context.leaves]
            yield Step(present, functools.partial(make, target, names))

    def _join(self, target: str, names: Sequence[str], context: Context) -> Leaf:
        raise NotImplementedError

    def why_unused(self, context: Context) -> str:
        first = self.sources if isinstance(self.sources, str) else self.sources[0]
        return no_source(first, context.leaves)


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
