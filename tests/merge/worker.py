"""One of the two processes of a JAX job on loopback. It fails by an assertion."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import paramtree as pt
from tests.support import normal, watched


def main(port, rank, folder):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    rows = NamedSharding(
        jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,)), PartitionSpec("x")
    )
    model = {name: jax.ShapeDtypeStruct((8, 6), "float32", sharding=rows) for name in ("k", "head")}
    rules, stored = [pt.Map("w", "k", "o n -> n o")], normal(6, 8)

    def merge(source, **options):
        def init():
            return {"k": jnp.zeros((8, 6)), "head": jnp.ones((8, 6))}

        return pt.merge_params(source, model, "head", rules=rules, init_fn=init, **options)

    source = watched({"w": stored})
    source["w"].stamp = "one version of one file"
    result = merge(source)
    assert sorted(region[1].start for region in source["w"].reads) == [4 * rank, 4 * rank + 2]
    assert source["w"].elements_read == stored.size // 2
    assert result["k"].sharding == result["head"].sharding == rows
    for shard in result["k"].addressable_shards:
        np.testing.assert_array_equal(shard.data, stored.T[shard.index])

    row = pt.overview(result, stats=True).leaves[1]
    assert (row.stats.std, row.bytes_per_device) == (pytest.approx(stored.std(), rel=1e-5), 48)
    pt.log_overview(result, msg="Global parameters", stats=True)
    assert pt.diff(f"{folder}/w.npz", result, rules=rules, only="k").equal
    doubled = jax.jit(lambda tree: {"k": 2 * tree["k"], "head": tree["head"]})(result)
    assert [leaf.rel_l2 for leaf in pt.diff(result, doubled).leaves] == [0, pytest.approx(1)]
    assert pt.diff(result, {"new": result["k"], "head": result["head"]}).counts["renamed"] == 1
    halves = jax.tree.map(lambda x: x.update(dtype=jnp.float16), model)
    assert pt.merge_params(result, halves, match_dtype=True)["k"].dtype == jnp.float16

    def normalised():
        """Its sums are collective, so the processes must compute the leaves in one order."""
        ramps = {name: jnp.arange(48.0).reshape(8, 6) + 9 * at for at, name in enumerate("abcdef")}
        ramps = jax.lax.with_sharding_constraint(ramps, rows)
        return {name: x / x.sum() for name, x in ramps.items()}

    small, shapes = (
        dict.fromkeys("abcdef", np.zeros((1, 6), "f4")),
        dict.fromkeys("abcdef", model["k"]),
    )
    grown = pt.merge_params(small, shapes, rules=[pt.Resize(".*", "overlap")], init_fn=normalised)
    assert {
        leaf.changed_rows for leaf in pt.diff(grown, jax.jit(normalised)(), rtol=1e-5).leaves
    } == {1}

    def state():
        params = {"a": normalised()["a"], "new": normalised()["b"]}
        return {"params": params, "ema": params, "opt_state": optax.scale_by_rms().init(params)}

    old = {"a": np.full((4, 6), 2, "f4")}
    run = {"params": old, "ema": old, "opt_state": optax.ScaleByRmsState(old)}
    like = jax.tree.map(lambda _: model["k"], jax.eval_shape(state))
    resumed = pt.resume(run, like, "new", rules=pt.Resize("a", "overlap"), init_fn=state)
    assert pt.diff(resumed["ema"], resumed["params"]).equal
    assert [x.stats.min for x in pt.overview(resumed["opt_state"], stats=True).leaves] == [2, 18]

    # Each process has a file of its own: first with the same values, then with one that differs.
    own, other = f"{folder}/copy{rank}.npz", stored.copy()
    np.savez(own, w=stored)
    assert pt.diff(own, merge(own), rules=rules, only="k").equal
    other[5, 0] += rank
    np.savez(own, w=other)
    for source in (own, {"w": other}):
        with pytest.raises(pt.MismatchError, match="different values in 'w'"):
            merge(source)
        with pytest.raises(pt.MismatchError, match="different values in 'k'"):
            pt.diff(source, result, rules=rules, only="k")
    with pytest.raises(pt.ParamtreeError, match="no such file"):
        pt.diff(f"{folder}/{'w' if rank else 'absent'}.npz", result)
    for look in (pt.check, lambda tree: pt.overview(tree, stats=True)):
        with pytest.raises(pt.MismatchError, match="different names"):
            look({f"k{rank}": result["k"]})
    twins = {"a": result["k"], "b": doubled["k"]}
    with pytest.raises(pt.MismatchError, match="different filters"):
        pt.overview(twins, stats=True, only="ab"[rank])
    with pytest.raises(pt.ParamtreeError, match="matches no name"):
        pt.overview(twins, stats=True, only="az"[rank])
    for atol in (rank, -rank):
        with pytest.raises(pt.ParamtreeError, match="olerances"):
            pt.diff(twins, twins, atol=atol)
    assert pt.diff({**result, "shard": rank}, {**result, "shard": rank}).equal
    damaged = watched({"k": stored.T})
    damaged["k"].stamp = "one file, which the second process fails to read"
    if rank:
        damaged["k"].fetch = lambda *_: open(f"{folder}/absent")  # noqa: SIM115
    with pytest.raises((pt.ParamtreeError, FileNotFoundError), match="absent"):
        pt.diff(damaged, result, only="k")

    stored[0, 7] = np.nan  # Only the second process reads this column.
    with pytest.raises(pt.MismatchError, match="NaN in 1 leaf"):
        merge(watched({"w": stored}))
    with pytest.raises(pt.ParamtreeError, match="no such file"):
        merge(f"{folder}/{'w' if rank else 'absent'}.npz")
    with pytest.raises(pt.MismatchError, match="overflows"):
        merge({"w": np.where(np.arange(8) == 7, 1e300, np.ones((6, 8)))})


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
