"""Records the calls of modules while JAX traces a model, and labels the jaxpr with them.

Each call runs in a `jax.named_scope` that holds its number, so an equation's name stack lists the
calls that it was made in.

A call seen in Python need not run, or run just once: `nn.scan` traces its body twice and discards
the first *dry run*, and a loop runs one trace many times. So each call also adds a *marker* to the
jaxpr: one equation whose result is unused. The call runs exactly as often as its marker does.
"""

import contextlib
import dataclasses
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from paramtree._models.arrays import ArraySpec, specs

CALL_SCOPE = re.compile(r"paramtree_call_(\d+)")
MARKER_SCOPE = "paramtree_marker"

Annotate = Callable[[str, Any, Sequence[Any], Mapping[str, Any]], Any]
"""A function of a module's path, the module, and the args and kwargs of its `__call__`."""


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a module's method, as Python saw it during tracing."""

    path: str
    type: str
    method: str
    inputs: tuple[ArraySpec, ...]
    annotation: Any
    """What the recorder's `annotate` returned for this call, or None."""
    outputs: tuple[ArraySpec, ...] = ()
    marker_size: int = 1
    """The marker's size as the module saw it. Under vmap, the jaxpr has a multiple of it."""
    markers: int = 0
    """How many times the marker is in the finished jaxpr: 0 for a dry run."""


class Recorder:
    """Collects the module calls of one trace. Each framework's hook passes them to `call`.

    Args:
        annotate: Called before each `__call__`. Modules that it calls itself are not recorded.
        isolate: Whether to keep JAX from reusing one call's trace for another. This is slower.
    """

    def __init__(self, annotate: Annotate | None = None, *, isolate: bool = False) -> None:
        self.calls: list[Call] = []
        self.open_calls: list[Call] = []
        self._annotate, self._isolate = annotate, isolate
        self._annotating = False
        self._cache_keys = contextlib.ExitStack()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """The context to trace in. JAX reuses no trace from before it."""
        with self._cache_keys:
            self._bypass_caches()
            yield

    def _bypass_caches(self) -> None:
        # A cached trace has the labels of another call, or none. Metadata is in the key of every
        # such cache; jax.make_user_context is too, but making one recompiles the user's functions.
        self._cache_keys.enter_context(set_xla_metadata(paramtree=uuid.uuid4().hex))

    def call(
        self,
        path: str,
        module: Any,
        method: str,
        run: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Returns `run(*args, **kwargs)`, and records it as a call of the module at `path`."""
        if self._annotating or (self.open_calls and self.open_calls[-1].path == path):
            return run(*args, **kwargs)
        inputs, annotation = jax.tree.leaves((args, kwargs)), None
        if self._annotate and method == "__call__":
            self._annotating = True
            try:
                annotation = self._annotate(path, module, args, kwargs)
            finally:
                self._annotating = False
        call = Call(path, type(module).__name__, method, specs(inputs), annotation)
        self.calls.append(call)
        self.open_calls.append(call)
        try:
            with jax.named_scope(f"paramtree_call_{len(self.calls) - 1}"):
                result = run(*args, **kwargs)
                outputs = jax.tree.leaves(result)
                call.outputs = specs(outputs)
                call.marker_size = _add_marker([*outputs, *inputs])
        finally:
            self.open_calls.pop()
        if self._isolate:
            self._bypass_caches()
        return result


def _add_marker(values: Sequence[Any]) -> int:
    """Adds an `eq` of the first numeric array in `values` to the jaxpr, and returns its size."""
    arrays = (x for x in values if isinstance(x, jax.Array) and x.size)
    subject = next((x for x in arrays if jnp.issubdtype(x.dtype, np.number)), np.int8(0))
    with jax.named_scope(MARKER_SCOPE):
        jax.lax.eq(subject, subject)  # A comparison is batched by vmap, and has no derivative.
    return int(subject.size)
