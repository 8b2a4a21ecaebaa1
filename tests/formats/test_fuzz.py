import importlib.util
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest


def write_torch_files(folder):
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    w = torch.arange(6.0).reshape(2, 3)
    scales = torch.quantize_per_channel(w, torch.ones(2), torch.zeros(2).long(), 0, torch.qint8)
    tree = [module, scales, w.to_sparse(), (w * 1j).conj(), w.to("meta"), w.to(torch.float8_e5m2)]
    torch.save(tree, folder / "zip.pt")
    torch.save(tree, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    (folder / "plain.pt").write_bytes(pickle.dumps(tree[:2]))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_random_damage_gives_a_result_or_a_format_error(tmp_path):
    if importlib.util.find_spec("torch"):
        write_torch_files(tmp_path)
    command = [sys.executable, "-m", "tests.formats.fuzz", "0", "20", tmp_path]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert run.returncode == 0, run.stderr
    outcomes = json.loads(run.stdout)
    assert outcomes["result"] > 100 and outcomes["FormatError"] > 100
