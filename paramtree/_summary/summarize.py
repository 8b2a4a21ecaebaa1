"""`summarize`: traces a model, then adds up its parameters and its work for each module."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from paramtree._core.errors import UsageError
from paramtree._core.imports import is_instance
from paramtree._models import frameworks
from paramtree._models.pure_model import Inputs, Method
from paramtree._summary.jax import passes as trace
from paramtree._summary.pricing import Pricing, Rule
from paramtree._summary.report import Summary
from paramtree._summary.sizes import Named, Size, measure
from paramtree._summary.totals import tally
from paramtree._summary.work import Ledger, is_array
from paramtree._trees.flatten import named_leaves


def summarize(
    model: Any,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = True,
    op_rules: Mapping[Any, Rule] | None = None,
    module_rules: Mapping[Any, Rule | None] | None = None,
    method: str | Callable[..., Any] | None = None,
    depth: int | None = None,
    mask: Any = None,
    trip_counts: int | Mapping[str, int] | None = None,
) -> Summary:
    """The parameters, shapes, MACs and FLOPs of a model and of each of its modules.

    The model is traced abstractly: nothing is compiled, no weights are made, and it is not changed.

    >>> import flax.linen as nn
    >>> model = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])
    >>> summary = summarize(model, jax.ShapeDtypeStruct((8, 64), "float32"))
    >>> summary.total.params, summary.total.macs, summary["layers_2"].backward_macs
    (2410, 18944, 5120)

    Args:
        model: A Linen, NNX, Equinox or PyTorch module, a transformed Haiku function, or a function
            whose first argument is its parameters.
        inputs: The model's positional arguments. Arrays may be abstract; the rest is static.
        kwargs: Its keyword arguments, such as `{"train": True}`.
        backward: Whether to count the backward pass too. That of a PyTorch module never is.
        op_rules: From a primitive or its name to `rule(inputs, outputs, params)`. A rule returns
            FLOPs, a dict with `macs` or `flops` or both, or None to count as usual.
        module_rules: From a class, its name or a pattern of paths to `rule(module, *args,
            **kwargs)`, which prices one call in place of all that happens in it. It may also give
            `backward_macs` and `backward_flops`. A module's own `flops` method is such a rule.
        method: What to run instead of `__call__`: a name, or a function of the module and inputs.
        depth: How many levels of modules to draw. The data always has them all.
        mask: A tree with some or all of the parameters' names. Zeros mark pruned parameters.
        trip_counts: How often `while` loops run: one number, or one for each pattern of paths.
    """
    if depth is not None and not (isinstance(depth, int) and depth >= 0):
        raise UsageError(f"depth is a number of levels, 0 or more, not {depth!r}.")
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"kwargs is a dict of the model's keyword arguments, not {kwargs!r}.")
    if method is None and _is_module(owner := getattr(model, "__self__", None)):
        model, method = owner, model
    if not _is_module(model) and _is_module(getattr(model, "__wrapped__", None)):
        raise UsageError(
            "This function hides a module and its parameters. Pass the module, and transform it "
            "in a method: method=lambda model, x: jax.vmap(model)(x)."
        )
    pricing = Pricing.checked(op_rules, module_rules, trip_counts)
    given, masks = Inputs(inputs, dict(kwargs or {})), {} if mask is None else named_leaves(mask)
    try:
        if is_instance(model, "torch.nn", "Module"):
            ledger, sizes = _count_torch(model, given, method, pricing, masks)
        else:
            ledger, sizes = _count_jax(model, given, method, pricing, masks, backward)
    except Exception as error:
        if inputs and not any(map(is_array, jax.tree.leaves(given))):
            error.add_note(
                "No input is an array. Give a shape as jax.ShapeDtypeStruct(shape, dtype)."
            )
        raise
    ledger.notes += pricing.close()
    return tally(ledger, sizes, depth)


def _is_module(value: Any) -> bool:
    """Whether `value` holds its own weights, so that a method of it needs no parameters."""
    return any(is_instance(value, name, "Module") for name in ("flax.nnx", "equinox", "torch.nn"))


def _count_jax(
    model: Any, inputs: Inputs, method: Method, pricing: Pricing, mask: Named, backward: bool
) -> tuple[Ledger, list[Size]]:
    program = frameworks.to_program(model, inputs, method)
    params = named_leaves(program.params)
    mask = {name if name in params else name.removeprefix("params/"): m for name, m in mask.items()}
    sizes = measure(params, [named_leaves(tree) for tree in program.state], [mask])
    return trace.count(program, pricing, backward=backward), sizes


def _count_torch(
    model: Any, inputs: Inputs, method: Method, pricing: Pricing, mask: Named
) -> tuple[Ledger, list[Size]]:
    from paramtree._models.pytorch import copies as weights
    from paramtree._summary.pytorch import forward as trace

    params, buffers, pruning = weights.named_tensors(model)
    mask = {weights.path_of(name): values for name, values in mask.items()}
    sizes = measure(params, [buffers], [pruning, mask])
    return trace.count(model, inputs, method, pricing), sizes
