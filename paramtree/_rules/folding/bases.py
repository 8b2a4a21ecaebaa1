"""Finds the leaves of a base model by the names that an adapter has for them.

The two often differ. A base may be saved without its outermost key, such as GPT-2's
`transformer.`. kohya writes `_` for every dot, and numbers SDXL's blocks otherwise than Diffusers.
And Transformers 5 renames many models as it loads them, so that PEFT saves an adapter under the
new names, while the base on disk has the old ones.
"""

import difflib
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from paramtree._core.leaves.leaf import Leaf
from paramtree._rules.basic.rules import Rename
from paramtree._rules.folding.adapters import PEFT_PREFIX, Adapter, is_from_peft, unwrapped

EMBEDDING = re.compile(
    r"(.*\.)?(shared|embed_tokens|tokens_embed|wte|(word_|tok_)?embeddings?|embed_in)\.weight"
)
HEAD = re.compile(
    r"((.*\.)?(\w*lm_head(\.decoder|\.out_proj)?|(predictions|head|mlm_score)\.decoder|proj_out|embed_out"
    r"|vocab_projector|output_projection|pred_layer\.proj)|decoder|output|lm_loss)\.weight"
)
"""What Transformers calls a table of tokens, and the head that may be tied to it."""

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
_UNET_LAYER = re.compile(
    r"(?:(down|up)_blocks\.(\d+)|mid_block)\.(resnets|attentions|\w+samplers)\.(\d+)\.(\w+)"
)
_RESNET_KEYS = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_NUMBER = re.compile(r"(?<![^./])[0-9]+(?![^./])")
_MOST_RENAMES = 12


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
        layers = {name: _UNET_LAYER.search(name) for name in self._base}
        depth = len({x[4] for x in layers.values() if x and x[1] == "up"})
        for name, layer in layers.items():
            found[_one_spelling(name)].append(name)
            if layer:
                for other in _in_stabilitys_unet(layer, depth):
                    found[_one_spelling(name.replace(layer[0], other))].append(name)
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


def _in_stabilitys_unet(layer: re.Match[str], depth: int) -> list[str]:
    """Lists the possible names for a layer of Diffusers' UNet, whose up blocks have `depth`."""
    side, block, kind, number, key = layer.groups()
    at, is_attention, first = int(number), int(kind == "attentions"), int(block or 0) * depth
    key = _RESNET_KEYS.get(key, key)
    if side is None:
        return [f"middle_block.{2 * at + is_attention}.{key}"]
    if kind == "downsamplers":
        return [f"input_blocks.{first + depth}.0.op"]
    if kind == "upsamplers":  # It follows the attention, if there is any.
        return [f"output_blocks.{first + depth - 1}.{place}.conv" for place in (1, 2)]
    if side == "down":
        return [f"input_blocks.{first + at + 1}.{is_attention}.{key}"]
    return [f"output_blocks.{first + at}.{is_attention}.{key}"]


def _outermost(names: Collection[str]) -> list[str]:
    return sorted({key for name in names for key in re.findall(r"^[^./]+\.", name)})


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
    """Drafts rules that give PEFT's lost factors the names of `weights`, for an error to show.

    Each goes to the most similar name that has its numbers and its shape. Returns no rules unless
    all have such a name.
    """
    free = defaultdict(list)
    for name in weights:
        free[*_NUMBER.findall(name), *leaves[name].shape[:2]].append(name.removesuffix("weight"))
    kinds = {_NUMBER.sub("0", adapter.a): adapter for adapter in lost}
    if len(kinds) > _MOST_RENAMES:
        return []
    pairs = []
    for adapter in kinds.values():
        outputs, inputs = leaves[adapter.b].shape[:1], leaves[adapter.a].shape[1:2]
        for module in free[*_NUMBER.findall(adapter.module), *outputs, *inputs]:
            spellings = _one_spelling(adapter.module), _one_spelling(module)
            pairs.append((difflib.SequenceMatcher(None, *spellings).ratio(), adapter.a, module))
    chosen: dict[str, str] = {}
    for _, factor, module in sorted(pairs, reverse=True):
        if factor not in chosen and module not in chosen.values():
            chosen[factor] = module
    return [_rename(*pair) for pair in sorted(chosen.items())] if len(chosen) == len(kinds) else []


def _rename(factor: str, module: str) -> Rename:
    """Renames the leaves of an adapter, and those of the same one in all other layers."""
    literals = _NUMBER.split(factor.rpartition("lora_")[0])
    new = _NUMBER.split(PEFT_PREFIX + module.replace("\\", r"\\"))
    return Rename(
        r"(\d+)".join(map(re.escape, literals)) + "(.*)",
        "".join(rf"{literal}\g<{at}>" for at, literal in enumerate(new, 1)),
    )
