"""Reads and writes rule files: TOML with a table for each rule. Old versions must still open."""

import dataclasses
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli

from paramtree._core.errors import AccessError, FormatError, MissingPathError, UsageError
from paramtree._rules.rules import Drop, Map, Rename, Resize, Rule, choose
from paramtree._rules.shorthands import Conv, Linear, Norm

VERSION = 1
KINDS = {kind.__name__.lower(): kind for kind in (Rename, Drop, Map, Resize, Linear, Conv, Norm)}


def read_rules(path: str | os.PathLike[str]) -> list[Rule]:
    r"""Reads the rules in a TOML file.

    >>> from pathlib import Path
    >>> _ = Path("rules.toml").write_text('[[rule]]\nkind = "drop"\npattern = "head/.*"')
    >>> read_rules("rules.toml")
    [Drop("head/.*")]
    """
    document = _parse(path)
    version = document.get("version", VERSION)
    if str(version) not in (f"{VERSION}", f"{VERSION}.0"):
        newer = isinstance(version, int) and version > VERSION
        fix = "Upgrade paramtree" if newer else f"Write version = {VERSION}"
        raise FormatError(
            path, f"it has version {version!r}, and this release reads {VERSION}", fix
        )
    tables = document.get("rule", [])
    tables = [tables] if isinstance(tables, dict) else tables
    if "kind" in document and not tables:  # A single rule, without a heading.
        tables, document = [{k: v for k, v in document.items() if k != "version"}], {}
    where = "at the top"
    try:
        for key in document:
            choose(key, ("version", "rule"), "key of a rule file")
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise UsageError("`rule` must be a table", "Start each rule with [[rule]]")
        rules = []
        for number, table in enumerate(tables, 1):
            where = f"in rule {number}"
            rules.append(_rule(dict(table)))
    except UsageError as error:
        raise FormatError(path, f"{where}, {error.cause}", error.fix or "Correct it") from None
    if not rules:
        raise FormatError(path, "it has no rules", "Start each rule with [[rule]]")
    return rules


def _parse(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a TOML file, also as it is after pasting from a web page."""
    try:
        data = Path(path).expanduser().read_bytes()
    except FileNotFoundError:
        raise MissingPathError(path, "there is no such rule file", "Check the path") from None
    except OSError as error:
        raise AccessError(f"{path}: {error.strerror}. Give a rule file that can be read.") from None
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError:
        raise FormatError(path, "it is not UTF-8 text", "Save the rules as UTF-8") from None
    # Pasting from a page brings code fences, and no-break spaces outside the strings.
    text = re.sub(
        r"""^```\w*$|('.*?'|"(?:\\.|[^"\\\n])*")|\xa0""",
        lambda m: m[1] or " ",
        text,
        flags=re.MULTILINE,
    )
    try:
        return tomli.loads(text)
    except RecursionError:
        raise FormatError(path, "it nests too deeply", "Give a file of rules") from None
    except tomli.TOMLDecodeError as error:
        line, fix = text.split("\n")[error.lineno - 1], "Correct that line"
        if "\\" in line:
            fix = r"Put a regex in single quotes, as in 'a\.b'"
        elif re.search("[\u2018\u2019\u201c\u201d]", line):
            fix = "Type its quotes again, as plain ones"
        elif re.fullmatch(r"\s*\[rule\]\s*", line):
            fix = "Start each rule with [[rule]]"
        raise FormatError(path, f"it is not valid TOML: {error}", fix) from None


def _rule(table: dict[str, Any]) -> Rule:
    every_key = {field.name for kind in KINDS.values() for field in dataclasses.fields(kind)}
    if "kind" not in table:
        for key in table.keys() - every_key:
            choose(key, ["kind", *sorted(every_key)], "key of a rule")
        raise UsageError("`kind` is missing", f"Give one of {', '.join(KINDS)}")
    word = str(table.pop("kind")).strip().lower()
    choose(word, KINDS, "kind of rule")
    fields = dataclasses.fields(KINDS[word])
    for key in table:
        choose(key, [field.name for field in fields], f"key of a {word} rule")
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in table:
            raise UsageError(f"`{field.name}` is missing", f"A {word} rule needs it")
    return KINDS[word](**table)


def to_toml(rules: Iterable[Rule]) -> str:
    """Writes rules as the text of a rule file."""
    lines = [f"version = {VERSION}"]
    for rule in rules:
        lines += ["", "[[rule]]", f'kind = "{type(rule).__name__.lower()}"']
        lines += [f"{key} = {_value(value)}" for key, value in rule.arguments().items()]
    return "\n".join(lines) + "\n"


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {length}" for key, length in value.items()) + " }"
    if isinstance(value, str) and "\\" in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
