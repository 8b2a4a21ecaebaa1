"""Moved to `cuts`."""

from paramtree._rendering.cuts import count_cell, folded_rows, name_rows

__all__ = ["count_cell", "folded_rows", "name_rows"]
