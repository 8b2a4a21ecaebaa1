"""Times Orbax's checkpoints beside TensorStore alone, and lists and measures files of 1 GB.

Each job runs in a process of its own, on generated weights and with a warm cache.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.__main__ import run

ME = "-m benchmarks.formats"
ORBAX_ROWS = {"load": ["a"], "diff": ["a", "b"]}
LARGE_FILES = ("large.keras", "large.weights.h5", "large.onnx", "external.onnx")


def write_orbax(folder: Path) -> None:
    """Two checkpoints of 320 MB, shaped as GPT-2's and compressed as Orbax does by default."""
    import numpy as np
    import orbax.checkpoint as ocp

    shapes: dict[str, tuple[int, ...]] = {"embedding": (30_000, 768)}
    for block in range(8):
        for layer, shape in enumerate([(768, 2304), (768, 768), (768, 3072), (3072, 768)]):
            shapes |= {f"{block}_{layer}_kernel": shape, f"{block}_{layer}_bias": shape[1:]}
    rng = np.random.default_rng(0)
    tree = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    tuned = {name: x + rng.standard_normal(x.shape, np.float32) / 100 for name, x in tree.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "a", tree)
        checkpointer.save(folder / "b", tuned)


def write_large(folder: Path, name: str) -> None:
    """Four weights of 256 MiB, as Keras lays them out or as onnx saves them."""
    import zipfile

    import h5py
    import numpy as np
    import onnx

    values = np.tile(np.random.default_rng(0).standard_normal(8192, np.float32), (8192, 1))
    if name.endswith(".onnx"):
        model = onnx.ModelProto(ir_version=10)
        for number in range(4):
            tensor = model.graph.initializer.add(name=f"w{number}", dims=values.shape, data_type=1)
            tensor.raw_data = values.tobytes()
        onnx.save(model, folder / name, save_as_external_data=name.startswith("external"))
    elif name.endswith(".h5"):
        with h5py.File(folder / name, "w") as file:
            file.update({f"layers/dense_{number}/vars/0": values for number in range(4)})
    else:
        with zipfile.ZipFile(folder / name, "w") as archive:
            archive.writestr("config.json", "{}")
            archive.write(folder / "large.weights.h5", "model.weights.h5")


def tensorstore_read(*folders: Path) -> list[Any]:
    """The floor: TensorStore reads and decodes every array, all at once."""
    import tensorstore as ts

    context, opening = ts.Context(), []
    for folder in folders:
        store = {"driver": "ocdbt", "base": f"file://{folder}/"}
        for entry in json.loads((folder / "_METADATA").read_text())["tree_metadata"].values():
            name = ".".join(part["key"] for part in entry["key_metadata"])
            spec = {"driver": "zarr", "kvstore": {**store, "path": name}}
            opening.append(ts.open(spec, read=True, context=context))
    reads = [array.result().read() for array in opening]
    return [read.result() for read in reads]


def job(name: str, paths: list[Path]) -> None:
    """Runs one job with its imports done, and says how long it took."""
    import tensorstore  # noqa: F401

    import paramtree as pt

    jobs: dict[str, Callable[..., object]] = {"load": pt.load, "diff": pt.diff}
    jobs["floor"] = tensorstore_read
    work = jobs[name]
    start = time.perf_counter()
    work(*paths)
    print(f"\ntimed {time.perf_counter() - start}", file=sys.stderr)


def compare_orbax(folder: Path, repeats: int) -> None:
    run(f"{ME} --write orbax --folder {{0}}", folder)
    print("| Orbax, 320 MB | paramtree | TensorStore's read | Ratio |\n|---|---|---|---|")
    for name, trees in ORBAX_ROWS.items():
        paths = " ".join(f"{{0}}/{tree}" for tree in trees)
        lines = [f"{ME} --job {side} {paths}" for side in (name, "floor")]
        rounds = [[run(line, folder).call or 0 for line in lines] for _ in range(repeats)]
        ours, floor = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {ours:.2f} s | {floor:.2f} s | {ours / floor:.2f} |", flush=True)


def measure_large(folder: Path) -> None:
    print("\n| 1 GiB | `show` | `show --stats` |\n|---|---|---|")
    for name in sorted(LARGE_FILES, key=lambda name: name.endswith(".keras")):
        run(f"{ME} --write {name} --folder {{0}}", folder)
        costs = [run(f"-m paramtree show {flag} {{0}}/{name}", folder) for flag in ("", "--stats")]
        cells = [f"{cost.seconds:.2f} s, {cost.megabytes:.0f} MB" for cost in costs]
        print(f"| {' | '.join([name, *cells])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python {ME}", description=__doc__)
    parser.add_argument("--only", choices=["orbax", "large"])
    parser.add_argument("--repeats", type=int, default=5)
    for internal in ("--job", "--write", "--folder"):
        parser.add_argument(internal, help=argparse.SUPPRESS)
    parser.add_argument("paths", nargs="*", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        job(args.job, args.paths)
    elif args.write == "orbax":
        write_orbax(Path(args.folder))
    elif args.write:
        write_large(Path(args.folder), args.write)
    else:
        with tempfile.TemporaryDirectory() as folder:
            if args.only != "large":
                compare_orbax(Path(folder), args.repeats)
            if args.only != "orbax":
                measure_large(Path(folder))


if __name__ == "__main__":
    main()
