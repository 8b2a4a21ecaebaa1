"""Holds a JAX model with its weights and inputs, to trace it or to call it for real."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from paramtree._core.errors import ParamtreeError, UsageError
from paramtree._core.leaves.dtypes import Array
from paramtree._core.runtime.imports import is_instance
from paramtree._models import closures, function
from paramtree._models.arguments import Inputs, Method, named_arrays
from paramtree._models.arrays import is_array
from paramtree._models.calls import Recorder
from paramtree._models.frameworks import pure_module
from paramtree._models.outputs import is_number, named_outputs
from paramtree._models.pure_model import PureModel, is_traced, traced_leaves
from paramtree._models.tracing import Trace, trace_model
from paramtree._running.arrays import is_float
from paramtree._trees.flatten import named_leaves


@dataclasses.dataclass(frozen=True)
class Argument:
    """An array that a model's jaxpr takes."""

    name: str
    array: Any
    kind: str
    """`parameter`, `state` or `input`."""
    result: str = ""
    """The name of the result that is its new version, if the model can change it in place."""


class JaxModel:
    """A model and its inputs. Its results are named by kind, as in `Program.results`.

    A real call also gives the Python numbers that it returns, as the kind `number`.

    Args:
        pure: The model.
        called: The function whose parameters give the inputs their names.
    """

    def __init__(self, pure: PureModel, called: Any = None) -> None:
        self._pure = dataclasses.replace(pure, run=functools.partial(_named_results, pure.run))
        self._run_unnamed, self._called = pure.run, called

    @classmethod
    def of(cls, model: Any, inputs: Inputs, method: Method = None) -> "JaxModel":
        """Takes a model that holds its weights: a bound or stateful module, or a function."""
        if is_instance(model, "flax.linen", "Module") and model.scope is None:
            name = type(model).__name__
            raise UsageError(f"This {name} has no weights. Pass model.bind(variables).")
        if is_instance(model, "haiku", "Transformed", "TransformedWithState"):
            raise UsageError(
                "This function has no weights. Pass lambda x: f.apply(params, None, x)."
            )
        pure = pure_module(model, inputs, method)
        if pure:
            return cls(pure, None if method else model)
        if not callable(model):
            raise UsageError(
                f"A {type(model).__name__} cannot be run. Pass a model with its weights: "
                "model.bind(variables), an NNX or Equinox module, or a function of the inputs."
            )
        if method is not None:
            raise UsageError(
                "A function has no methods. Pass the function to run, without method=."
            )
        joined = None
        plain = cls(function.pure_model(lambda _, *a, **k: model(*a, **k), {}, inputs), model)
        has_nnx = any(map(_is_nnx, closures.held_by(model)))
        for joins in (False, True) if has_nnx else (False,):
            with _unless_it_fails():  # It needs its weights' values, or will say later why not.
                pure = closures.pure_model(model, inputs, joins=joins)
                if pure:
                    opened = cls(pure, model)
                    joined = opened if joins else None
                    if opened.trace:
                        return opened
        if joined is None:
            return plain
        with _unless_it_fails():
            if plain.trace:
                return plain
        return joined  # Unlike the function itself, it changes only copies of the user's modules.

    @functools.cached_property
    def trace(self) -> Trace:
        """The model's jaxpr, which takes the arrays of `sources`."""
        return self.new_trace()

    def new_trace(self) -> Trace:
        with jax.default_matmul_precision("highest"):  # Accelerators round more by default.
            return trace_model(self._pure)

    @functools.cached_property
    def sources(self) -> list[Argument]:
        """The weights and inputs, with their names."""
        pure, found = self._pure, []
        for kind, trees in {"parameter": [pure.params], "state": pure.state}.items():
            names: dict[int, list[str]] = {}  # One array may be several leaves.
            for name, leaf in (item for tree in trees for item in named_leaves(tree).items()):
                names.setdefault(id(leaf), []).append(name)
            for leaf in traced_leaves(trees):
                name = (names.get(id(leaf)) or [""]).pop(0)
                found.append(Argument(name, leaf, kind, name and f"state/{name}"))
        given = list(named_arrays(pure.inputs, is_traced, self._called).items())
        results = [(f"state/{n}", x) for n, x in named_leaves(_changeable(pure.inputs)).items()]
        for at, leaf in enumerate(traced_leaves(pure.inputs)):
            name = _take_name(given, leaf, str(at))
            found.append(Argument(name, leaf, "input", _take_name(results, leaf, "")))
        return found

    def call(self, *, donates: bool = False) -> dict[str, Array]:
        """Calls the model itself, as its user would, and returns its results.

        One that donates its arguments runs inside `jit`, where it cannot delete them.
        """
        arrays = [source.array for source in self.sources]
        if any(isinstance(array, jax.ShapeDtypeStruct) for array in arrays):
            raise UsageError("The model is run, so its weights and inputs need values.")
        with jax.default_matmul_precision("highest"):
            return _with_numbers((jax.jit(self._run) if donates else self._run)(arrays))

    def _run(self, arrays: Sequence[Any]) -> dict[str, Any]:
        pure, given = self._pure, iter(arrays)
        trees = pure.params, pure.state, pure.inputs
        params, state, inputs = jax.tree.map(lambda x: next(given) if is_traced(x) else x, trees)
        # NumPy arrays would make the model's operators NumPy's, which promote and index otherwise.
        params, state, inputs = jax.tree.map(_as_jax, (params, state, inputs))
        return dict(pure.run(None, params, state, inputs)[0])

    def call_untraceable(self) -> dict[str, Array]:
        """Calls a model that JAX cannot trace, on the very inputs that it was given.

        A float among its outputs counts, since it may have been made from an array.
        """
        pure = self._pure
        params, state = jax.tree.map(lambda leaf: leaf, (pure.params, pure.state))  # Copies.
        trees = params, state, pure.inputs
        results, _ = _named_results(self._run_unnamed, None, *trees, with_floats=True)
        old = {it.result: it.array for it in self.sources}
        return _with_numbers({name: x for name, x in results.items() if x is not old.get(name)})

    def backward(self, cotangents: Mapping[str, Array]) -> "JaxModel":
        """Returns the model that also pulls cotangents of results back to weights and inputs."""
        return _Backward(self, cotangents)


class _Backward(JaxModel):
    """Differentiates a jaxpr, so that the arrays which a function only closes over count too."""

    def __init__(self, forward: JaxModel, cotangents: Mapping[str, Array]) -> None:
        self._forward, self._cotangents = forward, cotangents
        closed = forward.trace.closed
        constants = [Argument("", const, "parameter") for const in closed.consts]
        given = [Argument(f"cotangent/{name}", x, "cotangent") for name, x in cotangents.items()]
        self.sources = [*constants, *forward.sources, *given]

    def new_trace(self) -> Trace:
        results: dict[str, Any] = {}

        def flat(*arrays: Any) -> list[Any]:
            results.update(self._run(arrays))
            return list(results.values())

        with jax.default_matmul_precision("highest"):
            closed = jax.make_jaxpr(flat)(*(source.array for source in self.sources))
        return dataclasses.replace(self._forward.trace, closed=closed, output_names=list(results))

    def _run(self, arrays: Sequence[Any]) -> dict[str, Any]:
        trace, count = self._forward.trace, len(self._forward.trace.closed.consts)
        given = list(map(_as_jax, arrays[: len(arrays) - len(self._cotangents)]))
        varied = {
            at: given[at]
            for at, source in enumerate(self.sources)
            if source.kind in ("parameter", "input") and is_float(source.array.dtype)
        }

        def forward(varied: Mapping[int, Any]) -> tuple[list[Any], dict[str, Any]]:
            merged = [varied.get(at, array) for at, array in enumerate(given)]
            closed = trace.closed.replace(consts=merged[:count])
            made = jax.extend.core.jaxpr_as_fun(closed)(*merged[count:])
            results = dict(zip(trace.output_names, made, strict=True))
            return [results[name] for name in self._cotangents], results

        pulled, pull_back, results = jax.vjp(forward, varied, has_aux=True)
        pairs = zip(arrays[len(given) :], pulled, strict=True)
        (gradients,) = pull_back([jnp.asarray(x, result.dtype) for x, result in pairs])
        named = {f"gradient/{gradient_name(self.sources, at)}": x for at, x in gradients.items()}
        return {name: results[name] for name in trace.output_names} | named


def gradient_name(sources: Sequence[Argument], at: int) -> str:
    """The name of a source's gradient. An input's is told from a weight's."""
    source = sources[at]
    if source.kind == "input":
        return f"input/{source.name}"
    return source.name or f"array {list(np.shape(source.array))} #{at}"


def _named_results(
    run: Callable[..., Any],
    recorder: Recorder | None,
    params: Any,
    state: Any,
    inputs: Inputs,
    *,
    with_floats: bool = False,
) -> tuple[dict[str, Any], list[Any]]:
    def is_output(leaf: Any) -> bool:
        if with_floats and isinstance(leaf, float):
            return True
        is_box = is_instance(leaf, "flax.nnx", "Variable")  # It passes for the array in it.
        return is_array(leaf) and hasattr(leaf, "astype") and not is_box

    result, trees = run(recorder, params, state, inputs)
    on_host = float, np.ndarray, np.generic
    results = {}
    for name, leaf in named_outputs(result, lambda it: is_output(it) or is_number(it)).items():
        if is_output(leaf):
            results[f"output/{name}"] = jnp.asarray(leaf) if isinstance(leaf, on_host) else leaf
        else:
            results[f"number/{name}"] = np.array(leaf)
    for tree in (*trees, _changeable(inputs)):
        leaves = named_leaves(tree).items()
        results |= {f"state/{name}": leaf for name, leaf in leaves if is_traced(leaf)}
    return results, []


@contextlib.contextmanager
def _unless_it_fails() -> Iterator[None]:
    """Suppresses what a model raises, and lets paramtree's own errors through."""
    try:
        yield
    except ParamtreeError:
        raise
    except Exception:
        pass


def _take_name(named: list[tuple[str, Any]], leaf: Any, default: str) -> str:
    """Takes a leaf's first name out of a list."""
    position = next((at for at, (_, other) in enumerate(named) if other is leaf), None)
    return default if position is None else named.pop(position)[0]


def _changeable(inputs: Inputs) -> list[Any]:
    """The NNX objects among the inputs, which a model may change in place."""
    return [x for x in (*inputs.args, *inputs.kwargs.values()) if _is_nnx(x)]


def _is_nnx(value: Any) -> bool:
    return is_instance(value, "flax.nnx", "Module", "Optimizer")


def _as_jax(leaf: Any) -> Any:
    """Makes a NumPy array JAX's. On a CPU, `device_put` can do so without a copy."""
    return jax.device_put(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _with_numbers(results: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out random keys and empty arrays. The others are read only when they are compared."""
    return {name: x for name, x in results.items() if isinstance(x.dtype, np.dtype) and x.size}
