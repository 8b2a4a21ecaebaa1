"""Finds the place in the user's code that made an operation, and the library call that it is in."""

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Hashable, Iterable
from types import CodeType
from typing import Any, NamedTuple

import jax

_FRAMEWORKS = ("flax", "equinox", "haiku", "keras", "optax", "chex", "torch")
_CHECKERS = ("jaxtyping", "typeguard")
_PLUMBING = ("jax", "jaxlib", "einops", "opt_einsum", "numpy", "paramtree", *_CHECKERS)
_OPENED = ("dot_product_attention", "standardize", "vectorize", "apply_along_axis")
"""Functions of JAX whose parts count as operations of their own."""


class Site(NamedTuple):
    """An expression in a source file."""

    file: str
    line: int
    span: tuple[int, int]
    """The columns where it starts and ends, which tell apart the calls on one line."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Place(NamedTuple):
    """Where an operation was made."""

    sites: tuple[Site, ...] = ()
    """The user's expression that led to it, and then those that called that one."""
    function: str = ""
    """The function of JAX that it is part of, such as `softmax`."""
    library: str = ""
    """The class or function of a framework that it is in, such as `flax.LayerNorm`."""
    call: Hashable = None
    """Equal for the operations that one expression makes, be it the user's or a framework's."""


def place_of(eqn: Any, outer: Place) -> Place:
    """Returns the place of an equation. `outer` is that of the `jit` or `scan` that holds it.

    Frames from outside that body are not trusted, since JAX reuses a body's trace for later calls
    from other lines.
    """
    traceback = eqn.source_info.traceback
    frames = []
    if traceback:
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            if code.co_name.startswith("trace_to_jaxpr"):
                break
            frames.append((code, offset))
    place = place_in(frames, outer)
    name = eqn.params.get("name")
    if not place.function and isinstance(name, str) and name.lstrip("_") in _jax_functions():
        return place._replace(function=name.lstrip("_"))
    return place


def place_in(frames: Iterable[tuple[CodeType, int]], outer: Place) -> Place:
    """Returns the place that a stack stands for. Its frames come innermost first.

    A model that is all a framework's, such as a `Sequential`, has the line of its outermost layer.
    """
    sites: list[Site] = []
    function, library, call, in_framework = "", "", None, None
    for code, offset in frames:
        owner = _owner(code.co_filename)
        if owner in _PLUMBING and not code.co_name.lstrip("_").startswith(_OPENED):
            if call is None and owner == "jax" and code.co_name in _jax_functions():
                function = code.co_name
            continue
        call = call or (id(code), offset)
        if owner == "user":
            sites.append(_site(code.co_filename, code, offset))
        elif owner in _FRAMEWORKS and not sites:
            if code.co_name in ("__call__", "call", "forward"):
                in_framework = _site(code.co_filename, code, offset)
            name = code.co_qualname.partition(".")[0]
            if not library and not name.startswith(("_", "<", "tree", "update_moment")):
                library = f"{owner}.{name}"
    if call is None:
        return outer._replace(function=outer.function or function)
    library = library if sites else library or outer.library
    sites += outer.sites
    if not sites and in_framework:
        sites.append(in_framework)
    return Place(tuple(sites), function, library, (call, *sites))


@functools.cache
def is_users(file: str) -> bool:
    """Whether a file is part of a model's own code, and not of a framework or of Python."""
    return _owner(file) == "user"


def code_at(line: str) -> str:
    """Returns the source code at `file:line`, or nothing if the file cannot be read."""
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number)).strip()


@functools.lru_cache(maxsize=4096)
def _site(file: str, code: CodeType, offset: int) -> Site:
    """`file` is part of the key because the same code in two files compares equal."""
    line, _, start, end = list(code.co_positions())[offset // 2]
    return Site(file, line or code.co_firstlineno, (start or 0, end or 0))


@functools.cache
def _owner(file: str) -> str:
    """Returns the known package that a file belongs to, or else `user`."""
    for name in (*_FRAMEWORKS, *_PLUMBING):
        folders = getattr(sys.modules.get(name), "__path__", ())
        if file.startswith(tuple(folder + os.sep for folder in folders)):
            return name
    in_python = file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return "paramtree" if in_python and "-packages" not in file else "user"


@functools.cache
def _jax_functions() -> frozenset[str]:
    modules = jax.numpy, jax.numpy.linalg, jax.nn, jax.image
    names = {name for module in modules for name in dir(module) if not name.startswith("_")}
    return frozenset(names.difference(_OPENED))
