"""Fills single leaves that no family has placed: tied tables, and step counts."""

import math
from collections.abc import Collection, Iterator, Mapping

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import last_key, natural_order, quoted
from paramtree._suggest import doubts, vocabulary
from paramtree._suggest.doubts import Doubt
from paramtree._suggest.layers import find_field, is_in_block, quantities, split_suffix

_TABLE = frozenset({"embed", "token", "shared"})
_TIEABLE = _TABLE | {"head", "out"}


def find_copies(
    stored: Mapping[str, Shape], empty: Mapping[str, Shape], unused: Collection[str]
) -> Iterator[tuple[str, str, Doubt]]:
    """Yields each stored name with an `empty` one that it could fill, the likeliest first."""
    tables = [name for name in stored if _meaning(name, stored[name]) & _TIEABLE]
    table = max(tables, key=lambda name: math.prod(stored[name]), default=None)
    # A stored leaf of the same size that has found no place is more likely the leaf's own.
    if table and math.prod(stored[table]) not in {math.prod(stored[name]) for name in unused}:
        for name, shape in empty.items():
            words = _meaning(name, shape) if sorted(shape) == sorted(stored[table]) else frozenset()
            if words & _TIEABLE and (words | _meaning(table, stored[table])) & _TABLE:
                yield table, name, doubts.TIED.about(quoted([table]))
    # Beside moments that start at 0, a count must too, since it corrects their bias.
    wanted = [name for name, has_moments in _counts(empty).items() if not has_moments]
    counts = _counts(stored) if wanted else {}
    if counts:
        source = min(counts, key=counts.__getitem__)
        yield from ((source, name, doubts.COUNT.about(quoted([source]))) for name in wanted)


def _meaning(name: str, shape: Shape) -> frozenset[str]:
    """The words of a matrix outside the blocks. One whose name says nothing may be a head."""
    layer = split_suffix(name)[0]
    if len(shape) != 2 or shape[0] == shape[1] or is_in_block(name) or find_field(name):
        return frozenset()
    words = vocabulary.words(name)
    if words & {"pos", "attn", "mlp"}:
        return frozenset()
    return words if vocabulary.words(last_key(layer) or layer) else words | {"head"}


def _counts(shapes: Mapping[str, Shape]) -> dict[str, bool]:
    """An optimizer's step counts, each with whether it lies beside moments."""
    state = quantities(shapes)
    counts = natural_order(name for name in state if name.endswith("count") and not shapes[name])
    return {name: bool(state[name].moments) for name in counts}
