"""Published models are ported by running them, with nothing to go by in the ports' names."""

import numpy as np
import pytest

import paramtree as pt
from tests.models import architectures, ports
from tests.models.scrambling import scrambled
from tests.support import normal

pytestmark = pytest.mark.models
IMAGE, TOKENS = normal(1, 224, 224, 3), np.arange(16)[None] * 137 % 9000

CASES = {
    "distilbert/distilgpt2": (ports.GPT2(scan=True), "AutoModelForCausalLM", TOKENS),
    "HuggingFaceTB/SmolLM2-135M": (architectures.Llama(), "AutoModelForCausalLM", TOKENS),
    "microsoft/resnet-50": (
        architectures.ResNet((3, 4, 6, 3), True),
        "AutoModelForImageClassification",
        IMAGE,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_draft_alone_gives_the_references_logits(name, pretrained):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    port, kind, x = CASES[name]
    reference = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    theirs, (tree, apply) = np.moveaxis(x, -1, 1) if x is IMAGE else x, scrambled(port, x)
    path = pretrained(name)
    suggestion = pt.suggest_rules(
        path, tree, reference=reference, inputs=(x,), reference_inputs=(theirs,), apply=apply
    )
    assert (suggestion.unsure, suggestion.verification.ok) == ([], True)
    logits = apply(pt.merge_params(path, tree, rules=suggestion.rules, match_dtype=True), x)
    expected = reference(torch.asarray(theirs)).logits.detach().numpy()
    assert np.linalg.norm(logits - expected) < 1e-4 * np.linalg.norm(expected)
