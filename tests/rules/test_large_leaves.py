"""Leaves that are larger than a slab, and so are cast, turned and computed in pieces."""

import math
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paramtree as pt
from paramtree._core.leaves import regions, views
from paramtree._numerics.casts import Cast
from tests.rules.checks import checkpoint, codes, made, scales
from tests.support import assert_bits, normal

small_slabs = mock.patch.object(views, "SLAB_BYTES", 256)

STORED = {
    "q.weight": codes(20, 30, dtype="int8"),
    "q.weight_scale": scales(5, 3),
    "q.lora_A.weight": normal(2, 30),
    "q.lora_B.weight": normal(20, 2),
    "k.weight_g": scales(1, 30),
    "k.weight_v": normal(12, 30),
}
ORDER = np.random.default_rng(0).permutation(32)
RULES = [
    *(pt.Dequantize(), pt.FoldLora(scale=2), pt.FoldWeightNorm()),
    pt.Concat("{t:q,k}.weight", "w"),
    pt.Take("w", ORDER),
    pt.Map("w", "w", "o n -> n o", scale=3),
]


def by_hand():
    q, scale, a, b, g, v = STORED.values()
    q = q * np.kron(scale, np.ones((4, 10))) + 2 * b @ a
    return 3 * np.concatenate([q, g * v / np.linalg.norm(v, axis=0)])[ORDER].T


@given(st.none() | st.tuples(st.integers(1, 30), st.integers(1, 30)), st.slices(30), st.slices(32))
def test_a_chain_of_rules_reads_the_same_in_any_pieces(grain, rows, columns):
    source = checkpoint(STORED)
    for leaf in source.values():
        leaf.grain = grain
    with small_slabs:
        got = Cast(made(source, *RULES)["w"], "float64", "w").read((rows, columns))
    np.testing.assert_allclose(got, by_hand()[rows, columns], 1e-5, 1e-5)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_chain_of_rules_reads_files_that_are_streams(tmp_path, save):
    save(tmp_path / "in.npz", **STORED)
    with small_slabs:
        pt.convert(tmp_path / "in.npz", tmp_path / "out.safetensors", rules=RULES, dtype="float64")
    pt.assert_same(tmp_path / "out.safetensors", {"w": by_hand()}, atol=1e-5)


def test_a_stack_is_cast_a_slab_at_a_time_and_no_chunk_is_unpacked_twice():
    source = checkpoint({f"h.{i}.weight": normal(16, 16, seed=i) for i in range(3)})
    for leaf in source.values():
        leaf.grain = (4, 16)
    with small_slabs:
        kernel = Cast(made(source, pt.Linear("h.{i}", "h"))["h/kernel"], "bfloat16", "h")
        got = kernel.read((..., slice(2, 16)))
    reads = [region for leaf in source.values() for region in leaf.reads]
    assert len(reads) == 12
    assert max(math.prod(regions.extent(region)) for region in reads) == 64
    want = np.stack([np.asarray(leaf).T[:, 2:] for leaf in source.values()])
    assert_bits({"w": got}, {"w": want.astype(ml_dtypes.bfloat16)})


@pytest.mark.parametrize(
    ("shape", "order"),
    [((300, 1100), (1, 0)), ((3, 260, 130), (0, 2, 1)), ((270, 40, 3, 3), (2, 3, 1, 0))],
)
def test_a_transpose_through_the_staging_buffer_agrees_with_numpy(shape, order):
    values = normal(*shape)
    turned = views.Transposed(checkpoint({"w": values})["w"], order)
    assert np.array_equal(turned.read(), values.transpose(order))
