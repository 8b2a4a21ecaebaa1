"""Runs the examples of each page in order, and compares what they print with what it shows.

A `python` block prints the `text` block that follows it. In a `console` block, each `$` line prints
the lines below it. `<!-- not run -->` skips the next block.
"""

import contextlib
import inspect
import io
import re
import runpy
import shlex
from pathlib import Path

import pytest

import paramtree as pt
from paramtree._cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
API = ROOT / "docs" / "api.md"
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
    for library in re.findall(r"^import (torch|transformers|peft)$", page, re.MULTILINE):
        pytest.importorskip(library)
    for (start, stop), printed in examples(page):
        assert printed == page[start:stop]


def test_links_to_files_lead_somewhere():
    for path in [*PAGES, ROOT / "README.md", ROOT / "CONTRIBUTING.md"]:
        for target in re.findall(r"\]\((?!http|#)([^)#\s]+)", path.read_text(encoding="utf-8")):
            assert (path.parent / target).exists(), f"{path.name}: {target}"


def test_the_files_that_the_architecture_names_exist():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    names = re.findall(r"`([\w/]+(?:/|\.pyi?))`", page)
    assert names
    assert [name for name in names if not (Path(pt.__file__).parent / name).exists()] == []


def test_the_manual_mentions_every_public_function_and_rule():
    manual = "".join(path.read_text(encoding="utf-8") for path in PAGES if path != API)
    values = {name: getattr(pt, name) for name in pt.__all__}
    names = [name for name, value in values.items() if inspect.isfunction(value) or is_rule(value)]
    assert {"diff", "Linear"} <= set(names)
    assert [name for name in names if not re.search(rf"\b{name}\b", manual)] == []


def is_rule(value):
    return inspect.isclass(value) and issubclass(value, pt.Rule)


def test_the_api_reference_is_what_the_docstrings_say():
    pytest.importorskip("griffe")
    expected = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["reference"]()
    assert API.read_text(encoding="utf-8") == expected, "Run: python docs/make_api.py"


def test_the_api_reference_has_every_public_name_and_argument():
    page = API.read_text(encoding="utf-8")
    entries = dict(re.findall(r"^### (\w+)(.*?)(?=^### |\Z)", page, re.MULTILINE | re.DOTALL))
    assert [name for name in pt.__all__ if name not in entries] == []
    for name in pt.__all__:
        if inspect.isfunction(function := getattr(pt, name)):
            arguments = inspect.signature(function).parameters
            assert [x for x in arguments if f"{x}: " not in entries[name]] == [], name
