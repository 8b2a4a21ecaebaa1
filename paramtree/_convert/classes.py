"""Asks Transformers, if it is installed, which weights a configuration calls for.

Only it knows the weights of every class and option. It takes seconds to import, so it is asked only
about an export that differs from its original in more than values.
"""

import contextlib
import importlib.util
import json
from typing import Any, NamedTuple

from paramtree._convert import ties
from paramtree._convert.original import Config, Leaves, is_buffer
from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.names.names import quoted

_LIBRARIES = ("torch", "transformers")


class ModelClass(NamedTuple):
    """A model without values. Its weights are by name, and tied names have the same tensor."""

    loaded: dict[str, Any]
    saved: dict[str, Any]
    """The weights as they are stored, which from version 5 on may be under other names."""
    prefix: str
    """The key of its body. A body that was saved alone lacks it."""

    def loaded_name(self, stored: str) -> str | None:
        """Returns what a stored weight is called in the model, unless loading changes it."""
        for name in (stored, self.prefix + stored, stored.removeprefix(self.prefix)):
            if name in self.loaded:
                return name
            if name in self.saved:
                renamed = [x for x, weight in self.loaded.items() if weight is self.saved[name]]
                new = [x for x in renamed if x not in self.saved]
                return new[0] if new else None
        return None


def class_of(config: Config) -> ModelClass | None:
    """Builds a configuration's model, or returns None if Transformers or its class is not there."""
    names = config.get("architectures")
    if not (names and all(map(importlib.util.find_spec, _LIBRARIES))):
        return None
    torch, transformers = map(importlib.import_module, _LIBRARIES)
    kind = getattr(transformers, str(names[0]), None)
    if kind is None:
        return None
    try:
        with torch.device("meta"):
            model = kind(kind.config_class.from_dict(json.loads(json.dumps(config))))
    except ImportError:  # The class needs a further package.
        return None
    except Exception as error:  # Each model checks its configuration in its own way.
        cause = " ".join(str(error).split())[:300]
        raise UsageError(f"Transformers refuses the configuration: {cause}") from None
    loaded = model.state_dict(keep_vars=True)
    renaming = getattr(transformers.modeling_utils, "revert_weight_conversion", None)
    saved = renaming(model, dict(loaded)) if renaming else loaded
    return ModelClass(loaded, saved, f"{model.base_model_prefix}.")


class _Misfits(NamedTuple):
    """What keeps leaves from loading into a class. Each is by name, with the end of a sentence."""

    lacking: dict[str, str]
    wrong: dict[str, str]
    ignored: dict[str, str]


def misfits(
    model: ModelClass, leaves: Leaves, config: Config, original: Leaves, old_config: Config
) -> list[str]:
    """Says what would go wrong in loading the leaves, that does not in loading the original.

    An original may have old names that Transformers translates, or the head of another class.
    """
    lacking, wrong, ignored = _compare(model, leaves, config)
    old_model = None
    if original and (lacking or wrong or ignored):
        with contextlib.suppress(UsageError):
            old_model = class_of(old_config)
    old = _compare(old_model, original, old_config) if old_model else _Misfits({}, {}, {})
    keeps_old_names = all(x in leaves and leaves[x].shape == original[x].shape for x in old.ignored)
    excused = {*old.wrong.values(), *old.ignored.values()}
    if keeps_old_names:
        excused |= set(old.lacking.values())
    if config["architectures"] != old_config.get("architectures"):
        old_head = [x for x in original if not x.startswith(model.prefix)]
        if len(old_head) < len(original):
            excused |= {ignored[name] for name in old_head if name in ignored}
    return [x for x in (*wrong.values(), *lacking.values(), *ignored.values()) if x not in excused]


def require_body(leaves: Leaves, config: Config) -> None:
    """Holds leaves against the body of a `model_type`, for a configuration that names no class.

    Any other leaf may be a head's. If none is the body's, they are not meant for Transformers.
    """
    if "model_type" not in config or not all(map(importlib.util.find_spec, _LIBRARIES)):
        return
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    name = auto.MODEL_MAPPING_NAMES.get(str(config["model_type"]))
    model = class_of({**config, "architectures": [name]}) if isinstance(name, str) else None
    if model:
        lacking, wrong, ignored = _compare(model, leaves, config)
        faults = [*wrong.values(), *(lacking[x] for x in lacking if "pooler" not in x)]
        faults += [ignored[x] for x in ignored if x.startswith(model.prefix)]
        if faults and len(ignored) < len(leaves):
            raise MismatchError(f"{name} {faults[0]}. Check the rules, and `config`.")


def _compare(model: ModelClass, leaves: Leaves, config: Config) -> _Misfits:
    """Holds leaves against the class's weights, under whichever of their two namings fits best."""
    given = {name.removeprefix(model.prefix): leaf for name, leaf in leaves.items()}
    tries = []
    for weights in (model.saved, model.loaded):
        found, ties_of = _Misfits({}, {}, {}), dict[int, list[str]]()
        for name, weight in weights.items():
            ties_of.setdefault(id(weight), []).append(name)
        for names in ties_of.values():
            shape = tuple(weights[names[0]].shape)
            stored = [x for x in (name.removeprefix(model.prefix) for name in names) if x in given]
            needs = f"needs {quoted([(stored or names)[0].removeprefix(model.prefix)])}"
            if not stored:
                if not is_buffer(names[0], shape):
                    found.lacking[names[0]] = f"{needs} of shape {shape}, which the source lacks"
            elif given[stored[0]].shape != shape:
                found.wrong[names[0]] = f"{needs} of shape {shape}, not {given[stored[0]].shape}"
            elif config.get("model_type") not in ties.T5_FAMILY:
                apart = [x for x in stored[1:] if not ties.equal(given[x], given[stored[0]])]
                if apart:
                    found.wrong[names[0]] = f"{needs} to equal {quoted(apart)}. {ties.UNTIE}"
        known = {name.removeprefix(model.prefix) for name in weights}
        for name, leaf in leaves.items():
            if not (name.removeprefix(model.prefix) in known or is_buffer(name, leaf.shape)):
                found.ignored[name] = f"would ignore {quoted([name])}"
            elif model.prefix + name in leaves and name not in weights:
                found.wrong[name] = f"would load only one of {quoted([name, model.prefix + name])}"
        tries.append(found)
    return min(tries, key=lambda found: sum(map(len, found)))


def with_prefix(model: ModelClass, leaves: Leaves) -> Leaves:
    """Puts the body's key before its names, without which Transformers 4 ignores a head."""
    names = {*model.saved, *model.loaded}
    if names.isdisjoint(leaves):  # A body alone is loaded with the key or without it.
        return leaves
    if not any(name not in names and model.prefix + name in names for name in leaves):
        return leaves
    return {
        name if name in names else model.prefix + name.removeprefix(model.prefix): leaf
        for name, leaf in leaves.items()
    }
