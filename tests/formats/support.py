"""What the readers' tests share."""

import json
import shutil
from pathlib import Path

import numpy as np

from paramtree._core.errors import FormatError
from paramtree._formats.open_path import open_path

CORPUS = Path(__file__).parents[1] / "corpus"


def copy_case(name, folder):
    return Path(shutil.copytree(CORPUS / name, folder / name))


def case_path(folder):
    """The path to open in a case of the corpus, or in a copy of one."""
    return folder / json.loads((folder / "expected.json").read_text())["path"]


def bits(array):
    """What two arrays share only if they are the same, NaNs and signed zeros included."""
    array = np.asarray(array)
    return array.shape, array.dtype.name, array.astype(array.dtype.newbyteorder("=")).tobytes()


def read_bits(path):
    with open_path(path) as checkpoint:
        return {name: bits(leaf.read()) for name, leaf in checkpoint.items()}


def problems(path):
    """The leaves that a tolerant reading could read, and each thing that it found wrong."""
    read, found = [], []
    with open_path(path, tolerant=True) as checkpoint:
        for name, leaf in checkpoint.items():
            try:
                leaf.read()
                read.append(name)
            except FormatError as error:
                found.append(f"error: {error}")
        found += [f"{finding.severity}: {finding.message}" for finding in checkpoint.audit()]
    return read, found


def flip(path, needle):
    """Changes one bit in the middle of some bytes of a file."""
    data = bytearray(path.read_bytes())
    data[data.index(needle) + len(needle) // 2] ^= 1
    path.write_bytes(data)
