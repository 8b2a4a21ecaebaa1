"""Reads Keras's files, and any other HDF5 file, whose arrays then keep their paths as names.

A weight is named by its layers, from the outermost in, and then by itself: `block/dense/kernel`.
Keras 2 stores such names. Keras 3 stores `layers/dense_1/vars/0`, by class and position, with the
layer's own name in an attribute or else in `config.json`. It does not store a variable's name, so
those of its own layers come from a table, and any other keeps its position.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from paramtree._core.errors import FormatError
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import natural_order, quoted
from paramtree._formats import unreadable
from paramtree._formats.context import ReadContext, beside_the_path
from paramtree._formats.files import hdf5
from paramtree._formats.leaves import StoredLeaf
from paramtree._formats.metadata import parse_object, read_json
from paramtree._storage import damage, zips
from paramtree._storage.blobs import Blob
from paramtree._storage.concurrency import concurrently
from paramtree._storage.location import Location

_WEIGHTS = "model.weights.h5"
_SWITCHES = {"gamma": "scale", "beta": "center"}  # The options that turn a variable off.
_BATCH_NORM = r"batch_?norm|(\b|_)bn(\b|[_\d])"
_MATRICES = ("kernel", "embeddings")
_VARIABLES = [
    (r"embedding.* quantized", "embeddings embeddings_scale"),
    (r" quantized", "kernel bias kernel_scale zero_point g_idx"),
    (r" quantized", "kernel kernel_scale zero_point g_idx"),
    (r" quantized", "kernel bias kernel_scale"),
    (r" quantized", "kernel kernel_scale"),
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
    (r" unknown", "kernel bias"),
]
"""A pattern for what `_kind` says of a layer, and the variables that it may then have."""
_ATTENTION = {
    "query_dense": "query",
    "key_dense": "key",
    "value_dense": "value",
    "output_dense": "attention_output",
}
"""The attributes of MultiHeadAttention, and the names of the layers in them."""


def read(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads a `.keras` archive, or an HDF5 file."""
    if not blob.head().startswith(b"PK"):
        return read_files([blob], location, context)
    members = zips.members(blob)
    weights, config = members.get(_WEIGHTS), members.get("config.json")
    if weights is None:
        raise unreadable.other_zip(blob.path)
    if weights.sequential:
        cause = "this Keras model was zipped again with compression, and so cannot be read by range"
        raise FormatError(blob.path, cause, "Unpack it, and open the folder")
    context.verifications += [member.verify_rest for member in members.values()]
    model = parse_object(config.read_all(), blob.path) if config else {}
    checkpoint = read_files([weights], location, context, model)
    # One checksum covers the whole member. With the gaps read now, the last array completes it.
    arrays = sorted((x.offset, x.stop) for x in checkpoint.values() if isinstance(x, StoredLeaf))
    edges = [(0, 0), *arrays, (weights.size, weights.size)]
    gaps = [(before[1], after[0]) for before, after in itertools.pairwise(edges)]
    for _, outcome in concurrently(lambda gap: weights.verify_rest(*gap), gaps, location.remote):
        outcome()
    return checkpoint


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
            # TensorFlow numbers a scope that it has seen before, and Keras 1 had `dense_1_W`.
            own = re.escape(layer)
            name = re.sub(rf"^(.*?/)??{own}(_[0-9]+)?/|^{own}_(?!.*/)|:0$", "", weight)
            if layer == "top_level_model_weights":
                yield path, name.rpartition("/")[2]
            else:
                yield path, f"{'optimizer' if layer == 'optimizer_weights' else layer}/{name}"


def _keras3_names(contents: hdf5.Contents, model: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each variable's path and name, with those of a layer in their own order."""
    configs = dict(_layer_configs(model, ""))
    # Each layer has a group `vars`. A group without one is only a list of layers.
    layers = {
        _plain(path).removesuffix("vars").removesuffix("/"): texts.get("name", [""])[0]
        for path, texts in contents.groups.items()
        if _plain(path).rpartition("/")[2] == "vars"
    }
    variables: dict[str, dict[str, Leaf]] = defaultdict(dict)
    for path in natural_order(contents.values):
        group, _, position = f"/{_plain(path)}".rpartition("/vars/")
        value = contents.values[path]
        if position.isdecimal() and isinstance(value, Leaf):
            variables[group.removeprefix("/")][path] = value
    for group, leaves in variables.items():
        keys, values = group.split("/") if group else [], list(leaves.values())
        nested = ["/".join(keys[: depth + 1]) for depth in range(len(keys))]
        names = [_layer_name(x, layers, configs) for x in nested if x in layers or x == group]
        own = [path.rpartition("/")[2] for path in leaves]
        if _is_optimizer(keys, values):
            names = keys if keys[0] == "optimizer" else ["optimizer", *names[:-1], keys[-1]]
        elif "metrics" in keys or "_metrics" in keys:
            names = ["metrics", *names]
        elif group:
            kind = _kind(group, names[-1], layers, values)
            own = _variable_names(kind, values, configs.get(group, {})) or own
        for path, name in zip(leaves, own, strict=True):
            yield path, "/".join([*names, name])


def _plain(path: str) -> str:
    """Spells a path as Keras 3 does. Keras 2.13 had another key, and backslashes on Windows."""
    return path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")


def _is_optimizer(keys: list[str], values: list[Leaf]) -> bool:
    """Whether these are an optimizer's variables, which start with its count of steps.

    A model keeps an optimizer under any attribute, and so does each model inside it.
    """
    if not keys or keys[-2:-1] == ["layers"]:
        return False
    counts_steps = not values[0].shape and "int" in values[0].dtype_name
    return keys[-1] == "optimizer" or (counts_steps and len(values) > 1)


def _layer_name(group: str, layers: dict[str, str], configs: dict[str, dict[str, Any]]) -> str:
    """Names a layer. Older releases stored no names, and no configuration has the inner ones."""
    name = layers.get(group) or configs.get(group, {}).get("name")
    if name:
        return str(name)
    parent, _, key = group.rpartition("/")
    is_attention = f"{parent}/key_dense" in layers or f"{parent}/_key_dense" in layers
    if is_attention and key.lstrip("_") in _ATTENTION:
        return _ATTENTION[key.lstrip("_")]
    outer = f"{parent.rpartition('/')[2]} {configs.get(parent, {}).get('name')}"
    recurrent = re.search(r"(\b|ward_)(lstm|gru|simple_rnn)", outer)
    return f"{recurrent[2]}_cell" if recurrent and key == "cell" else key


def _kind(group: str, name: str, layers: dict[str, str], values: list[Leaf]) -> str:
    """Describes a layer for `_VARIABLES`. In a list, its key is its class. Else that is unknown."""
    parent, _, key = group.rpartition("/")
    kind = f"{key} {name} unknown" if parent in layers else key
    return f"{kind} quantized" if "int" in values[0].dtype_name else kind


def _variable_names(kind: str, values: list[Leaf], config: dict[str, Any]) -> list[str] | None:
    """Names a layer's variables by the first row of the table that fits its kind and ranks."""
    absent = [name for name, option in _SWITCHES.items() if config.get(option) is False]
    for pattern, row in _VARIABLES:
        names = [name for name in row.split() if name not in absent]
        if len(names) != len(values) or not re.search(pattern, kind):
            continue
        matrices = values[: sum(name.endswith(_MATRICES) for name in names)]
        is_guess = "unknown" in pattern  # Then the bias must be a vector that fits the kernel.
        fits = not is_guess or values[-1].shape == values[0].shape[-1:]
        if fits and all(len(matrix.shape) > 1 for matrix in matrices):
            return names
    return None


def _layer_configs(layer: Any, group: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the group and the configuration of a layer, and of those in a model or a wrapper."""
    match layer:
        case {"class_name": "Bidirectional", "config": {"layer": {"config": dict(inner)}}}:
            for side in ("forward", "backward"):
                name = f"{side}_{str(inner.get('name')).removeprefix('forward_')}"
                yield f"{group}/{side}_layer", {"name": name}
            backward = layer["config"].get("backward_layer")
            yield from _layer_configs(backward, f"{group}/backward_layer")
        case {"config": {"layer": dict(inner)}}:
            yield from _layer_configs(inner, f"{group}/layer")
        case {"config": {"layers": list(layers)}}:
            seen: Counter[str] = Counter()
            for inner in layers:
                kind = str(inner.get("class_name")) if isinstance(inner, dict) else ""
                key = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", kind).lower()
                path = f"{group}/layers/{key}" + (f"_{seen[key]}" if seen[key] else "")
                seen[key] += 1
                yield from _layer_configs(inner, path.removeprefix("/"))
    match layer:
        case {"config": dict(config)}:
            yield group, config
