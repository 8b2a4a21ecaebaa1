"""Takes the weights out of a function that holds them, such as `lambda x: f.apply(params, x)`.

The function is copied with other weights in their place, so that they can be traced and named, and
so that the calls of an NNX or Equinox module can be followed. The user's function is not changed.
The same search tells whether a function runs PyTorch, and finds the modules that it may change.
"""

import contextlib
import dis
import functools
import gc
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax

from paramtree._core.runtime.imports import is_instance
from paramtree._models import function as plain_function
from paramtree._models.arguments import Inputs
from paramtree._models.frameworks import holds_weights, is_pytorch, pure_module
from paramtree._models.lines import is_users
from paramtree._models.pure_model import PureModel, traced_leaves

_DEEPEST = 5
"""How many functions deep to look. `jax.jit(jax.vmap(lambda x: model(x)))` takes three."""
_CACHED = type(functools.cache(len))


def pure_model(
    function: Callable[..., Any], inputs: Inputs, *, joins: bool = False
) -> PureModel | None:
    """The function as a model of the largest module or tree that it holds. None if it has none.

    If it `joins`, or has an optimizer, the model has all its NNX modules, which it may then change.
    """
    held = held_by(function)
    trees = [it for it in held if holds_weights(it) or _is_tree_of_arrays(it)]
    trees = [it for it in trees if not is_pytorch(it)]
    if not trees:
        return None
    weights = max(trees, key=lambda x: (holds_weights(x), sum(a.size for a in _arrays(x))))
    parts = {"model": weights}
    optimizers = [it for it in held if is_instance(it, "flax.nnx", "Optimizer")]
    joins = bool(optimizers) or (joins and is_instance(weights, "flax.nnx", "Module"))
    if joins:
        modules = [it for it in held if is_instance(it, "flax.nnx", "Module") and it is not weights]
        for name, objects in {"model": [weights, *modules], "optimizer": optimizers}.items():
            parts |= {f"{name}_{at}" if at else name: it for at, it in enumerate(objects)}
        weights = type("Step", (sys.modules["flax.nnx"].Module,), {})()
        for name, part in parts.items():
            setattr(weights, name, part)

    def run(given: Any, /, *args: Any, **kwargs: Any) -> Any:
        new = {id(part): getattr(given, n) if joins else given for n, part in parts.items()}
        return _replaced(function, new, _DEEPEST)(*args, **kwargs)

    if holds_weights(weights):
        return pure_module(weights, inputs, run)
    return plain_function.pure_model(run, weights, inputs)


def held_by(function: Any) -> list[Any]:
    """Returns the objects that a function, and the functions that it calls, refer to."""
    return list({id(value): value for value in _held(function, _DEEPEST)}.values())


def reached_by(function: Any) -> list[Any]:
    """Returns what a function holds, and the attributes, items and cached results that it names."""
    found = {id(it): it for it in held_by(function)}
    for _ in range(_DEEPEST):
        codes = [it.__code__ for it in found.values() if isinstance(it, types.FunctionType)]
        words = {word for it in codes if is_users(it.co_filename) for word in _words(it)}
        parts = [part for it in found.values() for part in _named_parts(it, words)]
        new = {id(it): it for part in parts if id(part) not in found for it in held_by(part)}
        if not new:
            break
        found |= new
    return list(found.values())


def _named_parts(value: Any, words: Collection[str]) -> list[Any]:
    """What some code can get from an object, if it has these names and strings in it."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, _CACHED):
        return _cached_results(value)
    if isinstance(value, dict):
        return [it for key, it in value.items() if isinstance(key, str) and key in words]
    if isinstance(value, list | tuple):
        return [it for it in value if callable(it)]
    is_model = holds_weights(value) or is_instance(value, "flax.linen", "Module")
    if is_model or isinstance(value, types.ModuleType | types.FunctionType | type):
        return []
    spaces = [getattr(value, "__dict__", {}), *map(vars, type(value).__mro__)]
    attributes = (item for space in spaces for item in space.items())
    return [it for key, it in attributes if key in words or key == "__call__"]


def _cached_results(getter: Any) -> list[Any]:
    """What a function under `functools.cache` has returned so far, which it has no way to list."""
    code = getattr(getter.__wrapped__, "__code__", None)
    if code is None or not is_users(code.co_filename):
        return []
    held = [it for it in gc.get_referents(getter) if it is not vars(getter)]
    held += [it for table in held if isinstance(table, dict) for it in table.values()]
    return [it for it in held if not isinstance(it, dict | type | types.FunctionType)]


def _words(code: types.CodeType) -> list[str]:
    """The names and strings in some code, with those of the functions that it defines."""
    inner = [word for it in code.co_consts if isinstance(it, types.CodeType) for word in _words(it)]
    return [*code.co_names, *(it for it in code.co_consts if isinstance(it, str)), *inner]


def uses_pytorch(function: Any) -> bool:
    """Whether a callable is a PyTorch module, or refers to one, to a tensor or to PyTorch.

    If it does so only through other objects, it must not reach JAX as well.
    """
    if any(is_pytorch(it) or _package_of(it) == "torch" for it in held_by(function)):
        return True
    reached = reached_by(function)
    if any(_package_of(it) in ("jax", "jaxlib", "flax") for it in reached):
        return False
    modules = [_package_of(it) for it in reached if isinstance(it, types.ModuleType)]
    return "torch" in modules or any(map(is_pytorch, reached))


def _package_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0]
    is_function = isinstance(value, types.FunctionType | types.BuiltinFunctionType)
    return ((value if is_function else type(value)).__module__ or "").partition(".")[0]


def _is_tree_of_arrays(value: Any) -> bool:
    return not jax.tree_util.all_leaves([value]) and bool(_arrays(value))


def _arrays(tree: Any) -> list[Any]:
    with contextlib.suppress(TypeError, ValueError):  # A dict whose keys do not sort.
        return traced_leaves(tree)
    return []


def _held(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth:
        for part in _parts(value)[0]:
            yield from _held(part, depth - 1)


def _replaced(value: Any, new: Mapping[int, Any], depth: int) -> Any:
    if id(value) in new or not depth:
        return new.get(id(value), value)
    parts, rebuild = _parts(value)
    changed = [_replaced(part, new, depth - 1) for part in parts]
    return value if all(a is b for a, b in zip(parts, changed, strict=True)) else rebuild(changed)


def _parts(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What a callable refers to, and a function that makes a copy of it from other parts."""
    if isinstance(value, functools.partial):
        return _partial_parts(value)
    if isinstance(value, types.MethodType) and holds_weights(value.__self__):
        return [value.__self__], lambda new: getattr(new[0], value.__name__)
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, jax.stages.Wrapped) and hasattr(value, "__wrapped__"):
        return [value.__wrapped__], lambda new: new[0]  # It is traced anyway.
    return [], lambda _: value


def _partial_parts(partial: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    def rebuild(new: list[Any]) -> Any:
        function, *rest = new
        args, values = rest[: len(partial.args)], rest[len(partial.args) :]
        keywords = dict(zip(partial.keywords, values, strict=True))
        return functools.partial(function, *args, **keywords)

    return [partial.func, *partial.args, *partial.keywords.values()], rebuild


def _function_parts(function: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    cells = function.__closure__ or ()
    filled = [at for at, cell in enumerate(cells) if not _is_empty(cell)]
    # A library's function may wrap the user's, but its globals are its own.
    used = _global_names(function.__code__) if is_users(function.__code__.co_filename) else ()
    names = [name for name in used if name in function.__globals__]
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


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    """The globals that some code reads, with those of the functions that it defines."""
    names = [it.argval for it in dis.get_instructions(code) if it.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _global_names(constant)
    return tuple(dict.fromkeys(names))


def _is_empty(cell: types.CellType) -> bool:
    return cell == types.CellType()  # An empty cell is compared without looking at any contents.
