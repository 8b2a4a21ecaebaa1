"""Random products and convolutions, against counts made by running them on ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from hypothesis import assume, given
from hypothesis import strategies as st
from jax import lax

import paramtree as pt
from tests.models.costs import f32, i32

small = st.integers(1, 3)


@given(st.lists(st.tuples(st.sampled_from("bclr"), st.integers(1, 5)), max_size=6), st.randoms())
def test_a_dot_has_one_mac_for_each_term_of_its_sums(axes, random):
    left = [at for at, (role, _) in enumerate(axes) if role != "r"]
    right = [at for at, (role, _) in enumerate(axes) if role != "l"]
    random.shuffle(left), random.shuffle(right)
    contracted, batch = ([at for at, (role, _) in enumerate(axes) if role == r] for r in "cb")
    numbers = [
        [[side.index(at) for at in ats] for side in (left, right)] for ats in (contracted, batch)
    ]
    a, b = (np.ones([axes[at][1] for at in side], np.float32) for side in (left, right))
    terms = int(np.einsum(a, left, b, right, []))
    total = pt.summarize(lambda p: lax.dot_general(*p, numbers), (a, b)).total
    assert (total.macs, total.flops, total.backward_macs) == (terms, 2 * terms, 2 * terms)


@st.composite
def convolutions(draw, transposed=False):
    rank, groups = draw(st.integers(1, 2)), draw(small)
    each = lambda values: draw(st.tuples(*[values] * rank))  # noqa: E731
    image = (draw(small), groups * draw(small), *each(st.integers(2, 9)))
    kernel = (groups * draw(small), image[1] // groups, *each(small))
    options = {
        "window_strides": each(st.just(1) if transposed else small),
        "lhs_dilation": each(st.integers(2, 3) if transposed else st.just(1)),
        "rhs_dilation": each(small),
        "padding": each(st.tuples(st.integers(0, 3), st.integers(0, 3))),
        "feature_group_count": groups,
    }
    return np.ones(image, np.float32), np.ones(kernel, np.float32), options


def totals(image, kernel, options):
    def convolve(both):
        return lax.conv_general_dilated(*both, **options)

    assume(jax.eval_shape(convolve, (image, kernel)).size)
    total = pt.summarize(convolve, (image, kernel)).total
    return total.macs, total.backward_macs


def terms(image, kernel, options, padding):
    """The sum of the convolution, computed by SciPy for one pair of channels."""
    signal = np.pad(dilated(image[0, 0], options["lhs_dilation"]), padding)
    window = dilated(kernel[0, 0], options.get("rhs_dilation", [1]))
    result = scipy.signal.correlate(signal, window, "valid", method="direct")
    strided = result[tuple(slice(None, None, stride) for stride in options["window_strides"])]
    return int(strided.sum()) * len(image) * len(kernel) * kernel.shape[1]


def dilated(array, steps):
    spread = np.zeros([(n - 1) * step + 1 for n, step in zip(array.shape, steps, strict=True)])
    spread[tuple(slice(None, None, step) for step in steps)] = array
    return spread


@given(convolutions())
def test_a_convolution_counts_its_taps_on_padding(convolution):
    image, kernel, options = convolution
    found = totals(*convolution)
    padded = np.pad(image, [(0, 0), (0, 0), *options["padding"]], constant_values=1)
    macs = terms(padded, kernel, options, 0)
    assert found == (macs, 2 * macs)


@given(convolutions(transposed=True))
def test_a_transposed_convolution_does_not_count_inserted_zeros(convolution):
    image, kernel, options = convolution
    found = totals(*convolution)
    macs = terms(image, kernel, options, 6)  # Nothing is cropped.
    assert found == (macs, 2 * macs)


def test_a_convolution_that_resamples_both_ways_skips_the_zeros():
    image, kernel = np.ones((1, 1, 11), np.float32), np.ones((1, 1, 4), np.float32)
    options = {"window_strides": (2,), "lhs_dilation": (3,), "padding": [(0, 0)]}
    macs = terms(image, kernel, options, 0)
    total = pt.summarize(lambda p: lax.conv_general_dilated(*p, **options), (image, kernel)).total
    assert (total.macs, total.backward_macs) == (macs, 2 * macs)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_a_convolution_under_vmap_runs_for_each_example(axes):
    def convolve(p):
        return jax.vmap(lambda x, w: lax.conv(x, w, (2,), "VALID"), axes)(*p)

    shapes = [
        (5,) * (axis == 0) + shape for axis, shape in zip(axes, [(2, 3, 9), (4, 3, 3)], strict=True)
    ]
    total, macs = pt.summarize(convolve, [f32(*shape) for shape in shapes]).total, 5 * 2 * 4 * 4 * 9
    assert (total.macs, total.backward_macs) == (macs, 2 * macs)


def test_a_ragged_dot_meets_one_expert_for_each_row():
    def experts(p, sizes):
        return lax.ragged_dot(p["x"], p["w"], sizes)

    total = pt.summarize(experts, {"x": f32(40, 16), "w": f32(8, 16, 32)}, i32(8)).total
    assert (total.macs, total.backward_macs) == (40 * 16 * 32, 2 * 40 * 16 * 32)


@pytest.mark.parametrize("implementation", ["xla", "cudnn"])
def test_fused_attention_costs_what_plain_attention_does(implementation, monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as fused

    # Tracing needs no GPU, but JAX checks for one first.
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(fused, "check_is_flash_attention", lambda *_, **__: None)

    def attend(qkv):
        return jax.nn.dot_product_attention(*qkv, is_causal=True, implementation=implementation)

    query, key = (jax.ShapeDtypeStruct((2, *s, 64), jnp.bfloat16) for s in [(128, 8), (256, 2)])
    summary, macs = pt.summarize(attend, (query, key, key)), 2 * 2 * 8 * 128 * 256 * 64
    assert (summary.total.macs, summary.total.backward_macs) == (macs, 2 * macs)
    assert summary.complete
    assert ("attention" in summary.operations[0].name) == (implementation == "cudnn")
