"""Writes a model's folder as Transformers does: safetensors shards, their index, and its files."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence

from paramtree._core.errors import UsageError
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import Leaf
from paramtree._formats.files import safetensors
from paramtree._formats.metadata import carried_metadata
from paramtree._storage.destination import Destination
from paramtree._storage.location import Location

_DEFAULT_SHARD_BYTES = 5e9
_OWN_WEIGHTS = r"(-[0-9]+-of-[0-9]+)?\.safetensors(\.index\.json)?"

_VOCABULARY = (
    r"tokenizer\.(json|model(\.v\w+)?)|(target_|entity_)?vocab(-src|-tgt)?\.(json|txt)|merges\.txt"
    r"|(added_tokens|special_tokens_map|tekken|byte_maps|emoji|normalizer)\.json|dict\.txt"
    r"|word_(pronunciation|shape)\.json|(spiece|spm|sentencepiece)[\w.]*\.model|bpe\.codes"
    r"|[\w.-]+\.(spm|tiktoken|tokenizer)|tiktoken\.model"
)
_TEMPLATE = r"chat_template\.(jinja|json)|additional_chat_templates/[\w.-]+\.jinja"
_SETTINGS = (
    r"((generation|tokenizer|adapter|quantize|quant|sentence_\w+|\w*processor)_)?config\.json"
    r"|config_sentence_transformers\.json|modules\.json"
)
_LICENCE = r"(?i:licen[cs]e|notice|use_policy)([_-]\w+)?(\.(md|txt))?"
_MODULE = r"[0-9]+_\w+"  # A step of a Sentence Transformers model, such as `2_Dense`.
_MODEL_FILE = re.compile(
    rf"({_MODULE}/)?({_VOCABULARY}|{_TEMPLATE}|{_SETTINGS}|{_LICENCE})"
    rf"|{_MODULE}/(model\.safetensors|pytorch_model\.bin)"
)
_FOLDER = re.compile(rf"{_MODULE}|additional_chat_templates")


@dataclasses.dataclass(frozen=True)
class ModelFolder:
    """How to write a model's folder, apart from its weights."""

    max_shard_bytes: float = _DEFAULT_SHARD_BYTES

    files: Mapping[str, Location | bytes] = dataclasses.field(default_factory=dict)
    """The configuration, the tokenizer and so on, by their paths in the folder."""

    stem: str = "model"
    """What the files of weights are called, which differs between the libraries."""

    def check_writable(self, destination: Destination, checkpoint: Checkpoint) -> None:
        """Refuses what safetensors, or the storage, cannot hold."""
        for shard in self._shards(checkpoint):
            safetensors.check_writable(shard)
            destination.require_room(sum(leaf.nbytes for leaf in shard.values()))

    def write(
        self, destination: Destination, checkpoint: Checkpoint, advance: Callable[[int], None]
    ) -> None:
        """Writes the folder. The file that Transformers looks for comes last."""
        for name, file in self.files.items():
            if isinstance(file, bytes):
                (destination / name).write_bytes(file)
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
            (destination / f"{self.stem}.safetensors.index.json").write_bytes(as_json(index))

    def writes(self, name: str) -> bool:
        """Says whether the folder may get an entry of this name."""
        copied = (path.partition("/")[0] for path in self.files)
        return name in copied or bool(re.fullmatch(self.stem + _OWN_WEIGHTS, name))

    def foreign_entries(self, folder: Location) -> list[str]:
        """Lists what a folder holds besides the weights and the files that are written anew."""
        weights = re.compile(self.stem + _OWN_WEIGHTS)
        return [x for x in _entries(folder) if x not in self.files and not weights.fullmatch(x)]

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


def model_files(folders: Sequence[Location]) -> dict[str, Location]:
    """Lists the files that are known to be a model's, since any other may be private.

    A later folder's tokenizer and chat template replace an earlier one's, in whatever files.
    """
    files: dict[str, Location] = {}
    for folder in folders:
        entries = _entries(folder)
        found = {name: entries[name] for name in entries if _MODEL_FILE.fullmatch(name)}
        settings = {x: file.read_bytes() for x, file in found.items() if re.fullmatch(_SETTINGS, x)}
        replaced = []
        if any(re.fullmatch(r"tokenizer\.(json|model)|vocab\.\w+", name) for name in found):
            replaced.append(_VOCABULARY)
        inline = re.search(rb'"chat_template":\s*["[]', settings.get("tokenizer_config.json", b""))
        if inline or any(re.fullmatch(_TEMPLATE, name) for name in found):
            replaced.append(_TEMPLATE)
        files = {x: file for x, file in files.items() if not re.fullmatch("|".join(replaced), x)}
        files |= found | _code(entries, b"".join(settings.values()))
    return files


def module_files(folders: Sequence[Location]) -> dict[str, Location]:
    """Lists the files of a Sentence Transformers model's further steps, which may have weights."""
    files = model_files(folders)
    return {x: files[x] for x in files if re.fullmatch(rf"{_MODULE}/.*|modules\.json", x)}


def _code(entries: Mapping[str, Location], settings: bytes) -> dict[str, Location]:
    """Finds the modules that the settings name as "module.Class", and those that they import."""
    found: dict[str, Location] = {}
    pending = re.findall(rb'"(?:[^"]*--)?([\w-]+)\.[A-Za-z]\w*"', settings)
    while pending:
        name = f"{pending.pop().decode()}.py"
        if name in entries and name not in found:
            found[name] = entries[name]
            pending += re.findall(rb"from \.(?: import )?(\w+)", found[name].read_bytes())
    return found


def _entries(folder: Location) -> dict[str, Location]:
    """Lists a folder's entries by their paths. A model's own subfolders stand as their entries."""
    found: dict[str, Location] = {}
    for name, entry_type in sorted(folder.entries().items()):
        entry = folder / name
        if entry_type == "directory" and _FOLDER.fullmatch(name):
            found |= {f"{name}/{inner}": entry / inner for inner in sorted(entry.entries())}
        else:
            found[name] = entry
    return found


def shard_bytes(size: float | str | None) -> float:
    """Reads the argument `max_shard_size`.

    >>> shard_bytes(5e9), shard_bytes("5e9"), shard_bytes("2.5 GB"), shard_bytes("1KiB")
    (5000000000.0, 5000000000.0, 2500000000.0, 1024.0)
    """
    if size is None:
        return _DEFAULT_SHARD_BYTES
    pattern = r"([0-9]+\.?[0-9]*(?:e\+?[0-9]+)?|inf) ?(?:([kmgt])(i)?)?b?"
    parts = re.fullmatch(pattern, str(size).lower())
    if parts and float(parts[1]):
        power = " kmgt".index(parts[2] or " ")
        return float(parts[1]) * math.pow(1024 if parts[3] else 1000, power)
    raise UsageError(
        f"max_shard_size is {size!r}. Give a number of bytes, or a size such as '5GB'."
    )


def as_json(content: object) -> bytes:
    """Encodes a file of settings."""
    return (json.dumps(content, indent=2) + "\n").encode()
