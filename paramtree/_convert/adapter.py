"""Turns the LoRA factors of a JAX model into a PEFT adapter for the base that it was loaded from.

The rules say how each kernel was made from the base's weights, and the factors must follow them:
through stacks, fused projections and reordered heads. So the rules are run on *numbered* weights,
whose values are their own positions. A kernel's first row and column then tell which of the base's
inputs each row of `lora_a` belongs to, and which of its outputs each column of `lora_b`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramtree._convert import classes, ties
from paramtree._convert.original import Config, Leaves, Original
from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaves import regions
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import HeldLeaf, Leaf
from paramtree._core.leaves.regions import Region, Shape
from paramtree._core.leaves.roles import rng_names
from paramtree._core.leaves.views import MergedAxes
from paramtree._core.names.names import natural_order, quoted
from paramtree._formats.huggingface.configs import CONFIG
from paramtree._numerics.arithmetic import cast, is_wide_float
from paramtree._rules.alignment import align
from paramtree._rules.basic.rules import Rule
from paramtree._rules.folding.adapter_config import variant
from paramtree._rules.folding.adapters import PEFT_PREFIX, Adapter, adapters, unwrapped
from paramtree._rules.folding.bases import EMBEDDING, HEAD, BaseNames
from paramtree._rules.writing.inversion import invert_rules

_FOLD = "Fold it into the weights instead, with FoldLora first in the rules and no lora_alpha."


class _Numbered(Leaf):
    """A leaf whose values are `start + step * position`."""

    def __init__(self, shape: Shape, start: int, step: int) -> None:
        super().__init__(shape, "float64")
        self._start, self._step = start, step

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        positions = np.zeros(regions.extent(region))
        grid = np.ix_(*(np.arange(axis.start, axis.stop) for axis in region))
        for length, indices in zip(self.shape, grid, strict=True):
            positions = positions * length + indices
        return np.asarray(self._start + self._step * positions)


class _Origins:
    """Tells which value of the base each value of a loaded weight comes from."""

    def __init__(self, base: Checkpoint, rules: Sequence[Rule]) -> None:
        self.names, self.shapes = list(base), [leaf.shape for leaf in base.values()]
        self._starts = np.cumsum([0, *map(math.prod, self.shapes)])

        def loaded(constant: int, step: int) -> Leaves:
            numbered = {
                name: _Numbered(shape, constant + step * int(start), step)
                for name, shape, start in zip(self.names, self.shapes, self._starts, strict=False)
            }
            return align(Checkpoint(numbered, base.origin), None, rules).made

        self.weights, self._zeros, self._ones = loaded(0, 1), loaded(0, 0), loaded(1, 0)

    def of(self, name: str, groups: Sequence[Shape], index: Any) -> tuple[Array, Array, Array]:
        """Returns for a line of a weight: the base's leaves, the positions in them, the scales."""
        numbers, offsets, ones = (
            MergedAxes(leaves[name], groups).read(index)
            for leaves in (self.weights, self._zeros, self._ones)
        )
        positions = np.rint((numbers - offsets) / (ones - offsets)).astype(np.int64)
        leaves = np.searchsorted(self._starts, positions, "right") - 1
        return leaves, positions - self._starts[leaves], ones - offsets


def fit(
    source: Checkpoint, original: Original, rules: Sequence[Rule], changes: Config
) -> tuple[dict[str, Leaf], dict[str, Any]]:
    """Returns the leaves and the configuration of an adapter for the original.

    `rules` lead from the source's weights to the original's, or from its factors to PEFT's names.
    """
    if type(changes["lora_alpha"]) not in (int, float):
        raise UsageError("lora_alpha must be a number: the updates' scale times their rank.")
    settings = {**source.origin.metadata.get("adapter_config", {}), **changes}
    alignment = align(source, None, rules)
    if any(found.pytorch and "/" not in found.a for found in adapters(alignment.made)):
        leaves = _as_peft_names_them(alignment.checked_leaves(), original, settings)
    elif variant(settings) or settings.get("use_dora"):
        raise UsageError(f"`config` asks for {variant(settings) or 'DoRA'}, not for plain LoRA.")
    else:
        leaves = _in_base_layout(source, original, rules, settings)
    ranks = {x.module.rstrip("."): _rank(x, leaves, original.weights) for x in adapters(leaves)}
    if not ranks:
        raise UsageError("`config` has lora_alpha, but the source has no LoRA factors. Remove it.")
    usual = min(ranks.values())
    stored_ranks = {leaf.shape[-1] for name, leaf in source.items() if "lora_a" in name}
    if changes.get("r", usual) not in (*ranks.values(), *stored_ranks):
        raise MismatchError(f"`config` has r = {changes['r']}, but the factors have rank {usual}.")
    modules = _loaded_modules([*ranks], leaves, original)
    config = {
        "peft_type": "LORA",
        **_base_settings(original),
        **settings,
        "r": usual,
        "rank_pattern": {re.escape(modules[x]): rank for x, rank in ranks.items() if rank != usual},
        # PEFT would match a list by the names' ends, and then not find the factors of a longer one.
        "target_modules": "|".join(re.escape(modules[module]) for module in ranks),
    }
    if settings.get("modules_to_save"):
        config["modules_to_save"] = [modules.get(x, x) for x in settings["modules_to_save"]]
    named = {}
    for name, leaf in leaves.items():
        module = _module_of(name)
        named[PEFT_PREFIX + modules.get(module, module) + name.removeprefix(module)] = leaf
    return named, config


def _base_settings(original: Original) -> dict[str, Any]:
    """Returns the settings by which PEFT's Auto classes load the base."""
    if not original.files:
        return {}
    folder = original.files[CONFIG].parent
    name, revision = folder.path, ""
    if folder.remote:
        name, _, revision = name.removeprefix("hf://").partition("@")
    found: dict[str, Any] = {"base_model_name_or_path": name, "revision": revision or None}
    for kind in original.config.get("architectures") or ():
        found["auto_mapping"] = {"base_model_class": kind, "parent_library": "transformers"}
        if kind.endswith(("ForCausalLM", "LMHeadModel")):
            found["task_type"] = "CAUSAL_LM"
    return found


def _as_peft_names_them(leaves: Leaves, original: Original, settings: Config) -> dict[str, Leaf]:
    """Returns the adapter's leaves, of a source that may also have the base's."""
    factors = {name for adapter in adapters(leaves) for name in adapter.parts}
    rest = {
        x: leaf for x, leaf in leaves.items() if not (x in factors or x.startswith(PEFT_PREFIX))
    }
    own = {
        name.removeprefix(PEFT_PREFIX): leaf for name, leaf in leaves.items() if name not in rest
    }
    return _saved_modules(rest, original, (), settings) | own if rest else own


def _module_of(name: str) -> str:
    return re.sub(r"\.(lora_.*|[^.]*)\Z", "", name)


def _rank(adapter: Adapter, leaves: Leaves, base: Leaves) -> int:
    """Returns the rank of two factors, which must be laid out as PEFT's and fit their weight."""
    a, b = (leaves[name].shape if name in leaves else () for name in (adapter.a, adapter.b))
    weight = base.get(f"{adapter.module}weight")
    if not re.fullmatch(r".*\.lora_(A\.weight|embedding_A)", adapter.a):
        example = quoted([f"{adapter.module}lora_A.weight"])
        raise MismatchError(f"PEFT would ignore {quoted([adapter.a])}. Rename it to {example}.")
    fits = len(a) > 1 and a[:1] == b[1:2]
    if fits and weight is not None and is_wide_float(weight):
        fits = sorted(weight.shape[:2]) == sorted((a[1], b[0]))
    if not fits:
        raise MismatchError(
            f"{quoted([adapter.a, adapter.b])} have the shapes {a} and {b}. PEFT needs "
            "(rank, inputs) and (outputs, rank). Check the layouts in the rules."
        )
    return a[0]


def _in_base_layout(
    source: Checkpoint, original: Original, rules: Sequence[Rule], settings: Config
) -> dict[str, Leaf]:
    """Returns the source's factors, and the modules to save, under the base's names."""
    tree = {source.bare[name]: leaf for name, leaf in source.items()}
    origins = _Origins(original.weights, invert_rules(rules))
    found = adapters(tree)
    weights = BaseNames(origins.weights, [adapter.module for adapter in found])
    updates = defaultdict(list)
    for adapter in found:
        weight = weights.weight_of(adapter.module)
        if not (weight and all(name in tree for name in adapter.parts)):
            raise MismatchError(
                f"{quoted([adapter.a])} belongs to no weight that the rules make from the base, or "
                "lacks its other factor. Pass the base as `like`, and rules=invert_rules(rules)."
            )
        for module, a, b in _updates(adapter, weights.versions[weight][0], tree, origins):
            updates[module].append((a, b))
    leaves: dict[str, Leaf] = {}
    power = 0.5 if settings.get("use_rslora") else 1
    for module in natural_order(updates):
        # Updates to parts of one weight become one of a higher rank, which PEFT scales down.
        joined = np.vstack([a for a, _ in updates[module]])
        scaled = np.hstack([b * (len(joined) / len(a)) ** power for a, b in updates[module]])
        leaves[f"{module}.lora_A.weight"] = HeldLeaf(joined)
        leaves[f"{module}.lora_B.weight"] = HeldLeaf(scaled.astype(joined.dtype))
    factors = {name for adapter in found for name in adapter.parts}
    rest = {name: leaf for name, leaf in tree.items() if found and name not in factors}
    return leaves | _saved_modules(rest, original, rules, settings)


def _updates(
    adapter: Adapter, weight: str, tree: Leaves, origins: _Origins
) -> Iterator[tuple[str, Array, Array]]:
    """Yields the base's modules that a pair of factors adds to, each with its part of them."""
    refusal = MismatchError(f"PEFT has no layer that works as {quoted([adapter.a])} does. {_FOLD}")
    a, b, shape = tree[adapter.a].read(), tree[adapter.b].read(), origins.weights[weight].shape
    stack = min(a.ndim, b.ndim) - 2
    if adapter.pytorch or len(adapter.parts) > 2 or stack < 0 or a.shape[-1] != b.shape[stack]:
        raise refusal
    a = a.reshape(math.prod(shape[:stack]), -1, a.shape[-1])
    b = b.reshape(len(a), a.shape[-1], -1)
    cuts = [x for x in range(stack, len(shape)) if math.prod(shape[stack:x]) == a.shape[1]]
    if not cuts or math.prod(shape[cuts[0] :]) != b.shape[-1]:
        raise refusal
    groups = shape[:stack], shape[stack : cuts[0]], shape[cuts[0] :]
    for layer in range(len(a)):
        leaves, across, scales = origins.of(weight, groups, np.s_[layer, 0])
        for leaf in np.unique(leaves):
            name, stored, columns = origins.names[leaf], origins.shapes[leaf], leaves == leaf
            others, down, _ = origins.of(weight, groups, np.s_[layer, :, columns.argmax()])
            if len(stored) != 2 or EMBEDDING.fullmatch(name) or (others != leaf).any():
                raise refusal
            inputs, outputs = np.array(divmod(down, stored[1])), divmod(across[columns], stored[1])
            axis = int(np.ptp(inputs[0]) == 0)
            if np.ptp(inputs[1 - axis]) or np.ptp(outputs[axis]) or not name.endswith(".weight"):
                raise refusal
            left = np.zeros((a.shape[-1], stored[axis]), a.dtype)
            right = np.zeros((stored[1 - axis], a.shape[-1]))
            left[:, inputs[axis]] = a[layer].T
            right[outputs[1 - axis]] = (b[layer][:, columns] / scales[columns]).T
            yield name.removesuffix(".weight"), left, right


def _saved_modules(
    tree: Leaves, original: Original, rules: Sequence[Rule], settings: Config
) -> dict[str, Leaf]:
    """Returns the weights of `modules_to_save`, and refuses any other that is not the base's."""
    base, modules = original.weights, settings.get("modules_to_save") or []
    loaded = align(base, None, invert_rules(rules)).made
    loaded = {unwrapped(name): leaf for name, leaf in loaded.items()}
    rngs = rng_names(tree, Checkpoint(tree, base.origin).bare)
    made = align(Checkpoint(tree, base.origin), None, rules).given
    wanted = re.compile(rf"([^/]*\.)?({'|'.join(map(re.escape, modules))})\.[^/]*")
    saved = {x: entry.leaf for x, entry in made.items() if modules and wanted.fullmatch(x)}
    read = {name for x in saved for name in made[x].stored}
    for name, leaf in tree.items():
        before = loaded.get(unwrapped(name))
        if before is not None and is_wide_float(before) and is_wide_float(leaf):
            before = cast(before, leaf.dtype_name)
        if not (name in read or name in rngs or ties.equal(leaf, before)):
            raise MismatchError(
                f"{quoted([name])} is not as in the base, and the adapter would lose it. Name its "
                'module, as the base does, in config={"modules_to_save": [...]}. ' + _FOLD
            )
    tables = [x for x in saved if EMBEDDING.fullmatch(x) or HEAD.fullmatch(x)]
    if tables and (ties.is_tied(original.config) or not any(map(HEAD.fullmatch, base))):
        raise MismatchError(f"PEFT would untie {quoted(tables)} from its other use. {_FOLD}")
    return {name: leaf for name, leaf in base.items() if modules and wanted.fullmatch(name)} | saved


def _loaded_modules(adapted: Sequence[str], leaves: Leaves, original: Original) -> dict[str, str]:
    """Returns what Transformers calls the leaves' modules, which is what PEFT goes by.

    It puts `transformer.` before GPT-2's stored names, and from version 5 on renames many more.
    """
    model, found = classes.class_of(original.config), {}
    for module in map(_module_of, leaves):
        weight = f"{module}.weight"
        if model:
            name = model.loaded_name(weight)
        else:
            name = weight if weight in original.weights or not original.weights else None
        if name:
            found[module] = name.removesuffix(".weight")
        elif module in adapted:
            raise MismatchError(
                f"The base has no layer {quoted([module])} once it is loaded, so PEFT would ignore "
                f"its factors. Check the rules. {_FOLD}"
            )
    return found
