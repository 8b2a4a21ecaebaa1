import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import paramtree as pt
from paramtree._core.runtime.jax_versions import set_mesh
from tests.support import blocks, filled, normal


def norm_of(tree):
    return np.linalg.norm(np.concatenate([x.ravel() for x in jax.tree.leaves(tree)]))


def floats(norms):
    return {name: float(norm) for name, norm in norms.items()}


def test_each_module_has_the_norm_that_numpy_gives(tmp_path):
    params = filled(blocks(2))
    expected = {name: norm_of(x) for name, x in (params | {"total": params}).items()}
    pt.save(tmp_path / "w.npz", params)
    for found in (pt.norms(params), jax.jit(pt.norms)(params), pt.norms(tmp_path / "w.npz")):
        assert floats(found) == pytest.approx(floats(expected))
    some = pt.norms(params, 2, only="block_1/mlp/.*")
    assert list(some) == ["block_1/mlp", "total"]
    assert some["total"] == pytest.approx(norm_of(params["block_1"]["mlp"]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "complex64"])
def test_squares_are_summed_in_float32(dtype):
    total = jax.jit(pt.norms)({"w": jnp.full(10_000, 288, dtype)})["total"]
    assert (total.dtype, float(total)) == (jnp.float32, pytest.approx(28_800, rel=1e-4))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_sharded_stack_gets_a_norm_for_each_layer_inside_a_step(axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(jax.sharding.AxisType[axis_type],) * 2)
    w, b = normal(4, 6, 2), normal(4, 2)
    w[3, 0, 0] = np.nan
    stack = {
        "w": jax.device_put(w, jax.NamedSharding(mesh, jax.P("x", "y"))),
        "b": jax.device_put(b, jax.NamedSharding(mesh, jax.P("y"))),
    }

    def step(params):
        grads = jax.grad(lambda p: sum((x**2).sum() for x in jax.tree.leaves(p)) / 2)(params)
        return pt.norms(grads, stacked="stack/.*")

    with set_mesh(mesh):
        found = jax.jit(step)({"stack": stack})
        assert "all-gather" not in jax.jit(pt.norms).lower(stack).compile().as_text()
    expected = np.sqrt((w**2).sum((1, 2)) + (b**2).sum(1))
    np.testing.assert_allclose([found[f"stack/{at}"] for at in range(4)], expected, rtol=1e-6)
    assert all(norm.shape == () and norm.is_fully_replicated for norm in found.values())


def test_only_weights_count_in_modules_boxes_and_states():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    norm = pytest.approx(np.linalg.norm(model.layers[0].kernel[...]))
    assert floats(nnx.jit(lambda m: pt.norms(m))(model)) == {"layers/0": norm, "total": norm}
    state = {"w": nn.Partitioned(jnp.ones(4), ("x",)), "step": jnp.int32(9)}
    grads = jax.grad(lambda s: s["w"].value.sum(), allow_int=True)(state)
    assert floats(pt.norms(state)) == floats(pt.norms(grads)) == {"w": 2, "total": 2}


@pytest.mark.parametrize(
    ("tree", "options", "words"),
    [
        ({"total": np.ones(2)}, {}, "named 'total'"),
        ({"s": {"a": np.ones(2), "b": np.ones(3)}}, {"stacked": "s/.*"}, "no first axis"),
        ({"s": {"a": np.ones(2)}}, {"stacked": "s"}, "did you mean 's/"),
    ],
)
def test_what_would_mislead_is_an_error(tree, options, words):
    with pytest.raises(pt.UsageError, match=words):
        pt.norms(tree, **options)
