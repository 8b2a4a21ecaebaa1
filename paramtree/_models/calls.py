"""Marks a trace with the calls of modules.

Each call opens a named scope of its own, so the innermost mark in an equation's name stack says
which module made it. That a hook fired does not show that the call runs, or how often: `nn.scan`
traces its body twice, and a loop runs one trace many times. So each call also leaves a *receipt*,
one idle equation on its result, which the walk counts like any other.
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

from paramtree._summary.pricing import Price, Pricing
from paramtree._summary.work import ArraySpec, specs

MARK = re.compile(r"paramtree_call_(\d+)")
RECEIPT = "paramtree_receipt"


@dataclasses.dataclass
class Call:
    path: str
    type: str
    method: str
    inputs: tuple[ArraySpec, ...]
    price: Price | None
    outputs: tuple[ArraySpec, ...] = ()
    receipt_size: int = 1
    """The receipt's size as the module saw it. Under vmap, the trace has a multiple of it."""


class Recorder:
    """Collects the calls of one trace. With `isolate`, no two calls share a cached trace."""

    def __init__(self, pricing: Pricing, *, isolate: bool = False) -> None:
        self.calls: list[Call] = []
        self.open_calls: list[Call] = []
        self._pricing, self._isolate = pricing, isolate
        self._asking_price = False
        self._cache_keys = contextlib.ExitStack()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self._cache_keys:
            self._miss_caches()
            yield

    def _miss_caches(self) -> None:
        # A cached trace has the marks of another call, or none. Metadata is in the key of every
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
        """Gives `run(*args, **kwargs)`, marked as a call of the module at `path`."""
        if self._asking_price or (self.open_calls and self.open_calls[-1].path == path):
            return run(*args, **kwargs)
        inputs = jax.tree.leaves((args, kwargs))
        price = self._price(path, module, args, kwargs) if method == "__call__" else None
        call = Call(path, type(module).__name__, method, specs(inputs), price)
        self.calls.append(call)
        self.open_calls.append(call)
        try:
            with jax.named_scope(f"paramtree_call_{len(self.calls) - 1}"):
                result = run(*args, **kwargs)
                outputs = jax.tree.leaves(result)
                call.outputs = specs(outputs)
                call.receipt_size = _leave_receipt([*outputs, *inputs])
        finally:
            self.open_calls.pop()
        if self._isolate:
            self._miss_caches()
        return result

    def _price(
        self, path: str, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Price | None:
        self._asking_price = True
        try:
            return self._pricing.of_module(path, module, args, kwargs)
        finally:
            self._asking_price = False


def _leave_receipt(values: Sequence[Any]) -> int:
    arrays = (x for x in values if isinstance(x, jax.Array) and x.size)
    subject = next((x for x in arrays if jnp.issubdtype(x.dtype, np.number)), np.int8(0))
    with jax.named_scope(RECEIPT):
        jax.lax.eq(subject, subject)  # A comparison is batched by vmap, and has no derivative.
    return int(subject.size)
