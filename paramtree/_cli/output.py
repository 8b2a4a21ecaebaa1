"""Prints reports: fitted and coloured on a terminal, plain in a pipe."""

import os
import shutil
import sys

from paramtree._core.errors import OverwriteError
from paramtree._rendering.report import Report
from paramtree._rendering.text import to_text


def text_of(report: Report) -> str:
    """Draws a report for stdout: fitted and coloured on a terminal, plain in a pipe."""
    if not sys.stdout.isatty():
        return str(report)
    color = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return to_text(report._blocks(), width=terminal_width(), color=color)


def terminal_width() -> int | None:
    """Returns the number of columns, or None if the terminal does not tell."""
    return shutil.get_terminal_size(fallback=(0, 0)).columns or None


def page_path(text: str) -> str:
    """Checks where `--html` may write. If its name was forgotten, a checkpoint stands there."""
    path = os.path.expanduser(text)
    if not path.lower().endswith((".html", ".htm")) and os.path.isfile(path):
        with open(path, "rb") as file:
            if file.read(14).lower() not in (b"", b"<!doctype html"):
                raise OverwriteError(f"{text} exists, and is no page. Give --html a new name.")
    return path
