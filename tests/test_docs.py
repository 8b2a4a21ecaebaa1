"""Runs the examples of each page in order, and compares what they print with what it shows.

A `python` block prints the `text` block that follows it. In a `console` block, each `$` line prints
the lines below it. `<!-- not run -->` skips the next block.
"""

import contextlib
import io
import re
import shlex
from pathlib import Path

import pytest

import paramtree as pt
from paramtree._cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
BLOCK = re.compile(
    r"(?P<skip><!-- not run -->\s*)?```(?P<kind>\w+)\n(?P<code>.*?)```"
    r"(\n\n```text\n(?P<shown>.*?)```)?",
    re.DOTALL,
)


def examples(page):
    """Runs a page, and gives each place that shows output with what was really printed."""
    scope = {"__name__": "example"}
    for block in BLOCK.finditer(page):
        if block["skip"] or block["kind"] not in ("python", "console"):
            continue
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            if block["kind"] == "python":
                exec(block["code"], scope)
            for line in re.findall(r"^\$ (paramtree .*)", block["code"], re.MULTILINE):
                print("$", line)
                assert main(shlex.split(line)[1:]) < 2
        group = "code" if block["kind"] == "console" else "shown"
        if block[group] is not None:
            yield block.span(group), printed.getvalue()


@pytest.mark.parametrize(
    "path",
    [*PAGES, pytest.param(ROOT / "README.md", marks=pytest.mark.models)],
    ids=lambda path: path.name,
)
def test_examples_print_what_the_page_shows(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = path.read_text(encoding="utf-8")
    for (start, stop), printed in examples(page):
        assert printed == page[start:stop]


def test_links_lead_somewhere_and_every_public_name_is_in_the_manual():
    texts = {path: path.read_text(encoding="utf-8") for path in [*PAGES, ROOT / "README.md"]}
    for path, text in texts.items():
        for target in re.findall(r"\]\((?!http|#)([^)#\s]+)", text):
            assert (path.parent / target).exists(), f"{path.name}: {target}"
    manual = "".join(texts.values())
    assert [name for name in pt.__all__ if not re.search(rf"\b{name}\b", manual)] == []
