import dataclasses
import functools

import pytest

import paramtree as pt
from tests.models.costs import CASES, LARGE, blocks_macs


@functools.cache
def summary_of(name):
    case = CASES[name]
    return pt.summarize(case.make(), *case.inputs, kwargs=case.kwargs)


@pytest.mark.parametrize("name", CASES)
def test_macs_match_the_formula_in_both_passes(name):
    summary, case = summary_of(name), CASES[name]
    assert (summary.total.macs, summary.total.backward_macs) == (case.macs, case.backward_macs)
    assert summary.complete
    assert summary.notes == ()


@pytest.mark.parametrize("name", ["dino", "vit_b16_scan_remat", "lstm", "nnx_mlp", "resnet50"])
def test_own_and_inclusive_figures_add_up(name):
    summary = summary_of(name)
    for field, total in dataclasses.asdict(summary.total).items():
        assert sum(getattr(module.own, field) for module in summary.modules) == total
        for module in summary.modules:
            below = sum(getattr(m, field) for m in summary.modules if m.parent == module.path)
            assert getattr(module, field) == getattr(module.own, field) + below
        if field.endswith(("macs", "flops")):
            assert sum(getattr(op, field) for op in summary.operations) == total


def test_published_figures_are_met():
    assert round(2 * summary_of("clip_b16").total.macs / 1e9, 2) == 41.09
    assert summary_of("vit_b16").total.params == 86_567_656
    assert summary_of("resnet50").total.params == 25_557_032


def test_a_scanned_block_runs_twelve_times_and_recomputes_apart():
    looped, scanned = summary_of("vit_b16"), summary_of("vit_b16_scan_remat")
    assert scanned["blocks/attn"].calls == 12
    assert scanned["blocks/attn"].macs == 12 * looped["block3/attn"].macs
    assert scanned["blocks/fc1"].flops == 12 * looped["block3/fc1"].flops
    assert looped.total.recomputed_flops == 0
    # Nothing in the backward pass needs the result of a block's last product.
    assert scanned.total.recomputed_macs == blocks_macs(197, 768, 12) - 12 * 4 * 197 * 768**2
    assert scanned["blocks"].saved_bytes == 12 * 197 * 768 * 4


def test_wrapped_modules_are_siblings_of_their_wrappers():
    dino, lstm = summary_of("dino"), summary_of("lstm")
    assert (dino["Dense_0"].macs, dino["WeightNorm_0"].macs) == (4 * 256 * 4096, 0)
    assert dino.total.state == 2 * 2 * 2048
    assert (lstm["LSTMCell_0"].macs, lstm["RNN_0"].macs) == (CASES["lstm"].macs, 0)


def test_a_shared_module_has_its_parameters_once_and_its_work_each_time():
    shared = summary_of("shared")["shared"]
    assert (shared.calls, shared.params, shared.macs) == (2, 257 * 256, 2 * 8 * 256 * 256)


def test_seventy_billion_parameters_need_no_memory():
    total = pt.summarize(LARGE.make(), *LARGE.inputs).total
    assert total.params == 87 * (12 * 8192**2 + 13 * 8192) + 32002 * 8192
    assert (total.macs, total.backward_macs) == (LARGE.macs, LARGE.backward_macs)
