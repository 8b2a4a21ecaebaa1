"""Writes a model's folder as Transformers does: safetensors shards, their index, and its config."""

import dataclasses
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Self

from paramtree._core.errors import UsageError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted
from paramtree._core.runtime import logs
from paramtree._formats import file_names
from paramtree._formats.files import safetensors
from paramtree._formats.huggingface.configs import ADAPTER_CONFIG, CONFIG
from paramtree._formats.huggingface.ties import broken_ties
from paramtree._formats.metadata import carried_metadata, read_json
from paramtree._storage.destination import Destination
from paramtree._storage.location import Location

_DEFAULT_SHARD_BYTES = 5e9
_PEFT_ROOT = "base_model.model."
_SIDE_FILE = (
    r"[^.].*\.(json|txt|model(\.v\w+)?|jinja|tiktoken|spm|bpe|codes|vocab|py)"
    r"|(?i:licen[cs]e|notice|use_policy).*"
)
_NOT_OF_THE_MODEL = r"trainer_state\.json|.*_results\.json"
_SIDE_FOLDER = r"[0-9]+_\w+|additional_chat_templates"  # The first are Sentence Transformers'.
_OWN_WEIGHTS = r"(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?"


@dataclasses.dataclass(frozen=True)
class ModelFolder:
    """How to write a model's folder, apart from its weights."""

    max_shard_bytes: float = _DEFAULT_SHARD_BYTES

    files: Mapping[str, Location] = dataclasses.field(default_factory=dict)
    """The configuration, the tokenizer and so on, by their paths in the folder."""

    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    stem: str = "model"
    """What the files of weights are called, which differs between the libraries."""

    @classmethod
    def like(cls, original: Checkpoint, max_shard_size: float | str | None) -> Self:
        """Imitates the folder that a checkpoint was read from, if that holds a configuration."""
        limit = _DEFAULT_SHARD_BYTES if max_shard_size is None else _as_bytes(max_shard_size)
        folder, weights = original.stored_in or (None, "")
        if not folder or folder.entries().keys().isdisjoint({CONFIG, ADAPTER_CONFIG}):
            return cls(limit)
        files = _side_files(folder)
        for name in folder.subdirectories():
            if re.fullmatch(_SIDE_FOLDER, name):
                files |= {f"{name}/{x}": file for x, file in _side_files(folder / name).items()}
        if weights.startswith("adapter_model"):  # PEFT reads no shards.
            return cls(math.inf, files, stem="adapter_model")
        files.pop(ADAPTER_CONFIG, None)  # Transformers would look for the adapter's weights.
        config = read_json(files[CONFIG]) if CONFIG in files else {}
        stem = "diffusion_pytorch_model" if "_diffusers_version" in config else "model"
        return cls(limit, files, config, stem)

    def check_writable(self, checkpoint: Checkpoint) -> None:
        """Refuses what safetensors cannot hold."""
        for shard in self._shards(checkpoint):
            safetensors.check_writable(shard)

    def write(
        self, destination: Destination, checkpoint: Checkpoint, advance: Callable[[int], None]
    ) -> None:
        """Writes the folder. The file that Transformers looks for comes last."""
        config = _updated(self.config, checkpoint)
        for name, file in self.files.items():
            if name == CONFIG and config != self.config:
                (destination / name).write_bytes(_as_json(config))
            else:
                (destination / name).copy(file)
        shards = self._shards(checkpoint)
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
            safetensors.write(destination / f"{self.stem}{part}.safetensors", shard, advance)
            weight_map |= dict.fromkeys(shard, f"{self.stem}{part}.safetensors")
        if len(shards) > 1:
            totals = {"total_size": sum(leaf.nbytes for leaf in checkpoint.values())}
            index = {"metadata": totals, "weight_map": weight_map}
            (destination / f"{self.stem}.safetensors.index.json").write_bytes(_as_json(index))
        self._warn_of_what_will_not_load(checkpoint)

    def _warn_of_what_will_not_load(self, checkpoint: Checkpoint) -> None:
        if not self.files:
            logs.log("The folder has no config.json. Pass a model's folder as `like` to copy one.")
        elif nested := [name for name in checkpoint if "/" in name]:
            logs.warn(
                f"Transformers will not load names with '/', such as {quoted(nested, 1)}. "
                "Pass the original folder as `like`, to have the names checked."
            )
        if self.config and (adapter := [x for x in checkpoint if x.startswith(_PEFT_ROOT)]):
            logs.warn(
                f"Transformers will ignore the adapter's leaves, such as {quoted(adapter, 1)}, and "
                "load the base model. Put FoldLora() in the rules to add them to its weights."
            )
        if heads := broken_ties(checkpoint.leaves, self.config):
            logs.warn(
                f"{quoted(heads)} differs from the embedding, but config.json ties the two, so a "
                "loader may put the embedding in its place. Set tie_word_embeddings to false there."
            )

    def writes(self, name: str) -> bool:
        """Says whether the folder may get an entry of this name."""
        copied = (path.partition("/")[0] for path in self.files)
        return name in copied or bool(re.fullmatch(self.stem + _OWN_WEIGHTS, name))

    def foreign_entries(self, folder: Location) -> list[str]:
        """Lists what a folder holds besides the weights and the files that are written anew."""

        def lost(folder: Location, prefix: str) -> list[str]:
            found = []
            for name, entry_type in sorted(folder.entries().items()):
                path = prefix + name
                if entry_type == "directory" and not prefix and re.fullmatch(_SIDE_FOLDER, name):
                    found += lost(folder / name, f"{path}/")
                elif path not in self.files and not re.fullmatch(self.stem + _OWN_WEIGHTS, path):
                    found.append(path)
            return found

        return lost(folder, "")

    def _shards(self, checkpoint: Checkpoint) -> list[Checkpoint]:
        """Divides the leaves in order. One that is over the limit is alone in its shard."""
        groups: list[dict[str, Leaf]] = []
        room = -1.0
        for name, leaf in checkpoint.items():
            if leaf.nbytes > room:
                groups.append({})
                room = self.max_shard_bytes
            groups[-1][name] = leaf
            room -= leaf.nbytes
        metadata = carried_metadata("safetensors", checkpoint) | {"format": "pt"}
        origin = Origin(checkpoint.origin.path, "safetensors", metadata=metadata)
        return [
            Checkpoint(group, origin, {} if at else checkpoint.strings)
            for at, group in enumerate(groups)
        ]


def _as_bytes(size: float | str) -> float:
    """Reads a size.

    >>> _as_bytes(5e9), _as_bytes("5e9"), _as_bytes("2.5 GB"), _as_bytes("1KiB")
    (5000000000.0, 5000000000.0, 2500000000.0, 1024.0)
    """
    pattern = r"([0-9]+\.?[0-9]*(?:e\+?[0-9]+)?|inf) ?(?:([kmgt])(i)?)?b?"
    if (parts := re.fullmatch(pattern, str(size).lower())) and float(parts[1]):
        power = " kmgt".index(parts[2] or " ")
        return float(parts[1]) * math.pow(1024 if parts[3] else 1000, power)
    raise UsageError(
        f"max_shard_size is {size!r}. Give a number of bytes, or a size such as '5GB'."
    )


def _side_files(folder: Location) -> dict[str, Location]:
    return {
        name: folder / name
        for name, entry_type in sorted(folder.entries().items())
        if entry_type == "file"
        and re.fullmatch(_SIDE_FILE, name)
        and not (re.fullmatch(_NOT_OF_THE_MODEL, name) or file_names.is_index(name))
    }


def _updated(config: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Corrects what a configuration says about weights that have since been cast or dequantized.

    Transformers loads in the dtype that it names, and so would round wider weights to the old one.
    """
    floats: Counter[str] = Counter()
    quantized = False
    for leaf in checkpoint.values():
        if dtypes.kind(leaf.dtype_name) == "float" and leaf.itemsize > 1:
            floats[leaf.dtype_name] += leaf.size
        elif leaf.dtype_name not in ("bool", "int64"):  # Those are masks and positions.
            quantized = True

    def update(node: Mapping[str, Any]) -> dict[str, Any]:
        if quantized and "quantization_config" in node:
            return dict(node)  # Its floats are mostly scales, which say nothing of the model's.
        new = {key: x for key, x in node.items() if key != "quantization_config"}
        for key, value in new.items():
            if key in ("dtype", "torch_dtype") and isinstance(value, str) and floats:
                new[key] = floats.most_common(1)[0][0]
            elif key.endswith("_config") and isinstance(value, dict):
                new[key] = update(value)
        return new

    return {key: x for key, x in update(config).items() if key != "transformers_weights"}


def _as_json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()
