"""Checks the numbers of a configuration against the weights, whatever the architecture.

The original folder is taken to be sound. So each size in which the weights differ from the
original's must follow from a number that differs in the configuration, and the other way round:

    wte.weight  (50257, 768) -> (50304, 768)        vocab_size  50257 -> 50304
"""

import json
import re
from collections.abc import Mapping

from paramtree._convert.original import Config, Leaves
from paramtree._core.errors import MismatchError
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import quoted
from paramtree._numerics.arithmetic import is_wide_float

_COUNT = re.compile(r"(n|num)_(\w+_)?(layers?|blocks|experts)|(en|de)coder_layers|depth")
SIZE = re.compile(
    rf"{_COUNT.pattern}|(\w+_)?(vocab|hidden|intermediate)_size|n_(embd|inner|positions)"
    r"|d_(model|ff)|(\w+_)?ffn_dim|num_labels|num_key_value_heads|r"
)
"""The keys that always decide the size of some weight."""

_POSITIONS = re.compile(r".*(position_embeddings|embed_positions)\.weight")
_TABLE = re.compile(r"(.*\.)?(embed_(tokens|in|out)|wte|word_embeddings|shared|lm_head)\.weight")
_SPARE_ROWS = (0, 1, 2, 8)  # How many more rows a table may have than its key says.
_LAYERS = -1  # Stands for an axis where a length is that of a list of layers.

Key = tuple[str, ...]


def explained(leaves: Leaves, config: Config, original: Leaves, old_config: Config) -> set[str]:
    """Returns the names in which the leaves may differ from the original, given the configuration.

    Raises:
        MismatchError: If the leaves contradict a number in the configuration.
    """
    old, new = _numbers(old_config), _numbers(config)
    moved = {key: value for key, value in new.items() if value != old.get(key)}
    before, after = _lengths(original), _lengths(leaves)
    names, used = set(), set()
    for (name, axis), length in after.items():
        was = before.get((name, axis), length)
        if was == length:
            continue
        keys = [key for key in old | new if axis != _LAYERS or _COUNT.fullmatch(key[-1])]
        causes = {x for x in keys if x in moved and _follows(was, length, x, old, moved[x])}
        suspects = [key for key in keys if old.get(key) == was]
        if causes and axis == _LAYERS:
            layers = tuple(f"{name}{at}." for at in range(*sorted((was, length))))
            names |= {x for x in (*leaves, *original) if x.startswith(layers)}
            _require_whole(leaves, name, was, length)
        elif causes:
            names.add(name)
        elif suspects and (axis == _LAYERS or leaves[name].size != original[name].size):
            key = min(suspects, key=lambda key: (not SIZE.fullmatch(key[-1]), -len(key)))
            raise _contradiction(key, new.get(key, was), name, axis, length)
        used |= causes
    has_positions = any(map(_POSITIONS.fullmatch, original))
    for key, value in moved.items():
        is_size = SIZE.fullmatch(key[-1]) or (has_positions and "position_emb" in key[-1])
        if is_size and key in old and original:
            _require_followed(key, value, key in used, old, after)
        if _COUNT.fullmatch(key[-1]) and len(config.get("layer_types") or ()) == old.get(key):
            raise MismatchError(f'config.json needs {value} "layer_types". Pass them in `config`.')
    _require_vocabulary(leaves, new)
    return names


def _numbers(config: Config, prefix: Key = ()) -> dict[Key, int]:
    """Lists the whole numbers of a configuration, by their paths."""
    found: dict[Key, int] = {}
    if "model_type" in config and not prefix:
        found["num_labels",] = len(config.get("id2label") or range(2))
    for key, value in config.items():
        if isinstance(value, dict) and key != "label2id":
            found |= _numbers(value, (*prefix, key))
        elif type(value) is int and value > 0 and not key.endswith("_id"):
            found[*prefix, key] = value
    return found


def _lengths(leaves: Leaves) -> dict[tuple[str, int], int]:
    """Lists the length of each leaf's axes, and of each list of layers, such as `model.layers.`."""
    found: dict[tuple[str, int], int] = {}
    for name, leaf in leaves.items():
        found |= {(name, axis): length for axis, length in enumerate(leaf.shape)}
        for number in re.finditer(r"(?<=\.)[0-9]{1,4}(?=\.)", name):
            layers = name[: number.start()], _LAYERS
            found[layers] = max(found.get(layers, 0), int(number[0]) + 1)
    return found


def _follows(was: int, length: int, key: Key, old: Mapping[Key, int], value: int) -> bool:
    """Says whether a length has changed as it would if it were made from the number at `key`."""
    if key not in old:  # It had its default, unless it belongs in an inner configuration.
        return length == value and not any(other[-1] == key[-1] for other in old)
    in_proportion = length * old[key] == was * value and not max(was, old[key]) % min(was, old[key])
    spare = was - old[key]
    return in_proportion or (spare in _SPARE_ROWS and length == value + spare)


def _require_whole(leaves: Leaves, layers: str, was: int, count: int) -> None:
    """Refuses a new layer whose weights are not those of some old one."""

    def weights(at: int) -> dict[str, Shape]:
        start = f"{layers}{at}."
        return {x.removeprefix(start): leaves[x].shape for x in leaves if x.startswith(start)}

    old = [weights(at) for at in range(was)]
    for at in range(was, count):
        if weights(at) not in old:
            raise MismatchError(
                f"The new layer {quoted([f'{layers}{at}'])} does not have the weights that an old "
                "one has. Check its names and shapes."
            )


def _require_followed(
    key: Key, value: int, used: bool, old: Mapping[Key, int], lengths: Mapping[tuple[str, int], int]
) -> None:
    """Refuses a size in the configuration that no weight has taken, or only some."""
    stale = [place for place, length in lengths.items() if length == old[key]]
    # A length that another key accounts for, as three heads' worth would, shows nothing.
    others = {x * times for other, x in old.items() if other != key for times in (1, 2, 3, 4)}
    if stale and old[key] not in others | {1, 2, 3, 4}:
        raise _contradiction(key, value, *stale[0], old[key])
    if not used and key != ("num_labels",):
        raise MismatchError(
            f"`config` changes {'.'.join(key)} from {old[key]} to {value}, but no weight has "
            "changed with it. Resize the weights too, or leave that key as it was."
        )


def _require_vocabulary(leaves: Leaves, numbers: Mapping[Key, int]) -> None:
    """Refuses a table of tokens with another size, even if the original folder has it too."""
    size = numbers.get(("vocab_size",))
    sizes = {n + x for key, n in numbers.items() if "vocab" in key[-1] for x in _SPARE_ROWS}
    for name in filter(_TABLE.fullmatch, leaves):
        leaf = leaves[name]
        if size and is_wide_float(leaf) and len(leaf.shape) == 2 and leaf.shape[0] not in sizes:
            raise _contradiction(("vocab_size",), size, name, 0, leaf.shape[0])


def _contradiction(key: Key, value: int, name: str, axis: int, length: int) -> MismatchError:
    change: object = length
    for part in reversed(key):
        change = {part: change}
    has = f"{length} layers" if axis == _LAYERS else f"length {length} on axis {axis}"
    return MismatchError(
        f"The configuration has {'.'.join(key)} = {value}, but {quoted([name.rstrip('.')])} has "
        f"{has}. If all the weights are of that size, pass config={json.dumps(change)}."
    )
