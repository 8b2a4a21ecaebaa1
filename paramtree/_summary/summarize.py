"""`summarize`: traces a model, then adds up its parameters and its work for each module."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from paramtree._core.errors import UsageError
from paramtree._models import function
from paramtree._models.arguments import Inputs, Method
from paramtree._models.arrays import is_array
from paramtree._models.frameworks import holds_weights, is_pytorch, pure_module
from paramtree._models.pure_model import PureModel
from paramtree._summary.jax.passes import count_passes
from paramtree._summary.pricing import Pricing
from paramtree._summary.report import Summary
from paramtree._summary.sizes import ByName, Size, count_elements
from paramtree._summary.totals import add_up
from paramtree._summary.work import ModelWork
from paramtree._trees.flatten import named_leaves

_ONE_ARGUMENT = (
    "The function's one argument is taken as its parameters. "
    "Weights that it closes over are not counted, and get no gradient."
)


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
) -> Summary:
    """Counts the parameters, MACs and FLOPs of a model and of each of its modules.

    The model is traced abstractly: nothing is compiled, no weights are made, and it is not changed.

    Args:
        model: A Linen, NNX, Equinox or PyTorch module, a transformed Haiku function, or a function
            whose first argument is its parameters.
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
    if method is None and holds_weights(owner := getattr(model, "__self__", None)):
        model, method = owner, model
    if not holds_weights(model) and holds_weights(getattr(model, "__wrapped__", None)):
        raise UsageError(
            "This function hides a module and its parameters. Pass the module, and transform it "
            "in a method: method=lambda model, x: jax.vmap(model)(x)."
        )
    pricing = Pricing(op_rules, module_rules, trip_counts)
    given, masks = Inputs(inputs, dict(kwargs or {})), {} if mask is None else named_leaves(mask)
    try:
        if is_pytorch(model):
            from paramtree._summary.pytorch import forward, weights

            work = forward.count_forward(model, given, method, pricing)
            sizes = weights.count_weights(model, masks)
        else:
            work, sizes = _count_jax(model, given, method, pricing, masks, backward)
    except Exception as error:
        if inputs and not any(map(is_array, jax.tree.leaves(given))):
            error.add_note(
                "No input is an array. Give a shape as jax.ShapeDtypeStruct(shape, dtype)."
            )
        raise
    work.notes += pricing.check_used()
    return add_up(work, sizes, depth)


def _count_jax(
    model: Any, inputs: Inputs, method: Method, pricing: Pricing, mask: ByName, backward: bool
) -> tuple[ModelWork, list[Size]]:
    pure, notes = pure_module(model, inputs, method), []
    if pure is None:
        pure = _pure_function(model, inputs, method)
        if not (pure.types or pure.inputs.args or pure.inputs.kwargs):
            notes = [_ONE_ARGUMENT]
    params = named_leaves(pure.params)
    mask = {name if name in params else name.removeprefix("params/"): m for name, m in mask.items()}
    sizes = count_elements(params, [named_leaves(tree) for tree in pure.state], [mask])
    return count_passes(pure, pricing, notes, backward=backward), sizes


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
