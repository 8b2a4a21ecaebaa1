"""References that are built from torch.nn's own layers."""

import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import paramtree as pt

pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.verify.cases import normal
from tests.verify.pairs import arrays, conv, dense, randomized, torch

IMAGE = normal(2, 6, 6, 3)


def verify(port, params, model):
    bound = port.bind({"params": params})
    return pt.verify(bound, model, IMAGE, reference_inputs=IMAGE.transpose(0, 3, 1, 2))


def mended(report, params, model):
    """The parameters, with the report's rules applied to the reference's weights."""
    (rule,) = (eval(f"pt.{text}", {"pt": pt}) for text in report.faults[0].rules)
    stored = {rule.source: arrays(model)[rule.source]}
    return pt.merge_params(stored, params, rules=[rule], dont_load=f"(?!{rule.target}$).*")


def test_an_unflipped_transposed_convolution():
    model = randomized(torch.nn.Sequential(torch.nn.ConvTranspose2d(3, 5, 2, 2), torch.nn.ReLU()))
    w, port = arrays(model), nn.Sequential([nn.ConvTranspose(5, (2, 2), (2, 2)), nn.relu])
    params = {"layers_0": {"kernel": w["0.weight"].transpose(2, 3, 0, 1), "bias": w["0.bias"]}}
    report = verify(port, params, model)
    assert report.faults[0].module == "layers_0" and "flipped" in report.faults[0].cause
    assert verify(port, mended(report, params, model), model).ok


def test_a_flatten_in_another_order():
    layers = (
        torch.nn.Conv2d(3, 5, 3),
        torch.nn.ReLU(True),
        torch.nn.Flatten(),
        torch.nn.Linear(80, 7),
    )
    model = randomized(torch.nn.Sequential(*layers))
    port = nn.Sequential(
        [nn.Conv(5, (3, 3), padding="VALID"), nn.relu, lambda x: x.reshape(2, -1), nn.Dense(7)]
    )
    params = {"layers_0": conv(arrays(model), "0"), "layers_3": dense(arrays(model), "3")}
    report = verify(port, params, model)
    assert report.faults[0].module == "layers_3" and "flatten" in report.faults[0].cause
    assert verify(port, mended(report, params, model), model).ok


def test_same_padding_is_proved_where_the_image_resembles_its_transpose():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.Conv2d(8, 4, 1))
    w = arrays(randomized(model))
    model[0].bias.data = torch.linspace(-4, 4, 8)  # Most of each value is now its channel's mean.
    params = {"layers_0": conv(arrays(model), "0"), "layers_1": conv(w, "1")}
    port = nn.Sequential([nn.Conv(8, (3, 3), 2), nn.Conv(4, (1, 1))]).bind({"params": params})
    for image in normal(6, 1, 8, 8, 3):
        report = pt.verify(port, model, image, reference_inputs=image.transpose(0, 3, 1, 2))
        (fault,) = report.faults
        assert 'padding="SAME"' in fault.cause and "from module 0" in str(report)


def test_an_output_may_move_its_channels_but_not_swap_height_and_width():
    def port(x):
        return nn.tanh(x).swapaxes(1, 2)

    nchw = IMAGE.transpose(0, 3, 1, 2)
    assert pt.verify(nn.tanh, torch.nn.Tanh(), IMAGE, reference_inputs=nchw)
    assert not pt.verify(port, torch.nn.Tanh(), IMAGE, reference_inputs=nchw)


def test_a_port_in_training_mode_is_named():
    model, x = torch.nn.BatchNorm1d(8).eval(), normal(4, 8)
    ones, zeros = np.ones(8, "float32"), np.zeros(8, "float32")
    port = nn.BatchNorm(use_running_average=False).bind(
        {"params": {"scale": ones, "bias": zeros}, "batch_stats": {"mean": zeros, "var": ones}},
        mutable="batch_stats",
    )
    assert "use_running_average=True" in pt.verify(port, model, x).faults[0].cause


def test_tensors_for_the_port_are_refused():
    with pytest.raises(pt.UsageError, match="numpy"):
        pt.verify(nn.tanh, torch.nn.Tanh(), torch.ones(3))


def test_a_reference_in_training_mode_is_named_and_left_as_it_was():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Dropout())
    seed, x = torch.get_rng_state(), normal(4, 8)
    first, second = pt.verify(lambda x: nn.tanh(x / np.sqrt(1 + 1e-5)), model, x).faults
    assert "training mode" in first.cause and "random numbers in module 2" in second.cause
    assert model.training and not model[0].running_mean.any()
    assert torch.equal(seed, torch.get_rng_state())


def test_a_function_or_a_method_of_a_module_is_a_reference():
    model, x = torch.nn.Sequential(torch.nn.Tanh()), normal(4, 8)
    assert pt.verify(nn.tanh, model.forward, x).ok
    report = pt.verify(lambda x: nn.sigmoid(x) * 2, lambda x: model(x) * 2, x)
    assert [fault.reference_module for fault in report.faults] == ["0"]


def test_the_arguments_in_the_wrong_order():
    with pytest.raises(pt.UsageError, match="comes first"):
        pt.verify(torch.nn.Tanh(), nn.tanh, IMAGE)


def test_a_reference_that_refuses_the_inputs():
    with pytest.raises(RuntimeError, match="reference_inputs"):
        pt.verify(nn.tanh, torch.nn.Conv2d(3, 5, 3), IMAGE)


def test_tf32_is_off_during_the_run_and_back_on_after_it():
    seen = []

    def reference(x):
        seen.append(torch.get_float32_matmul_precision())
        return torch.tanh(x)

    torch.set_float32_matmul_precision("high")
    try:
        assert pt.verify(nn.tanh, reference, IMAGE)
        assert (seen, torch.get_float32_matmul_precision()) == (["highest"], "high")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_another_thread_is_not_recorded():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 4))
    alone, main, results = len(pt.record(model, IMAGE)), threading.get_ident(), []

    def serve(*_):
        if threading.get_ident() == main:
            thread = threading.Thread(target=lambda: results.append(model(torch.ones(2, 3))))
            thread.start()
            thread.join()

    model[1].register_forward_hook(serve)
    assert len(pt.record(model, IMAGE)) == alone and results[0].requires_grad


def test_the_reference_runs_on_its_own_weights_and_a_write_to_them_is_undone():
    model, seen = torch.nn.Embedding(5, 3, max_norm=0.1), []
    before = model.weight.detach().clone()
    model.register_forward_hook(lambda module, *_: seen.append(module.weight.data_ptr()))
    pt.record(model, np.arange(5))
    assert seen == [model.weight.data_ptr()] and torch.equal(model.weight, before)


def heads(count):
    def attend(x):
        q = x.reshape(2, 6, count, -1)
        scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, q))
        return jnp.einsum("bhqk,bkhd->bqhd", scores, q).reshape(x.shape)

    return attend


def four_heads(x):
    q = torch.reshape(x, (2, 6, 4, -1)).transpose(1, 2)
    return ((q @ q.mT).softmax(-1) @ q).transpose(1, 2).flatten(2)


F = torch.nn.functional
SHOWN = {
    "heads": (heads(2), four_heads, "[2,6,2,6]", "[2,6,4,3]"),
    "groups": (
        lambda x: nn.GroupNorm(2, use_bias=False, use_scale=False, epsilon=1e-5).apply({}, x),
        lambda x: F.group_norm(x.mT, 4).mT,
        "GroupNorm",
        "group=4",
    ),
    "count_include_pad": (
        lambda x: nn.avg_pool(x[:, None], (1, 3), padding="SAME")[:, 0],
        lambda x: F.avg_pool1d(x.mT, 3, 1, 1, count_include_pad=False).mT,
        "avg_pool",
        "count_include_pad=False",
    ),
    "ceil_mode": (
        lambda x: nn.max_pool(x, (3,), (2,)),
        lambda x: F.max_pool1d(x.mT, 3, 2, ceil_mode=True).mT,
        "reduce_window_max",
        "ceil_mode=True",
    ),
    "align_corners": (
        lambda x: jax.image.resize(x, (2, 12, 12), "linear"),
        lambda x: F.interpolate(x.mT, 12, mode="linear", align_corners=True).mT,
        "resize",
        "align_corners=True",
    ),
}


@pytest.mark.parametrize("name", SHOWN)
def test_the_diff_of_operations_shows_a_mistake_that_has_no_cause(name):
    port, reference, ours, theirs = SHOWN[name]
    report = pt.verify(port, reference, normal(2, 6, 12))
    sides = [" ".join(it for it in report.faults[0].operations if it[0] == sign) for sign in "-+"]
    assert ours in sides[0] and theirs in sides[1], report


class Cached(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(4, 5, 8))

    def forward(self, x):
        self.keys[:, 1] = x.tanh()
        return x.sin()


@pytest.mark.parametrize("position, ok", [(1, True), (2, False), (None, False)])
def test_a_cache_counts_even_if_this_step_does_not_read_it(position, ok):
    class Port(nnx.Module):
        def __init__(self):
            self.k = nnx.Cache(jnp.zeros((4, 5, 8)))

        def __call__(self, x):
            if position:
                self.k[...] = self.k[...].at[:, position].set(jnp.tanh(x))
            return jnp.sin(x)

    report = pt.verify(Port(), Cached(), normal(4, 8))
    assert report.ok == ok, report


def test_a_reference_in_inference_mode_is_widened_and_put_back():
    norm, linear, x = torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8, False), normal(4, 8)
    pt.record(torch.inference_mode()(lambda x: norm(x)), x)
    assert not norm.running_mean.any()

    def reference(x):
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            return linear(x)

    kernel = linear.weight.detach().numpy().T
    assert pt.verify(lambda x: x @ kernel, reference, x)
    with pytest.raises(pt.UsageError, match="inference_mode"):
        pt.verify(lambda x: x @ kernel, reference, x, grad=True)


def test_a_reference_may_return_numbers_and_numpy_arrays():
    def reference(x):
        return torch.tanh(x).numpy(), torch.tanh(x).sum().item()

    assert pt.verify(lambda x: (jnp.tanh(x), jnp.tanh(x).sum()), reference, IMAGE)
    assert not pt.verify(lambda x: (jnp.tanh(x), jnp.tanh(x).mean()), reference, IMAGE)


def test_gradients_of_a_complex_output_are_not_passed_over():
    def port(x):
        return x * x, jnp.fft.rfft(jax.lax.stop_gradient(x))

    report = pt.verify(port, lambda x: (x * x, torch.fft.rfft(x)), IMAGE, grad=True)
    assert report.verdict == "inconclusive"
