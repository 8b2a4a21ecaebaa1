"""Reports the calls of NNX and Equinox modules, through subclasses that know their paths.

The path is kept in the class because scan, vmap and jit flatten a module and build a new object,
which has another identity but the same class.
"""

import contextlib
import contextvars
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from paramtree._models.calls import Recorder

_RECORDER = contextvars.ContextVar[Recorder | None]("recorder", default=None)


@contextlib.contextmanager
def following(recorder: Recorder | None) -> Iterator[None]:
    """A context in which the calls of modules with such a subclass go to the recorder."""
    token = _RECORDER.set(recorder)
    try:
        yield
    finally:
        _RECORDER.reset(token)


@functools.cache  # JAX's registry of pytrees keeps every class for good, so make each once.
def subclass_at(cls: type, path: str, base: type, **options: Any) -> type:
    """A subclass of `cls` that reports calls at `path`, except of methods that `base` has."""
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    methods = {
        name: _reporting(cls, name, path)
        for name in dir(cls)
        if name == "__call__" or not (name.startswith("_") or hasattr(base, name))
        if _is_method(inspect.getattr_static(cls, name, None))
    }
    return types.new_class(
        cls.__name__, (cls,), options, lambda body: body.update(namespace | methods)
    )


def _is_method(attribute: Any) -> bool:
    """Whether a class's attribute is a function, or what a decorator like `jax.jit` made of one."""
    binds = hasattr(attribute, "__get__") and not isinstance(attribute, staticmethod | type)
    return callable(attribute) and binds


def _reporting(cls: type, name: str, path: str) -> Any:
    @functools.wraps(inspect.getattr_static(cls, name), updated=())
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up anew, since this subclass outlives any patch to the user's class.
        run = inspect.getattr_static(cls, name).__get__(self, type(self))
        recorder = _RECORDER.get()
        if recorder is None:
            return run(*args, **kwargs)
        return recorder.call(path, self, name, run, args, kwargs)

    return method
