"""Small trees and leaves that many tests share."""

import numpy as np
from hypothesis import strategies as st

import paramtree as pt
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import HeldLeaf


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def flat(tree):
    return dict(pt.tree_flatten_with_names(tree)[0])


def filled(shapes, seed=0):
    """A nested tree of distinct random arrays, from shapes by name."""
    rng = np.random.default_rng(seed)
    return pt.tree_unflatten((n, rng.normal(size=s).astype("float32")) for n, s in shapes.items())


def blocks(count, block="block_{}", norm="ln", classes=10):
    """The shapes of a small transformer."""
    shapes = {"embed/embedding": (20, 8), "head/kernel": (8, classes), "head/bias": (classes,)}
    for i in range(count):
        at = block.format(i)
        shapes |= {f"{at}/{norm}{j}/{leaf}": (8,) for j in (1, 2) for leaf in ("scale", "bias")}
        shapes |= {f"{at}/mlp/up/kernel": (8, 16), f"{at}/mlp/down/kernel": (16, 8)}
    return shapes


def assert_bits(actual, expected):
    actual, expected = flat(actual), flat(expected)
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        got, want = np.asarray(actual[name]), np.asarray(want)
        assert (name, got.dtype, got.shape) == (name, want.dtype, want.shape)
        assert got.tobytes() == want.tobytes(), name


class WatchedLeaf(HeldLeaf):
    """Stands for a stored leaf, and notes the regions that are read."""

    def __init__(self, values, grain=None):
        super().__init__(np.asarray(values))
        self.grain, self.reads = grain, []

    def fetch(self, region, scratch=None):
        self.reads.append(region)
        return super().fetch(region)

    @property
    def elements_read(self):
        return sum(np.prod([s.stop - s.start for s in region]) for region in self.reads)


def watched(tree):
    leaves = {name: WatchedLeaf(values) for name, values in flat(tree).items()}
    return Checkpoint(leaves, Origin("watched", "npz"))


keys = st.text("abc_.0", min_size=1, max_size=3)
arrays = st.lists(st.integers(0, 2), max_size=2).map(lambda shape: np.ones(shape, "float32"))
trees = st.dictionaries(
    keys,
    st.recursive(
        arrays | st.none(),
        lambda inner: (
            st.dictionaries(keys, inner, max_size=3)
            | st.lists(inner, max_size=3)
            | st.tuples(inner, inner)
        ),
        max_leaves=8,
    ),
    max_size=4,
)
