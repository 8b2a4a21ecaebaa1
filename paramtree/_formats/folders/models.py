"""A model's folder, as on the Hugging Face Hub: which of its files holds the weights."""

import re

from paramtree._core.errors import FormatError
from paramtree._core.names import natural_order, quoted
from paramtree._storage.location import Location

_SUFFIXES = (
    *(".safetensors", ".msgpack", ".flax", ".npz", ".eqx", ".bin", ".pt", ".pth", ".ckpt"),
    *(".pth.tar", ".gguf", ".pkl", ".pickle", ".npy"),
)
"""In order of preference."""

_USUAL = re.compile(r"((diffusion_)?(flax_|pytorch_)?|adapter_)model\.[a-z]+(\.index\.json)?")
_NOT_WEIGHTS = re.compile(r"\.|(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.")


def rank(name: str) -> int:
    plain = name.removesuffix(".index.json")
    return next((at for at, end in enumerate(_SUFFIXES) if plain.endswith(end)), len(_SUFFIXES))


def is_weights(name: str) -> bool:
    return rank(name) < len(_SUFFIXES) and not _NOT_WEIGHTS.match(name)


def candidates(folder: Location) -> list[str]:
    """The files that could be opened. An index, or else its first shard, stands for a set."""
    files = [name for name, kind in folder.entries().items() if kind == "file"]
    names: dict[str, str] = {}
    for name in natural_order(filter(is_weights, files)):
        names.setdefault(_unsharded(name), name)
        if name.endswith(".index.json") and _unsharded(name) not in files:
            names[_unsharded(name)] = name
    names.update({name: name for name in files if name in names})
    return list(names.values())


def is_usual(name: str) -> bool:
    """Whether this is a name that Transformers, Diffusers or PEFT give a model's weights."""
    return bool(_USUAL.fullmatch(_unsharded(name)))


def choose(folder: Location, names: list[str]) -> str:
    """The one model among `names`, in its preferred format."""
    usual = [name for name in names if is_usual(name)]
    whole = [name for name in usual if not name.startswith("adapter_")]
    pool = whole or usual or names
    best = [name for name in pool if rank(name) == min(map(rank, pool))]
    if len(best) > 1 or (not usual and len({name.rpartition(".")[0] for name in pool}) > 1):
        cause = f"the directory holds several checkpoints: {quoted(pool, 5)}"
        raise FormatError(folder.path, cause, "Give the path of one")
    return best[0]


def _unsharded(name: str) -> str:
    return re.sub(r"-[0-9]{5}-of-[0-9]{5}|\.index\.json$", "", name)
