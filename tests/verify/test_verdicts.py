"""No false alarm and no false comfort, on small functions."""

import dataclasses
import linecache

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


def code(line):
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number))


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


def test_noise_on_a_mask_excuses_nothing():
    def attention(scale):
        def attend(x, mask):
            weights = jax.nn.softmax(x @ x.T - 1e30 * (1 - mask.astype("float32")))
            return weights @ x * scale

        return attend

    mask = np.array([1, 1, 1, 0])
    assert pt.verify(attention(1.1), attention(1.0), X, mask).verdict == "differs"


def test_a_fault_that_a_residual_stream_hides():
    def residual(activation):
        return lambda x: 1e3 * x + activation(x @ A) @ B

    exact = residual(lambda x: jax.nn.gelu(x, approximate=False))
    report = pt.verify(residual(jax.nn.gelu), exact, X)
    assert report.error < 1e-6 and not report.ok
    assert "GELU" in report.faults[0].cause and "inside, although" in str(report)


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
        (lambda x: reference(x) + 0.5, "adds 0.5, and needs 0"),
        (lambda x: jnp.tanh(x @ A) @ (3 * B), "scale of 0.333"),
        (lambda x: (x @ A) @ B, "first applies tanh"),
        (lambda x: jnp.sin(reference(x)), "Without this step"),
    ],
    ids=["shift", "scale", "missing", "extra"],
)
def test_causes(port, words):
    assert words in (only_fault(port, reference, X).cause or "")


def test_no_cause_is_guessed_and_both_computations_are_shown():
    def port(x):
        return jax.nn.softmax(x @ A, 0) @ B

    fault = only_fault(port, lambda x: jax.nn.softmax(x @ A, 1) @ B, X)
    assert fault.cause is None and fault.reference_line.startswith(__file__)
    ours, theirs = fault.operations
    assert ours.startswith("- port") and "softmax(axis=-2)" in ours
    assert theirs.startswith("+ reference") and "softmax(axis=-1)" in theirs
    np.testing.assert_allclose(fault.value, jax.nn.softmax(X @ A, 0), 1e-5)
    np.testing.assert_allclose(fault.expected, jax.nn.softmax(X @ A, 1), 1e-5)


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
    assert not pt.verify(lambda x: (x @ B, x @ A), lambda x: (x @ A, x @ B), X).ok


def test_right_features_do_not_let_wrong_logits_pass():
    def everything(x):
        return {"logits": reference(x), "features": jnp.tanh(x @ A), "loss": x.sum()}

    def port(x):
        h = jnp.tanh(x @ A)
        return h, h @ B.T

    assert "transposed" in only_fault(port, everything, X).cause
    assert pt.verify(reference, everything, X).ok
    for lacking, words in [
        (lambda x: jnp.tanh(x @ A), "logits"),
        (lambda x: {"logits": reference(x), "extra": x[0]}, "extra"),
    ]:
        report = pt.verify(lacking, everything, X)
        assert report.verdict == "differs" and f'ignore="{words}"' in str(report)
        assert pt.verify(lacking, everything, X, ignore=words).ok


def test_a_masked_logit_does_not_hide_the_others():
    def masked(b):
        return lambda x: (x @ b).at[:, 0].set(-1e9)

    assert pt.verify(masked(B), masked(B), X).ok
    assert pt.verify(masked(B.T), masked(B), X).error > 0.5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("number", [-1e4, 1e4, -1e9])
def test_a_mask_that_is_added_does_not_hide_the_other_logits(dtype, number):
    def masked(scale, dtype):
        mask = jnp.asarray([0] * 6 + [number] * 2, dtype)
        return lambda x: x.astype(dtype) @ jnp.asarray(B, dtype) * scale + mask

    assert pt.verify(masked(1, dtype), masked(1, "float32"), X)
    assert not pt.verify(masked(1.02, dtype), masked(1, "float32"), X)


def test_large_negative_outputs_of_a_narrow_port_are_no_mask():
    def energy(scale, dtype):
        return lambda x: -(x.astype(dtype) ** 2 + 1) * scale

    right = energy(20480, "float32")
    assert pt.verify(energy(20480, "bfloat16"), right, X)
    assert not pt.verify(energy(24576, "bfloat16"), right, X)


def test_outputs_whose_squares_underflow_are_compared():
    x = np.tile(X, (16, 16))
    assert pt.verify(lambda x: jnp.exp(x - 62), lambda x: jnp.exp(-62 + x), x)
    assert pt.verify(lambda x: jnp.exp(x - 62), lambda x: jnp.exp(-x - 62), x).verdict == "differs"


@pytest.mark.parametrize(
    "port, x, words",
    [
        (mlp(), np.ones_like(X), "inputs are constant"),
        (mlp(b=0 * B), X, "outputs are constant"),
        (lambda x: jnp.log(x @ A), X, "Both have NaN"),
    ],
)
def test_a_run_that_could_show_nothing_is_inconclusive(port, x, words):
    report = pt.verify(port, port, x)
    assert report.verdict == "inconclusive" and not report and words in report.notes[0]


def test_a_wrong_branch_behind_a_weight_of_zeros_is_no_pass():
    assert not pt.verify(lambda x: x + mlp(A.T, 0 * B)(x), lambda x: x + mlp(A, 0 * B)(x), X)


def test_unequal_inputs_are_noted():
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


def test_padding_is_what_the_user_names_or_an_attention_mask():
    def masked(x, mask):
        return reference(x * mask[..., None])

    x, mask = X.reshape(1, 4, 8), np.array([[1, 1, 1, 0]])
    report = pt.verify(masked, lambda x, attention_mask: reference(x), x, mask)
    assert report.ok and "padding" in report.notes[0]
    assert not pt.verify(masked, lambda x, mask: reference(x), x, mask)
    assert pt.verify(masked, lambda x, mask: reference(x), x, mask, padding=mask)
    assert not pt.verify(masked, lambda x, mask: reference(x), x, mask, padding=mask[:, ::-1])
    with pytest.raises(pt.UsageError, match="leading axes"):
        pt.verify(masked, masked, x, mask, padding=mask.T)


def test_a_model_that_cannot_be_traced_is_judged_by_its_outputs():
    def in_numpy(x):
        return np.tanh(np.asarray(x) @ A) @ B

    assert pt.verify(mlp(), in_numpy, X) and not pt.verify(mlp(b=B.T), in_numpy, X)
    report = pt.verify(in_numpy, mlp(), X)
    assert report.ok and "could not be followed" in report.notes[0]


def test_a_result_that_was_made_a_float_counts():
    def model(reduce, convert):
        return lambda x: {"y": reference(x), "loss": convert(reduce(reference(x)))}

    right = model(jnp.mean, jnp.asarray)
    assert pt.verify(model(jnp.mean, float), right, X)
    assert pt.verify(model(jnp.sum, float), right, X).verdict == "differs"


def test_the_verdict_is_on_a_real_call():
    def port(x):
        return reference(x) * (1 if isinstance(x, jax.core.Tracer) else 2)

    report = pt.verify(port, reference, X)
    assert report.verdict == "differs" and "could not be followed" in report.notes[0]


def test_weights_that_are_offloaded_or_sharded():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "x")
    sharded = jax.device_put(A, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x")))
    assert pt.verify(mlp(sharded), reference, X)
    here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    on_host = jax.device_put(A, here.with_memory_kind("unpinned_host"))
    assert pt.verify(lambda x: x @ jax.device_put(on_host, here), lambda x: x @ A, X)


def test_a_stray_cast_is_placed():
    def port(x):
        h = jnp.tanh(x @ A).astype("bfloat16")  # cast
        return h.astype("float32") @ B

    fault = only_fault(port, reference, X)
    assert "rounds to bfloat16" in fault.cause and "# cast" in code(fault.line)
    assert pt.verify(port, port, X)


def test_angles_in_bfloat16_are_a_fault_in_a_bfloat16_port():
    def model(dtype, of_angles):
        def run(x):
            angles = jnp.arange(900, 904).astype(of_angles)[:, None] * 0.7  # cast
            return (x.astype(dtype) * jnp.cos(angles).astype(dtype)) @ A.astype(jnp.dtype(dtype))

        return run

    assert pt.verify(model("bfloat16", "float32"), model("float32", "float32"), X)
    fault = only_fault(model("bfloat16", "bfloat16"), model("float32", "float32"), X)
    assert "# cast" in code(fault.line) and "All other rounding" in fault.cause


def test_a_wrong_variable_is_placed_on_the_line_that_passes_it():
    def block(x):
        h = jnp.tanh(x @ A)
        result = x  # wrong
        return result, h

    fault = only_fault(lambda x: block(x)[0] @ B, reference, X)
    assert any("# wrong" in code(line) for line in fault.lines), fault


def test_two_results_of_one_operation_are_told_apart():
    def model(part):
        def run(x):
            parts = jnp.split(x @ A, 2, -1)
            return jnp.tanh(parts[part]) @ B[:4]

        return run

    cause = only_fault(model(0), model(1), X).cause
    assert "result of split" in cause and cause.endswith("the reference a later one.")


def test_a_mistake_in_a_numpy_table_is_among_the_lines():
    def model(shift):
        def run(x):
            table = np.arange(8, dtype="float32")
            table[2:] += shift  # wrong
            return reference(x + table)

        return run

    fault = only_fault(model(1), model(0), X)
    assert fault.where == "indices 2..7 of 8 (axis 1)"
    assert any("# wrong" in code(line) for line in fault.lines), fault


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


def test_a_fault_in_a_port_without_modules_has_the_layers_of_the_reference():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.silu(x @ A)

    report = pt.verify(
        lambda x: nn.relu(nn.relu(x @ A) @ A), nn.Sequential([Block(), Block()]).bind({}), X
    )
    (fault,) = report.faults
    assert [it.reference_module for it in fault.occurrences] == ["layers_0", "layers_1"]
    assert "layers_{0,1}" in str(report)


def heads(x):
    return x.reshape(4, 2, 4).swapaxes(0, 1)


def attention(x, slip=None):
    query = jnp.tanh(x @ A)
    key = jnp.tanh(x @ B)
    query = heads(query)
    if slip == "overwritten":
        key = query.reshape(2, 4, 4)  # overwritten
    if slip != "overwritten":
        key = heads(key)
    mixed = jax.nn.softmax(query @ key.mT) @ heads(x)
    mixed = mixed.swapaxes(0, 1).reshape(4, 8)
    outputs = (mixed,)
    if slip == "abandoned":
        return mixed  # abandoned
    return outputs


@pytest.mark.parametrize("slip", ["overwritten", "abandoned"])
def test_a_variable_that_is_thrown_away_unread_points_to_its_line(slip):
    def block(x, slip=None):
        return jnp.tanh(x + attention(x, slip)[0]) @ B

    (fault,) = pt.verify(lambda x: block(x, slip), block, X).faults
    assert any(f"# {slip}" in code(line) for line in fault.lines[:2]), fault.lines


def test_a_fault_that_makes_the_port_chaotic_is_still_placed():
    def layers(x, slip=False):
        for _ in range(24):
            h = x @ A + X
            h = h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True))
            x = (B[0] / h if slip else B[0] * h) @ B  # divided
        return x

    (fault,) = pt.verify(jax.jit(lambda x: layers(x, True)), layers, X).faults
    assert "# divided" in code(fault.line)
