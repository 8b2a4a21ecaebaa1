import copy
import threading

import flax.linen
import numpy as np
import pytest

import paramtree as pt
from tests.models.costs import blocks_macs, f32

torch = pytest.importorskip("torch")
nn = torch.nn


class Branching(nn.Module):
    """Needs its input's values, and writes to itself."""

    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout()
        self.seen, self.lock = [], threading.Lock()
        self.step = lambda x: self.drop(self.norm(self.fc(x)))

    def forward(self, x, fail=False):
        self.seen.append(x)
        for _ in range(int(x.max())):
            x = self.step(x)
        if fail:
            raise OverflowError("from the model")
        return x


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("make", "shape", "macs"),
    [
        (
            lambda: nn.Conv2d(8, 16, 3, stride=2, padding=1, groups=4),
            (2, 8, 10, 10),
            2 * 25 * 16 * 18,
        ),
        (lambda: nn.ConvTranspose2d(8, 4, 4, stride=2, groups=2), (1, 8, 5, 5), 25 * 8 * 2 * 16),
        (lambda: nn.LSTM(8, 16, bidirectional=True), (5, 2, 8), 2 * 10 * 4 * 16 * 24),
        (lambda: nn.GRU(8, 16), (5, 2, 8), 10 * 3 * 16 * 24),
        (
            lambda: nn.TransformerEncoderLayer(16, 2, 64, batch_first=True).eval(),
            (1, 10, 16),
            blocks_macs(10, 16, 1),
        ),
        (
            lambda: nn.Sequential(
                *(
                    nn.BatchNorm2d(4),
                    nn.GroupNorm(2, 4),
                    nn.MaxPool2d(2),
                    nn.Hardswish(),
                    nn.PReLU(),
                ),
                *(nn.Upsample(scale_factor=2, mode="bicubic"), nn.Dropout2d(), nn.AvgPool2d(2)),
                *(nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.RMSNorm(36), nn.LogSoftmax(-1)),
            ),
            (2, 4, 8, 8),
            0,
        ),
    ],
)
def test_macs_match_the_formula(make, shape, macs, device):
    with torch.device(device):
        model, x = make(), torch.ones(shape)
    summary = pt.summarize(model, x)
    assert (summary.total.macs, summary.unsupported, summary.notes) == (macs, (), ())
    assert summary.total.params == sum(p.numel() for p in model.parameters())
    assert summary.total.backward_macs is None


@pytest.mark.parametrize("needs_values", [False, True])
def test_fused_attention_and_lstms_count_with_and_without_values(needs_values):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(8, 8)

        def forward(self, x):
            x = self.lstm(x * x.max().item() if needs_values and x.any() else x)[0][None]
            return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    with torch.inference_mode():
        summary = pt.summarize(Model(), torch.ones(3, 5, 8))
    assert (summary["lstm"].macs, summary[""].own.macs) == (15 * 4 * 8 * 16, 2 * 3 * 5 * 5 * 8)
    assert (summary.complete, bool(summary.notes)) == (True, needs_values)


def test_a_port_and_its_original_take_the_same_input_and_agree():
    original = pt.summarize(nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 4)), f32(8, 16))
    port = pt.summarize(
        flax.linen.Sequential([flax.linen.Dense(32), flax.linen.Dense(4)]), f32(8, 16)
    )
    for a, b in zip(original.modules, port.modules, strict=True):
        assert (a.params, a.macs, a.flops, a.outputs) == (b.params, b.macs, b.flops, b.outputs)


def test_tied_weights_count_once():
    model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 100, bias=False))
    model[1].weight = model[0].weight
    total = pt.summarize(model, np.zeros((2, 3), np.int64)).total
    assert (total.params, total.macs) == (800, 6 * 800)


def test_pruning_masks_are_honoured():
    from torch.nn.utils import prune

    model = nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 10))
    prune.custom_from_mask(model[0], "weight", torch.eye(10))
    weight = model[0].weight
    summary = pt.summarize(model, f32(1, 10), mask={"1.bias": torch.arange(10) < 3})
    assert [(m.params, m.pruned) for m in summary.modules[1:]] == [(20, 90), (103, 7)]
    assert (summary.total.macs, summary.total.state) == (200, 0)
    assert summary[""].own.flops == 0
    assert model[0].weight is weight


@pytest.mark.parametrize("fail", [False, True])
def test_the_module_is_unchanged_also_after_an_error(fail):
    model = Branching()
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    if fail:
        with pytest.raises(OverflowError, match="from the model"):
            pt.summarize(model, torch.full((8, 16), 3.0), kwargs={"fail": True})
    else:
        summary = pt.summarize(model, torch.full((8, 16), 3.0))
        assert (summary["fc"].calls, summary.total.macs) == (3, 3 * 8 * 256)
        assert "these very inputs" in summary.notes[0]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.seen, model.training, "forward" in vars(model.fc)) == ([], True, False)
    assert torch.equal(torch.get_rng_state(), seed)
    assert torch.backends.mha.get_fastpath_enabled()
    assert torch.backends.mkldnn.enabled


def test_a_module_that_needs_values_says_so_when_it_has_none():
    with pytest.raises(Exception, match="without values"):
        pt.summarize(Branching(), f32(8, 16))


def test_an_unknown_operator_is_listed_until_a_rule_prices_it():
    class Eigenvalues(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x)

    model = nn.Sequential(nn.Linear(4, 4), Eigenvalues())
    (missing,) = pt.summarize(model, f32(4, 4)).unsupported
    assert (missing.name, missing.path) == ("_linalg_eigh", "1")
    by_op = pt.summarize(model, f32(4, 4), op_rules={missing.name: lambda i, o, p: i[0].numel()})
    by_module = pt.summarize(model, f32(4, 4), module_rules={Eigenvalues: lambda m, x: x.numel()})
    assert (by_op["1"].flops, by_module["1"].flops) == (16, 16)
    assert by_op.complete
    assert by_module.complete


def test_a_transformers_model_is_counted_from_its_config():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=100)
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(config)
    summary = pt.summarize(model, kwargs={"input_ids": torch.zeros(1, 10, dtype=torch.long)})
    assert summary.total.macs == blocks_macs(10, 32, 2) + 10 * 32 * 100
    assert summary.total.params == model.num_parameters()
    assert summary.complete


def test_a_mixture_of_experts_counts_the_experts_that_run():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    with torch.device("meta"):
        model = transformers.MixtralModel(transformers.MixtralConfig(**sizes))
    summary = pt.summarize(model, torch.zeros(1, 16, dtype=torch.long))
    assert summary["layers/0/mlp/experts"].macs == 16 * 2 * 3 * 64 * 128


def test_a_transform_costs_what_it_does_in_jax():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.rfft(x)

    assert pt.summarize(Spectrum(), f32(8, 16)).total.flops == 2.5 * 128 * 4


def test_a_lazy_module_is_refused_with_the_fix():
    with pytest.raises(pt.ParamtreeError, match="Call it once first"):
        pt.summarize(nn.LazyLinear(3), f32(2, 4))


@pytest.mark.parametrize("options", [{}, {"stable": True}])
def test_a_sort_is_counted_along_its_axis(options):
    def sort(model, x):
        return torch.sort(x, dim=0, **options).values

    assert pt.summarize(nn.Identity(), torch.ones(1024, 2), method=sort).total.flops == 2048 * 10
