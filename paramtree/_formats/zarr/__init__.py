"""Reads zarr arrays, which is how Orbax and big_vision store them. TensorStore decodes them."""
