"""Ports of transformers' models: right ones pass, and planted faults are placed and explained."""

import copy
import json
import linecache

import pytest

import paramtree as pt

pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.verify import cases, pairs

TINY = {
    cases.vit: pairs.tiny_vit,
    cases.gpt2: pairs.tiny_gpt2,
    cases.resnet: pairs.tiny_resnet,
    cases.llama: pairs.tiny_llama,
    cases.whisper: pairs.tiny_whisper,
}
PRETRAINED = {
    cases.vit: ("ViTForImageClassification", "google/vit-base-patch16-224"),
    cases.gpt2: ("GPT2LMHeadModel", "distilbert/distilgpt2"),
    cases.llama: ("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M"),
    cases.whisper: ("WhisperForConditionalGeneration", "openai/whisper-tiny"),
}


def pretrained(case):
    cls, name = PRETRAINED[case]
    return getattr(pairs.transformers, cls).from_pretrained(name, dtype="float32").eval()


def planted(rows):
    ids = [f"{case.__name__}-{'-'.join(faults)}" for case, faults, *_ in rows]
    return pytest.mark.parametrize("case, faults, module, step, code, cause", rows, ids=ids)


def assert_placed(report, module, step, code):
    fault = report.faults[0]
    file, _, line = fault.line.rpartition(":")
    assert not report.ok
    assert (fault.module, fault.step) == (module, step), report
    assert code in linecache.getline(file, int(line)), report
    assert len(str(report).splitlines()) < 30


@pytest.mark.parametrize("case", TINY, ids=lambda case: case.__name__)
def test_a_right_port_passes(case):
    report = case(TINY[case]())
    assert report.ok and report.error < 1e-5 and not report.unchecked, report


@pytest.mark.parametrize("case", [cases.resnet, cases.llama], ids=lambda case: case.__name__)
def test_a_right_port_passes_in_bfloat16(case):
    report = case(TINY[case](), dtype="bfloat16")
    assert report.ok and report.precision == "bfloat16", report
    assert report.rounding.port > 1e-3 and report.rounding.reference == 0


def test_a_right_port_passes_against_a_reference_in_bfloat16():
    report = cases.llama(copy.deepcopy(pairs.tiny_llama()).bfloat16())
    assert report.ok and report.precision == "bfloat16", report


@pytest.mark.parametrize(
    "fault, module, code", [("tanh", "blocks/mlp", "nn.gelu"), ("1e-5", "blocks/ln1", "ln1")]
)
def test_a_fault_far_smaller_than_the_rounding_is_placed_in_bfloat16(fault, module, code):
    assert_placed(cases.vit(pairs.tiny_vit(), (fault,), "bfloat16"), module, 0, code)


@planted(cases.PLANTED)
def test_a_fault_is_placed_and_explained(case, faults, module, step, code, cause):
    report = case(TINY[case](), tuple(faults))
    assert_placed(report, module, step, code)
    assert cause in (report.faults[0].cause or ""), report


def test_two_faults_come_in_the_order_of_execution():
    report = cases.vit(pairs.tiny_vit(), ("tanh", "transposed"))
    found = json.loads(json.dumps(report.to_dict(), allow_nan=False))["faults"]
    assert [(it["module"], it["step"], it["reference_module"]) for it in found] == [
        ("blocks/mlp", 0, "vit.layers.0.mlp.activation_fn"),
        ("blocks/attn/out", 1, "vit.layers.1.attention.o_proj"),
    ]
    assert [it["step"] for it in found[0]["occurrences"]] == [0, 1, 2]
    assert "blocks/mlp, steps 0..2" in str(report)
    assert "vit.layers.{0..2}.mlp.activation_fn" in report.to_html()


def test_the_rules_of_a_report_mend_the_port():
    faults = "offset", "interleaved", "gate and up"
    report = cases.llama(pairs.tiny_llama(), faults)
    written = {rule for fault in report.faults for rule in fault.rules}
    rules = [eval(f"pt.{rule}", {"pt": pt}) for rule in written]
    assert len(rules) == 7 and len(str(report).splitlines()) < 30, report
    assert cases.llama(pairs.tiny_llama(), faults, rules=rules).ok


def test_rtol_accepts_a_small_difference_and_no_larger_one():
    assert cases.vit(pairs.tiny_vit(), ("tanh",), rtol=1e-3).ok
    report = cases.vit(pairs.tiny_vit(), ("tanh", "transposed"), rtol=1e-3)
    assert [fault.module for fault in report.faults] == ["blocks/attn/out"]


@pytest.mark.models
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", PRETRAINED, ids=lambda case: case.__name__)
def test_a_right_port_of_a_pretrained_model_passes(case, dtype):
    report = case(pretrained(case), dtype=dtype)
    assert report.ok, report


@pytest.mark.models
@planted([row for row in cases.PLANTED if row[0] in PRETRAINED])
def test_a_fault_in_a_pretrained_model_is_placed(case, faults, module, step, code, cause):
    report = case(pretrained(case), tuple(faults))
    assert_placed(report, module, step, code)
    assert report.faults[0].cause, report
