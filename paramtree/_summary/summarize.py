"""`summarize`: traces a model, then adds up its parameters and its work for each module."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from paramtree._core.errors import UsageError
from paramtree._core.names.names import quoted
from paramtree._core.names.patterns import Patterns
from paramtree._core.units import plural
from paramtree._models import function
from paramtree._models.arguments import Inputs, Method
from paramtree._models.arrays import is_array
from paramtree._models.frameworks import holds_weights, is_pytorch, pure_module
from paramtree._models.pure_model import PureModel, is_traced
from paramtree._summary.jax.passes import count_passes
from paramtree._summary.pricing import Pricing
from paramtree._summary.report import Summary
from paramtree._summary.totals import add_up
from paramtree._summary.weights import (
    ByName,
    Size,
    Weights,
    count_elements,
    find_frozen,
    sort_train_state,
)
from paramtree._summary.work import ModelWork
from paramtree._trees.flatten import named_leaves
from paramtree._trees.model_tree import Variables

_ONE_ARGUMENT = (
    "The function's one argument is taken as its parameters. "
    "Weights that it closes over are not counted, and get no gradient."
)
_FROZEN_UNUSED = "frozen changes nothing here, as no backward pass is counted."


def summarize(
    model: Any,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = True,
    op_rules: Mapping[Any, Callable[..., Any]] | None = None,
    module_rules: Mapping[Any, Callable[..., Any] | None] | None = None,
    method: str | Callable[..., Any] | None = None,
    depth: int | None = None,
    mask: Any = None,
    trip_counts: int | Mapping[str, int] | None = None,
    frozen: Patterns = (),
) -> Summary:
    """Counts the parameters, MACs and FLOPs of a model and of each of its modules.

    The model is traced abstractly: nothing is compiled, no weights are made, and it is not changed.

    Args:
        model: A Linen, NNX, Equinox or PyTorch module, a transformed Haiku function, or a function
            whose first argument is its parameters. It may be a whole training step, with a train
            state as that argument.
        *inputs: The model's positional arguments. Arrays may be abstract; the rest is static.
        kwargs: Its keyword arguments, such as `{"train": True}`.
        backward: Whether to count the backward pass too. It is never counted for PyTorch.
        op_rules: Your own prices for operations: a dict from a primitive or its name to
            `price(inputs, outputs, params)`. That returns a number of FLOPs, a dict with `macs` or
            `flops` or both, or None to count as usual.
        module_rules: Your own prices for whole modules: a dict from a class, its name or a regex
            of paths to `price(module, *args, **kwargs)`. That replaces all that happens in one
            call, and may also give `backward_macs` and `backward_flops`. A module's own `flops`
            method is used in the same way, unless the dict has None for the module.
        method: What to run instead of `__call__`: a name, or a function of the module and inputs.
        depth: How many levels of modules to draw. The data always has them all.
        mask: A tree with some or all of the parameters' names. Zeros mark pruned parameters.
        trip_counts: How often `while` loops run: one number, or a dict from a regex of module
            paths to a number.
        frozen: The parameters that get no gradient, such as `"backbone"`: patterns of their names
            or their modules' paths, or NNX filters. The backward pass leaves out what they need.

    Returns:
        A report that prints as a table. `summary[path]` has the figures of one module.

    Examples:
        >>> import flax.linen as nn, jax, paramtree as pt
        >>> model = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])
        >>> summary = pt.summarize(model, jax.ShapeDtypeStruct((8, 64), "float32"))
        >>> summary.total.params, summary.total.macs, summary["layers_2"].backward_macs
        (2410, 18944, 5120)
    """
    if depth is not None and not (isinstance(depth, int) and depth >= 0):
        raise UsageError(f"depth is a number of levels, 0 or more, not {depth!r}.")
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"kwargs is a dict of the model's keyword arguments, not {kwargs!r}.")
    owner = getattr(model, "__self__", None)
    if method is None and holds_weights(owner):
        model, method = owner, model
    if not holds_weights(model) and holds_weights(getattr(model, "__wrapped__", None)):
        raise UsageError(
            "This function hides a module and its parameters. Pass the module, and transform it "
            "in a method: method=lambda model, x: jax.vmap(model)(x)."
        )
    pricing = Pricing(op_rules, module_rules, trip_counts)
    given = Inputs(inputs, dict(kwargs or {}))
    masks = {} if mask is None else named_leaves(mask)
    try:
        if is_pytorch(model):
            from paramtree._summary.pytorch import counting

            work = counting.count_forward(model, given, method, pricing)
            if frozen:
                work.notes.append(_FROZEN_UNUSED)
            sizes = counting.count_weights(model, masks)
        else:
            work, sizes = _count_jax(model, given, method, pricing, masks, frozen, backward)
    except Exception as error:
        if inputs and not any(map(is_array, jax.tree.leaves(given))):
            error.add_note(
                "No input is an array. Give a shape as jax.ShapeDtypeStruct(shape, dtype)."
            )
        raise
    work.notes += pricing.check_used()
    return add_up(work, sizes, depth)


def _count_jax(
    model: Any,
    inputs: Inputs,
    method: Method,
    pricing: Pricing,
    mask: ByName,
    frozen: Patterns,
    backward: bool,
) -> tuple[ModelWork, list[Size]]:
    # Equinox's transforms, such as filter_jit, make a module even of a plain function.
    is_function = method is None and inspect.isfunction(getattr(model, "__wrapped__", None))
    module = None if is_function else pure_module(model, inputs, method)
    pure = module or _pure_function(model, inputs, method)
    takes_tree = not (module or pure.types)
    arrays = named_leaves(pure.params)
    traced = [name for name, leaf in arrays.items() if is_traced(leaf)]
    weights = sort_train_state(arrays) if takes_tree else Weights({n: n for n in arrays}, [])
    fixed = find_frozen(weights.params, frozen, Variables(pure.params)) if frozen else set()
    trained = [at for at, name in enumerate(traced) if name in weights.params and name not in fixed]
    may_step = not module or method is not None
    work, idle = count_passes(pure, pricing, trained, backward=backward, may_step=may_step)
    if takes_tree and idle:
        by_name, weights = weights, sort_train_state(arrays, {traced[at] for at in idle})
        if moved := [name for name in by_name.params if name not in weights.params]:
            work.notes.append(f"Counted as state, since only the update reads it: {quoted(moved)}.")
    params = {name: arrays[given] for given, name in weights.params.items()}
    mask = {
        weights.params.get(name) or (name if name in params else name.removeprefix("params/")): m
        for name, m in mask.items()
    }
    sizes = count_elements(params, [*weights.state, *map(named_leaves, pure.state)], [mask])
    if takes_tree and not (pure.inputs.args or pure.inputs.kwargs):
        if work.closes_over_matrices and is_array(pure.params):
            raise UsageError(
                "The function closes over weights, so its one argument would be counted in their "
                "place. Give them first: summarize(model.apply, variables, x), or pass the module."
            )
        work.notes.append(_ONE_ARGUMENT)
    if fixed:
        work.notes.append(_frozen_note(work, sizes, {weights.params.get(name) for name in fixed}))
    return work, sizes


def _frozen_note(work: ModelWork, sizes: Sequence[Size], frozen: Collection[str | None]) -> str:
    if work.is_step:
        raise UsageError(
            "A training step takes its own gradient, so frozen cannot change it. Remove frozen, "
            "or pass the loss in place of the step."
        )
    if not work.has_backward:
        return _FROZEN_UNUSED
    count = sum(size.params for size in sizes if size.name in frozen)
    total = sum(size.params for size in sizes)
    return f"{count:,} of {plural(total, 'parameter')} are frozen, and get no gradient."


def _pure_function(model: Any, inputs: Inputs, method: Method) -> PureModel:
    """Takes `model` as a function whose first argument is its parameters, or a whole module."""
    if not callable(model):
        raise UsageError(
            f"summarize cannot run a {type(model).__name__}. Pass a Linen, NNX, Equinox or PyTorch "
            "module, a transformed Haiku function, or a function of parameters and then inputs. "
            "For parameters alone, use overview."
        )
    if method is not None:
        raise UsageError("A function has no methods. Pass the function to run, without method=.")
    if not inputs.args:
        raise UsageError("A function takes its parameters first: summarize(f, params, *inputs).")
    first, inputs = inputs.args[0], Inputs(inputs.args[1:], inputs.kwargs)
    module = pure_module(first, inputs, model) if holds_weights(first) else None
    return module or function.pure_model(model, first, inputs)
