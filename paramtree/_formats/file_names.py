"""What names say: which of a folder's files hold weights, and which are shards or indexes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from paramtree._core.names.names import natural_order
from paramtree._formats.table import FORMATS
from paramtree._storage.location import Location

_SUFFIXES = tuple(suffix for format in FORMATS.values() for suffix in format.suffixes)
_NO_ARRAYS = (
    r"(?i:\.(jsonl?|ya?ml|toml|gin|cfg|ini|txt|md|rst|log|out|[ct]sv|html?|xml|pdf|jinja|tiktoken"
    r"|py|ipynb|sh|png|jpe?g|gif|svg|webp|wav|mp[34]|flac|parquet|arrow|tmp|partial|bak|lock))$"
    r"|\.tfevents\.|^[A-Z_]+$"
)
_STANDARD = r"((diffusion_)?(flax_|pytorch_)?|adapter_|tf_)model(\.weights)?\.[a-z0-9]+"
_NOT_WEIGHTS = (
    r"\.|(training_args|optimizer|optim|scheduler|scaler|sampler|rng_state|random_states"
    r"|tokenizer|vocab)([-_]\d+)?\.|train_ds-"  # T5X saves its place in the data with TensorFlow.
)
KERAS_SHARD, KERAS_INDEX = r"_[0-9]{5}\.weights\.h5$", ".weights.json"
_SHARD = r"(?s)(|.*[^0-9])([0-9]{1,6})([-_]of[-_]([0-9]{1,6})(?![0-9]))(.*)"
_NOT_A_SHARD = r"(?i)(epoch|step|iter|fold|seed|trial|run)[-_.=]?$"
# A variant, such as `fp16`, has been put both before and after `index`.
_INDEX = rf"(?s)(.*)({'|'.join(map(re.escape, _SUFFIXES))})(\.[\w-]+|)\.index(\.[\w-]+|)\.json"


class ShardName(NamedTuple):
    """A name such as `model-00001-of-00004.fp16.safetensors`, split around the first number."""

    before: str
    digits: str
    of_total: str
    total: int
    after: str

    def sibling(self, number: int) -> str:
        """Returns the name of another shard of the same set."""
        return f"{self.before}{number:0{len(self.digits)}}{self.of_total}{self.after}"


def parse_shard(name: str) -> ShardName | None:
    """Splits the name of a numbered shard, or returns None for any other name."""
    match = re.fullmatch(_SHARD, name) if "of" in name else None
    if not match or re.search(_NOT_A_SHARD, match[1]) or int(match[2]) > int(match[4]):
        return None
    return ShardName(match[1], match[2], match[3], int(match[4]), match[5])


def is_index(name: str) -> bool:
    """Whether this is the name of a JSON index of shards."""
    if not name.endswith(".json"):
        return False
    return name.endswith(KERAS_INDEX) or bool(re.fullmatch(_INDEX, name))


def unsharded(name: str) -> str:
    """Returns the name that a shard or an index would have if the model were one file.

    >>> unsharded("model-1-of-2.fp16.bin"), unsharded("model.bin.index.fp16.json")
    ('model.fp16.bin', 'model.fp16.bin')
    """
    if name.endswith(KERAS_INDEX):
        return name.removesuffix(".json") + ".h5"
    if is_index(name):
        return re.sub(_INDEX, r"\1\3\4\2", name)
    shard = parse_shard(name)
    if shard:
        return (shard.before.rstrip("-_.").removesuffix(shard.after) or "model") + shard.after
    return name


def one_for_each_set(names: Iterable[str]) -> list[str]:
    """Keeps only the first of each set of numbered shards, and every other name."""
    firsts: dict[object, str] = {}
    for name in names:
        shard = parse_shard(name)
        firsts.setdefault(shard._replace(digits="") if shard else name, name)
    return list(firsts.values())


def preference(name: str) -> int:
    """Ranks a file by its suffix: the lowest is the preferred format."""
    plain = unsharded(name)
    return next((at for at, end in enumerate(_SUFFIXES) if plain.endswith(end)), len(_SUFFIXES))


def is_weights(name: str) -> bool:
    """Whether a file's name suggests weights, rather than a trainer's state or anything else."""
    return unsharded(name).endswith(_SUFFIXES) and not is_trainers_state(name)


def is_trainers_state(name: str) -> bool:
    """Whether a file is hidden, or is named as an optimizer, a tokenizer or the like."""
    return bool(re.match(_NOT_WEIGHTS, name))


def is_standard(name: str) -> bool:
    """Whether this is a name that Transformers, Diffusers, PEFT or Keras give a model's weights."""
    return bool(re.fullmatch(_STANDARD, unsharded(name)))


def may_hold_arrays(name: str) -> bool:
    """Whether a file is not plainly text, media or a draft. Weights get any suffix, or none."""
    return is_index(name) or not re.search(_NO_ARRAYS, name)


def weight_files(folder: Location) -> list[str]:
    """Lists a folder's files of weights. A model counts once: whole, by its index or by a shard."""
    all_files = [name for name, entry in folder.entries().items() if entry == "file"]
    forms = defaultdict(list)
    for name in natural_order(filter(is_weights, all_files)):
        keras_index = re.sub(KERAS_SHARD, KERAS_INDEX, name)
        forms[unsharded(keras_index if keras_index in folder.entries() else name)].append(name)
    found = []
    for whole, names in forms.items():
        indexes = [name for name in names if is_index(name)]
        found += [whole] if whole in names else indexes or one_for_each_set(names)
    return found


def tensorflow_save(folder: Location) -> str:
    """Returns a file of TensorFlow's last save, in a folder that has no weights that we read."""
    names = [x for x in folder.entries() if x.endswith((".index", ".pb", ".tflite"))]
    names = natural_order(name for name in names if not is_trainers_state(name))
    if not names or weight_files(folder):
        return ""
    return "saved_model.pb" if "saved_model.pb" in names else names[-1]


def is_distcp_file(name: str) -> bool:
    """Whether a file with this name belongs to one of PyTorch's distributed checkpoints."""
    return name.endswith(".distcp") or bool(re.fullmatch(r"(__[0-9]+)?\.metadata", name))


def is_distcp(folder: Location) -> bool:
    """Whether a folder holds a distributed checkpoint, finished or not."""
    only_metadata = folder.entries() == {".metadata": "file"}  # Other programs use this name too.
    return only_metadata or any(name.endswith(".distcp") for name in folder.entries())
