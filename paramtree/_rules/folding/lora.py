"""`FoldLora`: adds low-rank updates to the weights that they were trained for."""

import dataclasses
import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import quoted
from paramtree._numerics.arithmetic import Affine, is_wide_float, rounded
from paramtree._rules.basic.arguments import number
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.preparation import Context, Folding, Step, refused
from paramtree._rules.folding import adapter_config
from paramtree._rules.folding.adapters import (
    Adapter,
    adapters,
    is_from_peft,
    unknown_leaves,
    unwrapped,
)
from paramtree._rules.folding.bases import EMBEDDING, HEAD, BaseNames, likely_renames
from paramtree._rules.folding.factors import Factors

_MERGE_IT = "Merge it with the library that trained it, as PEFT's merge_and_unload() does"
_UNDER_LM_HEAD = re.compile(
    r"(language_model\.)?((model|transformer|backbone|language_model|decoder)\.)*\w+\.weight"
)
"""The embeddings of the decoders whose head Transformers calls `lm_head`."""
_NOT_A_HEAD = re.compile("[0-9]|wpe|position")
_HAS_HEAD = re.compile("LM|Generation|PreTraining|MTModel|DoubleHeads|EncoderDecoder")
"""The tasks and classes that predict tokens."""
_NEW_HEAD = re.compile(r"(.*\.)?(\w*classifi\w+|score|qa_outputs|pooler)\..*")
"""The layers that Transformers adds to a base model for a new task."""


@dataclasses.dataclass(frozen=True, repr=False)
class FoldLora(Folding):
    """Adds each LoRA update to its weight, and uses up the factors.

    It reads the adapters of PEFT, with DoRA, and of kohya, laid over their base model with
    `overlay`, and the factors that NNX, gemma and other JAX libraries keep beside a weight. The
    results have the base model's names, and whole modules that an adapter saves replace the base
    model's. Other variants are refused by name.

    Args:
        pattern: A regex for the names of the weights.
        scale: What each update is multiplied by, which is usually alpha / rank. By default it
            comes from PEFT's `adapter_config.json` or kohya's `alpha`, and else it must be given.

    >>> import numpy as np, paramtree as pt
    >>> layer = {"kernel": np.zeros((1, 2)), "lora_a": np.ones((1, 1)), "lora_b": np.ones((1, 2))}
    >>> pt.merge_params({"fc": layer}, None, rules=[FoldLora(scale=2)])
    {'fc': {'kernel': array([[2., 2.]])}}
    """

    scale: float | None = None

    _LOOKS_FOR = "pair of LoRA factors, such as `lora_A` and `lora_B`"

    def _check(self) -> None:
        super()._check()
        if self.scale is not None:
            self._set(scale=number(self.scale, "scale"))

    def steps(self, context: Context) -> Iterator[Step]:
        config = context.metadata.get("adapter_config") or {}
        kind = adapter_config.variant(config)
        if kind and context.leaves:
            raise MisfitError(f"the adapter uses {kind}, which it would get wrong. {_MERGE_IT}")
        found = adapters(context.leaves)
        parts = {name for adapter in found for name in adapter.parts}
        others = [name for name in context.leaves if name not in parts]
        for name, kind in unknown_leaves(others).items():
            yield refused([name], f"the adapter uses {kind}, which it would get wrong. {_MERGE_IT}")
        if not found:
            return
        if self.scale is None:
            context.require_readable("adapter_config", "scale=alpha / rank")
        model = _AdaptedModel(context, found, others, self.scale)
        for name, (current, *replaced) in model.versions.items():
            read = [current, *model.parts(name)]
            changes = len(read) > 1 or current != name or name in model.shared
            if changes and context.selects(name, *read):
                dropped = [x for x in replaced if x not in model.shared]
                yield self._step(context, read, functools.partial(model.fold, name), dropped)
        for adapter in found:
            fault = model.fault(adapter)
            if fault and context.selects(f"{adapter.module}weight", *adapter.parts):
                yield refused([name for name in adapter.parts if name in context.leaves], fault)


class _AdaptedModel:
    """Matches one checkpoint's adapters with its weights, and folds them."""

    def __init__(
        self, context: Context, found: list[Adapter], others: list[str], scale: float | None
    ) -> None:
        self._context, self._leaves, self._scale = context, context.leaves, scale
        self._config = context.metadata.get("adapter_config") or {}
        bases = BaseNames(others, [adapter.module for adapter in found])
        self.versions = dict(bases.versions)
        self._weights = {adapter: bases.weight_of(adapter.module) for adapter in found}
        self.shared: set[str] = set()
        """The stored embedding, if a head that was tied to it now has a copy."""
        self._untie_head()
        self._updates: dict[str, list[Adapter]] = defaultdict(list)
        """The adapters that add to each weight or bias, by its resulting name."""
        adapted = {}
        for adapter, weight in self._weights.items():
            if weight and not self.fault(adapter):
                adapted[weight] = adapter
                self._updates[weight].append(adapter)
                if adapter.bias:
                    self._updates[_bias_of(weight)].append(adapter)
        current = {name: self._leaves[stored[0]] for name, stored in self.versions.items()}
        flag = adapter_config.flag(self._config, "fan_in_fan_out")
        self._factors = Factors(self._leaves, current, adapted, flag)

    def _untie_head(self) -> None:
        """Gives a tied head its own copy of the embedding, if the adapter changes only one.

        The base stores no tied head. Under PEFT, the head keeps the old embedding when the
        embedding is adapted, and the reverse. Where `ensure_weight_tying` has had any effect, the
        adapter has leaves for both.
        """
        kind = adapter_config.base_kind(self._config)
        lost = [adapter for adapter, weight in self._weights.items() if not weight]
        heads = [adapter for adapter in lost if HEAD.fullmatch(f"{adapter.module}weight")]
        tables = list(filter(EMBEDDING.fullmatch, self.versions))
        outer = self._outer_matrices()
        if not tables and _HAS_HEAD.search(kind):  # Then any of these may be the embedding.
            tables = [name for name in outer if not HEAD.fullmatch(name)]
        for name in tables:
            stored = self.versions[name]
            changed = name in self._weights.values() or len(stored) > 1
            has_head = _HAS_HEAD.search(kind) if kind else is_from_peft(stored[0])
            shapes = {self._leaves[x].shape for x in stored}
            stores_head = any(other != name and outer[other] in shapes for other in outer)
            needs_head = (heads or (changed and has_head)) and not stores_head
            if not (needs_head or (changed and "shared" in name)):
                continue
            match = _UNDER_LM_HEAD.fullmatch(name)
            head = match and f"{match[1] or ''}lm_head.weight"
            if heads:
                head = f"{heads[0].module}weight"
            has_encoder = any(re.match(r"(model\.)?encoder\.", x) for x in self.versions)
            if not head or head in self.versions or (changed and has_encoder):
                raise MisfitError(
                    f"the adapter changes only one of the layers that share {quoted([name])}, and "
                    f"the base stores them as one. {_MERGE_IT}"
                )
            self.versions[head] = stored[-1:]
            self.shared.add(stored[-1])
            self._weights |= dict.fromkeys(heads, head)

    def _outer_matrices(self) -> dict[str, Shape]:
        """Lists the matrices outside the numbered layers, but for the known embeddings."""
        shapes = {name: self._leaves[stored[0]].shape for name, stored in self.versions.items()}
        return {
            name: shape
            for name, shape in shapes.items()
            if len(shape) == 2 and not (EMBEDDING.fullmatch(name) or _NOT_A_HEAD.search(name))
        }

    def fault(self, adapter: Adapter) -> str | None:
        """Gives the cause and the fix, if an adapter lacks a leaf."""
        weight = self._weights[adapter]
        if absent := [name for name in adapter.parts if name not in self._leaves]:
            return f"there is no {quoted(absent)} to go with it"
        if weight is None:
            return self._no_weight
        if adapter.bias and _bias_of(weight) not in self.versions:
            return "it has a bias, and the base layer has none to add that to"
        if adapter_config.flag(self._config, "use_dora") and not adapter.magnitude:
            return "the adapter uses DoRA, and there is no lora_magnitude_vector to go with it"
        return None

    @functools.cached_property
    def _no_weight(self) -> str:
        """Says why adapters have no weights, and how to give them theirs."""
        free = self.versions.keys() - self._weights.values()
        weights = [x for x in free if x.endswith(".weight") and x in self._leaves]
        if all(is_from_peft(stored[-1]) for stored in self.versions.values()):
            return "there is no weight to add it to. Pass overlay(base, adapter), with its own base"
        lost = [x for x, weight in self._weights.items() if not weight]
        whole = [x for x in lost if is_from_peft(x.a) and {x.a, x.b} <= self._leaves.keys()]
        renames = likely_renames(self._leaves, whole, sorted(weights))
        if renames:
            return (
                "the base has no layer of that name. Transformers 5 renames some models as it "
                "loads them, and PEFT saves the new names. These renames fit the shapes; check "
                f"them, and put them first: {', '.join(map(repr, renames))}"
            )
        return (
            "the base has no layer of that name. Rename the adapter's leaves to the base's names, "
            "or Drop those that are for another model"
        )

    def parts(self, name: str) -> list[str]:
        """Lists the leaves of the adapters that go into the result `name`."""
        return [
            part
            for adapter in self._updates.get(name, [])
            for part in adapter.parts
            if (part == adapter.bias) == (name != self._weights[adapter])
        ]

    def fold(self, name: str) -> dict[str, Leaf]:
        """Returns a leaf with its updates added."""
        leaf, precision = self._leaves[self.versions[name][0]], self._context.precision
        self._require_no_rival(name, leaf)
        updates = self._updates.get(name)
        if not updates:
            return {name: leaf}
        if len(updates) > 1:
            names = quoted([update.a for update in updates])
            raise MisfitError(f"it has several adapters: {names}. Drop all but one first")
        if not is_wide_float(leaf):
            raise MisfitError(f"it holds {leaf.dtype_name} codes. Put Dequantize() first")
        (adapter,) = updates
        a, b = self._leaves[adapter.a], self._leaves[adapter.b]
        if min(len(a.shape), len(b.shape)) < 2 or not a.size:
            raise MisfitError(f"its factors, of shapes {a.shape} and {b.shape}, are no matrices")
        scale = self._scale_of(adapter, a.shape[0 if adapter.pytorch else -1])
        result: Leaf
        if name == self._weights[adapter]:
            result = self._factors.add(name, scale, precision)
        else:
            bias = self._leaves[str(adapter.bias)]
            if bias.shape != leaf.shape:
                raise MisfitError(f"its shape {leaf.shape} is not the adapter's, {bias.shape}")
            result = Affine([leaf, Affine([bias], precision, scale)], precision)
        return {name: rounded(result, leaf.dtype_name, precision, name)}

    def _require_no_rival(self, name: str, leaf: Leaf) -> None:
        """Raises if a module that the adapter saved whole may be in the base by another name."""
        if not is_from_peft(self.versions[name][-1]) or _NEW_HEAD.fullmatch(name):
            return
        if name.endswith(".bias") and f"{name.removesuffix('bias')}weight" in self.versions:
            return  # Any two biases may be alike, so its weight decides.
        for other, (stored, *_) in self.versions.items():
            untouched = not is_from_peft(stored) and not EMBEDDING.fullmatch(other)
            if untouched and self._leaves[stored].shape == leaf.shape and _alike_keys(name, other):
                raise MisfitError(
                    f"the base has no {quoted([name])} for it to replace, but has "
                    f"{quoted([stored])} of the same shape. Transformers 5 renames some models as "
                    "it loads them. Rename it to 'base_model.model.' and the base's name, or if it "
                    f"is new, to {quoted([name])}"
                )

    def _scale_of(self, adapter: Adapter, rank: int) -> float:
        if self._scale is not None:
            return self._scale
        if adapter.alpha:
            leaf = self._leaves[adapter.alpha]
            leaf.require_values(adapter.alpha)
            alpha = float(leaf.read().flat[0]) if leaf.size == 1 else math.nan
            if not math.isfinite(alpha):
                raise MisfitError(f"{quoted([adapter.alpha])} is no number. Give FoldLora a scale")
            return alpha / rank
        if adapter.scaled:
            return 1
        if not self._config:
            raise MisfitError(
                "no adapter_config.json gives the update's scale. "
                f"Give FoldLora scale=alpha / {rank}, or scale=1 if the model had no alpha"
            )
        module = unwrapped(self._context.stored_name(adapter.a)).rpartition(".lora_")[0]
        return adapter_config.scale_of(self._config, module, rank)


def _bias_of(weight: str) -> str:
    return re.sub(r"[^./]+\Z", "bias", weight)


def _alike_keys(name: str, other: str) -> bool:
    """Says whether two names have the same last key, and the same numbers as keys."""
    keys = r"(?<![^.])[0-9]+(?=\.)|[^.]+\Z"
    return re.findall(keys, name) == re.findall(keys, other)
