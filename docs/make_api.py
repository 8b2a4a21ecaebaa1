"""Writes api.md from the docstrings. Run `python docs/make_api.py` after changing one."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

import paramtree as pt

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

<!-- Made from the docstrings by `python docs/make_api.py`. Edit those, not this file. -->

Every name that `import paramtree as pt` gives. Modules whose names start with an underscore are
private, and may move."""
SECTIONS = ("Functions", "Rules", "Checkpoints and reports", "Errors", "Modules")
PUBLIC_MEMBERS = {
    "Checkpoint": ["origin", "strings", "close"],
    "Leaf": ["shape", "dtype", "size", "nbytes", "read"],
}
"""These classes also have members for the package's own readers and writers."""

DOCTEST = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Examples?):\n((?:  .*\n?|\n)+)", re.M)
LONGEST_LINE = 88


def reference() -> str:
    """Returns the text of the page: an index, the public names, and the records inside reports."""
    package = griffe.load("paramtree", search_paths=[Path(pt.__file__).parents[1]])
    public = {name: _target(package[name]) for name in sorted(pt.__all__, key=str.lower)}
    parts = [INTRODUCTION]
    for section in SECTIONS:
        names = [name for name in public if _section(name) == section]
        parts += [f"## {section}", ", ".join(f"[{name}](#{_anchor(name)})" for name in names)]
        parts += [text for name in names for text in _entry(public[name], section == "Rules")]
    parts.append("## Parts of reports\n\nReports hold these records, which are not imported.")
    reports = [public[name] for name in public if _is_subclass(name, pt.Report)]
    records = _records(reports, {entry.path for entry in public.values()})
    parts += [text for record in records for text in _entry(record, False)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _target(entry: Any) -> Any:
    return entry.final_target if entry.is_alias else entry


def _is_subclass(name: str, base: type) -> bool:
    return inspect.isclass(getattr(pt, name)) and issubclass(getattr(pt, name), base)


def _section(name: str) -> str:
    if inspect.ismodule(getattr(pt, name)):
        return "Modules"
    if not _is_subclass(name, object):
        return "Functions"
    if _is_subclass(name, Exception):
        return "Errors"
    return "Rules" if _is_subclass(name, pt.Rule) else "Checkpoints and reports"


def _anchor(name: str) -> str:
    """Headings that differ only in case would share an anchor, so a function's says what it is."""
    return f"{name.lower()}-function" if _has_namesake(name) else name.lower()


def _has_namesake(name: str) -> bool:
    return name.islower() and name.capitalize() in pt.__all__


def _entry(entry: Any, is_rule: bool, level: str = "###") -> Iterator[str]:
    """Yields the paragraphs on a function, a class or a module."""
    yield f"{level} {entry.name}" + (" (function)" if _has_namesake(entry.name) else "")
    if entry.is_function or is_rule:  # Users call a rule's constructor, and none of its methods.
        yield f"```py\n{_signature(entry)}\n```"
    if entry.is_class and not is_rule:
        yield re.sub(r"\n+- `\w+`: .*(\n  .*)*", "", _markdown(entry))
        yield "\n".join(map(_member, _members(entry)))
        return
    yield _markdown(entry)
    if entry.is_module:
        for name in entry.exports or ():
            yield from _entry(_target(entry[name]), False, "####")


def _signature(entry: Any) -> str:
    """Writes a signature on one line if it fits, and otherwise with a line for each parameter."""
    parts, starred = [], False
    for parameter in entry.parameters:
        stars = {"var_positional": "*", "var_keyword": "**"}.get(parameter.kind.name, "")
        if parameter.kind.name == "keyword_only" and not starred:
            parts.append("*")
        starred = starred or parameter.kind.name in ("keyword_only", "var_positional")
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = "" if stars or parameter.default is None else f" = {parameter.default}"
        if parameter.name not in ("self", "cls"):
            parts.append(stars + parameter.name + annotation + default)
    returns = f" -> {entry.returns}" if entry.is_function else ""
    line = f"{entry.name}({', '.join(parts)}){returns}"
    if len(line) <= LONGEST_LINE:
        return line
    return f"{entry.name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){returns}"


def _markdown(entry: Any) -> str:
    """Turns a docstring's sections into lists, and fences its examples."""

    def section(found: re.Match[str]) -> str:
        body = textwrap.dedent(found[2])
        if found[1] in ("Returns", "Raises"):
            return f"**{found[1]}:** {body}"
        if found[1] in ("Args", "Attributes"):
            return re.sub(r"(?m)^([*\w]+(?:, \w+)*):", r"- `\1`:", body).replace("\n    ", "\n  ")
        return body

    text = SECTION.sub(section, entry.docstring.value) if entry.docstring else ""
    return DOCTEST.sub(r"```pycon\n\g<0>\n```", text)


def _members(entry: Any) -> list[Any]:
    """Lists a class's public members. `Report` alone lists those that all reports have."""
    bases = [base for base in entry.mro() if base.name != "Report"]
    found = {name: x for owner in [*bases[::-1], entry] for name, x in owner.members.items()}
    names = PUBLIC_MEMBERS.get(entry.name, [name for name in found if name[0] != "_"])
    return [found[name] for name in names if found[name].docstring or not found[name].is_function]


def _member(member: Any) -> str:
    """Writes a bullet for a member, from its own docstring or its line in its class's."""
    if member.is_function:
        name = " ".join(_signature(member).split()).replace("( ", "(").replace(", )", ")")
    else:
        name = f"{member.name}: {member.annotation}" if member.annotation else member.name
    line = re.search(rf"(?m)^- `{member.name}`: (.*(\n  .*)*)", _markdown(member.parent))
    said = line[1] if line else _markdown(member).partition("\n\n```")[0]
    return f"- `{name}`" + (f": {' '.join(said.split())}" if said else "")


def _records(holders: list[Any], known: set[str]) -> list[Any]:
    """Finds the classes that the fields of `holders` name, and those that theirs do."""
    found = []
    for member in (member for holder in holders for member in _members(holder)):
        for name in re.findall(r"\b[A-Z]\w+", str(getattr(member, "annotation", ""))):
            named = member.module.members.get(name)
            is_ours = named and (not named.is_alias or named.target_path.startswith("paramtree."))
            if is_ours and named.is_class and _target(named).path not in known:
                known.add(_target(named).path)
                found.append(_target(named))
    return found + _records(found, known) if found else []


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
