import json
import subprocess
import sys

import numpy as np
import pytest

import paramtree as pt
from paramtree._core.leaves.layouts import sample_positions
from tests.verify.test_verdicts import A, B, X, mlp


@pytest.mark.parametrize("name", ["run.safetensors", "run.npz", "run.msgpack", "run"])
def test_a_stored_recording_gives_the_report_that_the_model_does(tmp_path, name):
    pt.save(tmp_path / name, pt.record(mlp(), X))
    assert pt.verify(mlp(), tmp_path / name, X).ok
    report = pt.verify(mlp(b=B.T), tmp_path / name, X)
    assert report.to_dict() == pt.verify(mlp(b=B.T), mlp(), X).to_dict()
    assert report.faults[0].cause == "'b/kernel' is transposed."


def test_a_recording_knows_its_inputs():
    assert "inputs differ" in pt.verify(mlp(), pt.record(mlp(), X), X[::-1]).faults[0].cause


def test_a_recording_of_pytorch_needs_no_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(8, 8, bias=False)
    model.weight.data = torch.tensor(A)
    pt.save(tmp_path / "run.npz", pt.record(model, X))
    np.savez(tmp_path / "given.npz", x=X, a=A)
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "import numpy as np, paramtree as pt\n"
        "x, a = np.load(sys.argv[1] + '/given.npz').values()\n"
        "print(pt.verify(lambda x: x @ a, sys.argv[1] + '/run.npz', x).faults[0].cause)"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert "is transposed" in done.stdout, done.stderr


def test_version_1_stays_readable():
    made = {"parents": [0], "parameters": [], "live": True, "random": False, "constants": []}
    row = {"module": "square", "edge": True, "dtype": "float32", **made}
    header = {
        "version": 1,
        "precision": "float32",
        "training": False,
        "inputs": {"x": 0},
        "values": [
            {**row, "index": 0, "op": "input", "parents": []},
            {**row, "index": 1, "op": "mul"},
        ],
        "outputs": {"": {**row, "index": -1, "op": "output", "parents": [1]}},
        "parameters": [],
    }
    stored = {"values": {"0": X, "1": X * X}, "outputs": {"0": X * X}}
    stored["recording"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    report = pt.verify(lambda x: x * x, stored, X)
    assert report.ok and "would not show a change of state" in report.notes[0]
    narrow = json.dumps(header | {"precision": "bfloat16"}).encode()
    stored["recording"] = np.frombuffer(narrow, np.uint8)
    assert pt.verify(lambda x: x * x, stored, X).verdict == "inconclusive"
    assert list(sample_positions(1000)[:4]) == [0, 618, 236, 854]

    stored["recording"] = np.frombuffer(json.dumps(header | {"version": 3}).encode(), np.uint8)
    with pytest.raises(pt.FormatError, match="version 3"):
        pt.verify(lambda x: x * x, stored, X)


@pytest.mark.parametrize("change", [{"dtype": "float16"}, {"only": "recording|values/.*"}])
def test_a_recording_that_was_changed_is_refused(tmp_path, change):
    pt.convert(pt.record(mlp(), X), tmp_path / "run.npz", **change)
    with pytest.raises(pt.FormatError, match="not a whole recording"):
        pt.verify(mlp(), tmp_path / "run.npz", X)


@pytest.mark.parametrize(
    "old, new", [('"parents": [0]', '"parents": [8]'), ('"x": 0', '"x": 9'), ('"shape"', '"shope"')]
)
def test_a_damaged_header_is_refused(tmp_path, old, new):
    path = tmp_path / "run.safetensors"
    pt.save(path, pt.record(mlp(), X))
    head, mark, rest = path.read_bytes().partition(b'"version"')
    assert old.encode() in rest
    path.write_bytes(head + mark + rest.replace(old.encode(), new.encode(), 1))
    with pytest.raises(pt.FormatError, match="not a whole recording"):
        pt.verify(mlp(), path, X)
