"""A model of any JAX framework as a pure function of arrays, which JAX can trace."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from paramtree._models.arguments import Inputs
from paramtree._models.arrays import is_array
from paramtree._models.calls import Recorder
from paramtree._models.outputs import named_outputs


@dataclasses.dataclass(frozen=True)
class PureModel:
    """A model separated into its arrays, its inputs, and a function of both."""

    name: str
    params: Any
    state: Sequence[Any]
    """Trees of the other arrays. In each, as in `params`, names start at the root module."""
    inputs: Inputs
    run: Callable[[Recorder | None, Any, Any, Inputs], tuple[Any, Sequence[Any]]]
    """Runs the model on its params, state and inputs, telling the recorder of each module call.

    It returns the result, and trees of the arrays that the model may have changed.
    """
    types: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Each module's class name, by path. Only NNX and Equinox know them without running."""


def is_traced(leaf: Any) -> bool:
    """Whether `leaf` becomes an input of the jaxpr. Flags, numbers and strings stay static."""
    return is_array(leaf) and not isinstance(leaf, np.generic)


def traced_leaves(*trees: Any) -> list[Any]:
    """The arrays in `trees`, in the order in which the jaxpr of `trace_function` takes them."""
    return list(filter(is_traced, jax.tree.leaves(trees)))


class Traced(NamedTuple):
    closed: Any
    result: Any
    """What the function returned, with abstract arrays."""
    output_names: Sequence[str]


def trace_function(function: Callable[..., Any], *trees: Any) -> Traced:
    """Traces `function(*trees)` to a closed jaxpr."""
    leaves, structure = jax.tree.flatten(trees)
    results = []

    def flat(*arrays: Any) -> list[Any]:
        tracers = iter(arrays)
        filled = [next(tracers) if is_traced(leaf) else leaf for leaf in leaves]
        result = function(*jax.tree.unflatten(structure, filled))
        outputs = named_outputs(result, lambda leaf: isinstance(leaf, jax.Array))
        results.append((jax.tree.map(_abstract, result), list(outputs)))
        return list(outputs.values())

    return Traced(jax.make_jaxpr(flat)(*traced_leaves(leaves)), *results[0])


def _abstract(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    aval = jax.typeof(leaf)
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
