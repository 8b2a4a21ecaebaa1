import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paramtree as pt
from tests.rules.checks import applied, assert_reads, shapes
from tests.support import normal

SPELLINGS = [
    ("c.weight_g", "c.weight_v"),
    ("c.parametrizations.weight.original0", "c.parametrizations.weight.original1"),
]


@given(st.data(), shapes, st.sampled_from(SPELLINGS))
def test_it_agrees_with_numpy(data, shape, names):
    kept = data.draw(st.none() | st.integers(0, len(shape) - 1))
    direction, others = normal(*shape), tuple(at for at in range(len(shape)) if at != kept)
    norm = np.sqrt((direction**2).sum(others, keepdims=kept is not None))
    gain = normal(*norm.shape, seed=1)
    stored, want = dict(zip(names, (gain, direction), strict=True)), gain * direction / norm
    assert_reads(data, stored, [pt.FoldWeightNorm()], {"c.weight": want}, 1e-6)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dim", [0, 2, None])
@pytest.mark.parametrize("old", [False, True])
def test_it_gives_the_weight_that_pytorch_computes(old, dim):
    torch = pytest.importorskip("torch")
    utils = torch.nn.utils if old else torch.nn.utils.parametrizations
    torch.manual_seed(0)
    layer = utils.weight_norm(torch.nn.Conv1d(4, 6, 3), dim=dim)
    for value in layer.parameters():
        torch.nn.init.normal_(value)
    layer(torch.zeros(1, 4, 3))
    got = applied({k: x.numpy() for k, x in layer.state_dict().items()}, pt.FoldWeightNorm())
    pt.assert_same(got, {"weight": layer.weight.detach(), "bias": layer.bias.detach()}, atol=1e-6)


def test_a_gate_and_a_value_are_no_weight_norm():
    stored = {"w_g": normal(3, 4), "w_v": normal(3, 4), "b_g": normal(4), "b_v": normal(4)}
    with pytest.raises(pt.MismatchError, match="there is no `weight_g`"):
        applied(stored, pt.FoldWeightNorm())
