"""Loads a checkpoint into a model: all of it, correctly, or an error that says why not."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import jax

from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted
from paramtree._core.names.patterns import Patterns, as_regexes, matching
from paramtree._core.runtime import logs
from paramtree._core.runtime.collector import collecting_rarely
from paramtree._core.runtime.processes import is_collective, together
from paramtree._merge import checks
from paramtree._merge.fixes import make_plan
from paramtree._merge.plan import Request, needing_init, plan_leaves
from paramtree._merge.report import MergePlan
from paramtree._merge.transfer import transfer
from paramtree._numerics.casts import Cast
from paramtree._rules.alignment import Alignment, align
from paramtree._rules.basic.resizing import resize
from paramtree._rules.basic.rules import Rule, check_rules
from paramtree._sources import is_tree, opened, opened_with_tree, read_tree
from paramtree._trees import keras
from paramtree._trees.arrays import as_leaf
from paramtree._trees.model_tree import OpenTree, open_tree

Tree = TypeVar("Tree")


def plan_merge(
    loaded: Any,
    inited: Any,
    dont_load: Patterns | None = (),
    match_dtype: bool = False,
    *,
    rules: Rule | Iterable[Rule] = (),
    any_shape: Patterns = (),
    init_fn: Callable[[], Any] | None = None,
    check_nan: bool = True,
) -> MergePlan:
    """Reports what `merge_params` would do with the same arguments.

    It reads no values, and a mismatch is reported in the plan instead of being raised.

    >>> import numpy as np
    >>> plan = plan_merge({"w": np.ones(2)}, {"w": np.ones(2), "b": np.ones(2)})
    >>> plan.ok, plan.loaded, plan.missing
    (False, ['w'], ['b'])
    """
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(opened(loaded))
        model, tree = source, None
        if inited is not None:
            model, tree = stack.enter_context(opened_with_tree(inited, "the model"))
        request = make_request(
            source, model, tree, rules, dont_load, any_shape, init_fn, match_dtype
        )
        return _plan_without_model(request) if inited is None else make_plan(request)[0]


@overload
def merge_params(
    loaded: Any,
    inited: None,
    dont_load: Patterns | None = ...,
    match_dtype: bool = ...,
    *,
    rules: Rule | Iterable[Rule] = ...,
    any_shape: Patterns = ...,
    init_fn: Callable[[], Any] | None = ...,
    check_nan: bool = ...,
) -> Any: ...


@overload
def merge_params(
    loaded: Any,
    inited: Tree,
    dont_load: Patterns | None = ...,
    match_dtype: bool = ...,
    *,
    rules: Rule | Iterable[Rule] = ...,
    any_shape: Patterns = ...,
    init_fn: Callable[[], Any] | None = ...,
    check_nan: bool = ...,
) -> Tree: ...


def merge_params(
    loaded: Any,
    inited: Any,
    dont_load: Patterns | None = (),
    match_dtype: bool = False,
    *,
    rules: Rule | Iterable[Rule] = (),
    any_shape: Patterns = (),
    init_fn: Callable[[], Any] | None = None,
    check_nan: bool = True,
) -> Any:
    """Loads a checkpoint into a copy of a model's tree.

    Every leaf must fit or be excused. Otherwise it raises a `MismatchError` that gives the fix.

    Args:
      loaded: A checkpoint's path or URL, an open checkpoint, or a tree.
      inited: The model's tree, which may be abstract. The result has its containers, boxes and
        shardings. With None, the result is `loaded` after the rules.
      dont_load: Regexes or NNX filters for the leaves that stay at init, or that only one side has.
      match_dtype: Whether to cast to the model's dtypes, rather than keep the checkpoint's.
      rules: How the checkpoint's leaves become the model's.
      any_shape: Patterns for the leaves to take in whatever shape they have.
      init_fn: Returns the whole initialised tree. Needed if abstract leaves stay at init, and
        traced, so that only those are computed.
      check_nan: Whether NaN or Inf in what is loaded is an error. A mask's Inf never is.

    >>> import numpy as np
    >>> stored = {"body": np.ones(2), "head": np.ones(9)}
    >>> merge_params(stored, {"body": np.zeros(2), "head": np.zeros(3)}, dont_load="head")
    {'body': array([1., 1.]), 'head': array([0., 0., 0.])}
    """
    if inited is None:
        with opened(loaded) as source:
            request = make_request(source, source, None, rules, dont_load, any_shape, init_fn)
            return _without_model(loaded, request, check_nan)
    if not is_tree(inited):
        raise UsageError("`inited` is the model's tree. The checkpoint goes first, as `loaded`.")
    ask = functools.partial(
        make_request,
        rules=rules,
        dont_load=dont_load,
        any_shape=any_shape,
        init_fn=init_fn,
        match_dtype=match_dtype,
    )
    if is_tree(loaded) and not rules:
        # Nothing is read or computed, and all that is made for each leaf is gone by the end.
        with collecting_rarely():
            return _merged(loaded, inited, ask, init_fn, check_nan)
    return _merged(loaded, inited, ask, init_fn, check_nan)


def _merged(
    loaded: Any,
    inited: Any,
    ask: Callable[[Checkpoint, Checkpoint, OpenTree], Request],
    init_fn: Callable[[], Any] | None,
    check_nan: bool,
) -> Any:
    """Plans a merge into a model, and carries it out."""
    shared = is_collective(inited)
    with contextlib.ExitStack() as stack:
        with together(shared):
            model = open_tree(inited, "the model")
            request = ask(stack.enter_context(opened(loaded)), model.checkpoint, model)
            plan, alignment = fitting_plan(request)
            programs = trace_init(init_fn, model, needing_init(plan.kept, plan.resized, alignment))
        if shared:
            checks.check_processes(plan, alignment, request, model)
        inits = {name: value for program in programs for name, value in program().items()}
        values = carry_out(plan, alignment, request, inits, check_nan=check_nan, shared=shared)
        logs.log(str(plan))
        return model.rebuild(values)


def make_request(
    source: Checkpoint,
    model: Checkpoint,
    tree: OpenTree | None,
    rules: Rule | Iterable[Rule],
    dont_load: Patterns | None,
    any_shape: Patterns,
    init_fn: Callable[[], Any] | None,
    match_dtype: bool = False,
) -> Request:
    """Checks the user's options, and turns their patterns into regexes."""
    if init_fn is not None and not callable(init_fn):
        raise UsageError("init_fn is a function, such as lambda: model.init(key, x).")
    is_keras = tree is not None and tree.keras_model is not None
    if tree is not None and is_keras:
        source = keras.for_model(source, tree.keras_model)
    names = model.keys() | source.keys() if dont_load or any_shape else set()
    return Request(
        source=source,
        model=model,
        tree=tree,
        rules=check_rules(rules),
        dont_load=as_regexes(dont_load or (), names, model, source),
        any_shape=as_regexes(any_shape or (), names, model, source),
        match_dtype=match_dtype or is_keras,  # A Keras variable keeps its dtype.
        can_init=init_fn is not None,
    )


def fitting_plan(request: Request) -> tuple[MergePlan, Alignment]:
    """Plans a merge, and raises unless it fits and has values to load."""
    plan, alignment = make_plan(request)
    if not plan.ok:
        raise MismatchError(str(plan), plan)
    for name in plan.loaded:
        alignment.made[name].require_values(name)
    for warning in plan.warnings:
        logs.warn(warning)
    return plan, alignment


def carry_out(
    plan: MergePlan,
    alignment: Alignment,
    request: Request,
    inits: dict[str, Any],
    *,
    check_nan: bool,
    shared: bool,
) -> dict[str, Any]:
    """Loads and checks what a plan says, and returns the model's new values by name.

    `inits` are the values of the abstract leaves that stay at init, wholly or in part.
    """
    assert request.tree is not None
    leaves = {name: alignment.made[name] for name in plan.loaded}
    casts = {name: cast.result for name, cast in plan.casts.items()}
    for name in plan.resized:
        leaves[name] = resized_with(inits.get(name), name, alignment, casts.pop(name, None))
    found = transfer(leaves, request.tree, casts=casts, check_nan=check_nan, collective=shared)
    with together(shared):
        checks.check_ties(plan, alignment, request.ties)
        checks.check_values(plan, leaves, found, request)
        checks.check_settings(plan, found.values, request.tree)
    return inits | found.values


def _plan_without_model(request: Request) -> MergePlan:
    """Plans a merge into whatever the rules make, so that only the rules can be at fault."""
    alignment = align(request.source, None, request.rules)
    model = Checkpoint(alignment.made, request.source.origin)
    plan, _ = plan_leaves(dataclasses.replace(request, model=model))
    problems = [*alignment.problems, *alignment.failures(alignment.failed)]
    return dataclasses.replace(plan, problems=problems)


def _without_model(loaded: Any, request: Request, check_nan: bool) -> Any:
    """Returns the checkpoint after the rules. A tree without rules is returned as it is."""
    source, result = request.source, loaded
    if request.rules:
        leaves = align(source, None, request.rules).checked_leaves()
        result = read_tree(Checkpoint(leaves, source.origin))
        if is_tree(loaded):
            result = _with_typed_keys(result, leaves)
    elif not is_tree(loaded):
        result = read_tree(source)
    tree = open_tree(result)
    if any(isinstance(value, Leaf) for value in tree.values.values()):
        result = tree.rebuild({})
        tree = open_tree(result)
    if check_nan:
        excused = matching(request.dont_load, tree.checkpoint)
        leaves = {n: x for n, x in tree.checkpoint.items() if not (x.abstract or n in excused)}
        found = transfer(leaves, tree, casts={}, check_nan=True, collective=False)
        if found.nan or found.inf:
            checks.check_values(_plan_without_model(request), leaves, found, request)
    return result


def _with_typed_keys(arrays: Any, leaves: Mapping[str, Leaf]) -> Any:
    """Turns the data that was read from typed PRNG keys back into keys."""
    impls = {name: leaf.key_impl for name, leaf in leaves.items() if leaf.key_impl}
    if not impls:
        return arrays
    tree = open_tree(arrays)
    return tree.rebuild(
        {name: jax.random.wrap_key_data(tree.values[name], impl=x) for name, x in impls.items()}
    )


def resized_with(init: Any, name: str, alignment: Alignment, dtype_name: str | None) -> Leaf:
    """Resizes a leaf with the real init values, after any cast, so that those stay exact."""
    rule, resized = alignment.resized[name]
    stored = resized.input
    if dtype_name is not None:
        stored = Cast(stored, dtype_name, name)
    like = alignment.wanted[name] if init is None else as_leaf(name, init)
    assert like is not None
    return resize(name, rule, stored, like)


def trace_init(
    init_fn: Callable[[], Any] | None, model: OpenTree, needed: Collection[str]
) -> list[Callable[[], dict[str, Any]]]:
    """Compiles programs that return the needed leaves by name, without the work for the rest.

    Tracing is each process's own, and may fail. Running is collective, so the order is fixed.
    """
    if init_fn is None:
        return []
    wanted = model.checkpoint

    def some(names: Sequence[str]) -> dict[str, Any]:
        tree = open_tree(init_fn(), "what init_fn returns")
        for name in names:
            if (shape := tree.checkpoint[name].shape) != wanted[name].shape:
                raise MismatchError(
                    f"init_fn gives {quoted([name])} the shape {shape}, but the model has "
                    f"{wanted[name].shape}. Make both from the same configuration."
                )
        return {name: tree.values[name] for name in names}

    groups: dict[Any, dict[str, Any]] = {}
    for name in sorted(needed):  # One program cannot fill two sets of devices.
        sharding = model.placement(name).with_devices(name).sharding
        groups.setdefault(sharding and frozenset(sharding.device_set), {})[name] = sharding
    return [
        jax.jit(functools.partial(some, list(group)), out_shardings=group).lower().compile()
        for group in groups.values()
    ]
