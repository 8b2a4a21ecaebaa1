"""Saving from the two processes of a real JAX job."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

import paramtree as pt
from tests.storage.job_worker import W
from tests.storage.servers import free_port

# Without the last two, Orbax and gcsfs would ask Google itself what kind of bucket this is.
SETTINGS = {
    "JAX_NUM_CPU_DEVICES": "2",
    "JAX_PLATFORMS": "cpu",
    "no_grpc_proxy": "127.0.0.1",
    "TENSORSTORE_GCS_BACKEND": "gcs",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}


def test_two_processes_save_and_fail_together(gs, tmp_path):
    command = [sys.executable, "-m", "tests.storage.job_worker", str(free_port())]
    options = {"env": os.environ | SETTINGS, "cwd": Path(__file__).parents[2]}
    workers = [subprocess.Popen([*command, rank, tmp_path, gs.url], **options) for rank in "01"]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert (tmp_path / "state/ocdbt.process_1").is_dir()
    stored = pt.load(tmp_path / "state")
    np.testing.assert_array_equal(stored["w"], W)
    assert stored["step"] == 8
    target = {"w": W, "b": W[0], "step": 0, "name": "", "rng": jax.random.key(0), "empty": {}}
    restore_args = ocp.checkpoint_utils.construct_restore_args(target)
    restored = ocp.PyTreeCheckpointer().restore(
        tmp_path / "state", target, restore_args=restore_args
    )
    assert (restored["rng"], restored["name"]) == (jax.random.key(3), "vit")
    np.testing.assert_array_equal(restored["w"], W)
