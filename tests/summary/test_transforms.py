import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas
from jax.sharding import PartitionSpec

import paramtree as pt
from tests.models.costs import f32

W, X, UNIT = f32(16, 16), f32(8, 16), 8 * 16 * 16


def layer(w, x):
    return jnp.tanh(x @ w)


@jax.custom_vjp
def custom(w, x):
    return x @ w


custom.defvjp(lambda w, x: (x @ w, (w, x)), lambda saved, g: (saved[1].T @ g, g @ saved[0].T))


@jax.custom_jvp
def custom_tangent(w, x):
    return x @ w


custom_tangent.defjvps(lambda t, _, w, x: x @ t, lambda t, _, w, x: t @ w)


def scanned(w, x, body=layer):
    return lax.scan(lambda x, _: (body(w, x), None), x, length=3)[0]


def sharded(w, x):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    rows = PartitionSpec(("a", "b"))
    return jax.shard_map(layer, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows)(w, x)


@pytest.mark.parametrize(
    ("function", "forward", "backward"),
    [
        (jax.jit(layer), 1, 1),
        (jax.vmap(layer, (None, 0)), 1, 1),
        (scanned, 3, 6),
        (lambda w, x: scanned(w, x, scanned), 9, 18),
        (lambda w, x: lax.fori_loop(0, 5, lambda _, x: layer(w, x), x), 5, 10),
        (lambda w, x: custom(w, layer(w, x)), 2, 3),
        (lambda w, x: custom_tangent(w, layer(w, x)), 2, 3),
        (lambda w, x: layer(w, lax.stop_gradient(layer(w, x))), 2, 1),
        (sharded, 1, 1),
    ],
)
def test_transforms_are_seen_through(function, forward, backward):
    summary = pt.summarize(function, W, X)
    assert (summary.total.macs, summary.total.backward_macs) == (forward * UNIT, backward * UNIT)
    assert summary.complete


@pytest.mark.parametrize("remat3", [False, True])
@pytest.mark.parametrize(("policy", "recomputed"), [("nothing_saveable", 3), ("dots_saveable", 0)])
def test_recomputation_stands_apart(remat3, policy, recomputed, request):
    if hasattr(jax.config, "jax_remat3"):
        before = jax.config.jax_remat3
        request.addfinalizer(lambda: jax.config.update("jax_remat3", before))
        jax.config.update("jax_remat3", remat3)
    elif remat3:
        pytest.skip("This JAX has only one implementation of remat.")
    body = jax.checkpoint(layer, policy=getattr(jax.checkpoint_policies, policy))
    summary = pt.summarize(lambda w, x: scanned(w, x, body), W, X)
    total = summary.total
    assert (total.macs, total.backward_macs) == (3 * UNIT, 6 * UNIT)
    assert summary.complete
    assert total.recomputed_macs == recomputed * UNIT


def test_explicit_shardings_are_kept():
    pytest.importorskip("jax", "0.7.1")  # For set_mesh.
    mesh = jax.make_mesh((4,), ("a",), axis_types=(jax.sharding.AxisType.Explicit,))
    rows = jax.NamedSharding(mesh, PartitionSpec("a"))
    with jax.set_mesh(mesh):
        total = pt.summarize(
            nn.Dense(16), jax.ShapeDtypeStruct((8, 16), "float32", sharding=rows)
        ).total
    assert (total.macs, total.backward_macs) == (UNIT, UNIT)


def test_a_pallas_kernel_runs_for_each_cell_of_its_grid():
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    rows, whole = (
        pallas.BlockSpec((2, 16), lambda i: (i, 0)),
        pallas.BlockSpec((16, 16), lambda i: (0, 0)),
    )
    product = pallas.pallas_call(kernel, X, grid=(4,), in_specs=[rows, whole], out_specs=rows)
    summary = pt.summarize(lambda w, x: product(x, w), W, X, backward=False)
    assert (summary.total.macs, summary.complete) == (UNIT, True)


def test_a_gradient_inside_the_model_is_forward_work():
    class Forces(nn.Module):
        @nn.compact
        def __call__(self, x):
            energy = nn.Conv(4, (3,), padding="VALID", name="energy")
            return nn.grad(lambda module, x: jnp.sin(module(x)).sum(), energy, x)

    summary = pt.summarize(Forces(), f32(1, 10, 2))
    assert (summary["energy"].calls, summary["energy"].macs) == (1, 2 * 8 * 3 * 2 * 4)


def test_sibling_jitted_modules_keep_their_own_costs_also_on_a_second_summary():
    jitted = nn.jit(nn.Dense)

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jitted(16, name="c")(jitted(16, name="b")(jitted(16, name="a")(x)))

    jax.eval_shape(lambda x: Model().apply(Model().init(jax.random.key(0), x), x), X)
    for _ in range(2):
        found = [
            (m.path, m.calls, m.macs, m.backward_macs) for m in pt.summarize(Model(), X).modules
        ]
        assert found[1:] == [
            ("a", 1, UNIT, UNIT),
            ("b", 1, UNIT, 2 * UNIT),
            ("c", 1, UNIT, 2 * UNIT),
        ]


@pytest.mark.parametrize("wrap", [lambda cell: cell, nn.remat, nn.jit])
def test_the_trial_run_of_nn_scan_is_not_counted(wrap):
    class LowRank(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            a = self.param("a", nn.initializers.ones, (16, 2))
            return x @ (a @ a.T), None

    loop = nn.scan(
        wrap(LowRank), variable_broadcast="params", split_rngs={"params": False}, length=5
    )
    assert pt.summarize(loop(), X, None).total.macs == 5 * (UNIT + 16 * 2 * 16)


def test_saved_bytes_go_to_the_module_that_needs_them():
    model = nn.Sequential([nn.Dense(32), nn.Dense(4)])
    summary = pt.summarize(model, X)
    assert [m.saved_bytes for m in summary.modules[1:]] == [8 * 16 * 4, 8 * 32 * 4]
    assert summary.modules[0].own.saved_bytes == 0


@pytest.mark.parametrize(
    ("function", "flops"),
    [
        (lambda x: x.T.reshape(-1)[3:].astype(jnp.bfloat16), 0),
        (lambda x: jnp.exp(x) * x, 2 * 128),
        (lambda x: x.sum(0), 128),
        (lambda x: lax.sort(x), 128 * 4),
        (lambda x: nn.max_pool(x[..., None], (2, 2), (2, 2)), 128),
        (lambda x: lax.fft(x.astype(jnp.complex64), "fft", (16,)), 5 * 128 * 4),
    ],
)
def test_other_work_is_counted_by_the_element(function, flops):
    total = pt.summarize(function, X, backward=False).total
    assert (total.macs, total.flops, total.backward_flops) == (0, flops, None)


def test_everyday_operations_all_have_a_price():
    def everything(w, x, key):
        x = x @ w
        values = [
            jax.nn.gelu(x, approximate=False),
            jax.nn.log_softmax(x),
            jnp.cumsum(x),
            lax.top_k(x, 2)[0],
            jnp.take_along_axis(x, jnp.argsort(x), 1),
            x.at[jnp.array([1, 2])].add(1.0).at[0].set(0.0),
            jnp.fft.irfft(jnp.fft.rfft(x)),
            jax.image.resize(x, (4, 4), "bicubic"),
            nn.avg_pool(x[..., None], (2, 2)) + nn.max_pool(x[..., None], (2, 2)),
            jnp.linalg.solve(w, x.T) + jnp.linalg.cholesky(w).trace(),
            x * jax.random.bernoulli(key, 0.5, x.shape) + jax.random.normal(key, x.shape),
            jax.random.categorical(key, x) + jax.random.permutation(key, 8),
            lax.associative_scan(jnp.multiply, x),
            jnp.searchsorted(x[0], x[1]),
            jnp.diagonal(w) + jnp.tril(w) + jnp.roll(w, 1) + jnp.stack([w, w]),
        ]
        jax.debug.print("{}", x)
        return values

    summary = pt.summarize(everything, W, X)
    assert (summary.unsupported, summary.notes) == ((), ())
