import re

import numpy as np
import pytest

import paramtree as pt
from paramtree._rules.writing.rule_files import to_toml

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
        ("version = 1", "version = 4", ["Upgrade paramtree"]),
        (VERSION_1, "", ["no rules"]),
    ],
)
def test_a_mistake_gives_the_file_the_rule_and_the_nearest_word(read, old, new, words):
    with pytest.raises(pt.FormatError) as error:
        read(VERSION_1.replace(old, new))
    assert all(word in str(error.value) for word in ["rules.toml", *words]), error.value


VERSION_2 = """version = 2
rule = [
    { kind = "dequantize", dtype = "bfloat16", block = [128, 128] },
    { kind = "foldlora", scale = 0.5 },
    { kind = "fold_weight_norm", pattern = "conv.*", optional = true },
    { kind = "combine", sources = ["a", "b"], target = "c", function = "sum" },
    { kind = "concat", sources = "{r}/w", target = "w", axis = 1, sizes = 2, after_maps = true },
    { kind = "split", source = "qk", targets = ["q", "k"], sizes = [4, -1], groups = 2 },
    { kind = "take", pattern = "a", indices = 0 },
    { kind = "take", pattern = "b", indices = [1, 0] },
    { kind = "take", pattern = "c", indices = { start = 1, stop = 9 }, axis = -1 },
    { kind = "take", pattern = "d", indices = "1:" },
    { kind = "take", pattern = "e", indices = "::-1" },
    { kind = "map", source = "a", target = "b", scale = 1e-9, offset = -1, flip = "..." },
    { kind = "linear", source = "a", target = "b", scale = 2 },
    { kind = "norm", source = "a", target = "b", offset = 1 },
]
"""
NEW_RULES = [
    pt.Dequantize(dtype="bf16", block=(128, 128)),
    pt.FoldLora(scale=np.float32(0.5)),
    pt.FoldWeightNorm("conv.*", optional=True),
    pt.Combine(("a", "b"), "c", "sum"),
    pt.Concat("{r}/w", "w", 1, 2, after_maps=True),
    pt.Split("qk", ["q", "k"], np.array([4, -1]), groups=2),
    pt.Take("a", 0),
    pt.Take("b", np.array([1, 0])),
    pt.Take("c", range(1, 9), -1),
    pt.Take("d", slice(1, None)),
    pt.Take("e", slice(None, None, -1)),
    pt.Map("a", "b", scale=1e-9, offset=-1, flip="..."),
    pt.Linear("a", "b", scale=2),
    pt.Norm("a", "b", offset=1),
]


def test_the_kinds_of_version_2_are_read(read):
    assert read(VERSION_2) == NEW_RULES


@pytest.mark.parametrize("rules", [[], RULES, *([rule] for rule in NEW_RULES)], ids=repr)
def test_written_rules_read_back_and_say_the_lowest_version_that_holds_them(tmp_path, rules):
    pt.write_rules(path := tmp_path / "rules.toml", rules)
    assert pt.read_rules(path) == rules == eval(repr(rules), {x: getattr(pt, x) for x in dir(pt)})
    assert path.read_text("utf-8").startswith(f"version = {2 if len(rules) == 1 else 1}\n")
    assert len(set(rules)) == len(rules)


def test_a_compiled_pattern_is_written_with_its_flags(tmp_path):
    pt.write_rules(tmp_path / "rules.toml", pt.Drop(re.compile("head", re.IGNORECASE)))
    assert pt.read_rules(tmp_path / "rules.toml") == [pt.Drop("(?i)head")]


def test_a_function_is_refused_before_the_file_is_touched(tmp_path):
    (path := tmp_path / "rules.toml").write_text("earlier")
    with pytest.raises(pt.UsageError, match="has a Python function"):
        pt.write_rules(path, [pt.Drop("a"), pt.Combine(["a", "b"], "c", np.add)])
    assert path.read_text() == "earlier"


def test_a_url_is_no_rule_file_and_its_secrets_are_not_shown():
    with pytest.raises(FileNotFoundError, match="no such rule file") as error:
        pt.read_rules("https://ann:hunter2@127.0.0.1/rules.toml?signature=hunter2")
    assert "hunter2" not in str(error.value)
