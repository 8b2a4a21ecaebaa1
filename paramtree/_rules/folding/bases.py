"""Finds the leaves of a base model by the names that an adapter has for them.

The two often differ. A base may be saved without its outermost key, such as GPT-2's
`transformer.`. kohya writes `_` for every dot. And Transformers 5 renames many models as it loads
them, so that PEFT saves an adapter under the new names, while the base on disk has the old ones.
"""

import difflib
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from paramtree._core.leaves.leaf import Leaf
from paramtree._rules.basic.rules import Rename
from paramtree._rules.folding.adapters import Adapter, is_from_peft, unwrapped

_WEIGHT_KEYS = ("weight", "kernel", "w", "embedding", "in_proj_weight")
_SYNONYMS = {
    "model_diffusion_model": "unet_",
    "cond_stage_model_transformer": "text_encoder_",
    "vision_tower_vision_model": "vision_tower_",
    "(?:language_|text_)?model": "",
    "embed_out": "lm_head_",
    "encoder_layer": "layers_",
    "(?:attention|self)_query": "q_proj_",
    "(?:attention|self)_key": "k_proj_",
    "(?:attention|self)_value": "v_proj_",
    "attention_output_dense": "attention_o_proj_",
    "intermediate_dense": "mlp_fc1_",
    "output_dense": "mlp_fc2_",
}
"""Runs of keys that libraries spell in two ways, each with the one spelling that is compared."""
_SYNONYM = re.compile("|".join(rf"(?<![^_])({keys})_" for keys in _SYNONYMS))
_MOST_RENAMES = 8


class BaseNames:
    """A checkpoint's leaves other than the factors, by the names that they have once folded."""

    def __init__(self, names: Collection[str], modules: Collection[str]) -> None:
        self._base = {unwrapped(name) for name in names if not is_from_peft(name)}
        self._outer = ("", "")
        """The key to take from the start of the adapter's names, and the key to put there."""
        if self._base and not all(self._place(_weight_names(x)) for x in modules):
            self._choose_outer(modules)
        self.versions: dict[str, list[str]] = defaultdict(list)
        """The stored leaves for each name, with the adapter's own copy first."""
        present = set(names)
        for name in names:
            # PEFT can save a bias twice, once under a wrapper that has lost its adapter's name.
            copy = name.replace(".modules_to_save.", ".")
            self.versions[self._result(copy if copy in present else name)].append(name)
        for stored in self.versions.values():
            stored.sort(key=lambda name: (".original_module." in name, not is_from_peft(name)))

    def _choose_outer(self, modules: Collection[str]) -> None:
        """Adopts the outermost key that places the most modules, for all of them."""
        ours, theirs = _outermost(modules), _outermost(self._base)
        placed = {}
        for outer in [("", ""), *((x, "") for x in ours), *(("", x) for x in theirs)]:
            self._outer = outer
            placed[outer] = {self._place(_weight_names(module)) for module in modules} - {None}
        most = max(map(len, placed.values()))
        best = [outer for outer, weights in placed.items() if len(weights) == most]
        self._outer = best[0] if all(placed[x] == placed[best[0]] for x in best) else ("", "")

    @functools.cached_property
    def _by_spelling(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self._base:
            found[_one_spelling(name)].append(name)
        return found

    def _place(self, names: Sequence[str]) -> str | None:
        """Returns the base's name for the first of these that it has, in any one spelling."""
        removed, added = self._outer
        names = [added + name.removeprefix(removed) for name in names]
        if exact := [name for name in names if name in self._base]:
            return exact[0]
        alike = (self._by_spelling.get(_one_spelling(name), []) for name in names)
        return next((found[0] for found in alike if len(found) == 1), None)

    def _result(self, stored: str) -> str:
        name = unwrapped(stored)
        if name in self._base or not is_from_peft(stored):
            return name
        return self._place([name]) or name.removeprefix(self._outer[0])

    def weight_of(self, module: str) -> str | None:
        """Returns the resulting name of the weight that a layer's factors belong to."""
        names = _weight_names(module)
        own = (name.removeprefix(self._outer[0]) for name in names)
        return self._place(names) or next((name for name in own if name in self.versions), None)


def _one_spelling(name: str) -> str:
    spellings = list(_SYNONYMS.values())
    return _SYNONYM.sub(lambda x: spellings[(x.lastindex or 1) - 1], re.sub("[./]", "_", name))


def _outermost(names: Collection[str]) -> list[str]:
    return sorted({match[0] for name in names if (match := re.match(r"[^./]+\.", name))})


def _weight_names(module: str) -> list[str]:
    if module.endswith("_"):  # As in `kernel_lora_a`.
        return [module[:-1]]
    if match := re.fullmatch(r"(.*/|)_LoRAEinsum_(\w+)/", module):  # The gemma library's wrapper.
        return [match[1] + ("w" if match[2].isdecimal() else match[2])]
    layers = dict.fromkeys([module, re.sub(r"(?<![^./])lora[./]\Z", "", module)])
    return [layer + key for layer in layers for key in _WEIGHT_KEYS]


def likely_renames(
    leaves: Mapping[str, Leaf], lost: Sequence[Adapter], weights: Collection[str]
) -> list[Rename]:
    """Drafts rules that give lost adapters the names of `weights`, for an error to show.

    Each goes to the most similar name that has its numbers and its shape. Returns no rules unless
    all have such a name.
    """
    free = defaultdict(list)
    for name in weights:
        free[_numbers(name), *sorted(leaves[name].shape[:2])].append(name.removesuffix("weight"))
    kinds = {re.sub("[0-9]+", "0", adapter.a): adapter for adapter in lost}
    if len(kinds) > _MOST_RENAMES:
        return []
    renames = []
    for adapter in kinds.values():
        sides = sorted([*leaves[adapter.a].shape[1:2], *leaves[adapter.b].shape[:1]])
        choices = free[_numbers(adapter.module), *sides]
        for new in difflib.get_close_matches(adapter.module, choices, 1, 0):
            choices.remove(new)
            renames.append(_rename(adapter, new))
    return renames if len(renames) == len(kinds) else []


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(key for key in re.split("[./_]", name) if key.isdecimal())


def _rename(adapter: Adapter, module: str) -> Rename:
    """Renames the leaves of an adapter, and those of the same one in all other layers."""
    number = r"(?<![^./_])[0-9]+(?=[./_]|\\)"
    stem = re.sub(r"lora[_.][^./]+(\.[^./]+)*\Z", "", adapter.a[1:])
    pattern = re.sub(number, lambda _: r"(\d+)", re.escape(adapter.a[0] + stem))
    groups: Iterator[str] = (rf"\g<{at}>" for at in range(1, pattern.count(r"(\d+)") + 2))
    root = "base_model.model." if is_from_peft(adapter.a) else ""
    new = re.sub(number, lambda _: next(groups), module.replace("\\", r"\\"))
    return Rename(f"{pattern}(.*)", root + new + next(groups))
