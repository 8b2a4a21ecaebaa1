"""Traces the backward pass alone, and finds the arrays that the forward pass keeps for it."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var, jaxpr_as_fun

_VIEWS = {"copy", "name", "reshape", "sharding_constraint", "squeeze", "transpose"}


class Backward(NamedTuple):
    """The jaxpr of a backward pass, and the activations that it needs."""

    closed: Any
    """The pullback. Its first inputs are the saved arrays."""
    activations: Mapping[Var, Sequence[int]]
    """Each saved array that is not a weight, with the inputs of the pullback that hold it."""


def differentiate(forward: Any, *, trained: Collection[int], weights: int) -> Backward:
    """Traces the gradient of a closed jaxpr's outputs with respect to the inputs at `trained`.

    The first `weights` of its inputs are parameters or state.
    """
    varied = [at for at in trained if _is_float(forward.in_avals[at])]

    def linearize(*arrays: Any) -> Any:
        def run(*chosen: Any) -> list[Any]:
            given = dict(zip(varied, chosen, strict=True))
            # JAX 0.6 marks a transpose only around a scope. The name must be none of the model's.
            with jax.named_scope("paramtree_forward"):
                outputs = jaxpr_as_fun(forward)(*(given.get(at, x) for at, x in enumerate(arrays)))
            return [output for output in outputs if _is_float(jax.typeof(output))]

        outputs, pullback = jax.vjp(run, *(arrays[at] for at in varied))
        return pullback, outputs

    first, shapes = jax.make_jaxpr(linearize, return_shape=True)(*forward.in_avals)
    pullback, outputs = jax.tree.unflatten(jax.tree.structure(shapes), first.out_avals)
    second = jax.make_jaxpr(lambda pullback, cotangents: pullback(cotangents))(pullback, outputs)
    return Backward(second, _activations(first.jaxpr, len(first.out_avals) - len(outputs), weights))


def saved_bytes(backward: Backward, readers: Mapping[int, Collection[str]]) -> Counter[str]:
    """The bytes of activations by module. Each counts in the innermost one around its readers."""
    saved: Counter[str] = Counter()
    for var, inputs in backward.activations.items():
        if paths := [path.split("/") for at in inputs for path in readers.get(at, ())]:
            aval: Any = var.aval
            owner = "/".join(os.path.commonprefix(paths))  # noqa: RUF071 (of lists of keys)
            saved[owner] += math.prod(aval.shape) * aval.dtype.itemsize
    return saved


def _activations(jaxpr: Any, saved: int, weights: int) -> dict[Var, list[int]]:
    """Groups the first `saved` outputs by the array that they are views of, without weights."""
    base: dict[Var, Var] = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _VIEWS and isinstance(eqn.invars[0], Var):
            base[eqn.outvars[0]] = base.get(eqn.invars[0], eqn.invars[0])
    held_anyway = {*jaxpr.constvars, *jaxpr.invars[:weights]}
    found = defaultdict(list)
    for at, var in enumerate(jaxpr.outvars[:saved]):
        if isinstance(var, Var) and base.get(var, var) not in held_anyway:
            found[base.get(var, var)].append(at)
    return found


def _is_float(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.inexact)
