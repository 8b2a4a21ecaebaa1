"""References that are built from torch.nn's own layers."""

import flax.linen as nn
import numpy as np
import pytest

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
    (rule,) = (eval(text, {"Map": pt.Map}) for text in report.faults[0].rules)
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


def test_a_reference_in_training_mode_is_named_and_left_as_it_was():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Dropout())
    seed, x = torch.get_rng_state(), normal(4, 8)
    first, second = pt.verify(lambda x: nn.tanh(x / np.sqrt(1 + 1e-5)), model, x).faults
    assert "training mode" in first.cause and "random numbers in 2" in second.cause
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
