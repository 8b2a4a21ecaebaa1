import json
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest

from paramtree._core.errors import FormatError
from paramtree._formats.open_path import list_steps, open_path
from tests.formats.support import CORPUS, bits, copy_case, problems, read_bits

W = np.arange(6, dtype=np.float32).reshape(2, 3)


def save(path, tree, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, tree)
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("orbax-manager-default/run", (10, (2, 9), "default", ())),
        ("orbax-manager-default/run/9", (9, (2, 10), "default", ())),
        ("orbax-manager-default/run/9/default", (9, (2, 10), "default", ())),
        ("orbax-manager-composite/run", (200, (100,), None, ("config", "metrics"))),
        (
            "orbax-manager-composite/run/checkpoint_00000100/ema",
            (100, (200,), "ema", ("config", "metrics", "params")),
        ),
        ("orbax-manager-unfinished/run", (2, (1,), "default", ())),
        ("orbax-v1-save/ckpt", (None, (), "state", ())),
        ("orbax-standard/ckpt", (None, (), None, ())),
    ],
)
def test_the_origin_has_the_step_and_the_item_and_their_neighbours(path, expected):
    origin = open_path(CORPUS / path).origin
    assert (origin.step, origin.other_steps, origin.item, origin.other_items) == expected


def test_json_items_and_custom_metadata_are_metadata(tmp_path):
    args = ocp.args.Composite(state=ocp.args.PyTreeSave({"w": W}), config=ocp.args.JsonSave([1]))
    options = ocp.CheckpointManagerOptions(step_prefix="vit")
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        manager.save(3, args=args, custom_metadata={"git": "abc"})
    origin = open_path(tmp_path).origin
    assert (origin.step, origin.metadata) == (3, {"git": "abc", "config": [1]})


def test_the_tree_keeps_lists_strings_and_empty_nodes():
    tree = open_path(CORPUS / "orbax-scalars-strings-empty/ckpt").tree()
    assert isinstance(tree["seq"], list) and len(tree["seq"]) == 12
    keys = ("name", "none", "empty_dict", "empty_list", "empty_tuple")
    assert [tree[key] for key in keys] == ["vit-b/16", None, {}, [], ()]


def test_typed_keys_name_their_generator():
    impls = {
        name: leaf.key_impl for name, leaf in open_path(CORPUS / "orbax-prng-keys/ckpt").items()
    }
    assert impls == {"key": "threefry2x32", "keys": "threefry2x32", "rbg": "rbg", "legacy": None}


@pytest.mark.parametrize("case", ["orbax-zarr2-plain", "orbax-zarr3-ocdbt"])
def test_the_grain_is_the_chunk(case):
    leaf = open_path(CORPUS / case / "ckpt")["chunked"]
    assert np.prod(leaf.grain) * leaf.itemsize <= 96 < leaf.nbytes


@pytest.mark.parametrize("key", ["a/b", "a/", "/a", "a//b", "..", ".", "", "a\nb", "a/../b"])
def test_any_key_that_orbax_restores_is_read(tmp_path, key):
    if not key:
        pytest.importorskip("orbax.checkpoint", "0.12")  # Older ones cannot save it.
    path = save(tmp_path / "ckpt", {"top": {key: W}, key: W + 1})
    assert np.array_equal(ocp.PyTreeCheckpointer().restore(path)[key], W + 1)
    assert read_bits(path) == {f"top/{key}": bits(W), key: bits(W + 1)}


@pytest.mark.parametrize("zarr3", [False, True])
def test_a_lost_chunk_is_an_error_and_never_zeros(tmp_path, zarr3):
    path = save(tmp_path / "ckpt", {"a": W, "b": W}, use_ocdbt=False, use_zarr3=zarr3)
    (path / ("a/c/0/0" if zarr3 else "a/0.0")).unlink()
    with pytest.raises(FormatError, match="a chunk or a data file of 'a' is missing"):
        read_bits(path)
    assert problems(path)[0] == ["b"]


@pytest.mark.parametrize("case", ["orbax-0.1-pytree/ckpt", "bigvision-tensorstore"])
def test_a_lost_chunk_of_an_old_checkpoint_is_an_error_too(tmp_path, case):
    path = shutil.copytree(CORPUS / case, tmp_path / "copy")
    next(path.rglob("zeros/0*")).unlink()
    with pytest.raises(FormatError, match="'zeros' is missing"):
        read_bits(path)


@pytest.mark.parametrize("how", ["lost", "cut"])
def test_harm_to_any_file_of_the_database_is_an_error_or_changes_nothing(tmp_path, how):
    big = np.random.default_rng(0).normal(size=5000)
    path, errors = save(tmp_path / "ckpt", {"big": big, "w": W}), 0
    for file in [file for file in path.rglob("*") if file.is_file()]:
        data = file.read_bytes()
        file.unlink() if how == "lost" else file.write_bytes(data[: len(data) // 2])
        try:
            assert read_bits(path) == {"big": bits(big), "w": bits(W)}
        except FormatError as error:
            errors += 1
            assert len(str(error)) < 400 + len(str(path)), error
        file.write_bytes(data)
    assert errors >= 4


def test_a_lost_array_is_a_finding_under_its_name(tmp_path):
    path = save(tmp_path / "ckpt", {"p": {"a": W, "b": W}}, use_ocdbt=False)
    shutil.rmtree(path / "p.a")
    with pytest.raises(FormatError, match=r"the array 'p\.a' is missing"):
        open_path(path)
    checkpoint = open_path(path, tolerant=True)
    assert list(checkpoint) == ["p/b"] and [x.name for x in checkpoint.audit()] == ["p/a"]


def test_arrays_without_their_tree_are_not_taken_for_big_visions(tmp_path):
    path = copy_case("orbax-0.1-pytree", tmp_path) / "ckpt"
    (path / "checkpoint").unlink()
    with pytest.raises(FormatError, match="Orbax's arrays, without"):
        open_path(path)


def test_a_lost_item_is_an_error(tmp_path):
    run = copy_case("orbax-manager-composite", tmp_path) / "run"
    shutil.rmtree(run / "checkpoint_00000200/ema")
    with pytest.raises(FormatError, match="saved with 'ema', which it now lacks"):
        open_path(run)


def test_keys_that_share_storage_are_an_error(tmp_path):
    path = save(tmp_path / "ckpt", {"a.b": W, "a": {"b": W + 1}})
    with pytest.raises(FormatError, match=r"'a/b', 'a\.b' share the storage"):
        open_path(path)
    assert "share the storage" in problems(path)[1][0]


def test_a_tree_cannot_point_outside_its_folder(tmp_path):
    path = save(tmp_path / "ckpt", {"w": W}, use_ocdbt=False)
    shutil.move(path / "w", tmp_path / "w")
    text = (path / "_METADATA").read_text()
    (path / "_METADATA").write_text(text.replace('"key": "w"', '"key": "../w"'))
    with pytest.raises(FormatError, match="outside the checkpoint's folder"):
        open_path(path)


def test_an_unfinished_step_is_a_warning_in_a_healthy_run_and_an_error_alone(tmp_path):
    run = copy_case("orbax-manager-unfinished", tmp_path) / "run"
    assert [step for step, _ in list_steps(run)] == [1, 2]
    assert [finding[:7] for finding in problems(run)[1]] == ["warning"]
    for step in "12":
        shutil.rmtree(run / step)
    step = run / "3.orbax-checkpoint-tmp"
    for path in (run, step, step / "default.orbax-checkpoint-tmp"):
        with pytest.raises(FormatError, match="this save is unfinished"):
            open_path(path)
        assert any(x.startswith("error") and "unfinished" in x for x in problems(path)[1])


def test_a_step_written_in_place_is_unfinished_until_it_is_committed(tmp_path):
    run = copy_case("orbax-manager-default", tmp_path) / "run"
    (run / "10/commit_success.txt").unlink()
    (run / "11").mkdir()
    assert open_path(run).origin.step == 10
    edit_json(run / "10/_CHECKPOINT_METADATA", commit_timestamp_nsecs=None)
    assert open_path(run).origin.step == 9
    with pytest.raises(FormatError, match="unfinished"):
        open_path(run / "10/default")
    (run / "10/_CHECKPOINT_METADATA").unlink()  # As before Orbax kept this record.
    assert [step for step, _ in list_steps(run)] == [2, 9]
    with pytest.raises(FormatError, match=r"'10' lacks the commit_success\.txt"):
        open_path(run)


def test_a_record_with_no_key_for_the_commit_is_finished(tmp_path):
    run = copy_case("orbax-manager-default", tmp_path) / "run"
    (run / "10/commit_success.txt").unlink()
    record = json.loads((file := run / "10/_CHECKPOINT_METADATA").read_text())
    del record["commit_timestamp_nsecs"]
    file.write_text(json.dumps(record))
    assert open_path(run).origin.step == 10 and not problems(run)[1]


def test_trees_saved_one_by_one_are_items_only_inside_a_step(tmp_path):
    for name in ("run/5/params", "run/5/ema", "zoo/small", "zoo/large"):
        save(tmp_path / name, {"w": W})
    assert (
        list(open_path(tmp_path / "run"))
        == list(open_path(tmp_path / "run/5"))
        == ["ema/w", "params/w"]
    )
    with pytest.raises(FormatError, match="weights in 'large', 'small'"):
        open_path(tmp_path / "zoo")


def test_a_value_of_a_custom_handler_is_named_and_not_called_lost(tmp_path):
    path = save(tmp_path / "ckpt", {"w": W, "when": "today"})
    (path / "_strings.json").unlink()
    with pytest.raises(FormatError, match="'when' is missing"):
        open_path(path)
    (path / "_METADATA").write_text((path / "_METADATA").read_text().replace('"string"', '"date"'))
    with pytest.raises(FormatError, match="'when' is date, which only its own"):
        open_path(path)
    assert open_path(f"{path}::part").strings["when"].startswith("<date, ")


def test_a_layout_that_only_the_installed_orbax_knows_is_read_through_it(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("orbax.checkpoint._src.metadata.tree._TREE_METADATA_KEY", "tree_v9")
        path = save(tmp_path / "ckpt", {"p": [W]})
        assert "tree_metadata" not in json.loads((path / "_METADATA").read_text())
        assert read_bits(path) == {"p/0": bits(W)}
    with pytest.raises(FormatError, match="pip install --upgrade orbax-checkpoint"):
        open_path(path)
