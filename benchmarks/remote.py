"""Times operations on a slow server, beside the floor: fetching the same bytes and dropping them.

Each job runs in a process of its own, which times the floor and the call by turns, after imports.
"""

import argparse
import http.client
import json
import logging
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import paramtree as pt

MODELS = {"vit": "google/vit-base-patch16-224", "smol": "HuggingFaceTB/SmolLM2-135M"}
SOURCES = {
    "ViT-B/16, safetensors": "vit.safetensors",
    "SmolLM2-135M, safetensors": "smol.safetensors",
    "ViT-B/16, 4 shards": "shards",
    "ViT-B/16, msgpack": "vit.msgpack",
    "ViT-B/16, Orbax": "orbax",
}
JOBS = ("load", "merge", "merge, transposed", "statistics", "diff", "check", "convert")
_FLOOR_CONNECTIONS, _FLOOR_BYTES = 32, 4 << 20


def prepare(folder: Path) -> None:
    """Downloads the models, and saves the ViT again with Flax, safetensors and Orbax."""
    import orbax.checkpoint as ocp
    from flax.serialization import msgpack_serialize
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file, save_file

    for name, model in MODELS.items():
        (link := folder / f"{name}.safetensors").unlink(missing_ok=True)
        link.symlink_to(hf_hub_download(model, "model.safetensors"))
    tree = load_file(folder / "vit.safetensors")
    (folder / "vit.msgpack").write_bytes(msgpack_serialize(tree))
    (shards := folder / "shards").mkdir(exist_ok=True)
    files = {
        x: f"model-0000{1 + 4 * i // len(tree)}-of-00004.safetensors" for i, x in enumerate(tree)
    }
    for file in set(files.values()):
        save_file({name: tree[name] for name in tree if files[name] == file}, shards / file)
    (shards / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", tree, force=True)


def floor(server: str, folder: Path, source: str, copies: int) -> None:
    """Fetches every file of a source, in 32 ranges at a time, and keeps nothing."""

    def fetch(file: Path, start: int) -> None:
        connection = http.client.HTTPConnection(urlsplit(server).netloc)
        wanted = {"Range": f"bytes={start}-{start + _FLOOR_BYTES - 1}"}
        connection.request("GET", f"/{file.relative_to(folder)}", headers=wanted)
        response = connection.getresponse()
        while response.read(1 << 18):
            pass
        connection.close()

    files = [x for x in (folder / source, *(folder / source).rglob("*")) if x.is_file()]
    ranges = [(x, at) for x in files for at in range(0, x.stat().st_size, _FLOOR_BYTES)] * copies
    with ThreadPoolExecutor(_FLOOR_CONNECTIONS) as pool:
        list(pool.map(fetch, *zip(*ranges, strict=True)))


def operation(job: str, local: Path, scratch: str) -> Callable[[str], Any]:
    """Returns the call to time, which takes a source's path."""
    if job.startswith("merge"):
        import jax

        flip = job.endswith("transposed")
        leaves = pt.open_checkpoint(local)
        flipped = [name for name, leaf in leaves.items() if flip and len(leaf.shape) == 2]
        rules = [pt.Map(name, name, "a b -> b a") for name in flipped]
        model = {
            name: jax.ShapeDtypeStruct(leaf.shape[:: -1 if name in flipped else 1], leaf.dtype)
            for name, leaf in leaves.items()
        }
        return lambda path: jax.block_until_ready(pt.merge_params(path, model, rules=rules))
    calls: dict[str, Callable[[str], Any]] = {
        "load": pt.load,
        "statistics": lambda path: pt.overview(path, stats=True),
        "diff": lambda path: pt.diff(path, path),
        "check": pt.check,
        "convert": lambda path: pt.convert(path, f"{scratch}/out.safetensors", overwrite=True),
    }
    return calls[job]


def measure(server: str, folder: Path, source: str, job: str, repeats: int) -> str:
    """Returns the cells of one row."""

    def seconds(call: Callable[..., Any], *args: Any) -> float:
        start = time.perf_counter()
        call(*args)
        return time.perf_counter() - start

    def requests() -> str:
        with urllib.request.urlopen(f"{server}/requests") as response:
            return str(response.headers["Requests"])

    def peak_megabytes() -> float:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak / 1e6 * (1 if sys.platform == "darwin" else 1024)

    with tempfile.TemporaryDirectory() as scratch:
        call, url, rounds = operation(job, folder / source, scratch), f"{server}/{source}", []
        before = peak_megabytes()
        kept = call(url)  # The first call also imports what it needs, and is not timed.
        extra = peak_megabytes() - before - (_megabytes(kept) if isinstance(kept, dict) else 0)
        del kept
        for _ in range(repeats):
            on_disk = seconds(call, str(folder / source))
            least = seconds(floor, server, folder, source, 2 if job == "diff" else 1)
            requests()
            rounds.append((seconds(call, url), least, on_disk))
    ours, least, on_disk = map(statistics.median, zip(*rounds, strict=True))
    times = f"{ours:.2f} s | {least:.2f} s | {ours / least:.1f}x | {on_disk:.2f} s"
    return f"{times} | {requests()} | {extra:,.0f} MB"


def _megabytes(tree: Any) -> float:
    return sum(map(_megabytes, tree.values())) if isinstance(tree, dict) else tree.nbytes / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, default=Path(tempfile.gettempdir(), "paramtree-remote")
    )
    parser.add_argument("--only", default="", help="a regex for the rows to run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--step", nargs="+", help=argparse.SUPPRESS)
    logging.disable()
    given = parser.parse_args()
    folder = given.folder.absolute()
    match given.step:
        case ["prepare"]:
            return prepare(folder)
        case [server, source, job]:
            return print(measure(server, folder, source, job, given.repeats))
    step = [sys.executable, "-m", "benchmarks.remote", *sys.argv[1:], "--step"]
    if not (folder / "orbax").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([*step, "prepare"], check=True)
    serve = [sys.executable, "-m", "benchmarks.slow_server", folder]
    with subprocess.Popen(
        serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as running:
        assert running.stdout
        server = running.stdout.readline().strip()
        print("| Source | Job | Time | Floor | Ratio | From disk | Requests | Extra memory |")
        print("|---" * 8 + "|")
        for title, source in SOURCES.items():
            for job in JOBS:
                if re.search(given.only, f"{title}: {job}"):
                    cells = subprocess.check_output([*step, server, source, job], text=True)
                    print(f"| {title} | {job} | {cells.strip()} |", flush=True)
    return None


if __name__ == "__main__":
    main()
