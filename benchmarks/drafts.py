"""Times the mismatch error for a checkpoint with DeepSeek-V3's names and shapes.

python -m benchmarks.drafts

No values are stored or read. The last column compares each error with a plan that fits, for the
same checkpoint, in the same run.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import ml_dtypes
import numpy as np

import paramtree as pt

Shapes = dict[str, tuple[int, ...]]

WIDTH, VOCABULARY, LAYERS, DENSE_LAYERS, EXPERTS, BLOCK = 7168, 129280, 62, 3, 256, 128
ATTENTION: Shapes = {
    "q_a_proj": (1536, WIDTH),
    "q_a_layernorm": (1536,),
    "q_b_proj": (24576, 1536),
    "kv_a_proj_with_mqa": (576, WIDTH),
    "kv_a_layernorm": (512,),
    "kv_b_proj": (32768, 512),
    "o_proj": (WIDTH, 16384),
}


def mlp(name: str, hidden: int) -> Shapes:
    sides = {"gate": (hidden, WIDTH), "up": (hidden, WIDTH), "down": (WIDTH, hidden)}
    return {f"{name}.{key}_proj": shape for key, shape in sides.items()}


def block(*, dense: bool, experts: int = EXPERTS) -> Shapes:
    """The shape of each layer's weight in one block."""
    shapes = {f"self_attn.{name}": shape for name, shape in ATTENTION.items()}
    shapes |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    if dense:
        return shapes | mlp("mlp", 18432)
    for expert in range(experts):
        shapes |= mlp(f"mlp.experts.{expert}", 2048)
    return shapes | mlp("mlp.shared_experts", 2048) | {"mlp.gate": (EXPERTS, WIDTH)}


def layers() -> Shapes:
    shapes: Shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, WIDTH))
    for i in range(LAYERS):
        shapes |= {f"model.layers.{i}.{k}": s for k, s in block(dense=i < DENSE_LAYERS).items()}
    return shapes | {"model.norm": (WIDTH,)}


def checkpoint() -> dict[str, Any]:
    """FP8 weights with a scale for each block of 128 by 128, as the model is published."""
    leaves = {}
    for name, shape in layers().items():
        quantized = "_proj" in name
        dtype = ml_dtypes.float8_e4m3fn if quantized else ml_dtypes.bfloat16
        leaves[f"{name}.weight"] = jax.ShapeDtypeStruct(shape, dtype)
        if quantized:
            grid = tuple(-(-length // BLOCK) for length in shape)
            leaves[f"{name}.weight_scale_inv"] = jax.ShapeDtypeStruct(grid, np.float32)
    return leaves


def flax(shapes: Shapes, stack: tuple[int, ...] = ()) -> dict[str, Any]:
    """The same layers with Flax's names and layouts."""
    leaves = {}
    for name, shape in shapes.items():
        key = "scale" if len(shape) == 1 else "embedding" if "embed" in name else "kernel"
        turned = shape[::-1] if key == "kernel" else shape
        leaves[f"{name.replace('.', '/')}/{key}"] = jax.ShapeDtypeStruct(stack + turned, np.float32)
    return leaves


def scanned() -> dict[str, Any]:
    """A model with one stack of dense blocks and one of blocks with experts."""
    sparse = LAYERS - DENSE_LAYERS
    model = flax({name: shape for name, shape in layers().items() if "layers" not in name})
    model |= flax({f"dense.{k}": s for k, s in block(dense=True).items()}, (DENSE_LAYERS,))
    model |= flax({f"sparse.{k}": s for k, s in block(dense=False, experts=0).items()}, (sparse,))
    return model | flax(mlp("sparse.mlp.experts", 2048), (sparse, EXPERTS))


MODELS: dict[str, Callable[[], dict[str, Any]]] = {
    "Flax, scanned, with stacked experts": scanned,
    "Flax, with a leaf for each expert": lambda: flax(layers()),
    "The same names, not quantized": lambda: {
        f"{name}.weight": jax.ShapeDtypeStruct(shape, np.float32)
        for name, shape in layers().items()
    },
    "The same leaves under another prefix": lambda: {"params": checkpoint()},
}


def timed(stored: dict[str, Any], model: dict[str, Any]) -> tuple[float, pt.MergePlan]:
    """The CPU seconds that it takes to plan a merge and word the result, and the plan."""
    start = time.process_time()
    plan = pt.plan_merge(stored, model)
    str(plan)
    return time.process_time() - start, plan


def main() -> None:
    stored = checkpoint()
    fitting, _ = timed(stored, stored)
    print(f"{len(stored):,} stored leaves; a plan that fits takes {fitting:.1f} s.\n")
    print("| Model | Leaves | Rules | Unmatched | Unsure | CPU time | Times a plan that fits |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for title, make in MODELS.items():
        seconds, plan = timed(stored, make())
        fix = plan.suggestion
        assert fix is not None, plan
        leaves = len(plan.loaded) + len(plan.missing) + len(plan.mismatched)
        print(
            f"| {title} | {leaves:,} | {len(fix.rules)} | {len(fix.unmatched):,} "
            f"| {len(fix.unsure):,} | {seconds:.1f} s | {seconds / fitting:.1f}x |"
        )


if __name__ == "__main__":
    main()
