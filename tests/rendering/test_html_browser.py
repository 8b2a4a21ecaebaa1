"""What a reader sees and can do, in headless Chromium."""

import math
import re

import pytest

from paramtree._rendering import html
from paramtree._rendering.blocks import Cell, Curves, HeatMap, Histogram, Line, Outline, OutlineNode
from tests.rendering.test_html import MARKUP, everywhere

pytestmark = pytest.mark.browser

HEADLINE = [Line("headline")]
SMALL = Outline(
    "Leaves",
    ["change"],
    [
        OutlineNode("b2/bias", [Cell("0.5", 0.5)], 1, "~", Histogram(-1.5, 2.5, [1, 10**6, 0, 1])),
        OutlineNode("b2/kernel", [Cell("0.01", 0.01)], 8, "~"),
        OutlineNode("b10/bias", [Cell("nan", math.nan)], 2, "~"),
        OutlineNode("b10/kernel", [Cell("0.1", 0.1)], 20, "~"),
        OutlineNode("a(", [Cell("")], 10, "+", status="added"),
    ],
)
ALL = ["b2", "bias", "kernel", "b10", "bias", "kernel", "a("]


def labels(scope):
    return scope.locator(".pt-label").all_text_contents()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def notebook(*fragments, style=""):
    return f"<!doctype html><body style='{style}'>{''.join(fragments)}"


def test_subtrees_fold_by_pointer_and_by_keyboard(show):
    page = show(html.page(HEADLINE, [SMALL]))
    assert labels(page) == ALL
    page.get_by_text("b2", exact=True).click()
    assert labels(page) == ["b2", "b10", "bias", "kernel", "a("]
    press(page, "Collapse all")
    assert labels(page) == ["b2", "b10", "a("]
    page.get_by_role("treegrid").focus()
    page.keyboard.press("Home")
    page.keyboard.press("Enter")
    assert labels(page) == ["b2", "bias", "kernel", "b10", "a("]
    page.keyboard.press("Enter")
    assert labels(page) == ["b2", "b10", "a("]
    press(page, "Expand all")
    assert labels(page) == ALL


def test_search_opens_what_matches_and_clearing_it_restores_the_tree(show):
    page = show(html.page(HEADLINE, [SMALL]))
    press(page, "Collapse all")
    for query, found in {
        "BIAS": ["b2", "bias", "b10", "bias"],
        r"b\d\d/k": ["b10", "kernel"],
        "a(": ["a("],
        "nothing": [],
    }.items():
        page.get_by_role("searchbox").fill(query)
        assert labels(page) == found
    assert page.locator("output").text_content() == "0 of 5 match"
    page.get_by_role("searchbox").fill("")
    assert labels(page) == ["b2", "b10", "a("]


def test_a_status_filters_the_leaves(show):
    page = show(html.page(HEADLINE, [SMALL]))
    page.locator("button.pt-added").click()
    assert labels(page) == ["a("]


def test_columns_sort_both_ways_with_nan_first_and_blanks_last(show):
    page = show(html.page(HEADLINE, [SMALL]))
    press(page, "share")
    assert labels(page) == ["b10", "kernel", "bias", "a(", "b2", "kernel", "bias"]
    press(page, "name")
    assert labels(page) == ["a(", *ALL[:-1]]
    change = page.get_by_role("button", name="change")
    change.click()
    assert labels(page) == ["b10", "bias", "kernel", "b2", "bias", "kernel", "a("]
    press(page, "Flat")
    assert labels(page) == ["b10/bias", "b2/bias", "b10/kernel", "b2/kernel", "a("]
    change.click()
    assert labels(page) == ["b2/kernel", "b10/kernel", "b2/bias", "b10/bias", "a("]
    change.click()
    assert labels(page) == [node.name for node in SMALL.nodes]


def test_a_histogram_shows_lone_outliers_and_gives_its_range(show):
    page = show(html.page(HEADLINE, [SMALL]))
    filled = "path => [0, 1, 2, 3].map(bin => path.isPointInFill(new DOMPoint(bin + 0.5, 34)))"
    assert page.locator(".pt-histogram path").evaluate(filled) == [True, True, False, True]
    page.locator(".pt-histogram").hover()
    assert page.get_by_role("tooltip").inner_text().split() == ["b2/bias", "-1.5", "2.5"]


def test_ten_thousand_leaves_are_all_reachable_but_few_are_drawn(show):
    names = [f"block_{i // 10}/w{i % 10}" for i in range(10_000)]
    nodes = [OutlineNode(name, [Cell(str(i), i)], 1) for i, name in enumerate(names)]
    page = show(html.page(HEADLINE, [Outline("Leaves", ["rank"], nodes)]))
    press(page, "Expand all")
    assert page.get_by_role("treegrid").get_attribute("aria-rowcount") == "11001"
    page.locator(".pt-scroll").evaluate("box => box.scrollTop = box.scrollHeight")
    last = page.get_by_text("9999", exact=True).bounding_box()
    frame = page.locator(".pt-scroll").bounding_box()
    assert last["y"] + last["height"] == pytest.approx(frame["y"] + frame["height"], abs=2)
    assert page.locator("*").count() < 3000
    press(page, "rank")
    assert labels(page)[:2] == ["block_999", "w9"]
    page.get_by_role("searchbox").fill("block_567/w8")
    assert labels(page) == ["block_567", "w8"]


def test_of_repeated_layers_only_the_first_starts_open(show):
    nodes = [OutlineNode(f"b{i}/{leaf}", [], 1) for i in range(30) for leaf in ("bias", "kernel")]
    page = show(html.page(HEADLINE, [Outline("Leaves", [], nodes)]))
    assert labels(page) == ["b0", "bias", "kernel", *(f"b{i}" for i in range(1, 30))]


def test_tooltips_name_what_is_under_the_pointer(show):
    heat = HeatMap("Change", ["b0", "b1"], ["mlp/w", "ln"], [[0, None], [0.01234, 1]])
    curves = Curves("Norms", [0, 1000], {"low": [1, 2.5], "high": [3, 4]})
    page = show(html.page(HEADLINE, [heat, curves]))
    for at, said in enumerate(
        ["b0  mlp/w\nunchanged", "b0  ln\nno such leaf", "b1  mlp/w\n0.0123"]
    ):
        page.locator(".pt-heat td").nth(at).hover()
        assert page.get_by_role("tooltip").text_content() == said
    low = page.locator(".pt-stroke").first.bounding_box()
    page.mouse.move(low["x"] + low["width"] - 5, low["y"] + 5)
    assert page.get_by_role("tooltip").text_content() == "low\nstep 1,000  2.5"
    assert page.locator("tr.pt-lit").inner_text().split() == ["low", "2.5"]


@pytest.mark.parametrize("text", MARKUP)
def test_markup_in_strings_stays_text_even_without_a_policy(show, text):
    page = show(notebook(html.fragment(*everywhere(text))))
    for selector in (".pt-label", ".pt-heat td", ".pt-plot"):
        page.locator(selector).first.hover()
        assert text in page.get_by_role("tooltip").text_content()
    for selector in (".pt-headline", ".pt-code", ".pt-label", ".pt-bars td", ".pt-title"):
        assert page.locator(selector).first.text_content() == text
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]


def test_a_page_runs_no_script_but_its_own(show):
    page = show(html.page(HEADLINE, [SMALL]).replace("</body>", "<script>ran=1</script></body>"))
    assert page.evaluate("window.ran") is None
    assert labels(page) == ALL
    assert "Content Security Policy" in show.trouble.pop()


def test_fragments_share_a_page_without_touching_it_or_each_other(show):
    outside = "<table><tr><td id=outside class=pt-number>x</table>"
    look = "[...getComputedStyle(outside)].map(key => getComputedStyle(outside)[key]).join()"
    before = show(notebook(outside)).evaluate(look)
    page = show(notebook(outside, *[html.fragment(HEADLINE, [SMALL])] * 2))
    assert page.evaluate(look) == before
    first, second = page.locator(".paramtree").all()
    second.get_by_role("searchbox").fill("b2/k")
    assert (labels(first), labels(second)) == (ALL, ["b2", "kernel"])


@pytest.mark.parametrize("stripped", ["script", "script|style|svg"])
def test_a_fragment_reads_with_its_scripts_stripped(show, stripped):
    fragment = html.fragment(HEADLINE, [SMALL, HeatMap("Change", ["b0"], ["w"], [[0.25]])])
    page = show(notebook(re.sub(rf"<({stripped})\b.*?</\1>", "", fragment, flags=re.S)))
    seen = " ".join(page.inner_text("body").split())
    assert "~ b2/kernel 0.01 8 19.5%" in seen
    assert seen.endswith("w b0 0.25")


LIGHTNESS = """(node, key) => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d");
    pen.fillStyle = getComputedStyle(node)[key];
    pen.fillRect(0, 0, 1, 1);
    return pen.getImageData(0, 0, 1, 1).data[1] / 255;
}"""


@pytest.mark.parametrize("dark", [False, True])
@pytest.mark.parametrize("host", ["page", "JupyterLab", "unknown"])
def test_colours_follow_the_theme(show, host, dark):
    ink, paper = ("#eee", "#111") if dark else ("#111", "#eee")
    style = f"color: {ink};" + f"--jp-layout-color0: {paper}" * (host == "JupyterLab")
    report = HEADLINE, [SMALL]
    framed = notebook(html.fragment(*report), style=style)
    page = show(html.page(*report) if host == "page" else framed)
    # A notebook's theme need not be the system's.
    page.emulate_media(color_scheme="dark" if dark == (host == "page") else "light")
    text = page.locator(".pt-label").first.evaluate(LIGHTNESS, "color")
    behind = page.locator(".pt-head").evaluate(LIGHTNESS, "backgroundColor")
    assert (text - behind if dark else behind - text) > 0.7
