"""Spares Python's search for cycles while a job makes very many objects that it keeps."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collecting_rarely(objects: int = 200_000) -> Iterator[None]:
    """A context in which Python looks for cycles only once in so many new objects.

    With a few objects for each leaf or operation, it would spend up to a third of the time on that.
    """
    before = gc.get_threshold()
    if not 0 < before[0] < objects:  # The user or another call has seen to it.
        yield
        return
    gc.set_threshold(objects)
    try:
        yield
    finally:
        gc.set_threshold(*before)
