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
from paramtree._core.names.patterns import AllBut
from paramtree._rules.basic.arguments import choose
from paramtree._rules.basic.combining import Combine
from paramtree._rules.basic.rules import Drop, Map, Rename, Resize, Rule, check_rules
from paramtree._rules.basic.shorthands import Conv, Linear, Norm
from paramtree._rules.basic.slices import Concat, Split, Take
from paramtree._rules.folding.dequantize import Dequantize
from paramtree._rules.folding.lora import FoldLora
from paramtree._rules.folding.weight_norm import FoldWeightNorm
from paramtree._storage.urls import without_secrets

VERSION = 3
_VERSION_1_KINDS = (Rename, Drop, Map, Resize, Linear, Conv, Norm)
_VERSION_2_KINDS = (Combine, Concat, Split, Take, Dequantize, FoldLora, FoldWeightNorm)
_KEY_VERSIONS = {"scale": 2, "offset": 2, "flip": 2, "tied": 3}
KINDS: dict[str, type[Rule]] = {
    kind.__name__.lower(): kind for kind in (*_VERSION_1_KINDS, *_VERSION_2_KINDS)
}


def read_rules(path: str | os.PathLike[str]) -> list[Rule]:
    r"""Reads the rules in a TOML file.

    >>> from pathlib import Path
    >>> _ = Path("rules.toml").write_text('[[rule]]\nkind = "drop"\npattern = "head/.*"')
    >>> read_rules("rules.toml")
    [Drop("head/.*")]
    """
    document = _parse(path)
    version = document.get("version", VERSION)
    if str(version).removesuffix(".0") not in map(str, range(1, VERSION + 1)):
        newer = isinstance(version, int) and version > VERSION
        fix = "Upgrade paramtree" if newer else f"Write version = {VERSION}"
        raise FormatError(
            path, f"it has version {version!r}, and this release reads up to {VERSION}", fix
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
    if "rule" not in document and not rules:
        raise FormatError(path, "it has no rules", "Start each rule with [[rule]]")
    return rules


def _parse(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a TOML file, also as it is after pasting from a web page."""
    try:
        data = Path(path).expanduser().read_bytes()
    except FileNotFoundError:
        shown = without_secrets(path)
        raise MissingPathError(shown, "there is no such rule file", "Check the path") from None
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
    except ValueError:
        raise FormatError(path, "it has a number with thousands of digits", "Correct it") from None


def _rule(table: dict[str, Any]) -> Rule:
    every_key = {field.name for kind in KINDS.values() for field in dataclasses.fields(kind)}
    if "kind" not in table:
        for key in table.keys() - every_key:
            choose(key, ["kind", *sorted(every_key)], "key of a rule")
        raise UsageError("`kind` is missing", f"Give one of {', '.join(KINDS)}")
    word = str(table.pop("kind")).strip().lower()
    joined = re.sub("[-_ ]", "", word)  # As in "fold_lora".
    word = joined if joined in KINDS else word
    choose(word, KINDS, "kind of rule")
    fields = dataclasses.fields(KINDS[word])
    for key in table:
        choose(key, [field.name for field in fields], f"key of a {word} rule")
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in table:
            raise UsageError(f"`{field.name}` is missing", f"A {word} rule needs it")
    if "indices" in table:
        table["indices"] = _indices(table["indices"])
    return KINDS[word](**table)


def _indices(value: Any) -> Any:
    """Reads a range from a table of its ends, and a slice from text such as `"1:"`."""
    if (
        isinstance(value, str)
        and re.fullmatch(r"(\s*(-?[0-9]+\s*)?(:|$)){2,3}", value)
        and ":" in value
    ):
        return slice(*(int(end) if end.strip() else None for end in value.split(":")[:3]))
    if isinstance(value, dict):
        for key in value:
            choose(key, ("start", "stop", "step"), "key of a range")
        try:
            return range(value.get("start", 0), value["stop"], value.get("step", 1))
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"{value} is no range", "Write { start = 1, stop = 9 }") from None
    return value


def write_rules(path: str | os.PathLike[str], rules: Rule | Iterable[Rule]) -> None:
    """Writes rules to a TOML file that `read_rules` and `--rules` read.

    Args:
        path: The file to write. One that exists is replaced.
        rules: Any rules but those that hold a Python function.

    >>> write_rules("rules.toml", [Take("pos", range(1, 197), axis=1)])
    >>> read_rules("rules.toml")
    [Take("pos", range(1, 197), axis=1)]
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError("write_rules takes the path first", "Call write_rules(path, rules)")
    text = to_toml(check_rules(rules))
    try:
        Path(path).expanduser().write_text(text, encoding="utf-8")
    except OSError as error:
        raise AccessError(f"{path}: {error.strerror}. Give a file that can be written.") from None


def to_toml(rules: Iterable[Rule]) -> str:
    """Writes rules as the text of a rule file, with the lowest version that can hold them."""
    version, lines = 1, []
    for rule in rules:
        arguments = rule.arguments()
        if any(callable(x) or isinstance(x, AllBut) for x in arguments.values()):
            raise UsageError(
                f"{rule} has a Python function or a filter, which a rule file cannot hold",
                'Use a regex, a layout, `scale` or "sum" in its place, or keep it in Python',
            )
        since = 1 if isinstance(rule, _VERSION_1_KINDS) else 2
        version = max(version, since, *(_KEY_VERSIONS.get(key, 1) for key in arguments))
        lines += ["", "[[rule]]", f'kind = "{type(rule).__name__.lower()}"']
        lines += [f"{key} = {_value(value)}" for key, value in arguments.items()]
    return "\n".join([f"version = {version}", *(lines or ["rule = []"])]) + "\n"


def _value(value: Any) -> str:
    if isinstance(value, range):
        value = {"start": value.start, "stop": value.stop, "step": value.step}
    if isinstance(value, slice):
        ends = (value.start, value.stop, value.step)
        value = ":".join("" if end is None else str(end) for end in ends).removesuffix(":")
    if isinstance(value, Mapping):
        pairs = (f"{key if key.isascii() else _value(key)} = {n}" for key, n in value.items())
        return "{ " + ", ".join(pairs) + " }"
    if isinstance(value, str) and "\\" in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
