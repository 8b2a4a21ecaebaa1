"""Runs trials on the zoo's ports, and prints a line of JSON for each port and one for the sums.

The ports need Transformers 4, which can stand beside a later one:

    pip install --no-deps --target t4 transformers==4.57.6 tokenizers==0.22.1 huggingface_hub==0.36
    PYTHONPATH=t4 python -m benchmarks.zoo --trials verdict planted --ports bert llama
"""

import argparse
import collections
import json
import logging
import sys
import time
import traceback
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import torch

from benchmarks.zoo.pairs import Pair
from benchmarks.zoo.transformers4 import PORTS, pair
from benchmarks.zoo.trials import TRIALS, Settings


def run(trial: str, on: Pair, settings: Settings) -> dict[str, float]:
    """Adds up the counts of a trial. One that raises is counted as `crashed`."""
    total: dict[str, float] = collections.defaultdict(int)
    start = time.process_time()
    try:
        for counts in TRIALS[trial](on, settings):
            _add(total, counts)
    except Exception:
        traceback.print_exc()
        total["crashed"] = 1
    return {**total, "cpu_s": time.process_time() - start}


def _add(total: dict[str, float], counts: Mapping[str, float]) -> None:
    for key, count in counts.items():
        total[key] += count


def _print(name: str, results: Mapping[str, Mapping[str, float]]) -> None:
    rounded = {trial: {k: round(x, 1) for k, x in row.items()} for trial, row in results.items()}
    print(json.dumps({"name": name, **rounded}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.zoo",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    usual = ["verdict", "names", "solve", "blind"]
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=usual)
    parser.add_argument("--ports", nargs="+", choices=PORTS, default=PORTS, metavar="NAME")
    parser.add_argument("--seed", type=int, default=0, help="picks the mistakes and blind names")
    parser.add_argument("--count", type=int, default=6, help="mistakes to plant in each port")
    parser.add_argument("--reports", action="store_true", help="print each report to stderr")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)

    def show(report: Any) -> None:
        if args.reports:
            print(report, file=sys.stderr, flush=True)

    settings = Settings(args.seed, args.count, show)
    sums: dict[str, dict[str, float]] = {it: collections.defaultdict(int) for it in args.trials}
    for name in args.ports:
        built, results = pair(name), {}
        for trial in args.trials:
            show(f"=== {name} {trial}")
            results[trial] = run(trial, built, settings)
            _add(sums[trial], results[trial])
        _print(name, results)
        jax.clear_caches()
    _print("all", sums)


if __name__ == "__main__":
    main()
