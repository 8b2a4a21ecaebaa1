"""Times loading through rules, against loops written by hand.

python -m benchmarks.rules
"""

import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

import paramtree as pt

LAYERS, WIDTH, RANK, BLOCK, REPEATS = 12, 1024, 16, 128, 5
SHAPES = {"qkv": (3 * WIDTH, WIDTH), "out": (WIDTH, WIDTH)}
SHAPES |= {"up": (4 * WIDTH, WIDTH), "down": (WIDTH, 4 * WIDTH)}

Get = Callable[[str], Any]


def plain(rng: np.random.Generator, shape: tuple[int, int]) -> dict[str, Any]:
    return {"weight": rng.standard_normal(shape, np.float32)}


def quantized(rng: np.random.Generator, shape: tuple[int, int]) -> dict[str, Any]:
    scales = rng.random((shape[0] // BLOCK, shape[1] // BLOCK), np.float32)
    return {"weight": rng.integers(-127, 128, shape, np.int8), "weight_scale": scales}


def adapted(rng: np.random.Generator, shape: tuple[int, int]) -> dict[str, Any]:
    a, b = (rng.standard_normal(s, np.float32) for s in ((RANK, shape[1]), (shape[0], RANK)))
    return plain(rng, shape) | {"lora_A.weight": a, "lora_B.weight": b}


def read(get: Get, layer: str) -> Any:
    return get(f"{layer}.weight")


def dequantize(get: Get, layer: str) -> Any:
    codes, scales = read(get, layer), get(f"{layer}.weight_scale")
    blocks = codes.reshape(len(scales), BLOCK, -1, BLOCK) * scales[:, None, :, None]
    return blocks.reshape(codes.shape)


def fold(get: Get, layer: str) -> Any:
    return read(get, layer) + 2 * get(f"{layer}.lora_B.weight") @ get(f"{layer}.lora_A.weight")


JOBS: dict[str, tuple[Any, Callable[[Get, str], Any], list[pt.Rule]]] = {
    "Stack, transpose and cast to bfloat16": (plain, read, []),
    "The same, after `Dequantize` of int8 blocks": (quantized, dequantize, [pt.Dequantize()]),
    "The same, after `FoldLora`": (adapted, fold, [pt.FoldLora(scale=2)]),
}


def by_hand(path: Path, weight: Callable[[Get, str], Any]) -> dict[str, Any]:
    """Casts each layer before it stacks them, which is the quickest order for a loop."""
    with safe_open(path, "numpy") as file:
        return {
            f"{key}/kernel": jnp.asarray(
                np.stack(
                    [
                        weight(file.get_tensor, f"h.{i}.{key}").astype(jnp.bfloat16).T
                        for i in range(LAYERS)
                    ]
                )
            )
            for key in SHAPES
        }


def with_rules(path: Path, first: list[pt.Rule]) -> dict[str, Any]:
    model = {
        f"{key}/kernel": jax.ShapeDtypeStruct((LAYERS, *shape[::-1]), jnp.bfloat16)
        for key, shape in SHAPES.items()
    }
    rules = [*first, *(pt.Linear("h.{i}." + key, key) for key in SHAPES)]
    return pt.merge_params(path, model, match_dtype=True, rules=rules)


def seconds(load: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(load(*arguments))
    return time.perf_counter() - start


def main() -> None:
    logging.disable(logging.INFO)
    rng = np.random.default_rng(0)
    print("| Job | By hand | paramtree | Speed-up |\n|---|---|---|---|")
    for label, (make, weight, first) in JOBS.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.safetensors")
            layers = [
                (f"h.{i}.{key}", shape) for i in range(LAYERS) for key, shape in SHAPES.items()
            ]
            save_file({f"{x}.{k}": v for x, s in layers for k, v in make(rng, s).items()}, path)
            pt.assert_same(with_rules(path, first), by_hand(path, weight), rtol=2**-7, atol=1e-4)
            times = [
                (seconds(by_hand, path, weight), seconds(with_rules, path, first))
                for _ in range(REPEATS)
            ]
        hand, ours = np.min(times, axis=0)
        print(f"| {label} | {hand:.2f} s | {ours:.2f} s | {hand / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
