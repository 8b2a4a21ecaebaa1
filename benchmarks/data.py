"""Fetches and writes the files that the benchmarks read. It runs apart, to stay uncounted."""

import shutil
import sys
from pathlib import Path

import numpy as np

MODELS = {
    "cnn": "facebook/bart-large-cnn",
    "mnli": "facebook/bart-large-mnli",
    "smol": "HuggingFaceTB/SmolLM2-135M",
    "vit": "google/vit-base-patch16-224",
}


def published(folder: Path) -> None:
    """The models, the BART pair again as Orbax saves it, and an Orbax tree of 2,000 leaves."""
    import jax
    import orbax.checkpoint as ocp
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file

    for name, model in MODELS.items():
        (link := folder / f"{name}.safetensors").unlink(missing_ok=True)
        link.symlink_to(hf_hub_download(model, "model.safetensors"))
    if not (folder / "copy.safetensors").exists():  # To average with, as the pair's heads differ.
        shutil.copyfile(folder / "cnn.safetensors", folder / "copy.safetensors")
    many = {f"block_{i}": {f"w{j}": np.ones((8, 8), "f4") for j in range(10)} for i in range(200)}
    for name in ("cnn", "mnli", "many"):
        if not (folder / name).exists():
            tree = (
                jax.device_put(many)
                if name == "many"
                else load_file(folder / f"{name}.safetensors")
            )
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(folder / name, tree)


def generated(folder: Path, leaves: int, megabytes: int) -> None:
    """A pair in which every element differs a little. Each leaf repeats one random megabyte."""
    import paramtree as pt

    rng = np.random.default_rng(0)
    values = rng.standard_normal(250_000, np.float32)
    for side in "ab":
        values += rng.standard_normal(250_000, np.float32) / 100
        tree = {f"w{i}": np.broadcast_to(values, (megabytes, 250_000)) for i in range(leaves)}
        pt.save(folder / f"{side}.safetensors", tree, overwrite=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *map(int, sys.argv[3:]))
