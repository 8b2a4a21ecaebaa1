"""The block engine and the devices must both agree with float64 NumPy."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import paramtree as pt
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.runtime.jax_versions import enable_x64
from paramtree._numerics import devices, engine, reductions
from tests.support import WatchedLeaf, normal

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def sharded(values, axis_type=AxisType.Auto):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(axis_type,))
    with enable_x64(values.dtype.itemsize == 8):
        return jax.device_put(values, NamedSharding(mesh, PartitionSpec("x")))


@pytest.fixture
def accelerator(monkeypatch):
    """Makes the CPU's devices count as accelerators."""
    monkeypatch.setattr(reductions, "HOST_PLATFORM", "none")


@pytest.fixture
def large(accelerator, monkeypatch):
    """Makes every array worth a compilation."""
    monkeypatch.setattr(devices, "WORTH_COMPILING", 0)


@pytest.fixture(params=["host", "shards", "accelerator", "large"])
def place(request):
    if request.param in ("accelerator", "large"):
        request.getfixturevalue(request.param)
    return np.asarray if request.param == "host" else sharded


def stats(values):
    return pt.overview({"w": values}, stats=True).to_dict()["leaves"][0]


def change(a, b, **options):
    return pt.diff({"w": a}, {"w": b}, **options).leaves[0]


def assert_statistics(got, values):
    x = values.astype(np.float64)
    scale = np.abs(x).max() or 1
    assert got["mean"] == pytest.approx((x / scale).mean() * scale, rel=1e-4, abs=0)
    assert got["std"] == pytest.approx((x / scale).std() * scale, rel=1e-4, abs=0)
    assert (got["min"], got["max"], got["zeros"]) == (x.min(), x.max(), (x == 0).sum())


def assert_change(got, a, b):
    x, y = (side.astype(np.float64).ravel() / np.abs(a.astype(np.float64)).max() for side in (a, b))
    assert got.rel_l2 == pytest.approx(np.linalg.norm(y - x) / np.linalg.norm(x), rel=1e-4)
    assert got.cosine == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y), abs=1e-5)
    assert got.max_abs == pytest.approx(np.abs(b.astype("f8") - a.astype("f8")).max(), rel=1e-6)


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "int32", "int4", "bool"])
def test_every_dtype_agrees_with_float64(dtype, place):
    dtype = getattr(ml_dtypes, dtype, dtype)
    a, b = ((normal(600, 501, seed=seed) + 0.5).astype(dtype) for seed in (0, 1))
    assert_statistics(stats(place(a)), a)
    assert_change(change(place(a), place(b)), a, b)


@pytest.mark.parametrize(
    ("dtype", "mean", "spread"),
    [
        ("float32", 1e4, 1e-2),
        ("float32", 1e30, 1e30),
        ("float32", 1e-30, 1e-30),
        ("int32", 2**30, 5),
        ("float16", 3e4, 100),
        (ml_dtypes.bfloat16, 100, 1),
        ("float64", 1e200, 1e200),
        ("float64", 1e-200, 1e-200),
    ],
)
def test_extreme_scales_and_a_mean_that_dwarfs_the_spread(dtype, mean, spread, place):
    a, b = ((mean + spread * normal(400, 500, seed=s, dtype="f8")).astype(dtype) for s in (0, 1))
    assert_statistics(stats(place(a)), a)
    assert_change(change(place(a), place(b)), a, b)


def test_two_values_repeated_do_not_drift():
    values = np.tile(np.float32([0.1, -0.3]), 1 << 19)
    assert_statistics(stats(values), values)


def test_statistics_cover_the_finite_values_and_count_the_rest(place):
    values = normal(400, 500)
    values[3, :3], values[399, 0] = np.nan, -np.inf
    got = stats(place(values))
    assert (got["nan"], got["inf"]) == (3, 1)
    assert_statistics(got, values[np.isfinite(values)])
    assert stats(place(np.full(8, np.nan, "f4")))["mean"] is None


@pytest.mark.parametrize("dtype", [*FLOATS[:4], "int32", "int64"])
@pytest.mark.parametrize("value", [0, 1, "large"])
def test_one_element_off_by_its_last_bit_is_a_change(dtype, value, place):
    a = np.ones((400, 500), getattr(ml_dtypes, dtype, dtype))
    a[123, 7] = (np.iinfo(dtype).max - 1 if "int" in dtype else 6e4) if value == "large" else value
    b = a.copy()
    b.view(f"u{a.itemsize}")[123, 7:8] += 1
    got = change(place(a), place(b))
    assert (got.status, got.changed_rows, got.row_ranges) == ("changed", 1, [(123, 124)])


def test_nan_equals_nan_in_place_and_zeros_ignore_their_sign(place):
    a = normal(400, 500)
    a[0, :3] = np.nan, np.inf, 0.0
    b = a.copy()
    b[0, 2] = -0.0
    got = change(place(a), place(b))
    assert (got.status, got.max_abs) == ("same", 0)
    b[0, 1] = -np.inf
    assert change(place(a), place(b), atol=1e9).status == "changed"


def test_tolerances_hold_for_each_element(place):
    a = np.tile(np.float32([1, 100]), (4096, 1))
    b = a + np.float32([0, 0.5])
    same = [
        change(place(a), place(b), **t).status == "same" for t in ({"atol": 0.5}, {"rtol": 0.01})
    ]
    assert same == [True, True]
    assert change(place(a), place(b), atol=0.25, rtol=0.002).status == "changed"


def test_complex_values_compare_as_vectors(place):
    a = (normal(8, 3) + 1j * normal(8, 3, seed=1)).astype("complex64")
    got = change(place(a), place(a * np.complex64(1j)))
    assert (got.rel_l2, got.cosine) == pytest.approx((2**0.5, 0), abs=1e-5)


@given(st.data())
def test_any_tiling_gives_the_same_answers(data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    grains = st.none() | st.tuples(*(st.integers(1, n) for n in shape))
    a = normal(*shape) + 1
    moved = np.array(data.draw(st.lists(st.booleans(), min_size=shape[0], max_size=shape[0])))
    b = a.copy()
    b.reshape(shape[0], -1)[moved, -1] = -3
    leaves = [WatchedLeaf(side, data.draw(grains)) for side in (a, b)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "BLOCK", 5)
        patch.setattr(engine, "SLAB_BYTES", 48)
        got, measured = change(*leaves), stats(leaves[0])
    assert_statistics(measured, a)
    assert_change(got, a, b)
    assert [i for span in got.row_ranges for i in range(*span)] == np.flatnonzero(moved).tolist()
    assert got.changed_rows == moved.sum()


def test_a_large_leaf_is_read_once_in_small_blocks():
    leaf = WatchedLeaf(np.zeros((3, 3_000_000), "float32"))
    pt.overview(Checkpoint({"w": leaf}, Origin("", "npz")), stats=True)
    assert leaf.elements_read == leaf.size
    assert max(np.prod([s.stop - s.start for s in region]) for region in leaf.reads) <= 1 << 19


def test_a_chunk_is_read_whole_and_once():
    leaf = WatchedLeaf(np.zeros((3000, 3000), "float32"), grain=(3000, 1500))
    stats(leaf)
    assert sorted((r[1].start, r[1].stop, r[0].stop) for r in leaf.reads) == [
        (0, 1500, 3000),
        (1500, 3000, 3000),
    ]


def test_explicit_axes_and_a_stored_counterpart_work_on_devices(large):
    a, b = normal(8, 6) + 1, normal(8, 6, seed=1)
    assert_statistics(stats(sharded(a, AxisType.Explicit)), a)
    assert_change(change(sharded(a, AxisType.Explicit), WatchedLeaf(b)), a, b)


def test_shards_on_the_cpu_take_no_compilation(caplog):
    tree = [sharded(normal(4 * rows, 7)) for rows in range(1, 18)]
    with jax.log_compiles():
        pt.overview(tree, stats=True)
        pt.assert_same(tree, tree)
    assert "Compiling" not in caplog.text


def test_on_accelerators_only_a_shape_with_many_bytes_is_compiled(accelerator, monkeypatch, caplog):
    layers = [normal(40, 7, seed=seed) for seed in range(10)]
    values = layers + [normal(4 * rows, 3) + 1 for rows in range(1, 18)]
    tree = [sharded(x) for x in values]
    monkeypatch.setattr(devices, "WORTH_COMPILING", sum(x.nbytes for x in layers))
    monkeypatch.setattr(devices, "_BATCH_BYTES", 2000)
    with jax.log_compiles():
        rows = pt.overview(tree, stats=True).to_dict()["leaves"]
        changes = pt.diff(tree, [x + at for at, x in enumerate(values)]).leaves
    assert caplog.text.count("Compiling") == 2
    for at, x in enumerate(values):
        assert_statistics(rows[at], x)
        assert changes[at].max_abs == pytest.approx(at, rel=1e-5)


def test_a_deleted_array_is_named():
    array = jnp.ones(3)
    array.delete()
    with pytest.raises(pt.ParamtreeError, match="'w' was deleted"):
        stats(array)
