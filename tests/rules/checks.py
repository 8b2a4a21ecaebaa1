"""Compares what rules make with plain NumPy, read whole and in parts."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import paramtree as pt
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.views import View
from paramtree._rules.alignment import align
from tests.support import WatchedLeaf, normal

shapes = st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple)
FP8 = ml_dtypes.float8_e4m3fn


def codes(*shape, dtype=FP8):
    return (normal(*shape) * 30).clip(-127, 127).astype(dtype)


def scales(*shape):
    return np.asarray(abs(normal(*shape, seed=1)) + 0.1, "f4")


def checkpoint(arrays, **metadata):
    leaves = {name: WatchedLeaf(values) for name, values in arrays.items()}
    return Checkpoint(leaves, Origin("stored", "npz", metadata=metadata))


def made(stored, *rules, **metadata):
    source = stored if isinstance(stored, Checkpoint) else checkpoint(stored, **metadata)
    return align(source, None, rules).checked_leaves()


def applied(stored, *rules, **metadata):
    return {name: leaf.read() for name, leaf in made(stored, *rules, **metadata).items()}


def assert_reads(data, stored, rules, expected, tolerance=0, reads=()):
    """Checks the dtypes, a whole and a partial read, and that planning reads only `reads`."""
    source = checkpoint(stored)
    leaves = made(source, *rules)
    assert leaves.keys() == expected.keys()
    assert [name for name, leaf in source.items() if leaf.reads] == list(reads)
    for name, want in expected.items():
        leaf = leaves[name]
        assert (leaf.shape, leaf.dtype) == (want.shape, want.dtype)
        starts = [data.draw(st.integers(0, n - 1)) for n in want.shape]
        ends = [data.draw(st.integers(a + 1, n)) for a, n in zip(starts, want.shape, strict=True)]
        part = tuple(map(slice, starts, ends))
        planned = list(_stored_reads(leaf, part))
        for watched in source.values():
            watched.reads.clear()
        _assert_close(leaf.read(part), want[part], tolerance)
        assert all((x, region) in planned for x in source.values() for region in x.reads)
        _assert_close(leaf.read(), want, tolerance)


def _assert_close(got, want, tolerance):
    np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), tolerance, tolerance)


def _stored_reads(leaf, region):
    if not isinstance(leaf, View):
        yield leaf, region
    for inner in leaf.input_regions(region):
        yield from _stored_reads(*inner)


def round_trip(stored, rules, model=None):
    """Checks that the inverse rules give the stored leaves back, and returns the ported ones."""
    ported = pt.merge_params(stored, model, rules=rules)
    pt.assert_same(ported, stored, rules=pt.invert_rules(rules), atol=1e-6)
    return ported
