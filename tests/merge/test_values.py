"""A merge or a conversion keeps the values, or says what it lost."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import paramtree as pt
from tests.support import normal, watched

WEIGHT = np.array([0.003, 0.0301], ml_dtypes.bfloat16)
PLUS_ONE = pt.Map("weight", "scale", lambda w: w + 1)


def rows(**options):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec("d"), **options)


def test_a_function_runs_in_the_wider_dtype_that_its_result_is_cast_to(tmp_path):
    model, expected = {"scale": np.zeros(2, "f4")}, WEIGHT.astype("f4") + 1
    merged = pt.merge_params({"weight": WEIGHT}, model, match_dtype=True, rules=PLUS_ONE)
    np.testing.assert_array_equal(merged["scale"], expected)
    for like in (None, model):
        path = tmp_path / f"{like is None}.npz"
        pt.convert({"weight": WEIGHT}, path, rules=PLUS_ONE, dtype="float32", like=like)
        np.testing.assert_array_equal(np.load(path)["scale"], expected)
    assert pt.merge_params({"weight": WEIGHT}, model, rules=PLUS_ONE)["scale"].dtype == "float32"


@pytest.mark.parametrize(("dtype", "tiny"), [("float16", 1e-9), ("float8_e4m3fn", 1e-4)])
def test_a_cast_that_flushes_values_to_zero_gives_the_share(dtype, tiny, tmp_path):
    tree = {"nu": np.array([tiny] * 30 + [1] * 10 + [0] * 60, "f4")}
    with pytest.raises(pt.MismatchError, match=f"{dtype} turns 75.0% .* 'nu'"):
        pt.convert(tree, tmp_path / "w.msgpack", dtype=dtype)
    with pytest.raises(pt.MismatchError, match=r"75\.0%"):
        pt.merge_params(tree, {"nu": jnp.zeros(100, dtype)}, match_dtype=True)
    pt.convert({"w": np.array([tiny] + [1] * 99, "f4")}, tmp_path / "few.msgpack", dtype=dtype)


@pytest.mark.parametrize("rules", [[], [pt.Rename("w", "w")]])
@pytest.mark.parametrize("open_it", [dict, watched])
def test_nan_is_refused_without_a_model_too(open_it, rules):
    source = open_it({"w": np.array([np.nan])})
    with pytest.raises(pt.MismatchError, match="NaN in 1 leaf: 'w'"):
        pt.merge_params(source, None, rules=rules)
    assert np.isnan(pt.merge_params(source, None, rules=rules, check_nan=False)["w"]).all()


@pytest.mark.parametrize(
    "rule", [pt.Drop("x"), pt.Map("w", "k", "a b -> b a"), pt.Resize("w", "grid")]
)
def test_a_plan_without_a_model_reports_a_faulty_rule(rule):
    plan = pt.plan_merge({"w": normal(2)}, None, rules=rule)
    assert not plan.ok and repr(rule) in str(plan)


def test_keys_stay_keys_through_rules_and_like(tmp_path):
    keys = {"l0": jax.random.key(0), "l1": jax.random.key(1)}
    pt.convert(keys, tmp_path / "stacked", rules=[pt.Map("l{i}", "keys")])
    stacked = ocp.StandardCheckpointer().restore(tmp_path / "stacked")["keys"]
    assert (stacked == jnp.stack([*keys.values()])).all()
    pt.convert(jax.tree.map(jax.random.key_data, keys), tmp_path / "like", like=keys)
    assert ocp.StandardCheckpointer().restore(tmp_path / "like")["l1"] == keys["l1"]


def test_a_norm_beyond_float64_still_shows_the_change():
    a = np.full(1000, 1e308)
    (leaf,) = pt.diff({"w": a}, {"w": a * 0.999}).leaves
    assert (leaf.rel_l2, leaf.cosine) == (pytest.approx(1e-3), pytest.approx(1))
    assert pt.diff({"w": a}, {"w": -a}).leaves[0].rel_l2 == pytest.approx(2)


def test_comparing_nothing_is_not_equality():
    report = pt.diff({"w": normal(2)}, {"w": normal(2)}, only=[])
    assert not report.equal and "nothing was compared" in str(report)


def test_arrays_offloaded_to_the_host_are_compared_and_measured():
    pytest.importorskip("jax", "0.7.2")  # For pinned memory on a CPU.
    x, y = normal(8, 4), normal(8, 4, seed=1)
    a, b = (
        {"w": jax.device_put(x, rows(memory_kind="pinned_host"))},
        {"w": jax.device_put(y, rows())},
    )
    assert pt.check(a).ok and pt.diff(a, {"w": x}).equal
    assert pt.diff(a, b).leaves[0].max_abs == pt.diff(b, a).leaves[0].max_abs == abs(x - y).max()
    assert pt.overview(a, stats=True).leaves[0].stats.std == pytest.approx(x.std())


def test_an_abstract_mesh_keeps_its_memory_kind():
    pytest.importorskip("jax", "0.7.2")  # For pinned memory on a CPU.
    host = rows(memory_kind="pinned_host")
    abstract = NamedSharding(host.mesh.abstract_mesh, host.spec, memory_kind="pinned_host")
    model = {"w": jax.ShapeDtypeStruct((8, 4), "f4", sharding=abstract)}
    with jax.set_mesh(host.mesh):
        assert pt.merge_params({"w": normal(8, 4)}, model)["w"].sharding == host


@pytest.mark.parametrize("source", [normal(8, 4), jnp.asarray(normal(8, 4))])
def test_a_leaf_keeps_the_models_layout(source):
    pytest.importorskip("jax", "0.7")  # For Layout.
    columns_first = Format(Layout((1, 0)), rows())
    abstract = jax.ShapeDtypeStruct((8, 4), "f4", sharding=columns_first)
    for like in (abstract, jax.device_put(jnp.zeros((8, 4)), columns_first)):
        result = pt.merge_params({"w": source}, {"w": like})["w"]
        assert result.format.layout.major_to_minor == (1, 0)
        np.testing.assert_array_equal(result, source)


def test_the_plan_names_a_leaf_that_its_sharding_does_not_divide():
    model = {"query": jax.ShapeDtypeStruct((9, 4), "f4", sharding=rows())}
    with pytest.raises(pt.MismatchError, match=r"'query' the shape \(9, 4\).* does not divide"):
        pt.merge_params({"query": normal(9, 4)}, model)


@pytest.mark.parametrize(("pattern", "hint"), [("head/*", "head/.*"), ("*bias", "'.*'")])
def test_a_shell_pattern_gets_the_regex(pattern, hint):
    with pytest.raises(pt.UsageError) as error:
        pt.overview({"head": {"bias": normal(2)}}, only=pattern)
    assert hint in str(error.value) and "*/.*" not in str(error.value)
