"""Reads Keras's files, and any other HDF5 file, whose arrays then keep their paths as names.

A weight is named by its layers, from the outermost in, and then by itself: `block/dense/kernel`.
Keras 2 stores such names. Keras 3 stores `layers/dense_1/vars/0`, by class and position, with the
layer's own name in an attribute or else in `config.json`. It does not store a variable's name, so
those of its own layers come from a table, and any other keeps its position.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import natural_order, quoted
from paramtree._formats import unreadable
from paramtree._formats.context import ReadContext, beside_the_path
from paramtree._formats.files import hdf5
from paramtree._formats.metadata import parse_object, read_json
from paramtree._storage import damage, zips
from paramtree._storage.blobs import Blob
from paramtree._storage.location import Location

_WEIGHTS = "model.weights.h5"
_OPTIMIZER = r"optimizer|^(sgd|n?adamw?|rmsprop|ada(grad|delta|max|factor)|lion|lamb)(_\d+)?$"
_SWITCHES = {"gamma": "scale", "beta": "center"}  # The options that turn a variable off.
_BATCH_NORM = r"batch_?norm|(\b|_)bn(\b|[_\d])"
_MATRICES = ("kernel", "embeddings")
_VARIABLES = [
    (_BATCH_NORM, "gamma beta moving_mean moving_variance"),
    (_BATCH_NORM, "0 moving_mean moving_variance"),  # Either gamma or beta.
    (r"rms_normalization", "scale"),
    (r"(layer|group)_?norm", "gamma beta"),
    (r"\bnormalization", "mean variance count"),
    (r"separable_conv", "depthwise_kernel pointwise_kernel bias"),
    (r"separable_conv", "depthwise_kernel pointwise_kernel"),
    (r"cell\b", "kernel recurrent_kernel bias"),
    (r"cell\b", "kernel recurrent_kernel"),
    (r"embedding(_\d+)?\b", "embeddings"),
    (r"\bp_re_lu", "alpha"),
    (r"dense|conv", "kernel bias"),
    (r"dense|conv", "kernel"),
    (r"", "kernel bias"),  # A matrix and a vector.
]
"""A pattern for a layer's class, attribute and name, and the variables that it may then have."""


def read(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads a `.keras` archive, or an HDF5 file."""
    if not blob.head().startswith(b"PK"):
        return read_files([blob], location, context)
    members = zips.members(blob)
    if _WEIGHTS not in members or members[_WEIGHTS].sequential:
        raise unreadable.other_zip(blob.path)
    context.verifications += [member.verify_rest for member in members.values()]
    config = members.get("config.json")
    model = parse_object(config.read_all(), blob.path) if config else {}
    return read_files([members[_WEIGHTS]], location, context, model)


def read_files(
    blobs: list[Blob], location: Location, context: ReadContext, model: dict[str, Any] | None = None
) -> Checkpoint:
    """Reads HDF5 files as one. `model` is the configuration of the archive that they are in."""
    contents = hdf5.Contents({}, {})
    for blob in blobs:
        hdf5.add_contents(blob, contents, context)
    checksummed = model is not None
    if model is None and location.name == _WEIGHTS:  # An archive that was unpacked.
        with beside_the_path():
            model = read_json(location.parent / "config.json")
    if any(key.startswith("layer_names") for texts in contents.groups.values() for key in texts):
        names, format = dict(_keras2_names(contents, location.path)), "keras"
    elif any(path.rpartition("/")[2] == "vars" for path in contents.groups):
        names, format = dict(_keras3_names(contents, model or {})), "keras"
    else:
        names, format = {}, "hdf5"
    names |= {path: path for path in contents.values if path not in names}
    uses = Counter(names.values())  # Two layers may have one name.
    values = {name if uses[name] == 1 else at: contents.values[at] for at, name in names.items()}
    leaves = {name: value for name, value in values.items() if isinstance(value, Leaf)}
    strings = {name: value for name, value in values.items() if isinstance(value, str)}
    root = contents.groups[""]
    metadata = {key: root[key][0] for key in ("keras_version", "backend") if root.get(key)}
    origin = Origin(location.path, format, metadata=metadata, checksummed=checksummed)
    return Checkpoint(leaves, origin, strings)


def _keras2_names(contents: hdf5.Contents, file: str) -> Iterator[tuple[str, str]]:
    """Yields each weight's path and name. A layer's group lists its weights, with their scopes."""
    for group, texts in contents.groups.items():
        layer = group.removeprefix("model_weights/")
        lists = natural_order(key for key in texts if key.startswith("weight_names"))
        for weight in (weight for key in lists for weight in texts[key]):
            path = f"{group}/{weight}"
            if path not in contents.values:
                raise damage.corrupt(file, f"it lacks the weight {quoted([path])}")
            name = re.sub(rf"^(.*?/)??{re.escape(layer)}/|:0$", "", weight)
            if layer == "top_level_model_weights":
                yield path, name.rpartition("/")[2]
            else:
                yield path, f"{'optimizer' if layer == 'optimizer_weights' else layer}/{name}"


def _keras3_names(contents: hdf5.Contents, model: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each variable's path and name, with those of a layer in their own order."""
    configs = dict(_layer_configs(model, ""))
    groups = {_plain(path): texts for path, texts in contents.groups.items()}
    variables = defaultdict(list)
    for path in natural_order(contents.values):
        owner, _, position = f"/{_plain(path)}".rpartition("/vars/")
        if position.isdecimal():
            variables[owner.removeprefix("/")].append(path)

    def layer_name(group: str) -> str:
        stored = groups.get(f"{group}/vars", {}).get("name") or [group.rpartition("/")[2]]
        return str(configs.get(group, {}).get("name", stored[0]))

    for owner, paths in variables.items():
        keys = owner.split("/") if owner else []
        # A group with no `vars` is only a list of layers.
        nested = ["/".join(keys[: depth + 1]) for depth in range(len(keys))]
        layers = [layer_name(x) for x in nested if f"{x}/vars" in groups or x == owner]
        own = [path.rpartition("/")[2] for path in paths]
        if owner and (re.search(_OPTIMIZER, keys[0]) or re.search(_OPTIMIZER, layers[0])):
            layers = keys if keys[0] == "optimizer" else ["optimizer", *keys]
        elif "metrics" in keys or "_metrics" in keys:
            layers = ["metrics", *layers]
        elif owner:
            ranks = [len(getattr(contents.values[path], "shape", ())) for path in paths]
            own = _variable_names(f"{keys[-1]} {layers[-1]}", ranks, configs.get(owner, {})) or own
        for path, name in zip(paths, own, strict=True):
            yield path, "/".join([*layers, name])


def _plain(path: str) -> str:
    """Spells a path as Keras 3 does. Keras 2.13 had another key, and backslashes on Windows."""
    return path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")


def _variable_names(kind: str, ranks: list[int], config: dict[str, Any]) -> list[str] | None:
    """Names a layer's variables by the first row of the table that fits its kind and ranks."""
    absent = [name for name, option in _SWITCHES.items() if config.get(option) is False]
    for pattern, row in _VARIABLES:
        names = [name for name in row.split() if name not in absent]
        if len(names) != len(ranks) or not re.search(pattern, kind):
            continue
        matrices = ranks[: sum(name.endswith(_MATRICES) for name in names)]
        if all(rank > 1 for rank in matrices) and (pattern or ranks[-1] == 1):
            return names
    return None


def _layer_configs(model: Any, group: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the group and the configuration of each layer of a Sequential or Functional model."""
    seen: Counter[str] = Counter()
    match model:
        case {"config": {"layers": list(layers)}}:
            for layer in layers:
                match layer:
                    case {"class_name": str(kind), "config": dict(config)}:
                        key = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", kind).lower()
                        path = f"{group}/layers/{key}" + (f"_{seen[key]}" if seen[key] else "")
                        seen[key] += 1
                        yield path.removeprefix("/"), config
                        yield from _layer_configs(layer, path)
