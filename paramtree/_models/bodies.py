"""The code inside the primitives that hold some, and how many times it runs.

Everything here reads the parameters of equations, which are JAX's own and change between its
versions. What is not recognised gives None, and is then reported as not counted.
"""

import math
from typing import Any, NamedTuple

import jax

_RUN_ONCE = """
    call checkpoint closed_call composite core_call custom_jvp_call custom_partitioning
    custom_vjp_call custom_vmap_call eval_jaxpr jit linear_call remat2 remat_opt run_scoped
    run_state xla_metadata_call
"""
_CALLS = frozenset(_RUN_ONCE.split())
_BODY_KEYS = ("jaxpr", "call_jaxpr", "call", "callee", "fwd_jaxpr")


class Body(NamedTuple):
    jaxpr: Any
    steps: int = 1
    """Runs one after another, each of which is a call of the modules inside."""
    copies: int = 1
    """Runs side by side, on devices or in the cells of a grid."""


def body_of(eqn: Any) -> Body | None:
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


def _expanded(primitive: Any, avals: list[Any]) -> Body | None:
    if hasattr(primitive, "jaxpr"):
        return Body(primitive.jaxpr)
    try:
        return Body(jax.make_jaxpr(primitive.expand)(*jax.tree.unflatten(primitive.in_tree, avals)))
    except Exception:  # Any subclass, the user's too, may be behind this primitive.
        return None
