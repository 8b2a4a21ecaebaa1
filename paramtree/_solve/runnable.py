"""The user's model, in a form that can be run with any values for its leaves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from paramtree._core.errors import UsageError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._models import function
from paramtree._models.arguments import Inputs
from paramtree._numerics.casts import widest_float
from paramtree._rules.alignment import align
from paramtree._rules.basic.rules import Rule
from paramtree._trees.model_tree import OpenTree
from paramtree._verify.program import Program
from paramtree._verify.unrolling import program_of, unroll


class RunnableModel:
    """A tree of parameters, which may be abstract, with its inputs and the way to run it."""

    def __init__(
        self, tree: OpenTree | None, apply: Callable[..., Any] | None, inputs: Any
    ) -> None:
        if tree is None:
            raise UsageError("To be run, the model must be in memory. Pass its tree, not a path.")
        self._tree, self._apply, self.leaves = tree, apply, tree.checkpoint
        self.inputs = Inputs(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})
        if not self.inputs.args:
            raise UsageError("Running the model needs inputs. Pass one small batch: inputs=(x,).")
        self.weights = {
            name: leaf
            for name, leaf in self.leaves.items()
            if dtypes.kind(leaf.dtype_name) == "float" and hasattr(tree.values[name], "shape")
        }
        """The float arrays, without Python numbers such as a dropout rate."""

    def loaded(self, source: Checkpoint, rules: Sequence[Rule]) -> dict[str, Leaf]:
        """Returns the leaves that some rules fill, as `match_dtype=True` would compute them."""
        precision = widest_float({leaf.dtype_name for leaf in self.weights.values()})
        alignment = align(source, self.leaves, rules, precision=precision)
        made = alignment.with_ties(self._tree.ties()).made.items()
        return {
            n: leaf for n, leaf in made if n in self.leaves and leaf.shape == self.leaves[n].shape
        }

    def abstract_program(self) -> Program:
        """Unrolls the model with a node for each weight, which has the weight's name."""

        def run(weights: Mapping[str, Any], *args: Any) -> Any:
            tree = self._rebuilt(weights)
            if self._apply is not None:
                return self._apply(tree, *args)
            if callable(tree):
                return tree(*args)
            raise UsageError(
                f"A {type(tree).__name__} cannot be called. Say how to run the model, as in "
                "apply=model.apply, or apply=lambda params, x: model.apply({'params': params}, x)."
            )

        weights = {n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in self.weights.items()}
        return unroll(function.pure_model(run, weights, self.inputs))

    def program(self, loaded: Mapping[str, Leaf]) -> Program:
        """Unrolls the model with these leaves, and its own values for the others."""
        own, apply = self._tree.values, self._apply
        values = {
            name: jnp.asarray(leaf.read(), jax.dtypes.canonicalize_dtype(own[name].dtype))
            for name, leaf in loaded.items()
            if hasattr(own[name], "shape") and not self.leaves[name].key_impl
        }
        tree = self._rebuilt(values)
        return program_of(tree if apply is None else lambda *args: apply(tree, *args), self.inputs)

    def _rebuilt(self, values: Mapping[str, Any]) -> Any:
        """Copies the tree with these values, and with zeros for what is then still abstract."""
        own = self._tree.values
        idle = [name for name, leaf in self.leaves.items() if leaf.abstract and name not in values]
        return self._tree.rebuild(
            {**{n: jnp.zeros(own[n].shape, own[n].dtype) for n in idle}, **values}
        )
