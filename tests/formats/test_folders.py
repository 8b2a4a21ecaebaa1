import gzip
import json
import pickle
import shutil

import jax.numpy as jnp
import msgpack
import numpy as np
import pytest
import tensorstore as ts
from flax.serialization import msgpack_serialize
from safetensors.numpy import save_file

import paramtree as pt
from paramtree._core.errors import FormatError, MissingPathError, UnknownNameError, UsageError
from paramtree._formats.open_path import list_steps, open_path
from tests.formats.support import CORPUS, bits, copy_case, problems, read_bits

W = np.arange(6, dtype=np.float32).reshape(2, 3)


def put(folder, *names):
    """Files whose one leaf tells which of them was opened."""
    for position, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save_file({"which": np.array([position])}, folder / name)


def which(path):
    return open_path(path)["which"].read().item()


def write_zarr(folder, values=W):
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(folder)}}
    ts.open(spec, create=True, dtype=values.dtype, shape=values.shape).result().write(
        values
    ).result()


@pytest.mark.parametrize("inner", ["fc.weight.absmax", "fc.weight/absmax"])
def test_a_colon_selects_a_leaf_even_if_other_names_start_with_it(tmp_path, inner):
    np.savez(tmp_path / "w.npz", **{"fc.weight": np.ones(2), inner: np.zeros(1)})
    with open_path(f"{tmp_path}/w.npz:fc.weight") as checkpoint:
        assert {name: x.read().tolist() for name, x in checkpoint.items()} == {"fc.weight": [1, 1]}


def test_a_colon_selects_a_subtree_unless_the_path_exists_as_written(tmp_path):
    np.savez(tmp_path / "a:b.npz", **{"p/x:0/w": W, "q": W})
    assert list(open_path(tmp_path / "a:b.npz")) == ["p/x:0/w", "q"]
    assert list(open_path(f"{tmp_path}/a:b.npz:p/x:0")) == ["w"]
    with pytest.raises(UnknownNameError, match="has no 'r'"):
        open_path(f"{tmp_path}/a:b.npz:r")


def test_paths_may_be_relative_under_home_or_file_urls(tmp_path, monkeypatch):
    shutil.copytree(CORPUS / "orbax-standard/ckpt", tmp_path / "a b%41")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "a b%41")
    expected = read_bits(CORPUS / "orbax-standard/ckpt")
    for path in (".", "../a b%41/", "~/a b%41", (tmp_path / "a b%41").as_uri()):
        assert read_bits(path) == expected


def test_a_missing_path_suggests_its_neighbour(tmp_path):
    put(tmp_path, "model.safetensors")
    with pytest.raises(MissingPathError, match=r"modle\.safetensors: no such.*/model\.safet"):
        open_path(f"{tmp_path}/modle.safetensors:params")
    for path in ("", tmp_path / "no/such/folder", "a\0b"):
        with pytest.raises(FileNotFoundError):
            open_path(path)
    with pytest.raises(UsageError, match="does not read ftp://"):
        open_path("ftp://127.0.0.1/w.npz")


def test_in_a_models_folder_safetensors_wins_then_msgpack_then_pytorch(tmp_path):
    names = ["model.safetensors", "flax_model.msgpack", "pytorch_model.bin"]
    put(tmp_path, *names, "training_args.bin", "model.fp16.safetensors", "checkpoint-5/model.npz")
    assert open_path(tmp_path).origin.item == names[0]
    assert names[1] in open_path(tmp_path).origin.other_items
    for position, name in enumerate(names):
        assert which(tmp_path) == position
        (tmp_path / name).unlink()


@pytest.mark.parametrize(
    "names",
    [
        ("a.safetensors", "b.npz"),
        ("resnet18.pt", "resnet50.pt"),
        ("consolidated.00.pth", "consolidated.01.pth"),
        ("rank_0.pt", "rank_1.pt"),
        ("seed_0/model.npz", "seed_1/model.npz"),
        ("ema_step_1.pt", "net_step_2.pt"),
    ],
)
def test_one_of_several_unrelated_checkpoints_is_never_picked(tmp_path, names):
    put(tmp_path, *names)
    with pytest.raises(FormatError, match=names[0].partition("/")[0]):
        open_path(tmp_path)


@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoint-{}/model.safetensors",
        "step_{}.safetensors",
        "checkpoint_{}",
        "{:06}/weights.npz",
        "global_step{}/model.pt",
        "epoch={0}-step={0}.ckpt",
    ],
)
def test_numbered_checkpoints_are_a_run(tmp_path, pattern):
    put(tmp_path, *(pattern.format(step) for step in (9, 10, 100)), "logs2/optimizer.pt")
    origin = open_path(tmp_path).origin
    assert (which(tmp_path), origin.step, origin.other_steps) == (2, 100, (9, 10))
    assert [(step, which(path)) for step, path in list_steps(tmp_path)] == [
        (9, 0),
        (10, 1),
        (100, 2),
    ]


def test_the_steps_of_a_run_keep_its_subtree():
    steps = list_steps(f"{CORPUS}/orbax-manager-default/run:params/Dense_0")
    assert [step for step, _ in steps] == [2, 9, 10]
    assert sorted(open_path(steps[0][1])) == ["bias", "kernel"]


@pytest.mark.parametrize("path", ["orbax-standard/ckpt", "npz-bigvision/model.npz"])
def test_what_is_not_a_run_has_no_steps(path):
    with pytest.raises(FormatError, match="no numbered checkpoints"):
        list_steps(CORPUS / path)


@pytest.mark.parametrize("name", ["tmp-checkpoint-2/model.safetensors", "checkpoint_tmp"])
def test_an_interrupted_save_of_transformers_or_flax_is_a_warning(tmp_path, name):
    put(tmp_path, "checkpoint-1/model.safetensors", name)
    (finding,) = problems(tmp_path)[1]
    assert which(tmp_path) == 0 and finding.startswith("warning") and "unfinished" in finding


def test_a_lost_shard_is_named_and_costs_only_its_leaves(tmp_path):
    model = copy_case("safetensors-hf-sharded", tmp_path) / "model"
    index = json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]
    (model / (lost := "model-00002-of-00003.safetensors")).unlink()
    with pytest.raises(FormatError, match=f"{lost}: this shard is missing") as raised:
        open_path(model)
    assert not isinstance(raised.value, FileNotFoundError)
    read, (finding,) = problems(model)
    assert set(read) == {name for name in index if index[name] != lost} and lost in finding


def test_shards_open_by_their_index_or_without_one(tmp_path):
    model = copy_case("safetensors-hf-sharded", tmp_path) / "model"
    expected = read_bits(index := model / "model.safetensors.index.json")
    index.unlink()
    assert read_bits(model) == expected and len(expected) == 11


def test_flax_shards_are_joined_and_a_shard_must_hold_what_the_index_says(tmp_path):
    files = {f"{key}/w": f"flax_model-0000{n}-of-00002.msgpack" for n, key in enumerate("ab", 1)}
    for name, file in files.items():
        (tmp_path / file).write_bytes(msgpack_serialize({name[0]: {"w": W}}))
    index = tmp_path / "flax_model.msgpack.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    assert read_bits(tmp_path) == {"a/w": bits(W), "b/w": bits(W)}
    index.write_text(json.dumps({"weight_map": {**files, "c/w": files["a/w"]}}))
    with pytest.raises(FormatError, match="this shard lacks 'c/w'"):
        open_path(tmp_path)


def test_more_shards_than_stay_open_are_all_read(tmp_path):
    for number in range(1, 201):
        save_file({f"w{number}": W + number}, tmp_path / f"model-{number:05}-of-00200.safetensors")
    assert read_bits(tmp_path) == {f"w{number}": bits(W + number) for number in range(1, 201)}


@pytest.mark.parametrize(
    "target", ["../outside.safetensors", "{}/outside.safetensors", 7, "i.json"]
)
def test_an_index_names_only_shards_in_its_own_folder(tmp_path, target):
    put(tmp_path, "outside.safetensors")
    (index := tmp_path / "model/i.json").parent.mkdir()
    target = target.format(tmp_path) if isinstance(target, str) else target
    index.write_text(json.dumps({"weight_map": {"which": target}}))
    with pytest.raises(FormatError, match=r"outside the checkpoint's folder|should be a shard"):
        open_path(index)


def test_big_vision_follows_its_pointer_even_to_a_temporary_name(tmp_path):
    for suffix in ("000000100", "000000200-tmp", "000000300"):
        write_zarr(tmp_path / f"checkpoint.bv-{suffix}/params~w")
    (tmp_path / "checkpoint.bv-LAST").write_text("000000200-tmp")
    for path in (tmp_path, tmp_path / "checkpoint.bv"):
        origin = open_path(path).origin
        assert (origin.format, origin.step, origin.other_steps) == ("big_vision", 200, (100,))
    assert [finding[:7] for finding in problems(tmp_path)[1]] == ["warning"]
    with pytest.raises(FormatError, match="unfinished"):
        open_path(tmp_path / "checkpoint.bv-000000300")
    assert read_bits(f"{tmp_path}/checkpoint.bv:params") == {"w": bits(W)}
    assert [(step, list(open_path(path))) for step, path in list_steps(tmp_path)] == [
        (100, ["params/w"]),
        (200, ["params/w"]),
    ]


def test_big_visions_npz_without_a_step_is_its_latest(tmp_path):
    put(tmp_path, "checkpoint.npz-000000100", "checkpoint.npz")
    assert which(tmp_path) == 1


def test_t5x_keeps_tensorstore_specs_in_its_tree(tmp_path):
    write_zarr(tmp_path / "checkpoint_5/target.w")
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": "target.w"}, "metadata": {}}
    (tmp_path / "checkpoint_5/checkpoint").write_bytes(msgpack.packb({"target": {"w": spec}}))
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "checkpoint_5"')
    assert read_bits(tmp_path) == {"target/w": bits(W)}


def test_t5xs_target_counts_as_parameters_and_its_data_position_is_no_model(tmp_path):
    step, slots = tmp_path / "checkpoint_5", {"param_states": {"w": {"v": W[0]}}, "step": 5}
    write_zarr(step / "target.w")
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": "target.w"}, "metadata": {}}
    tree = {"version": 3, "optimizer": {"target": {"w": spec}, "state": slots}}
    (step / "checkpoint").write_bytes(msgpack_serialize(tree))
    for end in ("index", "data-00000-of-00001"):
        (step / f"train_ds-000-of-001.{end}").write_bytes(b"TensorFlow's")
    collections = pt.overview(tmp_path).to_dict()["by_collection"]
    assert (collections["params"]["size"], collections["opt_state"]["size"]) == (6, 4)


def test_flaxs_own_saver_keeps_sharded_arrays_beside_its_file(tmp_path):
    from flax.training.checkpoints import MP_ARRAY_PH, MP_ARRAY_POSTFIX

    write_zarr(tmp_path / f"checkpoint_5{MP_ARRAY_POSTFIX}/params/w")
    tree = {"params": {"w": f"{MP_ARRAY_PH}params/w"}}
    (tmp_path / "checkpoint_5").write_bytes(msgpack_serialize(tree))
    assert read_bits(tmp_path) == {"params/w": bits(W)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_old_t5x_keeps_an_arrays_path_beside_its_kvstore(tmp_path, dtype):
    values = W.astype(jnp.dtype(dtype))
    write_zarr(tmp_path / "checkpoint_5/target.w", values.view("u2") if dtype != "float32" else W)
    spec = {"driver": "zarr", "kvstore": {"driver": "gfile"}, "path": "target.w", "metadata": {}}
    (tmp_path / "checkpoint_5/checkpoint").write_bytes(msgpack_serialize({"target": {"w": spec}}))
    assert read_bits(tmp_path) == {"target/w": bits(values)}


@pytest.mark.parametrize(
    "written",
    [
        ["config.json"],
        ["README.md", ".tmpA1b2"],
        ["config.json", "model-00001-of-00002.safetensors"],
        ["__0_0.distcp"],
    ],
)
def test_a_step_without_all_its_weights_yet_is_unfinished(tmp_path, written):
    put(tmp_path, "checkpoint-5/model.safetensors", *(f"checkpoint-10/{name}" for name in written))
    origin = open_path(tmp_path).origin
    assert (origin.step, origin.metadata) == (5, {"unfinished": ["checkpoint-10"]})
    assert [step for step, _ in list_steps(tmp_path)] == [5]


def test_a_step_with_all_its_weights_is_the_last_whoever_wrote_it(tmp_path):
    put(tmp_path, "checkpoint-5/model.safetensors", "checkpoint-10/model.safetensors")
    for mark in ("trainer_state.json", "commit_success.txt"):
        (tmp_path / "checkpoint-5" / mark).write_text("{}")
        assert open_path(tmp_path).origin.step == 10
        assert [step for step, _ in list_steps(tmp_path)] == [5, 10]
    (tmp_path / "checkpoint-5/commit_success.txt").unlink()
    (tmp_path / "checkpoint-10/trainer_state.json").write_text("{}")
    (tmp_path / "checkpoint-10/model.safetensors").unlink()
    with pytest.raises(FormatError, match="checkpoint-10: the directory holds no checkpoint"):
        open_path(tmp_path)


@pytest.mark.parametrize("orbax", [False, True])
def test_flax_takes_any_prefix_but_seeds_are_not_steps(tmp_path, monkeypatch, orbax):
    import flax
    from flax.training.checkpoints import save_checkpoint

    monkeypatch.setitem(flax.config._values, "flax_use_orbax_checkpointing", orbax)
    for prefix in ("vae_", "seed_"):
        for step in (9, 10):
            save_checkpoint(tmp_path / prefix, {"w": W + step}, step, prefix=prefix, keep=2)
    assert (tmp_path / "vae_/vae_9").is_dir() == orbax
    assert read_bits(tmp_path / "vae_") == {"w": bits(W + 10)}
    assert [step for step, _ in list_steps(tmp_path / "vae_")] == [9, 10]
    with pytest.raises(FormatError, match="'seed_9', 'seed_10'"):
        open_path(tmp_path / "seed_")


def test_a_pipeline_is_not_the_lora_that_lies_in_it(tmp_path):
    models = [f"{name}/diffusion_pytorch_model.safetensors" for name in ("unet", "vae")]
    put(tmp_path, "pytorch_lora_weights.safetensors", *models)
    with pytest.raises(FormatError, match="weights in 'unet', 'vae'"):
        open_path(tmp_path)
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(FormatError, match="pipeline, with weights in 'unet/', 'vae/', 'pytorch_lo"):
        open_path(tmp_path)


def test_the_configuration_may_name_the_file_of_weights(tmp_path):
    put(tmp_path, "model.safetensors", "tuned.safetensors")
    (tmp_path / "config.json").write_text('{"transformers_weights": "tuned.safetensors"}')
    assert which(tmp_path) == 1 and open_path(tmp_path).origin.other_items == ("model.safetensors",)
    (tmp_path / "tuned.safetensors").unlink()
    with pytest.raises(FormatError, match=r"'tuned\.safetensors', which is missing"):
        open_path(tmp_path)


@pytest.mark.parametrize(
    ("read", "other"),
    [
        ("model.safetensors", "adapter_model.safetensors"),
        ("model.safetensors", "model_1.safetensors"),
        ("model.safetensors", "model.ema.safetensors"),
        ("model.safetensors", "mm_projector.bin"),
        ("model.safetensors", "2_Dense/model.safetensors"),
        ("adapter_model.safetensors", "non_lora_trainables.bin"),
        ("model.safetensors", "adapters/math/adapter_model.safetensors"),
        ("model.safetensors", "head.params"),
        ("model.safetensors", "custom_checkpoint_0.pkl"),
        ("model.pt", "state.pt"),
        ("step_7.pt", "step_9.tar"),
        ("model.pt", "step_7.pt"),
        ("step_7.pt", "last.pt"),
        ("step_7.pt", "ema/model.safetensors"),
        ("7/model.safetensors", "resumed/9/model.safetensors"),
        ("model.safetensors", "head/params.pkl"),
        ("step_7.pt", "step_9_best.pt"),
        ("model_7.pt", "ema_7.pt"),
        ("checkpoint-7/model.safetensors", "checkpoint-final/model.safetensors"),
    ],
)
def test_weights_beside_the_ones_that_would_be_read_are_not_passed_over(tmp_path, read, other):
    put(tmp_path, read, other)
    with pytest.raises(FormatError, match=f"holds weights in '{other.partition('/')[0]}'"):
        open_path(tmp_path)
    assert not pt.check(tmp_path).ok
    assert (which(f"{tmp_path}::part"), which(tmp_path / other)) == (0, 1)


@pytest.mark.parametrize(
    "names",
    [
        "model.safetensors consolidated.safetensors original/consolidated.00.pth onnx/model.onnx",
        "model.safetensors tf_model.h5 rust_model.ot 64.tflite q4.gguf model.bf16.safetensors",
        "model.safetensors optimizer.bin random_states_0.pkl samples/0.npy checkpoint-5/model.pt",
        "pytorch_model.bin model.ckpt.data-00000-of-00001",
        "net.safetensors net.pth net.onnx",
        "step_9.pt step_7.pt.gz step_5.zip",
        "step_9.pt step_7.pt best.pt export/model.safetensors",
    ],
)
def test_copies_and_a_trainers_state_do_not_keep_a_folder_from_opening(tmp_path, names):
    put(tmp_path, *names.split())
    assert which(tmp_path) == 0


def test_settings_and_a_link_to_the_last_step_are_not_other_weights(tmp_path):
    put(tmp_path, "5/model.safetensors", "7/model.safetensors")
    (tmp_path / "latest").symlink_to("7")
    (tmp_path / "7/args.pkl").write_bytes(pickle.dumps({"lr": 0.1, "sizes": [2, 3]}))
    (tmp_path / "7/notes").write_text("Trained for a day.")
    assert which(tmp_path) == 1


@pytest.mark.parametrize(
    ("read", "packed"), [("step_7.npz", "step_9.npz.gz"), ("model.npz", "ema.npz.gz")]
)
def test_weights_that_are_packed_away_are_not_passed_over(tmp_path, read, packed):
    put(tmp_path, read)
    (tmp_path / "data_2024.gz").write_bytes(gzip.compress(b"samples"))
    assert which(tmp_path) == 0
    (tmp_path / packed).write_bytes(gzip.compress((tmp_path / read).read_bytes()))
    with pytest.raises(FormatError, match=f"holds weights in '{packed}'"):
        open_path(tmp_path)


def test_files_of_one_name_with_different_leaves_are_not_copies(tmp_path):
    put(tmp_path, "net.safetensors")
    np.savez(tmp_path / "net.npz", head=W)
    with pytest.raises(FormatError, match=r"weights in 'net\.npz'"):
        open_path(tmp_path)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (("epoch_1_step_90.pt", "epoch_2_step_10.pt"), "different orders"),
        (("model_0.pt", "model_1.pt"), "a part from each process"),
    ],
)
def test_numbers_that_may_not_order_the_steps_choose_none(tmp_path, names, cause):
    put(tmp_path, *names)
    with pytest.raises(FormatError, match=cause):
        open_path(tmp_path)


def test_a_later_step_in_an_unknown_format_is_not_passed_over(tmp_path):
    put(tmp_path, "step_5.safetensors")
    (tmp_path / "step_1.dat").write_bytes(bytes(range(1, 32)))
    assert which(tmp_path) == 0
    (tmp_path / "step_1.dat").rename(tmp_path / "step_9.dat")
    with pytest.raises(FormatError, match=r"besides step 5.*step_9\.dat"):
        open_path(tmp_path)
