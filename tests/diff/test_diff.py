import json
import threading

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import paramtree as pt
from tests.support import blocks, filled, flat, normal, watched


def only(a, b):
    (leaf,) = pt.diff({"w": a}, {"w": b}).leaves
    return leaf


def renames(a, b):
    return {x.name: x.new_name for x in pt.diff(a, b).leaves if x.status == "renamed"}


def nudged(values, by, seed=99):
    return values + by * values.std() * normal(*values.shape, seed=seed)


def test_every_status_across_formats(tmp_path):
    a = filled(
        {"same": (4,), "changed": (4,), "reshaped": (4,), "removed": (5,), "renamed": (9, 9)}
    )
    b = {**a, "changed": a["changed"] + 1, "reshaped": normal(2, 3), "added": normal(6)}
    del b["removed"]
    b["new"] = b.pop("renamed")
    pt.save(tmp_path / "a.safetensors", a)
    pt.save(tmp_path / "b", b)
    result = json.loads(
        json.dumps(pt.diff(tmp_path / "a.safetensors", tmp_path / "b").to_dict(), allow_nan=False)
    )
    assert len(result["leaves"]) == 6 and not result["equal"]
    assert all(leaf["status"] == leaf["name"] for leaf in result["leaves"])


def test_rules_rewrite_a_and_the_filter_sees_the_result():
    a, b = {"fc.weight": normal(2, 3), "x": 1}, {"kernel": normal(2, 3).T, "x": 2}
    rules = [pt.Map("fc.weight", "kernel", "o n -> n o")]
    assert pt.diff(a, b, rules=rules, only="kernel").equal
    assert not pt.diff(a, b, rules=rules).equal


def test_a_stored_box_pairs_with_the_plain_leaf():
    boxed = watched({"w": {"value": normal(2)}})
    assert [x[:2] for x in pt.diff(boxed, {"w": normal(2)}).leaves] == [("w", "same")]
    assert [x[:2] for x in pt.diff({"w": normal(2)}, boxed).leaves] == [("w", "same")]
    assert [x[:2] for x in pt.diff(boxed, boxed, only="w").leaves] == [("w/value", "same")]


def test_without_values_nothing_is_read_and_the_text_says_so():
    a = watched({"w": normal(2), "h": normal(2)})
    b = jax.eval_shape(lambda: {"w": normal(2), "h": normal(2, dtype="float16")})
    report = pt.diff(a, b, values=False)
    assert [(x.status, x.max_abs) for x in report.leaves] == [("changed", None), ("same", None)]
    assert "not values" in str(report) and not a["w"].reads
    with pytest.raises(ValueError, match="abstract"):
        pt.diff(a, b)


W, BF16 = normal(100, 100), ml_dtypes.bfloat16
ORDER = np.random.default_rng(0).permutation(100)


@pytest.mark.parametrize(
    ("b", "kind", "words"),
    [
        (W.astype(ml_dtypes.bfloat16), "cast", "only a cast, float32 -> bfloat16"),
        (W.astype("float64"), "cast", "only a cast"),
        (nudged(W, 1e-3).astype(ml_dtypes.bfloat16), None, "  float32 -> bfloat16"),
        (W.T, "transposed", "transposed"),
        (W.reshape(100, 4, 25), "regrouped", "the values kept"),
        (W * np.float32(0.999), "scaled", "scaled by 0.999"),
        (nudged(W * 2, 0.01), None, ""),
        (W + 1, "shifted", "shifted by +1"),
        (W - np.float32(1e-3), "shifted", "shifted by -0.001"),
        ((W + 1).astype(BF16), "shifted", "bfloat16, shifted by +1"),
        (W.astype(BF16) + BF16(1), "shifted", "shifted by +1"),
        (nudged(W + 1, 1e-3), None, ""),
        (W + 0.01 * np.sign(normal(100, 100, seed=1)), None, ""),
        (W[ORDER], "reordered", "rows reordered"),
        (W[[1, 0, *range(2, 100)]], "reordered", "rows reordered"),
        (W[:, ORDER].astype(BF16), "reordered", "bfloat16, columns reordered"),
        (W.T.astype("float16"), "transposed", "float16, transposed"),
        (np.random.default_rng(0).permuted(W, axis=1), None, ""),
        (W * np.sign(normal(100, 100, seed=1)), None, ""),
        (W * 0, None, "now all zeros"),
        (np.where(W > 3, np.nan, W), "nan", "newly NaN"),
        (np.where(W > 3, np.inf, W), "inf", "newly Inf"),
        (np.concatenate([W, W[:3]]), "appended", "rows appended, the overlap kept"),
        (W[:, :50], "resized", "the overlap kept"),
        (normal(100, 10, seed=5), None, "(100, 100) -> (100, 10)"),
    ],
)
def test_the_kind_of_change_is_named(b, kind, words):
    assert only(W, b).kind == kind
    assert words in str(pt.diff({"w": W}, {"w": b}))


def test_a_shift_has_its_offset_also_beside_outliers_in_integers_and_on_devices():
    scale = normal(2048) * np.where(np.arange(2048) % 500, 1, 200).astype("f4")
    assert only(scale, (scale + 1).astype(BF16)).offset == pytest.approx(1, abs=2e-3)
    assert only(scale.astype(BF16), scale + 1).offset == pytest.approx(1, abs=2e-3)
    assert only(np.arange(9), np.arange(9) + 2).offset == 2
    assert only(np.ones(9, "f4"), np.zeros(9, "f4")).offset == -1
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    assert only(jax.device_put(W, sharding), W - 3).offset == pytest.approx(-3)
    assert only(np.float32(100), np.float32(200)).kind is None


def test_a_reordering_is_found_on_any_axis_of_a_leaf_of_many_blocks():
    a = normal(3, 1500, 1000)
    for axis in range(3):
        assert only(a, np.roll(a, 1, axis)).axis == axis
    b = np.roll(a, 1, 1)
    b[2, 1400, 900] = np.nextafter(b[2, 1400, 900], np.float32(9))
    assert only(a, b).kind is None
    assert only(W.astype(BF16), W).kind is None


def test_new_nan_and_inf_come_first_and_slips_before_training():
    a = flat(filled(blocks(12)))
    b = {name: nudged(x, 0.1) * (np.nan if "ln1" in name else 1) for name, x in a.items()}
    b |= {"head/bias": a["head/bias"] * np.inf, "head/kernel": a["head/kernel"] + 1}
    del b["embed/embedding"]
    assert str(pt.diff(a, b)).splitlines()[:9] == [
        "a -> b: 24 newly NaN and 1 newly Inf, among 74 changed, 1 removed.",
        "Newly NaN:",
        " ~ block_{0..11}/ln1/{bias,scale}  24 leaves",
        "Newly Inf:",
        " ~ head/bias",
        "On one side only:",
        " - embed/embedding",
        "Shifted or in another order:",
        " ~ head/kernel  shifted by +1",
    ]
    assert only(W, np.concatenate([W * np.nan, W])).kind == "nan"


@pytest.mark.parametrize("count", [1, 20])
def test_a_leaf_that_was_all_zeros_is_said_to_be(count):
    report = pt.diff([np.zeros(8)] * count, [normal(8, dtype="f8")] * count)
    assert "was all zeros" in str(report) and "inf" not in str(report).lower()


def test_all_rows_also_lists_all_that_rules_dropped():
    a = {f"{letter}_extra": W for letter in "abcdefghij"} | {"w": W}
    rules = [pt.Drop(".*_extra")]
    assert "all_rows=True" in str(pt.diff(a, {"w": W}, rules=rules))
    assert all(name in str(pt.diff(a, {"w": W}, rules=rules, all_rows=True)) for name in a)


def test_weight_decay_alone_is_seen_through_many_roundings():
    decayed = W.copy()
    for _ in range(1000):
        decayed -= np.float32(1e-5) * decayed
    assert only(W, decayed).factor == pytest.approx((1 - 1e-5) ** 1000)
    half = W.astype(ml_dtypes.bfloat16)
    assert only(half, (half.astype("f4") * 0.9).astype(half.dtype)).kind == "scaled"


def test_another_shape_is_compared_as_it_lines_up():
    grown = only(W, np.concatenate([W * 1.5, W]))
    assert (grown.status, grown.rel_l2) == ("reshaped", pytest.approx(0.5))
    kernel = normal(4, 3, 5, 5)
    turned = only(kernel, kernel.transpose(2, 3, 1, 0))
    assert (turned.kind, turned.max_abs) == ("transposed", 0)


def test_changed_rows_show_the_frozen_layers_of_a_stack():
    a = normal(12, 30, 30)
    b = a.copy()
    b[[3, 8, 9, 10, 11], 5, 5] += 1
    assert "5 of 12 rows changed: 3, 8..11" in str(pt.diff({"w": a}, {"w": b}))
    scattered = only(W, W + (np.arange(100) % 2)[:, None].astype("f4"))
    assert (scattered.changed_rows, scattered.row_ranges) == (50, None)


@pytest.mark.parametrize("moved", [0, 0.01, 0.3])
def test_renames_are_found_among_thousands_also_after_fine_tuning(moved):
    old = 1 + 0.1 * normal(2000, 64)
    order = np.random.default_rng(1).permutation(2000)
    new = nudged(old, moved)[order]
    found = renames(
        {f"a{i}": x for i, x in enumerate(old)}, {f"b{i}": x for i, x in enumerate(new)}
    )
    assert found.items() <= {f"a{at}": f"b{i}" for i, at in enumerate(order)}.items()
    assert len(found) >= (1950 if moved > 0.1 else 2000)


@pytest.mark.parametrize("size", [1, 2, 4, 8, 64])
def test_unrelated_leaves_are_never_paired(size):
    def side(name, seed):
        scales = 1 + 0.01 * normal(300, size, seed=seed)
        outliers = normal(20, size, seed=seed + 2) + 100 * np.eye(1, size, dtype="f4")
        return {
            f"{name}{i}": x
            for i, x in enumerate([*scales, *outliers, np.ones(size), np.zeros(size)])
        }

    assert renames(side("a", 0), side("b", 1)) == {}


def test_copies_pair_one_to_one_and_a_zero_bias_follows_its_kernel():
    layer = {"kernel": W, "bias": np.zeros(100, "f4")}
    assert renames({"fc": layer}, {"head": layer}) == {
        "fc/bias": "head/bias",
        "fc/kernel": "head/kernel",
    }
    assert renames({"a1": W, "a2": W}, {"b1": W, "b2": W, "b3": W}) == {"a1": "b1", "a2": "b2"}


def test_a_fine_tune_fits_one_screen_and_all_rows_are_one_flag_away():
    a = flat(filled(blocks(48)))
    b = {n: x if "embed" in n else x * (1.5 if "up" in n else 1.25) + 1e-2 for n, x in a.items()}
    lines = str(pt.diff(a, b)).splitlines()
    assert lines[0] == "a -> b: 290 changed, 1 same." and len(lines) < 20
    assert lines[3].split()[:3] == ["~", "block_{0..47}/mlp/up", "0.5"]
    assert lines[-2:] == ["Did not move:", "   embed/embedding"]
    assert len(str(pt.diff(a, b, all_rows=True)).splitlines()) == 2 + 291


def test_the_assertion_fails_with_the_report():
    pt.assert_same({"w": W}, {"w": W + 1e-6}, atol=1e-5)
    with pytest.raises(AssertionError, match=r"1 changed(.|\n)* ~ w"):
        pt.assert_same({"w": W}, {"w": W + 1e-6})


def test_empty_leaves_and_differing_text():
    report = pt.diff({"e": np.ones((0, 3)), "s": "x"}, {"e": np.ones((0, 3)), "s": "y"})
    assert not report.equal and 'Stored text differs:\n ~ s  "x" -> "y"' in str(report)


@pytest.mark.parametrize("suffix", [".msgpack", ".safetensors", ""])
def test_stored_strings_count_in_every_format(tmp_path, suffix):
    gelu, relu, bare = (tmp_path / f"{name}{suffix}" for name in ("gelu", "relu", "bare"))
    tree = {"w": normal(3)}
    pt.save(bare, tree)
    pt.save(gelu, tree | {"activation": "gelu"})
    pt.save(relu, tree | {"activation": "relu"})
    with pytest.raises(AssertionError, match='activation  "gelu" -> "relu"'):
        pt.assert_same(gelu, relu)
    pt.assert_same(gelu, relu, only="w")
    pt.assert_same(tree | {"activation": "gelu"}, gelu)
    assert pt.diff(tree | {"activation": "gelu"}, bare).changed_strings == ["activation"]


def test_json_items_are_compared_by_field(tmp_path):
    def save(name, config, loss=1.0):
        items = {"state": ocp.args.StandardSave({"p": {"w": normal(3)}})}
        items |= {"cfg": ocp.args.JsonSave(config), "metrics": ocp.args.JsonSave({"loss": loss})}
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            checkpointer.save(tmp_path / name, args=ocp.args.Composite(**items))
        return tmp_path / name

    config = {"data": {"seed": 0, "files": ["x" * 50]}, "clip": float("nan")}
    a = save("a", config)
    b = save("b", config | {"data": {"seed": 1, "files": ["x" * 50, "y"]}, "rope": True})
    report = pt.diff(a, b)
    assert report.changed_strings == ["cfg/data/files", "cfg/data/seed", "cfg/rope"]
    assert report.to_dict()["metadata"]["cfg/data/seed"] == [0, 1] and not report.equal
    assert 'xxx", "y"]' in str(report)
    pt.assert_same(f"{a}:p", f"{b}:p")
    pt.assert_same(a, {"p": {"w": normal(3)}})
    logged = pt.diff(a, save("c", config, loss=2.0))
    assert logged.equal and "metrics/loss  1.0 -> 2.0" in str(logged)


@pytest.mark.parametrize(
    ("dtype", "narrow"),
    [
        ("float32", "bfloat16"),
        ("float32", "float16"),
        ("float64", "float32"),
        ("bfloat16", "float8_e4m3fn"),
        ("float16", "bfloat16"),
    ],
)
def test_weights_that_went_through_a_narrower_dtype(dtype, narrow):
    exact = normal(64, 48, dtype=dtype)
    exact[0] = 0
    rounded = exact.astype(narrow).astype(dtype)
    assert only(exact, rounded).kind == "rounded" and only(rounded, exact).kind == "unrounded"
    assert only(exact, rounded).through == only(rounded, exact).through == narrow
    assert f"went through {narrow}" in str(pt.diff({"w": exact}, {"w": rounded}))
    rounded[-1, -1] *= 1.25
    assert only(exact, rounded).kind is None


def test_a_changed_sharding_is_listed_and_is_no_difference(tmp_path):
    def placed(mesh_shape, *spec):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), mesh_shape), ("x", "y"))
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
        return {"w": jax.device_put(normal(8, 4), sharding)}

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "a", placed((4, 1), "x"))
    assert "Sharded" not in str(pt.diff(tmp_path / "a", placed((4, 1), "x", None)))
    assert "Sharded" not in str(pt.diff(tmp_path / "a", {"w": normal(8, 4)}))
    report = pt.diff(tmp_path / "a", placed((2, 2), "x"))
    assert report.equal and "w  P('x') in 4 pieces -> P('x') in 2 pieces" in str(report)
    assert pt.diff(tmp_path / "a", placed((4, 1))).leaves[0].new_sharding == "not sharded"


@pytest.mark.parametrize("layers", [2, 20])
def test_parameters_rank_before_optimizer_state(layers):
    def state(seed):
        old = {f"block_{i}": {"w": normal(4, 4, seed=i)} for i in range(layers)}
        params = jax.tree.map(lambda w: w + 1e-3 * normal(4, 4, seed=seed), old)
        moments = jax.tree.map(lambda _: normal(4, 4, seed=seed), old)
        return {"opt_state": {"mu": moments}, "params": params}

    text = str(pt.diff(state(100), state(101)))
    assert text.index("params/") < text.index("opt_state")
    assert "largest: params/" in pt.diff(state(100), state(101)).to_html()


def test_damage_stops_the_threads(tmp_path):
    np.savez(path := tmp_path / "w.npz", a=normal(900, 900), b=normal(900, 900))
    path.write_bytes(path.read_bytes().replace(normal(4).tobytes(), bytes(16), 1))
    for call in (lambda: pt.diff(path, path), lambda: pt.overview(path, stats=True)):
        with pytest.raises(pt.FormatError) as error:
            call()
        assert error.value and not [t for t in threading.enumerate() if "paramtree" in t.name]


def test_a_scale_must_hold_for_the_small_values_too():
    assert only(np.float32([1e4, 1e-3, 2e-3]), np.float32([2e4, 5e-3, -2e-3])).kind is None


def test_the_report_says_what_rules_hid_and_an_empty_comparison_fails():
    report = pt.diff({"w": W[:9]}, {"w": W}, rules=[pt.Resize("w", "overlap")])
    assert "Resized by a rule:\n ~ w" in str(report)
    with pytest.raises(AssertionError, match="nothing was compared"):
        pt.assert_same(None, {})


@pytest.mark.parametrize(("bad", "word"), [(np.nan, "NaN"), (np.inf, "Inf")])
@pytest.mark.parametrize(
    "reshape", [lambda w, x: np.vstack([w, w * x]), lambda w, x: w.T * x, lambda w, x: w[0] * x]
)
def test_nan_and_inf_lead_in_a_leaf_of_another_shape(reshape, bad, word):
    w = normal(6, 4)
    report = pt.diff({"w": w}, {"w": reshape(w, bad)})
    assert str(report).startswith(f"a -> b: 1 newly {word}, among 1 reshaped.")
    assert "kept" not in str(report)


def test_a_mask_that_grows_is_not_newly_infinite():
    small, large = (np.triu(np.full((n, n), -np.inf), 1) for n in (4, 6))
    assert only(small, large).kind == "resized"


def test_only_takes_nnx_filters():
    a, b = (nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0)) for _ in "ab")
    b.lora.lora_b[...] += 1
    pt.assert_same(a, b, only=pt.all_but(nnx.LoRAParam))
    assert pt.diff(a, b, only=nnx.LoRAParam).counts["changed"] == 1


def test_a_version_in_a_json_item_and_each_processes_place_in_the_data_count(tmp_path):
    def save(name, version, index):
        items = {"state": ocp.args.StandardSave({"w": normal(3)})}
        items["cfg"] = ocp.args.JsonSave({"data_version": version})
        with ocp.CheckpointManager(tmp_path / name) as manager:
            manager.save(1, args=ocp.args.Composite(**items))
        (tmp_path / name / "1/data").mkdir()
        for process, last in enumerate((8, index)):  # As Grain's handler writes them.
            file = tmp_path / name / f"1/data/process_{process}-of-2.json"
            file.write_text(json.dumps({"next_index": last}))
        return tmp_path / name

    a, b = save("a", 1, 9), save("b", 2, 17)
    changed = {"cfg/data_version": (1, 2), "data/process_1-of-2/next_index": (9, 17)}
    assert pt.diff(a, b).changed_strings == list(changed)
    assert pt.history(a, against=b).first_difference.metadata == changed
    pt.assert_same(a, save("c", 1, 9))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32"])
def test_one_value_inside_a_block_that_starts_and_ends_alike_is_a_change(dtype):
    a = (normal(64, 64) * 100).astype(dtype)
    b = a.copy()
    assert only(a, b).norm == pytest.approx(np.linalg.norm(a.astype("f8")))
    b[31, 7] += 64
    assert only(a, b).row_ranges == [(31, 32)]


def test_training_that_rounding_would_undo_is_not_called_rounding():
    ones = np.ones(512, "float32")
    assert only(ones, ones + 0.02 * normal(512)).kind is None
    pretrained = (1.5 + normal(512) / 10).astype("bfloat16").astype("float32")
    assert only(pretrained, pretrained + 1e-4 * normal(512, seed=1)).kind is None


def test_a_file_is_the_same_as_what_load_gives_though_that_has_no_strings(tmp_path):
    pt.save(tmp_path / "w.msgpack", {"w": normal(3), "activation": "gelu"})
    report = pt.diff(tmp_path / "w.msgpack", pt.load(tmp_path / "w.msgpack"))
    assert report.equal and 'activation  "gelu" -> none' in str(report)
    assert not pt.diff({"w": normal(3), "activation": "gelu"}, {"w": normal(3)}).equal


def test_the_fields_that_differ_between_two_configs_are_listed(tmp_path):
    for name, more in (("gelu", {}), ("relu", {"use_cache": True})):
        pt.save(tmp_path / name / "model.safetensors", {"w": normal(3)})
        config = {"model_type": "bert", "hidden_act": name, **more}
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    report = pt.diff(tmp_path / "gelu", tmp_path / "relu")
    assert report.equal and report.metadata == {"config.json/hidden_act": ("gelu", "relu")}


@pytest.mark.parametrize("layers", [0, 14])
def test_scalars_and_keys_that_changed_are_named_among_many_changes(layers):
    a = {f"b{i}": W for i in range(layers)} | {f"gate_{i}": 1.0 for i in range(14)}
    b = {name: nudged(x, 0.1) if x is W else 50.0 for name, x in a.items()}
    assert "Scalars and keys:\n ~ gate_{0..13}" in str(pt.diff(a, b))
    assert "rng" in str(pt.diff(a | {"rng": np.uint32([1, 7])}, b | {"rng": np.uint32([9, 2])}))


@pytest.mark.parametrize("atol", [-1, np.nan, "0.1", np.ones(2)])
def test_a_tolerance_is_one_number(atol):
    with pytest.raises(pt.UsageError, match="0 or more"):
        pt.diff(W, W, atol=atol)
