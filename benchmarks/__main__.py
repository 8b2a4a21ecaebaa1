"""Runs each job beside its peer, as whole processes with a warm cache, and prints the ratios."""

import argparse
import compileall
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
OURS, JOB = "-m paramtree", "-m benchmarks.jobs"
BART = "{0}/cnn.safetensors {0}/mnli.safetensors"
SOUP = "{0}/soup.safetensors {0}/cnn.safetensors {0}/copy.safetensors"

ROWS = {
    "only reading the pair": (f"{JOB} read_only {BART}", ""),
    "diff, safetensors": (f"{OURS} diff {BART}", f"{JOB} torch_diff {BART}"),
    "show --stats, float32": (
        f"{OURS} show --stats {{0}}/cnn.safetensors",
        f"{JOB} clu_stats {{0}}/cnn.safetensors",
    ),
    "show --stats, bfloat16": (
        f"{OURS} show --stats {{0}}/smol.safetensors",
        f"{JOB} clu_stats {{0}}/smol.safetensors",
    ),
    "diff, Orbax": (f"{OURS} diff {{0}}/cnn {{0}}/mnli", f"{JOB} orbax_diff {{0}}/cnn {{0}}/mnli"),
    "show, safetensors": (
        f"{OURS} show {{0}}/cnn.safetensors",
        f"{JOB} safe_open_loop {{0}}/cnn.safetensors",
    ),
    "show, Orbax, 2,000 leaves": (f"{OURS} show {{0}}/many", f"{JOB} orbax_metadata {{0}}/many"),
    "load into an abstract tree": (
        f"{JOB} abstract_load {{0}}/cnn.safetensors",
        f"{JOB} safetensors_load {{0}}/cnn.safetensors",
    ),
    "average two, to a file": (
        f"{OURS} average {SOUP} --overwrite",
        f"{JOB} numpy_average {SOUP}",
    ),
    "summarize ViT-B/16": (f"{JOB} summarize_vit", f"{JOB} tabulate_vit"),
    "summarize 70B": (f"{JOB} summarize_70b", ""),
    "suggest_rules, ViT-B/16": (f"{JOB} suggest_vit {{0}}/vit.safetensors", ""),
    "names of 100,000 leaves": (f"{JOB} our_names", f"{JOB} jax_names"),
    "merge of 100,000 NumPy leaves": (f"{JOB} our_merge numpy", f"{JOB} jax_names"),
    "merge of 100,000 JAX leaves": (f"{JOB} our_merge jax", f"{JOB} jax_names"),
}
SIZES = ((100, 16), (300, 16), (1000, 16), (1, 4800))
"""Leaves, and the megabytes of each, on each side of a generated pair."""


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    call: float | None
    """The seconds of the call alone, for a job that times it."""


def run(line: str, folder: Path) -> Cost:
    command = [sys.executable, *(word.format(folder) for word in line.split())]
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        errors.seek(0)
        said = errors.read()
    if process.returncode != int(line.startswith(f"{OURS} diff")):
        sys.exit(f"{' '.join(command)} ended with {process.returncode}:\n{said}")
    timed = re.search(r"^timed (\S+)$", said, re.MULTILINE)
    megabytes = usage.ru_maxrss / 1e6 * (1 if sys.platform == "darwin" else 1024)
    return Cost(seconds, megabytes, float(timed[1]) if timed else None)


def typical(costs: Sequence[Cost]) -> Cost:
    calls = [cost.call for cost in costs if cost.call is not None]
    seconds = statistics.median(cost.seconds for cost in costs)
    return Cost(
        seconds, max(c.megabytes for c in costs), statistics.median(calls) if calls else None
    )


def compare(folder: Path, only: str, repeats: int) -> None:
    run("-m benchmarks.data published {0}", folder)
    print("| Job | paramtree | Peer | Speed-up |\n|---|---|---|---|")
    for title, lines in ROWS.items():
        if not re.search(only, title):
            continue
        # By turns, so that a busy moment hits both. The first round warms the cache.
        rounds = [[run(line, folder) for line in lines if line] for _ in range(repeats + 1)]
        costs = [typical(side) for side in zip(*rounds[1:], strict=True)]
        if costs[0].call is None or title.startswith("summarize"):
            _row(title, [c.seconds for c in costs], [f", {c.megabytes:,.0f} MB" for c in costs])
        if costs[0].call is not None:
            _row(f"{title}, the call alone", [c.call or 0 for c in costs], ["", ""])


def _row(title: str, seconds: Sequence[float], memory: Sequence[str]) -> None:
    cells = [f"{taken:.2f} s{held}" for taken, held in zip(seconds, memory, strict=False)]
    cells += [f"{seconds[1] / seconds[0]:.2f}x"] if seconds[1:] else ["", ""]
    print(f"| {' | '.join([title, *cells])} |", flush=True)


def scale(folder: Path) -> None:
    """Diffs generated pairs from a cold cache, since the largest fits in no cache."""
    pair = "{0}/a.safetensors {0}/b.safetensors"
    print("| Each side | diff | Only reading | Peak memory |\n|---|---|---|---|")
    for leaves, megabytes in SIZES:
        title = f"{leaves:,} x {megabytes:,} MB"
        if shutil.disk_usage(folder).free < 2.2e6 * leaves * megabytes:
            print(f"| {title} | too large for this disk | | |")
            continue
        with tempfile.TemporaryDirectory(dir=folder) as inner:
            run(f"-m benchmarks.data generated {{0}} {leaves} {megabytes}", Path(inner))
            ours, floor = (
                _cold(f"{x} {pair}", Path(inner)) for x in (f"{OURS} diff", f"{JOB} read_only")
            )
        print(
            f"| {title} | {ours.seconds:.1f} s | {floor.seconds:.1f} s | {ours.megabytes:.0f} MB |"
        )


def _cold(line: str, folder: Path) -> Cost:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return run(line, folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    default = Path(tempfile.gettempdir(), "paramtree-benchmarks")
    parser.add_argument("--folder", type=Path, default=default, help="for 3 GB of Orbax files")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the rows that match")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scale", action="store_true", help="diff generated pairs of up to 32 GB")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for package in ("paramtree", "benchmarks", "tests/models"):
        compileall.compile_dir(ROOT / package, quiet=1)  # Else Python's compiler may be timed.
    if args.scale:
        scale(args.folder.absolute())
    else:
        compare(args.folder.absolute(), args.only, args.repeats)


if __name__ == "__main__":
    main()
