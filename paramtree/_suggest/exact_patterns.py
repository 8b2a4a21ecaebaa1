"""Short patterns that match exactly some names, for `Drop` and `dont_load`."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from paramtree._core.names import NUMBER, natural_order, prefixes

_MOST_ROOTS = 32


def escape(text: str) -> str:
    """Escapes text for a regex. Unlike `re.escape`, it touches only special characters."""
    return re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", text)


def exact_patterns(names: Collection[str], within: Iterable[str]) -> list[str]:
    r"""Patterns that match all of `names`, and nothing else in `within`.

    >>> names = ["b2/w", "b3/w", "head/b", "head/w"]
    >>> exact_patterns(names, [*names, "b1/w"])
    ['b(2|3)/.*', 'head/.*']
    """
    others = set(within).difference(names)
    spared = {prefix for name in others for prefix in prefixes(name)}
    roots = {}
    for name in natural_order(names):
        root = next((name[: len(p) + 1] for p in prefixes(name) if p not in spared), name)
        roots[root] = "" if root == name else ".*"
    if not others and len(roots) > _MOST_ROOTS:
        return [".*"]
    scattered, patterns = _by_last_key(roots, others), []
    families = defaultdict(list)
    for root, tail in roots.items():
        parts = NUMBER.split(root)
        families[tuple(parts[::2]), tail].append(parts)
    other_families = {
        tuple(NUMBER.split(x)[::2]) for x in (*others, *(p + s for p in spared for s in "/."))
    }
    for (texts, tail), members in families.items():
        if len(members) > 1 and texts not in other_families:
            patterns.append(r"\d+".join(map(escape, texts)) + tail)
        else:
            patterns += [text + tail for text in _listed(members)]
    return patterns + scattered  # The other way round, a later `Drop` could find nothing left.


def _by_last_key(roots: dict[str, str], others: Collection[str]) -> list[str]:
    """Returns patterns such as `.*/lora_a`, and removes the leaves they match from `roots`."""
    ends = {root: re.sub(r".*(?=[/.])", "", root) for root, tail in roots.items() if not tail}
    counts = Counter(end for root, end in ends.items() if end != root)
    taken = {re.sub(r".*(?=[/.])", "", name) for name in others} if counts else set()
    common = [end for end, count in counts.items() if count > 2 and end not in taken]
    for root, end in ends.items():
        if end in common:
            del roots[root]
    return [f".*{escape(end)}" for end in common]


def _listed(members: list[list[str]]) -> list[str]:
    """Patterns for names that differ in numbers. The last that varies is a list, as in `(2|3)`."""
    slots = range(1, len(members[0]), 2)
    slot = max((at for at in slots if len({parts[at] for parts in members}) > 1), default=None)
    if slot is None:
        return [escape("".join(members[0]))]
    groups = defaultdict(list)
    for parts in members:
        groups["".join(parts[:slot]), "".join(parts[slot + 1 :])].append(parts[slot])
    return [
        escape(before) + (f"({'|'.join(numbers)})" if numbers[1:] else numbers[0]) + escape(after)
        for (before, after), numbers in groups.items()
    ]
