"""Pages of real reports in Chromium: all is in reach, without a mouse and on a phone."""

import itertools

import flax.linen as nn
import jax
import numpy as np
import pytest

import paramtree as pt
from paramtree._rendering import html
from paramtree._rendering.blocks import Curves, Histogram, Line, Outline, OutlineNode, Row, Table
from tests.rendering.test_html_browser import HEADLINE, SMALL, labels, press

pytestmark = pytest.mark.browser

WORDS = [first + rest for first in "abcd" for rest in ("lk", "nt", "ox", "wl")]
LONG = "model/language_model/encoder/layers_{}/self_attention/output_projection/{}"
CURVES = Curves("Norms", [0, 500_000, 1_000_000], {"low": [1, None, 2.5], "high": [3, 3.5, 4]})


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.fixture(scope="module")
def diff():
    a = {LONG.format(i, k): normal(8, i + 2) for i in range(40) for k in ("bias", "kernel")}
    b = {name: x * (1 + x.shape[1] / 100) if "kernel" in name else x for name, x in a.items()}
    return pt.diff(a | {"norm/gamma": normal(77)}, b | {"norm/weight": normal(77)}).to_html()


def current(page):
    return page.locator("[aria-selected=true]")


def said(page):
    return page.get_by_role("tooltip").text_content()


def test_the_copied_rules_of_a_plan_make_it_fit(show):
    stored = {f"{name}.weight": normal(n + 2, n + 40) for n, name in enumerate(WORDS)}
    model = {f"{x[::-1]}_{x}/part/kernel": normal(n + 40, 1, n + 2) for n, x in enumerate(WORDS)}
    page = show(pt.plan_merge(stored, model).to_html())
    press(page, "Copy")
    page.get_by_role("button", name="Copied").wait_for()
    copied = page.evaluate("navigator.clipboard.readText()")
    arguments = eval(f"dict({copied}\n)", {"pt": pt})
    assert copied.count("\n") >= len(arguments["rules"]) - 1
    assert len(arguments["rules"]) > 12
    assert pt.plan_merge(stored, model, **arguments).ok


def test_what_the_text_cuts_opens_on_a_page(show):
    stored = {name: normal(n + 2) for n, name in enumerate(WORDS)}
    plan = pt.plan_merge(stored, {name: normal(n + 50) for n, name in enumerate(WORDS)})
    page = show(plan.to_html())
    table = page.locator(".pt-table")
    assert "dwl" not in str(plan).partition("These")[0] + table.inner_text()
    page.get_by_text("more leaves").click()
    assert " ".join(table.inner_text().split()).endswith("dwl model (65,) checkpoint (17,)")
    assert "~differs between them" in page.locator(".pt-legend").text_content()

    page = show(html.page([*HEADLINE, Line("a and 2 more", full="a\nb\nc")], []))
    page.get_by_text("a and 2 more").press("Enter")
    assert page.locator(".pt-full").inner_text() == "a\nb\nc"


def test_the_copied_rules_of_a_draft_run_as_they_are(show):
    stored = {f"{name}.weight": normal(n + 2, n + 40) for n, name in enumerate(WORDS)}
    model = {f"{name}_/kernel": normal(n + 40, n + 2) for n, name in enumerate(WORDS)}
    page = show(pt.suggest_rules(stored, model).to_html())
    scope = {"pt": pt}
    exec(page.locator(".pt-code").text_content(), scope)
    assert pt.plan_merge(stored, model, rules=scope["rules"]).ok
    assert page.title().startswith("With ")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator(".pt-code").evaluate("code => code.scrollWidth <= code.clientWidth")


def test_a_search_takes_names_as_reports_print_them(show):
    leaves = ("attention.ln1.bias", "attention.ln2.bias", "attention.w", "mlp.w")
    nodes = [OutlineNode(f"layer.{i}.{leaf}", [], 1) for i in range(13) for leaf in leaves]
    page = show(html.page(HEADLINE, [Outline("", [], [*nodes, OutlineNode("odd{1,2}", [], 1)])]))
    for query, count in {
        "layer.{0..11}.attention": 36,
        "layer.{0..2,7}.attention.{ln{1,2}.bias,w}": 12,
        "layer.{1,2}": 8,
        "{1,2}.mlp": 2,
        "layer.1.": 4,
        "layer.1": 4,
        "layer.3.*": 4,
        "*.w": 26,
        "layer.1.*bias": 8,
        r"layer\.\d{2}\.mlp": 3,
        "odd{1,2}": 1,
        "layer.mlp": 0,
    }.items():
        page.get_by_role("searchbox").fill(query)
        assert (query, page.locator("output").text_content()) == (query, f"{count} of 53 match")


@pytest.fixture(scope="module")
def summary():
    class TransformerEncoderBlock(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.MultiHeadDotProductAttention(4)(x, x, x)
            return nn.BatchNorm(use_running_average=False)(nn.Dense(768)(x))

    model = nn.Sequential([nn.remat(TransformerEncoderBlock)() for _ in range(2)])
    return pt.summarize(model, jax.ShapeDtypeStruct((32, 1024, 768), "float32")).to_html()


def test_a_summary_fits_a_laptop_and_finds_modules_by_type(show, summary):
    page = show(summary)
    page.set_viewport_size({"width": 1280, "height": 800})
    assert page.locator(".pt-scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
    assert page.evaluate(CUT) == [] and page.locator(".pt-share").first.inner_text() == "100.0%"
    page.get_by_role("searchbox").fill("DenseGeneral")
    assert page.locator("output").text_content().startswith("8 of")


def test_a_phone_shows_a_summarys_flops_and_whole_shares(show, summary):
    page = show(summary)
    page.set_viewport_size({"width": 390, "height": 800})
    flops = page.get_by_role("button", name="FLOPs", exact=True).bounding_box()
    shares = page.locator(".pt-bars .pt-quiet").first.bounding_box()
    assert all(box["x"] + box["width"] <= 390 for box in (flops, shares))


@pytest.mark.parametrize("width", [390, 1000])
def test_a_focused_sort_button_is_in_sight(show, summary, width):
    page = show(summary)
    page.set_viewport_size({"width": width, "height": 800})
    on_top = """() => {
        const { x, y, width } = document.activeElement.getBoundingClientRect();
        const found = [2, width - 2].map(dx => document.elementFromPoint(x + dx, y + 8));
        return found.every(element => element === document.activeElement);
    }"""
    page.get_by_role("button", name="share").focus()
    columns = page.locator(".pt-head button").count()
    for key in ["Shift+Tab"] * (columns - 1) + ["Tab"] * (columns - 1):
        page.keyboard.press(key)
        assert page.evaluate(on_top)


def test_rows_lines_and_points_lead_to_the_tree(show):
    table = Table("<", [Row(["b2/kernel"]), Row(["its worst"], link="b10"), Row(["neither"])])
    curves = Curves("Error", [0, 1], {"error": [1, 2]}, "value", ["b2/bias", "a("])
    page = show(html.page([*HEADLINE, table, Line("See", link="b10/bias")], [curves, SMALL]))
    page.get_by_role("searchbox").fill("nothing")
    links = page.locator(".pt-link button").all()
    for link, label in zip(links, ["kernel", "b10", "bias"], strict=True):
        link.click()
        assert labels(current(page)) == [label]
    page.locator(".pt-plot").press("Enter")
    assert labels(current(page)) == ["a("]


def test_crosses_have_a_key(show):
    broken = CURVES._replace(series={"w": [1, 2, float("nan")]})
    assert "NaN or Inf" in show(html.page(HEADLINE, [broken])).locator(".pt-legend").inner_text()
    assert not show(html.page(HEADLINE, [CURVES])).locator(".pt-legend").count()


def test_a_search_counts_what_it_shows(show, diff):
    page = show(diff)
    for query, count in {"layers_7/.*tion$": 2, " gamma ": 1, "norm/weight": 1}.items():
        page.get_by_role("searchbox").fill(query)
        assert page.locator("output").text_content() == f"{count} of 81 match"
        assert page.locator(".pt-rows .pt-row:not([aria-expanded])").count() == count


def test_after_back_the_search_box_agrees_with_the_rows(show, diff):
    page = show(diff)
    page.get_by_role("searchbox").press_sequentially("gamma")
    page.goto("about:blank")
    page.go_back()
    query = page.get_by_role("searchbox").input_value()
    assert (query, page.locator("output").text_content()) in [("", ""), ("gamma", "1 of 81 match")]


def test_the_leaves_that_are_the_same_have_a_filter(show, diff):
    page = show(diff)
    press(page, "same 40")
    press(page, "Flat")
    assert labels(page) == [LONG.format(i, "bias") for i in range(40)]


def test_the_tree_keeps_the_focus_through_any_number_of_pages(show):
    page = show(
        html.page(HEADLINE, [Outline("", [], [OutlineNode(f"w{i}", [], 1) for i in range(900)])])
    )
    tree = page.get_by_role("treegrid")
    for _ in range(12):
        tree.press("PageDown")
    at = int(labels(current(page))[0][1:])
    page.keyboard.press("ArrowDown")
    assert at > 240 and labels(current(page)) == [f"w{at + 1}"]
    page.keyboard.press("End")
    assert labels(current(page)) == ["w899"]
    assert 0 < current(page).bounding_box()["y"] < page.viewport_size["height"]


@pytest.mark.parametrize("how", ["click", "tap", "keys"])
def test_a_heat_cell_gives_its_value_and_leads_to_its_leaf(show, diff, how):
    page = show(diff)
    page.get_by_role("searchbox").fill("gamma")
    largest = page.locator("td.pt-max")
    if how == "click":
        largest.click()
    elif how == "tap":
        largest.tap()
        assert said(page).startswith(LONG.format(39, "kernel") + "\n0.41")
        largest.tap()
    else:
        for key in ("ArrowDown", "End"):
            page.locator(".pt-heat").first.press(key)
        assert said(page).startswith(LONG.format(39, "kernel") + "\n0.41")
        page.keyboard.press("Enter")
    assert labels(current(page)) == ["kernel"] and "scaled by 1.41" in current(page).inner_text()
    assert 0 < current(page).bounding_box()["y"] < page.viewport_size["height"]


def test_curves_and_histograms_are_read_by_keyboard_and_by_touch(show):
    sampled = OutlineNode("w", [], 1, histogram=Histogram(-9, 2, [0, 10], 500))
    page = show(html.page(HEADLINE, [CURVES, SMALL._replace(nodes=[sampled])]))
    plot = page.locator(".pt-plot")
    for key in ("ArrowLeft", "ArrowDown"):
        plot.press(key)
    assert said(page) == "high\nstep 500,000  3.5"
    assert page.locator(".pt-key").inner_text().split() == ["step", "500,000", "low", "high", "3.5"]
    plot.tap(position={"x": 60, "y": 260})
    assert said(page) == "low\nstep 0  1"
    page.locator(".pt-label").tap()
    expected = ["w", "-9", "2", "a sample of 10 of 500 values"]
    assert page.get_by_role("tooltip").inner_text().split("\n") == expected
    page.keyboard.press("Escape")
    assert not page.get_by_role("tooltip").count()
    page.keyboard.press("Home")
    assert page.get_by_role("tooltip").inner_text().split("\n") == expected


CUT = """() => [...document.querySelectorAll(".pt-rows [role=gridcell]")].filter(cell =>
    cell.scrollWidth > cell.clientWidth || cell.scrollHeight > cell.parentNode.clientHeight
).map(cell => cell.textContent)"""


@pytest.mark.parametrize("width", [390, 1280])
def test_names_are_whole_and_stay_beside_their_figures(show, diff, width):
    page = show(diff)
    page.set_viewport_size({"width": width, "height": 800})
    for view in ("Expand all", "Flat"):
        press(page, view)
        assert page.evaluate(CUT) == []
    for box in page.locator(".pt-scroll, .pt-wide").all():
        box.evaluate("box => box.scrollLeft = box.scrollWidth")
    for name in (".pt-label", ".pt-table td", ".pt-heat tr + tr th"):
        box = page.locator(name).first.bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] < 0.7 * width
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_phone_shows_a_charts_labels_at_full_size_and_apart(show):
    page = show(html.page(HEADLINE, [CURVES]))
    page.set_viewport_size({"width": 390, "height": 800})
    boxes = [label.bounding_box() for label in page.locator("[text-anchor=middle]:visible").all()]
    assert len(boxes) > 2 and all(box["height"] >= 11 for box in boxes)
    assert all(a["x"] + a["width"] < b["x"] for a, b in itertools.pairwise(boxes))
