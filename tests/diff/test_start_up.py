"""A diff of ordinary files imports nothing that takes longer than the diff does."""

import subprocess
import sys

import numpy as np
from safetensors.numpy import save_file


def test_weights_that_were_trained_in_float16_need_no_ml_dtypes(tmp_path):
    rng = np.random.default_rng(0)
    old = rng.standard_normal((64, 64))
    for name, values in {"a": old, "b": old + rng.standard_normal(old.shape) / 300}.items():
        save_file({"w": values.astype("f2").astype("f4")}, tmp_path / f"{name}.safetensors")
    program = (
        "import sys, paramtree as pt; print(pt.diff('a.safetensors', 'b.safetensors').equal);"
        "print('ml_dtypes' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.split() == ["False", "False"]
