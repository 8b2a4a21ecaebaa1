"""Keeps quantized codes from being taken for weights, in a model or in a copy."""

import functools
import re
from collections.abc import Callable, Collection, Mapping

from paramtree._core.errors import MismatchError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import natural_order, quoted
from paramtree._numerics.arithmetic import is_computed
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.preparation import Config
from paramtree._rules.folding import adapter_config
from paramtree._rules.folding.dequantize import scaled, unsupported
from paramtree._rules.folding.quantization import (
    BITSANDBYTES,
    CODE_DTYPES,
    Quantized,
    quantized_weights,
)
from paramtree._rules.rewriting import Entry, renamed

_WEIGHT = re.compile(r"(.*[./_])?(w|q?weights?|kernel|embeddings?|proj)")


def code_problems(
    source: Checkpoint, results: Mapping[str, Entry], is_float: Callable[[str], bool]
) -> list[str]:
    """Finds codes that would stand in for float weights, without their scales.

    Args:
        source: The checkpoint, before any rule.
        results: Everything that will be loaded or written.
        is_float: Says whether a result will be taken for floats.
    """
    codes = _Codes(source, results)
    return codes.unscaled(is_float) or codes.lone(is_float)


def check_copy(
    source: Checkpoint,
    given: Mapping[str, Entry] | None,
    names: Collection[str],
    dtype_name: str | None,
    keeps_config: bool,
) -> None:
    """Raises if a copy would have codes or factors without what is needed to read them.

    Args:
        source: The checkpoint, before any rule.
        given: What the rules made, if there are any.
        names: The leaves that are written.
        dtype_name: What floats are cast to, if anything.
        keeps_config: Whether the copy gets the source's configuration files.
    """
    results = {x: Entry(source[x], (x,)) if given is None else given[x] for x in names}
    codes = _Codes(source, results)

    def is_cast(leaf: Leaf) -> bool:
        return dtypes.kind(leaf.dtype_name) == "float" and dtype_name not in (None, leaf.dtype_name)

    problems = (
        codes.unscaled(lambda _: dtype_name is not None)
        or codes.lone(lambda name: is_cast(results[name].leaf))
        or codes.cast(is_cast)
    )
    if problems:
        raise MismatchError(problems[0])
    lost = None if keeps_config else codes.only_in_config()
    if lost:
        raise MismatchError(
            f"The copy would lose {lost}. Use format='huggingface', or fold the weights first. "
            "To copy the bare arrays, save paramtree.load(path)."
        )


class _Codes:
    """A checkpoint's quantized weights, and the results that they go into."""

    def __init__(self, source: Checkpoint, results: Mapping[str, Entry]) -> None:
        self._source, self._results, self._bare = source, results, source.bare
        self._leaves = renamed(source.leaves, source.bare)
        self._groups = quantized_weights(self._leaves)
        self._config = source.origin.metadata.get("quantization_config") or {}

    def unscaled(self, is_float: Callable[[str], bool]) -> list[str]:
        """Reports codes that are or become floats, if no result has their scales."""
        if not self._groups:
            return []
        used = {self._bare[name] for entry in self._results.values() for name in entry.stored}
        without_scales = {group.codes: group for group in self._groups if group.scale not in used}
        wrong = {
            name: without_scales[self._bare[stored]]
            for name, entry in self._results.items()
            for stored in entry.stored
            if self._bare[stored] in without_scales
            and (is_float(name) or dtypes.kind(entry.leaf.dtype_name) == "float")
        }
        if not wrong:
            return []
        names = natural_order(wrong)
        return [
            f"{quoted(names, 1)} would get quantized codes in place of weights, without scales "
            f"such as {quoted([wrong[names[0]].scale])}. {self._fix(wrong[names[0]])}"
        ]

    def lone(self, is_float: Callable[[str], bool]) -> list[str]:
        """Reports codes that become floats, and that have no scales in the checkpoint."""
        # A plain FP8 weight needs no scale, unless the model's configuration says otherwise.
        quantized = self._source.origin.metadata.keys() & {"quantization_config", "unread_config"}
        with_scales = {name for group in self._groups for name in group.needed}
        lone = set()
        for name, leaf in self._source.leaves.items():
            if leaf.dtype_name not in CODE_DTYPES or len(leaf.shape) < 2:
                continue
            # Unsigned bytes may be a mask or an image.
            may_be = leaf.dtype_name.startswith(("uint", "float8") if quantized else "uint")
            bare = self._bare[name]
            is_codes = leaf.dtype_name.startswith("int") or (may_be and _WEIGHT.fullmatch(bare))
            if is_codes and bare not in with_scales:
                lone.add(name)
        if not lone:
            return []
        names = natural_order(
            name
            for name, entry in self._results.items()
            if not lone.isdisjoint(entry.stored) and is_float(name) and not is_computed(entry.leaf)
        )
        if not names:
            return []
        return [
            f"{quoted(names, 1)} would get quantized codes in place of weights, and the checkpoint "
            "has no scales for them. Load the unquantized model, or give its Map a `scale` or a "
            "function."
        ]

    def cast(self, is_cast: Callable[[Leaf], bool]) -> list[str]:
        """Reports codes that stay codes, if a cast would change them."""
        for group in self._still_coded:
            # bitsandbytes takes its tables for float32, whatever they are.
            exact = group.needed if group.scheme == BITSANDBYTES else [group.codes]
            if any(is_cast(self._leaves[name]) for name in exact):
                cause = "holds quantized codes, and a cast applies no scales"
                return [f"{quoted([group.codes])} {cause}. {self._fix(group)}"]
        return []

    def only_in_config(self) -> str | None:
        """Names what the configuration says, if the results would be misread without it."""
        leaves, metadata = self._leaves, self._source.origin.metadata
        kind = adapter_config.variant(metadata.get("adapter_config") or {})
        if kind and any("lora_" in name for name in self._results):
            return f"adapter_config.json, which alone says that the adapter uses {kind}"

        def block(group: Quantized, config: Config) -> Shape | None:
            if unsupported(group, leaves, config):
                return None
            try:
                return () if group.scheme else scaled(group, leaves, config).block
            except MisfitError:
                return None

        forms = {(leaves[x.codes].form(), leaves[x.scale].form()): x for x in self._still_coded}
        for group in forms.values():
            if block(group, {}) not in (None, block(group, self._config)):
                return f"config.json, which alone says how to read {quoted([group.codes])}"
        return None

    @functools.cached_property
    def _still_coded(self) -> list[Quantized]:
        """The weights whose codes go into a result, but not together with their scales."""
        by_codes, found = {group.codes: group for group in self._groups}, []
        for entry in self._results.values():
            stored = {self._bare[name] for name in entry.stored}
            groups = (by_codes[name] for name in stored if name in by_codes)
            found += [group for group in groups if group.scale not in stored]
        return found

    def _fix(self, group: Quantized) -> str:
        scheme = unsupported(group._replace(tables=()), self._leaves, self._config)
        if scheme:
            return f"paramtree does not read {scheme}. Apply the scales yourself, with Combine."
        return "Put Dequantize() first in the rules."
