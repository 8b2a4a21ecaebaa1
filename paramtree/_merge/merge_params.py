"""Loads a checkpoint into a model: all of it, correctly, or an error that says why not."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict, TypeVar, overload

from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.patterns import Patterns, check_and_compile_patterns, matching
from paramtree._core.runtime import logs
from paramtree._core.runtime.processes import (
    is_collective,
    together,
)
from paramtree._merge import checks
from paramtree._merge.fixes import make_plan
from paramtree._merge.init_fn import trace_init
from paramtree._merge.plan import Request, needing_init, plan_leaves
from paramtree._merge.report import MergePlan
from paramtree._merge.transfer import transfer
from paramtree._numerics.casts import Cast
from paramtree._rules.alignment import Alignment, align
from paramtree._rules.basic.resizing import resize
from paramtree._rules.basic.rules import Rule, check_rules
from paramtree._sources import is_tree, need_values, opened, opened_with_tree, read_tree
from paramtree._trees.arrays import as_leaf
from paramtree._trees.model_tree import open_tree

Tree = TypeVar("Tree")


class _Options(TypedDict):
    rules: list[Rule]
    dont_load: list[re.Pattern[str]]
    any_shape: list[re.Pattern[str]]
    match_dtype: bool
    can_init: bool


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
    options = _options(
        rules=rules,
        dont_load=dont_load,
        any_shape=any_shape,
        match_dtype=match_dtype,
        init_fn=init_fn,
    )
    with opened(loaded) as source:
        if inited is None:
            return _plan_without_model(source, options)
        with opened_with_tree(inited, "the model") as (model, tree):
            return make_plan(Request(source=source, model=model, tree=tree, **options))[0]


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
      dont_load: Patterns for the leaves that stay at init, or that only one side has.
      match_dtype: Whether to cast to the model's dtypes, rather than keep the checkpoint's.
      rules: How the checkpoint's leaves become the model's.
      any_shape: Patterns for the leaves to take in whatever shape they have.
      init_fn: Returns the whole initialised tree. Needed if abstract leaves stay at init, and
        traced, so that only those are computed.
      check_nan: Whether a NaN in what is loaded is an error, and an infinity a warning.

    >>> import numpy as np
    >>> stored = {"body": np.ones(2), "head": np.ones(9)}
    >>> merge_params(stored, {"body": np.zeros(2), "head": np.zeros(3)}, dont_load="head")
    {'body': array([1., 1.]), 'head': array([0., 0., 0.])}
    """
    options = _options(
        rules=rules,
        dont_load=dont_load,
        any_shape=any_shape,
        match_dtype=match_dtype,
        init_fn=init_fn,
    )
    if inited is None:
        return _without_model(loaded, options, check_nan)
    if not is_tree(inited):
        raise UsageError("`inited` is the model's tree. The checkpoint goes first, as `loaded`.")
    shared = is_collective(inited)
    with contextlib.ExitStack() as stack:
        with together(shared):
            model = open_tree(inited, "the model")
            source = stack.enter_context(opened(loaded))
            request = Request(source=source, model=model.checkpoint, tree=model, **options)
            plan, alignment = make_plan(request)
            if not plan.ok:
                raise MismatchError(str(plan), plan)
            leaves = {name: alignment.made[name] for name in plan.loaded}
            need_values(leaves)
            programs = trace_init(init_fn, model, needing_init(plan.kept, plan.resized, alignment))
        if shared:
            checks.check_processes(plan, alignment, request, model)
        for warning in plan.warnings:
            logs.warn(warning)
        values = {name: value for program in programs for name, value in program().items()}
        casts = {name: cast.result for name, cast in plan.casts.items()}
        for name in plan.resized:
            leaves[name] = _resized(name, alignment, values.get(name), casts.pop(name, None))
        fetched = transfer(leaves, model, casts=casts, check_nan=check_nan, collective=shared)
        with together(shared):
            checks.check_ties(plan, alignment, request.ties)
            checks.check_values(plan, fetched.nan, fetched.inf)
            checks.check_settings(plan, fetched.values, model)
    logs.log(str(plan))
    return model.rebuild(values | fetched.values)


def _options(
    *,
    rules: Rule | Iterable[Rule],
    dont_load: Patterns | None,
    any_shape: Patterns,
    match_dtype: bool,
    init_fn: Callable[[], Any] | None,
) -> _Options:
    """Checks the user's options, and returns them as a `Request` takes them."""
    if init_fn is not None and not callable(init_fn):
        raise UsageError("init_fn is a function, such as lambda: model.init(key, x).")
    return _Options(
        rules=check_rules(rules),
        dont_load=check_and_compile_patterns(dont_load or ()),
        any_shape=check_and_compile_patterns(any_shape or ()),
        match_dtype=match_dtype,
        can_init=init_fn is not None,
    )


def _plan_without_model(source: Checkpoint, options: _Options) -> MergePlan:
    """Plans a merge into whatever the rules make, so that only the rules can be at fault."""
    alignment = align(source, None, options["rules"])
    model = Checkpoint(alignment.made, source.origin)
    plan, _ = plan_leaves(Request(source=source, model=model, tree=None, **options))
    problems = [*alignment.problems, *alignment.failures(alignment.failed)]
    return dataclasses.replace(plan, problems=problems)


def _without_model(loaded: Any, options: _Options, check_nan: bool) -> Any:
    """Returns the checkpoint after the rules. A tree without rules is returned as it is."""
    with opened(loaded) as source:
        result = loaded
        if options["rules"]:
            leaves = align(source, None, options["rules"]).checked_leaves()
            result = read_tree(Checkpoint(leaves, source.origin))
            if is_tree(loaded):
                result = _with_typed_keys(result, leaves)
        elif not is_tree(loaded):
            result = read_tree(source)
        tree = open_tree(result)
        if any(isinstance(value, Leaf) for value in tree.values.values()):
            tree = open_tree(result := tree.rebuild({}))
        excused = matching(options["dont_load"], tree.checkpoint)
        leaves = {n: x for n, x in tree.checkpoint.items() if not (x.abstract or n in excused)}
        if check_nan:
            found = transfer(leaves, tree, casts={}, check_nan=True, collective=False)
            if found.nan or found.inf:
                checks.check_values(_plan_without_model(source, options), found.nan, found.inf)
    return result


def _with_typed_keys(arrays: Any, leaves: Mapping[str, Leaf]) -> Any:
    """Turns the data that was read from typed PRNG keys back into keys."""
    if not (impls := {name: leaf.key_impl for name, leaf in leaves.items() if leaf.key_impl}):
        return arrays
    import jax

    tree = open_tree(arrays)
    return tree.rebuild(
        {name: jax.random.wrap_key_data(tree.values[name], impl=x) for name, x in impls.items()}
    )


def _resized(name: str, alignment: Alignment, init: Any, dtype_name: str | None) -> Leaf:
    """Resizes a leaf with the real init values, after any cast, so that those stay exact."""
    rule, resized = alignment.resized[name]
    stored = resized.input
    if dtype_name is not None:
        stored = Cast(stored, dtype_name, name)
    like = alignment.wanted[name] if init is None else as_leaf(name, init)
    assert like is not None
    return resize(name, rule, stored, like)
