"""Decides which names of a tied weight a model's folder stores.

Equal values are not enough to leave a name out: Transformers gives random values to a weight that
it does not tie. So a name is left out only if the configuration ties it, or the original folder
shows that it is tied by leaving it out too. Storing both names is always right, unless they differ.
"""

import re

import numpy as np

from paramtree._convert.original import Config, Leaves
from paramtree._core.errors import MismatchError
from paramtree._core.leaves import regions
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted
from paramtree._rules.folding.bases import EMBEDDING, HEAD

_COPIES = (
    (r"((?:\w+\.)?)shared\.weight", r"\1encoder.", "embed_tokens.weight"),
    (r"((?:\w+\.)?)shared\.weight", r"\1decoder.", "embed_tokens.weight"),
    (r"(.*(?:lm_head|predictions))\.bias", r"\1.decoder.", "bias"),
)
"""The other ties: a stored name, a module that would have a copy of it, and the copy's key."""

T5_FAMILY = ("t5", "mt5", "umt5", "longt5", "switch_transformers", "udop", "pop2piano")
"""Transformers 5 saves these as tied even if they have a head of their own, and loads that head."""

_COMPARED_AT_ONCE = 1 << 20
KEY = "tie_word_embeddings"

UNTIE = 'To keep both, pass config={"tie_word_embeddings": False}.'
UNTIE_T5 = (
    "An untied T5 stops scaling its outputs. If yours scales them, multiply the head by "
    'd_model ** -0.5. Then pass config={"tie_word_embeddings": False, '
    '"scale_decoder_outputs": False}.'
)


def is_tied(config: Config) -> bool | None:
    """Returns what a configuration says of ties, or None if it leaves that to the model's class."""
    parts = [x for x in (config, config.get("text_config")) if isinstance(x, dict)]
    said = {bool(x[KEY]) for x in parts if x.get(KEY) is not None}
    return said.pop() if len(said) == 1 else None  # If the two disagree, so do the versions.


def stored_once(
    leaves: Leaves, config: Config, original: Leaves, original_config: Config
) -> tuple[dict[str, Leaf], set[str]]:
    """Returns the leaves to store, and the tied names that either they or the original may lack.

    Raises:
        MismatchError: If two leaves differ that Transformers would tie.
    """
    leaves, optional = dict(leaves), set()
    tied, may_have_tied = is_tied(config), is_tied(original_config) is not False
    pairs = _pairs({**original, **leaves}, leaves)
    had_head = any(HEAD.fullmatch(name) for name in pairs if name in original)
    unties = tied is False and may_have_tied
    for name, main in pairs.items():
        if name in original:
            was_tied = may_have_tied and equal(original[name], original.get(main, original[name]))
        else:
            was_tied = main in original
            if HEAD.fullmatch(name):
                was_tied = was_tied and may_have_tied and not had_head
        if was_tied and (name in leaves or main in leaves):
            leaves.setdefault(main, leaves[name if name in leaves else main])
            leaves.setdefault(name, leaves[main])
            optional |= {name, main}
        elif tied and not may_have_tied and main in leaves:
            optional.add(name)
        must_be_equal = tied or (was_tied and name not in original and not unties)
        if must_be_equal and name in leaves and main in leaves:
            if equal(leaves[name], leaves[main]):
                del leaves[name]
                optional.add(name)
            elif was_tied or config.get("model_type") not in T5_FAMILY:
                raise _broken_tie(name, main, config)
    first_names: dict[object, str] = {}
    for name, leaf in original.items():  # A PyTorch file shows its ties, whatever their names.
        main = first_names.setdefault(leaf.identity or name, name)
        shared = name != main and name in leaves and main in leaves
        if shared and tied is not False and not equal(leaves[name], leaves[main]):
            raise _broken_tie(name, main, config)
    is_language_model = re.search("LM|Generation", str(config.get("architectures", "LM")))
    if unties and is_language_model and not any(map(HEAD.fullmatch, leaves)):
        raise MismatchError(
            "The configuration does not tie the head to the embedding, but the weights have no "
            "head. Add one, such as 'lm_head.weight', or leave tie_word_embeddings as it was."
        )
    return leaves, optional


def _pairs(leaves: Leaves, preferred: Leaves) -> dict[str, str]:
    """Returns each name that may be tied, with the name of the leaf that it would be tied to."""
    pairs = {}
    for main, module, key in _COPIES:
        for match in filter(None, map(re.compile(main).fullmatch, leaves)):
            if any(name.startswith(match.expand(module)) for name in leaves):
                pairs[match.expand(module) + key] = match.string
    embeddings = [name for name in leaves if EMBEDDING.fullmatch(name) and name not in pairs]
    embeddings.sort(key=lambda name: (name not in preferred, "decoder" not in name))
    for head in filter(HEAD.fullmatch, leaves):
        alike = [x for x in embeddings if leaves[x].shape[1:] == leaves[head].shape[1:]]
        # After a change of vocabulary, the original's head is still of the old size.
        alike.sort(key=lambda name: leaves[name].shape != leaves[head].shape)
        if alike:
            pairs[head] = alike[0]
    return pairs


def _broken_tie(name: str, main: str, config: Config) -> MismatchError:
    fix = UNTIE_T5 if config.get("model_type") in T5_FAMILY else UNTIE
    return MismatchError(
        f"{quoted([name])} differs from {quoted([main])}, but config.json ties the two. {fix}"
    )


def equal(a: Leaf, b: Leaf | None) -> bool:
    """Says whether two leaves have the same values. It stops reading at the first difference."""
    if b is None or a.form() != b.form():
        return False
    if a is b or not a.size or (a.identity is not None and a.identity == b.identity):
        return True
    tiles = regions.tiles(regions.whole(a.shape), _COMPARED_AT_ONCE, a.grain or b.grain)
    return all(np.array_equal(a.fetch(tile), b.fetch(tile)) for tile in tiles)
