"""Finds the embedding tables whose length has changed, and the `Resize` for each."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from paramtree._core.regions import Shape
from paramtree._rules.resizing import grid_prefixes
from paramtree._rules.rules import Resize
from paramtree._suggest import vocabulary
from paramtree._suggest.exact_patterns import escape


def find_resizes(
    stored: Mapping[str, Shape], model: Mapping[str, Shape], *, done: Collection[str]
) -> dict[str, tuple[str, Resize]]:
    """For each such table of the model that is not `done`, its stored name and its rule."""
    stored_tables, resizes = _tables(stored, done), {}
    for topic, names in _tables(model, done).items():
        others = stored_tables[topic]
        for name in names:
            old = name if name in stored else others[0] if others else None
            if old is None or (old != name and (not topic or len(names) + len(others) > 2)):
                continue
            a, b = stored[old], model[name]
            if a == b or len(a) != len(b) or (a[:-2], a[-1]) != (b[:-2], b[-1]):
                continue
            prefixes = grid_prefixes(a[-2], b[-2]) if topic == "pos" and len(a) > 2 else []
            rule = Resize(escape(name), "overlap")
            resizes[name] = old, Resize(escape(name), "grid", prefixes[0]) if prefixes else rule
    return resizes


def _tables(shapes: Mapping[str, Shape], done: Collection[str]) -> dict[str, list[str]]:
    """Groups embedding tables by what they embed: `pos`, `token`, or `""` if that is unknown."""
    found = defaultdict(list)
    for name in shapes.keys() - done:
        if re.search("pos|emb|wte|wpe", name, re.IGNORECASE) and len(shapes[name]) > 1:
            words = vocabulary.words(name)
            if "pos" in words or ("embed" in words and len(shapes[name]) == 2):
                found["pos" if "pos" in words else "token" if "token" in words else ""].append(name)
    return found
