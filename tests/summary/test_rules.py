"""What cannot be counted is said, and can be given."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import paramtree as pt
from tests.models.costs import f32

X, UNIT = f32(8, 16), 8 * 16 * 16


class Host(nn.Module):
    def __call__(self, x):
        return jax.pure_callback(lambda x: x, f32(*x.shape), x, vmap_method="expand_dims")


class Loop(nn.Module):
    @nn.compact
    def __call__(self, x):
        w = self.param("w", nn.initializers.ones, (16, 16))
        return lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ w, x)


def around(module):
    return nn.Sequential([nn.Dense(16), module])


def test_an_unknown_primitive_is_listed_with_its_module():
    summary = pt.summarize(around(Host()), X)
    assert summary.to_dict()["unsupported"] == [
        {"name": "pure_callback", "path": "layers_1", "phase": "forward", "count": 1}
    ]
    assert (summary.complete, summary.total.macs) == (False, UNIT)
    assert "(incomplete)" in str(summary).splitlines()[0]
    assert "Not counted: pure_callback in 'layers_1'" in str(summary)


def test_a_backward_pass_that_fails_leaves_the_forward_figures_and_the_reason():
    summary = pt.summarize(around(Host()), X)
    assert (summary.total.backward_macs, summary["layers_0"].saved_bytes) == (None, None)
    assert "callbacks do not support JVP" in summary.notes[0]


def test_an_op_rule_prices_a_primitive():
    rules = {"pure_callback": lambda inputs, outputs, params: 3 * outputs[0].size}
    summary = pt.summarize(around(Host()), X, op_rules=rules)
    assert (summary.complete, summary["layers_1"].flops, summary["layers_1"].macs) == (True, 384, 0)


def test_an_op_rule_overrides_a_price_in_both_passes():
    total = pt.summarize(
        nn.Dense(16), X, op_rules={lax.dot_general_p: lambda *_: {"macs": 7}}
    ).total
    assert (total.macs, total.flops, total.backward_macs) == (7, 14 + 128, 7)


def test_an_op_rule_that_is_never_used_is_noted():
    assert "'dot'" in pt.summarize(nn.Dense(16), X, op_rules={"dot": lambda *_: 1}).notes[0]


def test_a_while_loop_counts_once_and_says_so():
    summary = pt.summarize(around(Loop()), X)
    assert (summary["layers_1"].macs, summary.complete) == (UNIT, False)
    assert "trip_counts={'layers_1': n}" in summary.notes[0]
    assert summary.total.backward_macs is None


@pytest.mark.parametrize("trip_counts", [10, {"layers_1": 10}, {"layers_.*": 10}])
def test_trip_counts_can_be_given(trip_counts):
    summary = pt.summarize(around(Loop()), X, trip_counts=trip_counts, backward=False)
    assert (summary["layers_1"].macs, summary.complete) == (10 * UNIT, True)
    assert summary["layers_1"].flops == 10 * 2 * UNIT + 11 * (128 + 1)


def test_a_cond_counts_its_costliest_branch_and_says_so():
    def choose(w, x):
        return lax.switch(x.argmax(), [lambda: x, lambda: x @ w @ w, lambda: x @ w])

    summary = pt.summarize(choose, f32(16, 16), X)
    assert (summary.total.macs, summary.total.backward_macs) == (2 * UNIT, 3 * UNIT)
    assert summary.notes == ("The cond in the top level is counted by its costliest branch.",)


def test_an_unknown_primitive_in_a_cheaper_branch_is_still_listed():
    def choose(w, x):
        return lax.cond(x.sum() > 0, lambda: x @ w, lambda: jax.pure_callback(abs, X, x))

    assert not pt.summarize(choose, f32(16, 16), X).complete


@pytest.mark.parametrize("key", [nn.Sequential, "Sequential", "layers_1"])
def test_a_module_rule_stands_in_for_all_that_is_inside(key):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            inner = [nn.Dense(16, parent=None), Host(parent=None)]
            return nn.Sequential(inner, name="layers_1")(nn.Dense(16)(x))

    rules = {key: lambda module, x: {"macs": x.size}}
    summary = pt.summarize(Model(), X, module_rules=rules, backward=False)
    assert (summary.total.macs, summary["layers_1"].own.flops) == (UNIT + 128, 256)
    assert (summary["layers_1/layers_0"].macs, summary["layers_1/layers_0"].params) == (0, 272)
    assert summary.complete
    assert "'layers_1'" in summary.notes[0]


def test_a_module_keeps_its_traced_backward_pass_unless_the_rule_gives_one():
    def backward_macs(price):
        summary = pt.summarize(around(nn.Dense(16)), X, module_rules={"layers_1": lambda *_: price})
        return summary["layers_1"].backward_macs

    assert backward_macs(5) == 2 * UNIT
    assert backward_macs({"macs": 5, "backward_macs": 9}) == 9


class Priced(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.Dense(16)(x), None

    def flops(self, x, _=None):
        return 10 * x.size


def test_a_flops_method_is_multiplied_by_scan_and_vmap():
    split = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    assert pt.summarize(Priced(), X).total.flops == 1280
    assert pt.summarize(nn.scan(Priced, length=3, **split)(), X, None).operations[0].flops == 3840
    ensemble = nn.vmap(Priced, in_axes=None, axis_size=5, **split)
    assert pt.summarize(ensemble(), X).operations[0].flops == 5 * 1280


def test_a_flops_method_can_be_turned_off():
    assert pt.summarize(Priced(), X, module_rules={Priced: None}).total.macs == UNIT


def test_a_flops_method_for_another_tool_is_passed_over_with_a_note():
    class Foreign(nn.Dense):
        def flops(self, height, width):
            return height * width

    summary = pt.summarize(Foreign(16), X)
    assert summary.total.macs == UNIT
    assert "Foreign.flops gave no price" in summary.notes[0]


def test_a_mask_gives_the_parameters_in_use():
    mask = {"layers_0": {"kernel": jnp.arange(16) < 4}, "layers_1": {"bias": False}}
    for given in mask, {"params": mask}:
        summary = pt.summarize(around(nn.Dense(2)), X, mask=given)
        assert [(m.params, m.pruned) for m in summary.modules] == [(112, 194), (80, 192), (32, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": {"layer_0": {"bias": 1}}}, "nearest names are 'layers_0/bias'"),
        ({"mask": {"layers_0": {"bias": jnp.ones(3)}}}, r"shape \(3,\).*\(16,\)"),
        ({"module_rules": {"Dens": lambda *_: 1}}, "did you mean 'Dens.*'"),
        ({"module_rules": {"Dense": lambda *_: "many"}}, "returned 'many'"),
        ({"module_rules": {"Dense": lambda *_: {"mac": 1}}}, "keys 'macs'"),
        ({"module_rules": {3: lambda *_: 1}}, "pattern"),
        ({"op_rules": {"add": 1}}, "op_rules is a dict"),
        ({"op_rules": {"add": lambda *_: -1}}, "returned -1"),
        ({"trip_counts": {"layers_0": 3}}, "did you mean 'layers_1'|nearest"),
        ({"trip_counts": -1}, "whole number"),
        ({"depth": -1}, "0 or more"),
        ({"kwargs": True}, "kwargs is a dict"),
        ({"method": "encode"}, "no method 'encode'"),
    ],
)
def test_a_bad_option_is_refused_with_the_fix(options, message):
    with pytest.raises(pt.ParamtreeError, match=message):
        pt.summarize(around(Loop()), X, **options)


@pytest.mark.parametrize("wrap", [lambda cls: cls, nn.jit, nn.remat])
def test_a_price_does_not_hide_a_gradient_that_the_model_takes(wrap):
    class Forces(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.value_and_grad(lambda layer, x: layer(x).sum(), wrap(nn.Dense)(16), x)

    rules = {nn.Dense: lambda *_: {"macs": UNIT}}
    assert pt.summarize(Forces(), X, module_rules=rules).total.macs == 2 * UNIT


def test_a_fraction_of_a_trip_is_refused():
    def loop(w, x):
        return jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ w, x)

    w = jax.ShapeDtypeStruct((2, 2), "float32")
    assert pt.summarize(loop, w, w, trip_counts={"": 3.0}).total.macs == 24
    with pytest.raises(pt.UsageError, match="whole number"):
        pt.summarize(loop, w, w, trip_counts={"": 2.9})
