"""Tells the state of random number generators from weights."""

import re
from collections.abc import Mapping

from paramtree._core.leaf import Leaf

_STREAM = re.compile(r"(.*/)?rngs?/(.*/)?(key|count)(/value)?")
_RAW_KEY = re.compile(r"(.*[/_.])?(p?rngs?|p?rng_?key|key|seed)(/[^/]+)?", re.IGNORECASE)


def rng_names(leaves: Mapping[str, Leaf]) -> set[str]:
    """Typed keys, raw keys by their name and shape, and the counters of NNX's streams."""
    words = {name: leaf for name, leaf in leaves.items() if leaf.dtype_name == "uint32"}
    keys = {
        name
        for name, leaf in words.items()
        if leaf.key_impl or (leaf.shape[-1:] in ((2,), (4,)) and _RAW_KEY.fullmatch(name))
    }
    return keys | {
        name
        for name in words
        if _STREAM.fullmatch(name) or re.sub(r"count(/value)?$", r"key\1", name) in keys
    }
