"""Times the first look at sharded arrays beside NumPy, and diffs of safetensors beside reading."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import paramtree as pt
from benchmarks.jobs import read_only

DEVICES, SHAPES, LAYERS, REPEATS = 4, 17, 40, 5


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def first_call(job: str) -> None:
    """Prints the row of one job on sharded arrays. It needs a process that has compiled nothing."""
    jax.config.update("jax_num_cpu_devices", DEVICES)
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    rng = np.random.default_rng(0)
    values = [rng.standard_normal((64 * (n + 1), 512), np.float32) for n in range(SHAPES)]
    a, b, c, d = (jax.block_until_ready(jax.device_put(values, rows)) for _ in range(4))
    if job == "overview":
        ours = seconds(lambda: str(pt.overview(a, stats=True)))
        peer = seconds(lambda: [(x.mean(), x.std(), x.min(), x.max()) for x in map(np.asarray, c)])
    else:
        ours = seconds(lambda: pt.assert_same(a, b))
        peer = seconds(lambda: list(map(np.array_equal, c, d)))
    row(f"first {job} of {SHAPES} sharded shapes, beside NumPy", ours, peer)


def diffs(folder: Path, dtype: str) -> None:
    """Prints the rows of a file's diff with a copy of it, and with a version that has trained."""
    rng = np.random.default_rng(0)
    old = rng.standard_normal((2048, 2048), np.float32)
    new = old + rng.standard_normal(old.shape, np.float32) / 100
    paths = {name: str(folder / f"{name}.safetensors") for name in ("old", "equal", "trained")}
    for path, values in zip(paths.values(), np.stack([old, old, new]).astype(dtype), strict=True):
        layers = np.broadcast_to(values, (LAYERS, *old.shape))
        pt.save(path, {f"w{i}": layer for i, layer in enumerate(layers)}, overwrite=True)
    for name in ("trained", "equal"):
        pair = paths["old"], paths[name]
        ours, floor = [], []
        for _ in range(REPEATS):  # By turns, so that a busy moment hits both.
            ours.append(seconds(lambda: str(pt.diff(*pair))))  # noqa: B023
            floor.append(seconds(lambda: read_only(*pair)))  # noqa: B023
        row(f"diff of {name} {dtype}, beside reading", *map(statistics.median, (ours, floor)))


def row(title: str, ours: float, peer: float) -> None:
    print(f"| {title} | {ours:.3f} s | {peer:.3f} s | {ours / peer:.1f} |", flush=True)


def main() -> None:
    print("| Job | paramtree | Peer | Times as long |\n|---|---|---|---|", flush=True)
    for job in ("overview", "assert_same"):
        command = [sys.executable, "-m", "benchmarks.reading", job]
        subprocess.run(command, check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    with tempfile.TemporaryDirectory() as folder:
        for dtype in ("float32", "bfloat16"):
            diffs(Path(folder), dtype)


if __name__ == "__main__":
    if sys.argv[1:]:
        first_call(sys.argv[1])
    else:
        main()
