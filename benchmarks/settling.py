"""Times `suggest_rules` with a reference, on ViT-B/16, and prints the table of docs/drafts.md."""

import time
from typing import Any

import jax
import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

import paramtree as pt
from tests.models.ports import ViT
from tests.models.scrambling import scrambled

NAME = "google/vit-base-patch16-224"


def main() -> None:
    path = hf_hub_download(NAME, "model.safetensors")
    reference = transformers.ViTForImageClassification.from_pretrained(NAME)
    image = np.random.default_rng(0).standard_normal((1, 224, 224, 3), np.float32)
    theirs, right = np.moveaxis(image, -1, 1), ViT(scan=True)
    cases: dict[str, tuple[Any, Any]] = {
        "Its own names": (jax.eval_shape(right.init, jax.random.key(0), image), right.apply),
        "Nonsense names": scrambled(right, image),
        "Nonsense names, and the wrong GELU": scrambled(ViT(scan=True, tanh_gelu=True), image),
    }
    with torch.no_grad():
        reference(torch.asarray(theirs))
        start = time.perf_counter()
        reference(torch.asarray(theirs))
        forward = time.perf_counter() - start
    print("| The port has | Time | In the reference's forward passes | Rules | Unsure | Agrees |")
    print("|---|---|---|---|---|---|")
    for title, (tree, apply) in cases.items():
        jax.clear_caches()
        start = time.perf_counter()
        found = pt.suggest_rules(
            path,
            tree,
            reference=reference,
            inputs=(image,),
            reference_inputs=(theirs,),
            apply=apply,
        )
        taken, agrees = time.perf_counter() - start, "yes" if found.verification else "no"
        figures = (
            f"{taken:.0f} s | {taken / forward:.0f} | {len(found.rules)} | {len(found.unsure)}"
        )
        print(f"| {title} | {figures} | {agrees} |", flush=True)


if __name__ == "__main__":
    main()
