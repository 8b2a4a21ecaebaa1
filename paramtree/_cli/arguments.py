"""The command line's grammar and help."""

import argparse
import json
import re
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from paramtree import __version__

_EPILOG = """\
A checkpoint is a file, a directory or a URL, and may end in :sub/tree.
Exit status: 0 fine or equal, 1 differences or errors found, 2 could not do it."""


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("""give a JSON object in quotes, as '{"key": 1}'""")
    return value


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
    "--all": {"action": "store_true", "help": "print every row, rather than a summary"},
    "--steps": {"metavar": "A..B", "help": "read only these steps; either end may be left out"},
    "--against": {
        "metavar": "RUN",
        "nargs": "+",
        "help": "another run, to find the first step at which the two differ",
    },
    "RUN...": {"metavar": "RUN", "nargs": "+", "help": "a run's directory, or its checkpoints"},
    "LEAF": {"metavar": "CKPT:LEAF"},
    "INDEX": {"metavar": "INDEX", "nargs": "?", "help": "integers and slices, such as 0,:8"},
    "--like": {"metavar": "CKPT", "help": "take this checkpoint's names, shapes and nesting"},
    "--dtype": {"metavar": "T", "help": "cast the float leaves, for example to bfloat16"},
    "--format": {
        "metavar": "NAME",
        "help": "orbax, orbax-step, safetensors, npz, msgpack or huggingface, if no suffix says",
    },
    "--overlay": {
        "metavar": "CKPT",
        "action": "append",
        "help": "add this checkpoint's leaves to SRC's, or replace them; may be repeated",
    },
    "--factorwise": {"action": "store_true", "help": "mix two adapters' factors like any leaves"},
    "--weights": {
        "type": float,
        "nargs": "+",
        "metavar": "W",
        "help": "a factor for each SRC, used as given",
    },
    "--max-shard-size": {
        "metavar": "N",
        "help": "the most weights in a huggingface shard: bytes, or a size such as 5GB",
    },
    "--config": {
        "type": _json_object,
        "metavar": "JSON",
        "help": """keys to change in a huggingface config.json, as '{"vocab_size": 50304}'""",
    },
    "GIT...": {"metavar": "ARG", "nargs": "+", "help": "what git passes to an external diff"},
    "SRC...": {"metavar": "SRC", "nargs": "+"},
    "--overwrite": {"action": "store_true", "help": "replace DST if it exists"},
    "--json": {"action": "store_true", "help": "print the report as JSON"},
    "--html": {"metavar": "FILE", "help": "also write the report as a self-contained page"},
}
_WRITING = "--dtype --only --format --config --max-shard-size --overwrite"
_COMMANDS = {
    "show": (
        "list a checkpoint's leaves",
        "CKPT --stats --depth --fold --only --json --html",
        "show run/:params --stats --fold",
    ),
    "cat": (
        "print a leaf's values, or a slice of them",
        "LEAF INDEX",
        "cat run/:params/head/kernel 0,:8",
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
        "RUN... --against --steps --depth --only --all --json --html",
        "history run/ --steps 1000..2000 --html run.html",
    ),
    "convert": (
        "write a checkpoint in another format, naming or dtype",
        f"SRC DST --overlay --factorwise --rules --like {_WRITING}",
        "convert run/:params model.safetensors --dtype bfloat16",
    ),
    "average": (
        "write the average, or a weighted sum, of checkpoints",
        f"DST SRC... --weights --factorwise {_WRITING}",
        "average soup.safetensors run/1000:params run/2000:params",
    ),
    "suggest": (
        "draft the rule file that turns SRC's leaves into LIKE's",
        "SRC LIKE --json --html",
        "suggest model.safetensors init/ > rules.toml",
    ),
    "git-diff": (
        "explain a changed checkpoint to git, as the command of a diff driver",
        "GIT...",
        "git-diff  # In git's config, as diff.paramtree.command",
    ),
    "demo": ("train a small model, and do the three jobs on it", "", "demo"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        typed = re.match(r".*invalid choice: '(.*?)'", message)
        _refuse(self.prog, message, typed[1] if typed else "", _COMMANDS)


def parse(argv: list[str]) -> argparse.Namespace:
    """Parses a command line, or exits with what was probably meant."""
    if argv[:1] == ["git-diff"] and argv[2:]:
        argv = [argv[0], "--", *argv[1:]]  # A file's name may look like a flag.
    args, extra = parser().parse_known_args(argv)
    if args.command == "cat" and args.index is None and extra and re.match(r"-\d", extra[0]):
        args.index = extra.pop(0)  # To argparse, -3: looks like a flag.
    if extra:
        flags = [word for word in _COMMANDS[args.command][1].split() if word.startswith("-")]
        typed = next((word.partition("=")[0] for word in extra if word.startswith("-")), "")
        message = f"unrecognized arguments: {' '.join(extra)}"
        _refuse(f"paramtree {args.command}", message, "" if typed in _OPTIONS else typed, flags)
    return args


def shown(message: str) -> str:
    """Escapes the control characters in a line of a message, and hides the secrets of its URLs."""
    from paramtree._core.errors import printable
    from paramtree._storage.urls import without_secrets

    url = r"[\w+.-]+://[^\s']*[^\s':,.]"
    return printable(re.sub(url, lambda found: without_secrets(found[0]), message))


def _refuse(program: str, message: str, typed: str, choices: Iterable[str]) -> NoReturn:
    from paramtree._core.names.names import nearest

    near = nearest(typed, choices, 1)
    fix = f"Did you mean '{near[0]}'?" if near else f"See '{program} --help'."
    print(f"{program}: {shown(message)}. {fix}", file=sys.stderr)
    sys.exit(2)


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
