import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage

import paramtree as pt
from paramtree.layers import AddPositionEmbs
from tests.support import normal


def resized(stored, shape, *args, **options):
    model = {"w": np.full(shape, 7, "float32")}
    return pt.merge_params({"w": stored}, model, rules=[pt.Resize("w", *args, **options)])["w"]


def test_overlap_copies_what_fits_and_leaves_the_rest_at_init():
    stored, expected = normal(3, 5), np.full((4, 2), 7, "float32")
    expected[:3] = stored[:, :2]
    np.testing.assert_array_equal(resized(stored, (4, 2), "overlap"), expected, strict=True)


@pytest.mark.parametrize(("shape", "axis"), [((6, 5), 0), ((3, 8), 1)])
def test_new_rows_can_take_the_mean(shape, axis):
    stored = normal(3, 5)
    fill = np.repeat(stored.mean(axis, keepdims=True), 3, axis)
    result = resized(stored, shape, "overlap", fill="mean")
    np.testing.assert_allclose(result, np.concatenate([stored, fill], axis), rtol=1e-5)


def test_an_abstract_model_takes_the_rest_from_init_fn():
    def init():
        return {"w": jnp.full((3,), 7.0)}

    arguments = {"w": np.ones(2, "f4")}, jax.eval_shape(init)
    rules = [pt.Resize("w", "overlap")]
    assert pt.merge_params(*arguments, rules=rules, init_fn=init)["w"].tolist() == [1, 1, 7]
    with pytest.raises(pt.MismatchError, match="Pass init_fn"):
        pt.merge_params(*arguments, rules=rules)


@pytest.mark.parametrize("method", ["bicubic", "bilinear"])
@pytest.mark.parametrize(
    ("old", "new", "prefix"), [((14, 14), (24, 24), 1), ((6, 4), (3, 9), 2), ((3, 4), (4, 3), 0)]
)
def test_grids_match_pytorch(method, old, new, prefix):
    torch = pytest.importorskip("torch")
    stored = normal(1, prefix + old[0] * old[1], 5)
    image = torch.tensor(stored[:, prefix:]).reshape(1, *old, 5).permute(0, 3, 1, 2)
    grid = torch.nn.functional.interpolate(image, new, mode=method).flatten(2).transpose(1, 2)
    expected = np.concatenate([stored[:, :prefix], grid.numpy()], 1)
    result = resized(stored, expected.shape, "grid", prefix, method, grid=old, new_grid=new)
    np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.parametrize(("old", "new"), [(7, 12), (14, 6)])
@pytest.mark.parametrize("form", [(1, -1, 3), (-1, 3), None])
def test_zoom_matches_scipy_for_tokens_or_a_plane(old, new, form):
    stored = normal(1, old, old, 3)
    expected = scipy.ndimage.zoom(stored, (1, new / old, new / old, 1), order=1)
    if form:
        stored, expected = stored.reshape(form), expected.reshape(form)
    result = resized(stored, expected.shape, "grid", method="zoom")
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_class_token_is_found_and_kept():
    stored = normal(1, 17, 3)
    np.testing.assert_array_equal(resized(stored, (1, 37, 3), "grid")[:, 0], stored[:, 0])


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((1, 30, 3), {}, "not plainly two square"),
        ((1, 37, 3), {"prefix": 0}, "17 positions"),
        ((1, 37, 4), {}, "channels"),
    ],
)
def test_a_grid_that_does_not_add_up_is_an_error(shape, options, words):
    with pytest.raises(pt.MismatchError, match=words):
        resized(normal(1, 17, 3), shape, "grid", **options)


def test_decoding_adds_one_position_a_call():
    layer, posemb = AddPositionEmbs(decode=True), normal(1, 3, 4)
    first, state = layer.init_with_output({}, jnp.zeros((2, 3, 4)), posemb)
    np.testing.assert_array_equal(first[1], posemb[0])
    assert state["cache"]["cache_index"].dtype == jnp.uint32
    step = jax.jit(lambda state: layer.apply(state, jnp.ones((2, 1, 4)), posemb, mutable=["cache"]))
    for at in range(3):
        out, state = step(state)
        np.testing.assert_array_equal(out[1, 0], posemb[0, at] + 1)
    assert np.isnan(step(state)[0]).all()


def test_decoding_after_a_prefill_adds_what_the_full_pass_does():
    x, posemb, layer = normal(2, 4, 3), normal(1, 4, 3, seed=1), AddPositionEmbs(decode=True)
    prefilled, state = layer.apply(layer.init({}, x, posemb), x[:, :3], posemb, mutable=["cache"])
    last, _ = layer.apply(state, x[:, 3:], posemb, mutable=["cache"])
    np.testing.assert_array_equal(np.concatenate([prefilled, last], 1), x + posemb)


def test_too_few_positions_are_an_error():
    with pytest.raises(ValueError, match="5 tokens are more than the 1 positions"):
        AddPositionEmbs().apply({}, jnp.zeros((1, 5, 4)), normal(1, 1, 4))


def test_init_values_stay_exact_under_match_dtype_and_never_overflow_unseen():
    stored, model = {"w": np.ones(1, "float16")}, {"w": np.float32([0, 0.1234567, -1e9])}
    rules = [pt.Resize("w", "overlap")]
    result = pt.merge_params(stored, model, match_dtype=True, rules=rules)["w"]
    np.testing.assert_array_equal(result, np.float32([1, 0.1234567, -1e9]), strict=True)
    with pytest.raises(pt.MismatchError, match="'w' overflows"):
        pt.merge_params(stored, model, rules=rules)


def test_a_plane_that_only_widens_is_not_taken_for_tokens():
    ramp = np.broadcast_to(np.arange(16, dtype="f4")[:, None], (16, 16, 1))
    with pytest.raises(pt.MismatchError, match=r"give prefix, or grid=\(16, 16\)"):
        resized(ramp, (16, 64, 1), "grid")
    wide = resized(ramp, (16, 64, 1), "grid", method="zoom", grid=(16, 16))
    np.testing.assert_allclose(wide[3, :, 0], np.linspace(0, 15, 64), atol=1e-5)
