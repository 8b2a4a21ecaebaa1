"""Orders, splits, nests and looks up names. A name is a leaf's keys joined by `/`."""

import functools
import numbers
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from paramtree._core.errors import UnknownNameError, UsageError, printable

NUMBER = re.compile(r"([0-9]+)")
_BOUNDARY = re.compile(r"[/.]")


def natural_key(name: str) -> str:
    """Returns a sort key that orders the numbers in a name by value.

    >>> sorted(["block_10", "block_2"], key=natural_key)
    ['block_2', 'block_10']
    """
    if "." in name:
        return ".".join(map(_padded, name.replace("/", "\0").split(".")))
    return "\0".join(map(_padded, name.split("/")))


@functools.lru_cache(maxsize=1 << 14)  # Keys repeat, even where names do not.
def _padded(key: str) -> str:
    return NUMBER.sub(lambda number: number[0].zfill(20), key)


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorts names so that `block_2` comes before `block_10`."""
    return sorted(names, key=natural_key)


def family_of(name: str) -> str:
    """Returns what the names of one leaf in all repeated layers share.

    >>> family_of("block_11/ln2/scale")
    'block_#/ln#/scale'
    """
    return NUMBER.sub("#", name)


def without_numbers(name: str) -> str:
    """Returns what numbered siblings share, also with a first one that has no number.

    >>> without_numbers("block_11/linear_1"), without_numbers("block/linear")
    ('block/linear', 'block/linear')
    """
    return re.sub("_?[0-9]+", "", name)


def prefixes(name: str) -> list[str]:
    """Lists the modules around a leaf, outermost first. Dots nest as slashes do.

    >>> prefixes("params/h.0.weight")
    ['params', 'params/h', 'params/h.0']
    """
    return [name[: match.start()] for match in _BOUNDARY.finditer(name)]


def last_key(name: str) -> str:
    """Returns a name's last key with the separator before it, or nothing if it has one key.

    >>> last_key("params/h.0.weight"), last_key("step")
    ('.weight', '')
    """
    cut = max(name.rfind("/"), name.rfind("."))
    return name[cut:] if cut >= 0 else ""


def split_last(name: str) -> tuple[str, str]:
    """Splits a name before its last key, leaving the separator with the start.

    >>> split_last("params/h.0.weight"), split_last("step")
    (('params/h.0.', 'weight'), ('', 'step'))
    """
    cut = max(name.rfind("/"), name.rfind(".")) + 1
    return name[:cut], name[cut:]


def parent_of(name: str) -> str:
    """Returns the module that a name is in, which is empty at the top level."""
    return split_last(name)[0][:-1]


def modules_of(names: Iterable[str]) -> set[str]:
    """Returns the `prefixes` of all the names, without splitting any module twice."""
    modules: set[str] = set()
    for name in names:
        while end := last_key(name):
            name = name[: -len(end)]
            if name in modules:
                break
            modules.add(name)
    return modules


def at_depth(name: str, depth: int) -> str:
    """Shortens a name to its first `depth` keys.

    >>> at_depth("params/h.0.weight", 2), at_depth("step", 2)
    ('params/h', 'step')
    """
    return [*prefixes(name), name][:depth][-1]


def check_depth(depth: int | None) -> None:
    """Refuses a user's `depth` that `at_depth` could not take."""
    if depth is not None and not (isinstance(depth, numbers.Integral) and depth >= 1):
        raise UsageError(f"A depth counts keys, so it is 1 or more, not {depth!r}.")


def split_at_layer(name: str) -> tuple[str, str]:
    """Splits a name after its first numbered module, or else before its last key.

    >>> split_at_layer("h.3.mlp.weight"), split_at_layer("params/head/bias")
    (('h.3', 'mlp.weight'), ('params/head', 'bias'))
    """
    modules = prefixes(name) or [""]
    layer = next((module for module in modules if module[-1:].isdigit()), modules[-1])
    return layer, name[len(layer) + 1 :] if layer else name


def common_start(names: Sequence[str]) -> str:
    """Returns the text that all the names start with."""
    return os.path.commonprefix(names)  # noqa: RUF071


def nearest(word: str, choices: Iterable[str], limit: int = 3, least: int = 50) -> list[str]:
    """Returns the choices that are at `least` so like `word`, out of 100, best first."""
    from rapidfuzz import fuzz, process  # Only errors pay for this import.

    found = process.extract(word, list(choices), scorer=fuzz.ratio, limit=limit, score_cutoff=least)
    return [choice for choice, _, _ in found]


def quoted(names: Sequence[str], limit: int = 3) -> str:
    """Lists the first few names in quotes, for a message.

    >>> quoted(["a", "b", "c", "d"], limit=2)
    "'a', 'b' and 2 more"
    """
    return and_more([f"'{printable(name)}'" for name in names[:limit]], limit, len(names))


def and_more(texts: Sequence[str], limit: int = 3, total: int | None = None) -> str:
    """Lists the first few texts, and counts the rest of them or of a larger `total`.

    >>> and_more(["a", "b", "c"], limit=2)
    'a, b and 1 more'
    """
    shown, rest = ", ".join(texts[:limit]), (total or len(texts)) - limit
    return f"{shown} and {rest:,} more" if rest > 0 else shown


def unknown_name(name: str, names: Iterable[str], where: str) -> UnknownNameError:
    """Makes the error for a name that `where` lacks, with the nearest leaves and subtrees."""
    known = {part for full in names for part in (*prefixes(full), full)}
    inner = natural_order(full for full in known if full.endswith(f"/{name}"))
    if near := inner[:3] or nearest(name, sorted(known)):
        hint = f"The nearest names are {quoted(near)}"
    elif top := natural_order(full for full in known if not prefixes(full)):
        hint = f"Its top level has {quoted(top, 8)}"
    else:
        hint = "It is empty"
    return UnknownNameError(f"{printable(where)} has no {quoted([name])}. {hint}.")


def name_clash(name: str, first: Sequence[object], second: Sequence[object]) -> UsageError:
    """Makes the error for two key paths that join to the same name."""
    a, b = ("".join(f"[{key!r}]" for key in path) for path in (first, second))
    return UsageError(
        f"Two leaves are named {quoted([name])}: tree{a} and tree{b}", "Rename one of these keys"
    )


def nest(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Builds nested dicts from (name, value) pairs, splitting each name on `/`.

    >>> nest([("a/b", 1), ("c", 2)])
    {'a': {'b': 1}, 'c': 2}
    """
    root: dict[str, Any] = {}
    nodes = {id(root)}  # A leaf may itself be a dict.
    for name, value in items:
        *parents, last = name.split("/")
        node = root
        for depth, key in enumerate(parents, 1):
            if key not in node:
                node[key] = {}
                nodes.add(id(node[key]))
            node = node[key]
            if id(node) not in nodes:
                raise _used_twice("/".join(parents[:depth]), "a leaf and a subtree")
        if last in node:
            raise _used_twice(
                name, "a leaf and a subtree" if id(node[last]) in nodes else "two leaves"
            )
        node[last] = value
    return root


def _used_twice(name: str, what: str) -> UsageError:
    return UsageError(f"{quoted([name])} would name {what}. Rename one of them.")
