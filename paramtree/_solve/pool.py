"""Ties the stored leaves to the reference's parameters, to know where it used each."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from rapidfuzz import fuzz

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import NUMBER, prefixes
from paramtree._verify.rounding import epsilon
from paramtree._verify.run import Moments, Run, Value, as_numbers


class Pool:
    """The stored leaves, each with the reference's parameter that has the same values."""

    def __init__(self, leaves: Mapping[str, Leaf], run: Run) -> None:
        self.leaves = leaves
        self.read = functools.lru_cache(32)(lambda name: as_numbers(leaves[name].read()))
        self.parameters = self._tie(run)
        made: dict[str, list[Value]] = {}
        for value in run.values:
            for name in value.parameters:
                made.setdefault(name, []).append(value)
        self.uses = {name: made[found] for name, found in self.parameters.items() if found in made}
        """The reference's values that each leaf went into."""

    def first_uses(self) -> dict[str, float]:
        """Says at which of its values the reference first uses each leaf.

        A leaf that was changed on loading, as experts are joined, goes with its closest module.
        """
        firsts = {name: uses[0].index for name, uses in self.uses.items()}
        modules: dict[str, float] = {}
        for name in sorted(firsts, key=firsts.__getitem__, reverse=True):
            modules |= dict.fromkeys(prefixes(name), firsts[name])

        def estimate(name: str) -> float:
            known = [x for x in prefixes(name) if x in modules and NUMBER.search(x)]
            return modules[max(known, key=len)] if known else math.inf

        return {name: firsts.get(name, estimate(name)) for name in self.leaves}

    def _tie(self, run: Run) -> dict[str, str]:
        """Ties by value, as a library may rename weights as it loads them. Names break ties."""
        by_size: dict[int, list[Any]] = {}
        for parameter in run.parameters.values():
            by_size.setdefault(math.prod(parameter.shape), []).append(parameter)
        ties = {}
        for name, leaf in self.leaves.items():
            if parameters := by_size.get(leaf.size):
                moments = Moments.of(self.read(name))
                rounding = max(epsilon(run.precision), epsilon(leaf.dtype))
                if alike := [p.name for p in parameters if p.is_like(leaf.size, moments, rounding)]:
                    ties[name] = max(alike, key=functools.partial(_likeness, name))
        return ties


def _likeness(a: str, b: str) -> tuple[bool, float]:
    return NUMBER.findall(a) == NUMBER.findall(b), fuzz.ratio(a, b)
