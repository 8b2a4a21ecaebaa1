"""Stores a reference's run as a checkpoint, and reads it back.

A recording has only arrays, so every format can hold it. In version 1 they are:

- `recording`: JSON in UTF-8, as bytes. It has `version`, the `precision`, and a row for each value,
  output and parameter with the fields of `Value` and `Parameter`.
- `values/N` and `outputs/N`: the arrays, in the order of those rows.
- `samples/N`: each parameter's elements at `layouts.sample_positions`.
"""

import dataclasses
import json
from typing import Any

import numpy as np

from paramtree._core.errors import FormatError, UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._running.run import Moments, Parameter, Run, Value
from paramtree._sources import opened

VERSION = 1
_HEADER = "recording"


def to_checkpoint(run: Run) -> Checkpoint:
    header = {
        "version": VERSION,
        "precision": run.precision,
        "training": run.training,
        "inputs": run.inputs,
        "values": [_row(value) for value in run.values],
        "outputs": {name: _row(value) for name, value in run.outputs.items()},
        "parameters": [[it.name, it.shape, it.moments] for it in run.parameters.values()],
    }
    groups = {
        "values": [value.array for value in run.values],
        "outputs": [value.array for value in run.outputs.values()],
        "samples": [parameter.sample for parameter in run.parameters.values()],
    }
    tree: dict[str, Any] = {
        group: {str(at): array for at, array in enumerate(arrays)}
        for group, arrays in groups.items()
        if arrays
    }
    tree[_HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with opened(tree, "the recording") as checkpoint:
        return checkpoint


def _row(value: Value) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(value) if field.name != "array")
    return {name: getattr(value, name) for name in names} | {"dtype": value.array.dtype.name}


def read_run(source: Any) -> Run:
    """Reads a recording: a checkpoint from `record`, its path, or its arrays as a tree."""
    with opened(source, "the reference") as checkpoint:
        where = checkpoint.origin.path
        if _HEADER not in checkpoint:
            raise UsageError(
                f"{where} is not a recording. The reference is a model that can be run, or what "
                "pt.record(model, *inputs) returned for it."
            )
        try:
            header = json.loads(checkpoint[_HEADER].read().tobytes())
            if header["version"] != VERSION:
                cause = f"it is a recording of version {header['version']}, not {VERSION}"
                raise FormatError(where, cause, "Upgrade paramtree, or record it again")
            return _run(checkpoint, header)
        except FormatError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(
                where,
                f"it is not a whole recording: {str(error).rstrip('.')}",
                "Record it again, and save it without rules, `only` or `dtype`",
            ) from None


def _run(checkpoint: Checkpoint, header: dict[str, Any]) -> Run:
    def value(name: str, row: dict[str, Any]) -> Value:
        array = checkpoint[name].read()
        if array.dtype.name != (dtype := row.pop("dtype")):
            raise ValueError(f"{name} was {dtype}, and is now {array.dtype.name}")
        return Value(array=array, **row)

    outputs = enumerate(header["outputs"].items())
    return Run(
        [value(f"values/{at}", row) for at, row in enumerate(header["values"])],
        header["inputs"],
        {name: value(f"outputs/{at}", row) for at, (name, row) in outputs},
        {
            name: Parameter(name, (*shape,), Moments(*moments), checkpoint[f"samples/{at}"].read())
            for at, (name, shape, moments) in enumerate(header["parameters"])
        },
        header["precision"],
        header["training"],
    )
