"""Builds the API reference: fills api.md with an entry for each name that paramtree exports."""

import inspect
import json
import re
from typing import Any

import griffe

import paramtree as pt

SECTIONS = ("Functions", "Rules", "Checkpoints and reports", "Errors", "Modules")
PUBLIC_MEMBERS = {
    "Checkpoint": ["origin", "strings", "close"],
    "Leaf": ["shape", "dtype", "size", "nbytes", "read"],
}
"""These classes also have members for the package's own readers and writers."""

DOCTEST = re.compile(r"^( *)>>> .*(\n\1.+)*", re.MULTILINE)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Appends a mkdocstrings directive for each public name, under its section's heading."""
    if page.file.src_uri != "api.md":
        return markdown
    parts = [markdown]
    for section in SECTIONS:
        parts.append(f"## {section}")
        for name in sorted(name for name in pt.__all__ if _section(name) == section):
            options: dict[str, Any] = {"members": PUBLIC_MEMBERS.get(name)}
            if section == "Rules":  # Users call a rule's constructor, and none of its methods.
                options = {"members": [], "merge_init_into_class": True}
            parts.append(f"::: paramtree.{name}\n    options: {json.dumps(options)}")
    return "\n\n".join(parts)


def _section(name: str) -> str:
    value = getattr(pt, name)
    if inspect.ismodule(value):
        return "Modules"
    if not inspect.isclass(value):
        return "Functions"
    if issubclass(value, Exception):
        return "Errors"
    return "Rules" if issubclass(value, pt.Rule) else "Checkpoints and reports"


class FenceDoctests(griffe.Extension):
    """Puts each `>>>` example in a code fence. Markdown would draw it as a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)
