import pytest

import paramtree as pt
from paramtree._rules.rule_files import to_toml

VERSION_1 = r"""version = 1

[[rule]]
kind = "rename"
pattern = 'model\.(.*)'
replacement = '\1'

[[rule]]
kind = "drop"
pattern = "größe/.*"
optional = true

[[rule]]
kind = "map"
source = "h.{i}.q"
target = "block_{i}/q"
layout = "(h d) n -> n h d"
sizes = { h = 12 }

[[rule]]
kind = "linear"
source = "fc"
target = "head"

[[rule]]
kind = "conv"
source = "stem"
target = "patch"

[[rule]]
kind = "norm"
source = "ln"
target = "norm"

[[rule]]
kind = "resize"
pattern = "pos"
mode = "grid"
prefix = 1
method = "zoom"
new_grid = [2, 3]
"""
RULES = [
    pt.Rename(r"model\.(.*)", r"\1"),
    pt.Drop("größe/.*", optional=True),
    pt.Map("h.{i}.q", "block_{i}/q", "(h d) n -> n h d", {"h": 12}),
    pt.Linear("fc", "head"),
    pt.Conv("stem", "patch"),
    pt.Norm("ln", "norm"),
    pt.Resize("pos", "grid", 1, "zoom", new_grid=(2, 3)),
]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "rules.toml").write_bytes(text.encode(encoding))
        return pt.read_rules(tmp_path / "rules.toml")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, newline):
    assert read(VERSION_1.replace("\n", newline), encoding) == RULES


def test_rules_pasted_from_a_page_read_the_same(read):
    assert read("```toml\n" + VERSION_1.replace(" = ", "\xa0=\xa0") + "```\n") == RULES


@pytest.mark.parametrize("heading", ["[[rule]]", "[rule]", "version = 1", ""])
def test_a_single_rule_needs_no_list(read, heading):
    assert read(f'{heading}\nkind = "Drop"\npattern = "a"') == [pt.Drop("a")]


def test_rules_print_as_toml_and_as_python_that_read_back(read):
    rules = [*RULES, pt.Drop("it's \"\\d\x7f\n\U0001f600")]
    assert to_toml(RULES) == VERSION_1
    assert read(to_toml(rules)) == rules
    assert eval(repr(rules), {name: getattr(pt, name) for name in pt.__all__}) == rules


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"map"', '"mpa"', ["rule 3", "Did you mean 'map'"]),
        ("layout =", "layuot =", ["rule 3", "Did you mean 'layout'"]),
        ('kind = "drop"', 'knid = "drop"', ["rule 2", "Did you mean 'kind'"]),
        ('target = "head"', "", ["rule 4", "`target` is missing"]),
        ('"zoom"', '"zom"', ["rule 7", "Did you mean 'zoom'"]),
        ('source = "fc"', "source = 3", ["rule 4", "`source` must be a name"]),
        ("[[rule]]", "[[rules]]", ["Did you mean 'rule'"]),
        ("[[rule]]", "[rule]", ["Start each rule with [[rule]]"]),
        (r"'model\.(.*)'", r'"model\.(.*)"', ["line 5", "single quotes"]),
        ('"fc"', "\u201cfc\u201d", ["line 22", "plain"]),
        ("version = 1", "version = 3", ["Upgrade paramtree"]),
        (VERSION_1, "", ["no rules"]),
    ],
)
def test_a_mistake_gives_the_file_the_rule_and_the_nearest_word(read, old, new, words):
    with pytest.raises(pt.FormatError) as error:
        read(VERSION_1.replace(old, new))
    assert all(word in str(error.value) for word in ["rules.toml", *words]), error.value
