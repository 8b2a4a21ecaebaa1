"""Spares Python's search for cycles while a job makes very many objects that it keeps."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS = 5_000_000
"""More than a merge of 500,000 leaves holds at once, or a decoder of 100,000 operations."""


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """A context in which Python looks for cycles only once in many new objects.

    With a few objects for each leaf or operation, it would spend up to a third of the time on that.
    """
    before = gc.get_threshold()
    if not 0 < before[0] < _OBJECTS:  # The user or another call has seen to it.
        yield
        return
    gc.set_threshold(_OBJECTS)
    try:
        yield
    finally:
        gc.set_threshold(*before)
