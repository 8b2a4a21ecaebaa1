"""The page of a verification, in Chromium."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import paramtree as pt
from tests.support import normal

pytestmark = pytest.mark.browser


class Layer(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x):
        return x + nn.Dense(8, name="dense")(nn.LayerNorm(self.epsilon, name="norm")(x))


class Model(nn.Module):
    wrong: bool

    @nn.compact
    def __call__(self, x):
        for at in range(3):
            x = Layer(0.01 if self.wrong and at != 1 else 1e-6, name=f"encoder.layer_{at}")(x)
        x = nn.Dense(4, name="head")(x)
        return jnp.tanh(x) if self.wrong else nn.sigmoid(x)


@pytest.fixture(scope="module")
def markup():
    x = normal(3, 5, 8)
    variables = Model(False).init(jax.random.key(0), x)
    return pt.verify(Model(True).bind(variables), Model(False).bind(variables), x).to_html()


@pytest.fixture
def page(show, markup):
    return show(markup)


def selected(page):
    return page.locator("[aria-selected=true] .pt-label").inner_text()


def test_faults_are_ranked_and_counted_and_lead_to_their_rows(page):
    rows = [row.split() for row in page.locator(".pt-table tbody tr").all_inner_texts()]
    assert [(row[0], row[1], row[-1]) for row in rows] == [
        ("#1", "the", "1"),
        ("#2", "encoder.layer_{0,2}/norm", "2"),
    ]
    page.get_by_role("button", name="Collapse all").click()
    for link, label in zip(
        page.locator(".pt-link button").all(), ["(own code)", "norm"] * 2, strict=True
    ):
        link.click()
        assert selected(page) == label


def test_every_ancestor_of_a_fault_is_marked_and_nothing_else(page):
    marked = page.locator(".pt-row.pt-changed .pt-label").all_inner_texts()
    assert marked == ["(own code)", "encoder", "layer_0", "norm", "layer_2", "norm"]
    assert "%" not in page.locator(".pt-outline").inner_text()


def test_the_error_is_drawn_in_the_order_of_execution(page):
    points = page.locator(".pt-plot .pt-points").evaluate_all("x => x.map(p => p.getBBox().x)")
    assert len(points) == 2 and points[1] < points[0]
    page.locator(".pt-plot").press("Enter")
    assert selected(page) == "(own code)"


def test_the_diff_reads_on_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert "tanh" in page.locator(".pt-source.pt-removed").first.inner_text()
    assert "logistic" in page.locator(".pt-source.pt-added").first.inner_text()
    too_wide = "all => all.filter(x => x.scrollWidth > x.clientWidth).map(x => x.className)"
    assert page.locator("html, .pt-source, .pt-wide, .pt-line").evaluate_all(too_wide) == []


def test_the_rules_that_mend_a_weight_run_as_copied(show):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    reference = torch.nn.Linear(8, 8, bias=False)
    untransposed = {"params": {"kernel": reference.weight.detach().numpy()}}
    report = pt.verify(nn.Dense(8, use_bias=False).bind(untransposed), reference, normal(5, 8))
    scope = {"pt": pt}
    exec(show(report.to_html()).locator(".pt-code").text_content(), scope)
    assert [str(rule) for rule in scope["rules"]] == list(report.faults[0].rules) != []
