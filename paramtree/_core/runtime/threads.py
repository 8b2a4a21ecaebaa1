"""A pool of threads that Ctrl-C can leave behind.

Python waits for a `ThreadPoolExecutor` before it exits, even for a thread that a silent server
holds for minutes.
"""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self, TypeVar

T = TypeVar("T")
_GRACE_SECONDS = 0.5


class Threads:
    """Runs functions on up to `most` daemon threads.

    Leaving its `with` block cancels what has not started and waits for the rest, though after
    Ctrl-C only for a moment.
    """

    def __init__(self, most: int) -> None:
        self._most, self._closed = most, False
        self._threads: list[threading.Thread] = []
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """Schedules a call, or cancels it after `close`. Only one thread at a time may submit."""
        future: Future[T] = Future()
        self._queue.put((future, function, args))
        if self._closed:  # Asked after the call is queued, since another thread may be closing.
            future.cancel()
        elif len(self._threads) < self._most:
            thread = threading.Thread(target=self._work, name="paramtree", daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def close(self) -> None:
        """Lets the threads end after the calls that are running, without waiting for them."""
        self._closed = True
        for _ in range(self._most):
            self._queue.put(None)

    def _work(self) -> None:
        while job := self._queue.get():
            self._run(*job)
            del job  # An idle thread must not keep a result alive.

    def _run(self, future: Future[T], function: Callable[..., T], args: tuple[Any, ...]) -> None:
        if self._closed:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args))
            except BaseException as error:
                future.set_exception(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close()
        # A generator that holds the pool sees Ctrl-C in its consumer as GeneratorExit.
        interrupted = isinstance(error, KeyboardInterrupt | GeneratorExit)
        deadline = time.monotonic() + _GRACE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # The collector may run in any thread.
                thread.join(max(0, deadline - time.monotonic()) if interrupted else None)
