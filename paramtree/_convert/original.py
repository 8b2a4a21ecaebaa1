"""Finds the *original* of an export: the folder whose configuration and tokenizer it gets."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._formats.huggingface.configs import ADAPTER_CONFIG, CONFIG
from paramtree._formats.huggingface.writer import model_files, module_files
from paramtree._formats.metadata import read_json
from paramtree._rules.folding.adapters import is_from_peft
from paramtree._storage.location import Location

Leaves = Mapping[str, Leaf]
Config = Mapping[str, Any]

_BUFFER = re.compile(r"(.*\.)?(position_ids|token_type_ids|inv_freq|masked_bias|num_batches_\w+)")
_CAUSAL_MASK = re.compile(r".*\.(attn|attention)\.bias")


class Original(NamedTuple):
    """The folder that an export imitates. Without one, all its fields are empty."""

    weights: Checkpoint
    config: Config
    files: Mapping[str, Location]
    is_adapter: bool = False


def original_of(model: Checkpoint, source: Checkpoint) -> Original:
    """Finds the folder that `model` was read from, or else the last one that it was laid over.

    What the weights in `source` were trained with comes before that folder's: an adapter's
    tokenizer, and the modules of a Sentence Transformers model.
    """
    layers, sources = model.layers or (model,), source.layers or (source,)
    bases = _beside(CONFIG, layers)
    if not bases:
        adapter = _beside(ADAPTER_CONFIG, layers)[-1:]
        if not adapter:
            return Original(Checkpoint({}, model.origin), {}, {})
        files = model_files(_folders(adapter))
        files.pop(CONFIG, None)
        return Original(adapter[0], read_json(files[ADAPTER_CONFIG]), files, is_adapter=True)
    files = model_files(_folders(bases + _beside(ADAPTER_CONFIG, sources)))
    files |= module_files(_folders(_beside(CONFIG, sources)))
    files.pop(ADAPTER_CONFIG, None)  # Transformers would look for the adapter's weights.
    # A later checkpoint may hold only the weights that it changes.
    leaves = {x: leaf for base in bases for x, leaf in base.items() if not is_from_peft(x)}
    if any("/" in name for name in leaves):  # Flax's weights say nothing of PyTorch's names.
        leaves = {}
    return Original(Checkpoint(leaves, bases[-1].origin), read_json(files[CONFIG]), files)


def _beside(settings: str, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Keeps the checkpoints that are described by a file of this name."""
    return [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.stored_in
        and checkpoint.stored_in.file.startswith("adapter_model") == (settings == ADAPTER_CONFIG)
        and settings in checkpoint.stored_in.folder.entries()
    ]


def _folders(checkpoints: Sequence[Checkpoint]) -> list[Location]:
    return [checkpoint.stored_in.folder for checkpoint in checkpoints if checkpoint.stored_in]


def is_buffer(name: str, shape: Shape) -> bool:
    """Says whether a leaf is one that a folder may have or lack, as Transformers computes it."""
    return bool(_BUFFER.fullmatch(name) or (_CAUSAL_MASK.fullmatch(name) and len(shape) == 4))
