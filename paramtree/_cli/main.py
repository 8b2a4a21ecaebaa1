"""Runs one command. The exit status is that of diff(1)."""

import argparse
import atexit
import contextlib
import gc
import io
import json
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import paramtree as pt
from paramtree._cli.arguments import parse, shown
from paramtree._core.errors import ParamtreeError

_FINE, _FOUND, _FAILED, _INTERRUPTED = 0, 1, 2, 130
_WRITING = ("like", "dtype", "only", "format", "config", "max_shard_size", "overwrite")


def main(argv: list[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    interrupts: list[int] = []
    if "numpy" not in sys.modules:  # Then this process is our own, to tune.
        _note_interrupts(interrupts)
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The engine has its own threads.
        gc.set_threshold(100_000)  # Imports and long listings make many objects, and no garbage.
        atexit.register(gc.freeze)  # Nor is there a point in looking for any on the way out.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
            return _run(parse(sys.argv[1:] if argv is None else argv))
    except (KeyboardInterrupt, Exception) as error:
        # An extension module that is interrupted while it loads raises some other error.
        if interrupts or isinstance(error, KeyboardInterrupt):
            return _INTERRUPTED
        _explain(error)
        return _FAILED  # Python's own status, 1, would mean "they differ".


def _explain(error: Exception) -> None:
    """Prints an error as a message, or with its traceback if it is our own fault."""
    if isinstance(error, ParamtreeError | OSError):
        _complain(str(error))
    elif isinstance(error, MemoryError):
        _complain("out of memory. A compressed chunk is read whole; free some, or read less.")
    else:
        import traceback

        traceback.print_exception(error)


def _note_interrupts(interrupts: list[int]) -> None:
    """Makes Ctrl-C add to a list, and raises it again where Python would print and drop it."""

    def interrupt(number: int, _: object) -> None:
        interrupts.append(number)
        raise KeyboardInterrupt

    def unraisable(event: Any) -> None:
        if event.exc_type is not KeyboardInterrupt:
            sys.__unraisablehook__(event)
            return
        # It came during a callback, as imports and JAX have many of. Raising it here is no use.
        threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()

    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = unraisable


def _complain(message: str) -> None:
    print("paramtree:", "\n".join(map(shown, message.split("\n"))), file=sys.stderr)


def _run(args: argparse.Namespace) -> int:
    from paramtree._cli import output

    page = output.page_path(args.html) if getattr(args, "html", None) else None
    report, fine = _operate(args)
    with _quiet_if_unread():
        if page is not None:
            html = report.to_html()
            with open(page, "w", encoding="utf-8") as file:
                file.write(html)
        if getattr(args, "json", False):
            print(json.dumps(report.to_dict(), indent=2, allow_nan=False))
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


def _given(args: argparse.Namespace, *keys: str) -> dict[str, Any]:
    """Returns those of some arguments that the command has and the user gave."""
    return {key: getattr(args, key) for key in keys if getattr(args, key, None) is not None}


def _operate(args: argparse.Namespace) -> tuple[Any, bool]:
    """Runs a command, and returns its report, if it has one, and whether all was well."""
    rules = pt.read_rules(args.rules) if getattr(args, "rules", None) is not None else []
    match args.command:
        case "show":
            options = _given(args, "stats", "depth", "only", "fold")
            return pt.overview(args.ckpt, **options), True
        case "diff":
            options = _given(args, "only", "atol", "rtol")
            options |= {"values": not args.no_values, "all_rows": args.all}
            changes = pt.diff(args.a, args.b, rules=rules, **options)
            return changes, changes.equal
        case "check":
            findings = pt.check(args.ckpt)
            return findings, findings.ok
        case "history":
            options = _given(args, "depth", "only", "steps")
            ours, theirs = (x[0] if x and len(x) == 1 else x for x in (args.run, args.against))
            run = pt.history(ours, against=theirs, all_rows=args.all, **options)
            return run, run.ok
        case "suggest":
            draft = pt.suggest_rules(args.src, args.like)
            if draft._loads_nothing:
                _complain(f"no weight of {args.src} fits {args.like}. Check both paths.")
            return draft, not draft._loads_nothing
        case "convert":
            with (
                pt.overlay(args.src, *args.overlay, factorwise=args.factorwise)
                if args.overlay
                else contextlib.nullcontext(args.src) as source
            ):
                pt.convert(source, args.dst, rules=rules, **_given(args, *_WRITING))
        case "average":
            with pt.average(*args.src, weights=args.weights, factorwise=args.factorwise) as source:
                pt.convert(source, args.dst, **_given(args, *_WRITING))
        case "cat":
            from paramtree._cli.cat import cat

            with _quiet_if_unread():
                cat(args.leaf, args.index)
        case "git-diff":
            from paramtree._cli.git_driver import explain_change

            with _quiet_if_unread():
                print(explain_change(args.git))
        case "demo":
            from paramtree._cli import demo

            with _quiet_if_unread():
                demo.run()
    return None, True
