import json
import subprocess
import sys

import numpy as np
import pytest

from paramtree._formats.open_path import open_path
from tests.formats.support import CORPUS


def expectations():
    for file in sorted(CORPUS.glob("*/expected.json")):
        expected = json.loads(file.read_text())
        paths = {expected["path"]: expected["leaves"], **expected.get("other_paths", {})}
        for path, leaves in paths.items():
            yield pytest.param(file.parent / path, leaves, id=f"{file.parent.name}/{path}")


@pytest.mark.parametrize(("path", "expected"), list(expectations()))
@pytest.mark.parametrize("tolerant", [False, True])
def test_a_case_reads_as_its_writer_recorded_it(path, expected, tolerant):
    with open_path(path, tolerant=tolerant) as checkpoint:
        assert set(checkpoint) == set(expected)
        for name, want in expected.items():
            leaf, values = checkpoint[name], checkpoint[name].read()
            assert (list(leaf.shape), str(leaf.dtype)) == (want["shape"], want["dtype"]), name
            assert (values.shape, values.dtype) == (leaf.shape, leaf.dtype)
            for suffix, part in [("", values.real), ("_imag", values.imag)][
                : 1 + ("sum_imag" in want)
            ]:
                flat = part.astype(np.float64).ravel()
                assert flat.sum() == pytest.approx(want["sum" + suffix]), name
                assert flat @ np.arange(1, flat.size + 1) == pytest.approx(want["wsum" + suffix])
            for index in [(slice(1, None),), (..., slice(1, 3)), (..., slice(None, None, -2))]:
                if leaf.shape:
                    assert leaf.read(index).tobytes() == values[index].tobytes(), (name, index)
        assert not [finding for finding in checkpoint.audit() if finding.severity == "error"]


def test_reading_the_corpus_imports_no_framework():
    script = """
import sys
from paramtree._formats.open_path import open_path
from tests.formats.support import CORPUS
for path in sys.argv[1:]:
    for leaf in open_path(path).values():
        leaf.read()
print(sorted({"jax", "flax", "orbax", "torch"} & set(sys.modules)))
"""
    paths = [str(case.values[0]) for case in expectations()]
    assert subprocess.check_output([sys.executable, "-c", script, *paths], text=True) == "[]\n"
