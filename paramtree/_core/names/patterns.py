"""Selects names by pattern.

A pattern is a regex that must match a whole name, an NNX filter, or `all_but` of some others. The
last two become regexes once the names are known, so most code sees only regexes.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Protocol

from paramtree._core.errors import UsageError
from paramtree._core.names.boxes import BOX, bare_names
from paramtree._core.names.names import natural_order, nearest, prefixes, quoted

Pattern = str | re.Pattern[str]
Filter = Callable[..., Any]
"""A type of NNX variable, or a predicate of a path and a variable."""

_MISSPELT = 70
"""How alike, out of 100, a word must be to pass for a slip. "haed" and "head" score 75."""


@dataclasses.dataclass(frozen=True, repr=False)
class AllBut:
    """Matches the names that none of some patterns match."""

    patterns: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"all_but({', '.join(map(_spelled, self.patterns))})"


Patterns = Pattern | Filter | AllBut | Iterable[Pattern | Filter | AllBut]


class Filterable(Protocol):
    """A checkpoint, which knows what an NNX filter picks if it is a tree of NNX variables."""

    @property
    def pick(self) -> Callable[[Filter], set[str]] | None: ...


def all_but(*patterns: Patterns) -> AllBut:
    """Makes a pattern for every name that none of these regexes or NNX filters match.

    >>> import paramtree as pt
    >>> tree = {"body": 1.0, "head": {"bias": 1.0, "kernel": 1.0}}
    >>> [leaf.name for leaf in pt.overview(tree, only=all_but("head/.*")).leaves]
    ['body']
    """
    return AllBut(tuple(pattern for several in patterns for pattern in listed(several)))


def listed(patterns: Patterns) -> list[Any]:
    """Makes a list of one pattern or several."""
    if isinstance(patterns, str) or not isinstance(patterns, Iterable):
        return [patterns]
    return list(patterns)


def compile_pattern(pattern: Pattern) -> re.Pattern[str]:
    """Compiles a regex, or says how to mend it."""
    if isinstance(pattern, re.Pattern) and isinstance(pattern.pattern, str):
        return pattern
    if not isinstance(pattern, str):
        raise UsageError(f"A pattern here is a regex in a string, not {_spelled(pattern)}.")
    try:
        return re.compile(pattern)
    except (OverflowError, RecursionError):
        raise UsageError(f"{quoted([pattern[:80]])} is too large a regex", "Simplify it") from None
    except re.error as error:
        glob = pattern.startswith("*")
        fix = "Write '.*' for any text" if glob else "Put a backslash before a literal ( [ + * or ?"
        raise UsageError(f"{quoted([pattern])} is not a valid regex: {error}", fix) from None


def check_and_compile_patterns(patterns: Patterns) -> list[re.Pattern[str]]:
    """Compiles one regex or several, refusing those that could never match a name.

    >>> check_and_compile_patterns("head/.*")
    [re.compile('head/.*')]
    """
    compiled = [compile_pattern(pattern) for pattern in listed(patterns)]
    for pattern in compiled:
        if pattern.pattern.startswith("/"):
            raise UsageError(
                f"The pattern {quoted([pattern.pattern])} starts with '/', which names do not. "
                f"Write {quoted([pattern.pattern.lstrip('/')])}."
            )
    return compiled


def as_regexes(
    patterns: Patterns, names: Collection[str], *trees: Filterable
) -> list[re.Pattern[str]]:
    """Turns patterns of any kind into regexes.

    `names` are those that they are meant for, and `trees` the checkpoints to ask about a filter.
    A type of variable that the trees lack gives no regex, since it cannot be a slip.
    """
    regexes = []
    for pattern in listed(patterns):
        if type(pattern).__name__ == "Not" and callable(pattern):
            pattern = all_but(pattern.predicate)  # So that it also takes what only a file has.
        if isinstance(pattern, AllBut):
            inner = as_regexes(pattern.patterns, names, *trees)
            spared = _any_of(name.removesuffix(f"/{BOX}") for name in select(names, inner))
            regexes.append(re.compile(rf"(?s)(?!{spared}(/{BOX})?\Z).*"))
        elif not callable(pattern):
            regexes += check_and_compile_patterns([pattern])
        elif picked := _picked(pattern, trees):
            regexes.append(re.compile(_any_of(picked)))
        elif not isinstance(pattern, type) and not hasattr(pattern, "type"):  # nnx.OfType has it.
            raise UsageError(f"The filter {_spelled(pattern)} picks no variable. Correct it.")
    return regexes


def _picked(pattern: Filter, trees: Iterable[Filterable]) -> set[str]:
    pickers = [tree.pick for tree in trees if tree.pick is not None]
    if not pickers:
        raise UsageError(
            f"{_spelled(pattern)} is an NNX filter, and there are no NNX variables here: files "
            "and plain dicts do not keep their types. Pass the module or its state, or a regex."
        )
    return set().union(*(pick(pattern) for pick in pickers))


def _any_of(names: Iterable[str]) -> str:
    """Writes a regex for exactly these names. Shared keys stand once, which keeps it quick.

    >>> _any_of(["a/x", "a/y", "b"])
    '(?:a/(?:x|y)|b)'
    """
    below = defaultdict(list)
    for name in sorted(names):
        key, slash, rest = name.partition("/")
        below[key + slash].append(rest)
    options = [re.escape(k) + (_any_of(x) if k.endswith("/") else "") for k, x in below.items()]
    return f"(?:{'|'.join(options or ['(?!)'])})"


def _spelled(pattern: object) -> str:
    return getattr(pattern, "__name__", None) or repr(pattern)


def matching(patterns: Iterable[re.Pattern[str]], names: Collection[str]) -> set[str]:
    """Returns the names that any regex matches, with or without the `/value` of a box."""
    found: set[str] = set()
    boxed = bare_names(names) if patterns else {}
    for pattern in patterns:
        found.update(filter(pattern.fullmatch, names))
        found.update(name for name, bare in boxed.items() if pattern.fullmatch(bare))
    return found


def select(names: Collection[str], only: Patterns, *trees: Filterable) -> set[str]:
    """Returns the names that `only` matches. A pattern that matches none is an error."""
    selected: set[str] = set()
    for pattern in listed(only):
        found = matching(as_regexes([pattern], names, *trees), names)
        if not found and isinstance(pattern, str | re.Pattern):
            raise UsageError(f"The filter {no_match(compile_pattern(pattern), names)}")
        if not found:
            raise UsageError(f"The filter {_spelled(pattern)} picks no leaf. Correct it.")
        selected |= found
    return selected


def no_match(pattern: re.Pattern[str], names: Collection[str]) -> str:
    """Says that a regex matches no name, and what was probably meant.

    >>> print(no_match(re.compile("haed/.*"), ["head/bias", "pos"]))
    'haed/.*' matches no name; did you mean 'head/.*' ('head/bias')?
    """
    text = pattern.pattern
    repair, found = near_miss(pattern, names)
    if found:
        examples = "" if found == {repair} else f" ({quoted(natural_order(found), 2)})"
        return f"{quoted([text])} matches no name; did you mean {quoted([repair])}{examples}?"
    near = nearest(text.replace("\\", ""), names) or natural_order(names)[:3]
    hint = f"The nearest names are {quoted(near)}" if near else "There are no names"
    return f"{quoted([text])} matches no name. {hint}."


def near_miss(pattern: re.Pattern[str], names: Collection[str]) -> tuple[str, set[str]]:
    """Finds the likeliest repair of a regex that matches no name, and the names that it matches."""
    for repair in dict.fromkeys(_repairs(pattern.pattern, names)):
        try:
            found = matching([re.compile(repair)], names)
        except re.error:
            continue
        if found:
            return repair, found
    return pattern.pattern, set()


def _repairs(text: str, names: Collection[str]) -> Iterator[str]:
    """Yields the regexes that the user may have meant, likeliest first."""
    text = re.sub(r"(?<![.\])\\])(?<!\\[dsw])\*", ".*", text)  # A shell's star.
    words = {word.lower(): word for word in sorted(re.findall(r"[A-Za-z_]+", " ".join(names)))}

    def corrected(word: re.Match[str]) -> str:
        near = nearest(word[0].lower(), words, 1, _MISSPELT)
        return words[near[0]] if near else word[0]

    spellings = [text, re.sub(r"(?<!\\)[A-Za-z_]{2,}", corrected, text)]
    spellings += [re.sub(r"\\\.|/", "[./]", spelling) for spelling in spellings]
    for x in spellings:
        yield from (x, f"{x}/.*", f"{x}.*", f".*/{x}", f".*{x}.*")
    for x in spellings[:2]:
        for prefix in prefixes(x.removesuffix(".*").removesuffix("/"))[:2]:
            yield from (x[len(prefix) + 1 :], f"{x[len(prefix) + 1 :]}/.*")
