"""Checks the arguments of rules, with errors that name the argument."""

import operator
import reprlib
import sys
from collections.abc import Iterable
from typing import Any, cast

from paramtree._core.errors import UsageError
from paramtree._core.names.names import nearest, quoted
from paramtree._core.names.patterns import AllBut, compile_pattern
from paramtree._rules.basic.templates import MOST_NAMES


def expect(value: object, kind: Any, name: str, wanted: str) -> None:
    """Raises unless the argument `name` is of some type, which `wanted` describes."""
    if not isinstance(value, kind):
        raise UsageError(f"`{name}` must be {wanted}, not {value!r}")


def check_pattern(pattern: Any) -> None:
    """Raises unless a rule's pattern is a regex, an NNX filter, or `all_but` of some."""
    if not (callable(pattern) or isinstance(pattern, AllBut)):
        compile_pattern(pattern)


def number(value: Any, name: str) -> float:
    """Returns the argument `name` as a Python number, and raises unless it is a finite one."""
    plain = value.item() if getattr(value, "shape", None) == () else value
    if type(plain) not in (int, float) or not abs(plain) <= sys.float_info.max:
        raise UsageError(f"`{name}` must be a number, not {reprlib.repr(value)}")
    return cast(float, plain)


def choose(word: object, choices: Iterable[str], what: str) -> None:
    """Raises unless `word` is among the choices, and suggests the nearest."""
    choices = list(choices)
    if not isinstance(word, str) or word not in choices:
        near = nearest(str(word).lower(), choices, 1)
        fix = f"Did you mean {quoted(near)}? " if near else ""
        raise UsageError(f"{word!r} is no {what}", f"{fix}The choices are {quoted(choices, 20)}")


def integer(value: Any, name: str) -> int:
    """Returns the argument `name` as a Python integer, or raises."""
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise UsageError(f"`{name}` takes integers, not {reprlib.repr(value)}")


def integers(value: Any, name: str) -> int | list[int]:
    """Returns the argument `name` as an integer or a list of them, or raises."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) or (isinstance(value, range) and not value[MOST_NAMES:]):
        return [integer(item, name) for item in value]
    return integer(value, name)


def is_pair(value: Any) -> bool:
    """Says whether a value is two positive integers, such as a height and a width."""
    has_two = isinstance(value, list | tuple) and len(value) == 2
    return has_two and all(type(side) is int and side > 0 for side in value)


def pair(value: Any, name: str, wanted: str) -> tuple[int, ...] | None:
    """Returns the argument `name` as two positive integers or None, or raises."""
    if value is None:
        return None
    if not is_pair(value):
        raise UsageError(f"`{name}` must be {wanted}, not {value!r}")
    return tuple(value)


def name_list(value: Any, name: str) -> str | list[str]:
    """Returns the argument `name` as one template or a list of them, or raises."""
    if isinstance(value, str):
        return value
    expect(value, list | tuple, name, "a list of names")
    for item in value:
        expect(item, str, name, "a list of names")
    if not value:
        raise UsageError(f"`{name}` is empty", "List the names")
    return list(value)
