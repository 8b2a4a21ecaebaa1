"""Functions on pytrees by the names of their leaves, with big_vision's signatures."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.names.names import nest, quoted, unknown_name
from paramtree._core.names.patterns import (
    Pattern,
    Patterns,
    as_regexes,
    compile_pattern,
    listed,
)
from paramtree._core.runtime import logs
from paramtree._trees.flatten import (
    branches,
    is_box,
    named_children,
    named_leaves,
    tree_flatten_with_names,
)
from paramtree._trees.model_tree import Variables


def tree_unflatten(names_and_vals: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Builds nested dicts from (name, value) pairs.

    >>> tree_unflatten([("a/w", 1), ("b", 2)])
    {'a': {'w': 1}, 'b': 2}
    """
    return nest(names_and_vals)


def recover_tree(keys: Iterable[str], values: Iterable[Any]) -> dict[str, Any]:
    """Builds nested dicts from a list of names and a list of values.

    >>> recover_tree(["a/w", "b"], [1, 2])
    {'a': {'w': 1}, 'b': 2}
    """
    keys, values = list(keys), list(values)
    if len(keys) != len(values):
        raise UsageError(f"Got {len(keys)} names for {len(values)} values. Give one name a value.")
    return nest(zip(keys, values, strict=True))


def tree_map_with_names(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Maps `f(name, leaf, *others)` over a pytree. Further trees are paired by name.

    >>> tree_map_with_names(lambda name, x: f"{name}={x}", {"a": {"w": 1}})
    {'a': {'w': 'a/w=1'}}
    """
    named, treedef = tree_flatten_with_names(tree)
    others = [named_leaves(other) for other in rest]
    for other in others:
        if odd := sorted(other.keys() ^ dict(named).keys()):
            raise UsageError(
                f"The trees differ: only one has {quoted(odd)}. Give trees with the same names."
            )
    return treedef.unflatten([f(name, x, *(other[name] for other in others)) for name, x in named])


def tree_map_with_regex(
    f: Callable[[Any, Any], Any],
    tree: Any,
    regex_rules: Iterable[tuple[Patterns, Any]],
    not_f: Callable[[Any], Any] = lambda x: x,
    name: str | None = None,
) -> Any:
    """Calls `f(leaf, arg)` for the first `(pattern, arg)` that matches, or else `not_f(leaf)`.

    With a `name`, each match is logged under it.

    >>> tree_map_with_regex(lambda x, k: x * k, {"b": 1, "w": 1}, [("w", 10)])
    {'b': 1, 'w': 10}
    """
    pairs = regex_rules.items() if isinstance(regex_rules, Mapping) else regex_rules
    names, variables = named_leaves(tree), Variables(tree)
    rules = [(x, arg) for pattern, arg in pairs for x in as_regexes(pattern, names, variables)]

    def apply(leaf_name: str, leaf: Any) -> Any:
        for pattern, arg in rules:
            if pattern.fullmatch(leaf_name):
                if name:
                    logs.log(f"{name}: {leaf_name} matches {pattern.pattern}, with {arg!r}")
                return f(leaf, arg)
        return not_f(leaf)

    return tree_map_with_names(apply, tree)


def make_mask_trees(tree: Any, patterns: Patterns, *, log: str | None = None) -> list[Any]:
    """Makes a tree of bools for each pattern. A leaf is true for the first that matches it.

    With a `log`, each match is logged under that title.

    >>> make_mask_trees({"b": 0, "w": 0}, ["w", ".*"])
    [{'b': False, 'w': True}, {'b': True, 'w': False}]
    """
    named, treedef = tree_flatten_with_names(tree)
    free, masks = dict(named), []
    for pattern in listed(patterns):
        regexes = as_regexes([pattern], dict(named), Variables(tree))
        won = [name for name in free if any(regex.fullmatch(name) for regex in regexes)]
        for name in won:
            del free[name]
            if log is not None:
                logs.log(f"{log}: {name} matches {getattr(pattern, 'pattern', pattern)}")
        chosen = set(won)
        masks.append(treedef.unflatten([name in chosen for name, _ in named]))
    return masks


def tree_get(tree: Any, name: str) -> Any:
    """Returns the leaf or the subtree with this name. A boxed leaf comes without its box.

    >>> tree_get({"a": {"w": 1}}, "a"), tree_get({"a": {"w": 1}}, "a/w")
    ({'w': 1}, 1)
    """
    trail, below = [("", tree)], []
    while trail:
        at, node = trail.pop()
        if at == name and not is_box(node):
            return node
        for child_name, child in named_children(node, at) or ():
            if f"{name}/".startswith(f"{child_name}/") or not child_name:
                trail.append((child_name, child))
            elif child_name.startswith(f"{name}/"):  # The name ends inside a key such as Haiku's.
                below.append((child_name[len(name) + 1 :], child))
    if below:
        return dict(below)
    raise unknown_name(name, named_leaves(tree), "The tree")


def tree_replace(tree: Any, replacements: Mapping[Pattern, str | None]) -> dict[str, Any]:
    """Renames and removes leaves, giving nested dicts.

    A regex matches the start of a name. Renames chain in order. None removes the leaves whose
    original names it matches.

    >>> tree_replace({"a": {"w": 1}, "b": 2, "c": 3}, {"a": "x/y", "b": None})
    {'x': {'y': {'w': 1}}, 'c': 3}
    """
    rules = [(compile_pattern(pattern), new) for pattern, new in replacements.items()]

    def renamed(name: str) -> str:
        for pattern, new in rules:
            if new is not None and (match := pattern.match(name)):
                try:
                    name = match.expand(new) + name[match.end() :]
                except (re.error, IndexError) as error:
                    raise UsageError(
                        f"{new!r} cannot replace {pattern.pattern!r}: {error}."
                    ) from None
        return name

    return nest(
        (renamed(name), leaf)
        for name, leaf in named_leaves(tree).items()
        if not any(new is None and pattern.match(name) for pattern, new in rules)
    )


def tree_filter(tree: Any, mask: Any) -> Any:
    """Copies a tree as nested dicts, without the leaves or subtrees whose mask is false.

    >>> tree_filter({"a": {"b": 1, "w": 2}}, {"a": {"b": False, "w": True}})
    {'a': {'w': 2}}
    """
    flags = named_leaves(mask)

    def kept(node: Any, name: str) -> Any:
        if name in flags or node is None:
            return node
        if (children := named_children(node, name)) is None:
            raise UsageError(f"The mask lacks {quoted([name])}. Give it a bool for every leaf.")
        pairs = zip(branches(node) or (), children, strict=True)
        return {
            key: kept(child, at)
            for (key, _), (at, child) in pairs
            if flags.get(at, True) and not str(key).startswith("_pytree__")  # NNX's bookkeeping.
        }

    return kept(tree, "")


def tree_compare(
    a: Any = ..., b: Any = ..., *, tree1: Any = ..., tree2: Any = ...
) -> tuple[set[str], set[str], dict[str, Sequence[Any]]]:
    """Compares the names, shapes and dtypes of two pytrees.

    Returns the names only in `a`, those only in `b`, and both sides' (dtype, shape) for the leaves
    where those differ. `tree1` and `tree2` are big_vision's names for `a` and `b`.

    >>> tree_compare({"b": np.ones(1), "w": np.ones(2)}, {"w": np.ones(3)})
    ({'b'}, set(), {'w': [(dtype('float64'), (2,)), (dtype('float64'), (3,))]})
    """
    if (a is ...) == (tree1 is ...) or (b is ...) == (tree2 is ...):
        raise TypeError("tree_compare takes two trees: a (or tree1) and b (or tree2).")
    left, right = named_leaves(tree1 if a is ... else a), named_leaves(tree2 if b is ... else b)
    both = {name: [_form(x), _form(right[name])] for name, x in left.items() if name in right}
    differing = {name: forms for name, forms in both.items() if forms[0] != forms[1]}
    return left.keys() - right.keys(), right.keys() - left.keys(), dict(differing)


def _form(leaf: Any) -> tuple[Any, tuple[int, ...]]:
    array = leaf if hasattr(leaf, "dtype") and hasattr(leaf, "shape") else np.asarray(leaf)
    return array.dtype, tuple(array.shape)
