"""A sharded checkpoint opens whole, and one of its parts never passes for the whole."""

import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file

import paramtree as pt
from tests.formats.support import bits, read_bits

W = np.arange(64, dtype=np.float32).reshape(2, 32)


def write_shards(folder, files, index=None):
    """Writes one leaf to each file, and returns what reading them all should give."""
    owners = {f"w{number}": file for number, file in enumerate(files)}
    for number, file in enumerate(files):
        (folder / file).parent.mkdir(exist_ok=True)
        save_file({f"w{number}": W + number}, folder / file)
    if index:
        (folder / index).write_text(json.dumps({"weight_map": owners}))
    return {name: bits(W + number) for number, name in enumerate(owners)}


def assert_is_a_part(path, names, sign):
    with pytest.raises(pt.FormatError, match=f"only part of a checkpoint.*{sign}.*::part"):
        pt.open_checkpoint(path)
    (finding,) = pt.check(path).findings
    assert finding.severity == "error" and "only part" in finding.message
    with pt.open_checkpoint(f"{path}::part") as part:
        assert list(part) == names and sign in part.origin.metadata["part"]


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(
    ("shard", "index"),
    [
        ("x-{:05}-of-00011.fp16.safetensors", "x.safetensors.fp16.index.json"),
        ("model.fp16-{:05}-of-00011.safetensors", "model.safetensors.index.fp16.json"),
        ("model-{:05}-of-000011.safetensors", "model.safetensors.index.json"),
        ("model-{}-of-11.safetensors", "model.safetensors.index.json"),
        ("model.safetensors-{:05}-of-00011.safetensors", "model.safetensors.index.json"),
        ("pytorch_model_{:05}-of-00011.bin", "pytorch_model.bin.index.json"),
        ("w_{:03}_of_011.safetensors", "w.safetensors.index.json"),
    ],
)
def test_shards_open_whole_however_they_are_numbered(tmp_path, shard, index, indexed):
    files = [shard.format(number) for number in range(1, 12)]
    expected = write_shards(tmp_path, files, index if indexed else None)
    assert read_bits(tmp_path) == expected
    assert pt.open_checkpoint(tmp_path).origin.other_items == ()
    assert_is_a_part(tmp_path / files[1], ["w1"], "shard 2 of 11")
    (tmp_path / files[0]).unlink()
    with pytest.raises(pt.FormatError, match=f"{files[0]}: this shard is missing"):
        pt.open_checkpoint(tmp_path)


@pytest.mark.parametrize("total", [1, 2])
def test_shards_may_count_from_zero(tmp_path, total):
    files = [f"model-0000{number}-of-0000{total}.safetensors" for number in (0, 1)]
    expected = write_shards(tmp_path, files)
    assert read_bits(tmp_path) == expected
    assert_is_a_part(tmp_path / files[0], ["w0"], "shard 0")


def test_of_two_sets_of_shards_only_an_index_can_choose(tmp_path):
    old, new = ([f"model-{n}-of-{of}.safetensors" for n in range(1, of + 1)] for of in (2, 3))
    write_shards(tmp_path, old), write_shards(tmp_path, new)
    with pytest.raises(pt.FormatError, match="several checkpoints"):
        pt.open_checkpoint(tmp_path)
    expected = write_shards(tmp_path, new, "model.safetensors.index.json")
    assert read_bits(tmp_path) == expected
    assert pt.open_checkpoint(tmp_path).origin.other_items == (old[0],)


@pytest.mark.parametrize("name", ["head.safetensors", "model.safetensors"])
def test_a_shard_with_no_number_is_known_by_the_index_beside_it(tmp_path, name):
    write_shards(tmp_path, ["body.safetensors", name], "model.safetensors.index.json")
    assert_is_a_part(tmp_path / name, ["w1"], "among 2 shards")


def test_a_lone_file_that_records_the_number_of_processes_is_a_part(tmp_path):
    path = tmp_path / "mp_rank_00_model_states.pt"
    path.write_bytes(pickle.dumps({"w": W, "mp_world_size": 1}))
    assert pt.check(path).ok
    path.write_bytes(pickle.dumps({"w": W, "mp_world_size": 4}))
    assert_is_a_part(path, ["w", "mp_world_size"], "mp_world_size is 4")


@pytest.mark.parametrize("overlay", ["a.safetensors", "z.safetensors"])
def test_the_index_says_which_shard_owns_a_name(tmp_path, overlay):
    expected = write_shards(tmp_path, ["m.safetensors", overlay], "model.safetensors.index.json")
    save_file({"w0": W, "w1": -W}, tmp_path / "m.safetensors")
    assert read_bits(tmp_path) == expected
    report = pt.check(tmp_path)
    assert report.ok and "m.safetensors: its copy of 'w1' is ignored" in str(report)


def test_the_first_file_of_a_split_gguf_opens_every_part(tmp_path):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=1)
    for number, name in enumerate("abc"):
        writer.add_tensor(name, W + number)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    first, second, third = sorted(tmp_path.iterdir())
    expected = {name: bits(W + number) for number, name in enumerate("abc")}
    assert read_bits(first) == read_bits(tmp_path) == expected
    assert_is_a_part(second, ["b"], "shard 2 of 3")
    assert_is_a_part(third.rename(tmp_path / "renamed.gguf"), ["c"], "one of 3 files")
    assert_is_a_part(first, ["a"], "shard 1 of 3")


@pytest.mark.parametrize(
    "name",
    [
        "consolidated.0{}.pth",
        "mp_rank_0{}_model_states.pt",
        "mp_rank_0{}/model_optim_rng.pt",
        "layer_01-model_0{}-model_states.pt",
        "model_world_size_2_rank_{}.pt",
        "model{}-mp2.safetensors",
        "model-rank-{}-part-0.safetensors",
    ],
)
def test_one_processs_file_is_a_part_and_its_folder_does_not_open(tmp_path, name):
    write_shards(tmp_path, files := [name.format(rank) for rank in (0, 1)])
    assert_is_a_part(tmp_path / files[0], ["w0"], "other processes saved")
    with pytest.raises(pt.FormatError, match=r"a part from each process.*merge the parts"):
        pt.open_checkpoint(tmp_path)


def test_a_later_processs_file_is_a_part_even_alone(tmp_path):
    write_shards(tmp_path, ["consolidated.01.pth"])
    assert_is_a_part(tmp_path, ["w0"], "not the first")


@pytest.mark.parametrize(
    "files",
    [
        ["consolidated.00.pth"],
        ["model-00001-of-00001.safetensors"],
        ["lora_rank8.pt", "lora_rank16.pt"],
        ["fold-1-of-5.pt", "fold-2-of-5.pt"],
        ["part1/model.safetensors", "part2/model.safetensors"],
    ],
)
def test_a_whole_checkpoint_is_not_called_a_part(tmp_path, files):
    write_shards(tmp_path, files)
    assert list(pt.load(tmp_path / files[0])) == ["w0"]
    assert not pt.check(tmp_path / files[0]).findings


@pytest.mark.parametrize("file", ["model_world_size_8_rank_0.pt", "model0-mp8.safetensors"])
def test_a_lone_file_that_counts_the_processes_is_a_part(tmp_path, file):
    write_shards(tmp_path, [file])
    assert_is_a_part(tmp_path / file, ["w0"], "one of 8")


def test_an_index_that_leaves_out_a_numbered_shard_is_a_part(tmp_path):
    files = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    write_shards(tmp_path, files)
    write_shards(tmp_path, files[:2], "model.safetensors.index.json")
    assert_is_a_part(tmp_path, ["w0", "w1"], "2 of 3 shards")


def test_a_whole_file_beside_shards_of_its_name_is_not_chosen(tmp_path):
    files = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    write_shards(tmp_path, files, "model.safetensors.index.json")
    save_file({"old": W}, tmp_path / "model.safetensors")
    with pytest.raises(pt.FormatError, match=r"both model\.safetensors and shards"):
        pt.load(tmp_path)
    assert list(pt.load(tmp_path / "model.safetensors")) == ["old"]
    assert list(pt.load(tmp_path / "model.safetensors.index.json")) == ["w0", "w1"]


def test_a_part_can_be_cut_to_a_subtree_and_its_copy_is_whole(tmp_path):
    save_file({"a/w": W, "b/w": -W}, shard := tmp_path / "model-1-of-2.safetensors")
    assert read_bits(f"{shard}::part:b") == {"w": bits(-W)}
    pt.convert(f"{shard}::part", tmp_path / "copy.safetensors")
    assert not pt.open_checkpoint(tmp_path / "copy.safetensors").origin.metadata


@pytest.mark.parametrize(
    "name", ["model-0000{}.safetensors", "{}.bin", "checkpoint_{}.pt", "{}/model.safetensors"]
)
def test_numbered_files_with_different_leaves_are_not_steps(tmp_path, name):
    write_shards(tmp_path, [name.format(number) for number in (1, 2, 3)])
    for use in (pt.load, pt.history):
        with pytest.raises(pt.FormatError, match="shards and not steps"):
            use(tmp_path)


@pytest.mark.parametrize("name", ["model-0000{}.safetensors", "weights.0{}.bin", "params_{}.bin"])
def test_a_shard_with_no_total_is_known_by_the_leaves_beside_it(tmp_path, name):
    write_shards(tmp_path, files := [name.format(1), name.format(2)])
    assert_is_a_part(tmp_path / files[0], ["w0"], "hold other leaves")


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "model.weights.json"])
def test_an_index_that_puts_a_leaf_in_no_shard_is_damaged(name, tmp_path):
    (tmp_path / name).write_text('{"weight_map": {"w": []}}')
    with pytest.raises(pt.FormatError, match="names no shard for 'w'"):
        pt.open_checkpoint(tmp_path / name)
