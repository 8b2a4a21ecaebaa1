"""Hides a model's names, so that only running it can tell its weights apart."""

import itertools
import random
from typing import Any

import jax


def scrambled(model: Any, *inputs: Any) -> tuple[Any, Any]:
    """Returns a Linen model's abstract variables under nonsense names, and its `apply` for them."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), *inputs))
    words = ["".join(letters) for letters in itertools.product("bdkmpt", "aeiou", repeat=2)]
    names = random.Random(0).sample(words, len(leaves))

    def apply(tree: Any, *args: Any) -> Any:
        return model.apply(structure.unflatten([tree[name] for name in names]), *args)

    return dict(zip(names, leaves, strict=True)), apply
