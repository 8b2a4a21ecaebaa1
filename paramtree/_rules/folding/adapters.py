"""Recognises LoRA factors by their names, and finds the weights that they belong to."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from paramtree._core.leaves.leaf import Leaf

_FACTOR = re.compile(
    r"(?P<stem>(?:.*[./_])?)lora_(?P<embedding>embedding_)?(?P<letter>[aAbB])"
    r"(?P<adapter>[./](?!(?:weight|kernel|bias)\Z)[^./]+)?(?P<key>[./](?:weight|kernel))?"
)
_PEFT_ROOT = re.compile(r"(?<![^/])base_model\.model\.")
_WRAPPER = re.compile(
    r"(?<![^./])(?:base_(?:layer|module)[./](?=[^./]+\Z|out_proj\.)|modules_to_save\.[^./]+\.)"
)
_WEIGHT_KEYS = ("weight", "kernel", "w", "embedding", "in_proj_weight")


class Adapter(NamedTuple):
    """The two factors of one layer's update."""

    a: str
    b: str
    bias: str | None
    """The bias of the second factor."""
    module: str
    """The start of the layer's names, without the wrappers' keys."""
    weight: str | None
    """The base model's leaf that the update is added to, if it is there."""
    embedding: bool
    pytorch: bool
    """Whether `a` is (rank, inputs) and `b` is (outputs, rank), rather than their transposes."""

    @property
    def parts(self) -> list[str]:
        """The adapter's own leaves."""
        return [self.a, self.b, *filter(None, [self.bias])]


def unwrapped(name: str) -> str:
    """Takes the keys that PEFT and `nnx.LoRA` add out of a name.

    >>> unwrapped("base_model.model.h.0.fc.base_layer.weight")
    'h.0.fc.weight'
    """
    return _WRAPPER.sub("", _PEFT_ROOT.sub("", name, 1))


def is_from_peft(name: str) -> bool:
    """Says whether a name is one of a PEFT model's, rather than of its base."""
    return bool(_PEFT_ROOT.search(name))


def adapters(leaves: Mapping[str, Leaf]) -> list[Adapter]:
    """Finds the LoRA factors among some leaves. One of a pair may be absent."""
    matches = [m for name in leaves if "lora_" in name and (m := _FACTOR.fullmatch(name))]
    if not matches:
        return []
    bases = BaseNames(leaves, [unwrapped(match["stem"]) for match in matches])
    found = {}
    for match in matches:
        name, at, key = match.string, match.start("letter"), match["key"] or ""
        a, b = (name[:at] + x + name[at + 1 :] for x in ("ab" if name[at].islower() else "AB"))
        bias = b.removesuffix(key[1:]) + "bias"
        module = unwrapped(match["stem"])
        found[a] = Adapter(
            a=a,
            b=b,
            bias=bias if key and bias in leaves else None,
            module=module,
            weight=bases.weight_of(module),
            embedding=bool(match["embedding"]),
            pytorch=key[1:] == "weight" or (a[at] == "A" and not key),
        )
    return list(found.values())


class BaseNames:
    """Finds the base model's leaves by the names that an adapter has for them.

    A base model may be saved with or without its outermost key, such as GPT-2's `transformer.`.
    The spelling that places the most of the adapter's `modules` holds for all of them.
    """

    def __init__(self, names: Collection[str], modules: Collection[str]) -> None:
        # Where the adapter has saved its own copy of a leaf, that one comes last, and wins.
        self._stored = {unwrapped(name): name for name in sorted(names, key=is_from_peft)}
        self._outer = ("", "")
        if not all(map(self.weight_of, modules)):
            ours, theirs = _outermost(modules), _outermost(self._stored)
            placed = {}
            for outer in [("", ""), *((x, "") for x in ours), *(("", x) for x in theirs)]:
                self._outer = outer
                placed[outer] = sum(bool(self.weight_of(module)) for module in modules)
            best = [outer for outer, count in placed.items() if count == max(placed.values())]
            self._outer = best[0] if len(best) == 1 else ("", "")

    def spelling(self, name: str) -> str:
        """Returns the name that the base model has, or would have, for an adapter's name."""
        name = unwrapped(name)
        removed, added = self._outer
        respelled = added + name.removeprefix(removed)
        return respelled if removed or respelled in self._stored else name

    def has(self, name: str) -> bool:
        """Says whether there is a leaf of this name, once the wrappers' keys are left out."""
        return name in self._stored

    def weight_of(self, module: str) -> str | None:
        """Returns the stored name of the weight that a layer's factors belong to."""
        names = map(self.spelling, _weight_names(module))
        return next((self._stored[name] for name in names if name in self._stored), None)


def _outermost(names: Collection[str]) -> list[str]:
    return sorted({match[0] for name in names if (match := re.match(r"[^./]+\.", name))})


def _weight_names(module: str) -> Iterator[str]:
    if module.endswith("_"):  # As in `kernel_lora_a`.
        yield module[:-1]
    else:
        for layer in (module, re.sub(r"(?<![^./])lora[./]\Z", "", module)):
            yield from (layer + key for key in _WEIGHT_KEYS)
