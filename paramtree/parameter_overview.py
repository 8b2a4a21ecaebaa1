"""Stands in for `clu.parameter_overview`: the same arguments, text and counts.

The statistics agree with float64 in every dtype, and any pytree is taken, not only dicts.
"""

import dataclasses
import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.runtime import logs
from paramtree._numerics.reductions import measure
from paramtree._numerics.stats import Stats
from paramtree._sources import opened, opened_by_all, opened_with_tree

__all__ = [
    "count_parameters",
    "flatten_dict",
    "get_parameter_overview",
    "log_parameter_overview",
    "make_table",
]

_EXTRA_COLUMNS = {
    False: [],
    True: ["mean", "std"],
    "sharding": ["sharding"],
    "global": ["mean", "std", "sharding"],
}


def flatten_dict(
    input_dict: Mapping[Any, Any], *, prefix: str = "", delimiter: str = "/"
) -> dict[Any, Any]:
    """Flattens nested dicts into one, with joined keys. Two values for a key are an error.

    >>> flatten_dict({"a": {"w": 1}, "b": 2})
    {'a/w': 1, 'b': 2}
    """
    flat: dict[Any, Any] = {}
    for key, value in input_dict.items():
        name = f"{prefix}{delimiter}{key}" if prefix else key
        nested = isinstance(value, Mapping)
        inner = flatten_dict(value, prefix=name, delimiter=delimiter) if nested else {name: value}
        twice = inner.keys() & flat.keys()
        if twice:
            raise UsageError(f"Two leaves are named {twice.pop()!r}. Rename one of their keys.")
        flat |= inner
    return flat


def count_parameters(params: Any) -> int:
    """Counts the elements. As in clu, an array under two names counts twice.

    >>> import numpy as np
    >>> count_parameters({"w": np.ones((3, 4))})
    12
    """
    with opened(params) as checkpoint:
        return sum(math.prod(leaf.form()[0]) for leaf in checkpoint.values())


def _format(value: Any) -> str:
    if isinstance(value, float):
        return format(value, ".3")
    if isinstance(value, int) and not isinstance(value, bool):
        return format(value, ",")
    return str(value)


def make_table(
    rows: Sequence[Any],
    *,
    column_names: Sequence[str] | None = None,
    value_formatter: Callable[[Any], str] = _format,
    max_lines: int | None = None,
) -> str:
    """Draws dataclasses of one type as a table, with a column a field.

    >>> Row = dataclasses.make_dataclass("Row", ["name", "size"])
    >>> print(make_table([Row("w", 1200)]))
    +------+-------+
    | Name | Size  |
    +------+-------+
    | w    | 1,200 |
    +------+-------+
    """
    if len({type(row) for row in rows}) > 1 or not all(map(dataclasses.is_dataclass, rows)):
        raise UsageError("The rows must be instances of one dataclass.")
    if column_names is None and not rows:
        return "(empty table)"
    if column_names is None:
        column_names = [field.name for field in dataclasses.fields(rows[0])]
    return _draw(rows, column_names, value_formatter, max_lines)


def _draw(
    rows: Sequence[Any], columns: Sequence[str], formatter: Callable[[Any], str], most: int | None
) -> str:
    grid = [[name.capitalize() for name in columns]]
    grid += [[formatter(getattr(row, name)) for name in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    rule = "+" + "".join("-" * (width + 2) + "+" for width in widths)
    header, *body = (
        "|" + "".join(f" {cell.ljust(width)} |" for cell, width in zip(cells, widths, strict=True))
        for cells in grid
    )
    room = max(0, most - 6) if most else len(body)
    if len(body) > room:
        body[room:] = ["[...]"]
    return "\n".join([rule, header, rule, *body, rule])


def get_parameter_overview(
    params: Any, *, include_stats: bool | str = True, max_lines: int | None = None
) -> str:
    """Draws a table of the parameters.

    `include_stats` is True for the mean and std, `"sharding"` for the sharding, or `"global"` for
    both.

    >>> import numpy as np
    >>> print(get_parameter_overview({"w": np.arange(4.0)}))
    +------+-------+---------+------+------+------+
    | Name | Shape | Dtype   | Size | Mean | Std  |
    +------+-------+---------+------+------+------+
    | w    | (4,)  | float64 | 4    | 1.5  | 1.12 |
    +------+-------+---------+------+------+------+
    Total: 4 -- 32 bytes
    """
    if include_stats not in _EXTRA_COLUMNS:
        raise UsageError(
            f"include_stats is True, False, 'sharding' or 'global', not {include_stats!r}."
        )
    columns = ["name", "shape", "dtype", "size", *_EXTRA_COLUMNS[include_stats]]
    has_stats = "mean" in columns
    opening = opened_by_all if has_stats else opened_with_tree
    with opening(params) as (checkpoint, _):
        leaves = dict(sorted(checkpoint.items()))
        names = [name for name, x in leaves.items() if has_stats and not (x.key_impl or x.abstract)]
        stats = dict(zip(names, measure([leaves[name] for name in names]), strict=True))
    rows = [_row(name, leaf, stats.get(name)) for name, leaf in leaves.items()]
    number = float if any(not row.shape for row in rows) else int  # As clu's np.prod(()) has it.
    size, nbytes = sum(row.size for row in rows), sum(leaf.nbytes for leaf in leaves.values())
    total = f"Total: {number(size):,} -- {number(nbytes):,} bytes"
    return f"{_draw(rows, columns, _format, max_lines)}\n{total}"


def log_parameter_overview(
    params: Any,
    *,
    include_stats: bool | str = True,
    max_lines: int | None = None,
    msg: str | None = None,
    jax_logging_process: int | None = None,
) -> None:
    """Logs `get_parameter_overview` under `msg`, from one process or (None) from all.

    >>> log_parameter_overview({}, msg="Initial parameters")
    """
    table = get_parameter_overview(params, include_stats=include_stats, max_lines=max_lines)
    logs.log(f"{msg}\n{table}" if msg else table, jax_logging_process)


def _row(name: str, leaf: Leaf, stats: Stats | None) -> types.SimpleNamespace:
    shape, dtype = leaf.form()
    row = types.SimpleNamespace(name=name, shape=shape, dtype=dtype, size=math.prod(shape))
    sharding = leaf.sharding() or ()
    row.sharding = tuple(sharding.spec) if hasattr(sharding, "spec") else sharding
    if stats is None:
        row.mean = row.std = ""
    elif stats.nan or stats.inf or not stats.count:  # clu's table has no column for such counts.
        row.mean = row.std = math.nan
    else:
        row.mean, row.std = float(stats.mean), stats.std
    return row
