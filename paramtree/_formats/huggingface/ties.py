"""Finds the leaves that Transformers ties to an embedding when it loads, and so need not be stored.

Equal values are not enough to leave a leaf out: Transformers gives random values to any that it
does not tie. So only names that it is known to tie count. Any other tie is stored twice.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from paramtree._core.leaves import regions
from paramtree._core.leaves.leaf import Leaf

_EMBEDDING = r"(.*\.)?(shared|embed_tokens|wte|word_embeddings|embed_in|embeddings?)\.weight"
_HEAD = (
    r"(.*\.)?(lm_head(\.decoder)?|predictions\.decoder|proj_out|vocab_projector|embed_out)\.weight"
)
_TIES = (
    (r"(.*\.)?(en|de)coder\.embed_tokens\.weight", r"(.*\.)?shared\.weight"),
    (_HEAD, _EMBEDDING),
    (r"(.*\.)?(lm_head|predictions)\.decoder\.bias", r"(.*\.)?(lm_head|predictions)\.bias"),
)
"""Patterns for the name that is left out, and for the name that is stored."""

_COMPARED_AT_ONCE = 1 << 20


def tied_names(leaves: Mapping[str, Leaf], config: Mapping[str, Any], *, read: bool) -> list[str]:
    """Lists the leaves that a model of this configuration takes from another one.

    With `read`, a copy counts as a tie if there is a configuration: a tie does not outlast most
    formats and rules. Otherwise the two must be one array.
    """
    settings = (config, config.get("text_config") or {})
    if any(part.get("tie_word_embeddings") is False for part in settings):
        return []
    tied = []
    for extra, main in _TIES:
        mains = [leaf for name, leaf in leaves.items() if re.fullmatch(main, name)]
        tied += [
            name
            for name, leaf in leaves.items()
            if re.fullmatch(extra, name)
            and any(_is_one(leaf, x) or (read and config and _equal(leaf, x)) for x in mains)
        ]
    return tied


def broken_ties(leaves: Mapping[str, Leaf], config: Mapping[str, Any]) -> list[str]:
    """Lists the heads that differ from the embedding, though the configuration ties the two."""
    if not config.get("tie_word_embeddings"):
        return []
    shapes = [leaf.shape for name, leaf in leaves.items() if re.fullmatch(_EMBEDDING, name)]
    heads = [x for x, leaf in leaves.items() if re.fullmatch(_HEAD, x) and leaf.shape in shapes]
    tied = tied_names(leaves, config, read=True) if heads else []
    return [name for name in heads if name not in tied]


def _is_one(a: Leaf, b: Leaf) -> bool:
    return a is b or (a.identity is not None and a.identity == b.identity)


def _equal(a: Leaf, b: Leaf) -> bool:
    if a.form() != b.form() or not a.size:
        return False
    tiles = regions.tiles(regions.whole(a.shape), _COMPARED_AT_ONCE, a.grain or b.grain)
    return all(np.array_equal(a.fetch(tile), b.fetch(tile)) for tile in tiles)
