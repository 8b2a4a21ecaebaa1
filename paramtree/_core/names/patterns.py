"""Selects names by pattern. A pattern is a regex that must match a whole name."""

import re
from collections.abc import Collection, Iterable

from paramtree._core.errors import UsageError
from paramtree._core.names.boxes import bare_names
from paramtree._core.names.names import natural_order, nearest, prefixes, quoted

Pattern = str | re.Pattern[str]
Patterns = Pattern | Iterable[Pattern]


def compile_pattern(pattern: Pattern) -> re.Pattern[str]:
    """Compiles a pattern, or says how to mend it."""
    if isinstance(pattern, re.Pattern):
        return pattern
    if not isinstance(pattern, str):
        raise UsageError(f"A pattern is a regex in a string, not {pattern!r}.")
    try:
        return re.compile(pattern)
    except re.error as error:
        glob = pattern.startswith("*")
        fix = "Write '.*' for any text" if glob else "Put a backslash before a literal ( [ + * or ?"
        raise UsageError(f"{quoted([pattern])} is not a valid regex: {error}", fix) from None


def check_and_compile_patterns(patterns: Patterns) -> list[re.Pattern[str]]:
    """Compiles one pattern or several, refusing those that could never match a name.

    >>> check_and_compile_patterns("head/.*")
    [re.compile('head/.*')]
    """
    if isinstance(patterns, str) or not isinstance(patterns, Iterable):
        patterns = [patterns]
    compiled = [compile_pattern(pattern) for pattern in patterns]
    for pattern in compiled:
        if pattern.pattern.startswith("/"):
            raise UsageError(
                f"The pattern {quoted([pattern.pattern])} starts with '/', which names do not. "
                f"Write {quoted([pattern.pattern.lstrip('/')])}."
            )
    return compiled


def matching(patterns: Iterable[re.Pattern[str]], names: Collection[str]) -> set[str]:
    """Returns the names that any pattern matches, with or without the `/value` of a box."""
    found: set[str] = set()
    boxed = bare_names(names) if patterns else {}
    for pattern in patterns:
        found.update(filter(pattern.fullmatch, names))
        found.update(name for name, bare in boxed.items() if pattern.fullmatch(bare))
    return found


def select(names: Collection[str], only: Patterns) -> set[str]:
    """Returns the names that `only` matches. A pattern that matches none is an error."""
    selected: set[str] = set()
    for pattern in check_and_compile_patterns(only):
        if not (found := matching([pattern], names)):
            raise UsageError(f"The filter {no_match(pattern, names)}")
        selected |= found
    return selected


def no_match(pattern: re.Pattern[str], names: Collection[str]) -> str:
    """Says that a pattern matches no name, and what was probably meant.

    >>> print(no_match(re.compile("haed/.*"), ["head/bias", "pos"]))
    'haed/.*' matches no name; did you mean 'head/.*' ('head/bias')?
    """
    text = pattern.pattern
    for repair in _repairs(text, names):
        try:
            found = matching([re.compile(repair)], names)
        except re.error:
            continue
        if found:
            examples = "" if found == {repair} else f" ({quoted(natural_order(found), 2)})"
            return f"{quoted([text])} matches no name; did you mean {quoted([repair])}{examples}?"
    near = nearest(text.replace("\\", ""), names) or natural_order(names)[:3]
    hint = f"The nearest names are {quoted(near)}" if near else "There are no names"
    return f"{quoted([text])} matches no name. {hint}."


def _repairs(text: str, names: Collection[str]) -> Iterable[str]:
    """Yields the patterns that the user may have meant, likeliest first."""
    text = re.sub(r"(?<![.\])\\])(?<!\\[dsw])\*", ".*", text)  # A shell's star.
    yield from (text, f"{text}/.*", f"{text}.*", f".*/{text}", f".*{text}.*")
    words = sorted({word for name in names for word in re.findall(r"[A-Za-z_]+", name)})
    corrected = re.sub(
        r"(?<!\\)[A-Za-z_]{2,}", lambda word: [*nearest(word[0], words, 1), word[0]][0], text
    )
    yield from (corrected, f"{corrected}/.*", f".*/{corrected}")
    for prefix in prefixes(text)[:1]:
        yield text[len(prefix) + 1 :]
