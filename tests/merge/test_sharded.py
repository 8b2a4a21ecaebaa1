import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import paramtree as pt
from tests.storage.servers import free_port
from tests.support import normal, watched

MESH = jax.make_mesh((2, 2), ("x", "y"), axis_types=(AxisType.Auto,) * 2)


def abstract(shape, *spec):
    return jax.ShapeDtypeStruct(
        shape, "float32", sharding=NamedSharding(MESH, PartitionSpec(*spec))
    )


@pytest.mark.parametrize("spec", [(), ("x",), (None, "y"), ("y", "x"), (("x", "y"),)])
def test_leaves_land_on_the_models_sharding_and_each_element_is_read_once(spec):
    stored = {f"l.{i}": normal(6, 4, seed=i) for i in range(4)}
    source, model = watched(stored), {"w": abstract((4, 4, 6), *spec)}
    result = pt.merge_params(source, model, rules=[pt.Map("l.{i}", "w", "o n -> i n o")])["w"]
    assert result.sharding == model["w"].sharding
    np.testing.assert_array_equal(result, np.stack([x.T for x in stored.values()]))
    assert [leaf.elements_read for leaf in source.values()] == [24] * 4


@pytest.mark.parametrize("source", [dict, watched, lambda t: jax.device_put(t, jax.devices()[2])])
def test_an_uncommitted_leaf_stays_uncommitted(source):
    model = {"a": jnp.zeros(2), "b": jax.device_put(jnp.zeros(2), jax.devices()[1])}
    result = pt.merge_params(source({"a": normal(2), "b": normal(2)}), model)
    assert [(x.committed, x.sharding) for x in result.values()] == [
        (x.committed, x.sharding) for x in model.values()
    ]


def test_typed_keys_are_placed_too():
    keys = jax.random.split(jax.random.key(3), 2)
    model = {
        "k": jax.device_put(jax.random.split(jax.random.key(0), 2), abstract((2,), "x").sharding)
    }
    result = pt.merge_params(watched({"k": jax.random.key_data(keys)}), model)["k"]
    assert result.sharding == model["k"].sharding and (result == keys).all()


def test_only_the_kept_leaves_of_an_abstract_model_are_initialised():
    computed = []

    def init():
        def spy(name):
            return jax.pure_callback(
                lambda: computed.append(name) or np.ones(4, "f4"), jnp.zeros(4)
            )

        return {"body": spy("body"), "head": spy("head"), "wide": jnp.ones(4)}

    model = jax.eval_shape(init) | {"wide": abstract((4,), "x")}
    result = pt.merge_params({"body": normal(4)}, model, ["head", "wide"], init_fn=init)
    assert result["head"].tolist() == [1] * 4 and computed == ["head"]
    assert result["wide"].sharding == model["wide"].sharding
    with pytest.raises(pt.MismatchError, match="init_fn gives 'head' the shape"):
        pt.merge_params({"body": normal(4)}, model, ["head", "wide"], init_fn=lambda: {"head": 0})


def test_shapes_traced_under_a_mesh_land_on_that_mesh():
    pytest.importorskip("jax", "0.7.1")  # For set_mesh.
    mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        model = jax.eval_shape(lambda: {"w": jnp.zeros(8, out_sharding=PartitionSpec("x"))})
        result = pt.merge_params(watched({"w": normal(8)}), model)
    assert result["w"].sharding == NamedSharding(mesh, PartitionSpec("x"))
    with pytest.raises(ValueError, match="set_mesh"):
        pt.merge_params({"w": normal(8)}, model)


def test_an_overview_gives_the_sharding_and_the_bytes_per_device():
    report = pt.overview({"w": abstract((8, 4), "x", "y"), "b": abstract((4,))})
    assert [(r.sharding, r.bytes_per_device) for r in report.leaves] == [
        ("replicated", 16),
        ("P('x', 'y')", 32),
    ]
    assert "48 B per device" in str(report)


def test_two_processes_load_report_and_fail_together(tmp_path):
    np.savez(tmp_path / "w.npz", w=normal(6, 8))
    port = free_port()
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.merge.worker", str(port), str(rank), str(tmp_path)],
            env=environment
            | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": str(rank)},
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in (0, 1)
    ]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], "\n".join(outputs)
    assert [output.count("Global parameters") for output in outputs] == [1, 0]


def test_a_model_in_host_memory_stays_there():
    pytest.importorskip("jax", "0.7.2")  # For pinned memory on a CPU.
    sharding = abstract((4,), "x").sharding.with_memory_kind("pinned_host")
    model = {"w": jax.device_put(jnp.zeros(4), sharding)}
    assert pt.merge_params(watched({"w": normal(4)}), model)["w"].sharding == sharding


def test_results_share_no_memory_with_the_source_or_each_other(tmp_path):
    pt.save(tmp_path / "w.npz", {"w": np.ones(4096, "f4")})
    loaded = pt.load(tmp_path / "w.npz")
    result = pt.merge_params(loaded, {"w": jnp.zeros(4096)})
    loaded["w"] *= 0
    assert result["w"].all()
    rules = [pt.Map("w", "a"), pt.Map("w", "b")]
    tied = pt.merge_params(result, {"a": jnp.zeros(4096), "b": jnp.zeros(4096)}, rules=rules)
    step = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)
    assert step(tied)["b"][0] == -1


@pytest.mark.parametrize("shape", [(3, 2), (5,)])
def test_any_shape_replicates_what_the_sharding_does_not_divide(shape):
    result = pt.merge_params(
        {"w": normal(*shape)}, {"w": abstract((4, 4), "x", "y")}, any_shape="w"
    )
    assert result["w"].shape == shape and result["w"].sharding.device_set == set(jax.devices())
