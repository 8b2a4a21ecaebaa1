"""PyTorch's distributed checkpoints, and each process's own files, as two processes write them."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import paramtree as pt
from tests.formats.support import bits, flip, problems, read_bits

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::paramtree.ParamtreeWarning")

W = np.arange(35, dtype=np.float32).reshape(5, 7)
STATE = {
    "model/rows.weight": W,
    "model/columns": (W + 1).astype(ml_dtypes.bfloat16),
    "model/one_row": W[:1] + 2,
    "model/replicated": W + 3,
    "model/sharded_tensor": W + 4,
    "model/empty": W[:0],
    "optimizer/step": np.int64(3),
    "optimizer/groups/0/lr": np.float64(0.5),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, worker = (
        tmp_path_factory.mktemp("ranks"),
        Path(__file__).parent / "distributed_worker.py",
    )
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, "-P", worker, folder, n], env=env) for n in "01"]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.fixture
def step(saved, tmp_path):
    return shutil.copytree(saved / "step-3", tmp_path / "step-3")


@pytest.mark.parametrize("path", ["..", ".", ".metadata", "__1_0.distcp"])
def test_any_path_of_it_opens_whole_tensors(step, path):
    assert read_bits(step / path) == {name: bits(array) for name, array in STATE.items()}
    assert pt.open_checkpoint(step / path).strings == {"optimizer/groups/0/name": "all"}
    report = pt.check(step / path)
    assert report.checksummed and not report.findings


def test_any_region_is_read_from_the_chunks_that_hold_it(step):
    checkpoint, rng = pt.open_checkpoint(step), np.random.default_rng(0)
    for _ in range(50):
        region = tuple(slice(*sorted(rng.integers(n + 1, size=2))) for n in W.shape)
        for name in ("model/rows.weight", "model/columns"):
            assert bits(checkpoint[name].read(region)) == bits(STATE[name][region])


def test_it_is_read_without_torch(step):
    code = "import sys, paramtree; paramtree.load(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, step], check=True)


def test_a_flipped_bit_is_found_only_when_its_tensor_is_read(step):
    flip(step / "__1_0.distcp", W[3:].tobytes())
    checkpoint = pt.open_checkpoint(step)
    assert bits(checkpoint["model/rows.weight"].read(slice(3))) == bits(W[:3])
    with pytest.raises(pt.FormatError, match="CRC-32"):
        checkpoint["model/rows.weight"].read()


@pytest.mark.parametrize(
    ("damage", "message"),
    [(Path.unlink, "shard is missing, and with it"), (lambda x: os.truncate(x, 99), "truncated")],
)
def test_a_lost_file_costs_only_its_tensors(step, damage, message):
    damage(step / "__1_0.distcp")
    with pytest.raises(pt.FormatError, match=message):
        pt.open_checkpoint(step)
    read, found = problems(step)
    assert "model/one_row" in read and "model/rows.weight" not in read and message in found[0]


def test_data_without_its_metadata_is_refused(step):
    (step / ".metadata").unlink()
    for path in (step, step / "__0_0.distcp"):
        with pytest.raises(pt.FormatError, match=r"hidden file \.metadata"):
            pt.open_checkpoint(path)


@pytest.mark.parametrize("rows", [(3, 1), (4, 2), (4, 1)])
def test_chunks_must_cover_their_tensor_exactly(step, rows):
    metadata = pickle.loads((step / ".metadata").read_bytes())
    chunks = metadata.state_dict_metadata["model.rows.weight"].chunks
    for chunk, count in zip(chunks, rows, strict=True):
        chunk.sizes = torch.Size([count, 7])
    (step / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(pt.FormatError, match="overlap, or leave some of it out"):
        pt.open_checkpoint(step)


def test_every_damaged_byte_of_the_metadata_gives_a_result_or_a_format_error(step):
    sound, rng = (step / ".metadata").read_bytes(), np.random.default_rng(0)
    refused = 0
    for at in rng.integers(len(sound), size=200):
        (step / ".metadata").write_bytes(sound[:at] + rng.bytes(1) + sound[at + 1 :])
        refused += not pt.check(step).ok
    assert refused > 100


def test_four_bit_floats_are_counted_singly(tmp_path):
    import torch.distributed.checkpoint as dcp

    pairs = torch.tensor([[0x21, 0x43]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    dcp.save({"w": pairs}, checkpoint_id=tmp_path, no_dist=True)
    assert pt.load(tmp_path)["w"].astype(float).tolist() == [[0.5, 1, 1.5, 2]]


@pytest.mark.parametrize("name", ["rows.weight", "columns", "sharded_tensor", "summand"])
def test_one_processs_piece_of_a_tensor_does_not_pass_for_it(saved, name):
    with pytest.raises(pt.FormatError, match="one process's piece of 'w'"):
        pt.open_checkpoint(saved / name / "b.pt")
    assert "w" not in pt.open_checkpoint(saved / name / "b.pt::part")
    assert "only part of a checkpoint" in str(pt.check(saved / name / "b.pt"))


def test_a_replicated_tensor_is_whole_in_each_processs_file(saved):
    assert read_bits(saved / "replicated/b.pt") == {"w": bits(W + 3)}
