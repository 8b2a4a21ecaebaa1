"""Tells the numbers that the code sets from those that training changes.

Where a state carries its optimizer, as a `TrainState` and an `nnx.Optimizer` do, a trace of one
update shows it: a hyperparameter comes out as it went in. Anywhere else there is only its name.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.runtime.imports import is_instance
from paramtree._resume.anatomy import Anatomy, key_of
from paramtree._trees.flatten import is_box, named_leaves
from paramtree._trees.tree_functions import tree_get

_DECLARED = re.compile(r"(.*/)?(hyperparams/.*|hparams/.*|ns_coeffs)")
_USUAL_KEY = re.compile(r"lr|(learning|dropout)_rate|(\w+_)?decay|momentum|b(eta)?[12]|eps")
_OPT_STATE = "opt_state/"


def find_hyperparameters(state: Any, anatomy: Anatomy) -> set[str]:
    """Finds a state's hyperparameters, by their whole names."""
    leaves = {name: anatomy.leaves[name] for name in anatomy.rest}
    found = {name for name, leaf in leaves.items() if is_named_as_one(name, leaf)}
    numbers = {
        name
        for name, leaf in leaves.items()
        if _OPT_STATE in name and not _DECLARED.fullmatch(name)
        if not leaf.shape and dtypes.kind(leaf.dtype_name) == "float"
    }
    for start in {name.partition(_OPT_STATE)[0] for name in numbers}:
        for name, is_untouched in _trace_update(state, start, anatomy).items():
            if name in numbers and is_untouched:
                found.add(name)
            elif name in numbers:
                found.discard(name)
    return found


def is_named_as_one(name: str, leaf: Leaf) -> bool:
    """Says whether a leaf's name makes it a hyperparameter. An array called `b1` is a bias."""
    is_usual = not leaf.shape and _USUAL_KEY.fullmatch(key_of(name))
    return bool(is_usual or _DECLARED.fullmatch(name))


def _trace_update(state: Any, start: str, anatomy: Anatomy) -> dict[str, bool]:
    """Says for each leaf of the optimizer at `start` whether an update leaves it as it is."""
    try:
        holder = tree_get(state, start.removesuffix("/"))
        if is_instance(holder, "flax.nnx", "Optimizer"):
            model = tree_get(state, (anatomy.root or "").removesuffix("/"))
            trees = holder.opt_state, sys.modules["flax.nnx"].state(model, holder.wrt)
            trees = jax.tree.map(lambda x: jax.tree.leaves(x)[0], trees, is_leaf=is_box)
        else:
            trees = holder.opt_state, holder.params
        traced = jax.make_jaxpr(lambda old, params: holder.tx.update(params, old, params)[1])(
            *trees
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}  # There is no optimizer, or its update takes more than gradients.
    names = [start + _OPT_STATE + name for name in named_leaves(trees[0])]
    outputs = _origins(traced.jaxpr, names)
    return {name: name == origin for name, origin in zip(names, outputs, strict=False)}


def _origins(jaxpr: Any, inputs: Sequence[str | None]) -> list[str | None]:
    """Gives each output of a program the name of the input that it always equals, or None."""
    known = dict(zip(jaxpr.invars, inputs, strict=False))

    def look_up(atoms: Sequence[Any]) -> list[str | None]:
        return [None if isinstance(atom, Literal) else known.get(atom) for atom in atoms]

    for equation in jaxpr.eqns:
        given = look_up(equation.invars)
        match equation.primitive.name:
            case "convert_element_type" | "copy":
                choices = [given]
            case "select_n":
                choices = [[name] for name in given[1:]]
            case "cond":
                choices = [_origins(x.jaxpr, given[1:]) for x in equation.params["branches"]]
            case "jit" | "pjit":
                choices = [_origins(equation.params["jaxpr"].jaxpr, given)]
            case _:
                continue
        for output, *names in zip(equation.outvars, *choices, strict=True):
            known[output] = names[0] if len(set(names)) == 1 else None
    return look_up(jaxpr.outvars)
