"""Reads zarr arrays, which is how Orbax and big_vision store them. TensorStore decodes them."""

from paramtree._formats.zarr.store import Store

__all__ = ["Store"]
