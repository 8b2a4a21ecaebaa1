"""Prints the table of docs/verify.md: the time and memory of verifying ViT-B/16.

pip install -e '.[test]' torch transformers
python -m benchmarks.verify

Each row runs in a new process, so it includes JAX's compilation. Memory is read from Linux's /proc.
"""

import concurrent.futures
import importlib
import multiprocessing
import re
import time
from pathlib import Path

import jax
import numpy as np
import torch
import transformers

import paramtree as pt

ROWS = {
    "The right port": (12, False),
    "The right port, 24 layers": (24, False),
    "Another GELU in every layer": (12, True),
}


def _memory(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024


def measure(depth: int, tanh_gelu: bool) -> list[str]:
    """Verifies a scanned Linen port against transformers' model, on one image."""
    pairs, ports = map(importlib.import_module, ["tests.verify.pairs", "tests.models.ports"])
    config = transformers.ViTConfig(num_hidden_layers=depth, num_labels=1000)
    reference = pairs.randomized(transformers.ViTForImageClassification(config))
    params = jax.block_until_ready(jax.device_put(pairs.vit_params(reference, scan=True)))
    port = ports.ViT(depth=depth, scan=True, tanh_gelu=tanh_gelu).bind({"params": params})
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)

    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak anew.
    before, start, start_cpu = _memory("VmRSS"), time.perf_counter(), time.process_time()
    report = pt.verify(port, reference, image.transpose(0, 2, 3, 1), reference_inputs=image)
    wall, cpu = time.perf_counter() - start, time.process_time() - start_cpu
    peak = _memory("VmHWM") - before
    if len(report.faults) != depth * tanh_gelu:
        raise AssertionError(report)

    start = time.perf_counter()
    with torch.no_grad():
        reference(torch.tensor(image))
    jax.block_until_ready(port(image.transpose(0, 2, 3, 1)))
    once = time.perf_counter() - start
    return [f"{wall:.1f} s", f"{cpu:.1f} s", f"{wall / once:.1f}", f"{peak / 1e6:.0f} MB"]


def main() -> None:
    print("| ViT-B/16 | Time | CPU time | Times a first run of both models | Memory beyond them |")
    print("|---|---:|---:|---:|---:|")
    for name, arguments in ROWS.items():
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as one:
            print(
                f"| {name} | {' | '.join(one.submit(measure, *arguments).result())} |", flush=True
            )


if __name__ == "__main__":
    main()
