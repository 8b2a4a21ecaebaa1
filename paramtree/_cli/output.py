"""Prints reports: fitted and coloured on a terminal, plain in a pipe."""

import json
import os
import sys
from typing import TextIO

from paramtree._core.errors import OverwriteError
from paramtree._rendering.report import Report
from paramtree._rendering.text import to_text


def text_of(report: Report) -> str:
    """Draws a report for stdout: fitted and coloured on a terminal, plain in a pipe."""
    if not sys.stdout.isatty():
        return str(report)
    color = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return to_text(report._blocks(), width=width_of(sys.stdout), color=color)


def width_of(stream: TextIO) -> int | None:
    """Returns the number of columns, or None if the stream is not a terminal that tells."""
    if not stream.isatty():
        return None
    columns = os.environ.get("COLUMNS", "")
    width = int(columns) if columns.isdecimal() else os.get_terminal_size(stream.fileno()).columns
    return width or None


def json_of(report: Report) -> str:
    return json.dumps(report.to_dict(), indent=2, allow_nan=False)


def page_path(text: str) -> str:
    """Checks where `--html` may write. If its name was forgotten, a checkpoint stands there."""
    path = os.path.expanduser(text)
    if not path.lower().endswith((".html", ".htm")) and os.path.isfile(path):
        with open(path, "rb") as file:
            if file.read(14).lower() not in (b"", b"<!doctype html"):
                raise OverwriteError(f"{text} exists, and is no page. Give --html a new name.")
    return path


def write_page(path: str, report: Report) -> None:
    page = report.to_html()
    with open(path, "w", encoding="utf-8") as file:
        file.write(page)
