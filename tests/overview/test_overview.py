import dataclasses
import os
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from clu import parameter_overview as clu
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState

import paramtree as pt
from paramtree import parameter_overview
from paramtree._core.runtime.jax_versions import set_mesh
from tests.formats.support import CORPUS, case_path
from tests.support import blocks, filled, normal, watched


def corpus(case):
    return case_path(CORPUS / case)


def sizes(totals):
    return {key: total.size for key, total in totals.items()}


def test_the_table_folds_layers_and_pools_their_statistics():
    tree = {f"b{i}": np.full(2, 2.0 * i, "float32") for i in range(3)} | {"n": np.int8([0, 4])}
    assert str(pt.overview(tree, stats=True, fold=True)).splitlines() == [
        "Parameters: 4 leaves, 26 B",
        "name     shape     dtype    size  bytes  share  mean   std  min  max",
        "b{0..2}  3 x (2,)  float32     6   24 B  75.0%     2  1.63    0    4  33.3% zeros",
        "n        (2,)      int8        2    2 B  25.0%     2     2    0    4  50.0% zeros",
        "Total: 8 elements in 26 B",
        "By dtype   leaves  size  bytes  share",
        "  float32       3     6   24 B  75.0%",
        "  int8          1     2    2 B  25.0%",
    ]


def test_depth_rolls_up_and_a_filter_selects_without_reading():
    source = watched(filled(blocks(11)))
    groups = pt.overview(source, depth=1).to_dict()["groups"]
    assert [group["name"] for group in groups[9:]] == ["block_9", "block_10", "embed", "head"]
    assert groups[0]["size"] == 4 * 8 + 2 * 8 * 16
    assert pt.overview(source, only="head/.*").total == (2, 90, 360)
    assert not any(leaf.reads for leaf in source.values())
    with pytest.raises(ValueError, match="did you mean 'head/"):
        pt.overview(source, only="head")


def test_parameters_are_totalled_apart_from_other_state():
    params = {"w": nn.Partitioned(jnp.ones((3, 4)), ("x", None))}
    state = TrainState.create(apply_fn=abs, params=params, tx=optax.adam(1.0))
    for tree in (state, jax.eval_shape(lambda: state)):
        report = pt.overview({"state": tree, "key": jax.random.key(0)}, stats=True)
        assert sizes(report.by_collection) == {"params": 12, "opt_state": 25, "rngs": 1, "other": 1}
        assert report.leaves[0][:4] == ("key", (), "key<fry>", 1)
        assert report.leaves[0].stats is None


def test_nnx_variables_are_totalled_by_their_type():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    assert sizes(pt.overview(model).by_collection) == {"params": 6, "batch_stats": 6, "rngs": 2}


def test_lora_and_other_variable_types_are_told_from_plain_parameters():
    class Gate(nnx.Variable):
        pass

    model = nnx.LoRALinear(4, 6, lora_rank=2, rngs=nnx.Rngs(0))
    model.gate = Gate(jnp.ones(3))
    report = pt.overview(model)
    assert sizes(report.by_collection) == {"params": 30, "LoRAParam": 20, "Gate": 3}
    assert re.search("lora/lora_a .* LoRAParam", str(report))


def test_a_box_shows_the_sharding_that_it_asks_for():
    with set_mesh(jax.make_mesh((1,), ("model",))):
        variable = nnx.Param(nnx.with_partitioning(jnp.ones, ("model", None))((2, 4)))
    tree = {"linen": nn.Partitioned(np.ones((2, 4)), (None, "model")), "nnx": variable, "w": 1.0}
    report = pt.overview(tree)
    assert [x.sharding for x in report.leaves] == ["P(None, 'model')", "P('model', None)", None]
    assert "P(None, 'model')" in str(report) and "per device" not in str(report)


def test_an_orbax_checkpoint_shows_the_sharding_that_it_was_saved_with(tmp_path):
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    specs = {"both": jax.P(("x", "y")), "last": jax.P(None, "y"), "none": jax.P()}
    tree = {n: jax.device_put(normal(8, 8), jax.NamedSharding(mesh, x)) for n, x in specs.items()}
    tree["one"] = jnp.ones(2)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "c", {"params": tree})
    stored = pt.overview(f"{tmp_path}/c:params").leaves
    assert stored == pt.overview(tree).leaves
    assert [row.bytes_per_device for row in stored] == [64, 128, 256, None]
    (tmp_path / "c" / "_sharding").write_text("{")
    assert not any(row.sharding for row in pt.overview(tmp_path / "c").leaves)


def test_groups_have_statistics_in_which_a_tie_counts_once():
    w, b = normal(4, 4), normal(4, seed=1)
    result = pt.overview({"enc": {"w": w, "tied": w, "b": b}}, stats=True, depth=1).to_dict()
    values, (group,) = np.concatenate([w.ravel(), b]), result["groups"]
    assert (group["std"], group["norm"]) == pytest.approx((values.std(), np.linalg.norm(values)))
    assert result["leaves"][0]["norm"] == pytest.approx(np.linalg.norm(b))


def test_nan_leads_and_blank_statistics_are_explained():
    tree = {"a": normal(3), "z": np.float32([1, np.nan])}
    assert str(pt.overview(tree, stats=True)).splitlines()[1:3] == ["NaN or Inf in 1 leaf:", " ~ z"]
    texts = []
    jax.jit(lambda x: texts.extend(str(pt.overview(x, stats=s)) for s in (True, False)))(tree)
    assert "2 abstract leaves: under jit" in texts[0] and "abstract" not in texts[1]


@pytest.mark.parametrize(("remote", "count"), [(False, 300), (True, 5)])
def test_a_listing_reads_scalars_but_of_many_only_the_counters(remote, count):
    source = watched({"step": 123_456, "scales": [0.5] * count, "w": normal(2)})
    for leaf in source.values():
        leaf.remote = remote
    assert re.search("step .* = 123456", str(pt.overview(source)))
    assert [name for name, leaf in source.items() if leaf.reads] == ["step"]
    for options in ({"stats": True}, {"only": "scales/0"}):
        assert pt.overview(source, **options).to_dict()["leaves"][0]["value"] == 0.5


def test_a_scalar_that_cannot_be_read_does_not_stop_a_listing():
    step = jnp.int32(7)
    step.delete()
    assert pt.overview({"step": step}).leaves[0].value is None


def test_one_array_under_two_names_counts_once():
    w, abstract, scalar = jnp.ones(5), jax.ShapeDtypeStruct((5,), "float32"), jnp.ones(())
    assert pt.count_params({"a": w, "b": w}) == 5
    assert "tied to a" in str(pt.overview({"a": w, "b": w}))
    assert pt.count_params([w, w + 0, abstract, abstract, scalar, scalar, 1, 1]) == 24
    assert any(row.alias_of for row in pt.overview(corpus("torch-state-dict")).leaves)


def test_a_mask_counts_the_parameters_in_use():
    params = {"w": np.ones((3, 4)), "b": np.ones(4), "c": np.ones(2)}
    assert pt.count_params(params, mask={"w": np.array([1, 0, 0, 1]), "b": False}) == 6 + 2
    assert pt.count_params({"a": params["b"], "b": params["b"]}, mask={"b": np.eye(1, 4)[0]}) == 1
    for mask, words in (({"x": True}, "has no 'x'"), ({"w": np.ones(3)}, "broadcast")):
        with pytest.raises(pt.ParamtreeError, match=words):
            pt.count_params(params, mask=mask)


def test_the_origin_shows_the_step_and_what_else_is_there():
    report = pt.overview(corpus("orbax-manager-default"))
    assert report.origin.step == max(report.origin.step, *report.origin.other_steps)
    assert f"(orbax, step {report.origin.step}" in str(report) and "Other steps: " in str(report)
    strings = pt.overview(corpus("orbax-scalars-strings-empty"))
    assert strings.strings and all(text in str(strings) for text in strings.strings.values())


def test_load_keeps_a_tree_formats_keys_and_splits_a_flat_ones(tmp_path):
    tree = {"mlp/~/linear_0": {"w": normal(2)}}
    for name in ("a.npz", "a.msgpack", "a"):
        pt.save(tmp_path / name, tree)
    assert list(pt.load(tmp_path / "a.npz")["mlp"]["~"]) == ["linear_0"]
    assert list(pt.load(tmp_path / "a.msgpack")) == list(pt.load(tmp_path / "a")) == list(tree)


TREES = [
    FrozenDict(filled(blocks(11))),
    {"w": jnp.arange(2000.0), "step": np.int32(3), "nan": np.float32([np.nan])},
    {},
]


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("include_stats", [True, False, "sharding", "global"])
@pytest.mark.parametrize("max_lines", [None, 3, 9])
def test_the_stand_in_prints_what_clu_prints(tree, include_stats, max_lines):
    options = {"include_stats": include_stats, "max_lines": max_lines}
    assert parameter_overview.get_parameter_overview(tree, **options) == clu.get_parameter_overview(
        tree, **options
    )
    assert parameter_overview.count_parameters(tree) == clu.count_parameters(tree)
    assert list(parameter_overview.flatten_dict(tree, prefix="p", delimiter=".")) == list(
        clu.flatten_dict(tree, prefix="p", delimiter=".")
    )


def test_the_stand_in_draws_tables_as_clu_does():
    row = dataclasses.make_dataclass("Row", ["name", "big_count", "ok"])
    rows = [row("a", 12345, True), row("bb", 0.12345, None)]
    for given, options in (
        (rows, {}),
        ([], {}),
        (rows, {"column_names": ["ok"], "value_formatter": repr}),
    ):
        assert parameter_overview.make_table(given, **options) == clu.make_table(given, **options)


def test_the_stand_in_is_right_in_half_precision(caplog):
    values = (0.135 * normal(1000, 500)).astype(jnp.bfloat16)
    parameter_overview.log_parameter_overview({"w": values}, msg="Mine")
    assert "Mine\n+--" in caplog.text and "| 0.135 |" in caplog.text


def test_an_abstract_mesh_gives_each_devices_bytes_and_names_what_it_does_not_divide():
    mesh = jax.sharding.AbstractMesh((8, 2), ("fsdp", "tp"))

    def abstract(shape, *spec):
        return jax.ShapeDtypeStruct(shape, "f4", sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    params = {"wte": abstract((1001, 64), "fsdp", "tp"), "up": abstract((64, 32), ("fsdp", "tp"))}
    report = pt.overview({"params": params, "opt_state": {"mu": abstract((64, 32))}})
    assert [row.bytes_per_device for row in report.leaves] == [8192, 512, 126 * 32 * 4]
    assert report.to_dict()["bytes_per_device"] == 8192 + 512 + 126 * 32 * 4
    assert "24.8 kB per device on 16 devices" in str(report)
    assert " ~ params/wte  P('fsdp', 'tp') cuts axis 0 of (1001, 64) in 8: pad it to 1008" in str(
        report
    )
    assert [row.name for row in report.leaves if row.misfit] == ["params/wte"]


def test_the_mesh_that_is_set_cuts_abstract_boxes():
    init = nn.with_partitioning(nn.initializers.zeros, ("fsdp", None))
    shapes = jax.eval_shape(nn.Dense(4, kernel_init=init).init, jax.random.key(0), np.ones((1, 16)))
    with set_mesh(jax.make_mesh((4,), ("fsdp",))):
        assert pt.overview(shapes).bytes_per_device == 4 * 4 + 4 * 4 * 4
    with set_mesh(jax.make_mesh((4,), ("data",))):
        assert "per device" not in str(pt.overview(shapes))


def test_logical_axes_follow_the_rules_that_are_set():
    init = nn.with_logical_partitioning(nn.initializers.zeros, ("embed", "mlp"))
    shapes = jax.eval_shape(nn.Dense(4, kernel_init=init).init, jax.random.key(0), np.ones((1, 16)))
    with set_mesh(jax.make_mesh((4,), ("fsdp",))), nn.logical_axis_rules([("embed", "fsdp")]):
        assert pt.overview(shapes).bytes_per_device == 4 * 4 + 4 * 4 * 4


def test_a_scalar_that_cannot_be_read_is_named(tmp_path):
    path = tmp_path / "w.safetensors"
    pt.save(path, {"step": np.int64(7)})
    with pt.open_checkpoint(path) as checkpoint:
        os.truncate(path, path.stat().st_size - 4)
        assert "Could not read 'step'" in str(pt.overview(checkpoint))


def test_moments_and_averages_in_the_boxes_of_parameters_are_no_parameters():
    params = nnx.state(nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
    state = {"params": params, "opt_state": optax.adam(1e-3).init(params)}
    state["ema"] = jax.tree.map(lambda x: x + 1, params)
    sizes = {key: total.size for key, total in pt.overview(state).by_collection.items()}
    assert sizes == {"params": 10, "opt_state": 21, "ema": 10}


def test_a_masked_quantized_weight_still_counts_at_its_true_size():
    params = {"w_blocks": np.zeros((4, 2, 16), "uint8"), "w_scales": np.ones((4, 2), "uint8")}
    assert pt.count_params(params) == 256
    assert pt.count_params(params, mask=dict.fromkeys(params, True)) == 256
    assert pt.count_params(params, mask={"w_blocks": np.eye(4, 1)[..., None]}) == 64
