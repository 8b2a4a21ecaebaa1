"""The user's model, in a form that can be run with any values for its leaves."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.dtypes import Array
from paramtree._core.names.boxes import BareNames
from paramtree._merge.merge_params import carry_out, fitting_plan, make_request
from paramtree._models import function
from paramtree._models.arguments import Inputs, Method, bound_method
from paramtree._models.frameworks import pure_module
from paramtree._models.pure_model import is_traced
from paramtree._running.arrays import as_numbers
from paramtree._running.calling import JaxModel
from paramtree._solve.layers import Slot
from paramtree._sources import is_tree
from paramtree._suggest.report import Suggestion
from paramtree._trees.model_tree import open_tree


class Runnable:
    """A tree of parameters, which may be abstract, with its inputs and the way to run it."""

    def __init__(
        self,
        inited: Any,
        checkpoint: Checkpoint,
        bare: BareNames,
        apply: Callable[..., Any] | None,
        method: Method,
        inputs: Inputs,
    ) -> None:
        if not is_tree(inited):
            raise UsageError("To be run, the model must be in memory. Pass its tree, not a path.")
        if not (inputs.args or inputs.kwargs):
            raise UsageError("Running the model needs inputs. Pass one small batch: inputs=(x,).")
        self._inited, self._tree, self._checkpoint = inited, open_tree(inited), checkpoint
        self._bare, self._apply, self._method, self._inputs = bare, apply, method, inputs
        if apply and method:
            self._apply = functools.partial(apply, method=method)

    def completed(self, names: Collection[str]) -> Any:
        """Returns the tree, with zeros for those of some leaves that are abstract."""
        leaves, own = self._tree.checkpoint, self._tree.values
        empty = [name for name in names if name in leaves and leaves[name].abstract]
        zeros = {name: jnp.zeros(own[name].shape, own[name].dtype) for name in empty}
        return self._tree.rebuild(zeros) if zeros else self._inited

    def loaded(self, draft: Suggestion) -> Any:
        """Returns the tree as a draft fills it."""
        completed = self.completed(draft.unmatched)
        if len(draft.unmatched) == len(draft._model):  # A merge would refuse.
            return completed
        tree = open_tree(completed)
        sides = self._checkpoint, tree.checkpoint, tree
        request = make_request(*sides, draft.rules, draft.dont_load, (), None, match_dtype=True)
        plan, alignment = fitting_plan(request)
        return tree.rebuild(carry_out(plan, alignment, request, {}, check_nan=False, shared=False))

    def at_init(self, slot: Slot) -> Array:
        """Returns what a slot holds if nothing is loaded into it."""
        leaf = self._tree.checkpoint[self._bare.inverse()[slot.name]]
        if leaf.abstract:
            return np.zeros(slot.shape, np.float32)
        array = as_numbers(leaf.read())
        return array if slot.position is None else array.take(slot.position, slot.axis)

    def model(self, tree: Any) -> tuple[JaxModel, list[str | None]]:
        """Returns the model with a tree's weights, and the leaf that each of its sources is."""
        opened, names, copies = open_tree(tree), dict[int, str](), {}
        for name, array in opened.values.items():
            if is_traced(array) and id(array) in names:  # Leaves are told apart by identity.
                array = copies[name] = array.copy()
            names[id(array)] = self._bare[name]
        tree = opened.rebuild(copies) if copies else tree
        run = self._apply or self._method
        pure = pure_module(tree, self._inputs, run)
        if pure is None and run is None and not callable(tree):
            raise UsageError(
                f"A {type(tree).__name__} cannot be called. Say how to run the model, as in "
                "apply=model.apply, or apply=lambda params, x: model.apply({'params': params}, x)."
            )

        def call(own: Any, /, *args: Any, **kwargs: Any) -> Any:
            return bound_method(own, run)(*args, **kwargs)

        pure = pure or function.pure_model(self._apply or call, tree, self._inputs)
        model = JaxModel(pure, functools.partial(run, tree) if callable(run) else tree)
        return model, [names.get(id(source.array)) for source in model.sources]
