"""Short patterns that match exactly some names, for `Drop` and `dont_load`."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from paramtree._core.names.names import NUMBER, last_key, modules_of, natural_order, prefixes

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
    if not names:
        return []
    others = set(within).difference(names)
    spared = modules_of(others)
    scattered = _by_last_key(names, others, spared)
    roots = {}
    for name in natural_order(name for name in names if last_key(name) not in scattered):
        root = next((name[: len(p) + 1] for p in prefixes(name) if p not in spared), name)
        roots[root] = "" if root == name else ".*"
    if not others and len(roots) > _MOST_ROOTS:
        return [".*"]
    patterns = []
    families = defaultdict(list)
    for root, tail in roots.items():
        parts = NUMBER.split(root)
        families[tuple(parts[::2]), tail].append(parts)
    near = (*others, *(p + s for p in spared for s in "/.")) if len(families) < len(roots) else ()
    other_families = {tuple(NUMBER.split(name)[::2]) for name in near}
    for (texts, tail), members in families.items():
        if len(members) > 1 and texts not in other_families:
            patterns.append(r"\d+".join(map(escape, texts)) + tail)
        else:
            patterns += [text + tail for text in _listed(members)]
    # The other way round, a later `Drop` could find nothing left.
    return patterns + [f".*{escape(end)}" for end in scattered]


def _by_last_key(names: Collection[str], others: Collection[str], spared: set[str]) -> list[str]:
    """Finds the last keys, such as `/lora_a`, that only `names` have, in modules that stay."""
    ends = ((name, last_key(name)) for name in names)
    counts = Counter(end for name, end in ends if end and name.removesuffix(end) in spared)
    taken = set(map(last_key, others)) if counts else set()
    return sorted(end for end, count in counts.items() if count > 2 and end not in taken)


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
