"""No false alarm and no false comfort, on small functions."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import paramtree as pt

RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 8), np.float32)
A, B = (RNG.standard_normal((8, 8), np.float32) / 3 for _ in range(2))


def reference(x):
    h = jnp.tanh(x @ A)
    return h @ B


class Mlp(nn.Module):
    rate: float = 0.0

    @nn.compact
    def __call__(self, x):
        h = jnp.tanh(nn.Dense(8, False, name="a")(x))
        return nn.Dense(8, False, name="b")(
            nn.Dropout(self.rate, deterministic=False, name="drop")(h)
        )


def mlp(a=A, b=B, rate=0.0):
    return Mlp(rate).bind({"params": {"a": {"kernel": a}, "b": {"kernel": b}}})


def only_fault(*args, **kwargs):
    report = pt.verify(*args, **kwargs)
    assert not report and len(report.faults) == 1, report
    return report.faults[0]


def test_hidden_units_in_another_order_pass_and_are_listed():
    report = pt.verify(mlp(A[:, ::-1], B[::-1]), reference, X)
    assert report.ok and report.unchecked == ["a"]
    assert "Could not be compared: a." in str(report)


def test_rounding_that_is_magnified_is_no_fault():
    def two_passes(x):
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)

    def one_pass(x):
        mean = x.mean(-1, keepdims=True)
        return (x - mean) / jnp.sqrt((x * x).mean(-1, keepdims=True) - mean * mean)

    report = pt.verify(one_pass, two_passes, X + 50)
    assert report.ok and report.error > 2e-5


def test_a_fault_that_a_residual_stream_hides():
    def residual(activation):
        return lambda x: 1e3 * x + activation(x @ A) @ B

    exact = residual(lambda x: jax.nn.gelu(x, approximate=False))
    report = pt.verify(residual(jax.nn.gelu), exact, X)
    assert report.error < 1e-6 and not report.ok
    assert "GELU" in report.faults[0].cause and "differs inside" in str(report)


def test_dropout_is_named_on_either_side():
    fault = only_fault(mlp(rate=0.5), reference, X)
    assert fault.module == "drop" and "port draws random numbers" in fault.cause
    assert "reference draws random numbers in drop" in only_fault(mlp(), mlp(rate=0.5), X).cause


@pytest.mark.parametrize("theirs, words", [(X[::-1] ** 2, "'x'."), (2 * X - 1, "times 2")])
def test_inputs_that_differ_are_named(theirs, words):
    cause = only_fault(mlp(), reference, X, reference_inputs=theirs).cause
    assert cause.startswith("The inputs differ") and words in cause


def test_a_port_may_prepare_its_own_input():
    assert pt.verify(lambda x: reference(2 * x - 1), reference, X, reference_inputs=2 * X - 1).ok


@pytest.mark.parametrize(
    "port, words",
    [
        (lambda x: reference(x) + 0.5, "minus 0.5"),
        (lambda x: jnp.tanh(x @ A) @ (3 * B), "scale of 0.333"),
        (lambda x: (x @ A) @ B, "first applies tanh"),
        (lambda x: jnp.sin(reference(x)), "no such step"),
    ],
    ids=["shift", "scale", "missing", "extra"],
)
def test_causes(port, words):
    assert words in (only_fault(port, reference, X).cause or "")


def test_no_cause_is_guessed():
    fault = only_fault(lambda x: jnp.sin(x @ A) @ B, lambda x: jnp.cos(x @ A) @ B, X)
    assert fault.cause is None
    assert fault.facts == ["Its inputs agree. The reference goes on with cos."]


def test_nan_is_placed():
    report = pt.verify(lambda x: jnp.log(x @ A) @ B, lambda x: jnp.cos(x @ A) @ B, X)
    assert "NaN" in report.faults[0].facts[0] and report.to_dict()["error"] is None


def test_a_port_that_stops_early_or_transposes_its_result():
    assert only_fault(lambda x: jnp.tanh(x @ A), reference, X).error > 0.5
    assert not pt.verify(lambda x: reference(x).T, reference, A)


def test_outputs_are_paired_by_name_and_then_by_value():
    @dataclasses.dataclass
    class Result:
        mean: jax.Array
        spread: jax.Array

    def both(x):
        return Result(x @ A, x @ B)

    assert pt.verify(lambda x: (x @ B, x @ A), both, X).ok
    assert not pt.verify(lambda x: {"mean": x @ B, "spread": x @ A}, both, X).ok
    assert "Only the reference returns spread [4, 8]." in pt.verify(lambda x: x @ A, both, X).notes


def test_right_features_do_not_let_wrong_logits_pass():
    def everything(x):
        return {"logits": reference(x), "features": jnp.tanh(x @ A), "loss": x.sum()}

    def port(x):
        h = jnp.tanh(x @ A)
        return h, h @ B.T

    assert "transposed" in only_fault(port, everything, X).cause
    assert pt.verify(lambda x: (jnp.tanh(x @ A), x @ A), everything, X).ok


def test_a_masked_logit_does_not_hide_the_others():
    def masked(b):
        return lambda x: (x @ b).at[:, 0].set(-1e9)

    assert pt.verify(masked(B), masked(B), X).ok
    assert pt.verify(masked(B.T), masked(B), X).error > 0.5


def test_weak_or_unequal_inputs_are_noted():
    assert "inputs are constant" in pt.verify(mlp(), reference, np.ones_like(X)).notes[0]
    assert "outputs are constant" in pt.verify(mlp(b=0 * B), mlp(b=0 * B), X).notes[0]
    assert "inputs differ in size" in str(pt.verify(mlp(), pt.record(reference, X), X[:2]))
    assert "axes" in only_fault(mlp(), reference, A, reference_inputs=A.T).cause


@pytest.mark.parametrize("a, b", [(B, A), (A + B, A - B)], ids=["swapped", "not loaded"])
def test_wrong_weights_in_layers_that_follow_each_other(a, b):
    faults = pt.verify(mlp(a, b), mlp(), X).faults
    assert [(it.module, it.reference_module) for it in faults] == [("a", "a"), ("b", "b")]
    assert "a/kernel" in faults[0].cause and "b/kernel" in faults[1].cause


def test_one_array_in_two_leaves_has_both_names():
    assert "'a/kernel'" in only_fault(mlp(B, B), mlp(), X).cause
    assert "'b/kernel'" in only_fault(mlp(A, A), mlp(), X).cause


def test_a_method_given_as_a_function_is_run_of_both():
    class Coder(nn.Module):
        def __call__(self, x):
            return -x

        def encode(self, x):
            return jnp.tanh(x)

    assert pt.verify(Coder().bind({}), Coder().bind({}), X, method=Coder.encode).ok


def test_outputs_of_other_sizes_do_not_pass():
    report = pt.verify(lambda x: reference(x)[0], reference, X)
    assert not report.ok and report.error is None
    assert not pt.verify(lambda x: (x @ A, x[0]), lambda x: (x @ A, x), X).ok


def test_padded_positions_are_left_out():
    def masked(x, mask):
        return reference(x * mask[..., None])

    def unmasked(x, mask):
        return reference(x)

    x, mask = X.reshape(1, 4, 8), np.array([[1, 1, 1, 0]])
    report = pt.verify(masked, unmasked, x, mask)
    assert report.ok and "padding" in report.notes[0]
    assert not pt.verify(lambda x, mask: masked(x, mask[:, ::-1]), unmasked, x, mask).ok


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: pt.verify(Mlp(), reference, X), "model.bind"),
        (lambda: pt.verify({"a": A}, reference, X), "dict cannot be run"),
        (lambda: pt.verify(mlp(), {"a": A}, X), "not a recording"),
        (lambda: pt.verify(mlp(), reference, jax.ShapeDtypeStruct((4, 8), "float32")), "values"),
        (lambda: pt.verify(mlp(), reference, X, rtol=-1), "rtol"),
        (lambda: pt.verify(reference, reference, X, method="encode"), "no methods"),
        (lambda: pt.verify(lambda x: None, reference, X), "no arrays"),
    ],
    ids=["unbound", "tree", "weights", "abstract", "rtol", "method", "nothing"],
)
def test_bad_arguments(call, words):
    with pytest.raises(pt.UsageError, match=words):
        call()


def test_one_wrong_id_among_large_ones_does_not_pass():
    ids = np.arange(1_000_000, 1_000_064)
    assert pt.verify(lambda x: x + 1, lambda x: 1 + x, ids).ok
    assert not pt.verify(lambda x: x + 1 + (x == ids[3]), lambda x: 1 + x, ids).ok


def test_a_port_without_modules_has_a_fault_for_each_layer_of_the_reference():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.silu(x @ A)

    report = pt.verify(
        lambda x: nn.relu(nn.relu(x @ A) @ A), nn.Sequential([Block(), Block()]).bind({}), X
    )
    assert [fault.reference_module for fault in report.faults] == ["layers_0", "layers_1"]
    assert "layers_{0,1}" in str(report)
