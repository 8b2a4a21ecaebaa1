"""Prints the time and memory of verifying, beside a first run of both models on the same job.

    pip install -e '.[test]' torch transformers
    python -m benchmarks.verify [ROW...]

A row is chosen by the start of its name. The first run and the verification each have a new
process, so both include JAX's compilation. Memory is read from Linux's /proc. The last row needs
20 GB.
"""

import concurrent.futures
import functools
import importlib
import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers

import paramtree as pt
from benchmarks import decoder

RNG = np.random.default_rng(0)


class Job(NamedTuple):
    """A verification, and the same work without it."""

    verify: Callable[[], Any]
    run: Callable[[], Any]
    faults: int = 0


def forward_job(port: Any, reference: Any, x: Any, theirs: Any = None, faults: int = 0) -> Job:
    def run() -> Any:
        with torch.no_grad():
            reference(torch.tensor(x if theirs is None else theirs))
        return port(x)

    return Job(lambda: pt.verify(port, reference, x, reference_inputs=theirs), run, faults)


def vit(depth: int, wrong: bool = False) -> Job:
    """A scanned Linen port against Transformers' model, on one image."""
    pairs, ports = map(importlib.import_module, ["tests.verify.pairs", "tests.models.ports"])
    config = transformers.ViTConfig(num_hidden_layers=depth, num_labels=1000)
    reference = pairs.randomized(transformers.ViTForImageClassification(config))
    params = jax.block_until_ready(jax.device_put(pairs.vit_params(reference, scan=True)))
    port = ports.ViT(depth=depth, scan=True, tanh_gelu=wrong).bind({"params": params})
    image = RNG.standard_normal((1, 3, 224, 224), np.float32)
    return forward_job(port, reference, image.transpose(0, 2, 3, 1), image, wrong)


def gru(steps: int, wrong: bool = False) -> Job:
    """A scanned cell against PyTorch's layer. The wrong one has its update gate the other way."""
    torch.manual_seed(0)
    layer = torch.nn.GRU(32, 32)
    w_x, w_h, b_x, b_h = (it.detach().numpy().T for it in layer.parameters())

    def cell(h: Any, x: Any) -> Any:
        (r, z, n), (r_h, z_h, n_h) = jnp.split(x @ w_x + b_x, 3, 1), jnp.split(h @ w_h + b_h, 3, 1)
        z, n = jax.nn.sigmoid(z + z_h), jnp.tanh(n + jax.nn.sigmoid(r + r_h) * n_h)
        h = z * n + (1 - z) * h if wrong else (1 - z) * n + z * h
        return h, h

    def port(xs: Any) -> Any:
        return jax.lax.scan(cell, jnp.zeros_like(xs[0]), xs)[1]

    return forward_job(port, layer, RNG.standard_normal((steps, 4, 32), np.float32), faults=wrong)


def _smollm() -> tuple[Any, Any, Any]:
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.LlamaForCausalLM.from_pretrained(name, dtype="float32").eval()
    return model, decoder.params_of(model), RNG.integers(0, model.config.vocab_size, (1, 32))


def decoding() -> Job:
    """16 steps after a prefill of 16, against PyTorch's own cache."""
    model, params, ids = _smollm()

    def reference(ids: Any) -> Any:
        results = [model(ids[:, :16])]
        for at in range(16, ids.shape[1]):
            results.append(model(ids[:, at : at + 1], past_key_values=results[-1].past_key_values))
        return torch.cat([it.logits for it in results], 1)

    return forward_job(lambda ids: decoder.decode(model.config, params, ids, 16), reference, ids)


def gradients() -> Job:
    model, params, ids = _smollm()

    def logits(params: Any, ids: Any) -> Any:
        return decoder.forward(model.config, params, ids)[0]

    def run() -> Any:
        model(torch.tensor(ids)).logits.square().sum().backward()
        return jax.grad(lambda params: jnp.square(logits(params, ids)).sum())(params)

    return Job(lambda: pt.verify(functools.partial(logits, params), model, ids, grad=True), run)


def training() -> Job:
    model, start, _ = _smollm()
    batches = RNG.integers(0, model.config.vocab_size, (2, 1, 32))
    optimizer, tx = (
        torch.optim.AdamW(model.parameters(), 1e-4),
        optax.adamw(1e-4, weight_decay=0.01),
    )

    def reference(batches: Any) -> Any:
        for ids in batches:
            optimizer.zero_grad()
            loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
        return loss

    def loss_of(params: Any, ids: Any) -> Any:
        logits = decoder.forward(model.config, params, ids)[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()

    def port(batches: Any) -> Any:
        params, state = start, tx.init(start)
        for ids in batches:
            loss, grads = jax.value_and_grad(loss_of)(params, ids)
            updates, state = tx.update(grads, state, params)
            params = optax.apply_updates(params, updates)
        return loss, params

    return Job(
        lambda: pt.verify(port, reference, batches),
        lambda: (reference(torch.tensor(batches)), port(batches)),
    )


def large() -> Job:
    """A decoder of the size of Llama 3.2 3B, in bfloat16 on both sides, with random weights."""
    sizes = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 8, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(vocab_size=128256, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").eval()
    params, ids = decoder.params_of(model), RNG.integers(0, config.vocab_size, (1, 16))

    def port(ids: Any) -> Any:
        with jax.disable_jit():  # For a scan on a CPU, XLA would widen all the layers at once.
            return decoder.forward(config, params, ids)[0]

    return forward_job(port, model, ids)


ROWS: dict[str, Callable[[], Job]] = {
    "ViT-B/16, right": functools.partial(vit, 12),
    "ViT-B/16, another GELU in every layer": functools.partial(vit, 12, True),
    "ViT with 24 layers, right": functools.partial(vit, 24),
    **{
        f"GRU, {steps} steps, {'wrong' if wrong else 'right'}": functools.partial(gru, steps, wrong)
        for wrong in (False, True)
        for steps in (25, 250)
    },
    "SmolLM2-135M, cached decoding": decoding,
    "SmolLM2-135M, gradients": gradients,
    "SmolLM2-135M, two AdamW steps": training,
    "3B decoder in bfloat16": large,
}


def _memory(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024


def measure(row: str, verifies: bool) -> tuple[float, int]:
    """Returns the seconds that a row's verification or first run takes, and the memory it adds."""
    job = ROWS[row]()
    importlib.import_module("paramtree._running.pytorch.capture"), pt.verify
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak anew.
    before, start = _memory("VmRSS"), time.perf_counter()
    result = job.verify() if verifies else jax.block_until_ready(job.run())
    seconds = time.perf_counter() - start
    if verifies and (len(result.faults), result.ok) != (job.faults, not job.faults):
        raise AssertionError(str(result))
    return seconds, _memory("VmHWM") - before


def _in_new_process(row: str, verifies: bool) -> tuple[float, int]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as one:
        return one.submit(measure, row, verifies).result()


def main() -> None:
    print(
        "| Job | Verifying | Times a first run | Memory beyond the models | That of a first run |"
    )
    print("|---|---:|---:|---:|---:|")
    for row in (it for it in ROWS if it.startswith(tuple(sys.argv[1:]) or "")):
        (once, usual), (seconds, peak) = _in_new_process(row, False), _in_new_process(row, True)
        cells = (
            f"{seconds:.1f} s",
            f"{seconds / once:.1f}",
            f"{peak / 1e6:.0f} MB",
            f"{usual / 1e6:.0f} MB",
        )
        print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
