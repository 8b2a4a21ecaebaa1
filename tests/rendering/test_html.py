"""The markup as it is before any script runs."""

import math
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import paramtree as pt
from paramtree._rendering import html
from paramtree._rendering.blocks import (
    Bars,
    Cell,
    Curves,
    HeatMap,
    Histogram,
    Line,
    Outline,
    OutlineNode,
    Row,
    Table,
)

MARKUP = [
    "</script><script>window.ran=1</script>",
    "<img src=x onerror=window.ran=1>",
    "' onpointerover='window.ran=1",
    '" onpointerover="window.ran=1',
    "</title></style></pre><!-- &lt; $x$",
]


class Parsed(HTMLParser):
    """The elements in order, and the pieces of text that a reader sees."""

    def __init__(self, markup):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.cdata_elem not in ("script", "style") and data.strip():
            self.texts.append(data.strip())

    def of(self, kind):
        return [attrs for _, attrs in self.elements if kind in attrs.get("class", "").split()]


def everywhere(text):
    """A report with `text` in every place that takes a string."""
    rest = [Row([text, text], full=[Row([text])])]
    table = Table("<>", [Row([text, text], "+", rest)], [text, text])
    full = text.replace("\n", " ") + "!"
    blocks = [Line(text), Line(text, "code"), table, Line(text, full=full)]
    node = OutlineNode(text, [Cell(text)], 1, "~", Histogram(0, 1, [1, 2]), text, [text])
    return blocks, [
        Outline(text, [text], [node], text, text, {"+": text}),
        HeatMap(text, [text], [text], [[0.5]], [[text]], {text: text}),
        Curves(text, [0, 1], {text: [1, 2]}),
        Bars(text, {text: 1}, text),
    ]


def drawn(*figures):
    return Parsed(html.fragment([Line("headline")], figures))


@pytest.mark.parametrize("view", [html.page, html.fragment])
@given(text=st.sampled_from(MARKUP) | st.text(st.characters(), min_size=1))
def test_no_string_adds_an_element_an_attribute_or_a_control_character(view, text):
    def skeleton(markup):
        return [(tag, list(attrs)) for tag, attrs in Parsed(markup).elements if tag != "wbr"]

    markup = view(*everywhere(text))
    assert skeleton(markup) == skeleton(view(*everywhere("plain")))
    assert markup.isascii()
    assert markup.replace("\n", "").isprintable()


def test_control_characters_are_spelt_out():
    assert Parsed(html.fragment([Line("a\x1b[2J\u202eb\0")], [])).texts == [r"a\x1b[2J\u202eb\x00"]


def test_a_page_refers_to_nothing_outside_itself():
    page = html.page(*everywhere("plain"))
    elements = Parsed(page).elements
    assert not [attrs for _, attrs in elements if {"src", "href", "style", "id"} & set(attrs)]
    assert not re.search(r"url\(|@import", page)
    (policy,) = [attrs["content"] for _, attrs in elements if "http-equiv" in attrs]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy


def test_lines_and_tables_appear_in_order_without_those_for_text_only():
    blocks = [
        Line("headline"),
        Table("<", [Row(["twin"])], text_only=True),
        Table("<>", [Row(["a", "1"], "-"), Row(["short"])], ["name", "size"]),
        Line("x = 1", "code"),
        Line("  y", "code"),
    ]
    expected = ["headline", "name", "size", "-", "a", "1", "short", "x = 1\n  y"]
    assert Parsed(html.fragment(blocks, [])).texts == expected


def test_a_long_table_keeps_every_row():
    names = [f"leaf{i}" for i in range(250)]
    texts = Parsed(html.fragment([Table("<", [Row([name]) for name in names])], [])).texts
    assert texts == [*names[:100], "150 more rows", *names[100:]]


def test_an_outline_nests_names_and_sums_their_weights():
    weights = {"p/h.0.w": 3000, "p/h.0.b": 1000, "p/h.1.w": 4000, "step": 2000}
    nodes = [OutlineNode(name, [Cell("f32")], size) for name, size in weights.items()]
    assert drawn(Outline("Leaves", ["dtype"], nodes, unit="B")).texts[2:] == [
        *("name", "dtype", "size", "share"),
        *("p/h", "8.00 kB", "80.0%"),
        *("p/h.0", "4.00 kB", "40.0%"),
        *("p/h.0.w", "f32", "3.00 kB", "30.0%"),
        *("p/h.0.b", "f32", "1.00 kB", "10.0%"),
        *("p/h.1.w", "f32", "4.00 kB", "40.0%"),
        *("step", "f32", "2.00 kB", "20.0%"),
    ]


def test_a_subtree_with_a_node_of_its_own_is_not_counted_twice():
    flops = {"": 10, "block": 8, "block/attn": 6}
    nodes = [OutlineNode(name, [Cell(str(count), count)], count) for name, count in flops.items()]
    assert drawn(Outline("Modules", ["FLOPs"], nodes, "FLOPs")).texts[2:] == [
        *("name", "FLOPs", "share"),
        *("(all)", "10", "100.0%", "block", "8", "80.0%", "block/attn", "6", "60.0%"),
    ]


@given(st.lists(st.text("a0/.", max_size=5), min_size=1, max_size=8))
def test_an_outline_loses_no_node_whatever_its_name(names):
    nodes = [OutlineNode(name, [Cell(f"#{at}")], 1) for at, name in enumerate(names)]
    marks = [text for text in drawn(Outline("", [""], nodes)).texts if text.startswith("#")]
    assert sorted(marks) == [f"#{at}" for at in range(len(names))]


def test_an_outline_says_how_many_rows_need_scripts():
    nodes = [OutlineNode(f"leaf{i}", [], 1) for i in range(1000)]
    assert drawn(Outline("", [], nodes)).texts[-1].endswith("800 more rows.")


def test_a_heat_map_shades_by_order_of_magnitude_and_marks_what_has_no_shade():
    values = [1e-5, 1.1e-3, 1e-1, 0, None, math.nan, math.inf]
    parsed = drawn(HeatMap("Change", ["b0"], list("abcdefg"), [values]))
    kinds = [attrs["class"][3:] for tag, attrs in parsed.elements if tag == "td"]
    assert kinds == ["h0", "h6", "h11 pt-max", "zero", "none", "bad", "bad"]
    legend = ["NaN or Inf", "1e-05", "0.1, log scale", "largest", "unchanged", "no such leaf"]
    assert parsed.texts[2:8] == legend


def test_a_curve_breaks_at_gaps_and_marks_what_is_not_finite():
    parsed = drawn(Curves("", range(6), {"w": [1, 2, None, 3, math.nan, 4]}))
    assert parsed.of("pt-stroke")[0]["d"].count("M") == 3
    assert parsed.of("pt-crosses")[0]["d"].count("M") == 1


def test_a_total_leaves_the_other_curves_their_colours():
    def colours(curves):
        return [attrs["stroke"] for attrs in drawn(curves).of("pt-series") if "stroke" in attrs]

    series = {name: [1, 2] for name in "abcdefghi"}
    with_total = Curves("", [0, 1], series | {"all": [3, 4]}, total="all")
    assert colours(with_total) == [*colours(Curves("", [0, 1], series)), "currentColor"]


@pytest.mark.parametrize("values", [[1, 2, 3], [1e-4, 1e-2, 1]])
def test_even_sums_or_wide_even_ratios_draw_a_straight_line(values):
    line = drawn(Curves("", [0, 10, 20], {"w": values})).of("pt-stroke")[0]["d"]
    rises = np.diff(np.array(re.findall(r"[\d.]+", line), float).reshape(3, 2), axis=0)
    np.testing.assert_allclose(rises[0], rises[1], atol=0.2)
    assert rises[0, 1] < -50


@given(st.lists(st.none() | st.floats() | st.floats(width=32).map(np.float32), max_size=4))
def test_any_numbers_are_drawn_inside_the_plot(values):
    nodes = [OutlineNode(str(at), [Cell("", value)], value or 0) for at, value in enumerate(values)]
    parsed = drawn(
        Curves("", range(len(values)), {"w": values}),
        HeatMap("", ["row"], ["column"] * len(values), [values]),
        Outline("", [""], nodes),
        Bars("", {node.name: node.weight for node in nodes}),
    )
    dots = "".join(attrs["d"] for attrs in parsed.of("pt-dots"))
    heights = [float(height) for height in re.findall(r" (\S+?)h", dots)]
    assert len(heights) == sum(value is not None and math.isfinite(value) for value in values)
    assert all(0 <= height <= 300 for height in heights)


def test_bars_are_as_long_as_their_values():
    parsed = drawn(Bars("FLOPs", {"dot": 3e9, "conv": 1e9}, "FLOP"))
    assert [attrs["width"] for tag, attrs in parsed.elements if tag == "rect"] == [
        "100.00%",
        "33.33%",
    ]
    assert parsed.texts[2:] == ["dot", "3.00 GFLOP", "75.0%", "conv", "1.00 GFLOP", "25.0%"]


def test_a_figure_with_nothing_in_it_is_left_out():
    empty = Outline("a", [], []), HeatMap("b", [], [], []), Curves("c", [], {}), Bars("d", {})
    assert drawn(*empty).texts == ["headline"]


def test_code_is_replaced_by_what_it_abbreviates():
    blocks = [Line("headline"), Line("x = [1,", "code"), Line("...]", "code", "2,\n3]")]
    assert Parsed(html.fragment(blocks, [])).texts[1:] == ["x = [1,\n2,\n3]"]


def test_a_histogram_of_a_sample_is_said_to_be_one():
    def caption(total):
        node = OutlineNode("w", [], 1, histogram=Histogram(0, 1, [40, 60], total))
        return drawn(Outline("", [], [node])).texts[-1]

    assert "sample of up to 100 values" in caption(5000)
    assert "sample" not in caption(100)


def heat_of(report):
    cells = [attrs for _, attrs in Parsed(report.to_html()).elements if "data-leaf" in attrs]
    return {cell["data-leaf"]: (cell["data-value"], cell["class"]) for cell in cells}


def test_a_diffs_heat_map_has_all_compared_leaves_and_tells_zeros_from_nan():
    one = np.ones(4, np.float32)
    a = {"b0/w": one, "b0/b": 0 * one, "b1/w": one, "b1/b": one, "head": one, "gone": one}
    b = {"b0/w": 1.5 * one, "b0/b": one, "b1/w": np.nan * one, "b1/b": one, "head": 3 * one}
    heat = heat_of(pt.diff(a | {"step": np.int32(1)}, b | {"step": np.int32(900)}))
    assert heat == {
        "b0/w": ("0.5", "pt-h0"),
        "b0/b": ("was zero", "pt-words"),
        "b1/w": ("nan", "pt-bad"),
        "b1/b": ("unchanged", "pt-zero"),
        "head": ("2", "pt-h11 pt-max"),
        "step": ("changed", "pt-words"),
    }
    del a["b1/w"], b["b1/w"]
    assert "NaN or Inf<" not in pt.diff(a, b).to_html()


def test_a_page_holds_every_drafted_rule():
    names = [first + second for first in "abcdefgh" for second in ("nt", "lk", "ox", "wl", "ee")]
    stored = {f"{name}.weight": np.ones((n + 2, n + 90)) for n, name in enumerate(names)}
    model = {f"{x[::-1]}_{x}/part/kernel": np.ones((n + 90, 1, n + 2)) for n, x in enumerate(names)}
    plan = pt.plan_merge(stored, model)
    code = next(text for text in Parsed(plan.to_html()).texts if text.startswith("rules="))
    assert len(plan.suggestion.rules) == 40
    assert all(repr(rule) in code for rule in plan.suggestion.rules)


def test_a_plans_tree_has_each_leafs_size_and_what_was_dropped():
    stored = {"w": np.ones((30, 7)), "old": np.ones(5)}
    texts = Parsed(
        pt.plan_merge(stored, {"w": stored["w"]}, rules=[pt.Drop("old")]).to_html()
    ).texts
    rows = " ".join(texts[texts.index("share") + 1 :])
    assert rows == "w loaded (30, 7) 210 97.7% + old dropped (5,) 5 2.3%"
