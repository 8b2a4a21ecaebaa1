"""Stores a reference's run as a checkpoint, and reads it back. Both go one array at a time.

A recording has only arrays, so every format can hold it. In version 2 they are:

- `recording`: JSON in UTF-8, as bytes. It has `version`, the fields of `Run`, the `steps`, and a
  row for each value and parameter. A value's row names its array, and numbers its steps.
- `values/N`: the array of a value, an output, or a weight that has a gradient or a change.
- `samples`: the elements at `layouts.sample_positions` of each value and parameter, end to end.

Version 1 has `values/N`, `outputs/N` and `samples/N` in the order of its rows, and no steps, state
or gradients. Its run was not widened.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from paramtree._core.errors import FormatError, UsageError
from paramtree._core.leaves.checkpoint import IN_MEMORY, Checkpoint, Origin
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import sample_positions
from paramtree._core.leaves.leaf import HeldLeaf, Leaf
from paramtree._core.leaves.regions import Region, Shape
from paramtree._running.arrays import Moments, is_narrow
from paramtree._running.run import Held, Parameter, Read, Run, Value
from paramtree._running.steps import Step

VERSION = 2
_HEADER = "recording"
_PLAIN_FIELDS = ("precision", "training", "working", "rounding", "widened", "settings", "gaps")
_VERSION_1 = (
    "The recording is of version 1. It has no source lines, and would not show a change of state."
)


class _LazyLeaf(Leaf):
    def __init__(self, read: Read, shape: Shape) -> None:
        super().__init__(shape, read().dtype.name)
        self._read = read

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        return np.array(self._read().reshape(self.shape)[region])


def to_checkpoint(run: Run) -> Checkpoint:
    """Returns a run as a checkpoint, whose leaves stay where the run keeps them."""
    writer = _Writer()
    header = {name: getattr(run, name) for name in _PLAIN_FIELDS} | {
        "version": VERSION,
        "inputs": run.inputs,
        "numbers": run.numbers,
        "values": [writer.value(it) for it in run.values],
        "outputs": {name: writer.value(it) for name, it in run.outputs.items()},
        "cotangents": {name: it.index for name, it in run.cotangents.items()},
        "parameters": [writer.parameter(it) for it in run.parameters.values()],
        "held": [writer.held(it) for it in run.held],
    }
    header["steps"] = list(writer.steps)
    tree = {
        _HEADER: HeldLeaf(np.frombuffer(json.dumps(header).encode(), np.uint8)),
        "samples": HeldLeaf(np.concatenate(writer.samples)),
        "values": {str(at): leaf for at, leaf in enumerate(writer.leaves)},
    }
    return Checkpoint.from_tree(tree, Origin("the recording", IN_MEMORY))


class _Writer:
    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self.samples: list[Array] = []
        self.steps: dict[Step, int] = {}
        self._sampled = 0

    def value(self, value: Value) -> dict[str, Any]:
        names = (it.name for it in dataclasses.fields(value) if it.name not in ("read", "window"))
        row = {name: getattr(value, name) for name in names} | self._figures(value)
        row["steps"] = [self.steps.setdefault(it, len(self.steps)) for it in value.steps]
        return row | {"array": self._array(value.read, value.shape)}

    def parameter(self, weight: Parameter, *, whole: bool = False) -> dict[str, Any]:
        row = {name: getattr(weight, name) for name in ("name", "shape", "dtype", "role")}
        if whole and weight.read:
            row["array"] = self._array(weight.read, weight.shape)
        return row | self._figures(weight)

    def held(self, held: Held) -> dict[str, Any]:
        return held._asdict() | {
            "value": self.value(held.value),
            "weight": held.weight and self.parameter(held.weight, whole=True),
            "earlier": [self.value(it) for it in held.earlier],
        }

    def _figures(self, it: Value | Parameter) -> dict[str, Any]:
        self.samples.append(it.sample)
        self._sampled += it.sample.size
        return {"moments": it.moments, "sample": self._sampled - it.sample.size}

    def _array(self, read: Read, shape: Shape) -> list[Any]:
        self.leaves.append(_LazyLeaf(read, shape))
        return [len(self.leaves) - 1, self.leaves[-1].dtype_name]


def read_run(checkpoint: Checkpoint) -> Run:
    """Reads the header of a recording, which must stay open for as long as the run is used."""
    where = checkpoint.origin.path
    if _HEADER not in checkpoint:
        raise UsageError(
            f"{where} is not a recording. The reference is a model that can be run, or what "
            "pt.record(model, *inputs) returned for it."
        )
    try:
        header = json.loads(checkpoint[_HEADER].read().tobytes())
        if header["version"] not in (1, VERSION):
            cause = f"it is a recording of version {header['version']}, not {VERSION}"
            raise FormatError(where, cause, "Upgrade paramtree, or record it again")
        reader = _first_version if header["version"] == 1 else _second_version
        return _checked(reader(checkpoint, header))
    except FormatError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(
            where,
            f"it is not a whole recording: {str(error).rstrip('.')}",
            "Record it again, and save it without rules, `only` or `dtype`",
        ) from None


def _leaf(checkpoint: Checkpoint, name: str, dtype: str) -> Leaf:
    leaf = checkpoint[name]
    if leaf.dtype_name != dtype:
        raise ValueError(f"{name} was {dtype}, and is now {leaf.dtype_name}")
    return leaf


def _second_version(checkpoint: Checkpoint, header: Mapping[str, Any]) -> Run:
    samples = _leaf(checkpoint, "samples", "float64").read()
    steps = [
        Step._make(tuple(x) if isinstance(x, list) else x for x in it) for it in header["steps"]
    ]
    # The slices of a value are asked for one after another.
    read = functools.lru_cache(maxsize=4)(Leaf.read)

    def fields(row: Mapping[str, Any]) -> tuple[dict[str, Any], Moments, Array]:
        """A row's fields, its moments and its sample."""
        own = {**row, "shape": tuple(row["shape"])}
        start, count = own.pop("sample"), sample_positions(math.prod(own["shape"])).size
        moments = Moments(*map(float, own.pop("moments")))
        if "array" in own:
            number, dtype = own.pop("array")
            leaf = _leaf(checkpoint, f"values/{number}", dtype)
            if leaf.shape != own["shape"]:
                raise ValueError(f"values/{number} had shape {own['shape']}, not {leaf.shape}")
            own["read"] = functools.partial(read, leaf)
        return own, moments, samples[start : start + count].reshape(count)

    def value(row: Mapping[str, Any]) -> Value:
        own, moments, sample = fields(row)
        own["steps"] = [steps[at] for at in row["steps"]]
        made = Value(**own)
        made.moments, made.sample = moments, sample
        return made

    def parameter(row: Mapping[str, Any]) -> Parameter:
        own, moments, sample = fields(row)
        made = Parameter(**own, sample=sample)
        made.moments = moments
        return made

    def held(row: Mapping[str, Any]) -> Held:
        weight, earlier = row["weight"] and parameter(row["weight"]), map(value, row["earlier"])
        rest = row["exact"], [*earlier], row.get("lasts", False)
        return Held(row["name"], row["kind"], value(row["value"]), weight, *rest)

    values = [value(row) for row in header["values"]]
    return Run(
        values,
        header["inputs"],
        {name: value(row) for name, row in header["outputs"].items()},
        {row["name"]: parameter(row) for row in header["parameters"]},
        held=[held(row) for row in header["held"]],
        cotangents={name: values[at] for name, at in header["cotangents"].items()},
        numbers=header.get("numbers", {}),
        **{name: header[name] for name in _PLAIN_FIELDS},
    )


def _first_version(checkpoint: Checkpoint, header: Mapping[str, Any]) -> Run:
    def value(name: str, row: dict[str, Any]) -> Value:
        leaf = _leaf(checkpoint, name, row.pop("dtype"))
        return Value(read=leaf.read, shape=leaf.shape, **row)

    parameters = {}
    for at, (name, shape, moments) in enumerate(header["parameters"]):
        parameters[name] = Parameter(name, tuple(shape), checkpoint[f"samples/{at}"].read())
        parameters[name].moments = Moments(*moments)
    outputs = enumerate(header["outputs"].items())
    return Run(
        [value(f"values/{at}", row) for at, row in enumerate(header["values"])],
        header["inputs"],
        {name: value(f"outputs/{at}", row) for at, (name, row) in outputs},
        parameters,
        header["precision"],
        header["training"],
        working=header["precision"],
        widened=not is_narrow(jnp.dtype(header["precision"])),
        gaps=[_VERSION_1],
    )


def _checked(run: Run) -> Run:
    """Raises ValueError unless the rows refer only to rows that are there."""
    for dtype in (run.precision, run.working):
        jnp.finfo(dtype)  # It raises for what is no floating-point dtype.
    if [it.index for it in run.values] != list(range(len(run.values))):
        raise ValueError("its values are not numbered in order")
    if not set(run.inputs.values()) <= set(range(len(run.values))):
        raise ValueError("an input is not among its values")
    for value in (*run.values, *run.outputs.values(), *(it.value for it in run.held)):
        before = range(value.index if value.index >= 0 else len(run.values))
        if not all(isinstance(at, int) and at in before for at in value.parents):
            raise ValueError(f"value {value.index} is made from one that does not come before it")
        if not all(name in run.parameters for name in value.parameters):
            raise ValueError(f"value {value.index} uses a parameter that it does not have")
    return run
