"""A quick sample of the generator's pairs."""

import pytest

from tests.verify import generator


@pytest.mark.parametrize("seed", range(10))
def test_the_verdict_is_that_of_a_plain_comparison(seed):
    kind, report = generator.outcome(seed, with_torch=False)
    assert not kind.startswith("false"), f"{generator.spec_of(seed, False)}\n{report}"


WITH_TORCH = [it for it in range(10, 30) if generator.spec_of(it, True).torch]
MAPPED_OVER_A_PERMUTED_INPUT = [5196, 5794]


@pytest.mark.parametrize("seed", [*WITH_TORCH, *MAPPED_OVER_A_PERMUTED_INPUT])
def test_the_verdict_against_pytorch_is_that_of_a_plain_comparison(seed):
    pytest.importorskip("torch")
    kind, report = generator.outcome(seed)
    assert not kind.startswith("false"), f"{generator.spec_of(seed)}\n{report}"
