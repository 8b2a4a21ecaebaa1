"""Keeps the processes of a JAX job in step when one of them fails."""

import contextlib
import json
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from paramtree._core import errors

_MESSAGE_BYTES = 1 << 14


@contextlib.contextmanager
def together(active: bool) -> Iterator[list[object]]:
    """Raises on every process if the body raises on any, so that none waits for ever.

    What the body appends to the list that it is given must be equal on all processes.
    """
    shared: list[object] = []
    if not active:
        yield shared
        return
    try:
        yield shared
    except Exception as error:
        _exchange({"kind": type(error).__name__, "message": str(error)[: _MESSAGE_BYTES // 16]})
        raise
    news = _exchange({"shared": str(shared)})
    for process, said in enumerate(news):
        if "kind" in said:
            kind = (
                errors.MismatchError if said["kind"] == "MismatchError" else errors.ParamtreeError
            )
            raise kind(f"Process {process} failed with {said['kind']}: {said['message']}")
    for process, said in enumerate(news):
        if said != news[0]:
            raise errors.MismatchError(
                f"Processes 0 and {process} see different checkpoints or models: "
                f"{news[0]['shared']} and {said['shared']}. Give every process the same step."
            )


def _exchange(mine: dict[str, str]) -> list[dict[str, str]]:
    padded = np.frombuffer(json.dumps(mine).encode().ljust(_MESSAGE_BYTES), np.uint8)
    gathered = multihost_utils.process_allgather(padded).reshape(jax.process_count(), -1)
    return [json.loads(row.tobytes()) for row in gathered]
