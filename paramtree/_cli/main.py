"""Runs one command. The exit status is that of diff(1)."""

import argparse
import atexit
import contextlib
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import paramtree as pt
from paramtree._cli.arguments import parser
from paramtree._core.errors import ParamtreeError, printable

_FINE, _FOUND, _FAILED, _INTERRUPTED = 0, 1, 2, 130


def main(argv: list[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    args = parser().parse_args(argv)
    if "numpy" not in sys.modules:  # Then this process is our own, to tune.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The engine has its own threads.
        gc.set_threshold(100_000)  # Imports and long listings make many objects, and no garbage.
        atexit.register(gc.freeze)  # Nor is there a point in looking for any on the way out.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
            return _run(args)
    except (ParamtreeError, OSError) as error:
        _complain(str(error))
    except MemoryError:
        _complain("out of memory. A compressed chunk is read whole; free some, or use --only.")
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception:
        import traceback

        traceback.print_exc()  # A fault of ours. Python's own status, 1, would mean "they differ".
    return _FAILED


def _complain(message: str) -> None:
    print("paramtree:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def _run(args: argparse.Namespace) -> int:
    from paramtree._cli import output

    page = output.page_path(args.html) if getattr(args, "html", None) else None
    report, fine = _operate(args)
    with _quiet_if_unread():
        if page is not None:
            output.write_page(page, report)
        if getattr(args, "json", False):
            print(output.json_of(report))
        elif args.command == "suggest":
            print(report.to_toml(), end="")
        elif report is not None:
            print(output.text_of(report))
    return _FINE if fine else _FOUND


@contextlib.contextmanager
def _quiet_if_unread() -> Iterator[None]:
    """Lets the reader of stdout leave early, as `head` does."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _operate(args: argparse.Namespace) -> tuple[Any, bool]:
    """Runs a command, and returns its report, if it has one, and whether all was well."""
    rules = pt.read_rules(args.rules) if getattr(args, "rules", None) is not None else []
    match args.command:
        case "show":
            options = {key: getattr(args, key) for key in ("stats", "depth", "only", "fold")}
            return pt.overview(args.ckpt, **options), True
        case "diff":
            options = {key: getattr(args, key) for key in ("only", "atol", "rtol")}
            options |= {"values": not args.no_values, "all_rows": args.all}
            changes = pt.diff(args.a, args.b, rules=rules, **options)
            return changes, changes.equal
        case "check":
            findings = pt.check(args.ckpt)
            return findings, findings.ok
        case "history":
            run = pt.history(args.run, depth=args.depth, only=args.only)
            return run, run.first_nonfinite is None and not run.damaged
        case "suggest":
            return pt.suggest_rules(args.src, args.like), True
        case "convert":
            keys = ("like", "dtype", "only", "format", "overwrite")
            pt.convert(args.src, args.dst, rules=rules, **{key: getattr(args, key) for key in keys})
        case "demo":
            from paramtree._cli import demo

            with _quiet_if_unread():
                demo.run()
    return None, True
