"""`FoldLora`: adds low-rank updates to the weights that they were trained for."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted
from paramtree._numerics.arithmetic import Affine, is_wide_float, rounded
from paramtree._rules.basic.arguments import number
from paramtree._rules.basic.layouts import MisfitError
from paramtree._rules.basic.preparation import Context, Folding, Step, refused
from paramtree._rules.folding import adapter_config
from paramtree._rules.folding.adapters import Adapter, BaseNames, adapters, is_from_peft, unwrapped
from paramtree._rules.folding.factors import Factors, add_product

_VARIANT_LEAVES = {
    "lora_magnitude_vector": "DoRA",
    "lora_m": "DoRA",
    "lora_E": "AdaLoRA",
    "trainable_tokens_delta": "trainable tokens",
}
_VARIANT_LEAF = re.compile(rf"(?<![^./])({'|'.join(_VARIANT_LEAVES)})(?![^./])")
_TOKEN_EMBEDDING = re.compile(r"(embed_tokens|wte|word_embeddings|shared)\.weight\Z")


@dataclasses.dataclass(frozen=True, repr=False)
class FoldLora(Folding):
    """Adds each LoRA update to its weight, and uses up the factors.

    It reads PEFT's adapters, laid over their base model with `overlay`, and `lora_a` and `lora_b`
    as JAX libraries keep them. The results have the base model's names, and whole modules that an
    adapter saves replace the base model's. Variants such as DoRA are refused by name.

    Args:
        pattern: A regex for the names of the weights.
        scale: What each update is multiplied by, which is usually alpha / rank. By default it
            comes from PEFT's `adapter_config.json`, and without that file it must be given.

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
        folder = _Folder(context, self.scale)
        if refusal := folder.refusal():
            yield refusal
            return
        versions = folder.versions()
        for name, (current, *replaced) in versions.items():
            updates = folder.updates.get(name, [])
            parts = [x for update in updates for x in folder.parts(update, name)]
            if (updates or current != name) and self._selects(name, current, *parts):
                make = functools.partial(folder.fold, name, current, updates)
                self._warn_if_moved_apart(context, [current, *parts])
                yield Step([current, *parts], make, replaced)
                if (updates or replaced) and folder.may_be_tied(name, versions):
                    context.warn(
                        f"The adapter changes {quoted([name])}, and the base stores no head. If "
                        "the head is tied to it, then it changes too, which it did not under PEFT."
                    )
        for adapter in folder.adapters:
            fault = folder.fault(adapter)
            if fault and self._selects(f"{adapter.module}weight", *adapter.parts):
                yield refused([name for name in adapter.parts if name in context.leaves], fault)


class _Folder:
    """Matches one checkpoint's adapters with its weights, and folds them."""

    def __init__(self, context: Context, scale: float | None) -> None:
        self._context, self._leaves, self._scale = context, context.leaves, scale
        self._config = context.metadata.get("adapter_config") or {}
        self.adapters = adapters(self._leaves)
        self._bases = BaseNames(self._leaves, [adapter.module for adapter in self.adapters])
        self._factors = Factors(self._leaves, self.adapters, self._config.get("fan_in_fan_out"))
        self.updates: dict[str, list[Adapter]] = defaultdict(list)
        """The adapters that add to each weight or bias, by its resulting name."""
        for adapter in self.adapters:
            if adapter.weight and not self.fault(adapter):
                self.updates[self._result(adapter.weight)].append(adapter)
                if adapter.bias:
                    self.updates[self._bias_of(adapter)].append(adapter)

    def refusal(self) -> Step | None:
        """Returns a step that fails, if the adapter is of a kind that folding would get wrong."""
        marks = [m for m in map(_VARIANT_LEAF.search, self._leaves) if m]
        kind = adapter_config.variant(self._config)
        if not (self._leaves and (kind or marks)):
            return None
        reason = (
            f"the adapter uses {kind or _VARIANT_LEAVES[marks[0][1]]}, which FoldLora would get "
            "wrong. Merge it with the library that trained it, as PEFT's merge_and_unload() does"
        )
        names = [*(m.string for m in marks), *filter(is_from_peft, self._leaves), *self._leaves]
        return refused(names[:1], reason)

    def fault(self, adapter: Adapter) -> str | None:
        """Says which leaf an adapter lacks, if any."""
        if absent := [name for name in adapter.parts if name not in self._leaves]:
            return f"there is no {quoted(absent)} to go with it"
        if adapter.weight is None:
            return "there is no weight to add it to. Pass overlay(base, adapter), with its own base"
        if adapter.bias and not self._bases.has(self._bias_of(adapter)):
            return "it has a bias, and the base layer has none to add that to"
        return None

    def may_be_tied(self, name: str, names: Collection[str]) -> bool:
        """Says whether a leaf is the token embedding of a language model that stores no head."""
        return (
            adapter_config.may_have_tied_head(self._config)
            and not self._config.get("ensure_weight_tying")
            and bool(_TOKEN_EMBEDDING.search(name))
            and not any("lm_head" in other or "embed_out" in other for other in names)
        )

    def _result(self, name: str) -> str:
        return self._bases.spelling(name) if is_from_peft(name) else unwrapped(name)

    def _bias_of(self, adapter: Adapter) -> str:
        return re.sub(r"[^./]+\Z", "bias", self._result(adapter.weight or ""))

    def parts(self, adapter: Adapter, name: str) -> list[str]:
        """Lists the leaves of an adapter that go into the result `name`."""
        return adapter.parts[2:] if name == self._bias_of(adapter) else adapter.parts[:2]

    def versions(self) -> dict[str, list[str]]:
        """Lists the stored leaves for each resulting name, with the adapter's own copy first."""
        factors = {name for adapter in self.adapters for name in adapter.parts}
        found = defaultdict(list)
        for name in self._leaves if self.adapters else ():
            if name not in factors:
                found[self._result(name.replace(".original_module.", "."))].append(name)
        for names in found.values():
            names.sort(key=lambda name: (".original_module." in name, not is_from_peft(name)))
        return found

    def fold(self, name: str, current: str, updates: Sequence[Adapter]) -> dict[str, Leaf]:
        """Returns the leaf `current` with its updates added."""
        leaf, precision = self._leaves[current], self._context.precision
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
        if name == self._bias_of(adapter):
            bias = self._leaves[adapter.parts[2]]
            if bias.shape != leaf.shape:
                raise MisfitError(f"its shape {leaf.shape} is not the adapter's, {bias.shape}")
            result = Affine([leaf, Affine([bias], precision, scale)], precision)
        else:
            result = add_product(leaf, *self._factors.of(adapter, leaf.shape), scale, precision)
        return {name: rounded(result, leaf.dtype_name, precision, name)}

    def _scale_of(self, adapter: Adapter, rank: int) -> float:
        if self._scale is not None:
            return self._scale
        if not self._config:
            raise MisfitError(
                "there is no adapter_config.json to give the update's scale. "
                f"Give FoldLora scale=alpha / {rank}, or scale=1 if the model had no alpha"
            )
        module = unwrapped(self._context.stored_name(adapter.a)).rpartition(".lora_")[0]
        return adapter_config.scale_of(self._config, module, rank)
