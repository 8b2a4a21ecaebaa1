"""Finds the code inside primitives such as `jit` and `scan`, and how many times it runs.

This reads the parameters of equations, which are private to JAX and change between its versions.
A primitive that is not recognised is taken to hold no code.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

_RUN_ONCE = """
    call checkpoint closed_call composite core_call custom_jvp_call custom_partitioning
    custom_vjp_call custom_vmap_call eval_jaxpr jit linear_call pjit remat2 remat_opt
    run_scoped run_state xla_metadata_call
"""
_CALLS = frozenset(_RUN_ONCE.split())
_BODY_KEYS = ("jaxpr", "call_jaxpr", "call", "callee", "fwd_jaxpr")


class Body(NamedTuple):
    """A jaxpr, closed or not, and how many times the equation that holds it runs it."""

    jaxpr: Any
    steps: int = 1
    """Runs one after another, each of which is a call of the modules inside."""
    copies: int = 1
    """Runs side by side, on devices or in the cells of a grid."""


def body_of(eqn: Any) -> Body | None:
    """The code that an equation runs a known number of times. None for `while` and `cond`."""
    name, params = eqn.primitive.name, eqn.params
    if name in _CALLS:
        return next((Body(params[key]) for key in _BODY_KEYS if key in params), None)
    if name == "scan":
        return Body(params["jaxpr"], steps=params["length"])
    if name == "shard_map":
        axes = params.get("newly_manual_axes", params.get("manual_axes"))
        return Body(params["jaxpr"], copies=math.prod(params["mesh"].shape[axis] for axis in axes))
    if name == "pallas_call":
        grid = params["grid_mapping"].grid
        static = all(isinstance(length, int) for length in grid)
        return Body(params["jaxpr"], copies=math.prod(grid)) if static else None
    if name == "custom_linear_solve":
        return Body(params["jaxprs"].solve)
    if name == "call_hi_primitive":
        return _expanded(params["_prim"], [var.aval for var in eqn.invars])
    return None


def inner_jaxprs(eqn: Any) -> Sequence[Any]:
    """All the jaxprs that an equation holds, also those of `while` and `cond`."""
    if eqn.primitive.name == "while":
        return eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    body = body_of(eqn)
    return [body.jaxpr] if body else eqn.params.get("branches", ())


def _expanded(primitive: Any, avals: list[Any]) -> Body | None:
    if hasattr(primitive, "jaxpr"):
        return Body(primitive.jaxpr)
    try:
        return Body(jax.make_jaxpr(primitive.expand)(*jax.tree.unflatten(primitive.in_tree, avals)))
    except Exception:  # Any subclass, the user's too, may be behind this primitive.
        return None
