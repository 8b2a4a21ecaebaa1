"""Caches that a port returns, against that of Transformers' Mistral."""

import jax.numpy as jnp
import pytest
from flax import nnx

import paramtree as pt
from tests.verify.test_decoding_padded import (
    IDS,
    LENGTH,
    MISTRAL,
    forward,
    mistral_params,
    torch,
    transformers,
)

PARAMS, MASK = mistral_params(), jnp.ones((2, LENGTH), int)
EMPTY = [(jnp.zeros((2, LENGTH, 8)),) * 2] * 2


def reference(ids, starts=(0,)):
    cache, logits = transformers.DynamicCache(config=MISTRAL.config), []
    for start, stop in zip(starts, (*starts[1:], None), strict=True):
        logits.append(MISTRAL(ids[:, start:stop], None, None, cache).logits)
    return torch.cat(logits, 1), cache


def verify_cache(form, length=2, starts=(0,)):
    def port(ids):
        cache, logits = forward(PARAMS, ids, MASK, 0, EMPTY, None)
        return logits, form(cache)

    return pt.verify(port, lambda ids: reference(ids, starts), IDS[:, :length])


def by_layer(cache):
    return [{"cached_key": keys, "cached_value": values} for keys, values in cache]


def stacked(cache):
    return dict(zip("kv", jnp.array(cache).swapaxes(0, 1), strict=True))


@pytest.mark.parametrize("form", [list, by_layer, stacked, jnp.array])
@pytest.mark.parametrize("length, starts", [(2, (0,)), (6, (0,)), (6, (0, 1, 2, 3, 5))])
def test_a_cache_may_have_any_form_and_outlast_the_window(form, length, starts):
    report = verify_cache(form, length, starts)
    assert report.ok, report


@pytest.mark.parametrize("position", [0, 5])
def test_each_position_of_a_cache_that_outlasts_the_window_counts(position):
    def spoiled(cache):
        return [(keys.at[:, position].mul(1.01), values) for keys, values in cache]

    assert verify_cache(spoiled, 6, (0, 4, 5)).verdict == "differs"


@pytest.mark.parametrize("form", [by_layer, stacked])
def test_keys_that_are_named_as_values(form):
    report = verify_cache(lambda cache: form([it[::-1] for it in cache]))
    assert report.verdict == "differs" and "holds the reference's" in str(report), report


def test_an_index_is_not_compared_with_the_width_of_the_window():
    report = verify_cache(lambda cache: {"layers": cache, "index": jnp.int32(2)})
    assert not report.faults and 'ignore="1/index"' in str(report), report


@pytest.mark.parametrize("order", ["same", "keys and values", "layers"])
def test_a_cache_comes_back_in_the_order_in_which_it_was_taken(order):
    def step(ids, cache):
        cache, logits = forward(PARAMS, ids[:, 1:], MASK, 1, cache, None)
        if order == "keys and values":
            cache = [it[::-1] for it in cache]
        return logits, cache[::-1] if order == "layers" else cache

    def second_step(ids):
        logits, cache = reference(ids, (0, 1))
        return logits[:, 1:], cache

    cache, _ = forward(PARAMS, IDS[:, :1], MASK, 0, EMPTY, None)
    report = pt.verify(step, second_step, IDS[:, :2], cache, reference_inputs=IDS[:, :2])
    assert report.verdict == ("agrees" if order == "same" else "inconclusive"), report


def test_a_cache_may_be_returned_in_nnx_variables():
    def boxed(cache):
        return nnx.State({name: nnx.Cache(it) for name, it in stacked(cache).items()})

    report = verify_cache(boxed)
    assert report.ok, report


@pytest.mark.parametrize("order, verdict", [(1, "agrees"), (-1, "inconclusive")])
def test_a_cache_that_is_written_through_a_mask_keeps_its_order(order, verdict):
    def port(ids, old):
        new, logits = forward(PARAMS, ids, MASK, 0, EMPTY, None)
        is_new = jnp.arange(LENGTH)[:, None] < ids.shape[1]
        layers = zip(new, old, strict=True)
        return logits, [
            (jnp.where(is_new, k, a), jnp.where(is_new, v, b))[::order] for (k, v), (a, b) in layers
        ]

    report = pt.verify(port, reference, IDS[:, :2], EMPTY, reference_inputs=(IDS[:, :2],))
    assert report.verdict == verdict, report
