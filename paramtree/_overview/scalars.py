"""Reads the values of scalars, such as the step, within what a listing can afford."""

import contextlib
import re
from collections.abc import Mapping

from paramtree._core.errors import ParamtreeError
from paramtree._core.leaves.leaf import Leaf

_MOST_LOCAL, _MOST_REMOTE = 256, 4
_COUNTER = re.compile(r"step|epoch|iter|count", re.IGNORECASE)


def scalar_values(leaves: Mapping[str, Leaf], every: bool) -> dict[str, complex]:
    """Reads the scalars, or if they are many and not `every` is wanted, only some counters.

    A scalar that cannot be read is left out, since a listing must work on a damaged checkpoint.
    """
    names = [name for name, leaf in leaves.items() if not leaf.shape and not leaf.abstract]
    most = _MOST_REMOTE if any(leaves[name].remote for name in names) else _MOST_LOCAL
    if len(names) > most and not every:
        names = sorted(filter(_COUNTER.search, names), key=len)[:_MOST_REMOTE]
    values = {}
    for name in names:
        with contextlib.suppress(ParamtreeError):
            values[name] = leaves[name].read().item()
    return values
