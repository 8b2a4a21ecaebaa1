"""Finds what a weight could be made from: stored leaves, their parts, sums and concatenations."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import NUMBER
from paramtree._solve.choices import Combined, Cut, Material, Stack, Stored
from paramtree._solve.pool import Pool
from paramtree._solve.slots import Slot

_MOST_PARTS = 6


def materials_for(
    slot: Slot,
    leaves: Sequence[Stored],
    sums: Mapping[str, Combined],
    used_up: set[str],
    pool: Pool,
) -> Iterator[tuple[float, Material]]:
    """Yields all that has the slot's size, each with a cost. `leaves` are in the order of use."""
    free = [leaf for leaf in leaves if leaf.name not in used_up]
    wholes: list[tuple[float, Material]] = [(0, leaf) for leaf in leaves]
    wholes += [(0.5, both) for name, both in sums.items() if name not in used_up]
    for cost, whole in wholes:
        size = math.prod(whole.shape)
        if size == slot.size:
            yield cost + 2 * (is_vector(whole.shape) == slot.is_matrix), whole
        elif size > slot.size and whole.leaves[0].name not in used_up:
            # The reference takes a stack a layer at a time, and a plain matrix all at once.
            uses = pool.uses.get(whole.leaves[0].name)
            may_stack = uses is None or len(uses) >= whole.shape[0]
            may_fuse = is_vector(whole.shape) != slot.is_matrix or len(slot.shape) > 2
            cuts = enumerate(_cuts(whole.shape, slot.size, may_stack, may_fuse, slot.heads))
            for at, cut in cuts:
                yield cost + 0.3 + 0.02 * at + 0.4 * (cut.groups > 1), whole.part(cut)
    for matrices in _numbered_matrices(free) if len(slot.shape) > 2 else ():
        if sorted((len(matrices), *matrices[0].shape)) == sorted(slot.shape):
            yield 0, Stack(matrices, 0)
    for rank in {len(leaf.shape) for leaf in free} - {0}:
        row = [x for x in free if len(x.shape) == rank and math.prod(x.shape) < slot.size]
        for at, count, axis in itertools.product(range(len(row)), (2, 3, 4), {0, rank - 1}):
            parts = tuple(row[at : at + count])
            fits = len(parts) == count and sum(math.prod(x.shape) for x in parts) == slot.size
            if fits and len({x.shape[:axis] + x.shape[axis + 1 :] for x in parts}) == 1:
                yield 0.7 + 0.1 * axis + 0.05 * (4 - count), Combined(parts, axis)


def is_vector(shape: Shape) -> bool:
    """Says whether at most one axis is longer than 1."""
    return math.prod(shape) == max(shape, default=1)


@functools.cache
def _cuts(shape: Shape, size: int, may_stack: bool, may_fuse: bool, heads: Shape) -> list[Cut]:
    """Finds the parts of a fused or stacked leaf that have some size.

    Parts that are interleaved in one of these numbers of `heads` come last.
    """
    cuts = []
    for axis in dict.fromkeys([0, len(shape) - 1, *([1] if len(shape) == 3 else [])]):
        length, rest = shape[axis], math.prod(shape) // shape[axis]
        step, odd = divmod(size, rest)
        if odd or not step or (step == 1 and axis):
            continue
        stacked = may_stack and step == 1 and length <= 256
        if stacked or (may_fuse and step > 1 and length <= 12 * step):
            # A fused query may be wider than its key and value, which then come last.
            even = length % step == 0 and (stacked or length <= _MOST_PARTS * step)
            starts = [*(range(0, length, step) if even else [0]), length - 2 * step, length - step]
            cuts += [Cut(axis, at, at + step) for at in dict.fromkeys(starts) if at >= 0]
    # A query that is wider than its key has several heads in each group.
    shared = [n // k for n in heads[:1] for k in range(2, n // 2 + 1) if n % k == 0]
    return cuts + [
        cut._replace(groups=count)
        for count, cut in itertools.product(dict.fromkeys([*heads, *shared]), cuts)
        if math.gcd(cut.start, cut.stop, shape[cut.axis]) % count == 0
    ]


def _numbered_matrices(leaves: Iterable[Stored]) -> list[tuple[Stored, ...]]:
    """Finds the sets of matrices whose names differ in just one number, as those of experts do."""
    sets = defaultdict(list)
    for leaf in leaves:
        if len(leaf.shape) == 2 and (numbers := list(NUMBER.finditer(leaf.name))):
            # It is the last number, or the one before a key such as `w1`.
            for number in numbers[-2:]:
                around = leaf.name[: number.start()], leaf.name[number.end() :], leaf.shape
                sets[around].append((int(number[0]), leaf))
    return [
        tuple(dict(sorted(found, key=lambda x: x[0])).values())
        for found in sets.values()
        if len(found) > 1
    ]
