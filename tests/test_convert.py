import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx
from flax.training.train_state import TrainState

import paramtree as pt
from tests.support import assert_bits, flat, normal

ADAM = optax.chain(optax.clip(1.0), optax.adam(1.0))


def state(seed):
    params = {"w": nn.Partitioned(jnp.array(normal(2, 3, seed=seed)), ("x", None))}
    return TrainState.create(apply_fn=abs, params=params, tx=ADAM).replace(step=jnp.int32(seed))


def module(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


def test_orbax_and_flax_restore_a_saved_train_state(tmp_path):
    pt.save(tmp_path / "s", state(1))
    pt.save(tmp_path / "s.msgpack", state(1))
    assert_bits(ocp.StandardCheckpointer().restore(tmp_path / "s", state(2)), state(1))
    assert_bits(
        flax.serialization.from_bytes(state(2), (tmp_path / "s.msgpack").read_bytes()), state(1)
    )


def test_orbax_restores_a_saved_nnx_module_with_its_keys(tmp_path):
    pt.save(tmp_path / "m", module(1))
    restored = ocp.StandardCheckpointer().restore(tmp_path / "m", nnx.state(module(2)))
    assert all(
        jax.tree.leaves(jax.tree.map(lambda a, b: (a == b).all(), restored, nnx.state(module(1))))
    )


def test_a_transposed_array_keeps_its_values_in_safetensors(tmp_path):
    pt.save(path := tmp_path / "w.safetensors", {"a": {"w": nn.Partitioned(normal(3, 4).T, ())}})
    assert_bits(safetensors.numpy.load_file(path), {"a/w": normal(3, 4).T})


def test_rules_a_filter_and_a_dtype_apply_together(tmp_path):
    stored = {"fc.weight": normal(3, 4), "fc.bias": normal(3), "ids": np.arange(3), "x": normal(1)}
    options = {"rules": [pt.Linear("fc", "head")], "only": "head/kernel|ids", "dtype": np.float16}
    pt.convert(stored, tmp_path / "w.npz", **options)
    expected = {"head/kernel": stored["fc.weight"].T.astype("f2"), "ids": stored["ids"]}
    assert_bits(dict(np.load(tmp_path / "w.npz")), expected)


@pytest.mark.parametrize("stored", [True, False])
def test_like_gives_its_sizes_nesting_and_boxes(tmp_path, stored):
    like = nnx.state(nnx.List([nnx.LinearGeneral(4, (2, 3), use_bias=False, rngs=nnx.Rngs(0))]))
    pt.save(tmp_path / "like", like)
    rules = [pt.Map("q", "0/kernel", "(h d) n -> n h d")]
    pt.convert(
        {"q": normal(6, 4)},
        tmp_path / "out",
        rules=rules,
        like=tmp_path / "like" if stored else like,
    )
    restored = ocp.StandardCheckpointer().restore(tmp_path / "out", like)
    assert_bits(restored, {"0/kernel": normal(6, 4).T.reshape(4, 2, 3)})


def test_like_refuses_a_mismatch_unless_filtered_out(tmp_path):
    like = {"a": normal(2), "b": normal(3)}
    with pytest.raises(pt.MismatchError, match=" - b"):
        pt.convert({"a": normal(2)}, tmp_path / "w.msgpack", like=like)
    pt.convert({"a": normal(2, seed=1)}, tmp_path / "w.msgpack", like=like, only="a")
    assert_bits(pt.load(tmp_path / "w.msgpack"), {"a": normal(2, seed=1)})


def test_an_overflow_leaves_the_old_file_whole(tmp_path):
    pt.save(path := tmp_path / "w.npz", {"w": np.float32([1e5])})
    with pytest.raises(FileExistsError):
        pt.save(path, {"w": normal(1)})
    with pytest.raises(pt.ParamtreeError, match="'w' overflows"):
        pt.convert(path, path, dtype="float16", overwrite=True)
    assert flat(pt.load(path)) == {"w": 1e5} and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("tree", "options", "words"),
    [
        ({"w": normal(1)}, {"dtype": "int8"}, "not a float dtype"),
        ({"a.b": normal(1), "a": {"b": normal(1)}}, {}, r"a\.b"),
        ({"w": jax.ShapeDtypeStruct((1,), "f4")}, {}, "abstract"),
        ({}, {}, "no arrays"),
        ({"w": normal(1), "s": np.array(["x", "y"])}, {}, "array of text"),
        (
            {"w": normal(1)},
            {"like": jax.eval_shape(lambda: {"w": normal(1), "rng": jax.random.key(0)})},
            "`like` has no value",
        ),
        (normal(1), {}, "Put it in a dict"),
    ],
)
def test_what_cannot_be_written_is_refused_before_writing(tmp_path, tree, options, words):
    with pytest.raises(pt.ParamtreeError, match=words):
        pt.convert(tree, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", ["", ".msgpack"])
def test_rules_keep_the_lists_empty_nodes_and_boxes_around_them(tmp_path, suffix):
    src, dst = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    pt.save(src, state(1))
    pt.convert(src, dst, rules=[pt.Map("{*}/w", "{*}/k", "o n -> n o")])
    params = {"k": nn.Partitioned(state(1).params["w"].value.T, ("x", None))}
    expected = state(1).replace(params=params, opt_state=ADAM.init(params))
    if suffix:
        assert_bits(flax.serialization.from_bytes(expected, dst.read_bytes()), expected)
    else:
        assert_bits(ocp.StandardCheckpointer().restore(dst, expected), expected)


def test_save_takes_only(tmp_path):
    pt.save(tmp_path / "s", state(1), only="params/.*")
    assert list(ocp.StandardCheckpointer().restore(tmp_path / "s")) == ["params"]


def test_what_only_keeps_is_restored_into_the_same_tree(tmp_path):
    params = {"layers": [normal(2), normal(3)], "bias": None}
    kept = {"params": params, "opt": optax.adamw(1e-3).init(params)}
    tree = {**kept, "ema": params, "cache": {}, "name": "run"}
    pt.save(tmp_path / "s", tree, only=["params/.*", "opt/.*"])
    assert_bits(ocp.StandardCheckpointer().restore(tmp_path / "s", kept), kept)
    restored = ocp.StandardCheckpointer().restore(tmp_path / "s")
    assert restored.keys() == kept.keys() and isinstance(restored["params"]["layers"], list)


def test_notes_about_the_source_run_are_not_saved_with_its_weights(tmp_path):
    pt.save(tmp_path / "run/1", {"w": normal(2)})
    (tmp_path / "run/2.orbax-checkpoint-tmp-1").mkdir()
    pt.convert(tmp_path / "run", tmp_path / "out")
    assert "unfinished" not in (tmp_path / "out/_METADATA").read_text()


@pytest.mark.parametrize("suffix", ["", ".msgpack", ".npz", ".safetensors"])
def test_the_deepest_nesting_that_is_written_reads_back(tmp_path, suffix, monkeypatch):
    def nested(depth, end):
        for _ in range(depth):
            end = {"k": end}
        return end

    monkeypatch.setattr("paramtree._formats.files.msgpack._CHUNK_BYTES", 8)
    pt.save(tmp_path / f"deep{suffix}", nested(96, normal(4)))
    assert_bits(pt.load(tmp_path / f"deep{suffix}"), nested(96, normal(4)))
    trees = [nested(depth, normal(4)) for depth in (97, 600, 5000)]
    trees += [{"k/" * depth + "w": normal(4)} for depth in (96, 5000)]
    for tree in [*trees, {"w": normal(4), "empty": nested(200, {})}]:
        with pytest.raises(pt.UsageError, match=r"deep.*Flatten it"):
            pt.save(tmp_path / f"out{suffix}", tree)


def test_a_node_that_rules_empty_is_gone(tmp_path):
    rules = [pt.Drop("step|opt_state/.*"), pt.Rename("params/(.*)", r"\1")]
    pt.convert(state(1), tmp_path / "w.msgpack", rules=rules)
    assert list(flax.serialization.msgpack_restore((tmp_path / "w.msgpack").read_bytes())) == ["w"]


def test_only_keeps_the_strings_that_it_matches(tmp_path):
    tree = {"net": {"w": normal(2), "act": "gelu"}, "name": "run"}
    pt.save(path := tmp_path / "w.msgpack", tree, only="net/.*")
    assert flax.serialization.msgpack_restore(path.read_bytes())["net"]["act"] == "gelu"
    assert list(pt.open_checkpoint(path).strings) == ["net/act"]


STATE = {"params": {"w": normal(2, 3)}, "ema": {"w": normal(2, 3, seed=1)}, "step": 7}


@pytest.mark.parametrize("suffix", ["", ".msgpack", ".npz", ".safetensors"])
def test_converting_in_place_keeps_every_leaf_or_is_refused(tmp_path, suffix):
    pt.save(path := tmp_path / f"state{suffix}", STATE)
    losing = [
        (f"{path}:params", {}),
        (path, {"only": "params/.*|step"}),
        (path, {"rules": [pt.Drop("step")]}),
        (path, {"rules": [pt.Drop("params/w"), pt.Rename("ema/w", "params/w")]}),
        (pt.overlay(f"{path}:ema", {"b": normal(2)}), {}),
    ]
    for source, options in losing:
        with pytest.raises(pt.OverwriteError, match="is the source, and the result lacks"):
            pt.convert(source, path, overwrite=True, **options)
    pt.assert_same(path, STATE)
    rules = [pt.Rename("step", "count"), pt.Map("{*}/w", "{*}/k", "a b -> b a")]
    pt.convert(pt.overlay(path, {"step": 8}), path, overwrite=True)
    pt.convert(path, path, rules=rules, dtype="float16", overwrite=True)
    turned = {f"{name}/k": STATE[name]["w"].T.astype("f2") for name in ("params", "ema")}
    assert_bits(flat(pt.load(path)), turned | {"count": np.array(8)})


def test_converting_in_place_keeps_the_metadata_or_is_refused(tmp_path):
    safetensors.numpy.save_file({"w": normal(2)}, path := tmp_path / "w", {"seed": "3"})
    with pytest.raises(pt.OverwriteError, match="'seed'"):
        pt.convert(path, path, format="npz", overwrite=True)
    pt.convert(path, path, format="safetensors", dtype="float16", overwrite=True)
    assert safetensors.safe_open(path, "numpy").metadata() == {"seed": "3"}


def test_converting_in_place_replaces_nothing_that_was_read_in_part(tmp_path):
    np.savez(path := tmp_path / "w.npz", w=normal(2), table=np.zeros(2, [("id", "i4")]))
    with pytest.raises(pt.OverwriteError, match="not as a whole"):
        pt.convert(f"{path}::part", path, overwrite=True)
    for number in (1, 2):
        shard = tmp_path / f"model/model-{number}-of-2.safetensors"
        pt.save(shard, {f"w{number}": normal(2, 3)})
    with pytest.raises(pt.OverwriteError, match="not as a whole"):
        pt.convert(shard.parent, shard, only="w1", overwrite=True)
    pt.save(path, {"w": normal(2, 3)}, overwrite=True)
    with pytest.raises(pt.OverwriteError, match="lacks its 'w1'"):
        pt.convert(path, path, rules=[pt.Map("w", "w{i}", "i n -> n")], only="w0", overwrite=True)


@pytest.mark.parametrize("maps", [[], [pt.Map("head.weight", "head/kernel", "o n -> n o")]])
def test_inverted_renames_leave_alone_what_the_renames_did(tmp_path, maps):
    stored = {
        "model.norm.gamma": normal(2),
        "model.fc.weight": normal(2),
        "head.weight": normal(3, 2),
    }
    rules = [pt.Rename(r"model\.(.*)", r"\1"), pt.Rename(r"(.*)\.gamma", r"\1.weight"), *maps]
    params, back = pt.merge_params(stored, None, rules=rules), pt.invert_rules(rules)
    with pytest.raises(pt.UsageError, match="cannot tell which names"):
        pt.convert(params, tmp_path / "w.npz", rules=back)
    pt.convert(params, tmp_path / "w.npz", rules=back, like=stored)
    assert_bits(pt.load(tmp_path / "w.npz"), stored)


def test_a_destination_that_is_no_path_is_refused():
    with pytest.raises(pt.UsageError, match="the source first"):
        pt.convert("w.npz", {"w": np.ones(2)})
