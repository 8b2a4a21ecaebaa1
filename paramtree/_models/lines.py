"""Finds the place in the user's code that made an equation of a jaxpr."""

import functools
import os
import sys
import sysconfig
from typing import Any, NamedTuple

_FRAMEWORKS = ("flax", "equinox", "haiku")
_PLUMBING = ("jax", "jaxlib", "einops", "jaxtyping", "paramtree")


class Site(NamedTuple):
    """An expression in a source file."""

    file: str
    line: int
    span: tuple[int, int]
    """The columns where it starts and ends, which tell apart the calls on one line."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def site_of(eqn: Any, outer: Site | None) -> Site | None:
    """The innermost expression of the user's that led to an equation.

    `outer` is the site of the `jit` or `scan` whose body has the equation. Frames from outside that
    body are not trusted, since JAX reuses a body's trace for later calls from other lines.
    A model that is all a framework's, such as a `Sequential`, has the line of its outermost layer.
    """
    traceback, in_framework = eqn.source_info.traceback, None
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if code.co_name.startswith("trace_to_jaxpr"):
            break
        if not _is_in(code.co_filename, _FRAMEWORKS + _PLUMBING):
            return _site(code, offset)
        if code.co_name == "__call__" and not _is_in(code.co_filename, _PLUMBING):
            in_framework = _site(code, offset)
    return outer or in_framework


@functools.lru_cache(maxsize=4096)
def _site(code: Any, offset: int) -> Site:
    line, _, start, end = list(code.co_positions())[offset // 2]
    return Site(code.co_filename, line or code.co_firstlineno, (start, end))


@functools.cache
def _is_in(file: str, packages: tuple[str, ...]) -> bool:
    """Whether a file belongs to one of some packages, or to Python itself."""
    loaded = (sys.modules[name] for name in packages if name in sys.modules)
    if file.startswith(tuple(folder + os.sep for module in loaded for folder in module.__path__)):
        return True
    in_python = file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return in_python and "-packages" not in file
