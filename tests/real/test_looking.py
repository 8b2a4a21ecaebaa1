"""Overviews and diffs of published checkpoints."""

import json
import subprocess
import sys

import pytest

import paramtree as pt

pytestmark = pytest.mark.models

RUNNER = """
import re, sys
from paramtree._cli.main import main
main(sys.argv[1:])
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(peak, "jax" in sys.modules, file=sys.stderr)
"""


def command(*arguments):
    """The JSON, the peak memory in bytes, and whether JAX was imported."""
    line = [sys.executable, "-c", RUNNER, *arguments, "--json"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    peak, imported = result.stderr.split()
    return json.loads(result.stdout), int(peak) * 1024, imported == "True"


def test_vit_is_counted_without_jax(pretrained):
    report, _, imported_jax = command("show", pretrained("google/vit-base-patch16-224"))
    assert report["total"]["size"] == 86_567_656 and not imported_jax


def test_a_bfloat16_embedding_has_its_true_spread(pretrained):
    path = pretrained("HuggingFaceTB/SmolLM2-135M")
    (leaf,) = command("show", path, "--stats", "--only", ".*embed_tokens.*")[0]["leaves"]
    assert (leaf["dtype"], round(leaf["std"], 3)) == ("bfloat16", 0.135)


def test_the_sst2_fine_tune_of_distilbert(pretrained):
    base = "distilbert/distilbert-base-uncased"
    report, peak, _ = command(
        "diff", pretrained(base), pretrained(f"{base}-finetuned-sst-2-english")
    )
    assert {k: n for k, n in report["counts"].items() if n} == {
        "changed": 100,
        "removed": 5,
        "added": 4,
    }
    assert round(max(leaf["rel_l2"] or 0 for leaf in report["leaves"]), 3) == 0.056
    rows = {leaf["name"].split(".")[-2]: leaf["changed_rows"] for leaf in report["leaves"]}
    assert (rows["position_embeddings"], 30_522 - rows["word_embeddings"]) == (66, 18_950)
    assert peak < 200e6


def test_the_ner_fine_tune_of_bert(pretrained):
    report = pt.diff(pretrained("google-bert/bert-base-cased"), pretrained("dslim/bert-base-NER"))
    leaves = {leaf.name: leaf for leaf in report.leaves}
    renamed = {name: leaf.new_name for name, leaf in leaves.items() if leaf.status == "renamed"}
    assert len(renamed) == 50
    assert all(
        new == old.replace("gamma", "weight").replace("beta", "bias")
        for old, new in renamed.items()
    )
    assert {leaf.status for name, leaf in leaves.items() if "pooler" in name} == {"same"}
    assert leaves["bert.embeddings.position_embeddings.weight"].row_ranges == [(0, 128)]
    assert len(str(report).splitlines()) < 30
