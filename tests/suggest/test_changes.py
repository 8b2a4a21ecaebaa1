"""Drafts for a model that has changed in size, or in several ways at once."""

import jax
import numpy as np
import pytest

import paramtree as pt
from tests.suggest.test_suggest import applied
from tests.support import assert_bits, filled, flat

BLOCK = {"attn/qkv": (8, 24), "attn/out": (8, 8), "mlp/up": (8, 32), "mlp/down": (32, 8)}


def language_model(depth, vocabulary, *, scan=None, block="block", seed=0):
    """Returns the leaves, and a function that picks a layer's leaf from a tree like them."""
    layer = {f"{name}/kernel": shape for name, shape in BLOCK.items()} | {"ln/scale": (8,)}
    shapes = {"embed/embedding": (vocabulary, 8), "head/kernel": (8, vocabulary)}
    shapes["head/bias"] = (vocabulary,)
    if scan is None:
        shapes |= {f"{block}_{i}/{k}": s for i in range(depth) for k, s in layer.items()}
    else:
        shapes |= {f"{block}s/{k}": (*s[:scan], depth, *s[scan:]) for k, s in layer.items()}

    def pick(leaves, i):
        if scan is None:
            return {key: leaves[f"{block}_{i}/{key}"] for key in layer}
        return {key: np.take(leaves[f"{block}s/{key}"], i, scan) for key in layer}

    return flat(filled(shapes, seed)), pick


@pytest.mark.parametrize("depth", [2, 5])
@pytest.mark.parametrize(
    ("old_scan", "scan"), [(None, None), (None, 0), (None, 1), (0, None), (1, None), (0, 0), (1, 1)]
)
def test_scan_depth_names_and_vocabulary_change_at_once(old_scan, scan, depth):
    stored, old_layer = language_model(3, 50, scan=old_scan)
    model, layer = language_model(depth, 60, scan=scan, block="layer", seed=1)
    draft, got = applied({"params": stored}, model)
    for i in range(depth):
        assert_bits(layer(got, i), old_layer(stored, i) if i < 3 else layer(model, i))
    assert_bits(got["embed/embedding"][:50], stored["embed/embedding"])
    assert_bits(got["head/kernel"][:, :50], stored["head/kernel"])
    assert_bits(got["head/bias"][:50], stored["head/bias"])
    assert set(draft.unsure) == got.keys() - set(draft.unmatched)
    assert f"3 blocks are stored and the model has {depth}" in str(draft)
    assert ("discards" in str(draft)) == (depth < 3)


def test_a_pytorch_model_is_scanned_and_deepened():
    stored = {
        f"h.{i}.{name.replace('/', '.')}.weight": shape[::-1]
        for i in range(3)
        for name, shape in BLOCK.items()
    }
    stored = flat(filled(stored))
    _, got = applied(stored, filled({f"blocks/{k}/kernel": (4, *s) for k, s in BLOCK.items()}))
    assert_bits(got["blocks/attn/out/kernel"][2], stored["h.2.attn.out.weight"].T)


@pytest.mark.parametrize("name", ["relative_position_bias_table", "rel_pos_bias/embedding"])
def test_a_table_of_distances_keeps_its_middle_in_a_larger_window(name):
    offsets = np.abs(np.arange(-3, 4, dtype="float32"))
    table = np.stack([np.add.outer(offsets, offsets).ravel()] * 2, 1)
    draft, got = applied({name: table, "w": np.ones(3)}, filled({name: (121, 2), "w": (3,)}))
    grid = got[name][:, 0].reshape(11, 11)
    assert grid.argmin() == 60 and np.allclose(grid, grid[::-1, ::-1], atol=1e-5)
    assert draft.unsure == [name]


def test_a_table_of_distances_that_is_no_square_is_not_shifted():
    stored, model = (filled({"rel_pos_h": (n, 4), "w": (3,)}) for n in (13, 27))
    assert applied(stored, model)[0].unmatched == ["rel_pos_h"]


def test_a_leaf_keeps_every_doubt_about_it():
    stored = filled({"params/embed/embedding": (10, 4), "params/fc/kernel": (4, 6)})
    stored["ema"] = jax.tree.map(np.negative, stored["params"])
    model = filled({"embed/embedding": (12, 4), "fc/kernel": (4, 6), "head/kernel": (4, 12)})
    doubt = pt.suggest_rules(stored, model).doubts["head/kernel"]
    assert all(words in doubt for words in ("tied to", "resized from", "second set"))
