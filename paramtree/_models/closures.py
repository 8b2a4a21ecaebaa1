"""Takes the weights out of a function that holds them, such as `lambda x: f.apply(params, x)`.

The function is copied with other weights in their place, so that they can be traced and named, and
so that the calls of an NNX or Equinox module can be followed. The user's function is not changed.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from paramtree._models import function as plain_function
from paramtree._models.arguments import Inputs
from paramtree._models.frameworks import holds_weights, is_pytorch, pure_module
from paramtree._models.pure_model import PureModel, traced_leaves

_DEEPEST = 5
"""How many functions deep to look. `jax.jit(jax.vmap(lambda x: model(x)))` takes three."""


def pure_model(function: Callable[..., Any], inputs: Inputs) -> PureModel | None:
    """The function as a model of the largest module or tree that it holds. None if it has none."""
    held = [it for it in _held(function, _DEEPEST) if not is_pytorch(it)]
    if not held:
        return None
    weights = max(held, key=lambda x: (holds_weights(x), sum(a.size for a in _arrays(x))))

    def run(given: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _replaced(function, weights, given, _DEEPEST)(*args, **kwargs)

    if holds_weights(weights):
        return pure_module(weights, inputs, run)
    return plain_function.pure_model(run, weights, inputs)


def pytorch_module(function: Any) -> Any:
    """The PyTorch module that a function holds or is a method of. None if it has no such module."""
    modules = filter(is_pytorch, _held(function, _DEEPEST))
    return max(modules, key=lambda module: len(list(module.modules())), default=None)


def _arrays(tree: Any) -> list[Any]:
    with contextlib.suppress(TypeError, ValueError):  # A dict whose keys do not sort.
        return traced_leaves(tree)
    return []


def _held(value: Any, depth: int) -> Iterator[Any]:
    if holds_weights(value):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        yield from [value] if _arrays(value) else ()
    elif depth:
        for part in _parts(value)[0]:
            yield from _held(part, depth - 1)


def _replaced(value: Any, old: Any, new: Any, depth: int) -> Any:
    if value is old or not depth:
        return new if value is old else value
    parts, rebuild = _parts(value)
    changed = [_replaced(part, old, new, depth - 1) for part in parts]
    return value if all(a is b for a, b in zip(parts, changed, strict=True)) else rebuild(changed)


def _parts(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What a callable refers to, and a function that makes a copy of it from other parts."""
    if isinstance(value, functools.partial):
        count, keys = 1 + len(value.args), list(value.keywords)
        return [value.func, *value.args, *value.keywords.values()], lambda new: functools.partial(
            *new[:count], **dict(zip(keys, new[count:], strict=True))
        )
    if isinstance(value, types.MethodType) and holds_weights(value.__self__):
        return [value.__self__], lambda new: getattr(new[0], value.__name__)
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, jax.stages.Wrapped) and hasattr(value, "__wrapped__"):
        return [value.__wrapped__], lambda new: new[0]  # It is traced anyway.
    return [], lambda _: value


def _function_parts(function: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    cells = function.__closure__ or ()
    filled = [at for at, cell in enumerate(cells) if not _is_empty(cell)]
    names = [name for name in function.__code__.co_names if name in function.__globals__]
    defaults = function.__defaults__ or ()

    def rebuild(new: list[Any]) -> Any:
        parts = iter(new)
        closure = [types.CellType(next(parts)) if i in filled else c for i, c in enumerate(cells)]
        scope = function.__globals__ | {name: next(parts) for name in names}
        copy = types.FunctionType(function.__code__, scope, None, tuple(parts), tuple(closure))
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    contents = [cells[at].cell_contents for at in filled]
    return [*contents, *(function.__globals__[name] for name in names), *defaults], rebuild


def _is_empty(cell: types.CellType) -> bool:
    return cell == types.CellType()  # An empty cell is compared without looking at any contents.
