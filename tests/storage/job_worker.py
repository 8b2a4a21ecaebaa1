"""One of the two processes of a JAX job that saves. It fails by an assertion."""

import os
import sys

import fsspec.config
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import paramtree as pt
from tests.support import assert_bits, normal

W = normal(8, 6)


def placed(values, *spec):
    sharding = NamedSharding(
        Mesh(np.reshape(jax.devices(), (2, 2)), ("hosts", "x")), PartitionSpec(*spec)
    )
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def save_shards(folder, bucket):
    tree = {"w": placed(W, "hosts", "x"), "b": placed(W[0]), "step": jnp.int32(7), "name": "vit"}
    tree |= {"rng": jax.random.key(3), "empty": {}}
    pt.save(f"{folder}/state", tree)
    pt.save(f"{folder}/state", {**tree, "step": 8}, overwrite=True)
    pt.save(f"{folder}/run/5", {"default": {"w": tree["w"]}}, format="orbax-step")
    with ocp.CheckpointManager(f"{folder}/run") as manager:
        restored = manager.restore(5, args=ocp.args.StandardRestore({"w": placed(0 * W, "x")}))
    assert pt.diff(restored, {"w": W}).equal
    if not ocp.__version__.startswith("0.11."):  # 0.11.22 stalls on the emulator.
        pt.save(f"{bucket}/job", tree, only="w|b")
        assert_bits(pt.load(f"{bucket}/job"), {"w": W, "b": W[0]})


def fail_together(folder, rank):
    tree, before = {"w": placed(W, "hosts")}, set(os.listdir(folder))
    with pytest.raises(pt.ParamtreeError, match="exists"):
        pt.save(f"{folder}/state", tree)
    with pytest.raises(pt.MismatchError, match="different destinations"):
        pt.save(f"{folder}/own{rank}", tree)
    with pytest.raises(pt.MismatchError, match="different values in 'offset'"):
        pt.save(f"{folder}/out", {**tree, "offset": rank})
    with pytest.raises(pt.UsageError, match="only Orbax can write it"):
        pt.save(f"{folder}/w.npz", tree)
    with pytest.raises(pt.UsageError, match="spread over several processes"):
        pt.convert(tree, f"{folder}/out", dtype="float16")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(pt.ParamtreeError, match="No space"):
        if rank:
            patch.setattr(ocp.PyTreeCheckpointHandler, "save", full_disk)
        pt.save(f"{folder}/state", tree, overwrite=True)
    sync_global_devices("failed")
    assert set(os.listdir(folder)) == before
    sync_global_devices("listed")  # Or the other process's next save could show in the listing.


def full_disk(*_, **__):
    raise ValueError("RESOURCE_EXHAUSTED: No space left on device [os_error_code='28']")


def save_whole_arrays(folder, rank):
    whole = {"copies": placed(W), "within_hosts": placed(W, "x"), "host": W}
    expected = dict.fromkeys(whole, W)
    if rank:  # Alone, while the other is at the barrier.
        pt.save(f"{folder}/alone", whole)
    sync_global_devices("alone")
    for name in ("both", "both.safetensors"):
        pt.save(f"{folder}/{name}", whole)
        assert_bits(pt.load(f"{folder}/{name}"), expected)
    assert_bits(pt.load(f"{folder}/alone"), expected)
    with pytest.raises(pt.OverwriteError):
        pt.save(f"{folder}/both", whole)


def save_to_own_disks(folder, rank):
    os.mkdir(own := f"{folder}/host{rank}")
    os.chdir(own)
    path = "/proc/self/cwd/out"  # One path, which is another folder for each process.
    with pytest.raises(pt.ParamtreeError, match="do not share the folder"):
        pt.save(path, {"w": placed(W, "hosts")})
    pt.save(path, {"w": placed(W)})
    assert_bits(pt.load(f"{own}/out"), {"w": W})


def main(port, rank, folder, bucket):
    fsspec.config.conf["gs"] = {"token": "anon", "project": "dummy"}
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    save_shards(folder, bucket)
    fail_together(folder, rank)
    save_whole_arrays(folder, rank)
    if sys.platform == "linux":
        save_to_own_disks(folder, rank)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
