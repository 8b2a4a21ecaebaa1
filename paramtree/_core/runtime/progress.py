"""A progress bar on stderr, shown only on a terminal and only once the work proves long."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

_PATIENCE_SECONDS = 1.0


@contextlib.contextmanager
def progress(label: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Shows a bar for the block, and yields a function that any thread calls with bytes done."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    deadline, lock, done = time.monotonic() + _PATIENCE_SECONDS, threading.Lock(), 0
    show: Callable[[int], None] | None = None

    def advance(count: int) -> None:
        nonlocal done, show
        with lock:
            done += count
            if show is None and time.monotonic() > deadline:
                show = stack.enter_context(_bar(label, total_bytes))
            if show is not None:
                show(done)

    with contextlib.ExitStack() as stack:
        yield advance


@contextlib.contextmanager
def _bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)
