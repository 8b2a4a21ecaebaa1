"""The command line's grammar and help."""

import argparse
import re
from typing import Any, NoReturn

from paramtree import __version__

_EPILOG = """\
A checkpoint is a file, a directory or a URL, and may end in :sub/tree.
Exit status: 0 fine or equal, 1 differences or errors found, 2 could not do it."""

_OPTIONS: dict[str, dict[str, Any]] = {
    "--stats": {"action": "store_true", "help": "add mean, std, min and max (reads the values)"},
    "--depth": {"type": int, "metavar": "N", "help": "roll names up to their first N keys"},
    "--fold": {"action": "store_true", "help": "join repeated layers into one row"},
    "--only": {
        "metavar": "REGEX",
        "action": "append",
        "help": "keep the names that match in full; may be repeated",
    },
    "--rules": {"metavar": "FILE", "help": "a TOML file of rules for the first checkpoint"},
    "--atol": {"type": float, "default": 0, "metavar": "X", "help": "absolute tolerance"},
    "--rtol": {"type": float, "default": 0, "metavar": "X", "help": "tolerance relative to A"},
    "--no-values": {"action": "store_true", "help": "compare only names, shapes and dtypes"},
    "--all": {"action": "store_true", "help": "print a row for every leaf"},
    "--like": {"metavar": "CKPT", "help": "take this checkpoint's names, shapes and nesting"},
    "--dtype": {"metavar": "T", "help": "cast the float leaves, for example to bfloat16"},
    "--format": {
        "metavar": "NAME",
        "help": "orbax, safetensors, npz, msgpack or huggingface, if no suffix says",
    },
    "--overlay": {
        "metavar": "CKPT",
        "action": "append",
        "help": "add this checkpoint's leaves to SRC's, or replace them; may be repeated",
    },
    "--weights": {
        "type": float,
        "nargs": "+",
        "metavar": "W",
        "help": "a factor for each SRC, used as given",
    },
    "--max-shard-size": {
        "metavar": "N",
        "help": "the largest file of a huggingface folder: bytes, or a size such as 5GB",
    },
    "SRC...": {"metavar": "SRC", "nargs": "+"},
    "--overwrite": {"action": "store_true", "help": "replace DST if it exists"},
    "--json": {"action": "store_true", "help": "print the report as JSON"},
    "--html": {"metavar": "FILE", "help": "also write the report as a self-contained page"},
}
_COMMANDS = {
    "show": (
        "list a checkpoint's leaves",
        "CKPT --stats --depth --fold --only --json --html",
        "show run/:params --stats --fold",
    ),
    "diff": (
        "say what changed from A to B",
        "A B --rules --only --atol --rtol --no-values --all --json --html",
        "diff base.safetensors tuned.safetensors --only 'encoder.*'",
    ),
    "check": (
        "read everything, and report damage, NaN and suspect values",
        "CKPT --json --html",
        "check run/1000 && echo fit to use",
    ),
    "history": (
        "follow the weights through a run's steps",
        "RUN --depth --only --json --html",
        "history run/ --html run.html",
    ),
    "convert": (
        "write a checkpoint in another format, naming or dtype",
        "SRC DST --overlay --rules --like --dtype --only --format --max-shard-size --overwrite",
        "convert run/:params model.safetensors --dtype bfloat16",
    ),
    "average": (
        "write the average, or a weighted sum, of checkpoints",
        "DST SRC... --weights --dtype --only --format --overwrite",
        "average soup.safetensors run/1000:params run/2000:params",
    ),
    "suggest": (
        "draft the rule file that turns SRC's leaves into LIKE's",
        "SRC LIKE --json --html",
        "suggest model.safetensors init/ > rules.toml",
    ),
    "demo": ("train a small model, and do the three jobs on it", "", "demo"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from paramtree._core.errors import printable
        from paramtree._core.names import nearest

        typed = re.match(r".*invalid choice: '(.*?)'|unrecognized arguments: (-\S+)", message)
        word = typed[1] or typed[2] if typed else ""
        near = [choice for choice in nearest(word, [*_COMMANDS, *_OPTIONS], 1) if choice != word]
        fix = f"Did you mean '{near[0]}'?" if near else f"See '{self.prog} --help'."
        self.exit(2, f"{self.prog}: {printable(message)}. {fix}\n")


def parser() -> argparse.ArgumentParser:
    plain = argparse.RawDescriptionHelpFormatter
    root = _Parser(
        prog="paramtree",
        description="Look into, compare and convert checkpoints of any format.",
        epilog=_EPILOG,
        formatter_class=plain,
        allow_abbrev=False,
    )
    root.add_argument("--version", action="version", version=f"paramtree {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, words, example) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"example:\n  paramtree {example}\n\n{_EPILOG}",
            formatter_class=plain,
            allow_abbrev=False,
        )
        for word in words.split():
            command.add_argument(word.lower().rstrip("."), **_OPTIONS.get(word, {"metavar": word}))
    return root
