"""Keeps quantized codes from being taken for weights."""

import re
from collections.abc import Callable, Collection, Mapping

from paramtree._core.errors import MismatchError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import natural_order, quoted
from paramtree._core.runtime import logs
from paramtree._rules.basic.combining import Combine
from paramtree._rules.basic.shorthands import maps_of
from paramtree._rules.folding.quantization import quantized_weights
from paramtree._rules.rewriting import Entry

_WEIGHT = re.compile(r"(.*[./])?(weight|kernel|embedding)")


def check_codes(
    source: Checkpoint, results: Mapping[str, Entry], is_float: Callable[[str], bool]
) -> tuple[list[str], list[str]]:
    """Returns the problems and the warnings about codes that would stand in for float weights.

    It is a problem if the checkpoint has their scales, and no result uses them. It is a warning
    if the scales are loaded apart, or are not to be found, or if a rule does its own arithmetic.

    Args:
        source: The checkpoint, before any rule.
        results: Everything that will be loaded or written.
        is_float: Says whether a result will be taken for floats.
    """
    bare, leaves = source.bare, source.leaves
    groups = quantized_weights({bare[name]: x for name, x in leaves.items()} if bare else leaves)
    lone = {name for name, leaf in leaves.items() if _looks_like_codes(source, name, leaf)}
    by_codes = {group.codes: group for group in groups}
    used = {bare[name] for entry in results.values() for name in entry.stored} if groups else ()
    wrong, doubtful = {}, {}
    for name in filter(is_float, results) if groups or lone else ():
        entry = results[name]
        own = {bare[stored] for stored in entry.stored} if groups else ()
        for stored in entry.stored:
            group = by_codes.get(bare[stored])
            if group is None:
                if stored in lone:
                    doubtful[name] = "The checkpoint has no scales for them"
            elif group.scale not in used and not _computes(entry):
                wrong[name] = group
            elif group.scale not in own:
                doubtful[name] = f"Scales such as {quoted([group.scale])} are not applied to them"
    problems, warnings = [], []
    if names := natural_order(wrong):
        group = wrong[names[0]]
        fix = (
            f"paramtree does not read {group.unsupported}, so load the unquantized model."
            if group.unsupported
            else "Put Dequantize() first in the rules."
        )
        problems.append(
            f"{quoted(names, 1)} would get quantized codes in place of weights, without scales "
            f"such as {quoted([group.scale])}. {fix}"
        )
    if names := natural_order(doubtful):
        warnings.append(
            f"Quantized codes become floats in {quoted(names, 1)}. {doubtful[names[0]]}, so they "
            "may not be the weights. Dequantize() applies a checkpoint's scales."
        )
    return problems, warnings


def refuse_cast_codes(
    source: Checkpoint, given: Mapping[str, Entry] | None, names: Collection[str], dtype_name: str
) -> None:
    """Does `check_codes` for a conversion to a float dtype, which has no model to go by.

    `given` is what the rules made, if there are any, and `names` those of it that are written.
    """
    results = {x: Entry(source[x], (x,)) if given is None else given[x] for x in names}
    for problem in check_codes(source, results, lambda _: True)[0]:
        raise MismatchError(problem)
    cast = {x for x in names if dtypes.kind(results[x].leaf.dtype_name) == "float"}
    if dtypes.CARRIERS[dtype_name].itemsize > 1:
        for warning in check_codes(source, results, cast.__contains__)[1]:
            logs.warn(warning)


def _looks_like_codes(source: Checkpoint, name: str, leaf: Leaf) -> bool:
    """Says whether a leaf with no scale beside it has probably lost one. Plain FP8 needs none."""
    if len(leaf.shape) < 2 or leaf.itemsize > 1 or not _WEIGHT.fullmatch(source.bare[name]):
        return False
    return dtypes.kind(leaf.dtype_name) == "int" or "quantization_config" in source.origin.metadata


def _computes(entry: Entry) -> bool:
    """Says whether the last rule behind a leaf may have applied a scale of the user's own."""
    own = any(callable(rule.layout) or rule.scale != 1 for rule in maps_of(entry.rule))
    return own or isinstance(entry.rule, Combine)
