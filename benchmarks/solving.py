"""Times `suggest_rules` with a reference, beside `verify` of the port that it gives.

The ports' names say nothing about the reference's. Name some models to run only those.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import transformers

import paramtree as pt
from benchmarks.zoo.pairs import randomized
from tests.models.architectures import Llama, LlamaConfig
from tests.models.ports import ViT
from tests.models.scrambling import scrambled

_REPEATS = 3
IMAGE = np.random.default_rng(0).standard_normal((1, 224, 224, 3), np.float32)


class Case(NamedTuple):
    reference: Any
    tree: Any
    apply: Callable[..., Any] | None
    inputs: Any


def smollm() -> Case:
    """The port has other rotary rows and norms, and makes its layers in another order."""
    name, tokens = "HuggingFaceTB/SmolLM2-135M", np.arange(16)[None] * 137 % 9000
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return Case(reference, *scrambled(Llama(LlamaConfig(unusual=True)), tokens), tokens)


def vit() -> Case:
    reference = transformers.ViTForImageClassification.from_pretrained(
        "google/vit-base-patch16-224"
    )
    return Case(reference, *scrambled(ViT(scan=True), IMAGE), IMAGE)


def mobilenet() -> Case:
    """Keras's MobileNetV2, from Transformers' with random weights."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    config = transformers.MobileNetV2Config(num_labels=1000)
    reference = randomized(transformers.MobileNetV2ForImageClassification(config))
    port = keras.applications.MobileNetV2(weights=None, classifier_activation=None)
    return Case(reference, port, None, IMAGE)


def row(case: Case) -> str:
    reference, tree, apply, x = case
    theirs = np.moveaxis(x, -1, 1) if x is IMAGE else x

    def solve() -> Any:
        models = {"reference": reference, "reference_inputs": theirs, "apply": apply}
        return pt.suggest_rules(reference.state_dict(), tree, inputs=x, **models)

    draft = solve()  # This also compiles what both will need.
    loaded = draft.load()
    port = (lambda x: apply(loaded, x)) if apply else loaded

    def verify() -> Any:
        return pt.verify(port, reference, x, reference_inputs=theirs)

    by_turns = [[seconds(verify), seconds(solve)] for _ in range(_REPEATS)]
    verifying, solving = np.median(by_turns, axis=0)
    ratio, cpu_ratio = solving / verifying
    times = f"{solving[0]:.1f} s | {verifying[0]:.1f} s | {ratio:.1f} | {cpu_ratio:.1f}"
    return f"{times} | {len(draft.rules)} | {len(draft.unsure)} | {draft.verification.verdict}"


def seconds(job: Callable[[], Any]) -> tuple[float, float]:
    """Times a job by the clock, and in CPU time."""
    start, cpu_start = time.perf_counter(), time.process_time()
    job()
    return time.perf_counter() - start, time.process_time() - cpu_start


def main() -> None:
    cases = {make.__name__: make for make in (smollm, mobilenet, vit)}
    print("| Model | Solving | Verifying | Ratio | In CPU time | Rules | Unsure | Verdict |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    for name in sys.argv[1:] or cases:
        print(f"| {name} | {row(cases[name]())} |", flush=True)


if __name__ == "__main__":
    main()
