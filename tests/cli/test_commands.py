import contextlib
import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import paramtree as pt
from paramtree._cli.main import main
from paramtree._rendering.text import to_text
from tests.support import blocks, filled, flat, normal

COMMAND = [sys.executable, "-m", "paramtree"]
NASTY = "<script>alert(1)</script>\x1b[2J[bold]"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(pt.__file__).parents[1]))
    pt.save("run/step_1.safetensors", filled(blocks(2) | {NASTY: (1,)}))
    pt.save("run/step_2.safetensors", filled(blocks(3) | {NASTY: (1,)}, 1))
    np.savez("nan.npz", w=np.float32([np.nan]))
    Path("empty.npz").touch()


A, B = "run/step_1.safetensors", "run/step_2.safetensors"
REPORTS = {
    f"show {A} --stats": 0,
    f"show {A}:block_0 --depth 1 --fold --only .*scale --only mlp.*": 0,
    f"diff {A} {A}": 0,
    f"diff {A} {B}": 1,
    f"diff {A} {B} --all --only embed.* --atol 99": 0,
    f"diff {A} {B} --no-values --only head.*": 0,
    f"check {A}": 0,
    "check nan.npz": 1,
    "check empty.npz": 1,
    "history run": 0,
    "history run --steps 2.. --all": 0,
    f"history {B} {A}": 0,
    f"suggest {A} {B}": 0,
}


@pytest.mark.parametrize("line", REPORTS)
def test_every_report_prints_as_text_json_and_html(line, capsys):
    assert main([*line.split(), "--html", "page.html"]) == REPORTS[line]
    assert "\x1b" not in capsys.readouterr().out
    page = Path("page.html").read_text()
    assert page.lower().startswith("<!doctype html") and "<script>alert" not in page
    assert main([*line.split(), "--json"]) == REPORTS[line]
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("show nan.np", "Did you mean"),
        ("show empty.npz", "empty"),
        (f"show {A}:haed", "'head'"),
        (f"show {A} --only (", "not a valid regex"),
        (f"show {A} --depth 0", "1 or more"),
        (f"show {A} --html nan.npz", "is no page"),
        (f"show {A} --html no/such/page.html", "no/such/page.html"),
        (f"diff {A} {B} --atol -1", "0 or more"),
        (f"diff {A} {B} --rules absent.toml", "no such rule file"),
        (f"diff {A} {B} --rules {A}", "step_1"),
        ("check absent", "no such file"),
        ("history run --steps 3..", "from 1 to 2"),
        (f"cat {A}:head", "2 leaves: 'bias', 'kernel'"),
        (f"cat {A}:head/bias 10", "no index into the shape (10,)"),
        (f"cat {A}:head/bias 0,0", "no index"),
        (f"cat {A}:head/bias ::0", "no index"),
        (f"convert {A} nan.npz", "overwrite"),
        (f"convert {A} out.pt", "format"),
    ],
)
def test_bad_input_exits_2_with_one_line(line, words, capsys):
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert out == "" and words in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "words"), [("shwo x", "'show'"), ("show x --stat", "'--stats'"), ("diff x", "B")]
)
def test_a_mistyped_command_gets_the_nearest_word(line, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert words in capsys.readouterr().err.rpartition(":")[2].rpartition(")")[2]


@pytest.mark.parametrize("line", ["check x --stat", "check x --only y", "show x --al", "--jsn"])
def test_a_hint_offers_no_flag_that_the_command_lacks(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    hint = capsys.readouterr().err.rpartition(". ")[2]
    with pytest.raises(SystemExit, match="0"):
        main([*line.split()[:-2][:1], "--help"])
    assert re.search("--[a-z]+", hint)[0] in capsys.readouterr().out


@pytest.mark.parametrize(
    "command", ["show", "cat", "diff", "check", "history", "convert", "average", "suggest", "demo"]
)
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"example:\n  paramtree {command}" in capsys.readouterr().out


def test_a_drafted_rule_file_converts(capsys):
    np.savez("torch.npz", **{"head.weight": normal(3, 4)})
    np.savez("flax.npz", **{"head/kernel": np.zeros((4, 3), "f4")})
    main(["suggest", "torch.npz", "flax.npz"])
    Path("rules.toml").write_text(capsys.readouterr().out)
    assert (
        main(["convert", "torch.npz", "out.npz", "--rules", "rules.toml", "--like", "flax.npz"])
        == 0
    )
    np.testing.assert_array_equal(np.load("out.npz")["head/kernel"], normal(3, 4).T)


def test_looking_at_files_imports_no_framework():
    code = f"""
from paramtree._cli.main import main
for line in {[*REPORTS, f"cat {A}:embed", f"convert {A} out --dtype float16"]}: main(line.split())
import sys; sys.exit(sorted({{"jax", "flax", "orbax", "torch"}} & set(sys.modules)) or 0)
"""
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)


def test_a_reader_that_leaves_early_causes_no_noise():
    np.savez("many.npz", **{f"leaf_{i}": np.ones(1) for i in range(4000)})
    with subprocess.Popen(
        [*COMMAND, "show", "many.npz"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def on_terminal(arguments, **environment):
    ours, theirs = pty.openpty()
    base = {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
    env = base | {"TERM": "xterm", "COLUMNS": "80"} | environment
    with subprocess.Popen(arguments, stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        chunks = []
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 1 << 16):
                chunks.append(chunk)
    os.close(ours)
    return b"".join(chunks).decode()


def test_a_terminal_gets_colour_unless_no_color_is_set():
    assert "\x1b[32m + block_2" in on_terminal([*COMMAND, "diff", A, B])
    assert "\x1b" not in on_terminal([*COMMAND, "diff", A, B, "--all"], NO_COLOR="1")


def test_a_narrow_terminal_cuts_no_name():
    name = "vit.encoder.layer.11.attention.attention.query.weight"
    np.savez("long.npz", **{name: normal(768, 768)})
    text = on_terminal([*COMMAND, "show", "long.npz", "--stats"], NO_COLOR="1")
    assert name in text and max(map(len, text.splitlines())) <= 80
    assert re.search(r"shape .* max\s+" + name + r"\s+\(768, 768\) .*\n\s*Total", text)


def test_at_80_columns_most_rows_take_one_line_and_every_name_can_be_read():
    shapes = blocks(4, "params/Transformer/encoderblock_{}", "MultiHeadDotProductAttention_")
    tree = {name: x * ("bias" not in name) / 7e3 for name, x in flat(filled(shapes)).items()}
    np.savez("vit.npz", **tree, step=123_456)
    lines = on_terminal([*COMMAND, "show", "vit.npz", "--stats"], NO_COLOR="1").splitlines()
    assert max(map(len, lines)) <= 80 and lines[1].startswith("No room here for share")
    rows, start = [], ""
    for line in lines[1:]:
        start = line if line.endswith("/") else start
        rows += re.findall(r"^(\S+) +\(", start + line[2:] if line[:2] == "  " else line)
    assert sorted(rows) == sorted([*tree, "step"])
    assert any(re.fullmatch("step .* = 123456", line) for line in lines)


def test_a_name_that_is_longer_than_the_line_breaks_between_keys():
    np.savez("long.npz", **{"/".join(["attention"] * 12): normal(2)})
    lines = on_terminal([*COMMAND, "show", "long.npz"], NO_COLOR="1").splitlines()
    assert max(map(len, lines)) <= 80 and sum(line.count("attention") for line in lines) == 12


def test_cat_shows_a_terminal_only_a_corner_of_a_large_leaf():
    np.savez("big.npz", w=np.arange(10_000).reshape(100, 100))
    lines = on_terminal([*COMMAND, "cat", "big.npz:w"]).splitlines()
    assert lines[1] == " [100 101 102 103 104]" and "(6, 5) of (100, 100)" in lines[-1]


def test_long_work_shows_a_progress_bar_only_on_a_terminal():
    code = (
        "import paramtree as pt, paramtree._core.runtime.progress as p; p._PATIENCE_SECONDS = 0; "
    )
    arguments = [sys.executable, "-c", f"{code}pt.check({A!r})"]
    assert "Checking" in on_terminal(arguments)
    assert subprocess.run(arguments, capture_output=True, check=True).stderr == b""


def test_the_demo_does_the_three_jobs(capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    assert "Total: 14,218 elements" in out
    assert "~ head/kernel  model (64, 3)  checkpoint (64, 10)" in out
    assert "8 changed, 2 same" in out


@pytest.mark.parametrize("flag", ["--rules", "--html"])
def test_a_url_given_for_a_local_file_keeps_its_secrets(flag, capsys):
    assert main(["diff", "nan.npz", "nan.npz", flag, "http://u:hush@127.0.0.1:1/f?sig=hush"]) == 2
    error = capsys.readouterr().err
    assert "127.0.0.1" in error and "hush" not in error


def test_a_sign_stays_with_a_name_that_is_longer_than_the_line():
    name = "model.diffusion_model.input_blocks.0.1.transformer_blocks.0.attn2.to_out.0.weight"
    lines = to_text(pt.diff({name: 1.0}, {name: np.nan})._blocks(), width=80).splitlines()
    assert lines[2:4] == [f" ~ {name.removesuffix('weight')}", "       weight"]


def test_suggest_fails_if_no_weight_would_load(capsys):
    np.savez("a.npz", x=normal(3, 5), step=7)
    np.savez("b.npz", y=normal(7, 2), step=0)
    assert main(["suggest", "a.npz", "b.npz"]) == 1
    assert "no weight of a.npz fits b.npz" in capsys.readouterr().err


def test_two_adapters_are_combined_only_with_factorwise():
    for name, value in (("a.npz", 1.0), ("b.npz", 3.0)):
        factors = {"q.lora_A.weight": (2, 4), "q.lora_B.weight": (4, 2)}
        np.savez(name, **{key: np.full(shape, value) for key, shape in factors.items()})
    average = ["average", "mean.npz", "a.npz", "b.npz"]
    overlay = ["convert", "a.npz", "last.npz", "--overlay", "b.npz"]
    for command, result, value in ((average, "mean.npz", 2), (overlay, "last.npz", 3)):
        assert (main(command), main([*command, "--factorwise"])) == (2, 0)
        assert (np.load(result)["q.lora_A.weight"] == value).all()


@pytest.mark.parametrize("text", ["vocab_size=3", "[3]", "{'a': 1}"])
def test_a_config_that_is_no_json_object_is_refused(text, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", A, "out", "--config", text])
    assert "JSON object" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_shows_each_file_by_its_name_and_goes_on_past_a_damaged_one():
    def git(*words):
        return subprocess.check_output(["git", *words], text=True)

    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    (recipe,) = re.findall(r"```sh\n(echo '\*\.safetensors.*?)```", page, re.DOTALL)
    git("init")
    subprocess.run(["sh", "-ec", recipe.replace("paramtree git", f"{shlex.join(COMMAND)} git")])
    for name in ("-damaged", "gone", "my weights"):
        shutil.copy(A, f"{name}.safetensors")
    git("add", ".")
    Path("-damaged.safetensors").write_bytes(Path(B).read_bytes()[:-9])
    Path("gone.safetensors").unlink()
    shutil.copy(B, "my weights.safetensors")
    damaged, gone, changed = re.split(r"(?m)^(?:Changed|Removed): ", git("diff"))[1:]
    assert "b/-damaged.safetensors: " in damaged
    assert "a/gone.safetensors" in gone and "head/kernel" in gone
    assert "b/my weights.safetensors" in changed and "block_2" in changed
    assert "git-blob" not in damaged + gone + changed
    assert "b/gone.safetensors" in git("diff", "--cached").partition("Added: gone")[2]
